//! `shardgate doctor` for people.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;

use super::client::Client;
use super::table::word;
use crate::control::arguments::{Command, Doctor};
use crate::control::doctor::{Finding, Level, Report};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    doctor: Doctor,
    #[arg(long)]
    json: bool,
}

pub fn describe(Finding { level, place, finding, fix, safe }: &Finding) -> String {
    let how =
        if *safe && *level != Level::Fixed { " (`shardgate doctor --fix` does it)" } else { "" };
    format!("{}: {place}: {finding}\n    fix: {fix}{how}\n", word(level))
}

/// Prints the report, and fails if a problem remains.
pub fn run(client: &Client, Arguments { doctor, json }: Arguments) -> Result<()> {
    let mut text = client.command(&Command::Doctor(doctor))?;
    let Report { findings } = serde_json::from_str(&text)?;
    let [problems, warnings] = [Level::Problem, Level::Warning]
        .map(|level| findings.iter().filter(|own| own.level == level).count());
    if !json {
        text = format!(
            "{}problems: {problems}; warnings: {warnings}",
            findings.iter().map(describe).collect::<String>()
        );
    }
    drop(writeln!(std::io::stdout(), "{text}"));
    ensure!(problems == 0, "the problems above need mending");
    Ok(())
}
