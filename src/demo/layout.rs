//! Lays out a new demo: its servers and its config file.

use std::fmt::Write;
use std::fs::{self, File};
use std::net::TcpListener;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};

use super::server::Server;
use super::{KEYSPACE, Options, install};
use crate::routing::range::ShardName;
use crate::topology::names::{Durability, TabletAlias, TabletType};

pub const ADMIN_USER: &str = "shardgate";

pub struct Layout {
    pub servers: Vec<Server>,
    pub admin_password: String,
    pub config: String,
}

pub fn random_secret() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

/// A free port that no other demo of this user has been given lately, even one that has yet to
/// bind it. It is below those of outgoing connections, so it stays free across restarts.
pub fn reserve_port() -> Result<u16> {
    const PORTS: Range<u16> = 20_000..32_000;
    let path = install::cache()?.join("last-port");
    let lock = File::create(path.with_extension("lock"))?;
    lock.lock()?;
    let last = fs::read_to_string(&path).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    let mut ports = PORTS.filter(|port| *port > last).chain(PORTS);
    let port = ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
    let port = port.context("there is no free port between 20000 and 32000")?;
    fs::write(path, port.to_string())?;
    Ok(port)
}

pub fn create(dir: &Path, template: &Path, options: &Options) -> Result<Layout> {
    let Options { cells, replicas, rdonly, .. } = options;
    let (admin_password, mut servers) = (random_secret(), Vec::new());
    let durability = if *replicas >= 2 { Durability::SemiSync } else { Durability::None };
    let (cell, token) = (cells.first().context("--cells needs a cell")?, random_secret());
    let mut config = format!(
        "cell = \"{cell}\"\n\n\
         [admin]\ntoken = \"{token}\"\n\n\
         [backend]\nuser = \"{ADMIN_USER}\"\npassword = \"{admin_password}\"\n\n\
         [[accounts]]\nuser = \"app\"\npassword = \"app\"\nkeyspaces = {{ \"*\" = \"read_write\" }}\n\n\
         [[keyspaces]]\nname = \"{KEYSPACE}\"\nsharded = true\ndurability = \"{durability}\"\n"
    );
    for (number, shard) in (1..).zip(ShardName::even_split(options.shards)) {
        write!(config, "\n[[keyspaces.shards]]\nname = \"{shard}\"\ntablets = [\n")?;
        let counts = [
            (TabletType::Primary, 1),
            (TabletType::Replica, *replicas),
            (TabletType::Rdonly, *rdonly),
        ];
        let kinds =
            counts.into_iter().flat_map(|(kind, count)| std::iter::repeat_n(kind, count.into()));
        for ((uid, kind), cell) in (number * 100..).zip(kinds).zip(cells.iter().cycle()) {
            let (alias, port) = (TabletAlias { cell: cell.clone(), uid }, reserve_port()?);
            let (server, address) =
                (Server { folder: dir.join(alias.to_string()) }, format!("127.0.0.1:{port}"));
            server.create(template, uid, port)?;
            writeln!(
                config,
                "    {{ alias = \"{alias}\", address = \"{address}\", type = \"{kind}\" }},"
            )?;
            servers.push(server);
        }
        config.push_str("]\n");
    }
    Ok(Layout { servers, admin_password, config })
}

/// Writes the options that may change from run to run into a config, and leaves the rest as it is.
pub fn with_options(config: &str, options: &Options) -> Result<String> {
    let mut document: toml_edit::DocumentMut = config.parse()?;
    let mut set = |table: &str, key: &str, value: toml_edit::Value| {
        if let Some(table) = document.entry(table).or_insert(toml_edit::table()).as_table_like_mut()
        {
            table.insert(key, value.into());
        }
    };
    for (table, port) in
        [("mysql", options.port), ("admin", options.admin_port), ("grpc", options.grpc_port)]
    {
        port.into_iter().for_each(|port| set(table, "listen", format!("127.0.0.1:{port}").into()));
    }
    for (key, lag) in [("low_lag", options.low_lag), ("high_lag", options.high_lag)] {
        lag.into_iter().for_each(|lag| set("health", key, lag.to_string().into()));
    }
    set("recovery", "enabled", (!options.no_recovery).into());
    Ok(document.to_string())
}
