//! AUTO_INCREMENT for tables that lie on several shards. Ids come in blocks that are stored as
//! taken before the first is used, so none can repeat after a crash.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dashmap::DashMap;
use tokio::sync::Mutex;

use crate::backend::failure::Failure;
use crate::catalog::{Directory, Keyspace};
use crate::health::shard::Shard;
use crate::routing::insert::IdColumn;
use crate::sql::quote;
use crate::task::log_failure;
use crate::topology::live::RETRY;
use crate::topology::names::TabletType;
use crate::topology::records::{Counter, counter_key};
use crate::topology::store::Version;
use crate::wire::error::{Code, ServerError};

const FIRST_BLOCK: u128 = 1000;
const MAX_BLOCK: u128 = 1 << 20;
/// Blocks grow until one lasts this long, so that inserts outlive an outage of the store.
const BLOCK_LIFE: Duration = Duration::from_secs(120);
/// How long a look at the shards' highest ids is trusted. Rows can be written behind the gate.
const SURVEY_INTERVAL: Duration = Duration::from_secs(10);

/// `auto_increment_increment` and `auto_increment_offset`.
#[derive(Debug, Clone, Copy)]
pub struct Stride {
    pub step: u64,
    pub offset: u64,
}

impl Stride {
    /// The lowest id of the series that is not below `floor`.
    fn first_from(self, floor: u128) -> u128 {
        let step = u128::from(self.step.max(1));
        let offset = u128::from(if self.offset > self.step { 1 } else { self.offset });
        floor.saturating_sub(offset).next_multiple_of(step) + offset
    }
}

/// The error for rows whose ids would start at `first` and pass the end of the column's type.
///
/// It has MySQL's number. MySQL's counter stops at the type's highest value and offers that again:
/// it is then a duplicate if it is in the series, and else is rounded up out of range. Only when
/// ids run out within a statement, or in a BIGINT UNSIGNED, does MySQL say that there are none.
fn none_left(column: &IdColumn, first: u128, stride: Stride) -> ServerError {
    let IdColumn { table, name, max, .. } = column;
    let end = u128::from(*max);
    let code = if first <= end || *max == u64::MAX {
        Code::NO_MORE_IDS
    } else if stride.first_from(end) == end {
        Code::DUPLICATE
    } else {
        Code::OUT_OF_RANGE
    };
    code.with(format!("`{table}`.`{name}` has no ids left; widen the column"))
}

/// The ids of one table that this gate may hand out.
#[derive(Debug, Default)]
struct Block {
    /// No other gate has ids from here to `end`.
    start: u128,
    next: u128,
    end: u128,
    surveyed: Option<Instant>,
    /// The keyspace's count of switches at that survey. On a single shard MySQL makes the ids.
    switches: u64,
    fetching: bool,
    /// The size of the last block, and when it was asked for.
    last: Option<(u128, Instant)>,
    /// The counter's floor, and the version of the record that it was read from.
    floor: (u128, Option<Version>),
    /// The room that was taken beyond the last given id that lay past the block, and when.
    headroom: Option<(u128, Instant)>,
    /// How many statements and surveys have had a say in `next`.
    turns: u64,
}

/// Which of a statement's rows are stored, or may be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    /// The gate will run the statement again, which must cost it no ids: one MySQL runs it once.
    NotYet,
    Nothing,
    Some,
    All,
}

/// The ids of a statement that lie far above all that are reserved. The counter goes past them only
/// once they are stored, so that a failed INSERT of a huge id uses up nothing.
#[derive(Debug, Default)]
#[must_use = "see Ids::settle"]
pub struct Pending {
    highest: Option<u128>,
    /// The stored counter before and after ids were made to follow one of those.
    reserved: Option<(u128, u128)>,
    turn: Turn,
}

/// A statement's turn at a [`Block`].
#[derive(Debug, Default, Clone, Copy)]
struct Turn {
    number: u64,
    next_before: u128,
}

impl Block {
    fn begin_turn(&mut self) -> Turn {
        self.turns += 1;
        Turn { number: self.turns, next_before: self.next }
    }

    /// Takes back the ids of the last turn. After a later one, a row may have any of them.
    fn undo(&mut self, turn: Turn) {
        if self.turns == turn.number {
            self.next = turn.next_before.max(self.start);
        }
    }

    /// The first of `count` ids, if they fit.
    fn take(&mut self, count: u64, stride: Stride) -> Option<u128> {
        let first = stride.first_from(self.next);
        let after =
            first + u128::from(count.saturating_sub(1)) * u128::from(stride.step.max(1)) + 1;
        (after <= self.end).then(|| self.next = after).map(|()| first)
    }

    /// How many ids to reserve beyond a given one that lies past the block. It doubles while such ids
    /// keep coming, so that few of them write the store.
    fn next_headroom(&mut self, now: Instant, max: u128) -> u128 {
        let jump = self.next.saturating_sub(self.end);
        let headroom = match self.headroom {
            Some((last, then)) if now - then < BLOCK_LIFE => 2 * (last + jump),
            _ => 0,
        };
        // A restart skips what is left of it.
        let headroom = headroom.min(max.saturating_sub(self.next) / 16);
        self.headroom = Some((headroom, now));
        headroom
    }

    fn absorb(&mut self, reserved: Range<u128>) {
        if reserved.start > self.end {
            (self.start, self.next) = (reserved.start, self.next.max(reserved.start));
        }
        if reserved.start >= self.end {
            self.end = reserved.end;
        }
    }
}

#[derive(Clone)]
struct Sequence {
    directory: Arc<Directory>,
    keyspace: Arc<str>,
    column: IdColumn,
    key: String,
}

impl Sequence {
    /// A small type gets small blocks, since a restart skips the rest of one.
    fn block_size(&self, block: &Block) -> u128 {
        block
            .last
            .map_or(FIRST_BLOCK, |(size, _)| size)
            .min(u128::from(self.column.max / 10_000).clamp(1, MAX_BLOCK))
    }

    /// Keeps every gate from handing out an id below `floor`.
    async fn raise_floor(&self, floor: u128) -> Result<()> {
        let raise = |counter: &mut Option<Counter>| {
            counter.iter_mut().for_each(|counter| counter.floor = counter.floor.max(floor));
            Ok(())
        };
        self.directory.topology.edit(&self.key, raise).await
    }

    async fn reserve(&self, at_least: u128, count: u128) -> Result<Range<u128>> {
        Ok(self.advance(at_least, count).await?.1)
    }

    /// Returns the stored counter as it was, and the ids that are reserved.
    async fn advance(&self, at_least: u128, count: u128) -> Result<(u128, Range<u128>)> {
        let reserve = |counter: &mut Option<Counter>| {
            let counter = counter.get_or_insert_default();
            let start = counter.next.max(at_least).max(1);
            Ok((std::mem::replace(&mut counter.next, start + count), start..start + count))
        };
        self.directory
            .topology
            .edit(&self.key, reserve)
            .await
            .context("cannot reserve AUTO_INCREMENT ids")
    }

    /// Ids from here on are [`Pending`]. It is far enough ahead that no gate will make such an id
    /// while one statement runs.
    fn horizon(&self, block: &Block) -> u128 {
        let stored = self.directory.topology.peek::<Counter>(&self.key).unwrap_or_default().next;
        let margin = u128::from(self.column.max / 64).min(2 * MAX_BLOCK);
        stored.max(block.end).max(block.next) + margin
    }

    /// Gives ids to a run of rows from `block`. Returns the stored counter before and after the last
    /// reservation, if it has taken one of `spare` more ids than it needs.
    async fn fill(
        &self,
        block: &mut Block,
        run: &mut [Option<i128>],
        stride: Stride,
        spare: u128,
    ) -> Result<Option<(u128, u128)>, Failure> {
        let count = run.len() as u64;
        let span = u128::from(count - 1) * u128::from(stride.step);
        // MySQL never makes the highest BIGINT UNSIGNED, which stands for a failure there.
        let highest = u128::from(self.column.max.min(u64::MAX - 1));
        if block.next + span > highest {
            return Err(none_left(&self.column, stride.first_from(block.next), stride).into());
        }
        let mut reserved = None;
        let first = loop {
            if let Some(first) = block.take(count, stride) {
                break first;
            }
            let (before, range) =
                self.advance(block.next, span + u128::from(stride.step) + spare).await?;
            reserved = Some((before, range.end));
            block.absorb(range);
        };
        if first + span > highest {
            return Err(none_left(&self.column, first, stride).into());
        }
        for (index, id) in (0..).zip(run) {
            *id = Some((first + index * u128::from(stride.step)) as i128);
        }
        Ok(reserved)
    }

    /// The lowest id above every row. A shard that is down is left out if the stored counter has been
    /// above its rows since the last reshard; on a single shard MySQL makes ids without it.
    async fn survey(&self) -> Result<u128> {
        let (table, topology) = (&self.column.table, &self.directory.topology);
        let (view, mut floor) = (self.directory.view(), 1);
        let switches =
            view.keyspaces.get(&self.keyspace).map_or(0, |keyspace| keyspace.record.last_move());
        let stored =
            topology.peek(&self.key).is_some_and(|counter: Counter| counter.switches >= switches);
        for shard in view
            .keyspaces
            .get(&self.keyspace)
            .iter()
            .flat_map(|keyspace| &keyspace.serving(TabletType::Primary).shards)
        {
            match self.survey_shard(shard).await {
                Ok(next) => floor = floor.max(next),
                Err(_) if stored => {}
                Err(error) => {
                    return Err(error.context(format!("cannot find the highest id of `{table}`")));
                }
            }
        }
        if !stored && topology.is_reachable() {
            let raise = |counter: &mut Option<Counter>| {
                let counter = counter.get_or_insert_default();
                (counter.next, counter.switches) =
                    (counter.next.max(floor), counter.switches.max(switches));
                Ok(())
            };
            log_failure("raise an id counter", topology.edit(&self.key, raise).await);
        }
        Ok(floor)
    }

    async fn survey_shard(&self, shard: &Shard) -> Result<u128> {
        let (IdColumn { table, name, max, is_native }, mut admin) =
            (&self.column, self.directory.primary(shard).await?);
        let (database, table_text) = (quote::text(&self.keyspace), quote::text(table));
        let counter = format!(
            "SELECT IFNULL(auto_increment, 1) FROM information_schema.tables WHERE table_schema = {database} AND table_name = {table_text}"
        );
        // This waits for no LOCK TABLES, which the client that needs the id may hold. MySQL's
        // counter is above every row until it stops at the type's end.
        let counter: u64 = admin.row(counter).await?;
        if *is_native && counter < *max {
            return Ok(counter.into());
        }
        let [name, database, table] = [name.as_str(), &self.keyspace, table].map(quote::name);
        let highest = format!(
            "SELECT CAST(GREATEST(IFNULL(MAX({name}) + 1.0, 1), {counter}) AS DECIMAL(30)) FROM {database}.{table}"
        );
        Ok(admin.row::<String>(highest).await?.parse()?)
    }

    async fn fetch_ahead(self, block: Arc<Mutex<Block>>, size: u128, survey: bool) {
        let floor = if survey { self.survey().await.ok() } else { None };
        let reserved = self.reserve(floor.unwrap_or(1), size).await;
        if reserved.is_err() {
            tokio::time::sleep(RETRY).await;
        }
        let mut block = block.lock().await;
        block.fetching = false;
        block.surveyed = block.surveyed.map(|then| floor.map_or(then, |_| Instant::now()));
        block.turns += u64::from(floor.is_some());
        block.next = block.next.max(floor.unwrap_or(1));
        reserved.into_iter().for_each(|reserved| block.absorb(reserved));
    }
}

pub struct Ids {
    directory: Arc<Directory>,
    blocks: DashMap<String, Arc<Mutex<Block>>>,
}

impl Ids {
    pub fn new(directory: Arc<Directory>) -> Self {
        Self { directory, blocks: DashMap::new() }
    }

    /// Fills each `None` of one statement with a new id, above the given ids before it.
    pub async fn assign(
        &self,
        keyspace: &Keyspace,
        column: &IdColumn,
        ids: &mut [Option<i128>],
        stride: Stride,
    ) -> Result<Pending, Failure> {
        self.advance(keyspace, column, ids, stride, false).await
    }

    /// Keeps later ids above one that is stored.
    pub async fn raise_past(
        &self,
        keyspace: &Keyspace,
        column: &IdColumn,
        id: i128,
    ) -> Result<(), Failure> {
        let stride = Stride { step: 1, offset: 1 };
        self.advance(keyspace, column, &mut [Some(id)], stride, true).await.map(drop)
    }

    /// Follows [`Self::assign`] when its statement has ended. The next survey of the table makes up
    /// for a failure here.
    pub async fn settle(
        &self,
        keyspace: &Keyspace,
        column: &IdColumn,
        pending: Pending,
        stored: Stored,
    ) {
        if pending.highest.is_none() && stored != Stored::NotYet {
            return;
        }
        let settle = async {
            let sequence = self.sequence(keyspace, column).await?;
            if stored == Stored::NotYet
                && let Some(block) = self.block(&sequence.key)
            {
                block.lock().await.undo(pending.turn);
            }
            let Some(highest) = pending.highest else { return Ok(()) };
            let highest = match (stored, pending.reserved) {
                (Stored::NotYet | Stored::Nothing, None) => return Ok(()),
                // The ids go back unless someone has reserved others since.
                (Stored::NotYet | Stored::Nothing, Some((before, after))) => {
                    let give_back = |counter: &mut Option<Counter>| {
                        if let Some(counter) =
                            counter.as_mut().filter(|counter| counter.next == after)
                        {
                            counter.next = before;
                        }
                        Ok(())
                    };
                    return Ok(self.directory.topology.edit(&sequence.key, give_back).await?);
                }
                // Only MySQL's own counters tell which rows it has taken.
                (Stored::Some, _) if column.is_native => highest.min(sequence.survey().await? - 1),
                _ => highest,
            };
            self.raise_past(keyspace, column, highest as i128).await
        };
        if let Err(Failure { error, .. }) = settle.await {
            tracing::warn!(table = column.table, %error, "cannot update the id counter");
        }
    }

    async fn sequence(&self, keyspace: &Keyspace, column: &IdColumn) -> Result<Sequence> {
        Ok(Sequence {
            directory: self.directory.clone(),
            keyspace: keyspace.name.clone(),
            column: column.clone(),
            key: counter_key(&keyspace.name, self.counter(keyspace, &column.table).await?),
        })
    }

    /// With `are_stored`, the given ids are those of rows that exist.
    async fn advance(
        &self,
        keyspace: &Keyspace,
        column: &IdColumn,
        ids: &mut [Option<i128>],
        stride: Stride,
        are_stored: bool,
    ) -> Result<Pending, Failure> {
        let sequence = self.sequence(keyspace, column).await?;
        let shared = self.blocks.entry(sequence.key.clone()).or_default().clone();
        let (mut block, topology) = (shared.lock().await, &self.directory.topology);
        let (size, version) = (sequence.block_size(&block), topology.version(&sequence.key));
        if block.floor.1 != version {
            block.floor =
                (topology.peek::<Counter>(&sequence.key).unwrap_or_default().floor, version);
            block.next = block.next.max(block.floor.0);
        }
        let given = ids.iter().flatten().filter_map(|id| u128::try_from(*id).ok());
        let lowest_given = given.filter(|id| *id >= block.floor.0.max(1)).min();
        if block.surveyed.is_none() || block.switches < keyspace.record.last_move() {
            block.next = block.next.max(sequence.survey().await?);
            (block.surveyed, block.switches) = (Some(Instant::now()), keyspace.record.last_move());
        }
        let mut pending = Pending { turn: block.begin_turn(), ..Pending::default() };
        for run in ids.chunk_by_mut(|a, b| a.is_none() == b.is_none()) {
            let given = run.iter().flatten().filter(|id| (1..=column.max.into()).contains(*id));
            match (run[0], given.max().map(|id| *id as u128), pending.highest) {
                (Some(_), None, _) => {}
                (Some(_), Some(id), _)
                    if are_stored || id < block.end || id < sequence.horizon(&block) =>
                {
                    block.next = block.next.max(id + 1);
                }
                (Some(_), highest, _) => pending.highest = pending.highest.max(highest),
                (None, _, None) => drop(sequence.fill(&mut block, run, stride, size).await?),
                (None, _, Some(highest)) => {
                    let mut aside = Block { next: highest + 1, ..Block::default() };
                    pending.reserved = sequence.fill(&mut aside, run, stride, 0).await?;
                    pending.highest = Some(aside.next - 1);
                }
            }
        }
        // A row with an id of its own does not depend on the store: the next survey finds it.
        if topology.is_reachable() {
            if block.next > block.end {
                // The first block of a table starts at no jump.
                let is_jump = block.end > 0;
                let headroom = if is_jump {
                    block.next_headroom(Instant::now(), column.max.into())
                } else {
                    0
                };
                if let Ok(reserved) = sequence.reserve(block.next, size + headroom).await {
                    block.absorb(reserved);
                }
            }
            // Such an id may lie in another gate's block.
            if lowest_given.is_some_and(|id| id < block.start) {
                log_failure("raise an id counter", sequence.raise_floor(block.start).await);
            }
        }
        if pending.reserved.is_none()
            && block.end.saturating_sub(block.next) < size / 2
            && !std::mem::replace(&mut block.fetching, true)
        {
            let used_up_soon = block.last.is_some_and(|(_, then)| then.elapsed() < BLOCK_LIFE);
            block.last = Some((if used_up_soon { size * 2 } else { size }, Instant::now()));
            let survey = block.surveyed.is_some_and(|then| then.elapsed() > SURVEY_INTERVAL);
            let size = sequence.block_size(&block);
            tokio::spawn(sequence.fetch_ahead(shared.clone(), size, survey));
        }
        Ok(pending)
    }

    fn block(&self, key: &str) -> Option<Arc<Mutex<Block>>> {
        self.blocks.get(key).map(|block| block.clone())
    }

    async fn counter(&self, keyspace: &Keyspace, table: &str) -> Result<u64> {
        if let Some(number) = keyspace.record.counters.get(table) {
            return Ok(*number);
        }
        let topology = &self.directory.topology;
        topology
            .edit_keyspace(&keyspace.name, |record| {
                Ok(*record.counters.entry(table.into()).or_insert_with(|| {
                    record.last_counter += 1;
                    record.last_counter
                }))
            })
            .await
    }

    /// Makes the next id come after a new look at the table, which DDL may have changed.
    pub async fn resurvey(&self, keyspace: &str, counter: u64) {
        if let Some(block) = self.block(&counter_key(keyspace, counter)) {
            block.lock().await.surveyed = None;
        }
    }

    /// Forgets the counter of a table that is gone.
    pub async fn retire(&self, keyspace: &str, counter: u64) -> Result<()> {
        let key = counter_key(keyspace, counter);
        self.blocks.remove(&key);
        self.directory
            .topology
            .edit(&key, |counter: &mut Option<Counter>| Ok(counter.take()))
            .await
            .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_hands_out_only_what_was_reserved() {
        let (mut block, one) = (Block::default(), Stride { step: 1, offset: 1 });
        block.absorb(1..4);
        assert_eq!((block.take(2, one), block.take(2, one)), (Some(1), None));
        block.absorb(4..8);
        assert_eq!(block.take(2, one), Some(3), "adjoining blocks leave no gap");
        block.absorb(100..200);
        block.absorb(8..100);
        assert_eq!(block.take(2, Stride { step: 10, offset: 5 }), Some(105));
        assert_eq!(block.take(1, one), Some(116));
    }

    #[test]
    fn ids_go_back_only_if_they_are_the_last_and_the_blocks_own() {
        let (mut block, one) = (Block::default(), Stride { step: 1, offset: 1 });
        block.absorb(1..10);
        let [first, second] = [(); 2].map(|()| (block.begin_turn(), block.take(2, one)).0);
        block.undo(first);
        assert_eq!(block.next, 5);
        block.undo(second);
        assert_eq!(block.next, 3);
        let third = block.begin_turn();
        block.absorb(100..200);
        block.take(20, one);
        block.undo(third);
        assert_eq!(block.next, 100);
    }
}
