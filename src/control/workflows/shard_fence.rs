//! A reshard's fence: `read_only` on the primaries of the shards that do not take the writes.

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::cutover::Fence;
use crate::control::shard::decide::Step;
use crate::control::shard::reconciler::{ShardEnv, ShardReconciler, is_in_doubt};
use crate::gtid::GtidSet;
use crate::health::probe::Mode;
use crate::topology::names::TabletAlias;

type Side<'a, 'b, S> = &'a mut [&'b mut ShardReconciler<S>];

pub struct ShardFence<'a, 'b, S: ShardEnv> {
    leaving: Side<'a, 'b, S>,
    arriving: Side<'a, 'b, S>,
    /// Of the shards that writes leave, before the commit.
    were_in_doubt: Vec<bool>,
}

impl<'a, 'b, S: ShardEnv> ShardFence<'a, 'b, S> {
    pub fn new(leaving: Side<'a, 'b, S>, arriving: Side<'a, 'b, S>) -> Self {
        Self { leaving, arriving, were_in_doubt: Vec::new() }
    }
}

#[async_trait]
impl<S: ShardEnv> Fence for ShardFence<'_, '_, S> {
    async fn close(&mut self, is_drained: bool, deadline: Instant) -> Result<Vec<GtidSet>> {
        let mut fencing = Vec::new();
        for shard in self.leaving.iter_mut() {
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
        join_all(fencing).await.into_iter().collect()
    }

    async fn confirm(&mut self) -> Result<()> {
        // A primary that has restarted shows the commits that no replica has acknowledged.
        let mut asking = Vec::new();
        for shard in self.arriving.iter_mut() {
            asking.push(primary_in(shard, Mode::ReadOnly));
        }
        join_all(asking).await.into_iter().collect::<Result<Vec<_>>>()?;
        self.were_in_doubt = self
            .leaving
            .iter_mut()
            .map(|shard| std::mem::replace(&mut shard.is_in_doubt, true))
            .collect();
        Ok(())
    }

    fn handle_commit(&mut self, outcome: &Result<()>) {
        for (shard, was_in_doubt) in self.leaving.iter_mut().zip(&self.were_in_doubt) {
            shard.is_in_doubt = *was_in_doubt || is_in_doubt(outcome);
        }
    }

    async fn open(&mut self, is_committed: bool) -> Result<()> {
        if is_committed {
            open(self.arriving).await;
        }
        Ok(())
    }

    async fn reopen(&mut self) {
        open(self.leaving).await;
    }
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
