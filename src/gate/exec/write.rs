//! One write on several shards, which succeeds or fails whole.

use std::sync::Arc;

use super::relay::RowWindow;
use super::{Executor, OnFailure, Order, Part, context, insert};
use crate::backend::failure::{Failure, FailureKind, Progress};
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::request::{Membership, Request};
use crate::gate::txn::spans_shards;
use crate::health::shard::Shard;
use crate::routing::op::{Broadcast, Tier};
use crate::wire::error::Code;

/// The reply to a statement from those of its parts. The copies of a reference table count once.
pub fn total(request: &Request<'_>, ends: Vec<ResultEnd>) -> ResultEnd {
    let counted = if request.plan.is_broadcast() { 1 } else { ends.len() };
    sum(ends.into_iter().take(counted))
}

pub(super) fn sum(ends: impl Iterator<Item = ResultEnd>) -> ResultEnd {
    let add = |mut sum: ResultEnd, part: ResultEnd| {
        sum.ok.absorb(&part.ok);
        sum
    };
    ends.reduce(add).unwrap_or_default()
}

/// A write to a reference table, which must do the very same on every shard.
/// One that searches runs at REPEATABLE READ, so that no row appears between two shards' searches.
pub(super) async fn broadcast(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &Broadcast,
) -> ExecResult {
    let mut request = context::for_shards(exec, request).await?;
    if plan.searches && !request.is_write_back && request.reads_committed(exec.vars) {
        request.fix(exec.vars, "transaction_isolation", "REPEATABLE-READ");
    }
    match &plan.insert {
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
    if !exec.may_span(request) {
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
    if let Some(first) = ends.first().filter(|_| request.plan.is_broadcast()) {
        let warnings = usize::from(first.ok.warnings);
        exec.vars.diagnostics.new_conditions.truncate(conditions + warnings);
    }
    Ok(ends)
}

/// Rows that a gather has found on one shard must be changed alike on all.
fn check_copies(request: &Request<'_>, ends: &[ResultEnd]) -> Result<(), Failure> {
    let differ = |pair: &[ResultEnd]| pair[0].ok.affected_rows != pair[1].ok.affected_rows;
    if !(request.plan.is_broadcast() && request.is_write_back && ends.windows(2).any(differ)) {
        return Ok(());
    }
    let words = "the write would not change every copy of a reference table alike, so it is undone; compare them with `shardgate doctor`";
    Err(Failure::new(FailureKind::CopiesDiffer, Code::GENERAL.with(words)))
}
