//! Runs sysbench and reads its report.

use std::process::Command;

use crate::cluster::ROWS;

pub struct Workload {
    pub name: &'static str,
    /// The script and its options.
    pub script: &'static str,
    pub clients: usize,
    /// Through which gates it runs.
    pub gates: &'static [Gate],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    OneShard,
    TwoShards,
    TwoShardsUnbatched,
}

const TEXT: &str = "oltp_point_select --db-ps-mode=disable";
const PREPARED: &str = "oltp_point_select";
const ONE: &[Gate] = &[Gate::OneShard];
const TWO: &[Gate] = &[Gate::TwoShards, Gate::TwoShardsUnbatched];
const TABLES: usize = 10;

pub const WORKLOADS: [Workload; 8] = [
    Workload { name: "Point select, text, 64 clients", script: TEXT, clients: 64, gates: ONE },
    Workload {
        name: "Point select, prepared, 64 clients",
        script: PREPARED,
        clients: 64,
        gates: ONE,
    },
    Workload { name: "Point select, text, 16 clients", script: TEXT, clients: 16, gates: TWO },
    Workload {
        name: "Point select, prepared, 16 clients",
        script: PREPARED,
        clients: 16,
        gates: TWO,
    },
    Workload {
        name: "10 tables, 20 shapes, 10% writes, 16 clients",
        script: "oltp_read_write --tables=10 --skip-trx --point-selects=9 --range-selects=off \
            --index-updates=0 --non-index-updates=1 --delete-inserts=0",
        clients: 16,
        gates: TWO,
    },
    Workload { name: "Point select, text, 1 client", script: TEXT, clients: 1, gates: ONE },
    Workload {
        name: "`oltp_read_write`, 8 clients",
        script: "oltp_read_write",
        clients: 8,
        gates: ONE,
    },
    Workload {
        name: "Results of 2,000 rows, 4 clients",
        script: "oltp_read_only --db-ps-mode=disable --skip-trx --range-size=2000 --point-selects=0 \
            --sum-ranges=0 --order-ranges=0 --distinct-ranges=0",
        clients: 4,
        gates: ONE,
    },
];

pub struct Report {
    pub queries: f64,
    pub per_second: f64,
    pub p99_us: f64,
}

/// A port on the loopback interface where app/app can use `database`.
#[derive(Clone, Copy)]
pub struct Target {
    pub port: u16,
    pub database: &'static str,
}

impl Target {
    pub fn prepare(self) {
        self.sysbench(&format!("oltp_read_write --tables={TABLES} prepare"));
    }

    pub fn run(self, Workload { script, clients, .. }: &Workload, seconds: usize) -> Report {
        let text = self.sysbench(&format!(
            "{script} --threads={clients} --time={seconds} --rand-type=uniform --histogram run"
        ));
        // Transactions that write meet a rare deadlock on any path, and start again.
        let queries = number(&text, "queries:");
        let allowed = if *script == "oltp_read_write" { queries / 1000.0 } else { 0.0 };
        let is_sound = queries > 0.0 && number(&text, "ignored errors:") <= allowed;
        assert!(is_sound && number(&text, "reconnects:") == 0.0, "sysbench met errors:\n{text}");
        // The summary rounds latencies to 10 µs. The histogram is finer.
        Report {
            queries,
            per_second: queries / number(&text, "total time:"),
            p99_us: percentile_ms(&text, 0.99) * 1000.0,
        }
    }

    fn sysbench(self, arguments: &str) -> String {
        let output = Command::new("sysbench")
            .args(["--db-driver=mysql", "--mysql-host=127.0.0.1"])
            .args(["--mysql-user=app", "--mysql-password=app"])
            .arg(format!("--mysql-port={}", self.port))
            .arg(format!("--mysql-db={}", self.database))
            .arg(format!("--table-size={ROWS}"))
            .args(arguments.split_whitespace())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && !text.contains("FATAL"), "sysbench failed:\n{text}");
        text
    }
}

/// The first number on the line that starts with `label`.
fn number(report: &str, label: &str) -> f64 {
    let rest = report.lines().find_map(|line| line.trim_start().strip_prefix(label));
    rest.and_then(|rest| rest.split_whitespace().next()?.trim_end_matches('s').parse().ok())
        .unwrap_or_else(|| panic!("sysbench did not report `{label}`:\n{report}"))
}

/// Reads the histogram, whose lines are like `0.052 |*****    1234`.
fn percentile_ms(report: &str, fraction: f64) -> f64 {
    let bucket = |line: &str| -> Option<(f64, f64)> {
        let (value, bar) = line.split_once('|')?;
        Some((value.trim().parse().ok()?, bar.trim_start_matches('*').trim().parse().ok()?))
    };
    let buckets: Vec<_> = report.lines().filter_map(bucket).collect();
    let mut remaining = fraction * buckets.iter().map(|(_, count)| count).sum::<f64>();
    let found = buckets.iter().find(|(_, count)| {
        remaining -= count;
        remaining <= 0.0
    });
    found.unwrap_or_else(|| panic!("sysbench printed no histogram:\n{report}")).0
}
