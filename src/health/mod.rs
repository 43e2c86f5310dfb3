//! Probes every tablet and publishes who can serve.

mod fresh;
pub mod judge;
mod lag;
pub mod probe;
mod prober;
pub mod shard;
pub mod unhealthy;

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use self::prober::probe_forever;
use self::shard::{Shard, ShardIntent};
use crate::backend::access::BackendSettings;
use crate::backend::pool::Pool;
use crate::buffer::machine::Cause;
use crate::buffer::{self, BufferSettings};
use crate::topology::names::TabletType;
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
            buffer: BufferSettings::new(buffer::DEFAULT_LIMITS, buffer::DEFAULT_BYTES),
        }
    }
}

/// A tablet's pool and the task that probes it, which ends with it.
struct Watched {
    shard: ShardId,
    pool: Arc<Pool>,
    task: AbortHandle,
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.task.abort();
        self.pool.drop_idle();
    }
}

pub struct Monitor {
    pub backend: Arc<BackendSettings>,
    settings: HealthSettings,
    topology: Arc<Topology>,
    shards: DashMap<ShardId, Arc<Shard>>,
    watched: Mutex<(Arc<Snapshot>, Vec<Watched>)>,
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
            watched: Mutex::default(),
            runtime: Handle::current(),
        })
    }

    pub fn cell(&self) -> &str {
        &self.settings.cell
    }

    pub fn shard(&self, id: &ShardId) -> Option<Arc<Shard>> {
        self.shards.get(id).map(|shard| shard.clone())
    }

    /// Starts and stops probes to match the topology, and returns the snapshot that it matched.
    pub fn sync(&self) -> Arc<Snapshot> {
        let mut guard = self.watched.lock();
        let (matched, watched) = &mut *guard;
        let snapshot = self.topology.snapshot();
        if Arc::ptr_eq(matched, &snapshot) {
            return snapshot;
        }
        let mut old: std::collections::HashMap<_, _> =
            watched.drain(..).map(|tablet| (tablet.pool.alias.clone(), tablet)).collect();
        self.shards.retain(|id, _| snapshot.shards.contains_key(id));
        for (id, record) in &snapshot.shards {
            let shard = self
                .shards
                .entry(id.clone())
                .or_insert_with(|| Arc::new(Shard::new(id.clone(), self.settings.clone())))
                .clone();
            let mut tablets = Vec::new();
            for (alias, tablet) in &record.tablets {
                let known = old
                    .remove(alias)
                    .filter(|known| known.shard == *id && known.pool.address == tablet.address);
                let entry = known.unwrap_or_else(|| {
                    let pool = Arc::new(Pool::new(
                        &id.to_string(),
                        alias.clone(),
                        tablet.address.clone(),
                        self.backend.clone(),
                    ));
                    let task = self.runtime.spawn(probe_forever(
                        shard.clone(),
                        pool.clone(),
                        self.backend.clone(),
                        self.settings.clone(),
                    ));
                    Watched { shard: id.clone(), pool, task: task.abort_handle() }
                });
                tablets.push((
                    entry.pool.clone(),
                    record.type_of(alias),
                    tablet.out_of_service.clone(),
                ));
                watched.push(entry);
            }
            let keyspace = snapshot.keyspaces.get(&id.keyspace);
            let switching =
                keyspace.is_some_and(|keyspace| keyspace.cutovers.contains_key(&id.shard));
            let intent = ShardIntent {
                serves: keyspace
                    .is_some_and(|keyspace| keyspace.serves(&id.shard, TabletType::Primary)),
                switches: keyspace.map_or(0, |keyspace| keyspace.switches),
                hold: switching
                    .then_some(Cause::Cutover)
                    .or(record.reparent_hold.map(|_| Cause::Reparent)),
            };
            shard.set_tablets(tablets, intent);
        }
        *matched = snapshot.clone();
        snapshot
    }
}
