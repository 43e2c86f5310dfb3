//! The entries of unique keys. They only say where to look first, so a write does not wait for its own:
//! the gate stores many at once, a moment later, and remembers those that it has lately met.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Gate;
use crate::backend::entries::{self, Writer};
use crate::health::shard::Shard;
use crate::routing::lookup::{Entry, ValueId};
use crate::routing::range::ShardName;
use crate::task::FailureLog;
use crate::topology::ShardId;
use crate::topology::names::TabletType;

const REMEMBERED: usize = 100_000;
/// Past so many that are not yet stored, new ones are dropped. The first read of a value restores it.
const MAX_WAITING: usize = 500_000;
/// How long hints wait for others.
const LINGER: Duration = Duration::from_millis(100);
const DEADLINE: Duration = Duration::from_secs(5);
/// The connections close when there has been nothing to store for so long.
const IDLE: Duration = Duration::from_secs(10);

pub struct Hints {
    recent: Cache<ValueId, ShardName>,
    /// By keyspace, the oldest first.
    waiting: Mutex<BTreeMap<Arc<str>, Vec<Entry>>>,
    has_some: Notify,
}

impl Default for Hints {
    fn default() -> Self {
        Self { recent: Cache::new(REMEMBERED), waiting: Mutex::default(), has_some: Notify::new() }
    }
}

impl Hints {
    pub fn recall(&self, value: ValueId) -> Option<ShardName> {
        self.recent.get(&value)
    }

    pub fn remember(&self, value: ValueId, shard: ShardName) {
        self.recent.insert(value, shard);
    }

    pub fn forget(&self, value: ValueId) {
        self.recent.remove(&value);
    }

    /// Remembers these, and has them stored.
    pub fn leave(&self, keyspace: &Arc<str>, hints: Vec<Entry>) {
        hints.iter().for_each(|hint| self.remember(hint.value, hint.shard.clone()));
        self.queue(keyspace, hints, false);
    }

    fn queue(&self, keyspace: &Arc<str>, hints: Vec<Entry>, are_older: bool) {
        let mut waiting = self.waiting.lock();
        let count: usize = waiting.values().map(Vec::len).sum();
        if hints.is_empty() || count >= MAX_WAITING {
            return;
        }
        let own = waiting.entry(keyspace.clone()).or_default();
        let at = if are_older { 0 } else { own.len() };
        own.splice(at..at, hints);
        if count == 0 {
            self.has_some.notify_one();
        }
    }
}

impl Gate {
    /// Runs for as long as the gate does.
    pub async fn store_hints(self: Arc<Self>) {
        let (mut writers, mut failures) =
            (HashMap::<ShardId, Writer>::new(), FailureLog::default());
        loop {
            if timeout(IDLE, self.hints.has_some.notified()).await.is_err() {
                writers.clear();
            }
            sleep(LINGER).await;
            let (waiting, view) =
                (std::mem::take(&mut *self.hints.waiting.lock()), self.directory.view());
            let mut writing = Vec::new();
            for (name, hints) in waiting {
                let Some(keyspace) = view.keyspaces.get(&name) else { continue };
                let serving = keyspace.serving(TabletType::Primary);
                for (shard, hints) in entries::by_shard(hints, &serving.map) {
                    let (gate, shard) = (&self, &serving.shards[shard]);
                    let kept = writers.remove(&shard.id);
                    writing.push(async move {
                        let written = gate.write_hints(shard, kept, &hints).await;
                        (&keyspace.name, shard, written, hints)
                    });
                }
            }
            let mut outcome = Ok(());
            for (keyspace, shard, written, hints) in join_all(writing).await {
                match written {
                    Ok(writer) => drop(writers.insert(shard.id.clone(), writer)),
                    Err(error) => {
                        self.hints.queue(keyspace, hints, true);
                        // A failover or a cutover is told of elsewhere.
                        if !shard.buffer.is_closed() {
                            outcome = Err(error);
                        }
                    }
                }
            }
            if failures.check("store the entries of unique keys", outcome).is_none() {
                sleep(LINGER * 10).await;
            }
        }
    }

    async fn write_hints(
        &self,
        shard: &Shard,
        kept: Option<Writer>,
        hints: &[Entry],
    ) -> Result<Writer> {
        anyhow::ensure!(!shard.buffer.is_closed(), "shard {} takes no writes now", shard.id);
        let (pool, backend) = (shard.require_primary()?, &self.directory.monitor.backend);
        let mut writer = match kept.filter(|kept| Arc::ptr_eq(&kept.pool, &pool)) {
            Some(writer) => writer,
            None => Writer::connect(backend, Some(&shard.id.keyspace), pool, DEADLINE).await?,
        };
        writer.write(hints, false).await.map(|()| writer)
    }
}
