//! Adds empty shards to a running demo, with the commands that an operator would use.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use super::install::Mysqld;
use super::server::Server;
use super::{CONFIG, KEYSPACE, layout};
use crate::cli::client::Client;
use crate::config::Config;
use crate::control::arguments::{AddTablet, Command, InitShard, NamedShard};
use crate::routing::range::ShardName;
use crate::topology::ShardId;
use crate::topology::names::{TabletAlias, TabletType};

pub async fn add_shards(dir: &Path, names: &[ShardName]) -> Result<()> {
    let missing = || format!("there is no demo in {}", dir.display());
    let dir = &dir.canonicalize().with_context(missing)?;
    let client = Client(Config::read(&dir.join(CONFIG)).with_context(missing)?);
    let (status, account) =
        (client.status()?, Config::read(&dir.join(CONFIG))?.settings()?.backend.admin);
    let shards = || status.shards.iter().filter(|shard| shard.keyspace == KEYSPACE);
    let mut known: Vec<ShardName> = shards().filter_map(|shard| shard.shard.parse().ok()).collect();
    for name in names {
        ensure!(
            !known.iter().any(|other| other.same_range(name)),
            "shard {KEYSPACE}/{name} exists already"
        );
        known.push(name.clone());
    }
    let model = shards()
        .find(|shard| shard.serving.contains(&TabletType::Primary))
        .context("no shard serves")?;
    let mut pattern: Vec<_> = status
        .tablets
        .iter()
        .filter(|tablet| tablet.keyspace == KEYSPACE && tablet.shard == model.shard)
        .collect();
    pattern.retain(|tablet| tablet.kind != TabletType::Drained);
    pattern.sort_by_key(|tablet| (tablet.kind, tablet.alias.uid));

    // Retired shards keep their folders, and so their numbers.
    let folders = Server::all(dir)
        .into_iter()
        .filter_map(|server| server.folder.file_name()?.to_str()?.parse().ok());
    let last = folders.map(|alias: TabletAlias| alias.uid / 100).max().unwrap_or(0);
    let mysqld = Mysqld::find().await?;
    let (template, mut servers, mut commands) = (mysqld.template().await?, Vec::new(), Vec::new());
    for (number, name) in (last + 1..).zip(names) {
        let (shard, mut primary) =
            (ShardId { keyspace: KEYSPACE.into(), shard: name.clone() }, None);
        commands.push(Command::ShardAdd(NamedShard { shard: shard.clone() }));
        for (uid, tablet) in (number * 100..).zip(&pattern) {
            let (alias, port) =
                (TabletAlias { cell: tablet.cell.clone(), uid }, layout::server_port(dir, &[])?);
            let server = Server { folder: dir.join(alias.to_string()) };
            server.create(&template, uid, port)?;
            servers.push(server);
            primary.get_or_insert(alias.clone());
            let address = format!("127.0.0.1:{port}").parse().map_err(anyhow::Error::msg)?;
            commands.push(Command::TabletAdd(AddTablet {
                shard: shard.clone(),
                alias,
                address,
                kind: tablet.kind.max(TabletType::Replica),
            }));
        }
        commands.extend(primary.map(|primary| Command::ShardInit(InitShard { shard, primary })));
    }
    drop(writeln!(std::io::stderr(), "starting {} MySQL servers", servers.len()));
    try_join_all(
        servers
            .iter()
            .map(|server| server.start_first(&mysqld, &account.user, &account.password.0)),
    )
    .await?;
    for command in &commands {
        let message = client.command(command)?;
        if matches!(command, Command::ShardInit(_)) {
            drop(writeln!(std::io::stdout(), "{message}; it serves no traffic yet"));
        }
    }
    Ok(())
}
