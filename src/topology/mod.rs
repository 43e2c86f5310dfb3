//! The stored description of the cluster: keyspaces, shards, tablets and id counters.
//! Readers use immutable snapshots; writers compare and swap.

mod envelope;
pub mod etcd;
pub mod features;
pub mod file;
pub mod live;
pub mod migration;
pub mod mirror;
pub mod names;
pub mod query_rule;
pub mod records;
mod snapshot;
pub mod store;
pub mod table_work;
pub mod workflow;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use dashmap::DashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;

pub use self::envelope::Unreadable;
use self::envelope::{decode, encode};
use self::live::Notice;
use self::records::{CLUSTER, KeyspaceRecord, Record, ShardRecord};
pub use self::snapshot::Snapshot;
use self::store::{Entry, LIVE, NotSent, Store, Swap, Version, Write};
use crate::routing::range::ShardName;

/// Written only to see whether the store takes writes.
const WRITE_CHECK: &str = "write-check";
/// A write that keeps failing is tried again sooner than this, so other writes do not hide it.
const FAILURE_MEMORY: Duration = Duration::from_secs(3);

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

/// Marks the error of a write that the store may have taken, or may yet take.
#[derive(Debug, thiserror::Error)]
#[error("cannot tell whether the topology store took a write")]
pub struct WriteInDoubt;

/// The last write that the store has failed.
struct WriteFailure {
    key: String,
    at: Instant,
    error: String,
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
    write_failure: Mutex<Option<WriteFailure>>,
    /// What all gates know, as of a revision of the store.
    known_features: Mutex<(Option<u64>, Vec<features::Feature>)>,
    locks: DashMap<String, Arc<tokio::sync::Mutex<()>>>,
    runtime: Handle,
}

pub struct Topology {
    shared: Arc<Shared>,
    /// For the controller: the version of its key, without which no write of its own succeeds.
    term: Option<Version>,
}

impl Topology {
    pub fn open(store: Box<dyn Store>) -> Arc<Self> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let shared = Arc::new(Shared {
            store,
            gate: format!("{host}-{:08x}", rand::random::<u32>()),
            snapshot: watch::Sender::default(),
            loaded: Mutex::default(),
            encoded: Mutex::default(),
            write_failure: Mutex::default(),
            known_features: Mutex::default(),
            locks: DashMap::new(),
            runtime: Handle::current(),
        });
        let topology = Self { shared, term: None };
        topology.reload();
        Arc::new(topology)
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

    /// Whether the store both answers and takes writes.
    pub fn is_working(&self) -> bool {
        self.is_reachable() && self.shared.write_failure.lock().is_none()
    }

    /// Why the store has failed a write, until it takes writes again.
    pub fn write_failure(&self) -> Option<String> {
        self.shared.write_failure.lock().as_ref().map(|failure| failure.error.clone())
    }

    /// Makes [`Self::is_working`] current for a store that answers but may take no writes.
    pub async fn check_writes(&self) -> Result<()> {
        self.publish(WRITE_CHECK, Some(Notice(rand::random()))).await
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
        let mut changes = self.changes();
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            self.reload();
        }
    }

    /// Makes the snapshot show what other gates have just written.
    pub async fn sync(&self) -> Result<()> {
        self.shared.store.sync().await.map(|()| self.reload())
    }

    /// Applies the records that have changed, each by itself.
    fn reload(&self) {
        let mut loaded = self.shared.loaded.lock();
        let entries = self.shared.store.mirror().scan(CLUSTER, |key, entry| {
            let is_new = loaded.get(key) != Some(&entry.version);
            (key.to_owned(), entry.version, is_new.then(|| entry.value.clone()))
        });
        if entries.iter().map(|(key, version, _)| (key, version)).eq(loaded.iter()) {
            return;
        }
        let records = entries.iter().map(|(key, _, changed)| (key.as_str(), changed.as_deref()));
        let snapshot = self.snapshot().next(records, |key, value| self.decode_keyspace(key, value));
        *loaded = entries.into_iter().map(|(key, version, _)| (key, version)).collect();
        self.shared.snapshot.send_replace(Arc::new(snapshot));
    }

    fn decode_keyspace(&self, key: &str, value: &[u8]) -> Result<Arc<KeyspaceRecord>, Unreadable> {
        let known = self.shared.encoded.lock().take_if(|(bytes, _)| bytes == value);
        known.map_or_else(|| decode(key, value), |(_, record)| Ok(record))
    }

    /// The snapshot's record of a keyspace, if that is this version of its key.
    fn loaded_keyspace(&self, name: &str, version: Version) -> Option<Arc<KeyspaceRecord>> {
        let loaded = self.shared.loaded.lock();
        let key = records::keyspace_key(name);
        let snapshot = self.snapshot();
        if loaded.get(&key) != Some(&version) || snapshot.unreadable.contains_key(&key) {
            return None;
        }
        snapshot.keyspaces.get(name).cloned()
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
        self.edit_through(key, |entry| Ok(Some(decode(key, &entry.value)?)), encode, edit).await
    }

    /// As [`Self::edit`], but a damaged record counts as none, and so can be replaced.
    pub async fn restore<R: Record, T>(
        &self,
        key: &str,
        edit: impl FnMut(&mut Option<R>) -> Result<T>,
    ) -> Result<T> {
        let read = |entry: &Entry| match decode(key, &entry.value) {
            Err(Unreadable::Damaged { .. }) => Ok(None),
            record => Ok(Some(record?)),
        };
        self.edit_through(key, read, encode, edit).await
    }

    async fn edit_through<R: Record, T>(
        &self,
        key: &str,
        decode: impl Fn(&Entry) -> Result<Option<R>>,
        encode: impl Fn(&R) -> Result<Vec<u8>>,
        mut edit: impl FnMut(&mut Option<R>) -> Result<T>,
    ) -> Result<T> {
        for _ in 0..1000 {
            let entry = self.shared.store.get(key).await?;
            let before = entry.as_ref().map_or(Ok(None), &decode)?;
            let mut record = before.clone();
            let outcome = edit(&mut record)?;
            let swap = if record == before {
                Swap::Done
            } else {
                let value = record.as_ref().map(&encode).transpose()?;
                let expected = entry.map(|entry| entry.version);
                let guard = self.term.map(|term| (live::CONTROLLER, term));
                self.swap(Write { key: key.into(), expected, value, guard }).await?
            };
            match swap {
                Swap::Done => {
                    if key.starts_with(CLUSTER) {
                        self.reload();
                    }
                    return Ok(outcome);
                }
                Swap::Conflict if self.term.is_some() => self.confirm_term().await?,
                Swap::Conflict => {}
            }
        }
        bail!("topology record `{key}` keeps changing; try again")
    }

    async fn swap(&self, write: Write) -> Result<Swap> {
        let key = write.key.clone();
        let outcome = self.shared.store.swap(write).await;
        let mut failure = self.shared.write_failure.lock();
        match &outcome {
            Err(error) => {
                let error = format!("{error:#}");
                *failure = Some(WriteFailure { key, at: Instant::now(), error });
            }
            // A folder keeps live keys in memory, so they prove nothing.
            Ok(Swap::Done) if !key.starts_with(LIVE) => {
                failure.take_if(|last| last.key == key || last.at.elapsed() > FAILURE_MEMORY);
            }
            Ok(_) => {}
        }
        outcome.map_err(|error| match error.is::<NotSent>() {
            true => error,
            false => error.context(WriteInDoubt),
        })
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
            Some(record) => Ok(Some(record)),
            None => Ok(Some(decode(&key, &entry.value)?)),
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
