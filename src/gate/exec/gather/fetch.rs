//! Fills a gather's copies: asks the shards for each table's rows, and stores them in batches.
//! The gate holds one batch and the join keys, never a table.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::lessons::{Lessons, choose_fallback, shards_differ};
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::budget::Reservation;
use crate::gate::exec::evaluate::place_weighed;
use crate::gate::exec::executor::{BATCH_BYTES, Scratch, ShardStreams};
use crate::gate::exec::{Executor, Order, Part, route};
use crate::gate::session::diagnostics::strict_error;
use crate::gate::session::request::{Bindings, Request};
use crate::health::shard::Shard;
use crate::routing::gather::{Fetch, Gather, KeySource, Keys, Oddities, Output};
use crate::routing::key::{Placement, Purpose};
use crate::routing::op::Op;
use crate::routing::plan::Plan;
use crate::sql::splice::Outbound;
use crate::wire::cells::Cells;
use crate::wire::error::Code;
use crate::wire::field;
use crate::wire::rows::Column;

/// At this scale MySQL may have kept more digits of a sum than it shows.
const MAX_SCALE: u8 = 30;
/// With fewer rows than this, no order of joins costs much.
const ROWS_WORTH_ANALYZING: u64 = 2000;
/// Several shards may give the same member of a set. So much memory goes to storing it once, and each
/// row takes about so much beside its own size.
const MAX_SEEN_BYTES: usize = 1 << 20;
const SEEN_ROW_BYTES: usize = 64;

/// What the statement must know of its fetches.
#[derive(Default)]
pub(super) struct Filled {
    /// SQL for the type of each sum that the shards have worked out.
    pub sum_types: Vec<Vec<u8>>,
    pub passed_over_shards: u16,
    /// Whether the last fetches were saved, and the statement runs on their shard.
    pub takes_shortcut: bool,
}

/// The fetches of one statement, and what they have brought so far.
struct Filling<'a> {
    gather: &'a Gather,
    /// The request as it runs on the copies.
    on_copies: Request<'a>,
    scratch: &'a mut Scratch,
    rows: u64,
    bytes: u64,
    keys: BTreeMap<KeySource, Keys>,
    memory: Reservation,
    filled: Filled,
}

/// A shard that a fetch asks, and the shard keys that are its own, if join keys lead there.
type Asked<'a> = (&'a Arc<Shard>, Option<Keys>);

pub(super) async fn fill_copies(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    scratch: &mut Scratch,
    lessons: &mut Lessons,
) -> Result<Filled, Failure> {
    let mut filling = Filling {
        gather,
        on_copies: Request { plan: &gather.on_copies, ..request.clone() },
        scratch,
        rows: 0,
        bytes: 0,
        keys: BTreeMap::new(),
        memory: exec.reservation(),
        filled: Filled::default(),
    };
    for (number, fetch) in gather.fetches.iter().enumerate() {
        filling
            .keys
            .extend(fetch.leading.iter().map(|&column| ((number, column), Keys::default())));
        let step = &exec.step(request, &fetch.plan)?;
        exec.vars.diagnostics.trace_as(|| format!("gather into {}", fetch.label()));
        let asked = filling.shards(exec, step, fetch).await?;
        if let ([(shard, _)], Some(shortcut)) = (asked.as_slice(), &gather.shortcut)
            && shortcut.fetch == number
            && may_take_shortcut(exec, request)
            && exec.move_scratch(request, filling.scratch, shard).await?
        {
            return Ok(Filled { takes_shortcut: true, ..filling.filled });
        } else if asked.is_empty() {
            filling.scratch.add_table(&fetch.copy);
            continue;
        }
        let conditions = exec.vars.diagnostics.new_conditions.len();
        let passed_over = match filling.fetch(exec, step, (number, fetch), &asked).await {
            Ok(passed_over) => passed_over,
            Err(failure) => {
                return Err(choose_fallback(exec, request, fetch, failure, lessons).await);
            }
        };
        // The statement itself raises again what its conditions raised on the shards.
        let raised = &mut exec.vars.diagnostics.new_conditions;
        let end = raised.len().saturating_sub(passed_over).max(conditions);
        let warning = raised.drain(conditions..end).find_map(|condition| strict_error(&condition));
        filling.filled.passed_over_shards =
            filling.filled.passed_over_shards.saturating_add(passed_over as u16);
        let Some(warning) = warning else { continue };
        let is_strict = !matches!(gather.output, Output::Reply)
            && !gather.ignores
            && request.sql_mode(exec.vars).is_strict();
        if fetch.is_rewritten {
            lessons.fallbacks.no_rewrites = true;
        } else if is_strict && fetch.has_filter() {
            // The row that has earned it may be filtered out, but must make the statement fail.
            lessons.fallbacks.no_filters = true;
            lessons.strict_error = Some(warning.clone());
        } else {
            continue;
        }
        return Err(Failure::new(FailureKind::UnsafePlan, warning));
    }
    if filling.rows >= ROWS_WORTH_ANALYZING && gather.fetches.len() > 2 {
        exec.analyze_scratch(&filling.on_copies, filling.scratch).await?;
    }
    Ok(filling.filled)
}

/// Whether a connection outside the session would read what the session's own does.
fn may_take_shortcut(exec: &Executor<'_>, request: &Request<'_>) -> bool {
    exec.is_stateless()
        && exec.txn().autocommits()
        && !exec.tolerates_errors(request)
        && request.isolation(exec.vars) != Some("SERIALIZABLE")
}

/// The shards that a fetch's plan leads to, and whether no key limits it. One that `locks` rows of a
/// reference table does so on the first shard, whose locks put all writes to that table in one order.
pub async fn planned_shards<'a>(
    exec: &mut Executor<'_>,
    step: &Request<'a>,
    locks: bool,
) -> Result<(Vec<&'a Arc<Shard>>, bool), Failure> {
    let all = &step.serving().shards;
    if let Some(shard) = step.targeted {
        return Ok((vec![shard], false));
    }
    match step.plan {
        Plan { root: Op::Keyed(keyed), .. } => {
            let reached = route::reach(exec, step, keyed).await?;
            Ok((reached.shards.iter().map(|&index| &all[index]).collect(), reached.unbounded))
        }
        _ if locks => Ok((vec![&all[0]], false)),
        _ => Ok((vec![exec.any_shard(step)], false)),
    }
}

/// The type of a sum, if adding such sums is exact.
fn sum_type(column: &Column) -> Option<String> {
    let marks = u32::from(column.decimals > 0) + u32::from(!column.is_unsigned());
    let precision = column.length.saturating_sub(marks).clamp(column.decimals.max(1).into(), 65);
    (column.kind == field::NEWDECIMAL && column.decimals < MAX_SCALE)
        .then(|| format!("decimal({precision},{})", column.decimals))
}

impl Filling<'_> {
    /// No shard if the join keys show that no row can play a part.
    async fn shards<'a>(
        &self,
        exec: &mut Executor<'_>,
        step: &Request<'a>,
        fetch: &Fetch,
    ) -> Result<Vec<Asked<'a>>, Failure> {
        // The type of a sum must be asked for even then.
        let none = |exec: &Executor<'_>| match fetch.sums.is_empty() {
            true => Vec::new(),
            false => vec![(exec.any_shard(step), fetch.keyed_by.as_ref().map(|_| Keys::default()))],
        };
        if fetch.is_needless(&|source| self.keys.get(&source)) {
            return Ok(none(exec));
        }
        let (planned, mut is_unbounded) = planned_shards(exec, step, fetch.locks()).await?;
        let mut asked: Vec<Asked<'a>> = planned.into_iter().map(|shard| (shard, None)).collect();
        if let Some((key, source)) = &fetch.keyed_by
            && let Some(keys) = self.keys.get(source)
            && let Some(values) = keys.values()
        {
            let codec = &self.gather.fetches[source.0].copy.columns[source.1];
            let place =
                |value| key.place(&codec.value(value), Purpose::Compare, exec.vars.charsets());
            let mut placements: Vec<Placement> = values.map(place).collect();
            place_weighed(exec, step, key, &mut placements).await?;
            is_unbounded &= placements.contains(&Placement::Unsure);
            asked.retain_mut(|(shard, own)| {
                let keys = keys.only(|at| placements[at].may_lie_on(&shard.id.shard));
                !own.insert(keys).is_empty()
            });
        }
        if is_unbounded && asked.len() > 1 {
            route::check_scatter(exec, step)?;
        }
        Ok(if asked.is_empty() { none(exec) } else { asked })
    }

    /// Returns how many shards were passed over.
    async fn fetch(
        &mut self,
        exec: &mut Executor<'_>,
        step: &Request<'_>,
        (number, fetch): (usize, &Fetch),
        asked: &[Asked<'_>],
    ) -> Result<usize, Failure> {
        let limit =
            exec.caller.gate.settings().gather.rows.saturating_sub(self.rows).saturating_add(1);
        let query = |own: Option<&Keys>| {
            let is_own =
                |source| fetch.keyed_by.as_ref().is_some_and(|(_, keyed)| *keyed == source);
            let keys = |source| own.filter(|_| is_own(source)).or_else(|| self.keys.get(&source));
            fetch.query(step.splice(), limit, &keys)
        };
        // Shards that have no keys of their own share one query.
        let own = |(at, (_, keys)): (usize, &Asked<'_>)| {
            (at == 0 || keys.is_some()).then(|| query(keys.as_ref()))
        };
        let queries: Vec<Outbound<'_>> = asked.iter().enumerate().filter_map(own).collect();
        let parts: Vec<Part<'_>> =
            asked.iter().map(|(shard, _)| *shard).zip(queries.iter().cycle()).collect();
        // A statement without parameters is not worth preparing, since its keys vary.
        let bindings = if queries.iter().any(Outbound::has_parameters) {
            step.bindings
        } else {
            Bindings::None
        };
        let step = &Request { bindings, ..step.clone() };
        let order = if fetch.locks() { Order::InTurn } else { Order::AtOnce };
        let read = exec.read_streams(step, &parts, order, async |exec, streams| {
            self.store(exec, (number, fetch), streams).await?;
            Ok(streams.passed_over())
        });
        Ok(read.await?.0)
    }

    async fn store(
        &mut self,
        exec: &mut Executor<'_>,
        (number, fetch): (usize, &Fetch),
        streams: &mut ShardStreams,
    ) -> Result<(), Failure> {
        if streams.columns_differ {
            let cause = Code::GENERAL.with("its columns have other types");
            return Err(shards_differ(fetch, &cause.into()));
        }
        let mut types = Vec::new();
        for &(column, blank) in &fetch.sums {
            let inexact =
                || Failure::new(FailureKind::UnsafePlan, Code::GENERAL.with("a sum is not exact"));
            let declared =
                streams.format.columns.get(column).and_then(sum_type).ok_or_else(inexact)?;
            let blanks = &mut self.filled.sum_types;
            blanks.resize(blanks.len().max(blank + 1), Vec::new());
            blanks[blank] = declared.clone().into();
            types.push((column, declared));
        }
        let retyped = (!types.is_empty()).then(|| fetch.copy.retyped(types.into_iter()));
        let copy = retyped.as_ref().unwrap_or(&fetch.copy);
        self.scratch.add_table(copy);
        let limits = exec.caller.gate.settings().gather;
        let (mut row, mut batch, mut oddities) =
            (Cells::default(), Vec::new(), Oddities::default());
        let (mut seen, mut seen_bytes) = (HashSet::new(), 0);
        for stream in 0..streams.len() {
            while exec.next_row(streams, stream, &mut row).await? {
                self.rows += 1;
                self.bytes += row.packet.len() as u64;
                limits.check(self.rows, self.bytes)?;
                if fetch.is_set && seen.contains(&row.packet) {
                    continue;
                } else if fetch.is_set && seen_bytes < MAX_SEEN_BYTES {
                    seen_bytes += SEEN_ROW_BYTES + row.packet.len();
                    seen.insert(row.packet.clone());
                }
                // A row takes its own size, and twice that as text in the batch.
                let keys: usize = self.keys.values().map(Keys::size_bytes).sum();
                let held = (keys
                    + seen_bytes
                    + self.scratch.unsent_bytes()
                    + batch.len()
                    + 3 * row.packet.len()) as u64;
                exec.reserve(&mut self.memory, held.min(self.bytes)).await?;
                batch.extend_from_slice(if batch.is_empty() { b"" } else { b"," });
                for (column, codec) in copy.columns.iter().enumerate() {
                    batch.push(if column == 0 { b'(' } else { b',' });
                    let own = codec.put(row.get(column), streams.format.binary, &mut batch);
                    oddities.add(own.map_err(|_| Failure::misfit())?);
                }
                batch.push(b')');
                for &column in &fetch.leading {
                    if let (Some(keys), Some(value)) =
                        (self.keys.get_mut(&(number, column)), row.get(column))
                    {
                        keys.add(&copy.columns[column], value);
                    }
                }
                if batch.len() >= BATCH_BYTES {
                    let full = (copy.insert(&batch, oddities), oddities.blanks);
                    (batch, oddities) = Default::default();
                    exec.store_on_scratch(&self.on_copies, self.scratch, full).await?;
                }
            }
        }
        match batch.is_empty() {
            true => Ok(()),
            false => {
                exec.store_on_scratch(
                    &self.on_copies,
                    self.scratch,
                    (copy.insert(&batch, oddities), oddities.blanks),
                )
                .await
            }
        }
    }
}
