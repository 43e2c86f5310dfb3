//! The pauses of the workflows on tables, and a migration against pt-online-schema-change.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::pauses::{self, Writer};
use crate::support::demo::{Demo, wait_within};
use crate::support::harness::LEFT;
use crate::support::process::memory_mib;
use crate::{cluster, in_turns, spread};

const SWITCHES: usize = 10;

pub fn pauses() {
    let demo = Demo::start(&["--shards=2", "--replicas=1", "--empty"]);
    demo.app().ok(pauses::TABLE);
    demo.add_keyspace("other", 1);
    println!(
        "## Switches of tables\n\n| Switch | Times | Longest pause, ms | Errors |\n|---|--:|--:|--:|"
    );
    let measure = |what: &str, switch: &dyn Fn(usize)| {
        let writer = Writer::start(&demo);
        let gaps = (0..SWITCHES).map(|round| {
            pauses::wait_until_healthy(&demo);
            writer.acknowledged.longest_gap(|| switch(round))
        });
        println!("| {what} | {SWITCHES} | {} | {} |", spread(gaps.collect(), 0), writer.stop());
    };
    let to_and_fro = |what: &str, command: &str, keyspace: &str, options: &str| {
        demo.sh(&format!("{command} create {keyspace} w {options} --wait"));
        measure(what, &|round| {
            demo.sh(&format!(
                "{command} {}-traffic {keyspace} w",
                ["switch", "reverse"][round % 2]
            ));
        });
        demo.sh(&format!("{command} cancel {keyspace} w"));
    };
    let vschema = json!({
        "sharded": true,
        "vindexes": { "h": { "type": "xxhash" } },
        "tables": { "beat": { "column_vindexes": [{ "column": "id", "name": "h" }] } },
    });
    let file = demo.file("rekey.json", &vschema.to_string());
    to_and_fro(
        "Move between two shards and one",
        "move-tables",
        "other",
        "--source-keyspace commerce --tables beat",
    );
    to_and_fro("Rekey on two shards", "rekey", "commerce", &format!("--vschema {file}"));
    let migrate = |change: &str| {
        let mut app = demo.app();
        app.ok("set ddl_strategy = 'online --retain-artifacts 0s'");
        app.migrate(&format!("alter table beat {change}"));
    };
    measure("Copying migration on two shards, start to end", &|_| migrate("force"));
    measure("Instant migration on two shards, start to end", &|round| {
        migrate(&format!("add c{round} int invisible"))
    });
    println!();
}

pub fn migration(rounds: usize, rows: usize) {
    let mut demo = Demo::shards(1);
    demo.app().ok(cluster::SALES);
    println!(
        "## A copying migration\n\n| Rows | Copy, diff and switch, s | pt-online-schema-change, s | Times as fast | Gate's peak, MiB |\n|--:|--:|--:|--:|--:|"
    );
    for range in [0..rows / 10, rows / 10..rows] {
        let (count, mut types, mut peaks) =
            (range.end, ["bigint", "int"].iter().cycle(), Vec::new());
        cluster::fill_sales(&mut demo.app(), range);
        let times = in_turns(rounds, 2, |contender| {
            cluster::restart_gate(&mut demo);
            let (change, began) =
                (format!("modify customer {} not null", types.next().unwrap()), Instant::now());
            if contender == 1 {
                let server = format!("S={},u=root,D=commerce,t=sale", demo.socket(LEFT).display());
                let mut peer = Command::new("pt-online-schema-change");
                let output = peer
                    .args([
                        "--execute",
                        "--no-version-check",
                        "--recursion-method=none",
                        "--alter",
                        &change,
                        &server,
                    ])
                    .output()
                    .unwrap();
                assert!(output.status.success(), "{output:?}");
                return began.elapsed().as_secs_f64();
            }
            let mut app = demo.app();
            app.ok("set ddl_strategy = 'online --retain-artifacts 0s'");
            let id = app.ok(&format!("alter table sale {change}"));
            wait_within(Duration::from_secs(3600), "the migration", || {
                let state = app.migration(&id, "migration_status");
                assert_ne!(state, "failed");
                (state == "complete").then_some(())
            });
            assert_eq!(app.migration(&id, "is_immediate_operation"), "0");
            let time = began.elapsed().as_secs_f64();
            peaks.push(memory_mib(demo.pid(), "VmHWM"));
            // The old table is not to be dropped in the peer's time.
            let mut root = demo.root(LEFT);
            wait_within(Duration::from_secs(600), "its old table to go", || {
                root.ok("show databases like '\\_shardgate\\_%'").is_empty().then_some(())
            });
            time
        });
        let ratios = times[1].iter().zip(&times[0]).map(|(theirs, ours)| theirs / ours).collect();
        let figures = [(times[0].clone(), 1), (times[1].clone(), 1), (ratios, 2), (peaks, 1)];
        println!(
            "| {count} | {} |",
            figures.map(|(values, digits)| spread(values, digits)).join(" | ")
        );
    }
    println!();
}
