//! The controller: makes each shard's servers match its record, and carries out operators' commands.

pub mod arguments;
mod atomic;
pub mod backup;
pub mod commands;
pub mod declare;
pub mod doctor;
mod entries;
pub mod leadership;
pub mod meters;
pub mod queue;
pub mod shard;
#[cfg(test)]
mod simulation;
mod workflows;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dashmap::DashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use self::arguments::NamedWorkflow;
use self::shard::decide::Reasons;
use self::shard::live::LiveShard;
use self::shard::rebuild::Rebuilds;
use self::shard::reconciler::{Pass, ShardEnv, ShardReconciler};
use self::workflows::runner::Runner;
use crate::catalog::Directory;
use crate::health::pace::calm_interval;
use crate::health::probe::observe;
use crate::health::shard::{Shard, TabletHealth};
use crate::task::{FailureLog, supervise};
use crate::topology::live::{Notes, Notice, given_up_key, notes_key};
use crate::topology::names::{TabletAlias, TabletType};
use crate::topology::{ShardId, Topology};
use crate::vstream::Engine;

const INTERVAL: Duration = Duration::from_secs(1);
/// In a large cluster, a shard gets a pass each `INTERVAL` for so long after anything has happened to it.
const VIGIL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, Default)]
pub struct Recovery {
    /// Whether a lost primary is replaced, and a stopped replica started again.
    pub enabled: bool,
    /// Whether it is replaced under durability `none` too, which can lose writes.
    pub without_semi_sync: bool,
    /// Whether a former primary with transactions that nobody acknowledged is rebuilt.
    pub rebuilds: bool,
}

/// What the controller keeps for one shard. Its lock lets one pass or reparent run at a time.
struct ShardWork {
    reconciler: ShardReconciler<LiveShard>,
    /// The keyspaces whose database and accounts are known to be there.
    provisioned: BTreeSet<String>,
    xa: Option<atomic::set_up::Checked>,
    xa_failures: FailureLog,
    event_failures: FailureLog,
    rebuilds: Rebuilds,
    reported: Reasons,
    failures: FailureLog,
}

/// One term of one gate as the controller.
pub struct Controller {
    directory: Arc<Directory>,
    /// Its writes fail once the term is over.
    term: Arc<Topology>,
    recovery: Recovery,
    work: DashMap<ShardId, Arc<Mutex<ShardWork>>>,
    engine: Arc<Engine>,
    /// By the workflow's id.
    runners: DashMap<u32, Arc<Runner>>,
    meters: meters::Meters,
    /// By keyspace: why its entries cannot be built.
    entry_failures: DashMap<String, String>,
}

fn announce(id: &ShardId, winner: &TabletAlias, kind: &'static str) {
    metrics::counter!("shardgate_reparents_total").increment(1);
    tracing::warn!(shard = %id, primary = %winner, kind, "the shard has a new primary");
}

impl Controller {
    /// Gives every shard and every workflow a task of its own, so that none waits for another.
    async fn run(self: Arc<Self>) {
        let (mut topology, mut tasks) = (self.term.subscribe(), JoinSet::new());
        let mut running = HashMap::<ShardId, AbortHandle>::new();
        let mut supervised = HashMap::<u32, AbortHandle>::new();
        let mut keyspaces = HashMap::<String, [AbortHandle; 2]>::new();
        let controller = self.clone();
        tasks.spawn(supervise("decisions".into(), move || controller.clone().forget_decisions()));
        loop {
            let snapshot = self.directory.monitor.sync();
            let mut ended = std::mem::take(&mut supervised);
            for (keyspace, record) in &snapshot.keyspaces {
                for (name, workflow) in &record.workflows {
                    let named =
                        NamedWorkflow { keyspace: keyspace.clone(), workflow: name.clone() };
                    // One ends by itself while its keyspace's record cannot be read.
                    let task = ended
                        .remove(&workflow.id)
                        .filter(|task| !task.is_finished())
                        .unwrap_or_else(|| {
                            let controller = self.clone();
                            let run = move || controller.clone().run_workflow(named.clone());
                            tasks.spawn(supervise(format!("workflow {keyspace}/{name}"), run))
                        });
                    supervised.insert(workflow.id, task);
                }
            }
            for (id, task) in ended {
                task.abort();
                self.runners.remove(&id);
            }
            running.extract_if(|id, _| !snapshot.shards.contains_key(id)).for_each(|(id, task)| {
                task.abort();
                self.work.remove(&id);
            });
            let gone = keyspaces.extract_if(|name, _| !snapshot.keyspaces.contains_key(name));
            gone.flat_map(|(_, own)| own).for_each(|task| task.abort());
            for name in snapshot.keyspaces.keys() {
                keyspaces.entry(name.clone()).or_insert_with(|| {
                    let (controller, own) = (self.clone(), name.clone());
                    let run = move || controller.clone().keep_entries(own.clone());
                    let entries = tasks
                        .spawn_on(supervise(format!("entries {name}"), run), &self.engine.runtime);
                    let (controller, own) = (self.clone(), name.clone());
                    let run = move || controller.clone().run_migrations(own.clone());
                    [entries, tasks.spawn(supervise(format!("migrations {name}"), run))]
                });
            }
            while tasks.try_join_next().is_some() {}
            for id in snapshot.shards.keys() {
                running.entry(id.clone()).or_insert_with(|| {
                    let controller = self.clone();
                    let own = id.clone();
                    let run = move || controller.clone().run_shard(own.clone());
                    tasks.spawn(supervise(format!("shard {id}"), run))
                });
            }
            if topology.changed().await.is_err() {
                return;
            }
        }
    }

    async fn run_shard(self: Arc<Self>, id: ShardId) {
        // After a panic, a connection may be in the middle of a call.
        self.lock_shard(&id).await.reconciler.disconnect();
        loop {
            let Ok(shard) = self.live_shard(&id) else {
                sleep(INTERVAL).await;
                continue;
            };
            let mut health = shard.subscribe();
            match self.is_watch_only(&id.keyspace) {
                true => self.follow_primary(&shard).await,
                false => self.recover(&shard).await,
            }
            let (Pass { changed, has_branches, .. }, reasons) = self.reconcile(&id).await;
            let is_unsettled = has_branches || !reasons.is_empty();
            let awaited = shard.buffer.is_holding();
            // What is amiss is followed closely, so that a failover rests on fresh probes.
            let is_troubled = shard.is_troubled();
            if changed || is_troubled {
                shard.attend();
            }
            let pause = match self.directory.monitor.is_small() {
                _ if changed || awaited => INTERVAL / 50,
                false if !(is_troubled || is_unsettled || shard.was_stirred_within(VIGIL)) => {
                    let calm = calm_interval(self.directory.monitor.tablets());
                    calm.mul_f64(rand::random_range(0.75..1.25))
                }
                _ => INTERVAL,
            };
            timeout(pause, health.changed()).await.ok();
        }
    }

    /// Replaces a primary that is lost, and keeps the rebuilds going.
    async fn recover(self: &Arc<Self>, shard: &Arc<Shard>) {
        let id = &shard.id;
        let mut work = self.lock_shard(id).await;
        let reported = work.reconciler.no_failover.clone();
        match work.reconciler.recover().await {
            Some(Ok(winner)) => announce(id, &winner, "automatic"),
            Some(Err(error)) if work.reconciler.no_failover != reported => {
                tracing::error!(shard = %id, error = format!("{error:#}"), "cannot replace a lost primary");
            }
            _ => {}
        }
        if let Ok(goal) = work.reconciler.env.goal() {
            self.rebuild(shard, &goal, &mut work.rebuilds);
        }
    }

    fn env(&self, id: &ShardId) -> LiveShard {
        let (term, monitor) = (self.term.clone(), self.directory.monitor.clone());
        LiveShard { id: id.clone(), term, monitor, recovery: self.recovery }
    }

    fn live_shard(&self, id: &ShardId) -> Result<Arc<Shard>> {
        self.directory.monitor.sync().shard(id)?;
        let shard = self.directory.monitor.shard(id);
        shard.with_context(|| format!("there is no shard {id} with tablets of its own"))
    }

    async fn lock_shard(&self, id: &ShardId) -> OwnedMutexGuard<ShardWork> {
        let new = || {
            Arc::new(Mutex::new(ShardWork {
                reconciler: ShardReconciler::new(self.env(id)),
                provisioned: BTreeSet::new(),
                xa: None,
                xa_failures: FailureLog::default(),
                event_failures: FailureLog::default(),
                rebuilds: Rebuilds::default(),
                reported: Reasons::new(),
                failures: FailureLog::default(),
            }))
        };
        // A statement of its own, so that the map's guard is gone before the wait.
        let work = self.work.entry(id.clone()).or_insert_with(new).clone();
        work.lock_owned().await
    }

    /// One pass over a shard. Every gate's `status` gets the reasons for which tablets must wait.
    async fn reconcile(&self, id: &ShardId) -> (Pass, Reasons) {
        let mut work = self.lock_shard(id).await;
        let pass = work.reconciler.pass(None).await;
        let primary = work.reconciler.env.goal().ok().and_then(|goal| goal.record.primary);
        if let Some(primary) = primary.as_ref().filter(|_| pass.primary_open) {
            self.provision(id, primary, &mut work).await;
            let outcome = self.set_up_xa(id, &mut work).await;
            work.xa_failures.check("set a shard up for atomic commits", outcome);
            let outcome = self.keep_events(id, &mut work).await;
            work.event_failures.check("keep a shard's events running", outcome);
        }
        let mut reasons = work.reconciler.reasons.clone();
        reasons.extend(primary.zip(work.reconciler.no_failover.clone()));
        reasons.extend(work.rebuilds.reasons());
        for (alias, reason) in &reasons {
            if work.reported.get(alias) != Some(reason) {
                tracing::info!(shard = %id, tablet = %alias, reason, "tablet is not ready");
            }
        }
        work.reported = reasons.clone();
        let notes = (!reasons.is_empty()).then(|| Notes(reasons.clone()));
        let given_up = work.reconciler.has_given_up().then_some(Notice(0));
        let published = self.term.publish(&notes_key(id), notes).await;
        let published = published.and(self.term.publish(&given_up_key(id), given_up).await);
        let published = published.and(self.publish_in_doubt(id, &work.reconciler.resolver).await);
        work.failures.check("publish a shard's state", published);
        (pass, reasons)
    }

    async fn provision(&self, id: &ShardId, primary: &TabletAlias, work: &mut ShardWork) {
        let snapshot = self.term.snapshot();
        for (name, keyspace) in &snapshot.keyspaces {
            if snapshot.owner(name, &id.shard) != *id || work.provisioned.contains(name) {
                continue;
            }
            let Ok(server) = work.reconciler.server(primary) else { return };
            let made = server.provision(name, &keyspace.collation).await;
            let made = made
                .with_context(|| format!("cannot create the database and accounts of `{name}`"));
            if work.reconciler.check(primary, made).is_ok() {
                work.provisioned.insert(name.clone());
            }
        }
    }

    /// Why the shard's tablets, or the one named, are not yet all that their record says.
    async fn unready(&self, id: &ShardId, only: Option<&TabletAlias>) -> Option<String> {
        let (pass, reasons) = self.reconcile(id).await;
        let shard = self.directory.monitor.shard(id)?;
        shard.attend();
        let tablets = shard.tablets();
        let mut concerned = tablets.iter().filter(|tablet| {
            tablet.tablet_type != TabletType::Drained
                && only.is_none_or(|alias| *alias == tablet.pool.alias)
        });
        let reason = concerned.find_map(|tablet| {
            let unhealthy = tablet.verdict.as_ref().err().map(ToString::to_string);
            let reason = reasons.get(&tablet.pool.alias).cloned().or(unhealthy)?;
            Some(format!("{}: {reason}", tablet.pool.alias))
        });
        reason.or(pass.changed.then(|| "its servers are still being set up".into()))
    }

    /// Waits until [`Self::unready`] has nothing to say.
    pub async fn settle(
        &self,
        id: &ShardId,
        only: Option<&TabletAlias>,
        limit: Duration,
    ) -> Result<()> {
        let deadline = Instant::now() + limit;
        while let Some(reason) = self.unready(id, only).await {
            ensure!(Instant::now() < deadline, "a tablet of shard {id} is not ready: {reason}");
            sleep(INTERVAL / 20).await;
        }
        Ok(())
    }

    /// Waits until every replica is ready and has applied all that the primary has now.
    pub async fn catch_up(&self, id: &ShardId, limit: Duration) -> Result<()> {
        self.settle(id, None, limit).await?;
        let shard = self.live_shard(id)?;
        let position = observe(&mut self.directory.primary(&shard).await?).await?.executed;
        let behind = |tablet: &TabletHealth| {
            tablet.verdict.is_ok()
                && tablet.seen.as_ref().is_some_and(|seen| !seen.executed.contains(&position))
        };
        let caught_up = async {
            while shard.tablets().iter().any(behind) {
                shard.attend();
                sleep(INTERVAL / 20).await;
            }
        };
        timeout(limit, caught_up)
            .await
            .ok()
            .with_context(|| format!("a replica of shard {id} is still behind"))
    }
}
