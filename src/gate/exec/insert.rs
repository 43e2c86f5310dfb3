//! An INSERT into a table that lies on several shards: gives its rows ids, finds each row's
//! shard, and sends every shard its own rows.

mod place;

use std::sync::Arc;

use self::place::group_rows;
use super::ids::give_ids;
use super::write::{sum, write};
use super::{Executor, Part, context, keys};
use crate::backend::failure::{Failure, FailureKind, Progress};
use crate::catalog::ids::Stored;
use crate::cold::cold;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::diagnostics::ignored_error;
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::insert::{Cell, Fill, Fills, Form, InsertPlan};
use crate::sql::quote::encoded;
use crate::wire::error::Code;
use crate::wire::ok::OkPacket;
use crate::wire::rows::Row;

/// Row numbers by shard: in shard order, unless the order of the rows matters.
pub(super) type Groups<'a> = Vec<(&'a Arc<Shard>, Vec<usize>)>;
/// The rows that one statement has had, and its reply. The copies of a reference table count once.
pub(super) type Written = Vec<(Vec<usize>, ResultEnd)>;

pub(super) async fn insert(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
) -> ExecResult {
    exec.caller.require_write(&request.keyspace.name)?;
    let conditions = exec.vars.diagnostics.new_conditions.len();
    match insert_with_ids(exec, request, plan).await {
        Err(failure) if failure.kind == FailureKind::NeedsGather && !request.is_write_back => {
            exec.vars.diagnostics.new_conditions.truncate(conditions);
            cold(super::gather::gather_instead(exec, request)).await
        }
        outcome => outcome,
    }
}

async fn insert_with_ids(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
) -> ExecResult {
    // A key that is evaluated ahead must see what the statement then sees.
    let is_constant = |cell: &Cell| matches!(cell, Cell::Given(_, Some(_)));
    let is_evaluated = |row: &crate::routing::insert::Row| {
        matches!(row.id, Cell::Given(_, None))
            || row
                .key
                .iter()
                .enumerate()
                .any(|(at, cell)| !plan.part_is_id(at) && !is_constant(cell))
    };
    let needs_keeper = request.needs_keeper(exec.vars);
    if needs_keeper {
        keys::insert::check_readable(exec, request, plan)?;
    }
    let needs_context = plan.keys.as_ref().is_some_and(|keys| needs_keeper && keys.reads_clock)
        || !request.plan.scan.set_vars.names.is_empty()
        || plan.rows.iter().any(is_evaluated);
    let fixed = if needs_context { Some(context::fixed(exec, request).await?) } else { None };
    let request = fixed.as_ref().unwrap_or(request);
    let mut fills = vec![Fills::default(); plan.rows.len()];
    let Some(column) = &plan.id else {
        return Ok(insert_rows(exec, request, plan, &[], fills).await?.0);
    };
    let (ids, pending) = give_ids(exec, request, plan, column, &mut fills).await?;
    let outcome = insert_rows(exec, request, plan, &ids, fills).await;
    let stored = match &outcome {
        Ok((end, _)) if end.ok.affected_rows == 0 => Stored::Nothing,
        Ok((end, duplicates)) if *duplicates > 0 || (plan.ignore && end.ok.warnings > 0) => {
            Stored::Some
        }
        Ok(_) => Stored::All,
        Err(failure)
            if matches!(failure.progress, Progress::OutcomeUnknown | Progress::Partial) =>
        {
            Stored::All
        }
        Err(failure)
            if matches!(failure.kind, FailureKind::StalePlan | FailureKind::NeedsGather) =>
        {
            Stored::NotYet
        }
        Err(_) => Stored::Nothing,
    };
    exec.caller.gate.ids.settle(request.keyspace, column, pending, stored).await;
    Ok(outcome?.0)
}

/// Returns the reply, and how many rows were duplicates.
async fn insert_rows(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    ids: &[Option<i128>],
    mut fills: Vec<Fills>,
) -> Result<(ResultEnd, u64), Failure> {
    let groups = group_rows(exec, request, plan, ids, &mut fills).await?;
    let request =
        &if groups.len() > 1 { context::fixed(exec, request).await? } else { request.clone() };
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let written = match plan.keys.as_ref().filter(|_| request.needs_keeper(exec.vars)) {
        None => write_groups(exec, request, plan, &groups, &fills).await?,
        Some(keys) => {
            let rows = keys::insert::Rows { plan, keys, ids, fills: &fills };
            cold(keys::insert::write(exec, request, rows, &groups)).await?
        }
    };
    let raised = exec.vars.diagnostics.new_conditions.get(conditions..).unwrap_or_default();
    let sizes = written.iter().map(|(rows, end)| (rows.len(), end));
    let (records, duplicates) = count_rows(plan, sizes, raised);
    let last_row = written.iter().find(|(rows, _)| rows.last() == Some(&(plan.rows.len() - 1)));
    let last_row_id = last_row.map(|(_, end)| end.ok.insert_id).filter(|id| *id != 0);
    let last_set_id = written.iter().map(|(_, end)| end.ok.insert_id).rfind(|id| *id != 0);
    let is_split = written.len() > 1;
    let mut end = sum(written.into_iter().map(|(_, end)| end));
    let last_set_id = last_set_id.filter(|_| request.plan.scan.effects.sets_insert_id);
    end.ok.insert_id = last_set_id.map_or(end.ok.insert_id, |_| exec.vars.insert_id);
    if plan.rows.len() > 1 || request.has_many_rows {
        let warnings = end.ok.warnings;
        let info = format!("Records: {records}  Duplicates: {duplicates}  Warnings: {warnings}");
        end.ok.info = info.as_bytes().into();
    }
    let generated = |fills: &Fills| if let Some(Fill::Id(id)) = fills.id { Some(id) } else { None };
    let generated: Vec<u64> = fills.iter().filter_map(generated).collect();
    let first_inserted = match generated.as_slice() {
        [] => None,
        [first, ..] if !(plan.ignore || plan.upsert) => Some(*first),
        [only] if plan.rows.len() == 1 => Some(*only).filter(|id| *id == end.ok.insert_id),
        _ => first_present(exec, request, plan, &groups, &generated).await?,
    };
    match (first_inserted, ids.last()) {
        (Some(id), ..) => {
            exec.vars.insert_id = id;
            end.ok.insert_id = id;
        }
        // With no new id, MySQL names that of the last row, or of the row that it has updated.
        (None, Some(Some(last))) if is_split && last_set_id.is_none() && end.ok.insert_id != 0 => {
            end.ok.insert_id = last_row_id.unwrap_or(*last as u64)
        }
        _ => {}
    }
    Ok((end, duplicates))
}

pub(super) async fn write_groups(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    groups: &Groups<'_>,
    fills: &[Fills],
) -> Result<Written, Failure> {
    let ends = send_groups(exec, request, plan, groups, fills).await?;
    let counted = if request.plan.is_broadcast() { 1 } else { usize::MAX };
    Ok(groups.iter().map(|(_, rows)| rows.clone()).zip(ends).take(counted).collect())
}

async fn send_groups(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    groups: &Groups<'_>,
    fills: &[Fills],
) -> Result<Vec<ResultEnd>, Failure> {
    let send = async |exec: &mut Executor<'_>, form: Form| {
        let part = |(_, rows): &(_, Vec<usize>)| {
            let mut splice = request.splice();
            let rows: Vec<_> = rows.iter().map(|&row| (&plan.rows[row], &fills[row])).collect();
            plan.write(request.text, &mut splice, &rows, form);
            splice.finish()
        };
        let statements: Vec<_> = groups.iter().map(part).collect();
        let parts: Vec<Part<'_>> =
            groups.iter().map(|(shard, _)| *shard).zip(&statements).collect();
        write(exec, request, &parts).await
    };
    let binds_id = request.bindings.is_binary() && plan.rows.len() == 1;
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let refusal = match send(exec, if binds_id { Form::BoundId } else { Form::Values }).await {
        // A row that is alone only on its shard has been held to the rule for a lone row.
        Err(failure)
            if failure.error.is(Code::NULL_REFUSED)
                && (plan.rows.len() > 1 || request.has_many_rows)
                && groups.iter().any(|(_, rows)| rows.len() == 1)
                && !request.sql_mode(exec.vars).is_strict() =>
        {
            failure
        }
        outcome => return outcome,
    };
    if !request.is_write_back {
        // A gather turns the values into literals, and undoes the write if it fails below.
        return Err(refusal.with_kind(FailureKind::NeedsGather));
    }
    exec.vars.diagnostics.new_conditions.truncate(conditions);
    let form = plan.lenient_form(request.text);
    let ends = cold(send(exec, form)).await?;
    if form == Form::Ignoring {
        let raised = exec.vars.diagnostics.new_conditions.get(conditions..).unwrap_or_default();
        if let Some(error) = raised.iter().find_map(ignored_error) {
            return Err(error.into());
        } else if ends.iter().any(|end| usize::from(end.ok.warnings) > raised.len()) {
            // A warning that is not listed may hide such an error.
            return Err(refusal);
        }
    }
    Ok(ends)
}

/// The first generated id whose row was not ignored or merged into another.
/// The write is done by now, so a failure here fails the statement only if it has undone the write.
async fn first_present(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    groups: &Groups<'_>,
    generated: &[u64],
) -> Result<Option<u64>, Failure> {
    let id = plan.id.as_ref().and_then(|id| encoded(request.text, &id.name).ok());
    let (Ok(table), Some(id)) = (encoded(request.text, &plan.table), id) else { return Ok(None) };
    let list = generated.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    let sql = [
        b"SELECT CAST(MIN(",
        &*id,
        b") AS BINARY) FROM ",
        &table,
        b" WHERE ",
        &id,
        b" IN (",
        list.as_bytes(),
        b") LIMIT 1",
    ]
    .concat();
    let mut present = Vec::new();
    for (shard, _) in groups {
        let Some(id) = exec.used_connection(request, shard) else { continue };
        let Ok(lease) = exec.lease(id) else { continue };
        present.extend(match lease.query(&sql).await {
            Ok((rows, _)) => rows.number(0),
            Err(failure) if failure.error.aborts_transaction() && exec.txn().contains(id) => {
                return exec.end_question(id, Err(failure)).await;
            }
            Err(_) => generated.first().copied(),
        });
    }
    Ok(present.into_iter().min())
}

/// From the reply to one INSERT. That of a lone row has no info text, but its affected rows tell the same.
pub(super) fn records_and_duplicates(ok: &OkPacket, ignores: bool) -> (u64, u64) {
    match ok.info_counts()[..] {
        [records, duplicates, ..] => (records, duplicates),
        _ if ignores => (1, u64::from(ok.affected_rows == 0)),
        _ => (1, ok.affected_rows.saturating_sub(1)),
    }
}

/// The records and the duplicates of an info text, from each part's number of rows and its reply.
/// A row that a view's CHECK OPTION has had ignored is neither.
fn count_rows<'a>(
    plan: &InsertPlan,
    parts: impl Iterator<Item = (usize, &'a ResultEnd)>,
    raised: &[Row],
) -> (u64, u64) {
    let fails_check = |row: &&Row| matches!(row.get(1), Some(Some(code)) if code == b"1369");
    let mut lone_failures = raised.iter().filter(fails_check).count() as u64;
    let (mut records, mut duplicates) = (0, 0);
    for (rows, ResultEnd { ok, .. }) in parts {
        let (own_records, own_duplicates) = records_and_duplicates(ok, plan.ignore);
        lone_failures = lone_failures.saturating_sub((rows as u64).saturating_sub(own_records));
        records += own_records;
        duplicates += own_duplicates;
    }
    (records.saturating_sub(lone_failures), duplicates.saturating_sub(lone_failures))
}
