//! Serves MySQL clients: logs them in, routes their statements, and relays the replies.

pub mod accounts;
pub mod activity;
mod barrier;
mod budget;
mod client;
mod conns;
mod deadlock;
pub mod embedded;
mod exec;
mod frontend;
mod handle;
mod hints;
pub mod hot_keys;
pub mod listener;
mod login;
pub mod presence;
pub mod processes;
mod query_rules;
mod registry;
mod sampling;
mod session;
pub mod shapes;
mod statements;
mod sweep;
mod txn;
mod workers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use self::accounts::Account;
use self::activity::{Counted, History};
use self::budget::Budget;
pub use self::budget::GatherLimits;
use self::registry::{Registered, Registry};
use self::shapes::Shapes;
use crate::catalog::Directory;
use crate::catalog::ids::Ids;
use crate::net::Link;
use crate::topology::names::TabletType;
use crate::wire::error::{Code, ServerError};
use crate::wire::handshake::Plugin;

pub struct GateSettings {
    pub accounts: Vec<Arc<Account>>,
    pub tls: Option<TlsAcceptor>,
    pub require_tls: bool,
    pub auth_plugin: Plugin,
    pub threads: usize,
    pub max_connections: usize,
    pub max_packet_bytes: usize,
    pub login_timeout: Duration,
    pub write_timeout: Duration,
    pub idle_transaction_timeout: Duration,
    pub drain_timeout: Duration,
    /// Statements that take this long are logged.
    pub slow_query: Duration,
    /// Where a replica or rdonly read goes when its own type has no healthy tablet.
    pub read_fallback: Vec<TabletType>,
    pub cross_shard_transactions: bool,
    /// What the session variables `allow_scatter`, `batch_reads` and `query_timeout` start as.
    pub allow_scatter: bool,
    pub batch_reads: bool,
    pub query_timeout_ms: u64,
    pub gather: GatherLimits,
    /// The most that the rows of all cursors may take.
    pub cursor_bytes: u64,
}

impl GateSettings {
    fn inform(&self, directory: &Directory) {
        let is_allowed = self.cross_shard_transactions
            && self.accounts.iter().any(|account| account.transaction_mode.is_atomic());
        directory.allows_atomic_commits.store(is_allowed, std::sync::atomic::Ordering::Relaxed);
        let rights =
            self.accounts.iter().map(|own| (own.credentials.user.clone(), own.keyspaces.clone()));
        *directory.accounts.lock() = rights.collect();
    }
}

pub struct Gate {
    settings: ArcSwap<GateSettings>,
    directory: Arc<Directory>,
    ids: Ids,
    hints: hints::Hints,
    budget: Budget,
    barrier: barrier::Barrier,
    registry: Registry,
    query_rules: query_rules::QueryRules,
    lock_waits: tokio::sync::Mutex<processes::LockWaits>,
    counted: Mutex<Counted>,
    started: Instant,
    pub shapes: Shapes,
    pub hot_keys: hot_keys::HotKeys,
    pub history: Mutex<History>,
    /// Set when the gate is about to stop.
    draining: watch::Sender<bool>,
}

impl Gate {
    pub fn new(settings: GateSettings, directory: Arc<Directory>) -> Arc<Self> {
        // They are shown from the start, so that an alert sees their first rise.
        for obstacle in txn::Obstacle::ALL {
            obstacle.counter().increment(0);
        }
        settings.inform(&directory);
        let query_rules = query_rules::QueryRules::default();
        query_rules.follow(&directory.topology);
        Arc::new(Self {
            query_rules,
            lock_waits: Default::default(),
            settings: ArcSwap::from_pointee(settings),
            shapes: Shapes::default(),
            hot_keys: Default::default(),
            history: Mutex::default(),
            draining: watch::Sender::new(false),
            ids: Ids::new(directory.clone()),
            directory,
            hints: hints::Hints::default(),
            budget: Budget::default(),
            barrier: barrier::Barrier::default(),
            registry: Registry::default(),
            counted: Mutex::default(),
            started: Instant::now(),
        })
    }

    pub fn settings(&self) -> Guard<Arc<GateSettings>> {
        self.settings.load()
    }

    fn register(&self, peer: SocketAddr, link: &Link) -> Result<Registered, ServerError> {
        let registered = self.registry.register(peer, link.interrupt.clone());
        if self.registry.len() > self.settings().max_connections {
            return Err(Code::TOO_MANY_CONNECTIONS
                .with("Too many connections; the limit is limits.max_connections"));
        }
        Ok(registered)
    }

    fn account(&self, user: &[u8]) -> Option<Arc<Account>> {
        let settings = self.settings();
        settings
            .accounts
            .iter()
            .find(|account| account.credentials.user.as_bytes() == user)
            .cloned()
    }

    pub fn log_in(&self, user: &[u8], password: &[u8]) -> Option<Arc<Account>> {
        self.account(user)
            .filter(|account| account.credentials.password.0.as_bytes().ct_eq(password).into())
    }

    /// False once a reload has changed or removed it.
    pub fn is_current(&self, account: &Account) -> bool {
        self.account(account.credentials.user.as_bytes())
            .is_some_and(|now| now.has_rights_of(account))
    }

    pub fn is_draining(&self) -> bool {
        *self.draining.borrow()
    }

    pub fn clients(&self) -> usize {
        self.registry.len()
    }
}
