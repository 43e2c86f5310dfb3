//! Keeps the entries of each keyspace's lookup indexes complete, and few.
//!
//! Once every gate makes entries for its writes, and the writes from before have ended, one pass over
//! the rows adds the rest. A pass over all indexes sweeps too: it marks the entries first, every write
//! of one takes its mark off, and those that keep it are deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep, timeout};

use super::commands::LAYOUT;
use super::{Controller, INTERVAL};
use crate::catalog::Keyspace;
use crate::health::news;
use crate::routing::constraints::Constraints;
use crate::routing::lookup::Index;
use crate::routing::model::Model;
use crate::schema::backfill::{Backfiller, Job};
use crate::schema::enforcement::seeds;
use crate::schema::meter::{Meter, estimate_rows};
use crate::task::FailureLog;
use crate::topology::names::TabletType;
use crate::topology::records::{Backfill, KeyspaceRecord};
use crate::vstream::journal::{Journal, SIDECAR};
use crate::workflow::sidecar;

/// How often the entries are counted. They are swept when there are twice as many as the rows need, and
/// so many more.
const COUNT_INTERVAL: Duration = Duration::from_secs(600);
const SPARE_ENTRIES: u64 = 100_000;
/// A sweep is left out if a transaction that may need old entries lasts longer.
const READERS_PATIENCE: Duration = Duration::from_secs(60);

/// What one term has done for a keyspace.
struct Done {
    counted: Instant,
    /// The flows whose targets have got their entries.
    flows: BTreeSet<String>,
}

fn indexes(model: &Model, table: &str) -> Vec<Index> {
    Constraints::of(model)
        .and_then(|keys| Some(keys.indexes(keys.table(table)?)))
        .unwrap_or_default()
}

fn indexed_tables(model: &Model) -> impl Iterator<Item = &String> {
    model.enforced.unique.union(&model.enforced.lookup)
}

/// The tables whose entries are not complete. DDL past the gate shows by a seed that is not known.
pub fn due(record: &KeyspaceRecord, model: &Model) -> BTreeMap<String, Backfill> {
    let mut due = record.backfills.clone();
    due.retain(|_, stage| !matches!(stage, Backfill::Complete(_)));
    for table in &record.enforced_keys.lookup {
        match record.backfills.get(table) {
            Some(Backfill::Complete(built)) if seeds(model, table, false).is_subset(built) => {}
            Some(Backfill::Complete(_)) | None => drop(due.insert(table.clone(), Backfill::New(0))),
            Some(_) => {}
        }
    }
    due
}

impl Controller {
    /// Runs for as long as the keyspace exists.
    pub(super) async fn keep_entries(self: Arc<Self>, keyspace: String) {
        let (mut changes, mut failures) = (self.term.subscribe(), FailureLog::default());
        let mut done = Done { counted: Instant::now(), flows: BTreeSet::new() };
        loop {
            let outcome = self.see_to_entries(&keyspace, &mut done).await;
            match &outcome {
                Ok(()) => drop(self.entry_failures.remove(&keyspace)),
                Err(error) => {
                    drop(self.entry_failures.insert(keyspace.clone(), format!("{error:#}")))
                }
            }
            if failures.check("build the entries of lookups", outcome).is_none() {
                sleep(INTERVAL).await;
            }
            timeout(INTERVAL, changes.changed()).await.ok();
        }
    }

    async fn see_to_entries(&self, name: &str, done: &mut Done) -> Result<()> {
        self.directory.follow_topology();
        let view = self.directory.view();
        let (Some(keyspace), Some(model)) = (view.keyspaces.get(name), view.catalog.get(name))
        else {
            return Ok(());
        };
        let (record, shards) = (&keyspace.record, &keyspace.serving(TabletType::Primary).shards);
        if indexed_tables(model).next().is_none()
            || model.schema.is_none()
            || !record.cutovers.is_empty()
            || view
                .snapshot
                .table_workflows()
                .any(|(_, own, work)| own.holds_tables() && work.involves(name))
        {
            return Ok(());
        }
        let due = if shards.len() > 1 { due(record, model) } else { BTreeMap::new() };
        if due.values().any(|stage| matches!(stage, Backfill::New(_))) {
            return self.announce_lookups(keyspace, &due).await;
        }
        let work = async {
            if !due.is_empty() {
                return self.build_entries(keyspace, &due).await;
            } else if shards.len() > 1 && done.counted.elapsed() > COUNT_INTERVAL {
                done.counted = Instant::now();
                self.count_entries(keyspace, model).await?;
            }
            self.fill_targets(keyspace, model, &mut done.flows).await
        };
        let mut changes = self.term.subscribe();
        let switched = async {
            let is_same = || {
                self.term.snapshot().keyspace(name).is_ok_and(|now| now.switches == record.switches)
            };
            while is_same() && changes.changed().await.is_ok() {}
        };
        tokio::select! { outcome = work => outcome, () = switched => Ok(()) }
    }

    /// Returns when no gate can write these tables without entries. One that is cut off from the store
    /// hears from the primaries that it has missed something, and stops writing.
    async fn announce_lookups(
        &self,
        keyspace: &Keyspace,
        due: &BTreeMap<String, Backfill>,
    ) -> Result<()> {
        let (name, context) = (&*keyspace.name, self.workflow_context(&keyspace.name));
        // An attempt that is bound to fail would change the record for nothing.
        for shard in &keyspace.serving(TabletType::Primary).shards {
            self.directory.primary(shard).await?;
        }
        let layout = self.term.lock(LAYOUT).await?;
        let count = |record: &mut KeyspaceRecord| Ok(record.count_announcement());
        let id = self.term.edit_keyspace(name, count).await?;
        self.directory.follow_topology();
        let notice = Journal::notice(name, id, "");
        let view = self.directory.view();
        for shard in &view
            .keyspaces
            .get(name)
            .context("the keyspace is gone")?
            .serving(TabletType::Primary)
            .shards
        {
            // The gate's own account passes the fence, so no reparent may run meanwhile.
            let _still = self.lock_shard(&shard.id).await;
            let server = &mut context.fenced_connection(&shard.id.shard, "notice").await?;
            sidecar::create(server, &context).await?;
            sidecar::add_to_journal(server, name, &notice).await?;
        }
        drop(layout);
        sleep(news::MAX_AGE).await;
        let advance = |record: &mut KeyspaceRecord| {
            for table in due.keys().filter(|table| record.enforced_keys.lookup.contains(*table)) {
                if record.backfills.get(table) == keyspace.record.backfills.get(table) {
                    record.backfills.insert(table.clone(), Backfill::Due(rand::random()));
                }
            }
            Ok(())
        };
        self.term.edit_keyspace(name, advance).await
    }

    async fn build_entries(
        &self,
        keyspace: &Keyspace,
        due: &BTreeMap<String, Backfill>,
    ) -> Result<()> {
        let name = &*keyspace.name;
        self.directory
            .refresh_objects(name, &Vec::from_iter(due.keys().map(String::as_str)))
            .await?;
        let model = &self.directory.model(name)?;
        let shards = keyspace.serving(TabletType::Primary).shards.clone();
        let mut backfiller = Backfiller::new(&self.directory, shards)?;
        let sweep = indexed_tables(model)
            .all(|table| due.contains_key(table))
            .then(|| rand::random::<u32>() | 1);
        let needs_all = !model.enforced.lookup.is_empty();
        if let Some(sweep) = sweep {
            backfiller.mark(sweep).await?;
        }
        if needs_all {
            backfiller.outlast_transactions(false).await?;
        }
        let mut built = Vec::new();
        for (table, stage) in due {
            let indexes = indexes(model, table);
            let rows = estimate_rows(&self.directory, keyspace, (name, table)).await?;
            let meter =
                self.meters.start(name, table, "building entries", rows * indexes.len() as u64);
            for index in &indexes {
                let job = Job::Fill { keeps_fresh: sweep.is_some() };
                backfiller
                    .pass(index, job, &meter)
                    .await
                    .with_context(|| format!("table `{table}`"))?;
            }
            built.push((table, stage));
            // Small tables share one write of the record.
            if meter.rows() < SPARE_ENTRIES && due.keys().next_back() != Some(table) {
                continue;
            }
            let complete = |record: &mut KeyspaceRecord| {
                for &(table, stage) in &built {
                    if record.backfills.get(table) == Some(stage)
                        && record.backfills.remove(table).is_some()
                        && record.enforced_keys.lookup.contains(table)
                    {
                        record
                            .backfills
                            .insert(table.clone(), Backfill::Complete(seeds(model, table, false)));
                    }
                }
                Ok(())
            };
            self.term.edit_keyspace(name, complete).await?;
            built.clear();
        }
        let Some(sweep) = sweep else { return Ok(()) };
        // An old snapshot may still show a row that the pass has not seen.
        match timeout(READERS_PATIENCE, async {
            if needs_all { backfiller.outlast_transactions(true).await } else { Ok(()) }
        })
        .await
        {
            Ok(ended) => ended?,
            Err(_) => return Ok(()),
        }
        // A table that was made meanwhile has got marks, but no pass.
        let is_filled = |(table, stage): (&String, &Backfill)| match stage {
            Backfill::Complete(built) => built.is_subset(&seeds(model, table, false)),
            _ => false,
        };
        if self.term.snapshot().keyspace(name)?.backfills.iter().all(is_filled) {
            backfiller.sweep(sweep).await?;
        }
        Ok(())
    }

    async fn count_entries(&self, keyspace: &Keyspace, model: &Model) -> Result<()> {
        let entries =
            estimate_rows(&self.directory, keyspace, (SIDECAR, crate::backend::entries::NAME))
                .await?;
        let mut allowed = SPARE_ENTRIES;
        for table in indexed_tables(model) {
            if entries <= allowed {
                return Ok(());
            }
            let rows = estimate_rows(&self.directory, keyspace, (&model.name, table)).await?;
            allowed += 2 * rows * indexes(model, table).len() as u64;
        }
        if entries > allowed {
            let built = |table: &String| (table.clone(), Backfill::Due(0));
            self.build_entries(keyspace, &indexed_tables(model).map(built).collect()).await?;
        }
        Ok(())
    }

    /// Gives a reshard's targets the entries of unique keys once they have the rows, so that reads find
    /// them from the switch on.
    async fn fill_targets(
        &self,
        keyspace: &Keyspace,
        model: &Model,
        filled: &mut BTreeSet<String>,
    ) -> Result<()> {
        let record = &keyspace.record;
        for workflow in record.workflows.values().filter(|own| {
            own.tables.is_none() && !record.is_switched(own) && own.last_switch.is_none()
        }) {
            let has_copied =
                self.runners.get(&workflow.id).is_some_and(|runner| runner.has_copied());
            if !has_copied || filled.contains(&workflow.flow()) {
                continue;
            }
            let is_wanted = |shard| {
                workflow.targets.contains(shard)
                    || (record.serves(shard, TabletType::Primary)
                        && !workflow.sources.contains(shard))
            };
            let shards = Vec::from_iter(
                keyspace.shards.iter().filter(|(name, _)| is_wanted(name)).map(|own| own.1.clone()),
            );
            let model = &Model { spread: shards.len() > 1, ..model.clone() };
            let mut backfiller = Backfiller::new(&self.directory, shards)?;
            for index in indexed_tables(model)
                .flat_map(|table| indexes(model, table))
                .filter(|own| own.is_unique)
                .collect::<Vec<_>>()
            {
                backfiller
                    .pass(&index, Job::Fill { keeps_fresh: false }, &Meter::default())
                    .await?;
            }
            filled.insert(workflow.flow());
        }
        Ok(())
    }

    /// For each index of a table that should have all entries: how many rows were checked, and how many
    /// of those lack theirs.
    pub(super) async fn check_entries(
        &self,
        keyspace: &str,
        table: &str,
        rows: u64,
    ) -> Result<Vec<(Index, u64, u64)>> {
        let view = self.directory.view();
        let (model, mut counts) = (self.directory.model(keyspace)?, Vec::new());
        let keyspace = view.keyspaces.get(keyspace).context("the keyspace is gone")?;
        let shards = &keyspace.serving(TabletType::Primary).shards;
        let is_building = matches!(
            keyspace.record.backfills.get(table),
            Some(Backfill::New(_) | Backfill::Due(_))
        );
        for index in indexes(&model, table).into_iter().filter(|_| shards.len() > 1 && !is_building)
        {
            if index.is_unique || keyspace.record.has_all_entries(&index) {
                let (mut backfiller, meter) =
                    (Backfiller::new(&self.directory, shards.clone())?, Meter::default());
                let missing = backfiller.pass(&index, Job::Check { rows }, &meter).await?;
                counts.push((index, meter.rows(), missing));
            }
        }
        Ok(counts)
    }
}
