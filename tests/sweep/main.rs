//! Random tables, settings, reads and writes agree with one MySQL, and so do the tables afterwards.
//! A seed is one episode of 200 statements on tables of its own.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SWEEP=FIRST..END` | The seeds |
//! | `SWEEP_SHOW=1` | Prints the episodes as SQL, and runs nothing |
//! | `SWEEP_SHARDS=n` | Four by default. One shard passes all through, so a difference there is the generator's fault |
//! | `SWEEP_PLAN=setting` | Sets this on the plain server, such as `sql_buffer_result = on`. With one shard, it shows which answers depend on the plan |
//! | `SWEEP_WORKERS=n` | How many episodes run at once |
//! | `SHARDGATE_BINARY=path` | Tests another build |
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod dice;
mod expressions;
mod generator;
mod inserts;
mod keys;
mod reads;
mod report;
mod runner;
mod scenes;
mod schema;
mod script;
mod session;
mod types;
mod writes;

use std::ops::Range;
use std::str::FromStr;
use std::time::Instant;

use parking_lot::Mutex;

use crate::report::{Class, Tally};
use crate::runner::Runner;
use crate::support::client::APP;
use crate::support::demo::Demo;
use crate::support::twins::Twins;

const DEFAULT_SEEDS: &str = "0..16";
const DEFAULT_SHARDS: u8 = 4;
/// The seeds and numbers of statements whose answers depend on MySQL's plan, by cause. Plans follow
/// InnoDB's estimates, so one may agree in some runs. A change to the generator renumbers them.
#[rustfmt::skip]
const PLAN_DEPENDENT: &[(u64, usize)] = &[
    // A column's type or zeros. MySQL gives the gate's under another optimizer setting.
    (7, 73), (45, 39), (147, 31), (290, 109), (403, 148), (436, 65), (553, 199), (569, 42),
    (587, 89), (606, 186), (663, 62), (789, 147), (818, 134), (827, 144), (841, 39), (843, 92),
    (894, 134),
    // Once its query goes through a temporary table, MySQL's upsert into a view misses the old row.
    (409, 97), (546, 75), (665, 58), (700, 113), (789, 141), (820, 48), (845, 63),
    // An UPDATE that MySQL turns into a join may not see the columns that it has just set.
    (475, 12), (851, 146),
    // A strict write fails on a stored zero date if a subquery's rows go into a temporary table.
    (532, 195), (784, 37), (856, 169),
    // A NULL on the right of EXCEPT removes whichever row MySQL has read before it.
    (960, 21),
    // MySQL 8.0 only: without an index, NOT IN loses rows to a NULL that its subquery's HAVING drops.
    (7, 9),
];

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("cannot read {name}={value}")))
}

fn seeds() -> Range<u64> {
    let seeds: String = variable("SWEEP").unwrap_or(DEFAULT_SEEDS.into());
    let range = seeds
        .split_once("..")
        .and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.expect("SWEEP=FIRST..END")
}

fn play_all(sharded: &Demo, plain: &Demo) -> Tally {
    let waiting = Mutex::new(seeds());
    let next_seed = || waiting.lock().next();
    let total = Mutex::new(Tally::default());
    let work = || {
        while let Some(seed) = next_seed() {
            let mut twins = Twins::new(sharded, plain, APP);
            if let Some(setting) = variable::<String>("SWEEP_PLAN") {
                twins.plain.ok(&format!("set {setting}"));
            }
            let tally = Runner::play(twins, &generator::episode(seed));
            for difference in &tally.differences {
                if !PLAN_DEPENDENT.contains(&(seed, difference.number)) {
                    println!("{difference}\n");
                }
            }
            total.lock().add(tally);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..variable("SWEEP_WORKERS").unwrap_or(3) {
            scope.spawn(work);
        }
    });
    total.into_inner()
}

#[test]
fn generated_episodes_agree_with_one_mysql() {
    if variable::<u8>("SWEEP_SHOW") == Some(1) {
        for seed in seeds() {
            println!("{}", generator::episode(seed));
        }
        return;
    }
    let shards = variable("SWEEP_SHARDS").unwrap_or(DEFAULT_SHARDS);
    let sharded = Demo::shards(shards);
    let plain = Demo::shards(1);
    let began = Instant::now();
    let tally = play_all(&sharded, &plain);
    let seconds = began.elapsed().as_secs_f64();
    println!("{tally}\n{:.0} statements a second", tally.statements as f64 / seconds);

    let mut agreeing =
        Vec::from_iter(PLAN_DEPENDENT.iter().filter(|(seed, _)| seeds().contains(seed)));
    let mut by_other_plan = Vec::new();
    let mut unlisted = 0;
    for difference in &tally.differences {
        let place = (difference.seed, difference.number);
        agreeing.retain(|listed| **listed != place);
        if !PLAN_DEPENDENT.contains(&place) {
            unlisted += 1;
            by_other_plan.extend((difference.class == Class::Plan).then_some(place));
        }
    }
    if !by_other_plan.is_empty() {
        by_other_plan.sort();
        println!("read these, then add to PLAN_DEPENDENT: {by_other_plan:?}");
    }
    if !agreeing.is_empty() && shards == DEFAULT_SHARDS {
        println!("these of PLAN_DEPENDENT have agreed: {agreeing:?}");
    }
    tally.assert_not_tame();
    assert!(unlisted == 0, "{unlisted} statements differ");
}

#[test]
fn generated_keys_hold_as_on_one_mysql() {
    if variable::<u8>("SWEEP_SHOW") == Some(1) {
        return;
    }
    let sharded = Demo::shards(variable("SWEEP_SHARDS").unwrap_or(DEFAULT_SHARDS));
    keys::check(&sharded, &Demo::shards(1), seeds());
}
