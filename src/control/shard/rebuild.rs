//! Gives a tablet a new copy of its shard's data, with MySQL's clone plugin. The shard's record says
//! how far that has come, so the next controller starts a copy again that was cut short.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::decide::Facts;
use super::live::LiveShard;
use super::reconciler::ShardEnv;
use super::server;
use crate::control::commands::Awaited;
use crate::control::commands::tablets;
use crate::control::{Controller, INTERVAL};
use crate::gtid::GtidSet;
use crate::health::shard::{Shard, TabletHealth};
use crate::topology::ShardId;
use crate::topology::names::{Address, TabletAlias, TabletType};
use crate::topology::records::{OutOfService, ShardRecord};

/// How long a command waits for a server to come back on its copy.
const RESTART_LIMIT: Duration = Duration::from_secs(120);

/// The copies under way in one shard.
#[derive(Default)]
pub struct Rebuilds {
    tasks: JoinSet<()>,
    running: BTreeMap<TabletAlias, AbortHandle>,
}

/// A healthy tablet to copy from: near and not the primary, where there is a choice.
fn donor(shard: &Shard, recipient: &TabletAlias) -> Result<TabletHealth> {
    let fit = shard.tablets().into_iter().filter(|tablet| {
        // A primary stays closed for want of the very replica that is being rebuilt.
        let is_fit =
            tablet.verdict.is_ok() || (tablet.kind == TabletType::Primary && tablet.seen.is_some());
        is_fit && tablet.kind != TabletType::Drained && tablet.pool.alias != *recipient
    });
    let best = fit.min_by_key(|tablet| {
        (
            tablet.kind == TabletType::Primary,
            tablet.pool.alias.cell != recipient.cell,
            tablet.lag.is_none(),
        )
    });
    best.with_context(|| format!("shard {} has no healthy tablet to copy from", shard.id))
}

async fn copy(env: LiveShard, alias: TabletAlias, address: Address, donor: Result<TabletHealth>) {
    let cloned = async {
        let donor = donor?.pool;
        tracing::warn!(shard = %env.id, tablet = %alias, donor = %donor.alias, "replacing a tablet's data");
        env.connect(&address).await?.clone_from(&donor.address).await
    };
    let out_of_service = cloned.await.map_or_else(
        |error| OutOfService::CloneFailed(format!("{error:#}")),
        |()| OutOfService::Cloned,
    );
    let record_it = |record: &mut ShardRecord| {
        if record.is_cloning(&alias) {
            record.set_out_of_service(&alias, Some(out_of_service.clone()));
        }
    };
    while env.edit(&record_it).await.is_err() {
        sleep(INTERVAL).await;
    }
}

impl Controller {
    /// Starts the copies that the record asks for.
    pub fn rebuild(&self, shard: &Shard, Rebuilds { tasks, running }: &mut Rebuilds) {
        let env = self.env(&shard.id);
        let Ok(record) = env.goal().map(|goal| goal.record) else { return };
        while tasks.try_join_next().is_some() {}
        running
            .iter()
            .filter(|(alias, _)| !record.is_cloning(alias))
            .for_each(|(_, task)| task.abort());
        running.retain(|alias, task| record.is_cloning(alias) && !task.is_finished());
        for (alias, tablet) in &record.tablets {
            // Until its first probes a new controller knows no donor.
            if record.is_cloning(alias) && shard.is_probed() {
                running.entry(alias.clone()).or_insert_with(|| {
                    tasks.spawn(copy(
                        env.clone(),
                        alias.clone(),
                        tablet.address.clone(),
                        donor(shard, alias),
                    ))
                });
            }
        }
    }

    /// Whether a server has no table or view of any user's.
    pub async fn is_empty(&self, address: &Address) -> Result<bool> {
        let sql = "SELECT NOT EXISTS(SELECT 1 FROM information_schema.tables \
            WHERE table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema'))";
        server::inspect(&self.directory.monitor.backend, address).await?.row(sql).await
    }

    pub async fn check_clone(
        &self,
        id: &ShardId,
        alias: &TabletAlias,
        address: &Address,
    ) -> Result<()> {
        self.check_managed(&id.keyspace)?;
        let donor = donor(&*self.live_shard(id)?, alias)?.pool;
        for (alias, address) in [(alias, address), (&donor.alias, &donor.address)] {
            let check = async {
                server::require_clone_plugin(
                    &mut server::inspect(&self.directory.monitor.backend, address).await?,
                )
                .await
            };
            check.await.with_context(|| format!("tablet {alias} at {address}"))?;
        }
        Ok(())
    }

    /// Fails unless the primary's binary logs still have all that a server lacks.
    pub async fn check_binlogs(&self, primary: &Address, server: &Facts) -> Result<()> {
        let mut primary = server::inspect(&self.directory.monitor.backend, primary).await?;
        let purged: GtidSet = primary.row::<String>("SELECT @@gtid_purged").await?.parse()?;
        ensure!(
            server.seen.executed.contains(&purged),
            "the primary's binary logs no longer have all of its data"
        );
        Ok(())
    }

    pub async fn order_rebuild(
        &self,
        alias: &TabletAlias,
        awaited: &mut Awaited,
    ) -> Result<String> {
        let snapshot = self.directory.monitor.sync();
        let (id, record) =
            snapshot.shard_of(alias).with_context(|| format!("there is no tablet {alias}"))?;
        ensure!(
            record.type_of(alias) != TabletType::Primary,
            "{alias} is the primary of shard {id}"
        );
        let shard = self.live_shard(id)?;
        ensure!(
            shard.healthy_primary().is_some() || !record.can_meet(self.env(id).goal()?.durability),
            "shard {id} has no open primary, so {alias} may hold writes that no other tablet has"
        );
        self.check_clone(
            id,
            alias,
            &record.tablets.get(alias).context("the tablet is gone")?.address,
        )
        .await?;
        let reconciler = &mut self.lock_shard(id).await.reconciler;
        tablets::retire(reconciler, alias, |record| {
            record.set_out_of_service(alias, Some(OutOfService::Cloning))
        })
        .await?;
        awaited.push((id.clone(), Some(alias.clone())));
        Ok(format!("rebuilt tablet {alias}"))
    }

    /// Returns at once unless the tablet is being rebuilt.
    pub async fn wait_for_copy(&self, id: &ShardId, alias: &TabletAlias) -> Result<()> {
        let mut copied = None;
        while let Some(out_of_service) = self
            .env(id)
            .goal()?
            .record
            .out_of_service(alias)
            .filter(|out_of_service| out_of_service.is_rebuild())
        {
            match out_of_service {
                OutOfService::Cloning => {}
                OutOfService::Cloned
                    if copied.get_or_insert_with(Instant::now).elapsed() < RESTART_LIMIT => {}
                _ => bail!("{alias}: {out_of_service}"),
            }
            sleep(INTERVAL / 10).await;
        }
        Ok(())
    }
}
