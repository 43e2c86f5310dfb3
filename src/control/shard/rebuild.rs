//! Gives a tablet a new copy of its shard's data, with MySQL's clone plugin. The shard's record says
//! how far that has come, so the next controller starts a copy again that was cut short.
//! Only a former primary is rebuilt unasked, and only once all that it alone has is saved.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::decide::Goal;
use super::reconciler::ShardEnv;
use super::unacknowledged::{self, Unproven};
use crate::backend::pool::Pool;
use crate::binlog;
use crate::clock;
use crate::control::{Controller, INTERVAL};
use crate::gtid::GtidSet;
use crate::health::probe::Observation;
use crate::health::shard::{Shard, TabletHealth};
use crate::task::{FailureLog, supervise};
use crate::topology::names::{TabletAlias, TabletType};
use crate::topology::records::{FormerPrimary, OutOfService, SavedTransactions, TabletRecord};

/// How long an unasked rebuild waits before it tries again.
const RETRY: Duration = Duration::from_secs(5);

/// What is to be done to a tablet's data.
#[derive(Debug, Clone, PartialEq)]
pub enum Job {
    /// Prove that nobody was told of these transactions of a former primary, and save them.
    Save(GtidSet, FormerPrimary),
    Copy,
    /// Start a copy again that nobody asked for, and that has failed.
    Retry,
}

/// What the record and the settings ask for.
pub fn job(goal: &Goal, tablet: &TabletRecord) -> Option<Job> {
    let is_allowed = goal.recovery.enabled
        && goal.recovery.rebuilds
        && goal.records_former_primary
        && tablet.tablet_type != TabletType::Drained;
    let former = tablet.former_primary.as_ref().filter(|former| former.is_lossless && is_allowed);
    match tablet.out_of_service.as_ref()? {
        OutOfService::Cloning => Some(Job::Copy),
        OutOfService::Quarantined(extra) => Some(Job::Save(extra.clone(), former?.clone())),
        OutOfService::CloneFailed(_) => former.map(|_| Job::Retry),
        OutOfService::Deposed | OutOfService::Cloned => None,
    }
}

/// The jobs under way in one shard, each with why it makes no progress.
#[derive(Default)]
pub struct Rebuilds(BTreeMap<TabletAlias, (Job, AbortOnDropHandle<()>, Obstacle)>);

type Obstacle = Arc<Mutex<Option<String>>>;

impl Rebuilds {
    pub fn reasons(&self) -> impl Iterator<Item = (TabletAlias, String)> {
        self.0
            .iter()
            .filter_map(|(alias, (.., obstacle))| Some((alias.clone(), obstacle.lock().clone()?)))
    }
}

/// A healthy tablet to copy from: up to date, near and not the primary, where there is a choice.
pub fn donor(shard: &Shard, recipient: &TabletAlias) -> Result<TabletHealth> {
    let tablets = shard.tablets();
    let primary = tablets
        .iter()
        .find(|tablet| tablet.tablet_type == TabletType::Primary)
        .and_then(|tablet| tablet.seen.clone());
    let fit = tablets.into_iter().filter(|tablet| {
        // A copy of errant transactions would be quarantined.
        if tablet
            .seen
            .as_ref()
            .zip(primary.as_ref())
            .is_some_and(|(seen, primary)| !seen.errant(primary).is_empty())
        {
            return false;
        }
        // A primary stays closed for want of the very replica that is being rebuilt.
        let is_fit = tablet.verdict.is_ok()
            || (tablet.tablet_type == TabletType::Primary && tablet.seen.is_some());
        is_fit && tablet.tablet_type != TabletType::Drained && tablet.pool.alias != *recipient
    });
    let best = fit.min_by_key(|tablet| {
        (
            tablet.seen.as_ref().is_some_and(Observation::is_delayed),
            tablet.tablet_type == TabletType::Primary,
            tablet.pool.alias.cell != recipient.cell,
            tablet.lag.is_none(),
        )
    });
    best.with_context(|| format!("shard {} has no healthy tablet to copy from", shard.id))
}

/// One job on one tablet.
#[derive(Clone)]
struct Rebuild {
    controller: Arc<Controller>,
    shard: Arc<Shard>,
    alias: TabletAlias,
    job: Job,
    obstacle: Obstacle,
}

impl Rebuild {
    async fn run(self) {
        let mut failures = FailureLog::default();
        loop {
            let outcome = match &self.job {
                Job::Save(extra, former) => self.save(extra, former).await,
                Job::Copy => self.copy().await,
                Job::Retry => self.retry().await,
            };
            *self.obstacle.lock() = outcome
                .as_ref()
                .err()
                .map(|error| format!("it cannot be rebuilt by itself: {error:#}"));
            let is_final = outcome
                .as_ref()
                .is_err_and(|error| error.is::<Unproven>() || error.is::<binlog::Error>());
            match failures.check("rebuild a tablet", outcome) {
                Some(()) => return,
                // It stays, so that its reason does.
                None if is_final => std::future::pending().await,
                None => sleep(RETRY).await,
            }
        }
    }

    fn pool(&self) -> Result<Arc<Pool>> {
        self.shard
            .pools()
            .into_iter()
            .find(|pool| pool.alias == self.alias)
            .context("the tablet is gone")
    }

    /// Changes the tablet's record, if that still asks for this job.
    async fn finish(&self, change: impl Fn(&mut TabletRecord) + Sync) -> Result<()> {
        let env = self.controller.env(&self.shard.id);
        let goal = env.goal()?;
        env.edit(&|record| {
            if let Some(tablet) = record.tablets.get_mut(&self.alias)
                && job(&goal, tablet).as_ref() == Some(&self.job)
            {
                change(tablet);
            }
        })
        .await
    }

    async fn save(&self, extra: &GtidSet, former: &FormerPrimary) -> Result<()> {
        let Self { controller, shard, alias, .. } = self;
        let tablet = self.pool()?;
        controller.check_clone(&shard.id, alias, &tablet.address).await?;
        unacknowledged::save(
            &controller.engine,
            [&tablet, &shard.require_primary()?],
            former,
            extra,
        )
        .await?;
        tracing::warn!(
            shard = %shard.id, tablet = %alias, gtids = %extra, table = unacknowledged::TABLE,
            "saved the unacknowledged transactions of a former primary"
        );
        metrics::counter!("shardgate_auto_rebuilds_total").increment(1);
        let saved_at = clock::epoch_seconds();
        // Between passes, so that none acts on the tablet as it was before.
        let _no_pass = controller.lock_shard(&shard.id).await;
        self.finish(|tablet| {
            tablet.out_of_service = Some(OutOfService::Cloning);
            tablet.saved = Some(SavedTransactions {
                gtids: extra.clone(),
                saved_at,
                unknown: Default::default(),
            });
        })
        .await
    }

    async fn copy(&self) -> Result<()> {
        let Self { controller, shard, alias, .. } = self;
        let cloned = async {
            let donor = donor(shard, alias)?.pool;
            tracing::warn!(shard = %shard.id, tablet = %alias, donor = %donor.alias, "replacing a tablet's data");
            let address = &self.pool()?.address;
            controller.env(&shard.id).connect(address).await?.clone_from(&donor.address).await
        };
        let stage = match cloned.await {
            Ok(()) => OutOfService::Cloned,
            Err(error) => OutOfService::CloneFailed(format!("{error:#}")),
        };
        let mut failures = FailureLog::default();
        let record = || self.finish(|tablet| tablet.out_of_service = Some(stage.clone()));
        while failures.check("record a rebuild", record().await).is_none() {
            sleep(INTERVAL).await;
        }
        Ok(())
    }

    async fn retry(&self) -> Result<()> {
        *self.obstacle.lock() = Some("that is tried by itself too".into());
        sleep(RETRY).await;
        let Self { controller, shard, alias, .. } = self;
        controller.check_clone(&shard.id, alias, &self.pool()?.address).await?;
        let _no_pass = controller.lock_shard(&shard.id).await;
        self.finish(|tablet| tablet.out_of_service = Some(OutOfService::Cloning)).await
    }
}

impl Controller {
    /// Starts the jobs that the record asks for, and ends the others.
    pub fn rebuild(
        self: &Arc<Self>,
        shard: &Arc<Shard>,
        goal: &Goal,
        Rebuilds(running): &mut Rebuilds,
    ) {
        let wanted = |alias: &TabletAlias| job(goal, goal.record.tablets.get(alias)?);
        running.retain(|alias, (job, task, _)| {
            wanted(alias).as_ref() == Some(job) && !task.is_finished()
        });
        // Until its first probes a new controller knows no donor.
        if !shard.is_probed() {
            return;
        }
        for alias in goal.record.tablets.keys() {
            let Some(job) = wanted(alias).filter(|_| !running.contains_key(alias)) else {
                continue;
            };
            let rebuild = Rebuild {
                controller: self.clone(),
                shard: shard.clone(),
                alias: alias.clone(),
                job: job.clone(),
                obstacle: Obstacle::default(),
            };
            let obstacle = rebuild.obstacle.clone();
            let work = supervise(format!("rebuild {alias}"), move || rebuild.clone().run());
            // Saving decodes a binlog, which must not hold up probes.
            let task = AbortOnDropHandle::new(self.engine.runtime.spawn(work));
            running.insert(alias.clone(), (job, task, obstacle));
        }
    }
}
