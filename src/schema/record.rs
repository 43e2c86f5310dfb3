//! Keeps the VSchema and the id counters true after DDL.

use crate::catalog::ids::Ids;
use crate::catalog::{Directory, Keyspace};
use crate::routing::key::ShardKey;
use crate::routing::model::Model;
use crate::sql::ddl::{Alteration, Ddl};
use crate::sql::text::Text;
use crate::topology::records::KeyspaceRecord;

/// DDL that has run on a keyspace's shards.
pub struct AppliedDdl<'a> {
    pub keyspace: &'a Keyspace,
    pub text: &'a Text<'a>,
    pub ddl: &'a Ddl,
    /// The keyspace as it was before.
    pub before: &'a Model,
}

/// The tables whose VSchema entries this DDL makes, removes or moves.
pub fn entries_changed_by(ddl: &Ddl) -> Vec<&str> {
    match ddl {
        Ddl::CreateTable(create) => vec![&create.table.name],
        Ddl::DropTables { tables, .. } => tables.iter().map(|table| table.name.as_str()).collect(),
        _ => ddl.renames().into_iter().flat_map(<[&str; 2]>::from).collect(),
    }
}

/// Returns warnings for what the DDL has newly made unenforceable.
pub async fn record(
    directory: &Directory,
    ids: &Ids,
    applied: AppliedDdl<'_>,
) -> anyhow::Result<Vec<String>> {
    let AppliedDdl { text, ddl, before, .. } = applied;
    let keyspace = &applied.keyspace.name;
    directory.refresh(keyspace).await?;
    let after = directory.model(keyspace)?;
    let ddl = &after.respell(ddl);
    let retired = directory
        .topology
        .edit_keyspace(keyspace, |record| Ok(follow_ddl(record, ddl, before, &after)))
        .await?;
    for counter in retired {
        ids.retire(keyspace, counter).await?;
    }
    directory.refresh(keyspace).await?;
    let after = directory.model(keyspace)?;
    let mut warnings = Vec::new();
    for table in ddl.objects().into_iter().map(|object| &object.name) {
        // A dump sends `DISABLE KEYS` under its table locks, and that changes no id.
        let only_keys = text.follows(text.len(), &["KEYS"]);
        if !only_keys && let Some(counter) = applied.keyspace.record.counters.get(table) {
            ids.resurvey(keyspace, *counter).await;
        }
        let known = before.warnings(table);
        warnings.extend(
            after
                .warnings(table)
                .into_iter()
                .filter(|warning| after.spread && !known.contains(warning)),
        );
        let found = after.schema.as_ref().and_then(|schema| schema.find(&schema.tables, table));
        warnings.extend(found.and_then(|(name, table)| after.distribution(name, table).err()));
    }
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
            let found = after
                .schema
                .as_ref()
                .and_then(|schema| schema.find(&schema.tables, &create.table.name));
            if let Some((name, table)) =
                found.filter(|(name, _)| !record.vschema.tables.contains_key(*name))
            {
                match (
                    create.like.as_ref().and_then(|like| record.vschema.tables.get(&like.name)),
                    table.first_primary_column(),
                ) {
                    (Some(spec), _) => {
                        drop(record.vschema.tables.insert(name.clone(), spec.clone()))
                    }
                    (None, Some(key)) => record.vschema.add_table(
                        name,
                        &key.name,
                        ShardKey::default_vindex(&key.kind),
                    ),
                    (None, None) => return retired,
                }
                record.automatic_tables.insert(name.clone());
            }
        }
        Ddl::DropTables { tables, .. } => {
            for table in tables {
                retired.extend(record.counters.remove(&table.name));
                if record.automatic_tables.remove(&table.name) {
                    record.vschema.tables.remove(&table.name);
                }
            }
        }
        Ddl::AlterTable(table, changes) => {
            let renames = changes.iter().filter_map(|change| match change {
                Alteration::Column { old, new, .. } => Some((old.as_str(), new.as_str())),
                _ => None,
            });
            record.vschema.rename_columns(&table.name, &renames.collect::<Vec<_>>());
        }
        _ => {}
    }
    for (from, to) in ddl.renames().into_iter().filter(|(from, to)| from != to) {
        if let Some(spec) = record.vschema.tables.remove(from) {
            record.vschema.tables.insert(to.into(), spec);
        }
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
