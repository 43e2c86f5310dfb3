//! Which tables' keys the gates enforce. A table is listed when its keys of one kind first come to span
//! shards. One whose keys did so before stays as it is, until an operator asks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::catalog::Directory;
use crate::routing::constraints::{Constraints, Kind};
use crate::routing::model::Model;
use crate::sql::ddl::Alteration;
use crate::topology::Topology;
use crate::topology::features::Feature;
use crate::topology::names::TabletType;
use crate::topology::records::{Backfill, KeyspaceRecord};

const ANNOUNCEMENT_PATIENCE: Duration = Duration::from_secs(5);

/// For a table whose rows clash across shards, since a read by the key would stop at the first of them.
pub async fn relax_unique_keys(
    topology: &Topology,
    keyspace: &str,
    table: &str,
) -> anyhow::Result<()> {
    let unlist = |record: &mut KeyspaceRecord| Ok(record.enforced_keys.unique.remove(table));
    topology.edit_keyspace(keyspace, unlist).await.map(drop)
}

/// Why the gates of this cluster cannot take keys on, whatever the shards.
pub fn obstacle_of_gates(directory: &Directory) -> Option<&'static str> {
    if !directory.topology.all_gates_know(Feature::KeysAcrossShards) {
        Some("a gate of an older release is running; upgrade it")
    } else if !directory.allows_atomic_commits.load(Ordering::Relaxed) {
        Some(
            "the config allows no atomic commit; see routing.cross_shard_transactions and routing.transaction_mode",
        )
    } else {
        None
    }
}

/// Why they cannot take on a keyspace's keys now.
pub fn obstacle(directory: &Directory, keyspace: &str) -> Option<&'static str> {
    let view = directory.view();
    let shards = &view.keyspaces.get(keyspace)?.serving(TabletType::Primary).shards;
    let is_unfit =
        shards.len() > 1 && !shards.iter().all(|shard| view.snapshot.takes_xa(&shard.id));
    obstacle_of_gates(directory)
        .or(is_unfit.then_some("a shard is not set up for atomic commits; see `shardgate doctor`"))
}

fn spans(model: &Model, kind: Kind, table: &str) -> bool {
    Constraints::of(model).is_some_and(|keys| keys.has_spanning(kind, table))
}

/// What to do about a table's keys that are left to each shard.
pub fn way_out(directory: &Directory, keyspace: &str) -> String {
    obstacle(directory, keyspace)
        .map_or(format!("run `shardgate keys enforce {keyspace}`"), String::from)
}

/// These tables, and those that refer to them.
pub fn with_children<'a>(tables: impl Iterator<Item = &'a str>, model: &Model) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for table in tables {
        let children = model.schema.iter().flat_map(|schema| schema.children(table));
        names.extend(children.map(|(name, _)| name).chain([table]).map(String::from));
    }
    names
}

/// A change of some tables, or of their entries in the VSchema.
pub struct Change<'a> {
    pub tables: &'a BTreeSet<String>,
    /// Pairs of an old and a new name, in order.
    pub renames: &'a [(&'a str, &'a str)],
    /// What an `ALTER TABLE` does.
    pub alterations: &'a [Alteration],
    pub before: &'a Model,
    /// Only its schema counts. The VSchema is the record's.
    pub after: &'a Model,
    pub may_enforce: bool,
}

impl Change<'_> {
    pub fn follow(&self, record: &mut KeyspaceRecord) {
        let after = Model { vschema: record.vschema.clone(), ..self.after.clone() };
        let earlier = record.enforced_keys.clone();
        for (table, kind) in
            self.tables.iter().flat_map(|table| Kind::ALL.map(|kind| (table, kind)))
        {
            let undo = |name, &(from, to): &(_, &str)| if to == name { from } else { name };
            let origin = self.renames.iter().rev().fold(table.as_str(), undo);
            let is_new = self.may_enforce && after.spread && !spans(self.before, kind, origin);
            let listed = record.enforced_keys.tables_mut(kind);
            match spans(&after, kind, table) && (is_new || earlier.tables(kind).contains(origin)) {
                true => listed.insert(table.clone()),
                false => listed.remove(table),
            };
        }
        let after = Model { enforced: Arc::new(record.enforced_keys.clone()), ..after };
        self.tables.iter().for_each(|table| self.follow_indexes(record, &after, table));
    }

    /// Has the entries built that the table's rows now lack.
    fn follow_indexes(&self, record: &mut KeyspaceRecord, after: &Model, table: &str) {
        let exists =
            |model: &Model| Constraints::of(model).is_some_and(|keys| keys.table(table).is_some());
        let is_renamed = self.renames.iter().any(|(_, to)| *to == table);
        let has_no_rows = !(is_renamed || (exists(self.before) && exists(after)));
        let changes = |is_unique| {
            let [old, new] = [self.before, after].map(|model| seeds(model, table, is_unique));
            let gains = !new.is_empty() && (is_renamed || !new.is_subset(&old));
            // Gates that still read by a lookup which has ended must be stopped.
            gains || (!is_unique && (new != old || self.may_rewrite_values(after, table)))
        };
        let has_lookups = after.enforced.lookup.contains(table);
        let was_declared = self.before.enforced.lookup.contains(table)
            && self.before.vschema.lookups(table) == after.vschema.lookups(table);
        let stage = match record.backfills.remove(table) {
            _ if has_lookups && (!was_declared || (changes(false) && !has_no_rows)) => {
                Backfill::New(rand::random())
            }
            Some(Backfill::New(_)) | None if has_lookups => Backfill::New(rand::random()),
            _ if changes(true) && !has_no_rows => Backfill::Due(rand::random()),
            Some(Backfill::Complete(built)) if has_lookups => {
                let wanted = seeds(after, table, false);
                Backfill::Complete(if has_no_rows { wanted } else { &wanted & &built })
            }
            Some(due @ Backfill::Due(_))
                if has_lookups || after.enforced.unique.contains(table) =>
            {
                due
            }
            _ => return,
        };
        record.backfills.insert(table.into(), stage);
    }

    /// Whether rows may have other values in a column with a lookup now.
    fn may_rewrite_values(&self, after: &Model, table: &str) -> bool {
        let columns =
            Constraints::of(after).and_then(|keys| Some(keys.looked_up(keys.table(table)?)));
        columns.iter().flatten().any(|column| {
            self.alterations.iter().any(|change| change.may_rewrite(&column.name, column.generated))
        })
    }
}

/// Takes these tables' lookups out of use, before a change that ends the making of their entries. Their
/// entries are built again if that change never comes.
pub async fn withdraw_lookups(
    directory: &Directory,
    keyspace: &str,
    is_meant: impl Fn(&str) -> bool,
) -> anyhow::Result<()> {
    let mut snapshots = directory.topology.subscribe();
    let tables = |record: &KeyspaceRecord| {
        Vec::from_iter(record.enforced_keys.lookup.iter().filter(|own| is_meant(own)).cloned())
    };
    let model = directory.model(keyspace)?;
    if !model.spread || tables(directory.topology.snapshot().keyspace(keyspace)?).is_empty() {
        return Ok(());
    }
    let stage = Backfill::New(rand::random());
    let withdraw = |record: &mut KeyspaceRecord| {
        record.backfills.extend(tables(record).into_iter().map(|table| (table, stage.clone())));
        Ok(())
    };
    directory.topology.edit_keyspace(keyspace, withdraw).await?;
    let is_unannounced = || {
        let snapshot = directory.topology.snapshot();
        snapshot.keyspace(keyspace).is_ok_and(|now| now.backfills.values().any(|own| *own == stage))
    };
    let announced = async { while is_unannounced() && snapshots.changed().await.is_ok() {} };
    // No announcement comes while a shard is down, which is when keys are relaxed.
    tokio::time::timeout(ANNOUNCEMENT_PATIENCE, announced).await.ok();
    Ok(())
}

/// Those of a table's unique indexes, or of its others.
pub fn seeds(model: &Model, table: &str, is_unique: bool) -> BTreeSet<u64> {
    let indexes = Constraints::of(model).and_then(|keys| Some(keys.indexes(keys.table(table)?)));
    indexes.iter().flatten().filter(|own| own.is_unique == is_unique).map(|own| own.seed).collect()
}

/// What a change has newly left unenforced among these tables' keys, and why.
pub fn warnings(
    directory: &Directory,
    tables: &BTreeSet<String>,
    before: &Model,
    after: &Model,
) -> Vec<String> {
    let of =
        |model, table| Constraints::of(model).map(|keys| keys.warnings(table)).unwrap_or_default();
    let mut warnings = Vec::new();
    for table in tables.iter().filter(|_| after.spread) {
        let known = of(before, table);
        let why = match Constraints::of(after).is_some_and(|keys| keys.has_unenforced(table)) {
            true => format!("; {}", way_out(directory, &after.name)),
            false => String::new(),
        };
        let new = of(after, table).into_iter().filter(|warning| !known.contains(warning));
        warnings.extend(new.map(|warning| warning + &why));
    }
    warnings
}

/// Lists every table whose keys will span shards, for a keyspace that has one shard so far. MySQL has
/// enforced those until now, so they need no check.
pub fn take_over(record: &mut KeyspaceRecord, model: &Model) {
    for kind in Kind::ALL {
        let spanning = model.vschema.tables.keys().filter(|table| spans(model, kind, table));
        record.enforced_keys.tables_mut(kind).extend(spanning.cloned());
    }
}
