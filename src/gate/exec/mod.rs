//! Runs a planned statement on the shards. Each operator has a file, and works through an
//! [`Executor`]: it cannot commit, retry or reach a connection that it has not been handed.

pub mod derived;
mod evaluate;
mod executor;
pub mod gather;
pub mod ids;
mod insert;
pub mod merge;
pub mod relay;
pub mod retry;
pub mod route;
pub mod scatter;
mod write;

use std::sync::Arc;

pub use self::evaluate::with_one_clock;
pub use self::executor::{Executor, OnFailure, Order, Part};
use self::relay::RowWindow;
pub use self::write::total;
use super::client::ExecResult;
use super::session::request::Request;
use crate::cold::cold;
use crate::health::shard::Shard;
use crate::routing::plan::{Reached, Route, Tier};
use crate::sql::control::Verb;
use crate::wire::error::unsupported;

pub async fn run(exec: &mut Executor<'_>, request: &Request<'_>) -> ExecResult {
    let shard = match &request.plan.route {
        Route::Any => exec.any_shard(request),
        Route::Keyed(keyed) if keyed.new_ids.is_empty() => {
            match route::shards_at_once(exec, request, keyed) {
                Some(Reached { shards, may_move: false, .. }) if shards.len() == 1 => {
                    &request.serving().shards[shards[0]]
                }
                _ => return cold(spread(exec, request)).await,
            }
        }
        Route::Keyed(keyed) => return cold(ids::update_ids(exec, request, &keyed.new_ids)).await,
        _ => return cold(spread(exec, request)).await,
    };
    exec.on_shard(request, shard, &request.whole(), &mut RowWindow::relayed()).await
}

/// Every route but the plain way to one shard.
async fn spread(exec: &mut Executor<'_>, request: &Request<'_>) -> ExecResult {
    let serving = request.serving();
    let shards: Vec<&Arc<Shard>> = match &request.plan.route {
        Route::Insert(insert) => return insert::insert(exec, request, insert).await,
        Route::Broadcast(insert) => {
            return cold(write::broadcast(exec, request, insert.as_deref())).await;
        }
        Route::Unreadable => {
            exec.describe(request).await?;
            let what = "this statement on a sharded keyspace: it cannot tell which tables it uses";
            return Err(unsupported(what).into());
        }
        Route::Any => vec![exec.any_shard(request)],
        Route::At(id) => vec![serving.shard_of(id)],
        Route::All => serving.shards.iter().collect(),
        Route::Gather => return cold(gather::gather(exec, request)).await,
        Route::Keyed(keyed) => match route::reach(exec, request, keyed).await? {
            (_, Some(Tier::Gather)) => return cold(gather::gather(exec, request)).await,
            (shards, Some(tier)) if tier == Tier::Merge || exec.tolerates_errors(request) => {
                return cold(merge::merge(exec, request, &shards)).await;
            }
            (shards, _) => shards,
        },
    };
    if let [shard] = shards.as_slice() {
        return exec.on_shard(request, shard, &request.whole(), &mut RowWindow::relayed()).await;
    }
    let request = &evaluate::with_one_clock(exec, request).await?;
    match request.plan.verb {
        Verb::Query => scatter::scatter(exec, request, &shards).await,
        _ => write::on_all(exec, request, &shards).await,
    }
}
