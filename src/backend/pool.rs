//! A tablet's connections, shared by all clients. A full pool queues fairly, with a deadline.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::ThreadId;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::access::{BackendSettings, Identity};
use super::connection::Connection;
use super::failure::Failure;
use super::login::log_in;
use super::settings::Settings;
use crate::cold::cold;
use crate::net::Interrupt;
use crate::topology::names::{Address, TabletAlias};
use crate::wire::error::Code;

/// Buffers up to this size stay with an idle connection.
const IDLE_BUFFER_BYTES: usize = 128 << 10;

pub const STALLED: &str = "no replica has acknowledged its writes for health.ack_timeout";

thread_local! {
    static THIS_THREAD: ThreadId = std::thread::current().id();
}

pub struct Pool {
    pub alias: TabletAlias,
    pub address: Address,
    place: Arc<str>,
    backend: Arc<BackendSettings>,
    /// One permit for each connection that may be in use.
    permits: Semaphore,
    /// Most recently used last, each with the thread whose reactor has its socket.
    idle: Mutex<Vec<(Box<Connection>, ThreadId)>>,
    open: Mutex<Vec<Weak<Interrupt>>>,
    /// How many of those in use are only kept for a session's state, with nothing under way.
    parked: AtomicUsize,
    stalled: AtomicBool,
    scratch: OnceLock<Arc<Pool>>,
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.place)
    }
}

/// The connection that would cost a session the least.
#[derive(Debug, Clone, Copy)]
pub struct ConnAffinity<'a> {
    pub identity: &'a Arc<Identity>,
    pub settings: &'a Settings,
    pub session: u64,
}

impl Pool {
    pub fn new(
        shard: &str,
        alias: TabletAlias,
        address: Address,
        backend: Arc<BackendSettings>,
    ) -> Self {
        Self {
            place: format!("shard {shard}, tablet {alias}").into(),
            alias,
            address,
            permits: Semaphore::new(backend.pool_size),
            backend,
            idle: Mutex::default(),
            open: Mutex::default(),
            parked: AtomicUsize::new(0),
            stalled: AtomicBool::new(false),
            scratch: OnceLock::new(),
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
            let pool = Self::new("", self.alias.clone(), self.address.clone(), Arc::new(backend));
            Arc::new(Self { place: format!("{}, for gathers", self.place).into(), ..pool })
        };
        self.scratch.get_or_init(make).clone()
    }

    pub fn in_use(&self) -> usize {
        self.backend.pool_size - self.permits.available_permits()
    }

    /// Whether no statement and no transaction is under way.
    pub fn is_drained(&self) -> bool {
        self.in_use() <= self.parked.load(Ordering::SeqCst)
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled.load(Ordering::Relaxed)
    }

    /// While the tablet can commit nothing, whoever has written there stops waiting for it.
    pub fn set_stalled(&self, stalled: bool) {
        self.stalled.store(stalled, Ordering::Relaxed);
        if stalled {
            self.open
                .lock()
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|link| link.raise_if_marked());
        }
    }

    pub fn idle(&self) -> usize {
        self.idle.lock().len()
    }

    pub async fn lease(self: &Arc<Self>, wish: ConnAffinity<'_>) -> Result<Lease, Failure> {
        match self.permits.try_acquire() {
            Ok(permit) => permit.forget(),
            Err(_) => cold(self.queue()).await?,
        }
        let permit = Permit { pool: self.clone(), parked: false };
        let connection = match self.take_idle(wish) {
            Some(connection) => connection,
            None => Box::new(cold(self.connect(wish.identity)).await?),
        };
        Ok(Lease { connection, permit })
    }

    async fn queue(&self) -> Result<(), Failure> {
        let BackendSettings { pool_size, pool_timeout, .. } = *self.backend;
        metrics::counter!("shardgate_pool_waits_total").increment(1);
        if let Ok(Ok(permit)) = timeout(pool_timeout, self.permits.acquire()).await {
            permit.forget();
            return Ok(());
        }
        metrics::counter!("shardgate_pool_timeouts_total").increment(1);
        Err(Code::TOO_MANY_CONNECTIONS
            .with(format!(
                "{}: all {pool_size} pooled connections stayed busy for {pool_timeout:?}; the statement was not sent. \
                 End idle transactions, or raise backend.pool_size or backend.pool_timeout",
                self.place
            ))
            .into())
    }

    /// `None` when a new connection is better, in which case there is room for one.
    fn take_idle(&self, wish: ConnAffinity<'_>) -> Option<Box<Connection>> {
        const OTHER_THREAD: u8 = 4;
        const OTHER_IDENTITY: u8 = 8;
        let here = THIS_THREAD.with(|id| *id);
        loop {
            let mut idle = self.idle.lock();
            let mut best = None;
            for (index, (connection, thread)) in idle.iter().enumerate().rev() {
                let same_identity = Arc::ptr_eq(&connection.identity, wish.identity)
                    || connection.identity == *wish.identity;
                let cost = u8::from(connection.settings != *wish.settings)
                    + 2 * u8::from(
                        connection.dirty_owner.is_some_and(|session| session != wish.session),
                    )
                    + OTHER_THREAD * u8::from(*thread != here)
                    + OTHER_IDENTITY * u8::from(!same_identity);
                if best.is_none_or(|(least, _)| cost < least) {
                    best = Some((cost, index));
                }
                if cost == 0 {
                    break;
                }
            }
            let (cost, index) = best?;
            if cost >= OTHER_THREAD && idle.len() + self.in_use() <= self.backend.pool_size {
                return None;
            }
            let (mut connection, thread) = idle.remove(index);
            drop(idle);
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
        let open = async {
            let logged_in = log_in(&self.address, identity, self.backend.tls.as_ref()).await;
            let (link, thread_id) = logged_in.map_err(|error| {
                Failure::not_sent(&self.place, format_args!("cannot connect: {error:#}"))
            })?;
            let connection =
                Connection::new(link, self.place.clone(), thread_id, identity.clone()).await;
            connection.map_err(|failure| failure.before_statement(&self.place))
        };
        let connection = timeout(self.backend.connect_timeout, open).await;
        let connection = connection.map_err(|_| {
            Failure::not_sent(&self.place, "no answer within backend.connect_timeout")
        })??;
        let mut open = self.open.lock();
        open.retain(|link| link.strong_count() > 0);
        open.push(Arc::downgrade(&connection.link.interrupt));
        Ok(connection)
    }

    /// Closes the idle connections. When one is lost, the others are likely dead too.
    pub fn drop_idle(&self) {
        drop(std::mem::take(&mut *self.idle.lock()));
        self.scratch.get().inspect(|scratch| scratch.drop_idle());
    }

    /// Also fails every request that waits for this tablet.
    pub fn abandon(&self) {
        self.drop_idle();
        self.scratch.get().inspect(|scratch| scratch.abandon());
        self.open.lock().drain(..).filter_map(|link| link.upgrade()).for_each(|link| link.raise());
    }
}

#[derive(Debug)]
struct Permit {
    pool: Arc<Pool>,
    parked: bool,
}

impl Permit {
    fn set_parked(&mut self, parked: bool) {
        match (std::mem::replace(&mut self.parked, parked), parked) {
            (false, true) => drop(self.pool.parked.fetch_add(1, Ordering::SeqCst)),
            (true, false) => drop(self.pool.parked.fetch_sub(1, Ordering::SeqCst)),
            _ => {}
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.set_parked(false);
        self.pool.permits.add_permits(1);
    }
}

/// A connection in use. Dropping it closes the connection, which MySQL answers with a rollback;
/// only [`Lease::release`] puts it back.
#[derive(Debug)]
pub struct Lease {
    connection: Box<Connection>,
    permit: Permit,
}

impl Lease {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.permit.pool
    }

    pub fn is_parked(&self) -> bool {
        self.permit.parked
    }

    /// A parked connection does not hold up a drain.
    pub fn set_parked(&mut self, parked: bool) {
        self.permit.set_parked(parked);
    }

    pub fn release(self) {
        let Self { mut connection, permit } = self;
        if !connection.busy && !connection.in_transaction() {
            connection.link.shrink(IDLE_BUFFER_BYTES);
            connection.link.interrupt.mark(false);
            permit.pool.idle.lock().push((connection, THIS_THREAD.with(|id| *id)));
        }
    }
}

impl Deref for Lease {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }
}
