//! Atomic commits between the two shards, by the real protocol, resolver, fence and deletion of
//! decisions. Gates die, freeze and lose answers at any step, in the same storm as the servers.

mod client;
mod servers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::StdRng;

use self::servers::{Event, Write};
pub use self::servers::{Place, Xa};
use super::controller::{self, Term};
use super::world::{Shared, World};
use super::{common_events, heal, run_until, seeds, simulate};
use crate::control::atomic::may_forget;
use crate::control::shard::reconciler::{ShardEnv, ShardReconciler};
use crate::control::workflows::shard_fence::fence;
use crate::health::probe::Mode;
use crate::xa::{ShardTag, TransactionId, Verdict};

const STORM: u32 = 200;

/// What a test can take out of the design, to see that the simulation notices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    CheckFenceAfterPrepare,
    LeaveUnknownToResolver,
    WriteBeforeVerdict,
    KeepNeededDecisions,
    EndSessionsAtFence,
    ResolveBehindFence,
}

impl Term {
    pub async fn await_write(&self, write: Option<Write>) -> Result<()> {
        let Some(write) = write else { return Ok(()) };
        for _ in 0..10 {
            if let Some(is_done) = self.world.lock().poll_write(write) {
                ensure!(is_done, "connection lost");
                return Ok(());
            }
            self.call().await?;
        }
        bail!("no answer")
    }

    /// As `decisions::settle`.
    pub async fn settle(&self, id: TransactionId) -> Result<Verdict> {
        self.call().await?;
        let shard = id.decider.0 as usize;
        let place = Place { shard, index: self.view.lock().primary(shard) };
        let (verdict, write) = self.world.lock().upsert(place, id)?;
        self.await_write(write).await.map(|()| verdict)
    }
}

/// What the controller does besides recovering and reconciling its shards.
pub async fn control(shards: &mut [ShardReconciler<Term>; 2]) {
    let world = shards[0].env.world.clone();
    let own = usize::from(world.lock().chance(0.5));
    if world.lock().chance(0.5) {
        forget(shards, own).await;
    }
    if world.lock().chance(0.15) && world.lock().records.routing.serves_both {
        retire(&mut shards[own]).await;
    }
}

/// As `Controller::forget_on`, with no time for clients to ask.
async fn forget(shards: &mut [ShardReconciler<Term>; 2], own: usize) {
    let term = shards[own].env.clone();
    let place = Place { shard: term.shard, index: term.view.lock().primary(term.shard) };
    let Some(decision) = term.world.lock().oldest_decision(place) else { return };
    let mut prepared = BTreeMap::new();
    for shard in shards {
        let tag = ShardTag(shard.env.shard as u64);
        prepared.extend(shard.open_transactions().await.map(|open| (tag, open)));
    }
    let connections: BTreeSet<u32> = term.world.lock().connections(place);
    let is_due = may_forget(&decision, &prepared, &connections)
        || term.world.lock().lacks(Rule::KeepNeededDecisions);
    if is_due && term.check_term().is_ok() && term.call().await.is_ok() {
        term.world.lock().delete(place, decision.id);
    }
}

/// Fences a shard as a cutover does. What its position lacks has no place in the keyspace afterwards.
async fn retire(shard: &mut ShardReconciler<Term>) {
    let term = shard.env.clone();
    let is_drained = term.world.lock().chance(0.7);
    let Ok(position) = fence(shard, is_drained).await else { return };
    if term.check_term().is_ok() {
        let world = &mut *term.world.lock();
        world.note("retired shard");
        world.records.routing.serves_both = false;
        world.records.routing.serving = 1 - term.shard;
        *term.view.lock() = world.records.clone();
        world.seal(Place { shard: term.shard, index: world.records.primary(term.shard) });
        let end = world.shards[term.shard].bits(&position);
        world.xa_mut().ends[term.shard] = Some(end);
    }
}

fn new_world(seed: u64, without: Option<Rule>) -> Shared {
    let mut world = World::new(StdRng::seed_from_u64(seed));
    world.storm = STORM;
    world.records.routing.serves_both = true;
    world.xa = Some(Xa::new(without));
    Arc::new(Mutex::new(world))
}

async fn run(world: Shared) -> BTreeMap<&'static str, u64> {
    let world = &world;
    tokio::spawn(controller::control(world.clone(), 0));
    let clients = [(); 3].map(|()| tokio::spawn(client::run(world.clone())));
    run_until(world, "the end of the storm", Duration::from_secs(600), |world| world.storm == 0)
        .await;
    heal(world, true).await;
    let is_over = |world: &mut World| {
        world.rebuild(true);
        let has_branches = |shard| {
            !world.prepared(Place { shard, index: world.records.primary(shard) }).is_empty()
        };
        clients.iter().all(|client| client.is_finished())
            && world.is_whole()
            && !(0..2).any(has_branches)
    };
    run_until(world, "the end of every branch", Duration::from_secs(60), is_over).await;
    let world = &mut *world.lock();
    world.broken = audit(world);
    assert_eq!(world.broken, None);
    std::mem::take(&mut world.events)
}

fn audit(world: &World) -> Option<&'static str> {
    let xa = world.xa.as_ref()?;
    let has = |shard: usize, event| {
        let primary = world.primary(shard);
        assert_ne!(primary.mode, Mode::SuperReadOnly);
        xa.events(shard, xa.ends[shard].unwrap_or(primary.executed)).any(|own| own == event)
    };
    xa.transactions.iter().find_map(|transaction| {
        let id = transaction.id;
        let is_committed = has(id.decider.0 as usize, Event::Decide(id, Verdict::Commit));
        let agrees = |&(shard, xid)| has(shard, Event::End(xid, Verdict::Commit)) == is_committed;
        if !transaction.branches.iter().all(agrees) {
            Some("a transaction is split")
        } else if transaction.told.is_some_and(|told| (told == Verdict::Commit) != is_committed) {
            Some("a client was told what is not so")
        } else {
            None
        }
    })
}

#[test]
fn no_fault_splits_a_transaction() {
    let common = common_events(seeds("0..600"), |seed| run(new_world(seed, None)));
    for event in [
        "committed",
        "rolled back",
        "unknown outcome",
        "resolver committed",
        "resolver rolled back",
        "deleted decision",
        "retired shard",
        "planned reparent",
        "emergency reparent",
    ] {
        assert!(common.contains(&event), "the schedules are too tame for: {event}");
    }
}

#[test]
fn each_rule_is_needed() {
    for rule in [
        Rule::CheckFenceAfterPrepare,
        Rule::LeaveUnknownToResolver,
        Rule::WriteBeforeVerdict,
        Rule::KeepNeededDecisions,
        Rule::EndSessionsAtFence,
        Rule::ResolveBehindFence,
    ] {
        let found = (0..3000).find_map(|seed| {
            let world = new_world(seed, Some(rule));
            simulate(run(world.clone()));
            world.lock().broken.map(|broken| (seed, broken))
        });
        println!("without {rule:?}: {found:?}");
        assert!(found.is_some(), "nothing breaks without {rule:?}");
    }
}

/// In these schedules it waits for an acknowledgement, or for disk space.
#[test]
fn an_xa_statement_that_outlasts_the_fence_leaves_no_errant_replica() {
    for seed in [47890, 85320] {
        assert!(simulate(run(new_world(seed, None))).is_some(), "seed {seed}");
    }
}
