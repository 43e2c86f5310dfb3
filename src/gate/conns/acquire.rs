//! Chooses a tablet of a shard, and takes a connection from its pool.

use std::sync::Arc;

use smallvec::SmallVec;

use super::buffering::check_route;
use super::{ConnId, ShardConns};
use crate::backend::failure::{Failure, FailureKind};
use crate::backend::pool::{Claim, ConnAffinity, Lease, Pool};
use crate::backend::settings::Settings;
use crate::cold::cold;
use crate::gate::client::Client;
use crate::gate::session::caller::Caller;
use crate::gate::session::request::Request;
use crate::gate::session::vars::SessionVars;
use crate::health::shard::Shard;
use crate::topology::names::TabletType;

/// How often a primary that cannot be reached is probed for one request.
const MAX_PROBES: u8 = 3;

/// The session for which a connection is wanted, and what it has tried so far.
pub struct Borrower<'a> {
    pub caller: &'a Caller,
    pub vars: &'a SessionVars,
    pub client: &'a mut Client,
    pub autocommit: bool,
    pub failed: &'a mut FailedTablets,
}

/// The tablets that have failed one request on one shard.
#[derive(Debug, Default)]
pub struct FailedTablets {
    pools: Vec<Arc<Pool>>,
    last_failure: Option<Box<Failure>>,
    probes: u8,
}

impl FailedTablets {
    /// For a tablet that was reached, and has failed the statement.
    pub fn add(&mut self, pool: Arc<Pool>) {
        self.pools.push(pool);
        self.probes = 0;
        self.last_failure = None;
    }

    /// The failure is the request's if no other tablet is left.
    pub fn add_unreachable(&mut self, pool: Arc<Pool>, failure: Failure) {
        pool.drop_idle();
        self.pools.push(pool);
        self.last_failure = Some(Box::new(failure));
    }
}

fn next_turn() -> usize {
    thread_local!(static TURN: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    // Scrambled, so that a fixed pattern of statements does not fall into step with it.
    TURN.replace(TURN.get().wrapping_add(1)).wrapping_mul(0x9e37_79b9) >> 16
}

impl ShardConns {
    /// How this session asks a pool for one more connection.
    pub fn claim(&self, caller: &Caller) -> Claim {
        Claim { account: caller.account_id, holds_others: !self.is_empty() }
    }

    /// Takes a connection to the best tablet that has not failed. A failure names the pool whose
    /// connection could not be made, if that is the cause.
    pub async fn lease(
        &mut self,
        borrower: Borrower<'_>,
        request: &Request<'_>,
        shard: &Arc<Shard>,
    ) -> Result<ConnId, (Failure, Option<Arc<Pool>>)> {
        let Borrower { caller, vars, client, autocommit, failed } = borrower;
        let to_primary = request.tablet_type == TabletType::Primary;
        let own_write = self.last_write(vars).max(self.last_switch).filter(|_| !to_primary);
        if let Some(moment) = own_write {
            failed.pools.extend(shard.behind(moment));
        }
        shard.attend();
        if to_primary && shard.is_outdated() && shard.primary().is_some() {
            cold(shard.probe_now()).await;
        }
        let without_pool = |failure| (failure, None);
        loop {
            // A failed connection is a reason to probe, and a failed probe a reason to buffer.
            if to_primary && !failed.pools.is_empty() && failed.probes < MAX_PROBES {
                failed.probes += 1;
                cold(shard.probe_now()).await;
                failed.pools.clear();
            }
            if self.must_wait(request, shard) {
                cold(self.wait_in_buffer(client, shard)).await.map_err(without_pool)?;
                failed.pools.clear();
                failed.probes = 0;
            }
            check_route(request, shard).map_err(without_pool)?;
            let mut fallback = SmallVec::<[TabletType; 3]>::new();
            if !to_primary {
                fallback.extend_from_slice(&caller.gate.settings().read_fallback);
                fallback.extend(own_write.map(|_| TabletType::Primary));
            }
            let turn = next_turn();
            let Some(pool) = std::iter::once(&request.tablet_type)
                .chain(&fallback)
                .find_map(|tablet_type| shard.pick(*tablet_type, turn, &failed.pools))
            else {
                if self.must_wait(request, shard) {
                    continue;
                }
                if own_write.is_some() && shard.buffer.is_closed() {
                    cold(self.wait_in_buffer(client, shard)).await.map_err(without_pool)?;
                    continue;
                }
                return Err(without_pool(no_tablet(request, shard, failed)));
            };
            let identity = match fallback.contains(&TabletType::Primary) {
                true => caller.reading_identity(request),
                false => &request.identity,
            };
            let settings = request.settings(vars);
            let wanted = ConnAffinity { identity, settings, autocommit, session: vars.token };
            let lease = match pool.try_lease(self.claim(caller), wanted) {
                Some(lease) => lease,
                None => match cold(self.queue(caller, client, &pool, wanted)).await {
                    Ok(lease) => lease,
                    Err(failure) => return Err((failure, Some(pool))),
                },
            };
            // A rekey ends the connections of the gates that it cannot reach. They hear of it before
            // they use a new one.
            let is_new = to_primary
                && lease.opened > shard.news.as_of()
                && request.serving().shards.len() > 1;
            if is_new {
                cold(shard.probe_now()).await;
                if lease.opened > shard.news.as_of() {
                    lease.release();
                    failed.pools.push(pool);
                    continue;
                }
            }
            // A reparent that began meanwhile may have seen the pool empty already.
            if self.must_wait(request, shard)
                || (to_primary && check_route(request, shard).is_err())
            {
                lease.release();
                continue;
            }
            return Ok(self.insert(request, shard.clone(), lease).id);
        }
    }

    async fn queue(
        &mut self,
        caller: &Caller,
        client: &mut Client,
        pool: &Arc<Pool>,
        wanted: ConnAffinity<'_>,
    ) -> Result<Lease, Failure> {
        let leasing = client
            .wait_for(format!("a connection to {pool}"), pool.lease(self.claim(caller), wanted));
        self.all().lending_during(leasing).await?
    }

    /// Takes a gather's connection for its temporary tables, on the tablet of connection `beside`.
    /// While it waits the session holds only the connections that `keeps` names, or that have state.
    pub async fn lease_scratch(
        &mut self,
        (caller, client): (&Caller, &mut Client),
        (request, settings): (&Request<'_>, &Settings),
        beside: ConnId,
        keeps: impl Fn(ConnId) -> bool,
    ) -> Result<ConnId, Failure> {
        let conn = self.get(beside)?;
        let pool = conn.lease.pool().scratch();
        let identity = &conn.lease.identity.clone();
        let shard = conn.shard.clone();
        self.release_free(keeps);
        let wanted = ConnAffinity { identity, settings, autocommit: true, session: 0 };
        let mut lease = match pool.try_lease(self.claim(caller), wanted) {
            Some(lease) => lease,
            None => self.queue(caller, client, &pool, wanted).await?,
        };
        // Later it has tables, and another session's variables could be undone only by `DEFAULT`.
        if !settings.can_restore(lease.settings()) {
            lease.reset().await.map_err(|failure| failure.before_statement(&lease.label))?;
        }
        let conn = self.insert(request, shard, lease);
        conn.is_scratch = true;
        Ok(conn.id)
    }
}

#[cold]
fn no_tablet(request: &Request<'_>, shard: &Shard, failed: &mut FailedTablets) -> Failure {
    failed.last_failure.take().map(|failure| *failure).unwrap_or_else(|| {
        let place = format_args!("shard {}", shard.id);
        Failure::not_sent(FailureKind::Unavailable, place, shard.why_none(request.tablet_type))
    })
}
