//! The stored description of the cluster: keyspaces, shards, tablets and id counters.
//! Readers use immutable snapshots; writers compare and swap.

pub mod etcd;
pub mod file;
pub mod live;
pub mod mirror;
pub mod names;
pub mod records;
pub mod store;
pub mod workflow;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use dashmap::DashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;

use self::names::TabletAlias;
use self::records::{CLUSTER, KeyspaceRecord, Record, ShardRecord};
use self::store::{Entry, Store, Swap, Version, Write};
use crate::document;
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
    pub keyspaces: BTreeMap<String, Arc<KeyspaceRecord>>,
    pub shards: BTreeMap<ShardId, ShardRecord>,
}

impl Snapshot {
    pub fn keyspace(&self, name: &str) -> Result<&KeyspaceRecord> {
        let record = self.keyspaces.get(name).map(Arc::as_ref);
        record.with_context(|| format!("there is no keyspace `{name}`"))
    }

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
    document::versioned(bytes, R::FORMAT, "it is damaged; restore it from a backup")
        .map(|envelope: Envelope<R>| envelope.record)
        .map_err(|why| anyhow::anyhow!("topology record `{key}`: {why}"))
}

fn encode<R: Record>(record: &R) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec_pretty(&Envelope { format: R::FORMAT, record })?)
}

struct Shared {
    store: Box<dyn Store>,
    /// This run of this gate.
    gate: String,
    snapshot: watch::Sender<Arc<Snapshot>>,
    /// The versions behind the snapshot. Locked while reloading, so snapshots never go back.
    loaded: Mutex<BTreeMap<String, Version>>,
    /// The keyspace record that this gate has encoded last, so that it need not decode it again.
    encoded: Mutex<Option<(Vec<u8>, Arc<KeyspaceRecord>)>>,
    locks: DashMap<String, Arc<tokio::sync::Mutex<()>>>,
    runtime: Handle,
}

pub struct Topology {
    shared: Arc<Shared>,
    /// For the controller: the version of its key, without which no write of its own succeeds.
    term: Option<Version>,
}

impl Topology {
    pub fn open(store: Box<dyn Store>) -> Result<Arc<Self>> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let shared = Arc::new(Shared {
            store,
            gate: format!("{host}-{:08x}", rand::random::<u32>()),
            snapshot: watch::Sender::default(),
            loaded: Mutex::default(),
            encoded: Mutex::default(),
            locks: DashMap::new(),
            runtime: Handle::current(),
        });
        let topology = Self { shared, term: None };
        topology.reload()?;
        Ok(Arc::new(topology))
    }

    pub async fn close(&self) {
        self.shared.store.close().await;
    }

    pub fn gate(&self) -> &str {
        &self.shared.gate
    }

    pub fn is_reachable(&self) -> bool {
        self.shared.store.holds_lease()
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared.snapshot.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.shared.snapshot.subscribe()
    }

    /// Ticks after a write to any key.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.shared.store.mirror().subscribe()
    }

    /// Keeps the snapshot current. While the store cannot be read, the last one stays in force.
    pub async fn follow(self: Arc<Self>) {
        let (mut changes, mut reported) = (self.changes(), None);
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            let error = self.reload().err().map(|error| format!("{error:#}"));
            if error.is_some() && error != reported {
                tracing::error!(error, "cannot read the topology");
            }
            reported = error;
        }
    }

    /// Makes the snapshot show what other gates have just written.
    pub async fn sync(&self) -> Result<()> {
        self.shared.store.sync().await?;
        self.reload()
    }

    /// Decodes only the records that have changed, since a keyspace's holds its whole VSchema.
    fn reload(&self) -> Result<()> {
        let mut loaded = self.shared.loaded.lock();
        let entries = self.shared.store.mirror().scan(CLUSTER, |key, entry| {
            let is_new = loaded.get(key) != Some(&entry.version);
            let is_needed = is_new || !key.ends_with("/keyspace");
            (key.to_owned(), entry.version, is_needed.then(|| entry.value.clone()))
        });
        if entries.iter().map(|(key, version, _)| (key, version)).eq(loaded.iter()) {
            return Ok(());
        }
        let previous = self.snapshot();
        let mut snapshot = Snapshot::default();
        for (key, _, value) in &entries {
            match (key.split('/').collect::<Vec<_>>().as_slice(), value) {
                ([_, name, "keyspace"], value) => {
                    let record = match value {
                        Some(value) => Some(self.decode_keyspace(key, value)?),
                        None => previous.keyspaces.get(*name).cloned(),
                    };
                    snapshot.keyspaces.extend(record.map(|record| ((*name).into(), record)));
                }
                ([_, name, "shards", shard], Some(value)) => {
                    let id = ShardId {
                        keyspace: (*name).into(),
                        shard: shard.parse().map_err(anyhow::Error::msg)?,
                    };
                    snapshot.shards.insert(id, decode(key, value)?);
                }
                _ => {}
            }
        }
        // A shard exists from the moment that its keyspace lists it.
        let keyspaces = &snapshot.keyspaces;
        snapshot.shards.retain(|id, _| {
            keyspaces.get(&id.keyspace).is_some_and(|record| record.shards.contains_key(&id.shard))
        });
        *loaded = entries.into_iter().map(|(key, version, _)| (key, version)).collect();
        self.shared.snapshot.send_replace(Arc::new(snapshot));
        Ok(())
    }

    fn decode_keyspace(&self, key: &str, value: &[u8]) -> Result<Arc<KeyspaceRecord>> {
        let known = self.shared.encoded.lock().take_if(|(bytes, _)| bytes == value);
        known.map_or_else(|| decode(key, value), |(_, record)| Ok(record))
    }

    /// The snapshot's record of a keyspace, if that is this version of its key.
    fn loaded_keyspace(&self, name: &str, version: Version) -> Option<Arc<KeyspaceRecord>> {
        let loaded = self.shared.loaded.lock();
        let is_current = loaded.get(&records::keyspace_key(name)) == Some(&version);
        self.snapshot().keyspaces.get(name).filter(|_| is_current).cloned()
    }

    pub fn version(&self, key: &str) -> Option<Version> {
        self.shared.store.mirror().version(key)
    }

    /// The last that this gate has heard of a record.
    pub fn peek<R: Record>(&self, key: &str) -> Option<R> {
        decode(key, &self.shared.store.mirror().get(key)?.value).ok()
    }

    /// As [`Self::peek`], by the rest of each key under `prefix`.
    pub fn peek_all<R: Record>(&self, prefix: &str) -> BTreeMap<String, R> {
        let found = self.shared.store.mirror().scan(prefix, |key, entry| {
            Some((key.strip_prefix(prefix)?.to_owned(), decode(key, &entry.value).ok()?))
        });
        found.into_iter().flatten().collect()
    }

    /// Creates, changes or deletes a record. `edit` runs again if another writer came between.
    pub async fn edit<R: Record, T>(
        &self,
        key: &str,
        edit: impl FnMut(&mut Option<R>) -> Result<T>,
    ) -> Result<T> {
        self.edit_through(key, |entry| decode(key, &entry.value), encode, edit).await
    }

    async fn edit_through<R: Record, T>(
        &self,
        key: &str,
        decode: impl Fn(&Entry) -> Result<R>,
        encode: impl Fn(&R) -> Result<Vec<u8>>,
        mut edit: impl FnMut(&mut Option<R>) -> Result<T>,
    ) -> Result<T> {
        for _ in 0..1000 {
            let entry = self.shared.store.get(key).await?;
            let before = entry.as_ref().map(&decode).transpose()?;
            let mut record = before.clone();
            let outcome = edit(&mut record)?;
            let swap = if record == before {
                Swap::Done
            } else {
                let value = record.as_ref().map(&encode).transpose()?;
                let (expected, guard) = (
                    entry.map(|entry| entry.version),
                    self.term.map(|term| (live::CONTROLLER, term)),
                );
                let write = Write { key: key.into(), expected, value, guard };
                self.shared.store.swap(write).await.context("cannot write to the topology store")?
            };
            match swap {
                Swap::Done if key.starts_with(CLUSTER) => return self.reload().map(|()| outcome),
                Swap::Done => return Ok(outcome),
                Swap::Conflict if self.term.is_some() => self.confirm_term().await?,
                Swap::Conflict => {}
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
        let key = records::keyspace_key(name);
        let read = |entry: &Entry| match self.loaded_keyspace(name, entry.version) {
            Some(record) => Ok(record),
            None => decode(&key, &entry.value),
        };
        let write = |record: &Arc<KeyspaceRecord>| {
            let bytes = encode(record)?;
            *self.shared.encoded.lock() = Some((bytes.clone(), record.clone()));
            Ok(bytes)
        };
        let edit = |record: &mut Option<Arc<KeyspaceRecord>>| {
            edit(Arc::make_mut(record.as_mut().with_context(missing)?))
        };
        self.edit_through(&key, read, write, edit).await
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
