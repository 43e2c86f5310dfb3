//! `shardgate reshard`, `move-tables`, `rekey` and `vdiff`.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use clap::{Args, Subcommand};

use super::client::Client;
use super::progress::{self, Board};
use super::table::{table, word};
use crate::control::arguments::{
    self, Checks, Command, CreateMove, CreateRekey, CreateReshard, NamedWorkflow, SwitchTraffic,
};
use crate::routing::vschema::VSchema;
use crate::topology::workflow::{Kind, REVERSE};
use crate::workflow::diff::Report;
use crate::workflow::progress::{ShardProgress, State, WorkflowStatus};
use crate::workflow::traffic::list;

const POLL: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub enum Reshard {
    /// Copy shards into new ones, and keep those up to date
    Create {
        #[command(flatten)]
        create: CreateReshard,
        /// Show progress, and return when the targets have caught up
        #[arg(long)]
        wait: bool,
    },
    #[command(flatten)]
    Step(Step),
}

#[derive(Subcommand)]
pub enum MoveTables {
    /// Copy tables into KEYSPACE from another, and keep them up to date
    Create {
        #[command(flatten)]
        create: CreateMove,
        /// Show progress, and return when the copy has caught up
        #[arg(long)]
        wait: bool,
    },
    #[command(flatten)]
    Step(Step),
    /// Stop leading statements in a keyspace to the tables that have left it
    DropRoutes(arguments::DropRoutes),
}

#[derive(Subcommand)]
pub enum Rekey {
    /// Copy the tables that a VSchema places otherwise, and keep the copies up to date
    Create {
        #[command(flatten)]
        workflow: NamedWorkflow,
        /// The tables that it lacks stay as they are
        #[arg(long, value_name = "FILE")]
        vschema: PathBuf,
        #[command(flatten)]
        checks: Checks,
        /// Show progress, and return when the copy has caught up
        #[arg(long)]
        wait: bool,
    },
    #[command(flatten)]
    Step(Step),
}

/// What follows `create` in every kind of workflow.
#[derive(Subcommand)]
pub enum Step {
    /// Show a workflow's progress, and where traffic goes
    Status {
        #[command(flatten)]
        workflow: NamedWorkflow,
        /// Show progress, and return when the workflow has caught up
        #[arg(long)]
        wait: bool,
        #[arg(long)]
        json: bool,
    },
    /// Move reads and writes to the targets
    SwitchTraffic(arguments::SwitchTraffic),
    /// Move them back to the sources
    ReverseTraffic(arguments::SwitchTraffic),
    /// End a workflow whose traffic has moved, and retire its sources
    Complete(arguments::CompleteWorkflow),
    /// End a workflow whose writes have not moved, and empty its targets
    Cancel(arguments::CancelWorkflow),
}

#[derive(Args)]
pub struct Vdiff {
    #[command(flatten)]
    diff: arguments::Diff,
    #[arg(long)]
    json: bool,
}

fn bar(shard: &ShardProgress) -> String {
    let ShardProgress { rows, estimated_rows, rows_per_second, .. } = shard;
    let mut facts = vec![word(&shard.state), format!("{rows} rows")];
    if let Some(table) = &shard.table {
        facts = vec![
            format!("{} {table}", facts[0]),
            format!("{rows} of ~{estimated_rows} rows"),
            format!("{rows_per_second}/s"),
        ];
        facts.extend(
            shard.seconds_left.map(|left| {
                format!("{} left", humantime::format_duration(Duration::from_secs(left)))
            }),
        );
    }
    facts.push(shard.lag_seconds.map_or("lag ?".into(), |lag| format!("lag {lag:.1}s")));
    let bar = progress::bar(*rows, *estimated_rows, shard.state == State::Following);
    format!("  {:8} {bar}  {}", shard.shard, facts.join(", "))
}

pub fn describe(status: &WorkflowStatus) -> String {
    let WorkflowStatus { keyspace, workflow, running, .. } = status;
    let tables = list(&status.tables);
    let mut lines = vec![match status.kind {
        Kind::Reshard => format!(
            "workflow {keyspace}/{workflow}: {} -> {}",
            list(&status.sources),
            list(&status.targets)
        ),
        Kind::MoveTables => format!(
            "workflow {keyspace}/{workflow}: moves {tables} from {}",
            status.source_keyspace
        ),
        Kind::Rekey => format!("workflow {keyspace}/{workflow}: rekeys {tables}"),
        Kind::Migration => format!("migration {keyspace}/{workflow}: alters {tables}"),
    }];
    lines.push(format!("  {running} is {}", word(&status.state)));
    lines.extend(status.shards.iter().map(bar));
    lines.extend(status.reason.as_ref().map(|reason| format!("  {reason}")));
    lines.extend(status.traffic.iter().map(|(kind, place)| format!("  {kind:7} traffic: {place}")));
    lines.join("\n")
}

fn find(
    client: &Client,
    NamedWorkflow { keyspace, workflow }: &NamedWorkflow,
) -> Result<WorkflowStatus> {
    let name = workflow.strip_suffix(REVERSE).unwrap_or(workflow);
    let is_it = |status: &WorkflowStatus| {
        status.keyspace == *keyspace
            && status.workflow == name
            && (name == workflow || status.running == *workflow)
    };
    let found = client.status()?.workflows.into_iter().find(is_it);
    found.with_context(|| format!("keyspace `{keyspace}` has no workflow `{workflow}`"))
}

fn wait(client: &Client, named: &NamedWorkflow) -> Result<WorkflowStatus> {
    let mut board = Board::new();
    loop {
        let status = find(client, named)?;
        let is_done = status.state == State::Following
            && status.shards.iter().all(|shard| shard.lag_seconds.is_some_and(|lag| lag <= 1.0));
        let lines: Vec<String> =
            status.shards.iter().map(bar).chain(status.reason.clone()).collect();
        board.draw(&lines);
        match status.state {
            _ if is_done => return Ok(status),
            State::Stopped => {
                bail!("the workflow has stopped: {}", status.reason.unwrap_or_default())
            }
            _ => std::thread::sleep(POLL),
        }
    }
}

/// At a terminal, shows what a dry run warns of and asks whether to go on. A script is never asked.
fn confirm(client: &Client, dry_run: &Command) -> Result<()> {
    let is_attended = std::io::stdin().is_terminal() && std::io::stderr().is_terminal();
    if is_attended && let Some((_, warnings)) = client.command(dry_run)?.split_once("\nwarning: ") {
        write!(std::io::stderr(), "warning: {warnings}\nGo on? [y/N] ")?;
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        ensure!(
            ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
            "nothing is changed"
        );
    }
    Ok(())
}

fn confirmed(
    client: &Client,
    switch: SwitchTraffic,
    command: fn(SwitchTraffic) -> Command,
) -> Result<Command> {
    if !(switch.dry_run || switch.strict || switch.force) {
        confirm(client, &command(SwitchTraffic { dry_run: true, ..switch.clone() }))?;
    }
    Ok(command(switch))
}

/// `command` gives the request with these checks.
fn create(
    client: &Client,
    named: &NamedWorkflow,
    (checks, waits): (Checks, bool),
    command: impl Fn(Checks) -> Command,
) -> Result<String> {
    if !(checks.dry_run || checks.strict) {
        confirm(client, &command(Checks { dry_run: true, ..checks }))?;
    }
    let created = client.command(&command(checks))?;
    if !waits || checks.dry_run {
        return Ok(created);
    }
    drop(writeln!(std::io::stderr(), "{created}"));
    Ok(describe(&wait(client, named)?))
}

/// All kinds of workflow share the controller's commands, so only the command line can tell a slip.
fn check_kind(client: &Client, kind: Kind, step: &Step) -> Result<()> {
    let named = match step {
        Step::Status { .. } => return Ok(()),
        Step::SwitchTraffic(own) | Step::ReverseTraffic(own) => &own.workflow,
        Step::Complete(own) => &own.workflow,
        Step::Cancel(own) => &own.workflow,
    };
    let name = named.workflow.strip_suffix(REVERSE).unwrap_or(&named.workflow);
    // The controller says what is wrong with an unknown name, or with a migration's.
    if let Ok(found) = find(client, &NamedWorkflow { workflow: name.into(), ..named.clone() }) {
        ensure!(
            found.kind == kind || found.kind == Kind::Migration,
            "workflow `{name}` is of another kind; use `shardgate {}`",
            found.kind.command()
        );
    }
    Ok(())
}

fn step(client: &Client, kind: Kind, step: Step) -> Result<String> {
    check_kind(client, kind, &step)?;
    client.command(&match step {
        Step::Status { workflow, wait: waits, json } => {
            let status = if waits { wait(client, &workflow) } else { find(client, &workflow) }?;
            return Ok(if json { serde_json::to_string(&status)? } else { describe(&status) });
        }
        Step::SwitchTraffic(switch) => confirmed(client, switch, Command::ReshardSwitchTraffic)?,
        Step::ReverseTraffic(switch) => confirmed(client, switch, Command::ReshardReverseTraffic)?,
        Step::Complete(complete) => Command::ReshardComplete(complete),
        Step::Cancel(cancel) => Command::ReshardCancel(cancel),
    })
}

pub fn reshard(client: &Client, command: Reshard) -> Result<String> {
    match command {
        Reshard::Create { create: asked, wait } => {
            let command =
                |checks| Command::ReshardCreate(CreateReshard { checks, ..asked.clone() });
            create(client, &asked.workflow, (asked.checks, wait), command)
        }
        Reshard::Step(own) => step(client, Kind::Reshard, own),
    }
}

pub fn move_tables(client: &Client, command: MoveTables) -> Result<String> {
    match command {
        MoveTables::Create { create: asked, wait } => {
            let command =
                |checks| Command::MoveTablesCreate(CreateMove { checks, ..asked.clone() });
            create(client, &asked.workflow, (asked.checks, wait), command)
        }
        MoveTables::Step(own) => step(client, Kind::MoveTables, own),
        MoveTables::DropRoutes(routes) => client.command(&Command::MoveTablesDropRoutes(routes)),
    }
}

pub fn rekey(client: &Client, command: Rekey) -> Result<String> {
    match command {
        Rekey::Create { workflow, vschema: file, checks, wait } => {
            let vschema = VSchema::parse(&super::read_file(&file)?).map_err(Error::msg);
            let vschema = vschema.with_context(|| file.display().to_string())?;
            let command = |checks| {
                Command::RekeyCreate(CreateRekey {
                    workflow: workflow.clone(),
                    vschema: vschema.clone(),
                    checks,
                })
            };
            create(client, &workflow, (checks, wait), command)
        }
        Rekey::Step(own) => step(client, Kind::Rekey, own),
    }
}

/// Prints the report, and fails if rows differ.
pub fn vdiff(client: &Client, Vdiff { diff, json }: Vdiff) -> Result<()> {
    let mut text = client.command(&Command::Vdiff(diff))?;
    let Report { tables } = serde_json::from_str(&text)?;
    if !json {
        let counts = tables.iter().map(|report| {
            let [compared, mismatched, missing, extra] =
                [report.rows_compared, report.mismatched, report.missing, report.extra]
                    .map(|count| count.to_string());
            [report.table.clone(), compared, mismatched, missing, extra]
        });
        text = table(["TABLE", "COMPARED", "MISMATCHED", "MISSING", "EXTRA"], counts);
        let samples: Vec<_> = tables
            .iter()
            .flat_map(|report| {
                report.samples.iter().map(|sample| {
                    [
                        report.table.clone(),
                        word(&sample.kind),
                        sample.shard.to_string(),
                        sample.key.clone(),
                        sample.columns.join(", "),
                    ]
                })
            })
            .collect();
        if !samples.is_empty() {
            text += &format!(
                "\n\n{}",
                table(["TABLE", "ROW IS", "SHARD", "KEY", "COLUMNS"], samples.into_iter())
            );
        }
    }
    drop(writeln!(std::io::stdout(), "{text}"));
    let differences: u64 = tables.iter().map(|report| report.differences()).sum();
    ensure!(differences == 0, "rows that differ: {differences}");
    if let Some(report) = tables.iter().find(|report| report.missing_entries > 0) {
        bail!(
            "{} rows of `{}` lack their entry in a lookup; run `shardgate keys enforce`",
            report.missing_entries,
            report.table
        );
    }
    Ok(())
}
