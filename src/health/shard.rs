//! One shard's tablets and their health. Probes write here; queries read a snapshot without a lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::HealthSettings;
use super::fresh::{Freshness, Reading};
use super::judge::{self, Rank};
use super::lag::History;
use super::probe::{Mode, Observation};
use super::unhealthy::Unhealthy;
use crate::backend::pool::Pool;
use crate::buffer::Buffer;
use crate::buffer::machine::Cause;
use crate::gtid::GtidSet;
use crate::topology::ShardId;
use crate::topology::names::{TabletAlias, TabletType};
use crate::topology::records::OutOfService;

/// A replica whose replication stops for less than this, as when it is repointed, keeps serving.
const REPOINTING: Duration = Duration::from_millis(750);

/// What the topology asks of a shard.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ShardIntent {
    /// Whether it is one of those that take their keyspace's writes.
    pub serves: bool,
    pub hold: Option<Cause>,
    /// How many switches of its keyspace's writes this gate knows of.
    pub switches: u64,
}

#[derive(Debug, Clone)]
pub struct TabletHealth {
    pub pool: Arc<Pool>,
    pub kind: TabletType,
    /// `None` when the last probe failed.
    pub seen: Option<Observation>,
    pub lag: Option<Duration>,
    pub verdict: Result<Rank, Unhealthy>,
    pub out_of_service: Option<OutOfService>,
    freshness: Freshness,
    stopped_since: Option<Instant>,
}

impl TabletHealth {
    pub fn is_probed(&self) -> bool {
        !matches!(self.verdict, Err(Unhealthy::NotProbed))
    }
}

#[derive(Debug, Default)]
struct State {
    tablets: BTreeMap<TabletAlias, TabletHealth>,
    history: History,
    /// The last of a primary that took writes.
    reading: Option<Reading>,
    intent: ShardIntent,
    /// The last switch that has left its journal on any of the tablets.
    journal: u64,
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

    pub fn healthy_primary(&self) -> Option<Arc<Pool>> {
        self.pick(TabletType::Primary, 0, &[])
    }

    pub fn require_primary(&self) -> anyhow::Result<Arc<Pool>> {
        let why = || anyhow::anyhow!("shard {}: {}", self.id, self.why_none(TabletType::Primary));
        self.healthy_primary().ok_or_else(why)
    }

    pub fn tablets(&self) -> Vec<TabletHealth> {
        self.state.lock().tablets.values().cloned().collect()
    }

    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.state.lock().tablets.values().map(|tablet| tablet.pool.clone()).collect()
    }

    pub fn serves(&self) -> bool {
        self.serves.load(Ordering::SeqCst)
    }

    /// Whether its tablets tell of a switch that this gate's topology lacks.
    pub fn has_missed_switch(&self) -> bool {
        self.missed_switch.load(Ordering::Relaxed)
    }

    pub(super) fn handle_journal(&self, switch: u64) {
        let mut state = self.state.lock();
        state.journal = state.journal.max(switch);
        self.missed_switch.store(state.journal > state.intent.switches, Ordering::Relaxed);
    }

    /// The lag of a reader that has come to this position. `reported` is its own guess.
    pub fn lag_at(&self, position: &GtidSet, reported: Option<Duration>) -> Option<Duration> {
        self.state.lock().history.lag(Instant::now(), position, reported, true)
    }

    pub fn answers(&self, alias: &TabletAlias) -> bool {
        self.state.lock().tablets.get(alias).is_some_and(|tablet| tablet.seen.is_some())
    }

    pub fn is_probed(&self) -> bool {
        self.state.lock().tablets.values().all(|tablet| tablet.is_probed())
    }

    /// The primary's pool, healthy or not.
    pub fn primary(&self) -> Option<Arc<Pool>> {
        let state = self.state.lock();
        state
            .tablets
            .values()
            .find(|tablet| tablet.kind == TabletType::Primary)
            .map(|tablet| tablet.pool.clone())
    }

    /// The replicas that may lack a write which was acknowledged by that moment.
    pub fn behind(&self, moment: Instant) -> Vec<Arc<Pool>> {
        let state = self.state.lock();
        let behind = |tablet: &&TabletHealth| {
            tablet.kind != TabletType::Primary && tablet.freshness.as_of < Some(moment)
        };
        state.tablets.values().filter(behind).map(|tablet| tablet.pool.clone()).collect()
    }

    /// Ticks whenever a tablet becomes healthy or unhealthy, or changes its rank.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns when the primary's health is that of a probe which began after this call.
    pub async fn probe_now(&self) {
        let mut request = 0;
        self.probe_requests.send_modify(|last| {
            *last += 1;
            request = *last;
        });
        let mut answers = self.probe_answers.subscribe();
        tokio::time::timeout(
            self.settings.probe_timeout * 2,
            answers.wait_for(|answered| *answered >= request),
        )
        .await
        .ok();
    }

    pub(super) fn answered(&self, alias: &TabletAlias, request: u64) {
        if self
            .state
            .lock()
            .tablets
            .get(alias)
            .is_some_and(|tablet| tablet.kind == TabletType::Primary)
        {
            self.probe_answers.send_replace(request);
        }
    }

    /// Tells the buffer whether the shard's primary takes requests.
    fn update_buffer(&self, state: &State, now: Instant) {
        let primary = state.tablets.values().find(|tablet| tablet.kind == TabletType::Primary);
        let is_open = |tablet: &TabletHealth| {
            tablet.seen.as_ref().is_some_and(|seen| seen.mode == Mode::Writable)
        };
        let is_down = primary.is_some_and(|tablet| match &tablet.verdict {
            Ok(_) => state.intent.serves && !is_open(tablet),
            Err(Unhealthy::NotProbed) => tablet.seen.is_some() || self.buffer.is_closed(),
            Err(_) => true,
        });
        let cause = state.intent.hold.or(is_down.then_some(Cause::PrimaryDown));
        self.buffer.set_condition(now, cause);
    }

    pub fn why_held(&self) -> String {
        match self.healthy_primary() {
            Some(_) => "it takes no writes now".into(),
            None => self.why_none(TabletType::Primary),
        }
    }

    /// Why [`Self::pick`] finds nothing.
    pub fn why_none(&self, kind: TabletType) -> String {
        let of_kind = self.tablets().into_iter().filter(|tablet| tablet.kind == kind);
        let reason = |tablet: TabletHealth| {
            format!(
                "{}: {}",
                tablet.pool.alias,
                tablet.verdict.err().map_or("it just failed".into(), |why| why.to_string())
            )
        };
        match of_kind.map(reason).collect::<Vec<_>>().join("; ") {
            reasons if reasons.is_empty() => format!("it has no {kind} tablet"),
            reasons => format!("no healthy {kind} tablet ({reasons})"),
        }
    }

    /// Makes these the shard's tablets. One that changes its type is unused until probed again.
    pub fn set_tablets(
        &self,
        tablets: Vec<(Arc<Pool>, TabletType, Option<OutOfService>)>,
        intent: ShardIntent,
    ) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let (mut old, mut changed) = (std::mem::take(&mut state.tablets), state.intent != intent);
        for (pool, kind, out_of_service) in tablets {
            let known = old.remove(&pool.alias);
            let demoted = known
                .as_ref()
                .filter(|known| known.kind == TabletType::Primary && kind != TabletType::Primary);
            // Whatever sessions still have on a former primary must not pass for the shard's truth.
            demoted.iter().for_each(|known| known.pool.abandon());
            // One that has handed over has every write, and serves reads while it is being attached.
            let handed_over = out_of_service.is_none()
                && demoted
                    .and_then(|known| known.seen.as_ref())
                    .is_some_and(|seen| seen.mode == Mode::SuperReadOnly);
            let tablet = match known.filter(|known| Arc::ptr_eq(&known.pool, &pool)) {
                Some(known)
                    if (known.kind == kind && known.out_of_service == out_of_service)
                        || known.seen.is_none() =>
                {
                    TabletHealth { kind, out_of_service, ..known }
                }
                known => {
                    changed = true;
                    TabletHealth {
                        pool,
                        kind,
                        seen: known.and_then(|known| known.seen),
                        lag: None,
                        verdict: if handed_over {
                            Ok(Rank::LAST)
                        } else {
                            Err(Unhealthy::NotProbed)
                        },
                        out_of_service,
                        freshness: Freshness::default(),
                        stopped_since: Some(now),
                    }
                }
            };
            state.tablets.insert(tablet.pool.alias.clone(), tablet);
        }
        if state.intent.hold != intent.hold {
            self.draining.store(intent.hold.is_some(), Ordering::SeqCst);
        }
        if state.intent.serves && !intent.serves {
            // Named locks and temporary tables stay behind, and their sessions must not go on.
            state
                .tablets
                .values()
                .filter(|tablet| tablet.kind == TabletType::Primary)
                .for_each(|tablet| tablet.pool.abandon());
        }
        self.missed_switch.store(state.journal > intent.switches, Ordering::Relaxed);
        state.intent = intent;
        self.serves.store(intent.serves, Ordering::SeqCst);
        self.publish(&state);
        self.update_buffer(&state, now);
        if changed {
            self.probe_requests.send_modify(|last| *last += 1);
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
        let primary_up = state
            .tablets
            .values()
            .any(|tablet| tablet.kind == TabletType::Primary && tablet.seen.is_some());
        let State { tablets, history, reading, intent, .. } = &mut *state;
        let Some(tablet) = tablets.get_mut(alias) else { return };
        let replication = probe.as_ref().ok().and_then(|seen| seen.replication.as_ref());
        let running = replication.filter(|threads| threads.receiving && threads.applying);
        tablet.lag = probe.as_ref().ok().and_then(|seen| {
            if tablet.kind == TabletType::Primary {
                history.handle_primary(began, &seen.executed);
                if seen.mode == Mode::Writable {
                    *reading = Some((began, seen.executed.clone()));
                }
                return Some(Duration::ZERO);
            }
            reading.iter().for_each(|latest| tablet.freshness.handle_probe(&seen.executed, latest));
            history.lag(began, &seen.executed, running?.reported_lag, primary_up)
        });
        if running.is_some() || intent.hold == Some(Cause::Reparent) {
            tablet.stopped_since = None;
        }
        let repointing = running.is_none()
            && tablet.kind != TabletType::Primary
            && began - *tablet.stopped_since.get_or_insert(began) < REPOINTING;
        let verdict = match (&probe, &tablet.out_of_service) {
            (Err(failure), Some(out_of_service)) if out_of_service.is_rebuild() => {
                Err(Unhealthy::UnreachableInRebuild {
                    stage: out_of_service.clone(),
                    failure: failure.clone(),
                })
            }
            (Err(failure), _) => Err(Unhealthy::Unreachable(failure.clone())),
            (_, Some(out_of_service)) => Err(Unhealthy::OutOfService(out_of_service.clone())),
            _ if repointing && tablet.verdict.is_ok() => tablet.verdict.clone(),
            (Ok(seen), _) => {
                judge::judge(tablet.kind, &alias.cell, seen, tablet.lag, &self.settings)
            }
        };
        let mode = |seen: Option<&Observation>| seen.map(|seen| seen.mode == Mode::Writable);
        let standing = |verdict: &Result<Rank, Unhealthy>| {
            verdict.as_ref().copied().map_err(std::mem::discriminant)
        };
        let changed = standing(&verdict) != standing(&tablet.verdict)
            || mode(probe.as_ref().ok()) != mode(tablet.seen.as_ref());
        match (&tablet.verdict, &verdict) {
            (Err(_), Ok(_)) => {
                tracing::info!(shard = %self.id, tablet = %alias, "tablet is healthy")
            }
            (Ok(_), Err(reason)) => {
                let reason = reason.to_string();
                tracing::warn!(shard = %self.id, tablet = %alias, reason, "tablet is unhealthy")
            }
            _ => {}
        }
        (tablet.seen, tablet.verdict) = (probe.ok(), verdict);
        if changed {
            self.publish(&state);
        }
        self.update_buffer(&state, Instant::now());
    }

    fn publish(&self, state: &State) {
        self.candidates.store(Arc::new(TabletType::SERVING.map(|kind| {
            let of_kind = state.tablets.values().filter(|tablet| tablet.kind == kind);
            let mut healthy: Vec<_> = of_kind
                .filter_map(|tablet| Some((*tablet.verdict.as_ref().ok()?, tablet.pool.clone())))
                .collect();
            healthy.sort_by_key(|(rank, _)| *rank);
            healthy
        })));
        self.changes.send_replace(());
    }
}
