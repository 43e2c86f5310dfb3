//! The outline of a query or a write: its tables, the conditions on them, and its clauses.
//! Expressions stay opaque runs of tokens, so no operator or function is unknown to it.
//! It must find every table or fail; a condition that it misses only widens a route.

use std::ops::Range;

use super::MAX_DEPTH;
use super::expr::{self, ColumnName};
use super::lexer::Kind;
use super::text::{ObjectName, Span, Text};

mod from;
mod write;

pub use write::{Assignment, Insert, Source};

/// Why a statement has no outline.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unreadable {
    TooDeep,
    Syntax,
}

type Parsed<T = ()> = Result<T, Unreadable>;

/// One use of a table.
#[derive(Debug, Clone, Default)]
pub struct TableUse {
    /// The query block that it stands in. Block 0 is the outermost.
    pub block: usize,
    /// `None` for a derived table, a common table expression or a table function.
    pub name: Option<ObjectName>,
    pub alias: String,
    /// Whether an outer join may put NULLs in its place.
    pub optional: bool,
    /// Its name, and the partitions after it.
    pub span: Span,
    pub has_alias: bool,
    pub index_hints: Span,
    /// The entry of [`Outline::ctes`] that it names.
    pub cte: Option<usize>,
    /// The block whose select list names its columns, if it is a query.
    pub body: Option<usize>,
    /// Whether only the letter case tells some of the statement's tables apart.
    case_matters: bool,
}

impl TableUse {
    /// A server may ignore the case of aliases. One that does not refuses the other spelling, so
    /// taking it for this table does no harm.
    pub fn is_called(&self, name: &str) -> bool {
        self.alias == name || (!self.case_matters && expr::same_name(&self.alias, name))
    }
}

/// One SELECT, or the outermost part of a write. The spans hold whole clauses, with their keywords.
#[derive(Debug, Clone, Default)]
pub struct Block {
    /// The block whose tables it can name as a correlated subquery.
    pub outer: Option<usize>,
    pub span: Span,
    /// The select list, without its options.
    pub list: Span,
    pub from: Option<Span>,
    pub distinct: bool,
    pub filter: Option<Span>,
    pub group: Option<Span>,
    pub having: Option<Span>,
    pub order: Option<Span>,
    pub limit: Option<Span>,
    pub locks: Vec<Span>,
    /// It has more than these clauses say: a set operation, a window, INTO and the like.
    pub intricate: bool,
}

impl Block {
    /// Whether each of its rows comes from one row of its tables, whatever other rows there are.
    pub fn is_row_by_row(&self, text: &Text<'_>) -> bool {
        self.limit.is_none() && self.keeps_rows(text)
    }

    /// The terms of its GROUP BY, if each row that it gives comes from one such group alone.
    pub fn lone_groups(&self, text: &Text<'_>) -> Option<Vec<Span>> {
        let group = self.group.as_ref().filter(|_| !self.intricate && self.limit.is_none())?;
        let mixes_groups = |at| text.is_any(at, &["OVER", "ROLLUP", "CUBE", ":="]);
        (!self.span.clone().any(mixes_groups)).then(|| text.list(group.start + 2..group.end))
    }

    /// Whether it works row by row, but for its LIMIT.
    pub fn keeps_rows(&self, text: &Text<'_>) -> bool {
        !self.intricate
            && self.group.is_none()
            && self.having.is_none()
            && !self.span.clone().any(|at| expr::is_aggregate(text, at) || text.is(at, ":="))
    }
}

/// A common table expression.
#[derive(Debug, Clone)]
pub struct Cte {
    /// From its name to the bracket that closes its query.
    pub span: Span,
    body: Option<usize>,
}

#[derive(Debug, Clone)]
pub enum Test {
    Expression(Span),
    /// `USING`: the columns, and the first table of the join's right side.
    Using(Vec<String>, usize),
}

/// A `WHERE`, `ON` or `USING`. The ranges index [`Outline::tables`].
#[derive(Debug, Clone)]
pub struct Condition {
    pub block: usize,
    pub test: Test,
    /// The tables whose columns it can name.
    pub sees: Range<usize>,
    /// The tables whose rows play no part unless they pass it.
    pub filters: Range<usize>,
    /// Those of them that an earlier outer join may have put NULLs for.
    pub nullable: Vec<usize>,
}

#[derive(Debug, Clone, Default)]
pub enum Change {
    #[default]
    None,
    Insert(Insert),
    Update(Vec<Assignment>),
    /// The aliases that rows are deleted from; empty when there is only one table.
    Delete(Vec<String>),
}

#[derive(Debug, Clone, Default)]
pub struct Outline {
    pub change: Change,
    /// Where the statement's first word after any `WITH` stands.
    pub verb: usize,
    /// The tables and joins of an UPDATE or DELETE.
    pub sources: Span,
    pub tables: Vec<TableUse>,
    pub conditions: Vec<Condition>,
    /// In the order in which they start.
    pub blocks: Vec<Block>,
    pub ctes: Vec<Cte>,
    /// The entries of every select list.
    pub items: Vec<Span>,
    /// Whether the outermost block needs the rows of all shards in one place.
    pub combines_rows: bool,
    /// Whether two aliases, or a common table expression and a table, differ only in letter case.
    pub case_matters: bool,
    /// What follows the outermost block's `LIMIT`.
    pub limit: Option<Span>,
}

impl Outline {
    /// Whether a use of a table begins at this token, so that a name there is no column.
    pub fn starts_table(&self, at: usize) -> bool {
        self.tables.iter().any(|used| used.span.start == at)
    }

    /// Whether it is a write with `IGNORE`.
    pub fn ignores(&self, text: &Text<'_>) -> bool {
        let modifiers = ["LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK"];
        text.is(text.past_any(self.verb + 1, &modifiers), "IGNORE")
    }

    pub fn of(text: &Text<'_>) -> Parsed<Self> {
        let mut parser = Parser { text, outline: Self::default(), ctes: Vec::new(), depth: 0 };
        parser.statement()?;
        let mut outline = parser.outline;
        let mut aliases: Vec<(String, &str)> =
            outline.tables.iter().map(|used| (used.alias.to_lowercase(), &*used.alias)).collect();
        aliases.sort_unstable();
        outline.case_matters |=
            aliases.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[0].1 != pair[1].1);
        outline.tables.iter_mut().for_each(|used| used.case_matters = outline.case_matters);
        Ok(outline)
    }

    /// The subquery whose first token is at `start`.
    pub fn block_at(&self, start: usize) -> Option<usize> {
        let index = self.blocks.partition_point(|block| block.span.start < start);
        self.blocks.get(index).filter(|block| block.span.start == start).map(|_| index)
    }

    /// The innermost block that has this token.
    pub fn block_of(&self, at: usize) -> usize {
        let started = self.blocks.partition_point(|block| block.span.start <= at);
        self.blocks[..started].iter().rposition(|block| block.span.contains(&at)).unwrap_or(0)
    }

    /// The tables that stand in these tokens.
    pub fn tables_in(&self, span: Span) -> impl Iterator<Item = usize> {
        (0..self.tables.len()).filter(move |&table| span.contains(&self.tables[table].span.start))
    }

    /// Whether the token is the name of a table or a query, though a bracket follows it.
    pub fn defines_name(&self, text: &Text<'_>, at: usize) -> bool {
        text.follows(at, &[")", "AS"])
            || self.ctes.iter().any(|cte| cte.span.start == at)
            || self.tables.iter().any(|used| used.name.is_some() && used.span.contains(&at))
    }

    /// The literals whose values a merge or a gather may be planned by: those of select lists, which
    /// name columns, and of the clauses that group, order and limit.
    pub fn shaping_literals(&self, text: &Text<'_>) -> Vec<usize> {
        let mut spans: Vec<&Span> = self.blocks.iter().map(|block| &block.list).collect();
        for block in &self.blocks {
            spans.extend(
                [&block.group, &block.having, &block.order, &block.limit].into_iter().flatten(),
            );
        }
        spans.sort_by_key(|span| span.start);
        let (mut literals, mut seen) = (Vec::new(), 0);
        for span in spans {
            let unseen = span.start.max(seen)..span.end;
            literals.extend(unseen.filter(|&at| text.kind(at).is_some_and(Kind::is_literal)));
            seen = seen.max(span.end);
        }
        literals
    }

    /// The tables of `block`, among `range`, that `column` may belong to by its qualifier.
    pub fn candidates<'a>(
        &'a self,
        block: usize,
        range: Range<usize>,
        column: &'a ColumnName,
    ) -> impl Iterator<Item = usize> + 'a {
        range.filter(move |&index| {
            self.tables.get(index).is_some_and(|table| {
                table.block == block
                    && column.table.as_ref().is_none_or(|name| table.is_called(name))
            })
        })
    }
}

const SET_OPERATORS: &[&str] = &["UNION", "INTERSECT", "EXCEPT"];
const SELECT_OPTIONS: &[&str] = &[
    "ALL",
    "DISTINCT",
    "DISTINCTROW",
    "HIGH_PRIORITY",
    "STRAIGHT_JOIN",
    "SQL_SMALL_RESULT",
    "SQL_BIG_RESULT",
    "SQL_BUFFER_RESULT",
    "SQL_NO_CACHE",
    "SQL_CALC_FOUND_ROWS",
];
/// Bounds the work of planning, which compares tables in pairs.
const MAX_TABLES: usize = 4096;

struct Parser<'a> {
    text: &'a Text<'a>,
    outline: Outline,
    /// The common table expressions in scope, with their places in [`Outline::ctes`].
    ctes: Vec<(String, usize)>,
    depth: usize,
}

impl Parser<'_> {
    fn statement(&mut self) -> Parsed {
        let (text, block) = (self.text, self.block(0..self.text.len(), None));
        let start = self.with(0)?;
        let rest = start + 1..text.len();
        self.outline.verb = start;
        match text.keyword(start).as_str() {
            "INSERT" | "REPLACE" => self.insert(rest),
            "UPDATE" => self.update(rest),
            "DELETE" => self.delete(rest),
            "SET" | "DO" | "CALL" => {
                self.intricate(block);
                self.subqueries(rest, None)
            }
            _ => self.query(start..text.len(), block),
        }
    }

    fn block(&mut self, span: Span, outer: Option<usize>) -> usize {
        self.outline.blocks.push(Block { outer, span, ..Block::default() });
        self.outline.blocks.len() - 1
    }

    fn intricate(&mut self, block: usize) {
        self.outline.blocks[block].intricate = true;
        self.combines(block);
    }

    fn combines(&mut self, block: usize) {
        self.outline.combines_rows |= block == 0;
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth >= MAX_DEPTH
            || self.outline.tables.len().max(self.outline.blocks.len() / 4) > MAX_TABLES
        {
            return Err(Unreadable::TooDeep);
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    fn inside(&self, at: usize) -> Parsed<Span> {
        self.text.inside(at).ok_or(Unreadable::Syntax)
    }

    fn name(&self, at: usize) -> Parsed<String> {
        self.text.name(at).ok_or(Unreadable::Syntax)
    }

    /// Reads a `WITH` clause if one stands at `at`, and returns the position after it.
    fn with(&mut self, mut at: usize) -> Parsed<usize> {
        let text = self.text;
        if !text.is(at, "WITH") {
            return Ok(at);
        }
        let recursive = text.is(at + 1, "RECURSIVE");
        at += usize::from(recursive);
        loop {
            let (name, start, renames) = (self.name(at + 1)?, at + 1, text.is(at + 2, "("));
            at = if renames { text.step(at + 2) } else { at + 2 };
            let body = self.inside(text.past(at, &["AS"]))?;
            at = body.end + 1;
            let (index, block) = (self.outline.ctes.len(), self.outline.blocks.len());
            self.outline
                .ctes
                .push(Cte { span: start..at, body: (!renames && !recursive).then_some(block) });
            if recursive {
                self.ctes.push((name.clone(), index));
            }
            self.subquery(body, None)?;
            self.ctes.push((name, index));
            if !text.is(at, ",") {
                return Ok(at);
            }
        }
    }

    fn subquery(&mut self, span: Span, outer: Option<usize>) -> Parsed {
        let block = self.block(span.clone(), outer);
        self.nested(|parser| parser.query(span, block))
    }

    fn query(&mut self, span: Span, block: usize) -> Parsed {
        let (text, known) = (self.text, self.ctes.len());
        let mut start = self.with(span.start)?;
        let mut term = block;
        for operator in text.outermost(start..span.end).filter(|&at| text.is_any(at, SET_OPERATORS))
        {
            self.intricate(block);
            self.term(start..operator, term)?;
            start = text.past_any(operator + 1, &["ALL", "DISTINCT"]);
            term = self.block(start..span.end, self.outline.blocks[block].outer);
            // The ORDER BY and LIMIT after the last term are not its own.
            self.outline.blocks[term].intricate = true;
        }
        self.term(start..span.end, term)?;
        self.ctes.truncate(known);
        Ok(())
    }

    fn term(&mut self, span: Span, block: usize) -> Parsed {
        let text = self.text;
        if let Some(inner) = text.inside(span.start) {
            let tail = inner.end + 1..span.end;
            if !tail.is_empty() {
                self.intricate(block);
                let locks = |&at: &usize| text.is_any(at, &["FOR", "LOCK"]);
                let lock = text.outermost(tail.clone()).find(locks);
                self.outline.blocks[block].locks.extend(lock.map(|at| at..tail.end));
            }
            self.nested(|parser| parser.query(inner, block))?;
            return self.subqueries(tail, None);
        }
        let body = span.start + 1..self.next_clause(span.start + 1..span.end);
        let first = self.outline.tables.len();
        match text.keyword(span.start).as_str() {
            "SELECT" => self.select_list(body.clone(), block)?,
            "TABLE" => self.table_list(body.clone(), block)?,
            "VALUES" => self.subqueries(body.clone(), None)?,
            _ => return Err(Unreadable::Syntax),
        }
        self.clauses(body.end..span.end, block, first)
    }

    fn select_list(&mut self, span: Span, block: usize) -> Parsed {
        let text = self.text;
        let items = text.past_any(span.start, SELECT_OPTIONS)..span.end;
        for at in span.start..items.start {
            match text.keyword(at).as_str() {
                "DISTINCT" | "DISTINCTROW" => {
                    self.outline.blocks[block].distinct = true;
                    self.combines(block)
                }
                "SQL_CALC_FOUND_ROWS" => self.intricate(block),
                _ => {}
            }
        }
        // An aggregate inside a subquery can belong to the query around it, so those count too.
        if block == 0 && items.clone().any(|at| expr::is_aggregate(text, at)) {
            self.combines(block);
        }
        self.outline.blocks[block].list = items.clone();
        self.outline.items.extend(text.list(items.clone()));
        self.subqueries(items, Some(block))
    }

    fn next_clause(&self, span: Span) -> usize {
        let text = self.text;
        let starts_clause = |&at: &usize| match text.keyword(at).as_str() {
            "WHERE" | "HAVING" | "WINDOW" | "LIMIT" | "INTO" | "LOCK" => true,
            "FROM" => !(text.is_any(at + 1, &["FIRST", "LAST"]) && text.is(at + 2, "OVER")),
            "GROUP" | "ORDER" => !text.follows(at, &["FOR"]),
            "FOR" => text.is_any(at + 1, &["UPDATE", "SHARE"]),
            _ => false,
        };
        text.outermost(span.clone()).find(starts_clause).unwrap_or(span.end)
    }

    /// Reads the clauses of a block whose tables start at index `first`.
    fn clauses(&mut self, span: Span, block: usize, first: usize) -> Parsed {
        let mut at = span.start;
        while at < span.end {
            let body = at + 1..self.next_clause(at + 1..span.end);
            let keyword = self.text.keyword(at);
            let (clause, parts) = (at..body.end, &mut self.outline.blocks[block]);
            match keyword.as_str() {
                "FROM" => parts.from = Some(clause),
                "WHERE" => parts.filter = Some(clause),
                "GROUP" => parts.group = Some(clause),
                "HAVING" => parts.having = Some(clause),
                "ORDER" => parts.order = Some(clause),
                "LIMIT" => parts.limit = Some(clause),
                "FOR" | "LOCK" => parts.locks.push(clause),
                _ => {}
            }
            at = body.end;
            match keyword.as_str() {
                "FROM" => {
                    self.table_list(body, block)?;
                    continue;
                }
                "WHERE" => {
                    let all = first..self.outline.tables.len();
                    let test = Test::Expression(body.clone());
                    self.outline.conditions.push(Condition {
                        block,
                        test,
                        sees: all.clone(),
                        nullable: self.nullable(all.clone()),
                        filters: all,
                    });
                }
                "GROUP" | "HAVING" | "ORDER" => self.combines(block),
                "WINDOW" | "INTO" => self.intricate(block),
                "LIMIT" if block == 0 => self.outline.limit = Some(body.clone()),
                _ => {}
            }
            self.subqueries(body, (keyword == "WHERE").then_some(block))?;
        }
        Ok(())
    }

    fn nullable(&self, tables: Range<usize>) -> Vec<usize> {
        tables.filter(|&table| self.outline.tables[table].optional).collect()
    }

    /// Whether a query starts at `at`, as opposed to an expression or a join.
    fn is_query(&self, at: usize) -> bool {
        let text = self.text;
        let first = text.past_any(at, &["("]);
        if first - at > MAX_DEPTH
            || !(text.is_any(first, &["SELECT", "WITH", "TABLE"])
                || text.are(first, &["VALUES", "ROW"]))
        {
            return false;
        }
        (at..first).all(|open| {
            let after = text.step(open);
            after == text.len()
                || text.is_any(after, SET_OPERATORS)
                || text.is_any(after, &[")", "ORDER", "LIMIT"])
        })
    }

    /// Reads every subquery in a run of expressions.
    fn subqueries(&mut self, span: Span, outer: Option<usize>) -> Parsed {
        let text = self.text;
        let mut at = span.start;
        while at < span.end {
            if text.is(at, "(") {
                // Only the last brackets of a long run can open a query that is shallow enough.
                at = at.max(text.past_any(at, &["("]).saturating_sub(MAX_DEPTH));
                if self.is_query(at + 1) {
                    let inner = self.inside(at)?;
                    at = inner.end;
                    self.subquery(inner, outer)?;
                }
            } else if text.is_any(at, &["SELECT", "TABLE"]) {
                return Err(Unreadable::Syntax);
            }
            at += 1;
        }
        Ok(())
    }
}
