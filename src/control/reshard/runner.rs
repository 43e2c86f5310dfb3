//! The task that makes whatever a workflow's record says come true, under this controller or the next.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::{sleep, timeout};

use crate::control::arguments::NamedWorkflow;
use crate::control::{Controller, INTERVAL};
use crate::fault;
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::task::{FailureLog, log_failure};
use crate::topology::records::KeyspaceRecord;
use crate::topology::workflow::{Provisions, REVERSE, Stage, Workflow};
use crate::vstream::journal::Journal;
use crate::workflow::flow::{Flow, Leg};
use crate::workflow::programs::Programs;
use crate::workflow::progress::{self, Meter, Progress};
use crate::workflow::traffic::{self, Decision, Order};
use crate::workflow::{WorkflowContext, schema};

/// How long a command waits for a workflow to start, and for this gate's streams to leave its sources.
pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Runner {
    /// Held by whoever changes the workflow's record or holds its flow still.
    pub turn: Arc<Mutex<()>>,
    flow: watch::Sender<Option<Arc<Flow>>>,
}

impl Runner {
    /// Whether the targets have a copy of every table.
    pub fn has_copied(&self) -> bool {
        let has_copied = |leg: &Leg| leg.state.borrow().has(&GtidSet::default());
        self.flow.borrow().as_ref().is_some_and(|flow| flow.legs.iter().all(|leg| has_copied(leg)))
    }
}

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

    pub async fn flow(&self) -> Result<Arc<Flow>> {
        let (mut flows, name) = (self.runner.flow.subscribe(), self.workflow.flow());
        let started = flows.wait_for(|flow| flow.as_ref().is_some_and(|flow| flow.name == name));
        let flow = timeout(PATIENCE, started).await.ok().and_then(|flow| flow.ok()?.clone());
        flow.context("the workflow has not started; see `shardgate reshard status`")
    }

    /// Returns when this flow is the workflow's no longer.
    pub async fn outlive(&self, flow: &Flow) {
        let is_over =
            |now: &Option<Arc<Flow>>| now.as_ref().is_none_or(|now| now.name != flow.name);
        self.runner.flow.subscribe().wait_for(is_over).await.ok();
    }

    pub fn decide(&self, order: &Order<'_>) -> Result<Decision> {
        let (snapshot, mut tablets) = (self.context.term.snapshot(), Vec::new());
        for shard in self.workflow.shards() {
            let record = snapshot
                .shards
                .get(&self.context.id(shard))
                .context("a shard of the workflow is gone")?;
            tablets.extend(
                record
                    .tablets
                    .keys()
                    .map(|alias| (shard.clone(), record.type_of(alias), alias.cell.clone())),
            );
        }
        traffic::decide(&self.record, &self.workflow, &tablets, order).map_err(Error::msg)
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

    pub fn programs(&self) -> Programs<'_> {
        Programs { context: &self.context, provisions: &self.workflow.provisions }
    }

    /// The shards that take the writes.
    fn serving(&self) -> &[ShardName] {
        self.workflow.sides(!self.is_switched()).0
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
    pub async fn settle(&self) -> Result<()> {
        if !self.workflow.provisions.is_unsettled {
            return Ok(());
        }
        ensure!(self.workflow.stage == Stage::Running, "the switch has not ended");
        self.programs().settle(self.serving()).await?;
        self.edit(|_, workflow| {
            workflow.provisions.is_unsettled = false;
            Ok(())
        })
        .await
    }

    /// Waits briefly for the last switch's journal, without which streams cannot follow it.
    pub async fn await_journal(&self) -> String {
        let written = async {
            for leg in &self.flow().await?.legs {
                leg.wait(PATIENCE, |state| !state.checkpoints.is_empty()).await?;
            }
            anyhow::Ok(())
        };
        if self.workflow.last_switch.is_some()
            && let Err(error) = written.await
        {
            return format!(
                "\nwarning: streams that read the old shards may never follow the switch: {error:#}"
            );
        }
        String::new()
    }

    /// Removes the workflow, and clears the side that serves nothing. Returns warnings.
    pub async fn end(&self, decision: &Decision, drops_data: bool) -> Result<String> {
        self.settle().await?;
        let (keyspace, id) = (self.context.keyspace.clone(), self.record.switches + 1);
        self.edit(|record, workflow| {
            decision.apply(record, workflow);
            record.cutovers.retain(|shard, _| !workflow.shards().any(|own| own == shard));
            record.workflows.remove(&self.name);
            record.switches += 1;
            Ok(())
        })
        .await?;
        self.runner.flow.send_replace(None);
        let key = progress::key(&keyspace, &self.name);
        log_failure(
            "publish a workflow's end",
            self.context.term.publish::<Progress>(&key, None).await,
        );
        if drops_data && !decision.reads.is_empty() {
            // Other gates' reads are on their way back.
            sleep(INTERVAL).await;
        }
        let notice = Journal {
            format: Journal::FORMAT,
            id,
            keyspace,
            workflow: self.name.clone(),
            sources: Vec::new(),
            targets: Vec::new(),
        };
        let mut warnings = String::new();
        for shard in self.workflow.sides(self.is_switched()).0 {
            if let Err(error) = schema::clear(&self.context, shard, &notice, drops_data).await {
                warnings += &format!("\nwarning: shard {shard} is not cleared ({error:#})");
            }
        }
        Ok(warnings)
    }
}

impl Controller {
    pub fn workflow_context(&self, keyspace: &str) -> WorkflowContext {
        WorkflowContext {
            engine: self.engine.clone(),
            term: self.term.clone(),
            keyspace: keyspace.into(),
        }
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
            let flow = running.filter(|flow| flow.name == name).or_else(|| {
                let start = || {
                    Flow::start(
                        named.context.clone(),
                        &named.name,
                        &named.workflow,
                        named.is_switched(),
                    )
                };
                (named.workflow.stage != Stage::Creating).then(start)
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

    /// Takes up what a command has left unfinished.
    pub async fn advance(&self, named: &WorkflowHandle) -> Result<()> {
        let WorkflowHandle { record, workflow, .. } = named;
        if workflow.stage == Stage::Creating {
            if workflow.provisions.logs_cascades {
                self.await_logged_cascades(&named.context.keyspace).await?;
            }
            schema::set_up(&named.context, workflow).await?;
        } else if workflow.stage == Stage::Running
            && !workflow.shards().any(|shard| record.cutovers.contains_key(shard))
        {
            return named.settle().await;
        }
        // A pass that is in doubt about the switch would fence a primary under the released requests.
        let mut locked = Vec::new();
        for shard in workflow.shards().filter(|_| workflow.stage == Stage::Switching) {
            locked.push(self.lock_shard(&named.context.id(shard)).await);
        }
        named.release().await
    }
}
