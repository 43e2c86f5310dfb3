//! One write on several shards, which succeeds or fails whole.

use std::sync::Arc;

use super::evaluate::with_one_clock;
use super::relay::RowWindow;
use super::{Executor, OnFailure, Order, Part, gather, insert};
use crate::backend::failure::{Failure, FailureKind, Progress};
use crate::cold::cold;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::request::{Membership, Request};
use crate::gate::txn::spans_shards;
use crate::health::shard::Shard;
use crate::routing::insert::InsertPlan;
use crate::routing::plan::{Route, Tier};
use crate::wire::error::{Code, unsupported};
use crate::wire::rows::Row;

fn is_broadcast(request: &Request<'_>) -> bool {
    matches!(request.plan.route, Route::Broadcast(_))
}

/// The reply to a statement from those of its parts. The copies of a reference table count once.
pub fn total(request: &Request<'_>, ends: Vec<ResultEnd>) -> ResultEnd {
    let counted = if is_broadcast(request) { 1 } else { ends.len() };
    let sum = |mut sum: ResultEnd, part: ResultEnd| {
        sum.ok.absorb(&part.ok);
        sum
    };
    ends.into_iter().take(counted).reduce(sum).unwrap_or_default()
}

/// A write to a reference table, which must do the very same on every shard.
///
/// The first shard puts all such writes in one order, by its locks. Under READ COMMITTED it locks
/// no gaps, so a row could appear between a search there and the same search on the next shard.
/// A write that searches therefore runs at REPEATABLE READ, or where it is too late for that, finds
/// its rows once, by a gather. So does one that each shard would `IGNORE` other rows of.
pub(super) async fn broadcast(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    insert: Option<&InsertPlan>,
) -> ExecResult {
    let searches = request.plan.searches_reference && !request.is_write_back;
    let reads_committed = request.reads_committed(exec.vars);
    let may_miss_rows =
        exec.txn().has_low_isolation() || (reads_committed && !exec.txn().autocommits());
    if searches && (may_miss_rows || request.plan.ignores_by_copy) {
        return cold(gather::gather(exec, request)).await;
    }
    let mut request = with_one_clock(exec, request).await?;
    if searches && reads_committed {
        request.fix(exec.vars, "transaction_isolation", "REPEATABLE-READ");
    }
    match insert {
        Some(plan) => insert::insert(exec, &request, plan).await,
        None => on_all(exec, &request, &Vec::from_iter(&request.serving().shards)).await,
    }
}

/// The same statement on each of these shards.
pub(super) async fn on_all(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    shards: &[&Arc<Shard>],
) -> ExecResult {
    let statement = request.whole();
    let parts: Vec<Part<'_>> = shards.iter().map(|shard| (*shard, &statement)).collect();
    Ok(total(request, write(exec, request, &parts).await?))
}

/// Runs the parts in shard order, which keeps two such writes from deadlocking.
pub(super) async fn write(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    parts: &[Part<'_>],
) -> Result<Vec<ResultEnd>, Failure> {
    if let [(shard, statement)] = parts {
        return Ok(vec![
            exec.on_shard(request, shard, statement, &mut RowWindow::relayed()).await?,
        ]);
    }
    exec.vars.diagnostics.tier.get_or_insert(Tier::Scatter);
    if !(exec.caller.gate.settings().cross_shard_transactions || is_broadcast(request)) {
        return Err(spans_shards());
    }
    if exec.is_stateless() {
        // It waits for a full pool now, while it holds no lock.
        let shards: Vec<&Arc<Shard>> = parts.iter().map(|(shard, _)| *shard).collect();
        let outside = request.with_membership(Membership::Outside);
        exec.connect_all(&outside, &shards, OnFailure::Stop).await?;
    }
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let is_own_transaction = exec.txn().autocommits();
    let mut failed_part = None;
    let written = exec.atomically(async |exec| {
        let manner = (Order::InTurn, OnFailure::Stop);
        let outcomes = exec.fan_out(request, parts, manner, &mut RowWindow::relayed()).await?;
        failed_part = outcomes.iter().position(|(_, outcome)| outcome.is_err());
        let ends =
            outcomes.into_iter().map(|(_, outcome)| outcome).collect::<Result<Vec<_>, _>>()?;
        check_ignored(request, &ends, &exec.vars.diagnostics.new_conditions[conditions..])?;
        check_copies(request, &ends).map(|()| ends)
    });
    let ends = written.await.map_err(|failure| match (failure.progress, failed_part) {
        (Progress::Undone, Some(part)) if is_own_transaction => {
            let place = format_args!("shard {}", parts[part].0.id);
            Failure::not_sent(failure.kind, place, "connection lost; nothing was committed")
                .with_progress(Progress::Undone)
        }
        _ => failure,
    })?;
    if let Some(first) = ends.first().filter(|_| is_broadcast(request)) {
        let warnings = usize::from(first.ok.warnings);
        exec.vars.diagnostics.new_conditions.truncate(conditions + warnings);
    }
    Ok(ends)
}

/// An upsert with `IGNORE` skips a row only on the shards that have children of it.
fn check_ignored(
    request: &Request<'_>,
    ends: &[ResultEnd],
    warnings: &[Row],
) -> Result<(), Failure> {
    if !(request.plan.ignores_by_copy && request.text.is(0, "INSERT")) {
        return Ok(());
    }
    let is_referenced =
        |warning: &Row| matches!(warning.get(1), Some(Some(code)) if code == b"1451");
    let raised: usize = ends.iter().map(|end| usize::from(end.ok.warnings)).sum();
    // Past `max_error_count`, the warning that tells may be missing.
    if warnings.iter().any(is_referenced) || warnings.len() < raised {
        let what = "IGNORE on a reference table's row that a foreign key holds; use UPDATE IGNORE";
        return Err(unsupported(what).into());
    }
    Ok(())
}

/// Rows that a gather has found on one shard must be changed alike on all.
fn check_copies(request: &Request<'_>, ends: &[ResultEnd]) -> Result<(), Failure> {
    let differ = |pair: &[ResultEnd]| pair[0].ok.affected_rows != pair[1].ok.affected_rows;
    if !(is_broadcast(request) && request.is_write_back && ends.windows(2).any(differ)) {
        return Ok(());
    }
    let words = "the write would not change every copy of a reference table alike, so it is undone; compare them with `shardgate doctor`";
    Err(Failure::new(FailureKind::CopiesDiffer, Code::GENERAL.with(words)))
}
