//! One shard's tablets and their health. Probes write here; queries read a snapshot without a lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::HealthSettings;
use super::attention::Attention;
use super::judge::{self, Rank};
use super::load::{Load, Loads};
use super::news::News;
use super::pace::Pace;
use super::probe::Observation;
use super::state::{ShardIntent, ShardState, TabletState};
use super::unhealthy::Impairment;
use crate::backend::pool::Pool;
use crate::buffer::Buffer;
use crate::gtid::GtidSet;
use crate::topology::ShardId;
use crate::topology::names::{TabletAlias, TabletType};
use crate::topology::records::OutOfService;

/// A tablet's state, and the way to it.
#[derive(Debug, Clone)]
pub struct TabletHealth {
    pub pool: Arc<Pool>,
    pub state: TabletState,
}

impl std::ops::Deref for TabletHealth {
    type Target = TabletState;

    fn deref(&self) -> &TabletState {
        &self.state
    }
}

#[derive(Debug, Default)]
struct State {
    health: ShardState,
    pools: BTreeMap<TabletAlias, Arc<Pool>>,
    /// The last switch that has left its journal on any of the tablets.
    journal: u64,
}

impl State {
    /// Both maps have the same keys.
    fn tablets(&self) -> impl Iterator<Item = (&TabletState, &Arc<Pool>)> {
        self.health.tablets().zip(self.pools.values())
    }

    fn primary(&self) -> Option<Arc<Pool>> {
        self.pools.get(&self.health.primary()?.alias).cloned()
    }
}

/// The healthy tablets of each serving type, best first.
type Candidates = [Vec<(Rank, Arc<Pool>)>; 3];

#[derive(Debug)]
pub struct Shard {
    pub id: ShardId,
    settings: HealthSettings,
    state: Mutex<State>,
    candidates: ArcSwap<Candidates>,
    changes: watch::Sender<()>,
    pub buffer: Buffer,
    serves: AtomicBool,
    missed_switch: AtomicBool,
    pub news: News,
    pub loads: Loads,
    pub(super) attention: Attention,
    /// Whether it is under a hold, and this gate still has work running on its primary.
    pub draining: AtomicBool,
    /// The number of the last request for a probe out of turn, and of the last that the primary's met.
    pub(super) probe_requests: watch::Sender<u64>,
    probe_answers: watch::Sender<u64>,
}

impl Shard {
    pub fn new(id: ShardId, settings: HealthSettings) -> Self {
        Self {
            buffer: Buffer::new(id.clone(), &settings.buffer),
            serves: AtomicBool::new(true),
            missed_switch: AtomicBool::new(false),
            news: News::new(Instant::now()),
            loads: Loads::default(),
            attention: Attention::default(),
            draining: AtomicBool::new(false),
            probe_requests: watch::Sender::new(0),
            probe_answers: watch::Sender::new(0),
            id,
            settings,
            state: Mutex::default(),
            candidates: ArcSwap::default(),
            changes: watch::Sender::new(()),
        }
    }

    /// The tablet for a query, apart from those that have `failed` it already.
    pub fn pick(&self, kind: TabletType, turn: usize, failed: &[Arc<Pool>]) -> Option<Arc<Pool>> {
        let candidates = self.candidates.load();
        let usable = |pool: &Arc<Pool>| !failed.iter().any(|other| Arc::ptr_eq(other, pool));
        match candidates.get(kind as usize)?.as_slice() {
            [(_, only)] => Some(only).filter(|pool| usable(pool)),
            several => judge::pick(several, turn, usable, |pool| pool.in_use()),
        }
        .cloned()
    }

    /// Shows `visit` the load that a keyspace puts on it.
    pub fn with_load<T>(&self, keyspace: &str, visit: impl FnOnce(&Load) -> T) -> T {
        match self.id.keyspace == keyspace {
            true => visit(&self.loads.own),
            false => self.loads.of_guest(keyspace, visit),
        }
    }

    pub fn healthy_primary(&self) -> Option<Arc<Pool>> {
        self.pick(TabletType::Primary, 0, &[])
    }

    pub fn require_primary(&self) -> anyhow::Result<Arc<Pool>> {
        let why = || anyhow::anyhow!("shard {}: {}", self.id, self.why_none(TabletType::Primary));
        self.healthy_primary().ok_or_else(why)
    }

    pub fn tablets(&self) -> Vec<TabletHealth> {
        let state = self.state.lock();
        let tablets = state.tablets();
        tablets
            .map(|(state, pool)| TabletHealth { pool: pool.clone(), state: state.clone() })
            .collect()
    }

    pub fn states(&self) -> Vec<TabletState> {
        self.state.lock().health.tablets().cloned().collect()
    }

    /// A replica in service that a bulk write should wait for.
    pub fn lagging_replica(&self) -> Option<TabletAlias> {
        const LIMIT: Duration = Duration::from_secs(2);
        self.attend();
        let lags = |own: &TabletHealth| {
            own.tablet_type == TabletType::Replica
                && own.is_healthy()
                && own.lag.is_some_and(|lag| lag > LIMIT)
        };
        self.tablets().into_iter().find(lags).map(|own| own.pool.alias.clone())
    }

    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.state.lock().pools.values().cloned().collect()
    }

    pub fn serves(&self) -> bool {
        self.serves.load(Ordering::SeqCst)
    }

    /// Whether its tablets tell of a switch that this gate's topology lacks.
    pub fn has_missed_switch(&self) -> bool {
        self.missed_switch.load(Ordering::Relaxed)
    }

    /// Whether its primary knows of no more changes of the keyspace than so many. See [`News`].
    pub async fn has_told_all(&self, changes: u64) -> bool {
        if self.news.is_old(Instant::now()) {
            crate::cold::cold(self.probe_now()).await;
        }
        !self.news.tells_of_more_than(changes)
    }

    pub(super) fn handle_journal(&self, switch: u64) {
        self.news.handle_journal(switch);
        let mut state = self.state.lock();
        state.journal = state.journal.max(switch);
        self.missed_switch.store(state.journal > state.health.intent().switches, Ordering::Relaxed);
    }

    /// The lag of a reader that has come to this position. `reported` is its own guess.
    pub fn lag_at(&self, position: &GtidSet, reported: Option<Duration>) -> Option<Duration> {
        self.state.lock().health.lag_at(Instant::now(), position, reported)
    }

    pub fn answers(&self, alias: &TabletAlias) -> bool {
        self.state.lock().health.tablet(alias).is_some_and(|tablet| tablet.seen.is_some())
    }

    pub fn is_probed(&self) -> bool {
        self.state.lock().health.tablets().all(TabletState::is_probed)
    }

    /// The primary's pool, healthy or not.
    pub fn primary(&self) -> Option<Arc<Pool>> {
        self.state.lock().primary()
    }

    /// The replicas that may lack a write which was acknowledged by that moment.
    pub fn behind(&self, moment: Instant) -> Vec<Arc<Pool>> {
        self.attend();
        let state = self.state.lock();
        let behind = state.tablets().filter(|(tablet, _)| !tablet.is_fresh_at(moment));
        behind.map(|(_, pool)| pool.clone()).collect()
    }

    /// Ticks whenever a tablet becomes healthy or unhealthy, or changes its rank; also at a notice, and
    /// when the controller is called for.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(super) fn tell_subscribers(&self) {
        self.changes.send_replace(());
    }

    /// How many tablets it has, whether this gate has used or holds for it since the last call, and
    /// whether anything is amiss with it.
    pub(super) fn take_stock(&self) -> (usize, bool, bool) {
        let state = self.state.lock();
        let is_used = self.attention.take_use()
            || state.health.intent().hold.is_some()
            || state.pools.values().any(|pool| pool.in_use() > 0);
        (state.pools.len(), is_used, state.health.is_troubled())
    }

    pub fn is_troubled(&self) -> bool {
        self.state.lock().health.is_troubled()
    }

    pub(super) fn forget_timings(&self) {
        self.state.lock().health.forget_timings();
    }

    /// Returns the request's number.
    pub(super) fn request_probes(&self) -> u64 {
        let mut request = 0;
        self.probe_requests.send_modify(|last| {
            *last += 1;
            request = *last;
        });
        request
    }

    /// Returns when the primary's health is that of a probe which began after this call.
    pub async fn probe_now(&self) {
        self.attend();
        let request = self.request_probes();
        let mut answers = self.probe_answers.subscribe();
        tokio::time::timeout(
            self.settings.probe_timeout * 2,
            answers.wait_for(|answered| *answered >= request),
        )
        .await
        .ok();
    }

    pub(super) fn answered(&self, alias: &TabletAlias, request: u64) {
        if self.primary().is_some_and(|primary| primary.alias == *alias) {
            if self.pace() == Pace::Close {
                self.attention.is_outdated.store(false, Ordering::Relaxed);
            }
            self.probe_answers.send_replace(request);
        }
    }

    /// Tells the buffer whether the shard's primary takes requests.
    fn update_buffer(&self, state: &State, now: Instant) {
        self.buffer.set_condition(now, state.health.cause_to_hold(self.buffer.is_closed()));
    }

    pub fn why_held(&self) -> String {
        match self.healthy_primary() {
            Some(_) => "it takes no writes now".into(),
            None => self.why_none(TabletType::Primary),
        }
    }

    /// Why [`Self::pick`] finds nothing.
    pub fn why_none(&self, kind: TabletType) -> String {
        let of_kind = self.tablets().into_iter().filter(|tablet| tablet.tablet_type == kind);
        let reason = |tablet: TabletHealth| {
            format!(
                "{}: {}",
                tablet.pool.alias,
                tablet
                    .verdict
                    .as_ref()
                    .err()
                    .map_or("it just failed".into(), |why| why.to_string())
            )
        };
        match of_kind.map(reason).collect::<Vec<_>>().join("; ") {
            reasons if reasons.is_empty() => format!("it has no {kind} tablet"),
            reasons => format!("no healthy {kind} tablet ({reasons})"),
        }
    }

    /// Makes these the shard's tablets.
    pub fn set_tablets(
        &self,
        tablets: Vec<(Arc<Pool>, TabletType, Option<OutOfService>)>,
        intent: ShardIntent,
    ) {
        let mut state = self.state.lock();
        let now = Instant::now();
        let before = state.health.intent();
        let (old_primary, is_new) = (state.primary(), state.pools.is_empty());
        state.pools = tablets.iter().map(|(pool, ..)| (pool.alias.clone(), pool.clone())).collect();
        let tablets = tablets.into_iter().map(|(pool, kind, out_of_service)| {
            TabletState::new(pool.alias.clone(), pool.address.clone(), kind, out_of_service)
        });
        let needs_probes = state.health.set_tablets(now, tablets.collect(), intent);
        // Whatever sessions still have on a former primary must not pass for the shard's truth. If
        // the shard no longer serves, named locks and temporary tables stay behind on it.
        if let Some(old) = old_primary
            && (state.primary().is_none_or(|new| new.alias != old.alias)
                || (before.serves && !intent.serves))
        {
            old.abandon();
        }
        if before.hold != intent.hold {
            self.draining.store(intent.hold.is_some(), Ordering::SeqCst);
        }
        self.missed_switch.store(state.journal > intent.switches, Ordering::Relaxed);
        self.serves.store(intent.serves, Ordering::SeqCst);
        self.publish(&state);
        self.update_buffer(&state, now);
        drop(state);
        if needs_probes {
            self.request_probes();
        }
        if !is_new {
            self.attention.stir();
        }
    }

    /// `began` is when the probe did.
    pub fn handle_probe(
        &self,
        alias: &TabletAlias,
        began: Instant,
        probe: Result<Observation, String>,
    ) {
        let mut state = self.state.lock();
        if probe.is_ok() && state.health.primary().is_some_and(|primary| primary.alias == *alias) {
            self.news.handle_probe(began);
        }
        let was_healthy = state.health.tablet(alias).is_some_and(TabletState::is_healthy);
        let was_known =
            state.health.tablet(alias).is_some_and(|own| own.is_probed() || own.seen.is_some());
        if state.health.handle_probe(alias, began, probe, &self.settings) {
            self.publish(&state);
            if was_known {
                self.attention.stir();
                if self.attention.is_watcher.load(Ordering::Relaxed) {
                    self.owe_notice();
                }
            }
        }
        if let Some((tablet, pool)) = state.health.tablet(alias).zip(state.pools.get(alias)) {
            let impairment = tablet.impairment();
            pool.set_fault(impairment.map(|impairment| impairment.to_string()));
            pool.set_stalled(
                matches!(impairment, Some(Impairment::CannotCommit(fault)) if fault.hangs_writes()),
            );
            match (was_healthy, tablet.is_healthy()) {
                (false, true) if was_known => {
                    tracing::info!(shard = %self.id, tablet = %alias, "tablet is healthy")
                }
                (true, false) => {
                    let reason = tablet.trouble();
                    tracing::warn!(shard = %self.id, tablet = %alias, reason, "tablet is unhealthy");
                }
                _ => {}
            }
        }
        self.update_buffer(&state, Instant::now());
    }

    fn publish(&self, state: &State) {
        // The buffer closes first and opens last, or a request could find neither it nor a primary.
        if state.health.cause_to_hold(self.buffer.is_closed()).is_some() {
            self.update_buffer(state, Instant::now());
        }
        self.candidates.store(Arc::new(TabletType::SERVING.map(|kind| {
            let of_kind = state.tablets().filter(|(tablet, _)| tablet.tablet_type == kind);
            let mut healthy: Vec<_> = of_kind
                .filter_map(|(tablet, pool)| Some((*tablet.verdict.as_ref().ok()?, pool.clone())))
                .collect();
            healthy.sort_by_key(|(rank, _)| *rank);
            healthy
        })));
        self.tell_subscribers();
    }
}
