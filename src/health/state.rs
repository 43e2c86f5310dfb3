//! What the probes of a shard's tablets add up to. Pure: time comes in with each probe.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::HealthSettings;
use super::commits::CommitWatch;
use super::fresh::{Freshness, Reading};
use super::judge::{Rank, judge};
use super::lag::History;
use super::probe::{Mode, Observation};
use super::unhealthy::{Impairment, Unhealthy};
use crate::buffer::machine::Cause;
use crate::gtid::GtidSet;
use crate::topology::names::{Address, TabletAlias, TabletType};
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
pub struct TabletState {
    pub alias: TabletAlias,
    pub address: Address,
    pub tablet_type: TabletType,
    pub out_of_service: Option<OutOfService>,
    /// `None` when the last probe failed.
    pub seen: Option<Observation>,
    pub lag: Option<Duration>,
    pub verdict: Result<Rank, Unhealthy>,
    commits: CommitWatch,
    freshness: Freshness,
    stopped_since: Option<Instant>,
    /// Since when its receiver has been connected, and has stored nothing.
    idle_since: Option<Instant>,
}

impl TabletState {
    pub fn new(
        alias: TabletAlias,
        address: Address,
        tablet_type: TabletType,
        out_of_service: Option<OutOfService>,
    ) -> Self {
        Self {
            alias,
            address,
            tablet_type,
            out_of_service,
            seen: None,
            lag: None,
            verdict: Err(Unhealthy::NotProbed),
            commits: CommitWatch::default(),
            freshness: Freshness::default(),
            stopped_since: None,
            idle_since: None,
        }
    }

    pub fn is_probed(&self) -> bool {
        !matches!(self.verdict, Err(Unhealthy::NotProbed))
    }

    pub fn impairment(&self) -> Option<Impairment> {
        let lacks_gtids = self.seen.as_ref()?.lacks_gtids.then_some(Impairment::NoGtids);
        self.commits.fault.map(Impairment::CannotCommit).or(lacks_gtids)
    }

    /// Whether it is a primary whose commits have waited for a replica for a second or so.
    pub fn acks_are_overdue(&self) -> bool {
        self.commits.acks_are_overdue
    }

    /// Whether it can do all of its job. A primary that waits for its replicas is not at fault.
    pub fn is_healthy(&self) -> bool {
        self.verdict.is_ok()
            && match self.impairment() {
                Some(Impairment::CannotCommit(fault)) => !fault.is_own(),
                impairment => impairment.is_none(),
            }
    }

    /// What its probes have found wrong with it.
    pub fn trouble(&self) -> Option<String> {
        let unhealthy = self.verdict.as_ref().err().map(ToString::to_string);
        match self.impairment() {
            // It explains whatever else is wrong.
            Some(Impairment::NoGtids) => Some(Impairment::NoGtids.to_string()),
            impairment => unhealthy.or(impairment.map(|impairment| impairment.to_string())),
        }
    }

    /// Whether its receiver is stuck, and so can neither acknowledge nor tell if the primary lives.
    pub fn cannot_store(&self) -> bool {
        self.verdict == Err(Unhealthy::NotReceiving)
            || self.seen.as_ref().is_some_and(Observation::awaits_disk_space)
    }

    /// Whether it has every write that was acknowledged by that moment.
    pub fn is_fresh_at(&self, moment: Instant) -> bool {
        self.tablet_type == TabletType::Primary || self.freshness.as_of >= Some(moment)
    }

    fn is_writable(&self) -> bool {
        self.seen.as_ref().is_some_and(|seen| seen.mode == Mode::Writable)
    }

    /// What others are woken for when it changes.
    fn standing(&self) -> impl PartialEq + use<> {
        let rank = self.verdict.as_ref().copied().map_err(std::mem::discriminant);
        (rank, self.seen.is_some(), self.is_writable(), self.impairment())
    }

    /// Notes whether its receiver has moved since the last probe, and returns for how long it has not.
    fn handle_receiver(&mut self, now: Instant, seen: &Observation) -> Duration {
        let before = self.seen.as_ref().and_then(|seen| seen.replication.as_ref());
        let is_idle = seen.replication.as_ref().zip(before).is_some_and(|(now, before)| {
            now.connected
                && now.read_position == before.read_position
                && now.retrieved == before.retrieved
        });
        self.idle_since = is_idle.then(|| self.idle_since.unwrap_or(now));
        self.idle_since.map_or(Duration::ZERO, |since| now - since)
    }
}

#[derive(Debug, Default)]
pub struct ShardState {
    tablets: BTreeMap<TabletAlias, TabletState>,
    intent: ShardIntent,
    history: History,
    /// The last of a primary that took writes.
    reading: Option<Reading>,
}

impl ShardState {
    pub fn tablets(&self) -> impl Iterator<Item = &TabletState> {
        self.tablets.values()
    }

    pub fn tablet(&self, alias: &TabletAlias) -> Option<&TabletState> {
        self.tablets.get(alias)
    }

    pub fn primary(&self) -> Option<&TabletState> {
        self.tablets().find(|tablet| tablet.tablet_type == TabletType::Primary)
    }

    pub fn intent(&self) -> ShardIntent {
        self.intent
    }

    pub fn is_troubled(&self) -> bool {
        let is_amiss = |tablet: &TabletState| match tablet.tablet_type {
            TabletType::Drained => !tablet.is_probed(),
            _ => !tablet.is_healthy(),
        };
        self.cause_to_hold(false).is_some() || self.tablets().any(is_amiss)
    }

    /// For a gap in the probes, across which no duration can be measured.
    pub fn forget_timings(&mut self) {
        self.history = History::default();
        for tablet in self.tablets.values_mut() {
            (tablet.lag, tablet.idle_since) = (None, None);
            tablet.commits = CommitWatch::default();
        }
    }

    /// The lag of a reader that has come to this position. `reported` is its own guess.
    pub fn lag_at(
        &self,
        now: Instant,
        position: &GtidSet,
        reported: Option<Duration>,
    ) -> Option<Duration> {
        self.history.lag(now, position, reported, true)
    }

    /// Why the shard's requests must wait, if they must. `is_holding` is whether they do already.
    pub fn cause_to_hold(&self, is_holding: bool) -> Option<Cause> {
        let is_down = self.primary().is_some_and(|tablet| match &tablet.verdict {
            Ok(_) => self.intent.serves && !tablet.is_writable(),
            Err(Unhealthy::NotProbed) => tablet.seen.is_some() || is_holding,
            Err(_) => true,
        });
        self.intent.hold.or(is_down.then_some(Cause::PrimaryDown))
    }

    /// Makes these the shard's tablets. One that changes its type is unused until probed again.
    /// Returns whether they should be probed at once.
    pub fn set_tablets(
        &mut self,
        now: Instant,
        tablets: Vec<TabletState>,
        intent: ShardIntent,
    ) -> bool {
        let mut old = std::mem::take(&mut self.tablets);
        let mut changed = self.intent != intent;
        self.intent = intent;
        for mut tablet in tablets {
            let known = old.remove(&tablet.alias).filter(|known| known.address == tablet.address);
            match known {
                Some(known) if known.seen.is_none() => tablet.verdict = known.verdict,
                Some(known)
                    if known.tablet_type == tablet.tablet_type
                        && known.out_of_service == tablet.out_of_service =>
                {
                    tablet = known;
                }
                known => {
                    // One that has handed over has every write, and serves reads while it is being attached.
                    let has_handed_over = tablet.out_of_service.is_none()
                        && known.as_ref().is_some_and(|known| {
                            let mode = known.seen.as_ref().map(|seen| seen.mode);
                            known.tablet_type == TabletType::Primary
                                && mode == Some(Mode::SuperReadOnly)
                        });
                    if has_handed_over {
                        tablet.verdict = Ok(Rank::LAST);
                    }
                    tablet.seen = known.and_then(|known| known.seen);
                    tablet.stopped_since = Some(now);
                    changed = true;
                }
            }
            self.tablets.insert(tablet.alias.clone(), tablet);
        }
        changed
    }

    /// `began` is when the probe did. Returns whether the tablet's standing has changed.
    pub fn handle_probe(
        &mut self,
        alias: &TabletAlias,
        began: Instant,
        probe: Result<Observation, String>,
        settings: &HealthSettings,
    ) -> bool {
        let Some(mut tablet) = self.tablets.remove(alias) else { return false };
        let before = tablet.standing();
        tablet.verdict = match (&probe, tablet.out_of_service.clone()) {
            (Ok(seen), out_of_service) => {
                let verdict = match tablet.tablet_type {
                    TabletType::Primary => self.judge_primary(&mut tablet, began, seen, settings),
                    _ => self.judge_replica(&mut tablet, began, seen, settings),
                };
                out_of_service.map_or(verdict, |reason| Err(Unhealthy::OutOfService(reason)))
            }
            (Err(failure), stage) => {
                tablet.lag = None;
                let failure = failure.clone();
                Err(match stage.filter(OutOfService::is_rebuild) {
                    Some(stage) => Unhealthy::UnreachableInRebuild { stage, failure },
                    None => Unhealthy::Unreachable(failure),
                })
            }
        };
        tablet.seen = probe.ok();
        let changed = tablet.standing() != before;
        self.tablets.insert(alias.clone(), tablet);
        changed
    }

    fn judge_primary(
        &mut self,
        tablet: &mut TabletState,
        began: Instant,
        seen: &Observation,
        settings: &HealthSettings,
    ) -> Result<Rank, Unhealthy> {
        self.history.handle_primary(began, &seen.executed);
        // Without GTIDs every replica would seem to have all that it has.
        if seen.mode == Mode::Writable && !seen.lacks_gtids {
            self.reading = Some((began, seen.executed.clone()));
        }
        if tablet.seen.as_ref().is_none_or(|before| before.executed != seen.executed) {
            tablet.commits = CommitWatch::default();
        } else if let Some(sample) = &seen.commits {
            tablet.commits.handle_sample(began, sample, settings);
        }
        tablet.lag = Some(Duration::ZERO);
        judge(tablet.tablet_type, &tablet.alias.cell, seen, tablet.lag, settings)
    }

    fn judge_replica(
        &self,
        tablet: &mut TabletState,
        began: Instant,
        seen: &Observation,
        settings: &HealthSettings,
    ) -> Result<Rank, Unhealthy> {
        let primary = self.primary().filter(|primary| primary.seen.is_some());
        let running =
            seen.replication.as_ref().filter(|threads| threads.receiving && threads.applying);
        if let Some(latest) = self.reading.as_ref().filter(|_| !seen.shares_storage) {
            tablet.freshness.handle_probe(&seen.executed, latest);
        }
        tablet.lag = running.and_then(|threads| match seen.lacks_gtids {
            true => threads.reported_lag,
            false => {
                self.history.lag(began, &seen.executed, threads.reported_lag, primary.is_some())
            }
        });
        let timeout = settings.stall_timeout;
        if tablet.handle_receiver(began, seen) > timeout {
            let unreceived = self.history.lag(began, &seen.received(), Some(Duration::ZERO), true);
            if unreceived > Some(timeout) && !seen.awaits_disk_space() {
                return Err(Unhealthy::NotReceiving);
            }
        }
        if running.is_some() || self.intent.hold == Some(Cause::Reparent) {
            tablet.stopped_since = None;
        }
        let is_repointed =
            running.is_none() && began - *tablet.stopped_since.get_or_insert(began) < REPOINTING;
        if is_repointed && tablet.verdict.is_ok() {
            return tablet.verdict.clone();
        }
        judge(tablet.tablet_type, &tablet.alias.cell, seen, tablet.lag, settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gtid::tests::set;
    use crate::health::probe::Replication;

    /// The replica's verdict after a minute, given the primary's last GTID and the replica's place
    /// in the binlog at each second.
    fn verdict(written: fn(u64) -> u64, read: fn(u64) -> u64) -> Result<Rank, Unhealthy> {
        let [primary, replica] =
            [(1, TabletType::Primary), (2, TabletType::Replica)].map(|(uid, tablet_type)| {
                let alias = TabletAlias { cell: "zone1".into(), uid };
                TabletState::new(alias, format!("db:{uid}").parse().unwrap(), tablet_type, None)
            });
        let start = Instant::now();
        let settings = HealthSettings::default();
        let mut state = ShardState::default();
        state.set_tablets(start, vec![primary.clone(), replica.clone()], ShardIntent::default());
        for second in 0..60 {
            let now = start + Duration::from_secs(second);
            let executed = set(&format!("A:1-{}", written(second)));
            let seen = Observation { executed, ..Observation::default() };
            state.handle_probe(&primary.alias, now, Ok(seen), &settings);
            let threads = Replication {
                read_position: read(second),
                ..Replication::running(primary.address.clone())
            };
            let seen = Observation {
                executed: set("A:1"),
                replication: Some(threads),
                ..Observation::default()
            };
            state.handle_probe(&replica.alias, now, Ok(seen), &settings);
        }
        state.tablet(&replica.alias).unwrap().verdict.clone()
    }

    #[test]
    fn a_connected_replica_is_unhealthy_only_if_it_stores_none_of_what_it_lacks() {
        assert_eq!(verdict(|second| 1 + second, |_| 4), Err(Unhealthy::NotReceiving));
        assert!(verdict(|_| 1, |_| 4).is_ok(), "the primary is idle");
        assert!(verdict(|second| 1 + second / 58, |_| 4).is_ok(), "it has only just written");
        assert!(verdict(|_| 2, |second| second).is_ok(), "one huge transaction is on its way");
    }
}
