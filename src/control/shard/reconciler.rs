//! One shard's servers in the controller's hands: reads them, and takes the steps that it decides
//! on. It reaches the world through two traits, so that a simulation can stand in for MySQL.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::decide::{self, Facts, Goal, Reasons, Step, Steps, Survey};
use super::resolver::Resolver;
use super::watchdog::Watchdog;
use crate::gtid::GtidSet;
use crate::health::probe::Mode;
use crate::health::state::TabletState;
use crate::task::FailureLog;
use crate::topology::WriteInDoubt;
use crate::topology::names::{Address, Durability, TabletAlias, TabletType};
use crate::topology::records::ShardRecord;
use crate::xa::{TransactionId, Verdict};

/// A tablet that froze since its last probe holds up the others for no longer than this.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// How long a new primary and one replica have the controller to themselves.
const OPEN_LIMIT: Duration = Duration::from_secs(1);

/// A control connection. Opening one ends every older one to that server.
#[async_trait]
pub trait Server: Send {
    async fn facts(&mut self) -> Result<Facts>;
    async fn apply(&mut self, step: &Step) -> Result<()>;
    /// Waits for these transactions to be applied.
    async fn wait_for(&mut self, position: &GtidSet, limit: Duration) -> Result<()>;
}

pub type Change<'a> = &'a (dyn Fn(&mut ShardRecord) + Sync);

/// A shard, as one controller sees it.
#[async_trait]
pub trait ShardEnv: Send + Sync {
    type Server: Server;

    fn goal(&self) -> Result<Goal>;
    /// What the probes have found.
    fn health(&self) -> Vec<TabletState>;
    /// Returns when the primary's health is that of a probe which began after this call.
    async fn probe_now(&self);
    /// Fails if this controller's term is over, or may be.
    fn check_term(&self) -> Result<()>;
    async fn connect(&self, address: &Address) -> Result<Self::Server>;
    /// After an error with [`WriteInDoubt`] the record may have changed, or may yet.
    async fn edit(&self, change: Change<'_>) -> Result<()>;
    /// Waits a bounded time for every gate to have nothing running on the primary.
    async fn drain(&self, hold: u64) -> bool;
    /// Asks the shard that decides a transaction, which rolls it back if it is undecided.
    async fn verdict(&self, transaction: TransactionId) -> Result<Verdict>;
}

struct Connected<T> {
    address: Address,
    server: T,
    /// See [`Facts`]. Only this connection can have the server acknowledge again, so it holds as
    /// long as the connection does.
    acknowledged_at_most: Option<GtidSet>,
}

pub struct ShardReconciler<S: ShardEnv> {
    pub env: S,
    servers: BTreeMap<TabletAlias, Connected<S::Server>>,
    /// As of the last pass.
    pub reasons: Reasons,
    /// Whether the store may have a promotion or a move of writes that the record does not show.
    pub is_in_doubt: bool,
    /// What the primary has acknowledged with no semi-sync, until a replica is seen to have it.
    pub(super) asynchronous_writes: Option<GtidSet>,
    /// What the replicas may have acknowledged, as of the last try at a failover that is not over.
    pub(super) acknowledged: GtidSet,
    pub(super) watchdog: Watchdog,
    pub resolver: Resolver,
    /// Why a lost primary has not been replaced.
    pub no_failover: Option<String>,
    failures: FailureLog,
    hold_failures: FailureLog,
}

/// Whether the write that gave this outcome may have happened although it failed.
pub fn is_in_doubt(outcome: &Result<()>) -> bool {
    outcome.as_ref().is_err_and(|error| error.is::<WriteInDoubt>())
}

/// What a pass found.
#[derive(Debug, Default, Clone, Copy)]
pub struct Pass {
    /// Whether it changed something, so that another should follow soon.
    pub changed: bool,
    pub primary_open: bool,
    /// Whether the primary had a prepared branch, which may yet be abandoned.
    pub has_branches: bool,
}

async fn promptly<T>(answer: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(ANSWER_LIMIT, answer).await.ok().context("it does not answer")?
}

impl<S: ShardEnv> ShardReconciler<S> {
    pub fn new(env: S) -> Self {
        Self {
            env,
            servers: BTreeMap::new(),
            reasons: Reasons::new(),
            is_in_doubt: false,
            asynchronous_writes: None,
            acknowledged: GtidSet::default(),
            watchdog: Watchdog::default(),
            resolver: Resolver::default(),
            no_failover: None,
            failures: FailureLog::default(),
            hold_failures: FailureLog::default(),
        }
    }

    pub fn server(&mut self, alias: &TabletAlias) -> Result<&mut S::Server> {
        let reason = self.reasons.get(alias).map_or("it does not answer", String::as_str);
        let found = self.servers.get_mut(alias).map(|connected| &mut connected.server);
        found.with_context(|| format!("{alias}: {reason}"))
    }

    /// For when a call was dropped before its answer came. The next connection to each server ends it.
    pub fn disconnect(&mut self) {
        self.servers.clear();
    }

    /// Closes a connection whose call has failed, and which may still be waiting for its answer.
    pub fn check<T>(&mut self, alias: &TabletAlias, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            self.servers.remove(alias);
            self.reasons.insert(alias.clone(), format!("{error:#}"));
        })
    }

    pub async fn facts(&mut self, alias: &TabletAlias) -> Result<Facts> {
        let facts = promptly(self.server(alias)?.facts()).await;
        self.check(alias, facts).with_context(|| alias.to_string())
    }

    pub async fn apply(&mut self, alias: &TabletAlias, step: Step) -> Result<()> {
        self.env.check_term()?;
        let applied = self.server(alias)?.apply(&step).await;
        self.check(alias, applied).with_context(|| format!("cannot {step} on {alias}"))
    }

    pub async fn wait_for(
        &mut self,
        alias: &TabletAlias,
        position: &GtidSet,
        limit: Duration,
    ) -> Result<()> {
        let waited = self.server(alias)?.wait_for(position, limit).await;
        self.check(alias, waited).with_context(|| format!("{alias} does not catch up"))
    }

    /// Those of the shard's tablets that answer their probes and are not being copied to.
    pub fn answering(&self, goal: &Goal) -> Vec<TabletAlias> {
        let answering = self.env.health().into_iter().filter(|tablet| tablet.seen.is_some());
        let mut aliases = Vec::from_iter(answering.map(|tablet| tablet.alias));
        aliases.retain(|alias| {
            goal.record.tablets.contains_key(alias) && !goal.record.is_cloning(alias)
        });
        aliases
    }

    /// Reads these tablets. Those that fail are left out, and get a reason.
    pub async fn survey(&mut self, goal: &Goal, asked: &[TabletAlias]) -> Survey {
        let tablets = &goal.record.tablets;
        self.servers.retain(|alias, connected| {
            tablets.get(alias).is_some_and(|tablet| tablet.address == connected.address)
        });
        // All are connected before any is read, so no earlier controller can change what was read.
        let (env, mut connecting) = (&self.env, Vec::new());
        for (alias, tablet) in tablets {
            if asked.contains(alias) && !self.servers.contains_key(alias) {
                let address = &tablet.address;
                connecting
                    .push(async move { (alias, address, promptly(env.connect(address)).await) });
            }
        }
        for (alias, address, server) in join_all(connecting).await {
            if let Ok(server) = self.check(alias, server) {
                self.servers.insert(
                    alias.clone(),
                    Connected { address: address.clone(), server, acknowledged_at_most: None },
                );
            }
        }
        let mut survey = Survey::new();
        // The primary is read last, so that it has all that a replica can have got from it.
        for of_primary in [false, true] {
            let mut reading = Vec::new();
            for (alias, Connected { server, .. }) in &mut self.servers {
                if asked.contains(alias)
                    && (goal.record.primary.as_ref() == Some(alias)) == of_primary
                {
                    reading.push(async move { (alias.clone(), promptly(server.facts()).await) });
                }
            }
            for (alias, facts) in join_all(reading).await {
                survey.extend(self.check(&alias, facts).ok().map(|facts| (alias, facts)));
            }
        }
        self.complete(goal, &mut survey);
        survey
    }

    /// Adds the facts that no server knows of itself.
    fn complete(&mut self, goal: &Goal, survey: &mut Survey) {
        let primary = goal.record.primary.as_ref().and_then(|primary| survey.get(primary));
        let is_semi_sync = primary.is_some_and(|primary| primary.waits_for_acks);
        if let Some(primary) = primary.filter(|primary| primary.seen.mode != Mode::SuperReadOnly) {
            if is_semi_sync {
                self.asynchronous_writes.take_if(|writes| {
                    // What this primary lacks was an earlier one's, and no replica will get it.
                    *writes = writes.intersection(&primary.seen.executed);
                    survey
                        .values()
                        .any(|facts| facts.acknowledges && facts.received().contains(writes))
                });
            } else {
                self.asynchronous_writes = Some(primary.seen.executed.clone());
            }
        }
        let health = self.env.health();
        for (alias, facts) in survey {
            let probed = health.iter().find(|tablet| tablet.alias == *alias);
            facts.is_stuck = probed.is_some_and(TabletState::cannot_store);
            facts.acks_are_overdue = probed.is_some_and(TabletState::acks_are_overdue);
            let Some(connected) = self.servers.get_mut(alias) else { continue };
            if facts.may_acknowledge || goal.durability == Durability::None || !goal.has_reserves {
                connected.acknowledged_at_most = None;
            } else if facts.is_marked {
                connected.acknowledged_at_most = Some(GtidSet::default());
            } else if is_semi_sync {
                connected.acknowledged_at_most.get_or_insert_with(|| facts.received());
            }
            facts.acknowledged_at_most = connected.acknowledged_at_most.clone();
        }
    }

    /// Each tablet takes its steps in order, up to the first that fails; none waits for another.
    pub async fn take(&mut self, steps: &Steps) -> Result<()> {
        if steps.values().any(|steps| !steps.is_empty()) {
            self.env.check_term()?;
        }
        self.take_unchecked(steps).await;
        Ok(())
    }

    async fn take_unchecked(&mut self, steps: &Steps) {
        let mut working = Vec::new();
        let env = &self.env;
        for (alias, Connected { server, acknowledged_at_most, .. }) in &mut self.servers {
            let Some(steps) = steps.get(alias) else { continue };
            if steps.contains(&Step::Acknowledge(true)) {
                *acknowledged_at_most = None;
            }
            working
                .push(async move { (alias.clone(), take_steps(env, alias, server, steps).await) });
        }
        for (alias, outcome) in join_all(working).await {
            // The failure becomes the tablet's reason.
            drop(self.check(&alias, outcome));
        }
    }

    /// Brings the tablets, or `only` these, a step nearer to the record. A failure is logged.
    pub async fn pass(&mut self, only: Option<&[TabletAlias]>) -> Pass {
        self.reasons.clear();
        let pass = self.try_pass(only).await;
        self.failures.check("reconcile a shard", pass).unwrap_or_default()
    }

    async fn try_pass(&mut self, only: Option<&[TabletAlias]>) -> Result<Pass> {
        let mut goal = self.env.goal()?;
        let Some(primary) = &goal.record.primary.clone() else { return Ok(Pass::default()) };
        // No reparent or cutover runs beside a pass, so this one was cut short.
        let is_cut_short = goal.record.reparent_hold.is_some() || goal.is_switching;
        self.is_in_doubt &= is_cut_short;
        if self.is_in_doubt {
            let reason = "it stays closed until the topology store works again and shows whether it has been replaced";
            self.reasons.insert(primary.clone(), reason.into());
            goal.mode = Mode::ReadOnly;
        }
        // The write comes before any step, because it makes a promotion that is still on its way to
        // the store fail. If none is, the old primary can be opened without it.
        if goal.record.reparent_hold.is_some() {
            match self.env.edit(&|record| record.reparent_hold = None).await {
                Ok(()) => return Ok(Pass { changed: true, ..Pass::default() }),
                Err(error) if self.is_in_doubt => return Err(error),
                failed => drop(self.hold_failures.check("lift a hold", failed)),
            }
        }
        let mut asked = self.answering(&goal);
        self.servers.retain(|alias, _| asked.contains(alias));
        asked.retain(|alias| only.is_none_or(|only| only.contains(alias)));
        let was_away = !self.servers.contains_key(primary);
        let survey = self.survey(&goal, &asked).await;
        if survey.get(primary).is_some_and(|facts| facts.seen.executed.contains(&self.acknowledged))
        {
            self.acknowledged = GtidSet::default();
        }
        let is_back = was_away && survey.contains_key(primary);
        let mut steps = decide::steps(&goal, &survey, is_back, &mut self.reasons);
        let resolutions = self.resolve(&goal, &survey, is_back).await;
        steps.entry(primary.clone()).or_default().extend(resolutions);
        if is_cut_short && !self.is_in_doubt && is_undisputed(&goal, &survey) {
            self.take_unchecked(&steps).await;
        } else {
            self.take(&steps).await?;
        }
        // A replica that stops again at once must not keep the controller busy.
        let taken = steps.iter().filter(|(alias, _)| self.servers.contains_key(alias));
        let changed = taken.flat_map(|(_, steps)| steps).any(|step| *step != Step::Start);
        let opened =
            steps.get(primary).is_some_and(|steps| steps.contains(&Step::SetMode(goal.mode)));
        let was_open = survey.get(primary).is_some_and(|facts| facts.seen.mode == goal.mode);
        Ok(Pass {
            changed,
            has_branches: survey.get(primary).is_some_and(|facts| !facts.prepared.is_empty()),
            primary_open: (opened || was_open) && self.servers.contains_key(primary),
        })
    }

    /// Opens a new primary behind the replica that has the least to fetch, and leaves the rest for later.
    pub async fn open(&mut self, survey: &Survey) -> Result<()> {
        let (goal, deadline) = (self.env.goal()?, Instant::now() + OPEN_LIMIT);
        let acking = survey.iter().filter(|(alias, facts)| {
            goal.record.acknowledges(alias, goal.durability) && !facts.is_stuck
        });
        // The old primary comes last: MySQL can take a second to turn its semi-sync off.
        let nearest = acking.max_by_key(|(_, facts)| {
            (!facts.waits_for_acks, !facts.is_far_behind(), facts.received().count())
        });
        let pair: Vec<TabletAlias> =
            goal.record.primary.iter().chain(nearest.map(|(alias, _)| alias)).cloned().collect();
        while !self.pass(Some(&pair)).await.primary_open && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }
}

/// Whether no other controller can have replaced the primary, whatever has become of this one's lease.
/// It would have ended this one's connection to the primary, or else to the replica that it promoted
/// and to all that acknowledge; and without one of those, a semi-sync primary commits nothing.
fn is_undisputed(goal: &Goal, survey: &Survey) -> bool {
    let Goal { record, durability, .. } = goal;
    record.tablets.keys().all(|alias| match record.type_of(alias) {
        TabletType::Primary => survey.contains_key(alias),
        TabletType::Replica if *durability == Durability::None => survey.contains_key(alias),
        _ => true,
    })
}

async fn take_steps<S: ShardEnv>(
    env: &S,
    alias: &TabletAlias,
    server: &mut S::Server,
    steps: &[Step],
) -> Result<()> {
    for step in steps {
        tracing::debug!(tablet = %alias, ?step, "changing a tablet");
        match step {
            Step::SetOutOfService(out_of_service) => {
                env.edit(&|record| record.set_out_of_service(alias, out_of_service.clone())).await
            }
            _ => server.apply(step).await,
        }
        .with_context(|| format!("cannot {step}"))?;
    }
    Ok(())
}
