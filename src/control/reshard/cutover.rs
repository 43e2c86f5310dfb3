//! Moves a workflow's writes. One write of the keyspace's record does it: before it the old side is
//! fenced and the new one closed, and after it the old side can never open. So whichever controller
//! next finds a hold has only to lift it. It reaches the world through traits, as a reparent does.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use crate::control::shard::decide::Step;
use crate::control::shard::reconciler::{ShardEnv, ShardReconciler, is_in_doubt};
use crate::gtid::GtidSet;
use crate::health::probe::Mode;
use crate::topology::live::DRAIN;
use crate::topology::names::TabletAlias;

/// A workflow, as one controller sees it during one cutover.
#[async_trait]
pub trait CutoverEnv: Send {
    /// Has the gates hold the old side's requests.
    async fn hold(&mut self) -> Result<()>;
    /// Whether every gate has nothing left running there by the limit.
    async fn drain(&mut self, limit: Duration) -> bool;
    /// Waits until the new side's primaries have all that the old side's have: their `ends`.
    async fn catch_up(&mut self, ends: &[GtidSet], deadline: Instant) -> Result<()>;
    /// Moves the writes, unless the hold has been lifted.
    async fn commit(&mut self) -> Result<()>;
    /// Lifts the hold. It also makes a commit fail that is still on its way to the store.
    async fn release(&mut self) -> Result<()>;
    fn has_moved(&self) -> Result<bool>;
}

type Side<'a, 'b, S> = &'a mut [&'b mut ShardReconciler<S>];

/// Returns how long requests were held. No reparent or repair may run on either side meanwhile.
pub async fn cut_over<S: ShardEnv>(
    env: &mut impl CutoverEnv,
    leaving: Side<'_, '_, S>,
    arriving: Side<'_, '_, S>,
    limit: Duration,
) -> Result<Duration> {
    let began = Instant::now();
    let moved = move_writes(env, leaving, arriving, began + limit).await;
    if moved.is_ok() {
        open(arriving).await;
    }
    let released = env.release().await;
    let pause = began.elapsed();
    open(leaving).await;
    released
        .context("the controller finishes or undoes the switch; see `shardgate reshard status`")?;
    if !env.has_moved()? {
        moved.context("the switch is undone, and traffic is where it was")?;
    }
    Ok(pause)
}

async fn move_writes<S: ShardEnv>(
    env: &mut impl CutoverEnv,
    leaving: Side<'_, '_, S>,
    arriving: Side<'_, '_, S>,
    deadline: Instant,
) -> Result<()> {
    env.hold().await?;
    let is_drained = env.drain(DRAIN.min(deadline - Instant::now())).await;
    ensure!(Instant::now() < deadline, "open transactions did not finish within its time limit");
    let mut fencing = Vec::new();
    for shard in leaving.iter_mut() {
        fencing.push(async move {
            let fenced = timeout_at(deadline, fence(shard, is_drained)).await;
            fenced.unwrap_or_else(|_| {
                // The next connection ends this one, and so a fence that is still waiting.
                shard.disconnect();
                anyhow::bail!("a primary was not fenced within its time limit")
            })
        });
    }
    // Each is waited for, so that no control connection is left in the middle of a step.
    let ends: Vec<GtidSet> = join_all(fencing).await.into_iter().collect::<Result<_>>()?;
    env.catch_up(&ends, deadline).await?;
    // A primary that has restarted shows the commits that no replica has acknowledged.
    let mut asking = Vec::new();
    for shard in arriving.iter_mut() {
        asking.push(primary_in(shard, Mode::ReadOnly));
    }
    join_all(asking).await.into_iter().collect::<Result<Vec<_>>>()?;
    let were_in_doubt: Vec<bool> =
        leaving.iter_mut().map(|shard| std::mem::replace(&mut shard.is_in_doubt, true)).collect();
    let committed = env.commit().await;
    for (shard, was_in_doubt) in leaving.iter_mut().zip(were_in_doubt) {
        shard.is_in_doubt = was_in_doubt || is_in_doubt(&committed);
    }
    committed
}

/// Returns a shard's primary, if it is open in this mode.
/// One that has restarted is closed until a pass has checked that it has lost nothing.
async fn primary_in<S: ShardEnv>(
    shard: &mut ShardReconciler<S>,
    mode: Mode,
) -> Result<TabletAlias> {
    let primary = shard.env.goal()?.record.primary.context("a shard has no primary")?;
    ensure!(shard.facts(&primary).await?.seen.mode == mode, "{primary} is not open");
    Ok(primary)
}

/// Returns the last position of a shard's primary.
pub async fn fence<S: ShardEnv>(
    shard: &mut ShardReconciler<S>,
    is_drained: bool,
) -> Result<GtidSet> {
    let primary = primary_in(shard, Mode::Writable).await?;
    if !is_drained {
        shard.apply(&primary, Step::EndTransactions).await?;
    }
    shard.apply(&primary, Step::SetMode(Mode::ReadOnly)).await?;
    shard.resolve_all(&primary).await?;
    Ok(shard.facts(&primary).await?.seen.executed)
}

/// Gives each primary the mode that the record implies, and has this gate see it.
async fn open<S: ShardEnv>(side: Side<'_, '_, S>) {
    let mut opening = Vec::new();
    for shard in side {
        opening.push(async {
            shard.pass(None).await;
            shard.env.probe_now().await;
        });
    }
    join_all(opening).await;
}
