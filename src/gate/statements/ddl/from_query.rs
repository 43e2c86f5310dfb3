//! `CREATE TABLE … SELECT` on several shards. Each makes the table from none of the query's rows, so the
//! columns are MySQL's own choice. An `INSERT … SELECT` then fills it, and if that fails it is dropped.

use super::{apply, is_managed};
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ExecResult;
use crate::gate::exec::Executor;
use crate::gate::exec::derived::{Derived, Role, run_derived};
use crate::gate::session::Session;
use crate::gate::session::request::{Bindings, Membership, Request};
use crate::gate::statements::temporary::check_repeatable;
use crate::routing::model::Model;
use crate::routing::planner::temporary_tables;
use crate::sql::ddl::from_query::FromQuery;
use crate::sql::ddl::{CreateTable, Ddl};
use crate::wire::error::{Code, unsupported};

/// The caller holds the table's turn for DDL.
pub async fn create(
    session: &mut Session,
    request: &Request<'_>,
    (create, query): (&CreateTable, usize),
    before: &Model,
) -> ExecResult {
    if !is_managed(request) {
        let what =
            "SHARDS for a table that is made from a query; drop the table, and make it again";
        return Err(unsupported(what).into());
    }
    if session.vars.context(request.view).is_temporary(&create.table) {
        let what =
            "a table that is made from a query under the name of a temporary one; drop that first";
        return Err(unsupported(what).into());
    }
    let steps = FromQuery { text: request.text, create, query };
    let exec = &mut session.executor();
    let width = count_columns(exec, request, query).await?;
    let name = &create.table.name;
    let is_new = before.schema.as_ref().is_none_or(|schema| {
        schema.table(name).is_none() && schema.find(&schema.views, name).is_none()
    });
    let ddl = Ddl::CreateTable(create.clone());
    let made = apply(exec, request, (&ddl, &steps.empty(request.splice(), is_new)), before).await?;
    if !is_new {
        return Ok(made);
    }
    let filled = fill(exec, request, &steps, width).await;
    // As any DDL, it commits whatever `autocommit` is.
    let committed = session.driver().commit().await;
    match filled.and_then(|end| committed.map(|()| end)) {
        Ok(mut end) => {
            end.ok.warnings = end.ok.warnings.saturating_add(made.ok.warnings);
            Ok(end)
        }
        Err(failure) => Err(undo(&mut session.executor(), request, &steps, failure).await),
    }
}

/// It also finds most of what is wrong with the query, before there is a table to drop.
async fn count_columns(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    query: usize,
) -> Result<usize, Failure> {
    exec.check_syntax(request).await?;
    let mut statement = request.splice();
    statement.copy_from(query);
    let derived = Derived::new(request, statement.finish(), false)?;
    let text = derived.lexed.text();
    let (view, plan) = exec.plan(&text).await?;
    check_repeatable(&text, &plan)?;
    let is_foreign = plan.spans_keyspaces()
        || (plan.uses_tables && plan.keyspace.as_ref() != Some(&request.keyspace.name));
    if is_foreign || !temporary_tables(&text, exec.vars.context(&view)).is_empty() {
        let what = "a table that is made from a temporary table or from another keyspace; create the table, then insert the rows";
        return Err(unsupported(what).into());
    }
    let own = derived.request(exec, request, &text, (&view, &plan))?;
    Ok(exec.describe(&own.with_membership(Membership::Outside)).await?.columns.len())
}

/// The query's columns are the last `width` of the table.
async fn fill(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    steps: &FromQuery<'_>,
    width: usize,
) -> ExecResult {
    let model = exec.caller.gate.directory.model(&request.keyspace.name)?;
    let table = model.schema.as_ref().and_then(|schema| schema.table(&steps.create.table.name));
    let columns =
        table.and_then(|table| table.columns.get(table.columns.len().checked_sub(width)?..));
    let columns = columns.ok_or_else(|| Code::GENERAL.with("the new table cannot be read"))?;
    let names = columns.iter().map(|column| column.name.as_str());
    let insert = steps.fill(request.splice(), names, request.directives)?;
    run_derived(exec, request, insert, Role::Replacement).await
}

/// The statement's own rows are undone, so any that the table has are another client's, and stay.
async fn undo(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    steps: &FromQuery<'_>,
    failure: Failure,
) -> Failure {
    let request = &Request { bindings: Bindings::None, ..request.clone() };
    let ddl = Ddl::DropTables { temporary: false, tables: vec![steps.create.table.clone()] };
    let handle = &exec.caller.handle;
    let dropped = async {
        let directory = &exec.caller.gate.directory;
        if directory.has_rows(request.keyspace, &steps.create.table.name, "TRUE").await? {
            return Ok(false);
        }
        let before = directory.model(&request.keyspace.name)?;
        apply(exec, request, (&ddl, &steps.drop()?.as_slice().into()), &before).await.map(|_| true)
    };
    match handle.despite_kill(dropped).await {
        Ok(true) => failure,
        _ => failure.noting("the table is left behind; drop it").with_progress(Progress::Partial),
    }
}
