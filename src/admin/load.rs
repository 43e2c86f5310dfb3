//! The load that this gate puts on each shard, the sizes of shards and tables, and whether clients
//! suffer. Fields may be added, never renamed.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::sizes::Reading;
use crate::catalog::{Keyspace, View};
use crate::gate::Gate;
use crate::gate::activity::RequestCounts;
use crate::health::load::{self, BUCKET_MICROS, RECENT_SECONDS, Totals};
use crate::routing::sizes::Size;
use crate::routing::vschema::Layout;

/// Clients suffer from this mean latency on, from this share of errors, and from such a statement.
const SLOW_MILLIS: f64 = 500.0;
const FAILING_SHARE: f64 = 0.05;
const LEAST_ERRORS: u64 = 5;
const LONG_SECONDS: u64 = 10;
const MAX_TABLES: usize = 100;

#[derive(Debug, Serialize, Deserialize)]
pub struct Load {
    /// The gate whose figures these are, and how many there are in all.
    pub gate: String,
    pub gates: usize,
    pub clients: usize,
    #[serde(flatten)]
    pub requests: Rates,
    /// What clients suffer from, in words.
    pub troubles: Vec<String>,
    pub shards: Vec<ShardLoad>,
    /// The largest.
    pub tables: Vec<Table>,
}

/// Over the last few seconds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Rates {
    pub per_second: f64,
    pub errors_per_second: f64,
    pub mean_millis: f64,
}

impl Rates {
    fn new(count: u64, errors: u64, micros: u64, seconds: usize) -> Self {
        Self {
            per_second: count as f64 / seconds as f64,
            errors_per_second: errors as f64 / seconds as f64,
            mean_millis: micros as f64 / 1000.0 / count.max(1) as f64,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShardLoad {
    pub keyspace: String,
    pub shard: String,
    #[serde(flatten)]
    pub statements: Rates,
    /// Of the statements that go to its keyspace's shards.
    pub share: f64,
    pub rows: Option<u64>,
    pub bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Table {
    pub keyspace: String,
    pub table: String,
    /// `sharded`, `reference` or `whole`.
    pub layout: String,
    /// The columns of its shard key.
    pub key: Vec<String>,
    pub rows: u64,
    pub bytes: u64,
}

fn keyspaces(view: &View) -> impl Iterator<Item = &Keyspace> {
    view.keyspaces.values().filter(|keyspace| !keyspace.is_standby())
}

fn shards(keyspace: &Keyspace, sizes: &Reading) -> Vec<ShardLoad> {
    let mut shards = Vec::from_iter(keyspace.shards.iter().map(|(name, shard)| {
        let (recent, seconds) = shard.with_load(&keyspace.name, load::Load::recent);
        let size = sizes.get(&keyspace.name).and_then(|own| own.shards.get(name));
        ShardLoad {
            keyspace: keyspace.name.to_string(),
            shard: name.to_string(),
            statements: Rates::new(recent.statements(), recent.errors, recent.micros, seconds),
            share: 0.0,
            rows: size.map(|size| size.rows),
            bytes: size.map(Size::bytes),
        }
    }));
    let total: f64 = shards.iter().map(|shard| shard.statements.per_second).sum();
    for shard in shards.iter_mut().filter(|_| total > 0.0) {
        shard.share = shard.statements.per_second / total;
    }
    shards
}

fn tables(view: &View, sizes: &Reading) -> Vec<Table> {
    let mut tables = Vec::new();
    for keyspace in keyspaces(view) {
        for (name, size) in sizes.get(&keyspace.name).iter().flat_map(|own| &own.tables) {
            let (layout, key) = match keyspace.record.vschema.layout(name) {
                Some(Layout::Keyed { columns, .. }) => ("sharded", columns),
                Some(Layout::Reference) => ("reference", Vec::new()),
                Some(Layout::Pinned(_)) | None => ("whole", Vec::new()),
            };
            tables.push(Table {
                keyspace: keyspace.name.to_string(),
                table: name.clone(),
                layout: layout.into(),
                key: key.into_iter().map(|(column, _)| column).collect(),
                rows: size.rows,
                bytes: size.bytes(),
            });
        }
    }
    tables.sort_by_key(|table| std::cmp::Reverse(table.bytes));
    tables.truncate(MAX_TABLES);
    tables
}

fn troubles(recent: &RequestCounts, shards: &[ShardLoad], longest_seconds: u64) -> Vec<String> {
    let mut troubles = Vec::new();
    let mean = recent.total_micros as f64 / 1000.0 / recent.requests.max(1) as f64;
    if mean >= SLOW_MILLIS {
        troubles.push(format!("Requests take {:.1} s on average", mean / 1000.0));
    }
    let failing = recent.errors as f64 / recent.requests.max(1) as f64;
    if recent.errors >= LEAST_ERRORS && failing >= FAILING_SHARE {
        troubles.push(format!("{:.0}% of requests fail", failing * 100.0));
    }
    let millis = |shard: &ShardLoad| shard.statements.mean_millis;
    let slowest = shards.iter().max_by(|a, b| millis(a).total_cmp(&millis(b)));
    if let Some(slowest @ ShardLoad { keyspace, shard, .. }) = slowest
        && millis(slowest) >= SLOW_MILLIS
    {
        let seconds = millis(slowest) / 1000.0;
        troubles.push(format!("Shard {keyspace}/{shard} takes {seconds:.1} s on average"));
    }
    if longest_seconds >= LONG_SECONDS {
        troubles.push(format!("A statement has run for {longest_seconds} s"));
    }
    troubles
}

impl Load {
    pub fn gather(gate: &Gate, view: &View, sizes: &Reading, (name, gates): (&str, usize)) -> Self {
        let (recent, seconds) = gate.history.lock().last(RECENT_SECONDS);
        let shards = Vec::from_iter(keyspaces(view).flat_map(|keyspace| shards(keyspace, sizes)));
        Self {
            gate: name.into(),
            gates,
            clients: gate.clients(),
            requests: Rates::new(recent.requests, recent.errors, recent.total_micros, seconds),
            troubles: troubles(&recent, &shards, gate.longest_request().as_secs()),
            tables: tables(view, sizes),
            shards,
        }
    }
}

/// In Prometheus's text format. The names of keyspaces and shards need no escapes.
pub fn metrics(view: &View, sizes: &Reading) -> String {
    const DURATION: &str = "shardgate_shard_duration_seconds";
    let mut durations = format!("# TYPE {DURATION} histogram\n");
    let mut errors = String::from("# TYPE shardgate_shard_errors_total counter\n");
    let mut rows = String::from("# TYPE shardgate_shard_rows gauge\n");
    let mut bytes = String::from("# TYPE shardgate_shard_size_bytes gauge\n");
    let line =
        |text: &mut String, line: std::fmt::Arguments<'_>| writeln!(text, "{line}").unwrap_or(());
    for keyspace in keyspaces(view) {
        for (name, shard) in &keyspace.shards {
            let labels = format!("keyspace=\"{}\",shard=\"{name}\"", keyspace.name);
            let totals: Totals = shard.with_load(&keyspace.name, load::Load::totals);
            let bounds = BUCKET_MICROS.iter().map(|micros| (*micros as f64 / 1e6).to_string());
            let mut count = 0;
            for (bound, more) in bounds.chain(["+Inf".into()]).zip(totals.buckets) {
                count += more;
                line(
                    &mut durations,
                    format_args!("{DURATION}_bucket{{{labels},le=\"{bound}\"}} {count}"),
                );
            }
            let sum = totals.micros as f64 / 1e6;
            line(&mut durations, format_args!("{DURATION}_sum{{{labels}}} {sum}"));
            line(&mut durations, format_args!("{DURATION}_count{{{labels}}} {count}"));
            line(
                &mut errors,
                format_args!("shardgate_shard_errors_total{{{labels}}} {}", totals.errors),
            );
            if let Some(size) = sizes.get(&keyspace.name).and_then(|own| own.shards.get(name)) {
                line(&mut rows, format_args!("shardgate_shard_rows{{{labels}}} {}", size.rows));
                line(
                    &mut bytes,
                    format_args!("shardgate_shard_size_bytes{{{labels}}} {}", size.bytes()),
                );
            }
        }
    }
    [durations, errors, rows, bytes].join("\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn latency_errors_and_a_long_statement_are_troubles() {
        let verdict = |millis, errors, longest| {
            let mut counts = RequestCounts::default();
            (0..100).for_each(|at| counts.count(Duration::from_millis(millis), at < errors));
            troubles(&counts, &[], longest).join("; ")
        };
        assert_eq!(verdict(499, 4, 9), "");
        assert_eq!(
            verdict(6000, 5, 10),
            "Requests take 6.0 s on average; 5% of requests fail; A statement has run for 10 s"
        );
    }
}
