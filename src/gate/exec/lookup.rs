//! Narrows a statement to the shards that a lookup index names.
//!
//! The entries of a unique key may be missing or old. They count only once each value's row has been
//! found where they say, since then no other shard has it. Those of any other index are complete.

mod entries;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::batch::{self, Read};
use super::evaluate::place_weighed;
use super::relay::RowWindow;
use super::stored_write::found_rows;
use super::{Executor, OnFailure, Order, Part, context, run_by_plan};
use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::request::{Bindings, Lookups, Request};
use crate::health::shard::Shard;
use crate::routing::key::{Placement, Purpose};
use crate::routing::lookup::{Entry, Lookup, ValueId};
use crate::routing::op::{Shards, Tier, combined};
use crate::routing::plan::Plan;
use crate::routing::range::ShardName;
use crate::sql::control::Verb;
use crate::sql::quote;
use crate::sql::splice::Outbound;
use crate::topology::names::TabletType;
use crate::wire::cells::Cells;
use crate::wire::rows::number;

/// Whether the statement counts as limited by this index, wherever its values then lead.
pub fn is_usable(exec: &Executor<'_>, request: &Request<'_>, lookup: &Lookup) -> bool {
    let index = &lookup.index;
    // A gap in one shard's index is not the gap in the whole table's.
    let locks_gaps = match (lookup.lock, request.isolation(exec.vars)) {
        ("", Some("SERIALIZABLE")) => !exec.txn().autocommits(),
        ("", _) => exec.txn().has_chosen_high_isolation(),
        _ => exec.txn().repeats_reads(request.reads_committed(exec.vars)),
    };
    index.is_unique || (!locks_gaps && request.keyspace.record.has_all_entries(index))
}

/// For a statement whose plan has a lookup at its root.
pub(super) async fn run(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    lookup: &Lookup,
) -> ExecResult {
    let is_write = request.plan.verb == Verb::Write;
    let is_as_written = !request.needs_keeper(exec.vars) && !exec.tolerates_errors(request);
    if !(lookup.proves_itself && is_as_written) {
        // The rows that it has found must stay where they are until it has written them.
        return match is_write && lookup.index.is_unique {
            true => exec.atomically(async |exec| run_by_plan(exec, request).await).await,
            false => run_by_plan(exec, request).await,
        };
    }
    let unaided = &Request { lookups: Lookups::Skipped, ..request.clone() };
    let Some(&[value]) = value_ids(exec, request, lookup).await?.as_deref() else {
        return run_by_plan(exec, unaided).await;
    };
    let named = named_shards(exec, request, lookup, &[value]).await?.unwrap_or_default();
    let first = if let [only] = *named { Some(&request.serving().shards[only]) } else { None };
    // Without one snapshot of all shards, a row that moves could be found twice or not at all.
    if !is_write && exec.reads_consistently(request) {
        return run_by_plan(exec, unaided).await;
    } else if !is_write {
        return read(exec, request, value, first).await;
    }
    if let Some(shard) = first {
        let conditions = exec.vars.diagnostics.new_conditions.len();
        let end =
            exec.on_shard(request, shard, &request.whole(), &mut RowWindow::relayed()).await?;
        if found_rows(&end.ok) > 0 {
            return Ok(end);
        }
        exec.vars.diagnostics.new_conditions.truncate(conditions);
        exec.caller.gate.hints.forget(value);
    }
    run_by_plan(exec, unaided).await
}

/// Asks the other shards only if `first` has no row. All rows come from one, so none need merging.
async fn read(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    value: ValueId,
    first: Option<&Arc<Shard>>,
) -> ExecResult {
    let (mut rows, mut ends) = (RowWindow::joined(0, u64::MAX), Vec::new());
    if let Some(shard) = first {
        match batch::read(exec, request, shard).await? {
            Read::Answered(answer) if answer.has_row() => return Ok(answer.send(exec.client)),
            Read::Answered(_) => {}
            Read::Alone(_turn) => {
                let end = exec.on_shard(request, shard, &request.whole(), &mut rows).await?;
                if end.rows != Some(0) {
                    return Ok(end);
                }
                ends.push(end);
            }
        }
        exec.caller.gate.hints.forget(value);
    }
    exec.vars.diagnostics.tier = Some(Tier::Scatter);
    let request = &context::for_shards(exec, request).await?;
    let others = request
        .serving()
        .shards
        .iter()
        .filter(|own| first.is_none_or(|first| !Arc::ptr_eq(first, own)));
    let statement = request.whole();
    let parts: Vec<Part<'_>> = others.map(|shard| (shard, &statement)).collect();
    exec.release_free();
    let order = if exec.is_stateless() { Order::AtOnce } else { Order::InTurn };
    let mut sent = 0;
    for (number, outcome) in
        exec.fan_out(request, &parts, (order, OnFailure::Stop), &mut rows).await?
    {
        let end = outcome?;
        // A replica or an old snapshot may show where the row used to be.
        let is_current = request.tablet_type == TabletType::Primary && exec.txn().autocommits();
        if std::mem::replace(&mut sent, end.rows.unwrap_or(0)) < sent && is_current {
            let hint = Entry { value, is_unique: true, shard: parts[number].0.id.shard.clone() };
            exec.caller.gate.hints.leave(&request.keyspace.name, vec![hint]);
        }
        ends.push(end);
    }
    Ok(ResultEnd { rows: Some(sent), ..super::total(request, ends) })
}

/// The shards that have the rows. `None` if any may.
pub(super) async fn narrow(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    lookup: &Lookup,
) -> Result<Option<Shards>, Failure> {
    // A row can move between this and the snapshot, and a temporary table could hide the real one.
    let may_mislead = exec.reads_consistently(request)
        || (request.directives.errors_as_warnings && exec.txn().autocommits())
        || (request.bypasses_temporary && !exec.vars.temporary.is_empty());
    if request.lookups == Lookups::Skipped || may_mislead {
        return Ok(None);
    }
    let Some(values) = value_ids(exec, request, lookup).await? else { return Ok(None) };
    let Some(mut shards) = named_shards(exec, request, lookup, &values).await? else {
        return Ok(None);
    };
    if lookup.index.is_unique && !values.is_empty() {
        let Some(found) = confirm(exec, request, lookup, &shards).await? else {
            values.iter().for_each(|value| exec.caller.gate.hints.forget(*value));
            return Ok(None);
        };
        shards = found;
    }
    if shards.is_empty() {
        // Even an empty answer has columns. This shard has just been asked.
        shards.push(values.first().map_or(0, |value| request.serving().map.find(&value.place())));
    }
    Ok(Some(shards))
}

/// The ids of the values that the statement names, but for NULL. `None` if one is not known.
async fn value_ids(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    lookup: &Lookup,
) -> Result<Option<Vec<ValueId>>, Failure> {
    let mut rows = vec![Vec::new()];
    for (part, values) in lookup.index.parts.iter().zip(&lookup.values) {
        let place = |value: &_| {
            part.place(&request.value(*value, exec.vars), Purpose::Compare, exec.vars.charsets())
        };
        let mut placed =
            Vec::from_iter(values.iter().map(place).filter(|own| *own != Placement::Nowhere));
        place_weighed(exec, request, part, &mut placed).await?;
        rows = combined(&rows, &placed);
    }
    let ids = rows.iter().map(|row| lookup.index.value_id(row)).collect::<Option<BTreeSet<_>>>();
    Ok(ids.map(Vec::from_iter))
}

/// The shards that the entries of these values name. `None` if those cannot be read, or a unique value
/// has none.
async fn named_shards(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    lookup: &Lookup,
    values: &[ValueId],
) -> Result<Option<Shards>, Failure> {
    let (hints, is_unique) = (&exec.caller.gate.hints, lookup.index.is_unique);
    // A replica may lack an entry whose row another shard's replica has.
    let tablet_type = if is_unique { request.tablet_type } else { TabletType::Primary };
    let keepers = request.keyspace.serving(tablet_type);
    let (mut names, mut unknown) =
        (Vec::<ShardName>::new(), BTreeMap::<usize, Vec<ValueId>>::new());
    for &value in values {
        match hints.recall(value).filter(|_| is_unique) {
            Some(shard) => names.push(shard),
            None => unknown.entry(keepers.map.find(&value.place())).or_default().push(value),
        }
    }
    if !unknown.is_empty() {
        let asked = unknown.into_iter().map(|(shard, values)| (&keepers.shards[shard], values));
        let asked = Vec::from_iter(asked);
        let plan = Plan::of_own_read(&request.keyspace.name);
        let step = Request { tablet_type, bindings: Bindings::None, ..exec.step(request, &plan)? };
        if tablet_type != request.tablet_type
            && asked.iter().any(|(shard, _)| shard.buffer.is_closed())
        {
            return Ok(None);
        }
        for (shard, _) in asked.iter().filter(|_| !is_unique) {
            if !shard.has_told_all(request.keyspace.record.switches).await {
                return Ok(None);
            }
        }
        let found = match (asked.as_slice(), values) {
            ([(shard, _)], &[value]) if is_unique => {
                entries::read_hint(exec, &step, shard, value).await?
            }
            _ => entries::read(exec, &step, &asked).await?,
        };
        let Some(found) = found else { return Ok(None) };
        for (value, shard) in found {
            if is_unique {
                hints.remember(value, shard.clone());
            }
            names.push(shard);
        }
    }
    if is_unique && names.len() < values.len() {
        return Ok(None);
    }
    let mut shards =
        Shards::from_iter(names.iter().flat_map(|name| request.serving().map.overlapping(name)));
    shards.sort_unstable();
    shards.dedup();
    Ok(Some(shards))
}

/// Those of these shards that have rows, if each value of the unique key has one there. The rows are
/// read as the statement will read them: in its snapshot, or under its lock.
async fn confirm(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    lookup: &Lookup,
    shards: &[usize],
) -> Result<Option<Shards>, Failure> {
    let (mut tests, mut wanted) = (Vec::new(), 1);
    for (part, values) in lookup.index.parts.iter().zip(&lookup.values) {
        let sql =
            |value: &_| part.compared_sql(&request.value(*value, exec.vars), exec.vars.charsets());
        let values = Vec::from_iter(BTreeSet::from_iter(values.iter().filter_map(sql)));
        wanted *= values.len() as u64;
        tests.push(format!("{} IN ({})", quote::name(&part.column.name), values.join(",")));
    }
    let is_explained = request.lookups == Lookups::Explained;
    let sql = format!(
        "SELECT CAST(COUNT(*) AS BINARY) FROM {} WHERE {} LIMIT 1{}",
        quote::table(&request.keyspace.name, &lookup.index.table),
        tests.join(" AND "),
        if is_explained { "" } else { lookup.lock }
    );
    let plan = Plan::of_own_read(&request.keyspace.name);
    let step = &Request { bindings: Bindings::None, ..exec.step(request, &plan)? };
    let query = Outbound { sql: quote::in_charset(step.text, &sql)?.into(), slots: None };
    let parts: Vec<Part<'_>> =
        shards.iter().map(|&shard| (&step.serving().shards[shard], &query)).collect();
    let mut counts = Vec::new();
    if is_explained {
        let questions =
            Vec::from_iter(parts.iter().map(|(shard, query)| (*shard, query.sql.to_vec())));
        let answers = exec.ask_aside(step, &questions).await?;
        counts.extend(answers.iter().map(|answer| answer.as_ref().ok()?.number(0)));
    } else {
        let order = if lookup.lock.is_empty() && exec.is_stateless() {
            Order::AtOnce
        } else {
            Order::InTurn
        };
        let conditions = exec.vars.diagnostics.new_conditions.len();
        let read = exec.read_streams(step, &parts, order, async |exec, streams| {
            let mut row = Cells::default();
            for stream in 0..parts.len() {
                let mut count = None;
                while exec.next_row(streams, stream, &mut row).await? {
                    count = row.get(0).and_then(number);
                }
                counts.push(count);
            }
            Ok(())
        });
        read.await?;
        exec.vars.diagnostics.new_conditions.truncate(conditions);
    }
    let found = shards.iter().zip(&counts).filter(|(_, count)| **count != Some(0));
    Ok((counts.iter().flatten().sum::<u64>() == wanted).then(|| found.map(|own| *own.0).collect()))
}
