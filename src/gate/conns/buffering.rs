//! Waits in a shard's failover buffer for its primary. A client that leaves or is killed frees its
//! slot there.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::{ConnId, ShardConn, ShardConns};
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::client::Client;
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::sql::control::Verb;
use crate::topology::names::TabletType;

/// How often a waiting session that has work under way elsewhere asks whether it may go in.
const RECONSIDER: Duration = Duration::from_millis(10);

/// Fails if the request was planned for a shard that traffic has left since.
pub(super) fn check_route(request: &Request<'_>, shard: &Shard) -> Result<(), Failure> {
    let is_current = match request.tablet_type {
        TabletType::Primary => shard.serves(),
        _ => !shard.has_missed_switch(),
    };
    let is_rekeyed = shard.news.rekeys.is_past(request.keyspace.record.switches);
    // DDL could not be planned again once a shard has run it.
    if (is_current && (!is_rekeyed || request.plan.verb == Verb::Ddl)) || request.targeted.is_some()
    {
        return Ok(());
    }
    let place = format_args!("shard {}", shard.id);
    Err(Failure::not_sent(FailureKind::StalePlan, place, "its traffic has moved to other shards"))
}

/// Whether a drain of its primary waits for this connection.
fn holds_up_drain(conn: &ShardConn) -> bool {
    conn.tablet_type == TabletType::Primary && !conn.is_scratch && !conn.lease.is_parked()
}

/// A session that holds up the drain of one of the `busy` shards may enter another shard that is
/// draining, or neither drain would end.
fn may_enter<'a>(shard: &Shard, mut busy: impl Iterator<Item = &'a Arc<Shard>>) -> bool {
    let is_draining = |shard: &Shard| shard.draining.load(Ordering::SeqCst);
    is_draining(shard) && shard.healthy_primary().is_some() && busy.any(|busy| is_draining(busy))
}

impl ShardConns {
    fn busy_shards(&self) -> impl Iterator<Item = &Arc<Shard>> {
        self.iter().filter(|conn| holds_up_drain(conn)).map(|conn| &conn.shard)
    }

    /// Whether the request needs a primary that takes no requests now.
    pub fn must_wait(&self, request: &Request<'_>, shard: &Shard) -> bool {
        request.tablet_type == TabletType::Primary
            && shard.buffer.is_closed()
            && !may_enter(shard, self.busy_shards())
    }

    /// Takes up a connection that is in no transaction, and that the session may have kept for its
    /// state. One that was parked goes through the buffer like a new one.
    pub async fn unpark(
        &mut self,
        client: &mut Client,
        request: &Request<'_>,
        id: ConnId,
    ) -> Result<(), Failure> {
        let conn = self.get_mut(id)?;
        let shard = conn.shard.clone();
        let was_parked = conn.lease.is_parked();
        conn.lease.set_parked(false);
        while was_parked && request.tablet_type == TabletType::Primary && shard.buffer.is_closed() {
            let others = self.iter().filter(|conn| conn.id != id && holds_up_drain(conn));
            if may_enter(&shard, others.map(|conn| &conn.shard)) {
                break;
            }
            self.get_mut(id)?.lease.set_parked(true);
            self.wait_in_buffer(client, &shard).await?;
            let lease = &mut self.get_mut(id)?.lease;
            lease.set_parked(false);
            if !lease.check_idle() {
                return Err(lease.unsent("it is no longer the primary"));
            }
        }
        check_route(request, &shard)
    }

    /// Waits before any connection is taken, so that one shard's outage empties no other's pool.
    pub async fn wait_for_primaries(
        &mut self,
        client: &mut Client,
        request: &Request<'_>,
        shards: &[&Arc<Shard>],
    ) -> Result<(), Failure> {
        // Those that have rested are probed side by side.
        shards.iter().for_each(|shard| shard.attend());
        for shard in shards {
            if self.find_for(request, shard).is_none() {
                if self.must_wait(request, shard) {
                    self.wait_in_buffer(client, shard).await?;
                }
                check_route(request, shard)?;
            }
        }
        Ok(())
    }

    pub(super) async fn wait_in_buffer(
        &mut self,
        client: &mut Client,
        shard: &Shard,
    ) -> Result<(), Failure> {
        let since = *self.buffered_since.get_or_insert_with(Instant::now);
        // A hold reaches its shards one by one, so the session may come to hold up a drain later.
        let busy: Vec<Arc<Shard>> = self.busy_shards().cloned().collect();
        let admitted = async {
            while !busy.is_empty() {
                tokio::time::sleep(RECONSIDER).await;
                if may_enter(shard, busy.iter()) {
                    return;
                }
            }
            std::future::pending().await
        };
        let what = format!("shard {}, whose requests are held ({})", shard.id, shard.why_held());
        let waiting = client.wait_for(what, shard.buffer.hold(since, self.request_bytes, admitted));
        let Err((cause, end)) = self.all().lending_during(waiting).await? else { return Ok(()) };
        let why = format!(
            "{}; held for {} until buffer.{}",
            shard.why_held(),
            cause.label(),
            end.label()
        );
        Err(Failure::not_sent(FailureKind::Unavailable, format_args!("shard {}", shard.id), why))
    }
}
