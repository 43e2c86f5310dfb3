//! Makes a workflow's standby databases, and clears them away.

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;

use super::fixtures::{crosses, list};
use super::{grant, job, revoke, standby};
use crate::backend::access::Permission;
use crate::backend::admin::error_code;
use crate::routing::range::ShardName;
use crate::sql::ddl::shown::without_keys;
use crate::sql::quote;
use crate::topology::table_work::{Fixtures, Object, Side, TableWork, rehearsal_database};
use crate::topology::workflow::{Kind, Workflow};
use crate::vstream::source::Source;
use crate::wire::error::Code;
use crate::workflow::WorkflowContext;
use crate::workflow::objects::{check_labels, create_all, differing, read_tables};
use crate::workflow::schema::{empty, install_objects, start_of_copy};
use crate::workflow::sidecar::{self, Checkpoint};
use crate::workflow::stop::unfit;

const GRANT: &str = "GRANT ALL ON `\\_shardgate\\_%`.* TO … WITH GRANT OPTION";

/// Makes the context's database anew, with its keyspace's collation or another's.
pub(super) async fn create_database(
    server: &mut Source,
    context: &WorkflowContext,
    collation: &str,
) -> Result<()> {
    empty(server, &context.database, collation).await.map_err(|error| match error_code(&error) {
        Some(code) if code == Code::DATABASE_DENIED.0 => {
            error.context(format!("the gate's account on {} needs {GRANT}", server.pool.alias))
        }
        _ => error,
    })
}

pub(super) async fn collation(server: &mut Source, database: &str) -> Result<String> {
    let sql = format!(
        "SELECT default_collation_name FROM information_schema.schemata WHERE schema_name = {}",
        quote::text(database)
    );
    server.row(sql).await.map(|[name]| name)
}

/// The tables as the sources have them, and where each source's copy starts.
async fn read(
    context: &WorkflowContext,
    workflow: &Workflow,
    work: &TableWork,
) -> Result<(Vec<Object>, Vec<Checkpoint>)> {
    let (mut tables, mut starts) =
        (work.reshaping.as_ref().map(|own| vec![own.old.clone()]), Vec::new());
    for shard in &workflow.sources {
        let server = &mut context.primary(shard).await?;
        // It is taken first, so that no later DDL goes unseen.
        let gtids = server.visible().await?;
        let own = read_tables(server, &context.keyspace, &work.names).await?;
        if let Some(name) = differing(tables.get_or_insert_with(|| own.clone()), &own).first() {
            bail!(unfit(format!(
                "`{name}` on shard {shard} differs from that on the others; make them alike first"
            )));
        }
        // A migration's rehearsal has looked at its own.
        check_labels(server, &context.keyspace, |name| {
            work.reshaping.is_none() && work.names.contains(name)
        })
        .await?;
        server.query("SET information_schema_stats_expiry = 0").await?;
        let sql = format!(
            "SELECT SUM(table_rows) FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name IN ({})",
            list(&work.names)
        );
        let rows = server.row(sql).await.map(|[rows]| rows.parse().unwrap_or(0))?;
        starts.push(start_of_copy(
            gtids,
            work.names.iter().cloned().collect(),
            &workflow.provisions,
            rows,
        ));
    }
    Ok((tables.unwrap_or_default(), starts))
}

/// Returns a connection to a shard that has an empty standby for this side.
async fn create_standby(
    context: &WorkflowContext,
    shard: &ShardName,
    id: u32,
    work: &TableWork,
) -> Result<Source> {
    let mut server = context.fenced_connection(shard, &job(context, id)).await?;
    let collation = collation(&mut server, &context.keyspace).await?;
    create_database(&mut server, context, &collation).await?;
    sidecar::create(&mut server, context).await?;
    if work.kind != Kind::Migration
        && !context.term.snapshot().keyspace(&context.keyspace)?.watch_only
    {
        grant(&mut server, context, Permission::ReadOnly).await?;
    }
    Ok(server)
}

/// Makes all that a side will have, in a database that is dropped again. What cannot be made must
/// show now, and not under a switch's hold.
async fn rehearse(
    server: &mut Source,
    context: &WorkflowContext,
    tables: &[Object],
    (id, work): (u32, &TableWork),
    side: Side,
) -> Result<()> {
    let context = &context.in_database(rehearsal_database(id));
    let Fixtures { triggers, border_keys } = &work.side(side).fixtures;
    let programs = work.programs.iter().filter(|_| side == Side::New).chain(triggers);
    if programs.clone().next().is_none() && border_keys.is_empty() {
        return Ok(());
    }
    let mut tied = super::fixtures::tied(border_keys);
    let present = server.tables(&context.keyspace).await?;
    tied.retain(|name| present.contains(name) && !work.names.contains(name));
    let mut neighbours = read_tables(server, &context.keyspace, &tied).await?;
    neighbours.iter_mut().for_each(|own| own.sql = without_keys(&own.sql, |_| true));
    let collation = collation(server, &context.keyspace).await?;
    create_database(server, context, &collation).await?;
    let made = async {
        let all = tables.iter().chain(&neighbours).chain(programs);
        create_all(server, &context.database, all.collect()).await?;
        for key in border_keys {
            let child = quote::table(&context.database, &key.child);
            let added =
                server.query(format!("ALTER TABLE {child} ADD {}", key.clause(&key.parent))).await;
            added.with_context(|| format!("foreign key `{}` could not be made anew", key.name))?;
        }
        Ok(())
    };
    let made = made.await;
    server.query(format!("DROP DATABASE {}", quote::name(&context.database))).await.and(made)
}

/// Fails if a standby has a name that only one object of a database may have, and another in its
/// keyspace has it. Its tables could not be made live.
pub async fn check_names(
    server: &mut Source,
    context: &WorkflowContext,
    work: &TableWork,
    side: Side,
) -> Result<()> {
    let [keyspace, standby] = [&context.keyspace, &context.database].map(|own| quote::text(own));
    let (tables, triggers) = (list(&work.names), &work.side(side).fixtures.triggers);
    let constraints = |database: &str| {
        format!(
            "SELECT constraint_type kind, constraint_name name, table_name FROM information_schema.table_constraints \
            WHERE constraint_schema = {database} AND constraint_type IN ('CHECK', 'FOREIGN KEY')"
        )
    };
    let mut taken = server.texts(format!(
        "SELECT name, own.table_name FROM ({}) own JOIN ({}) coming USING (kind, name) WHERE own.table_name NOT IN ({tables})",
        constraints(&keyspace),
        constraints(&standby)
    )).await?;
    if !triggers.is_empty() {
        taken.extend(server.texts(format!(
            "SELECT trigger_name, event_object_table FROM information_schema.triggers WHERE trigger_schema = {keyspace} \
             AND trigger_name IN ({}) AND event_object_table NOT IN ({tables})",
            list(triggers.iter().map(|own| &own.name))
        )).await?);
    }
    let Some([name, table]) = taken.first() else { return Ok(()) };
    bail!(unfit(format!(
        "table `{}`.`{table}` has a constraint or trigger named `{name}` already; rename one of the two",
        context.keyspace
    )))
}

async fn drop_programs(server: &mut Source, keyspace: &str, programs: &[&Object]) -> Result<()> {
    for Object { kind, name, .. } in programs {
        server.query(format!("DROP {kind} IF EXISTS {}", quote::table(keyspace, name))).await?;
    }
    Ok(())
}

/// Gives the new side its tables and first checkpoints, in place of whatever an earlier try left.
pub async fn set_up(
    context: &WorkflowContext,
    workflow: &Workflow,
    work: &TableWork,
) -> Result<()> {
    let [old, new] = &Side::BOTH.map(|side| standby(context, workflow.id, work, side));
    for shard in workflow.sources.iter().filter(|_| !work.is_instant()) {
        create_standby(old, shard, workflow.id, work).await?;
    }
    let (mut tables, starts) = read(old, workflow, work).await?;
    // Changes that come during the copy find their rows by the old key.
    let key = |table: &Object| {
        table
            .sql
            .split(|byte| *byte == b'\n')
            .find(|line| line.starts_with(b"  PRIMARY KEY"))
            .map(|line| line.strip_suffix(b",").unwrap_or(line).to_vec())
    };
    let may_defer = work
        .reshaping
        .as_ref()
        .is_none_or(|own| own.instant.is_none() && key(&own.old) == key(&own.new));
    if let Some(reshaping) = &work.reshaping {
        tables = vec![reshaping.new.clone()];
    }
    for table in &mut tables {
        table.sql = without_keys(&table.sql, |key| crosses(key, &work.names));
    }
    if let Some(shard) = workflow.sources.first().filter(|_| work.kind == Kind::MoveTables) {
        let server = &mut old.fenced_connection(shard, &job(old, workflow.id)).await?;
        rehearse(server, old, &tables, (workflow.id, work), Side::Old).await?;
    }
    let (tables, starts, mut installing) = (&tables, &starts, Vec::new());
    for target in &workflow.targets {
        let install = async move {
            let server = &mut create_standby(new, target, workflow.id, work).await?;
            if workflow.targets.first() == Some(target) && !work.is_instant() {
                rehearse(server, new, tables, (workflow.id, work), Side::New).await?;
            }
            install_objects(server, new, tables, may_defer).await?;
            check_names(server, new, work, Side::New).await?;
            // A view cannot be made before its tables are live.
            let programs = Vec::from_iter(work.programs.iter().filter(|own| own.kind != "VIEW"));
            drop_programs(server, &new.keyspace, &programs).await?;
            create_all(server, &new.keyspace, programs).await?;
            let own = workflow.sources.iter().cloned().zip(starts.clone());
            let checkpoints =
                Vec::from_iter(own.filter(|(source, _)| workflow.feeds(source, target)));
            sidecar::begin_flow(server, (new, &workflow.flow()), &checkpoints, None).await
        };
        installing.push(async move {
            install.await.with_context(|| format!("target shard {}", new.id(target)))
        });
    }
    try_join_all(installing).await.map(drop)
}

/// Drops all the databases that a workflow has on a shard.
pub async fn drop_databases(context: &WorkflowContext, shard: &ShardName, id: u32) -> Result<()> {
    let server = &mut context.fenced_connection(shard, &job(context, id)).await?;
    for database in
        Side::BOTH.map(|side| side.standby_database(id)).into_iter().chain([rehearsal_database(id)])
    {
        drop_database(server, &context.in_database(database)).await?;
    }
    Ok(())
}

async fn drop_database(server: &mut Source, context: &WorkflowContext) -> Result<()> {
    match server.query(format!("DROP DATABASE IF EXISTS {}", quote::name(&context.database))).await
    {
        // It cannot have been made either.
        Err(error) if error_code(&error) == Some(Code::DATABASE_DENIED.0) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Takes what a workflow that is ending has made for one side off a shard. The side that is not live
/// keeps its standby, unless the record says otherwise.
pub async fn clear(
    context: &WorkflowContext,
    shard: &ShardName,
    (id, work): (u32, &TableWork),
    side: Side,
) -> Result<()> {
    let context = &standby(context, id, work, side);
    let server = &mut context.fenced_connection(shard, &job(context, id)).await?;
    revoke(server, context, Permission::ReadOnly).await?;
    if side != work.live() {
        let is_watch_only = context.term.snapshot().keyspace(&context.keyspace)?.watch_only;
        // A copy that is given up leaves nothing in the target's own database.
        let is_left = |own: &&Object| {
            let is_routed = work.routes.tables.contains(&own.name)
                || work.routes.routines.contains(&own.name.to_lowercase());
            side == Side::New || (!is_watch_only && (is_routed || own.kind == "EVENT"))
        };
        drop_programs(
            server,
            &context.keyspace,
            &Vec::from_iter(work.programs.iter().filter(is_left)),
        )
        .await?;
        if !work.drops_standby {
            return Ok(());
        }
        let fenced = Vec::from_iter(
            work.names.iter().map(|name| quote::table(&context.keyspace, &side.fenced_name(name))),
        );
        server.query(format!("DROP TABLE IF EXISTS {}", fenced.join(", "))).await?;
    }
    drop_database(server, &context.in_database(rehearsal_database(id))).await?;
    drop_database(server, context).await
}
