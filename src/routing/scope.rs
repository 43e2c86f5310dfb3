//! Finds the stored column that a name in a statement stands for. Where MySQL could read the name
//! otherwise, it says that it does not know.

use std::ops::Range;

use super::constraints::Crossing;
use super::model::{Distribution, is_system_schema};
use super::planner::{Context, PlanError};
use super::range::KeyspaceId;
use super::schema::Column;
use super::shard_key::ShardKey;
use super::stored::Stored;
use crate::sql::MAX_DEPTH;
use crate::sql::expr::{self, ColumnName, same_name};
use crate::sql::item::Item;
use crate::sql::outline::{Change, Condition, Outline};
use crate::sql::text::{Span, Text};

/// The numbers index [`Outline::tables`].
#[derive(Debug, Clone, Copy)]
pub struct Resolved<'a> {
    /// The table that the name is found in. It is `table`, or a query over it.
    pub via: usize,
    pub table: usize,
    pub column: &'a Column,
    /// Whether each row of `via` comes from one row of `table`. If not, as after a LIMIT, it only
    /// has no values but the column's and NULL.
    pub is_direct: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Found<'a> {
    Nowhere,
    Unsure,
    Column(Resolved<'a>),
}

impl<'a> Found<'a> {
    pub fn column(self) -> Option<Resolved<'a>> {
        if let Self::Column(resolved) = self { Some(resolved) } else { None }
    }

    fn only(found: impl Iterator<Item = Self>) -> Self {
        let mut found = found.filter(|found| !matches!(found, Self::Nowhere));
        match (found.next(), found.next()) {
            (None, _) => Self::Nowhere,
            (Some(only), None) => only,
            _ => Self::Unsure,
        }
    }
}

pub struct Scope<'a> {
    pub text: &'a Text<'a>,
    pub outline: &'a Outline,
    /// For each of [`Outline::tables`].
    pub stored: Vec<Option<Stored<'a>>>,
    /// Where each one's rows lie. `None` if it has none of its own, or its keyspace has one shard.
    homes: Vec<Option<Distribution>>,
    /// For each block, its select list and whether it works row by row.
    lists: Vec<(Vec<Item>, bool)>,
    /// How many more tables may be searched. Queries that select `*` twice double the work.
    effort: std::cell::Cell<usize>,
}

impl<'a> Scope<'a> {
    pub fn new(
        text: &'a Text<'a>,
        outline: &'a Outline,
        context: Context<'a>,
    ) -> Result<Self, PlanError> {
        let mut stored = Vec::new();
        let mut homes = Vec::new();
        for used in &outline.tables {
            let may_be_written = used.block == 0 && !matches!(outline.change, Change::None);
            let object = used.name.as_ref();
            let found =
                object.map_or(Ok(None), |name| Stored::find(name, context, may_be_written))?;
            let database = object.and_then(|object| object.database.as_deref());
            homes.push(match (&found, object.and_then(|object| context.find_temporary(object))) {
                (Some(found), _) => found.distribution.clone(),
                (_, Some(temporary)) => Some(Distribution::Pinned(temporary.at.clone())),
                _ if database.is_some_and(is_system_schema) => {
                    Some(Distribution::Pinned(KeyspaceId::default()))
                }
                _ => None,
            });
            stored.push(found);
        }
        let lists = outline
            .blocks
            .iter()
            .map(|block| (Item::list(text, block.list.clone()), block.is_row_by_row(text)));
        Ok(Self { text, outline, stored, homes, lists: lists.collect(), effort: 1_000_000.into() })
    }

    pub fn home(&self, table: usize) -> Option<&Distribution> {
        self.homes[table].as_ref()
    }

    /// Whether some shard lacks some of its rows.
    pub fn is_spread(&self, table: usize) -> bool {
        matches!(self.home(table), Some(Distribution::Keyed(_) | Distribution::Pinned(_)))
    }

    /// Whether the column alone places the rows of its table.
    pub fn is_key(&self, found: &Resolved<'_>) -> bool {
        self.stored[found.table].as_ref().is_some_and(|stored| stored.is_key(found.column))
    }

    /// The table whose shard key these expressions of a block are, part by part, and that key.
    pub fn key_of_row(&self, block: usize, values: &[Span]) -> Option<(usize, &ShardKey)> {
        let columns = values.iter().map(|span| {
            self.column(block, span.clone()).filter(|_| !self.may_be_alias(block, span))
        });
        let columns: Vec<Resolved<'_>> = columns.collect::<Option<_>>()?;
        let table = columns.first()?.table;
        let stored = self.stored[table].as_ref()?;
        let is_part = |(part, found): (usize, &Resolved<'_>)| {
            (found.table, found.via) == (table, table)
                && stored.key_part(found.column) == Some(part)
        };
        let key = stored.key().filter(|key| key.parts.len() == columns.len())?;
        columns.iter().enumerate().all(is_part).then_some((table, &**key))
    }

    /// Whether this name of a column stands where it may mean something else of the select list.
    fn may_be_alias(&self, block: usize, span: &Span) -> bool {
        let own = &self.outline.blocks[block];
        let bare = expr::column(self.text, span.clone()).filter(|column| column.table.is_none());
        let hides = |item: &Item| {
            item.has_alias
                && item.name.iter().zip(&bare).any(|(alias, own)| expr::same_name(alias, &own.name))
        };
        let sees_aliases = [Some(&own.list), own.from.as_ref(), own.filter.as_ref()]
            .into_iter()
            .flatten()
            .all(|clause| !clause.contains(&span.start));
        sees_aliases && self.lists[block].0.iter().any(hides)
    }

    /// The entries of the outline's tables whose rows the statement changes.
    pub fn written(&self) -> Vec<usize> {
        let tables = &self.outline.tables;
        let outermost = self.all().filter(|&table| tables[table].block == 0);
        match &self.outline.change {
            Change::None => Vec::new(),
            Change::Insert(_) => vec![0],
            Change::Delete(aliases) if aliases.is_empty() => outermost.collect(),
            Change::Delete(aliases) => outermost
                .filter(|&table| aliases.iter().any(|name| tables[table].is_called(name)))
                .collect(),
            Change::Update(assignments) => {
                let has =
                    |table, name| !matches!(self.among(0, table..table + 1, name), Found::Nowhere);
                outermost
                    .filter(|&table| tables[table].name.is_some())
                    .filter(|&table| assignments.iter().any(|set| has(table, &set.column)))
                    .collect()
            }
        }
    }

    /// The keys that the gate must enforce for what it writes.
    pub fn crossing(&self) -> Crossing {
        let written = self.written().into_iter().filter_map(|table| self.stored[table].as_ref());
        let crossing =
            |stored: &Stored<'_>| stored.crossing(&stored.effect(self.text, &self.outline.change));
        written.map(crossing).fold(Crossing::default(), Crossing::or)
    }

    /// The column of the block's own tables that the subquery at `start` selects, and the block.
    pub fn selected(&self, start: usize) -> Option<(usize, Resolved<'_>)> {
        let block = self.outline.block_at(start)?;
        let ([item], false) = (self.items(block), self.outline.blocks[block].intricate) else {
            return None;
        };
        Some((block, self.column(block, item.value.clone())?))
    }

    /// Whether each of the block's rows comes from rows that all have one value in this column.
    pub fn is_split_by(&self, block: usize, found: &Resolved<'_>) -> bool {
        let is_it = |term: Span| {
            let term = self.column(block, term);
            term.is_some_and(|term| {
                term.via == found.via && std::ptr::eq(term.column, found.column)
            })
        };
        let groups = self.outline.blocks[block].lone_groups(self.text);
        self.is_row_by_row(block) || groups.into_iter().flatten().any(is_it)
    }

    /// The names in these tokens that may be columns: a dotted one counts once.
    pub fn names(&self, span: Span) -> impl Iterator<Item = (Span, ColumnName)> {
        let text = self.text;
        let starts = span.filter(move |&at| text.is_name(at) && !text.follows(at, &["."]));
        starts.filter_map(move |at| {
            let span = at..text.past_name(at);
            let is_called = text.is(span.end, "(") && span.len() == 1;
            Some((span.clone(), expr::column(text, span).filter(|_| !is_called)?))
        })
    }

    pub fn items(&self, block: usize) -> &[Item] {
        &self.lists[block].0
    }

    pub fn is_row_by_row(&self, block: usize) -> bool {
        self.lists[block].1
    }

    /// Whether a row of the column's table plays no part unless it passes the condition.
    pub fn filters(&self, condition: &Condition, found: &Resolved<'_>) -> bool {
        found.is_direct
            && condition.filters.contains(&found.via)
            && self.outline.tables[found.via].block == condition.block
    }

    /// Whether the span has an aggregate that may be the outermost block's.
    pub fn aggregates(&self, span: Span) -> bool {
        span.filter(|&at| expr::is_aggregate(self.text, at))
            .any(|at| self.outline.block_of(at) == 0 || self.may_aggregate_outside(at))
    }

    /// An aggregate in a subquery belongs to a query around it if all its columns are from there.
    pub fn may_aggregate_outside(&self, at: usize) -> bool {
        let block = self.outline.block_of(at);
        let mut names = self.names(at + 1..self.text.step(at + 1)).peekable();
        names.peek().is_some() && !names.any(|(span, _)| self.column(block, span).is_some())
    }

    /// The locking clause for a table: that of its block, or of a query that selects from that.
    pub fn lock(&self, mut table: usize) -> String {
        let (text, outline) = (self.text, self.outline);
        for _ in 0..MAX_DEPTH {
            let used = &outline.tables[table];
            let applies = |clause: &&Span| {
                !text.is(clause.start + 2, "OF")
                    || Span::clone(clause)
                        .any(|at| text.name(at).is_some_and(|name| used.is_called(&name)))
            };
            if let Some(clause) = outline.blocks[used.block].locks.iter().find(applies) {
                let strength = if text.is(clause.start + 1, "UPDATE") { "UPDATE" } else { "SHARE" };
                let patience = match text.keyword(clause.end - 1).as_str() {
                    "NOWAIT" => " NOWAIT",
                    "LOCKED" => " SKIP LOCKED",
                    _ => "",
                };
                return format!(" FOR {strength}{patience}");
            }
            match outline.tables.iter().position(|outer| outer.body == Some(used.block)) {
                Some(outer) => table = outer,
                None => break,
            }
        }
        String::new()
    }

    pub fn all(&self) -> Range<usize> {
        0..self.stored.len()
    }

    /// Looks among some tables of one block.
    pub fn among(&self, block: usize, tables: Range<usize>, name: &ColumnName) -> Found<'_> {
        self.among_within(block, tables, name, MAX_DEPTH)
    }

    /// The column of a block's own tables that an expression is.
    pub fn column(&self, block: usize, span: Span) -> Option<Resolved<'_>> {
        self.among(block, self.all(), &expr::column(self.text, span)?)
            .column()
            .filter(|found| found.is_direct)
    }

    /// What each of these tables has of that name. Several have it under `USING`.
    pub fn each_among(
        &self,
        block: usize,
        tables: Range<usize>,
        name: &ColumnName,
    ) -> Vec<Found<'_>> {
        let candidates = self.outline.candidates(block, tables, name);
        let found = candidates.map(|table| self.in_table(table, &name.name, MAX_DEPTH));
        found.filter(|found| !matches!(found, Found::Nowhere)).collect()
    }

    /// Looks as a condition does: in its own tables, and then outward.
    pub fn each_seen_from(&self, condition: &Condition, name: &ColumnName) -> Vec<Found<'_>> {
        let (mut block, mut tables) = (condition.block, condition.sees.clone());
        loop {
            let found = self.each_among(block, tables, name);
            match self.outline.blocks[block].outer {
                Some(outer) if found.is_empty() => (block, tables) = (outer, self.all()),
                _ => return found,
            }
        }
    }

    pub fn seen_from(&self, condition: &Condition, name: &ColumnName) -> Option<Resolved<'_>> {
        Found::only(self.each_seen_from(condition, name).into_iter()).column()
    }

    fn among_within(
        &self,
        block: usize,
        tables: Range<usize>,
        name: &ColumnName,
        depth: usize,
    ) -> Found<'_> {
        let candidates = self.outline.candidates(block, tables, name);
        Found::only(candidates.map(|table| self.in_table(table, &name.name, depth)))
    }

    fn in_table(&self, via: usize, name: &str, depth: usize) -> Found<'_> {
        if let Some(stored) = &self.stored[via] {
            let column = stored.table.column(name);
            return column.map_or(Found::Nowhere, |column| {
                Found::Column(Resolved { via, table: via, column, is_direct: true })
            });
        }
        let effort = self.effort.replace(self.effort.get().saturating_sub(1));
        let Some(body) = self.outline.tables[via].body.filter(|_| depth > 0 && effort > 0) else {
            return Found::Unsure;
        };
        let (text, items) = (self.text, self.items(body));
        let is_plain = name.chars().all(|char| char.is_alphanumeric() || char == '_');
        if items.is_empty() || self.outline.blocks[body].intricate || !is_plain {
            return Found::Unsure;
        }
        let inner = |name: &ColumnName| self.among_within(body, self.all(), name, depth - 1);
        let found = Found::only(items.iter().map(|item| match &item.name {
            _ if item.is_star(text) => {
                let table = (item.value.len() > 2).then(|| text.name(item.value.end - 3)).flatten();
                match inner(&ColumnName { table, name: name.into() }) {
                    Found::Column(found)
                        if found.column.invisible || !same_name(&found.column.name, name) =>
                    {
                        Found::Unsure
                    }
                    found => found,
                }
            }
            Some(own) if same_name(own, name) => {
                let column =
                    expr::column(text, item.value.clone()).and_then(|name| inner(&name).column());
                column.map_or(Found::Unsure, Found::Column)
            }
            // A literal is named after its value.
            None if item.has_alias
                || expr::constant(text, item.value.clone()).is_some()
                || item.value.clone().all(|at| !text.is_name(at)) =>
            {
                Found::Unsure
            }
            _ => Found::Nowhere,
        }));
        match found {
            Found::Column(inner) => {
                let is_direct = inner.is_direct
                    && self.is_row_by_row(body)
                    && !self.outline.blocks[body].distinct
                    && !self.outline.tables[inner.via].optional;
                Found::Column(Resolved { via, is_direct, ..inner })
            }
            found => found,
        }
    }
}
