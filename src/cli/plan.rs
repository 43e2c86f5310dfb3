//! `shardgate plan` for people.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ureq::http::Method;

use super::client::Client;
use super::table::{percent, table, word};
use super::{keyspace_name, read_file};
use crate::advice::{Report, StatementReport, TableReport};
use crate::routing::forecast::Route;

/// How many of the statements that need several shards are shown.
const SHOWN: usize = 10;

#[derive(Args)]
pub struct Arguments {
    #[arg(value_parser = keyspace_name)]
    keyspace: String,
    /// Judge this VSchema, and propose none
    #[arg(long, value_name = "FILE")]
    vschema: Option<PathBuf>,
    /// Write the VSchema here, for `vschema apply`
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many even shards to work the skew out for [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..=256))]
    shards: Option<u16>,
    #[arg(long)]
    json: bool,
}

fn describe(report: &Report) -> String {
    let row = |own: &TableReport| {
        let layout = match own.key.is_empty() {
            true => own.layout.clone(),
            false => format!("by {}", own.key.join(", ")),
        };
        [
            own.table.clone(),
            own.rows.to_string(),
            layout,
            own.fullest_shard.map(percent).unwrap_or_default(),
            own.reason.clone(),
        ]
    };
    let fullest = format!("FULLEST OF {}", report.shards);
    let mut parts =
        vec![table(["TABLE", "ROWS", "LAYOUT", &fullest, "WHY"], report.tables.iter().map(row))];
    let runs: u64 = report.statements.iter().map(|own| own.count).sum();
    if runs == 0 {
        parts.push(
            "No statement has been seen yet. Let the application work for a while, and plan again."
                .into(),
        );
    } else {
        let shares = report
            .routes
            .iter()
            .map(|(route, share)| format!("\n  {:>4}  {}", percent(*share), route.describe()));
        parts.push(format!(
            "Of {runs} statements seen, in {} shapes:{}\n{} of the writes would span shards.",
            report.statements.len(),
            shares.collect::<String>(),
            percent(report.spanning_writes)
        ));
    }
    let wide =
        report.statements.iter().filter(|own| matches!(own.route, Route::Scatter | Route::Gather));
    let line = |own: &StatementReport| {
        [own.count.to_string(), word(&own.route), format!("{:.150}", own.sql)]
    };
    if wide.clone().next().is_some() {
        parts.push(table(
            ["RUNS", "ROUTE", "MOST FREQUENT ON SEVERAL SHARDS"],
            wide.take(SHOWN).map(line),
        ));
    }
    parts.extend(report.notes.iter().map(|note| format!("note: {note}")));
    parts.extend(report.problems.iter().map(|own| {
        format!("problem: {} `{}` {}\n    fix: {}", own.kind, own.name, own.problem, own.way_out)
    }));
    if report.problems.is_empty() {
        parts.push("Nothing would stop working.".into());
    }
    parts.join("\n\n").replace(|char: char| char.is_control() && char != '\n', " ")
}

/// Prints the report, and fails if something would stop working.
pub fn run(
    client: &Client,
    Arguments { keyspace, vschema, output, shards, json }: Arguments,
) -> Result<()> {
    let given = vschema.as_deref().map(read_file).transpose()?;
    ensure!(given.as_ref().is_none_or(|file| !file.is_empty()), "the file of --vschema is empty");
    let path = format!(
        "plan/{keyspace}{}",
        shards.map(|count| format!("?shards={count}")).unwrap_or_default()
    );
    let text = client.call(Method::POST, &path, &given.unwrap_or_default())?;
    let report: Report = serde_json::from_str(&text)?;
    drop(writeln!(std::io::stdout(), "{}", if json { text } else { describe(&report) }));
    if let Some(path) = output {
        let file = serde_json::to_string_pretty(&report.vschema)? + "\n";
        std::fs::write(&path, file).with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(
        report.problems.is_empty(),
        "things that would stop working: {}",
        report.problems.len()
    );
    Ok(())
}
