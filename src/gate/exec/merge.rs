//! Merges the sorted rows of several shards as a stream. It holds one row of each shard, unless the
//! result is ordered by what only the finished groups tell.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::executor::ShardStreams;
use super::{Executor, Order, Part, context, gather, scatter};
use crate::backend::failure::{Failure, Operation};
use crate::gate::client::{Client, ExecResult, ResultEnd};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::merge::{Merge, Merger, Position, Sorter};
use crate::routing::op::Tier;
use crate::wire::cells::Cells;

/// More rows than this are sorted on another thread, so that the other clients of this one go on.
const MAX_ROWS_SORTED_HERE: u64 = 4096;

/// The rows that the client wants, and how many have come by.
struct Window {
    skip: u64,
    end: u64,
    seen: u64,
}

/// The next row of each shard, and the order of those rows.
struct Heads {
    rows: Vec<Cells>,
    order: BinaryHeap<Reverse<(Position, usize)>>,
}

pub(super) async fn merge(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    merge: &Merge,
    shards: &[&Arc<Shard>],
) -> ExecResult {
    exec.vars.diagnostics.tier = Some(Tier::Merge);
    let request = &context::for_shards(exec, request).await?;
    let (skip, take) = scatter::window(exec, request, merge.limit.as_ref())?;
    let mut window = Window { skip, end: skip.saturating_add(take), seen: 0 };
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let statement = merge.statement(request.splice(), window.end);
    let parts: Vec<Part<'_>> = shards.iter().map(|shard| (*shard, &statement)).collect();
    let order = if merge.locks { Order::InTurn } else { Order::AtOnce };
    let merged = exec
        .read_streams(request, &parts, order, async |exec, streams| {
            merge_rows(exec, request, merge, streams, &mut window).await
        })
        .await;
    match merged {
        Ok((true, end)) => {
            exec.vars.diagnostics.new_found_rows = Some(window.seen);
            return Ok(ResultEnd { rows: Some(window.seen.saturating_sub(skip)), ..end });
        }
        Ok((false, _)) => {}
        // Either the statement is wrong, or what the gate has added to it does not fit there.
        Err(failure) if failure.error.is_about_names() && window.seen == 0 => {
            exec.describe(request).await?;
        }
        Err(failure) => return Err(failure.during(Operation::Combine)),
    }
    exec.vars.diagnostics.new_conditions.truncate(conditions);
    gather::gather_instead(exec, request).await
}

/// False, with nothing sent, if the shards' columns turn out not to merge.
async fn merge_rows(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    merge: &Merge,
    streams: &mut ShardStreams,
    window: &mut Window,
) -> Result<bool, Failure> {
    let schema = request.model().and_then(|model| model.schema.as_deref());
    let (Some(schema), false) = (schema, streams.columns_differ) else { return Ok(false) };
    let mut heads = Heads { rows: vec![Cells::default(); streams.len()], order: BinaryHeap::new() };
    let mut filled = Vec::new();
    for (number, row) in heads.rows.iter_mut().enumerate() {
        filled.extend(exec.next_row(streams, number, row).await?.then_some(number));
    }
    let sample = filled.first().map(|&number| &heads.rows[number]);
    let Ok(merger) = Merger::new(merge, streams.format.clone(), sample, &schema.paddings) else {
        return Ok(false);
    };
    for number in filled {
        heads.order.push(Reverse((merger.position(&heads.rows[number])?, number)));
    }
    exec.client.column_definitions(streams.definitions.iter().take(merger.visible));
    let limits = exec.caller.gate.settings().gather;
    let mut memory = exec.reservation();
    let mut sorter = Sorter::default();
    let mut row = Cells::default();
    let mut other = Cells::default();
    while window.seen < window.end
        && let Some(position) = take_first(exec, &merger, streams, &mut heads, &mut row).await?
    {
        while merger.groups()
            && heads.order.peek().is_some_and(|Reverse((next, _))| *next == position)
        {
            take_first(exec, &merger, streams, &mut heads, &mut other).await?;
            merger.absorb(&mut row, &other)?;
        }
        if !merger.finish(&mut row)? {
            continue;
        }
        let Some(position) = merger.final_position(&row)? else {
            emit(exec.client, &merger, &row, window).await?;
            continue;
        };
        sorter.push(position, std::mem::take(&mut row));
        if sorter.len() / 2 > window.end {
            sorter = sort(sorter, window.end).await?;
        }
        limits.check(sorter.len(), sorter.bytes)?;
        exec.reserve(&mut memory, sorter.bytes).await?;
    }
    for row in sort(sorter, window.end).await?.into_rows() {
        emit(exec.client, &merger, &row, window).await?;
    }
    Ok(true)
}

/// Sorts the rows, and keeps the first so many.
async fn sort(sorter: Sorter, wanted: u64) -> anyhow::Result<Sorter> {
    if sorter.len() <= MAX_ROWS_SORTED_HERE {
        return Ok(sorter.sorted(wanted));
    }
    Ok(tokio::task::spawn_blocking(move || sorter.sorted(wanted)).await?)
}

/// Moves the first of the shards' rows into `row`, and reads the next of that shard.
async fn take_first(
    exec: &mut Executor<'_>,
    merger: &Merger<'_>,
    streams: &mut ShardStreams,
    heads: &mut Heads,
    row: &mut Cells,
) -> Result<Option<Position>, Failure> {
    let Some(Reverse((position, number))) = heads.order.pop() else { return Ok(None) };
    let head = &mut heads.rows[number];
    std::mem::swap(row, head);
    if exec.next_row(streams, number, head).await? {
        let next = merger.position(head)?;
        merger.check_order(&position, &next)?;
        heads.order.push(Reverse((next, number)));
    }
    Ok(Some(position))
}

async fn emit(
    client: &mut Client,
    merger: &Merger<'_>,
    row: &Cells,
    window: &mut Window,
) -> Result<(), Failure> {
    window.seen += 1;
    if window.seen > window.skip {
        client.row(|out| merger.layout.put(merger.visible, |column| row.get(column), out));
        if client.is_full() {
            client.flush().await?;
        }
    }
    Ok(())
}
