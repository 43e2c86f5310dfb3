//! Real MySQL shards and a gate on this machine, on loopback. Tests and benchmarks start their
//! clusters with it too.

mod grow;
pub mod install;
pub mod layout;
mod server;
mod shop;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, value_parser};
use futures_util::future::{join_all, try_join_all};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use self::install::Mysqld;
use self::layout::PortRange;
use self::server::Server;
use crate::cli::stderr::Stderr;
use crate::config::Config;
use crate::config::writing::Ports;
use crate::routing::range::ShardName;
use crate::serve::{self, StopSignals};
use crate::topology::names::TabletAlias;

pub const CONFIG: &str = "shardgate.toml";
const KEYSPACE: &str = "commerce";
/// Marks a folder as a demo's, and is locked while the demo runs.
const LOCK: &str = "demo.lock";
/// Present until the sample rows are all in.
const SHOP_PENDING: &str = "shop.pending";

#[derive(Args)]
pub struct Arguments {
    /// Where the data lives; the same folder resumes [default: ~/.local/share/shardgate/demo]
    #[arg(long, global = true, value_name = "D")]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Action {
    /// Kill a tablet's mysqld with SIGKILL
    Kill { alias: TabletAlias },
    /// Shut a tablet's mysqld down cleanly
    Stop { alias: TabletAlias },
    /// Start a tablet's mysqld again
    Start { alias: TabletAlias },
    /// Add empty shards that serve no traffic, laid out like the others
    AddShards {
        #[arg(value_name = "RANGE,RANGE", allow_hyphen_values = true, value_parser = ranges)]
        shards: Ranges,
    },
    /// Add an empty keyspace on servers of its own, laid out like the others
    AddKeyspace {
        name: String,
        /// With one, it is unsharded
        #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=64))]
        shards: u16,
    },
}

#[derive(Args)]
pub struct Options {
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=64))]
    shards: u16,
    /// Replicas of each shard; with two or more, durability is semi_sync
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u8).range(..=16))]
    replicas: u8,
    /// Rdonly tablets of each shard
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u8).range(..=16))]
    rdonly: u8,
    /// Create no sample tables
    #[arg(long)]
    empty: bool,
    #[command(flatten)]
    ports: Ports,
    /// The ports that the MySQL servers take, also those that are added later [default: 20000-31999]
    #[arg(long, value_name = "FIRST-LAST")]
    server_ports: Option<PortRange>,
    /// Cells to spread each shard's tablets over; the gate is in the first
    #[arg(long, value_delimiter = ',', default_value = "zone1", value_parser = cell)]
    cells: Vec<String>,
    /// Replicas that lag more are read only when there is no other [default: 30s]
    #[arg(long)]
    low_lag: Option<humantime::Duration>,
    /// Replicas that lag more are never read [default: 2h]
    #[arg(long)]
    high_lag: Option<humantime::Duration>,
    /// Do not replace a lost primary or start a stopped replica
    #[arg(long)]
    no_recovery: bool,
}

/// One argument, so that a range which begins with a hyphen swallows no option after it.
#[derive(Clone)]
struct Ranges(Vec<ShardName>);

fn ranges(text: &str) -> Result<Ranges, String> {
    text.split(',').map(str::parse).collect::<Result<_, _>>().map(Ranges)
}

fn cell(name: &str) -> Result<String, String> {
    format!("{name}-0")
        .parse()
        .map(|alias: TabletAlias| alias.cell)
        .map_err(|_| "use letters, digits, `_` and `-`".into())
}

pub fn default_dir() -> Result<PathBuf> {
    Ok(install::home("XDG_DATA_HOME", ".local/share")?.join("demo"))
}

pub async fn run(
    Arguments { dir, action, options }: Arguments,
    config: Option<PathBuf>,
    stderr: &Stderr,
) -> Result<()> {
    // A demo's config names that demo, as it does for every other command.
    let of_config = config.filter(|file| action.is_some() && file.with_file_name(LOCK).exists());
    let dir =
        dir.or(of_config.map(|file| file.with_file_name("."))).map_or_else(default_dir, Ok)?;
    let server = |alias: TabletAlias| {
        let folder = dir.join(alias.to_string()).canonicalize().ok();
        let missing = || format!("the demo in {} has no tablet {alias}", dir.display());
        folder.map(|folder| Server { folder }).with_context(missing)
    };
    match action {
        None => run_in_foreground(&dir, &options, stderr).await,
        Some(Action::Kill { alias }) => server(alias)?.stop(Signal::KILL).await,
        Some(Action::Stop { alias }) => server(alias)?.stop(Signal::TERM).await,
        Some(Action::Start { alias }) => {
            server(alias)?.start(&Mysqld::find().await?).await.map(drop)
        }
        Some(Action::AddShards { shards }) => grow::add_shards(&dir, &shards.0).await,
        Some(Action::AddKeyspace { name, shards }) => grow::add_keyspace(&dir, &name, shards).await,
    }
}

async fn run_in_foreground(dir: &Path, options: &Options, stderr: &Stderr) -> Result<()> {
    let (mut signals, mut hangup) = (StopSignals::new()?, signal(SignalKind::hangup())?);
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    let dir = &dir.canonicalize()?;
    ensure!(
        dir.join(LOCK).exists() || fs::read_dir(dir)?.next().is_none(),
        "{} has other files in it; choose an empty --dir",
        dir.display()
    );
    fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;
    let lock = File::create(dir.join(LOCK))?;
    ensure!(lock.try_lock().is_ok(), "a demo is running in {} already", dir.display());
    let in_use = File::open(dir.join("topology/lock")).is_ok_and(|store| store.try_lock().is_err());
    ensure!(!in_use, "a gate is serving the demo in {}; stop it first", dir.display());
    let outcome = tokio::select! {
        outcome = bring_up(dir, options, stderr) => outcome,
        () = signals.received() => Ok(()),
        _ = hangup.recv() => Ok(()),
    };
    stderr.say(&format!("stopping MySQL; the data stays in {}", dir.display()));
    let stopped = join_all(Server::all(dir).iter().map(|server| server.stop(Signal::TERM))).await;
    outcome.and(stopped.into_iter().collect())
}

fn save(path: &Path, text: &str) -> Result<()> {
    crate::topology::file::save(path, Some(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

async fn bring_up(dir: &Path, options: &Options, stderr: &Stderr) -> Result<()> {
    let (mysqld, path) = (Mysqld::find().await?, dir.join(CONFIG));
    if let Some(range) = &options.server_ports {
        save(&dir.join(layout::PORT_RANGE), &range.to_string())?;
    }
    if path.exists() {
        stderr.say(&format!(
            "resuming the demo in {} with the shards and data that it has",
            dir.display()
        ));
        Config::read(&path)?;
        save(&path, &layout::with_options(&fs::read_to_string(&path)?, options)?)?;
        try_join_all(Server::all(dir).iter().map(|server| server.start(&mysqld))).await?;
    } else {
        stderr.say(&format!("starting MySQL {} in {}", mysqld.version, dir.display()));
        ensure!(
            !dir.join("topology").exists(),
            "{} is missing; restore it, or delete the folder to start anew",
            path.display()
        );
        // The config is written last, so servers without one are from a start that was cut short.
        for server in Server::all(dir) {
            server.stop(Signal::KILL).await?;
            fs::remove_dir_all(&server.folder)?;
        }
        let layout = layout::create(dir, &mysqld.template().await?, options)?;
        try_join_all(
            layout.servers.iter().map(|server| {
                server.start_first(&mysqld, layout::ADMIN_USER, &layout.admin_password)
            }),
        )
        .await?;
        if !options.empty {
            File::create(dir.join(SHOP_PENDING))?;
        }
        save(&path, &layout::with_options(&layout.config, options)?)?;
    }
    let settings = Config::read(&path)?.settings()?;
    let (address, admin) = (settings.mysql_listen, settings.admin_listen);
    let mut gate = serve::start(settings).await?;
    let (snapshot, controller) =
        (gate.directory.topology.snapshot(), gate.leadership.controller().await);
    let shards = snapshot
        .shards
        .iter()
        .filter(|(id, record)| id.keyspace == KEYSPACE && record.primary.is_some());
    try_join_all(shards.clone().map(|(id, record)| {
        controller.settle(id, record.primary.as_ref(), Duration::from_secs(60))
    }))
    .await?;
    if dir.join(SHOP_PENDING).exists() {
        shop::fill(&gate.directory, address).await.context("cannot create the sample tables")?;
        fs::remove_file(dir.join(SHOP_PENDING))?;
    }
    for late in join_all(shards.map(|(id, _)| controller.catch_up(id, Duration::from_secs(10))))
        .await
        .into_iter()
        .filter_map(Result::err)
    {
        stderr.say(&format!("warning: {late:#}"));
    }
    let program = std::env::args().next().unwrap_or("shardgate".into());
    let config = if default_dir().is_ok_and(|default| default == dir) {
        String::new()
    } else {
        format!(" --config {}", path.display())
    };
    let (client, port) = (mysqld.client(), address.port());
    let next = format!(
        "ready: keyspace {KEYSPACE} on {address}, user app, password app; status page at http://{admin}/\n\n\
         Try, in another terminal:\n  {} -h127.0.0.1 -P{port} -uapp -papp {KEYSPACE}\n    SHOW TABLES;\n    SHOW VITESS_SHARDS;\n  \
         {program}{config} status\n  {program}{config} stream {KEYSPACE}\n\nCtrl-C stops everything.",
        client.display()
    );
    drop(writeln!(std::io::stdout(), "{next}"));
    gate.failure().await
}
