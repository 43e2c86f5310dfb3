//! The config file's form. An unknown key is an error.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use toml::Spanned;

use crate::backend::access::Permission;
use crate::buffer::{DEFAULT_BYTES, DEFAULT_LIMITS};
use crate::health::HealthSettings;
use crate::net::tls::Verify;
use crate::routing::range::ShardName;
use crate::sql::options::TransactionMode;
use crate::sql::strategy::DIRECT;
use crate::topology::names::{Address, Durability, TabletAlias, TabletType};

/// Declares a table of optional keys with their defaults.
macro_rules! section {
    ($name:ident { $($(#[$note:meta])* $key:ident: $kind:ty = $default:expr),* $(,)? }) => {
        #[derive(Debug, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name { $($(#[$note])* pub $key: $kind),* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default),* }
            }
        }
    };
}

section!(File {
    cell: String = HealthSettings::default().cell,
    mysql: Mysql = Mysql::default(),
    admin: Admin = Admin::default(),
    grpc: Grpc = Grpc::default(),
    topology: Topology = Topology::default(),
    backend: Backend = Backend::default(),
    limits: Limits = Limits::default(),
    health: Health = Health::default(),
    buffer: Buffer = Buffer::default(),
    routing: Routing = Routing::default(),
    recovery: Recovery = Recovery::default(),
    accounts: Vec<Spanned<Account>> = Vec::new(),
    keyspaces: Vec<Spanned<Keyspace>> = Vec::new(),
});

section!(Mysql {
    listen: SocketAddr = ([127, 0, 0, 1], 15306).into(),
    threads: Option<std::num::NonZeroU8> = None,
    auth_plugin: AuthPlugin = AuthPlugin::CachingSha2Password,
    tls: Option<ServerTls> = None,
});

section!(Admin {
    listen: SocketAddr = ([127, 0, 0, 1], 15000).into(),
    token: Option<SecretSource> = None,
    tls: Option<AdminTls> = None,
});

section!(Grpc {
    listen: SocketAddr = ([127, 0, 0, 1], 15999).into(),
    tls: Option<KeyPair> = None,
});

section!(Topology { dir: Option<PathBuf> = None, etcd: Option<Etcd> = None });

section!(Etcd {
    endpoints: Vec<String> = Vec::new(),
    prefix: String = "/shardgate".into(),
    user: Option<String> = None,
    password: Option<SecretSource> = None,
    tls: Option<EtcdTls> = None,
    #[serde(with = "humantime_serde")]
    lease: Duration = Duration::from_secs(5),
});

section!(Backend {
    user: String = "shardgate".into(),
    password: Option<SecretSource> = None,
    replication: Option<Login> = None,
    keyspace_secret: Option<SecretSource> = None,
    tls: Option<BackendTls> = None,
    pool_size: std::num::NonZeroU16 = std::num::NonZeroU16::MIN.saturating_add(63),
    #[serde(with = "humantime_serde")]
    pool_timeout: Duration = Duration::from_secs(10),
    #[serde(with = "humantime_serde")]
    connect_timeout: Duration = Duration::from_secs(5),
});

section!(Limits {
    max_connections: usize = 20_000,
    max_streams: usize = 256,
    max_packet: ByteSize = ByteSize::mib(64),
    gather_rows: u64 = 1_000_000,
    gather_bytes: ByteSize = ByteSize::mib(256),
    gather_memory: Option<ByteSize> = None,
    cursor_bytes: ByteSize = ByteSize::gib(16),
    #[serde(with = "humantime_serde")]
    query_timeout: Duration = Duration::ZERO,
    #[serde(with = "humantime_serde")]
    login_timeout: Duration = Duration::from_secs(10),
    #[serde(with = "humantime_serde")]
    write_timeout: Duration = Duration::from_secs(60),
    #[serde(with = "humantime_serde")]
    idle_transaction_timeout: Duration = Duration::from_secs(600),
    #[serde(with = "humantime_serde")]
    drain_timeout: Duration = Duration::from_secs(30),
    #[serde(with = "humantime_serde")]
    slow_query: Duration = Duration::from_secs(1),
});

section!(Health {
    probe_all_up_to: usize = HealthSettings::default().probe_all_up_to,
    #[serde(with = "humantime_serde")]
    low_lag: Duration = HealthSettings::default().low_lag,
    #[serde(with = "humantime_serde")]
    high_lag: Duration = HealthSettings::default().high_lag,
    #[serde(with = "humantime_serde")]
    probe_timeout: Duration = HealthSettings::default().probe_timeout,
    #[serde(with = "humantime_serde")]
    abandon_after: Duration = HealthSettings::default().abandon_after,
    #[serde(with = "humantime_serde")]
    ack_timeout: Duration = HealthSettings::default().ack_timeout,
    #[serde(with = "humantime_serde")]
    stall_timeout: Duration = HealthSettings::default().stall_timeout,
});

section!(Buffer {
    #[serde(with = "humantime_serde")]
    request_timeout: Duration = DEFAULT_LIMITS.request_timeout,
    #[serde(with = "humantime_serde")]
    max_outage: Duration = DEFAULT_LIMITS.max_outage,
    max_requests: usize = DEFAULT_LIMITS.max_requests,
    max_bytes: ByteSize = ByteSize(DEFAULT_BYTES.into()),
});

section!(Routing {
    read_fallback: Vec<TabletType> = Vec::new(),
    cross_shard_transactions: bool = true,
    allow_scatter: bool = true,
    batch_reads: bool = true,
    transaction_mode: TransactionMode = TransactionMode::Auto,
    consistent_reads: bool = false,
    ddl_strategy: String = DIRECT.into(),
});

section!(Recovery {
    enabled: bool = true,
    promote_without_semi_sync: bool = false,
    rebuild_former_primary: bool = false,
});

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AuthPlugin {
    CachingSha2Password,
    MysqlNativePassword,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a secret is \"text\", { env = \"NAME\" } or { file = \"PATH\" }"
)]
pub enum SecretSource {
    Inline(String),
    Env { env: String },
    File { file: PathBuf },
}

impl std::fmt::Debug for SecretSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    pub cert: PathBuf,
    pub key: PathBuf,
    #[serde(default)]
    pub required: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyPair {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackendTls {
    pub ca: PathBuf,
    #[serde(default)]
    pub verify: Verify,
    pub server_name: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EtcdTls {
    pub ca: PathBuf,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub server_name: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub user: String,
    pub password: SecretSource,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Account {
    pub user: String,
    pub password: SecretSource,
    pub keyspaces: BTreeMap<String, Permission>,
    pub backend: Option<Login>,
    #[serde(default)]
    pub read_your_writes: bool,
    pub transaction_mode: Option<TransactionMode>,
    pub consistent_reads: Option<bool>,
    pub ddl_strategy: Option<String>,
    pub max_connections: Option<usize>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Keyspace {
    pub name: String,
    pub sharded: Option<bool>,
    pub vschema: Option<PathBuf>,
    #[serde(default)]
    pub durability: Durability,
    pub collation: Option<String>,
    pub tablets_of: Option<String>,
    #[serde(default)]
    pub watch_only: bool,
    #[serde(default)]
    pub shards: Vec<Shard>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shard {
    pub name: ShardName,
    pub serving: Option<bool>,
    #[serde(default)]
    pub tablets: Vec<Tablet>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tablet {
    pub alias: TabletAlias,
    pub address: Address,
    #[serde(rename = "type", default)]
    pub kind: TabletType,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdminTls {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// What commands trust, and the name by which they reach the gate.
    pub ca: Option<PathBuf>,
    pub server_name: Option<String>,
}
