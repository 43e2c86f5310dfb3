//! Replaces a primary that may be dead, frozen or alive: on command, or because it is lost.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep};

use super::decide::{Goal, Step, Steps, Survey};
use super::election::{Ballot, Race};
use super::reconciler::{ShardEnv, ShardReconciler};
use super::reparent::Successor;
use super::watchdog::{commit_fault, is_lost, is_whole};
use crate::gtid::GtidSet;
use crate::health::state::TabletState;
use crate::topology::names::{Durability, TabletAlias, TabletType};
use crate::topology::records::{OutOfService, ShardRecord};

const WAIT_FOR_REPLICAS: Duration = Duration::from_secs(15);
/// How long a candidate gets before the next is tried beside it, and appliers before they count as blocked.
const STALL: Duration = Duration::from_millis(500);

/// What an operator may ask of an emergency reparent.
#[derive(Debug, Default)]
pub struct Orders<'a> {
    pub wanted: Option<&'a TabletAlias>,
    pub ignored: &'a [TabletAlias],
    /// How long a replica may take to apply what it has received.
    pub limit: Option<Duration>,
}

/// Why the controller would not replace a lost primary by itself.
pub fn obstacle(goal: &Goal) -> Option<&'static str> {
    if !goal.recovery.enabled {
        Some("recovery is off or paused")
    } else if goal.durability == Durability::None && !goal.recovery.without_semi_sync {
        Some("under durability none that can lose writes")
    } else {
        None
    }
}

impl<S: ShardEnv> ShardReconciler<S> {
    /// Replaces the primary if it is lost. `None` if nothing was tried.
    pub async fn recover(&mut self) -> Option<Result<TabletAlias>> {
        // The pass that follows reports a record that cannot be read.
        let goal = self.env.goal().ok()?;
        let tablets = self.env.health();
        if is_whole(&tablets) {
            self.watchdog.handle_whole();
        }
        let is_lost = is_lost(&tablets);
        let obstacle = obstacle(&goal);
        if !self.watchdog.should_promote(Instant::now().into_std(), is_lost && obstacle.is_none()) {
            let has_replica =
                tablets.iter().any(|tablet| tablet.tablet_type == TabletType::Replica);
            let given_up = self.has_given_up().then_some("the shard keeps failing");
            // Just after a try the replicas are being started again, and cannot tell that it is lost.
            let is_back = |tablet: &TabletState| {
                tablet.tablet_type == TabletType::Primary
                    && tablet.seen.is_some()
                    && commit_fault(tablet).is_none()
            };
            if !has_replica || tablets.iter().any(is_back) {
                self.no_failover = None;
            } else if let Some(why) = obstacle.or(given_up).filter(|_| is_lost) {
                self.no_failover =
                    Some(format!("not replaced, since {why}; see `shardgate reparent emergency`"));
            }
            return None;
        }
        let successor = self.take_over(&Orders::default(), self.answering(&goal)).await;
        let outcome = self.conclude(successor).await;
        let now = Instant::now().into_std();
        match outcome {
            Ok(_) => self.watchdog.handle_promotion(now),
            Err(_) => self.watchdog.handle_failure(now),
        }
        self.no_failover = outcome.as_ref().err().map(|error| {
            // The first link says only that the primary is unchanged.
            let causes = Vec::from_iter(error.chain().skip(1).map(ToString::to_string));
            format!("not replaced: {}", causes.join(": "))
        });
        Some(outcome)
    }

    pub fn has_given_up(&self) -> bool {
        self.watchdog.has_given_up()
    }

    /// It assumes nothing: each of the tablets `asked` that answers is cut off from new writes, and
    /// only then are they compared.
    pub async fn take_over(
        &mut self,
        orders: &Orders<'_>,
        mut asked: Vec<TabletAlias>,
    ) -> Result<Successor> {
        let Orders { wanted, ignored, limit } = *orders;
        let goal = self.env.goal()?;
        let Goal { record, durability, .. } = &goal;
        let old = record
            .primary
            .as_ref()
            .context("it has never had a primary; see `shardgate shard init`")?;
        for alias in wanted.into_iter().chain(ignored) {
            ensure!(record.tablets.contains_key(alias), "it has no tablet {alias}");
        }
        // A primary that cannot commit cannot be fenced either, so it is treated like a frozen one.
        let fault =
            self.env.health().iter().find(|tablet| tablet.alias == *old).and_then(commit_fault);
        asked.retain(|alias| {
            record.type_of(alias) != TabletType::Drained
                && matches!(record.out_of_service(alias), None | Some(OutOfService::Deposed))
                && !ignored.contains(alias)
                && (alias != old || fault.is_none())
        });
        let before = self.survey(&goal, &asked).await;
        let stuck =
            before.iter().filter(|(_, facts)| facts.is_stuck || facts.seen.awaits_disk_space());
        let cannot_store = &Vec::from_iter(stuck.map(|(alias, _)| alias.clone()));
        let ballot = Ballot { record, durability: *durability, wanted, ignored, cannot_store };
        ballot.check(&before)?;

        self.hold_requests().await?;
        let cut_off = before.iter().map(|(alias, facts)| {
            let stop = facts.seen.replication.as_ref().map(|_| Step::StopReceiving);
            // An applier that waited for acknowledgements would never catch up.
            let no_wait = facts.waits_for_acks.then_some(Step::WaitForAcks(false));
            (alias.clone(), stop.into_iter().chain([Step::Fence]).chain(no_wait).collect())
        });
        self.take(&cut_off.collect()).await?;
        asked.retain(|alias| before.contains_key(alias) && self.server(alias).is_ok());
        let mut survey = self.survey(&goal, &asked).await;
        let mut race = ballot.elect(&survey)?;
        self.acknowledged = ballot.acknowledged(&survey, &self.acknowledged)?;
        survey.retain(|alias, _| race.compared.contains(alias));

        let winner =
            self.run(&goal, &race, survey.clone(), limit.unwrap_or(WAIT_FOR_REPLICAS)).await?;
        let mut after = ShardRecord { primary: Some(winner.clone()), ..record.clone() };
        after
            .tablets
            .retain(|alias, _| survey.contains_key(alias) && !cannot_store.contains(alias));
        let purged = survey.get(&winner).map(|facts| facts.purged.clone()).unwrap_or_default();
        for alias in &race.to_trim {
            if let Err(error) = self.trim(alias, &race.position, &purged).await {
                // The next pass quarantines it, which is better than no primary if another can acknowledge.
                after.tablets.remove(alias);
                survey.remove(alias);
                race.compared.retain(|other| other != alias);
                ensure!(after.can_meet(*durability), error);
                tracing::warn!(tablet = %alias, error = format!("{error:#}"), "a failover leaves a replica behind");
            }
        }
        self.apply(&winner, Step::Detach).await?;
        for alias in cannot_store {
            survey.remove(alias);
        }
        Ok(Successor {
            alias: winner,
            position: race.position,
            compared: race.compared,
            replicas: survey,
            is_lossless: *durability != Durability::None
                && ignored.is_empty()
                && self.asynchronous_writes.is_none(),
            fault: fault.map(|fault| fault.to_string()),
        })
    }

    /// Empties the relay log of a replica in reserve. The winner must have applied `position`, since
    /// until then some of that log is a write's second copy. `purged` is what it cannot send again.
    async fn trim(
        &mut self,
        alias: &TabletAlias,
        position: &GtidSet,
        purged: &GtidSet,
    ) -> Result<()> {
        ensure!(
            self.facts(alias).await?.seen.executed.contains(purged),
            "{alias} has received more than the new primary, whose binlog does not go back to where {alias} stands"
        );
        self.apply(alias, Step::DiscardRelayLog).await?;
        let kept = self.facts(alias).await?.received();
        ensure!(position.contains(&kept), "{alias} has gone on applying meanwhile");
        Ok(())
    }

    /// Lets the tablets apply side by side, and returns the first candidate that has all.
    async fn run(
        &mut self,
        goal: &Goal,
        race: &Race,
        mut survey: Survey,
        limit: Duration,
    ) -> Result<TabletAlias> {
        let began = Instant::now();
        let mut runners = race.sources.clone();
        let mut waiting = race.candidates.iter().filter(|own| !race.sources.contains(&own.alias));
        let mut next_start = began;
        let mut moved_at = began;
        let mut steps: Steps =
            runners.iter().map(|alias| (alias.clone(), vec![Step::StartApplying])).collect();
        loop {
            let is_done = |alias: &TabletAlias| {
                survey.get(alias).is_some_and(|facts| facts.seen.executed.contains(&race.position))
            };
            let mut finished = race.candidates.iter().filter(|own| is_done(&own.alias));
            if let Some(winner) = finished.find(|own| began.elapsed() >= own.handicap.min(limit)) {
                return Ok(winner.alias.clone());
            }
            if began.elapsed() >= limit {
                bail!(explain(race, &survey, limit));
            }
            let source = race.sources.iter().find(|alias| is_done(alias));
            if let Some(source) = source.and_then(|alias| goal.record.tablets.get(alias))
                && Instant::now() >= next_start
                && let Some(candidate) = waiting.next()
            {
                steps.insert(candidate.alias.clone(), vec![Step::Follow(source.address.clone())]);
                runners.push(candidate.alias.clone());
                next_start = Instant::now() + STALL;
                moved_at = Instant::now();
            }
            if moved_at.elapsed() > STALL * 2 {
                for alias in &runners {
                    steps.entry(alias.clone()).or_default().push(Step::EndBlockers);
                }
                moved_at = Instant::now();
            }
            steps.retain(|alias, _| !is_done(alias));
            self.take(&std::mem::take(&mut steps)).await?;
            sleep((began.elapsed() / 10).clamp(Duration::from_millis(2), STALL / 10)).await;
            // One that has lost its connection may have restarted, and is no longer as it was compared.
            runners.retain(|alias| self.server(alias).is_ok());
            let later = self.survey(goal, &runners).await;
            let applied = |survey: &Survey| -> Vec<_> {
                runners
                    .iter()
                    .map(|alias| survey.get(alias).map(|facts| facts.seen.executed.count()))
                    .collect()
            };
            if applied(&later) != applied(&survey) {
                moved_at = Instant::now();
            }
            survey = later;
        }
    }
}

/// Why no candidate has caught up.
fn explain(race: &Race, survey: &Survey, limit: Duration) -> String {
    let state = |alias: &TabletAlias| {
        let Some(facts) = survey.get(alias) else { return format!("{alias} does not answer") };
        let left = race.position.minus(&facts.seen.executed).count();
        let why = match &facts.seen.replication {
            _ if facts.seen.is_delayed() => ", and waits for its SOURCE_DELAY (changing that now would empty its relay log; see docs/failover.md)".into(),
            Some(threads) if !threads.applying => {
                format!(", and has stopped with error {}", threads.error)
            }
            _ => String::new(),
        };
        format!("{alias} has {left} transactions to apply{why}")
    };
    format!(
        "no candidate has caught up within {limit:?}; of the tablets that have every write, {}; \
         wait, or start the old primary again",
        Vec::from_iter(race.sources.iter().map(state)).join("; ")
    )
}
