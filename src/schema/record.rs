//! Keeps the VSchema and the id counters true after DDL.

use std::sync::Arc;

use super::enforcement;
use super::objects::{named_by, renamed_columns};
use crate::catalog::ids::Ids;
use crate::catalog::{Directory, Keyspace};
use crate::health::shard::Shard;
use crate::routing::key::KeyColumn;
use crate::routing::model::Model;
use crate::routing::vschema::VSchema;
use crate::sql::ddl::Ddl;
use crate::topology::records::KeyspaceRecord;

/// DDL that has run on a keyspace's shards, and that the view shows.
pub struct AppliedDdl<'a> {
    pub keyspace: &'a Keyspace,
    pub ddl: &'a Ddl,
    /// The keyspace as it was before.
    pub before: &'a Model,
    /// If some shards lack it: one that has it.
    pub only_on: Option<&'a Shard>,
    /// Whether the rows will be checked against any key that it adds. If not, each shard alone keeps that.
    pub checks_keys: bool,
}

/// Returns warnings for what the DDL has newly made unenforceable.
pub async fn record(
    directory: &Directory,
    ids: &Ids,
    applied: AppliedDdl<'_>,
) -> anyhow::Result<Vec<String>> {
    let AppliedDdl { ddl, before, .. } = applied;
    let keyspace = &applied.keyspace.name;
    let mut after = directory.model(keyspace)?;
    // The view shows one shard's schema, which may be one that lacks the new table.
    if let (Some(shard), Ddl::CreateTable(_)) = (applied.only_on, ddl) {
        let names = named_by(ddl, before);
        let schema = directory.describe(keyspace, shard, &after.vschema, &names).await?;
        after.schema = Some(Arc::new(schema));
    }
    let ddl = &after.respell(ddl);
    let tied =
        enforcement::with_children(named_by(ddl, before).tables.iter().map(String::as_str), &after);
    let may_enforce = applied.checks_keys && enforcement::obstacle(directory, keyspace).is_none();
    let change = enforcement::Change {
        tables: &tied,
        renames: &ddl.renames(),
        alterations: if let Ddl::AlterTable(_, changes) = ddl { changes } else { &[] },
        before,
        after: &after,
        may_enforce,
    };
    let follow = |record: &mut KeyspaceRecord| {
        let retired = follow_ddl(record, ddl, before, &after);
        change.follow(record);
        Ok(retired)
    };
    let retired = directory.topology.edit_keyspace(keyspace, follow).await?;
    for counter in retired {
        ids.retire(keyspace, counter).await?;
    }
    directory.follow_topology();
    for object in ddl.objects() {
        directory.load_weights_of(keyspace, &object.name).await?;
    }
    let snapshot = directory.topology.snapshot();
    let after = directory.model(keyspace)?;
    let mut warnings = Vec::new();
    for table in ddl.objects().into_iter().map(|object| &object.name) {
        if let Some(counter) = snapshot.keyspace(keyspace)?.counters.get(table) {
            ids.resurvey(keyspace, *counter).await;
        }
        let known = before.warning(table);
        warnings
            .extend(after.warning(table).filter(|own| after.spread && known.as_ref() != Some(own)));
        let found = after.schema.as_ref().and_then(|schema| schema.named_table(table));
        warnings.extend(found.and_then(|(name, table)| after.distribution(name, table).err()));
    }
    warnings.extend(enforcement::warnings(directory, &tied, before, &after));
    Ok(warnings)
}

/// Brings the record in line with DDL that has run. Returns the counters that are now unused.
fn follow_ddl(record: &mut KeyspaceRecord, ddl: &Ddl, before: &Model, after: &Model) -> Vec<u64> {
    let mut retired = Vec::new();
    let existed =
        |name: &str| before.schema.as_ref().is_some_and(|schema| schema.table(name).is_some());
    match ddl {
        // A table that was there before may have rows anywhere, so it gets no entry unasked.
        Ddl::CreateTable(create) if !existed(&create.table.name) => {
            let like = create.like.as_ref().map(|like| like.name.as_str());
            add_entry(record, &create.table.name, (like, create.entry.as_deref()), after)
        }
        Ddl::DropTables { tables, .. } => {
            for table in tables {
                retired.extend(record.counters.remove(&table.name));
                if record.automatic_tables.remove(&table.name) {
                    Arc::make_mut(&mut record.vschema).tables.remove(&table.name);
                }
            }
        }
        Ddl::AlterTable(table, changes) => {
            let renames = renamed_columns(changes);
            if !renames.is_empty() {
                Arc::make_mut(&mut record.vschema).rename_columns(&table.name, &renames);
            }
        }
        _ => {}
    }
    for (from, to) in ddl.renames().into_iter().filter(|(from, to)| from != to) {
        Arc::make_mut(&mut record.vschema).rename_table(from, to);
        if record.automatic_tables.remove(from) {
            record.automatic_tables.insert(to.into());
        }
        retired.extend(
            record
                .counters
                .remove(from)
                .and_then(|counter| record.counters.insert(to.into(), counter)),
        );
    }
    retired
}

/// Shards a new table as its dump says, or like the one that it copies, or else by its primary key.
/// Without one that can place rows it stays whole.
pub fn add_entry(
    record: &mut KeyspaceRecord,
    table: &str,
    (like, dumped): (Option<&str>, Option<&str>),
    after: &Model,
) {
    let found = after.schema.as_ref().and_then(|schema| schema.named_table(table));
    let Some((name, table)) = found.filter(|(name, _)| !record.vschema.tables.contains_key(*name))
    else {
        return;
    };
    let vschema = Arc::make_mut(&mut record.vschema);
    let like = like.and_then(|like| vschema.tables.get(like));
    let dumped = dumped.and_then(|json| VSchema::import_table(json, name).ok());
    let key = table.first_primary_column().filter(|key| key.can_place_rows());
    match (dumped, like.cloned(), key.filter(|_| record.new_tables.are_sharded())) {
        (Some(dumped), ..) => vschema.copy_table(name, &dumped),
        (_, Some(spec), _) => drop(vschema.tables.insert(name.into(), spec)),
        (.., Some(key)) => vschema.add_table(name, &key.name, KeyColumn::default_vindex(&key.kind)),
        _ => vschema.add_whole_table(name),
    }
    record.automatic_tables.insert(name.into());
}
