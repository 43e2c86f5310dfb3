//! Probes every tablet and publishes who can serve.

pub mod commits;
mod fresh;
pub mod judge;
mod lag;
pub mod load;
pub mod news;
pub mod probe;
mod prober;
pub mod shard;
pub mod state;
pub mod unhealthy;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use self::prober::probe_forever;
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
    settings: HealthSettings,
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
            backend,
            settings,
            topology,
            shards: DashMap::new(),
            matched: Mutex::default(),
            runtime: Handle::current(),
        })
    }

    pub fn settings(&self) -> &HealthSettings {
        &self.settings
    }

    pub fn cell(&self) -> &str {
        &self.settings.cell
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
        let new = || Arc::new(Shard::new(id.clone(), self.settings.clone()));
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
        let backend = self.backend.clone();
        let settings = self.settings.clone();
        let probe =
            move || probe_forever(shard.clone(), probed.clone(), backend.clone(), settings.clone());
        let task = self.runtime.spawn(supervise(format!("probe {}", pool.alias), probe));
        Watched { pool, task: task.abort_handle() }
    }
}
