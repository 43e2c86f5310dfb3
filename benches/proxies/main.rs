//! The gate against its peers on real MySQL, and the gate at its limits. Linux only.
//!
//! `cargo bench --bench proxies [-- SECTION…]` prints Markdown; progress goes to stderr.
//!
//! | Variable          | Default | Meaning                               |
//! |-------------------|---------|---------------------------------------|
//! | `BENCH_ROUNDS`    | 3       | Runs of each workload on each path    |
//! | `BENCH_SECONDS`   | 5       | The length of one run                 |
//! | `BENCH_CLIENTS`   | 5000    | Clients that are connected at once    |
//! | `BENCH_RESULT_MB` | 1000    | The size of a result or transaction   |
//! | `BENCH_ROWS`      | 2000000 | Rows in a backlog and in a copy       |
#![allow(clippy::unwrap_used)]

mod capacity;
#[allow(dead_code)]
#[path = "../../tests/support/client.rs"]
mod client;
mod cluster;
#[allow(dead_code)]
#[path = "../../tests/support/consumer.rs"]
mod consumer;
mod copy;
#[allow(dead_code)]
#[path = "../../tests/support/demo.rs"]
mod demo;
mod pauses;
mod process;
mod speed;
mod streams;
mod sysbench;

use std::env;

const SECTIONS: [&str; 5] = ["speed", "capacity", "pauses", "streams", "copy"];

struct Spread {
    min: f64,
    median: f64,
    max: f64,
}

impl Spread {
    fn new(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self { min: values[0], median, max: values[last] }
    }

    fn show(&self, digits: usize) -> String {
        format!("{:.digits$} ({:.digits$}–{:.digits$})", self.median, self.min, self.max)
    }
}

fn spread(values: Vec<f64>, digits: usize) -> String {
    Spread::new(values).show(digits)
}

/// A positive number from the environment.
fn setting(name: &str, default: usize) -> usize {
    let Ok(text) = env::var(name) else { return default };
    let number = text.parse().ok().filter(|number| *number > 0);
    number.unwrap_or_else(|| panic!("{name} must be a positive number, not `{text}`"))
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let sections: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    for section in &sections {
        assert!(SECTIONS.contains(&section.as_str()), "`{section}`: use one of {SECTIONS:?}");
    }
    let wanted = |name| sections.is_empty() || sections.iter().any(|section| section == name);
    if cfg!(debug_assertions) {
        println!("This is a debug build: its figures mean nothing.\n");
    }
    let (rounds, rows, megabytes) = (
        setting("BENCH_ROUNDS", 3),
        setting("BENCH_ROWS", 2_000_000),
        setting("BENCH_RESULT_MB", 1000),
    );
    if wanted("speed") {
        speed::run(rounds, setting("BENCH_SECONDS", 5)).await;
    }
    if wanted("capacity") {
        capacity::run(setting("BENCH_CLIENTS", 5000), megabytes).await;
    }
    if wanted("pauses") {
        pauses::run();
    }
    if wanted("streams") {
        streams::run(rounds, rows, megabytes);
    }
    if wanted("copy") {
        copy::run(rounds, rows);
    }
}
