//! Whether a failover would keep a transaction. A binlog shows one before any replica has it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::TICK;
use super::picker::TabletPicker;
use super::source::Source;
use crate::backend::semi_sync::{self, SemiSync};
use crate::gtid::GtidSet;
use crate::topology::names::{Durability, TabletAlias};

#[derive(Default)]
pub struct DurabilityTracker {
    known: GtidSet,
    primary: Option<Source>,
}

impl DurabilityTracker {
    /// Whether all that this tablet shows is safe. Under `none` nothing more is promised, and an
    /// election never leaves out a replica that acknowledges.
    pub fn trusts(picker: &TabletPicker, alias: &TabletAlias) -> bool {
        let snapshot = picker.engine.directory.topology.snapshot();
        let id = snapshot.owner(&picker.id.keyspace, &picker.id.shard);
        let found = snapshot.keyspaces.get(&id.keyspace).zip(snapshot.shards.get(&id));
        found.is_some_and(|(keyspace, shard)| {
            keyspace.durability == Durability::None
                || shard.acknowledges(alias, keyspace.durability)
        })
    }

    pub fn has(&self, gtid: &crate::gtid::Gtid) -> bool {
        self.known.has(gtid)
    }

    /// Waits a moment at most. It fails if these transactions never came from the shard's primary.
    pub async fn confirm(&mut self, picker: &TabletPicker, gtids: &GtidSet) -> Result<bool> {
        let shard = picker.shard()?;
        for tablet in
            shard.tablets().iter().filter(|tablet| Self::trusts(picker, &tablet.pool.alias))
        {
            if let Some(seen) = &tablet.seen {
                // A failover may discard what is only in the relay log of a replica that is far behind.
                self.known = self.known.union(&seen.executed);
            }
        }
        if self.known.contains(gtids) {
            return Ok(true);
        }
        let Some(pool) = shard.healthy_primary() else {
            tokio::time::sleep(TICK).await;
            return Ok(false);
        };
        let known = self.primary.take().filter(|source| Arc::ptr_eq(&source.pool, &pool));
        let ask = async {
            let mut source = match known {
                Some(source) => source,
                None => Source::connect(&picker.engine, &pool).await?,
            };
            let executed = source.executed_after(gtids, Duration::from_millis(200)).await?;
            // An open primary commits only what a replica has. A fence commits the rest, so this is read afterwards.
            let [variables, _] = semi_sync::QUERIES;
            let semi_sync: SemiSync =
                source.texts(variables).await?.into_iter().map(Into::into).collect();
            let sql = "SELECT NOT (@@super_read_only OR @@offline_mode), @@server_uuid";
            let [is_open, uuid] = source.row(sql).await?;
            Ok((
                source,
                (is_open == "1" && semi_sync.is_source_enabled()).then_some((executed, uuid)),
            ))
        };
        let Ok((source, answer)) =
            picker.while_healthy(&pool, ask).await.map(|(source, answer)| (Some(source), answer))
        else {
            tokio::time::sleep(TICK).await;
            return Ok(false);
        };
        self.primary = source;
        let Some((executed, uuid)) = answer else {
            tokio::time::sleep(TICK / 10).await;
            return Ok(false);
        };
        self.known = self.known.union(&executed);
        let missing = gtids.minus(&self.known);
        ensure!(
            missing.of_server(&uuid) == missing,
            "it has transactions that the primary lacks ({missing})"
        );
        Ok(missing.is_empty())
    }
}
