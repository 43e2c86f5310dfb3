//! Sends a statement to one shard and takes its reply, on another tablet if that is safe.

use std::sync::Arc;

use smallvec::SmallVec;

use super::held::variable_sql;
use super::relay::{Rows, interrupted, relay};
use super::request::{Bindings, Request};
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::backend::pool::STALLED;
use crate::cold::cold;
use crate::health::shard::Shard;
use crate::sql::control::Verb;
use crate::sql::quote;
use crate::sql::splice::{Outbound, Slot};
use crate::topology::names::TabletType;
use crate::wire::error::Code;
use crate::wire::reply::Scanner;
use crate::wire::statement::{OPEN_CURSOR, Param, ParamType, write_execute};
use crate::wire::{command, field, status};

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
    ) -> ExecResult {
        let mut failed = Vec::new();
        let (mark, before, was_held) =
            (self.client.mark(), rows.clone(), self.find_held(request, shard).is_some());
        let conditions = self.state.diagnostics.new_conditions.len();
        let was_autocommit = self.state.autocommit;
        for attempt in 0.. {
            let index = self
                .acquire(request, shard, &mut failed)
                .await
                .map_err(|failure| self.abort_on_broken_conns(failure))?;
            let outcome = match self.send(request, index, statement, rows).await {
                Ok(()) => self.receive(request, index, rows).await,
                Err(failure) => Err(failure),
            };
            let Err(failure) = outcome else { return outcome };
            // The statement has turned autocommit on, so it is the commit that has failed.
            if self.state.autocommit && !was_autocommit {
                return Err(self.abort_on_broken_conns(failure));
            }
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
            return Err(self.abort_on_broken_conns(failure));
        }
        Err(interrupted())
    }

    pub(super) fn abort_on_broken_conns(&mut self, mut failure: Failure) -> Failure {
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
            Bindings::Variables(names) => cold(self.load_named(names, index, statement)).await?,
            Bindings::Binary { params, .. } => {
                // A cursor belongs to its statement, so that one is not shared.
                let id = match lease.statement(&statement.sql).filter(|_| !cursor) {
                    Some(id) => id,
                    None => {
                        let prepared = cold(lease.prepare(&statement.sql)).await;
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
        lease.dirty_owner = Some(state.token);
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
    ) -> ExecResult {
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
            cold(handle.outlast_kill()).await;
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
        outcome: ExecResult,
        killed: bool,
    ) -> ExecResult {
        match outcome {
            Ok(ending) if !killed && self.left_nothing(request, index, &ending) => Ok(ending),
            outcome => cold(self.aftermath(request, index, outcome, killed)).await,
        }
    }
}
