//! `SELECT NEXT VALUE`, from a sequence table or from the ids that the gate makes for a table.

use super::vschema::writable;
use crate::backend::failure::Failure;
use crate::catalog::Keyspace;
use crate::catalog::ids::{Stored, Stride};
use crate::catalog::rules;
use crate::gate::exec::Executor;
use crate::gate::session::request::Request;
use crate::routing::insert::IdColumn;
use crate::routing::model::Model;
use crate::routing::redirect::Named;
use crate::sql::control::next_value::{Count, NextValue};
use crate::sql::quote;
use crate::sql::value::Value;
use crate::topology::names::TabletType;
use crate::topology::table_work::is_hidden;
use crate::wire::error::{Code, unsupported};
use crate::wire::field;
use crate::wire::rows::{Column, Rows};

const MAX_NEXT_VALUES: usize = 100_000;

pub fn rows(value: Option<u64>) -> Rows {
    let column = Column::number("nextval", field::LONGLONG, 20).signed();
    Rows {
        columns: vec![column],
        rows: value.map(|value| vec![Some(value.to_string().into())]).into_iter().collect(),
    }
}

/// Returns the first of the ids.
pub(super) async fn next_value(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    next: NextValue,
) -> Result<u64, Failure> {
    let view = request.view;
    let object = next.table(request.text)?;
    let count = match next.count {
        Count::One => Value::Integer(1),
        Count::Given(constant) => request.value(constant, exec.vars),
        Count::NotConstant => Value::Unknown,
    };
    let count = match count {
        Value::Integer(count) if (1..=MAX_NEXT_VALUES as i128).contains(&count) => count as usize,
        _ => {
            let words = "NEXT VALUES takes a count from 1 to 100,000";
            return Err(Code::WRONG_ARGUMENTS.with(words).into());
        }
    };
    let keyspace = writable((exec.caller, &exec.vars.target), &object, view)?;
    let qualified = format!("{}.{}", keyspace.name, object.name);
    // The gate makes a table's ids, so the table's sequence must come from the same counter.
    let mut counters = Vec::new();
    // A table that is moving has its counter where its writes go.
    let is_live = |model: &Model, name: &String| {
        let named = Named {
            database: model.name.to_string(),
            name: name.clone(),
            is_routine: false,
            is_queried: false,
        };
        !is_hidden(&model.name) && *rules::keyspace_of(&view.snapshot, &named, false) == *model.name
    };
    for model in view.planning(TabletType::Primary).0.values() {
        for (name, spec) in &model.vschema.tables {
            let sequence = spec.auto_increment.as_ref().map(|auto| auto.sequence.replace('`', ""));
            let is_itself = model.name == keyspace.name && *name == object.name;
            let definition = model.schema.as_ref().and_then(|schema| schema.table(name));
            let id = definition
                .and_then(|table| model.numbered_column(name, table))
                .filter(|id| model.spread || !id.auto_increment);
            if let Some(id) = id.filter(|_| {
                (is_itself || sequence.is_some_and(|own| own == qualified || own == object.name))
                    && is_live(model, name)
            }) {
                counters
                    .extend(view.keyspaces.get(&model.name).zip(Some(IdColumn::new(name, id)?)));
            }
        }
    }
    match counters.as_slice() {
        [] if keyspace.record.vschema.is_sequence(&object.name) => {
            advance_sequence(exec, request, keyspace, &object.name, count).await
        }
        [] => Err(unsupported(format_args!(
            "NEXT VALUE from `{}`: name a sequence of the VSchema, or a table whose ids the gate makes",
            object.name
        ))
        .into()),
        [(keyspace, column)] => take_ids(exec, keyspace, column, count).await,
        _ => Err(unsupported(format_args!(
            "NEXT VALUE from `{}`, which several tables share; name the table instead",
            object.name
        ))
        .into()),
    }
}

/// Takes ids from the counter that the gate keeps for a table, and returns the first.
async fn take_ids(
    exec: &Executor<'_>,
    keyspace: &Keyspace,
    column: &IdColumn,
    count: usize,
) -> Result<u64, Failure> {
    exec.caller.require_write(&keyspace.name)?;
    let counters = &exec.caller.gate.ids;
    let mut ids = vec![None; count];
    let assigned = counters.assign(keyspace, column, &mut ids, Stride { step: 1, offset: 1 }).await;
    let pending = assigned.map_err(|mut failure| {
        // That is an INSERT's error for used-up ids. Here no row could be a duplicate.
        if failure.error.is(Code::DUPLICATE) {
            failure.error.code = Code::NO_MORE_IDS;
        }
        failure
    })?;
    counters.settle(keyspace, column, pending, Stored::All).await;
    Ok(ids.into_iter().flatten().next().unwrap_or_default() as u64)
}

/// On a connection of its own, so that no rollback gives the ids out again.
async fn advance_sequence(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    keyspace: &Keyspace,
    table: &str,
    count: usize,
) -> Result<u64, Failure> {
    let identity = exec.caller.identity(keyspace)?;
    let request = &Request {
        keyspace,
        identity,
        tablet_type: TabletType::Primary,
        targeted: None,
        ..request.clone()
    };
    let sql = format!(
        "UPDATE {} SET next_id = LAST_INSERT_ID(next_id) + {count} WHERE id = 0",
        quote::name(table)
    );
    let advanced = exec
        .with_scratch(request, async |exec, scratch| {
            scratch.commit_each_statement();
            exec.execute_on_scratch(request, scratch, sql).await
        })
        .await;
    match advanced? {
        ok if ok.affected_rows == 1 => Ok(ok.insert_id),
        _ => Err(Code::GENERAL
            .with(format!("sequence `{table}` needs one row, with id 0 and a next_id"))
            .into()),
    }
}
