//! Load on two gates under a seeded schedule of faults and a workflow of each kind. Linux only.
//! `CHAOS_SEED` and `CHAOS_SECONDS` set the run; `make chaos` makes it ten minutes long.
#![allow(clippy::unwrap_used)]

mod cluster;
mod habit;
mod keys;
mod load;
mod rounds;
#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use cluster::{Cluster, FAULTS};
use load::Load;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::support::consumer::{Consumer, Replay};
use crate::support::process::setting;

/// Commands and statements. Each comes when this share of the run has gone.
const WORKFLOWS: [(f64, &str); 19] = [
    (0.05, "reshard create commerce w --source-shards 0 --target-shards -80,80-"),
    (0.2, "reshard switch-traffic commerce w"),
    (0.3, "reshard reverse-traffic commerce w"),
    (0.4, "reshard switch-traffic commerce w"),
    (0.5, "reshard status commerce w --wait"),
    // The old shard takes the reference table from `-80` alone, and is compared with no other copy.
    (0.5, "vdiff commerce w_reverse"),
    (0.5, "reshard complete commerce w"),
    (0.5, "rekey create commerce key --vschema BY_ID"),
    (0.5, "alter table ledger add key (entry), algorithm = copy"),
    (0.5, "move-tables create side out --source-keyspace commerce --tables person,pet"),
    (0.6, "rekey switch-traffic commerce key"),
    (0.65, "move-tables switch-traffic side out"),
    (0.7, "rekey reverse-traffic commerce key"),
    // Its switch meets the next fault.
    (0.75, "alter vitess_migration complete all"),
    (0.8, "rekey switch-traffic commerce key"),
    (0.9, "vdiff side out"),
    (0.9, "move-tables reverse-traffic side out"),
    (1.0, "vdiff commerce key"),
    (1.0, "vdiff side out"),
];
const BY_ID: &str = r#"{ "sharded": true, "vindexes": { "h": { "type": "xxhash" } },
    "tables": { "purse": { "column_vindexes": [{ "column": "id", "name": "h" }] } } }"#;

#[test]
fn nothing_acknowledged_is_lost_whatever_fails() {
    let (seed, length) =
        (setting("CHAOS_SEED", 1), Duration::from_secs(setting("CHAOS_SECONDS", 60)));
    let (mut cluster, mut random) = (Cluster::start(), StdRng::seed_from_u64(seed));
    load::create(&mut cluster.gates[0].app());
    let mut load = Load::start(cluster.gates.each_ref().map(|gate| gate.port), seed);
    // The replay is strict, and would get a reference table's rows from each shard.
    let mut consumer = Consumer::start(&cluster.gates[0].config, &["--tables=ledger,purse"]);
    consumer.patience = length + Duration::from_secs(600);
    let stream = std::thread::spawn(move || {
        let mut replay = Replay::default();
        replay.until(&mut consumer, |_, line| line["op"] == "copy_completed");
        replay.strict = true;
        // The last write is one row on each shard.
        let mut marks = 0;
        replay.until(&mut consumer, |_, line| {
            marks += u8::from(line["after"]["entry"] == -1);
            marks == 2
        });
        replay
    });

    let (began, mut steps, mut footprints) =
        (Instant::now(), WORKFLOWS.iter().peekable(), Vec::new());
    let (mut deck, by_id, mut migration) = (Vec::new(), cluster.file("by_id.json", BY_ID), None);
    loop {
        let gone = (footprints.len() as f64 / FAULTS.len() as f64)
            .min(began.elapsed().div_duration_f64(length));
        while let Some((_, step)) = steps.next_if(|(share, _)| gone >= *share) {
            if step.starts_with("reshard reverse") {
                load.rounds.set_two_shards(false);
            }
            if step.starts_with("alter") {
                let mut app = cluster.gates[0].app();
                app.ok("set ddl_strategy = 'online --postpone-completion'");
                migration.get_or_insert(app.ok(step));
            } else {
                cluster.insist(&step.replace("BY_ID", &by_id));
            }
            if step.starts_with("reshard switch") {
                load.rounds.set_two_shards(true);
            }
        }
        if steps.peek().is_none() {
            break;
        }
        if deck.is_empty() {
            deck = FAULTS.to_vec();
            deck.shuffle(&mut random);
        }
        cluster.strike(deck.pop().unwrap(), &mut random);
        cluster.heal();
        load.wait_for_progress();
        footprints.push(cluster.footprint());
        assert!(!stream.is_finished(), "the stream has ended");
    }
    let mut app = cluster.gates[0].app();
    assert_eq!(app.outcome(&migration.unwrap()), "complete: ");
    load.rounds.wait_for_enough();
    let (acknowledged, failed, snapshots) = load.audit(&mut app);
    let told = load.join_racers();
    app.ok("insert into ledger (owner, entry) values (1, -1), (4, -1)");
    let replay = stream.join().unwrap();
    for (table, column) in [("ledger", "entry"), ("purse", "balance")] {
        assert_eq!(
            replay.text(table, &["id", column]),
            app.ok(&format!("select id, {column} from {table}"))
        );
    }
    cluster.insist("rekey complete commerce key");
    cluster.insist("move-tables cancel side out");
    cluster.insist("keys status commerce --wait");
    let mut primaries = ["commerce/-80", "commerce/80-"].map(|shard| cluster.primary_of(shard));
    let compared = load.rounds.audit(&mut primaries);
    let refused = keys::audit(&told, &mut primaries, &mut app);

    let (early, late) = footprints.split_at(footprints.len().div_ceil(2));
    let peak = |part: &[(usize, usize)]| {
        part.iter().fold((0, 0), |peak, own| (peak.0.max(own.0), peak.1.max(own.1)))
    };
    let (early, late) = (peak(early), peak(late));
    eprintln!(
        "seed {seed}: {} faults; {acknowledged} writes acknowledged and {failed} failed; {snapshots} snapshots; {compared} rounds from two shards compared; {refused} writes refused by keys; MiB and files {early:?} in the first half, {late:?} in the second",
        footprints.len()
    );
    assert!(late.0 <= early.0 + 16 && late.1 <= early.1 + 50, "the gate grows");
}
