//! One read that runs on several shards at once, and whose rows the gate takes one at a time.

use std::sync::Arc;

use super::exchange::InFlight;
use super::rows::{read_columns, read_row, row_format, skip_rest};
use super::{Executor, OnFailure, Order, Part};
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::error::Code;
use crate::wire::rows::Column;

/// Up to so many unwanted rows are read, to keep a connection that could be closed instead.
const MAX_SKIPPED_ROWS: usize = 10_000;

struct Stream {
    in_flight: InFlight,
    has_columns: bool,
    end: Option<ExecResult>,
}

#[derive(Default)]
pub struct ShardStreams {
    streams: Vec<Stream>,
    /// The columns as the first shard describes them.
    pub definitions: Vec<Vec<u8>>,
    pub format: RowFormat,
    /// Whether another shard describes them otherwise, so that its rows cannot be read alike.
    pub columns_differ: bool,
    /// Whether a shard that fails earns a warning instead, and those that have.
    is_tolerant: bool,
    passed_over: Vec<Failure>,
}

impl ShardStreams {
    pub fn len(&self) -> usize {
        self.streams.len()
    }

    /// How many shards have failed and will earn a warning.
    pub fn passed_over(&self) -> usize {
        self.passed_over.len()
    }

    fn tolerate(&mut self, failure: Failure) -> Result<(), Failure> {
        if !self.is_tolerant
            || failure.kind == FailureKind::StalePlan
            || failure.error.is(Code::INTERRUPTED)
        {
            return Err(failure);
        }
        self.passed_over.push(failure);
        Ok(())
    }
}

impl Executor<'_> {
    /// Starts a read on every shard, lets `consume` take rows by [`Self::next_row`], and ends the
    /// read. Returns what `consume` did, and an OK with the warnings of all shards.
    pub async fn read_streams<T>(
        &mut self,
        request: &Request<'_>,
        parts: &[Part<'_>],
        order: Order,
        consume: impl AsyncFnOnce(&mut Self, &mut ShardStreams) -> Result<T, Failure>,
    ) -> Result<(T, ResultEnd), Failure> {
        let is_tolerant = self.tolerates_errors(request);
        let mut streams = ShardStreams { is_tolerant, ..ShardStreams::default() };
        let outcome = match self.open(request, parts, order, &mut streams).await {
            Ok(()) => consume(self, &mut streams).await,
            Err(failure) => Err(failure),
        };
        let closed = self.close(request, streams, outcome.is_ok()).await;
        let outcome = match (outcome, closed) {
            (Ok(value), Ok(end)) => Ok((value, end)),
            // The client must hear that its transaction is gone, whatever else has failed.
            (_, Err(failure)) if failure.error.aborts_transaction() => Err(failure),
            (Err(failure), _) | (_, Err(failure)) => Err(failure),
        };
        let outcome = outcome.map_err(|failure| self.driver().abort_on_broken_conns(failure));
        self.release_free();
        outcome
    }

    async fn open(
        &mut self,
        request: &Request<'_>,
        parts: &[Part<'_>],
        order: Order,
        streams: &mut ShardStreams,
    ) -> Result<(), Failure> {
        let on_failure = if streams.is_tolerant { OnFailure::PassOver } else { OnFailure::Stop };
        let mut ids = Vec::new();
        let shards: Vec<&Arc<Shard>> = parts.iter().map(|(shard, _)| *shard).collect();
        for (connected, (_, statement)) in
            self.connect_all(request, &shards, on_failure).await?.into_iter().zip(parts)
        {
            connected
                .map(|id| ids.push((id, *statement)))
                .or_else(|failure| streams.tolerate(failure))?;
        }
        for group in ids.chunks(if order == Order::InTurn { 1 } else { usize::MAX }) {
            let first = streams.len();
            for &(id, statement) in group {
                let in_flight = self.send(request, id, statement, false).await?;
                let end = in_flight.sent.clone().err().map(Err);
                streams.streams.push(Stream { in_flight, has_columns: false, end });
            }
            for number in first..streams.len() {
                self.read_head(request, streams, number).await?;
            }
        }
        match streams.passed_over.pop_if(|_| streams.definitions.is_empty()) {
            Some(failure) => Err(failure),
            None => Ok(()),
        }
    }

    async fn read_head(
        &mut self,
        request: &Request<'_>,
        streams: &mut ShardStreams,
        number: usize,
    ) -> Result<(), Failure> {
        let stream = &mut streams.streams[number];
        let read = match &stream.end {
            Some(Err(unsent)) => Err(unsent.clone()),
            _ => {
                let (conn, others) = self.conns.split(stream.in_flight.conn)?;
                others.lending_during(self.client.watching(read_columns(&mut conn.lease))).await
            }
        };
        let definitions = match read {
            Ok(definitions) => definitions,
            Err(failure) => {
                stream.end = Some(Err(failure.clone()));
                return streams.tolerate(failure);
            }
        };
        stream.has_columns = true;
        let own = row_format(&definitions, request.bindings.is_binary())?;
        let alike = |(a, b): (&Column, &Column)| {
            // Which kind of binary string an expression is depends on the shard's plan.
            a.name == b.name
                && ((a.kind, a.decimals) == (b.kind, b.decimals) || (a.is_bytes() && b.is_bytes()))
        };
        if streams.definitions.is_empty() {
            streams.definitions = definitions;
            streams.format = own;
        } else if own.columns.len() != streams.format.columns.len()
            || !own.columns.iter().zip(&streams.format.columns).all(alike)
        {
            streams.columns_differ = true;
        }
        Ok(())
    }

    /// Reads the next row of one shard. False at the end of that shard's rows.
    pub async fn next_row(
        &mut self,
        streams: &mut ShardStreams,
        number: usize,
        row: &mut Cells,
    ) -> Result<bool, Failure> {
        let stream = &mut streams.streams[number];
        if stream.end.is_some() {
            return Ok(false);
        }
        let (conn, others) = self.conns.split(stream.in_flight.conn)?;
        let is_at_hand = conn.lease.link.has_frame();
        let reading = read_row(&mut conn.lease, &streams.format, row);
        let read = match is_at_hand {
            true => reading.await,
            false => others.lending_during(self.client.watching(reading)).await,
        };
        match read {
            Ok(None) => return Ok(true),
            Ok(Some(ok)) => stream.end = Some(Ok(ResultEnd { ok, rows: Some(0) })),
            Err(failure) => {
                stream.end = Some(Err(failure.clone()));
                streams.tolerate(failure)?;
            }
        }
        Ok(false)
    }

    /// Ends the read on every shard.
    async fn close(
        &mut self,
        request: &Request<'_>,
        mut streams: ShardStreams,
        succeeded: bool,
    ) -> ExecResult {
        for stream in streams.streams.iter_mut().filter(|stream| stream.end.is_none()) {
            let most = match self.has_state(stream.in_flight.conn) {
                true => usize::MAX,
                false if succeeded && !streams.columns_differ => MAX_SKIPPED_ROWS,
                false => 0,
            };
            if let Ok(conn) = self.conns.get_mut(stream.in_flight.conn) {
                let skipping = skip_rest(&mut conn.lease, stream.has_columns, most);
                stream.end = self.client.watching(skipping).await.transpose();
            }
        }
        let mut total = ResultEnd::default();
        let mut first_failure = None;
        for Stream { in_flight, has_columns, end } in streams.streams {
            let Some(end) = end else {
                self.abandon(in_flight, has_columns);
                continue;
            };
            let conditions = self.vars.diagnostics.new_conditions.len();
            let pool = self.conns.get(in_flight.conn).map(|conn| conn.lease.pool().clone());
            match self.finish(request, in_flight, end).await {
                Ok(end) => total.ok.absorb(&end.ok),
                Err(failure) => {
                    if let (FailureKind::ConnectionLost, Ok(pool)) = (failure.kind, pool) {
                        pool.drop_idle();
                    }
                    self.vars.diagnostics.new_conditions.truncate(conditions);
                    // Among the rows that nobody wanted, a deadlock still ends the transaction.
                    first_failure.get_or_insert(failure);
                }
            }
        }
        if let Some(failure) = first_failure.filter(|_| !streams.is_tolerant) {
            return Err(failure);
        }
        for failure in streams.passed_over {
            self.vars.diagnostics.warn(&failure.to_wire(), &mut total);
        }
        Ok(total)
    }
}
