//! A plan: a tree of operators, and what the session must know of the statement to run it.

use std::sync::Arc;

use super::constraints::Crossing;
use super::op::Op;
use super::point::PointRead;
use crate::sql::control::Verb;
use crate::sql::directives::Directives;
use crate::sql::effects::Scan;
use crate::sql::expr::Constant;
use crate::sql::text::Span;
use crate::wire::error::{ServerError, unsupported};

#[derive(Debug, Clone)]
pub struct Plan {
    /// Its number in the plan cache, under which its [`Op::Branch`]es are kept too.
    pub cached_as: Option<u64>,
    pub verb: Verb,
    /// The keyspace that it runs in; `None` when it names no table and none is selected.
    pub keyspace: Option<Arc<str>>,
    pub root: Op,
    /// Its form, if it may run in a batch with others of this plan.
    pub point: Option<Box<PointRead>>,
    pub scan: Scan,
    /// Entries of a select list that need their own text as an alias once a value is spliced in.
    pub unnamed_items: Vec<Span>,
    /// The literals whose values its branches hold for.
    pub shaping_literals: Vec<usize>,
    pub insert_id: InsertId,
    /// The offset of a query's LIMIT. `FOUND_ROWS()` counts the rows that it skips too.
    pub offset: Option<Constant>,
    /// Whether running it twice does no more than running it once.
    pub reads_only: bool,
    /// Whether any of its queries has `FOR UPDATE` or the like.
    pub has_lock_clause: bool,
    pub uses_tables: bool,
    /// Whether it cannot change the session, as far as the schema tells.
    pub is_plain: bool,
    /// Whether it names only system schemas.
    pub reads_metadata: bool,
    /// Whether it calls a stored function that reads a table, and one that writes.
    pub routine_reads: bool,
    pub routine_writes: bool,
    /// Whether a routine or trigger that it runs may select from a table.
    pub program_selects: bool,
    /// Whether it calls a routine that must run on the shard of the rows that it uses.
    pub needs_own_rows: bool,
    /// Whether it may write a table that has no key.
    pub writes_keyless: bool,
    pub crossing: Crossing,
    /// Whether it calls a function that the gate does not know.
    pub calls_unknown: bool,
    /// Whether it leaves a `HANDLER` open on its connection.
    pub opens_handler: bool,
    /// The keyspaces that it names, if there are several.
    pub keyspaces: Vec<Arc<str>>,
    /// Whether it names a view, which may show tables of any keyspace.
    pub names_views: bool,
    pub directives: Directives,
}

impl Plan {
    pub fn new(verb: Verb, scan: Scan, directives: Directives) -> Self {
        Self {
            cached_as: None,
            reads_only: matches!(verb, Verb::Query | Verb::Describe | Verb::Set | Verb::Do),
            verb,
            keyspace: None,
            root: Op::Any,
            point: None,
            has_lock_clause: false,
            scan,
            unnamed_items: Vec::new(),
            shaping_literals: Vec::new(),
            insert_id: InsertId::Unchanged,
            offset: None,
            uses_tables: false,
            is_plain: false,
            reads_metadata: false,
            routine_reads: false,
            routine_writes: false,
            program_selects: false,
            needs_own_rows: false,
            writes_keyless: false,
            crossing: Crossing::default(),
            calls_unknown: false,
            opens_handler: false,
            keyspaces: Vec::new(),
            names_views: false,
            directives,
        }
    }

    /// For a query that the gate writes, and sends to shards of its own choice.
    pub fn of_own_read(keyspace: &Arc<str>) -> Self {
        let plan = Self::new(Verb::Query, Scan::default(), Directives::default());
        Self { keyspace: Some(keyspace.clone()), uses_tables: true, is_plain: true, ..plan }
    }

    pub fn spans_keyspaces(&self) -> bool {
        !self.keyspaces.is_empty()
    }

    /// Whether it reads tables and does nothing else, so that it does no harm wherever it runs.
    pub fn is_harmless(&self) -> bool {
        self.verb == Verb::Query
            && self.reads_only
            && self.is_plain
            && self.uses_tables
            && !(self.calls_unknown || self.routine_reads || self.reads_metadata)
    }

    /// Whether it writes every copy of a reference table alike.
    pub fn is_broadcast(&self) -> bool {
        matches!(self.root, Op::Broadcast(_))
    }

    /// Whether it goes to every shard as it is, as DDL does.
    pub fn is_for_all_shards(&self) -> bool {
        matches!(self.root, Op::All)
    }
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

pub fn across_shards(feature: &str) -> ServerError {
    unsupported(format_args!(
        "{feature} across shards; add an equality on the shard key, or target one shard with USE `keyspace:shard`"
    ))
}

pub fn uses_ranks() -> ServerError {
    needs_ranks("a full-text rank", "use MATCH only as a condition")
}

pub fn needs_ranks(what: &str, way_out: &str) -> ServerError {
    unsupported(format_args!(
        "{what} on a sharded table, since each shard ranks a row among its own; {way_out}, or ORDER BY \
         the MATCH and accept such ranks with /*vt+ ALLOW_SHARD_RANKS */ after the statement's first word"
    ))
}
