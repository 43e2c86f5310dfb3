//! The connected clients, and `KILL`. A kill must never reach a backend connection after it has
//! moved on to another statement or another client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use dashmap::{DashMap, Entry};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::accounts::Account;
use super::activity::RequestCounts;
use crate::backend::access::Identity;
use crate::backend::pool::{Lease, Pool};
use crate::net::Interrupt;

#[derive(Debug, Default)]
pub struct Activity {
    pub user: String,
    pub database: Option<String>,
    /// When the request under way began.
    pub busy_since: Option<Instant>,
    pub killed: bool,
    pub idle_in_transaction: Option<Instant>,
    /// Whether the session must end as soon as it has no transaction.
    pub retiring: bool,
    pub account: Option<Arc<Account>>,
    /// Its share of its account's connections.
    seat: Option<Arc<()>>,
    pub tally: RequestCounts,
    pub verdict: Option<KillReason>,
    pub running: Vec<(Arc<Pool>, Arc<Identity>, u32)>,
    /// The other connections of its transaction.
    pub holding: Vec<(Arc<Pool>, u32)>,
}

/// Why the gate itself has stopped a statement.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KillReason {
    TimedOut,
    Deadlocked,
}

#[derive(Debug)]
pub struct Handle {
    pub id: u32,
    pub peer: SocketAddr,
    pub activity: Mutex<Activity>,
    interrupt: Arc<Interrupt>,
    /// ShardConn while `KILL QUERY` is on its way to the shards.
    killing: tokio::sync::Mutex<()>,
}

impl Handle {
    /// Notes that the client's statement is about to run here. False if it has been killed.
    pub fn starts<'a>(&self, lease: &Lease, holding: impl Iterator<Item = &'a Lease>) -> bool {
        let mut activity = self.activity.lock();
        activity.holding.clear();
        activity.holding.extend(holding.map(|lease| (lease.pool().clone(), lease.thread_id)));
        if !activity.killed {
            activity.tally.shard_statements += 1;
            activity.running.push((lease.pool().clone(), lease.identity.clone(), lease.thread_id));
        }
        !activity.killed
    }

    /// Notes that it has ended here. If true, call [`Self::outlast_kill`] before using the lease.
    pub fn stops(&self, lease: &Lease) -> bool {
        let mut activity = self.activity.lock();
        activity.running.retain(|(pool, _, thread)| {
            *thread != lease.thread_id || !Arc::ptr_eq(pool, lease.pool())
        });
        activity.killed
    }

    /// For a client that has no request under way.
    pub fn disconnect(&self) {
        self.interrupt.raise();
    }

    pub async fn outlast_kill(&self) {
        drop(self.killing.lock().await);
    }

    /// Marks the request that began at `since` as killed, if it still runs. [`Self::stop`] follows.
    pub fn condemn(&self, since: Instant, verdict: KillReason) -> bool {
        let mut activity = self.activity.lock();
        let still_runs = activity.busy_since == Some(since) && !activity.killed;
        if still_runs {
            (activity.killed, activity.verdict) = (true, Some(verdict));
        }
        still_runs
    }

    /// Stops the client's statement, and with `connection` the client too.
    pub async fn kill(self: Arc<Self>, connection: bool) {
        self.activity.lock().killed = true;
        if connection {
            self.interrupt.raise();
        }
        self.stop().await;
    }

    /// Has the shards stop a statement that is marked as killed.
    pub async fn stop(self: Arc<Self>) {
        if self.kill_running().await {
            // A kill that overtakes its statement on the way to MySQL is lost, so say it again.
            tokio::spawn(async move {
                for _ in 0..5 {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    if !self.kill_running().await {
                        break;
                    }
                }
            });
        }
    }

    /// Returns whether anything was running.
    async fn kill_running(&self) -> bool {
        let _killing = self.killing.lock().await;
        let running = Some(self.activity.lock())
            .filter(|activity| activity.killed)
            .map(|activity| activity.running.clone());
        let kills = running.iter().flatten().map(|(pool, identity, thread)| async move {
            let kill = async { pool.connect(identity).await?.execute(format!("KILL QUERY {thread}")).await };
            if let Ok(Err(failure)) = tokio::time::timeout(Duration::from_secs(10), kill).await {
                tracing::warn!(tablet = %pool.alias, code = failure.error.code.0, "cannot stop a statement");
            }
        });
        !join_all(kills).await.is_empty()
    }
}

#[derive(Debug, Default)]
pub struct Registry {
    clients: Arc<DashMap<u32, Arc<Handle>>>,
    last_id: AtomicU32,
    /// By account. Each of its sessions holds a clone.
    seats: DashMap<String, Arc<()>>,
    departed: Arc<Mutex<RequestCounts>>,
}

/// A client's place in the registry, which it leaves when this is dropped.
#[derive(Debug)]
pub struct Registered {
    pub handle: Arc<Handle>,
    departed: Arc<Mutex<RequestCounts>>,
    clients: Arc<DashMap<u32, Arc<Handle>>>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        let mut activity = self.handle.activity.lock();
        activity.seat = None;
        // Its counts move before it leaves the list, so that no reading of them misses any.
        self.departed.lock().absorb(std::mem::take(&mut activity.tally));
        drop(activity);
        self.clients.remove(&self.handle.id);
    }
}

impl Registry {
    pub fn len(&self) -> usize {
        self.clients.len()
    }

    pub fn register(&self, peer: SocketAddr, interrupt: Arc<Interrupt>) -> Registered {
        loop {
            let id = self.last_id.fetch_add(1, Ordering::Relaxed).wrapping_add(1).max(1);
            if let Entry::Vacant(place) = self.clients.entry(id) {
                let handle = Arc::new(Handle {
                    id,
                    peer,
                    activity: Mutex::default(),
                    interrupt,
                    killing: Default::default(),
                });
                place.insert(handle.clone());
                return Registered {
                    handle,
                    clients: self.clients.clone(),
                    departed: self.departed.clone(),
                };
            }
        }
    }

    /// False if the account has all the connections that it may have.
    pub fn admit(&self, handle: &Handle, account: &Arc<Account>) -> bool {
        let mut activity = handle.activity.lock();
        activity.seat = None;
        let seats = self.seats.entry(account.credentials.user.clone()).or_default();
        let has_room =
            account.max_connections.is_none_or(|limit| Arc::strong_count(&seats) <= limit);
        activity.seat = has_room.then(|| seats.clone());
        (activity.user, activity.account) =
            (account.credentials.user.clone(), Some(account.clone()));
        has_room
    }

    /// Shows `visit` every client, in no order.
    pub fn for_each(&self, mut visit: impl FnMut(&Arc<Handle>, &mut Activity)) {
        self.clients.iter().for_each(|handle| visit(&handle, &mut handle.activity.lock()));
    }

    /// What the clients have done since this was last asked.
    pub fn take_tallies(&self) -> RequestCounts {
        let mut sum = RequestCounts::default();
        self.for_each(|_, activity| sum.absorb(std::mem::take(&mut activity.tally)));
        sum.absorb(std::mem::take(&mut self.departed.lock()));
        sum
    }

    pub fn get(&self, id: u32) -> Option<Arc<Handle>> {
        self.clients.get(&id).map(|handle| handle.clone())
    }

    pub fn all(&self) -> Vec<Arc<Handle>> {
        let mut all: Vec<_> = self.clients.iter().map(|handle| handle.clone()).collect();
        all.sort_by_key(|handle| handle.id);
        all
    }
}
