//! Merges the sorted rows of several shards as a stream. It holds one row of each shard, unless the
//! result is ordered by what only the finished groups tell.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::relay::FLUSH_BYTES;
use super::request::Request;
use super::sources::Sources;
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ResultEnd;
use crate::health::shard::Shard;
use crate::routing::merge::{Merge, Merger, Position, Sorter};
use crate::routing::scope::Scope;
use crate::sql::outline::Outline;
use crate::wire::cells::Cells;
use crate::wire::codec::PutWire;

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

impl Session {
    /// `None` if the gate cannot merge this statement exactly.
    pub(super) fn plan_merge(&self, request: &Request<'_>) -> Result<Option<Merge>, Failure> {
        let ((skip, take), effects) = (self.window(request)?, &request.plan.scan.effects);
        let Ok(outline) = Outline::of(request.text) else { return Ok(None) };
        let Ok(scope) = Scope::new(request.text, &outline, self.context(request.view)) else {
            return Ok(None);
        };
        Ok(Merge::plan(&scope, request.splice(), effects.random, skip.saturating_add(take)))
    }

    pub(super) async fn merge(
        &mut self,
        request: &Request<'_>,
        shards: &[&Arc<Shard>],
    ) -> ExecResult {
        self.tier = "merge";
        let Some(merge) = self.plan_merge(request)? else { return self.gather(request).await };
        let (skip, take) = self.window(request)?;
        let mut window = Window { skip, end: skip.saturating_add(take), seen: 0 };
        let (may_repeat, conditions) =
            (self.may_repeat(request), self.state.diagnostics.new_conditions.len());
        let (timed, mut sources, mut merged) =
            (self.with_one_clock(request).await?, Sources::default(), false);
        let mut outcome =
            self.open(&timed, shards, (&merge.statement, merge.locks), &mut sources).await;
        if outcome.is_ok() && !sources.differ {
            outcome = self
                .merge_rows(request, &merge, &mut sources, &mut window)
                .await
                .map(|done| merged = done);
        }
        match self.close(&timed, sources, outcome).await {
            Ok(ending) if merged => {
                self.state.diagnostics.new_found_rows = Some(window.seen);
                return Ok(ResultEnd { rows: Some(window.seen.saturating_sub(skip)), ..ending });
            }
            // Either the statement is wrong, or what the gate added to it does not fit there.
            Err(failure) if failure.error.is_about_names() && window.seen == 0 => {
                drop(self.describe(request).await?)
            }
            Err(failure) => return Err(again_if_lost(failure, may_repeat)),
            Ok(_) => {}
        }
        self.state.diagnostics.new_conditions.truncate(conditions);
        self.release_free();
        self.gather(request).await
    }

    /// Whether the statement can simply run again if a connection is lost under it.
    pub(super) fn may_repeat(&self, request: &Request<'_>) -> bool {
        request.plan.reads_only && self.held.is_empty() && self.autocommits()
    }

    /// False, with nothing sent, if the shards' columns turn out not to merge.
    async fn merge_rows(
        &mut self,
        request: &Request<'_>,
        merge: &Merge,
        sources: &mut Sources,
        window: &mut Window,
    ) -> Result<bool, Failure> {
        let (mut heads, mut filled) = (
            Heads { rows: vec![Cells::default(); sources.len()], order: BinaryHeap::new() },
            Vec::new(),
        );
        for (number, row) in heads.rows.iter_mut().enumerate() {
            filled.extend(self.next_row(sources, number, row).await?.then_some(number));
        }
        let Some(schema) = request.model().and_then(|model| model.schema.as_deref()) else {
            return Ok(false);
        };
        let sample = filled.first().map(|&number| &heads.rows[number]);
        let Ok(merger) = Merger::new(merge, sources.layout.clone(), sample, &schema.paddings)
        else {
            return Ok(false);
        };
        for number in filled {
            heads.order.push(Reverse((merger.position(&heads.rows[number])?, number)));
        }
        self.client.link.out.packet(|out| out.put_varint(merger.visible as u64));
        sources
            .definitions
            .iter()
            .take(merger.visible)
            .for_each(|definition| self.client.column(definition));
        let (mut sorter, mut row, mut other) =
            (Sorter::default(), Cells::default(), Cells::default());
        while window.seen < window.end
            && let Some(position) = self.take_first(&merger, sources, &mut heads, &mut row).await?
        {
            while merger.groups()
                && heads.order.peek().is_some_and(|Reverse((next, _))| *next == position)
            {
                self.take_first(&merger, sources, &mut heads, &mut other).await?;
                merger.absorb(&mut row, &other)?;
            }
            if !merger.finish(&mut row)? {
                continue;
            }
            match merger.final_position(&row)? {
                None => self.emit(&merger, &row, window).await?,
                Some(position) => {
                    sorter.push(position, std::mem::take(&mut row), window.end);
                    self.gate.settings().gather.check(sorter.len(), sorter.bytes)?;
                }
            }
        }
        for row in sorter.sorted().take(window.end.try_into().unwrap_or(usize::MAX)) {
            self.emit(&merger, &row, window).await?;
        }
        Ok(true)
    }

    /// Moves the first of the shards' rows into `row`, and reads the next of that shard.
    async fn take_first(
        &mut self,
        merger: &Merger<'_>,
        sources: &mut Sources,
        heads: &mut Heads,
        row: &mut Cells,
    ) -> Result<Option<Position>, Failure> {
        let Some(Reverse((position, number))) = heads.order.pop() else { return Ok(None) };
        let head = &mut heads.rows[number];
        std::mem::swap(row, head);
        if self.next_row(sources, number, head).await? {
            let next = merger.position(head)?;
            merger.check_order(&position, &next)?;
            heads.order.push(Reverse((next, number)));
        }
        Ok(Some(position))
    }

    async fn emit(
        &mut self,
        merger: &Merger<'_>,
        row: &Cells,
        window: &mut Window,
    ) -> Result<(), Failure> {
        window.seen += 1;
        if window.seen > window.skip {
            self.client.end_columns();
            self.client
                .link
                .out
                .packet(|out| merger.layout.put(merger.visible, |column| row.get(column), out));
            if self.client.link.out.bytes.len() >= FLUSH_BYTES {
                self.client.flush().await?;
            }
        }
        Ok(())
    }
}

/// Has a read planned and run again, as long as the client has none of its rows.
pub fn again_if_lost(failure: Failure, may_repeat: bool) -> Failure {
    match failure.progress {
        Progress::OutcomeUnknown if may_repeat => {
            Failure { progress: Progress::Rerouted, ..failure }
        }
        _ => failure,
    }
}
