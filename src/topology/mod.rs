//! The stored description of the cluster: keyspaces, shards, tablets and id counters.
//! Readers use immutable snapshots; writers compare and swap.

pub mod file;
pub mod names;
pub mod records;
pub mod store;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use self::names::TabletAlias;
use self::records::{CLUSTER, KeyspaceRecord, Record, ShardRecord};
use self::store::{Store, Swap, Version};
use crate::routing::range::ShardName;

/// A shard of a keyspace.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ShardId {
    pub keyspace: String,
    pub shard: ShardName,
}

impl std::fmt::Display for ShardId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.keyspace, self.shard)
    }
}

impl std::str::FromStr for ShardId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (keyspace, shard) = text
            .rsplit_once(['/', ':'])
            .ok_or_else(|| format!("`{text}` must be KEYSPACE/SHARD, as in commerce/-80"))?;
        names::check_keyspace_name(keyspace)?;
        Ok(Self { keyspace: keyspace.into(), shard: shard.parse()? })
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Snapshot {
    pub keyspaces: BTreeMap<String, KeyspaceRecord>,
    pub shards: BTreeMap<ShardId, ShardRecord>,
}

impl Snapshot {
    /// The shard whose tablets serve this one: itself, unless its keyspace shares another's.
    pub fn owner(&self, keyspace: &str, shard: &ShardName) -> ShardId {
        let owner = self.keyspaces.get(keyspace).and_then(|record| record.tablets_of.as_deref());
        ShardId { keyspace: owner.unwrap_or(keyspace).into(), shard: shard.clone() }
    }

    pub fn shard_of(&self, alias: &TabletAlias) -> Option<(&ShardId, &ShardRecord)> {
        self.shards.iter().find(|(_, shard)| shard.tablets.contains_key(alias))
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    record: T,
}

fn decode<R: Record>(key: &str, bytes: &[u8]) -> Result<R> {
    let damaged = || format!("topology record `{key}` is damaged; restore it from a backup");
    let Envelope { format, record: serde::de::IgnoredAny } =
        serde_json::from_slice(bytes).with_context(damaged)?;
    ensure!(
        format <= R::FORMAT,
        "topology record `{key}` has format {format}, which needs a newer shardgate"
    );
    Ok(serde_json::from_slice::<Envelope<R>>(bytes).with_context(damaged)?.record)
}

pub struct Topology {
    store: Box<dyn Store>,
    snapshot: watch::Sender<Arc<Snapshot>>,
    /// The versions behind the snapshot. Locked while reloading, so snapshots never go back.
    loaded: Mutex<Vec<(String, Version)>>,
}

impl Topology {
    pub async fn open(store: impl Store + 'static) -> Result<Arc<Self>> {
        let topology = Self {
            store: Box::new(store),
            snapshot: watch::Sender::default(),
            loaded: Mutex::default(),
        };
        topology.reload().await?;
        Ok(Arc::new(topology))
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshot.subscribe()
    }

    /// Keeps the snapshot current. While the store cannot be read, the last one stays in force.
    pub async fn follow(self: Arc<Self>) {
        let mut changes = self.store.watch();
        while changes.changed().await.is_ok() {
            if let Err(error) = self.reload().await {
                tracing::error!(error = format!("{error:#}"), "cannot read the topology");
            }
        }
    }

    async fn reload(&self) -> Result<()> {
        let mut loaded = self.loaded.lock().await;
        let entries = self.store.list(CLUSTER).await?;
        let versions: Vec<_> =
            entries.iter().map(|(key, entry)| (key.clone(), entry.version)).collect();
        if versions == *loaded {
            return Ok(());
        }
        let mut snapshot = Snapshot::default();
        for (key, entry) in &entries {
            match key.split('/').collect::<Vec<_>>().as_slice() {
                [_, name, "keyspace"] => {
                    drop(snapshot.keyspaces.insert((*name).into(), decode(key, &entry.value)?))
                }
                [_, name, "shards", shard] => {
                    let id = ShardId {
                        keyspace: (*name).into(),
                        shard: shard.parse().map_err(anyhow::Error::msg)?,
                    };
                    snapshot.shards.insert(id, decode(key, &entry.value)?);
                }
                _ => {}
            }
        }
        // A shard exists from the moment that its keyspace lists it.
        let keyspaces = &snapshot.keyspaces;
        snapshot.shards.retain(|id, _| {
            keyspaces.get(&id.keyspace).is_some_and(|record| record.shards.contains_key(&id.shard))
        });
        *loaded = versions;
        self.snapshot.send_replace(Arc::new(snapshot));
        Ok(())
    }

    pub async fn get<R: Record>(&self, key: &str) -> Result<Option<R>> {
        self.store.get(key).await?.map(|entry| decode(key, &entry.value)).transpose()
    }

    /// Creates, changes or deletes a record. `edit` runs again if another writer came between.
    pub async fn edit<R: Record, T>(
        &self,
        key: &str,
        mut edit: impl FnMut(&mut Option<R>) -> Result<T>,
    ) -> Result<T> {
        for _ in 0..1000 {
            let entry = self.store.get(key).await?;
            let before = entry.as_ref().map(|entry| decode::<R>(key, &entry.value)).transpose()?;
            let mut record = before.clone();
            let outcome = edit(&mut record)?;
            if record == before {
                return Ok(outcome);
            }
            let value = record
                .map(|record| serde_json::to_vec_pretty(&Envelope { format: R::FORMAT, record }))
                .transpose()?;
            let swap = self.store.swap(key, entry.map(|entry| entry.version), value).await;
            if swap.context("cannot write to the topology store")? == Swap::Done {
                if key.starts_with(CLUSTER) {
                    self.reload().await?;
                }
                return Ok(outcome);
            }
        }
        bail!("topology record `{key}` keeps changing; try again")
    }

    pub async fn edit_keyspace<T>(
        &self,
        name: &str,
        mut edit: impl FnMut(&mut KeyspaceRecord) -> Result<T>,
    ) -> Result<T> {
        let missing = || format!("there is no keyspace `{name}`");
        names::check_keyspace_name(name).map_err(anyhow::Error::msg)?;
        self.edit(&records::keyspace_key(name), |record| {
            edit(record.as_mut().with_context(missing)?)
        })
        .await
    }

    pub async fn edit_shard<T>(
        &self,
        id: &ShardId,
        mut edit: impl FnMut(&mut ShardRecord) -> Result<T>,
    ) -> Result<T> {
        let missing = || format!("there is no shard {id} with tablets of its own");
        self.edit(&records::shard_key(&id.keyspace, &id.shard), |record| {
            edit(record.as_mut().with_context(missing)?)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::records::Counter;
    use super::*;

    #[test]
    fn a_newer_format_is_refused_rather_than_misread() {
        assert_eq!(decode::<Counter>("k", br#"{"format":1,"record":{"next":7}}"#).unwrap().next, 7);
        let error = decode::<Counter>("k", br#"{"format":2,"record":[]}"#).unwrap_err();
        assert!(error.to_string().contains("needs a newer shardgate"));
    }
}
