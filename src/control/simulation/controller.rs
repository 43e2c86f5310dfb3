//! The real reconciler and cutover in the simulated world. The controller may die, freeze or lose
//! the store at any call, and any answer may be lost.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rand::RngExt;
use tokio::time::{Instant, sleep};

use super::TICK;
use super::model::alias;
use super::world::{LateWrite, Records, Shared, World};
use super::xa::{self, Place};
use crate::control::shard::decide::{Facts, Goal, Step};
use crate::control::shard::emergency::Orders;
use crate::control::shard::reconciler::{Change, Server, ShardEnv, ShardReconciler};
use crate::control::workflows::cutover::{CutoverEnv, cut_over};
use crate::control::workflows::shard_fence::ShardFence;
use crate::gtid::GtidSet;
use crate::health::probe::Mode;
use crate::health::state::TabletState;
use crate::topology::WriteInDoubt;
use crate::topology::names::Address;
use crate::topology::records::ShardRecord;
use crate::xa::{TransactionId, Verdict};

/// One controller, for one of the shards.
#[derive(Clone)]
pub struct Term {
    pub world: Shared,
    pub number: u64,
    /// The records as it last saw them.
    pub view: Arc<Mutex<Records>>,
    pub shard: usize,
}

impl Term {
    fn is_known_over(&self, world: &World) -> bool {
        world.term != self.number && !world.cut_off.contains(&self.number)
    }

    fn check_store(&self, world: &World) -> Result<()> {
        ensure!(world.term == self.number, "no longer the controller");
        ensure!(!world.cut_off.contains(&self.number), "the store is unreachable");
        Ok(())
    }

    /// Comes before each call. A controller that freezes here has already checked its lease.
    pub async fn call(&self) -> Result<()> {
        let millis = {
            let world = &mut *self.world.lock();
            ensure!(!self.is_known_over(world), "no longer the controller");
            world.storm = world.storm.saturating_sub(1);
            world.tick();
            let is_cut_off = world.cut_off.contains(&self.number);
            if !is_cut_off {
                *self.view.lock() = world.records.clone();
            }
            if world.term == self.number && world.chance(if is_cut_off { 0.02 } else { 0.005 }) {
                world.term += 1;
                tokio::spawn(control(self.world.clone(), world.term));
                if !is_cut_off && world.chance(0.5) {
                    1 << 30
                } else {
                    world.random.random_range(0..300)
                }
            } else if world.chance(0.005) {
                // A slow server.
                3000
            } else {
                world.random.random_range(0..3)
            }
        };
        sleep(Duration::from_millis(millis)).await;
        Ok(())
    }

    async fn write(&self, change: impl Fn(&mut Records)) -> Result<()> {
        self.call().await?;
        let world = &mut *self.world.lock();
        self.check_store(world)?;
        world.check();
        let before = world.records.clone();
        let mut after = before.clone();
        change(&mut after);
        if world.late_write.is_none() && world.chance(0.08) {
            world.late_write = Some(LateWrite { term: self.number, before, after });
            world.cut_off.insert(self.number);
            return Err(WriteInDoubt.into());
        }
        // Any write of a record makes an earlier one fail.
        world.late_write.take_if(|late| {
            let differ = |a: &Records, b: &Records| {
                [a.shards[0] != b.shards[0], a.shards[1] != b.shards[1], a.routing != b.routing]
            };
            differ(&late.before, &late.after)
                .into_iter()
                .zip(differ(&before, &after))
                .any(|(late, now)| late && now)
        });
        world.records = after.clone();
        *self.view.lock() = after;
        if world.chance(0.08) {
            world.cut_off.insert(self.number);
        }
        Ok(())
    }
}

pub struct Connection {
    term: Term,
    index: usize,
    number: u64,
}

impl Connection {
    fn place(&self) -> Place {
        Place { shard: self.term.shard, index: self.index }
    }

    async fn call<T>(&self, work: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        self.term.call().await?;
        let world = &mut *self.term.world.lock();
        let node = &world.shards[self.term.shard].nodes[self.index];
        ensure!(node.control == self.number && node.answers(), "connection lost");
        let answer = work(world)?;
        ensure!(!world.chance(0.005), "no answer");
        Ok(answer)
    }
}

#[async_trait]
impl Server for Connection {
    async fn facts(&mut self) -> Result<Facts> {
        self.call(|world| {
            let facts = world.shards[self.term.shard].facts(self.index);
            Ok(Facts { prepared: world.list_branches(self.place()), ..facts })
        })
        .await
    }

    async fn apply(&mut self, step: &Step) -> Result<()> {
        if let Step::Resolve(xid, verdict) = *step {
            let write = self.call(|world| Ok(world.resolve(self.place(), xid, verdict))).await?;
            return self.term.await_write(write).await;
        }
        self.call(|world| {
            world.before_step(self.place(), step);
            match step {
                Step::DiscardRelayLog => world.note("trimmed relay log"),
                Step::SetMode(Mode::Writable) if self.term.check_store(world).is_err() => {
                    world.note("primary opened without the store");
                }
                _ => {}
            }
            world.shards[self.term.shard].apply(self.index, step)
        })
        .await
    }

    async fn wait_for(&mut self, position: &GtidSet, _: Duration) -> Result<()> {
        for _ in 0..10 {
            if self.facts().await?.seen.executed.contains(position) {
                return Ok(());
            }
        }
        bail!("still behind")
    }
}

#[async_trait]
impl ShardEnv for Term {
    type Server = Connection;

    fn goal(&self) -> Result<Goal> {
        Ok(self.view.lock().goal(self.shard))
    }

    fn health(&self) -> Vec<TabletState> {
        self.world.lock().gate.health(self.shard)
    }

    async fn probe_now(&self) {}

    fn check_term(&self) -> Result<()> {
        self.check_store(&self.world.lock())
    }

    async fn connect(&self, address: &Address) -> Result<Connection> {
        self.call().await?;
        let world = &mut *self.world.lock();
        self.check_store(world)?;
        let index = usize::from(address.port);
        let node = &mut world.shards[self.shard].nodes[index];
        ensure!(node.answers(), "cannot connect");
        world.connections += 1;
        node.control = world.connections;
        Ok(Connection { term: self.clone(), index, number: node.control })
    }

    async fn edit(&self, change: Change<'_>) -> Result<()> {
        self.write(|records| change(&mut records.shards[self.shard])).await
    }

    async fn drain(&self, _: u64) -> bool {
        self.world.lock().chance(0.7)
    }

    async fn verdict(&self, transaction: TransactionId) -> Result<Verdict> {
        self.settle(transaction).await
    }
}

/// A cutover away from this term's shard.
#[async_trait]
impl CutoverEnv for Term {
    async fn hold(&mut self) -> Result<()> {
        self.write(|records| records.routing.is_switching = true).await
    }

    async fn drain(&mut self, _: Duration) -> Result<bool> {
        Ok(self.world.lock().chance(0.7))
    }

    async fn catch_up(&mut self, ends: &[GtidSet], _: Instant) -> Result<()> {
        for _ in 0..15 {
            self.call().await?;
            let world = &mut *self.world.lock();
            let bits = world.shards[self.shard].bits(&ends[0]);
            if world.has(1 - self.shard, world.content(self.shard, bits)) {
                return Ok(());
            }
        }
        bail!("the flow lags")
    }

    async fn commit(&mut self) -> Result<()> {
        self.write(|records| {
            if std::mem::take(&mut records.routing.is_switching) {
                records.routing.serving = 1 - self.shard;
            }
        })
        .await
    }

    async fn release(&mut self) -> Result<()> {
        self.write(|records| records.routing.is_switching = false).await
    }

    fn has_moved(&self) -> Result<bool> {
        Ok(self.view.lock().routing.serving != self.shard)
    }
}

/// Recovers and reconciles a shard as the controller does. In a storm it also reparents at random.
async fn run_shard(reconciler: &mut ShardReconciler<Term>) {
    let term = reconciler.env.clone();
    let goal = term.goal().unwrap();
    let (planned, emergency, is_wanted, to) = {
        let mut world = term.world.lock();
        let count = goal.record.tablets.len().min(4);
        let to =
            (term.view.lock().primary(term.shard) + world.random.random_range(1..count)) % count;
        (world.chance(0.15), world.chance(0.25), world.chance(0.3), alias(to))
    };
    let after = ShardRecord { primary: Some(to.clone()), ..goal.record.clone() };
    let mut outcome = None;
    if planned && goal.record.out_of_service(&to).is_none() && after.can_meet(goal.durability) {
        let successor = reconciler.hand_over(&to).await;
        if successor.is_ok() {
            let index = term.view.lock().primary(term.shard);
            term.world.lock().seal(Place { shard: term.shard, index });
        }
        outcome = Some(("planned reparent", reconciler.conclude(successor).await));
    } else if emergency {
        let limit = Some(Duration::from_millis(50));
        let orders = Orders { wanted: is_wanted.then_some(&to), ignored: &[], limit };
        let successor = reconciler.take_over(&orders, reconciler.answering(&goal)).await;
        outcome = Some(("emergency reparent", reconciler.conclude(successor).await));
    } else if let Some(recovered) = reconciler.recover().await {
        outcome = Some(("automatic failover", recovered));
    }
    if let Some((event, Ok(_))) = outcome {
        term.world.lock().note(event);
    }
    reconciler.pass(None).await;
}

pub fn control(world: Shared, number: u64) -> BoxFuture<'static, ()> {
    async move {
        let view = Arc::new(Mutex::new(world.lock().records.clone()));
        let term = |shard| Term { world: world.clone(), number, view: view.clone(), shard };
        let mut shards = [0, 1].map(|shard| ShardReconciler::new(term(shard)));
        while term(0).call().await.is_ok() {
            let routing = view.lock().routing.clone();
            let mut env = term(routing.serving);
            shards.sort_by_key(|shard| shard.env.shard != routing.serving);
            let [leaving, arriving] = &mut shards;
            tokio::join!(run_shard(leaving), run_shard(arriving));
            if world.lock().xa.is_some() {
                xa::control(&mut shards).await;
            } else if routing.is_switching {
                drop(env.release().await);
            } else if world.lock().chance(0.4)
                && view.lock().routing == routing
                && leaving.pass(None).await.primary_open
                && arriving.pass(None).await.primary_open
                && cut_over(
                    &mut env,
                    &mut ShardFence::new(&mut [leaving], &mut [arriving]),
                    Duration::from_secs(1),
                )
                .await
                .is_ok()
            {
                world.lock().note("cutover");
            }
            sleep(TICK / 2).await;
        }
    }
    .boxed()
}
