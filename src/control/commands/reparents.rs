//! The commands that change a shard's primary.

use anyhow::{Context, Result, ensure};

use crate::control::announce;
use crate::control::arguments::{EmergencyReparent, PlannedReparent};
use crate::control::shard::decide::Goal;
use crate::control::shard::emergency::Orders;
use crate::control::shard::reconciler::ShardEnv;
use crate::control::{Controller, INTERVAL};
use crate::health::probe::Observation;
use crate::health::shard::TabletHealth;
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
            tablet.tablet_type == TabletType::Replica,
            "{alias} is {}; only a replica can become primary",
            tablet.tablet_type
        );
        tablet.verdict.clone().with_context(|| format!("{alias} is unhealthy"))?;
        ensure!(
            !tablet.seen.as_ref().is_some_and(Observation::is_delayed),
            "{alias} has a SOURCE_DELAY, so it never becomes the primary"
        );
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

impl Controller {
    pub async fn reparent_planned(
        &self,
        PlannedReparent { shard: id, to }: PlannedReparent,
    ) -> Result<String> {
        let shard = self.live_shard(&id)?;
        self.check_managed(&id.keyspace)?;
        if shard.is_outdated() {
            // The replicas' lags are known once they have been probed after their primary.
            shard.probe_now().await;
            tokio::time::sleep(crate::health::PROBE_INTERVAL * 2).await;
        }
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
        let orders = Orders {
            wanted: command.to.as_ref(),
            ignored: &command.ignore_replicas,
            limit: command.wait_replicas_timeout,
        };
        let everyone = work.reconciler.env.goal()?.record.tablets.into_keys().collect();
        let successor = work.reconciler.take_over(&orders, everyone).await;
        let winner =
            work.reconciler.conclude(successor).await.with_context(|| format!("shard {id}"))?;
        work.reconciler.no_failover = None;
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
}
