//! `SHOW` for what only the gate knows. An account sees only its keyspaces.

use crate::catalog::{Keyspace, View};
use crate::gate::session::Session;
use crate::gate::session::diagnostics::is_error;
use crate::routing::model::SYSTEM_SCHEMAS;
use crate::routing::planner::no_database;
use crate::routing::vschema::VindexSpec;
use crate::sql::control::show::{Limit, Show, limit, vindexes_table};
use crate::sql::pattern::like;
use crate::sql::text::Text;
use crate::wire::error::{Code, ServerError};
use crate::wire::field;
use crate::wire::rows::{Column, Rows};

pub(super) async fn show(
    session: &mut Session,
    show: Show,
    text: &Text<'_>,
    view: &View,
) -> Result<Rows, ServerError> {
    let names = session
        .caller
        .keyspaces(view)
        .map(|keyspace| keyspace.name.to_string())
        .collect::<Vec<_>>()
        .into_iter();
    let (mut rows, filtered_by) = match show {
        Show::Warnings { errors_only } => return show_warnings(session, errors_only, text),
        Show::Count { errors_only } => {
            let diagnostics = &mut session.vars.diagnostics;
            diagnostics.keep();
            let (name, count) = if errors_only {
                ("@@session.error_count", diagnostics.errors())
            } else {
                ("@@session.warning_count", diagnostics.count)
            };
            return Ok(Rows {
                columns: vec![Column::number(name, field::LONGLONG, 21)],
                rows: vec![vec![Some(count.to_string().into())]],
            });
        }
        Show::Migrations => return super::migration_list::show(session, text, view),
        Show::Processlist { is_full } => return Ok(super::processes::show(session, is_full).await),
        Show::Databases => {
            let mut all: Vec<String> = names.chain(SYSTEM_SCHEMAS.map(String::from)).collect();
            all.sort();
            (Rows::of_text(&["Database"], all.into_iter().map(|name| vec![name])), 0)
        }
        Show::Keyspaces => (Rows::of_text(&["Database"], names.map(|name| vec![name])), 0),
        Show::Shards => {
            let shards = session.caller.keyspaces(view).flat_map(|keyspace| {
                keyspace
                    .serving(session.vars.target.tablet_type)
                    .map
                    .names()
                    .iter()
                    .map(|shard| vec![format!("{}/{shard}", keyspace.name)])
            });
            (Rows::of_text(&["Shards"], shards), 0)
        }
        Show::Tablets => (show_tablets(session, view), 6),
        Show::VSchemaTables => {
            let tables = selected(session, view)?.record.vschema.tables.keys();
            (Rows::of_text(&["Tables"], tables.map(|name| vec![name.clone()])), 0)
        }
        Show::VSchemaVindexes => return show_vindexes(session, text, view),
    };
    if let Some(pattern) = show.pattern(text)? {
        rows.rows.retain(|row| {
            row.get(filtered_by).and_then(Option::as_deref).is_some_and(|cell| like(&pattern, cell))
        });
    }
    Ok(rows)
}

fn selected<'a>(session: &Session, view: &'a View) -> Result<&'a Keyspace, ServerError> {
    session
        .vars
        .target
        .database
        .as_deref()
        .and_then(|name| view.keyspaces.get(name))
        .ok_or_else(no_database)
}

fn show_warnings(
    session: &mut Session,
    errors_only: bool,
    text: &Text<'_>,
) -> Result<Rows, ServerError> {
    let Limit { skip, take } = limit(text)?;
    session.vars.diagnostics.keep();
    let conditions = session
        .vars
        .diagnostics
        .conditions
        .iter()
        .filter(|condition| !errors_only || is_error(condition));
    let columns = vec![
        Column::text("Level", 7),
        Column::number("Code", field::LONG, 5),
        Column::text("Message", 512),
    ];
    Ok(Rows { columns, rows: conditions.skip(skip).take(take).cloned().collect() })
}

fn show_tablets(session: &Session, view: &View) -> Rows {
    let mut rows = Vec::new();
    for keyspace in session.caller.keyspaces(view) {
        for (name, shard) in &keyspace.shards {
            for tablet in shard.tablets() {
                let serves = keyspace
                    .record
                    .shards
                    .get(name)
                    .is_some_and(|kinds| kinds.contains(&tablet.tablet_type));
                let state =
                    if serves && tablet.verdict.is_ok() { "SERVING" } else { "NOT_SERVING" };
                let (alias, kind) = (&tablet.pool.alias, tablet.tablet_type.name().to_uppercase());
                let record = view
                    .snapshot
                    .shards
                    .get(&shard.id)
                    .filter(|record| record.primary.as_ref() == Some(alias));
                let since =
                    record.and_then(|record| record.primary_since.clone()).unwrap_or_default();
                let host = tablet.pool.address.host.clone();
                rows.push(vec![
                    alias.cell.clone(),
                    keyspace.name.to_string(),
                    name.to_string(),
                    kind,
                    state.into(),
                    alias.to_string(),
                    host,
                    since,
                ]);
            }
        }
    }
    Rows::of_text(
        &[
            "Cell",
            "Keyspace",
            "Shard",
            "TabletType",
            "State",
            "Alias",
            "Hostname",
            "PrimaryTermStartTime",
        ],
        rows,
    )
}

fn show_vindexes(session: &Session, text: &Text<'_>, view: &View) -> Result<Rows, ServerError> {
    let row = |first: String, name: &String, spec: &VindexSpec| {
        let params: Vec<String> =
            spec.params.iter().map(|(key, value)| format!("{key}={value}")).collect();
        vec![first, name.clone(), spec.kind.clone(), params.join("; "), spec.owner.clone()]
    };
    let Some(table) = vindexes_table(text)? else {
        let rows = session.caller.keyspaces(view).flat_map(|keyspace| {
            keyspace
                .record
                .vschema
                .vindexes
                .iter()
                .map(|(name, spec)| row(keyspace.name.to_string(), name, spec))
        });
        return Ok(Rows::of_text(&["Keyspace", "Name", "Type", "Params", "Owner"], rows));
    };
    let database =
        table.database_or(session.vars.target.database.as_deref()).ok_or_else(no_database)?;
    session.caller.account.require(database)?;
    let missing = || {
        Code::NO_SUCH_TABLE.with(format!("Table '{database}.{}' is not in the VSchema", table.name))
    };
    let vschema = &view.keyspaces.get(database).ok_or_else(missing)?.record.vschema;
    let entries = vschema.tables.get(&table.name).ok_or_else(missing)?.column_vindexes.iter();
    let rows = entries.filter_map(|entry| {
        Some(row(entry.columns().join(", "), &entry.name, vschema.vindexes.get(&entry.name)?))
    });
    Ok(Rows::of_text(&["Columns", "Name", "Type", "Params", "Owner"], rows))
}
