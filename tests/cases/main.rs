//! Every block of the case files gives what one plain MySQL gives.
//!
//! A block starts with `-- case: NAME` and has one statement on each line. A statement must succeed,
//! unless its line ends in ` -- fails`: then it must fail. Each block is a test for each number of
//! shards, such as `queries::found_rows::shards_4`, and `cargo test --test cases NAME` runs it.
//! With ` -- warns`, the number of its warnings may differ. An `alter vschema` goes to the gate alone.
#![allow(clippy::unwrap_used)]

mod case;
mod clusters;
mod marks;
mod runner;
#[path = "../support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::sync::Arc;

use case::{Case, Start};
use clusters::{Clusters, Pair};
use libtest_mimic::{Arguments, Trial};

/// Each file's name and text, the numbers of shards that its cases run on, and what they start with.
const FILES: [(&str, &str, &[u8], Start); 12] = [
    ("connection", include_str!("connection.sql"), &[1, 2], Start::Fixture),
    ("session", include_str!("session.sql"), &[1, 2], Start::Fixture),
    ("queries", include_str!("queries.sql"), &[1, 2, 4], Start::Fixture),
    ("gathers", include_str!("gathers.sql"), &[2], Start::Fixture),
    ("writes", include_str!("writes.sql"), &[2], Start::Fixture),
    ("ids", include_str!("ids.sql"), &[2], Start::Fixture),
    ("exact", include_str!("exact.sql"), &[1, 2, 4], Start::Empty),
    ("spellings", include_str!("spellings.sql"), &[2, 4], Start::Empty),
    ("whole", include_str!("whole.sql"), &[1, 2, 4], Start::Empty),
    ("schemas", include_str!("schemas.sql"), &[1, 2, 4], Start::Empty),
    ("keys", include_str!("keys.sql"), &[2, 4], Start::Empty),
    ("pushdown", include_str!("pushdown.sql"), &[2, 4], Start::Fixture),
];

fn trial(
    clusters: &Arc<Clusters>,
    name: String,
    shards: u8,
    test: impl FnOnce(&mut Pair) -> Result<(), String> + Send + 'static,
) -> Trial {
    let clusters = clusters.clone();
    Trial::test(name, move || Ok(clusters.lend(shards, test)?))
}

fn trials() -> Vec<Trial> {
    let clusters = Arc::<Clusters>::default();
    let mut trials = Vec::new();
    for (file, text, shard_counts, start) in FILES {
        for case in Case::all_in(text, start) {
            for &shards in shard_counts {
                let name = format!("{file}::{}::shards_{shards}", case.identifier());
                trials.push(trial(&clusters, name, shards, move |pair| runner::run(case, pair)));
            }
        }
    }
    for (name, test) in marks::TESTS {
        trials.push(trial(&clusters, format!("marks::{name}"), 1, test));
    }
    trials
}

/// The trials own the clusters, which stop with the last of them, whether it ran or not.
fn main() -> ExitCode {
    libtest_mimic::run(&Arguments::from_args(), trials()).exit_code()
}
