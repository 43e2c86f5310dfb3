//! What lasts only as long as a gate does: its presence, its locks and its term as controller.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use super::features::Capabilities;
use super::names::TabletAlias;
use super::records::Record;
use super::{ShardId, Topology};
use crate::task::FailureLog;

pub const CONTROLLER: &str = "live/controller";
pub const GATES: &str = "live/gates/";
pub const RETRY: Duration = Duration::from_millis(500);
/// How long open transactions get to finish under a hold. It is well within a held request's patience.
pub const DRAIN: Duration = Duration::from_secs(3);
const LOCKS: &str = "live/locks/";
pub const LOCK_LIMIT: Duration = Duration::from_secs(300);

impl Record for Holder {}
impl Record for Presence {}
impl Record for Notes {}
impl Record for Notice {}
impl Record for BranchesInDoubt {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub gate: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    /// The holds under which this gate has nothing left running on the primary.
    pub drained: BTreeSet<u64>,
    /// The holds on tables that it knows of, and under which its clients still have work.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub busy: BTreeSet<u64>,
    /// What its connections to MySQL are marked with.
    #[serde(default)]
    pub token: String,
    #[serde(default)]
    pub capabilities: Capabilities,
}

/// Why each of a shard's tablets is not yet as its record says.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes(pub BTreeMap<TabletAlias, String>);

/// A prepared branch that the resolver could not end. `shardgate transactions list --json` prints
/// it, so fields may be added, never renamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InDoubt {
    /// That of its transaction.
    pub id: String,
    /// As `XA COMMIT` takes it.
    pub xid: String,
    pub shard: ShardId,
    /// The shard that decides it; `None` if the topology has no such shard.
    pub waits_for: Option<ShardId>,
    /// When its transaction began, in seconds since 1970.
    pub began_at: u64,
    pub reason: String,
}

/// Those of one shard, the oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BranchesInDoubt {
    pub branches: Vec<InDoubt>,
}

/// Any change of it tells the other gates to look again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notice(pub u32);

pub fn notes_key(shard: &ShardId) -> String {
    format!("live/notes/{shard}")
}

/// It exists while the controller would not replace the shard's primary again.
pub fn given_up_key(shard: &ShardId) -> String {
    format!("live/given-up/{shard}")
}

/// A [`Notice`] that a tablet of the shard has changed its health, or that it needs the controller.
pub fn health_key(shard: &ShardId) -> String {
    format!("live/health/{shard}")
}

pub fn in_doubt_key(shard: &ShardId) -> String {
    format!("live/in-doubt/{shard}")
}

pub fn schema_key(keyspace: &str) -> String {
    format!("live/schemas/{keyspace}")
}

/// Excludes this gate's other tasks and every other gate, until it is dropped.
pub struct Lock(Option<(Topology, String, OwnedMutexGuard<()>)>);

impl Drop for Lock {
    fn drop(&mut self) {
        let Some((topology, key, turn)) = self.0.take() else { return };
        topology.shared.runtime.clone().spawn(async move {
            topology.release(&key).await;
            drop(turn);
            topology.shared.locks.remove_if(&key, |_, turn| Arc::strong_count(turn) == 1);
        });
    }
}

impl Topology {
    /// Whether this gate has the key now.
    async fn claim(&self, key: &str) -> Result<bool> {
        let mine = || Holder { gate: self.gate().into() };
        self.edit(key, |holder| Ok(holder.get_or_insert_with(mine).gate == self.gate())).await
    }

    /// Gives up the key, if this gate has it, however long the store takes to allow that.
    async fn release(&self, key: &str) {
        let release =
            |holder: &mut Option<Holder>| Ok(holder.take_if(|holder| holder.gate == self.gate()));
        let mut failures = FailureLog::default();
        while failures.check("release a lock", self.edit(key, release).await).is_none() {
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Whether any gate has a lock whose name starts so, as far as this one has heard.
    pub fn has_locks_under(&self, prefix: &str) -> bool {
        !self.peek_all::<Holder>(&format!("{LOCKS}{prefix}")).is_empty()
    }

    /// Whether any gate has this lock, as far as this one has heard.
    pub fn is_locked(&self, name: &str) -> bool {
        self.version(&format!("{LOCKS}{name}")).is_some()
    }

    pub async fn lock(&self, name: &str) -> Result<Lock> {
        let key = format!("{LOCKS}{name}");
        let mut changes = self.changes();
        let turn = self.shared.locks.entry(key.clone()).or_default().clone();
        let take = async {
            // With the store down this fails at once, and waits behind no release that cannot end.
            self.shared.store.get(&key).await?;
            let anyone = Self { shared: self.shared.clone(), term: None };
            let lock = Lock(Some((anyone, key.clone(), turn.lock_owned().await)));
            while !self.claim(&key).await? {
                tokio::time::timeout(RETRY, changes.changed()).await.ok();
            }
            Ok(lock)
        };
        let taken = tokio::time::timeout(LOCK_LIMIT, take).await;
        taken.ok().with_context(|| format!("another change of {name} is still under way"))?
    }

    /// Waits until this gate is the controller. What it returns writes only while that lasts.
    pub async fn campaign(&self) -> Arc<Self> {
        let mut changes = self.changes();
        let mut failures = FailureLog::default();
        loop {
            let entry = self.shared.store.mirror().get(CONTROLLER);
            // After the entry, so that the view has all that the last controller wrote.
            self.reload();
            let is_mine = |value: &[u8]| {
                super::decode::<Holder>("", value).is_ok_and(|holder| holder.gate == self.gate())
            };
            match entry {
                Some(entry) if is_mine(&entry.value) => {
                    if !self.is_outdated() {
                        let term = Some(entry.version);
                        return Arc::new(Self { shared: self.shared.clone(), term });
                    }
                    self.release(CONTROLLER).await;
                }
                None if !self.is_outdated() => {
                    let claimed = self.claim(CONTROLLER).await;
                    if failures.check("become the controller", claimed).is_some() {
                        continue;
                    }
                }
                _ => {}
            }
            tokio::time::timeout(RETRY, changes.changed()).await.ok();
        }
    }

    /// Returns when the term is over, or should be since another gate reads more of the records.
    pub async fn end_of_term(&self) {
        let mut changes = self.changes();
        while self.version(CONTROLLER) == self.term && !self.is_outdated() {
            tokio::time::timeout(RETRY, changes.changed()).await.ok();
        }
    }

    /// Fails if this gate's term as controller is over, or may be.
    pub fn check_term(&self) -> Result<()> {
        ensure!(
            self.version(CONTROLLER) == self.term,
            "this gate is no longer the controller; run the command again"
        );
        ensure!(self.shared.store.holds_lease(), "the controller cannot reach the topology store");
        Ok(())
    }

    /// As [`Self::check_term`], but by asking the store.
    pub async fn confirm_term(&self) -> Result<()> {
        self.shared.store.get(CONTROLLER).await?;
        self.check_term()
    }

    /// Whether every gate has drained for this hold by the deadline.
    pub async fn wait_for_gates(&self, hold: u64, limit: Duration) -> bool {
        let mut changes = self.changes();
        let all = async {
            loop {
                let gates: BTreeMap<String, Presence> = self.peek_all(GATES);
                let drained = gates.values().all(|gate| gate.drained.contains(&hold));
                if (drained && gates.contains_key(self.gate())) || changes.changed().await.is_err()
                {
                    return;
                }
            }
        };
        tokio::time::timeout(limit, all).await.is_ok()
    }

    pub fn presences(&self) -> Vec<Presence> {
        self.peek_all(GATES).into_values().collect()
    }

    pub fn in_doubt(&self, shard: &ShardId) -> Vec<InDoubt> {
        self.peek::<BranchesInDoubt>(&in_doubt_key(shard)).unwrap_or_default().branches
    }

    /// Makes a live key hold this, at no cost if it does already.
    pub async fn publish<R: Record>(&self, key: &str, record: Option<R>) -> Result<()> {
        if self.peek(key) != record {
            self.edit(key, |stored| Ok(std::mem::replace(stored, record.clone()))).await?;
        }
        Ok(())
    }
}
