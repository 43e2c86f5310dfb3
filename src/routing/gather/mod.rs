//! Plans a statement that no shard can run for its own rows. Each use of a table gets a temporary
//! copy on one tablet, and MySQL runs the statement there. A copy may hold rows that play no part,
//! but must never lack one that does.

mod columns;
mod expand;
mod fetch;
mod filter;
mod json;
mod links;
mod local;
mod order;
mod partial;
mod rename;
mod scratch;
mod staging;
mod target;
mod transport;
mod upsert;
mod view_write;

use self::columns::{Computed, Names};
pub use self::expand::{Rewrite, expand};
pub use self::fetch::{Fetch, KeySource, Keys};
use self::partial::Grouping;
pub use self::scratch::ScratchTable;
pub use self::staging::Staging;
pub use self::target::{Changed, Target};
pub use self::transport::{ColumnCodec, Oddities};
pub use self::upsert::Extras;
use super::colocate::Colocation;
use super::op::Op;
use super::plan::{InsertId, Plan};
use super::planner::{Context, PlanError};
use super::schema::Table;
use super::scope::Scope;
use crate::sql::control::Verb;
use crate::sql::outline::Change;
use crate::sql::template::{Replacement, Template};
use crate::sql::text::{ObjectName, Span, Text};
use crate::wire::error::{ServerError, unsupported};

const MAX_COPIES: usize = 256;

/// What a gather depends on besides its statement.
#[derive(Debug, Clone, Copy)]
pub struct Setting<'a> {
    pub context: Context<'a>,
    pub plan: &'a Plan,
    /// The session's temporary tables that the statement names.
    pub temporary: &'a [(ObjectName, Table)],
    pub locks_sources: bool,
    pub fallbacks: Fallbacks,
}

/// What an earlier try has shown not to hold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fallbacks {
    /// The shards cannot take a part of the statement over: it has warned or failed there.
    pub no_rewrites: bool,
    /// A shard did not understand a condition outside its statement, or must not be the one to test it.
    pub no_filters: bool,
    /// Two shards have the same value in a unique key.
    pub no_unique_keys: bool,
}

/// What becomes of the statement's work on the copies.
#[derive(Debug, Clone)]
pub enum Output {
    /// Its result is the client's.
    Reply,
    Insert(Box<Staging>),
    Change(Vec<Target>),
}

#[derive(Debug, Clone)]
pub struct Gather {
    /// In the order in which they run.
    pub fetches: Vec<Fetch>,
    /// The statement for the copies. Its blanks are the types of the sums that shards work out.
    pub statement: Template,
    pub shortcut: Option<Shortcut>,
    pub output: Output,
    /// The plan of `statement`, which changes nothing but copies.
    pub on_copies: Plan,
    /// Whether two of its tables lie together, and so must be read at one moment, as a join on their
    /// shard would.
    pub needs_snapshot: bool,
    /// MySQL 8.4 can lose the WHERE of `NOT IN (SELECT … FROM d WHERE …)` where `d` is a query with a
    /// LIMIT, unless it materializes the subquery. The few rows of a copy would lead it not to.
    pub may_lose_condition: bool,
    /// Whether it is an UPDATE or a DELETE that `sql_safe_updates` could refuse.
    pub may_be_unsafe: bool,
    pub ignores: bool,
}

/// If a fetch turns out to ask one shard, the statement can run there, on the copies so far and on
/// that shard's own tables in the place of the others.
#[derive(Debug, Clone)]
pub struct Shortcut {
    /// The first fetch that it saves.
    pub fetch: usize,
    pub statement: Template,
}

struct Builder<'a> {
    scope: &'a Scope<'a>,
    setting: Setting<'a>,
    colocation: Colocation<'a>,
    /// For each of the outline's tables, the table that is copied for it or written.
    tables: Vec<Option<&'a Table>>,
    names: Names,
}

/// One use of a table, and what its shards do in the statement's place.
struct Part<'a> {
    table: usize,
    definition: &'a Table,
    filter: Option<Template>,
    /// Whether the filter has a subquery, which knows the table by its alias.
    has_subquery: bool,
    /// The conditions that only the shards test.
    absorbed: Vec<Span>,
    first_rows: Option<Template>,
    grouping: Option<Grouping<'a>>,
    computed: Vec<Computed>,
    /// What the statement says in the place of what they have worked out.
    edits: Vec<Replacement>,
    lock: String,
}

impl Gather {
    pub(super) fn plan(scope: &Scope<'_>, setting: Setting<'_>) -> Result<Self, PlanError> {
        check(scope, setting.plan)?;
        let tables =
            scope.outline.tables.iter().zip(&scope.stored).map(|(used, stored)| match stored {
                Some(stored) => Some(&*stored.table),
                None => setting.temporary_table(used.name.as_ref()?),
            });
        let (colocation, names) = (Colocation::new(scope), Names::of(scope));
        Ok(Builder { scope, setting, colocation, tables: tables.collect(), names }.build()?)
    }

    pub(super) fn for_load(text: &Text<'_>, setting: Setting<'_>) -> Result<Self, PlanError> {
        let (staging, statement) = Staging::for_load(text, setting)?;
        Ok(Self::new(setting.plan, statement, Output::Insert(Box::new(staging))))
    }

    fn new(plan: &Plan, statement: Template, output: Output) -> Self {
        let mut on_copies = Plan {
            root: Op::Any,
            reads_only: true,
            insert_id: InsertId::Unchanged,
            ..plan.clone()
        };
        on_copies.scan.effects.counts_found_rows |= plan.offset.is_some();
        Self {
            fetches: Vec::new(),
            statement,
            shortcut: None,
            output,
            on_copies,
            needs_snapshot: false,
            may_lose_condition: false,
            may_be_unsafe: false,
            ignores: false,
        }
    }

    pub fn size_bytes(&self) -> usize {
        let output = match &self.output {
            Output::Reply => 0,
            Output::Insert(staging) => staging.table.size_bytes(),
            Output::Change(targets) => targets.iter().map(Target::size_bytes).sum(),
        };
        let fetches: usize = self.fetches.iter().map(Fetch::size_bytes).sum();
        // The statement stands in the shortcut and in the writes again.
        2048 + 4 * self.statement.size_bytes() + output + fetches
    }
}

impl<'a> Setting<'a> {
    fn temporary_table(&self, name: &ObjectName) -> Option<&'a Table> {
        self.temporary.iter().find(|(known, _)| known == name).map(|(_, table)| table)
    }
}

fn refusal(what: impl std::fmt::Display) -> ServerError {
    unsupported(format_args!(
        "{what} in a statement that gathers rows from several shards; limit it to one shard key"
    ))
}

/// Refuses what would act otherwise on a copy than on its table.
fn check(scope: &Scope<'_>, plan: &Plan) -> Result<(), ServerError> {
    let effects = &plan.scan.effects;
    if scope.all().len() > MAX_COPIES {
        Err(refusal("more than 256 uses of tables"))
    } else if plan.verb == Verb::Call {
        Err(refusal("CALL"))
    } else if effects.locks || effects.opaque {
        Err(refusal("a named lock, or a routine that keeps state,"))
    } else if plan.verb != Verb::Write && !plan.reads_only {
        Err(refusal("a function that writes"))
    } else {
        Ok(())
    }
}

fn may_lose_condition(text: &Text<'_>) -> bool {
    let starts_subquery = |at| {
        text.is_any(at, &["IN", "ALL", "ANY", "SOME"])
            && text.is(at + 1, "(")
            && text.is_any(at + 2, &["SELECT", "WITH", "("])
    };
    let is_inner_limit =
        |at| text.is(at, "LIMIT") && (at..text.len()).take(5).any(|at| text.is(at, ")"));
    (0..text.len()).any(starts_subquery) && (0..text.len()).any(is_inner_limit)
}

impl<'a> Builder<'a> {
    fn build(&self) -> Result<Gather, ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let targets = self.targets()?;
        let upsert = match &outline.change {
            Change::Insert(insert) => self.upsert(insert)?,
            _ => upsert::Upsert::default(),
        };
        let is_inserted = |table| table == 0 && matches!(outline.change, Change::Insert(_));
        let copied = self
            .scope
            .all()
            .filter(|table| !is_inserted(*table) && !upsert.on_shards.contains(table));
        let parts = self.parts(copied.collect(), &targets)?;
        let links = self.links(&parts);
        let parts = self.in_order(parts, &links);
        let edits = self.edits(&parts)?;
        let mut statement = Template::default();
        let fetches = self.fetches(&parts, &links, &targets)?;
        let output = match &outline.change {
            Change::None => {
                statement.copy_edited(text, 0..text.len(), &edits);
                Output::Reply
            }
            Change::Insert(insert) => {
                Output::Insert(Box::new(self.staging(insert, &upsert, edits, &mut statement)?))
            }
            Change::Update(_) | Change::Delete(_) => {
                self.marking(&targets, &edits, &mut statement)?;
                Output::Change(targets)
            }
        };
        let mut shortcut = None;
        if let Some(fetch) = self.first_of_shortcut(&parts, &fetches) {
            let mut statement = Template::default();
            statement.copy_edited(text, 0..text.len(), &self.edits(&parts[..fetch])?);
            shortcut = Some(Shortcut { fetch, statement });
        }
        Ok(Gather {
            fetches,
            shortcut,
            needs_snapshot: (1..parts.len())
                .any(|at| self.lie_together(&parts[..at], &parts[at..=at])),
            may_lose_condition: may_lose_condition(text),
            may_be_unsafe: matches!(output, Output::Change(_)) && outline.limit.is_none(),
            ignores: outline.ignores(text),
            ..Gather::new(self.setting.plan, statement, output)
        })
    }

    /// Decides what the shards do for each of these tables. One that stands only in a subquery which
    /// they evaluate needs no copy.
    fn parts(
        &'a self,
        copied: Vec<usize>,
        targets: &[Target],
    ) -> Result<Vec<Part<'a>>, ServerError> {
        let conditions = self.conditions();
        let mut parts: Vec<Part<'a>> = Vec::new();
        for table in copied {
            let Some(definition) = self.tables[table] else { continue };
            let is_target = targets.iter().any(|target| target.table == table);
            let (filter, has_subquery) = self.filter(table, &conditions);
            parts.push(Part {
                table,
                definition,
                filter,
                has_subquery,
                absorbed: self.own_terms(table, &conditions, true),
                first_rows: self.first_rows(table, &conditions),
                grouping: None,
                computed: Vec::new(),
                edits: Vec::new(),
                lock: if is_target { " FOR UPDATE".into() } else { self.lock(table) },
            });
        }
        let absorbed: Vec<Span> = parts.iter().flat_map(|part| part.absorbed.clone()).collect();
        let is_absorbed = |at: usize| absorbed.iter().any(|span| span.contains(&at));
        parts.retain(|part| !is_absorbed(self.scope.outline.tables[part.table].span.start));
        self.carry_searches(&mut parts, is_absorbed)?;
        self.group(&mut parts, &conditions);
        Ok(parts)
    }

    /// What makes the statement run on the copies of these parts.
    fn edits(&self, parts: &[Part<'_>]) -> Result<Vec<Replacement>, ServerError> {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let mut edits = Vec::new();
        for part in parts {
            let name = self.copy_name(part);
            edits.push(rename::replace(
                text,
                outline,
                &outline.tables[part.table],
                name.as_bytes(),
                b"",
            )?);
            edits.extend(part.absorbed.iter().map(|span| Replacement::new(span.clone(), "TRUE")));
            edits.extend(part.edits.iter().cloned());
        }
        let named = self.setting.plan.unnamed_items.iter();
        let replaced: Vec<_> = parts.iter().map(|part| &outline.tables[part.table]).collect();
        let mut edits = rename::complete(text, outline, &replaced, edits)?;
        edits.extend(named.map(|item| crate::sql::item::keep_name(text, item)));
        Ok(Replacement::settle(edits))
    }

    /// Whether a schema could have put rows of one of these on a shard with rows of one of those.
    fn lie_together(&self, these: &[Part<'_>], those: &[Part<'_>]) -> bool {
        let families = self.colocation.families();
        let is_pinned = |table| !matches!(self.colocation.reach(table), super::op::Reach::All);
        let together = |a: usize, b: usize| match (&self.scope.stored[a], &self.scope.stored[b]) {
            (Some(ours), Some(theirs)) if ours.model.name == theirs.model.name => {
                ours.name == theirs.name
                    || families[a] == families[b]
                    || (is_pinned(a) && is_pinned(b))
                    || (ours.key().is_none() && theirs.key().is_none())
            }
            _ => false,
        };
        these.iter().any(|ours| those.iter().any(|theirs| together(ours.table, theirs.table)))
    }

    /// The first fetch whose shard has all that the statement needs of the later ones' tables too.
    fn first_of_shortcut(&self, parts: &[Part<'_>], fetches: &[Fetch]) -> Option<usize> {
        let plan = self.setting.plan;
        let is_plain_read = plan.verb == Verb::Query && plan.is_plain && !plan.spans_keyspaces();
        if !is_plain_read
            || parts.iter().any(|part| !part.lock.is_empty())
            || !self.setting.temporary.is_empty()
        {
            return None;
        }
        (1..parts.len()).find(|&at| {
            let later: Vec<usize> = parts[at + 1..].iter().map(|part| part.table).collect();
            fetches[at].may_ask_one_shard()
                && self.colocation.leads(parts[at].table, &later)
                && !self.lie_together(&parts[..at], &parts[at..])
        })
    }
}
