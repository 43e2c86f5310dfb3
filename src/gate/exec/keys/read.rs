//! The keeper's locking reads. Each shard is asked only for the values that it can have, since a
//! search that finds nothing locks a gap.

use std::sync::Arc;

use super::Keeper;
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::exec::evaluate::place_weighed;
use crate::gate::exec::{Executor, Order, Part};
use crate::gate::session::request::{Bindings, Request};
use crate::health::shard::Shard;
use crate::routing::constraints::{NamedTable, UniqueKey};
use crate::routing::gather::{ColumnCodec, Oddities};
use crate::routing::image::{self, Image};
use crate::routing::key::{Placement, Purpose};
use crate::routing::model::Distribution;
use crate::routing::schema::Column;
use crate::sql::quote;
use crate::sql::splice::Outbound;
use crate::wire::cells::Cells;

/// A search for the rows that have the values of any of `wanted`.
#[derive(Clone, Copy)]
pub(super) struct Search<'s> {
    pub table: NamedTable<'s>,
    pub columns: &'s [&'s Column],
    pub wanted: &'s [Image],
    /// With a key, the rows need only clash with them in that.
    pub by: Option<&'s UniqueKey<'s>>,
    /// A further condition, which starts with `AND`.
    pub also: &'s str,
    pub lock: Lock,
    /// For each shard.
    pub limit: usize,
    /// The one shard to ask.
    pub on: Option<&'s Arc<Shard>>,
}

/// The old rows of a server that has been fenced must not pass for today's. It refuses the last two,
/// and a row that is read under the first comes with its `read_only`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lock {
    Share,
    Update,
    UpdateAtOnce,
}

#[derive(Clone)]
pub(super) struct Found {
    pub shard: Arc<Shard>,
    pub image: Image,
}

impl<'s> Search<'s> {
    /// For whether there is such a row.
    pub fn for_any(table: NamedTable<'s>, wanted: &'s [Image]) -> Self {
        Self {
            table,
            columns: &[],
            wanted,
            by: None,
            also: "",
            lock: Lock::Update,
            limit: 1,
            on: None,
        }
    }

    pub fn to_change(
        table: NamedTable<'s>,
        columns: &'s [&'s Column],
        wanted: &'s [Image],
    ) -> Self {
        let limit = crate::gate::exec::stored_write::BATCH_ROWS;
        Self { columns, limit, ..Self::for_any(table, wanted) }
    }
}

impl Keeper<'_> {
    /// The request for a query of its own.
    pub(super) fn step(&self, exec: &Executor<'_>) -> Result<Request<'_>, Failure> {
        let step = exec.step(&self.request, &self.reading)?;
        Ok(Request { bindings: Bindings::None, ..step })
    }

    /// The same under a mode that takes these values.
    pub(super) fn step_for<'i>(
        &self,
        exec: &Executor<'_>,
        values: impl IntoIterator<Item = &'i Image>,
    ) -> Result<Request<'_>, Failure> {
        let mut step = self.step(exec)?;
        let oddities = values.into_iter().map(Image::oddities).sum::<Oddities>().when_compared();
        if let Some(mode) = oddities.mode(step.sql_mode(exec.vars), true) {
            step.fix(exec.vars, "sql_mode", &mode);
        }
        Ok(step)
    }

    pub(super) async fn exists(
        &self,
        exec: &mut Executor<'_>,
        search: Search<'_>,
    ) -> Result<bool, Failure> {
        Ok(!self.read(exec, search).await?.is_empty())
    }

    /// The rows come shard by shard.
    pub(super) async fn read(
        &self,
        exec: &mut Executor<'_>,
        search: Search<'_>,
    ) -> Result<Vec<Found>, Failure> {
        let Search { table, columns, wanted, by, also, lock, limit, .. } = search;
        let step = self.step_for(exec, wanted)?;
        let codecs = Vec::from_iter(columns.iter().map(|column| ColumnCodec::new(column)));
        let list = if codecs.is_empty() { "1".into() } else { image::select_list(&codecs) };
        let name = self.name(exec, table)?;
        let lock = match lock {
            Lock::Share => "SHARE",
            Lock::Update => "UPDATE",
            Lock::UpdateAtOnce => "UPDATE NOWAIT",
        };
        let mut queries = Vec::new();
        for (shard, own) in self.share_out(exec, &step, search).await? {
            let (hint, condition) = match by {
                Some(key) => (
                    format!(" FORCE INDEX ({})", quote::name(key.name)),
                    Vec::from_iter(own.into_iter().map(|values| key.condition(values)))
                        .join(" OR "),
                ),
                None => (String::new(), image::any_of(own)),
            };
            let sql = format!(
                "SELECT {list}, CAST(@@read_only AS BINARY) FROM {name}{hint} WHERE ({condition}){also} LIMIT {limit} FOR {lock}"
            );
            queries.push((
                shard,
                Outbound { sql: quote::in_charset(step.text, &sql)?.into(), slots: None },
            ));
        }
        let parts: Vec<Part<'_>> = queries.iter().map(|(shard, query)| (shard, query)).collect();
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        let conditions = exec.vars.diagnostics.new_conditions.len();
        let read = exec.read_streams(&step, &parts, Order::InTurn, async |exec, streams| {
            let (mut found, mut row) = (Vec::new(), Cells::default());
            for (number, (shard, _)) in parts.iter().enumerate() {
                while exec.next_row(streams, number, &mut row).await? {
                    if row.get(codecs.len().max(1)) != Some(b"0") {
                        let place = format_args!("shard {}", shard.id);
                        let failure = Failure::not_sent(
                            FailureKind::StalePlan,
                            place,
                            "its primary is being replaced",
                        );
                        return Err(failure);
                    }
                    let image = Image::read(&codecs, |at| row.get(at))?;
                    found.push(Found { shard: Arc::clone(shard), image });
                }
            }
            Ok(found)
        });
        let (found, _) = read.await?;
        exec.vars.diagnostics.new_conditions.truncate(conditions);
        Ok(found)
    }

    /// The shards to ask, in their order, each with the values that may lie there.
    async fn share_out<'s>(
        &self,
        exec: &mut Executor<'_>,
        step: &Request<'_>,
        Search { table, wanted, on, .. }: Search<'s>,
    ) -> Result<Vec<(Arc<Shard>, Vec<&'s Image>)>, Failure> {
        let all_on = |shard: &Arc<Shard>| {
            Vec::from_iter((!wanted.is_empty()).then(|| (shard.clone(), wanted.iter().collect())))
        };
        let serving = step.serving();
        let key = match (on, self.keys.model.distribution(table.name, table.table)) {
            (Some(shard), _) => return Ok(all_on(shard)),
            // Its locks put all writes to a reference table in one order.
            (_, Ok(Distribution::Reference)) => return Ok(all_on(&serving.shards[0])),
            (_, Ok(Distribution::Pinned(id))) => return Ok(all_on(serving.shard_of(&id))),
            (_, Ok(Distribution::Keyed(key))) => key,
            (_, Err(_)) => return Ok(serving.shards.iter().flat_map(all_on).collect()),
        };
        let mut columns = Vec::new();
        for part in &key.parts {
            let codec = ColumnCodec::new(&part.column);
            let place = |image: &Image| match image
                .get(&part.column.name)
                .and_then(|own| own.read.as_ref())
            {
                Some(read) => {
                    part.place(&codec.value(read), Purpose::Compare, exec.vars.charsets())
                }
                None => Placement::Unsure,
            };
            let mut placements = Vec::from_iter(wanted.iter().map(place));
            place_weighed(exec, step, part, &mut placements).await?;
            columns.push(placements.into_iter());
        }
        let join = |_| key.join(columns.iter_mut().filter_map(Iterator::next));
        let placements = Vec::from_iter(wanted.iter().map(join));
        let share = |shard: &Arc<Shard>| {
            let own = wanted
                .iter()
                .zip(&placements)
                .filter(|(_, placement)| placement.may_lie_on(&shard.id.shard));
            let own = Vec::from_iter(own.map(|(image, _)| image));
            (!own.is_empty()).then(|| (shard.clone(), own))
        };
        Ok(serving.shards.iter().filter_map(share).collect())
    }
}
