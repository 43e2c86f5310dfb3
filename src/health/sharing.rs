//! Sets the pace of each shard's probes, and passes notices of changes between the gates.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use super::pace::{self, AFTER_NOTICE, AFTER_USE, Interest, Pace};
use super::shard::Shard;
use super::{Monitor, PROBE_INTERVAL};
use crate::task::FailureLog;
use crate::topology::ShardId;
use crate::topology::features::Feature;
use crate::topology::live::{CONTROLLER, Holder, Notice, health_key};
use crate::topology::store::Version;

const NOTICES_AT_ONCE: usize = 16;
/// Changes of the store are taken in no more often than this.
const LEAST_PAUSE: Duration = Duration::from_millis(25);

struct Followed {
    key: String,
    notice: Option<Version>,
    interest: Interest,
}

/// What is the same for all shards in one round.
struct Round<'a> {
    now: Instant,
    is_small: bool,
    store_works: bool,
    /// The gates that watch, if they have changed.
    gates: Option<&'a [String]>,
    has_lost_gate: bool,
    /// `None` unless the store has changed.
    is_controller: Option<bool>,
}

impl Monitor {
    /// Runs for as long as the gate does.
    pub async fn pace_probes(self: Arc<Self>) {
        let (topology, mut followed) = (&self.topology, HashMap::<ShardId, Followed>::new());
        let (mut changes, mut gates) = (topology.changes(), Vec::new());
        changes.mark_changed();
        loop {
            let has_news =
                tokio::time::timeout(PROBE_INTERVAL * 2, changes.changed()).await.is_ok();
            let earlier = has_news.then(|| {
                std::mem::replace(&mut gates, topology.gates_that_know(Feature::SharedProbes))
            });
            let controller = || topology.peek::<Holder>(CONTROLLER);
            let round = Round {
                now: Instant::now(),
                is_small: self.is_small(),
                store_works: topology.is_working(),
                gates: earlier.as_ref().is_some_and(|earlier| *earlier != gates).then_some(&gates),
                has_lost_gate: earlier.iter().flatten().any(|gate| !gates.contains(gate)),
                is_controller: has_news
                    .then(|| controller().is_some_and(|holder| holder.gate == topology.gate())),
            };
            followed.retain(|id, _| self.shards.contains_key(id));
            let mut close = 0;
            for shard in self.shards.iter() {
                if !followed.contains_key(&shard.id) {
                    let key = health_key(&shard.id);
                    let is_watcher = pace::is_watcher(topology.gate(), &gates, &key);
                    let interest = Interest { is_watcher, ..Interest::default() };
                    followed.insert(shard.id.clone(), Followed { key, notice: None, interest });
                }
                let Some(own) = followed.get_mut(&shard.id) else { continue };
                close += self.pace_shard(&shard, own, &round);
            }
            self.probing.close_tablets.store(close, Ordering::Relaxed);
            tokio::time::sleep(LEAST_PAUSE).await;
        }
    }

    /// Returns how many of its tablets are probed closely.
    fn pace_shard(&self, shard: &Shard, own: &mut Followed, round: &Round<'_>) -> usize {
        let (now, interest) = (round.now, &mut own.interest);
        if let Some(gates) = round.gates {
            interest.is_watcher = pace::is_watcher(self.topology.gate(), gates, &own.key);
        }
        shard.attention.is_watcher.store(interest.is_watcher, Ordering::Relaxed);
        if let Some(is_controller) = round.is_controller {
            let notice = self.topology.version(&own.key);
            if std::mem::replace(&mut own.notice, notice) != notice && notice.is_some() {
                // The controller must see a stall for itself, before it acts on it.
                let long = AFTER_USE + self.settings().stall_timeout;
                interest.attend(now + if is_controller { long } else { AFTER_NOTICE });
                shard.handle_notice();
            } else if round.has_lost_gate && is_controller {
                // That gate may have left a prepared branch anywhere.
                shard.tell_subscribers();
            }
        }
        let (tablets, is_used, is_troubled) = shard.take_stock();
        interest.is_troubled = is_troubled;
        if is_used {
            interest.attend(now + AFTER_USE);
        }
        let pace = if round.is_small { Pace::Close } else { interest.pace(now, round.store_works) };
        shard.set_pace(pace);
        if pace == Pace::Close { tablets } else { 0 }
    }

    /// Tells the other gates of the shards that have changed. Runs for as long as the gate does.
    pub async fn leave_notices(self: Arc<Self>) {
        let mut failures = FailureLog::default();
        loop {
            self.has_notices.notified().await;
            let is_due =
                |shard: &Arc<Shard>| shard.attention.owes_notice.swap(false, Ordering::Relaxed);
            let due = Vec::from_iter(self.shards.iter().map(|own| own.clone()).filter(is_due));
            let leave = |shard: Arc<Shard>| {
                let topology = self.topology.clone();
                async move {
                    let left = topology
                        .publish(&health_key(&shard.id), Some(Notice(rand::random())))
                        .await;
                    left.inspect_err(|_| shard.owe_notice())
                }
            };
            // Every gate of a small cluster sees all for itself.
            let due = stream::iter(if self.is_small() { Vec::new() } else { due });
            let left: Vec<_> = due.map(leave).buffer_unordered(NOTICES_AT_ONCE).collect().await;
            let left = failures.check(
                "tell the other gates of a shard",
                left.into_iter().collect::<anyhow::Result<()>>(),
            );
            tokio::time::sleep(if left.is_some() { LEAST_PAUSE } else { PROBE_INTERVAL * 4 }).await;
        }
    }
}
