//! Read your writes: a session that asks for it reads from a replica only once probes have shown
//! that the replica has a position which the primary had after the session's last write.

use std::time::Instant;

use super::Session;
use super::request::Request;
use crate::topology::names::TabletType;

#[derive(Debug, Default)]
pub struct Writes {
    /// Whether a write has been sent whose transaction may not have ended.
    pub under_way: bool,
    last: Option<Instant>,
}

impl Session {
    /// Called when a statement has ended.
    pub(super) fn stamp_writes(&mut self) {
        if self.writes.under_way {
            self.writes.last = Some(Instant::now());
            self.writes.under_way = self.held.iter().any(|held| held.joined && held.wrote);
            self.held.iter_mut().for_each(|held| held.outdated = true);
        }
    }

    /// The moment up to which a replica must have its primary's writes.
    pub(super) fn own_write(&self) -> Option<Instant> {
        self.writes.last.filter(|_| self.state.read_your_writes)
    }

    /// Whether no replica can be shown to have the session's writes: they are not committed, its
    /// connection to one is older than they are, or they went to other shards than it reads.
    pub(super) fn needs_primary(&self, request: &Request<'_>) -> bool {
        let shards = |kind| request.keyspace.serving(kind).map.names();
        self.own_write().is_some()
            && request.plan.reads_only
            && (self.writes.under_way
                || self.held.iter().any(|held| held.kind == request.kind && held.outdated)
                || shards(request.kind) != shards(TabletType::Primary))
    }
}
