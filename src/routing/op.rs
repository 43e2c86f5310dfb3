//! The operators that a plan is a tree of. An inner one chooses a child by the statement's values; a
//! leaf says what the shards get. The gate runs the leaf, and `VEXPLAIN` prints it.

use std::collections::BTreeSet;
use std::sync::Arc;

use smallvec::SmallVec;

use super::gather::{Gather, Rewrite};
use super::insert::{IdColumn, InsertPlan};
use super::key::{KeyColumn, Placement, Purpose};
use super::lookup::Lookup;
use super::merge::Merge;
use super::range::{KeyspaceId, ShardMap};
use super::shard_key::ShardKey;
use crate::sql::expr::{self, Constant};
use crate::sql::splice::{Outbound, Splice};
use crate::sql::text::{Span, Text};

/// Past so many combinations of their values, a key's later columns narrow nothing.
const MAX_COMBINATIONS: usize = 1000;

#[derive(Debug, Clone)]
pub enum Op {
    /// The one shard that the statement's keys lead to, else its child on all that they lead to.
    Keyed(Keyed),
    /// Its child if the literals at these tokens are zero. Any other would compare a full-text rank.
    IfZero(Vec<usize>, Box<Op>),
    /// A merge or a gather. Most statements never need theirs, so it is planned at its first use, and
    /// then cached with the plan.
    Branch(Strategy),
    /// Every shard gives the same answer, or there is only one.
    Any,
    /// The shard that holds this keyspace id.
    At(KeyspaceId),
    /// The shard that its parent has found.
    OneShard,
    /// Every shard, each for its own rows.
    All,
    /// Each shard runs it, and their results are put end to end.
    Scatter(Option<Limit>),
    /// Each shard runs it, and the gate merges their rows.
    Merge(Box<Merge>),
    /// Its tables' rows are brought to one tablet.
    Gather(Box<Gather>),
    /// Another statement runs in its place.
    Rewrite(Rewrite),
    /// Each row to its own shard.
    Insert(Box<InsertPlan>),
    Broadcast(Broadcast),
    /// The gate could not read it; MySQL may be able to say why.
    Unreadable,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// A merge where that is exact, else a gather.
    Merge,
    Gather,
}

/// A write to a reference table: the same on every shard, with its rows counted once.
#[derive(Debug, Clone, Default)]
pub struct Broadcast {
    /// For an INSERT whose rows need ids.
    pub insert: Option<Box<InsertPlan>>,
    /// Whether which rows or values it writes depends on a search.
    pub searches: bool,
    /// Whether its IGNORE could skip a row in one copy and not in another.
    pub ignores_by_copy: bool,
}

/// What limits the rows of one table that a statement can touch.
#[derive(Debug, Clone)]
pub enum Reach {
    /// For each of the key's first columns, the values that it can have.
    Values(Arc<ShardKey>, Vec<Vec<Constant>>),
    /// The rows that a routine reaches by the key that its parameters hold.
    Arguments(NewKey),
    At(KeyspaceId),
    All,
}

/// A value for each part of a key, which is to be stored.
#[derive(Debug, Clone)]
pub struct NewKey {
    pub key: Arc<ShardKey>,
    pub values: Vec<Constant>,
}

/// Values that a statement names for the first column of a table's shard key.
#[derive(Debug, Clone)]
pub struct NamedKeys {
    pub table: String,
    pub key: Arc<ShardKey>,
    pub values: Vec<Constant>,
}

#[derive(Debug, Clone)]
pub struct Keyed {
    /// One entry for each group of tables whose rows lie together.
    pub groups: Vec<Reach>,
    /// Another key that limits its only group.
    pub lookup: Option<Box<Lookup>>,
    /// The shard keys that an UPDATE leaves its rows with, if it sets one.
    pub new_keys: Vec<NewKey>,
    /// Values that an UPDATE gives to AUTO_INCREMENT columns.
    pub new_ids: Vec<(IdColumn, Constant)>,
    /// A few of its tables whose keys it names, for the count of hot keys.
    pub named: Vec<NamedKeys>,
    /// How it runs when its keys lead to several shards.
    pub across: Box<Op>,
}

/// How a statement has run on several shards, for its statistics.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    Scatter,
    Merge,
    Gather,
}

impl Tier {
    /// A statement that has no tier runs on one shard.
    pub fn label_of(tier: Option<Self>) -> &'static str {
        tier.map_or("one shard", Self::label)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Scatter => "scatter",
            Self::Merge => "merge",
            Self::Gather => "gather",
        }
    }
}

/// Where the values of a statement lead.
#[derive(Debug, Clone)]
pub struct Reached {
    /// There is always one, since even an empty answer has columns.
    pub shards: Shards,
    /// Whether some table is not limited by its key.
    pub unbounded: bool,
    /// Whether a row may get a key of another shard.
    pub may_move: bool,
}

#[derive(Debug, Clone)]
pub struct Limit {
    pub span: Span,
    pub offset: Option<Constant>,
    pub count: Constant,
}

impl Limit {
    /// `span` is what follows the word.
    pub fn of(text: &Text<'_>, span: Span) -> Option<Self> {
        let number = |offset| expr::constant(text, span.start + offset..span.start + offset + 1);
        let (offset, count) = match span.len() {
            1 => (None, number(0)?),
            3 if text.is(span.start + 1, ",") => (Some(number(0)?), number(2)?),
            3 if text.is(span.start + 1, "OFFSET") => (Some(number(2)?), number(0)?),
            _ => return None,
        };
        Some(Self { span, offset, count })
    }

    /// The statement for a shard that must give so many rows, and skip none.
    pub fn widened(&self, mut out: Splice<'_>, wanted: u64) -> Outbound<'static> {
        out.copy(0..self.span.start).push(format!(" {wanted} ")).copy_from(self.span.end);
        out.finish()
    }
}

/// Indices into a [`ShardMap`], ascending.
pub type Shards = SmallVec<[usize; 4]>;

impl NewKey {
    fn place(
        &self,
        place: &mut impl FnMut(&KeyColumn, Constant, Purpose) -> Placement,
    ) -> Placement {
        let parts = self.key.parts.iter().zip(&self.values);
        self.key.join(parts.map(|(part, value)| place(part, *value, Purpose::Store)))
    }
}

/// Adds the shards of the rows whose first columns have these values. Returns false if any may have some.
#[cold]
fn add_by_columns(
    (key, columns): (&ShardKey, &[Vec<Constant>]),
    map: &ShardMap,
    place: &mut impl FnMut(&KeyColumn, Constant, Purpose) -> Placement,
    shards: &mut Shards,
) -> bool {
    let placed = Vec::from_iter(key.parts.iter().zip(columns).map(|(part, values)| {
        let placed = values.iter().map(|value| place(part, *value, Purpose::Compare));
        Vec::from_iter(placed.filter(|own| *own != Placement::Nowhere))
    }));
    let mut prefixes = vec![Vec::new()];
    for (number, column) in placed.iter().enumerate() {
        match column.iter().map(Placement::id).collect::<Option<Vec<_>>>() {
            None if number == 0 => return false,
            Some(ids) if number == 0 || prefixes.len() * ids.len() <= MAX_COMBINATIONS => {
                prefixes = combined(&prefixes, &ids);
            }
            _ => break,
        }
    }
    shards.extend(BTreeSet::from_iter(prefixes.iter().flat_map(|ids| key.shards_from(ids, map))));
    true
}

/// Each of these rows, with each of the values at its end.
pub fn combined<T: Clone>(rows: &[Vec<T>], values: &[T]) -> Vec<Vec<T>> {
    let longer = |row: &Vec<T>, value| [row.as_slice(), std::slice::from_ref(value)].concat();
    rows.iter().flat_map(|row| values.iter().map(move |value| longer(row, value))).collect()
}

impl Keyed {
    pub fn new(groups: Vec<Reach>, across: Op) -> Self {
        let (lookup, new_keys, new_ids, named) = Default::default();
        Self { groups, lookup, new_keys, new_ids, named, across: Box::new(across) }
    }

    pub fn shards(
        &self,
        map: &ShardMap,
        mut place: impl FnMut(&KeyColumn, Constant, Purpose) -> Placement,
    ) -> Reached {
        let mut shards = Shards::new();
        let mut everywhere = false;
        for group in &self.groups {
            match group {
                Reach::All => everywhere = true,
                Reach::At(id) => shards.push(map.find(id)),
                Reach::Arguments(key) => match key.place(&mut place) {
                    Placement::At(id) => shards.push(map.find(&id)),
                    _ => everywhere = true,
                },
                Reach::Values(key, columns) => {
                    let Some(only) = key.only() else {
                        everywhere |= !add_by_columns((key, columns), map, &mut place, &mut shards);
                        continue;
                    };
                    for value in columns.iter().flatten() {
                        match place(only, *value, Purpose::Compare) {
                            Placement::At(id) => shards.push(map.find(&id)),
                            Placement::Nowhere => {}
                            Placement::Weigh(_) | Placement::Unsure => everywhere = true,
                        }
                    }
                }
            }
        }
        if everywhere {
            shards = (0..map.names().len()).collect();
        }
        shards.sort_unstable();
        shards.dedup();
        let may_move = self.new_keys.iter().any(|key| {
            !matches!(key.place(&mut place), Placement::At(id) if shards.iter().all(|shard| *shard == map.find(&id)))
        });
        if shards.is_empty() {
            shards.push(0);
        }
        Reached { shards, unbounded: everywhere, may_move }
    }
}
