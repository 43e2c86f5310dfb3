//! The backend connections that a session holds: taking one, making it look like the session's
//! own, and giving it back. No client may ever see what another left on one.

use std::collections::BTreeSet;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Session;
use super::hold::check_route;
use super::request::Request;
use crate::backend::access::{Identity, Permission};
use crate::backend::failure::{Failure, Progress};
use crate::backend::pool::{ConnAffinity, Lease, Pool};
use crate::cold::cold;
use crate::health::shard::Shard;
use crate::routing::model::is_system_schema;
use crate::routing::range::KeyspaceId;
use crate::sql::charset::Charset;
use crate::sql::quote;
use crate::topology::names::TabletType;
use crate::wire::error::{Code, unsupported};

/// State that cannot move to another connection.
#[derive(Debug, Default)]
pub struct Pins {
    pub temporary_tables: bool,
    pub locked_tables: bool,
    /// SQL for the name of each named lock that may be held.
    pub locks: BTreeSet<String>,
    /// State that the gate cannot follow. It lasts until the session ends or is reset.
    pub opaque: bool,
    /// Open cursors: the client's statement id and the backend's.
    pub cursors: Vec<(u32, u32)>,
}

impl Pins {
    pub fn hold_state(&self) -> bool {
        self.temporary_tables || self.locked_tables || self.opaque || !self.locks.is_empty()
    }
}

#[derive(Debug)]
pub struct ShardConn {
    pub keyspace: Arc<str>,
    pub shard: Arc<Shard>,
    pub kind: TabletType,
    pub lease: Lease,
    pub pins: Pins,
    /// Whether it is part of the session's transaction, and whether it may have written in it.
    pub joined: bool,
    pub wrote: bool,
    /// Whether the session has written elsewhere since it took this connection.
    pub outdated: bool,
    /// Whether its default database is a system schema, which a reset would not undo.
    strayed: bool,
}

impl ShardConn {
    pub fn new(request: &Request<'_>, shard: Arc<Shard>, lease: Lease) -> Self {
        let (keyspace, kind, pins) = (request.keyspace.name.clone(), request.kind, Pins::default());
        Self {
            keyspace,
            shard,
            kind,
            lease,
            pins,
            joined: false,
            wrote: false,
            outdated: false,
            strayed: false,
        }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.keyspace, self.shard.id.shard)
    }

    /// A keyspace id that this shard owns.
    pub fn place(&self) -> KeyspaceId {
        self.shard.id.shard.start().clone()
    }
}

/// A user variable as the client's character set spells it.
pub fn variable_sql(name: &str, charset: Charset) -> Vec<u8> {
    let quoted = format!("@{}", quote::name(name));
    charset.encode(&quoted).map_or_else(|| quoted.clone().into(), Into::into)
}

impl Session {
    pub(super) fn find_held(&self, request: &Request<'_>, shard: &Arc<Shard>) -> Option<usize> {
        self.held.iter().position(|held| {
            Arc::ptr_eq(&held.shard, shard)
                && held.kind == request.kind
                && held.keyspace == request.keyspace.name
        })
    }

    /// The index of a connection to `shard` that is ready for the request.
    /// A tablet that cannot be reached is added to `failed`, and the next best is tried.
    pub(super) async fn acquire(
        &mut self,
        request: &Request<'_>,
        shard: &Arc<Shard>,
        failed: &mut Vec<Arc<Pool>>,
    ) -> Result<usize, Failure> {
        if request.plan.scan.effects.locks
            && !(request.kind == TabletType::Primary
                && Arc::ptr_eq(shard, &request.serving().shards[0]))
        {
            return Err(unsupported("a named lock in a statement for this shard or tablet; use it in a statement of its own").into());
        }
        let found = self.find_held(request, shard);
        let elsewhere = |(index, held): (usize, &ShardConn)| held.joined && Some(index) != found;
        if request.plan.scan.effects.controls_transaction
            && request.transactional
            && self.held.iter().enumerate().any(elsewhere)
        {
            return Err(unsupported(
                "a routine that may commit or roll back, in a transaction that spans shards",
            )
            .into());
        }
        if let Some(index) = found {
            if !self.held[index].joined {
                cold(self.unpark(request, index)).await?;
            }
            return self.make_ready(request, index).await.map(|()| index);
        }
        let (to_primary, mut last_failure, mut probes) =
            (request.kind == TabletType::Primary, None, 0);
        let own_write = self.own_write().filter(|_| !to_primary);
        failed.extend(own_write.into_iter().flat_map(|moment| shard.behind(moment)));
        loop {
            // A failed connection is a reason to probe, and a failed probe a reason to hold.
            if to_primary && !failed.is_empty() && probes < 3 {
                probes += 1;
                cold(shard.probe_now()).await;
                failed.clear();
            }
            if self.must_wait(request, shard) {
                cold(self.hold(request, shard)).await?;
                failed.clear();
            }
            check_route(request, shard)?;
            let fallback = match to_primary {
                true => SmallVec::<[TabletType; 3]>::new(),
                false => self.gate.settings().read_fallback.as_slice().into(),
            };
            let turn = self.next_turn();
            let Some(pool) = std::iter::once(&request.kind)
                .chain(&fallback)
                .chain(own_write.map(|_| &TabletType::Primary))
                .find_map(|kind| shard.pick(*kind, turn, failed))
            else {
                if self.must_wait(request, shard) {
                    continue;
                }
                if own_write.is_some() && shard.buffer.is_closed() {
                    cold(self.wait_in_buffer(shard)).await?;
                    continue;
                }
                return Err(last_failure.unwrap_or_else(|| {
                    Failure::not_sent(
                        format_args!("shard {}", shard.id),
                        shard.why_none(request.kind),
                    )
                }));
            };
            let identity = match own_write.is_some() || fallback.contains(&TabletType::Primary) {
                true => self.reading_identity(request),
                false => &request.identity,
            };
            let wish = ConnAffinity {
                identity,
                settings: &self.state.settings,
                session: self.state.token,
            };
            let failure = match pool.lease(wish).await {
                // A reparent that began meanwhile may have seen the pool empty already.
                Ok(lease) if self.must_wait(request, shard) => {
                    lease.release();
                    continue;
                }
                Ok(lease) => {
                    let index = self.held.len();
                    self.held.push(ShardConn::new(request, shard.clone(), lease));
                    match self.make_ready(request, index).await {
                        Ok(()) => return Ok(index),
                        Err(failure) => {
                            self.held.pop();
                            failure
                        }
                    }
                }
                Err(failure) => failure,
            };
            if failure.progress != Progress::NotSent {
                return Err(failure);
            }
            pool.drop_idle();
            failed.push(pool);
            last_failure = Some(failure);
        }
    }

    pub(super) async fn connection_to(
        &mut self,
        request: &Request<'_>,
        shard: &Arc<Shard>,
    ) -> Result<usize, Failure> {
        let acquired = self.acquire(request, shard, &mut Vec::new()).await;
        acquired.map_err(|failure| self.abort_on_broken_conns(failure))
    }

    /// A read that falls back to the primary must not be able to write there.
    pub(super) fn reading_identity<'a>(&self, request: &'a Request<'_>) -> &'a Arc<Identity> {
        match self.account.backend {
            Some(_) => &request.identity,
            None => request.keyspace.identity(Permission::ReadOnly, request.identity.found_rows),
        }
    }

    fn next_turn(&self) -> usize {
        thread_local!(static TURN: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
        // Scrambled, so that a fixed pattern of statements does not fall into step with it.
        TURN.replace(TURN.get().wrapping_add(1)).wrapping_mul(0x9e37_79b9) >> 16
    }

    pub(super) async fn make_ready(
        &mut self,
        request: &Request<'_>,
        index: usize,
    ) -> Result<(), Failure> {
        let (held, effects) = (&mut self.held[index], &request.plan.scan.effects);
        let must_track = held.lease.expect(request.plan.is_plain && !held.pins.opaque);
        let held = &self.held[index];
        let ready = !must_track
            && held.lease.settings == *request.settings.as_ref().unwrap_or(&self.state.settings)
            && held.lease.dirty_owner.is_none_or(|session| session == self.state.token)
            && !(effects.reads_insert_id || effects.opaque || self.asks_insert_id(request))
            && request.variables().next().is_none()
            && !(request.plan.reads_metadata || held.strayed)
            && !self.must_join(request, index);
        if ready {
            return Ok(());
        }
        let outcome = cold(self.replay(request, index)).await;
        outcome.map_err(|failure| failure.before_statement(&self.held[index].lease.place))
    }

    /// Each step waits for its answer: the statement must not run if one of them has failed.
    async fn replay(&mut self, request: &Request<'_>, index: usize) -> Result<(), Failure> {
        let (effects, asks_insert_id) = (&request.plan.scan.effects, self.asks_insert_id(request));
        let (state, held) = (&self.state, &mut self.held[index]);
        let lease = &mut held.lease;
        if lease.dirty_owner.is_some_and(|session| session != state.token) {
            lease.reset().await?;
        }
        lease.track().await?;
        lease.configure(request.settings.as_ref().unwrap_or(&state.settings)).await?;
        let system = self
            .target
            .database
            .as_deref()
            .filter(|name| request.plan.reads_metadata && is_system_schema(name));
        if system.is_some() || held.strayed {
            held.strayed = system.is_some();
            lease.execute(format!("USE {}", quote::name(system.unwrap_or(&held.keyspace)))).await?;
        }
        let known: Vec<_> = match effects.opaque {
            true => state.variables.iter().collect(),
            false => {
                request.variables().filter_map(|name| state.variables.get_key_value(name)).collect()
            }
        };
        for (name, value) in known {
            lease.dirty_owner = Some(state.token);
            lease
                .execute(
                    [
                        b"SET ",
                        &*variable_sql(name, state.dialect.charset),
                        b"=",
                        value.sql().as_bytes(),
                    ]
                    .concat(),
                )
                .await?;
        }
        if effects.reads_insert_id || effects.opaque || asks_insert_id {
            lease.execute(format!("SET last_insert_id={}", state.insert_id)).await?;
        }
        if self.must_join(request, index) {
            self.join(request, index).await?;
        }
        Ok(())
    }

    /// Drops the connections that are in no state to go on, and says what went with them.
    pub(super) fn drop_broken(&mut self) -> Option<&'static str> {
        let (mut transaction, mut state) = (false, false);
        self.held.retain(|held| {
            transaction |= held.lease.busy && held.joined;
            state |= held.lease.busy && held.pins.hold_state();
            !held.lease.busy
        });
        if transaction {
            self.lose_transaction();
        }
        self.client.closing |= state;
        match (state, transaction) {
            (true, _) => Some("this session's temporary tables or locks are lost, so it is closed"),
            (_, true) => Some("the transaction is rolled back; send ROLLBACK"),
            _ => None,
        }
    }

    /// Notices a held connection that has closed, before anything relies on it.
    pub(super) fn check_held_now(&mut self) -> Result<(), Failure> {
        let mut lost = None;
        for held in &mut self.held {
            if !held.lease.link.is_quiet() {
                held.lease.busy = true;
                lost = Some(held.name());
            }
        }
        let Some(shard) = lost else { return Ok(()) };
        match self.drop_broken() {
            Some(consequence) if self.client.closing => Err(Code::GENERAL
                .with(format!("shard {shard}: connection lost; {consequence}"))
                .into()),
            _ => Ok(()),
        }
    }

    /// Gives back every connection that nothing holds.
    pub(super) fn release_free(&mut self) {
        if self.held.iter().any(|held| held.lease.busy) {
            self.drop_broken();
        }
        let is_free = |held: &mut ShardConn| {
            !(held.joined || held.pins.hold_state()) && held.pins.cursors.is_empty()
        };
        for held in self.held.extract_if(.., is_free).filter(|held| !held.strayed) {
            held.lease.release();
        }
        for held in self.held.iter_mut().filter(|held| !held.joined) {
            held.wrote = false;
            held.lease.link.interrupt.mark(false);
            held.lease.set_parked(!held.pins.locked_tables);
        }
    }

    /// Rolls back, and ends all that the session has on any server.
    pub(super) async fn release_all(&mut self) {
        for mut held in self.held.drain(..) {
            if !held.lease.busy && !held.strayed && held.lease.reset().await.is_ok() {
                held.lease.release();
            }
        }
    }
}
