//! The frame of every change of primary, and the planned one.
//! The write of the shard's record is the one step that promotes:
//! before it, the controller's ordinary pass reopens the old primary; after it, that pass opens the
//! new one. So a gate that dies at any point leaves a shard that recovers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::arguments::PlannedReparent;
use super::commands::promote;
use super::decide::Step;
use super::tablet::Tablet;
use super::{Controller, INTERVAL};
use crate::health::probe::Mode;
use crate::health::shard::{Shard, TabletHealth};
use crate::topology::ShardId;
use crate::topology::names::{Durability, TabletAlias, TabletType};
use crate::topology::records::ShardRecord;

/// How long open transactions get to finish. It is well within a held request's patience.
const DRAIN: Duration = Duration::from_secs(3);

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
        tablet
            .verdict
            .clone()
            .map_err(anyhow::Error::msg)
            .with_context(|| format!("{alias} is unhealthy"))?;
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
    pub(super) fn live_shard(&self, id: &ShardId) -> Result<Arc<Shard>> {
        self.directory.monitor.sync();
        self.directory
            .monitor
            .shard(id)
            .with_context(|| format!("there is no shard {id} with tablets of its own"))
    }

    pub(super) fn record(&self, id: &ShardId) -> Result<(ShardRecord, Durability)> {
        let snapshot = self.directory.topology.snapshot();
        let found = snapshot.shards.get(id).zip(snapshot.keyspaces.get(&id.keyspace));
        found
            .map(|(shard, keyspace)| (shard.clone(), keyspace.durability))
            .with_context(|| format!("there is no shard {id}"))
    }

    pub(super) async fn hold_requests(&self, shard: &Shard) -> Result<()> {
        self.directory
            .topology
            .edit_shard(&shard.id, |record| Ok(std::mem::replace(&mut record.reparenting, true)))
            .await?;
        self.directory.monitor.sync();
        Ok(())
    }

    /// Runs `prepare` while no repair does, and records the tablet that it names as the primary.
    pub(super) async fn promote_after(
        &self,
        shard: &Shard,
        prepare: impl Future<Output = Result<TabletAlias>>,
    ) -> Result<TabletAlias> {
        let work = self.lock_shard(&shard.id).await;
        let outcome = prepare.await;
        let finish = |record: &mut ShardRecord| {
            record.reparenting = false;
            outcome.iter().for_each(|winner| promote(record, winner));
            Ok(())
        };
        let recorded = self.directory.topology.edit_shard(&shard.id, finish).await;
        drop(work);
        self.reconcile(&shard.id).await;
        let winner = recorded
            .and(outcome)
            .with_context(|| format!("the primary of {} is unchanged", shard.id))?;
        metrics::counter!("shardgate_reparents_total").increment(1);
        tracing::warn!(shard = %shard.id, primary = %winner, "the shard has a new primary");
        Ok(winner)
    }

    /// As [`Self::promote_after`], for an operator who waits until the shard is open.
    pub(super) async fn change_primary(
        &self,
        shard: &Shard,
        prepare: impl Future<Output = Result<TabletAlias>>,
    ) -> Result<String> {
        let (id, winner) = (&shard.id, self.promote_after(shard, prepare).await?);
        self.settle(id, Some(&winner), INTERVAL * 30).await?;
        let late = self
            .settle(id, None, INTERVAL * 3)
            .await
            .err()
            .map(|error| format!("\nwarning: {error}"));
        Ok(format!("{winner} is now the primary of {id}{}", late.unwrap_or_default()))
    }

    pub(super) async fn reparent_planned(
        &self,
        PlannedReparent { shard: id, to }: PlannedReparent,
    ) -> Result<String> {
        let shard = self.live_shard(&id)?;
        if let Some(alias) =
            to.as_ref().filter(|_| self.record(&id).is_ok_and(|(record, _)| record.primary == to))
        {
            return Ok(format!("{alias} is the primary of {id} already"));
        }
        let prepare = async {
            let (tablets, (record, durability)) = (shard.tablets(), self.record(&id)?);
            let old = tablets
                .iter()
                .find(|tablet| tablet.kind == TabletType::Primary && tablet.verdict.is_ok());
            let old = old.with_context(|| {
                format!(
                    "{}; see `shardgate reparent emergency`",
                    shard.why_none(TabletType::Primary)
                )
            })?;
            let new = choose(&tablets, &record, durability, to.as_ref())?;
            self.hand_over(&shard, old, &new).await.map(|()| new.pool.alias.clone())
        };
        self.change_primary(&shard, prepare).await
    }

    /// Leaves the old primary fenced, and the new one detached with all of its transactions.
    async fn hand_over(&self, shard: &Shard, old: &TabletHealth, new: &TabletHealth) -> Result<()> {
        let (backend, to) = (&self.directory.monitor.backend, &new.pool.alias);
        let mut primary = Tablet::connect(backend, &old.pool.address).await?;
        let mut candidate = Tablet::connect(backend, &new.pool.address).await?;
        let received = candidate.facts().await?.received();
        let position = primary.facts().await?.seen.executed;
        // What it has received from the primary may still be waiting for its commit there.
        let errant =
            received.minus(&position).minus(&received.of_server(&primary.facts().await?.seen.uuid));
        ensure!(errant.is_empty(), "{to} has transactions that the primary lacks ({errant})");
        candidate
            .wait_for(&position, INTERVAL * 30)
            .await
            .with_context(|| format!("{to} does not catch up"))?;

        self.hold_requests(shard).await?;
        let drained = async {
            while old.pool.in_use() > 0 {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        if tokio::time::timeout(DRAIN, drained).await.is_err() {
            old.pool.abandon();
        }
        primary
            .apply(&Step::SetMode(Mode::SuperReadOnly), backend)
            .await
            .context("cannot fence the primary")?;
        // Probes must not take it for open once the hold is lifted.
        shard.probe_now().await;
        let last = primary.facts().await?.seen.executed;
        candidate
            .wait_for(&last, DRAIN)
            .await
            .with_context(|| format!("{to} does not catch up"))?;
        candidate.detach().await
    }
}
