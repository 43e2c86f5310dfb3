//! What DDL and a misspelt table cost in a small schema and in a large one. Linux only.
//!
//! `cargo bench --bench schema [-- schema]` prints Markdown. `BENCH_TABLES` is the size of the
//! large schema (5,000).
#![allow(clippy::unwrap_used)]

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use serde_json::Value;

use crate::support::client::Client;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::process::setting;

const RUNS: usize = 101;

/// Medians in milliseconds.
struct Costs {
    plain_create: f64,
    create: f64,
    missing: f64,
}

fn main() {
    assert!(
        std::env::args().skip(1).all(|argument| argument == "--bench" || argument == "schema"),
        "use schema"
    );
    if cfg!(debug_assertions) {
        println!("This is a debug build: its figures mean nothing.\n");
    }
    schema();
}

fn schema() {
    let count = setting("BENCH_TABLES", 5000);
    let mut sharded = Demo::shards(2);
    let mut plain = Demo::shards(1);
    plain.kill_gate();
    let small = measure(&sharded, &plain);
    add_tables(&mut sharded, &plain, count);
    let large = measure(&sharded, &plain);

    println!("Medians of {RUNS} statements\n");
    println!("| Statement | Beside no table, ms | Beside {count} tables, ms | Ratio |");
    println!("|---|--:|--:|--:|");
    for (name, small, large) in [
        ("`CREATE TABLE` on one MySQL", small.plain_create, large.plain_create),
        ("`CREATE TABLE` on two shards", small.create, large.create),
        ("`SELECT` from a missing table", small.missing, large.missing),
    ] {
        println!("| {name} | {small:.2} | {large:.2} | {:.2} |", large / small);
    }
    println!(
        "\n`CREATE TABLE` on two shards costs {:.2} times one MySQL's beside no table, and {:.2} times beside {count}.\n",
        small.create / small.plain_create,
        large.create / large.plain_create
    );
}

fn create(table: &str) -> String {
    format!("create table {table} (id bigint primary key, name varchar(40), made datetime)")
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn milliseconds(work: impl FnOnce() -> String) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

/// Each table is dropped again, so that the schema keeps its size.
fn measure(sharded: &Demo, plain: &Demo) -> Costs {
    let mut gate = sharded.app();
    let mut direct = plain.root(LEFT);
    let time_create = |client: &mut Client, run: usize| {
        let table = format!("new{run}");
        let time = milliseconds(|| client.ok(&create(&table)));
        client.ok(&format!("drop table {table}"));
        time
    };
    let missing = (0..RUNS)
        .map(|run| milliseconds(|| gate.fails(1146, &format!("select * from missing{run}"))))
        .collect();
    // They take turns, so that a busy moment slows both.
    let (plain_creates, creates) =
        (0..RUNS).map(|run| (time_create(&mut direct, run), time_create(&mut gate, run))).unzip();
    Costs { plain_create: median(plain_creates), create: median(creates), missing: median(missing) }
}

/// Makes the first table through the gate and the others on the servers, and gives each a copy of
/// the first one's VSchema entry while the gate is down.
fn add_tables(sharded: &mut Demo, plain: &Demo, count: usize) {
    let tables: Vec<String> = (0..count).map(|number| format!("table{number}")).collect();
    sharded.app().ok(&create(&tables[0]));
    plain.root(LEFT).ok(&create(&tables[0]));
    let servers = [sharded.root(LEFT), sharded.root(RIGHT), plain.root(LEFT)];
    let path = sharded.dir.join("topology/cluster/commerce/keyspace.json");
    sharded.restart_gate(|config| {
        let others = &tables[1..];
        std::thread::scope(|scope| {
            for mut server in servers {
                scope.spawn(move || {
                    for table in others {
                        server.ok(&create(table));
                    }
                });
            }
        });
        let mut stored: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let record = &mut stored["record"];
        let entry = record["vschema"]["tables"][&tables[0]].clone();
        for table in others {
            record["vschema"]["tables"][table] = entry.clone();
        }
        record["automatic_tables"] = tables.clone().into();
        std::fs::write(&path, serde_json::to_vec_pretty(&stored).unwrap()).unwrap();
        config
    });
    let mut app = sharded.app();
    let last = format!("select * from {}", tables[count - 1]);
    wait_for("the schema", || app.query(&last).error.is_none().then_some(()));
}
