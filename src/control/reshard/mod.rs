//! The commands that create, cancel and complete a workflow.

pub mod cutover;
pub mod runner;
mod switch;
mod vdiff;

use std::collections::BTreeSet;

use anyhow::{Context, Error, Result, bail, ensure};
use tokio::time::{Instant, sleep};

use self::runner::{PATIENCE, WorkflowHandle};
use crate::advice::{self, Verdict};
use crate::control::arguments::{CancelReshard, CompleteReshard, CreateReshard, NamedWorkflow};
use crate::control::commands::keyspaces;
use crate::control::{Controller, INTERVAL};
use crate::routing::range::ShardName;
use crate::schema::enforcement;
use crate::topology::features::Feature;
use crate::topology::names::{TabletType, is_plain};
use crate::topology::workflow::{REVERSE, Stage, Workflow};
use crate::workflow::schema;
use crate::workflow::traffic::{self, Order, list};

impl Controller {
    pub async fn create_reshard(
        &self,
        CreateReshard { workflow: asked, source_shards, target_shards, dry_run, strict }: CreateReshard,
    ) -> Result<String> {
        let NamedWorkflow { keyspace, workflow: name } = &asked;
        ensure!(
            is_plain(name) && !name.ends_with(REVERSE),
            "`{name}` cannot name a workflow: use up to 64 letters, digits, `_` and `-`, and do not end it in {REVERSE}"
        );
        let (snapshot, context) = (self.term.snapshot(), self.workflow_context(keyspace));
        let record = snapshot.keyspace(keyspace)?;
        ensure!(record.vschema.sharded, "`{keyspace}` is unsharded; apply a sharded VSchema first");
        self.check_managed(keyspace)?;
        ensure!(!record.workflows.contains_key(name), "workflow `{name}` exists already");
        let find = |asked: &[ShardName], serves: bool| -> Result<Vec<ShardName>> {
            let mut found = BTreeSet::new();
            for shard in asked {
                let known = record.shards.keys().find(|known| known.same_range(shard));
                let known = known.with_context(|| {
                    format!("there is no shard {}; see `shardgate shard add`", context.id(shard))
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
        let mut workflow = Workflow {
            id: rand::random(),
            sources,
            targets,
            stage: Stage::Creating,
            exceptions: BTreeSet::new(),
            last_switch: None,
            provisions: Default::default(),
            unknown: Default::default(),
        };

        let Verdict { provisions, mut obstacles, warnings, inventory } =
            advice::check_workflow(&context, &workflow).await?;
        obstacles.extend(schema::obstacles(&context, &workflow, &inventory).await?);
        if !(provisions.is_empty() || self.term.all_gates_know(Feature::Provisions)) {
            obstacles.push("a gate of an older release is running, which cannot move cascades, triggers, events or tables without a key; upgrade it".into());
        }
        workflow.provisions = provisions;
        let warnings =
            schema::warn_of_other_databases(&context, &workflow.sources).await? + &warnings;
        ensure!(obstacles.is_empty(), "{}{warnings}", obstacles.join("\nerror: "));
        schema::check(&context, &workflow).await?;
        ensure!(!strict || warnings.is_empty(), "refused under --strict{warnings}");
        if dry_run {
            return Ok(format!("nothing is changed; the workflow can be created{warnings}"));
        }
        let runner = self.runners.entry(workflow.id).or_default().clone();
        let _turn = runner.turn.lock().await;
        let model = self.directory.model(keyspace)?;
        let takes_keys_over =
            !model.spread && enforcement::obstacle_of_gates(&self.directory).is_none();
        self.term
            .edit_keyspace(keyspace, |record| {
                if takes_keys_over {
                    enforcement::take_over(record, &model);
                }
                Ok(record.workflows.insert(name.clone(), workflow.clone()))
            })
            .await?;
        self.directory.follow_topology();
        let named = self.named(&asked)?;
        if let Err(error) = self.advance(&named).await {
            self.undo(&named, true).await?;
            return Err(error);
        }
        Ok(done + &warnings)
    }

    /// Returns warnings.
    async fn undo(&self, named: &WorkflowHandle, drops_data: bool) -> Result<String> {
        let order =
            Order { to_targets: false, kinds: &TabletType::SERVING, cells: &[], force: true };
        Ok(named.await_journal().await + &named.end(&named.decide(&order)?, drops_data).await?)
    }

    pub async fn cancel_reshard(
        &self,
        CancelReshard { workflow, keep_data }: CancelReshard,
    ) -> Result<String> {
        let (named, _turn) = self.take_turn(&workflow).await?;
        ensure!(
            !named.is_switched(),
            "writes have moved to the targets; run `reshard complete`, or `reshard reverse-traffic` first"
        );
        let (warnings, targets) =
            (self.undo(&named, !keep_data).await?, list(&named.workflow.targets));
        let fate = if keep_data { "stay" } else { "are dropped" };
        Ok(format!("cancelled workflow {}; the tables on {targets} {fate}{warnings}", named.name))
    }

    pub async fn complete_reshard(
        &self,
        CompleteReshard { workflow, keep_sources }: CompleteReshard,
    ) -> Result<String> {
        let (named, _turn) = self.take_turn(&workflow).await?;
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
            named.workflow.sources.iter().map(|shard| named.context.id(shard)).collect();
        let is_read = || {
            self.engine
                .status()
                .iter()
                .any(|stream| sources.iter().any(|id| stream.shards.contains_key(id)))
        };
        while !keep_sources && is_read() && Instant::now() < deadline {
            sleep(INTERVAL / 20).await;
        }
        for id in sources.iter().filter(|_| !keep_sources) {
            self.check_decides_nothing(id).await?;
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
