//! A session's temporary tables.

use std::sync::Arc;

use super::transaction::commit_before;
use crate::backend::failure::Failure;
use crate::gate::client::ExecResult;
use crate::gate::exec::Executor;
use crate::gate::exec::derived::{Role, run_derived};
use crate::gate::exec::relay::RowWindow;
use crate::gate::frontend::run_instead;
use crate::gate::session::Session;
use crate::gate::session::request::{Bindings, Request};
use crate::gate::session::vars::SessionVars;
use crate::health::shard::Shard;
use crate::routing::op::{Op, Reach};
use crate::routing::plan::Plan;
use crate::routing::planner::Temporary;
use crate::sql::ddl::from_query::assigns_in_subquery;
use crate::sql::ddl::{CreateTable, Ddl};
use crate::sql::splice::Outbound;
use crate::sql::split::Lexed;
use crate::sql::temporary::{FILLING, Filling, drop_of};
use crate::sql::text::{ObjectName, Text};
use crate::wire::error::{Code, ServerError, unsupported};

const MAX_TEMPORARY_TABLES: usize = 1024;

fn temporary_index(vars: &SessionVars, request: &Request<'_>, name: &str) -> Option<usize> {
    vars.temporary.iter().position(|table| table.is(&request.keyspace.name, name))
}

/// The shard that has its table, or will have it.
pub(super) fn home<'a>(exec: &Executor<'_>, request: &Request<'a>, ddl: &Ddl) -> &'a Arc<Shard> {
    let vars = &*exec.vars;
    let serving = request.serving();
    let like = if let Ddl::CreateTable(create) = ddl { create.like.as_ref() } else { None };
    let mut names = ddl.objects().into_iter().chain(like);
    let known = names.find_map(|object| temporary_index(vars, request, &object.name));
    // Otherwise it is beside the session's others, or on the first shard that is no XA branch.
    let beside = || vars.temporary.iter().position(|table| table.keyspace == request.keyspace.name);
    let is_branch =
        |shard| exec.used_connection(request, shard).is_some_and(|id| exec.txn().is_branch(id));
    let index = match known.or_else(beside) {
        Some(index) => serving.map.find(&vars.temporary[index].at),
        None => serving.shards.iter().position(|shard| !is_branch(shard)).unwrap_or(0),
    };
    request.targeted.unwrap_or(&serving.shards[index])
}

pub(super) fn is_temporary(
    vars: &SessionVars,
    request: &Request<'_>,
    ddl: &Ddl,
) -> Result<bool, Failure> {
    if let Ddl::CreateTable(CreateTable { temporary, .. })
    | Ddl::DropTables { temporary: temporary @ true, .. } = ddl
    {
        return Ok(*temporary);
    }
    let objects = ddl.objects();
    match objects
        .iter()
        .filter(|object| temporary_index(vars, request, &object.name).is_some())
        .count()
    {
        0 => Ok(false),
        count if count == objects.len() || !request.keyspace.record.vschema.sharded => Ok(true),
        _ if matches!(ddl, Ddl::DropTables { .. }) => Ok(true),
        _ => Err(unsupported("temporary and sharded tables in one DDL statement").into()),
    }
}

/// A temporary table lives on one shard, on a connection that the session then keeps.
pub(super) async fn temporary_ddl(
    session: &mut Session,
    request: &Request<'_>,
    ddl: &Ddl,
) -> ExecResult {
    match ddl {
        Ddl::CreateTable(_) if session.vars.temporary.len() >= MAX_TEMPORARY_TABLES => {
            return Err(Code::LIMIT_REACHED
                .with("a session may have 1,024 temporary tables")
                .into());
        }
        Ddl::CreateTable(CreateTable { query: Some(query), .. }) => {
            let shard = home(&session.executor(), request, ddl);
            if request.plan.is_for_all_shards()
                && !is_on(&mut session.executor(), request, shard, *query).await
            {
                return fill_across_shards(session, request, ddl, *query).await;
            }
        }
        Ddl::DropTables { temporary: false, tables } => {
            let is_temporary = |table: &&ObjectName| {
                temporary_index(&session.vars, request, &table.name).is_some()
            };
            let (temporary, ordinary): (Vec<_>, Vec<_>) = tables.iter().partition(is_temporary);
            if !ordinary.is_empty() {
                // If an ordinary one cannot be dropped, MySQL drops none.
                let end =
                    run_own(session, request, drop_of(request.text, &ordinary, false)?).await?;
                return run_own(session, request, drop_of(request.text, &temporary, true)?)
                    .await
                    .and(Ok(end));
            }
        }
        Ddl::CreateTable(_) | Ddl::DropTables { .. } => {}
        _ => commit_before(session, request).await?,
    }
    run_and_record(session, request, ddl, &request.whole()).await
}

async fn run_own(session: &mut Session, request: &Request<'_>, sql: Vec<u8>) -> ExecResult {
    run_instead(session, &Lexed::new(sql, request.text.dialect)?.text(), Bindings::None).await
}

/// Whether the shard has all that the query at this token reads.
pub(super) async fn is_on(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    shard: &Arc<Shard>,
    query: usize,
) -> bool {
    let Some(query) = request.text.from(query) else { return true };
    let is_there = |group: &Reach| matches!(group, Reach::At(id) if Arc::ptr_eq(request.serving().shard_of(id), shard));
    // One that has no plan by itself gets its error when it fills the table.
    exec.plan(&query).await.is_ok_and(|(_, plan)| match &plan.root {
        Op::Keyed(keyed) => keyed.groups.iter().all(is_there),
        root => matches!(root, Op::Any),
    })
}

/// For a query that is first run with no rows, to learn its columns.
pub(super) fn check_repeatable(query: &Text<'_>, plan: &Plan) -> Result<(), ServerError> {
    let effects = &plan.scan.effects;
    if plan.routine_writes
        || effects.sets_insert_id
        || effects.changes_locks
        || assigns_in_subquery(query)
    {
        let what = "a table that is made from a query which writes, locks a name, sets the last id or computes \
            a variable in a subquery; create the table, then insert the rows";
        return Err(unsupported(what));
    }
    Ok(())
}

/// The query fills a table of its own, from which MySQL then makes the client's.
async fn fill_across_shards(
    session: &mut Session,
    request: &Request<'_>,
    ddl: &Ddl,
    query: usize,
) -> ExecResult {
    // One that has no plan gets its error below.
    if let Some(query) = request.text.from(query)
        && let Ok((_, plan)) = session.executor().plan(&query).await
    {
        check_repeatable(&query, &plan)?;
    }
    let Filling { create, insert, finish } =
        Filling::new(|| request.splice(), query, request.directives);
    let table = ObjectName { database: None, name: FILLING.into() };
    let made =
        CreateTable { table: table.clone(), temporary: true, like: None, query: None, entry: None };
    let conditions = session.vars.diagnostics.new_conditions.len();
    run_and_record(session, request, &Ddl::CreateTable(made), &create).await?;
    session.vars.diagnostics.new_conditions.truncate(conditions);
    let outcome = async {
        let filled =
            run_derived(&mut session.executor(), request, insert, Role::Replacement).await?;
        let mut end = run_and_record(session, request, ddl, &finish).await?;
        end.ok.warnings = end.ok.warnings.saturating_add(filled.ok.warnings);
        Ok(end)
    };
    let outcome = outcome.await;
    let statement = format!("DROP TEMPORARY TABLE IF EXISTS {FILLING}");
    let dropped = Ddl::DropTables { temporary: true, tables: vec![table] };
    let request = &Request { bindings: Bindings::None, ..request.clone() };
    let (handle, statement) = (session.caller.handle.clone(), Outbound::from(statement.as_bytes()));
    let dropped = handle.despite_kill(run_and_record(session, request, &dropped, &statement)).await;
    outcome.and_then(|end| dropped.map(|_| end))
}

async fn run_and_record(
    session: &mut Session,
    request: &Request<'_>,
    ddl: &Ddl,
    statement: &Outbound<'_>,
) -> ExecResult {
    let shard = home(&session.executor(), request, ddl);
    let end =
        session.executor().on_shard(request, shard, statement, &mut RowWindow::relayed()).await?;
    let Some(id) = session.conns.find_for(request, shard) else { return Ok(end) };
    let keyspace = &request.keyspace.name;
    let at = shard.id.shard.start().clone();
    let schema = request.model().and_then(|model| model.schema.as_ref());
    let folds_case = schema.is_some_and(|schema| schema.folds_case);
    let tables = &mut session.vars.temporary;
    let (mut gone, mut made): (Vec<&str>, Vec<&str>) = ddl.renames().into_iter().unzip();
    match ddl {
        Ddl::CreateTable(create) => made.push(&create.table.name),
        Ddl::DropTables { tables, .. } => {
            gone.extend(tables.iter().map(|table| table.name.as_str()))
        }
        _ => {}
    }
    tables.retain(|table| {
        table.at != at || !gone.iter().chain(&made).any(|name| table.is(keyspace, name))
    });
    tables.extend(made.into_iter().map(|name| Temporary {
        keyspace: keyspace.clone(),
        name: name.into(),
        at: at.clone(),
        folds_case,
    }));
    let conn = session.conns.get_mut(id)?;
    conn.pins.temporary_tables =
        tables.iter().any(|table| table.keyspace == *keyspace && table.at == at);
    conn.lease.dirty_owner = Some(session.vars.token);
    Ok(end)
}
