//! What commands check before a tablet gets a copy of its shard's data, and their wait for it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep};

use crate::control::commands::Awaited;
use crate::control::commands::tablets;
use crate::control::shard::decide::Facts;
use crate::control::shard::rebuild::donor;
use crate::control::shard::reconciler::ShardEnv;
use crate::control::shard::server;
use crate::control::{Controller, INTERVAL};
use crate::topology::ShardId;
use crate::topology::names::{Address, TabletAlias, TabletType};
use crate::topology::records::OutOfService;

/// How long a command waits for a server to come back on its copy.
const RESTART_LIMIT: Duration = Duration::from_secs(120);

impl Controller {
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
        let purged =
            server::facts(&mut server::inspect(&self.directory.monitor.backend, primary).await?)
                .await?
                .purged;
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
