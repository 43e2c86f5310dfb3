//! Waits in a shard's buffer for its primary. A client that leaves or is killed frees its slot.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Session;
use super::held::ShardConn;
use super::relay::interrupted;
use super::request::Request;
use crate::backend::failure::{Failure, Progress};
use crate::health::PROBE_INTERVAL;
use crate::health::shard::Shard;
use crate::topology::names::TabletType;

/// How often a waiting session that has work under way elsewhere asks whether it may go in.
const RECONSIDER: Duration = Duration::from_millis(10);

/// Fails if the request was planned for a shard that traffic has left since.
pub fn check_route(request: &Request<'_>, shard: &Shard) -> Result<(), Failure> {
    let holds = match request.kind {
        TabletType::Primary => shard.serves(),
        _ => !shard.has_missed_switch(),
    };
    if holds || request.targeted.is_some() {
        return Ok(());
    }
    let failure = Failure::not_sent(
        format_args!("shard {}", shard.id),
        "its traffic has moved to other shards",
    );
    Err(Failure { progress: Progress::Rerouted, ..failure })
}

fn is_under_way(held: &ShardConn) -> bool {
    held.kind == TabletType::Primary && !held.lease.is_parked()
}

/// A transaction that holds up one drain may enter another, or neither would end.
fn may_enter<'a>(shard: &Shard, held: impl IntoIterator<Item = &'a ShardConn>) -> bool {
    let is_draining = |shard: &Shard| shard.draining.load(Ordering::SeqCst);
    is_draining(shard)
        && shard.healthy_primary().is_some()
        && held.into_iter().any(|held| is_under_way(held) && is_draining(&held.shard))
}

impl Session {
    pub(super) fn must_wait(&self, request: &Request<'_>, shard: &Shard) -> bool {
        request.kind == TabletType::Primary
            && shard.buffer.is_closed()
            && !may_enter(shard, &self.held)
    }

    /// Takes up a connection that the session has kept for its state.
    pub(super) async fn unpark(
        &mut self,
        request: &Request<'_>,
        index: usize,
    ) -> Result<(), Failure> {
        let (shard, was_parked) =
            (self.held[index].shard.clone(), self.held[index].lease.is_parked());
        self.held[index].lease.set_parked(false);
        while was_parked && request.kind == TabletType::Primary && shard.buffer.is_closed() {
            if may_enter(&shard, self.held[..index].iter().chain(&self.held[index + 1..])) {
                break;
            }
            self.held[index].lease.set_parked(true);
            self.wait_in_buffer(&shard).await?;
            let lease = &mut self.held[index].lease;
            lease.set_parked(false);
            if !lease.link.is_quiet() {
                lease.busy = true;
                return Err(Failure::not_sent(&lease.place, "it is no longer the primary"));
            }
        }
        check_route(request, &shard)
    }

    /// Waits before any connection is taken, so that one shard's outage empties no other's pool.
    pub(super) async fn hold_for_all(
        &mut self,
        request: &Request<'_>,
        shards: Vec<&Arc<Shard>>,
    ) -> Result<(), Failure> {
        for shard in shards {
            if self.find_held(request, shard).is_none() {
                self.hold(request, shard).await?;
            }
        }
        Ok(())
    }

    /// Returns at once unless the request needs a primary that takes no requests now.
    pub(super) async fn hold(
        &mut self,
        request: &Request<'_>,
        shard: &Shard,
    ) -> Result<(), Failure> {
        if self.must_wait(request, shard) {
            self.wait_in_buffer(shard).await?;
        }
        check_route(request, shard)
    }

    pub(super) async fn wait_in_buffer(&mut self, shard: &Shard) -> Result<(), Failure> {
        let since = *self.held_since.get_or_insert_with(Instant::now);
        let (link, handle) = (&mut self.client.link, &self.registered.handle);
        let left = async {
            // Bytes from the client are a request that it has sent ahead; they stay in the buffer.
            match link.fill().await {
                Ok(()) => std::future::pending().await,
                Err(error) => error,
            }
        };
        let killed = async {
            while !handle.activity.lock().killed {
                tokio::time::sleep(PROBE_INTERVAL).await;
            }
        };
        // A hold reaches its shards one by one, so the session may come to hold up a drain later.
        let held = &self.held;
        let admitted = async {
            while held.iter().any(is_under_way) {
                tokio::time::sleep(RECONSIDER).await;
                if may_enter(shard, held) {
                    return;
                }
            }
            std::future::pending().await
        };
        let (cause, end) = tokio::select! {
            outcome = shard.buffer.hold(since, self.request_bytes, admitted) => match outcome {
                Ok(()) => return Ok(()),
                Err(refusal) => refusal,
            },
            error = left => return Err(self.client.gone(error)),
            () = killed => return Err(interrupted()),
        };
        let why = format!(
            "{}; held for {} until buffer.{}",
            shard.why_held(),
            cause.label(),
            end.label()
        );
        Err(Failure::not_sent(format_args!("shard {}", shard.id), why))
    }
}
