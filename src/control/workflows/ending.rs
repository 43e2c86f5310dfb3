//! Begins and ends a workflow of any kind.

use anyhow::{Result, anyhow, ensure};
use tokio::time::{Instant, sleep};

use super::handle::WorkflowHandle;
use super::runner::PATIENCE;
use crate::control::arguments::{CancelWorkflow, CompleteWorkflow, NamedWorkflow};
use crate::control::commands::keyspaces;
use crate::control::{Controller, INTERVAL};
use crate::task::log_failure;
use crate::topology::names::{TabletType, is_plain};
use crate::topology::records::KeyspaceRecord;
use crate::topology::table_work::Side;
use crate::topology::workflow::{Kind, REVERSE, Stage, Workflow};
use crate::vstream::journal::Journal;
use crate::workflow::progress::{self, Progress};
use crate::workflow::schema;
use crate::workflow::traffic::{Decision, Order};

impl WorkflowHandle {
    /// Fails for a migration, whose statements are the way to steer it.
    pub(super) fn check_is_operators(&self) -> Result<()> {
        let name = &self.name;
        ensure!(
            self.workflow.kind() != Kind::Migration,
            "{name} is a migration; use ALTER VITESS_MIGRATION '{name}' …"
        );
        Ok(())
    }

    /// Waits briefly for the last switch's journal, without which streams cannot follow it.
    async fn await_journal(&self) -> String {
        let written = async {
            for replicator in &self.flow().await?.replicators {
                replicator.wait(PATIENCE, |state| !state.checkpoints.is_empty()).await?;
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

    /// Takes it out of its keyspace's record, in one write with this change.
    pub(super) async fn remove(
        &self,
        change: impl Fn(&mut KeyspaceRecord, &mut Workflow),
    ) -> Result<()> {
        self.edit(|record, workflow| {
            change(record, workflow);
            record.workflows.remove(&self.name);
            Ok(())
        })
        .await?;
        self.runner.flow.send_replace(None);
        let key = progress::key(&self.context.keyspace, &self.name);
        log_failure(
            "publish a workflow's end",
            self.context.term.publish::<Progress>(&key, None).await,
        );
        Ok(())
    }

    /// Removes a reshard, and clears the side that serves nothing. Returns warnings.
    async fn end_reshard(&self, decision: &Decision, drops_data: bool) -> Result<String> {
        self.remove(|record, workflow| {
            decision.apply(record, workflow);
            record.cutovers.retain(|shard, _| !workflow.shards().any(|own| own == shard));
            record.switches += 1;
        })
        .await?;
        await_readers(decision, drops_data).await;
        let notice = Journal::notice(&self.context.keyspace, self.record.switches + 1, &self.name);
        let mut warnings = String::new();
        for shard in self.workflow.shards_of(self.live().other()) {
            if let Err(error) = schema::clear(&self.context, shard, &notice, drops_data).await {
                warnings += &format!("\nwarning: shard {shard} is not cleared ({error:#})");
            }
        }
        Ok(warnings)
    }
}

/// Other gates' reads may be on their way back from what is about to be dropped.
async fn await_readers(decision: &Decision, drops_data: bool) {
    if drops_data && !decision.reads.is_empty() {
        sleep(INTERVAL).await;
    }
}

impl Controller {
    pub(super) fn check_workflow_name(
        &self,
        NamedWorkflow { keyspace, workflow: name }: &NamedWorkflow,
    ) -> Result<()> {
        ensure!(
            is_plain(name) && !name.ends_with(REVERSE),
            "`{name}` cannot name a workflow: use up to 64 letters, digits, `_` and `-`, and do not end it in {REVERSE}"
        );
        let exists = self.term.snapshot().keyspace(keyspace)?.workflows.contains_key(name);
        ensure!(!exists, "workflow `{name}` exists already");
        Ok(())
    }

    /// Stores it in one write with this change, and sets it up. If that fails, nothing is left of it.
    pub(super) async fn create_workflow(
        &self,
        asked: &NamedWorkflow,
        workflow: Workflow,
        change: impl Fn(&mut KeyspaceRecord),
    ) -> Result<()> {
        let runner = self.runners.entry(workflow.id).or_default().clone();
        let _turn = runner.turn.lock().await;
        let insert = |record: &mut KeyspaceRecord| {
            change(record);
            Ok(record.workflows.insert(asked.workflow.clone(), workflow.clone()))
        };
        self.term.edit_keyspace(&asked.keyspace, insert).await?;
        self.directory.follow_topology();
        let named = self.named(asked)?;
        if let Err(error) = self.advance(&named).await {
            let warnings = self.end_workflow(&named, true).await?;
            return Err(if warnings.is_empty() { error } else { anyhow!("{error:#}{warnings}") });
        }
        Ok(())
    }

    /// Ends it with all traffic on the side that takes the writes. Returns warnings.
    pub(super) async fn end_workflow(
        &self,
        named: &WorkflowHandle,
        drops_data: bool,
    ) -> Result<String> {
        let order = Order {
            to_targets: named.is_switched(),
            kinds: &TabletType::SERVING,
            cells: &[],
            force: true,
        };
        let decision = named.decide(&order)?;
        if named.workflow.tables.is_none() {
            let warnings = named.await_journal().await;
            self.settle_workflow(named).await?;
            return Ok(warnings + &named.end_reshard(&decision, drops_data).await?);
        }
        ensure!(
            !named.workflow.holds_tables(),
            "its last switch has not ended; see `shardgate status`"
        );
        ensure!(
            named.has_names().await?,
            "a failover has lost the end of its last switch, which is being made again; try again"
        );
        // The side that is left may be down for good.
        named.settle_programs().await?;
        log_failure(
            "put the tables that were left in their standby",
            self.settle_workflow(named).await,
        );
        named
            .edit(|record, workflow| {
                decision.apply(record, workflow);
                workflow.stage = Stage::Ending;
                workflow.tables.iter_mut().for_each(|work| work.drops_standby = drops_data);
                Ok(())
            })
            .await?;
        named.runner.flow.send_replace(None);
        await_readers(&decision, drops_data).await;
        self.clear_tables(&self.named(&named.asked())?).await
    }

    pub async fn cancel_workflow(
        &self,
        CancelWorkflow { workflow, keep_data }: CancelWorkflow,
    ) -> Result<String> {
        let (named, _turn) = self.take_turn(&workflow).await?;
        named.check_is_operators()?;
        let command = named.workflow.kind().command();
        ensure!(
            !named.is_switched(),
            "writes have moved to the targets; run `{command} complete`, or `{command} reverse-traffic` first"
        );
        let warnings = self.end_workflow(&named, !keep_data).await?;
        let place = match named.workflow.tables {
            Some(_) => format!("in database {}", Side::New.standby_database(named.workflow.id)),
            None => format!("on {}", named.describe(Side::New)),
        };
        let fate = if keep_data { "stay" } else { "are dropped" };
        Ok(format!("cancelled workflow {}; the tables {place} {fate}{warnings}", named.name))
    }

    pub async fn complete_workflow(
        &self,
        CompleteWorkflow { workflow, keep_sources }: CompleteWorkflow,
    ) -> Result<String> {
        let (named, _turn) = self.take_turn(&workflow).await?;
        named.check_is_operators()?;
        let (name, command) = (&named.name, named.workflow.kind().command());
        ensure!(
            !named.is_reverse,
            "complete takes the name `{name}`; to go back, use reverse-traffic and cancel"
        );
        ensure!(
            named.is_switched(),
            "writes are still on the sources; run `shardgate {command} switch-traffic` first"
        );
        let order =
            Order { to_targets: true, kinds: &[TabletType::Primary], cells: &[], force: false };
        let stragglers = named.decide(&order)?.stragglers;
        ensure!(
            stragglers.is_empty(),
            "{} are still on the sources; run `shardgate {command} switch-traffic` first",
            stragglers.join(" and ")
        );
        if named.workflow.tables.is_none() {
            return self.complete_reshard(&named, keep_sources).await;
        }
        // What lies on servers that someone else manages is theirs to drop.
        let keeps = keep_sources || self.is_watch_only(&named.context_of(Side::Old).keyspace);
        let warnings = self.end_workflow(&named, !keeps).await?;
        let fate = match keeps {
            true => format!(
                "stay in database {}, until you drop it",
                Side::Old.standby_database(named.workflow.id)
            ),
            false => "are dropped".into(),
        };
        Ok(format!("completed workflow {name}; the old tables {fate}{warnings}"))
    }

    async fn complete_reshard(
        &self,
        named: &WorkflowHandle,
        keeps_sources: bool,
    ) -> Result<String> {
        let (retired, deadline) = (
            if keeps_sources { Vec::new() } else { named.owners(Side::Old) },
            Instant::now() + PATIENCE,
        );
        let is_read = || {
            self.engine
                .status()
                .iter()
                .any(|stream| retired.iter().any(|id| stream.shards.contains_key(id)))
        };
        while is_read() && Instant::now() < deadline {
            sleep(INTERVAL / 20).await;
        }
        for id in &retired {
            self.check_decides_nothing(id).await?;
        }
        let warnings = self.end_workflow(named, false).await?;
        for id in &retired {
            keyspaces::remove_shard(&self.term, id).await?;
        }
        let fate =
            if keeps_sources { "still listed, serving nothing" } else { "out of the topology" };
        Ok(format!(
            "completed workflow {}; retired {}: {fate}, with no data deleted{warnings}",
            named.name,
            named.describe(Side::Old)
        ))
    }
}
