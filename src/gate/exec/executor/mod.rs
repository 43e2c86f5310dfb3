//! What an operator may do with a session: plan, run statements on shards, make several of them
//! atomic, and ask MySQL questions. The connections and the transaction are private to this folder.

mod aside;
mod bindings;
mod connect;
mod exchange;
mod fan_out;
mod held;
mod planning;
mod questions;
mod rows;
mod scratch;
mod snapshot;
mod streams;
mod temporary;

use std::sync::Arc;

pub use self::fan_out::{OnFailure, Order, Part};
pub use self::held::Held;
pub use self::scratch::{BATCH_BYTES, Scratch};
pub use self::streams::ShardStreams;
use super::retry::{Attempt, Effect, Work};
use crate::backend::failure::{Failure, FailureKind, Progress};
use crate::gate::budget::Reservation;
use crate::gate::client::Client;
use crate::gate::conns::{ConnId, ShardConns};
use crate::gate::session::caller::Caller;
use crate::gate::session::request::Request;
use crate::gate::session::vars::SessionVars;
use crate::gate::txn::{Transaction, TxnDriver};
use crate::health::shard::Shard;
use crate::sql::control::Verb;
use crate::topology::names::TabletType;
use crate::wire::error::Code;

pub struct Executor<'a> {
    pub caller: &'a Caller,
    /// Where the result goes.
    pub client: &'a mut Client,
    pub vars: &'a mut SessionVars,
    conns: &'a mut ShardConns,
    txn: &'a mut Transaction,
}

/// The first try of some work for a request that has no state and has sent nothing.
pub(super) fn attempt(work: Work, request: &Request<'_>) -> Attempt {
    Attempt {
        work,
        tries: 1,
        effect: Effect::of(request.plan),
        to_primary: request.tablet_type == TabletType::Primary,
        has_state: false,
        reply_started: false,
    }
}

impl<'a> Executor<'a> {
    pub fn new(
        caller: &'a Caller,
        client: &'a mut Client,
        vars: &'a mut SessionVars,
        conns: &'a mut ShardConns,
        txn: &'a mut Transaction,
    ) -> Self {
        Self { caller, client, vars, conns, txn }
    }

    fn driver(&mut self) -> TxnDriver<'_> {
        TxnDriver {
            txn: self.txn,
            conns: self.conns,
            client: self.client,
            caller: self.caller,
            diagnostics: &mut self.vars.diagnostics,
        }
    }

    /// The session's transaction, to look at.
    pub fn txn(&self) -> &Transaction {
        self.txn
    }

    /// Whether the session would lose anything with this connection.
    fn has_state(&self, id: ConnId) -> bool {
        self.txn.contains(id) || self.conns.get(id).is_ok_and(|conn| conn.pins.keep_connection())
    }

    /// Whether the session has no transaction, and no state on any connection.
    pub fn is_stateless(&self) -> bool {
        self.txn.is_idle() && !self.conns.any(|conn| conn.pins.keep_connection())
    }

    pub fn has_locked_tables(&self) -> bool {
        self.conns.any(|conn| conn.pins.locked_tables)
    }

    /// Gives back the connections that the statement has done with.
    pub fn release_free(&mut self) {
        self.driver().release_free();
    }

    /// `SCATTER_ERRORS_AS_WARNINGS`. A transaction cannot go on without one of its shards.
    pub fn tolerates_errors(&self, request: &Request<'_>) -> bool {
        request.directives.errors_as_warnings && request.plan.reads_only && self.txn.autocommits()
    }

    pub fn check_not_killed(&self) -> Result<(), Failure> {
        if self.caller.handle.is_killed() { Err(Failure::interrupted()) } else { Ok(()) }
    }

    /// Makes the writes of `work` succeed or fail together, as one statement's do in MySQL.
    pub async fn atomically<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut Self) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let scope = self.txn.open_scope(false)?;
        let outcome = work(self).await;
        self.driver().close_scope(scope, outcome).await
    }

    /// The same, but work that succeeds is undone too unless it is `wanted`. The rows that it has
    /// changed stay locked. It must run inside [`Self::atomically`].
    pub async fn tentatively<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut Self) -> Result<T, Failure>,
        wanted: impl FnOnce(&T) -> bool,
    ) -> Result<T, Failure> {
        let scope = self.txn.open_scope(false)?;
        let outcome = work(self).await;
        if outcome.as_ref().is_ok_and(|value| !wanted(value)) {
            return self.driver().undo_scope(scope).await.and(outcome);
        }
        self.driver().close_scope(scope, outcome).await
    }

    /// Makes the reads of `work` see each shard at one moment.
    pub async fn in_one_snapshot<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut Self) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let scope = self.txn.open_scope(true)?;
        let outcome = work(self).await;
        self.driver().close_scope(scope, outcome).await
    }

    /// A part of the gate's memory budget, for this statement.
    pub fn reservation(&self) -> Reservation {
        self.caller.gate.budget.reservation(self.caller.gate.settings().gather)
    }

    /// Returns when the statement may hold so many bytes.
    pub async fn reserve(&mut self, memory: &mut Reservation, bytes: u64) -> Result<(), Failure> {
        if memory.try_grow_to(bytes)? {
            return Ok(());
        }
        // The statement that has the turn may be waiting for a client that reads nothing.
        let patience = self.caller.gate.settings().write_timeout;
        let turn = tokio::time::timeout(patience, memory.wait_for_turn());
        let waited = self.conns.all().lending_during(self.client.unless_killed(turn)).await?;
        waited.map_err(|_| {
            let words = format!(
                "other statements have kept the gate's memory for {patience:?}; send it again, or raise limits.gather_memory"
            );
            Failure::new(FailureKind::Unavailable, Code::LIMIT_REACHED.with(words))
                .with_progress(Progress::Undone)
        })
    }

    /// The shard for a statement that any shard can answer.
    pub fn any_shard<'r>(&self, request: &Request<'r>) -> &'r Arc<Shard> {
        let shards = &request.serving().shards;
        let effects = &request.plan.scan.effects;
        if let Some(shard) = request.targeted {
            return shard;
        }
        // A keyspace's named locks all live on its first shard.
        if shards.len() == 1 || effects.locks || (effects.opaque && effects.controls_transaction) {
            return &shards[0];
        }
        if effects.opaque {
            // A routine finds its temporary tables again, and can make none in an XA branch.
            let conn = |shard| self.conns.get(self.conns.find_for(request, shard)?).ok();
            let mut free = shards
                .iter()
                .filter(|shard| conn(shard).is_none_or(|own| !self.txn.is_branch(own.id)));
            let used =
                shards.iter().find(|shard| conn(shard).is_some_and(|own| own.pins.are_opaque()));
            return used.or(free.next()).unwrap_or(&shards[0]);
        }
        let ours = self.conns.iter().filter(|conn| conn.serves(request));
        let held = ours
            .max_by_key(|conn| {
                (conn.pins.temporary_tables, conn.pins.are_opaque(), !self.txn.is_branch(conn.id))
            })
            .and_then(|conn| shards.iter().find(|shard| Arc::ptr_eq(shard, &conn.shard)));
        if let Some(shard) = held {
            return shard;
        }
        let start = match request.plan.verb {
            Verb::Describe => 0,
            _ => self.caller.handle.id as usize % shards.len(),
        };
        let claim = self.conns.claim(self.caller);
        let healthy = || {
            let all = shards.iter().cycle().skip(start).take(shards.len());
            all.filter_map(|shard| Some((shard, shard.pick(request.tablet_type, 0, &[])?)))
        };
        let with_room = healthy().find(|(_, pool)| pool.has_room(claim));
        let least_busy = || healthy().min_by_key(|(_, pool)| pool.pressure());
        with_room.or_else(least_busy).map_or(&shards[0], |(shard, _)| shard)
    }
}
