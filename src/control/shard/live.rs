//! A real shard, as the controller sees it during one term.

use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;

use super::decide::Goal;
use super::reconciler::{Change, ShardEnv};
use super::server::ControlConnection;
use crate::clock;
use crate::control::{Recovery, fault};
use crate::health::Monitor;
use crate::health::probe::Mode;
use crate::topology::live::DRAIN;
use crate::topology::names::{Address, TabletAlias};
use crate::topology::{ShardId, Topology};

#[derive(Clone)]
pub struct LiveShard {
    pub id: ShardId,
    pub term: Arc<Topology>,
    pub monitor: Arc<Monitor>,
    pub recovery: Recovery,
}

#[async_trait]
impl ShardEnv for LiveShard {
    type Server = ControlConnection;

    fn goal(&self) -> Result<Goal> {
        let (snapshot, id) = (self.monitor.sync(), &self.id);
        let found = snapshot.shards.get(id).zip(snapshot.keyspaces.get(&id.keyspace));
        let (record, keyspace) =
            found.with_context(|| format!("there is no shard {id} with tablets of its own"))?;
        let paused = record
            .recovery_paused_until
            .is_some_and(|until| clock::since_epoch().as_secs() < until);
        Ok(Goal {
            record: record.clone(),
            durability: keyspace.durability,
            mode: if keyspace.takes_writes(&id.shard) { Mode::Writable } else { Mode::ReadOnly },
            watch_only: keyspace.watch_only,
            repair: self.recovery.enabled && !paused,
        })
    }

    fn answers(&self, alias: &TabletAlias) -> bool {
        self.monitor.shard(&self.id).is_some_and(|shard| shard.answers(alias))
    }

    async fn connect(&self, address: &Address) -> Result<ControlConnection> {
        ControlConnection::connect(&self.term, &self.monitor.backend, address).await
    }

    async fn edit(&self, change: Change<'_>) -> Result<()> {
        fault::point();
        let edit = |record: &mut _| {
            change(record);
            Ok(())
        };
        self.term.edit_shard(&self.id, edit).await?;
        self.monitor.sync();
        Ok(())
    }

    async fn drain(&self, hold: u64) -> bool {
        self.term.wait_for_gates(hold, DRAIN).await
    }
}
