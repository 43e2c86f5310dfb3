//! The operators that a plan is a tree of. An inner one chooses a child by the statement's values; a
//! leaf says what the shards get. The gate runs the leaf, and `VEXPLAIN` prints it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::gather::{Gather, Rewrite};
use super::insert::{IdColumn, InsertPlan};
use super::key::{Placement, Purpose, ShardKey};
use super::merge::Merge;
use super::range::{KeyspaceId, ShardMap};
use crate::sql::expr::{self, Constant};
use crate::sql::splice::{Outbound, Splice};
use crate::sql::text::{Span, Text};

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
    pub is_upsert: bool,
}

/// What limits the rows of one table that a statement can touch.
#[derive(Debug, Clone)]
pub enum Reach {
    Values(Arc<ShardKey>, Vec<Constant>),
    At(KeyspaceId),
    All,
}

#[derive(Debug, Clone)]
pub struct Keyed {
    /// One entry for each group of tables whose rows lie together.
    pub groups: Vec<Reach>,
    /// Values that an UPDATE gives to shard keys.
    pub new_keys: Vec<(Arc<ShardKey>, Constant)>,
    /// Values that an UPDATE gives to AUTO_INCREMENT columns.
    pub new_ids: Vec<(IdColumn, Constant)>,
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

impl Keyed {
    pub fn new(groups: Vec<Reach>, across: Op) -> Self {
        Self { groups, new_keys: Vec::new(), new_ids: Vec::new(), across: Box::new(across) }
    }

    pub fn shards(
        &self,
        map: &ShardMap,
        mut place: impl FnMut(&ShardKey, Constant, Purpose) -> Placement,
    ) -> Reached {
        let mut shards = Shards::new();
        let mut everywhere = false;
        for group in &self.groups {
            match group {
                Reach::All => everywhere = true,
                Reach::At(id) => shards.push(map.find(id)),
                Reach::Values(key, values) => {
                    for value in values {
                        match place(key, *value, Purpose::Compare) {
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
        let may_move = self.new_keys.iter().any(|(key, value)| {
            !matches!(place(key, *value, Purpose::Store), Placement::At(id) if shards.iter().all(|shard| *shard == map.find(&id)))
        });
        if shards.is_empty() {
            shards.push(0);
        }
        Reached { shards, unbounded: everywhere, may_move }
    }
}
