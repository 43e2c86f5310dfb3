//! Runs a planned statement on the shards. Each operator has a file, and works through an
//! [`Executor`]: it cannot commit, retry or reach a connection that it has not been handed.

mod batch;
mod context;
pub mod derived;
mod evaluate;
mod executor;
pub mod gather;
pub mod ids;
mod insert;
mod keys;
mod lookup;
mod merge;
pub mod relay;
pub mod retry;
pub mod route;
pub mod scatter;
mod stored_write;
pub mod tree;
mod write;

use self::batch::Read;
pub use self::context::with_one_clock;
pub use self::executor::{Executor, OnFailure, Order, Part};
use self::relay::RowWindow;
use self::tree::Leaf;
pub use self::write::total;
use super::client::ExecResult;
use super::session::request::Request;
use crate::cold::cold;
use crate::routing::op::{Keyed, Op, Reached};
use crate::sql::control::Verb;
use crate::wire::error::unsupported;

pub async fn run(exec: &mut Executor<'_>, request: &Request<'_>) -> ExecResult {
    let shard = match &request.plan.root {
        _ if request.plan.crossing.any() => return cold(run_tree(exec, request)).await,
        Op::Any => exec.any_shard(request),
        Op::Keyed(keyed) if keyed.new_ids.is_empty() => {
            match route::shards_at_once(exec, request, keyed) {
                Some(Reached { shards, may_move: false, .. }) if shards.len() == 1 => {
                    &request.serving().shards[shards[0]]
                }
                _ => return cold(run_tree(exec, request)).await,
            }
        }
        _ => return cold(run_tree(exec, request)).await,
    };
    let _turn = match batch::read(exec, request, shard).await? {
        Read::Answered(answer) => return Ok(answer.send(exec.client)),
        Read::Alone(turn) => turn,
    };
    exec.on_shard(request, shard, &request.whole(), &mut RowWindow::relayed()).await
}

/// Every way but the plain one to one shard.
async fn run_tree(exec: &mut Executor<'_>, request: &Request<'_>) -> ExecResult {
    match &request.plan.root {
        Op::Keyed(Keyed { lookup: Some(lookup), .. }) => {
            cold(lookup::run(exec, request, lookup)).await
        }
        _ => run_by_plan(exec, request).await,
    }
}

async fn run_by_plan(exec: &mut Executor<'_>, request: &Request<'_>) -> ExecResult {
    let leaf = tree::walk(exec, request).await?;
    let new_ids = ids::read_new_ids(exec, request, leaf.new_ids)?;
    let is_gather = matches!(leaf.op(), Op::Gather(_));
    let end = if exec.reads_consistently(request) && (is_gather || leaf.shards.len() > 1) {
        let shards = (!is_gather).then_some(leaf.shards.as_slice());
        let read = async |exec: &mut Executor<'_>, request: &Request<'_>| {
            run_leaf(exec, request, &leaf).await
        };
        cold(exec.read_consistently(request, shards, read)).await?
    } else {
        run_leaf(exec, request, &leaf).await?
    };
    if end.ok.affected_rows > 0 {
        ids::raise_past(exec, request, new_ids).await;
    }
    Ok(end)
}

async fn run_leaf(exec: &mut Executor<'_>, request: &Request<'_>, leaf: &Leaf<'_>) -> ExecResult {
    match (leaf.op(), leaf.shards.as_slice()) {
        (Op::Insert(plan), _) => insert::insert(exec, request, plan).await,
        (Op::Broadcast(plan), _) => cold(write::broadcast(exec, request, plan)).await,
        (Op::Merge(plan), shards) => cold(merge::merge(exec, request, plan, shards)).await,
        (Op::Gather(_) | Op::Rewrite(_), _) => cold(gather::gather(exec, request, leaf.op())).await,
        (Op::Unreadable, _) => {
            exec.describe(request).await?;
            let what = "this statement on a sharded keyspace: it cannot tell which tables it uses";
            Err(unsupported(what).into())
        }
        (_, [shard]) => {
            exec.on_shard(request, shard, &request.whole(), &mut RowWindow::relayed()).await
        }
        (Op::Scatter(limit), shards) if request.plan.verb == Verb::Query => {
            let request = &context::for_shards(exec, request).await?;
            scatter::scatter(exec, request, limit.as_ref(), shards).await
        }
        (_, shards) => {
            let request = &context::for_shards(exec, request).await?;
            write::on_all(exec, request, shards).await
        }
    }
}
