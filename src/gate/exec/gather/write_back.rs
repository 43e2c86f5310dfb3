//! The second half of a write that gathers: what MySQL has worked out on the scratch connection
//! goes to the shards as plain statements, in batches, inside one transaction.

use super::fetch::Filled;
use super::run_statement;
use crate::backend::failure::FailureKind;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::Executor;
use crate::gate::exec::derived::{Role, run_derived};
use crate::gate::exec::executor::{BATCH_BYTES, Scratch};
use crate::gate::exec::relay::RowWindow;
use crate::gate::session::diagnostics::strict_error;
use crate::gate::session::request::Request;
use crate::routing::gather::{Changed, Gather, Oddities, Output, Target};
use crate::routing::plan::{across_shards, moves_row};
use crate::sql::splice::Outbound;
use crate::wire::cells::Cells;
use crate::wire::error::Code;

/// The most rows that one UPDATE or DELETE names, or that have odd values in one INSERT.
pub(super) const BATCH_ROWS: usize = 500;

/// One statement of a write-back.
pub(super) struct Write {
    pub statement: Outbound<'static>,
    pub oddities: Oddities,
    pub finds_rows: bool,
    pub ignores: bool,
}

/// Runs it under a mode that takes its values: they are stored ones, and not the user's.
pub(super) async fn write(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    write: Write,
) -> ExecResult {
    let Write { statement, oddities, finds_rows, ignores } = write;
    let users = request.sql_mode(exec.vars);
    let is_strict = users.is_strict() && !ignores;
    let mut request = request.clone();
    if let Some(mode) = oddities.mode(users, finds_rows) {
        request.fix(exec.vars, "sql_mode", &mode);
    }
    if oddities.blanks == 0 {
        return run_derived(exec, &request, statement, Role::WriteBack).await;
    }
    // A blank is stored with a warning that is not the user's. Any other would have been an error.
    let earlier = std::mem::take(&mut exec.vars.diagnostics.new_conditions);
    let outcome = run_derived(exec, &request, statement, Role::WriteBack).await;
    let raised = &mut exec.vars.diagnostics.new_conditions;
    let is_of_blank = |row: &_| strict_error(row).is_some_and(|error| error.code.0 == 1265);
    let blanks = raised.extract_if(.., |row| is_of_blank(row)).count();
    let error = raised.iter().find_map(strict_error).filter(|_| is_strict);
    let listed = blanks + raised.len();
    exec.vars.diagnostics.put_back(earlier);
    let mut end = outcome?;
    // Past `max_error_count` MySQL only counts them.
    let blanks = blanks + usize::from(end.ok.warnings).saturating_sub(listed);
    if let Some(error) = error {
        return Err(error.into());
    } else if is_strict && blanks > oddities.blanks {
        return Err(Code(1265, *b"01000").with("Data truncated for a column").into());
    }
    end.ok.warnings = end.ok.warnings.saturating_sub(blanks as u16);
    Ok(end)
}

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
        let (mut row, mut batch, mut count) = (Cells::default(), Changed::default(), 0);
        let most_rows = if target.ignores_by_copy || target.is_ordered { 1 } else { BATCH_ROWS };
        loop {
            let has_row = exec.next_scratch_row(scratch, &format, &mut row).await?;
            let next = has_row.then(|| target.changed(&row)).transpose()?;
            let has_room = count < most_rows && batch.condition.len() < BATCH_BYTES;
            let fits = |next: &Changed| has_room && next.assignments == batch.assignments;
            if count > 0 && !next.as_ref().is_some_and(fits) {
                total
                    .ok
                    .absorb(&change_rows(exec, request, (gather, target), &batch, count).await?.ok);
                count = 0;
            }
            match next {
                None => break,
                Some(next) if count == 0 => batch = next,
                Some(next) => {
                    batch.condition.extend([b" OR ".as_slice(), &next.condition].concat());
                    batch.oddities.add(next.oddities);
                }
            }
            count += 1;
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

/// Changes `count` rows, and fails unless the shards find just so many.
async fn change_rows(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (gather, target): (&Gather, &Target),
    rows: &Changed,
    count: usize,
) -> ExecResult {
    let statement = target.statement(request.splice(), &rows.assignments, &rows.condition);
    let own =
        Write { statement, oddities: rows.oddities, finds_rows: true, ignores: gather.ignores };
    let outcome = match target.ignores_by_copy {
        true => write_or_ignore_row(exec, request, target, own).await,
        false => write(exec, request, own).await,
    };
    let end = outcome.map_err(|failure| {
        match rows.changes_key && failure.kind == FailureKind::NeedsGather {
            true => moves_row(&target.key.join(", ")).into(),
            false => failure,
        }
    })?;
    let matched = end.ok.info_counts().first().copied().filter(|_| target.is_updated());
    let found = matched.unwrap_or(end.ok.affected_rows);
    // A vindex that places texts by their bytes lets equal keys lie on several shards.
    if found > count as u64 {
        return Err(across_shards("this write to rows whose keys are not unique").into());
    } else if found < count as u64 && !target.may_miss_rows {
        let words = format!(
            "the write is undone: of {count} rows that it had locked, the shards found {found} by their keys; \
             check where the rows lie, with `shardgate doctor`"
        );
        return Err(Code::GENERAL.with(words).into());
    }
    Ok(end)
}

/// Writes one row of a reference table. If any shard ignores it, all do, with one warning.
async fn write_or_ignore_row(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    target: &Target,
    row: Write,
) -> ExecResult {
    // Each row earns its own warning, which must not pass for a repeat of an earlier row's.
    let earlier = std::mem::take(&mut exec.vars.diagnostics.new_conditions);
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
    exec.vars.diagnostics.put_back(earlier);
    outcome
}
