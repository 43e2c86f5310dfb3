//! One shard's servers in the controller's hands: reads them, and takes the steps that it decides
//! on. It reaches the world through two traits, so that a simulation can stand in for MySQL.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::decide::{self, Facts, Goal, Reasons, Step, Steps, Survey};
use crate::gtid::GtidSet;
use crate::topology::names::{Address, TabletAlias};
use crate::topology::records::ShardRecord;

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
    /// Whether the tablet answered its last probe.
    fn answers(&self, alias: &TabletAlias) -> bool;
    async fn connect(&self, address: &Address) -> Result<Self::Server>;
    /// After an error the record may still have changed.
    async fn edit(&self, change: Change<'_>) -> Result<()>;
    /// Waits a bounded time for every gate to have nothing running on the primary.
    async fn drain(&self, hold: u64) -> bool;
}

pub struct ShardReconciler<S: ShardEnv> {
    pub env: S,
    servers: BTreeMap<TabletAlias, (Address, S::Server)>,
    /// As of the last pass.
    pub reasons: Reasons,
}

/// What a pass found.
#[derive(Debug, Default, Clone, Copy)]
pub struct Pass {
    /// Whether it changed something, so that another should follow soon.
    pub changed: bool,
    pub primary_open: bool,
}

async fn promptly<T>(answer: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(ANSWER_LIMIT, answer).await.ok().context("it does not answer")?
}

impl<S: ShardEnv> ShardReconciler<S> {
    pub fn new(env: S) -> Self {
        Self { env, servers: BTreeMap::new(), reasons: Reasons::new() }
    }

    pub fn server(&mut self, alias: &TabletAlias) -> Result<&mut S::Server> {
        let reason = self.reasons.get(alias).map_or("it does not answer", String::as_str);
        let found = self.servers.get_mut(alias).map(|(_, server)| server);
        found.with_context(|| format!("{alias}: {reason}"))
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
        let tablets = goal.record.tablets.keys();
        let busy = |alias| goal.record.is_cloning(alias);
        tablets.filter(|alias| self.env.answers(alias) && !busy(alias)).cloned().collect()
    }

    /// Reads these tablets. Those that fail are left out, and get a reason.
    pub async fn survey(&mut self, goal: &Goal, asked: &[TabletAlias]) -> Survey {
        let tablets = &goal.record.tablets;
        self.servers.retain(|alias, (address, _)| {
            tablets.get(alias).is_some_and(|tablet| tablet.address == *address)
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
                self.servers.insert(alias.clone(), (address.clone(), server));
            }
        }
        let mut survey = Survey::new();
        // The primary is read last, so that it has all that a replica can have got from it.
        for of_primary in [false, true] {
            let mut reading = Vec::new();
            for (alias, (_, server)) in &mut self.servers {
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
        survey
    }

    /// Each tablet takes its steps in order, up to the first that fails; none waits for another.
    pub async fn take(&mut self, steps: &Steps) {
        let (env, mut working) = (&self.env, Vec::new());
        for (alias, (_, server)) in &mut self.servers {
            let Some(steps) = steps.get(alias) else { continue };
            working
                .push(async move { (alias.clone(), take_steps(env, alias, server, steps).await) });
        }
        for (alias, outcome) in join_all(working).await {
            self.check(&alias, outcome).ok();
        }
    }

    /// Brings the tablets, or `only` these, a step nearer to the record.
    pub async fn pass(&mut self, only: Option<&[TabletAlias]>) -> Result<Pass> {
        let goal = self.env.goal()?;
        self.reasons.clear();
        // No reparent runs beside a pass, so this one was cut short. The write comes before any
        // step, because it makes a promotion that is still on its way to the store fail.
        if goal.record.reparent_hold.is_some() {
            self.env.edit(&|record| record.reparent_hold = None).await?;
            return Ok(Pass { changed: true, primary_open: false });
        }
        let Some((primary, _)) = goal.primary() else { return Ok(Pass::default()) };
        let mut asked = self.answering(&goal);
        self.servers.retain(|alias, _| asked.contains(alias));
        asked.retain(|alias| only.is_none_or(|only| only.contains(alias)));
        let was_away = !self.servers.contains_key(primary);
        let survey = self.survey(&goal, &asked).await;
        let is_back = was_away && survey.contains_key(primary);
        let steps = decide::steps(&goal, &survey, is_back, &mut self.reasons);
        self.take(&steps).await;
        // A replica that stops again at once must not keep the controller busy.
        let taken = steps.iter().filter(|(alias, _)| self.servers.contains_key(alias));
        let changed = taken.flat_map(|(_, steps)| steps).any(|step| *step != Step::Start);
        let opened =
            steps.get(primary).is_some_and(|steps| steps.contains(&Step::SetMode(goal.mode)));
        let was_open = survey.get(primary).is_some_and(|facts| facts.seen.mode == goal.mode);
        Ok(Pass {
            changed,
            primary_open: (opened || was_open) && self.servers.contains_key(primary),
        })
    }

    /// Opens a new primary behind the replica that has the least to fetch, and leaves the rest for later.
    pub async fn open(&mut self, survey: &Survey) -> Result<()> {
        let (goal, deadline) = (self.env.goal()?, Instant::now() + OPEN_LIMIT);
        let acking =
            survey.iter().filter(|(alias, _)| goal.record.acknowledges(alias, goal.durability));
        // The old primary comes last: MySQL can take a second to turn its semi-sync off.
        let nearest =
            acking.max_by_key(|(_, facts)| (!facts.waits_for_acks, facts.received().count()));
        let pair: Vec<TabletAlias> =
            goal.record.primary.iter().chain(nearest.map(|(alias, _)| alias)).cloned().collect();
        while !self.pass(Some(&pair)).await?.primary_open && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }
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
