//! What the controller does for atomic commits besides resolving branches: it sets shards up for
//! them, tells of those in doubt, and deletes decisions that nobody needs any more.

mod forget;
pub mod set_up;

use anyhow::{Context, Result, ensure};

#[cfg(test)]
pub use self::forget::may_forget;
use super::Controller;
use super::shard::resolver::Resolver;
use crate::backend::decisions;
use crate::topology::ShardId;
use crate::topology::live::{BranchesInDoubt, InDoubt, in_doubt_key};
use crate::xa::{ShardTag, Xid};

/// Keeps a shard's list within what the topology store takes.
const MAX_LISTED: usize = 100;

impl Controller {
    /// Lets every gate's `status` show what the resolver could not end.
    pub(super) async fn publish_in_doubt(&self, id: &ShardId, resolver: &Resolver) -> Result<()> {
        let snapshot = self.term.snapshot();
        let describe = |(xid, reason): (&Xid, &String)| InDoubt {
            id: xid.transaction.to_string(),
            xid: xid.to_string(),
            shard: id.clone(),
            waits_for: snapshot.tagged(xid.transaction.decider).cloned(),
            began_at: xid.transaction.began.into(),
            reason: reason.clone(),
        };
        let branches = Vec::from_iter(resolver.in_doubt.iter().take(MAX_LISTED).map(describe));
        let record = (!branches.is_empty()).then_some(BranchesInDoubt { branches });
        self.term.publish(&in_doubt_key(id), record).await
    }

    /// Fails while a branch on another shard may still need this one's decision.
    pub(super) async fn check_decides_nothing(&self, id: &ShardId) -> Result<()> {
        let snapshot = self.term.snapshot();
        for other in snapshot.serving_xa().filter(|other| *other != id && snapshot.takes_xa(id)) {
            let read = async {
                decisions::prepared(&mut self.directory.primary(&*self.live_shard(other)?).await?)
                    .await
            };
            let prepared = read.await.with_context(|| {
                format!("cannot tell whether a transaction on {other} waits for shard {id}")
            })?;
            ensure!(
                prepared.iter().all(|xid| xid.transaction.decider != ShardTag::of(id)),
                "a transaction on {other} waits for shard {id}; try again, or see `shardgate transactions list`"
            );
        }
        Ok(())
    }
}
