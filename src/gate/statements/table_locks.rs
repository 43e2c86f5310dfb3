//! `LOCK TABLES` and table maintenance, which commit first and go to every shard.

use std::sync::Arc;

use super::transaction::commit_before;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::relay::RowWindow;
use crate::gate::exec::{Executor, OnFailure, Order, Part, ids, scatter};
use crate::gate::session::Session;
use crate::gate::session::request::{Membership, Request};
use crate::health::shard::Shard;
use crate::routing::op::Op;

fn shards<'a>(exec: &Executor<'_>, request: &Request<'a>) -> Vec<&'a Arc<Shard>> {
    match &request.plan.root {
        Op::All => request.serving().shards.iter().collect(),
        Op::At(id) => vec![request.serving().shard_of(id)],
        _ => vec![exec.any_shard(request)],
    }
}

/// `ANALYZE TABLE` and the like.
pub(super) async fn maintain(session: &mut Session, request: &Request<'_>) -> ExecResult {
    commit_before(session, request).await?;
    let exec = &mut session.executor();
    let shards = shards(exec, request);
    scatter::scatter(exec, &request.with_membership(Membership::Outside), None, &shards).await
}

pub(super) async fn lock_tables(session: &mut Session, request: &Request<'_>) -> ExecResult {
    commit_before(session, request).await?;
    session.driver().unlock_tables().await?;
    let request = &request.with_membership(Membership::Outside);
    let exec = &mut session.executor();
    ids::survey_ids(exec, request).await?;
    let statement = request.whole();
    let parts: Vec<Part<'_>> =
        shards(exec, request).into_iter().map(|shard| (shard, &statement)).collect();
    let manner = (Order::InTurn, OnFailure::Stop);
    for (number, outcome) in
        exec.fan_out(request, &parts, manner, &mut RowWindow::relayed()).await?
    {
        if let Err(failure) = outcome {
            session.driver().unlock_tables().await?;
            return Err(failure);
        }
        if let Some(id) = session.conns.find_for(request, parts[number].0) {
            session.conns.get_mut(id)?.pins.locked_tables = true;
        }
    }
    Ok(ResultEnd::default())
}
