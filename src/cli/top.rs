//! `shardgate top`: one gate's load, drawn anew each second.

use std::io::{IsTerminal, Write, stdout};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};
use ureq::http::Method;

use super::client::Client;
use super::table::{percent, plain, table};
use crate::admin::load::{Load, Rates};
use crate::gate::hot_keys::HotKey;
use crate::gate::processes::Process;

/// The rows of each part, where the output is no terminal.
const ROWS: usize = 20;
/// The lines that are no rows: the heading, and each part's header and gap.
const FRAME_LINES: usize = 9;

/// What `top --json` prints. Fields may be added, never renamed.
#[derive(Serialize)]
struct Reading {
    #[serde(flatten)]
    load: Load,
    /// `None` without the token.
    hot_keys: Option<Vec<HotKey>>,
    /// Those that have a statement or a transaction under way, the oldest first.
    processes: Vec<Process>,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(default)]
    hot_keys: Vec<HotKey>,
    #[serde(default)]
    processes: Vec<Process>,
}

fn get<T: DeserializeOwned>(client: &Client, path: &str) -> Result<T> {
    Ok(serde_json::from_str(&client.call(Method::GET, path, b"")?)?)
}

impl Reading {
    fn take(client: &Client) -> Result<Self> {
        let mut load: Load = get(client, "load")?;
        load.shards.sort_by(|a, b| b.statements.per_second.total_cmp(&a.statements.per_second));
        let Listed { mut processes, .. } = get(client, "processes?running")?;
        processes.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let hot_keys = get(client, "hot-keys").ok().map(|own: Listed| own.hot_keys);
        Ok(Self { load, hot_keys, processes })
    }

    fn heading(&self) -> String {
        let Load { gate, gates, clients, requests, troubles, .. } = &self.load;
        let [rate, mean, errors] = cells(requests);
        let whose = if *gates > 1 { format!(", one of {gates}") } else { String::new() };
        let verdict = if troubles.is_empty() {
            "Requests are served well".into()
        } else {
            troubles.join("; ")
        };
        format!(
            "Gate {}{whose}: {clients} clients, {rate} requests/s, {mean} ms mean, {errors} errors/s\n{}",
            plain(gate),
            plain(&verdict)
        )
    }

    fn draw(&self, rows: [usize; 3]) -> String {
        let shards = self.load.shards.iter().take(rows[0]).map(|own| {
            let [rate, mean, errors] = cells(&own.statements);
            let size = own.bytes.map_or("-".into(), |bytes| ByteSize(bytes).to_string());
            [
                format!("{}/{}", own.keyspace, own.shard),
                percent(own.share),
                rate,
                mean,
                errors,
                size,
            ]
        });
        let shards =
            table(["SHARD", "SHARE", "STATEMENTS/S", "MEAN MS", "ERRORS/S", "SIZE"], shards);
        let key = |own: &HotKey| {
            [
                format!("{}.{}", own.keyspace, own.table),
                percent(own.share),
                format!("{:.0}", own.statements_per_second),
                own.shards.join(","),
                format!("{} = {}", own.column, own.value),
            ]
        };
        let keys = match self.hot_keys.as_deref() {
            None => "Hot keys need the gate's admin.token in the config.".into(),
            Some([]) => "No key stands out.".into(),
            Some(keys) => {
                let header = ["TABLE", "SHARE", "STATEMENTS/S", "SHARD", "HOT KEY"];
                table(header, keys.iter().take(rows[1]).map(key))
            }
        };
        let process = |own: &Process| {
            let (seconds, sql) =
                (format!("{:.1}", own.seconds), own.sql.clone().unwrap_or_default());
            [own.id.to_string(), own.user.clone(), seconds, own.state(), sql]
        };
        let processes = match self.processes.as_slice() {
            [] => "No statement is running.".into(),
            all => {
                let header = ["ID", "USER", "SECONDS", "STATE", "STATEMENT"];
                table(header, all.iter().take(rows[2]).map(process))
            }
        };
        [self.heading(), shards, keys, processes].join("\n\n")
    }

    /// Shares the lines of a screen out among the parts.
    fn fit(&self, lines: usize) -> [usize; 3] {
        let room = lines.saturating_sub(FRAME_LINES).max(3);
        let keys = self.hot_keys.as_ref().map_or(0, Vec::len).min(room / 3);
        let shards = self.load.shards.len().min(room - keys - self.processes.len().min(room / 3));
        [shards, keys, room - keys - shards]
    }
}

fn cells(rates: &Rates) -> [String; 3] {
    let Rates { per_second, mean_millis, errors_per_second } = rates;
    [format!("{per_second:.0}"), format!("{mean_millis:.1}"), format!("{errors_per_second:.1}")]
}

/// As much of a line as fits, with a mark where it is cut.
fn clipped(line: &str, columns: usize) -> String {
    if line.width() <= columns {
        return line.into();
    }
    let mut used = 0;
    let fits = |char: &char| {
        used += char.width().unwrap_or(0);
        used < columns
    };
    line.chars().take_while(fits).chain(['…']).collect()
}

/// On a terminal it goes on until it is interrupted. Elsewhere it gives one reading.
pub fn run(client: &Client, json: bool) -> Result<String> {
    let mut reading = Ok(Reading::take(client)?);
    if json {
        return Ok(serde_json::to_string(&reading?)?);
    } else if !stdout().is_terminal() {
        return Ok(reading?.draw([ROWS; 3]));
    }
    loop {
        let size = rustix::termios::tcgetwinsize(stdout()).ok().filter(|size| size.ws_row > 0);
        let (lines, columns) = size.map_or((24, 80), |size| (size.ws_row, size.ws_col));
        let screen = match &reading {
            Ok(own) => own.draw(own.fit(lines.into())),
            Err(error) => plain(&format!("{error:#}")),
        };
        let screen = Vec::from_iter(screen.lines().map(|line| clipped(line, columns.into())));
        write!(stdout(), "\x1b[H\x1b[K{}\n\x1b[J", screen.join("\n\x1b[K"))?;
        stdout().flush()?;
        std::thread::sleep(Duration::from_secs(1));
        reading = Reading::take(client);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_cut_says_so_and_fits() {
        let lines = ["id = 48", "id = 480", "k = 漢字"];
        assert_eq!(lines.map(|line| clipped(line, 7)), ["id = 48", "id = 4…", "k = 漢…"]);
    }
}
