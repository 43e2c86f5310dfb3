//! Refuses the DDL that would leave rows on the wrong shard, or give each shard its own truth.

use std::collections::BTreeMap;

use crate::backend::failure::Failure;
use crate::catalog::{Directory, Keyspace};
use crate::routing::constraints::{Constraints, Link, NamedTable, cascade_fires_trigger};
use crate::routing::model::{Distribution, Model};
use crate::routing::planner::check_tied_trigger;
use crate::routing::program::Program;
use crate::routing::schema::{Column, ColumnType, Schema};
use crate::routing::shard_key::ShardKey;
use crate::routing::site::Site;
use crate::routing::vschema::{Layout, VSchema};
use crate::sql::ddl::trigger::Event;
use crate::sql::ddl::{Alteration, ColumnDefinition, CreateTable, Ddl, trigger};
use crate::sql::expr::same_name;
use crate::sql::quote;
use crate::sql::text::Text;
use crate::wire::error::{Code, ServerError, unsupported};

/// DDL that is harmless only while this table has no row that meets a condition.
struct Hazard {
    table: String,
    rows: String,
    error: ServerError,
}

pub async fn check(
    directory: &Directory,
    keyspace: &Keyspace,
    text: &Text<'_>,
    ddl: &Ddl,
    model: &Model,
) -> Result<(), Failure> {
    let Some(schema) = &model.schema else { return Ok(()) };
    for Hazard { table, rows, error } in hazards(text, ddl, model, schema)? {
        if directory.has_rows(keyspace, &table, &rows).await? {
            return Err(error.into());
        }
    }
    Ok(())
}

fn hazards(
    text: &Text<'_>,
    ddl: &Ddl,
    model: &Model,
    schema: &Schema,
) -> Result<Vec<Hazard>, ServerError> {
    // An entry follows its table, so one rename can make way for the next.
    let mut moved = BTreeMap::<&str, Option<Layout>>::new();
    for (from, to) in ddl.renames() {
        let layout = |name| moved.get(name).cloned().unwrap_or_else(|| model.vschema.layout(name));
        let (own, waiting) = (layout(from), layout(to));
        moved.extend([(from, None), (to, own.clone().or(waiting.clone()))]);
        if own.zip(waiting).is_some_and(|(own, waiting)| own != waiting) {
            return Err(unsupported(format_args!(
                "renaming `{from}` to `{to}`, which the VSchema shards differently; first send ALTER VSCHEMA DROP TABLE for that name"
            )));
        }
    }
    match ddl {
        Ddl::CreateTable(create) => check_dumped_entry(create).map(|()| Vec::new()),
        _ if !model.spread => Ok(Vec::new()),
        Ddl::CreateEvent(_) => {
            Err(unsupported("events on a sharded keyspace, where each shard would run its own"))
        }
        Ddl::CreateTrigger(table, body) => {
            check_cascades(&table.name, Event::of(text), Constraints { model, schema })?;
            check_trigger(
                &table.name,
                (&trigger::body(text, body), trigger::is_after(text)),
                model,
                schema,
            )
            .map(|()| Vec::new())
        }
        Ddl::AlterTable(table, changes) => {
            let Some((name, table)) = schema.named_table(&table.name) else {
                return Ok(Vec::new());
            };
            let distribution = model.distribution(name, table).ok();
            let key = distribution.as_ref().and_then(|found| {
                if let Distribution::Keyed(key) = found { Some(&**key) } else { None }
            });
            // One shard numbers all rows of a whole table.
            let is_whole = matches!(distribution, Some(Distribution::Pinned(_)));
            let is_harmless =
                |change: &&Alteration| is_whole && !matches!(change, Alteration::ExchangePartition);
            let suspects = || changes.iter().filter(|change| !is_harmless(change));
            let keeps_default =
                !changes.iter().any(|change| matches!(change, Alteration::DefaultCollation));
            let collation = keeps_default.then_some(table.collation.as_str());
            let hazard = |harm: &str, rows: String| {
                let error = unsupported(format_args!(
                    "{harm} while `{name}` has rows; create a new table and copy the rows"
                ));
                Hazard { table: name.into(), rows, error }
            };
            let any_row = suspects()
                .filter_map(|change| Some(hazard(harm(change, collation, key)?, "TRUE".into())));
            let renumbered = suspects().filter_map(|change| match change {
                Alteration::Column { old, definition: Some(definition), .. } => {
                    let column = table
                        .column(old)
                        .filter(|column| definition.auto_increment && !column.auto_increment)?;
                    let unnumbered = format!("IFNULL({}, 0) = 0", quote::name(&column.name));
                    Some(hazard(
                        "letting each shard number the rows that hold 0 or NULL",
                        unnumbered,
                    ))
                }
                _ => None,
            });
            Ok(any_row.chain(renumbered).collect())
        }
        _ => Ok(Vec::new()),
    }
}

fn check_dumped_entry(create: &CreateTable) -> Result<(), ServerError> {
    let name = &create.table.name;
    let Some(json) = &create.entry else { return Ok(()) };
    VSchema::import_table(json, name).map(drop).map_err(|why| {
        Code::WRONG_ARGUMENTS.with(format!(
            "the VSchema in the comment after table `{name}`: {why}; mend or remove that comment"
        ))
    })
}

/// Refuses a trigger that one of the gate's cascades would fire.
fn check_cascades(name: &str, event: Event, keys: Constraints<'_>) -> Result<(), ServerError> {
    let mut links = keys.table(name).into_iter().flat_map(NamedTable::links);
    let fires = |link: &Link<'_>| keys.gates_cascades(link).contains(&event);
    links.find(fires).map_or(Ok(()), |link| Err(cascade_fires_trigger(&link)))
}

fn check_trigger(
    name: &str,
    (body, is_after): (&Text<'_>, bool),
    model: &Model,
    schema: &Schema,
) -> Result<(), ServerError> {
    match trigger_fault(name, body, model, schema) {
        Some(reason) => Err(unsupported(format_args!(
            "a trigger that {reason}: it would see and write only its own shard; tie its rows by the shard key, keep its tables whole, or let the application run its statements"
        ))),
        None => {
            let assigned = if is_after { Vec::new() } else { trigger::assigned_columns(body) };
            guarded_column(name, &assigned, model, schema).map_or(Ok(()), |column| {
                Err(unsupported(format_args!("a trigger that sets `{column}`, which the gate must know before the row is written")))
            })
        }
    }
}

/// Why a trigger of this table cannot run wherever one of its rows lies.
pub fn trigger_fault(
    name: &str,
    body: &Text<'_>,
    model: &Model,
    schema: &Schema,
) -> Option<String> {
    let reached = schema.reach(Program::of(body));
    match Site::of(model, &reached) {
        Ok(site) if site.suits(model, name) => None,
        Ok(_) => Some(format!("uses a whole table for the rows of `{name}`")),
        Err(reason) if reached.dynamic || reached.defines => Some(reason),
        Err(reason) => {
            check_tied_trigger(model, name, body).err().map(|why| format!("{reason} and {why}"))
        }
    }
}

/// The first of these columns that no trigger may set: one of the shard key, or one whose ids the gate makes.
pub fn guarded_column(
    name: &str,
    assigned: &[String],
    model: &Model,
    schema: &Schema,
) -> Option<String> {
    let key = model.vschema.key_columns(name);
    let id =
        schema.table(name).and_then(|table| model.id_column(name, table)).map(|id| id.name.clone());
    assigned
        .iter()
        .find(|column| key.iter().chain(&id).any(|guarded| same_name(guarded, column)))
        .cloned()
}

fn harm(
    change: &Alteration,
    collation: Option<&str>,
    key: Option<&ShardKey>,
) -> Option<&'static str> {
    let key_named = |name: &str| key?.columns().find(|column| same_name(&column.name, name));
    match change {
        Alteration::AddAutoIncrement => {
            Some("adding an AUTO_INCREMENT column, which each shard would number alone,")
        }
        Alteration::ExchangePartition => Some("exchanging a partition"),
        Alteration::ConvertCharset => key
            .filter(|key| {
                key.columns().any(|column| matches!(column.kind, ColumnType::Text { .. }))
            })
            .map(|_| "converting the shard key's collation"),
        Alteration::DropColumn(name) => key_named(name).map(|_| "dropping the shard key"),
        Alteration::Column { old, definition: Some(definition), .. } => key_named(old)
            .filter(|key| !keeps_values(definition, key, collation))
            .map(|_| "this change of the shard key's type"),
        _ => None,
    }
}

/// Whether every value of the key is placed as before under its new definition.
fn keeps_values(new: &ColumnDefinition, key: &Column, default_collation: Option<&str>) -> bool {
    let kind = new.type_name.as_str();
    let length = new.length;
    match (&key.kind, ColumnType::integer(kind, new.is_unsigned)) {
        _ if new.is_generated => false,
        (
            ColumnType::Integer { min, max },
            Some(ColumnType::Integer { min: new_min, max: new_max }),
        ) => new_min <= *min && *max <= new_max,
        (ColumnType::Text { collation, chars, .. }, _) => {
            let new_collation =
                new.collation.as_deref().or(default_collation.filter(|_| !new.names_charset));
            kind == "VARCHAR" && length >= i128::from(*chars) && new_collation == Some(collation)
        }
        (ColumnType::Binary { bytes, .. }, _) => {
            (kind == "VARBINARY" && length >= i128::from(*bytes))
                || (kind == "BINARY"
                    && key.kind == ColumnType::Binary { bytes: length as u64, padded: true })
        }
        _ => false,
    }
}

/// Why a table's rows could not stay on their shards, if its columns became those that it has `after`.
/// `columns` are pairs of an old and a new name, and their values stay the same.
pub fn misplacement(
    name: &str,
    [before, after]: [&Model; 2],
    columns: &[(String, String)],
) -> Option<String> {
    let [old, new] = [before, after].map(|model| model.schema.as_ref()?.table(name));
    let (old, new) = old.zip(new)?;
    let is_kept = |column: &&Column| columns.iter().any(|(_, own)| same_name(own, &column.name));
    if before.vschema.home(name).is_none()
        && new.columns.iter().any(|own| own.auto_increment && !is_kept(&own))
    {
        return Some(
            "each shard would number the rows of a new AUTO_INCREMENT column alone".into(),
        );
    }
    let [now, then] = [(before, old), (after, new)]
        .map(|(model, table)| model.unweighed_distribution(name, table));
    let (now, then) = match (now.ok()?, then) {
        (_, Err(why)) => return Some(format!("{why}; `shardgate rekey` changes a shard key")),
        (Distribution::Keyed(now), Ok(Distribution::Keyed(then))) => (now, then),
        _ => return None,
    };
    let places_alike = |(old, new): &(&Column, &Column)| match (&old.kind, &new.kind) {
        _ if !is_kept(new) => false,
        (ColumnType::Integer { .. }, ColumnType::Integer { .. }) => true,
        (ColumnType::Text { collation: ours, .. }, ColumnType::Text { collation: theirs, .. }) => {
            ours == theirs
        }
        (ColumnType::Binary { padded: false, .. }, ColumnType::Binary { padded: false, .. }) => {
            true
        }
        _ => old.declared == new.declared,
    };
    let (_, column) = now.columns().zip(then.columns()).find(|pair| !places_alike(pair))?;
    Some(format!(
        "this change of the shard key `{}` would leave rows on the wrong shards; add a new column, and `shardgate rekey` by that",
        column.name
    ))
}
