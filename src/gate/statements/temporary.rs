//! A session's temporary tables.

use super::transaction::commit_before;
use crate::backend::failure::Failure;
use crate::gate::client::ExecResult;
use crate::gate::exec::relay::RowWindow;
use crate::gate::session::Session;
use crate::gate::session::request::Request;
use crate::routing::plan::Route;
use crate::routing::planner::Temporary;
use crate::sql::ddl::{CreateTable, Ddl};
use crate::sql::text::Text;
use crate::wire::error::{Code, unsupported};

const MAX_TEMPORARY_TABLES: usize = 1024;

fn temporary_index(session: &Session, request: &Request<'_>, name: &str) -> Option<usize> {
    session.vars.temporary.iter().position(|table| table.is(&request.keyspace.name, name))
}

pub(super) fn is_temporary(
    session: &Session,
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
        .filter(|object| temporary_index(session, request, &object.name).is_some())
        .count()
    {
        0 => Ok(false),
        count if count == objects.len() || !request.keyspace.record.vschema.sharded => Ok(true),
        _ => Err(unsupported("temporary and sharded tables in one DDL statement").into()),
    }
}

/// A temporary table lives on one shard, on a connection that the session then keeps.
pub(super) async fn temporary_ddl(
    session: &mut Session,
    request: &Request<'_>,
    ddl: &Ddl,
) -> ExecResult {
    if let Ddl::CreateTable(create) = ddl {
        if session.vars.temporary.len() >= MAX_TEMPORARY_TABLES {
            return Err(Code::LIMIT_REACHED
                .with("a session may have 1,024 temporary tables")
                .into());
        }
        if let Some(query) = create.query.filter(|_| matches!(request.plan.route, Route::All)) {
            let query = Text {
                tokens: request.text.tokens.get(query..).unwrap_or_default(),
                ..*request.text
            };
            let local = match &session.executor().plan(&query).await?.1.route {
                    Route::Keyed(keyed) => keyed.groups.iter().all(|group| matches!(group, crate::routing::plan::Reach::At(id) if request.serving().map.find(id) == 0)),
                    route => matches!(route, Route::Any),
                };
            if !local {
                return Err(unsupported(
                    "filling a temporary table from a sharded table; insert the rows as values",
                )
                .into());
            }
        }
    } else if !matches!(ddl, Ddl::DropTables { .. }) {
        commit_before(session, request).await?;
    }
    let serving = request.serving();
    let known = ddl
        .objects()
        .into_iter()
        .find_map(|object| temporary_index(session, request, &object.name));
    let home = known.map_or(0, |index| serving.map.find(&session.vars.temporary[index].at));
    let shard = request.targeted.unwrap_or(&serving.shards[home]);
    let end = session
        .executor()
        .on_shard(request, shard, &request.whole(), &mut RowWindow::relayed())
        .await?;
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
