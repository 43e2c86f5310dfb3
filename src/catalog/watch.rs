//! Notices changes of a schema that did not pass through this gate: it polls the server's counters
//! of DDL, and sweeps the whole schema when they move. No sweep holds up a reading by name, or
//! replaces what one has found since the sweep began.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::Directory;
use super::ddl_counters::DdlCounters;
use super::refresh::{Connection, Reader};
use super::schema::{Reading, ServerDefaults, read_defaults};
use crate::backend::admin::Admin;
use crate::routing::schema::ObjectNames;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How often a schema is swept in any case, for what no counter shows, such as a new grant.
const SAFETY_INTERVAL: Duration = Duration::from_secs(300);
/// Sweeps begin at least so many times their duration apart, so that they never load a server much.
const SWEEP_SPACING: u32 = 20;

#[derive(Default)]
pub(super) struct Watcher {
    connection: Option<(Connection, DdlCounters)>,
    polled: Option<Instant>,
    /// When the last sweep began, and how long it took.
    swept: Option<(Instant, Duration)>,
    /// The generation of the last model whose shard keys all had their weights.
    weighed: u64,
}

impl Watcher {
    fn is_due(&self) -> bool {
        self.polled.is_none_or(|polled| polled.elapsed() > POLL_INTERVAL)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sweep {
    IfDue,
    Now,
}

impl Directory {
    /// Gives the first probes and the first reading of each schema a moment, so that a gate does
    /// not greet its first clients with errors.
    pub async fn warm_up(&self) {
        let view = self.view();
        let warm = view.keyspaces.values().map(|keyspace| async move {
            while !keyspace.shards.values().all(|shard| shard.is_probed()) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            let reader = self.reader(&keyspace.name);
            self.watch(&keyspace.name, &mut *reader.watcher.lock().await).await;
        });
        drop(tokio::time::timeout(Duration::from_secs(5), join_all(warm)).await);
    }

    /// Keeps the view current.
    pub async fn follow(self: Arc<Self>) {
        let mut topology = self.topology.subscribe();
        let follow_topology = async {
            while topology.changed().await.is_ok() {
                self.follow_topology();
            }
        };
        let follow_schemas = async {
            let mut changes = self.topology.changes();
            let mut tasks = JoinSet::new();
            loop {
                tokio::time::timeout(crate::health::PROBE_INTERVAL, changes.changed()).await.ok();
                while tasks.try_join_next().is_some() {}
                for keyspace in self.view().keyspaces.keys() {
                    self.spawn_due_work(keyspace, &mut tasks);
                }
            }
        };
        tokio::join!(follow_topology, follow_schemas, self.keep_holds());
    }

    /// Each task holds the lock on its state, so a keyspace never has two of one kind.
    fn spawn_due_work(self: &Arc<Self>, keyspace: &Arc<str>, tasks: &mut JoinSet<()>) {
        let reader = self.reader(keyspace);
        if let Ok(mut watcher) = reader.watcher.clone().try_lock_owned()
            && watcher.is_due()
        {
            let directory = self.clone();
            let keyspace = keyspace.clone();
            tasks.spawn(async move { directory.watch(&keyspace, &mut watcher).await });
        }
        if let Ok(mut seen) = reader.notices.clone().try_lock_owned()
            && self.has_new_notices(keyspace, &seen)
        {
            let directory = self.clone();
            let keyspace = keyspace.clone();
            tasks.spawn(async move {
                log_failure(&keyspace, directory.follow_notices(&keyspace, &mut seen).await);
            });
        }
    }

    async fn watch(&self, keyspace: &str, watcher: &mut Watcher) {
        log_failure(keyspace, self.poll(keyspace, watcher, Sweep::IfDue).await);
    }

    /// Makes the view show the keyspace's whole schema as it is now. Callers that wait share one sweep.
    pub async fn refresh(&self, keyspace: &str) -> Result<()> {
        let asked = Instant::now();
        let reader = self.reader(keyspace);
        let mut watcher = reader.watcher.lock().await;
        if watcher.swept.is_some_and(|(began, _)| began > asked) {
            return Ok(());
        }
        self.poll(keyspace, &mut watcher, Sweep::Now).await
    }

    async fn poll(&self, keyspace: &str, watcher: &mut Watcher, sweep: Sweep) -> Result<()> {
        let began = Instant::now();
        let reader = self.reader(keyspace);
        // A new connection has new counters, which call for a sweep. So does any failure here.
        let (kept, counters) = watcher.connection.take().unzip();
        let mut connection = self.schema_connection(keyspace, kept).await?;
        let mut counters = counters.filter(|_| connection.is_reused).unwrap_or_default();
        let cannot_read = connection.cannot_read(keyspace);
        let admin = &mut connection.admin;
        let followed = reader.own_ddl.lock().begin_poll();
        let work = async {
            let has_changed = counters.poll(admin, followed).await?;
            let needs_sweep = reader.needs_sweep.fetch_or(has_changed, Ordering::Relaxed);
            let defaults = read_defaults(admin).await?;
            let needs_sweep = needs_sweep || has_changed || self.lacks_weights(keyspace, watcher);
            let is_due = watcher.swept.is_none_or(|(began, took)| {
                began.elapsed() > took * SWEEP_SPACING
                    && (needs_sweep || began.elapsed() > SAFETY_INTERVAL)
            });
            if sweep == Sweep::IfDue && !is_due {
                self.publish_defaults(keyspace, &reader, defaults).await;
                return Ok(());
            }
            let began = Instant::now();
            self.sweep(keyspace, &reader, admin, defaults).await?;
            watcher.swept = Some((began, began.elapsed()));
            counters.discount_session(admin).await
        };
        let outcome = work.await;
        reader.own_ddl.lock().end_poll();
        outcome.context(cannot_read)?;
        watcher.connection = Some((connection, counters));
        watcher.polled = Some(began);
        Ok(())
    }

    /// Whether another gate's change of the VSchema has made a shard key of a new collation.
    fn lacks_weights(&self, keyspace: &str, watcher: &mut Watcher) -> bool {
        let Ok(model) = self.model(keyspace) else { return false };
        let lacks = model.generation != watcher.weighed
            && model.vschema.tables.keys().any(|table| model.lacks_weights(table));
        if !lacks {
            watcher.weighed = model.generation;
        }
        lacks
    }

    async fn sweep(
        &self,
        keyspace: &str,
        reader: &Reader,
        admin: &mut Admin,
        defaults: ServerDefaults,
    ) -> Result<()> {
        reader.named.lock().await.since_sweep = ObjectNames::default();
        reader.needs_sweep.store(false, Ordering::Relaxed);
        let known = self.known(keyspace).map(|(schema, _)| schema).unwrap_or_default();
        let vschema = self.model(keyspace)?.vschema;
        let mut reading = Reading::new(admin, keyspace, &vschema, &known, &defaults);
        reading.read_all().await?;
        let Reading { mut found, is_complete, .. } = reading;
        reader.needs_sweep.fetch_or(!is_complete, Ordering::Relaxed);

        let named = reader.named.lock().await;
        let Some((current, old_defaults)) = self.known(keyspace) else {
            self.publish(keyspace, Arc::new(found), defaults);
            return Ok(());
        };
        found.take_over(&current, &named.since_sweep);
        if found != *current {
            self.publish(keyspace, Arc::new(found), defaults);
        } else if defaults != old_defaults {
            self.publish(keyspace, current, defaults);
        }
        Ok(())
    }

    async fn publish_defaults(&self, keyspace: &str, reader: &Reader, defaults: ServerDefaults) {
        if self.known(keyspace).is_some_and(|(_, known)| known != defaults) {
            let _named = reader.named.lock().await;
            if let Some((schema, _)) = self.known(keyspace) {
                self.publish(keyspace, schema, defaults);
            }
        }
    }
}

fn log_failure(keyspace: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::debug!(keyspace, error = format!("{error:#}"), "cannot read the schema");
    }
}
