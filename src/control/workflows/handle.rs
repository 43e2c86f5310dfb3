//! A workflow in the controller's hands: its record, its sides and its programs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use tokio::time::timeout;

use super::cutover::Fence;
use super::runner::{PATIENCE, Runner};
use super::table_fence::TableFence;
use crate::control::arguments::NamedWorkflow;
use crate::fault;
use crate::routing::range::ShardName;
use crate::topology::ShardId;
use crate::topology::names::Epoch;
use crate::topology::records::KeyspaceRecord;
use crate::topology::table_work::Side;
use crate::topology::workflow::{Kind, Provisions, Stage, Workflow};
use crate::workflow::WorkflowContext;
use crate::workflow::programs::Programs;
use crate::workflow::replicator_set::ReplicatorSet;
use crate::workflow::tables::server::TableServer;
use crate::workflow::tables::steps::Place;
use crate::workflow::traffic::{self, Decision, Order, Servers, list};

/// A workflow as a command named it, and as it was then.
pub struct WorkflowHandle {
    pub context: WorkflowContext,
    /// Without the ending of its reverse.
    pub name: String,
    pub is_reverse: bool,
    pub record: KeyspaceRecord,
    pub workflow: Workflow,
    pub runner: Arc<Runner>,
}

impl WorkflowHandle {
    pub fn asked(&self) -> NamedWorkflow {
        NamedWorkflow { keyspace: self.context.keyspace.clone(), workflow: self.name.clone() }
    }

    pub fn is_switched(&self) -> bool {
        self.record.is_switched(&self.workflow)
    }

    /// Whether rows are to flow now.
    pub(super) fn has_flow(&self) -> bool {
        let Workflow { stage, tables, provisions, .. } = &self.workflow;
        match tables {
            None => *stage != Stage::Creating,
            // A switch must have put the side that it has left in its standby.
            Some(work) => {
                let is_parked = !(provisions.is_unsettled && work.kind == Kind::MoveTables);
                *stage == Stage::Running && is_parked && !self.workflow.is_spent()
            }
        }
    }

    pub async fn flow(&self) -> Result<Arc<ReplicatorSet>> {
        let (mut flows, name) = (self.runner.flow.subscribe(), self.workflow.flow());
        let started =
            flows.wait_for(|flow| flow.as_ref().is_some_and(|flow| flow.course.name == name));
        let flow = timeout(PATIENCE, started).await.ok().and_then(|flow| flow.ok()?.clone());
        flow.context("the workflow has not started; see `shardgate status`")
    }

    /// Returns when this flow is the workflow's no longer.
    pub async fn outlive(&self, flow: &ReplicatorSet) {
        let is_over = |now: &Option<Arc<ReplicatorSet>>| {
            now.as_ref().is_none_or(|now| now.course.name != flow.course.name)
        };
        self.runner.flow.subscribe().wait_for(is_over).await.ok();
    }

    /// The side that takes the writes.
    pub fn live(&self) -> Side {
        if self.is_switched() { Side::New } else { Side::Old }
    }

    /// That of a side's keyspace.
    pub fn context_of(&self, side: Side) -> WorkflowContext {
        let work = self.workflow.tables.as_ref();
        work.map_or_else(
            || self.context.clone(),
            |work| self.context.of_keyspace(&work.side(side).keyspace),
        )
    }

    /// A side, for people to read.
    pub fn describe(&self, side: Side) -> String {
        match (self.workflow.kind(), side) {
            (Kind::Reshard, _) => list(self.workflow.shards_of(side)),
            (Kind::MoveTables, _) => format!("keyspace {}", self.context_of(side).keyspace),
            (_, Side::Old) => "the old tables".into(),
            (_, Side::New) => "the new tables".into(),
        }
    }

    /// The shards whose tablets a side has.
    pub fn owners(&self, side: Side) -> Vec<ShardId> {
        let (snapshot, context) = (self.context.term.snapshot(), self.context_of(side));
        self.workflow
            .shards_of(side)
            .iter()
            .map(|shard| snapshot.owner(&context.keyspace, shard))
            .collect()
    }

    fn servers(&self, side: Side) -> Result<Servers> {
        let (snapshot, mut shards) = (self.context.term.snapshot(), Vec::new());
        for id in self.owners(side) {
            let record = snapshot.shards.get(&id).context("a shard of the workflow is gone")?;
            let name =
                if self.workflow.tables.is_some() { id.to_string() } else { id.shard.to_string() };
            shards.push((
                name,
                record
                    .tablets
                    .keys()
                    .map(|alias| (record.type_of(alias), alias.cell.clone()))
                    .collect(),
            ));
        }
        Ok(Servers { name: self.describe(side), shards })
    }

    pub fn decide(&self, order: &Order<'_>) -> Result<Decision> {
        let servers = [self.servers(Side::Old)?, self.servers(Side::New)?];
        traffic::decide(&self.record, &self.workflow, &servers, order).map_err(Error::msg)
    }

    /// Changes the keyspace's record, unless the workflow has ended meanwhile.
    pub async fn edit(
        &self,
        change: impl Fn(&mut KeyspaceRecord, &mut Workflow) -> Result<()>,
    ) -> Result<()> {
        fault::point();
        let edit = |record: &mut KeyspaceRecord| {
            let found = record.workflows.get(&self.name).filter(|now| now.id == self.workflow.id);
            let mut workflow = found.context("the workflow has ended")?.clone();
            change(record, &mut workflow)?;
            record.workflows.entry(self.name.clone()).and_modify(|stored| *stored = workflow);
            Ok(())
        };
        self.context.term.edit_keyspace(&self.context.keyspace, edit).await?;
        self.context.engine.directory.follow_topology();
        Ok(())
    }

    /// Ends a switch: one that has changed routing is thereby finished, and any other undone.
    pub async fn release(&self) -> Result<()> {
        self.edit(|record, workflow| {
            record.cutovers.retain(|shard, _| !workflow.shards().any(|own| own == shard));
            workflow.stage = Stage::Running;
            Ok(())
        })
        .await
    }

    fn epochs(&self) -> Vec<Epoch> {
        let (snapshot, owners) = (self.context.term.snapshot(), self.owners(self.live()));
        owners.iter().filter_map(|id| Some(snapshot.shards.get(id)?.epoch)).collect()
    }

    /// Whether the live side has its names on every shard. A failover without semi-sync can lose them.
    pub async fn has_names(&self) -> Result<bool> {
        let (epochs, live) = (self.epochs(), self.live());
        let was_renamed =
            self.workflow.tables.as_ref().is_some_and(|work| work.holds > 0 && !work.is_instant());
        self.runner.checked.lock().clear();
        for mut server in
            self.table_servers().into_iter().filter(|own| was_renamed && own.has(live))
        {
            server.connect().await?;
            if server.places().await?.get(&live) != Some(&Place::Live) {
                return Ok(false);
            }
        }
        *self.runner.checked.lock() = epochs;
        Ok(true)
    }

    /// The same, but it asks the servers only after a change of their primaries.
    pub(super) async fn keeps_names(&self) -> Result<bool> {
        let is_checked = *self.runner.checked.lock() == self.epochs();
        Ok(is_checked || self.has_names().await?)
    }

    /// Ends any switch of its tables in the record, and gives the live side its names.
    pub(super) async fn reopen(&self) -> Result<()> {
        let goal = self.goal().context("it moves no tables")?;
        TableFence::new(self, self.table_servers(), goal).open(false).await
    }

    /// Those of the side that takes the writes.
    pub fn programs(&self) -> Programs {
        let mut provisions = self.workflow.provisions.clone();
        // The shards of the new side may have the names of the old one's.
        if self.is_switched() && matches!(self.workflow.kind(), Kind::MoveTables | Kind::Rekey) {
            provisions.ran.clear();
        }
        Programs { context: self.context_of(self.live()), provisions }
    }

    /// The shards that take the writes.
    fn serving(&self) -> &[ShardName] {
        self.workflow.shards_of(self.live())
    }

    /// Prepares a switch that may take this long. No request is held yet.
    pub async fn stop_programs(&self, limit: Duration) -> Result<()> {
        let (programs, Provisions { events, privileged, .. }) =
            (self.programs(), &self.workflow.provisions);
        if events.is_empty() && privileged.is_empty() {
            return Ok(());
        }
        programs.await_lull(self.serving(), limit).await?;
        self.edit(|_, workflow| {
            workflow.provisions.is_unsettled = true;
            Ok(())
        })
        .await?;
        let left = programs.stop_events(self.serving()).await?;
        self.edit(|_, workflow| {
            workflow.provisions.events.retain(|name, _| left.contains(name));
            Ok(())
        })
        .await
    }

    /// Turns on what a switch has turned off, once that has ended.
    pub async fn settle_programs(&self) -> Result<()> {
        if !self.workflow.provisions.is_unsettled {
            return Ok(());
        }
        ensure!(self.workflow.stage == Stage::Running, "the switch has not ended");
        let programs = self.programs();
        if programs.provisions.events.is_empty() && programs.provisions.privileged.is_empty() {
            return Ok(());
        }
        programs.settle(self.serving()).await
    }
}
