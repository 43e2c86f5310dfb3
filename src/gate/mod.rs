//! Serves MySQL clients: logs them in, routes their statements, and relays the replies.

pub mod accounts;
mod client;
mod deadlock;
pub mod directory;
pub mod embedded;
mod ids;
pub mod listener;
mod login;
pub mod presence;
mod registry;
mod session;
mod target;

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Counter, Histogram, counter, histogram};
use subtle::ConstantTimeEq;
use tokio_rustls::TlsAcceptor;

use self::accounts::Account;
use self::directory::Directory;
use self::ids::Ids;
use self::registry::Registry;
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
    /// Where a replica or rdonly read goes when its own type has no healthy tablet.
    pub read_fallback: Vec<TabletType>,
    pub cross_shard_transactions: bool,
    /// What the session variables `allow_scatter` and `query_timeout` start as.
    pub allow_scatter: bool,
    pub query_timeout_ms: u64,
    pub gather: GatherLimits,
}

/// The most that one statement may bring together.
#[derive(Debug, Clone, Copy)]
pub struct GatherLimits {
    pub rows: u64,
    pub bytes: u64,
}

impl GatherLimits {
    fn check(self, rows: u64, bytes: u64) -> Result<(), ServerError> {
        let (limit, unit) = match (rows > self.rows, bytes > self.bytes) {
            (true, _) => (self.rows, "rows"),
            (_, true) => (self.bytes, "bytes"),
            _ => return Ok(()),
        };
        Err(Code::LIMIT_REACHED.with(format!(
            "the statement needs over {limit} {unit} from the shards in one place; narrow it (VEXPLAIN shows what it fetches) \
             or raise limits.gather_{unit}"
        )))
    }
}

/// Handles are resolved once, so that counting a query costs no look-up.
struct Meters {
    statements: Counter,
    shard_statements: Counter,
    errors: Counter,
    seconds: Histogram,
}

pub struct Gate {
    settings: GateSettings,
    directory: Arc<Directory>,
    ids: Ids,
    registry: Registry,
    meters: Meters,
    started: Instant,
}

impl Gate {
    pub fn new(settings: GateSettings, directory: Arc<Directory>) -> Arc<Self> {
        let meters = Meters {
            statements: counter!("shardgate_statements_total"),
            shard_statements: counter!("shardgate_shard_statements_total"),
            errors: counter!("shardgate_statement_errors_total"),
            seconds: histogram!("shardgate_request_duration_seconds"),
        };
        Arc::new(Self {
            settings,
            ids: Ids::new(directory.clone()),
            directory,
            registry: Registry::default(),
            meters,
            started: Instant::now(),
        })
    }

    pub fn log_in(&self, user: &[u8], password: &[u8]) -> Option<Arc<Account>> {
        let account = self
            .settings
            .accounts
            .iter()
            .find(|account| account.credentials.user.as_bytes() == user)?;
        bool::from(account.credentials.password.0.as_bytes().ct_eq(password))
            .then(|| account.clone())
    }

    pub fn read_fallback(&self) -> &[TabletType] {
        &self.settings.read_fallback
    }

    pub fn clients(&self) -> usize {
        self.registry.len()
    }
}
