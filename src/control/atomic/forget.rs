//! Deletes old decisions. One that a branch or a frozen gate could still need is never deleted,
//! since a transaction without a decision counts as rolled back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use crate::backend::decisions::{self, Decision};
use crate::clock;
use crate::control::Controller;
use crate::control::shard::reconciler::{ShardEnv, ShardReconciler};
use crate::health::probe::Mode;
use crate::task::FailureLog;
use crate::topology::ShardId;
use crate::topology::names::Durability;
use crate::xa::{ShardTag, TransactionId, Verdict};

/// For this long a client can ask what became of its transaction.
const RETENTION: Duration = Duration::from_secs(600);
const INTERVAL: Duration = Duration::from_secs(10);
const BETWEEN_SHARDS: Duration = Duration::from_millis(100);
const BATCH: usize = 2000;

/// `prepared` has the transactions of each shard that could be asked after the decision was read.
/// `connections` are those of the deciding shard's primary.
pub fn may_forget(
    decision: &Decision,
    prepared: &BTreeMap<ShardTag, BTreeSet<TransactionId>>,
    connections: &BTreeSet<u32>,
) -> bool {
    let is_done = |shard| prepared.get(shard).is_some_and(|ids| !ids.contains(&decision.id));
    match decision.verdict {
        Verdict::Commit => decision.participants.iter().all(is_done),
        // The row is all that keeps that connection from committing.
        Verdict::RollBack => !connections.contains(&decision.id.connection),
    }
}

impl<S: ShardEnv> ShardReconciler<S> {
    /// The transactions that have a branch here. `None` unless the end of every other one is durable,
    /// as it is on an open primary: that shows only what a replica has acknowledged.
    pub async fn open_transactions(&mut self) -> Option<BTreeSet<TransactionId>> {
        let goal = self.env.goal().ok()?;
        let primary = goal.record.primary.as_ref()?;
        let facts = self.facts(primary).await.ok()?;
        let is_open = facts.seen.mode != Mode::SuperReadOnly
            && !facts.seen.offline
            && !facts.hides_branches
            && (facts.waits_for_acks || goal.durability == Durability::None);
        is_open.then(|| facts.prepared.iter().map(|branch| branch.xid.transaction).collect())
    }
}

impl Controller {
    pub(in crate::control) async fn forget_decisions(self: Arc<Self>) {
        let mut failures = BTreeMap::<ShardId, FailureLog>::new();
        loop {
            sleep(INTERVAL).await;
            let snapshot = self.term.snapshot();
            failures.retain(|id, _| snapshot.takes_xa(id));
            for id in snapshot.shards.keys().filter(|id| snapshot.takes_xa(id)) {
                let outcome = self.forget_on(id).await;
                failures.entry(id.clone()).or_default().check("delete old decisions", outcome);
                if !self.directory.monitor.is_small() {
                    sleep(BETWEEN_SHARDS).await;
                }
            }
        }
    }

    async fn forget_on(&self, id: &ShardId) -> Result<()> {
        let shard = self.live_shard(id)?;
        if shard.healthy_primary().is_none()
            || shard.buffer.is_closed()
            || !self.term.is_reachable()
        {
            return Ok(());
        }
        let admin = &mut self.directory.primary(&shard).await?;
        let cutoff = clock::since_epoch().saturating_sub(RETENTION).as_secs();
        let mut after = None;
        loop {
            let mut old = decisions::read_old(admin, after, cutoff, BATCH).await?;
            let Some(last) = old.last() else { return Ok(()) };
            after = Some(last.id);
            let tags = old.iter().flat_map(|decision| decision.participants.iter().copied());
            let prepared = self.read_prepared(tags.collect()).await;
            let connections = admin.processes().await?.iter().map(|own| own.id as u32).collect();
            old.retain(|decision| may_forget(decision, &prepared, &connections));
            // Otherwise those may not have been the primaries.
            self.term.confirm_term().await?;
            decisions::delete(admin, &Vec::from_iter(old.iter().map(|own| own.id))).await?;
        }
    }

    async fn read_prepared(
        &self,
        tags: BTreeSet<ShardTag>,
    ) -> BTreeMap<ShardTag, BTreeSet<TransactionId>> {
        let snapshot = self.term.snapshot();
        let mut prepared = BTreeMap::new();
        for tag in tags {
            let open = match snapshot.tagged(tag) {
                Some(id) if snapshot.takes_xa(id) => {
                    self.lock_shard(id).await.reconciler.open_transactions().await
                }
                Some(_) => None,
                // A shard that has been removed had its branches resolved when its writes moved.
                None => snapshot.unreadable.is_empty().then(BTreeSet::new),
            };
            prepared.extend(open.map(|open| (tag, open)));
        }
        prepared
    }
}
