//! One read that runs on several shards at once, and whose rows the gate takes one at a time.
//! Until it is closed, nothing else may use the session's connections or give any back.

use std::sync::Arc;

use super::relay::Rows;
use super::request::Request;
use super::{ExecResult, Session};
use crate::backend::connection::Connection;
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ResultEnd;
use crate::health::shard::Shard;
use crate::sql::splice::Outbound;
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::codec::{MAX_FRAME, Malformed, Reader};
use crate::wire::error::{Code, ServerError};
use crate::wire::ok::OkPacket;
use crate::wire::rows::Column;

/// MySQL's own bound on a packet.
const MAX_ROW_BYTES: usize = 1 << 30;
/// Up to so many unwanted rows are read, to keep a connection that could be closed instead.
const MAX_SKIPPED_ROWS: usize = 10_000;

struct Source {
    /// Into the session's connections.
    index: usize,
    /// Whether its columns have been read.
    started: bool,
    end: Option<ExecResult>,
}

#[derive(Default)]
pub struct Sources {
    list: Vec<Source>,
    /// The columns as the first shard describes them.
    pub definitions: Vec<Vec<u8>>,
    pub layout: RowFormat,
    /// Whether another shard describes them otherwise, so that its rows cannot be read alike.
    pub differ: bool,
    /// Whether a shard that fails earns a warning instead, and those that have.
    tolerant: bool,
    pub passed_over: Vec<Failure>,
}

impl Sources {
    pub fn len(&self) -> usize {
        self.list.len()
    }

    fn tolerate(&mut self, failure: Failure) -> Result<(), Failure> {
        if !self.tolerant
            || failure.progress == Progress::Rerouted
            || failure.error.is(Code::INTERRUPTED)
        {
            return Err(failure);
        }
        self.passed_over.push(failure);
        Ok(())
    }
}

/// Reads the start of a result: the definitions of its columns.
pub async fn read_columns(connection: &mut Connection) -> Result<Vec<Vec<u8>>, Failure> {
    let head = connection.packet().await?;
    let count = Reader(&head)
        .varint()
        .ok()
        .filter(|count| *count > 0)
        .ok_or_else(|| connection.garbled(Malformed))?;
    let mut definitions = Vec::new();
    for _ in 0..count {
        definitions.push(connection.packet().await?);
    }
    Ok(definitions)
}

pub fn layout(definitions: &[Vec<u8>], binary: bool) -> Result<RowFormat, Malformed> {
    Ok(RowFormat {
        columns: definitions.iter().map(|bytes| Column::parse(bytes)).collect::<Result<_, _>>()?,
        binary,
    })
}

/// Reads a row into `row`, or returns the result's end.
pub async fn read_row(
    connection: &mut Connection,
    layout: &RowFormat,
    row: &mut Cells,
) -> Result<Option<OkPacket>, Failure> {
    let read = connection.link.packet(&mut row.packet, MAX_ROW_BYTES).await;
    read.map_err(|error| Failure::unanswered(&connection.place, error))?;
    let parsed = match row.packet.first() {
        Some(0xff) => ServerError::parse(&row.packet).map(|error| Err(connection.failed(error))),
        Some(0xfe) if row.packet.len() < MAX_FRAME => OkPacket::parse(&row.packet).map(|mut ok| {
            connection.ended(&mut ok);
            Ok(Some(ok))
        }),
        _ => layout.split(row).map(|()| Ok(None)),
    };
    parsed.map_err(|malformed| connection.garbled(malformed))?
}

impl Session {
    /// Starts the read on every shard. One that `locks` goes to a shard only when the one before has
    /// answered, so that clients take their locks in one order. [`Self::close`] must follow.
    pub(super) async fn open(
        &mut self,
        request: &Request<'_>,
        shards: &[&Arc<Shard>],
        (statement, locks): (&Outbound<'_>, bool),
        sources: &mut Sources,
    ) -> Result<(), Failure> {
        sources.tolerant = self.tolerates_errors(request);
        let mut indices = Vec::new();
        if !sources.tolerant {
            self.hold_for_all(request, shards.to_vec()).await?;
        }
        for shard in shards {
            let acquired = match sources.tolerant && self.must_wait(request, shard) {
                true => {
                    Err(Failure::not_sent(format_args!("shard {}", shard.id), shard.why_held()))
                }
                false => self.acquire(request, shard, &mut Vec::new()).await,
            };
            acquired
                .map(|index| indices.push(index))
                .or_else(|failure| sources.tolerate(failure))?;
        }
        for group in indices.chunks(if locks { 1 } else { usize::MAX }) {
            let first = sources.len();
            for &index in group {
                match self.send(request, index, statement, &mut Rows::joined(0, 0)).await {
                    Ok(()) => sources.list.push(Source { index, started: false, end: None }),
                    Err(failure) => sources.tolerate(failure)?,
                }
            }
            for number in first..sources.len() {
                self.read_head(request, sources, number).await?;
            }
        }
        match sources.passed_over.pop_if(|_| sources.definitions.is_empty()) {
            Some(failure) => Err(failure),
            None => Ok(()),
        }
    }

    /// `SCATTER_ERRORS_AS_WARNINGS`. A transaction cannot go on without one of its shards.
    pub(super) fn tolerates_errors(&self, request: &Request<'_>) -> bool {
        request.directives.errors_as_warnings && request.plan.reads_only && self.autocommits()
    }

    async fn read_head(
        &mut self,
        request: &Request<'_>,
        sources: &mut Sources,
        number: usize,
    ) -> Result<(), Failure> {
        let lease = &mut self.held[sources.list[number].index].lease;
        let definitions = match read_columns(lease).await {
            Ok(definitions) => definitions,
            Err(failure) => {
                sources.list[number].end = Some(Err(failure.clone()));
                return sources.tolerate(failure);
            }
        };
        sources.list[number].started = true;
        let own = layout(&definitions, request.bindings.is_binary())?;
        let alike = |(a, b): (&Column, &Column)| {
            (&a.name, a.kind, a.decimals) == (&b.name, b.kind, b.decimals)
        };
        if sources.definitions.is_empty() {
            (sources.definitions, sources.layout) = (definitions, own);
        } else if own.columns.len() != sources.layout.columns.len()
            || !own.columns.iter().zip(&sources.layout.columns).all(alike)
        {
            sources.differ = true;
        }
        Ok(())
    }

    /// False at the end of that shard's rows.
    pub(super) async fn next_row(
        &mut self,
        sources: &mut Sources,
        number: usize,
        row: &mut Cells,
    ) -> Result<bool, Failure> {
        let source = &mut sources.list[number];
        if source.end.is_some() {
            return Ok(false);
        }
        match read_row(&mut self.held[source.index].lease, &sources.layout, row).await {
            Ok(None) => return Ok(true),
            Ok(Some(ok)) => source.end = Some(Ok(ResultEnd { ok, rows: Some(0) })),
            Err(failure) => {
                source.end = Some(Err(failure.clone()));
                sources.tolerate(failure)?;
            }
        }
        Ok(false)
    }

    /// Ends the read on every shard, given how it went, and returns the warnings of all.
    pub(super) async fn close(
        &mut self,
        request: &Request<'_>,
        mut sources: Sources,
        outcome: Result<(), Failure>,
    ) -> ExecResult {
        for source in sources.list.iter_mut().filter(|source| source.end.is_none()) {
            let held = &mut self.held[source.index];
            let most = match held.joined || !self.state.autocommit || held.pins.hold_state() {
                true => usize::MAX,
                false if outcome.is_ok() && !sources.differ => MAX_SKIPPED_ROWS,
                false => 0,
            };
            source.end = skip_rest(&mut held.lease, source.started, most).await.transpose();
        }
        let (mut total, mut failure) = (ResultEnd::default(), outcome.err());
        for Source { index, end, .. } in sources.list {
            let killed = self.registered.handle.stops(&self.held[index].lease);
            if killed {
                self.registered.handle.outlast_kill().await;
            }
            let conditions = self.state.diagnostics.new_conditions.len();
            let Some(end) = end else { continue };
            match self.settle(request, index, end, killed).await {
                Ok(ending) => total.ok.absorb(&ending.ok),
                Err(other) => {
                    if other.progress == Progress::OutcomeUnknown {
                        self.held[index].lease.pool().drop_idle();
                    }
                    self.state.diagnostics.new_conditions.truncate(conditions);
                    // Among the rows that nobody wanted, a deadlock still ends the transaction.
                    failure = failure.or(Some(other).filter(|_| !sources.tolerant));
                }
            }
        }
        if let Some(failure) = failure {
            return Err(self.abort_on_broken_conns(failure));
        }
        self.drop_broken();
        for Failure { error, .. } in sources.passed_over {
            self.state.diagnostics.raise("Warning", &error);
            total.ok.warnings = total.ok.warnings.saturating_add(1);
        }
        Ok(total)
    }
}

/// `None` if the result has over `most` further rows, which leaves the connection unusable.
async fn skip_rest(
    connection: &mut Connection,
    started: bool,
    most: usize,
) -> Result<Option<ResultEnd>, Failure> {
    if !started && most > 0 {
        read_columns(connection).await?;
    }
    let (layout, mut row) = Default::default();
    for _ in 0..most {
        if let Some(ok) = read_row(connection, &layout, &mut row).await? {
            return Ok(Some(ResultEnd { ok, rows: Some(0) }));
        }
    }
    Ok(None)
}
