//! What each client of this gate is doing: the process list.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::Gate;
use super::deadlock::{Thread, Wait};
use super::handle::SHOWN_BYTES;
use crate::sql::lexer::Dialect;
use crate::sql::redact::write_shape;
use crate::sql::split::Lexed;

/// The servers are asked about the locks of statements that have run for so long, and no more often than that.
const PATIENCE: Duration = Duration::from_millis(250);
/// How many of those that are in a statement's way are named.
const HOLDERS: usize = 3;

/// What `/api/processes` gives. Fields may be added, never renamed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Process {
    /// As `KILL` takes it.
    pub id: u32,
    pub user: String,
    pub host: SocketAddr,
    pub database: Option<String>,
    pub is_running: bool,
    pub in_transaction: bool,
    /// Since its request began, or its last one ended.
    pub seconds: f64,
    /// Where its statement runs now.
    pub shards: BTreeSet<String>,
    pub waits_for: Option<String>,
    pub sql: Option<String>,
    #[serde(skip)]
    dialect: Dialect,
    #[serde(skip)]
    threads: Vec<Thread>,
}

impl Process {
    pub fn command(&self) -> &'static str {
        if self.is_running { "Query" } else { "Sleep" }
    }

    pub fn state(&self) -> String {
        let shards = Vec::from_iter(self.shards.iter().map(String::as_str)).join(", ");
        match &self.waits_for {
            Some(what) => format!("waiting for {what}"),
            None if !shards.is_empty() => format!("running on {shards}"),
            None if self.is_running => "running in the gate".into(),
            None if self.in_transaction => "idle in a transaction".into(),
            None => String::new(),
        }
    }
}

/// The last reading of who waits for whom.
#[derive(Default)]
pub struct LockWaits {
    read_at: Option<Instant>,
    waits: Vec<Wait>,
}

/// Whose clients are listed.
#[derive(Clone, Copy)]
pub enum Viewer<'a> {
    Account(&'a str),
    /// It sees all of them, and no literals.
    Operator,
}

fn shown(sql: &[u8], dialect: Dialect, viewer: Viewer<'_>) -> Option<String> {
    let mut shape = Vec::new();
    if let Viewer::Operator = viewer {
        write_shape(&Lexed::whole(sql, dialect).ok()?.text(), SHOWN_BYTES, &mut shape);
    }
    let sql = if let Viewer::Operator = viewer { &shape } else { sql };
    (!sql.is_empty()).then(|| String::from_utf8_lossy(sql).trim().into())
}

impl Gate {
    /// The age of the oldest request under way.
    pub fn longest_request(&self) -> Duration {
        let mut longest = Duration::ZERO;
        self.registry.for_each(|_, activity| {
            longest = longest.max(activity.busy_since.map_or(longest, |since| since.elapsed()));
        });
        longest
    }

    /// In the order of their ids.
    pub async fn processes(&self, viewer: Viewer<'_>) -> Vec<Process> {
        let (mut listed, mut owners, mut tablets) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
        self.registry.for_each(|handle, activity| {
            let running = activity.running.iter().map(|own| (&own.pool, own.thread_id));
            let all = running
                .clone()
                .chain(activity.holding.iter().map(|(pool, thread)| (pool, *thread)));
            owners.extend(all.map(|(pool, thread)| ((pool.alias.clone(), thread), handle.id)));
            if matches!(viewer, Viewer::Account(user) if user != activity.user) {
                return;
            }
            let age = activity
                .busy_since
                .or(activity.idle.map(|idle| idle.since))
                .map(|since| since.elapsed());
            let slow = running.clone().filter(|_| age > Some(PATIENCE));
            tablets.extend(slow.clone().map(|(pool, _)| (pool.alias.clone(), pool.clone())));
            let process = Process {
                id: handle.id,
                user: activity.user.clone(),
                host: handle.peer,
                database: activity.database.clone(),
                is_running: activity.busy_since.is_some(),
                in_transaction: activity.in_transaction,
                seconds: age.unwrap_or_default().as_millis() as f64 / 1000.0,
                shards: running.map(|(pool, _)| pool.shard.clone()).collect(),
                waits_for: (activity.waits_for.clone()).or_else(|| {
                    (activity.is_in_batch && activity.busy_since.is_some())
                        .then(|| "a batch of reads".into())
                }),
                sql: None,
                dialect: activity.dialect,
                threads: slow.map(|(pool, thread)| (pool.alias.clone(), thread)).collect(),
            };
            listed.push((process, activity.sql.clone()));
        });
        let mut known = self.lock_waits.lock().await;
        if !tablets.is_empty() && known.read_at.is_none_or(|moment| moment.elapsed() > PATIENCE) {
            let readings = tablets
                .values()
                .map(|pool| self.read_waits(None, pool.alias.clone(), pool.address.clone()));
            known.waits = join_all(readings)
                .await
                .into_iter()
                .flatten()
                .flat_map(|(_, waits)| waits)
                .collect();
            known.waits.sort();
            known.read_at = Some(Instant::now());
        }
        let lock_of = |thread: &Thread| {
            let waits = &known.waits[known.waits.partition_point(|(waiter, ..)| waiter < thread)..];
            let name = |(_, holder, _): &Wait| match owners.get(holder) {
                Some(id) => format!("client {id}"),
                None => format!("MySQL's connection {}", holder.1),
            };
            let holders = BTreeSet::from_iter(
                waits.iter().take_while(|(waiter, ..)| waiter == thread).take(HOLDERS).map(name),
            );
            let pool = tablets.get(&thread.0).filter(|_| !holders.is_empty())?;
            Some(format!("a lock on {pool}, held by {}", Vec::from_iter(holders).join(" and ")))
        };
        listed.sort_by_key(|(process, _)| process.id);
        let complete = |(own, sql): (Process, Vec<u8>)| Process {
            waits_for: own.waits_for.clone().or_else(|| own.threads.iter().find_map(lock_of)),
            sql: shown(&sql, own.dialect, viewer),
            ..own
        };
        listed.into_iter().map(complete).collect()
    }
}
