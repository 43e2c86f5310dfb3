//! Sends a statement to one shard and takes its reply, on another connection if that is safe.

use std::sync::Arc;

use super::bindings::write_request;
use super::{Executor, attempt};
use crate::backend::connection::Setup;
use crate::backend::failure::{Failure, FailureKind};
use crate::cold::cold;
use crate::gate::client::{ExecResult, Mark};
use crate::gate::conns::{ConnId, FailedTablets};
use crate::gate::exec::relay::{RowWindow, relay};
use crate::gate::exec::retry::{Attempt, Work, should_retry};
use crate::gate::session::request::{Bindings, Request};
use crate::gate::txn::{Reply, Writing};
use crate::health::load::Load;
use crate::health::shard::Shard;
use crate::sql::control::Verb;
use crate::sql::options::TransactionMode;
use crate::sql::splice::Outbound;
use crate::sql::value::Value;
use crate::topology::names::TabletType;
use crate::wire::error::Code;
use crate::wire::reply::Scanner;
use crate::wire::status;

/// A statement that `KILL` can reach on a connection. Only [`Executor::finish`] and
/// [`Executor::abandon`] end that.
#[must_use = "the reply must be read, or the statement abandoned"]
pub(super) struct InFlight {
    pub conn: ConnId,
    /// Whether it has gone out; if so, with the id of the statement that was asked for a cursor.
    pub sent: Result<Option<u32>, Failure>,
    /// Whether it is a CALL with a savepoint before it, which shows a rollback that it hides.
    is_marked: bool,
}

/// What a part of a statement must be taken back to, before it is tried again.
pub(super) struct Checkpoint {
    mark: Mark,
    rows: RowWindow,
    conditions: usize,
    has_state: bool,
    was_in_transaction: bool,
}

impl Executor<'_> {
    /// Runs a statement on one shard. It moves to another connection or tablet while that is safe.
    pub async fn on_shard(
        &mut self,
        request: &Request<'_>,
        shard: &Arc<Shard>,
        statement: &Outbound<'_>,
        rows: &mut RowWindow,
    ) -> ExecResult {
        let mut failed = FailedTablets::default();
        let mut tries = 0;
        let failure = loop {
            tries += 1;
            let checkpoint = self.checkpoint(self.conns.find_for(request, shard), rows);
            // A second try shows what was wrong, if the setup of the first has failed.
            let is_hopeful = tries == 1 && request.plan.is_harmless() && !checkpoint.has_state;
            let setup = if is_hopeful { Setup::WithRead } else { Setup::InTurn };
            let id = match self.acquire(request, shard, (&mut failed, setup)).await {
                Ok(id) => id,
                Err(failure) => break unreached(request, shard, failure),
            };
            let outcome = match self.send(request, id, statement, rows.allows_cursor()).await {
                Ok(in_flight) => self.receive(request, in_flight, rows).await,
                Err(failure) => Err(failure),
            };
            let failure = match outcome {
                Ok(end) if request.plan.offset.is_some() && rows.allows_cursor() => {
                    cold(self.count_skipped_rows(request, id, end.rows)).await;
                    return Ok(end);
                }
                Ok(end) => return Ok(end),
                Err(failure) => failure,
            };
            if !self.take_back(request, (id, &failure), (checkpoint, rows), tries, &mut failed) {
                break failure;
            }
        };
        Err(self.driver().abort_on_broken_conns(failure))
    }

    /// Notes `FOUND_ROWS()` after a query with an offset. If it gave no row, only MySQL knows.
    async fn count_skipped_rows(&mut self, request: &Request<'_>, id: ConnId, rows: Option<u64>) {
        if self.vars.diagnostics.new_found_rows.is_some() {
            return;
        }
        let offset = request.plan.offset.map(|offset| request.value(offset, self.vars));
        self.vars.diagnostics.new_found_rows = match (offset, rows, self.conns.get_mut(id)) {
            (Some(Value::Integer(offset)), Some(rows @ 1..), _) => {
                u64::try_from(offset).ok().map(|offset| offset.saturating_add(rows))
            }
            // The client has its answer, which stands if the connection is lost now.
            (.., Ok(conn)) => conn.lease.evaluate_number("FOUND_ROWS()").await.ok().flatten(),
            _ => None,
        };
    }

    /// Whether the session has state on that shard's connection, so that nothing could run again on another.
    pub fn is_bound_to(&self, request: &Request<'_>, shard: &Arc<Shard>) -> bool {
        self.conns.find_for(request, shard).is_some_and(|id| self.has_state(id))
    }

    pub(super) fn checkpoint(&self, id: Option<ConnId>, rows: &RowWindow) -> Checkpoint {
        Checkpoint {
            mark: self.client.mark(),
            rows: rows.clone(),
            conditions: self.vars.diagnostics.new_conditions.len(),
            has_state: id.is_some_and(|id| self.has_state(id)),
            was_in_transaction: self.txn.is_open(),
        }
    }

    /// If a part that has failed may be tried again, this undoes its traces and returns true.
    #[cold]
    pub(super) fn take_back(
        &mut self,
        request: &Request<'_>,
        (id, failure): (ConnId, &Failure),
        (checkpoint, rows): (Checkpoint, &mut RowWindow),
        tries: u8,
        failed: &mut FailedTablets,
    ) -> bool {
        let Ok(conn) = self.conns.get(id) else { return false };
        let pool = conn.lease.pool().clone();
        let shard = conn.shard.clone();
        if failure.kind == FailureKind::ConnectionLost
            || (failure.is_fenced() && request.tablet_type == TabletType::Primary)
        {
            pool.drop_idle();
        }
        let has_ended_transaction = checkpoint.was_in_transaction && !self.txn.is_open();
        let attempt = Attempt {
            tries,
            has_state: checkpoint.has_state || has_ended_transaction,
            reply_started: self.client.has_sent_since(checkpoint.mark)
                && !rows.is_unchanged_since(&checkpoint.rows),
            ..attempt(Work::Shard, request)
        };
        if !should_retry(failure, attempt) {
            return false;
        }
        metrics::counter!("shardgate_replays_total").increment(1);
        self.discard(id);
        self.client.rewind(checkpoint.mark);
        self.vars.diagnostics.new_conditions.truncate(checkpoint.conditions);
        *rows = checkpoint.rows;
        // The only replica gets a second chance: perhaps just this connection was cut.
        let has_other =
            || shard.pick(request.tablet_type, 0, std::slice::from_ref(&pool)).is_some();
        if request.tablet_type == TabletType::Primary || tries > 1 || has_other() {
            failed.add(pool);
        }
        true
    }

    /// Sends a statement on a connection that is ready for it.
    pub(super) async fn send(
        &mut self,
        request: &Request<'_>,
        id: ConnId,
        statement: &Outbound<'_>,
        allows_cursor: bool,
    ) -> Result<InFlight, Failure> {
        if !request.plan.reads_only {
            self.before_write(request, id).await?;
        }
        let is_marked = request.plan.verb == Verb::Call
            && may_hide_rollback(request)
            && self.txn.may_begin_anew(id);
        if is_marked {
            cold(self.driver().mark_before_call(id)).await?;
        }
        let others = self.conns.iter().filter(|conn| conn.id != id);
        if !self.caller.handle.starts(self.conns.get(id)?, others, request.plan.verb == Verb::Ddl) {
            cold(self.conns.get_mut(id)?.lease.finish_setup()).await;
            return Err(Failure::interrupted());
        }
        if let Some(trace) = &mut self.vars.diagnostics.trace {
            trace.begin(self.conns.get(id)?, self.vars.diagnostics.tier, &statement.sql);
        }
        let lease = &mut self.conns.get_mut(id)?.lease;
        let wants_cursor = allows_cursor
            && request.plan.verb == Verb::Query
            && matches!(request.bindings, Bindings::Binary { cursor: Some(_), .. });
        let mut sent = write_request(lease, self.vars, request, statement, wants_cursor).await;
        if sent.is_ok() {
            sent = lease.send().await.and(sent);
        }
        Ok(InFlight { conn: id, sent, is_marked })
    }

    async fn before_write(&mut self, request: &Request<'_>, id: ConnId) -> Result<(), Failure> {
        // DDL makes no entries, and could not be planned again once a shard has run it.
        if request.serving().shards.len() > 1 && request.plan.verb != Verb::Ddl {
            self.check_has_heard(request, id).await?;
        }
        if request.plan.verb != Verb::Set {
            let lease = &self.conns.get(id)?.lease;
            // Each commit that is given up on keeps a thread of MySQL's, so no more are sent.
            if lease.pool().is_stalled() {
                let fault = lease.pool().fault().unwrap_or("it cannot commit".into());
                return Err(Failure::not_sent(FailureKind::Unavailable, &lease.label, &fault));
            }
            lease.link.interrupt.set_abort_on_stall(true);
            self.conns.note_write();
        }
        // MySQL refuses the write, or it is to a temporary table.
        let reads_only = self.txn.read_only().unwrap_or_else(|| request.is_read_only(self.vars));
        let write = Writing {
            mode: if reads_only {
                TransactionMode::Multi
            } else {
                self.vars.options.transaction_mode
            },
            is_keyless: request.plan.writes_keyless,
            is_indivisible: request.moves_row,
            locks_tables: self.conns.get(id)?.pins.locked_tables,
        };
        self.driver().before_write(id, write).await
    }

    /// Refuses a write that was planned before a change which its shard tells of, such as a new lookup.
    async fn check_has_heard(&self, request: &Request<'_>, id: ConnId) -> Result<(), Failure> {
        let shard = &self.conns.get(id)?.shard;
        if !shard.has_told_all(request.keyspace.record.switches).await {
            let why =
                "its keyspace has changed, and this gate has not heard how; see `shardgate status`";
            return Err(Failure::not_sent(
                FailureKind::StalePlan,
                format_args!("shard {}", shard.id),
                why,
            ));
        }
        Ok(())
    }

    /// Passes the reply on to the client.
    pub(super) async fn receive(
        &mut self,
        request: &Request<'_>,
        in_flight: InFlight,
        rows: &mut RowWindow,
    ) -> ExecResult {
        let is_alone = self.conns.len() == 1;
        let outcome = match (&in_flight.sent, self.conns.split(in_flight.conn)) {
            (Ok(cursor), Ok((conn, others))) => {
                let may_read_file = request.plan.verb == Verb::Load;
                let relayed =
                    relay(&mut conn.lease, self.client, rows, Scanner::Start, may_read_file);
                let outcome = match is_alone {
                    true => relayed.await,
                    false => cold(others.lending_during(relayed)).await,
                };
                if let (Some(id), Bindings::Binary { cursor: Some(statement), .. }) =
                    (*cursor, request.bindings)
                {
                    match &outcome {
                        Ok(end) if end.ok.status & status::CURSOR_EXISTS != 0 => {
                            conn.pins.cursors.push((statement, id))
                        }
                        _ => conn.lease.close_statement(id),
                    }
                }
                outcome
            }
            (Err(failure), _) => Err(failure.clone()),
            (_, Err(failure)) => Err(failure),
        };
        self.finish(request, in_flight, outcome).await
    }

    /// Takes over what a statement that has ended has left on its connection, and in the transaction.
    pub(super) async fn finish(
        &mut self,
        request: &Request<'_>,
        InFlight { conn: id, is_marked, .. }: InFlight,
        outcome: ExecResult,
    ) -> ExecResult {
        let was_killed = self.caller.handle.stops(id);
        self.count_exchange(request, id, outcome.is_err());
        let conn = self.conns.get(id);
        if let (Ok(end), Ok(conn), false) = (&outcome, conn, was_killed)
            && !conn.needs_read_back(self.vars, request, &end.ok)
            && !is_marked
        {
            let in_transaction = conn.in_transaction();
            let may_have_written = may_write(request);
            let aborted = may_hide_rollback(request);
            let reply = Reply { in_transaction, failed: false, aborted, may_have_written };
            return self.driver().handle_reply(id, reply).await.and(outcome);
        }
        cold(self.read_back(request, id, outcome, was_killed, is_marked)).await
    }

    /// Adds the reply that has just ended to its shard's load.
    pub(super) fn count_exchange(&mut self, request: &Request<'_>, id: ConnId, failed: bool) {
        let Ok(conn) = self.conns.get(id) else { return };
        let took = conn.lease.exchange.took();
        conn.shard.with_load(&request.keyspace.owner, |load| load.count(1, took, failed));
        if let Some(trace) = &mut self.vars.diagnostics.trace {
            trace.end(conn);
        }
    }

    async fn read_back(
        &mut self,
        request: &Request<'_>,
        id: ConnId,
        mut outcome: ExecResult,
        was_killed: bool,
        is_marked: bool,
    ) -> ExecResult {
        if was_killed {
            self.caller.handle.outlast_kill().await;
        }
        outcome = outcome.map_err(|failure| match failure.error.is(Code::TEMPORARY_IN_XA) {
            true => failure.noting(
                "make the temporary table before the transaction, or SET transaction_mode = 'multi' for it",
            ),
            false => failure,
        });
        let autocommit_before = self.autocommit_on(request, id);
        let Ok(conn) = self.conns.get_mut(id) else { return outcome };
        if !conn.lease.is_idle() {
            conn.lease.set_broken();
            return outcome;
        }
        let failure = outcome.as_ref().err();
        let failed = failure.is_some();
        let reports_rollback = failure.is_some_and(|failure| failure.error.aborts_transaction());
        let aborted = may_hide_rollback(request) || reports_rollback;
        let ok = outcome.as_mut().ok().map(|end| &mut end.ok);
        let read = conn.read_back(self.vars, request, ok, was_killed).await;
        if conn.lease.is_broken() {
            return outcome;
        }
        let autocommit = conn.lease.autocommit();
        let in_transaction = conn.in_transaction();
        let may_have_written = may_write(request);
        // MySQL's own error stands if it tells of the rollback, and nothing has begun since.
        if is_marked && (in_transaction || !reports_rollback) {
            self.driver().check_after_call(id).await?;
        }
        let reply = Reply { in_transaction, failed, aborted, may_have_written };
        self.driver().handle_reply(id, reply).await?;
        // Only a stored program changes it on a shard.
        if autocommit != autocommit_before {
            self.driver().set_autocommit(autocommit).await?;
        }
        read.and(outcome)
    }

    /// Closes the connection of a statement whose reply nobody will read. If MySQL may still be
    /// at work on it, it is killed, since MySQL would not notice until it had rows to send.
    pub(super) fn abandon(&mut self, InFlight { conn: id, .. }: InFlight, is_answering: bool) {
        self.caller.handle.stops(id);
        let Ok(conn) = self.conns.get_mut(id) else { return };
        if let Some(trace) = &mut self.vars.diagnostics.trace {
            trace.end(conn);
        }
        let lease = &mut conn.lease;
        if !(is_answering || lease.is_idle() || lease.is_broken() || lease.link.has_input()) {
            let pool = lease.pool().clone();
            let identity = lease.identity.clone();
            let thread_id = lease.thread_id;
            tokio::spawn(async move { pool.kill_query(&identity, thread_id).await });
        }
        lease.set_broken();
    }
}

/// Counts a statement for which there was no connection.
#[cold]
pub(super) fn unreached(request: &Request<'_>, shard: &Shard, failure: Failure) -> Failure {
    if matches!(failure.kind, FailureKind::Unavailable | FailureKind::ConnectionLost) {
        shard.with_load(&request.keyspace.owner, Load::count_error);
    }
    failure
}

fn may_write(request: &Request<'_>) -> bool {
    !request.plan.reads_only && request.plan.verb != Verb::LockTables
}

/// Whether the end of the transaction during this statement would be a rollback, even with no error.
fn may_hide_rollback(request: &Request<'_>) -> bool {
    let effects = &request.plan.scan.effects;
    effects.hides_rollback && !effects.controls_transaction
}
