//! The task that makes whatever a workflow's record says come true, under this controller or the next.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::timeout;

use super::handle::WorkflowHandle;
use super::table_fence::TableFence;
use crate::control::ShardWork;
use crate::control::arguments::NamedWorkflow;
use crate::control::{Controller, INTERVAL};
use crate::task::FailureLog;
use crate::topology::ShardId;
use crate::topology::names::Epoch;
use crate::topology::table_work::Side;
use crate::topology::workflow::{Kind, REVERSE, Stage};
use crate::workflow::progress::{self, Meter, Progress};
use crate::workflow::replicator_set::ReplicatorSet;
use crate::workflow::{WorkflowContext, schema, tables};

/// How long a command waits for a workflow to start, and for this gate's streams to leave its sources.
pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Runner {
    /// Held by whoever changes the workflow's record or holds its flow still.
    pub turn: Arc<Mutex<()>>,
    pub flow: watch::Sender<Option<Arc<ReplicatorSet>>>,
    /// The epochs of the live side's shards when their tables were last seen under their names.
    pub(super) checked: parking_lot::Mutex<Vec<Epoch>>,
}

impl Runner {
    /// Whether the targets have a copy of every table.
    pub fn has_copied(&self) -> bool {
        self.flow.borrow().as_ref().is_some_and(|flow| flow.has_copied())
    }
}

impl Controller {
    pub fn workflow_context(&self, keyspace: &str) -> WorkflowContext {
        WorkflowContext::new(self.engine.clone(), self.term.clone(), keyspace)
    }

    pub fn named(
        &self,
        NamedWorkflow { keyspace, workflow: asked }: &NamedWorkflow,
    ) -> Result<WorkflowHandle> {
        let snapshot = self.term.snapshot();
        let record = snapshot.keyspace(keyspace)?;
        let name = asked.strip_suffix(REVERSE).unwrap_or(asked);
        let workflow = record
            .workflows
            .get(name)
            .filter(|workflow| name == asked || workflow.last_switch.is_some());
        let workflow =
            workflow.with_context(|| format!("keyspace `{keyspace}` has no workflow `{asked}`"))?;
        Ok(WorkflowHandle {
            context: self.workflow_context(keyspace),
            name: name.into(),
            is_reverse: name != asked,
            record: record.clone(),
            workflow: workflow.clone(),
            runner: self.runners.entry(workflow.id).or_default().clone(),
        })
    }

    /// Waits until nothing else changes the workflow, and reads it then.
    pub async fn take_turn(
        &self,
        asked: &NamedWorkflow,
    ) -> Result<(WorkflowHandle, OwnedMutexGuard<()>)> {
        let turn = self.named(asked)?.runner.turn.clone().lock_owned().await;
        Ok((self.named(asked)?, turn))
    }

    /// Runs for as long as the workflow exists.
    pub async fn run_workflow(self: Arc<Self>, asked: NamedWorkflow) {
        let (mut changes, mut meter) = (self.term.subscribe(), Meter::default());
        let mut failures = FailureLog::default();
        while let Ok(WorkflowHandle { runner, .. }) = self.named(&asked) {
            let mut failure = None;
            if let Ok(_turn) = runner.turn.try_lock()
                && let Ok(named) = self.named(&asked)
            {
                failure = self.advance(&named).await.err().map(|error| format!("{error:#}"));
            }
            let Ok(named) = self.named(&asked) else { return };
            let (name, running) = (named.workflow.flow(), runner.flow.borrow().clone());
            let is_current = |flow: &Arc<ReplicatorSet>| {
                flow.course.name == name && named.workflow.stage != Stage::Ending
            };
            let flow = running.filter(is_current).or_else(|| {
                let start = || {
                    ReplicatorSet::start(
                        named.context.clone(),
                        &named.name,
                        &named.workflow,
                        named.is_switched(),
                    )
                };
                named.has_flow().then(start)
            });
            let progress = flow
                .as_ref()
                .map_or(Progress { flow: name, ..Progress::default() }, |flow| meter.read(flow));
            runner.flow.send_replace(flow);
            let key = progress::key(&asked.keyspace, &asked.workflow);
            let published = self.term.publish(&key, Some(Progress { failure, ..progress })).await;
            failures.check("publish a workflow's progress", published);
            timeout(INTERVAL / 4, changes.changed()).await.ok();
        }
    }

    /// No reparent or repair runs on these shards until the locks are dropped.
    pub(super) async fn lock_shards(
        &self,
        ids: Vec<ShardId>,
    ) -> Vec<(ShardId, OwnedMutexGuard<ShardWork>)> {
        let mut locked = Vec::new();
        // One order for all keeps two workflows from waiting for each other.
        for id in BTreeSet::from_iter(ids) {
            locked.push((id.clone(), self.lock_shard(&id).await));
        }
        locked
    }

    /// Finishes what a switch that has ended leaves to do.
    pub async fn settle_workflow(&self, named: &WorkflowHandle) -> Result<()> {
        if !named.workflow.provisions.is_unsettled {
            return Ok(());
        }
        named.settle_programs().await?;
        if let Some(goal) = named.goal().filter(|_| named.workflow.kind() == Kind::MoveTables) {
            let _still = self.lock_shards(named.owners(goal.live.other())).await;
            TableFence::new(named, named.table_servers(), goal)
                .arrange(goal, goal.live.other())
                .await?;
        }
        named
            .edit(|_, workflow| {
                workflow.provisions.is_unsettled = false;
                Ok(())
            })
            .await
    }

    /// Takes up what a command has left unfinished.
    pub async fn advance(&self, named: &WorkflowHandle) -> Result<()> {
        let WorkflowHandle { record, workflow, .. } = named;
        let mut _still = Vec::new();
        match (workflow.stage, named.goal()) {
            (Stage::Creating, _) => {
                if workflow.provisions.logs_cascades {
                    self.await_logged_cascades(&named.context_of(Side::Old).keyspace).await?;
                }
                match &workflow.tables {
                    Some(work) => tables::set_up::set_up(&named.context, workflow, work).await?,
                    None => schema::set_up(&named.context, workflow).await?,
                }
            }
            (Stage::Ending, _) => return self.clear_tables(named).await.map(drop),
            (Stage::Running, Some(_)) if !named.keeps_names().await? => {
                _still = self.lock_shards(named.owners(named.live())).await;
                named.reopen().await?;
            }
            (Stage::Running, _)
                if !workflow.shards().any(|shard| record.cutovers.contains_key(shard)) =>
            {
                return self.settle_workflow(named).await;
            }
            (Stage::Running, _) => {}
            (_, Some(goal)) => {
                _still = self.lock_shards(named.owners(goal.live)).await;
                named.reopen().await?;
            }
            // A pass that is in doubt about the switch would fence a primary under the released requests.
            (_, None) => {
                _still = self.lock_shards(Side::BOTH.map(|side| named.owners(side)).concat()).await
            }
        }
        named.release().await
    }
}
