//! The gate against its peers on real MySQL, and the gate at its limits. Linux only.
//!
//! `cargo bench --bench proxies [-- SECTION…]` prints Markdown.
//!
//! | Variable          | Default | Meaning                               |
//! |-------------------|---------|---------------------------------------|
//! | `BENCH_ROUNDS`    | 3       | Rounds; short ones are thrice as many |
//! | `BENCH_SECONDS`   | 2       | The length of a short round           |
//! | `BENCH_CLIENTS`   | 5000    | Clients that are connected at once    |
//! | `BENCH_RESULT_MB` | 1000    | The size of a result or transaction   |
//! | `BENCH_ROWS`      | 2000000 | Rows in a backlog and in a copy       |
//! | `BENCH_SHARDS`    | 1000    | Shards of scripted servers            |
//! | `BENCH_WORK`      |         | Only the `speed` rows with this text  |
#![allow(clippy::unwrap_used)]

mod capacity;
mod clients;
mod cluster;
mod commits;
mod copy;
mod fleet;
mod pauses;
mod speed;
mod split;
mod streams;
#[path = "../../tests/support/mod.rs"]
mod support;
mod sysbench;
mod tables;
mod transfers;

use std::env;

use crate::support::process::setting;

const SECTIONS: [&str; 12] = [
    "speed",
    "split",
    "clients",
    "transfers",
    "commits",
    "capacity",
    "pauses",
    "streams",
    "copy",
    "switches",
    "migration",
    "fleet",
];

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

/// The results of each contender, by round. Each round starts with another, so that none always
/// runs first.
fn in_turns<T>(rounds: usize, contenders: usize, mut run: impl FnMut(usize) -> T) -> Vec<Vec<T>> {
    let mut results: Vec<Vec<T>> = (0..contenders).map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for at in (round..round + contenders).map(|turn| turn % contenders) {
            results[at].push(run(at));
        }
    }
    results
}

/// A table row of two contenders' results, and their ratio in each round.
fn print_comparison(figure: &str, results: &[Vec<f64>], digits: usize) {
    let ratios = results[0].iter().zip(&results[1]).map(|(ours, theirs)| ours / theirs);
    let [ours, theirs] = [0, 1].map(|at| spread(results[at].clone(), digits));
    println!("| {figure} | {ours} | {theirs} | {} |", spread(ratios.collect(), 2));
}

fn main() {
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
    // Ratios near one need many short rounds to stand out from the machine's noise.
    let (many_rounds, seconds) = (rounds * 3, setting("BENCH_SECONDS", 2));
    if wanted("speed") {
        speed::run(many_rounds, seconds);
    }
    if wanted("split") {
        split::run(many_rounds);
    }
    if wanted("clients") {
        clients::run(many_rounds, seconds);
    }
    if wanted("transfers") {
        transfers::run(many_rounds, seconds);
    }
    if wanted("commits") {
        commits::run(many_rounds);
    }
    if wanted("capacity") {
        support::process::block_on(capacity::run(setting("BENCH_CLIENTS", 5000), megabytes));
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
    if wanted("switches") {
        tables::pauses();
    }
    if wanted("migration") {
        tables::migration(rounds, rows);
    }
    if wanted("fleet") {
        fleet::run(setting("BENCH_SHARDS", 1000));
    }
}
