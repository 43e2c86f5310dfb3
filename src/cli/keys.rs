//! `shardgate keys`.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};

use super::client::Client;
use super::progress::{Board, bar};
use crate::control::arguments::{Command, NamedTables};
use crate::control::meters::Pass;

const POLL: Duration = Duration::from_millis(20);
/// Each question goes through the topology store.
const ASK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Keys {
    /// List the keys that span shards, and say how far each holds
    Status(Awaited),
    /// Enforce unique and foreign keys across shards, and list the rows that break them
    Enforce(Awaited),
    /// Leave keys to each shard's MySQL, which is faster but sees only its own rows
    Relax(NamedTables),
}

#[derive(Args)]
pub struct Awaited {
    #[command(flatten)]
    tables: NamedTables,
    /// Show progress, and return when the entries of lookups are built
    #[arg(long)]
    wait: bool,
}

/// Returns whether any pass is under way.
fn show(client: &Client, tables: &NamedTables, board: &mut Board) -> Result<bool> {
    let passes = client.command(&Command::KeysProgress(tables.clone()))?;
    let line = |pass: &Pass| {
        format!("  {}  {}", bar(pass.rows, pass.estimated_rows, false), pass.describe())
    };
    let lines = Vec::from_iter(serde_json::from_str::<Vec<Pass>>(&passes)?.iter().map(line));
    board.draw(&lines);
    Ok(!lines.is_empty())
}

fn wait_for_entries(client: &Client, tables: &NamedTables) -> Result<()> {
    let mut board = Board::new();
    while show(client, tables, &mut board)? {
        std::thread::sleep(ASK_INTERVAL);
    }
    Ok(())
}

fn enforce(client: &Client, tables: &NamedTables) -> Result<String> {
    std::thread::scope(|scope| {
        let command = scope.spawn(|| client.command(&Command::KeysEnforce(tables.clone())));
        let (mut board, mut asked) = (Board::new(), Instant::now());
        while !command.is_finished() {
            std::thread::sleep(POLL);
            if asked.elapsed() > ASK_INTERVAL {
                // The command itself tells of a gate that cannot be reached.
                show(client, tables, &mut board).ok();
                asked = Instant::now();
            }
        }
        command.join().map_err(|_| anyhow!("the command has panicked"))?
    })
}

pub fn run(client: &Client, command: Keys) -> Result<String> {
    match command {
        Keys::Status(Awaited { tables, wait }) => {
            if wait {
                wait_for_entries(client, &tables)?;
            }
            client.command(&Command::KeysStatus(tables))
        }
        Keys::Enforce(Awaited { tables, wait }) => {
            let report = enforce(client, &tables)?;
            if wait {
                wait_for_entries(client, &tables)?;
            }
            Ok(report)
        }
        Keys::Relax(tables) => client.command(&Command::KeysRelax(tables)),
    }
}
