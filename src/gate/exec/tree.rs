//! Walks a plan's tree by the statement's values, down to the operator that runs it. Running a
//! statement and printing it both start here, so that the two cannot differ.

use std::sync::Arc;

use super::{Executor, route};
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::gather::Fallbacks;
use crate::routing::insert::{IdColumn, InsertPlan};
use crate::routing::key::{KeyColumn, Purpose};
use crate::routing::op::{Broadcast, Op, Strategy};
use crate::routing::plan::{across_shards, uses_ranks};
use crate::routing::planner::{self, Choices, PlanError};
use crate::sql::control::Verb;
use crate::sql::expr::Constant;
use crate::sql::fulltext;
use crate::wire::error::unsupported;

static ONE_SHARD: Op = Op::OneShard;
static MERGE: Op = Op::Branch(Strategy::Merge);
static GATHER: Op = Op::Branch(Strategy::Gather);

pub struct Leaf<'a> {
    in_plan: &'a Op,
    /// Its child, if that is a branch.
    child: Option<Arc<Op>>,
    /// The shards that the operators above it have led to.
    pub shards: Vec<&'a Arc<Shard>>,
    /// Values that an UPDATE gives to AUTO_INCREMENT columns.
    pub new_ids: &'a [(IdColumn, Constant)],
}

impl Leaf<'_> {
    pub fn op(&self) -> &Op {
        self.child.as_deref().unwrap_or(self.in_plan)
    }
}

pub async fn walk<'a>(exec: &mut Executor<'_>, request: &Request<'a>) -> Result<Leaf<'a>, Failure> {
    let serving = request.serving();
    let mut leaf =
        Leaf { in_plan: &request.plan.root, child: None, shards: Vec::new(), new_ids: &[] };
    let needs_keeper = request.needs_keeper(exec.vars);
    if needs_keeper && request.targeted.is_some() && request.plan.crossing.is_unsharded {
        let what = "this write to a whole or a reference table with one shard targeted, since a foreign key ties it to other shards; \
            USE the keyspace, or SET foreign_key_checks = OFF";
        return Err(unsupported(what).into());
    }
    loop {
        leaf.in_plan = match leaf.in_plan {
            Op::IfZero(tokens, child) => {
                match tokens.iter().all(|&at| fulltext::is_zero(request.text, at)) {
                    true => child,
                    false => return Err(uses_ranks().into()),
                }
            }
            // The keeper must know each row that is changed, and a gather finds them.
            Op::Any | Op::Keyed(_) | Op::Broadcast(Broadcast { insert: None, .. })
                if needs_keeper =>
            {
                &GATHER
            }
            Op::Keyed(keyed) => {
                let reached = route::reach(exec, request, keyed).await?;
                leaf.shards = reached.shards.iter().map(|&index| &serving.shards[index]).collect();
                leaf.new_ids = &keyed.new_ids;
                let child = match &*keyed.across {
                    _ if reached.may_move => &GATHER,
                    _ if leaf.shards.len() == 1 => &ONE_SHARD,
                    // Only a merge can go on without a shard.
                    Op::Scatter(_) if exec.tolerates_errors(request) => &MERGE,
                    across => across,
                };
                // Each fetch of a gather is judged for itself.
                if reached.unbounded
                    && !matches!(child, Op::OneShard | Op::Branch(Strategy::Gather))
                {
                    route::check_scatter(exec, request)?;
                }
                child
            }
            Op::Broadcast(plan) if must_find_rows_once(exec, request, plan) => &GATHER,
            Op::Insert(plan) if plan.runs_once && !is_for_one_shard(exec, request, plan) => &GATHER,
            Op::Branch(strategy) => {
                let child = branch(exec, request, *strategy, Fallbacks::default()).await?;
                match *child {
                    Op::Branch(_) => &GATHER,
                    Op::Merge(_) => return Ok(Leaf { child: Some(child), ..leaf }),
                    _ => {
                        return Ok(Leaf {
                            child: Some(child),
                            shards: vec![exec.any_shard(request)],
                            ..leaf
                        });
                    }
                }
            }
            Op::Any => return Ok(Leaf { shards: vec![exec.any_shard(request)], ..leaf }),
            Op::At(id) => {
                let shard = request.targeted.unwrap_or_else(|| serving.shard_of(id));
                if !shard.id.shard.contains(id) {
                    let (home, targeted) = (&serving.shard_of(id).id, &shard.id);
                    let what = format!(
                        "adding rows to shard {targeted} for a table that is whole on {home}"
                    );
                    return Err(unsupported(what).into());
                }
                return Ok(Leaf { shards: vec![shard], ..leaf });
            }
            Op::All | Op::Broadcast(_) => {
                return Ok(Leaf { shards: serving.shards.iter().collect(), ..leaf });
            }
            _ => return Ok(leaf),
        };
    }
}

/// The first shard puts all writes to a reference table in one order, by its locks. Under READ
/// COMMITTED it locks no gaps, so a row could appear between a search there and the same search on
/// the next shard. Where it is too late to search at REPEATABLE READ, a gather finds the rows once.
/// So it does if each shard would `IGNORE` other rows.
fn must_find_rows_once(exec: &Executor<'_>, request: &Request<'_>, plan: &Broadcast) -> bool {
    let may_miss_rows = exec.txn().has_low_isolation()
        || (request.reads_committed(exec.vars) && !exec.txn().autocommits());
    plan.searches && !request.is_write_back && (may_miss_rows || plan.ignores_by_copy)
}

/// Whether all rows are known to go to one shard, before anything is evaluated.
fn is_for_one_shard(exec: &Executor<'_>, request: &Request<'_>, plan: &InsertPlan) -> bool {
    if plan.key().is_none() || plan.rows.len() == 1 {
        return true;
    }
    let place = |part: &KeyColumn, value| {
        part.place(&request.value(value, exec.vars), Purpose::Store, exec.vars.charsets())
    };
    let mut shards = plan
        .rows
        .iter()
        .map(|row| plan.place_constants(row, place).id().map(|id| request.serving().map.find(id)));
    let first = shards.next().flatten();
    first.is_some() && shards.all(|shard| shard == first)
}

/// The child of a branch of the request's plan.
pub async fn branch(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    strategy: Strategy,
    fallbacks: Fallbacks,
) -> Result<Arc<Op>, Failure> {
    let (text, plan) = (request.text, request.plan);
    let mut temporary = Vec::new();
    if strategy == Strategy::Gather {
        if request.is_write_back {
            return Err(Failure::new(FailureKind::NeedsGather, across_shards("this write")));
        }
        plan.keyspaces.iter().try_for_each(|keyspace| {
            exec.caller.account.require(request.view.owner_of(keyspace)).map(drop)
        })?;
        for (name, sql) in planner::temporary_tables(text, exec.vars.context(request.view)) {
            let table = exec.describe_temporary(request, &name, sql).await?;
            temporary.push((name, table));
        }
    }
    let collation = exec.vars.settings().get("collation_connection").unwrap_or_default();
    let choices = Choices {
        strategy,
        fallbacks,
        locks_sources: !request.reads_committed(exec.vars),
        ignores_case: collation.ends_with("_ci"),
    };
    let context = exec.vars.context(request.view);
    let cache = request.view.planning(exec.vars.target.tablet_type).1;
    match cache
        .branch(text, plan, choices, || planner::branch(text, context, plan, choices, &temporary))
    {
        Ok(child) => Ok(child),
        Err(PlanError::Refused(error)) => {
            // If MySQL would not run it either, its reason is the one to give.
            if plan.verb == Verb::Write && !plan.spans_keyspaces() {
                exec.describe(request).await?;
            }
            Err(error.into())
        }
        Err(PlanError::Stale { keyspace, object, error }) => {
            Err(exec.unless_stale(request, [&keyspace, &object], error.into()).await)
        }
    }
}
