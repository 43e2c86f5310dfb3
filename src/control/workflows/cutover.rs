//! Moves a workflow's writes. One write of the keyspace's record does it: before it the old side is
//! fenced and the new one closed, and after it the old side can never open. So whichever controller
//! next finds a hold has only to open what the record names, and lift it.
//! It reaches the world through traits, as a reparent does.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use tokio::time::Instant;

use crate::gtid::GtidSet;
use crate::topology::live::DRAIN;

/// A workflow, as one controller sees it during one cutover.
#[async_trait]
pub trait CutoverEnv: Send {
    /// Has the gates hold the old side's requests.
    async fn hold(&mut self) -> Result<()>;
    /// Whether every gate has nothing left running there by the limit. It fails if what is left must not be ended.
    async fn drain(&mut self, limit: Duration) -> Result<bool>;
    /// Waits until the new side's primaries have all that the old side's have: their `ends`.
    async fn catch_up(&mut self, ends: &[GtidSet], deadline: Instant) -> Result<()>;
    /// Moves the writes, unless the hold has been lifted.
    async fn commit(&mut self) -> Result<()>;
    /// Lifts the hold. It also makes a commit fail that is still on its way to the store.
    async fn release(&mut self) -> Result<()>;
    fn has_moved(&self) -> Result<bool>;
}

/// What keeps clients from the side that does not take the writes.
#[async_trait]
pub trait Fence: Send {
    /// Fences the side that writes leave. Returns the last position of each of its shards.
    async fn close(&mut self, is_drained: bool, deadline: Instant) -> Result<Vec<GtidSet>>;
    /// Comes when the other side has every write, just before the commit.
    async fn confirm(&mut self) -> Result<()>;
    fn handle_commit(&mut self, _outcome: &Result<()>) {}
    /// Opens the side that takes the writes now, as far as that must come before the hold is lifted.
    async fn open(&mut self, is_committed: bool) -> Result<()>;
    /// The rest, afterwards.
    async fn reopen(&mut self) {}
}

/// Returns how long requests were held. No reparent or repair may run on either side meanwhile.
pub async fn cut_over(
    env: &mut impl CutoverEnv,
    fence: &mut dyn Fence,
    limit: Duration,
) -> Result<Duration> {
    let began = Instant::now();
    let moved = move_writes(env, fence, began + limit).await;
    let released = async {
        fence.open(moved.is_ok()).await?;
        env.release().await
    };
    let released = released.await;
    let pause = began.elapsed();
    fence.reopen().await;
    released.context("the controller finishes or undoes the switch; see `shardgate status`")?;
    if !env.has_moved()? {
        moved.context("the switch is undone, and traffic is where it was")?;
    }
    Ok(pause)
}

async fn move_writes(
    env: &mut impl CutoverEnv,
    fence: &mut dyn Fence,
    deadline: Instant,
) -> Result<()> {
    env.hold().await?;
    let is_drained = env.drain(DRAIN.min(deadline - Instant::now())).await?;
    ensure!(Instant::now() < deadline, "open transactions did not finish within its time limit");
    let ends = fence.close(is_drained, deadline).await?;
    env.catch_up(&ends, deadline).await?;
    fence.confirm().await?;
    let committed = env.commit().await;
    fence.handle_commit(&committed);
    committed
}
