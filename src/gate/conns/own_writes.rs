//! Read your writes: a session that asks for it reads from a replica only once probes have shown
//! that the replica has a position which the primary had after the session's last write.

use std::time::Instant;

use super::ShardConns;
use crate::gate::session::request::Request;
use crate::gate::session::vars::SessionVars;
use crate::topology::names::TabletType;

#[derive(Debug, Default)]
pub(super) struct OwnWrites {
    /// Whether a write has been sent whose transaction may not have ended.
    under_way: bool,
    /// When the last statement ended that may have written or committed.
    last: Option<Instant>,
}

impl ShardConns {
    pub fn note_write(&mut self) {
        self.own_writes.under_way = true;
    }

    /// A statement has ended. `uncommitted` if the session's transaction has writes.
    pub fn stamp_writes(&mut self, uncommitted: bool) {
        if self.own_writes.under_way {
            self.own_writes = OwnWrites { under_way: uncommitted, last: Some(Instant::now()) };
            for conn in self.iter_mut() {
                conn.is_outdated = true;
            }
        }
    }

    /// The moment up to which a replica must have its primary's writes.
    pub fn last_write(&self, vars: &SessionVars) -> Option<Instant> {
        self.own_writes.last.filter(|_| vars.options.read_your_writes)
    }

    /// Whether no replica can be shown to have the session's writes: they are not committed, its
    /// connection to one is older than they are, or they went to other shards than it reads.
    pub fn needs_primary(&self, vars: &SessionVars, request: &Request<'_>) -> bool {
        let shards = |tablet_type| request.keyspace.serving(tablet_type).map.names();
        self.last_write(vars).is_some()
            && request.plan.reads_only
            && (self.own_writes.under_way
                || self.any(|conn| conn.tablet_type == request.tablet_type && conn.is_outdated)
                || shards(request.tablet_type) != shards(TabletType::Primary))
    }
}
