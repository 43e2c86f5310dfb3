//! Finds the shard of each row of an INSERT.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Groups;
use crate::backend::failure::Failure;
use crate::gate::exec::Executor;
use crate::gate::exec::evaluate::{place_weighed, store_and_read};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::insert::{Cell, Destination, Fills, InsertPlan, Question};
use crate::routing::key::{KeyColumn, Placement, Purpose};
use crate::routing::range::KeyspaceId;
use crate::routing::shard_key::ShardKey;
use crate::sql::value::Value;
use crate::wire::error::Code;

pub(super) async fn group_rows<'a>(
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
    let effects = &request.plan.scan.effects;
    if effects.sets_insert_id || !effects.assigns.is_empty() {
        // Each row may see what the one before has set, so they run in their own order.
        let shards: Vec<(usize, &Arc<Shard>)> =
            places.iter().map(|id| serving.shard_of(id)).enumerate().collect();
        let runs = shards.chunk_by(|(_, a), (_, b)| Arc::ptr_eq(a, b));
        return Ok(runs.map(|run| (run[0].1, run.iter().map(|(row, _)| *row).collect())).collect());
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
    let mut columns = SmallVec::<[_; 1]>::new();
    for part in key.parts.iter().enumerate() {
        columns.push(place_column(exec, request, plan, part, ids, fills).await?.into_iter());
    }
    let keyspace_id = |row| match key.join(columns.iter_mut().filter_map(Iterator::next)) {
        Placement::At(id) => Ok(id),
        _ => {
            let (vindex, column) = (key.vindex_name(), key.name());
            Err(Code::GENERAL
                .with(format!(
                    "vindex `{vindex}` has no shard for the value of `{column}` in row {row}"
                ))
                .into())
        }
    };
    (1..=plan.rows.len()).map(keyspace_id).collect()
}

/// Places each row's value for one part of the shard key.
async fn place_column(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
    (part, key): (usize, &KeyColumn),
    ids: &[Option<i128>],
    fills: &mut [Fills],
) -> Result<Vec<Placement>, Failure> {
    let is_id = plan.part_is_id(part);
    let place = |(index, row): (usize, &crate::routing::insert::Row)| {
        let value = match (&row.key[part], ids.get(index)) {
            (_, Some(Some(id))) if is_id => Value::Integer(*id),
            (Cell::Given(_, Some(constant)), _) => request.value(*constant, exec.vars),
            _ => Value::Unknown,
        };
        key.place(&value, Purpose::Store, exec.vars.charsets())
    };
    let mut placements: Vec<Placement> = plan.rows.iter().enumerate().map(place).collect();
    place_weighed(exec, request, key, &mut placements).await?;
    let unsure: Vec<usize> =
        (0..placements.len()).filter(|&row| placements[row] == Placement::Unsure).collect();
    if !unsure.is_empty() {
        let question = Question::about_keys(plan, (part, key), &unsure);
        for (&row, answer) in unsure.iter().zip(store_and_read(exec, request, question).await?.rows)
        {
            let cell = |column: usize| answer.get(column).and_then(Option::as_deref);
            placements[row] = key.place_stored(cell(0));
            if !is_id && !matches!(plan.rows[row].key[part], Cell::Given(_, Some(_))) {
                fills[row].key.push((part, Question::fill(key, cell(1))));
            }
        }
    }
    Ok(placements)
}
