//! The gate against a direct connection and HAProxy, and the gate at its limits. Linux only.
//!
//! `cargo bench --bench proxies [-- speed | capacity]` prints Markdown; progress goes to stderr.
//!
//! | Variable          | Default | Meaning                               |
//! |-------------------|---------|---------------------------------------|
//! | `BENCH_ROUNDS`    | 3       | Runs of each workload on each path    |
//! | `BENCH_SECONDS`   | 5       | The length of one run                 |
//! | `BENCH_CLIENTS`   | 5000    | Clients that are connected at once    |
//! | `BENCH_RESULT_MB` | 1000    | The size of the result that streams   |
#![allow(clippy::unwrap_used)]

mod capacity;
mod cluster;
#[allow(dead_code)]
#[path = "../../tests/support/demo.rs"]
mod demo;
mod process;
mod speed;
mod sysbench;

use std::env;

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
        assert!(section == "speed" || section == "capacity", "`{section}`: use speed or capacity");
    }
    let wanted = |name| sections.is_empty() || sections.iter().any(|section| section == name);
    if cfg!(debug_assertions) {
        println!("This is a debug build: its figures mean nothing.\n");
    }
    if wanted("speed") {
        speed::run(setting("BENCH_ROUNDS", 3), setting("BENCH_SECONDS", 5)).await;
    }
    if wanted("capacity") {
        capacity::run(setting("BENCH_CLIENTS", 5000), setting("BENCH_RESULT_MB", 1000)).await;
    }
}
