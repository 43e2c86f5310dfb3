//! The second half of a write that gathers: what MySQL has worked out on the scratch connection
//! goes to the shards as plain statements, in batches, inside one transaction.

use super::fetch::Filled;
use super::run_statement;
use crate::backend::failure::FailureKind;
use crate::cold::cold;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::executor::{BATCH_BYTES, Scratch};
use crate::gate::exec::relay::RowWindow;
use crate::gate::exec::stored_write::{BATCH_ROWS, Write, check_found, write};
use crate::gate::exec::{Executor, keys};
use crate::gate::session::request::Request;
use crate::routing::gather::{Changed, Gather, Output, Target};
use crate::routing::image::Image;
use crate::wire::cells::Cells;
use crate::wire::error::unsupported;

/// For an UPDATE or a DELETE.
pub(super) async fn change(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    scratch: &mut Scratch,
    filled: &Filled,
) -> ExecResult {
    let targets =
        if let Output::Change(targets) = &gather.output { targets.as_slice() } else { &[] };
    let on_copies = &Request { plan: &gather.on_copies, ..request.clone() };
    let copies = targets.iter().filter_map(|target| {
        Some((target, gather.fetches.iter().find(|fetch| target.is_for(fetch))?.copy.name.as_str()))
    });
    for sql in copies.clone().filter_map(|(target, copy)| target.preparation(copy)) {
        exec.execute_on_scratch(on_copies, scratch, sql).await?;
    }
    let worked_out =
        run_statement(exec, request, gather, (scratch, filled), RowWindow::joined(0, 0)).await?;
    let mut total = ResultEnd::default();
    total.ok.warnings = worked_out.ok.warnings;
    total.ok.insert_id = worked_out.ok.insert_id;
    let mut marked = 0;
    for (target, copy) in copies {
        let format = exec.query_scratch(request, scratch, &target.select(copy)).await?;
        let (mut row, mut batch, mut rows) = (Cells::default(), Changed::default(), Vec::new());
        let most_rows = if target.ignores_by_copy || target.is_ordered { 1 } else { BATCH_ROWS };
        loop {
            let has_row = exec.next_scratch_row(scratch, &format, &mut row).await?;
            let next = has_row.then(|| target.changed(&row)).transpose()?;
            let has_room = rows.len() < most_rows && batch.condition.len() < BATCH_BYTES;
            let fits = |next: &Changed| has_room && next.assignments == batch.assignments;
            if !rows.is_empty() && !next.as_ref().is_some_and(fits) {
                total
                    .ok
                    .absorb(&change_rows(exec, request, (gather, target), &batch, &rows).await?.ok);
                rows.clear();
            }
            match next {
                None => break,
                Some(next) if rows.is_empty() => batch = next,
                Some(next) => {
                    batch.condition.extend([b" OR ".as_slice(), &next.condition].concat());
                    batch.oddities.add(next.oddities);
                }
            }
            rows.push(target.identity(&row)?);
            if rows.len() == 1 {
                batch.set = target.assigned_values(&row)?;
            }
            marked += 1;
        }
    }
    if targets.iter().any(Target::is_updated) {
        let counts = total.ok.info_counts();
        let [matched, changed] = [0, 1].map(|at| counts.get(at).copied().unwrap_or(0));
        // A row that has been ignored on its copy has matched too.
        let on_copies = worked_out.ok.info_counts().first().copied().filter(|_| gather.ignores);
        let ignored = on_copies.unwrap_or(0).saturating_sub(marked);
        let matched = matched + ignored;
        if request.identity.found_rows {
            total.ok.affected_rows += ignored;
        }
        let info =
            format!("Rows matched: {matched}  Changed: {changed}  Warnings: {}", total.ok.warnings);
        total.ok.info = info.as_bytes().into();
    }
    Ok(total)
}

/// Changes these rows, and fails unless the shards find just so many.
async fn change_rows(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (gather, target): (&Gather, &Target),
    batch: &Changed,
    rows: &[Image],
) -> ExecResult {
    let statement = target.statement(request.splice(), &batch.assignments, &batch.condition);
    let own =
        Write { statement, oddities: batch.oddities, finds_rows: true, ignores: gather.ignores };
    // Each ignored row earns its own warning, which must not pass for a repeat of an earlier row's.
    let earlier = gather.ignores.then(|| std::mem::take(&mut exec.vars.diagnostics.new_conditions));
    let outcome = match target.ignores_by_copy {
        true => write_or_ignore_row(exec, request, target, own).await,
        false => write(exec, request, own).await,
    };
    exec.vars.diagnostics.put_back(earlier.unwrap_or_default());
    let end = match outcome {
        // It moves a row, or a foreign key ties the rows to other shards.
        Err(failure) if failure.kind == FailureKind::NeedsGather => {
            let (keyspace, table) = target.stored.as_ref().ok_or_else(|| {
                unsupported(
                    "moving a row, or checking a foreign key across shards, through a view that has a CHECK OPTION \
                     or hides the shard key; write the table itself",
                )
            })?;
            let edit = keys::Edit { set: batch.set.as_ref(), ignores: gather.ignores };
            cold(keys::change(exec, request, (keyspace, table), rows, edit)).await?
        }
        outcome => outcome?,
    };
    check_found(&end.ok, rows.len(), target.may_miss_rows).map(|()| end)
}

/// Writes one row of a reference table. If any shard ignores it, all do, with one warning.
async fn write_or_ignore_row(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    target: &Target,
    row: Write,
) -> ExecResult {
    let mut outcome = write(exec, request, row).await;
    if outcome.as_ref().is_err_and(|failure| failure.kind == FailureKind::CopiesDiffer) {
        exec.vars.diagnostics.new_conditions.truncate(1);
        let mut end = ResultEnd::default();
        end.ok.warnings = 1;
        if target.is_updated() {
            end.ok.info = b"Rows matched: 1  Changed: 0  Warnings: 1".as_slice().into();
        }
        outcome = Ok(end);
    }
    outcome
}
