//! A tablet's connections, shared by all clients. [`admission`] decides who gets one; this file
//! waits, connects, and picks the idle connection that suits a session best.

mod admission;
mod lease;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::ThreadId;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

pub use self::admission::{AccountId, Claim};
use self::admission::{Admission, Slot, Ticket};
pub use self::lease::Lease;
use self::lease::Permit;
use super::access::{BackendSettings, Identity};
use super::connection::Connection;
use super::failure::{Failure, FailureKind, Operation, Progress};
use super::login::log_in;
use super::settings::Settings;
use super::statements::StatementQuota;
use crate::cold::cold;
use crate::net::Interrupt;
use crate::topology::names::{Address, TabletAlias};
use crate::wire::error::{Code, ServerError};

/// How often a waiter that holds another connection asks whether it is in a deadlock.
const LONG_WAIT: Duration = Duration::from_millis(500);
const SERVER_FULL_PAUSE: Duration = Duration::from_millis(20);
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

thread_local! {
    static THIS_THREAD: ThreadId = std::thread::current().id();
}

pub struct Pool {
    pub alias: TabletAlias,
    pub address: Address,
    /// As in `commerce/-80`.
    pub shard: String,
    label: Arc<str>,
    backend: Arc<BackendSettings>,
    state: Mutex<State>,
    /// A copy of the admission's count, for readers that take no lock.
    in_use: AtomicUsize,
    /// How many of those in use are only kept for a session's state, with nothing under way.
    parked: AtomicUsize,
    open: Mutex<Vec<Weak<Interrupt>>>,
    stalled: AtomicBool,
    /// What probes have found wrong with the tablet, for the errors of requests that fail on it.
    fault: Mutex<Option<String>>,
    statement_quota: StatementQuota,
    scratch: OnceLock<Arc<Pool>>,
}

struct State {
    admission: Admission<oneshot::Sender<Permit>>,
    /// Most recently used last, each with the thread whose reactor has its socket.
    idle: Vec<(Box<Connection>, ThreadId)>,
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

/// Describes the connection that would cost a session the least to take over.
#[derive(Debug, Clone, Copy)]
pub struct ConnAffinity<'a> {
    pub identity: &'a Arc<Identity>,
    pub settings: &'a Settings,
    pub autocommit: bool,
    pub session: u64,
}

/// A place in a pool's queue, which is given up when this is dropped.
struct Waiting<'a> {
    pool: &'a Pool,
    claim: Claim,
    ticket: Ticket,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.pool.state.lock().admission.cancel(self.claim, self.ticket);
    }
}

impl std::fmt::Display for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.label)
    }
}

impl Pool {
    pub fn new(
        shard: &str,
        alias: TabletAlias,
        address: Address,
        backend: Arc<BackendSettings>,
    ) -> Self {
        let admission = Admission::new(backend.pool_size);
        Self {
            shard: shard.to_string(),
            label: format!("shard {shard}, tablet {alias}").into(),
            alias,
            address,
            state: Mutex::new(State { admission, idle: Vec::new() }),
            in_use: AtomicUsize::new(0),
            parked: AtomicUsize::new(0),
            open: Mutex::default(),
            stalled: AtomicBool::new(false),
            fault: Mutex::default(),
            statement_quota: StatementQuota::new(backend.pool_size),
            scratch: OnceLock::new(),
            backend,
        }
    }

    /// A quarter as many connections again, for gathers. A transaction that waited for one of this
    /// pool's could be waiting for itself.
    pub fn scratch(&self) -> Arc<Self> {
        let make = || {
            let backend = BackendSettings {
                pool_size: self.backend.pool_size.div_ceil(4),
                ..(*self.backend).clone()
            };
            let pool =
                Self::new(&self.shard, self.alias.clone(), self.address.clone(), Arc::new(backend));
            Arc::new(Self { label: format!("{}, for gathers", self.label).into(), ..pool })
        };
        self.scratch.get_or_init(make).clone()
    }

    pub fn in_use(&self) -> usize {
        self.in_use.load(Ordering::SeqCst)
    }

    pub fn idle(&self) -> usize {
        self.state.lock().idle.len()
    }

    /// Whether this claim would get a connection without waiting.
    pub fn has_room(&self, claim: Claim) -> bool {
        self.in_use() < self.backend.pool_size
            || self.state.lock().admission.would_admit(claim).is_some()
    }

    pub fn pressure(&self) -> impl Ord + use<> {
        self.state.lock().admission.pressure()
    }

    /// Whether no statement and no transaction is under way.
    pub fn is_drained(&self) -> bool {
        self.in_use() <= self.parked.load(Ordering::SeqCst)
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled.load(Ordering::Relaxed)
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.lock().clone()
    }

    pub fn set_fault(&self, fault: Option<String>) {
        *self.fault.lock() = fault;
    }

    /// While the tablet can commit nothing, whoever has written there stops waiting for it.
    pub fn set_stalled(&self, stalled: bool) {
        self.stalled.store(stalled, Ordering::Relaxed);
        if stalled {
            for link in self.open.lock().iter().filter_map(Weak::upgrade) {
                link.handle_stall();
            }
        }
    }

    /// The usual way to a connection. `None` if it takes a wait or a new one: see [`Self::lease`].
    pub fn try_lease(self: &Arc<Self>, claim: Claim, wanted: ConnAffinity<'_>) -> Option<Lease> {
        let mut state = self.state.lock();
        let slot = state.admission.try_admit(claim)?;
        let Some(connection) = self.take_idle(&mut state, wanted, true) else {
            state.admission.handle_release(claim.account, slot);
            return None;
        };
        self.in_use.store(state.admission.in_use(), Ordering::SeqCst);
        Some(Lease { connection, permit: Permit::new(self.clone(), claim.account, slot) })
    }

    /// Waits for its turn, up to `backend.pool_timeout`. It may be dropped at any point.
    pub async fn lease(
        self: &Arc<Self>,
        claim: Claim,
        wanted: ConnAffinity<'_>,
    ) -> Result<Lease, Failure> {
        let permit = self.admit(claim).await?;
        let deadline = Instant::now() + self.backend.pool_timeout;
        let mut may_connect = true;
        loop {
            let idle = self.take_idle(&mut self.state.lock(), wanted, may_connect);
            let failure = match idle {
                Some(connection) => return Ok(Lease { connection, permit }),
                None => match cold(self.connect(wanted.identity)).await {
                    Ok(connection) => {
                        return Ok(Lease { connection: Box::new(connection), permit });
                    }
                    Err(failure) => failure,
                },
            };
            // A server that is at its `max_connections` is well, and this pool's will come back.
            let has_others = self.in_use() + self.idle() > 1;
            if !(failure.kind == FailureKind::ServerFull && has_others) {
                return Err(failure.with_kind(FailureKind::ConnectionLost));
            } else if Instant::now() > deadline {
                return Err(failure);
            }
            may_connect = false;
            tokio::time::sleep(SERVER_FULL_PAUSE).await;
        }
    }

    async fn admit(self: &Arc<Self>, claim: Claim) -> Result<Permit, Failure> {
        let permit = |slot| Permit::new(self.clone(), claim.account, slot);
        let (grant, mut granted) = oneshot::channel();
        let admitted = self.admit_after(|State { admission, .. }| {
            admission.try_admit(claim).ok_or_else(|| admission.enqueue(claim, grant))
        });
        let waiting = match admitted {
            Ok(slot) => return Ok(permit(slot)),
            Err(ticket) => Waiting { pool: self, claim, ticket },
        };
        metrics::counter!("shardgate_pool_waits_total").increment(1);
        let turn = async {
            if !claim.holds_others {
                return (&mut granted).await;
            }
            loop {
                if let Ok(granted) = timeout(LONG_WAIT, &mut granted).await {
                    return granted;
                }
                let slot = self
                    .admit_after(|state| state.admission.handle_long_wait(claim, waiting.ticket));
                if let Some(slot) = slot {
                    return Ok(permit(slot));
                }
            }
        };
        let BackendSettings { pool_size, pool_timeout, .. } = *self.backend;
        if let Ok(Ok(permit)) = timeout(pool_timeout, turn).await {
            return Ok(permit);
        }
        metrics::counter!("shardgate_pool_timeouts_total").increment(1);
        let error = Code::TOO_MANY_CONNECTIONS.with(format!(
            "{}: all {pool_size} pooled connections stayed busy for {pool_timeout:?}; the statement was not sent. \
             End idle transactions, or raise backend.pool_size or backend.pool_timeout",
            self.label
        ));
        Err(Failure::new(FailureKind::Unavailable, error)
            .with_progress(Progress::NotSent)
            .during(Operation::Connect))
    }

    /// Changes the pool's state, and wakes the waiters whose turn has come by that.
    fn admit_after<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        let mut grants = Vec::new();
        while let Some(grant) = state.admission.poll_grant() {
            grants.push(grant);
        }
        self.in_use.store(state.admission.in_use(), Ordering::SeqCst);
        // A permit whose waiter has gone is dropped here, which takes the lock again.
        drop(state);
        for (waiter, account, slot) in grants {
            drop(waiter.send(Permit::new(self.clone(), account, slot)));
        }
        outcome
    }

    fn take_back(
        self: &Arc<Self>,
        account: AccountId,
        slot: Slot,
        connection: Option<Box<Connection>>,
    ) {
        self.admit_after(|state| {
            if let Some(connection) = connection {
                state.idle.push((connection, THIS_THREAD.with(|id| *id)));
            }
            state.admission.handle_release(account, slot);
        });
    }

    /// For a session that has been admitted. `None` when a new connection is better.
    fn take_idle(
        &self,
        state: &mut State,
        wanted: ConnAffinity<'_>,
        may_connect: bool,
    ) -> Option<Box<Connection>> {
        const OTHER_SETTINGS: u8 = 1;
        const NEEDS_RESET: u8 = 2;
        const OTHER_THREAD: u8 = 4;
        const OTHER_IDENTITY: u8 = 8;
        let here = THIS_THREAD.with(|id| *id);
        let cost = |(connection, thread): &(Box<Connection>, ThreadId)| {
            let same_identity = Arc::ptr_eq(&connection.identity, wanted.identity)
                || connection.identity == *wanted.identity;
            let same_settings = connection.settings() == wanted.settings
                && connection.autocommit() == wanted.autocommit;
            let is_dirty = connection.dirty_owner.is_some_and(|owner| owner != wanted.session);
            OTHER_SETTINGS * u8::from(!same_settings)
                + NEEDS_RESET * u8::from(is_dirty)
                + OTHER_THREAD * u8::from(*thread != here)
                + OTHER_IDENTITY * u8::from(!same_identity)
        };
        loop {
            let mut best = None;
            for (index, cost) in state.idle.iter().map(cost).enumerate().rev() {
                if best.is_none_or(|(least, _)| cost < least) {
                    best = Some((cost, index));
                }
                if cost == 0 {
                    break;
                }
            }
            let (cost, index) = best?;
            let has_room = state.idle.len() + state.admission.in_use() <= self.backend.pool_size;
            if cost >= OTHER_THREAD && has_room && may_connect {
                return None;
            }
            let (mut connection, thread) = state.idle.remove(index);
            if cost >= OTHER_IDENTITY {
                return None;
            }
            if connection.link.is_quiet() && (thread == here || connection.link.adopt().is_ok()) {
                return Some(connection);
            }
        }
    }

    /// Opens a connection that the pool's size does not count.
    pub async fn connect(&self, identity: &Arc<Identity>) -> Result<Connection, Failure> {
        let unreachable =
            |cause: &str| Failure::not_sent(FailureKind::ConnectionLost, &self.label, cause);
        let open = async {
            let logged_in = log_in(&self.address, identity, self.backend.tls.as_ref()).await;
            let (link, thread_id) = logged_in.map_err(|error| {
                let failure = unreachable(&match self.fault() {
                    Some(fault) => format!("{fault} (cannot connect: {error:#})"),
                    None => format!("cannot connect: {error:#}"),
                });
                match error.downcast_ref::<ServerError>() {
                    Some(error) if error.is(Code::TOO_MANY_CONNECTIONS) => {
                        failure.with_kind(FailureKind::ServerFull)
                    }
                    _ => failure,
                }
            })?;
            let mut connection =
                Connection::new(link, self.label.clone(), thread_id, identity.clone());
            let initialized = connection.initialize().await;
            initialized.map_err(|failure| failure.before_statement(&self.label))?;
            Ok(connection)
        };
        let connection = timeout(self.backend.connect_timeout, open)
            .await
            .unwrap_or_else(|_| Err(unreachable("no answer within backend.connect_timeout")))?;
        let mut open = self.open.lock();
        open.retain(|link| link.strong_count() > 0);
        open.push(Arc::downgrade(&connection.link.interrupt));
        Ok(connection)
    }

    /// Stops the statement on one of the tablet's connections, from another of the same account.
    pub async fn kill_query(&self, identity: &Arc<Identity>, thread_id: u32) {
        let kill = async {
            self.connect(identity).await?.execute(format!("KILL QUERY {thread_id}")).await
        };
        match timeout(KILL_TIMEOUT, kill).await {
            Ok(Err(failure)) if !failure.error.is(Code::NO_SUCH_THREAD) => {
                let code = failure.error.code.0;
                tracing::warn!(tablet = %self.alias, code, "cannot stop a statement");
            }
            _ => {}
        }
    }

    /// Has the idle connections close their prepared statements.
    async fn close_idle_statements(&self) {
        let idle = std::mem::take(&mut self.state.lock().idle);
        let close = |(mut connection, thread): (Box<Connection>, ThreadId)| async move {
            connection.close_kept_statements();
            // The reply shows that the server has taken in the requests before it.
            let closed = timeout(self.backend.connect_timeout, connection.execute("DO 0")).await;
            matches!(closed, Ok(Ok(_))).then_some((connection, thread))
        };
        let idle = join_all(idle.into_iter().map(close)).await;
        self.state.lock().idle.extend(idle.into_iter().flatten());
    }

    /// Closes the idle connections beyond the pool's size, which an overload has left.
    pub fn trim(&self) {
        let mut state = self.state.lock();
        let surplus = state.idle.len().saturating_sub(self.backend.pool_size);
        state.idle.drain(..surplus);
        if let Some(scratch) = self.scratch.get() {
            scratch.trim();
        }
    }

    /// Lets connections keep as many prepared statements again as the server's limit allows.
    pub fn renew_statement_quota(&self) {
        self.statement_quota.forget();
        if let Some(scratch) = self.scratch.get() {
            scratch.renew_statement_quota();
        }
    }

    /// Closes the idle connections. When one is lost, the others are likely dead too.
    pub fn drop_idle(&self) {
        let idle = std::mem::take(&mut self.state.lock().idle);
        drop(idle);
        if let Some(scratch) = self.scratch.get() {
            scratch.drop_idle();
        }
    }

    /// Also fails every request that waits for this tablet.
    pub fn abandon(&self) {
        self.drop_idle();
        if let Some(scratch) = self.scratch.get() {
            scratch.abandon();
        }
        for link in self.open.lock().drain(..).filter_map(|link| link.upgrade()) {
            link.raise();
        }
    }
}
