//! Waits in a shard's buffer for its primary. A client that leaves or is killed frees its slot.

use std::sync::Arc;
use std::time::Instant;

use super::Session;
use super::relay::interrupted;
use super::request::Request;
use crate::backend::failure::Failure;
use crate::health::PROBE_INTERVAL;
use crate::health::shard::Shard;
use crate::topology::names::TabletType;

impl Session {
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
        if request.kind != TabletType::Primary || !shard.buffer.is_closed() {
            return Ok(());
        }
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
        let (cause, end) = tokio::select! {
            outcome = shard.buffer.hold(since, self.request_bytes) => match outcome {
                Ok(()) => return Ok(()),
                Err(refusal) => refusal,
            },
            error = left => return Err(self.client.gone(error)),
            () = killed => return Err(interrupted()),
        };
        let why = format!(
            "{}; held for {} until buffer.{}",
            shard.why_none(request.kind),
            cause.label(),
            end.label()
        );
        Err(Failure::not_sent(format_args!("shard {}", shard.id), why))
    }
}
