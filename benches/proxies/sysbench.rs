//! Runs sysbench's `oltp_point_select` and reads its report.

use std::process::Command;

use crate::cluster::ROWS;

pub struct Workload {
    pub name: &'static str,
    pub prepared: bool,
    pub clients: usize,
}

pub struct Report {
    pub queries: f64,
    pub per_second: f64,
    pub mean_us: f64,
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
        self.sysbench(&["prepare"]);
    }

    pub fn run(self, workload: &Workload, seconds: usize) -> Report {
        let text = self.sysbench(&[
            &format!("--threads={}", workload.clients),
            &format!("--time={seconds}"),
            if workload.prepared { "--db-ps-mode=auto" } else { "--db-ps-mode=disable" },
            "--rand-type=uniform",
            "--histogram",
            "run",
        ]);
        let failures = number(&text, "ignored errors:") + number(&text, "reconnects:");
        let queries = number(&text, "queries:");
        assert!(failures == 0.0 && queries > 0.0, "sysbench met errors:\n{text}");
        // The summary rounds latencies to 10 µs. The sum and the histogram are finer.
        Report {
            queries,
            per_second: queries / number(&text, "total time:"),
            mean_us: number(&text, "sum:") * 1000.0 / queries,
            p99_us: percentile_ms(&text, 0.99) * 1000.0,
        }
    }

    fn sysbench(self, arguments: &[&str]) -> String {
        let output = Command::new("sysbench")
            .args(["oltp_point_select", "--db-driver=mysql", "--mysql-host=127.0.0.1"])
            .args(["--mysql-user=app", "--mysql-password=app"])
            .arg(format!("--mysql-port={}", self.port))
            .arg(format!("--mysql-db={}", self.database))
            .arg(format!("--table-size={ROWS}"))
            .args(arguments)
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
