//! A plan, and the step from a plan and a statement's values to shards.

use std::sync::Arc;

use smallvec::SmallVec;

use super::insert::{IdColumn, InsertPlan};
use super::key::{Placement, Purpose, ShardKey};
use super::range::{KeyspaceId, ShardMap};
use crate::sql::control::Verb;
use crate::sql::directives::Directives;
use crate::sql::effects::Scan;
use crate::sql::expr::Constant;
use crate::sql::text::Span;
use crate::wire::error::{ServerError, unsupported};

#[derive(Debug, Clone)]
pub struct Plan {
    pub verb: Verb,
    /// The keyspace that it runs in; `None` when it names no table and none is selected.
    pub keyspace: Option<Arc<str>>,
    pub route: Route,
    pub scan: Scan,
    /// Entries of a select list that need their own text as an alias once a fact is spliced in.
    pub unnamed_items: Vec<Span>,
    pub insert_id: InsertId,
    /// Whether running it twice does no more than running it once.
    pub reads_only: bool,
    pub uses_tables: bool,
    /// Whether it cannot change the session, as far as the schema tells.
    pub is_plain: bool,
    /// Whether it names only system schemas.
    pub reads_metadata: bool,
    /// Whether it calls a stored function that reads a table.
    pub routine_reads: bool,
    /// Whether it writes a reference table, and which rows or values depends on a search.
    pub searches_reference: bool,
    /// Whether its IGNORE could skip a row in one copy of a reference table, and not in another.
    pub ignores_by_copy: bool,
    pub spans_keyspaces: bool,
    pub directives: Directives,
}

impl Plan {
    /// Whether it writes every copy of a reference table alike.
    pub fn is_broadcast(&self) -> bool {
        matches!(self.route, Route::Broadcast(_))
    }

    /// Whether it goes to every shard as it is, as DDL does.
    pub fn is_for_all_shards(&self) -> bool {
        matches!(self.route, Route::All)
    }
}

#[derive(Debug, Clone)]
pub enum Route {
    /// Every shard gives the same answer, or there is only one.
    Any,
    /// The shard that holds this keyspace id.
    At(KeyspaceId),
    /// The shards that its keys lead to.
    Keyed(Keyed),
    /// Each row to its own shard.
    Insert(Box<InsertPlan>),
    /// Every shard, with the same effect on each; rows are counted once.
    Broadcast(Option<Box<InsertPlan>>),
    /// Every shard, each for its own rows.
    All,
    /// Its tables' rows are brought to one tablet, whatever its values are.
    Gather,
    /// The gate could not read it; MySQL may be able to say why.
    Unreadable,
}

/// How to learn `LAST_INSERT_ID()` after a statement for which MySQL makes the ids.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InsertId {
    Unchanged,
    FromReply,
    /// The reply names explicit ids too, so it depends on what is given for the column.
    ByValues(Vec<Constant>),
    Ask,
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
    pub across: Tier,
    pub limit: Option<Limit>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    /// Each shard runs it, and their results are put end to end.
    Scatter,
    /// Each shard runs it, and the gate merges their rows if it can do so exactly.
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

/// Indices into a [`ShardMap`], ascending.
pub type Shards = SmallVec<[usize; 4]>;

impl Keyed {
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

pub fn across_shards(feature: &str) -> ServerError {
    unsupported(format_args!(
        "{feature} across shards; add an equality on the shard key, or target one shard with USE `keyspace:shard`"
    ))
}

pub fn moves_row(column: &str) -> ServerError {
    unsupported(format_args!(
        "changing shard key `{column}` so that the row could move to another shard; delete it and insert it again"
    ))
}
