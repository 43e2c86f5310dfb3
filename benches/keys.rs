//! What a unique key across shards, and a lookup, cost. Linux only.
//!
//! `cargo bench --bench keys` prints Markdown. `BENCH_ROWS` is the size of each table (20,000).
#![allow(clippy::unwrap_used)]

#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use crate::support::client::Client;
use crate::support::demo::Demo;
use crate::support::process::setting;

const ROUNDS: usize = 20;
const EACH: usize = 100;
/// The tables differ only in what `mail` has.
const TABLES: [(&str, &str); 3] = [("plain", "key"), ("keyed", "unique"), ("indexed", "key")];

/// The median microseconds of each kind of statement. They take turns, and no number is used twice.
fn medians(app: &mut Client, kinds: &[&dyn Fn(usize) -> String]) -> Vec<f64> {
    let mut times = vec![Vec::new(); kinds.len()];
    for round in 0..ROUNDS {
        for (kind, times) in kinds.iter().zip(&mut times) {
            for sql in (round * EACH..).take(EACH).map(kind) {
                let began = Instant::now();
                let reply = app.query(&sql);
                times.push(began.elapsed());
                assert_eq!(reply.rows.len() as u64 + reply.affected, 1, "{sql}: {}", reply.message);
            }
        }
    }
    let median = |mut times: Vec<std::time::Duration>| {
        times.sort_unstable();
        times[times.len() / 2].as_secs_f64() * 1e6
    };
    times.into_iter().map(median).collect()
}

fn measure(shards: u8) -> [(&'static str, f64, f64); 5] {
    let count = setting("BENCH_ROWS", 20_000).max(ROUNDS * EACH);
    let mut demo = Demo::shards(shards);
    let mut app = demo.app();
    let row = |id: usize| format!("({id}, 'user{id}@example.com', 'Name {id}')");
    for (table, key) in TABLES {
        app.ok(&format!(
            "create table {table} (id bigint primary key, mail varchar(80), name varchar(40), {key} (mail))"
        ));
        for first in (0..count).step_by(1000) {
            let rows = Vec::from_iter((first..first + 1000).map(row));
            app.ok(&format!("insert into {table} values {}", rows.join(",")));
        }
    }
    app.ok("alter vschema on indexed add vindex lookup (mail)");
    demo.sh("keys enforce commerce --wait");
    // A new gate remembers no entry.
    demo.restart_gate(|config| config);
    let app = &mut demo.app();
    let by_mail = |table, id| format!("select * from {table} where mail = 'user{id}@example.com'");
    let by_key = |id| by_mail("keyed", id);
    let by_id = |id| format!("select * from keyed where id = {id}");
    let reads = medians(app, &[&by_id, &by_key, &by_key, &|id| by_mail("indexed", id)]);
    let insert = |table, id| format!("insert into {table} values {}", row(count + 1000 + id));
    let inserts = medians(
        app,
        &[&|id| insert("plain", id), &|id| insert("keyed", id), &|id| insert("indexed", id)],
    );
    [
        ("First read by a unique key ÷ by the shard key", reads[1], reads[0]),
        ("The same read again", reads[2], reads[0]),
        ("Read by a lookup", reads[3], reads[0]),
        ("Insert with a unique key ÷ without", inserts[1], inserts[0]),
        ("Insert with a lookup", inserts[2], inserts[0]),
    ]
}

fn main() {
    if cfg!(debug_assertions) {
        println!("This is a debug build: its figures mean nothing.\n");
    }
    let [few, many] = [2, 8].map(measure);
    println!("| One client, medians | 2 shards | 8 shards |\n|---|--:|--:|");
    for ((name, a, b), (_, c, d)) in few.into_iter().zip(many) {
        println!(
            "| {name} | {:.2} ({a:.0} ÷ {b:.0} µs) | {:.2} ({c:.0} ÷ {d:.0} µs) |",
            a / b,
            c / d
        );
    }
}
