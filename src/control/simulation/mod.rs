//! The real reparents, cutover, election, health rules and buffer, run through seeded schedules of
//! crashes, partitions, full disks, slow appliers and a failing store. Time is simulated.
//! `SIMULATION_SEEDS=FIRST..END` chooses the schedules.

mod controller;
mod gate;
mod model;
mod tables;
mod world;
mod xa;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::Builder;
use tokio::time::sleep;

use self::model::{Faults, OWN};
use self::world::{Shared, World};
use crate::health::probe::Mode;

const TICK: Duration = Duration::from_millis(200);
/// How long a single fault may keep a shard from taking writes.
const FAILOVER_LIMIT: Duration = Duration::from_secs(5);

/// Lets time pass until `step` is true.
async fn run_until(
    world: &Shared,
    what: &str,
    limit: Duration,
    mut step: impl FnMut(&mut World) -> bool,
) {
    for _ in 0..limit.as_millis() / TICK.as_millis() {
        sleep(TICK).await;
        let world = &mut *world.lock();
        world.tick();
        world.gate.tick(&mut world.shards, &world.records);
        assert_eq!(world.broken, None);
        if step(world) {
            return;
        }
    }
    let World { records, shards, .. } = &*world.lock();
    let nodes = shards.iter().flat_map(|model| &model.nodes).map(|node| format!("\n{node:x?}"));
    panic!("{what} did not come: {records:?}{}", nodes.collect::<String>());
}

/// Takes the faults away, and waits until both shards are whole.
async fn heal(world: &Shared, is_attended: bool) {
    let heal = |world: &mut World| {
        world.cut_off.clear();
        for node in world.shards.iter_mut().flat_map(|model| &mut model.nodes) {
            node.faults = Faults::default();
        }
        world.rebuild(is_attended);
        world.is_whole()
    };
    run_until(world, "recovery", Duration::from_secs(60), heal).await;
}

/// With no operator, a whole shard outlives the loss of its primary beside a replica that lags.
async fn lose_primary(world: &Shared) {
    let (old, before) = {
        let world = &mut *world.lock();
        let old = world.records.primary(0);
        let nodes = &mut world.shards[0].nodes;
        let laggard = nodes.iter().position(|node| node.delayed).unwrap_or((old + 1) % 3);
        let is_blocked = !nodes[laggard].delayed && world.random.random();
        nodes[laggard].faults =
            Faults { blocked: is_blocked, slow: !is_blocked, ..Faults::default() };
        (old, world.records.shards[0].epoch)
    };
    // The controller notices that lag.
    sleep(TICK * 3).await;
    {
        let shared = world.clone();
        let world = &mut *world.lock();
        let is_full = world.random.random();
        for _ in 0..3 {
            world.shards[0].write(old, true, OWN - 1);
            world.shards[0].replicate(&mut world.random, 0.5);
        }
        world.shards[0].nodes[old].faults.disk_full = is_full;
        if world.shards[0].write(old, true, OWN).is_none() || !is_full {
            world.shards[0].crash(old);
        }
        // The controller may have run on the same host.
        if world.random.random() {
            world.term += 1;
            tokio::spawn(controller::control(shared, world.term));
        }
    }
    let is_replaced = |world: &mut World| {
        world.records.shards[0].epoch > before && world.primary(0).mode != Mode::SuperReadOnly
    };
    run_until(world, "a new primary", FAILOVER_LIMIT, is_replaced).await;
}

async fn run(seed: u64) -> BTreeMap<&'static str, u64> {
    let world = &Arc::new(Mutex::new(World::new(StdRng::seed_from_u64(seed))));
    tokio::spawn(controller::control(world.clone(), 0));
    run_until(world, "the end of the storm", Duration::from_secs(600), |world| world.storm == 0)
        .await;
    // What a controller had begun in the storm ends.
    heal(world, true).await;
    sleep(Duration::from_secs(4)).await;
    heal(world, true).await;
    lose_primary(world).await;
    heal(world, false).await;
    let world = &mut *world.lock();
    world.events.insert("released request", world.gate.released);
    std::mem::take(&mut world.events)
}

fn seeds(default: &str) -> Range<u64> {
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or(default.into());
    let (first, end) = seeds.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

/// `None` if it has panicked.
fn simulate<T: Send + 'static>(schedule: impl Future<Output = T> + Send + 'static) -> Option<T> {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(runtime.spawn(schedule)).ok()
}

/// Runs each seed, and returns the events that have come about in at least one of fifty.
fn common_events<F>(seeds: Range<u64>, run: impl Fn(u64) -> F) -> Vec<&'static str>
where
    F: Future<Output = BTreeMap<&'static str, u64>> + Send + 'static,
{
    let mut totals = BTreeMap::<_, u64>::new();
    for seed in seeds.clone() {
        for (event, count) in simulate(run(seed)).unwrap_or_else(|| panic!("seed {seed} fails")) {
            *totals.entry(event).or_default() += count;
        }
    }
    println!("{totals:#?}");
    totals.retain(|_, count| *count >= (seeds.end - seeds.start) / 50);
    totals.into_keys().collect()
}

#[test]
fn fault_schedules_lose_no_write_and_end_with_whole_shards() {
    assert_eq!(common_events(seeds("0..300"), run).len(), 9, "the schedules are too tame");
}

/// In this schedule the new side's primary crashes with the flow's last write unacknowledged.
#[test]
fn a_cutover_does_not_rest_on_a_primary_that_has_restarted() {
    assert!(simulate(run(40174)).is_some());
}

/// A late write of the store promotes past a primary that was half fenced, and so had no semi-sync.
#[test]
fn a_write_that_only_an_earlier_primary_had_keeps_no_later_one_from_its_rebuild() {
    assert!(simulate(run(57744)).is_some());
}
