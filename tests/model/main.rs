//! Random sessions against real MySQL, each run again with a fault at each of its backend exchanges
//! in turn. What a client was told must always agree with what is stored.
//! `MODEL_SEED` is the first seed and `MODEL_SEEDS` their number; `make model` runs many.
#![allow(clippy::unwrap_used)]

mod faults;
mod script;
#[path = "../support/mod.rs"]
mod support;
mod told;

use std::collections::BTreeMap;

use faults::{FAULTS, Injector};
use script::{PLACES, Script};
use told::{Fate, Told};

use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::process::setting;

const BLOG: &str = "zone1-0000000101";

/// Two shards of `commerce` and an unsharded `blog`, each reached through the injector.
fn cluster(injector: &Injector) -> Demo {
    let mut demo = Demo::start(&["--shards=2", "--replicas=1", "--empty"]);
    demo.sh("keyspace set-durability commerce none");
    demo.sh("tablet remove zone1-0000000201");
    demo.tablet("kill", "zone1-0000000201");
    demo.add_blog(BLOG);
    let mut topology = demo.sh("topology export");
    for tablet in demo.status()["tablets"].as_array().unwrap() {
        let address = tablet["address"].as_str().unwrap();
        let port = injector.relay_to(address.rsplit(':').next().unwrap().parse().unwrap());
        topology = topology.replace(&format!("\"{address}\""), &format!("\"127.0.0.1:{port}\""));
    }
    demo.kill_gate();
    demo.run(&["topology", "restore", &demo.file("topology.json", &topology)]);
    demo.restart_gate(|config| config);
    wait_for("the tablets", || demo.target("blog").query("do 0").error.is_none().then_some(()));
    script::create_tables(&mut demo.app());
    demo
}

/// How often each entry is stored in each of the [`PLACES`].
fn stored(demo: &Demo) -> BTreeMap<(u64, usize), usize> {
    let mut stored = BTreeMap::new();
    for (place, (alias, table)) in PLACES.into_iter().enumerate() {
        let entries = demo.root(alias).ok(&format!("select entry from {table}"));
        for entry in entries.split_whitespace() {
            *stored.entry((entry.parse().unwrap(), place)).or_default() += 1;
        }
    }
    stored
}

#[test]
fn what_a_client_is_told_agrees_with_what_is_stored() {
    let injector = Injector::default();
    let demo = cluster(&injector);
    let first_seed = setting("MODEL_SEED", 1);
    let mut runs: Vec<Told> = Vec::new();
    for seed in first_seed..first_seed + setting("MODEL_SEEDS", 4u64) {
        let script = Script::generate(seed);
        for fault in FAULTS {
            for exchange in 0.. {
                injector.arm(fault, exchange);
                let mut told = Told::run(&script, demo.port, runs.len() as u64 * 100);
                let struck = injector.disarm();
                told.log.insert(0, format!("seed {seed}, {fault:?} at {struck:?}"));
                told.assert_consistent();
                runs.push(told);
                if struck.is_none() {
                    break;
                }
            }
        }
    }
    // A write that was left open on a pooled connection would have been committed by now.
    let stored = stored(&demo);
    let mut fates = BTreeMap::<Fate, usize>::new();
    for told in &runs {
        told.check(&stored);
        for fate in told.fates() {
            *fates.entry(fate).or_default() += 1;
        }
    }
    eprintln!("{} sessions; rows by what the client was told: {fates:?}", runs.len());
    assert!(fates.len() == 3 && runs.len() > 100, "the run was too tame");
}
