//! One read on several shards, with their rows put end to end.

use std::sync::Arc;

use super::relay::RowWindow;
use super::write::total;
use super::{Executor, OnFailure, Order, Part};
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::op::{Limit, Tier};
use crate::sql::control::Verb;
use crate::sql::expr::Constant;
use crate::sql::value::Value;
use crate::wire::error::{Code, ServerError};

/// How many rows the client skips, and how many it takes.
pub fn window(
    exec: &Executor<'_>,
    request: &Request<'_>,
    limit: Option<&Limit>,
) -> Result<(u64, u64), ServerError> {
    let Some(limit) = limit else {
        let take = request
            .number(exec.vars, "sql_select_limit")
            .filter(|_| request.plan.verb == Verb::Query);
        return Ok((0, take.unwrap_or(u64::MAX)));
    };
    let number = |constant| {
        let number = match request.value(constant, exec.vars) {
            Value::Integer(number) => Some(number),
            Value::Text(digits, _) if !matches!(constant, Constant::Literal(_)) => {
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

pub async fn scatter(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    limit: Option<&Limit>,
    shards: &[&Arc<Shard>],
) -> ExecResult {
    exec.vars.diagnostics.tier = Some(Tier::Scatter);
    let (skip, take) = window(exec, request, limit)?;
    let mut rows = RowWindow::joined(skip, take);
    let statement = match limit.filter(|_| skip > 0) {
        Some(limit) => limit.widened(request.splice(), skip.saturating_add(take)),
        None => request.whole(),
    };
    let parts: Vec<Part<'_>> = shards.iter().map(|shard| (*shard, &statement)).collect();
    exec.release_free();
    // In a transaction the shards go in turn, so that every client takes its locks in one order.
    let order = if exec.is_stateless() { Order::AtOnce } else { Order::InTurn };
    let outcomes = exec.fan_out(request, &parts, (order, OnFailure::Stop), &mut rows).await?;
    let ends: Vec<ResultEnd> =
        outcomes.into_iter().map(|(_, outcome)| outcome).collect::<Result<_, _>>()?;
    let sent = ends.last().and_then(|end| end.rows);
    // The rows that were skipped count as found.
    exec.vars.diagnostics.new_found_rows =
        sent.filter(|_| take > 0).map(|sent| sent + skip - rows.left_to_skip());
    Ok(ResultEnd { rows: sent, ..total(request, ends) })
}
