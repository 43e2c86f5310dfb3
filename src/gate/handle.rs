//! What other tasks see of one client, and `KILL`. A kill must never reach a backend connection after
//! it has moved on to another statement or another client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::accounts::Account;
use super::activity::RequestCounts;
use super::conns::{ConnId, ShardConn};
use crate::backend::access::Identity;
use crate::backend::pool::Pool;
use crate::net::Interrupt;
use crate::sql::lexer::Dialect;
use crate::sql::text::Text;

/// How long a statement may go on after its client has hung up. A client may send a statement and
/// close at once, and MySQL would run that.
const HANGUP_GRACE: Duration = Duration::from_millis(250);

/// How much of a statement the process lists show.
pub const SHOWN_BYTES: usize = 4096;

/// A connection on which a client's statement runs.
#[derive(Debug, Clone)]
pub struct Running {
    conn: ConnId,
    pub pool: Arc<Pool>,
    identity: Arc<Identity>,
    pub thread_id: u32,
}

/// A client that has no request under way.
#[derive(Debug, Clone, Copy)]
pub struct Idle {
    pub since: Instant,
    pub wait_timeout: Duration,
}

#[derive(Debug, Default)]
pub struct Activity {
    pub user: String,
    pub database: Option<String>,
    pub account: Option<Arc<Account>>,
    pub counts: RequestCounts,
    /// When the request under way began.
    pub busy_since: Option<Instant>,
    /// The start of the statement under way.
    pub sql: Vec<u8>,
    pub dialect: Dialect,
    /// As of the end of its last request.
    pub in_transaction: bool,
    /// What it waits for in the gate.
    pub waits_for: Option<String>,
    /// Whether another client of its thread reads for it.
    pub is_in_batch: bool,
    /// `None` also while the client logs in.
    pub idle: Option<Idle>,
    /// Whether the session must end as soon as it has no transaction.
    pub retiring: bool,
    /// Whether the client is being disconnected for its `wait_timeout`.
    pub idled_out: bool,
    pub running: Vec<Running>,
    /// The client's other connections, which may hold locks.
    pub holding: Vec<(Arc<Pool>, u32)>,
    /// Whether the running statement is DDL, whose parts do not wait for each other.
    pub runs_ddl: bool,
    killed: bool,
    kill_reason: Option<KillReason>,
    /// Whether the request goes on to its end even if the client hangs up.
    outlives_client: bool,
    /// Its share of its account's `max_connections`.
    pub(super) conn_permit: Option<Arc<()>>,
}

impl Activity {
    pub fn is_killed(&self) -> bool {
        self.killed
    }

    fn hold<'a>(&mut self, conns: impl Iterator<Item = &'a ShardConn>) {
        self.holding.clear();
        self.holding.extend(conns.map(|conn| (conn.lease.pool().clone(), conn.lease.thread_id)));
    }
}

pub struct Waiting(Arc<ClientHandle>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.activity.lock().waits_for = None;
    }
}

/// Why the gate itself has stopped a statement.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KillReason {
    TimedOut,
    Deadlocked,
    ClientGone,
}

/// What other tasks know of a client, and can do to it.
#[derive(Debug)]
pub struct ClientHandle {
    pub id: u32,
    pub peer: SocketAddr,
    pub activity: Mutex<Activity>,
    interrupt: Arc<Interrupt>,
    on_kill: Notify,
    /// Held while `KILL QUERY` is on its way to the shards.
    killing: tokio::sync::Mutex<()>,
}

impl ClientHandle {
    pub fn new(id: u32, peer: SocketAddr, interrupt: Arc<Interrupt>) -> Self {
        let (activity, on_kill, killing) = Default::default();
        Self { id, peer, activity, interrupt, on_kill, killing }
    }

    /// False if the client has been disconnected meanwhile.
    pub fn begin_request(&self, now: Instant) -> bool {
        let mut activity = self.activity.lock();
        activity.busy_since = Some(now);
        activity.idle = None;
        activity.killed = false;
        activity.kill_reason = None;
        activity.outlives_client = false;
        activity.is_in_batch = false;
        !self.interrupt.is_raised()
    }

    /// False if the session must end now.
    pub fn end_request<'a>(
        &self,
        now: Instant,
        in_transaction: bool,
        wait_timeout: Duration,
        conns: impl Iterator<Item = &'a ShardConn>,
    ) -> bool {
        let mut activity = self.activity.lock();
        activity.sql.clear();
        activity.in_transaction = in_transaction;
        activity.busy_since = None;
        activity.idle = Some(Idle { since: now, wait_timeout });
        activity.killed = false;
        activity.hold(conns);
        in_transaction || !activity.retiring
    }

    pub fn show(&self, text: &Text<'_>) {
        let (mut activity, sql) = (self.activity.lock(), text.sql());
        activity.sql.clear();
        activity.sql.extend_from_slice(sql.get(..SHOWN_BYTES).unwrap_or(sql));
        activity.dialect = text.dialect;
    }

    /// The process lists say that the client waits for this, until the result is dropped.
    pub fn wait_for(self: &Arc<Self>, what: String) -> Waiting {
        self.activity.lock().waits_for = Some(what);
        Waiting(self.clone())
    }

    /// Notes that the client's statement is about to run on `conn`. False if it has been killed.
    pub fn starts<'a>(
        &self,
        conn: &ShardConn,
        others: impl Iterator<Item = &'a ShardConn>,
        is_ddl: bool,
    ) -> bool {
        let mut activity = self.activity.lock();
        if activity.killed {
            return false;
        }
        activity.hold(others);
        activity.runs_ddl = is_ddl;
        activity.counts.shard_statements += 1;
        activity.running.push(Running {
            conn: conn.id,
            pool: conn.lease.pool().clone(),
            identity: conn.lease.identity.clone(),
            thread_id: conn.lease.thread_id,
        });
        true
    }

    /// Notes that the statement has ended there. If it was killed, this returns true, and the
    /// connection may be used only after [`Self::outlast_kill`].
    pub fn stops(&self, conn: ConnId) -> bool {
        let mut activity = self.activity.lock();
        if let Some(index) = activity.running.iter().position(|running| running.conn == conn) {
            let Running { pool, thread_id, .. } = activity.running.swap_remove(index);
            // It keeps its locks while the statement runs on elsewhere.
            if !activity.running.is_empty() {
                activity.holding.push((pool, thread_id));
            }
        }
        activity.killed
    }

    pub async fn outlast_kill(&self) {
        drop(self.killing.lock().await);
    }

    pub fn is_killed(&self) -> bool {
        self.activity.lock().killed
    }

    /// Returns once the request under way has been killed.
    pub async fn killed(&self) {
        loop {
            let killed = self.on_kill.notified();
            if self.is_killed() {
                return;
            }
            killed.await;
        }
    }

    /// Why the gate has stopped the statement, if it has. The request's next statement may run.
    pub fn take_kill_reason(&self) -> Option<KillReason> {
        let mut activity = self.activity.lock();
        let reason = activity.kill_reason.take();
        activity.killed &= reason.is_none_or(|reason| reason == KillReason::ClientGone);
        reason
    }

    /// Runs the work that cleans up after a statement, even if that was killed.
    pub async fn despite_kill<T>(&self, work: impl Future<Output = T>) -> T {
        let was_killed = std::mem::take(&mut self.activity.lock().killed);
        let outcome = work.await;
        self.activity.lock().killed |= was_killed;
        outcome
    }

    /// For a client that has no request under way.
    pub fn disconnect(&self) {
        self.interrupt.raise();
    }

    /// Stops the request that began at `since`, if it still runs.
    pub async fn kill_request(self: Arc<Self>, since: Instant, reason: KillReason) {
        {
            let mut activity = self.activity.lock();
            let is_spared = activity.outlives_client && reason == KillReason::ClientGone;
            if activity.busy_since != Some(since) || activity.killed || is_spared {
                return;
            }
            activity.killed = true;
            activity.kill_reason = Some(reason);
        }
        self.stop().await;
    }

    /// The work of stopping the request that is under way now, if it runs for so much longer.
    pub fn kill_after(
        self: &Arc<Self>,
        delay: Duration,
        reason: KillReason,
    ) -> impl Future<Output = ()> + use<> {
        let handle = self.clone();
        let since = self.activity.lock().busy_since;
        async move {
            let Some(since) = since else { return };
            tokio::time::sleep(delay).await;
            // A kill that has begun must be seen through, even if this future is dropped.
            tokio::spawn(handle.kill_request(since, reason));
        }
    }

    /// The client has hung up in the middle of a request.
    #[cold]
    pub fn abandon_request(self: &Arc<Self>) {
        tokio::spawn(self.kill_after(HANGUP_GRACE, KillReason::ClientGone));
    }

    /// Lets the request run to its end, even if its client has hung up already.
    pub fn outlive_client(&self) {
        let mut activity = self.activity.lock();
        activity.outlives_client = true;
        if activity.kill_reason.take_if(|reason| *reason == KillReason::ClientGone).is_some() {
            activity.killed = false;
        }
    }

    /// `KILL`: stops the client's statement, and with `connection` the client too.
    pub async fn kill(self: Arc<Self>, connection: bool) {
        self.activity.lock().killed = true;
        if connection {
            self.interrupt.raise();
        }
        self.stop().await;
    }

    /// Has the shards stop a statement that is marked as killed.
    async fn stop(self: Arc<Self>) {
        self.on_kill.notify_waiters();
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
        let running = {
            let activity = self.activity.lock();
            if activity.killed { activity.running.clone() } else { Vec::new() }
        };
        let kills = running.iter().map(|own| own.pool.kill_query(&own.identity, own.thread_id));
        !join_all(kills).await.is_empty()
    }
}
