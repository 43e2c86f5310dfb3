//! One read on several shards, with their rows put end to end.

use std::sync::Arc;

use super::executor::ShardStreams;
use super::relay::RowWindow;
use super::write::total;
use super::{Executor, OnFailure, Order, Part};
use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::op::{Limit, Tier};
use crate::sql::control::Verb;
use crate::sql::expr::Constant;
use crate::sql::value::Value;
use crate::wire::cells::Cells;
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
    let mut end = None;
    if shards.iter().all(|shard| exec.is_bound_to(request, shard))
        && !exec.is_stateless()
        && locks_no_row(exec, request)
    {
        end = side_by_side(exec, request, &parts, &mut rows).await?;
    }
    let end = match end {
        Some(end) => end,
        None => relay_each(exec, request, &parts, &mut rows).await?,
    };
    // The rows that were skipped count as found.
    exec.vars.diagnostics.new_found_rows =
        end.rows.filter(|_| take > 0).map(|sent| sent + skip - rows.left_to_skip());
    Ok(end)
}

async fn relay_each(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    parts: &[Part<'_>],
    rows: &mut RowWindow,
) -> ExecResult {
    // A session with state goes in turn: all transactions then take their locks in one order, and a read
    // that brings a shard into one can be repeated if its connection is lost.
    let order = if exec.is_stateless() { Order::AtOnce } else { Order::InTurn };
    let outcomes = exec.fan_out(request, parts, (order, OnFailure::Stop), rows).await?;
    let ends: Vec<ResultEnd> =
        outcomes.into_iter().map(|(_, outcome)| outcome).collect::<Result<_, _>>()?;
    Ok(ResultEnd { rows: ends.last().and_then(|end| end.rows), ..total(request, ends) })
}

fn locks_no_row(exec: &Executor<'_>, request: &Request<'_>) -> bool {
    request.plan.is_harmless()
        && !(request.plan.has_lock_clause || request.plan.names_views)
        && request.isolation(exec.vars) != Some("SERIALIZABLE")
        && !exec.txn().has_chosen_high_isolation()
}

/// For a session that must keep its connections, so that every reply is read to its end even after an
/// error. `None`, with nothing sent, if the shards' columns differ.
async fn side_by_side(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    parts: &[Part<'_>],
    rows: &mut RowWindow,
) -> Result<Option<ResultEnd>, Failure> {
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let pass_on = async |exec: &mut Executor<'_>, streams: &mut ShardStreams| {
        if streams.columns_differ {
            return Ok(false);
        }
        exec.client.column_definitions(streams.definitions.iter());
        let mut row = Cells::default();
        for number in 0..streams.len() {
            while !rows.is_full() && exec.next_row(streams, number, &mut row).await? {
                if rows.admit() {
                    exec.client.row(|out| out.extend_from_slice(&row.packet));
                }
                if exec.client.is_full() {
                    exec.client.flush().await?;
                }
            }
        }
        Ok(true)
    };
    let (true, end) = exec.read_streams(request, parts, Order::AtOnce, pass_on).await? else {
        exec.vars.diagnostics.new_conditions.truncate(conditions);
        return Ok(None);
    };
    Ok(Some(ResultEnd { rows: Some(rows.sent()), ..end }))
}
