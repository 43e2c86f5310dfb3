//! Gives AUTO_INCREMENT ids to rows, and keeps later ids above those that a client gives.

use super::Executor;
use super::evaluate::store_and_read;
use crate::backend::failure::Failure;
use crate::catalog::ids::{Pending, Stride};
use crate::gate::session::request::Request;
use crate::routing::insert::{Cell, Fill, Fills, IdColumn, InsertPlan, Question};
use crate::sql::expr::Constant;
use crate::sql::value::{self, Value};
use crate::wire::error::unsupported;

fn whole_number(value: &Value<'_>) -> Option<i128> {
    match value {
        Value::Integer(number) | Value::Whole(number) => Some(*number),
        Value::Text(digits, _) => value::integer(digits),
        _ => None,
    }
}

fn stride(exec: &Executor<'_>, request: &Request<'_>) -> Stride {
    let setting = |name| request.number(exec.vars, name).unwrap_or(1);
    Stride { step: setting("auto_increment_increment"), offset: setting("auto_increment_offset") }
}

/// Finds the highest ids of the tables in a LOCK TABLES while the gate can still read them.
pub async fn survey_ids(exec: &Executor<'_>, request: &Request<'_>) -> Result<(), Failure> {
    let Some(model) = request.model() else { return Ok(()) };
    for name in request.text.names() {
        let table = model.schema.as_ref().and_then(|schema| schema.tables.get(&name));
        let id =
            table.and_then(|table| model.id_column(&name, table)).filter(|id| !id.auto_increment);
        if let Some(column) = id.and_then(|id| IdColumn::new(&name, id).ok()) {
            exec.caller.gate.ids.raise_past(request.keyspace, &column, 0).await?;
        }
    }
    Ok(())
}

/// The values that an UPDATE gives to AUTO_INCREMENT columns.
pub(super) fn read_new_ids<'a>(
    exec: &Executor<'_>,
    request: &Request<'_>,
    new_ids: &'a [(IdColumn, Constant)],
) -> Result<Vec<(&'a IdColumn, i128)>, Failure> {
    let read = |(column, constant): &'a (IdColumn, Constant)| {
        let odd = || {
            unsupported(format_args!(
                "setting AUTO_INCREMENT column `{}` to anything but an integer",
                column.name
            ))
        };
        Ok((column, whole_number(&request.value(*constant, exec.vars)).ok_or_else(odd)?))
    };
    new_ids.iter().map(read).collect()
}

/// Keeps later ids above those that an UPDATE has stored.
pub(super) async fn raise_past(
    exec: &Executor<'_>,
    request: &Request<'_>,
    ids: Vec<(&IdColumn, i128)>,
) {
    for (column, id) in ids {
        // The write is done. The next survey of the table makes up for a failure here.
        if let Err(failure) = exec.caller.gate.ids.raise_past(request.keyspace, column, id).await {
            tracing::warn!(table = column.table, error = %failure.error, "cannot raise the id counter");
        }
    }
}

/// The id of every row, given or generated.
pub(super) async fn give_ids(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    column: &IdColumn,
    fills: &mut [Fills],
) -> Result<(Vec<Option<i128>>, Pending), Failure> {
    let mut ids = vec![None; plan.rows.len()];
    let mut unknown = Vec::new();
    let keeps_zero = request.sql_mode(exec.vars).has("NO_AUTO_VALUE_ON_ZERO");
    for (index, row) in plan.rows.iter().enumerate() {
        if keeps_zero && matches!(row.id, Cell::Default(_)) {
            ids[index] = Some(0);
        }
        if let Cell::Given(_, constant) = row.id {
            let value =
                constant.map_or(Value::Unknown, |constant| request.value(constant, exec.vars));
            ids[index] = whole_number(&value);
            unknown.extend((ids[index].is_none() && value != Value::Null).then_some(index));
        }
    }
    if !unknown.is_empty() {
        let question = Question::about_ids(plan, column, &unknown);
        for (&row, answer) in
            unknown.iter().zip(store_and_read(exec, request, question).await?.rows)
        {
            ids[row] = answer
                .into_iter()
                .flatten()
                .next()
                .and_then(|digits| value::integer(&digits))
                .filter(|id| *id != 0);
            // An expression is evaluated once; a constant stays, with any warning that it earns.
            if matches!(plan.rows[row].id, Cell::Given(_, None)) {
                fills[row].id = ids[row].map(|id| Fill::Sql(id.to_string()));
            }
        }
    }
    if !keeps_zero {
        for id in &mut ids {
            id.take_if(|id| *id == 0);
        }
    }
    let generated: Vec<usize> = (0..ids.len()).filter(|&row| ids[row].is_none()).collect();
    let pending = exec
        .caller
        .gate
        .ids
        .assign(request.keyspace, column, &mut ids, stride(exec, request))
        .await?;
    for row in generated {
        fills[row].id = ids[row].map(|id| Fill::Id(id as u64));
    }
    Ok((ids, pending))
}

/// Runs one part of an INSERT, and notes the first id that any part generates. `LAST_INSERT_ID()`
/// gives that only once the whole statement has ended.
pub(super) async fn noting_first_id<'e, T>(
    exec: &mut Executor<'e>,
    request: &Request<'_>,
    first: &mut Option<u64>,
    part: impl AsyncFnOnce(&mut Executor<'e>) -> T,
) -> T {
    let (earlier, effects) = (exec.vars.insert_id, &request.plan.scan.effects);
    // A new id may equal the earlier one, but is never 0.
    let before = if effects.reads_insert_id || effects.opaque { earlier } else { 0 };
    exec.vars.insert_id = before;
    let outcome = part(exec).await;
    let after = std::mem::replace(&mut exec.vars.insert_id, earlier);
    *first = first.or((after != before).then_some(after));
    outcome
}
