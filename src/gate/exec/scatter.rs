//! One read on several shards, with their rows put end to end.

use std::sync::Arc;

use super::relay::RowWindow;
use super::write::total;
use super::{Executor, OnFailure, Order, Part};
use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::plan::{Keyed, Route, Tier};
use crate::sql::control::Verb;
use crate::sql::splice::Edit;
use crate::sql::value::Value;
use crate::wire::error::Code;

/// How many rows the client skips, and how many it takes.
pub(super) fn window(exec: &Executor<'_>, request: &Request<'_>) -> Result<(u64, u64), Failure> {
    let Route::Keyed(Keyed { limit: Some(limit), .. }) = &request.plan.route else {
        let take =
            exec.vars.number("sql_select_limit").filter(|_| request.plan.verb == Verb::Query);
        return Ok((0, take.unwrap_or(u64::MAX)));
    };
    let number = |constant| {
        let number = match request.value(constant, exec.vars) {
            Value::Integer(number) => Some(number),
            Value::Text(digits, _)
                if !matches!(constant, crate::sql::expr::Constant::Literal(_)) =>
            {
                crate::sql::value::integer(&digits)
            }
            _ => None,
        };
        number
            .and_then(|number| u64::try_from(number).ok())
            .ok_or_else(|| Code::WRONG_ARGUMENTS.with("Incorrect arguments to LIMIT"))
    };
    Ok((limit.offset.map_or(Ok(0), number)?, number(limit.count)?))
}

/// The statement for each shard, and the rows of them all that the client wants.
pub fn with_limit<'a>(
    exec: &Executor<'_>,
    request: &Request<'a>,
) -> Result<(Request<'a>, RowWindow), Failure> {
    let (skip, take) = window(exec, request)?;
    let mut request = request.clone();
    if let (1.., Route::Keyed(Keyed { limit: Some(limit), .. })) = (skip, &request.plan.route) {
        request.edits.push(Edit {
            span: limit.span.clone(),
            sql: skip.saturating_add(take).to_string().into(),
        });
        request.edits.sort_by_key(|edit| (edit.span.start, edit.span.end));
    }
    Ok((request, RowWindow::joined(skip, take)))
}

pub async fn scatter(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    shards: &[&Arc<Shard>],
) -> ExecResult {
    exec.vars.diagnostics.tier = Some(Tier::Scatter);
    let (request, mut rows) = with_limit(exec, request)?;
    let statement = request.whole();
    let parts: Vec<Part<'_>> = shards.iter().map(|shard| (*shard, &statement)).collect();
    exec.release_free();
    // In a transaction the shards go in turn, so that every client takes its locks in one order.
    let order = if exec.is_stateless() { Order::AtOnce } else { Order::InTurn };
    let outcomes = exec.fan_out(&request, &parts, (order, OnFailure::Stop), &mut rows).await?;
    let ends: Vec<ResultEnd> =
        outcomes.into_iter().map(|(_, outcome)| outcome).collect::<Result<_, _>>()?;
    let sent = ends.last().and_then(|end| end.rows);
    Ok(ResultEnd { rows: sent, ..total(&request, ends) })
}
