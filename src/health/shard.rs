//! One shard's tablets and their health. Probes write here; queries read a snapshot without a lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::HealthSettings;
use super::judge::{self, Rank};
use super::lag::History;
use super::probe::{Mode, Observation};
use crate::backend::pool::Pool;
use crate::buffer::Buffer;
use crate::buffer::machine::Cause;
use crate::topology::ShardId;
use crate::topology::names::{TabletAlias, TabletType};

pub const NOT_PROBED: &str = "not probed yet";

#[derive(Debug, Clone)]
pub struct TabletHealth {
    pub pool: Arc<Pool>,
    pub kind: TabletType,
    /// `None` when the last probe failed.
    pub seen: Option<Observation>,
    pub lag: Option<Duration>,
    pub verdict: Result<Rank, String>,
}

#[derive(Debug, Default)]
struct State {
    tablets: BTreeMap<TabletAlias, TabletHealth>,
    history: History,
    reparenting: bool,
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
    /// The number of the last request for a probe out of turn, and of the last that the primary's met.
    pub(super) probe_requests: watch::Sender<u64>,
    probe_answers: watch::Sender<u64>,
}

impl Shard {
    pub fn new(id: ShardId, settings: HealthSettings) -> Self {
        Self {
            buffer: Buffer::new(id.clone(), &settings.buffer),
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

    pub fn tablets(&self) -> Vec<TabletHealth> {
        self.state.lock().tablets.values().cloned().collect()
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
        let down = |reason: &String| reason != NOT_PROBED || self.buffer.is_closed();
        let cause = match primary.map(|tablet| &tablet.verdict) {
            _ if state.reparenting => Some(Cause::Reparent),
            Some(Err(reason)) if down(reason) => Some(Cause::PrimaryDown),
            _ => None,
        };
        self.buffer.set_condition(now, cause);
    }

    /// Why [`Self::pick`] finds nothing.
    pub fn why_none(&self, kind: TabletType) -> String {
        let of_kind = self.tablets().into_iter().filter(|tablet| tablet.kind == kind);
        let reason = |tablet: TabletHealth| {
            format!(
                "{}: {}",
                tablet.pool.alias,
                tablet.verdict.err().unwrap_or("it just failed".into())
            )
        };
        match of_kind.map(reason).collect::<Vec<_>>().join("; ") {
            reasons if reasons.is_empty() => format!("it has no {kind} tablet"),
            reasons => format!("no healthy {kind} tablet ({reasons})"),
        }
    }

    /// Makes these the shard's tablets. One that changes its type is unused until probed again.
    pub fn set_tablets(&self, tablets: Vec<(Arc<Pool>, TabletType)>, reparenting: bool) {
        let mut state = self.state.lock();
        state.reparenting = reparenting;
        let mut old = std::mem::take(&mut state.tablets);
        for (pool, kind) in tablets {
            let known = old.remove(&pool.alias);
            // Whatever sessions still have on a former primary must not pass for the shard's truth.
            known
                .iter()
                .filter(|known| known.kind == TabletType::Primary && kind != TabletType::Primary)
                .for_each(|known| known.pool.abandon());
            let tablet = match known.filter(|known| Arc::ptr_eq(&known.pool, &pool)) {
                Some(known) if known.kind == kind || known.seen.is_none() => {
                    TabletHealth { kind, ..known }
                }
                known => TabletHealth {
                    pool,
                    kind,
                    seen: known.and_then(|known| known.seen),
                    lag: None,
                    verdict: Err(NOT_PROBED.into()),
                },
            };
            state.tablets.insert(tablet.pool.alias.clone(), tablet);
        }
        self.publish(&state);
        self.update_buffer(&state, Instant::now());
    }

    pub fn handle_probe(
        &self,
        alias: &TabletAlias,
        now: Instant,
        probe: Result<Observation, String>,
    ) {
        let mut state = self.state.lock();
        let primary_up = state
            .tablets
            .values()
            .any(|tablet| tablet.kind == TabletType::Primary && tablet.seen.is_some());
        let State { tablets, history, .. } = &mut *state;
        let Some(tablet) = tablets.get_mut(alias) else { return };
        tablet.lag = probe.as_ref().ok().and_then(|seen| {
            if tablet.kind == TabletType::Primary {
                history.handle_primary(now, &seen.executed);
                return Some(Duration::ZERO);
            }
            let replication = seen
                .replication
                .as_ref()
                .filter(|threads| threads.receiving && threads.applying)?;
            history.lag(now, &seen.executed, replication.reported_lag, primary_up)
        });
        let verdict = probe.as_ref().map_err(String::clone);
        let verdict = verdict.and_then(|seen| {
            judge::judge(tablet.kind, &alias.cell, seen, tablet.lag, &self.settings)
        });
        let mode = |seen: Option<&Observation>| seen.map(|seen| seen.mode == Mode::Writable);
        let changed =
            verdict != tablet.verdict || mode(probe.as_ref().ok()) != mode(tablet.seen.as_ref());
        match (&tablet.verdict, &verdict) {
            (Err(_), Ok(_)) => {
                tracing::info!(shard = %self.id, tablet = %alias, "tablet is healthy")
            }
            (Ok(_), Err(reason)) => {
                tracing::warn!(shard = %self.id, tablet = %alias, reason, "tablet is unhealthy")
            }
            _ => {}
        }
        (tablet.seen, tablet.verdict) = (probe.ok(), verdict);
        if changed {
            self.publish(&state);
        }
        self.update_buffer(&state, now);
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
