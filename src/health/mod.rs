//! Probes the tablets, and tells who can serve.

mod attention;
pub mod commits;
mod fresh;
pub mod judge;
mod lag;
pub mod load;
pub mod news;
pub mod pace;
pub mod probe;
mod prober;
pub mod shard;
mod sharing;
pub mod state;
pub mod unhealthy;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};
use tokio::task::AbortHandle;

use self::attention::Attention;
use self::prober::{Probing, probe_forever};
use self::shard::Shard;
use self::state::ShardIntent;
use crate::backend::access::BackendSettings;
use crate::backend::pool::Pool;
use crate::buffer::machine::Cause;
use crate::buffer::{self, BufferSettings};
use crate::task::supervise;
use crate::topology::names::TabletType;
use crate::topology::records::ShardRecord;
use crate::topology::{ShardId, Snapshot, Topology};

pub const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const FIRST_PROBES_AT_ONCE: usize = 256;

#[derive(Debug, Clone)]
pub struct HealthSettings {
    /// The gate's own cell.
    pub cell: String,
    pub low_lag: Duration,
    pub high_lag: Duration,
    pub probe_timeout: Duration,
    /// How long a tablet may be silent before the requests that wait on it fail.
    pub abandon_after: Duration,
    /// How long commits may wait for a replica before their clients are told "outcome unknown".
    pub ack_timeout: Duration,
    /// How long a commit, or a replica's receiver, may make no progress before it counts as stuck.
    pub stall_timeout: Duration,
    /// With no more tablets than this, every gate probes every one closely.
    pub probe_all_up_to: usize,
    pub buffer: BufferSettings,
}

impl Default for HealthSettings {
    fn default() -> Self {
        Self {
            cell: "zone1".into(),
            low_lag: Duration::from_secs(30),
            high_lag: Duration::from_secs(2 * 3600),
            probe_timeout: Duration::from_secs(2),
            abandon_after: Duration::from_secs(10),
            ack_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(20),
            probe_all_up_to: 100,
            buffer: BufferSettings::new(buffer::DEFAULT_LIMITS, buffer::DEFAULT_BYTES),
        }
    }
}

/// A tablet's pool and the task that probes it, which ends with it.
struct Watched {
    pool: Arc<Pool>,
    task: AbortHandle,
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.task.abort();
        self.pool.drop_idle();
    }
}

/// A shard as it was last given to its [`Shard`].
struct Applied {
    record: ShardRecord,
    intent: ShardIntent,
    tablets: Vec<Watched>,
}

#[derive(Default)]
struct Matched {
    snapshot: Arc<Snapshot>,
    store_works: bool,
    shards: HashMap<ShardId, Applied>,
}

/// A hold counts only while the store works, since nobody could lift it otherwise. That is safe,
/// as it is for a gate that never heard of the hold: MySQL is the fence.
fn intent(
    snapshot: &Snapshot,
    id: &ShardId,
    record: &ShardRecord,
    store_works: bool,
) -> ShardIntent {
    let Some(keyspace) = snapshot.keyspaces.get(&id.keyspace) else {
        return ShardIntent::default();
    };
    let cutover = keyspace.cutovers.contains_key(&id.shard).then_some(Cause::Cutover);
    let hold = cutover.or(record.reparent_hold.map(|_| Cause::Reparent));
    ShardIntent {
        serves: keyspace.serves(&id.shard, TabletType::Primary),
        switches: keyspace.switches,
        hold: if store_works { hold } else { None },
    }
}

pub struct Monitor {
    pub backend: Arc<BackendSettings>,
    probing: Arc<Probing>,
    tablets: AtomicUsize,
    /// Tells that some shard owes the other gates a notice.
    has_notices: Arc<Notify>,
    topology: Arc<Topology>,
    shards: DashMap<ShardId, Arc<Shard>>,
    matched: Mutex<Matched>,
    /// Probes run here, away from the threads that carry queries.
    runtime: Handle,
}

impl Monitor {
    pub fn new(
        topology: Arc<Topology>,
        backend: Arc<BackendSettings>,
        settings: HealthSettings,
    ) -> Arc<Self> {
        Arc::new(Self {
            probing: Arc::new(Probing {
                backend: backend.clone(),
                settings,
                close_tablets: AtomicUsize::new(0),
                first_probes: Semaphore::new(FIRST_PROBES_AT_ONCE),
            }),
            backend,
            tablets: AtomicUsize::new(0),
            has_notices: Arc::default(),
            topology,
            shards: DashMap::new(),
            matched: Mutex::default(),
            runtime: Handle::current(),
        })
    }

    pub fn settings(&self) -> &HealthSettings {
        &self.probing.settings
    }

    pub fn tablets(&self) -> usize {
        self.tablets.load(Ordering::Relaxed)
    }

    /// Whether every gate probes every tablet closely.
    pub fn is_small(&self) -> bool {
        self.tablets() <= self.settings().probe_all_up_to
    }

    pub fn cell(&self) -> &str {
        &self.settings().cell
    }

    pub fn shard(&self, id: &ShardId) -> Option<Arc<Shard>> {
        self.shards.get(id).map(|shard| shard.clone())
    }

    pub fn end_second(&self) {
        self.shards.iter().for_each(|shard| shard.loads.end_second());
    }

    /// Starts and stops probes to match the topology, and returns the snapshot that it matched.
    /// A shard whose records are as they were is not touched.
    pub fn sync(&self) -> Arc<Snapshot> {
        let mut matched = self.matched.lock();
        let snapshot = self.topology.snapshot();
        let store_works = self.topology.is_working();
        if Arc::ptr_eq(&matched.snapshot, &snapshot) && matched.store_works == store_works {
            return snapshot;
        }
        matched.shards.retain(|id, _| snapshot.shards.contains_key(id));
        self.shards.retain(|id, _| snapshot.shards.contains_key(id));
        for (id, record) in &snapshot.shards {
            let intent = intent(&snapshot, id, record, store_works);
            let known = matched.shards.get(id);
            if known.is_none_or(|known| known.intent != intent || known.record != *record) {
                let old = matched.shards.remove(id).map(|known| known.tablets).unwrap_or_default();
                let tablets = self.apply(id, record, intent, old);
                matched
                    .shards
                    .insert(id.clone(), Applied { record: record.clone(), intent, tablets });
            }
        }
        let tablets = snapshot.shards.values().map(|record| record.tablets.len()).sum();
        self.tablets.store(tablets, Ordering::Relaxed);
        matched.snapshot = snapshot.clone();
        matched.store_works = store_works;
        snapshot
    }

    fn apply(
        &self,
        id: &ShardId,
        record: &ShardRecord,
        intent: ShardIntent,
        mut old: Vec<Watched>,
    ) -> Vec<Watched> {
        let new = || {
            let mut shard = Shard::new(id.clone(), self.settings().clone());
            shard.attention = Attention::new(self.has_notices.clone());
            Arc::new(shard)
        };
        let shard = self.shards.entry(id.clone()).or_insert_with(new).clone();
        let mut watched = Vec::new();
        let mut tablets = Vec::new();
        for (alias, tablet) in &record.tablets {
            let is_same = |known: &Watched| {
                known.pool.alias == *alias && known.pool.address == tablet.address
            };
            let entry = match old.iter().position(is_same) {
                Some(index) => old.swap_remove(index),
                None => {
                    let address = tablet.address.clone();
                    self.watch(
                        &shard,
                        Pool::new(&id.to_string(), alias.clone(), address, self.backend.clone()),
                    )
                }
            };
            tablets.push((
                entry.pool.clone(),
                record.type_of(alias),
                tablet.out_of_service.clone(),
            ));
            watched.push(entry);
        }
        shard.set_tablets(tablets, intent);
        watched
    }

    fn watch(&self, shard: &Arc<Shard>, pool: Pool) -> Watched {
        let pool = Arc::new(pool);
        let shard = shard.clone();
        let probed = pool.clone();
        let probing = self.probing.clone();
        let probe = move || probe_forever(shard.clone(), probed.clone(), probing.clone());
        let task = self.runtime.spawn(supervise(format!("probe {}", pool.alias), probe));
        Watched { pool, task: task.abort_handle() }
    }
}
