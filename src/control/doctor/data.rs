//! A keyspace's tables: the same on every shard, known to the VSchema, and each row where it belongs.

use std::collections::BTreeSet;

use anyhow::{Error, Result};

use super::Finding;
use super::Level::{Problem, Warning};
use super::reference::{Check, Table, TableCopy};
use crate::binlog;
use crate::routing::constraints::Constraints;
use crate::routing::model::Distribution;
use crate::routing::range::ShardName;
use crate::schema::enforcement;
use crate::topology::names::TabletType;
use crate::topology::records::KeyspaceRecord;
use crate::vstream::placer::{RemoteEvaluator, distribution};
use crate::vstream::source::Source;
use crate::workflow::layout::Layout;
use crate::workflow::objects::{differing, objects};
use crate::workflow::{SOURCE_TYPES, WorkflowContext};

/// Of each table on each shard.
pub const ROWS: u64 = 1_000_000;

pub async fn examine(
    context: &WorkflowContext,
    record: &KeyspaceRecord,
    rows: u64,
    fix: bool,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    let (keyspace, shards) =
        (&context.keyspace, record.serving(TabletType::Primary, "").map_err(Error::msg)?);
    let mut first = None;
    let mut unlike = BTreeSet::new();
    for shard in shards.names() {
        let own = objects(&mut context.primary(shard).await?, keyspace).await?;
        let (model, theirs) = first.get_or_insert_with(|| (shard, own.clone()));
        for name in differing(theirs, &own) {
            unlike.insert((shard, name.to_owned()));
            let fix = format!("run the missing DDL after USE `{keyspace}:SHARD`");
            findings.push(Problem.at(
                context.id(shard),
                format!("`{name}` is not as on shard {model}"),
                fix,
            ));
        }
    }
    let Some((shard, objects)) = first else { return Ok(()) };
    context.engine.directory.refresh(keyspace).await?;
    examine_keys(context, findings)?;
    let server = &mut context.primary(shard).await?;
    // Rows are compared only between copies that have the same definition.
    let alike = |table: &String| {
        let others = shards.names().iter().skip(1);
        Vec::from_iter(others.filter(|other| !unlike.contains(&(*other, table.clone()))).cloned())
    };
    let mut copies = Vec::new();
    for table in objects.iter().filter(|object| object.kind == "TABLE").map(|object| &object.name) {
        let definition = match server.definition(keyspace, table).await {
            Err(error) if error.is::<binlog::Error>() => {
                let is_keyless = matches!(error.downcast_ref(), Some(binlog::Error::NoKey { .. }));
                let more = match is_keyless && context.term.snapshot().has_several_shards() {
                    true => format!(", and if they write it, {}", super::atomic::EFFECT),
                    false => String::new(),
                };
                findings.push(Warning.at(
                    keyspace,
                    format!("no stream can copy it{more}: {error}"),
                    "give it a primary key",
                ));
                let kind = distribution(&context.engine.directory, keyspace, table);
                if record.vschema.sharded && matches!(kind.await, Ok(Distribution::Reference)) {
                    for shard in alike(table) {
                        copies.push(TableCopy { table: Table::Keyless(table.clone()), shard });
                    }
                }
                continue;
            }
            definition => definition?,
        };
        if !record.vschema.sharded {
            continue;
        }
        match Layout::in_place(context, definition).await {
            Ok(layout) if layout.is_reference() => {
                for shard in alike(table) {
                    copies.push(TableCopy { table: Table::Keyed(layout.clone()), shard });
                }
            }
            Ok(layout) => {
                for shard in shards.names() {
                    if let Err(error) = check_rows(context, shard, &layout, rows, findings).await {
                        findings.push(Problem.at(
                            context.id(shard),
                            format!("cannot read `{table}`: {error:#}"),
                            "mend the other findings first",
                        ));
                    }
                }
            }
            Err(error) => findings.push(Problem.at(
                keyspace,
                format!("{error:#}"),
                "run `shardgate vschema apply`",
            )),
        }
    }
    Check { context, first: shard, rows, fix }.run(&copies, findings).await;
    Ok(())
}

/// The keys that hold less on these shards than on one MySQL.
fn examine_keys(context: &WorkflowContext, findings: &mut Vec<Finding>) -> Result<()> {
    let (directory, keyspace) = (&context.engine.directory, &context.keyspace);
    let model = directory.model(keyspace)?;
    let Some(keys) = Constraints::of(&model).filter(|_| model.spread) else { return Ok(()) };
    for table in keys.schema.tables.keys() {
        let fix = match keys.has_unenforced(table) {
            true => enforcement::way_out(directory, keyspace),
            false => "change the schema".into(),
        };
        findings
            .extend(keys.warnings(table).iter().map(|finding| Warning.at(keyspace, finding, &fix)));
    }
    Ok(())
}

async fn check_rows(
    context: &WorkflowContext,
    shard: &ShardName,
    layout: &Layout,
    limit: u64,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    let (choice, table, definition) =
        (context.picker(shard, &SOURCE_TYPES), layout.name(), &layout.definition);
    let mut server = Source::connect(&context.engine, &choice.best()?.map_err(Error::msg)?).await?;
    let (mut evaluator, mut after, mut read, mut strays, mut sample) =
        (RemoteEvaluator::new(&choice), None, 0, 0, None);
    loop {
        let chunk = server.chunk(definition, after.as_ref()).await?;
        let homes = layout.homes(&Vec::from_iter(&chunk.rows), &mut evaluator).await?;
        for (row, _) in chunk.rows.iter().zip(homes).filter(|(_, home)| !home.fits(shard)) {
            strays += 1;
            sample.get_or_insert_with(|| layout.describe(row));
        }
        (after, read) =
            (chunk.rows.last().map(|row| definition.key.of(row)), read + chunk.rows.len() as u64);
        if chunk.is_last {
            break;
        } else if read >= limit {
            findings.push(Warning.at(
                context.id(shard),
                format!("only the first {read} rows of `{table}` were checked"),
                "pass a larger --rows",
            ));
            break;
        }
    }
    if let Some(sample) = sample {
        let fix = format!(
            "insert them through the gate, and delete them after USE `{}:{shard}`",
            context.keyspace
        );
        findings.push(Problem.at(
            context.id(shard),
            format!("`{table}` has rows that belong on another shard: {strays}, such as {sample}"),
            fix,
        ));
    }
    Ok(())
}
