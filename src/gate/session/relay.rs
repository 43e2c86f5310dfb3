//! Sends a statement to one shard and passes the reply on, frame by frame and undecoded.
//! It reads from MySQL no faster than the client takes the rows.

use std::sync::Arc;

use smallvec::SmallVec;

use super::held::variable_sql;
use super::request::{Bindings, Request};
use super::{Outcome, Session};
use crate::backend::connection::Connection;
use crate::backend::failure::{Failure, Progress};
use crate::backend::pool::STALLED;
use crate::gate::client::{Client, Ending};
use crate::health::shard::Shard;
use crate::sql::control::Verb;
use crate::sql::quote;
use crate::sql::splice::{Outbound, Slot};
use crate::topology::names::TabletType;
use crate::wire::capability::LOCAL_FILES;
use crate::wire::codec::{MAX_FRAME, Malformed};
use crate::wire::error::{Code, ServerError};
use crate::wire::ok::OkPacket;
use crate::wire::reply::{Part, Scanner};
use crate::wire::rows::{Column, with_origin};
use crate::wire::statement::{OPEN_CURSOR, Param, ParamType, write_execute};
use crate::wire::{command, field, status};

/// Rows wait for more up to this size, as they do in MySQL's own buffer.
pub const FLUSH_BYTES: usize = 16 << 10;

/// Which of a result's rows reach the client.
#[derive(Debug, Clone)]
pub struct Rows {
    skip: u64,
    take: u64,
    sent: u64,
    /// For several shards' results as one: the names and types of the first one's columns.
    columns: Option<Vec<(Vec<u8>, u8)>>,
    /// The backend's id of the statement that was asked for a cursor.
    cursor: Option<u32>,
    /// The temporary tables of a gather, each with the database and the table that it copies.
    copies: Option<Arc<[[String; 3]]>>,
}

impl Rows {
    pub fn relayed() -> Self {
        Self { skip: 0, take: u64::MAX, sent: 0, columns: None, cursor: None, copies: None }
    }

    /// Whether the client has got nothing since `before`, when it had the columns already.
    pub fn unchanged_since(&self, before: &Self) -> bool {
        (self.skip, self.sent) == (before.skip, before.sent)
            && before.columns.as_ref().is_some_and(|columns| !columns.is_empty())
    }

    pub fn of_copies(copies: Arc<[[String; 3]]>) -> Self {
        Self { copies: Some(copies), ..Self::joined(0, u64::MAX) }
    }

    pub fn joined(skip: u64, take: u64) -> Self {
        Self { skip, take, columns: Some(Vec::new()), ..Self::relayed() }
    }
}

pub fn interrupted() -> Failure {
    Code::INTERRUPTED.with("Query execution was interrupted").into()
}

impl Session {
    /// Runs a statement on one shard. It moves to another tablet while that is safe: nothing has
    /// reached the client, no state hangs on the connection, and the statement only reads or
    /// was never sent.
    pub(super) async fn on_shard(
        &mut self,
        request: &Request<'_>,
        shard: &Arc<Shard>,
        statement: &Outbound<'_>,
        rows: &mut Rows,
    ) -> Outcome {
        let mut failed = Vec::new();
        let (mark, before, was_held) =
            (self.client.mark(), rows.clone(), self.find_held(request, shard).is_some());
        let conditions = self.state.diagnostics.new_conditions.len();
        for attempt in 0.. {
            let index = self
                .acquire(request, shard, &mut failed)
                .await
                .map_err(|failure| self.explain_loss(failure))?;
            let outcome = match self.send(request, index, statement, rows).await {
                Ok(()) => self.receive(request, index, rows).await,
                Err(failure) => Err(failure),
            };
            let Err(failure) = outcome else { return outcome };
            // A fenced server has applied nothing, unless a procedure had committed before.
            let fenced = failure.error.is(Code::READ_ONLY)
                && request.kind == TabletType::Primary
                && !matches!(request.plan.verb, Verb::Call | Verb::Load);
            if failure.progress != Progress::Rejected || fenced {
                let pool = self.held[index].lease.pool().clone();
                pool.drop_idle();
                let may_replay = fenced || failure.may_replay(request.plan.reads_only);
                if !was_held && attempt < 4 && may_replay && self.client.rewind(mark) {
                    metrics::counter!("shardgate_replays_total").increment(1);
                    self.held.remove(index);
                    self.state.diagnostics.new_conditions.truncate(conditions);
                    // The only replica gets a second chance: perhaps just this connection was cut.
                    let has_other =
                        || shard.pick(request.kind, 0, std::slice::from_ref(&pool)).is_some();
                    if request.kind == TabletType::Primary || attempt > 0 || has_other() {
                        failed.push(pool);
                    }
                    *rows = before.clone();
                    continue;
                }
            }
            return Err(self.explain_loss(failure));
        }
        Err(interrupted())
    }

    pub(super) fn explain_loss(&mut self, mut failure: Failure) -> Failure {
        if let Some(consequence) = self.drop_broken() {
            failure.error = failure.error.noting(consequence);
        }
        failure
    }

    /// Once this has succeeded, [`Self::receive`] must follow.
    pub(super) async fn send(
        &mut self,
        request: &Request<'_>,
        index: usize,
        statement: &Outbound<'_>,
        rows: &mut Rows,
    ) -> Result<(), Failure> {
        let wants_cursor = matches!(request.bindings, Bindings::Binary { cursor: Some(_), .. })
            && request.plan.verb == Verb::Query
            && rows.columns.is_none();
        if !request.plan.reads_only && request.plan.verb != Verb::Set {
            let lease = &self.held[index].lease;
            // Each commit that is given up on keeps a thread of MySQL's, so no more are sent.
            if lease.pool().is_stalled() {
                return Err(Failure::not_sent(&lease.place, STALLED).error.into());
            }
            lease.link.interrupt.mark(true);
            self.writes.under_way = true;
        }
        rows.cursor = self.load(request.bindings, index, statement, wants_cursor).await?;
        let others =
            self.held.iter().enumerate().filter(|(other, held)| held.joined && *other != index);
        let handle = &self.registered.handle;
        let started = handle.starts(&self.held[index].lease, others.map(|(_, held)| &held.lease));
        let held = &mut self.held[index];
        if !started {
            held.lease.link.out.bytes.clear();
            return Err(interrupted());
        }
        self.gate.meters.shard_statements.increment(1);
        held.wrote |= !request.plan.reads_only;
        let sent = held.lease.send().await;
        if sent.is_err() {
            handle.stops(&held.lease);
        }
        sent
    }

    /// Puts the request into the connection's outbox. With `cursor`, returns the statement's id.
    pub(super) async fn load(
        &mut self,
        bindings: Bindings<'_>,
        index: usize,
        statement: &Outbound<'_>,
        cursor: bool,
    ) -> Result<Option<u32>, Failure> {
        let lease = &mut self.held[index].lease;
        match bindings {
            Bindings::None => lease.link.out.command(command::QUERY, &statement.sql),
            Bindings::Variables(names) => {
                Box::pin(self.load_named(names, index, statement)).await?
            }
            Bindings::Binary { params, .. } => {
                // A cursor belongs to its statement, so that one is not shared.
                let id = match lease.statement(&statement.sql).filter(|_| !cursor) {
                    Some(id) => id,
                    None => {
                        let prepared = Box::pin(lease.prepare(&statement.sql)).await;
                        let id = prepared
                            .map_err(|failure| failure.before_statement(&lease.place))?
                            .head
                            .id;
                        if !cursor {
                            lease.remember(&statement.sql, id);
                        }
                        id
                    }
                };
                let chosen: Option<SmallVec<[Param<'_>; 4]>> =
                    statement.slots.as_ref().map(|slots| {
                        let of = ParamType { kind: field::LONGLONG, unsigned: true };
                        let param = |slot| match slot {
                            &Slot::Client(number) => params.get(number).copied(),
                            Slot::Number(bytes) => Some(Param { of, bytes: Some(bytes) }),
                        };
                        slots.iter().filter_map(param).collect()
                    });
                write_execute(
                    id,
                    if cursor { OPEN_CURSOR } else { 0 },
                    chosen.as_deref().unwrap_or(params),
                    &mut lease.link.out,
                );
                return Ok(cursor.then_some(id));
            }
        }
        Ok(None)
    }

    /// SQL's `EXECUTE` runs as such on the shard too, so that types and names are MySQL's.
    async fn load_named(
        &mut self,
        names: &[String],
        index: usize,
        statement: &Outbound<'_>,
    ) -> Result<(), Failure> {
        let (state, lease) = (&self.state, &mut self.held[index].lease);
        lease.residue = Some(state.token);
        let text =
            format!("SET @_shardgate = {}", quote::bytes(state.charsets().client, &statement.sql));
        for sql in [&text, "PREPARE _shardgate FROM @_shardgate"] {
            lease.execute(sql).await.map_err(|failure| failure.before_statement(&lease.place))?;
        }
        let used: Vec<&String> = match &statement.slots {
            None => names.iter().collect(),
            Some(slots) => slots
                .iter()
                .filter_map(
                    |slot| if let Slot::Client(number) = slot { names.get(*number) } else { None },
                )
                .collect(),
        };
        let list = used
            .iter()
            .map(|name| variable_sql(name, state.dialect.charset))
            .collect::<Vec<_>>()
            .join(&b',');
        let using: &[u8] = if used.is_empty() { b"" } else { b" USING " };
        lease.link.out.command(command::QUERY, &[b"EXECUTE _shardgate", using, &list].concat());
        Ok(())
    }

    pub(super) async fn receive(
        &mut self,
        request: &Request<'_>,
        index: usize,
        rows: &mut Rows,
    ) -> Outcome {
        let (held, handle) = (&mut self.held[index], &self.registered.handle);
        let outcome = relay(
            &mut held.lease,
            &mut self.client,
            rows,
            Scanner::Start,
            request.plan.verb == Verb::Load,
        )
        .await;
        let killed = handle.stops(&held.lease);
        if killed {
            Box::pin(handle.outlast_kill()).await;
        }
        if let (Some(id), Bindings::Binary { cursor: Some(statement), .. }) =
            (rows.cursor, request.bindings)
        {
            match &outcome {
                Ok(ending) if ending.ok.status & status::CURSOR_EXISTS != 0 => {
                    held.pins.cursors.push((statement, id))
                }
                _ => held.lease.close_statement(id),
            }
        }
        self.settle(request, index, outcome, killed).await
    }

    /// Takes over what a statement that has ended left on its connection.
    pub(super) async fn settle(
        &mut self,
        request: &Request<'_>,
        index: usize,
        outcome: Outcome,
        killed: bool,
    ) -> Outcome {
        match outcome {
            Ok(ending) if !killed && self.left_nothing(request, index, &ending) => Ok(ending),
            outcome => Box::pin(self.aftermath(request, index, outcome, killed)).await,
        }
    }
}

/// Passes on a reply up to its last packet, which is returned instead.
pub async fn relay(
    backend: &mut Connection,
    client: &mut Client,
    rows: &mut Rows,
    mut scanner: Scanner,
    may_read_file: bool,
) -> Outcome {
    let follows_another = rows.columns.as_ref().is_some_and(|columns| !columns.is_empty());
    let (mut seen, mut passing) = (Vec::new(), false);
    let mut earlier = None::<Box<crate::wire::ok::Tracked>>;
    loop {
        let Some(frame) = backend.link.frame() else {
            if client.link.out.bytes.len() >= FLUSH_BYTES {
                client.flush().await?;
            }
            backend.fill().await?;
            continue;
        };
        let part = match scanner.next(frame) {
            Ok(part) => part,
            Err(malformed) => return Err(backend.garbled(malformed)),
        };
        if follows_another
            && matches!(part, Part::Row | Part::End)
            && !seen.is_empty()
            && Some(std::mem::take(&mut seen)) != rows.columns
        {
            return Err(Code::GENERAL
                .with(format!(
                    "{}: its columns differ from another shard's; finish the DDL on every shard",
                    backend.place
                ))
                .into());
        }
        match part {
            Part::Row | Part::RestOfRow => {
                if part == Part::Row {
                    passing = rows.skip == 0 && rows.sent < rows.take;
                    rows.skip = rows.skip.saturating_sub(1);
                    rows.sent += u64::from(passing);
                }
                if passing {
                    client.end_columns();
                    client.link.out.frame(frame);
                    client.inside_packet = frame.len() == MAX_FRAME;
                }
            }
            Part::ColumnCount if follows_another => {}
            Part::ColumnCount => client.link.out.frame(frame),
            Part::Column => {
                if let Some(copies) = &rows.copies {
                    let origin = |name: &[u8]| {
                        let [_, database, table] =
                            copies.iter().find(|[copy, ..]| copy.as_bytes() == name)?;
                        Some((database.as_str(), table.as_str()))
                    };
                    client.column(with_origin(frame, origin).as_deref().unwrap_or(frame));
                } else if !follows_another {
                    client.column(frame);
                }
                if let Some(first) = &mut rows.columns {
                    let column = Column::parse(frame).map(|column| (column.name, column.kind))?;
                    if follows_another { &mut seen } else { first }.push(column);
                }
            }
            Part::Ok | Part::End => {
                let mut ok =
                    OkPacket::parse(frame).map_err(|malformed| backend.garbled(malformed))?;
                backend.ended(&mut ok);
                if let Some(mut tracked) = earlier.take() {
                    tracked
                        .variables
                        .extend(ok.tracked.take().into_iter().flat_map(|later| later.variables));
                    ok.tracked = Some(tracked);
                }
                let mut ending = Ending { ok, rows: (part == Part::End).then_some(rows.sent) };
                if !backend.busy {
                    return Ok(ending);
                }
                (earlier, rows.sent) = (ending.ok.tracked.take(), 0);
                client.end(ending, client.status);
                client.flush().await?;
            }
            Part::Error => {
                let error =
                    ServerError::parse(frame).map_err(|malformed| backend.garbled(malformed))?;
                return Err(backend.failed(error));
            }
            Part::FileRequest if may_read_file => {
                client.link.out.frame(frame);
                Box::pin(pass_file(backend, client)).await?;
            }
            Part::FileRequest => return Err(backend.garbled(Malformed)),
        }
    }
}

/// Carries the file of `LOAD DATA LOCAL` to MySQL. If that fails the backend connection is closed
/// before the file's end, so nothing is loaded.
async fn pass_file(backend: &mut Connection, client: &mut Client) -> Result<(), Failure> {
    if !client.has(LOCAL_FILES) {
        client.link.out.bytes.clear();
        client.link.out.sequence = client.link.out.sequence.wrapping_sub(1);
        return Err(Code::LOCAL_FILES_OFF.with("Loading local data is disabled; this must be enabled on both the client and server sides").into());
    }
    client.flush().await?;
    let mut continued = false;
    loop {
        let Some(frame) = client.link.frame() else {
            backend.send().await.inspect_err(|_| client.closing = true)?;
            client.link.fill().await.map_err(|error| client.gone(error))?;
            continue;
        };
        backend.link.out.frame(frame);
        if !std::mem::replace(&mut continued, frame.len() == MAX_FRAME) && frame.is_empty() {
            return backend.send().await;
        }
    }
}
