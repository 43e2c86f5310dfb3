//! The backend connections that one session holds: for a statement, for its transaction, or for
//! state that cannot move. Others reach them only by [`ConnId`], and no client may ever see what
//! another has left on one.

mod acquire;
mod buffering;
mod own_writes;
mod read_back;
mod sync;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::acquire::{Borrower, FailedTablets};
use self::own_writes::OwnWrites;
pub use self::sync::variable_sql;
use super::session::request::Request;
use crate::backend::failure::{Failure, FailureKind};
use crate::backend::pool::Lease;
use crate::health::shard::Shard;
use crate::topology::names::TabletType;

/// A session that has waited this long for one tablet lends out its slots in the others' pools.
const LEND_AFTER: Duration = Duration::from_millis(100);
/// How soon such a session first looks whether the others have answered.
const FIRST_LOOK: Duration = Duration::from_millis(8);

/// Names one connection of a session. Once that is closed or given back, it names nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConnId {
    index: u32,
    serial: u32,
}

/// State that cannot move to another connection.
#[derive(Debug, Default)]
pub struct Pins {
    pub temporary_tables: bool,
    pub locked_tables: bool,
    /// SQL for the name of each named lock that may be held.
    locks: BTreeSet<String>,
    /// State that the gate cannot follow. It lasts until the session ends or is reset.
    opaque: bool,
    /// Open cursors: the client's statement id and the backend's.
    pub cursors: Vec<(u32, u32)>,
}

impl Pins {
    /// Whether the session cannot go on without the connection.
    pub fn hold_state(&self) -> bool {
        self.temporary_tables || self.locked_tables || self.opaque || !self.locks.is_empty()
    }

    pub fn keep_connection(&self) -> bool {
        self.hold_state() || !self.cursors.is_empty()
    }

    pub fn may_hold_named_lock(&self) -> bool {
        self.opaque || !self.locks.is_empty()
    }

    pub fn are_opaque(&self) -> bool {
        self.opaque
    }
}

#[derive(Debug)]
pub struct ShardConn {
    pub id: ConnId,
    pub keyspace: Arc<str>,
    pub shard: Arc<Shard>,
    pub tablet_type: TabletType,
    pub lease: Lease,
    pub pins: Pins,
    /// Whether it is a gather's, for temporary tables. No routed statement runs there.
    is_scratch: bool,
    /// Whether the session has written elsewhere since it took this connection.
    is_outdated: bool,
    /// Whether its default database is a system schema, which a reset would not undo.
    in_system_schema: bool,
}

impl ShardConn {
    /// The shard, as the keyspace that uses it calls it.
    pub fn name(&self) -> String {
        format!("{}/{}", self.keyspace, self.shard.id.shard)
    }

    /// Whether the request's statements may run here, if they are for this shard.
    pub fn serves(&self, request: &Request<'_>) -> bool {
        !self.is_scratch
            && self.tablet_type == request.tablet_type
            && self.keyspace == request.keyspace.name
            && !(request.bypasses_temporary && self.pins.temporary_tables)
    }

    /// Whether it is in a transaction that is the session's. That of a gather's tables is not.
    pub fn in_transaction(&self) -> bool {
        !self.is_scratch && self.lease.in_transaction()
    }
}

#[derive(Debug, Default)]
pub struct ShardConns {
    /// A connection keeps its place, so that a [`ConnId`] finds it at once.
    slots: Vec<Option<ShardConn>>,
    count: usize,
    last_serial: u32,
    own_writes: OwnWrites,
    /// When the last switch of the statement's tables ended. No replica that is from before may serve it.
    pub last_switch: Option<Instant>,
    /// The size of the client's request, and when it first had to wait in a failover buffer.
    request_bytes: usize,
    buffered_since: Option<Instant>,
}

/// A session's connections apart from one that is in use.
pub struct Others<'a>([&'a mut [Option<ShardConn>]; 2]);

#[cold]
fn gone() -> Failure {
    Failure::not_sent(FailureKind::ConnectionLost, "a shard", "connection lost")
}

impl ShardConns {
    pub fn begin_request(&mut self, bytes: usize) {
        self.request_bytes = bytes;
        self.buffered_since = None;
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = &ShardConn> + Clone {
        self.slots.iter().flatten()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut ShardConn> {
        self.slots.iter_mut().flatten()
    }

    pub fn any(&self, test: impl Fn(&ShardConn) -> bool) -> bool {
        self.find(test).is_some()
    }

    pub fn find(&self, test: impl Fn(&ShardConn) -> bool) -> Option<ConnId> {
        self.iter().find(|conn| test(conn)).map(|conn| conn.id)
    }

    /// The connection on which the request runs on this shard, if the session has it already.
    pub fn find_for(&self, request: &Request<'_>, shard: &Arc<Shard>) -> Option<ConnId> {
        self.find(|conn| Arc::ptr_eq(&conn.shard, shard) && conn.serves(request))
    }

    pub fn get(&self, id: ConnId) -> Result<&ShardConn, Failure> {
        let conn = self.slots.get(id.index as usize).and_then(Option::as_ref);
        conn.filter(|conn| conn.id == id).ok_or_else(gone)
    }

    pub fn get_mut(&mut self, id: ConnId) -> Result<&mut ShardConn, Failure> {
        Ok(self.split(id)?.0)
    }

    pub fn split(&mut self, id: ConnId) -> Result<(&mut ShardConn, Others<'_>), Failure> {
        let (before, rest) = self.slots.split_at_mut_checked(id.index as usize).ok_or_else(gone)?;
        match rest {
            [Some(conn), after @ ..] if conn.id == id => Ok((conn, Others([before, after]))),
            _ => Err(gone()),
        }
    }

    /// All of them, for a wait that is on none.
    pub fn all(&mut self) -> Others<'_> {
        Others([&mut self.slots, &mut []])
    }

    fn insert(&mut self, request: &Request<'_>, shard: Arc<Shard>, lease: Lease) -> &mut ShardConn {
        let index = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        if index == self.slots.len() {
            self.slots.push(None);
        }
        self.count += 1;
        self.last_serial = self.last_serial.wrapping_add(1);
        self.slots[index].insert(ShardConn {
            id: ConnId { index: index as u32, serial: self.last_serial },
            keyspace: request.keyspace.name.clone(),
            shard,
            tablet_type: request.tablet_type,
            lease,
            pins: Pins::default(),
            is_scratch: false,
            is_outdated: false,
            in_system_schema: false,
        })
    }

    fn take(&mut self, id: ConnId) -> Option<ShardConn> {
        let conn = self.slots.get_mut(id.index as usize)?.take_if(|conn| conn.id == id)?;
        self.count -= 1;
        Some(conn)
    }

    /// Closes a connection, and returns the state that has gone with it.
    pub fn close(&mut self, id: ConnId) -> Option<Pins> {
        self.take(id).map(|conn| conn.pins)
    }

    pub fn has_scratch(&self) -> bool {
        self.any(|conn| conn.is_scratch)
    }

    /// Takes a gather's connection out of the session, if it can serve again.
    pub fn take_scratch(&mut self, id: ConnId) -> Option<Lease> {
        let is_sound =
            |conn: &ShardConn| conn.lease.is_idle() && !conn.in_system_schema && !conn.pins.opaque;
        self.take(id).filter(is_sound).map(|conn| conn.lease)
    }

    /// Marks as broken the connections whose server has hung up, or whose reply nobody has read,
    /// and names the shard of one. No reply may be due.
    pub fn notice_closed(&mut self) -> Option<String> {
        let mut closed = None;
        for conn in self.iter_mut().filter(|conn| !conn.is_scratch) {
            if !conn.lease.check_idle() {
                closed = Some(conn.name());
            }
        }
        closed
    }

    /// Marks as broken the connections whose reply has not been read to its end.
    pub fn give_up_unread(&mut self) {
        for conn in self.iter_mut().filter(|conn| !conn.lease.is_idle()) {
            conn.lease.set_broken();
        }
    }

    /// Gives back the idle connections that neither the transaction nor other state holds.
    pub fn release_free(&mut self, in_transaction: impl Fn(ConnId) -> bool) {
        for slot in &mut self.slots {
            let is_between_statements = |conn: &ShardConn| {
                conn.lease.is_idle() && !conn.is_scratch && !in_transaction(conn.id)
            };
            let Some(conn) = slot.as_mut().filter(|conn| is_between_statements(conn)) else {
                continue;
            };
            if conn.pins.keep_connection() {
                conn.lease.link.interrupt.set_abort_on_stall(false);
                conn.lease.set_parked(!conn.pins.locked_tables);
            } else if let Some(conn) = slot.take() {
                self.count -= 1;
                if !conn.in_system_schema {
                    conn.lease.release();
                }
            }
        }
        if self.count == 0 {
            self.slots.clear();
        }
    }

    /// Resets a connection, which ends all that the session has there, and gives it back.
    pub async fn reset_and_release(&mut self, id: ConnId) {
        if let Some(mut conn) = self.take(id)
            && conn.lease.is_idle()
            && !conn.in_system_schema
            && conn.lease.reset().await.is_ok()
        {
            conn.lease.release();
        }
    }

    /// Rolls back, and ends all that the session has on any server.
    pub async fn release_all(&mut self) {
        while let Some(id) = self.find(|_| true) {
            self.reset_and_release(id).await;
        }
    }

    pub async fn unlock_tables(&mut self) {
        for conn in self.iter_mut().filter(|conn| conn.pins.locked_tables) {
            conn.pins.locked_tables = false;
            if conn.lease.execute("UNLOCK TABLES").await.is_err() {
                conn.lease.set_broken();
            }
        }
    }

    /// The connection that has the cursor of a client's statement, and the statement's id there.
    pub fn find_cursor(&self, statement: u32) -> Option<(ConnId, u32)> {
        self.iter().find_map(|conn| {
            let (_, on_backend) = conn.pins.cursors.iter().find(|(own, _)| *own == statement)?;
            Some((conn.id, *on_backend))
        })
    }

    pub fn close_cursor(&mut self, statement: u32) {
        for conn in self.iter_mut() {
            for (_, on_backend) in conn.pins.cursors.extract_if(.., |(own, _)| *own == statement) {
                conn.lease.close_statement(on_backend);
            }
        }
    }
}

impl Others<'_> {
    fn iter_mut(&mut self) -> impl Iterator<Item = &mut ShardConn> {
        self.0.iter_mut().flat_map(|part| part.iter_mut().flatten())
    }

    /// Awaits work on another connection. If it takes long, each of these on which MySQL is not at
    /// work lends its pool slot out, so that one stuck shard does not empty the others' pools.
    pub async fn lending_during<T>(mut self, work: impl Future<Output = T>) -> T {
        if self.iter_mut().next().is_none() {
            return work.await;
        }
        let (mut work, mut waited) = (std::pin::pin!(work), Duration::ZERO);
        loop {
            let patience = waited.clamp(FIRST_LOOK, LEND_AFTER);
            if let Ok(outcome) = tokio::time::timeout(patience, work.as_mut()).await {
                return outcome;
            }
            waited += patience;
            for lease in self.iter_mut().map(|conn| &mut conn.lease) {
                let is_answering = !lease.is_idle() && lease.link.has_input();
                if is_answering {
                    lease.exchange.lies_unread(Instant::now());
                }
                if waited >= LEND_AFTER && (is_answering || lease.is_idle()) {
                    lease.lend_slot();
                }
            }
        }
    }
}
