//! Fills a gather's copies: asks the shards for each table's rows, and stores them in batches.
//! The gate holds one batch and the join keys, never a table.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::unless_stale;
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::budget::Reservation;
use crate::gate::exec::derived::Derived;
use crate::gate::exec::executor::{Scratch, ShardStreams};
use crate::gate::exec::{Executor, Order, route};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::gather::{Copy, Fallbacks, Gather, Keys};
use crate::routing::plan::Route;
use crate::sql::quote;
use crate::sql::splice::Outbound;
use crate::wire::cells::Cells;
use crate::wire::error::Code;

/// The size of the statements that fill a copy, and of those that write rows back.
pub(super) const BATCH_BYTES: usize = 256 << 10;

/// What the fetches of one statement have brought so far.
struct FetchStats {
    rows: u64,
    bytes: u64,
    /// By copy and column.
    keys: BTreeMap<(usize, usize), Keys>,
    passed_over_shards: u16,
    memory: Reservation,
}

/// Returns how many shards were passed over.
pub(super) async fn fill_copies(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    scratch: &mut Scratch,
    fallbacks: &mut Fallbacks,
) -> Result<u16, Failure> {
    let memory = exec.reservation();
    let mut stats =
        FetchStats { rows: 0, bytes: 0, keys: BTreeMap::new(), passed_over_shards: 0, memory };
    for (number, copy) in gather.copies.iter().enumerate() {
        stats.keys.extend(copy.leading.iter().map(|&column| ((number, column), Keys::default())));
        let room = exec.caller.gate.settings().gather.rows.saturating_sub(stats.rows);
        let Some(fetch) = copy.fetch(room.saturating_add(1), |leader| stats.keys.get(&leader))
        else {
            continue;
        };
        if let Err(failure) =
            fetch_copy(exec, request, (number, copy), fetch, scratch, &mut stats).await
        {
            return Err(choose_fallback(exec, request, copy, failure, fallbacks).await);
        }
    }
    Ok(stats.passed_over_shards)
}

/// Restates a fetch's failure if another plan may avoid it.
async fn choose_fallback(
    exec: &Executor<'_>,
    request: &Request<'_>,
    copy: &Copy,
    failure: Failure,
    fallbacks: &mut Fallbacks,
) -> Failure {
    if failure.error.is(Code::DUPLICATE) && !fallbacks.no_unique_keys {
        fallbacks.no_unique_keys = true;
        failure.with_kind(FailureKind::UnsafePlan)
    } else if failure.error.is_about_names() || failure.kind == FailureKind::RowsDoNotFit {
        // Without a filter, a fetch names nothing but the table's columns.
        let failure = match std::mem::replace(&mut fallbacks.no_filters, true) {
            true => does_not_fit(),
            false => failure.with_kind(FailureKind::UnsafePlan),
        };
        unless_stale(exec, request, &copy.database, failure).await
    } else {
        failure
    }
}

async fn fetch_copy(
    exec: &mut Executor<'_>,
    parent: &Request<'_>,
    (number, copy): (usize, &Copy),
    fetch: Outbound<'_>,
    scratch: &mut Scratch,
    stats: &mut FetchStats,
) -> Result<(), Failure> {
    let derived = Derived::new(parent, fetch, false)?;
    let text = derived.lexed.text();
    let (view, plan) = exec.plan(&text).await?;
    let request = &derived.request(exec, parent, &text, (&view, &plan))?;
    let shards = fetch_shards(exec, request, copy.locks()).await?;
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let order = if copy.locks() { Order::InTurn } else { Order::AtOnce };
    let (passed_over, _) = exec
        .read_streams(request, &shards, (&request.whole(), order), async |exec, streams| {
            store(exec, (number, copy), streams, scratch, stats).await?;
            Ok(streams.passed_over())
        })
        .await?;
    // The statement itself raises again what its conditions raised on the shards.
    let raised = &mut exec.vars.diagnostics.new_conditions;
    raised.drain(conditions..raised.len().saturating_sub(passed_over).max(conditions));
    stats.passed_over_shards = stats.passed_over_shards.saturating_add(passed_over as u16);
    Ok(())
}

/// The shards that a fetch asks. One that `locks` rows of a reference table does so on the first
/// shard, whose locks put all writes to that table in one order.
pub async fn fetch_shards<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'a>,
    locks: bool,
) -> Result<Vec<&'a Arc<Shard>>, Failure> {
    match &request.plan.route {
        Route::Any if locks && request.targeted.is_none() => Ok(vec![&request.serving().shards[0]]),
        Route::Any => Ok(vec![exec.any_shard(request)]),
        Route::Keyed(keyed) => Ok(route::reach(exec, request, keyed).await?.0),
        _ => Err(Code::SYNTAX.with("the gate cannot route its own fetch").into()),
    }
}

async fn store(
    exec: &mut Executor<'_>,
    (number, copy): (usize, &Copy),
    streams: &mut ShardStreams,
    scratch: &mut Scratch,
    stats: &mut FetchStats,
) -> Result<(), Failure> {
    if streams.columns_differ {
        return Err(does_not_fit());
    }
    let limits = exec.caller.gate.settings().gather;
    let names: Vec<String> =
        copy.columns.iter().map(|codec| quote::name(&codec.column.name)).collect();
    let head = format!("INSERT INTO {} ({}) VALUES ", copy.name, names.join(","));
    let mut row = Cells::default();
    let mut batch = Vec::new();
    let mut expected_warnings = 0;
    let mut stream = 0;
    while stream < streams.len() {
        if exec.next_row(streams, stream, &mut row).await? {
            stats.rows += 1;
            stats.bytes += row.packet.len() as u64;
            limits.check(stats.rows, stats.bytes)?;
            // A row takes its own size, and twice that as text in the batch.
            let keys: usize = stats.keys.values().map(Keys::size_bytes).sum();
            let held = (keys + batch.len() + 3 * row.packet.len()) as u64;
            exec.reserve(&mut stats.memory, held.min(stats.bytes)).await?;
            batch.extend_from_slice(if batch.is_empty() { head.as_bytes() } else { b"," });
            for (column, codec) in copy.columns.iter().enumerate() {
                batch.push(if column == 0 { b'(' } else { b',' });
                let start = batch.len();
                let value = row.get(column);
                codec.put(value, streams.format.binary, &mut batch).map_err(|_| does_not_fit())?;
                expected_warnings += usize::from(codec.may_warn(value));
                if let Some(keys) = stats.keys.get_mut(&(number, column)) {
                    keys.add(&batch[start..]);
                }
            }
            batch.push(b')');
        } else {
            stream += 1;
        }
        if batch.len() >= BATCH_BYTES || (stream == streams.len() && !batch.is_empty()) {
            exec.check_not_killed()?;
            scratch.stored_bytes += batch.len() as u64;
            let warnings = exec.execute_on_scratch(scratch, &batch).await?.warnings;
            if usize::from(warnings) > std::mem::take(&mut expected_warnings) {
                return Err(does_not_fit());
            }
            batch.clear();
        }
    }
    Ok(())
}

fn does_not_fit() -> Failure {
    let words = "a shard's rows do not fit the table as the first shard defines it; finish the DDL on every shard";
    Failure::new(FailureKind::RowsDoNotFit, Code::GENERAL.with(words))
}
