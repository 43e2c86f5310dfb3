//! When a shard's primary is changed, and to which tablet: on command, or because it is lost.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::decide::Goal;
use super::election::Watchdog;
use super::reconciler::ShardEnv;
use crate::control::arguments::{EmergencyReparent, PlannedReparent};
use crate::control::{Controller, INTERVAL};
use crate::health::shard::{Shard, TabletHealth};
use crate::topology::ShardId;
use crate::topology::names::{Durability, TabletAlias, TabletType};
use crate::topology::records::ShardRecord;

/// The healthy replica with the least lag, preferably in the old primary's cell.
fn choose(
    tablets: &[TabletHealth],
    record: &ShardRecord,
    durability: Durability,
    wanted: Option<&TabletAlias>,
) -> Result<TabletHealth> {
    let fitness = |tablet: &TabletHealth| {
        let alias = &tablet.pool.alias;
        ensure!(
            tablet.kind == TabletType::Replica,
            "{alias} is {}; only a replica can become primary",
            tablet.kind
        );
        tablet.verdict.clone().with_context(|| format!("{alias} is unhealthy"))?;
        let mut after = ShardRecord { primary: Some(alias.clone()), ..record.clone() };
        after.tablets.retain(|other, _| {
            tablets.iter().any(|tablet| tablet.pool.alias == *other && tablet.verdict.is_ok())
        });
        ensure!(
            after.can_meet(durability),
            "no healthy replica could acknowledge the writes of {alias} under {durability}"
        );
        Ok(())
    };
    if let Some(alias) = wanted {
        let tablet = tablets
            .iter()
            .find(|tablet| tablet.pool.alias == *alias)
            .with_context(|| format!("the shard has no tablet {alias}"))?;
        return fitness(tablet).map(|()| tablet.clone());
    }
    let is_remote = |tablet: &TabletHealth| {
        record.primary.as_ref().is_some_and(|old| old.cell != tablet.pool.alias.cell)
    };
    let fit = tablets.iter().filter(|tablet| fitness(tablet).is_ok());
    let best = fit
        .min_by_key(|tablet| (tablet.lag.map_or(u64::MAX, |lag| lag.as_secs()), is_remote(tablet)));
    best.cloned()
        .context("the shard has no healthy replica that can take over; see `shardgate status`")
}

/// Whether the gate cannot reach the primary, and no replica that it can reach does either.
pub fn is_lost(tablets: &[TabletHealth]) -> bool {
    let is_down = |tablet: &TabletHealth| {
        tablet.kind == TabletType::Primary && tablet.seen.is_none() && tablet.is_probed()
    };
    let Some(primary) = tablets.iter().find(|tablet| is_down(tablet)) else { return false };
    // Whether each tablet is connected to it. One whose receiver was stopped cannot tell.
    let view = |tablet: &TabletHealth| match &tablet.seen.as_ref()?.replication {
        Some(threads) if threads.source == primary.pool.address => {
            threads.receiving.then_some(threads.connected)
        }
        _ => (tablet.kind != TabletType::Drained).then_some(false),
    };
    tablets.iter().filter_map(view).max() == Some(false)
}

pub fn announce(id: &ShardId, winner: &TabletAlias, kind: &'static str) {
    metrics::counter!("shardgate_reparents_total").increment(1);
    tracing::warn!(shard = %id, primary = %winner, kind, "the shard has a new primary");
}

impl Controller {
    pub async fn reparent_planned(
        &self,
        PlannedReparent { shard: id, to }: PlannedReparent,
    ) -> Result<String> {
        let shard = self.live_shard(&id)?;
        self.check_managed(&id.keyspace)?;
        let mut work = self.lock_shard(&id).await;
        let (tablets, Goal { record, durability, .. }) =
            (shard.tablets(), work.reconciler.env.goal()?);
        if let Some(alias) = to.as_ref().filter(|_| record.primary == to) {
            return Ok(format!("{alias} is the primary of {id} already"));
        }
        ensure!(
            shard.healthy_primary().is_some(),
            "shard {id}: {}; see `shardgate reparent emergency`",
            shard.why_none(TabletType::Primary)
        );
        let new = choose(&tablets, &record, durability, to.as_ref())?;
        let successor = work.reconciler.hand_over(&new.pool.alias).await;
        let winner =
            work.reconciler.conclude(successor).await.with_context(|| format!("shard {id}"))?;
        drop(work);
        announce(&id, &winner, "planned");
        self.report(&id, &winner).await
    }

    pub async fn reparent_in_emergency(&self, command: &EmergencyReparent) -> Result<String> {
        let id = &self.live_shard(&command.shard)?.id.clone();
        self.check_managed(&id.keyspace)?;
        let mut work = self.lock_shard(id).await;
        let everyone = work.reconciler.env.goal()?.record.tablets.into_keys().collect();
        let successor = work.reconciler.take_over(command, everyone).await;
        let winner =
            work.reconciler.conclude(successor).await.with_context(|| format!("shard {id}"))?;
        work.no_failover = None;
        drop(work);
        announce(id, &winner, "emergency");
        self.report(id, &winner).await
    }

    /// Waits until the shard is open, and briefly for its other tablets.
    async fn report(&self, id: &ShardId, winner: &TabletAlias) -> Result<String> {
        let done = format!("{winner} is now the primary of {id}");
        self.settle(id, Some(winner), INTERVAL * 30).await.context(done.clone())?;
        Ok(match self.settle(id, None, INTERVAL * 3).await {
            Ok(()) => done,
            Err(late) => format!("{done}\nwarning: {late}"),
        })
    }

    /// Promotes when the replicas too have lost the primary.
    pub async fn recover(&self, shard: &Shard, watchdog: &mut Watchdog) {
        let mut work = self.lock_shard(&shard.id).await;
        let (Ok(goal), lost) = (work.reconciler.env.goal(), is_lost(&shard.tablets())) else {
            return;
        };
        let has_replica = goal
            .record
            .tablets
            .keys()
            .any(|alias| goal.record.type_of(alias) == TabletType::Replica);
        let obstacle = match () {
            () if !goal.repair => Some("recovery is off or paused"),
            () if goal.durability == Durability::None && !self.recovery.without_semi_sync => {
                Some("under durability none that can lose writes")
            }
            () => None,
        };
        if watchdog.should_promote(Instant::now(), lost && obstacle.is_none()) {
            let (shard, asked) = (shard.id.clone(), work.reconciler.answering(&goal));
            let command = EmergencyReparent {
                shard,
                to: None,
                ignore_replicas: Vec::new(),
                wait_replicas_timeout: None,
            };
            let successor = work.reconciler.take_over(&command, asked).await;
            work.no_failover = match work.reconciler.conclude(successor).await {
                Ok(winner) => {
                    watchdog.handle_promotion(Instant::now());
                    announce(&command.shard, &winner, "automatic");
                    None
                }
                Err(error) => {
                    tracing::error!(shard = %command.shard, error = format!("{error:#}"), "cannot replace a lost primary");
                    Some(format!("not replaced: {}", error.root_cause()))
                }
            };
        } else if !(lost && has_replica) {
            work.no_failover = None;
        } else if let Some(why) =
            obstacle.or(watchdog.has_given_up().then_some("the shard keeps failing"))
        {
            work.no_failover =
                Some(format!("not replaced, since {why}; see `shardgate reparent emergency`"));
        }
    }
}
