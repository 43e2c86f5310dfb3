//! Changes of primary. One write of the shard's record promotes: before it, the controller's
//! ordinary pass reopens the old primary; after it, that pass opens the new one. So a controller
//! that dies at any step leaves a shard that recovers.

use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};

use super::decide::{Goal, Step, Steps, Survey, errant};
use super::election::{Ballot, Elected};
use super::reconciler::{ShardEnv, ShardReconciler};
use crate::clock;
use crate::control::arguments::EmergencyReparent;
use crate::gtid::GtidSet;
use crate::health::probe::Mode;
use crate::topology::names::{Epoch, TabletAlias, TabletType};
use crate::topology::records::{OutOfService, ShardRecord};

/// How long a candidate gets to catch up: before requests are held, and while they are.
const CATCH_UP: Duration = Duration::from_secs(30);
const LAST_CATCH_UP: Duration = Duration::from_secs(3);
const WAIT_FOR_REPLICAS: Duration = Duration::from_secs(15);

pub fn promote(record: &mut ShardRecord, alias: &TabletAlias) {
    record.primary_since = Some(clock::timestamp());
    (record.primary, record.epoch) = (Some(alias.clone()), Epoch(record.epoch.0 + 1));
}

/// A tablet that is ready to be recorded as the primary.
pub struct Successor {
    pub alias: TabletAlias,
    position: GtidSet,
    /// The tablets that are known to have nothing that it lacks.
    compared: Survey,
    /// Those among which its first replica is chosen.
    replicas: Survey,
}

impl<S: ShardEnv> ShardReconciler<S> {
    async fn hold_requests(&mut self) -> Result<u64> {
        let hold = rand::random::<u32>().into();
        self.env.edit(&|record| record.reparent_hold = Some(hold)).await.map(|()| hold)
    }

    /// Leaves the old primary fenced, and `to` detached with all of its transactions.
    pub async fn hand_over(&mut self, to: &TabletAlias) -> Result<Successor> {
        let goal = self.env.goal()?;
        let (old, address) = goal.primary().context("it has no primary")?;
        // No earlier controller may be left with a connection to any of them.
        let replicas = self.survey(&goal, &self.answering(&goal)).await;
        let (candidate, primary) = (self.facts(to).await?, self.facts(old).await?);
        let extra = errant(&candidate, &primary);
        ensure!(extra.is_empty(), "{to} has transactions that the primary lacks ({extra})");
        ensure!(
            primary.seen.mode != Mode::SuperReadOnly,
            "{old} is not open; see `shardgate status`"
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
        let primary = self.facts(old).await?;
        let position = primary.seen.executed.clone();
        self.wait_for(to, &position, LAST_CATCH_UP).await?;
        self.apply(to, Step::Detach).await?;
        Ok(Successor {
            alias: to.clone(),
            position,
            compared: [(old.clone(), primary)].into(),
            replicas,
        })
    }

    /// Replaces a primary that may be dead, frozen or alive. It assumes nothing: each of the
    /// tablets `asked` that answers is cut off from new writes, and only then are they compared.
    pub async fn take_over(
        &mut self,
        command: &EmergencyReparent,
        mut asked: Vec<TabletAlias>,
    ) -> Result<Successor> {
        let goal = self.env.goal()?;
        let Goal { record, durability, .. } = &goal;
        ensure!(record.primary.is_some(), "it has never had a primary; see `shardgate shard init`");
        for alias in command.to.iter().chain(&command.ignore_replicas) {
            ensure!(record.tablets.contains_key(alias), "it has no tablet {alias}");
        }
        asked.retain(|alias| {
            record.type_of(alias) != TabletType::Drained
                && matches!(record.out_of_service(alias), None | Some(OutOfService::Deposed))
                && !command.ignore_replicas.contains(alias)
        });
        let before = self.survey(&goal, &asked).await;
        let stuck: Vec<TabletAlias> = before
            .iter()
            .filter(|(_, facts)| {
                facts.seen.replication.as_ref().is_some_and(|threads| !threads.applying)
            })
            .map(|(alias, _)| alias.clone())
            .collect();
        let (wanted, ignored) = (command.to.as_ref(), &command.ignore_replicas);
        let ballot = Ballot { record, durability: *durability, wanted, ignored, stuck: &stuck };
        // What would be refused whatever the tablets hold is refused before anything is touched.
        let alike = before.keys().map(|alias| (alias.clone(), record.inherited.clone()));
        ballot.elect(&alike.collect()).map_err(Error::msg)?;

        self.hold_requests().await?;
        let cut_off = before.iter().map(|(alias, facts)| {
            let stop = facts.seen.replication.as_ref().map(|_| Step::StopReceiving);
            // An applier that waited for acknowledgements would never catch up.
            let no_wait = facts.waits_for_acks.then_some(Step::WaitForAcks(false));
            (alias.clone(), stop.into_iter().chain([Step::Fence]).chain(no_wait).collect())
        });
        self.take(&cut_off.collect::<Steps>()).await;
        asked.retain(|alias| before.contains_key(alias) && self.server(alias).is_ok());
        let mut survey = self.survey(&goal, &asked).await;
        let received = survey.iter().map(|(alias, facts)| (alias.clone(), facts.received()));
        let Elected { primary, source, compared } =
            ballot.elect(&received.collect()).map_err(Error::msg)?;
        survey.retain(|alias, _| compared.contains(alias));

        let limit = command.wait_replicas_timeout.unwrap_or(WAIT_FOR_REPLICAS);
        let (ahead, tablet) =
            survey.get(&source).zip(record.tablets.get(&source)).context("the source is gone")?;
        let position = ahead.received();
        if !ahead.seen.executed.contains(&position) {
            self.apply(&source, Step::StartApplying).await?;
            self.wait_for(&source, &position, limit).await?;
        }
        if primary != source {
            self.apply(&primary, Step::Follow(tablet.address.clone())).await?;
            self.wait_for(&primary, &position, limit).await?;
        }
        self.apply(&primary, Step::Detach).await?;
        Ok(Successor { alias: primary, position, compared: survey.clone(), replicas: survey })
    }

    /// Records the successor and opens it; or, if there is none, opens the old primary again.
    pub async fn conclude(&mut self, successor: Result<Successor>) -> Result<TabletAlias> {
        let Successor { alias, position, compared, replicas } = match successor {
            Ok(successor) => successor,
            Err(error) => {
                // The first pass lifts the hold.
                for _ in 0..2 {
                    self.pass(None).await.ok();
                }
                return Err(error.context("the primary is unchanged"));
            }
        };
        let record_it = |record: &mut ShardRecord| {
            // A write that is repeated finds its work done.
            if record.reparent_hold.take().is_some() {
                if let Some(old) = record.primary.clone() {
                    record.set_out_of_service(&old, Some(OutOfService::Deposed));
                }
                compared.keys().for_each(|alias| record.set_out_of_service(alias, None));
                record.inherited = position.clone();
                promote(record, &alias);
            }
        };
        self.env
            .edit(&record_it)
            .await
            .context("see `shardgate status` for who is the primary now")?;
        self.open(&replicas).await.ok();
        Ok(alias)
    }
}
