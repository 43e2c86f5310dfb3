//! Adds empty shards and keyspaces to a running demo, with the commands that an operator would use.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use super::install::Mysqld;
use super::server::Server;
use super::{CONFIG, KEYSPACE, layout};
use crate::admin::status::{Shard, Status};
use crate::cli::client::Client;
use crate::config::Config;
use crate::control::arguments::{AddTablet, Command, CreateKeyspace, InitShard, NamedShard};
use crate::routing::range::ShardName;
use crate::topology::ShardId;
use crate::topology::names::{TabletAlias, TabletType};

/// A running demo.
struct Demo {
    dir: PathBuf,
    client: Client,
    status: Status,
}

impl Demo {
    fn open(dir: &Path) -> Result<Self> {
        let missing = || format!("there is no demo in {}", dir.display());
        let dir = dir.canonicalize().with_context(missing)?;
        let client = Client(Config::read(&dir.join(CONFIG)).with_context(missing)?);
        Ok(Self { status: client.status()?, dir, client })
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.status.shards.iter().filter(|shard| shard.keyspace == KEYSPACE)
    }

    /// The shard that new ones are like.
    fn model(&self) -> Result<&Shard> {
        self.shards()
            .find(|shard| shard.serving.contains(&TabletType::Primary))
            .context("no shard serves")
    }
}

pub async fn add_shards(dir: &Path, names: &[ShardName]) -> Result<()> {
    let demo = Demo::open(dir)?;
    let mut known: Vec<ShardName> =
        demo.shards().filter_map(|shard| shard.shard.parse().ok()).collect();
    for name in names {
        ensure!(
            !known.iter().any(|other| other.same_range(name)),
            "shard {KEYSPACE}/{name} exists already"
        );
        known.push(name.clone());
    }
    let ids = Vec::from_iter(
        names.iter().map(|name| ShardId { keyspace: KEYSPACE.into(), shard: name.clone() }),
    );
    let commands =
        ids.iter().map(|id| Command::ShardAdd(NamedShard { shard: id.clone() })).collect();
    add_servers(&demo, &ids, commands, "; it serves no traffic yet").await
}

pub async fn add_keyspace(dir: &Path, name: &str, count: u16) -> Result<()> {
    let (demo, names) = (Demo::open(dir)?, ShardName::even_split(count));
    let ids = Vec::from_iter(
        names.iter().map(|shard| ShardId { keyspace: name.into(), shard: shard.clone() }),
    );
    let shards = if count > 1 { names } else { Vec::new() };
    let create = CreateKeyspace {
        keyspace: name.into(),
        shards,
        durability: demo.model()?.durability,
        ..Default::default()
    };
    // No server is started for a name that is refused.
    demo.client.command(&Command::KeyspaceCreate(create))?;
    add_servers(&demo, &ids, Vec::new(), "").await
}

/// Starts the servers of these shards, and then runs the `commands` and those that open them.
async fn add_servers(
    demo: &Demo,
    ids: &[ShardId],
    mut commands: Vec<Command>,
    remark: &str,
) -> Result<()> {
    let (Demo { dir, client, status }, model) = (demo, demo.model()?);
    let account = Config::read(&dir.join(CONFIG))?.settings()?.backend.admin;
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
    let (template, mut servers) = (mysqld.template().await?, Vec::new());
    for (number, shard) in (last + 1..).zip(ids.iter().cloned()) {
        let mut primary = None;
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
            drop(writeln!(std::io::stdout(), "{message}{remark}"));
        }
    }
    Ok(())
}
