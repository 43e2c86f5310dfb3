//! Creates a reshard.

use std::collections::BTreeSet;

use anyhow::{Context, Error, Result, bail, ensure};

use crate::advice::{self, Verdict};
use crate::control::Controller;
use crate::control::arguments::{CreateReshard, NamedWorkflow};
use crate::routing::range::ShardName;
use crate::schema::enforcement;
use crate::topology::features::Feature;
use crate::topology::names::TabletType;
use crate::topology::workflow::Workflow;
use crate::workflow::other_databases::warn_of_other_databases;
use crate::workflow::schema;
use crate::workflow::traffic::{self, list};

impl Controller {
    pub async fn create_reshard(
        &self,
        CreateReshard { workflow: asked, source_shards, target_shards, checks }: CreateReshard,
    ) -> Result<String> {
        let NamedWorkflow { keyspace, workflow: name } = &asked;
        self.check_workflow_name(&asked)?;
        let (snapshot, context) = (self.term.snapshot(), self.workflow_context(keyspace));
        let record = snapshot.keyspace(keyspace)?;
        ensure!(record.vschema.sharded, "`{keyspace}` is unsharded; apply a sharded VSchema first");
        self.check_managed(keyspace)?;
        let other = snapshot
            .table_workflows()
            .find(|(_, own, work)| work.involves(keyspace) && !own.is_spent());
        other.map_or(Ok(()), |(name, own, _)| Err(Error::msg(own.refusal(name, "a reshard"))))?;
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
        let mut workflow = Workflow::new(rand::random(), sources, targets);

        let Verdict { provisions, mut obstacles, warnings, inventory } =
            advice::check_workflow(&context, &workflow).await?;
        obstacles.extend(schema::obstacles(&context, &workflow, &inventory).await?);
        if !(provisions.is_empty() || self.term.all_gates_know(Feature::Provisions)) {
            obstacles.push("a gate of an older release is running, which cannot move cascades, triggers, events or tables without a key; upgrade it".into());
        }
        workflow.provisions = provisions;
        let warnings = warn_of_other_databases(&context, &workflow.sources).await? + &warnings;
        if obstacles.is_empty() {
            schema::check(&context, &workflow).await?;
        }
        if let Some(answer) = checks.judge(&obstacles, &warnings)? {
            return Ok(answer);
        }
        let model = self.directory.model(keyspace)?;
        let takes_keys_over =
            !model.spread && enforcement::obstacle_of_gates(&self.directory).is_none();
        self.create_workflow(&asked, workflow, |record| {
            if takes_keys_over {
                enforcement::take_over(record, &model);
            }
        })
        .await?;
        Ok(done + &warnings)
    }
}
