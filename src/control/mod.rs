//! The controller: makes each shard's servers match its record, and carries out operators' commands.

pub mod arguments;
pub mod commands;
mod decide;
pub mod declare;
mod election;
mod emergency;
mod reparent;
mod tablet;
mod vschema;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use dashmap::DashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::{AbortHandle, JoinSet};

use self::decide::{Goal, Step};
use self::tablet::Tablet;
use crate::gate::directory::Directory;
use crate::health::probe::{Mode, observe};
use crate::health::shard::TabletHealth;
use crate::topology::ShardId;
use crate::topology::names::{TabletAlias, TabletType};

const INTERVAL: Duration = Duration::from_secs(1);

/// What the controller keeps for one shard. Its lock lets one pass run at a time.
#[derive(Default)]
struct Work {
    connections: BTreeMap<TabletAlias, Tablet>,
    /// The keyspaces whose database and accounts are known to be there.
    provisioned: BTreeSet<String>,
}

pub struct Controller {
    directory: Arc<Directory>,
    /// Whether a lost primary is replaced, and a stopped replica started again.
    repair: bool,
    work: DashMap<ShardId, Arc<Mutex<Work>>>,
    /// Why a tablet is not yet as its record says.
    notes: DashMap<ShardId, BTreeMap<TabletAlias, String>>,
    /// Commands check several records before they write one, so they go one at a time.
    commands: Mutex<()>,
}

impl Controller {
    pub fn new(directory: Arc<Directory>, repair: bool) -> Arc<Self> {
        Arc::new(Self {
            directory,
            repair,
            work: DashMap::new(),
            notes: DashMap::new(),
            commands: Mutex::new(()),
        })
    }

    pub fn note(&self, shard: &ShardId, alias: &TabletAlias) -> Option<String> {
        self.notes.get(shard)?.get(alias).cloned()
    }

    /// Gives every shard a task of its own, so that none waits for another.
    pub async fn run(self: Arc<Self>) {
        let (mut topology, mut tasks) = (self.directory.topology.subscribe(), JoinSet::new());
        let mut running = HashMap::<ShardId, AbortHandle>::new();
        loop {
            let snapshot = self.directory.monitor.sync();
            running.extract_if(|id, _| !snapshot.shards.contains_key(id)).for_each(|(id, task)| {
                task.abort();
                self.work.remove(&id);
                self.notes.remove(&id);
            });
            while tasks.try_join_next().is_some() {}
            for id in snapshot.shards.keys() {
                running
                    .entry(id.clone())
                    .or_insert_with(|| tasks.spawn(self.clone().tend(id.clone())));
            }
            if topology.changed().await.is_err() {
                return;
            }
        }
    }

    async fn tend(self: Arc<Self>, id: ShardId) {
        let Some(mut health) = self.directory.monitor.shard(&id).map(|shard| shard.subscribe())
        else {
            return;
        };
        let mut watchdog = election::Watchdog::default();
        loop {
            if let Err(error) = self.recover(&id, &mut watchdog).await {
                tracing::error!(shard = %id, error = format!("{error:#}"), "cannot replace a lost primary");
            }
            let settled = self.reconcile(&id).await;
            let awaited = self
                .directory
                .monitor
                .shard(&id)
                .is_some_and(|shard| shard.buffer.status().0 == "holding");
            let pause = if settled && !awaited { INTERVAL } else { INTERVAL / 20 };
            if let Ok(Err(_)) = tokio::time::timeout(pause, health.changed()).await {
                tokio::time::sleep(INTERVAL).await;
            }
        }
    }

    async fn lock_shard(&self, id: &ShardId) -> OwnedMutexGuard<Work> {
        // A statement of its own, so that the map's guard is gone before the wait.
        let work = self.work.entry(id.clone()).or_default().clone();
        work.lock_owned().await
    }

    /// One pass over a shard. False if it changed something, so that another should follow soon.
    async fn reconcile(&self, id: &ShardId) -> bool {
        let (mut work, mut notes) = (self.lock_shard(id).await, BTreeMap::new());
        let settled = self.pass(id, &mut work, &mut notes).await.unwrap_or(true);
        let before = self.notes.insert(id.clone(), notes.clone()).unwrap_or_default();
        for (alias, reason) in
            notes.iter().filter(|(alias, reason)| before.get(alias) != Some(reason))
        {
            tracing::info!(shard = %id, tablet = %alias, reason, "tablet is not ready");
        }
        settled
    }

    async fn pass(
        &self,
        id: &ShardId,
        work: &mut Work,
        notes: &mut BTreeMap<TabletAlias, String>,
    ) -> Option<bool> {
        let (snapshot, backend) = (self.directory.monitor.sync(), &self.directory.monitor.backend);
        let (record, keyspace) = (snapshot.shards.get(id)?, snapshot.keyspaces.get(&id.keyspace)?);
        let primary = record.primary.as_ref()?;
        // A reparent holds this shard's lock throughout, so this one was cut short before it promoted.
        if record.reparenting {
            self.directory
                .topology
                .edit_shard(id, |record| Ok(std::mem::take(&mut record.reparenting)))
                .await
                .ok()?;
            return Some(false);
        }
        let mut reachable = self.directory.monitor.shard(id)?.tablets();
        reachable.retain(|tablet| tablet.seen.is_some());
        // The primary is read last, so that it has all that a replica can have got from it.
        reachable.sort_by_key(|tablet| tablet.kind == TabletType::Primary);
        let (mut kept, mut facts) = (std::mem::take(&mut work.connections), BTreeMap::new());
        for pool in reachable.into_iter().map(|tablet| tablet.pool) {
            let read = async {
                let mut tablet = match kept
                    .remove(&pool.alias)
                    .filter(|tablet| tablet.address == pool.address)
                {
                    Some(tablet) => tablet,
                    None => Tablet::connect(backend, &pool.address).await?,
                };
                anyhow::Ok((tablet.facts().await?, tablet))
            };
            // A tablet that froze since its last probe must not hold up the others for long.
            match tokio::time::timeout(INTERVAL * 3, read)
                .await
                .context("it does not answer")
                .flatten()
            {
                Ok((found, tablet)) => {
                    facts.insert(pool.alias.clone(), found);
                    work.connections.insert(pool.alias.clone(), tablet);
                }
                Err(error) => drop(notes.insert(pool.alias.clone(), format!("{error:#}"))),
            }
        }
        let serves = keyspace.shards.get(&id.shard)?.contains(&TabletType::Primary);
        let mode = if serves { Mode::Writable } else { Mode::ReadOnly };
        let steps = decide::steps(
            &Goal { record, durability: keyspace.durability, mode, repair: self.repairs(record) },
            &facts,
            notes,
        );
        let sharing =
            snapshot.keyspaces.iter().filter(|(name, _)| snapshot.owner(name, &id.shard) == *id);
        let lacking: Vec<_> =
            sharing.filter(|(name, _)| !work.provisioned.contains(*name)).collect();
        let opening =
            steps.iter().any(|(alias, step)| alias == primary && *step == Step::SetMode(mode));
        let is_open = facts.get(primary).is_some_and(|facts| facts.seen.mode == mode);
        let mut settled = true;
        for (alias, step) in steps {
            let Some(tablet) = work.connections.get_mut(&alias) else { continue };
            tracing::debug!(shard = %id, tablet = %alias, ?step, "changing a tablet");
            match tablet.apply(&step, backend).await {
                Ok(()) => settled &= step == Step::Start,
                Err(error) => {
                    notes.insert(alias.clone(), format!("cannot {step}: {error:#}"));
                    work.connections.remove(&alias);
                }
            }
        }
        for (name, keyspace) in lacking.into_iter().filter(|_| opening || is_open) {
            match work
                .connections
                .get_mut(primary)?
                .provision(name, &keyspace.collation, backend)
                .await
            {
                Ok(()) => drop(work.provisioned.insert(name.clone())),
                Err(error) => {
                    notes.insert(
                        primary.clone(),
                        format!("cannot create the database and accounts of `{name}`: {error:#}"),
                    );
                    work.connections.remove(primary);
                }
            }
        }
        if opening {
            self.directory.monitor.shard(id)?.probe_now().await;
        }
        Some(settled)
    }

    /// Why the shard's tablets, or the one named, are not yet all that their record says.
    async fn unready(&self, id: &ShardId, only: Option<&TabletAlias>) -> Option<String> {
        let settled = self.reconcile(id).await;
        let tablets = self.directory.monitor.shard(id)?.tablets();
        let mut concerned = tablets.iter().filter(|tablet| {
            tablet.kind != TabletType::Drained
                && only.is_none_or(|alias| *alias == tablet.pool.alias)
        });
        let reason = concerned.find_map(|tablet| {
            let reason = self.note(id, &tablet.pool.alias).or(tablet.verdict.clone().err())?;
            Some(format!("{}: {reason}", tablet.pool.alias))
        });
        reason.or((!settled).then(|| "its servers are still being set up".into()))
    }

    /// Waits until every replica is ready and has applied all that the primary has now.
    pub async fn catch_up(&self, id: &ShardId, limit: Duration) -> Result<()> {
        self.settle(id, None, limit).await?;
        let shard =
            self.directory.monitor.shard(id).with_context(|| format!("there is no shard {id}"))?;
        let position = observe(&mut self.directory.primary(&shard).await?).await?.executed;
        let behind = |tablet: &TabletHealth| {
            tablet.verdict.is_ok()
                && tablet.seen.as_ref().is_some_and(|seen| !seen.executed.contains(&position))
        };
        let caught_up = async {
            while shard.tablets().iter().any(behind) {
                tokio::time::sleep(INTERVAL / 20).await;
            }
        };
        tokio::time::timeout(limit, caught_up)
            .await
            .ok()
            .with_context(|| format!("a replica of shard {id} is still behind"))
    }

    /// Waits until [`Self::unready`] has nothing to say.
    pub async fn settle(
        &self,
        id: &ShardId,
        only: Option<&TabletAlias>,
        limit: Duration,
    ) -> Result<()> {
        let deadline = tokio::time::Instant::now() + limit;
        while let Some(reason) = self.unready(id, only).await {
            (tokio::time::Instant::now() < deadline)
                .then_some(())
                .with_context(|| format!("a tablet of shard {id} is not ready: {reason}"))?;
            tokio::time::sleep(INTERVAL / 10).await;
        }
        Ok(())
    }
}
