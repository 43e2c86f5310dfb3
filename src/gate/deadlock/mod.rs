//! Ends deadlocks that span shards, which no single MySQL can see. It joins the tablets' waits for
//! row locks and metadata locks by the connections that each client holds, and acts only on a cycle
//! that two readings show.

mod cycles;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use self::cycles::victims;
pub(super) use self::cycles::{Thread, Wait};
use super::Gate;
use super::handle::{ClientHandle, KillReason};
use crate::backend::admin::Admin;
use crate::topology::names::{Address, TabletAlias};

const INTERVAL: Duration = Duration::from_millis(250);
const DEADLINE: Duration = Duration::from_secs(1);

/// A client that is running a statement and has several connections.
struct Suspect {
    handle: Arc<ClientHandle>,
    since: Instant,
    threads: Vec<Thread>,
}

impl Gate {
    pub async fn end_deadlocks(self: Arc<Self>) {
        let mut earlier = BTreeSet::new();
        let mut connections = BTreeMap::new();
        loop {
            tokio::time::sleep(INTERVAL).await;
            let (suspects, mut tablets) = self.suspects();
            // A cycle through one such client lies within one server, which ends it itself.
            if suspects.len() < 2 {
                tablets.clear();
            }
            let readings = tablets.into_iter().map(|(alias, address)| {
                self.read_waits(connections.remove(&alias), alias, address)
            });
            let (open, waits): (Vec<_>, Vec<_>) =
                join_all(readings).await.into_iter().flatten().unzip();
            let waits: BTreeSet<Wait> = waits.into_iter().flatten().collect();
            let threads: Vec<&[Thread]> =
                suspects.iter().map(|suspect| suspect.threads.as_slice()).collect();
            for number in victims(&threads, waits.intersection(&earlier)) {
                let Suspect { handle, since, .. } = &suspects[number];
                let killing = handle.clone().kill_request(*since, KillReason::Deadlocked);
                tokio::spawn(killing);
                metrics::counter!("shardgate_deadlocks_total").increment(1);
            }
            earlier = waits;
            connections = open.into_iter().collect();
        }
    }

    /// The newest statement first, and the tablets where they run. DDL is none of them: it holds
    /// nothing on one shard while it waits on another, and stopping it would leave shards different.
    fn suspects(&self) -> (Vec<Suspect>, BTreeMap<TabletAlias, Address>) {
        let mut suspects = Vec::new();
        let mut tablets = BTreeMap::new();
        self.registry.for_each(|handle, activity| {
            let spans_shards = !activity.running.is_empty()
                && activity.running.len() + activity.holding.len() > 1
                && !activity.runs_ddl
                && !activity.is_killed();
            let Some(since) = activity.busy_since else { return };
            if !spans_shards || since.elapsed() < INTERVAL / 2 {
                return;
            }
            let running = activity.running.iter().map(|own| (&own.pool, own.thread_id));
            tablets.extend(
                running.clone().map(|(pool, _)| (pool.alias.clone(), pool.address.clone())),
            );
            let all = running.chain(activity.holding.iter().map(|(pool, thread)| (pool, *thread)));
            let threads = all.map(|(pool, thread)| (pool.alias.clone(), thread)).collect();
            suspects.push(Suspect { handle: handle.clone(), since, threads });
        });
        suspects.sort_by_key(|suspect| std::cmp::Reverse(suspect.since));
        (suspects, tablets)
    }

    /// `None` if the tablet cannot be asked; its own lock timeouts then end its deadlocks.
    pub(super) async fn read_waits(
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
        let found = waits::read(&mut admin).await.ok()?;
        // The protocol gives only the low half of a connection's id.
        let thread = |id: u64| (alias.clone(), id as u32);
        let waits =
            found.into_iter().map(|(waiter, holder, lock)| (thread(waiter), thread(holder), lock));
        let waits = waits.collect();
        Some(((alias, admin), waits))
    }
}
