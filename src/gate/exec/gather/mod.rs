//! Runs a statement that no shard can run for its own rows: fetches what it needs on the session's
//! own connections, stores that in temporary tables on one tablet, and lets MySQL do the rest.

pub mod fetch;
mod lessons;
mod safe_updates;
mod staged;
mod write_back;

use self::fetch::Filled;
use self::lessons::{Lessons, learn};
use super::derived::{Role, run_derived};
use super::executor::Scratch;
use super::relay::RowWindow;
use super::retry::{Work, should_retry};
use super::{Executor, context, executor, tree};
use crate::backend::failure::{Failure, Operation};
use crate::gate::client::ExecResult;
use crate::gate::session::request::Request;
use crate::routing::gather::{Fallbacks, Fetch, Gather, Output, Rewrite};
use crate::routing::op::{Op, Strategy, Tier};
use crate::sql::control::Verb;
use crate::sql::hints;
use crate::sql::splice::Outbound;
use crate::sql::split::Lexed;
use crate::wire::error::{Code, unsupported};

/// For a statement that turns out to need a gather when it runs.
pub(super) async fn gather_instead(exec: &mut Executor<'_>, request: &Request<'_>) -> ExecResult {
    let op = tree::branch(exec, request, Strategy::Gather, Fallbacks::default()).await?;
    gather(exec, request, &op).await
}

/// `op` is the child of the request's branch.
pub(super) async fn gather(exec: &mut Executor<'_>, request: &Request<'_>, op: &Op) -> ExecResult {
    exec.vars.diagnostics.tier = Some(Tier::Gather);
    if request.plan.routine_reads && (exec.txn().has_written() || exec.has_locked_tables()) {
        return Err(unsupported("a function that reads tables, in a statement that gathers rows, after a write in the same transaction").into());
    } else if request.plan.verb == Verb::Write && !request.plan.spans_keyspaces() {
        // MySQL's objections to the statement as it is written.
        exec.describe(request).await?;
    }
    if let Op::Rewrite(rewrite) = op {
        return run_rewritten(exec, request, rewrite).await;
    }
    let request = &context::fixed(exec, request).await?;
    let mut lessons = Lessons::default();
    let mut safer = None;
    loop {
        let Op::Gather(gather) = safer.as_deref().unwrap_or(op) else {
            return Err(Code::GENERAL.with("the gate has no safer plan for this statement").into());
        };
        let request = &safe_updates::checked(exec, request, gather).await?;
        let run = async |exec: &mut Executor<'_>, scratch: &mut Scratch| {
            run(exec, request, gather, scratch, &mut lessons).await
        };
        let failure = match exec.with_scratch(request, run).await {
            Ok(end) => return Ok(end),
            Err(failure) => learn(exec, request, gather, failure, &mut lessons).await,
        };
        if !should_retry(&failure, executor::attempt(Work::Gather, request)) {
            return Err(match failure.operation {
                Operation::Commit => failure,
                _ => failure.during(Operation::Combine),
            });
        }
        exec.vars.diagnostics.new_conditions.clear();
        safer = Some(tree::branch(exec, request, Strategy::Gather, lessons.fallbacks).await?);
    }
}

async fn run_rewritten(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    rewrite: &Rewrite,
) -> ExecResult {
    let statement = rewrite.statement.render(request.splice(), &[]);
    if !rewrite.bypasses_temporary {
        return run_derived(exec, request, statement, Role::Replacement).await;
    } else if !exec.txn().autocommits() || exec.has_locked_tables() {
        let what = "this view in a transaction, while a temporary table hides one of its tables; rename that one";
        return Err(unsupported(what).into());
    }
    let request = &Request { bypasses_temporary: true, ..request.clone() };
    let temporary = std::mem::take(&mut exec.vars.temporary);
    let outcome = run_derived(exec, request, statement, Role::Replacement).await;
    exec.vars.temporary = temporary;
    outcome
}

/// A failure of kind [`FailureKind::UnsafePlan`] comes with a change of the fallbacks.
async fn run(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    scratch: &mut Scratch,
    lessons: &mut Lessons,
) -> ExecResult {
    if request.plan.verb == Verb::Load || request.plan.routine_writes {
        scratch.commit_each_statement();
    }
    if !matches!(gather.output, Output::Reply) {
        let write = async |exec: &mut Executor<'_>| {
            let filled = fetch::fill_copies(exec, request, gather, scratch, lessons).await?;
            match &gather.output {
                Output::Insert(staging) => {
                    staged::insert(exec, request, (gather, staging), scratch, &filled).await
                }
                _ => write_back::change(exec, request, gather, scratch, &filled).await,
            }
        };
        return exec.atomically(write).await;
    }
    let needs_snapshot =
        gather.needs_snapshot && exec.txn().autocommits() && !exec.tolerates_errors(request);
    let mut fill = async |exec: &mut Executor<'_>| {
        fetch::fill_copies(exec, request, gather, scratch, lessons).await
    };
    let filled = match needs_snapshot {
        true => exec.in_one_snapshot(fill).await?,
        false => fill(exec).await?,
    };
    if !filled.takes_shortcut {
        exec.release_free();
    }
    let origin =
        |fetch: &Fetch| [&fetch.copy.name, &fetch.origin[0], &fetch.origin[1]].map(String::clone);
    let rows = RowWindow::of_copies(gather.fetches.iter().map(origin).collect());
    let mut end = run_statement(exec, request, gather, (scratch, &filled), rows).await?;
    end.ok.warnings = end.ok.warnings.saturating_add(filled.passed_over_shards);
    Ok(end)
}

/// Has MySQL run the client's statement on the copies.
async fn run_statement(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    (scratch, filled): (&mut Scratch, &Filled),
    rows: RowWindow,
) -> ExecResult {
    exec.vars.diagnostics.trace_as(|| "gather: run".into());
    let mut on_copies = Request { plan: &gather.on_copies, ..request.clone() };
    if gather.may_lose_condition {
        let switches = (request.settings(exec.vars).get("optimizer_switch"))
            .unwrap_or("subquery_materialization_cost_based=on")
            .replace("materialization_cost_based=on", "materialization_cost_based=off");
        on_copies.fix(exec.vars, "optimizer_switch", &switches);
    }
    let shortcut = gather.shortcut.as_ref().filter(|_| filled.takes_shortcut);
    let template = shortcut.map_or(&gather.statement, |shortcut| &shortcut.statement);
    let statement = template.render(request.splice(), &filled.sum_types);
    let conditions = exec.vars.diagnostics.new_conditions.len();
    match exec.run_on_scratch(&on_copies, scratch, &statement, rows.clone()).await {
        // A copy lacks some of what tells that one column depends on others, such as how a generated
        // one is made. So the tables themselves say whether the grouping is sound.
        Err(failure) if failure.error.is_about_grouping() && !request.plan.spans_keyspaces() => {
            exec.vars.diagnostics.new_conditions.truncate(conditions);
            exec.describe(request).await?;
            let mode = request.sql_mode(exec.vars).changed(&["ONLY_FULL_GROUP_BY"], &[]);
            on_copies.fix(exec.vars, "sql_mode", &mode);
            let lexed = Lexed::new(statement.sql, request.text.dialect)?;
            let sql = hints::without_set_var(&lexed.text(), "sql_mode").into();
            exec.run_on_scratch(&on_copies, scratch, &Outbound { sql, ..statement }, rows).await
        }
        outcome => outcome,
    }
}

pub enum Described {
    Columns(Vec<Vec<u8>>),
    /// They are this statement's.
    LikeAnother(Outbound<'static>),
}

/// The columns of a statement over several keyspaces, which no shard can prepare.
pub async fn describe(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
) -> Result<Described, Failure> {
    let fallbacks = Fallbacks { no_rewrites: true, ..Fallbacks::default() };
    let op = tree::branch(exec, request, Strategy::Gather, fallbacks).await?;
    let gather = match &*op {
        Op::Rewrite(rewrite) => {
            return Ok(Described::LikeAnother(rewrite.statement.render(request.splice(), &[])));
        }
        // The types of an upsert's extras are known only when it runs, and it has no columns.
        Op::Gather(gather) if !matches!(&gather.output, Output::Insert(own) if own.extras.is_some()) => {
            gather
        }
        _ => return Ok(Described::Columns(Vec::new())),
    };
    exec.with_scratch(request, async |exec, scratch| {
        for fetch in &gather.fetches {
            scratch.add_table(&fetch.copy);
        }
        if let Output::Insert(staging) = &gather.output {
            scratch.add_table(&staging.table);
        }
        let statement = gather.statement.render(request.splice(), &[]);
        Ok(Described::Columns(
            exec.describe_on_scratch(request, scratch, &statement).await?.columns,
        ))
    })
    .await
}
