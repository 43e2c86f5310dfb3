//! Holds all atomic commits still for a moment, so that snapshots taken meanwhile show each whole.
//!
//! It locks the decision table of every primary in shard order, since any of them may decide for a
//! reader's shards, and waits for the branches that are decided already. All readers that are
//! waiting by then share the barrier. Writers pay nothing while there are none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::{join_all, try_join_all};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::Gate;
use crate::backend::admin::Admin;
use crate::backend::decisions::{self, TABLE};
use crate::backend::pool::Pool;
use crate::catalog::Directory;
use crate::health::shard::Shard;
use crate::xa::{ShardTag, TransactionId, Xid};

const MAX_WAITING: usize = 4096;
/// How long a reader waits for its turn.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long writers are kept waiting for a decided branch, and then for the readers.
const BRANCH_LIMIT: Duration = Duration::from_millis(200);
const READER_LIMIT: Duration = Duration::from_secs(1);
/// How long the tables stay unlocked after a failure. The resolver needs them too.
const RETRY: Duration = Duration::from_millis(200);
const DEADLINE: Duration = Duration::from_millis(1500);
/// If this gate freezes, MySQL ends the connection after so many seconds, and the lock with it.
const LOCKED_TIMEOUT: u32 = 2;
/// Gates queue for this named lock on the first shard. If they queued for the tables, each would
/// go before the writers that wait there, and three of them would shut those out for good.
const TURN: &str = "shardgate barrier";
/// The pause after a table could not be locked, for which the shards before it were held in vain.
const RETRY_LOCK: Duration = Duration::from_secs(1);
const IDLE_LIMIT: Duration = Duration::from_secs(60);
const AT_REST: &str = "SET wait_timeout = 600";

struct Waiter {
    /// The primaries on which it will take its snapshots.
    primaries: Vec<(ShardTag, Arc<Pool>)>,
    deadline: Instant,
    turn: oneshot::Sender<Result<Pass, Denial>>,
}

/// A reader's turn. The barrier stays up until it is given back.
pub struct Pass {
    in_use: mpsc::Sender<()>,
    stage: watch::Receiver<Stage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Up,
    Lowering,
    /// With whether every lock had lasted until then.
    Down(bool),
}

impl Pass {
    /// Returns whether the barrier has stood until now.
    pub async fn finish(self) -> bool {
        let Self { in_use, mut stage } = self;
        let is_in_time = *stage.borrow() == Stage::Up;
        drop(in_use);
        let down = stage.wait_for(|stage| matches!(stage, Stage::Down(_))).await;
        is_in_time && down.is_ok_and(|stage| *stage == Stage::Down(true))
    }
}

pub struct Barrier {
    queue: mpsc::Sender<Waiter>,
    inbox: Mutex<mpsc::Receiver<Waiter>>,
}

impl Default for Barrier {
    fn default() -> Self {
        let (queue, inbox) = mpsc::channel(MAX_WAITING);
        Self { queue, inbox: Mutex::new(inbox) }
    }
}

impl Barrier {
    pub async fn enter(&self, primaries: Vec<(ShardTag, Arc<Pool>)>) -> Result<Pass, Denial> {
        let (turn, pass) = oneshot::channel();
        let waiter = Waiter { primaries, deadline: Instant::now() + PATIENCE, turn };
        let stopped = || Denial::Blocked("the gate is stopping".into());
        self.queue.send(waiter).await.map_err(|_| stopped())?;
        pass.await.map_err(|_| stopped())?
    }
}

/// A connection to one primary.
struct Locker {
    shard: Arc<Shard>,
    pool: Arc<Pool>,
    admin: Admin,
    has_turn: bool,
}

type Lockers = BTreeMap<ShardTag, Locker>;

impl Gate {
    pub async fn run_barrier(self: Arc<Self>) {
        let mut inbox = self.barrier.inbox.lock().await;
        let mut lockers = Lockers::new();
        let mut waiters: Vec<Waiter> = Vec::new();
        loop {
            if waiters.is_empty() {
                match timeout(IDLE_LIMIT, inbox.recv()).await {
                    Ok(waiter) => waiters.extend(waiter),
                    Err(_) => lockers.clear(),
                }
                continue;
            }
            let began = Instant::now();
            let locked = lock(&self.directory, &mut lockers, &read_by(&waiters)).await;
            waiters.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(MAX_WAITING));
            let blocked = match locked {
                Ok(()) => wait_for_branches(&mut lockers, &waiters).await,
                Err(error) => Err(error),
            };
            let (in_use, mut given_back) = mpsc::channel(1);
            let stage = watch::Sender::new(Stage::Up);
            for waiter in std::mem::take(&mut waiters) {
                let answer = match &blocked {
                    Ok(blocked) => admit(&lockers, blocked, &waiter),
                    Err(error) => Err(Denial::Blocked(format!("{error:#}"))),
                };
                let answer = match answer {
                    Ok(()) => Ok(Pass { in_use: in_use.clone(), stage: stage.subscribe() }),
                    Err(Denial::Blocked(_))
                        if Instant::now() < waiter.deadline && !waiter.turn.is_closed() =>
                    {
                        waiters.push(waiter);
                        continue;
                    }
                    Err(denial) => Err(denial),
                };
                drop(waiter.turn.send(answer));
            }
            drop(in_use);
            // A reader that is too slow finds that out for itself.
            drop(timeout(READER_LIMIT, given_back.recv()).await);
            stage.send_replace(Stage::Lowering);
            if blocked.is_err() {
                lockers.clear();
            }
            stage.send_replace(Stage::Down(unlock(&mut lockers).await));
            metrics::counter!("shardgate_snapshot_barriers_total").increment(1);
            end_turn(&mut lockers).await;
            if !waiters.is_empty() {
                let is_slow = blocked.is_err() && began.elapsed() > RETRY;
                sleep(if is_slow { RETRY_LOCK } else { RETRY }).await;
            } else if !inbox.is_empty() {
                // Readers that never pause leave the writers half of the time.
                sleep(began.elapsed().min(RETRY)).await;
            }
        }
    }
}

/// Why a reader gets no turn.
pub enum Denial {
    /// It waits, until its patience ends.
    Blocked(String),
    /// Its connections are not to the primaries.
    Moved(String),
}

fn admit(lockers: &Lockers, blocked: &BTreeSet<ShardTag>, waiter: &Waiter) -> Result<(), Denial> {
    for (tag, pool) in &waiter.primaries {
        let Some(locker) = lockers.get(tag).filter(|locker| Arc::ptr_eq(&locker.pool, pool)) else {
            return Err(Denial::Moved(format!(
                "{} is no longer its shard's healthy primary",
                pool.alias
            )));
        };
        if blocked.contains(tag) {
            return Err(Denial::Blocked(format!(
                "shard {} has a transaction in doubt; see `shardgate transactions list`",
                locker.shard.id
            )));
        }
    }
    Ok(())
}

fn read_by(waiters: &[Waiter]) -> BTreeSet<ShardTag> {
    waiters.iter().flat_map(|waiter| &waiter.primaries).map(|(tag, _)| *tag).collect()
}

/// A shard with no healthy primary is left out, and so is one that cannot commit, unless it is `read`.
async fn lock(
    directory: &Directory,
    lockers: &mut Lockers,
    read: &BTreeSet<ShardTag>,
) -> Result<()> {
    let snapshot = directory.monitor.sync();
    let mut open = std::mem::take(lockers);
    for id in snapshot.serving_xa() {
        let Some(shard) = directory.monitor.shard(id) else { continue };
        let Some(pool) = shard.healthy_primary() else { continue };
        let tag = ShardTag::of(id);
        if pool.is_stalled() && !read.contains(&tag) {
            continue;
        }
        let has_turn = lockers.is_empty();
        let take = async {
            let mut admin = match open
                .remove(&tag)
                .filter(|locker| Arc::ptr_eq(&locker.pool, &pool))
            {
                Some(locker) => locker.admin,
                None => Admin::connect(&directory.monitor.backend, &pool.address, DEADLINE).await?,
            };
            admin
                .run(format!("SET wait_timeout = {LOCKED_TIMEOUT}, lock_wait_timeout = 1"))
                .await?;
            if has_turn {
                let is_taken: bool = admin.row(format!("SELECT GET_LOCK('{TURN}', 1)")).await?;
                ensure!(is_taken, "other gates keep holding them");
            }
            // A read lock would let writers go first for ever.
            admin.run(format!("LOCK TABLES {TABLE} WRITE")).await.map(|()| admin)
        };
        let admin = take.await.with_context(|| format!("cannot hold the commits of shard {id}"))?;
        lockers.insert(tag, Locker { shard, pool, admin, has_turn });
    }
    Ok(())
}

/// Returns whether every lock has lasted, on a server that is still the primary.
async fn unlock(lockers: &mut Lockers) -> bool {
    let mut unlocking = Vec::new();
    for locker in lockers.values_mut() {
        unlocking.push(async {
            let sql = if locker.has_turn {
                "UNLOCK TABLES"
            } else {
                &format!("UNLOCK TABLES; {AT_REST}")
            };
            let unlocked = locker.admin.run(sql).await;
            unlocked.is_ok()
                && locker.shard.primary().is_some_and(|now| Arc::ptr_eq(&now, &locker.pool))
        });
    }
    let has_held = join_all(unlocking).await.into_iter().all(|held| held);
    if !has_held {
        lockers.clear();
    }
    has_held
}

async fn end_turn(lockers: &mut Lockers) {
    if let Some(locker) = lockers.values_mut().find(|locker| locker.has_turn)
        && locker.admin.run(format!("DO RELEASE_LOCK('{TURN}'); {AT_REST}")).await.is_err()
    {
        lockers.clear();
    }
}

/// The branches that are prepared on these shards.
async fn prepared(
    lockers: &mut Lockers,
    shards: &BTreeSet<ShardTag>,
) -> Result<Vec<(ShardTag, Xid)>> {
    let mut listing = Vec::new();
    for (tag, locker) in lockers.iter_mut().filter(|(tag, _)| shards.contains(tag)) {
        listing.push(async move {
            let xids = decisions::prepared(&mut locker.admin).await?;
            anyhow::Ok(Vec::from_iter(xids.into_iter().map(|xid| (*tag, xid))))
        });
    }
    Ok(try_join_all(listing).await?.concat())
}

/// Returns those of the waiters' shards that still have a branch which is, or may be, decided.
async fn wait_for_branches(
    lockers: &mut Lockers,
    waiters: &[Waiter],
) -> Result<BTreeSet<ShardTag>> {
    let mut branches = prepared(lockers, &read_by(waiters)).await?;
    let mut undecided = BTreeSet::<TransactionId>::new();
    for (tag, locker) in lockers.iter_mut() {
        let ids = branches.iter().map(|(_, xid)| xid.transaction);
        let own = Vec::from_iter(ids.filter(|id| id.decider == *tag));
        if !own.is_empty() {
            let committed = decisions::committed_among(&mut locker.admin, &own).await?;
            undecided.extend(own.into_iter().filter(|id| !committed.contains(id)));
        }
    }
    branches.retain(|(_, xid)| !undecided.contains(&xid.transaction));
    let deadline = Instant::now() + BRANCH_LIMIT;
    loop {
        let blocked: BTreeSet<ShardTag> = branches.iter().map(|(tag, _)| *tag).collect();
        if blocked.is_empty() || Instant::now() >= deadline {
            return Ok(blocked);
        }
        sleep(Duration::from_millis(1)).await;
        let left = prepared(lockers, &blocked).await?;
        branches.retain(|branch| left.contains(branch));
    }
}
