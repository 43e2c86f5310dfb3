//! A real shard, as the controller sees it during one term.

use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;

use super::decide::Goal;
use super::reconciler::{Change, ShardEnv};
use super::resolver::VERDICT_LIMIT;
use super::server::ControlConnection;
use crate::backend::decisions;
use crate::clock;
use crate::control::Recovery;
use crate::fault;
use crate::health::Monitor;
use crate::health::probe::Mode;
use crate::health::state::TabletState;
use crate::topology::features::Feature;
use crate::topology::live::DRAIN;
use crate::topology::names::{Address, TabletType};
use crate::topology::{ShardId, Snapshot, Topology};
use crate::xa::{TransactionId, Verdict};

#[derive(Clone)]
pub struct LiveShard {
    pub id: ShardId,
    pub term: Arc<Topology>,
    pub monitor: Arc<Monitor>,
    pub recovery: Recovery,
}

/// What a controller with these settings makes of a shard's records.
pub fn goal(
    topology: &Topology,
    snapshot: &Snapshot,
    id: &ShardId,
    recovery: Recovery,
) -> Result<Goal> {
    let (keyspace, record) = snapshot.shard(id)?;
    let now = clock::epoch_seconds();
    let is_paused = record.recovery_paused_until.is_some_and(|until| now < until);
    let serves = keyspace.serves(&id.shard, TabletType::Primary);
    Ok(Goal {
        record: record.clone(),
        durability: keyspace.durability,
        mode: if serves { Mode::Writable } else { Mode::ReadOnly },
        is_switching: keyspace.is_switching(&id.shard),
        recovery: Recovery { enabled: recovery.enabled && !is_paused, ..recovery },
        watch_only: keyspace.watch_only,
        has_reserves: topology.all_gates_know(Feature::ReserveReplicas),
        records_former_primary: topology.all_gates_know(Feature::AutoRebuild),
    })
}

#[async_trait]
impl ShardEnv for LiveShard {
    type Server = ControlConnection;

    fn goal(&self) -> Result<Goal> {
        goal(&self.term, &self.monitor.sync(), &self.id, self.recovery)
    }

    fn health(&self) -> Vec<TabletState> {
        self.monitor.shard(&self.id).map(|shard| shard.states()).unwrap_or_default()
    }

    async fn probe_now(&self) {
        if let Some(shard) = self.monitor.shard(&self.id) {
            shard.probe_now().await;
        }
    }

    fn check_term(&self) -> Result<()> {
        self.term.check_term()
    }

    async fn connect(&self, address: &Address) -> Result<ControlConnection> {
        ControlConnection::connect(&self.term, &self.monitor.backend, address).await
    }

    async fn edit(&self, change: Change<'_>) -> Result<()> {
        fault::point();
        let edit = |record: &mut _| {
            change(record);
            Ok(())
        };
        self.term.edit_shard(&self.id, edit).await?;
        self.monitor.sync();
        Ok(())
    }

    async fn drain(&self, hold: u64) -> bool {
        self.term.wait_for_gates(hold, DRAIN).await
    }

    async fn verdict(&self, transaction: TransactionId) -> Result<Verdict> {
        let snapshot = self.monitor.sync();
        let decider = snapshot.tagged(transaction.decider).and_then(|id| self.monitor.shard(id));
        let primary =
            decider.context("the topology lacks its deciding shard")?.require_primary()?;
        decisions::settle(&self.monitor.backend, (&primary.address, VERDICT_LIMIT), transaction)
            .await
    }
}
