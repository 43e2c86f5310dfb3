//! Creates a rekey.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::tables::side;
use crate::advice::{self, Asked};
use crate::control::Controller;
use crate::control::arguments::CreateRekey;
use crate::schema::enforcement;
use crate::topology::workflow::Kind;
use crate::workflow::WorkflowContext;
use crate::workflow::tables::fixtures;
use crate::workflow::traffic::list;

/// A switch must be able to end the sessions of a gate that it cannot reach.
async fn session_obstacles(context: &WorkflowContext) -> Result<Vec<String>> {
    let sql = "SELECT EXISTS(SELECT 1 FROM performance_schema.session_connect_attrs WHERE processlist_id = CONNECTION_ID())";
    let mut obstacles = Vec::new();
    for shard in context.serving()? {
        let server = &mut context.primary(&shard).await?;
        if !server.row(sql).await.is_ok_and(|[found]| found == "1") {
            obstacles.push(format!(
                "{} does not show whose its sessions are; turn performance_schema on, and let the gate's account read it",
                server.pool.alias
            ));
        }
    }
    Ok(obstacles)
}

impl Controller {
    pub async fn create_rekey(
        &self,
        CreateRekey { workflow: asked, vschema, checks }: CreateRekey,
    ) -> Result<String> {
        self.check_workflow_name(&asked)?;
        let (keyspace, context) = (&asked.keyspace, self.workflow_context(&asked.keyspace));
        self.check_managed(keyspace)?;
        let shards = context.serving()?;
        ensure!(
            shards.len() > 1,
            "`{keyspace}` has one shard, so no row would move; use `shardgate vschema apply`"
        );
        ensure!(vschema.sharded, "sharded: `{keyspace}` has several shards, so this must be true");
        self.directory.refresh(keyspace).await?;
        let model = self.directory.model(keyspace)?;
        let moves = |name: &&String| model.vschema.layout(name) != vschema.layout(name);
        let names = BTreeSet::from_iter(vschema.tables.keys().filter(moves).cloned());
        ensure!(
            !names.is_empty(),
            "this VSchema places every table as it is now; use `shardgate vschema apply`"
        );
        let asked_tables =
            Asked { kind: Kind::Rekey, names, vschema: Some(vschema.clone()), is_all: false };
        let mut verdict = advice::check_tables(&context, asked_tables).await?;
        self.check_tables_are_free(keyspace, &verdict.held, "a rekey of these tables")?;
        verdict.obstacles.extend(self.binlog_obstacles(&[&context]).await?);
        verdict.obstacles.extend(session_obstacles(&context).await?);
        verdict.warnings += &self.warn_of_unenforced_keys(keyspace);
        if let Some(answer) = checks.judge(&verdict.obstacles, &verdict.warnings)? {
            return Ok(answer);
        }
        let fixtures =
            fixtures::read(&mut context.primary(&shards[0]).await?, keyspace, &verdict.names)
                .await?;
        let sides = [&*model.vschema, &vschema]
            .map(|own| side(keyspace, own, &verdict.names, fixtures.clone()));
        let workflow = self.table_workflow((rand::random(), Kind::Rekey), sides, &verdict)?;
        self.create_workflow(&asked, workflow, |_| {}).await?;
        Ok(format!(
            "created workflow {}: it copies {} by the new VSchema{}",
            asked.workflow,
            list(&verdict.names),
            verdict.warnings
        ))
    }

    /// For a keyspace that gets tables whose keys may come to span its shards.
    pub(super) fn warn_of_unenforced_keys(&self, keyspace: &str) -> String {
        let is_spread = self.directory.model(keyspace).is_ok_and(|model| model.spread);
        let why = enforcement::obstacle(&self.directory, keyspace).filter(|_| is_spread);
        why.map_or(String::new(), |why| {
            format!("\nwarning: keys that span shards would hold only within each, since {why}")
        })
    }
}
