//! Changes of primary. One write of the shard's record promotes: before it, the controller's
//! ordinary pass reopens the old primary; after it, that pass opens the new one. So a controller
//! that dies at any step leaves a shard that recovers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::decide::{Step, Survey, errant};
use super::reconciler::{ShardEnv, ShardReconciler, is_in_doubt};
use crate::clock;
use crate::gtid::GtidSet;
use crate::health::probe::Mode;
use crate::task::log_failure;
use crate::topology::names::{Epoch, TabletAlias};
use crate::topology::records::{FormerPrimary, OutOfService, ShardRecord};

/// How long a candidate gets to catch up: before requests are held, and while they are.
const CATCH_UP: Duration = Duration::from_secs(30);
const LAST_CATCH_UP: Duration = Duration::from_secs(3);

pub fn promote(record: &mut ShardRecord, alias: &TabletAlias) {
    record.primary_since = Some(clock::timestamp());
    (record.primary, record.epoch) = (Some(alias.clone()), Epoch(record.epoch.0 + 1));
}

/// A tablet that is ready to be recorded as the primary.
pub struct Successor {
    pub alias: TabletAlias,
    pub(super) position: GtidSet,
    /// The tablets that are known to have nothing that it lacks.
    pub(super) compared: Vec<TabletAlias>,
    /// Those among which its first replica is chosen.
    pub(super) replicas: Survey,
    /// Whether it is known to have every write that was acknowledged.
    pub(super) is_lossless: bool,
    /// What was wrong with an old primary that answered.
    pub(super) fault: Option<String>,
}

impl Successor {
    /// `keeps_evidence` is whether to record what a rebuild of the old primary would rest on.
    fn record(&self, record: &mut ShardRecord, keeps_evidence: bool) {
        if let Some(old) = record.primary.as_ref().and_then(|old| record.tablets.get_mut(old)) {
            old.out_of_service = Some(OutOfService::Deposed);
            old.former_primary = keeps_evidence.then(|| FormerPrimary {
                replaced_at: clock::since_epoch().as_millis() as u64,
                fault: self.fault.clone(),
                is_lossless: true,
                unknown: Default::default(),
            });
        }
        // What is given up now may be a write of an earlier primary's.
        for former in
            record.tablets.values_mut().filter_map(|tablet| tablet.former_primary.as_mut())
        {
            former.is_lossless &= self.is_lossless;
        }
        for alias in &self.compared {
            record.set_out_of_service(alias, None);
        }
        record.inherited = self.position.clone();
        promote(record, &self.alias);
    }
}

impl<S: ShardEnv> ShardReconciler<S> {
    pub(super) async fn hold_requests(&mut self) -> Result<u64> {
        let hold = rand::random::<u32>().into();
        self.env.edit(&|record| record.reparent_hold = Some(hold)).await.map(|()| hold)
    }

    /// Leaves the old primary fenced, and `to` detached with all of its transactions.
    pub async fn hand_over(&mut self, to: &TabletAlias) -> Result<Successor> {
        let goal = self.env.goal()?;
        let (old, address) = goal.primary().context("it has no primary")?;
        self.resolver.check_none_in_doubt()?;
        // No earlier controller may be left with a connection to any of them.
        let replicas = self.survey(&goal, &self.answering(&goal)).await;
        let (candidate, primary) = (self.facts(to).await?, self.facts(old).await?);
        let extra = errant(&candidate, &primary);
        ensure!(extra.is_empty(), "{to} has transactions that the primary lacks ({extra})");
        ensure!(
            primary.seen.mode != Mode::SuperReadOnly,
            "{old} is not open; see `shardgate status`"
        );
        ensure!(
            !candidate.seen.is_delayed(),
            "{to} has a SOURCE_DELAY, so it never becomes the primary"
        );
        let follows = candidate.seen.replication.is_some_and(|threads| threads.source == *address);
        ensure!(follows, "{to} does not replicate from {old} yet");
        self.wait_for(to, &primary.seen.executed, CATCH_UP).await?;

        let hold = self.hold_requests().await?;
        let mut close = Step::SetMode(Mode::SuperReadOnly);
        if !self.env.drain(hold).await {
            self.apply(old, Step::EndTransactions).await?;
            // A commit that waits for an acknowledgement outlives its connection, and blocks read_only.
            if self.facts(old).await?.waiting_commits > 0 {
                close = Step::Fence;
            }
        }
        self.apply(old, close).await.context("cannot fence the primary")?;
        // Its prepared branches reach the successor, which resolves them before it opens.
        self.apply(old, Step::EndBranchSessions).await?;
        let position = self.facts(old).await?.seen.executed;
        self.wait_for(to, &position, LAST_CATCH_UP).await?;
        self.apply(to, Step::Detach).await?;
        Ok(Successor {
            alias: to.clone(),
            position,
            compared: vec![old.clone()],
            replicas,
            is_lossless: true,
            fault: None,
        })
    }

    /// Records the successor and opens it; or, if there is none, opens the old primary again.
    pub async fn conclude(&mut self, successor: Result<Successor>) -> Result<TabletAlias> {
        let recorded = match successor {
            Ok(successor) => self.record(&successor).await.map(|()| successor),
            Err(error) => Err(error),
        };
        match recorded {
            Ok(Successor { alias, replicas, .. }) => {
                self.acknowledged = GtidSet::default();
                log_failure("open a new primary", self.open(&replicas).await);
                Ok(alias)
            }
            Err(error) if self.is_in_doubt => {
                Err(error.context("see `shardgate status` for who is the primary now"))
            }
            Err(error) => {
                // The first pass lifts the hold.
                for _ in 0..2 {
                    self.pass(None).await;
                }
                Err(error.context("the primary is unchanged"))
            }
        }
    }

    async fn record(&mut self, successor: &Successor) -> Result<()> {
        let keeps_evidence = self.env.goal()?.records_former_primary;
        let change = |record: &mut ShardRecord| {
            // A write that is repeated finds its work done.
            if record.reparent_hold.take().is_some() {
                successor.record(record, keeps_evidence);
            }
        };
        let was_in_doubt = std::mem::replace(&mut self.is_in_doubt, true);
        let written = self.env.edit(&change).await;
        self.is_in_doubt = was_in_doubt || is_in_doubt(&written);
        written
    }
}
