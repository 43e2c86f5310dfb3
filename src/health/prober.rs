//! The task that probes one tablet, and gives up on requests that it will never answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Semaphore;
use tokio::time::timeout_at;

use super::pace::Pace;
use super::probe::{self, Observation};
use super::shard::Shard;
use super::{HealthSettings, PROBE_INTERVAL};
use crate::backend::access::BackendSettings;
use crate::backend::admin::{Admin, error_code};
use crate::backend::pool::Pool;
use crate::gtid::GtidSet;

/// How often a primary is probed while requests wait for it.
const EAGER_INTERVAL: Duration = Duration::from_millis(15);
/// How often a primary that commits nothing is asked why.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(900);

struct Prober {
    pool: Arc<Pool>,
    probing: Arc<Probing>,
    connection: Option<Admin>,
    executed: GtidSet,
    /// When its commits were last sampled.
    sampled: Option<Instant>,
}

impl Prober {
    async fn probe(&mut self, shard: &Shard, is_primary: bool) -> Result<Observation> {
        let mut admin = match self.connection.take() {
            Some(admin) => admin,
            None => {
                let Probing { backend, settings, .. } = &*self.probing;
                Admin::connect(backend, &self.pool.address, settings.probe_timeout).await?
            }
        };
        let mut seen = probe::observe(&mut admin).await?;
        if seen.executed != self.executed {
            let (switch, rekey) = probe::last_switch(&mut admin, &shard.id.keyspace).await?;
            shard.handle_journal(switch);
            shard.news.rekeys.handle(rekey);
            self.executed = seen.executed.clone();
        } else if is_primary
            && self.sampled.is_none_or(|sampled| sampled.elapsed() > SAMPLE_INTERVAL)
        {
            self.sampled = Some(Instant::now());
            seen.commits = Some(probe::sample_commits(&mut admin).await?);
        }
        self.connection = Some(admin);
        Ok(seen)
    }
}

/// What all of a gate's probes share.
pub struct Probing {
    pub backend: Arc<BackendSettings>,
    pub settings: HealthSettings,
    /// How many tablets are probed closely.
    pub close_tablets: AtomicUsize,
    /// Limits the first probes under way, which at the start would time each other out.
    pub first_probes: Semaphore,
}

pub async fn probe_forever(shard: Arc<Shard>, pool: Arc<Pool>, probing: Arc<Probing>) {
    let (abandon_after, executed) = (probing.settings.abandon_after, GtidSet::default());
    let mut prober = Prober {
        pool: pool.clone(),
        probing: probing.clone(),
        connection: None,
        executed,
        sampled: None,
    };
    let mut turn = probing.first_probes.acquire().await.ok();
    let (mut requests, mut last_answer) = (shard.probe_requests.subscribe(), Instant::now());
    let is_primary = || shard.primary().is_some_and(|primary| Arc::ptr_eq(&primary, &pool));
    loop {
        let (request, began) = (*requests.borrow_and_update(), Instant::now());
        let probe = prober.probe(&shard, is_primary()).await;
        match &probe {
            Ok(_) => last_answer = Instant::now(),
            // A server that refuses the probe is still alive, and will answer what it was asked.
            Err(error) if error_code(error).is_some() => last_answer = Instant::now(),
            Err(_) if last_answer.elapsed() > abandon_after => pool.abandon(),
            Err(_) => pool.drop_idle(),
        }
        shard.handle_probe(&pool.alias, began, probe.map_err(|error| format!("{error:#}")));
        shard.answered(&pool.alias, request);
        let is_first = turn.take().is_some();
        let close = probing.close_tablets.load(Ordering::Relaxed);
        let interval = match shard.pace().interval(is_primary(), close) {
            _ if shard.buffer.is_holding() && is_primary() => EAGER_INTERVAL,
            // This spreads the probes of a large cluster over time.
            Some(interval) if is_first && interval > PROBE_INTERVAL => {
                interval.mul_f64(rand::random())
            }
            interval => interval.unwrap_or_default(),
        };
        let is_asked = timeout_at((began + interval).into(), requests.changed()).await.is_ok();
        if !is_asked && shard.pace() == Pace::Resting {
            prober.connection = None;
            requests.changed().await.ok();
            last_answer = Instant::now();
        }
    }
}
