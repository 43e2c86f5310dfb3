//! Gets connections that are ready for a request: leased, synchronised with the session, and in
//! its transaction.

use std::sync::Arc;

use super::exchange::unreached;
use super::{Executor, OnFailure, attempt};
use crate::backend::connection::Setup;
use crate::backend::failure::{Failure, FailureKind, Origin};
use crate::backend::pool::Claim;
use crate::cold::cold;
use crate::gate::conns::{Borrower, ConnId, FailedTablets};
use crate::gate::exec::retry::{Attempt, Work, should_retry};
use crate::gate::session::request::{Membership, Request};
use crate::gate::txn::Joining;
use crate::health::shard::Shard;
use crate::sql::control::Verb;
use crate::sql::options::TransactionMode;
use crate::topology::names::TabletType;
use crate::wire::error::unsupported;

/// How often a statement gives up its connections, so as to queue for a full pool without them.
const MAX_REQUEUES: usize = 4;

impl Executor<'_> {
    /// Refuses what would be right on one MySQL, but not on this shard.
    fn check_placement(&self, request: &Request<'_>, shard: &Arc<Shard>) -> Result<(), Failure> {
        let effects = &request.plan.scan.effects;
        if effects.locks
            && !(request.tablet_type == TabletType::Primary
                && Arc::ptr_eq(shard, &request.serving().shards[0]))
        {
            let what = "a named lock in a statement for this shard or tablet; use it in a statement of its own";
            return Err(unsupported(what).into());
        }
        if effects.controls_transaction
            && request.membership == Membership::Joins
            && self.txn.has_other_than(self.conns.find_for(request, shard))
        {
            let what = "a routine that may commit or roll back, in a transaction that spans shards";
            return Err(unsupported(what).into());
        }
        Ok(())
    }

    /// A connection to `shard`. A tablet that cannot be reached is added to `failed`, and the next
    /// best is tried.
    pub(super) async fn acquire(
        &mut self,
        request: &Request<'_>,
        shard: &Arc<Shard>,
        (failed, setup): (&mut FailedTablets, Setup),
    ) -> Result<ConnId, Failure> {
        self.check_placement(request, shard)?;
        loop {
            let found = self.conns.find_for(request, shard);
            let has_state = found.is_some_and(|id| self.has_state(id));
            let may_retry = |failure: &Failure| {
                should_retry(failure, Attempt { has_state, ..attempt(Work::Connect, request) })
            };
            let id = match found {
                Some(id) if self.txn.contains(id) => id,
                // It may have waited for hours, while another shard ran the DDL.
                Some(id)
                    if request.plan.verb == Verb::Ddl
                        && !has_state
                        && !self.lease(id)?.check_idle() =>
                {
                    self.discard(id);
                    continue;
                }
                Some(id) => cold(self.conns.unpark(self.client, request, id)).await.map(|()| id)?,
                None => {
                    let borrower = Borrower {
                        caller: self.caller,
                        vars: self.vars,
                        client: self.client,
                        autocommit: self.txn.autocommit(),
                        failed,
                    };
                    match self.conns.lease(borrower, request, shard).await {
                        Ok(id) => id,
                        Err((failure, Some(pool))) if may_retry(&failure) => {
                            failed.add_unreachable(pool, failure);
                            continue;
                        }
                        Err((failure, _)) => return Err(failure),
                    }
                }
            };
            let Err(failure) = self.make_ready(request, id, setup).await else { return Ok(id) };
            let pool = self.conns.get(id)?.lease.pool().clone();
            if !has_state && failure.origin == Origin::Tablet {
                self.discard(id);
            }
            if !may_retry(&failure) {
                return Err(failure);
            }
            failed.add_unreachable(pool, failure);
        }
    }

    /// Closes a connection on which the session has no state, and nothing has taken effect.
    pub(super) fn discard(&mut self, id: ConnId) {
        self.txn.withdraw(id);
        self.conns.close(id);
    }

    /// What `autocommit` must be on this connection while it runs the request.
    pub(super) fn autocommit_on(&self, request: &Request<'_>, id: ConnId) -> bool {
        let locks_tables = self.conns.get(id).is_ok_and(|conn| conn.pins.locked_tables);
        (request.membership == Membership::Autocommits && !self.txn.contains(id))
            || self.txn.backend_autocommit(locks_tables)
    }

    pub(super) async fn make_ready(
        &mut self,
        request: &Request<'_>,
        id: ConnId,
        setup: Setup,
    ) -> Result<(), Failure> {
        let autocommit = self.autocommit_on(request, id);
        let conn = self.conns.get_mut(id)?;
        if conn.needs_sync(self.vars, request, autocommit) {
            cold(conn.sync(self.vars, request, (autocommit, setup))).await?;
        }
        if request.membership == Membership::Joins && self.txn.must_join(id) {
            cold(self.join(request, id, (false, setup))).await?;
        }
        Ok(())
    }

    /// Whether the transaction that runs this request may use several shards.
    pub fn may_span(&self, request: &Request<'_>) -> bool {
        self.vars.options.transaction_mode != TransactionMode::Single
            && (self.caller.gate.settings().cross_shard_transactions || request.plan.is_broadcast())
    }

    /// With `snapshot`, the connection gets its snapshot at once.
    pub(super) async fn join(
        &mut self,
        request: &Request<'_>,
        id: ConnId,
        (snapshot, setup): (bool, Setup),
    ) -> Result<(), Failure> {
        let may_span = self.may_span(request);
        let reads_only = request.is_read_only(self.vars);
        let mut branch = None;
        if may_span && self.txn.wants_branch(self.vars.options.transaction_mode, reads_only) {
            // The only DDL that joins a transaction is about a temporary table.
            let needs_temporary =
                request.plan.verb == Verb::Ddl || request.plan.scan.effects.opaque;
            branch = Some(self.driver().ready_branch(id, needs_temporary).await?);
        }
        let reads_committed = request.reads_committed(self.vars);
        let joining = Joining { may_span, reads_committed, branch, snapshot, ..Joining::default() };
        let session = self.vars.token;
        self.driver().join(id, session, joining, setup).await
    }

    pub async fn connect(
        &mut self,
        request: &Request<'_>,
        shard: &Arc<Shard>,
    ) -> Result<ConnId, Failure> {
        let acquired =
            self.acquire(request, shard, (&mut FailedTablets::default(), Setup::InTurn)).await;
        acquired.map_err(|failure| {
            self.driver().abort_on_broken_conns(unreached(request, shard, failure))
        })
    }

    /// Waits until none of these shards holds requests for its primary.
    pub async fn wait_for_primaries(
        &mut self,
        request: &Request<'_>,
        shards: &[&Arc<Shard>],
    ) -> Result<(), Failure> {
        self.conns.wait_for_primaries(self.client, request, shards).await
    }

    /// A connection to each shard, in their order. With [`OnFailure::Continue`] a shard that
    /// fails has an error in its place, and with [`OnFailure::PassOver`] none is waited for either.
    pub async fn connect_all(
        &mut self,
        request: &Request<'_>,
        shards: &[&Arc<Shard>],
        on_failure: OnFailure,
    ) -> Result<Vec<Result<ConnId, Failure>>, Failure> {
        if on_failure == OnFailure::Stop {
            self.wait_for_primaries(request, shards).await?;
        }
        let mut ids = Vec::new();
        let mut requeues = 0;
        while let Some(shard) = shards.get(ids.len()) {
            let requeue = requeues < MAX_REQUEUES && self.should_queue_alone(request, shard);
            if requeue {
                self.release_free();
            }
            let connected = match on_failure {
                OnFailure::PassOver if self.conns.must_wait(request, shard) => {
                    let place = format_args!("shard {}", shard.id);
                    Err(Failure::not_sent(FailureKind::Unavailable, place, shard.why_held()))
                }
                _ => self.connect(request, shard).await,
            };
            match connected {
                Err(failure) if on_failure == OnFailure::Stop => return Err(failure),
                connected if requeue => {
                    // It starts again, with this shard's connection in hand, or else without waiting.
                    requeues = if connected.is_ok() { requeues + 1 } else { MAX_REQUEUES };
                    ids.clear();
                }
                connected => ids.push(connected),
            }
        }
        Ok(ids)
    }

    /// Whether the shard's pool is full while the session holds connections that it can give up.
    /// Holding them in that queue would let one stuck shard empty the others' pools.
    fn should_queue_alone(&self, request: &Request<'_>, shard: &Arc<Shard>) -> bool {
        let claim = Claim { holds_others: true, ..self.conns.claim(self.caller) };
        self.conns.any(|conn| conn.serves(request) && !self.has_state(conn.id))
            && self.conns.find_for(request, shard).is_none()
            && shard.pick(request.tablet_type, 0, &[]).is_some_and(|pool| !pool.has_room(claim))
    }
}
