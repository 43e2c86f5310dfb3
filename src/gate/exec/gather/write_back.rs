//! The second half of a write that gathers: what MySQL has worked out on the scratch connection
//! goes to the shards as plain statements, in batches, inside one transaction.

use super::fetch::BATCH_BYTES;
use super::run_statement;
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::Executor;
use crate::gate::exec::derived::{Role, run_derived};
use crate::gate::exec::executor::Scratch;
use crate::gate::exec::relay::RowWindow;
use crate::gate::session::request::Request;
use crate::routing::gather::{Changed, Gather, Output, Staging, Target};
use crate::routing::plan::{across_shards, moves_row};
use crate::sql::control::Verb;
use crate::wire::cells::Cells;

/// The most rows that one UPDATE or DELETE names.
const BATCH_ROWS: usize = 500;

pub(super) async fn write_back(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    scratch: &mut Scratch,
) -> ExecResult {
    let targets =
        if let Output::Change(targets) = &gather.output { targets.as_slice() } else { &[] };
    for sql in targets.iter().filter_map(Target::preparation) {
        exec.execute_on_scratch(scratch, sql).await?;
    }
    let worked_out = run_statement(exec, request, gather, scratch, RowWindow::joined(0, 0)).await?;
    if let Output::Insert(staging) = &gather.output {
        return insert_staged(exec, request, staging, scratch, worked_out).await;
    }
    let mut total = ResultEnd::default();
    total.ok.warnings = worked_out.ok.warnings;
    total.ok.insert_id = worked_out.ok.insert_id;
    for target in targets {
        change_marked(exec, request, target, scratch, &mut total).await?;
    }
    if targets.iter().any(Target::is_updated) {
        let counts = total.ok.info_counts();
        let [matched, changed] = [0, 1].map(|at| counts.get(at).copied().unwrap_or(0));
        total.ok.info =
            format!("Rows matched: {matched}  Changed: {changed}  Warnings: {}", total.ok.warnings)
                .as_bytes()
                .into();
    }
    Ok(total)
}

async fn change_marked(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    target: &Target,
    scratch: &mut Scratch,
    total: &mut ResultEnd,
) -> Result<(), Failure> {
    let format = exec.query_scratch(scratch, &target.select()).await?;
    let mut row = Cells::default();
    let mut batch = Changed::default();
    let mut count = 0;
    let most_rows = if target.ignores_by_copy { 1 } else { BATCH_ROWS };
    loop {
        let has_row = exec.next_scratch_row(scratch, &format, &mut row).await?;
        let next = has_row.then(|| target.changed(&row)).transpose()?;
        let has_room = count < most_rows && batch.condition.len() < BATCH_BYTES;
        if count > 0
            && !next.as_ref().is_some_and(|next| has_room && next.assignments == batch.assignments)
        {
            let conditions = exec.vars.diagnostics.new_conditions.len();
            let outcome =
                run_derived(exec, request, target.statement(&batch), Role::WriteBack).await;
            let end = match (outcome, &target.key) {
                // Some shard has ignored the row, so all do.
                (Err(failure), _)
                    if failure.kind == FailureKind::CopiesDiffer && target.ignores_by_copy =>
                {
                    ignored_row(exec, target, conditions)
                }
                (Err(failure), Some(key))
                    if batch.changes_key && failure.kind == FailureKind::NeedsGather =>
                {
                    return Err(moves_row(key).into());
                }
                (outcome, _) => outcome?,
            };
            // A vindex that places texts by their bytes lets equal keys lie on several shards.
            if end.ok.affected_rows > count as u64 {
                return Err(across_shards("this write to rows whose keys are not unique").into());
            }
            total.ok.absorb(&end.ok);
            count = 0;
        }
        match next {
            None => return Ok(()),
            Some(next) if count == 0 => batch = next,
            Some(next) => batch.condition.extend([b" OR ".as_slice(), &next.condition].concat()),
        }
        count += 1;
    }
}

async fn insert_staged(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    staging: &Staging,
    scratch: &mut Scratch,
    staged: ResultEnd,
) -> ExecResult {
    let format = exec.query_scratch(scratch, staging.select.as_bytes()).await?;
    let mut row = Cells::default();
    let mut values = Vec::new();
    let mut total = ResultEnd::default();
    let mut records = 0;
    let mut count = 0;
    let mut duplicates = 0;
    let earlier_id = exec.vars.insert_id;
    let mut generated = None;
    total.ok.warnings = staged.ok.warnings;
    loop {
        let has_row = exec.next_scratch_row(scratch, &format, &mut row).await?;
        if has_row {
            values.extend_from_slice(if count == 0 { b"" } else { b"," });
            for (column, codec) in staging.columns.iter().enumerate() {
                values.push(if column == 0 { b'(' } else { b',' });
                codec.put(row.get(column), false, &mut values)?;
            }
            values.push(b')');
            count += 1;
        }
        if values.len() >= BATCH_BYTES || (!has_row && count > 0) {
            let mut statement = staging.head.clone();
            scratch.stored_bytes += values.len() as u64;
            statement.push(std::mem::take(&mut values)).append(&staging.tail);
            let ok = run_derived(exec, request, statement, Role::WriteBack).await?.ok;
            // LAST_INSERT_ID() is the first id of the whole statement, and only once it has ended.
            generated = generated.or(Some(exec.vars.insert_id).filter(|id| *id != earlier_id));
            exec.vars.insert_id = earlier_id;
            duplicates += match count {
                1 => u64::from(ok.affected_rows > 1 || (staging.ignores && ok.affected_rows == 0)),
                _ => ok.info_counts().get(1).copied().unwrap_or(0),
            };
            total.ok.absorb(&ok);
            total.ok.insert_id = generated.unwrap_or(ok.insert_id);
            records += std::mem::take(&mut count);
        }
        if !has_row {
            break;
        }
    }
    exec.vars.insert_id = generated.unwrap_or(earlier_id);
    let warnings = total.ok.warnings;
    let [deleted, skipped] = if staging.replaces { [duplicates, 0] } else { [0, duplicates] };
    let info = match request.plan.verb {
        Verb::Load => format!(
            "Records: {records}  Deleted: {deleted}  Skipped: {skipped}  Warnings: {warnings}"
        ),
        _ if staged.ok.info.is_empty() => String::new(),
        _ => format!("Records: {records}  Duplicates: {duplicates}  Warnings: {warnings}"),
    };
    total.ok.info = info.as_bytes().into();
    if request.plan.verb == Verb::Load {
        total.ok.insert_id = 0;
    }
    Ok(total)
}

/// The reply for one row that `IGNORE` has left as it was. Of the warnings after the first so many
/// `conditions`, one stays, as on one MySQL.
fn ignored_row(exec: &mut Executor<'_>, target: &Target, conditions: usize) -> ResultEnd {
    let raised = &mut exec.vars.diagnostics.new_conditions;
    raised.truncate(conditions + 1);
    let mut end = ResultEnd::default();
    end.ok.warnings = 1;
    if target.is_updated() {
        end.ok.info = b"Rows matched: 1  Changed: 0  Warnings: 1".as_slice().into();
    }
    end
}
