//! A write whose values the gate has read from tables, and not from the client.

use super::Executor;
use super::derived::{Role, run_derived};
use crate::backend::failure::Failure;
use crate::gate::client::ExecResult;
use crate::gate::session::diagnostics::strict_error;
use crate::gate::session::request::Request;
use crate::routing::gather::Oddities;
use crate::routing::plan::across_shards;
use crate::sql::splice::Outbound;
use crate::wire::error::Code;
use crate::wire::ok::OkPacket;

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
    write_as(exec, request, write, Role::WriteBack).await
}

pub(super) async fn write_as(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    write: Write,
    role: Role<'_>,
) -> ExecResult {
    let Write { statement, oddities, finds_rows, ignores } = write;
    let users = request.sql_mode(exec.vars);
    let is_strict = users.is_strict() && !ignores;
    let mut request = request.clone();
    if let Some(mode) = oddities.mode(users, finds_rows) {
        request.fix(exec.vars, "sql_mode", &mode);
    }
    if oddities.blanks == 0 {
        return run_derived(exec, &request, statement, role).await;
    }
    // A blank is stored with a warning that is not the user's. Any other would have been an error.
    let earlier = std::mem::take(&mut exec.vars.diagnostics.new_conditions);
    let outcome = run_derived(exec, &request, statement, role).await;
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

/// How many rows an UPDATE or a DELETE has found.
pub(super) fn found_rows(ok: &OkPacket) -> u64 {
    ok.info_counts().first().copied().unwrap_or(ok.affected_rows)
}

/// How many of those it has changed.
pub(super) fn changed_rows(ok: &OkPacket) -> u64 {
    ok.info_counts().get(1).copied().unwrap_or(ok.affected_rows)
}

/// For a write that names `count` rows by their keys.
pub(super) fn check_found(ok: &OkPacket, count: usize, may_miss_rows: bool) -> Result<(), Failure> {
    let found = found_rows(ok);
    // A vindex that places texts by their bytes lets equal keys lie on several shards.
    if found > count as u64 {
        return Err(across_shards("this write to rows whose keys are not unique").into());
    } else if found < count as u64 && !may_miss_rows {
        let words = format!(
            "the write is undone: of {count} rows that it had locked, the shards found {found} by their keys; \
             check where the rows lie, with `shardgate doctor`"
        );
        return Err(Code::GENERAL.with(words).into());
    }
    Ok(())
}
