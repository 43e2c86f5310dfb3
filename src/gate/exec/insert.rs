//! An INSERT into a table that lies on several shards: gives its rows ids, finds each row's
//! shard, and sends every shard its own rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::evaluate::{Question, store_and_read, weigh, with_one_clock};
use super::ids::give_ids;
use super::write::{total, write};
use super::{Executor, Part};
use crate::backend::failure::{Failure, Progress};
use crate::catalog::ids::Stored;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::insert::{Cell, Destination, Fill, Fills, InsertPlan};
use crate::routing::key::{Placement, Purpose, ShardKey};
use crate::routing::plan::{Route, across_shards};
use crate::routing::range::KeyspaceId;
use crate::routing::schema::ColumnType;
use crate::sql::quote;
use crate::sql::quote::encoded;
use crate::sql::value::Value;
use crate::wire::error::Code;

/// Row numbers by shard, in shard order.
type Groups<'a> = Vec<(&'a Arc<Shard>, Vec<usize>)>;

pub(super) async fn insert(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
) -> ExecResult {
    exec.caller.require_write(&request.keyspace.name)?;
    let mut fills = vec![Fills::default(); plan.rows.len()];
    let Some(column) = &plan.id else {
        return Ok(insert_rows(exec, request, plan, &[], fills).await?.0);
    };
    let (ids, pending) = give_ids(exec, request, plan, column, &mut fills).await?;
    let outcome = insert_rows(exec, request, plan, &ids, fills).await;
    let stored = match &outcome {
        Ok((end, _)) if end.ok.affected_rows == 0 => Stored::Nothing,
        Ok((end, duplicates)) if *duplicates > 0 || (plan.ignore && end.ok.warnings > 0) => {
            Stored::Some
        }
        Ok(_) => Stored::All,
        Err(failure)
            if matches!(failure.progress, Progress::OutcomeUnknown | Progress::Partial) =>
        {
            Stored::All
        }
        Err(_) => Stored::Nothing,
    };
    exec.caller.gate.ids.settle(request.keyspace, column, pending, stored).await;
    Ok(outcome?.0)
}

/// Returns the reply, and how many rows were duplicates.
async fn insert_rows(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    ids: &[Option<i128>],
    mut fills: Vec<Fills>,
) -> Result<(ResultEnd, u64), Failure> {
    let groups = group_rows(exec, request, plan, ids, &mut fills).await?;
    if groups.len() > 1
        && !request.plan.scan.effects.assigns.is_empty()
        && !matches!(request.plan.route, Route::Broadcast(_))
    {
        return Err(across_shards("assigning a user variable").into());
    }
    let request =
        &if groups.len() > 1 { with_one_clock(exec, request).await? } else { request.clone() };
    let part = |rows: &[usize]| {
        let mut splice = request.splice();
        plan.write(
            &mut splice,
            rows.iter().map(|&row| (&plan.rows[row], &fills[row])),
            request.bindings.is_binary() && plan.rows.len() == 1,
        );
        splice.finish()
    };
    let statements: Vec<_> = groups.iter().map(|(_, rows)| part(rows)).collect();
    let parts: Vec<Part<'_>> = groups.iter().map(|(shard, _)| *shard).zip(&statements).collect();
    let ends = write(exec, request, &parts).await?;
    let sizes = groups.iter().map(|(_, rows)| rows.len());
    let duplicates = count_duplicates(
        plan,
        sizes.zip(&ends).take(if matches!(request.plan.route, Route::Broadcast(_)) {
            1
        } else {
            usize::MAX
        }),
    );
    let mut end = total(request, ends);
    if plan.rows.len() > 1 {
        end.ok.info = format!(
            "Records: {}  Duplicates: {duplicates}  Warnings: {}",
            plan.rows.len(),
            end.ok.warnings
        )
        .as_bytes()
        .into();
    }
    let generated = |fills: &Fills| if let Some(Fill::Id(id)) = fills.id { Some(id) } else { None };
    let generated: Vec<u64> = fills.iter().filter_map(generated).collect();
    let first_inserted = match generated.as_slice() {
        [] => None,
        [first, ..] if !(plan.ignore || plan.upsert) => Some(*first),
        [only] if plan.rows.len() == 1 => Some(*only).filter(|id| *id == end.ok.insert_id),
        _ => first_present(exec, request, plan, &groups, &generated).await?,
    };
    match (first_inserted, ids.last()) {
        (Some(id), ..) => {
            exec.vars.insert_id = id;
            end.ok.insert_id = id;
        }
        (None, Some(Some(last))) if groups.len() > 1 && duplicates == 0 => {
            end.ok.insert_id = *last as u64
        }
        _ => {}
    }
    Ok((end, duplicates))
}

async fn group_rows<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'a>,
    plan: &InsertPlan,
    ids: &[Option<i128>],
    fills: &mut [Fills],
) -> Result<Groups<'a>, Failure> {
    let serving = request.serving();
    let all = || (0..plan.rows.len()).collect::<Vec<_>>();
    let places = match &plan.destination {
        Destination::Everywhere => {
            let shards = request.targeted.map_or(serving.shards.as_slice(), std::slice::from_ref);
            return Ok(shards.iter().map(|shard| (shard, all())).collect());
        }
        Destination::At(id) => return Ok(vec![(serving.shard_of(id), all())]),
        Destination::Keyed(key) => place_rows(exec, request, plan, key, ids, fills).await?,
    };
    if let Some(shard) = request.targeted {
        return match places.iter().position(|id| !shard.id.shard.contains(id)) {
            None => Ok(vec![(shard, all())]),
            Some(row) => Err(Code::GENERAL
                .with(format!(
                    "row {} does not belong on shard {}; insert it through the keyspace",
                    row + 1,
                    shard.id
                ))
                .into()),
        };
    }
    let mut groups = BTreeMap::<usize, Vec<usize>>::new();
    for (row, id) in places.iter().enumerate() {
        groups.entry(serving.map.find(id)).or_default().push(row);
    }
    Ok(groups.into_iter().map(|(index, rows)| (&serving.shards[index], rows)).collect())
}

async fn place_rows(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    key: &ShardKey,
    ids: &[Option<i128>],
    fills: &mut [Fills],
) -> Result<Vec<KeyspaceId>, Failure> {
    let key_is_id = plan.key_is_id();
    let place = |(index, row): (usize, &crate::routing::insert::Row)| {
        let value = match (&row.key, ids.get(index)) {
            (_, Some(Some(id))) if key_is_id => Value::Integer(*id),
            (Cell::Given(_, Some(constant)), _) => request.value(*constant, exec.vars),
            _ => Value::Unknown,
        };
        key.place(&value, Purpose::Store, exec.vars.charsets())
    };
    let mut placements: Vec<Placement> = plan.rows.iter().enumerate().map(place).collect();
    let weights = weigh(exec, request, &placements).await?;
    for placement in &mut placements {
        if let Placement::Weigh(sql) = placement {
            *placement =
                weights.get(sql).map_or(Placement::Unsure, |weights| key.by_weights(weights));
        }
    }
    let unsure: Vec<usize> =
        (0..placements.len()).filter(|&row| placements[row] == Placement::Unsure).collect();
    if !unsure.is_empty() {
        let printed =
            if key.column.kind == ColumnType::Printed { "CONVERT(v USING utf8mb4)" } else { "v" };
        let select = format!("{}, CAST({printed} AS BINARY)", key.stored_sql("v"));
        let cells = unsure.iter().map(|&row| &plan.rows[row].key).collect();
        let question = Question {
            table: &plan.table,
            column: &key.column.name,
            cells,
            ignore: plan.ignore,
            null_as_zero: key_is_id,
            select,
        };
        for (&row, answer) in unsure.iter().zip(store_and_read(exec, request, question).await?.rows)
        {
            let cell = |column: usize| answer.get(column).and_then(Option::as_deref);
            placements[row] = key.place_stored(cell(0));
            if !key_is_id && !matches!(plan.rows[row].key, Cell::Given(_, Some(_))) {
                fills[row].key = Some(Fill::Sql(literal(&key.column.kind, cell(1))));
            }
        }
    }
    let keyspace_id = |(row, placement)| match placement {
        Placement::At(id) => Ok(id),
        _ => {
            let (vindex, column) = (key.vindex.name(), &key.column.name);
            Err(Code::GENERAL
                .with(format!(
                    "vindex `{vindex}` has no shard for the value of `{column}` in row {row}"
                ))
                .into())
        }
    };
    (1..).zip(placements).map(keyspace_id).collect()
}

/// The first generated id whose row was not ignored or merged into another.
/// The write is done by now, so a failure here fails the statement only if it has undone the write.
async fn first_present(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    groups: &Groups<'_>,
    generated: &[u64],
) -> Result<Option<u64>, Failure> {
    let id = plan.id.as_ref().and_then(|id| encoded(request.text, &id.name).ok());
    let (Ok(table), Some(id)) = (encoded(request.text, &plan.table), id) else { return Ok(None) };
    let list = generated.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    let sql = [
        b"SELECT CAST(MIN(",
        &*id,
        b") AS BINARY) FROM ",
        &table,
        b" WHERE ",
        &id,
        b" IN (",
        list.as_bytes(),
        b") LIMIT 1",
    ]
    .concat();
    let mut present = Vec::new();
    for (shard, _) in groups {
        let Some(id) = exec.used_connection(request, shard) else { continue };
        let Ok(lease) = exec.lease(id) else { continue };
        present.extend(match lease.query(&sql).await {
            Ok((rows, _)) => rows.number(0),
            Err(failure) if failure.error.aborts_transaction() && exec.txn().contains(id) => {
                return exec.end_question(id, Err(failure)).await;
            }
            Err(_) => generated.first().copied(),
        });
    }
    Ok(present.into_iter().min())
}

/// SQL for a value that was read back from its column.
fn literal(kind: &ColumnType, stored: Option<&[u8]>) -> String {
    match (kind, stored) {
        (_, None) => "NULL".into(),
        (ColumnType::Text { charset, .. }, Some(bytes)) => quote::bytes(charset, bytes),
        (ColumnType::Binary { .. }, Some(bytes)) => quote::bytes("binary", bytes),
        (_, Some(text)) => quote::bytes("utf8mb4", text),
    }
}

/// A part of one row has no info text, but its count of rows tells the same.
fn count_duplicates<'a>(
    plan: &InsertPlan,
    parts: impl Iterator<Item = (usize, &'a ResultEnd)>,
) -> u64 {
    let duplicates = |(rows, ResultEnd { ok, .. }): (usize, &ResultEnd)| match rows {
        1 => u64::from(ok.affected_rows > 1 || (plan.ignore && ok.affected_rows == 0)),
        _ => ok.info_counts().get(1).copied().unwrap_or(0),
    };
    parts.map(duplicates).sum()
}
