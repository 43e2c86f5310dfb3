//! Reads what a workflow's sources have, refuses what it could not keep right, and makes the same
//! on its targets.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;

use super::inventory::{Defined, Inventory, running_events};
use super::objects::{check_labels, create_all, differing, list, objects, select_for_ddl};
use super::sidecar::{self, Checkpoint};
use super::{WorkflowContext, indexes};
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::sql::ddl::shown::foreign_keys;
use crate::sql::quote;
use crate::topology::table_work::Object;
use crate::topology::workflow::{Provisions, Workflow};
use crate::vstream::fitness::bad_setting;
use crate::vstream::journal::Journal;
use crate::vstream::placer::distribution;
use crate::vstream::position::{Position, TableCopy};
use crate::vstream::source::Source;

const JOB: &str = "schema";

struct Schema {
    collation: String,
    objects: Vec<Object>,
    /// Where the binlog stood before any of this was read, so that no later DDL goes unseen.
    start: Checkpoint,
}

async fn read(
    context: &WorkflowContext,
    shard: &ShardName,
    provisions: &Provisions,
) -> Result<Schema> {
    let (server, keyspace) = (&mut context.primary(shard).await?, &context.keyspace);
    let gtids = server.visible().await?;
    let (objects, mut tables) = (objects(server, keyspace).await?, Vec::new());
    let sql = "SELECT @@collation_database, IFNULL(SUM(table_rows), 0) FROM information_schema.tables WHERE table_schema = DATABASE()";
    server.query("SET information_schema_stats_expiry = 0").await?;
    let [collation, rows] = server.row(sql).await?;
    let mut is_provided = (provisions.has_triggers
        || objects.iter().all(|object| object.kind != "TRIGGER"))
        && running_events(server, keyspace)
            .await?
            .iter()
            .all(|[name, _]| provisions.events.contains_key(name));
    for Object { name, .. } in objects.iter().filter(|object| object.kind == "TABLE") {
        distribution(&context.engine.directory, keyspace, name).await?;
        is_provided &= !server.any_definition(keyspace, name).await?.is_keyless()
            || provisions.keyless.contains(name);
        tables.push(name.clone());
    }
    ensure!(is_provided, "the schema has changed while the workflow was created; create it again");
    let start = start_of_copy(gtids, tables, provisions, rows.parse().unwrap_or(0));
    Ok(Schema { collation, objects, start })
}

pub(super) fn start_of_copy(
    gtids: GtidSet,
    mut tables: Vec<String>,
    provisions: &Provisions,
    rows: u64,
) -> Checkpoint {
    let last = provisions.snapshot_tables();
    tables.sort_by_key(|table| last.contains(table));
    Checkpoint::copy(
        Position { gtids, to_copy: tables.into_iter().map(TableCopy::new).collect() },
        rows,
    )
}

async fn read_all(context: &WorkflowContext, workflow: &Workflow) -> Result<Vec<Schema>> {
    let Workflow { sources, provisions, .. } = workflow;
    context.engine.directory.refresh(&context.keyspace).await?;
    let mut schemas: Vec<Schema> = Vec::new();
    for shard in sources {
        let schema = read(context, shard, provisions)
            .await
            .with_context(|| format!("source shard {shard}"))?;
        let first = schemas.first().unwrap_or(&schema);
        if let Some(name) = differing(&first.objects, &schema.objects).first() {
            bail!(
                "`{name}` differs between the source shards {} and {shard}; make them alike first",
                sources[0]
            );
        }
        schemas.push(schema);
    }
    Ok(schemas)
}

/// What the servers of a workflow lack for it. It changes nothing.
pub async fn obstacles(
    context: &WorkflowContext,
    workflow: &Workflow,
    inventory: &Inventory,
) -> Result<Vec<String>> {
    let mut obstacles = Vec::new();
    for shard in workflow.shards() {
        let server = &mut context.primary(shard).await?;
        obstacles.extend(
            bad_setting(server).await?.map(|setting| format!("{}: {setting}", server.pool.alias)),
        );
        if !workflow.targets.contains(shard) {
            continue;
        }
        if let Some([kind, name]) = list(server, &context.keyspace).await?.first() {
            obstacles.push(format!(
                "target shard {shard} is not empty: it has {} `{name}`",
                kind.to_lowercase()
            ));
        }
        let defined = Vec::from_iter(&inventory.defined);
        obstacles
            .extend(for_programs(server, shard, &defined, !inventory.events.is_empty()).await?);
    }
    Ok(obstacles)
}

/// What a target lacks for these stored programs.
pub async fn for_programs(
    server: &mut Source,
    shard: &ShardName,
    defined: &[&Defined],
    has_events: bool,
) -> Result<Vec<String>> {
    let mut obstacles = Vec::new();
    if has_events && server.row("SELECT @@event_scheduler").await? != ["ON"] {
        obstacles
            .push(format!("target shard {shard} would run no event; turn its event_scheduler on"));
    }
    let accounts = server
        .texts("SELECT CONCAT(user, '@', host) FROM information_schema.user_attributes")
        .await?;
    let mut known = BTreeSet::from_iter(accounts.into_iter().map(|[account]| account));
    for Defined { kind, name, definer } in defined {
        if known.insert(definer.clone()) {
            let kind = kind.to_lowercase();
            obstacles.push(format!(
                "{kind} `{name}` runs as {definer}; create that account on target shard {shard}"
            ));
        }
    }
    Ok(obstacles)
}

/// Fails unless the sources have one schema, whose rows can be read and placed.
pub async fn check(context: &WorkflowContext, workflow: &Workflow) -> Result<()> {
    read_all(context, workflow).await.map(drop)
}

/// Fails if DDL past the gate has made a table of one side differ from the other's.
pub async fn check_alike(context: &WorkflowContext, workflow: &Workflow) -> Result<()> {
    let mut first = None;
    for shard in workflow.shards() {
        let (mut server, mut own) = (context.primary(shard).await?, Vec::new());
        for table in server.tables(&context.keyspace).await? {
            own.push(server.any_definition(&context.keyspace, &table).await?);
        }
        let (model, theirs) = first.get_or_insert_with(|| (shard, own.clone()));
        let mut odd = own
            .iter()
            .filter(|table| !theirs.contains(table))
            .chain(theirs.iter().filter(|table| !own.contains(table)));
        if let Some(odd) = odd.next() {
            bail!(
                "{} differs between shards {model} and {shard}, so its rows may too; see `shardgate vdiff`",
                odd.table
            );
        }
    }
    Ok(())
}

pub(super) async fn empty(server: &mut Source, keyspace: &str, collation: &str) -> Result<()> {
    let database = quote::name(keyspace);
    server.query(format!("DROP DATABASE IF EXISTS {database}")).await?;
    server
        .query(format!("CREATE DATABASE {database} COLLATE {}", quote::name(collation)))
        .await
        .map(drop)
}

/// Makes a flow's objects in its target. Plain indexes are left for later on the tables that `may_defer`.
pub(super) async fn install_objects(
    server: &mut Source,
    context: &WorkflowContext,
    objects: &[Object],
    may_defer: bool,
) -> Result<()> {
    select_for_ddl(server, &context.database).await?;
    server.query(format!("DELETE FROM {}", context.sidecar("deferred"))).await?;
    // A foreign key needs its indexes on both sides.
    let tables = objects.iter().filter(|object| object.kind == "TABLE");
    let linked = BTreeSet::from_iter(
        tables.flat_map(|own| foreign_keys(&own.sql)).flat_map(|key| [key.child, key.parent]),
    );
    let has_hint = objects.iter().any(|object| {
        object.kind == "VIEW" && memchr::memmem::find(&object.sql, b" INDEX ").is_some()
    });
    let mut left = Vec::new();
    for object in objects {
        let is_plain =
            object.kind == "TABLE" && may_defer && !has_hint && !linked.contains(&object.name);
        if !(is_plain && indexes::create_without(server, context, object).await?) {
            left.push(object);
        }
    }
    create_all(server, &context.database, left).await
}

async fn install(
    context: &WorkflowContext,
    workflow: &Workflow,
    target: &ShardName,
    schemas: &[Schema],
) -> Result<()> {
    let own = workflow.sources.iter().zip(schemas).filter(|(source, _)| source.overlaps(target));
    let checkpoints: Vec<_> =
        own.clone().map(|(source, schema)| (source.clone(), schema.start.clone())).collect();
    let (_, Schema { collation, objects, .. }) =
        own.clone().next().context("a target has no source")?;
    let server = &mut context.fenced_connection(target, JOB).await?;
    empty(server, &context.keyspace, collation).await?;
    // Triggers are made only to see that they can be, and dropped before the first row comes.
    install_objects(server, context, objects, true).await?;
    sidecar::begin_flow(server, (context, &workflow.flow()), &checkpoints, None).await
}

/// Gives the targets their schema and first checkpoints, in place of whatever an earlier try left.
pub async fn set_up(context: &WorkflowContext, workflow: &Workflow) -> Result<()> {
    for shard in workflow.shards() {
        sidecar::create(&mut context.fenced_connection(shard, JOB).await?, context).await?;
    }
    for shard in workflow.sources.iter().take(1) {
        check_labels(&mut context.primary(shard).await?, &context.keyspace, |_| true).await?;
    }
    let (schemas, mut installing) = (&read_all(context, workflow).await?, Vec::new());
    for target in &workflow.targets {
        installing.push(async move {
            install(context, workflow, target, schemas)
                .await
                .with_context(|| format!("target shard {target}"))
        });
    }
    try_join_all(installing).await.map(drop)
}

/// Takes a workflow's checkpoints off a shard that nothing keeps up to date any more, and with `data`
/// all that it has copied there. The notice keeps a gate that has not heard of this from reading it.
pub async fn clear(
    context: &WorkflowContext,
    shard: &ShardName,
    notice: &Journal,
    data: bool,
) -> Result<()> {
    let server = &mut context.fenced_connection(shard, JOB).await?;
    sidecar::create(server, context).await?;
    sidecar::begin_flow(server, (context, ""), &[], Some((&context.keyspace, notice))).await?;
    let snapshot = context.term.snapshot();
    if let Some(record) = snapshot.keyspaces.get(&context.keyspace).filter(|_| data) {
        ensure!(record.serves_anywhere(shard).is_empty(), "it serves traffic");
        empty(server, &context.keyspace, &record.collation).await?;
    }
    Ok(())
}
