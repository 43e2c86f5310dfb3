//! Finds the expressions that a shard can evaluate for a row of one table, outside their statement.

use std::ops::Range;

use super::Builder;
use crate::routing::scope::{Found, Resolved};
use crate::sql::expr::{self, ColumnName, same_name};
use crate::sql::fulltext;
use crate::sql::functions::{self, Nature};
use crate::sql::lexer::Kind;
use crate::sql::outline::Condition;
use crate::sql::quote::encoded;
use crate::sql::template::{Replacement, Template};
use crate::sql::text::{Span, Text};

/// Words that cannot be columns.
const RESERVED: &str = "ALL AND AS BETWEEN BINARY BOTH BY CASE CHAR COLLATE CROSS DECIMAL DISTINCT DIV DOUBLE ELSE \
    EXISTS FALSE FLOAT FOR FROM GROUP HAVING IN INNER INTERVAL IS JOIN LEADING LEFT LIKE MOD NOT NULL OF ON OR OUTER \
    REGEXP RIGHT RLIKE SELECT THEN TRAILING TRUE UNSIGNED WHEN WHERE XOR _binary _latin1 _utf8mb4";
/// Words that are keywords unless a table has such a column.
const KEYWORDS: &str = "BOOLEAN DATE DATETIME DAY END ESCAPE HOUR JSON LANGUAGE MEMBER MICROSECOND MINUTE MODE \
    MONTH NATURAL QUARTER SECOND SIGNED SOUNDS TIME TIMESTAMP WEEK YEAR";
/// Their values depend on the order of rows, which differs between a shard and a copy.
const ORDERED: &[&str] =
    &["ANY_VALUE", "GROUP_CONCAT", "JSON_ARRAYAGG", "JSON_OBJECTAGG", "LIMIT", "OVER"];

pub fn is_reserved(text: &Text<'_>, at: usize) -> bool {
    RESERVED.split(' ').any(|word| text.is(at, word)) || functions::is_clock_word(text, at)
}

fn is_keyword(text: &Text<'_>, at: usize) -> bool {
    KEYWORDS.split(' ').any(|word| text.is(at, word))
}

pub struct Local<'a> {
    /// A column of the one table that it is about.
    pub owner: Resolved<'a>,
    pub sql: Template,
    pub has_subquery: bool,
}

impl<'a> Builder<'a> {
    /// For an expression of a select list, which must have no subquery.
    pub(super) fn local_expression(&self, block: usize, span: Span) -> Option<Local<'a>> {
        self.local((block, self.scope.all()), span, |_| false).filter(|local| !local.has_subquery)
    }

    pub(super) fn local_test(&self, condition: &Condition, span: Span) -> Option<Local<'a>> {
        let is_outer = |name: &ColumnName| self.scope.seen_from(condition, name).is_some();
        self.local((condition.block, condition.sees.clone()), span, is_outer)
    }

    /// `is_outer` tells the names that are columns of a query around `block`.
    fn local(
        &self,
        (block, sees): (usize, Range<usize>),
        span: Span,
        is_outer: impl Fn(&ColumnName) -> bool,
    ) -> Option<Local<'a>> {
        let (scope, text, outline) = (self.scope, self.scope.text, self.scope.outline);
        let inner: Vec<usize> = outline.tables_in(span.clone()).collect();
        let is_table = |at: usize| {
            let mut tables = inner.iter().map(|&table| &outline.tables[table]);
            tables.any(|used| (used.span.start..used.index_hints.end).contains(&at))
        };
        let (mut owner, mut edits, mut has_subquery) = (None::<Resolved<'a>>, Vec::new(), false);
        let mut at = span.start;
        while at < span.end {
            let name = at..text.past_name(at);
            at = name.end;
            let own_block = outline.block_of(name.start);
            has_subquery |= own_block != block;
            if is_table(name.start) || !self.may_be_column(name.clone())? {
                continue;
            }
            let column = expr::column(text, name.clone())
                .filter(|_| name.len() < 5 || own_block == block)?;
            if self.is_inner_column(own_block, block, &column)? {
                continue;
            }
            let found = match scope.among(block, sees.clone(), &column) {
                Found::Nowhere if is_keyword(text, name.start) && !is_outer(&column) => continue,
                found => found.column()?,
            };
            if owner.replace(found).is_some_and(|other| other.table != found.table)
                || !found.is_direct
            {
                return None;
            }
            if own_block == block
                && (name.len() > 1 || !same_name(&found.column.name, &column.name))
            {
                edits.push(Replacement::new(name, encoded(text, &found.column.name).ok()?));
            }
        }
        let owner = owner?;
        if has_subquery && !self.are_local_subqueries(owner, &inner, span.clone()) {
            return None;
        }
        let mut sql = Template::default();
        sql.copy_edited(text, span, &edits);
        Some(Local { owner, sql, has_subquery })
    }

    /// `None` if the token, or dotted name, might give another value on a shard than in the statement.
    fn may_be_column(&self, name: Span) -> Option<bool> {
        let (text, scan) = (self.scope.text, &self.setting.plan.scan);
        let at = name.start;
        let is_spliced = scan.facts.iter().any(|(span, _)| span.start == at);
        match text.kind(at)? {
            Kind::Unterminated => return None,
            Kind::UserVariable if !scan.effects.assigns.is_empty() => return None,
            Kind::SystemVariable if !(is_spliced || scan.server_values.contains(&name)) => {
                return None;
            }
            Kind::Word | Kind::Name if !is_spliced => {}
            _ => return Some(false),
        }
        if text.is_any(at, ORDERED) || text.is_any(at, &["DEFAULT", "VALUES"]) {
            return None;
        } else if is_reserved(text, at)
            || text.follows(at, &["COLLATE"])
            || fulltext::is_modifier(text, at)
        {
            return Some(false);
        } else if !text.is(name.end, "(") {
            return Some(true);
        }
        let is_constant =
            text.are(at, &["LAST_INSERT_ID", "(", ")"]) && !scan.effects.sets_insert_id;
        let nature = Nature::of_call(text, at).filter(|_| name.len() == 1)?;
        (is_constant
            || matches!(nature, Nature::Pure | Nature::Clock | Nature::Server | Nature::Syntax))
        .then_some(false)
    }

    /// Whether a subquery between `own` and `outer` has the column. `None` if that is not sure, or if
    /// it is a floating-point number, whose sums depend on the order of rows.
    fn is_inner_column(&self, mut own: usize, outer: usize, name: &ColumnName) -> Option<bool> {
        let outline = self.scope.outline;
        while own != outer {
            match self.scope.among(own, self.scope.all(), name) {
                Found::Nowhere => {
                    own = outline.block_of(outline.blocks[own].span.start.checked_sub(1)?)
                }
                found => return (!is_float(found.column()?.column)).then_some(true),
            }
        }
        Some(false)
    }

    /// Whether the shard of an owner's row has all that the subqueries in `span` can find for it.
    /// A locking read must not decide by rows that it does not lock.
    fn are_local_subqueries(&self, owner: Resolved<'_>, tables: &[usize], span: Span) -> bool {
        let (scope, outline) = (self.scope, self.scope.outline);
        let is_plain =
            |&table: &usize| scope.stored[table].is_some() && self.lock(table).is_empty();
        let mut blocks = outline.blocks.iter().filter(|block| span.contains(&block.span.start));
        owner.via == owner.table
            && self.setting.plan.reads_only
            && tables.iter().chain([&owner.table]).all(is_plain)
            && blocks.all(|block| !block.intricate)
            && self.colocation.leads(owner.table, tables)
    }
}

pub fn is_float(column: &crate::routing::schema::Column) -> bool {
    matches!(column.type_name(), "float" | "double")
}
