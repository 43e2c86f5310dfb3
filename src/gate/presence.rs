//! Tells the controller that this gate exists, and when it has nothing left running under a hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::backend::login::TOKEN;
use crate::catalog::Directory;
use crate::health::shard::Shard;
use crate::task::FailureLog;
use crate::topology::Topology;
use crate::topology::features::Capabilities;
use crate::topology::live::{DRAIN, GATES, Presence, RETRY};

const POLL: Duration = Duration::from_millis(2);
/// After this long under a hold on tables, a gate says that it is at work, and not frozen.
const BUSY_AFTER: Duration = Duration::from_millis(300);

/// The shards under each hold.
fn holds(directory: &Directory) -> BTreeMap<u64, Vec<Arc<Shard>>> {
    let (snapshot, mut holds) = (directory.monitor.sync(), BTreeMap::<_, Vec<_>>::new());
    for (id, record) in &snapshot.shards {
        let cutover = snapshot
            .keyspaces
            .get(&id.keyspace)
            .and_then(|keyspace| keyspace.cutovers.get(&id.shard));
        for hold in record.reparent_hold.iter().chain(cutover) {
            holds.entry(*hold).or_default().extend(directory.monitor.shard(id));
        }
    }
    holds
}

/// Whether nothing runs on their primaries, and nothing more can start.
fn close(shards: &[Arc<Shard>]) -> bool {
    let is_drained =
        || shards.iter().filter_map(|shard| shard.primary()).all(|pool| pool.is_drained());
    let set_draining =
        |on| shards.iter().for_each(|shard| shard.draining.store(on, Ordering::SeqCst));
    if !is_drained() {
        return false;
    }
    // An open transaction may have come in between.
    set_draining(false);
    let closed = is_drained();
    set_draining(!closed);
    closed
}

/// Reports on the holds on tables. `heard` has when each began. Returns whether one has yet to drain.
fn report_tables(
    directory: &Directory,
    presence: &mut Presence,
    heard: &mut BTreeMap<u64, Instant>,
) -> bool {
    directory.follow_topology();
    let (view, earlier) = (directory.view(), std::mem::take(heard));
    presence.busy.clear();
    for (_, workflow, _) in view.snapshot.table_workflows().filter(|(_, own, _)| own.holds_tables())
    {
        let number = workflow.table_hold();
        let since = *heard
            .entry(number)
            .or_insert(earlier.get(&number).copied().unwrap_or_else(Instant::now));
        if directory.table_hold(workflow.id).is_some_and(|hold| hold.is_drained()) {
            presence.drained.insert(number);
        } else if since.elapsed() > BUSY_AFTER {
            presence.busy.insert(number);
        }
    }
    heard.keys().any(|number| !presence.drained.contains(number))
}

fn key(topology: &Topology) -> String {
    format!("{GATES}{}", topology.gate())
}

fn presence() -> Presence {
    Presence { token: TOKEN.clone(), capabilities: Capabilities::own(), ..Presence::default() }
}

/// Comes before the gate serves, so that no other turns on what this one does not know.
pub async fn announce(topology: &Topology) -> anyhow::Result<()> {
    topology.publish(&key(topology), Some(presence())).await?;
    topology.sync().await
}

pub async fn report(directory: Arc<Directory>) {
    let topology = &directory.topology;
    let key = key(topology);
    let mut changes = topology.subscribe();
    let mut presence = presence();
    let (mut deadlines, mut heard) = (BTreeMap::new(), BTreeMap::new());
    let mut failures = FailureLog::default();
    loop {
        let holds = holds(&directory);
        presence.drained.retain(|hold| holds.contains_key(hold));
        let mut busy = report_tables(&directory, &mut presence, &mut heard);
        deadlines.retain(|hold, _| holds.contains_key(hold));
        for (hold, shards) in &holds {
            let deadline = deadlines.entry(*hold).or_insert(Some(Instant::now() + DRAIN));
            if deadline.is_none() {
                continue;
            }
            if close(shards) {
                presence.drained.insert(*hold);
                *deadline = None;
            } else if deadline.take_if(|deadline| *deadline < Instant::now()).is_some() {
                // It does not report, so the controller ends what is left on the server's side.
                for shard in shards {
                    shard.draining.store(false, Ordering::SeqCst);
                    shard.primary().iter().for_each(|pool| pool.abandon());
                }
            } else {
                busy = true;
            }
        }
        let published = topology.publish(&key, Some(presence.clone())).await;
        failures.check("announce this gate", published);
        tokio::time::timeout(if busy { POLL } else { RETRY }, changes.changed()).await.ok();
    }
}

/// Finds out whether the store takes writes, after one has failed and while a hold lasts too long:
/// a hold that the store cannot lift counts for nothing.
pub async fn watch_store(directory: Arc<Directory>) {
    let topology = &directory.topology;
    let mut failures = FailureLog::default();
    let mut earlier = BTreeMap::new();
    loop {
        tokio::time::sleep(RETRY * 2).await;
        let current = holds(&directory);
        if topology.write_failure().is_some()
            || current.keys().any(|hold| earlier.contains_key(hold))
        {
            failures.check("write to the topology store", topology.check_writes().await);
            directory.monitor.sync();
        }
        earlier = current;
    }
}
