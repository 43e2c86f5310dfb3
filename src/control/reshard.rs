//! A workflow's life: the commands that create and end it, and the task that makes whatever its
//! record says come true, under this controller or the next.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use super::arguments::{CancelReshard, CompleteReshard, CreateReshard, NamedWorkflow};
use super::{Controller, INTERVAL, fault, keyspaces};
use crate::routing::range::ShardName;
use crate::topology::names::{TabletType, is_plain};
use crate::topology::records::KeyspaceRecord;
use crate::topology::workflow::{REVERSE, Stage, Workflow};
use crate::vstream::journal::Journal;
use crate::workflow::flow::Flow;
use crate::workflow::progress::{self, Meter, Progress};
use crate::workflow::traffic::{self, Decision, Order, list};
use crate::workflow::{Site, schema};

/// How long a command waits for a workflow to start, and for streams to leave its sources.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Runner {
    /// Held by whoever changes the workflow's record or holds its flow still.
    pub turn: Mutex<()>,
    flow: watch::Sender<Option<Arc<Flow>>>,
}

/// A workflow as a command named it, and as it was then.
pub struct Named {
    pub site: Site,
    /// Without the ending of its reverse.
    pub name: String,
    pub is_reverse: bool,
    pub record: KeyspaceRecord,
    pub workflow: Workflow,
    pub runner: Arc<Runner>,
}

impl Named {
    pub fn asked(&self) -> NamedWorkflow {
        NamedWorkflow { keyspace: self.site.keyspace.clone(), workflow: self.name.clone() }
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
        let (snapshot, mut tablets) = (self.site.term.snapshot(), Vec::new());
        for shard in self.workflow.shards() {
            let record = snapshot
                .shards
                .get(&self.site.id(shard))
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
        self.site.term.edit_keyspace(&self.site.keyspace, edit).await?;
        self.site.engine.directory.follow_topology();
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

    /// Waits briefly for the last switch's journal, without which streams cannot follow it.
    async fn await_journal(&self) -> String {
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
    async fn end(&self, decision: &Decision, drops_data: bool) -> Result<String> {
        let (keyspace, id) = (self.site.keyspace.clone(), self.record.switches + 1);
        self.edit(|record, workflow| {
            decision.apply(record, workflow);
            record.cutovers.retain(|shard, _| !workflow.shards().any(|own| own == shard));
            record.workflows.remove(&self.name);
            record.switches += 1;
            Ok(())
        })
        .await?;
        self.runner.flow.send_replace(None);
        self.site.term.publish::<Progress>(&progress::key(&keyspace, &self.name), None).await.ok();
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
            if let Err(error) = schema::clear(&self.site, shard, &notice, drops_data).await {
                warnings += &format!("\nwarning: shard {shard} is not cleared ({error:#})");
            }
        }
        Ok(warnings)
    }
}

impl Controller {
    pub(super) fn workflow_site(&self, keyspace: &str) -> Site {
        Site { engine: self.engine.clone(), term: self.term.clone(), keyspace: keyspace.into() }
    }

    pub(super) fn named(
        &self,
        NamedWorkflow { keyspace, workflow: asked }: &NamedWorkflow,
    ) -> Result<Named> {
        let snapshot = self.term.snapshot();
        let record = snapshot
            .keyspaces
            .get(keyspace)
            .with_context(|| format!("there is no keyspace `{keyspace}`"))?;
        let name = asked.strip_suffix(REVERSE).unwrap_or(asked);
        let workflow = record
            .workflows
            .get(name)
            .filter(|workflow| name == asked || workflow.last_switch.is_some());
        let workflow =
            workflow.with_context(|| format!("keyspace `{keyspace}` has no workflow `{asked}`"))?;
        Ok(Named {
            site: self.workflow_site(keyspace),
            name: name.into(),
            is_reverse: name != asked,
            record: record.clone(),
            workflow: workflow.clone(),
            runner: self.runners.entry(workflow.id).or_default().clone(),
        })
    }

    /// Runs for as long as the workflow exists.
    pub(super) async fn supervise(self: Arc<Self>, asked: NamedWorkflow) {
        let (mut changes, mut meter) = (self.term.subscribe(), Meter::default());
        while let Ok(Named { runner, .. }) = self.named(&asked) {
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
                        named.site.clone(),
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
            self.term.publish(&key, Some(Progress { failure, ..progress })).await.ok();
            timeout(INTERVAL / 4, changes.changed()).await.ok();
        }
    }

    /// Takes up what a command has left unfinished.
    async fn advance(&self, named: &Named) -> Result<()> {
        let Named { record, workflow, .. } = named;
        if workflow.stage == Stage::Creating {
            schema::set_up(&named.site, workflow).await?;
        } else if workflow.stage == Stage::Running
            && !workflow.shards().any(|shard| record.cutovers.contains_key(shard))
        {
            return Ok(());
        }
        named.release().await
    }

    pub(super) async fn create_reshard(
        &self,
        CreateReshard { workflow: asked, source_shards, target_shards }: CreateReshard,
    ) -> Result<String> {
        let NamedWorkflow { keyspace, workflow: name } = &asked;
        ensure!(
            is_plain(name, 64) && !name.ends_with(REVERSE),
            "`{name}` cannot name a workflow: use up to 64 letters, digits, `_` and `-`, and do not end it in {REVERSE}"
        );
        let (snapshot, site) = (self.term.snapshot(), self.workflow_site(keyspace));
        let record = snapshot
            .keyspaces
            .get(keyspace)
            .with_context(|| format!("there is no keyspace `{keyspace}`"))?;
        ensure!(record.vschema.sharded, "`{keyspace}` is unsharded; apply a sharded VSchema first");
        self.check_managed(keyspace)?;
        ensure!(!record.workflows.contains_key(name), "workflow `{name}` exists already");
        let find = |asked: &[ShardName], serves: bool| -> Result<Vec<ShardName>> {
            let mut found = BTreeSet::new();
            for shard in asked {
                let known = record.shards.keys().find(|known| known.same_range(shard));
                let known = known.with_context(|| {
                    format!("there is no shard {}; see `shardgate shard add`", site.id(shard))
                })?;
                if let Some((other, _)) = record.workflow_on(known) {
                    bail!("shard {known} is part of workflow `{other}`");
                }
                let role = if serves {
                    "a source must serve traffic"
                } else {
                    "a target must serve no traffic"
                };
                ensure!(
                    record.serves(known, TabletType::Primary) == serves,
                    "shard {known}: {role}"
                );
                found.insert(known.clone());
            }
            ensure!(!found.is_empty(), "a workflow needs source shards and target shards");
            Ok(found.into_iter().collect())
        };
        let (sources, targets) = (find(&source_shards, true)?, find(&target_shards, false)?);
        traffic::check_cover(record, &sources, &targets).map_err(Error::msg)?;
        let done = format!(
            "created workflow {name}: it copies {} into {}",
            list(&sources),
            list(&targets)
        );
        let workflow = Workflow {
            id: rand::random(),
            sources,
            targets,
            stage: Stage::Creating,
            exceptions: BTreeSet::new(),
            last_switch: None,
        };

        schema::check(&site, &workflow).await?;
        let runner = self.runners.entry(workflow.id).or_default().clone();
        let _turn = runner.turn.lock().await;
        self.term
            .edit_keyspace(keyspace, |record| {
                Ok(record.workflows.insert(name.clone(), workflow.clone()))
            })
            .await?;
        self.directory.follow_topology();
        let named = self.named(&asked)?;
        if let Err(error) = self.advance(&named).await {
            self.undo(&named, true).await?;
            return Err(error);
        }
        Ok(done)
    }

    /// Returns warnings.
    async fn undo(&self, named: &Named, drops_data: bool) -> Result<String> {
        let order =
            Order { to_targets: false, kinds: &TabletType::SERVING, cells: &[], force: true };
        Ok(named.await_journal().await + &named.end(&named.decide(&order)?, drops_data).await?)
    }

    pub(super) async fn cancel_reshard(
        &self,
        CancelReshard { workflow, keep_data }: CancelReshard,
    ) -> Result<String> {
        let runner = self.named(&workflow)?.runner;
        let _turn = runner.turn.lock().await;
        let named = self.named(&workflow)?;
        ensure!(
            !named.is_switched(),
            "writes have moved to the targets; run `reshard complete`, or `reshard reverse-traffic` first"
        );
        let (warnings, targets) =
            (self.undo(&named, !keep_data).await?, list(&named.workflow.targets));
        let fate = if keep_data { "stay" } else { "are dropped" };
        Ok(format!("cancelled workflow {}; the tables on {targets} {fate}{warnings}", named.name))
    }

    pub(super) async fn complete_reshard(
        &self,
        CompleteReshard { workflow, keep_sources }: CompleteReshard,
    ) -> Result<String> {
        let runner = self.named(&workflow)?.runner;
        let _turn = runner.turn.lock().await;
        let named = self.named(&workflow)?;
        ensure!(
            !named.is_reverse,
            "complete takes the name `{}`; to go back, use reverse-traffic and cancel",
            named.name
        );
        ensure!(
            named.is_switched(),
            "writes are still on the sources; run `shardgate reshard switch-traffic` first"
        );
        let decision = named.decide(&Order {
            to_targets: true,
            kinds: &[TabletType::Primary],
            cells: &[],
            force: false,
        })?;
        ensure!(
            decision.stragglers.is_empty(),
            "{} are still on the sources; run `shardgate reshard switch-traffic` first",
            decision.stragglers.join(" and ")
        );
        let (mut warnings, deadline) = (named.await_journal().await, Instant::now() + PATIENCE);
        let sources: Vec<_> =
            named.workflow.sources.iter().map(|shard| named.site.id(shard)).collect();
        let is_read = || {
            self.engine
                .status()
                .iter()
                .any(|stream| sources.iter().any(|id| stream.shards.contains_key(id)))
        };
        while !keep_sources && is_read() && Instant::now() < deadline {
            sleep(INTERVAL / 20).await;
        }
        warnings += &named.end(&decision, false).await?;
        for id in sources.iter().filter(|_| !keep_sources) {
            keyspaces::remove_shard(&self.term, id).await?;
        }
        let fate =
            if keep_sources { "still listed, serving nothing" } else { "out of the topology" };
        Ok(format!(
            "completed workflow {}; retired {}: {fate}, with no data deleted{warnings}",
            named.name,
            list(&named.workflow.sources)
        ))
    }
}
