//! Lays out a new demo: its servers and its config file.

use std::fmt::Write;
use std::fs::{self, File};
use std::net::TcpListener;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anyhow::{Context, Error, Result};
use toml_edit::DocumentMut;

use super::server::Server;
use super::{KEYSPACE, Options, install};
use crate::config::writing::{random_secret, set};
use crate::routing::range::ShardName;
use crate::topology::names::{Durability, TabletAlias, TabletType};

pub const ADMIN_USER: &str = "shardgate";

/// The file in which a demo keeps its `--server-ports`.
pub const PORT_RANGE: &str = "server-ports";

#[derive(Clone)]
pub struct PortRange(RangeInclusive<u16>);

impl std::str::FromStr for PortRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let (first, last) = text.trim().split_once('-')?;
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let range = read().filter(|range| *range.start() > 0 && !range.is_empty());
        range.map(Self).ok_or("write two ports with a hyphen, the lower first, as in 4000-4099")
    }
}

impl std::fmt::Display for PortRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.0.start(), self.0.end())
    }
}

pub struct Layout {
    pub servers: Vec<Server>,
    pub admin_password: String,
    pub config: String,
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

/// The port for one more server of the demo in `dir`. `avoided` are those that the gate is yet to bind.
pub fn server_port(dir: &Path, avoided: &[u16]) -> Result<u16> {
    let path = dir.join(PORT_RANGE);
    if !path.exists() {
        return reserve_port();
    }
    let range = fs::read_to_string(&path)?.parse::<PortRange>().map_err(Error::msg);
    let range = range.with_context(|| path.display().to_string())?;
    let taken = Vec::from_iter(Server::all(dir).iter().map(Server::port));
    let is_free = |port: &u16| {
        !(taken.contains(&Some(*port)) || avoided.contains(port))
            && TcpListener::bind(("127.0.0.1", *port)).is_ok()
    };
    let port = range.0.clone().find(is_free);
    port.with_context(|| format!("no port of {range} is left for another server; start the demo with wider --server-ports"))
}

pub fn create(dir: &Path, template: &Path, options: &Options) -> Result<Layout> {
    let Options { cells, replicas, rdonly, .. } = options;
    let gate_ports = options.ports.all()?;
    let (admin_password, mut servers) = (random_secret(), Vec::new());
    let durability = if *replicas >= 2 { Durability::SemiSync } else { Durability::None };
    let (cell, token) = (cells.first().context("--cells needs a cell")?, random_secret());
    let mut config = format!(
        "cell = \"{cell}\"\n\n\
         [admin]\ntoken = \"{token}\"\n\n\
         [backend]\nuser = \"{ADMIN_USER}\"\npassword = \"{admin_password}\"\n\n\
         [recovery]\nrebuild_former_primary = true\n\n\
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
            let (alias, port) =
                (TabletAlias { cell: cell.clone(), uid }, server_port(dir, &gate_ports)?);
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
    let mut document: DocumentMut = options.ports.write_into(config)?.parse()?;
    for (key, lag) in [("low_lag", options.low_lag), ("high_lag", options.high_lag)] {
        if let Some(lag) = lag {
            set(&mut document, "health", key, lag.to_string().into());
        }
    }
    set(&mut document, "recovery", "enabled", (!options.no_recovery).into());
    Ok(document.to_string())
}
