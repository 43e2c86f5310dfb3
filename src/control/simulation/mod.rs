//! The real reparents, election and buffer, run through seeded schedules of crashes, partitions, lost
//! answers, and controllers that die or freeze at any call. Time is simulated.

mod gate;
mod model;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use self::model::{Model, Node, alias};
use super::arguments::EmergencyReparent;
use super::shard::decide::{Facts, Goal, Step};
use super::shard::reconciler::{Change, Server, ShardEnv, ShardReconciler};
use crate::gtid::GtidSet;
use crate::health::probe::Mode;
use crate::topology::names::{Address, Durability, TabletAlias};
use crate::topology::records::OutOfService;

const SEEDS: u64 = 1000;
const TICK: Duration = Duration::from_millis(100);
/// Faults last for this many calls of controllers.
const STORM: u32 = 150;

struct World {
    model: Model,
    durability: Durability,
    random: StdRng,
    storm: u32,
    term: u64,
    seats: u64,
}

type Shared = Arc<Mutex<World>>;

impl World {
    fn chance(&mut self, chance: f64) -> bool {
        self.storm > 0 && self.random.random_bool(chance)
    }

    fn tick(&mut self) {
        let count = self.model.nodes.len();
        let victim = if self.chance(0.4) {
            self.model.primary()
        } else {
            self.random.random_range(0..count)
        };
        match self.random.random_range(0..100) {
            _ if self.storm == 0 => {}
            0..2 => self.model.crash(victim),
            2..4 => self.model.nodes[victim].hidden = true,
            4..6 => self.model.nodes[victim].isolated = true,
            6..24 => heal(&mut self.model.nodes[victim]),
            24..60 => (0..count).for_each(|index| self.model.write(index)),
            _ => {}
        }
        self.model.replicate(&mut self.random, if self.storm > 0 { 0.35 } else { 1.0 });
    }
}

fn heal(node: &mut Node) {
    (node.down, node.hidden, node.isolated) = (false, false, false);
}

#[derive(Clone)]
struct Term(Shared, u64);

impl Term {
    /// Comes before each call. A controller that freezes here has already checked its lease.
    async fn call(&self) -> Result<()> {
        let pause = {
            let mut world = self.0.lock();
            ensure!(world.term == self.1, "no longer the controller");
            world.storm = world.storm.saturating_sub(1);
            world.tick();
            if world.chance(0.015) {
                world.term += 1;
                tokio::spawn(control(Term(self.0.clone(), world.term)));
                Duration::from_millis(if world.chance(0.5) {
                    1 << 30
                } else {
                    world.random.random_range(0..300)
                })
            } else {
                Duration::from_millis(world.random.random_range(0..3))
            }
        };
        sleep(pause).await;
        Ok(())
    }

    /// The answer is sometimes lost after the work is done.
    fn answer<T>(&self, work: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        let mut world = self.0.lock();
        let answer = work(&mut world)?;
        ensure!(!world.chance(0.01), "no answer");
        Ok(answer)
    }
}

struct Connection(Term, usize, u64);

impl Connection {
    async fn call<T>(&self, work: impl FnOnce(&mut Model) -> Result<T>) -> Result<T> {
        self.0.call().await?;
        self.0.answer(|world| {
            let node = &world.model.nodes[self.1];
            ensure!(node.seat == self.2 && !node.hidden, "connection lost");
            work(&mut world.model)
        })
    }
}

#[async_trait]
impl Server for Connection {
    async fn facts(&mut self) -> Result<Facts> {
        self.call(|model| Ok(model.facts(self.1))).await
    }

    async fn apply(&mut self, step: &Step) -> Result<()> {
        self.call(|model| model.apply(self.1, step)).await
    }

    async fn wait_for(&mut self, position: &GtidSet, _: Duration) -> Result<()> {
        for _ in 0..10 {
            if self.call(|model| Ok(model.has(self.1, position))).await? {
                return Ok(());
            }
        }
        anyhow::bail!("still behind")
    }
}

#[async_trait]
impl ShardEnv for Term {
    type Server = Connection;

    fn goal(&self) -> Result<Goal> {
        let world = self.0.lock();
        Ok(Goal {
            record: world.model.record.clone(),
            durability: world.durability,
            mode: Mode::Writable,
            repair: true,
            watch_only: false,
        })
    }

    fn answers(&self, alias: &TabletAlias) -> bool {
        let node = &self.0.lock().model.nodes[alias.uid as usize];
        !(node.down || node.hidden)
    }

    async fn connect(&self, address: &Address) -> Result<Connection> {
        self.call().await?;
        self.answer(|world| {
            let node = &mut world.model.nodes[usize::from(address.port)];
            ensure!(world.term == self.1 && !(node.down || node.hidden), "cannot connect");
            world.seats += 1;
            node.seat = world.seats;
            Ok(Connection(self.clone(), address.port.into(), node.seat))
        })
    }

    async fn edit(&self, change: Change<'_>) -> Result<()> {
        self.call().await?;
        self.answer(|world| {
            ensure!(world.term == self.1, "no longer the controller");
            change(&mut world.model.record);
            Ok(())
        })
    }

    async fn drain(&self, _: u64) -> bool {
        self.0.lock().chance(0.7)
    }
}

/// A controller that reparents at random, whether or not anything is wrong.
fn control(term: Term) -> std::pin::Pin<Box<dyn Future<Output = ()> + Send>> {
    Box::pin(async move {
        let mut reconciler = ShardReconciler::new(term.clone());
        while term.0.lock().term == term.1 {
            let (planned, emergency, to) = {
                let mut world = term.0.lock();
                let count = world.model.nodes.len().min(4);
                let to = (world.model.primary() + world.random.random_range(1..count)) % count;
                (world.chance(0.15), world.chance(0.3), alias(to))
            };
            let goal = reconciler.env.goal().unwrap();
            let after = crate::topology::records::ShardRecord {
                primary: Some(to.clone()),
                ..goal.record.clone()
            };
            if planned
                && goal.record.out_of_service(&to).is_none()
                && after.can_meet(goal.durability)
            {
                let successor = reconciler.hand_over(&to).await;
                reconciler.conclude(successor).await.ok();
            } else if emergency {
                let (shard, to) = ("k/0".parse().unwrap(), term.0.lock().chance(0.3).then_some(to));
                let command = EmergencyReparent {
                    shard,
                    to,
                    ignore_replicas: Vec::new(),
                    wait_replicas_timeout: None,
                };
                let successor = reconciler.take_over(&command, reconciler.answering(&goal)).await;
                reconciler.conclude(successor).await.ok();
            }
            reconciler.pass(None).await.ok();
            term.call().await.ok();
            sleep(TICK / 2).await;
        }
    })
}

/// Once the faults are over, an operator starts every server and rebuilds those in quarantine.
fn has_recovered(world: &mut World) -> bool {
    if world.storm > 0 {
        return false;
    }
    let model = &mut world.model;
    model.nodes.iter_mut().for_each(heal);
    let primary = model.nodes[model.primary()].clone();
    for index in 0..model.nodes.len() {
        if matches!(model.record.out_of_service(&alias(index)), Some(OutOfService::Quarantined(_)))
        {
            model.nodes[index] = Node::default();
            model.nodes[index].executed = primary.executed;
            model.record.set_out_of_service(&alias(index), None);
        }
    }
    let is_open = |index: usize| model.nodes[index].writable;
    (0..model.nodes.len()).all(|index| is_open(index) == (index == model.primary()))
        && model.nodes.iter().all(|node| node.executed == primary.executed)
        && model.record.reparent_hold.is_none()
}

/// Two shards behind one gate. Returns how many promotions, acknowledged writes and held requests there were.
async fn run(seed: u64) -> [u64; 3] {
    let mut random = StdRng::seed_from_u64(seed);
    let worlds = [Durability::SemiSync, Durability::CrossCell].map(|durability| {
        let (model, random) =
            (Model::new(random.random_range(3..=5)), StdRng::seed_from_u64(random.random()));
        Arc::new(Mutex::new(World { model, durability, random, storm: STORM, term: 0, seats: 0 }))
    });
    worlds.iter().for_each(|world| drop(tokio::spawn(control(Term(world.clone(), 0)))));
    let mut gate = gate::Gate::new(&worlds);
    for _ in 0..1000 {
        sleep(TICK).await;
        gate.tick(&worlds);
        worlds.iter().for_each(|world| assert_eq!(world.lock().model.broken, None));
        if worlds.iter().filter(|world| has_recovered(&mut world.lock())).count() == worlds.len() {
            let sum = |count: fn(&Model) -> u64| {
                worlds.iter().map(|world| count(&world.lock().model)).sum()
            };
            return [
                sum(|model| model.record.epoch.0),
                sum(|model| model.acknowledged.count_ones().into()),
                gate.released,
            ];
        }
    }
    panic!(
        "a shard does not recover: {:#?}",
        worlds.map(|world| {
            let model = &world.lock().model;
            (model.record.clone(), model.nodes.clone())
        })
    );
}

#[test]
fn thousands_of_fault_schedules_lose_no_write_and_end_with_one_open_primary() {
    use tokio::runtime::Builder;

    let mut totals = [0; 3];
    for seed in 0..SEEDS {
        let runtime =
            Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let outcome = runtime.block_on(runtime.spawn(run(seed)));
        let counts = outcome.unwrap_or_else(|_| panic!("seed {seed} fails"));
        totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    }
    println!("promotions, acknowledged writes, released requests: {totals:?}");
    assert!(totals.iter().all(|total| *total > SEEDS), "the schedules are too tame: {totals:?}");
}
