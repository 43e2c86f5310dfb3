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
            let outcome = match target.ignores_by_copy {
                true => write_or_ignore_row(exec, request, target, &batch).await,
                false => {
                    run_derived(exec, request, target.statement(&batch), Role::WriteBack).await
                }
            };
            let end = outcome.map_err(|failure| match &target.key {
                Some(key) if batch.changes_key && failure.kind == FailureKind::NeedsGather => {
                    moves_row(key).into()
                }
                _ => failure,
            })?;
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

/// Writes one row of a reference table. If any shard ignores it, all do, with one warning.
async fn write_or_ignore_row(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    target: &Target,
    row: &Changed,
) -> ExecResult {
    // Each row earns its own warning, which must not pass for a repeat of an earlier row's.
    let earlier = std::mem::take(&mut exec.vars.diagnostics.new_conditions);
    let mut outcome = run_derived(exec, request, target.statement(row), Role::WriteBack).await;
    if outcome.as_ref().is_err_and(|failure| failure.kind == FailureKind::CopiesDiffer) {
        exec.vars.diagnostics.new_conditions.truncate(1);
        let mut end = ResultEnd::default();
        end.ok.warnings = 1;
        if target.is_updated() {
            end.ok.info = b"Rows matched: 1  Changed: 0  Warnings: 1".as_slice().into();
        }
        outcome = Ok(end);
    }
    exec.vars.diagnostics.put_back(earlier);
    outcome
}
