//! Ends deadlocks that span shards, which no single MySQL can see. It joins the tablets' lock waits
//! by the connections that each client holds, and acts only on a cycle that two readings show.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::Gate;
use super::registry::{Handle, KillReason};
use crate::backend::admin::Admin;
use crate::topology::names::{Address, TabletAlias};

const INTERVAL: Duration = Duration::from_millis(250);
const DEADLINE: Duration = Duration::from_secs(1);
/// `data_lock_waits` names the wrong thread for a lock that an INSERT took, but the right transaction.
const WAITS: &str = "SELECT r.trx_mysql_thread_id, b.trx_mysql_thread_id, CONCAT(w.requesting_engine_lock_id, ' ', b.trx_id) \
    FROM performance_schema.data_lock_waits w \
    JOIN information_schema.innodb_trx r ON r.trx_id = w.requesting_engine_transaction_id \
    JOIN information_schema.innodb_trx b ON b.trx_id = w.blocking_engine_transaction_id LIMIT 100000";

/// A tablet, and the id of a connection to it.
type Thread = (TabletAlias, u32);

/// Who waits, for whom, and what tells this wait from a later one of the same two.
type Wait = (Thread, Thread, String);

/// A client that is running a statement and has several connections.
struct Suspect {
    handle: Arc<Handle>,
    since: Instant,
    threads: Vec<Thread>,
}

impl Gate {
    pub async fn end_deadlocks(self: Arc<Self>) {
        let (mut earlier, mut connections) = (BTreeSet::new(), BTreeMap::new());
        loop {
            tokio::time::sleep(INTERVAL).await;
            let (suspects, tablets) = self.suspects();
            let tablets = tablets.into_iter().filter(|_| suspects.len() > 1);
            let readings = tablets.map(|(alias, address)| {
                self.read_waits(connections.remove(&alias), alias, address)
            });
            let (open, waits): (Vec<_>, Vec<_>) =
                join_all(readings).await.into_iter().flatten().unzip();
            let waits: BTreeSet<Wait> = waits.into_iter().flatten().collect();
            let threads: Vec<&[Thread]> =
                suspects.iter().map(|suspect| suspect.threads.as_slice()).collect();
            for Suspect { handle, since, .. } in victims(&threads, waits.intersection(&earlier))
                .into_iter()
                .map(|number| &suspects[number])
            {
                if handle.condemn(*since, KillReason::Deadlocked) {
                    metrics::counter!("shardgate_deadlocks_total").increment(1);
                    tokio::spawn(handle.clone().stop());
                }
            }
            (earlier, connections) = (waits, open.into_iter().collect());
        }
    }

    /// The newest statement first, and the tablets where they run.
    fn suspects(&self) -> (Vec<Suspect>, BTreeMap<TabletAlias, Address>) {
        let (mut suspects, mut tablets) = (Vec::new(), BTreeMap::new());
        self.registry.for_each(|handle, activity| {
            let spans =
                !activity.running.is_empty() && activity.running.len() + activity.holding.len() > 1;
            let Some(since) =
                activity.busy_since.filter(|since| spans && since.elapsed() > INTERVAL / 2)
            else {
                return;
            };
            tablets.extend(
                activity
                    .running
                    .iter()
                    .map(|(pool, ..)| (pool.alias.clone(), pool.address.clone())),
            );
            let running = activity.running.iter().map(|(pool, _, thread)| (pool, thread));
            let all = running.chain(activity.holding.iter().map(|(pool, thread)| (pool, thread)));
            let threads = all.map(|(pool, thread)| (pool.alias.clone(), *thread)).collect();
            suspects.push(Suspect { handle: handle.clone(), since, threads });
        });
        suspects.sort_by_key(|suspect| std::cmp::Reverse(suspect.since));
        (suspects, tablets)
    }

    async fn read_waits(
        &self,
        open: Option<Admin>,
        alias: TabletAlias,
        address: Address,
    ) -> Option<((TabletAlias, Admin), Vec<Wait>)> {
        let mut admin = match open {
            Some(admin) => admin,
            None => {
                Admin::connect(&self.directory.monitor.backend, &address, DEADLINE).await.ok()?
            }
        };
        let rows: Vec<(u64, u64, String)> = admin.rows(WAITS).await.ok()?;
        // The protocol gives only the low half of a connection's id.
        let waits = rows.into_iter().map(|(waiter, holder, lock)| {
            ((alias.clone(), waiter as u32), (alias.clone(), holder as u32), lock)
        });
        let waits = waits.collect();
        Some(((alias, admin), waits))
    }
}

/// The clients to stop so that no cycle is left, preferring the first.
fn victims<'a>(clients: &[&'a [Thread]], waits: impl Iterator<Item = &'a Wait>) -> Vec<usize> {
    let owners: BTreeMap<&Thread, &Thread> = clients
        .iter()
        .flat_map(|threads| threads.iter().zip(threads.first().into_iter().cycle()))
        .collect();
    let node = |thread: &'a Thread| owners.get(thread).copied().unwrap_or(thread);
    let mut edges = BTreeMap::<&Thread, Vec<&Thread>>::new();
    waits.for_each(|(waiter, holder, _)| edges.entry(node(waiter)).or_default().push(node(holder)));
    let is_stopped = |&number: &usize| {
        let Some(start) = clients[number].first() else { return false };
        let (mut pending, mut seen) = (vec![start], BTreeSet::new());
        while let Some(thread) = pending.pop() {
            pending.extend(
                edges.get(thread).into_iter().flatten().copied().filter(|next| seen.insert(*next)),
            );
        }
        seen.contains(start) && edges.remove(start).is_some()
    };
    (0..clients.len()).filter(is_stopped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_of_a_cycle_is_stopped_and_none_that_only_waits() {
        let thread =
            |tablet: u8, id| (format!("zone1-{tablet}").parse::<TabletAlias>().unwrap(), id);
        let clients = [1, 2, 3].map(|id| [thread(1, id), thread(2, id)]);
        let clients: Vec<&[Thread]> = clients.iter().map(|threads| threads.as_slice()).collect();
        let wait = |tablet, waiter, holder| {
            (thread(tablet, waiter), thread(tablet, holder), String::new())
        };
        // Connection 9 is on one shard only, or is not the gate's.
        let waits = [wait(1, 1, 2), wait(1, 2, 9), wait(1, 9, 3), wait(2, 3, 2)];
        assert_eq!(victims(&clients, waits.iter()), [1]);
        assert!(victims(&clients, waits.iter().take(3)).is_empty());
    }
}
