//! Gives AUTO_INCREMENT ids to rows, and keeps later ids above those that a client gives.

use super::Executor;
use super::evaluate::{Question, store_and_read};
use crate::backend::failure::Failure;
use crate::catalog::ids::{Pending, Stride};
use crate::gate::client::ExecResult;
use crate::gate::session::request::Request;
use crate::routing::insert::{Cell, Fill, Fills, IdColumn, InsertPlan};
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

fn stride(exec: &Executor<'_>) -> Stride {
    let setting = |name| exec.vars.number(name).unwrap_or(1);
    Stride { step: setting("auto_increment_increment"), offset: setting("auto_increment_offset") }
}

/// Finds the highest ids of the tables in a LOCK TABLES while the gate can still read them.
pub async fn survey_ids(exec: &Executor<'_>, request: &Request<'_>) -> Result<(), Failure> {
    let Some(model) = request.model() else { return Ok(()) };
    for name in (0..request.text.len()).filter_map(|at| request.text.name(at)) {
        let table = model.schema.as_ref().and_then(|schema| schema.tables.get(&name));
        let id =
            table.and_then(|table| model.id_column(&name, table)).filter(|id| !id.auto_increment);
        if let Some(column) = id.and_then(|id| IdColumn::new(&name, id).ok()) {
            exec.caller.gate.ids.raise_past(request.keyspace, &column, 0).await?;
        }
    }
    Ok(())
}

/// An UPDATE that sets AUTO_INCREMENT columns. If it changes a row, later ids stay above its.
pub(super) async fn update_ids(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    new_ids: &[(IdColumn, Constant)],
) -> ExecResult {
    let read = |(column, constant): &(IdColumn, Constant)| {
        let odd = || {
            unsupported(format_args!(
                "setting AUTO_INCREMENT column `{}` to anything but an integer",
                column.name
            ))
        };
        whole_number(&request.value(*constant, exec.vars)).ok_or_else(odd)
    };
    let ids = new_ids.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let end = super::spread(exec, request).await?;
    if end.ok.affected_rows == 0 {
        return Ok(end);
    }
    for ((column, _), id) in new_ids.iter().zip(ids) {
        // The write is done. The next survey of the table makes up for a failure here.
        if let Err(failure) = exec.caller.gate.ids.raise_past(request.keyspace, column, id).await {
            tracing::warn!(table = column.table, error = %failure.error, "cannot raise the id counter");
        }
    }
    Ok(end)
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
    for (index, row) in plan.rows.iter().enumerate() {
        if let Cell::Given(_, constant) = row.id {
            let value =
                constant.map_or(Value::Unknown, |constant| request.value(constant, exec.vars));
            ids[index] = whole_number(&value);
            unknown.extend((ids[index].is_none() && value != Value::Null).then_some(index));
        }
    }
    if !unknown.is_empty() {
        let cells = unknown.iter().map(|&row| &plan.rows[row].id).collect();
        let select = "CAST(v AS BINARY)".into();
        let question = Question {
            table: &plan.table,
            column: &column.name,
            cells,
            ignore: plan.ignore,
            null_as_zero: true,
            select,
        };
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
    if !exec.vars.settings().get("sql_mode").unwrap_or_default().contains("NO_AUTO_VALUE_ON_ZERO") {
        for id in &mut ids {
            id.take_if(|id| *id == 0);
        }
    }
    let generated: Vec<usize> = (0..ids.len()).filter(|&row| ids[row].is_none()).collect();
    let pending =
        exec.caller.gate.ids.assign(request.keyspace, column, &mut ids, stride(exec)).await?;
    for row in generated {
        fills[row].id = ids[row].map(|id| Fill::Id(id as u64));
    }
    Ok((ids, pending))
}
