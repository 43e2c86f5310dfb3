//! The command line. Results go to stdout, all else to stderr; exit 0 is done, 1 failed or
//! refused, 2 wrong usage.

mod adopt;
pub mod client;
mod doctor;
mod examples;
mod keys;
mod logs;
mod plan;
mod progress;
mod status;
pub mod stderr;
mod stream;
mod table;
mod top;
mod workflows;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use ureq::http::Method;

use self::client::Client;
use self::stderr::Stderr;
use crate::admin::status::Status;
use crate::config::Config;
use crate::control::arguments::{self, Command as Change};
use crate::control::backup::Backup;
use crate::routing::vschema::VSchema;
use crate::topology::names::{TabletAlias, check_keyspace_name};
use crate::{demo, serve};

/// Makes many stock MySQL servers look like one
#[derive(Parser)]
#[command(name = "shardgate", version)]
struct Cli {
    /// The config file [default: ./shardgate.toml, else the demo's]
    #[arg(long, global = true, env = "SHARDGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The form of the log on stderr
    #[arg(long, global = true, env = "SHARDGATE_LOG_FORMAT", value_enum, default_value_t)]
    log_format: logs::Format,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a gate
    Serve,
    /// Run MySQL shards and a gate on this machine
    Demo(demo::Arguments),
    /// Write the config for a MySQL that runs already, and its replicas
    Adopt(adopt::Arguments),
    /// Check settings, privileges, schemas and the placement of rows
    Doctor(doctor::Arguments),
    /// Show shards and tablets
    Status {
        #[arg(long)]
        json: bool,
    },
    /// Watch the load on shards, hot keys and running statements
    Top {
        /// Print one reading as JSON
        #[arg(long)]
        json: bool,
    },
    /// Propose how to shard a keyspace, and say what would stop working
    Plan(plan::Arguments),
    /// Show or replace how a keyspace's tables are sharded
    #[command(subcommand)]
    Vschema(Vschema),
    /// Create a keyspace or change its settings
    #[command(subcommand)]
    Keyspace(Keyspace),
    /// Show or choose which keys hold across shards
    #[command(subcommand)]
    Keys(keys::Keys),
    /// Add, open or remove a shard
    #[command(subcommand)]
    Shard(Shard),
    /// Add, remove or change a MySQL server
    #[command(subcommand)]
    Tablet(Tablet),
    /// Change a shard's primary
    #[command(subcommand)]
    Reparent(Reparent),
    /// Pause or resume automatic failover and repair
    #[command(subcommand)]
    Recovery(Recovery),
    /// Show transactions over several shards that are in doubt
    #[command(subcommand)]
    Transactions(Transactions),
    /// Block, cap or time out the statements of one shape
    #[command(subcommand)]
    Rule(Rule),
    /// Print a keyspace's rows and their changes as JSON lines
    Stream(stream::Arguments),
    /// Split or merge shards while they serve
    #[command(subcommand)]
    Reshard(workflows::Reshard),
    /// Move tables to another keyspace while they serve
    #[command(subcommand)]
    MoveTables(workflows::MoveTables),
    /// Change how tables are sharded while they serve
    #[command(subcommand)]
    Rekey(workflows::Rekey),
    /// Compare a workflow's sources with its targets, row by row
    Vdiff(workflows::Vdiff),
    /// Back up or restore what the gates know of the cluster
    #[command(subcommand)]
    Topology(Topology),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn keyspace_name(name: &str) -> Result<String, String> {
    check_keyspace_name(name).map(|()| name.into())
}

#[derive(Subcommand)]
enum Vschema {
    /// Print the VSchema as JSON
    Show {
        #[arg(value_parser = keyspace_name)]
        keyspace: String,
    },
    /// Replace the VSchema with a JSON file's
    Apply {
        #[arg(value_parser = keyspace_name)]
        keyspace: String,
        file: PathBuf,
    },
}

#[derive(Subcommand)]
enum Keyspace {
    /// Create a keyspace and its shards
    Create(arguments::CreateKeyspace),
    /// Choose who must have a write before it is acknowledged
    SetDurability(arguments::SetDurability),
    /// Choose whether CREATE TABLE shards a table or keeps it whole
    SetNewTables(arguments::SetNewTables),
    /// Choose whether streams get the rows that foreign keys' cascades change
    SetCascades(arguments::SetCascades),
}

#[derive(Subcommand)]
enum Shard {
    /// Add a shard that serves no traffic
    Add(arguments::NamedShard),
    /// Name a shard's first primary, set up replication and open it
    Init(arguments::InitShard),
    /// Forget a shard that serves no traffic, and its tablets; no data is deleted
    Remove(arguments::NamedShard),
}

#[derive(Subcommand)]
enum Tablet {
    /// Add a MySQL server to a shard and make it replicate from the primary
    Add(arguments::AddTablet),
    /// Forget a tablet and stop its replication; no data is deleted
    Remove(arguments::NamedTablet),
    /// Make a tablet a replica, rdonly or drained
    ChangeType(arguments::ChangeType),
    /// Replace all of a tablet's data with a copy from a healthy one
    Rebuild(arguments::NamedTablet),
}

#[derive(Subcommand)]
enum Reparent {
    /// Hand over from a healthy primary to a replica, holding requests meanwhile
    Planned(arguments::PlannedReparent),
    /// Replace a primary that may be dead
    Emergency(arguments::EmergencyReparent),
}

#[derive(Subcommand)]
enum Recovery {
    /// Leave a shard's primary and stopped replicas as they are, for a while
    Pause(arguments::PauseRecovery),
    /// End a pause
    Resume(arguments::NamedShard),
}

#[derive(Subcommand)]
enum Transactions {
    /// List the prepared branches that wait for a shard's decision
    List {
        #[arg(long)]
        json: bool,
    },
}

#[derive(Subcommand)]
enum Rule {
    /// Put a rule in force on every gate
    Add(arguments::AddRule),
    /// Show a keyspace's rules
    List {
        keyspace: String,
        name: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// End a rule
    Remove(arguments::NamedRule),
}

#[derive(Subcommand)]
enum Topology {
    /// Print the topology as JSON
    Export,
    /// Write an export into the config's store, if MySQL agrees with it; no gate may be running
    Restore {
        file: PathBuf,
        /// Tablets that cannot be asked
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        ignore_tablets: Vec<TabletAlias>,
    },
}

pub fn main() -> ExitCode {
    let matches = examples::add(Cli::command()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let stderr = match cli.command {
        Command::Serve | Command::Demo(_) => Stderr::queued(),
        _ => Stderr::Direct,
    };
    let level = if matches!(cli.command, Command::Demo(_)) { "warn" } else { "info" };
    logs::start(cli.log_format, level, stderr.clone());
    // A panic too must leave the lines that led up to it.
    let outcome = catch_unwind(AssertUnwindSafe(|| run(cli, &stderr)));
    stderr.drain();
    // A reader that has gone away, as `head` does, is no failure.
    match outcome.unwrap_or_else(|panic| resume_unwind(panic)) {
        Ok(result) => {
            drop(result.map(|text| writeln!(std::io::stdout(), "{text}")));
            ExitCode::SUCCESS
        }
        Err(error) => {
            stderr.say(&format!("error: {error:#}"));
            stderr.drain();
            ExitCode::FAILURE
        }
    }
}

fn read_config(given: Option<PathBuf>) -> Result<Config> {
    let defaults =
        [Some(demo::CONFIG.into()), demo::default_dir().ok().map(|dir| dir.join(demo::CONFIG))];
    let path =
        given.or_else(|| defaults.into_iter().flatten().find(|path: &PathBuf| path.exists()));
    Config::read(&path.context(
        "no config file: pass --config FILE, put shardgate.toml here, or run `shardgate demo`",
    )?)
}

/// Probes, control and the admin port share this thread; clients have threads of their own.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn run(Cli { config, command, .. }: Cli, stderr: &Stderr) -> Result<Option<String>> {
    let client = || read_config(config.clone()).map(Client);
    let change = match command {
        Command::Demo(arguments) => {
            return block_on(demo::run(arguments, config, stderr)).map(|()| None);
        }
        Command::Serve => return block_on(serve::run(&read_config(config)?)).map(|()| None),
        Command::Adopt(arguments) => return block_on(adopt::run(arguments)).map(Some),
        Command::Doctor(arguments) => return doctor::run(&client()?, arguments).map(|()| None),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shardgate", &mut script);
            return Ok(Some(String::from_utf8(script)?));
        }
        Command::Stream(arguments) => return stream::run(&client()?, arguments).map(|()| None),
        Command::Reshard(command) => return workflows::reshard(&client()?, command).map(Some),
        Command::MoveTables(command) => {
            return workflows::move_tables(&client()?, command).map(Some);
        }
        Command::Rekey(command) => return workflows::rekey(&client()?, command).map(Some),
        Command::Vdiff(arguments) => return workflows::vdiff(&client()?, arguments).map(|()| None),
        Command::Topology(Topology::Export) => {
            let backup = Backup::parse(client()?.call(Method::GET, "topology", b"")?.as_bytes())?;
            return Ok(Some(serde_json::to_string_pretty(&backup)?));
        }
        Command::Topology(Topology::Restore { file, ignore_tablets }) => {
            let (settings, bytes) = (read_config(config)?.settings()?, read_file(&file)?);
            let restored = block_on(async {
                let backup = Backup::parse(&bytes)?;
                let topology = serve::open_topology(settings.store).await?;
                let outcome = backup.restore(&topology, &settings.backend, &ignore_tablets).await;
                topology.close().await;
                outcome
            });
            return restored
                .map(Some)
                .with_context(|| format!("{} is not restored", file.display()));
        }
        Command::Top { json } => return top::run(&client()?, json).map(Some),
        Command::Status { json } => {
            let status = client()?.call(Method::GET, "status", b"")?;
            return Ok(Some(if json {
                status
            } else {
                status::status(&serde_json::from_str(&status)?)
            }));
        }
        Command::Transactions(Transactions::List { json }) => {
            let status = client()?.status()?;
            return Ok(Some(match json {
                true => serde_json::json!({ "transactions": status.transactions }).to_string(),
                false => status::transactions(&status),
            }));
        }
        Command::Rule(Rule::List { keyspace, name, json }) => {
            let Status { mut rules, shards, .. } = client()?.status()?;
            anyhow::ensure!(
                shards.iter().any(|own| own.keyspace == keyspace),
                "there is no keyspace `{keyspace}`"
            );
            rules.retain(|rule| {
                rule.keyspace == keyspace && name.as_ref().is_none_or(|name| *name == rule.name)
            });
            return Ok(Some(match json {
                true => serde_json::json!({ "rules": rules }).to_string(),
                false if rules.is_empty() => "There is no such rule.".into(),
                false => status::rules(&rules),
            }));
        }
        Command::Rule(Rule::Add(rule)) => Change::RuleAdd(rule),
        Command::Rule(Rule::Remove(rule)) => Change::RuleRemove(rule),
        Command::Vschema(Vschema::Show { keyspace }) => {
            let vschema: VSchema = serde_json::from_str(&client()?.call(
                Method::GET,
                &format!("vschema/{keyspace}"),
                b"",
            )?)?;
            return Ok(Some(serde_json::to_string_pretty(&vschema)?));
        }
        Command::Vschema(Vschema::Apply { keyspace, file }) => {
            let bytes = read_file(&file)?;
            let applied = client()?.change(Method::PUT, &format!("vschema/{keyspace}"), &bytes);
            return applied.map(Some).with_context(|| format!("{} is not applied", file.display()));
        }
        Command::Keyspace(Keyspace::Create(create)) => Change::KeyspaceCreate(create),
        Command::Keyspace(Keyspace::SetDurability(set)) => Change::KeyspaceSetDurability(set),
        Command::Keyspace(Keyspace::SetNewTables(set)) => Change::KeyspaceSetNewTables(set),
        Command::Keyspace(Keyspace::SetCascades(set)) => Change::KeyspaceSetCascades(set),
        Command::Plan(arguments) => return plan::run(&client()?, arguments).map(|()| None),
        Command::Keys(command) => return keys::run(&client()?, command).map(Some),
        Command::Shard(Shard::Add(shard)) => Change::ShardAdd(shard),
        Command::Shard(Shard::Init(init)) => Change::ShardInit(init),
        Command::Shard(Shard::Remove(shard)) => Change::ShardRemove(shard),
        Command::Reparent(Reparent::Planned(reparent)) => Change::ReparentPlanned(reparent),
        Command::Reparent(Reparent::Emergency(reparent)) => Change::ReparentEmergency(reparent),
        Command::Recovery(Recovery::Pause(pause)) => Change::RecoveryPause(pause),
        Command::Recovery(Recovery::Resume(shard)) => Change::RecoveryResume(shard),
        Command::Tablet(Tablet::Add(add)) => Change::TabletAdd(add),
        Command::Tablet(Tablet::Rebuild(tablet)) => Change::TabletRebuild(tablet),
        Command::Tablet(Tablet::Remove(tablet)) => Change::TabletRemove(tablet),
        Command::Tablet(Tablet::ChangeType(change)) => Change::TabletChangeType(change),
    };
    client()?.command(&change).map(Some)
}
