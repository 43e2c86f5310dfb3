//! A read whose whole result the gate takes before any client gets a part of it, as a batch's.

use std::time::Duration;

use super::Executor;
use super::rows::{read_columns, read_row_within, row_format};
use crate::backend::connection::Connection;
use crate::backend::failure::Failure;
use crate::gate::client::ResultEnd;
use crate::gate::conns::ConnId;
use crate::gate::session::request::{Bindings, Request};
use crate::health::shard::Shard;
use crate::sql::splice::Outbound;
use crate::topology::names::TabletType;
use crate::wire::cells::{Cells, RowFormat};

const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Held {
    pub definitions: Vec<Vec<u8>>,
    pub format: RowFormat,
    pub rows: Vec<Cells>,
    pub took: Duration,
}

impl Held {
    async fn read(&mut self, connection: &mut Connection) -> Result<ResultEnd, Failure> {
        self.definitions = read_columns(connection).await?;
        let format = row_format(&self.definitions, self.format.binary);
        self.format = format.map_err(|malformed| connection.unanswered(malformed))?;
        let mut room = MAX_BYTES;
        loop {
            let mut row = Cells::default();
            if let Some(ok) = read_row_within(connection, &self.format, &mut row, room).await? {
                self.took = connection.exchange.took();
                return Ok(ResultEnd { ok, rows: Some(0) });
            }
            room -= row.packet.len();
            self.rows.push(row);
        }
    }
}

impl Executor<'_> {
    /// Whether another session's connection would answer the request as this one's own.
    pub fn may_batch(&self, request: &Request<'_>, shard: &Shard) -> bool {
        let needs_fresh_replica = request.tablet_type != TabletType::Primary
            && self.conns.last_write(self.vars).or(self.conns.last_switch).is_some();
        self.vars.options.batch_reads
            && self.txn.is_idle()
            && self.conns.is_empty()
            && matches!(request.bindings, Bindings::None | Bindings::Binary { cursor: None, .. })
            && request.edits.is_empty()
            && self.vars.diagnostics.trace.is_none()
            && !needs_fresh_replica
            && !self.conns.must_wait(request, shard)
    }

    /// Runs a statement that stands for so many reads. `None` after an error, a warning or too much
    /// of a result, which all leave no trace in the session.
    pub async fn read_whole(
        &mut self,
        request: &Request<'_>,
        id: ConnId,
        statement: &Outbound<'_>,
        reads: usize,
    ) -> Option<Held> {
        let in_flight = self.send(request, id, statement, false).await.ok()?;
        let mut held = Held::default();
        held.format.binary = request.bindings.is_binary();
        let outcome = match (&in_flight.sent, self.conns.get_mut(id)) {
            (Ok(_), Ok(conn)) => self.client.watching(held.read(&mut conn.lease)).await,
            (Err(failure), _) => Err(failure.clone()),
            (_, Err(failure)) => Err(failure),
        };
        let is_clean = outcome.as_ref().is_ok_and(|end| end.ok.warnings == 0);
        let conditions = self.vars.diagnostics.new_conditions.len();
        let is_finished = self.finish(request, in_flight, outcome).await.is_ok();
        self.vars.diagnostics.new_conditions.truncate(conditions);
        if let Ok(conn) = self.conns.get(id) {
            if is_clean {
                let others = reads as u64 - 1;
                conn.shard.with_load(&request.keyspace.owner, |load| {
                    load.count(others, held.took, false)
                });
            }
            if !conn.lease.is_idle() {
                self.discard(id);
            }
        }
        // The next batch may have the connection at once.
        self.release_free();
        (is_clean && is_finished && held.rows.len() <= reads).then_some(held)
    }
}
