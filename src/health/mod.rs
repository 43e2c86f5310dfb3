//! Probes every tablet and publishes who can serve. Health is a fact about a server; whether its
//! shard serves is a fact about routing, and no business of this module.

pub mod judge;
mod lag;
pub mod probe;
pub mod shard;

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use self::shard::Shard;
use crate::backend::access::BackendSettings;
use crate::backend::admin::Admin;
use crate::backend::pool::Pool;
use crate::buffer::{self, BufferSettings};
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
                tablets.push((entry.pool.clone(), record.type_of(alias)));
                watched.push(entry);
            }
            shard.set_tablets(tablets, record.reparenting);
        }
        *matched = snapshot.clone();
        snapshot
    }
}

async fn probe_forever(
    shard: Arc<Shard>,
    pool: Arc<Pool>,
    backend: Arc<BackendSettings>,
    settings: HealthSettings,
) {
    let mut ticks = tokio::time::interval(PROBE_INTERVAL);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut requests = shard.probe_requests.subscribe();
    let (mut connection, mut last_answer) = (None, Instant::now());
    loop {
        tokio::select! { _ = ticks.tick() => {}, _ = requests.changed() => {} }
        let request = *requests.borrow_and_update();
        let probe: anyhow::Result<_> = async {
            let mut admin = match connection.take() {
                Some(admin) => admin,
                None => Admin::connect(&backend, &pool.address, settings.probe_timeout).await?,
            };
            let seen = probe::observe(&mut admin).await?;
            connection = Some(admin);
            Ok(seen)
        }
        .await;
        match &probe {
            Ok(_) => last_answer = Instant::now(),
            // A server that refuses the probe is still alive, and will answer what it was asked.
            Err(error) if crate::backend::admin::error_code(error).is_some() => {
                last_answer = Instant::now()
            }
            Err(_) if last_answer.elapsed() > settings.abandon_after => pool.abandon(),
            Err(_) => pool.drop_idle(),
        }
        shard.handle_probe(
            &pool.alias,
            Instant::now(),
            probe.map_err(|error| format!("{error:#}")),
        );
        shard.answered(&pool.alias, request);
    }
}
