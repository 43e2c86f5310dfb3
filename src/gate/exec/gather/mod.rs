//! Runs a statement that no shard can run for its own rows: fetches what it needs on the session's
//! own connections, stores that in temporary tables on one tablet, and lets MySQL do the rest.

pub mod fetch;
mod write_back;

use super::derived::{Role, run_derived};
use super::evaluate::with_one_clock;
use super::executor::Scratch;
use super::relay::RowWindow;
use super::retry::{Work, should_retry};
use super::{Executor, executor};
use crate::backend::failure::{Failure, FailureKind, Operation};
use crate::catalog::View;
use crate::gate::client::ExecResult;
use crate::gate::session::request::Request;
use crate::routing::gather::{Copy, Fallbacks, Gather, Output, Setting, expand};
use crate::routing::plan::{Tier, across_shards};
use crate::routing::planner::PlanError;
use crate::sql::control::Verb;
use crate::sql::outline::Outline;
use crate::sql::splice::Outbound;
use crate::sql::text::Text;
use crate::wire::error::unsupported;

pub enum GatherPlan {
    /// The statement with its views and CTEs written out, which runs in its place.
    Expanded(Outbound<'static>),
    Planned(Box<Gather>),
}

pub async fn plan(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    fallbacks: Fallbacks,
) -> Result<GatherPlan, Failure> {
    let outline = match request.plan.verb {
        Verb::Load => Outline::default(),
        _ => Outline::of(request.text).map_err(|_| across_shards("this statement"))?,
    };
    let mut temporary = Vec::new();
    for used in &outline.tables {
        let Some(name) = &used.name else { continue };
        let database = name.database_or(exec.vars.target.database.as_deref());
        if let Some(keyspace) = database.filter(|name| request.view.catalog.contains_key(*name)) {
            exec.caller.account.require(keyspace)?;
        }
        if exec.vars.context(request.view).is_temporary(name) {
            let sql = request.text.source(used.span.clone());
            temporary.push((name.clone(), exec.describe_temporary(request, name, sql).await?));
        }
    }
    let context = exec.vars.context(request.view);
    let collation = exec.vars.settings().get("collation_connection").unwrap_or_default();
    if let Some(expanded) = expand(request.text, &outline, (context, collation))? {
        return Ok(GatherPlan::Expanded(expanded));
    }
    let setting = Setting {
        context,
        plan: request.plan,
        edits: &request.edits,
        temporary: &temporary,
        locks_sources: !request.reads_committed(exec.vars),
        fallbacks,
    };
    match Gather::plan(request.text, &outline, setting) {
        Ok(gather) => Ok(GatherPlan::Planned(Box::new(gather))),
        Err(PlanError::Refused(error)) => Err(error.into()),
        Err(PlanError::Stale(keyspace, error)) => {
            Err(unless_stale(exec, request, &keyspace, error.into()).await)
        }
    }
}

/// Has the statement planned again if the keyspace's schema is no longer what it was planned by.
async fn unless_stale(
    exec: &Executor<'_>,
    request: &Request<'_>,
    keyspace: &str,
    failure: Failure,
) -> Failure {
    let directory = &exec.caller.gate.directory;
    // If the schema cannot be read, the failure stands.
    directory.refresh(keyspace).await.ok();
    let schema = |view: &View| view.catalog.get(keyspace).and_then(|model| model.schema.clone());
    match schema(&directory.view()) == schema(request.view) {
        true => failure,
        false => failure.with_kind(FailureKind::StalePlan),
    }
}

pub(super) async fn gather(exec: &mut Executor<'_>, request: &Request<'_>) -> ExecResult {
    exec.vars.diagnostics.tier = Some(Tier::Gather);
    if request.is_write_back {
        return Err(Failure::new(FailureKind::NeedsGather, across_shards("this write")));
    } else if request.plan.routine_reads && (exec.txn().has_written() || exec.has_locked_tables()) {
        return Err(unsupported("a function that reads tables, in a statement that gathers rows, after a write in the same transaction").into());
    }
    let mut fallbacks = Fallbacks::default();
    loop {
        let gather = match plan(exec, request, fallbacks).await? {
            GatherPlan::Expanded(statement) => {
                return run_derived(exec, request, statement, Role::Replacement).await;
            }
            GatherPlan::Planned(gather) => gather,
        };
        if request.plan.verb == Verb::Write && !request.plan.spans_keyspaces {
            // MySQL's objections to the statement as it is written.
            exec.describe(request).await?;
        }
        let request = &with_one_clock(exec, request).await?;
        let outcome = exec
            .with_scratch(request, async |exec, scratch| {
                run(exec, request, &gather, scratch, &mut fallbacks).await
            })
            .await;
        let Err(failure) = outcome else { return outcome };
        if !should_retry(&failure, executor::attempt(Work::Gather, request)) {
            return Err(match failure.operation {
                Operation::Commit => failure,
                _ => failure.during(Operation::Combine),
            });
        }
        exec.vars.diagnostics.new_conditions.clear();
    }
}

async fn create_copies(
    exec: &mut Executor<'_>,
    gather: &Gather,
    scratch: &Scratch,
) -> Result<(), Failure> {
    let staging = match &gather.output {
        Output::Insert(staging) => Some(&staging.create),
        _ => None,
    };
    for create in gather.copies.iter().map(|copy| &copy.create).chain(staging) {
        exec.execute_on_scratch(scratch, create).await?;
    }
    Ok(())
}

/// A failure of kind [`FailureKind::UnsafePlan`] comes with a change of `fallbacks`.
async fn run(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    scratch: &mut Scratch,
    fallbacks: &mut Fallbacks,
) -> ExecResult {
    create_copies(exec, gather, scratch).await?;
    if !matches!(gather.output, Output::Reply) {
        let write = async |exec: &mut Executor<'_>| {
            fetch::fill_copies(exec, request, gather, scratch, fallbacks).await?;
            write_back::write_back(exec, request, gather, scratch).await
        };
        return exec.atomically(write).await;
    }
    // Tables that lie together are read at one moment, as a join on their shard would.
    let needs_snapshot =
        gather.copies.len() > 1 && exec.txn().autocommits() && !exec.tolerates_errors(request);
    let mut fill = async |exec: &mut Executor<'_>| {
        fetch::fill_copies(exec, request, gather, scratch, fallbacks).await
    };
    let passed_over = match needs_snapshot {
        true => exec.in_one_snapshot(fill).await?,
        false => fill(exec).await?,
    };
    exec.release_free();
    let origin = |copy: &Copy| [copy.name.clone(), copy.database.clone(), copy.table.clone()];
    let rows = RowWindow::of_copies(gather.copies.iter().map(origin).collect());
    let mut end = run_statement(exec, request, gather, scratch, rows).await?;
    end.ok.warnings = end.ok.warnings.saturating_add(passed_over);
    Ok(end)
}

/// Has MySQL run the client's statement on the copies.
async fn run_statement(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    scratch: &Scratch,
    rows: RowWindow,
) -> ExecResult {
    let mut request = request.clone();
    if may_lose_condition(request.text) {
        let switches = (request.settings(exec.vars).get("optimizer_switch"))
            .unwrap_or("subquery_materialization_cost_based=on")
            .replace("materialization_cost_based=on", "materialization_cost_based=off");
        request.fix(exec.vars, "optimizer_switch", &switches);
    }
    exec.run_on_scratch(&request, scratch, &gather.statement, rows).await
}

/// MySQL 8.4 can lose the WHERE of `NOT IN (SELECT … FROM d WHERE …)` where `d` is a query with a
/// LIMIT, unless it materializes the subquery. The few rows of a copy would lead it not to.
fn may_lose_condition(text: &Text<'_>) -> bool {
    let starts_subquery = |at| {
        text.is_any(at, &["IN", "ALL", "ANY", "SOME"])
            && text.is(at + 1, "(")
            && text.is_any(at + 2, &["SELECT", "WITH", "("])
    };
    let is_inner_limit =
        |at| text.is(at, "LIMIT") && (at..text.len()).take(5).any(|at| text.is(at, ")"));
    (0..text.len()).any(starts_subquery) && (0..text.len()).any(is_inner_limit)
}

/// The columns of a statement over several keyspaces, which no shard can prepare.
pub async fn describe(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
) -> Result<Vec<Vec<u8>>, Failure> {
    exec.with_scratch(request, async |exec, scratch| {
        create_copies(exec, gather, scratch).await?;
        Ok(exec.describe_on_scratch(request, scratch, &gather.statement).await?.columns)
    })
    .await
}
