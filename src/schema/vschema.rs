//! Replaces a keyspace's VSchema, unless rows that exist would no longer be found.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use mysql_async::Row;

use super::enforcement;
use crate::backend::admin::bytes;
use crate::catalog::{Directory, Keyspace};
use crate::routing::key::stored_list;
use crate::routing::model::{Distribution, Model};
use crate::routing::range::KeyspaceId;
use crate::routing::schema::ObjectNames;
use crate::routing::vindex::Vindex;
use crate::routing::vschema::{Layout, VSchema};
use crate::sql::quote;
use crate::sql::vschema::VSchemaChange;
use crate::task::log_failure;
use crate::topology::features::Feature;
use crate::topology::names::TabletType;
use crate::topology::records::{Backfill, KeyspaceRecord};

/// How many rows of each shard are checked when a table that has rows gets its first entry.
const SAMPLE_ROWS: usize = 10_000;
const ENTRIES_PATIENCE: Duration = Duration::from_secs(5);

/// What has been done, and what the new VSchema cannot enforce.
struct Report {
    lines: Vec<String>,
    warnings: Vec<String>,
}

/// Returns what to tell the operator.
pub async fn apply(directory: &Directory, name: &str, file: &[u8]) -> Result<String> {
    let vschema = VSchema::parse(file).map_err(Error::msg)?;
    let Report { mut lines, warnings } = replace(directory, name, None, |_| Ok(vschema)).await?;
    lines.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
    Ok(lines.join("\n"))
}

/// Carries out an `ALTER VSCHEMA` of the table or vindex `object`, and returns its warnings.
pub async fn alter(
    directory: &Directory,
    name: &str,
    object: &str,
    change: &VSchemaChange,
) -> Result<Vec<String>> {
    let table = Some(object)
        .filter(|_| !matches!(change, VSchemaChange::CreateVindex(_) | VSchemaChange::DropVindex));
    Ok(replace(directory, name, table, |old| old.altered(object, change)).await?.warnings)
}

/// Replaces the VSchema with what `edit` makes of the current one. The entry of the `declared`
/// table is no longer one that CREATE TABLE made.
async fn replace(
    directory: &Directory,
    name: &str,
    declared: Option<&str>,
    edit: impl FnOnce(&VSchema) -> Result<VSchema, String>,
) -> Result<Report> {
    let lock = directory.lock_vschema(name).await?;
    let view = directory.view();
    let keyspace =
        view.keyspaces.get(name).with_context(|| format!("there is no keyspace `{name}`"))?;
    let old = &keyspace.record;
    let mut vschema = edit(&old.vschema).map_err(Error::msg)?;
    // The entries that CREATE TABLE made, or a move, stay unless they are given anew.
    let check_no_workflow = |vschema: &VSchema| {
        let is_changed = |table: &String| {
            let is_left_out =
                !vschema.tables.contains_key(table) && old.automatic_tables.contains(table);
            vschema.sharded != old.vschema.sharded
                || !(is_left_out || vschema.export_table(table) == old.vschema.export_table(table))
        };
        let (snapshot, what) = (directory.topology.snapshot(), "a change of the VSchema");
        snapshot
            .check_no_workflow(name, what, |work| work.names.iter().any(is_changed))
            .map_err(Error::msg)
    };
    check_no_workflow(&vschema)?;
    ensure!(
        vschema.sharded || old.shards.len() == 1,
        "sharded: `{name}` has several shards, so this must be true"
    );
    ensure!(
        !vschema.has_later_types() || directory.topology.all_gates_know(Feature::KeysAcrossShards),
        "vindexes: a gate of an older release is running, and knows neither multicol nor lookups; upgrade it"
    );
    let shares = old.tablets_of.is_some()
        || view.keyspaces.values().any(|other| other.record.tablets_of.as_deref() == Some(name));
    ensure!(
        !(vschema.sharded && shares),
        "sharded: `{name}` shares its tablets with another keyspace, so this must be false"
    );
    let mut automatic = old.automatic_tables.clone();
    automatic.retain(|table| {
        vschema.sharded
            && declared != Some(table)
            && (!vschema.tables.contains_key(table)
                || vschema.layout(table) == old.vschema.layout(table))
    });
    let mut lines = vec![format!("applied the VSchema of {name}")];
    if vschema.sharded != old.vschema.sharded {
        lines.push(format!(
            "{name} is now {}",
            if vschema.sharded { "sharded" } else { "unsharded" }
        ));
    }
    for table in &automatic {
        if !vschema.tables.contains_key(table) {
            vschema.copy_table(table, &old.vschema);
            lines.push(format!("kept the entry that CREATE TABLE made for `{table}`"));
        }
    }
    let vschema = Arc::new(vschema);
    let is_open = keyspace.shards.values().any(|shard| {
        view.snapshot.shards.get(&shard.id).is_some_and(|record| record.primary.is_some())
    });
    let mut warnings = match is_open && view.catalog.get(name).is_some_and(|model| model.spread) {
        true => check_rows(directory, keyspace, &vschema).await?,
        false => Vec::new(),
    };
    let before = &directory.model(name)?;
    let entries = old.vschema.tables.keys().chain(vschema.tables.keys()).map(String::as_str);
    let indexed = Vec::from_iter(
        entries.filter(|table| old.vschema.lookups(table) != vschema.lookups(table)),
    );
    let loses = |table: &str| {
        let kept = vschema.lookups(table);
        old.vschema.lookups(table).iter().any(|own| kept.iter().all(|new| new.column != own.column))
    };
    enforcement::withdraw_lookups(directory, name, loses).await?;
    let changed = moved_tables(&old.vschema, &vschema).chain(indexed.iter().copied());
    let tied = &enforcement::with_children(changed, before);
    let may_enforce = enforcement::obstacle(directory, name).is_none();
    let change = enforcement::Change {
        tables: tied,
        renames: &[],
        alterations: &[],
        before,
        after: before,
        may_enforce,
    };
    let replace = |record: &mut KeyspaceRecord| {
        record.check_no_reshard("a change of the VSchema").map_err(Error::msg)?;
        check_no_workflow(&vschema)?;
        ensure!(
            record.vschema == old.vschema && record.shards == old.shards,
            "the keyspace changed meanwhile; try again"
        );
        (record.vschema, record.automatic_tables) = (vschema.clone(), automatic.clone());
        change.follow(record);
        Ok(())
    };
    directory.topology.edit_keyspace(name, replace).await?;
    directory.rebuild();
    // The next statement that needs them reads them if this fails.
    log_failure("read collations", directory.load_weights(name).await);
    warnings.extend(enforcement::warnings(directory, tied, before, &directory.model(name)?));
    drop(lock);
    warnings.extend(await_entries(directory, name, &indexed).await);
    Ok(Report { lines, warnings })
}

/// Waits a little for the lookups of these tables. Returns a warning if they take longer.
async fn await_entries(directory: &Directory, keyspace: &str, tables: &[&str]) -> Option<String> {
    let mut snapshots = directory.topology.subscribe();
    let is_building = || {
        let snapshot = directory.topology.snapshot();
        let stage = |table: &&str| snapshot.keyspaces.get(keyspace)?.backfills.get(*table);
        tables.iter().filter_map(stage).any(|stage| !matches!(stage, Backfill::Complete(_)))
    };
    let built = async { while is_building() && snapshots.changed().await.is_ok() {} };
    let is_late = tokio::time::timeout(ENTRIES_PATIENCE, built).await.is_err();
    directory.follow_topology();
    is_late.then(|| {
        format!("reads ask every shard until the lookup's entries are built; see `shardgate keys status {keyspace} --wait`")
    })
}

/// The tables that the two place differently.
fn moved_tables<'a>(old: &'a VSchema, new: &'a VSchema) -> impl Iterator<Item = &'a str> {
    let entries = old.tables.keys().chain(new.tables.keys()).map(String::as_str);
    entries.filter(|name| old.layout(name) != new.layout(name))
}

/// Returns warnings about the tables whose entries change.
async fn check_rows(
    directory: &Directory,
    keyspace: &Keyspace,
    vschema: &Arc<VSchema>,
) -> Result<Vec<String>> {
    let shards = &keyspace.serving(TabletType::Primary).shards;
    let tables = moved_tables(&keyspace.record.vschema, vschema).map(String::from).collect();
    let changed = ObjectNames { tables, ..ObjectNames::default() };
    let schema = Arc::new(directory.describe(&keyspace.name, &shards[0], vschema, &changed).await?);
    let model = Model::new(keyspace.name.clone(), vschema.clone(), Some(schema.clone()));
    let mut warnings = Vec::new();
    for (name, table) in &schema.tables {
        let (before, after) = (keyspace.record.vschema.layout(name), vschema.layout(name));
        if before == after {
            continue;
        }
        let distribution = after.as_ref().map(|_| model.distribution(name, table)).transpose();
        let distribution =
            distribution.map_err(Error::msg).with_context(|| format!("tables.{name}"))?;
        match (before, distribution) {
            (None, Some(distribution)) => check_placement(directory, keyspace, name, &distribution)
                .await
                .with_context(|| format!("tables.{name}"))?,
            (before, _) => ensure!(
                !directory.has_rows(keyspace, name, "TRUE").await?,
                "tables.{name}: this would change the placement of rows that exist (now: {}; new: {}); \
                     keep its entry as `shardgate vschema show` prints it, empty the table first, or move its rows with `shardgate rekey`",
                describe(before),
                describe(after),
            ),
        }
        warnings.extend(model.warning(name));
    }
    Ok(warnings)
}

async fn check_placement(
    directory: &Directory,
    keyspace: &Keyspace,
    table: &str,
    distribution: &Distribution,
) -> Result<()> {
    let (from, mut copies) = (quote::table(&keyspace.name, table), None);
    for shard in &keyspace.serving(TabletType::Primary).shards {
        let mut admin = directory.primary(shard).await?;
        let owns = |id| shard.id.shard.contains(id);
        let fits = match distribution {
            Distribution::Reference => {
                let (_, checksum): (String, Option<u64>) =
                    admin.row(format!("CHECKSUM TABLE {from}")).await?;
                *copies.get_or_insert(checksum) == checksum
            }
            Distribution::Pinned(id) => {
                owns(id)
                    || !admin.row::<bool>(format!("SELECT EXISTS(SELECT 1 FROM {from})")).await?
            }
            Distribution::Keyed(key) => {
                let sql =
                    format!("SELECT {} FROM {from} LIMIT {SAMPLE_ROWS}", stored_list(&key.parts));
                let is_here = |row: &Row| {
                    let parts = key.parts.iter().enumerate();
                    let placed =
                        key.join(parts.map(|(at, part)| part.place_stored(bytes(row, at))));
                    placed.id().is_some_and(|id| shard.id.shard.contains(id))
                };
                admin.rows::<Row>(sql).await?.iter().all(is_here)
            }
        };
        ensure!(
            fits,
            "this entry does not match the placement of the rows that exist on shard {}",
            shard.id
        );
    }
    Ok(())
}

fn describe(layout: Option<Layout>) -> String {
    match layout {
        None => "no entry".into(),
        Some(Layout::Reference) => "a reference table".into(),
        Some(Layout::Pinned(id)) if id == KeyspaceId::default() => "a whole table".into(),
        Some(Layout::Pinned(id)) => format!("pinned to {id}"),
        Some(Layout::Keyed { columns, widths }) => {
            let part = |(at, (column, vindex)): (usize, &(String, Vindex))| {
                let width = widths.get(at).map(|bytes| format!("{bytes} bytes of the "));
                format!("{}{} of `{column}`", width.unwrap_or_default(), vindex.name())
            };
            Vec::from_iter(columns.iter().enumerate().map(part)).join(" and ")
        }
    }
}
