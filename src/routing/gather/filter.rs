//! What a statement's conditions say about the rows of one table, as SQL that a shard can run.

use super::Builder;
use super::local::is_reserved;
use crate::sql::expr::same_name;
use crate::sql::functions;
use crate::sql::lexer::Kind;
use crate::sql::outline::{Condition, Test};
use crate::sql::quote::encoded;
use crate::sql::template::Template;
use crate::sql::text::Span;
use crate::sql::{MAX_DEPTH, expr};
use crate::wire::rows::number;

const COMPARISONS: &[&str] = &["=", "<", ">", "<=", ">=", "<>", "!="];

/// A condition, cut at its ANDs and ORs.
pub struct Node {
    span: Span,
    kind: NodeKind,
}

enum NodeKind {
    All(Vec<Node>),
    Any(Vec<Node>),
    /// A test of one table's row, which a row must pass to play a part.
    Local {
        table: usize,
        sql: Template,
        has_subquery: bool,
    },
    Opaque,
}

fn joined(parts: Vec<(Template, bool)>, word: &str) -> Option<(Template, bool)> {
    let mut parts = parts.into_iter();
    let (first, mut has_subquery) = parts.next()?;
    if parts.len() == 0 {
        return Some((first, has_subquery));
    }
    let mut sql = Template::from("(");
    sql.append(&first);
    for (part, own) in parts {
        sql.push(word).append(&part);
        has_subquery |= own;
    }
    sql.push(")");
    Some((sql, has_subquery))
}

impl Node {
    /// What every row of `table` that plays a part satisfies, and whether that has a subquery.
    fn implied(&self, table: usize) -> Option<(Template, bool)> {
        match &self.kind {
            NodeKind::Local { table: own, sql, has_subquery } if *own == table => {
                Some((sql.clone(), *has_subquery))
            }
            NodeKind::Local { .. } | NodeKind::Opaque => None,
            NodeKind::All(nodes) => {
                joined(nodes.iter().filter_map(|node| node.implied(table)).collect(), " AND ")
            }
            NodeKind::Any(nodes) => {
                joined(nodes.iter().map(|node| node.implied(table)).collect::<Option<_>>()?, " OR ")
            }
        }
    }

    fn is_all_about(&self, table: usize) -> bool {
        match &self.kind {
            NodeKind::All(nodes) | NodeKind::Any(nodes) => {
                nodes.iter().all(|node| node.is_all_about(table))
            }
            NodeKind::Local { table: own, .. } => *own == table,
            NodeKind::Opaque => false,
        }
    }

    /// The parts between its ANDs.
    fn terms(&self) -> Vec<&Self> {
        match &self.kind {
            NodeKind::All(nodes) => nodes.iter().flat_map(Self::terms).collect(),
            _ => vec![self],
        }
    }
}

impl Builder<'_> {
    /// One node for each of the outline's conditions.
    pub(super) fn conditions(&self) -> Vec<Node> {
        let node = |condition: &Condition| match &condition.test {
            Test::Expression(span) => self.node(condition, span.clone(), MAX_DEPTH),
            Test::Using(..) => Node { span: 0..0, kind: NodeKind::Opaque },
        };
        self.scope.outline.conditions.iter().map(node).collect()
    }

    /// The conditions for a table's fetch, and whether they have a subquery.
    pub(super) fn filter(&self, table: usize, conditions: &[Node]) -> (Option<Template>, bool) {
        let (mut filter, mut has_subquery) = (None::<Template>, false);
        for (sql, own) in conditions.iter().filter_map(|node| node.implied(table)) {
            has_subquery |= own;
            match &mut filter {
                Some(filter) => drop(filter.push(" AND ").append(&sql)),
                none => *none = Some(sql),
            }
        }
        (filter, has_subquery)
    }

    /// The terms that every row of the table's copy passes, and that the statement need not test again.
    pub(super) fn own_terms(
        &self,
        table: usize,
        conditions: &[Node],
        only_subqueries: bool,
    ) -> Vec<Span> {
        let outline = self.scope.outline;
        let is_tested_on_rows = |(condition, _): &(&Condition, _)| {
            condition.block == outline.tables[table].block && !condition.nullable.contains(&table)
        };
        let is_wanted = |term: &&Node| {
            !self.setting.fallbacks.no_rewrites
                && term.is_all_about(table)
                && (!only_subqueries
                    || term.implied(table).is_some_and(|(_, has_subquery)| has_subquery))
        };
        let nodes = outline.conditions.iter().zip(conditions).filter(is_tested_on_rows);
        nodes
            .flat_map(|(_, node)| node.terms())
            .filter(is_wanted)
            .map(|term| term.span.clone())
            .collect()
    }

    /// Whether the statement's answer is the same if the copy lacks rows that play no part.
    pub(super) fn may_narrow(&self, table: usize) -> bool {
        let (text, outline) = (self.scope.text, self.scope.outline);
        let block = outline.tables[table].block;
        let span = &outline.blocks[block].span;
        // MySQL compares a row with what an empty subquery has last looked at.
        let is_compared_row = self.scope.items(block).len() > 1
            && (text.is(span.start.wrapping_sub(2), "<=>") || text.is(span.end + 1, "<=>"));
        // Each row that a condition is tested on takes a number of the sequence.
        let draws_numbers = |condition: &Condition| matches!(&condition.test, Test::Expression(test) if test.clone().any(|at| functions::is_seeded(text, at)));
        let effects = &self.setting.plan.scan.effects;
        !(self.setting.fallbacks.no_filters
            || is_compared_row
            || (effects.random && outline.conditions.iter().any(draws_numbers)))
    }

    fn node(&self, condition: &Condition, span: Span, depth: usize) -> Node {
        let inner = self.scope.text.unbracketed(span.clone());
        let each = |parts: Vec<Span>| {
            parts.into_iter().map(|part| self.node(condition, part, depth - 1)).collect()
        };
        // The ANDs of a subquery in brackets are its own.
        let is_query = self.scope.outline.block_at(inner.start).is_some();
        let kind = match expr::operands(self.scope.text, inner.clone()).filter(|_| depth > 0) {
            _ if is_query => NodeKind::Opaque,
            Some((alternatives, _)) if alternatives.len() > 1 => NodeKind::Any(each(alternatives)),
            Some((_, terms)) if terms.len() > 1 => NodeKind::All(each(terms)),
            _ => self.test(condition, inner).unwrap_or(NodeKind::Opaque),
        };
        Node { span, kind }
    }

    fn test(&self, condition: &Condition, span: Span) -> Option<NodeKind> {
        let local = self.local_test(condition, span.clone())?;
        let owner = local.owner;
        // Where a row is missing an outer join puts NULLs, and they must fail the test as it did.
        if !self.scope.filters(condition, &owner)
            || (condition.nullable.contains(&owner.via) && !self.rejects_nulls(span))
            || !self.may_narrow(owner.table)
        {
            return None;
        }
        let mut sql = Template::from("(");
        sql.append(&local.sql).push(")");
        Some(NodeKind::Local { table: owner.table, sql, has_subquery: local.has_subquery })
    }

    /// Whether it is a plain comparison of a column.
    fn rejects_nulls(&self, span: Span) -> bool {
        let text = self.scope.text;
        let operator = text.past_name(span.start);
        let is_operand = |at| match text.kind(at) {
            Some(Kind::Word) => text.is_any(at, &["AND", "DATE"]),
            Some(Kind::Symbol) => text.is_any(at, &["(", "-"]),
            _ => true,
        };
        let compares =
            text.is_any(operator, COMPARISONS) || text.is_any(operator, &["IN", "LIKE", "BETWEEN"]);
        text.is_name(span.start)
            && !is_reserved(text, span.start)
            && ((compares && text.outermost(operator + 1..span.end).all(is_operand))
                || (text.are(operator, &["IS", "NOT", "NULL"]) && operator + 3 == span.end))
    }

    /// The ORDER BY and LIMIT of a block that takes the first rows of this table alone. No shard
    /// need give more than its own first rows.
    pub(super) fn first_rows(&self, table: usize, filters: &[Node]) -> Option<Template> {
        let (scope, text, outline) = (self.scope, self.scope.text, self.scope.outline);
        let index = outline.tables[table].block;
        let block = &outline.blocks[index];
        let limit = block
            .limit
            .as_ref()
            .filter(|_| block.keeps_rows(text) && !block.distinct && self.may_narrow(table))?;
        let mut conditions = outline
            .conditions
            .iter()
            .zip(filters)
            .filter(|(condition, _)| condition.block == index);
        if outline.tables.iter().filter(|other| other.block == index).count() > 1
            || !conditions.all(|(_, node)| node.is_all_about(table))
        {
            return None;
        }
        let mut out = Template::default();
        let terms =
            block.order.as_ref().map_or(Vec::new(), |order| text.list(order.start + 2..order.end));
        for (position, term) in terms.into_iter().enumerate() {
            let value =
                term.start..term.end - usize::from(text.follows(term.end, &["ASC", "DESC"]));
            let name = &scope.column(index, value)?.column.name;
            let aliases = scope.items(index).iter().filter(|item| item.has_alias);
            if aliases
                .into_iter()
                .any(|item| item.name.as_ref().is_none_or(|alias| same_name(alias, name)))
            {
                return None;
            }
            out.push(if position == 0 { " ORDER BY " } else { ", " })
                .push(encoded(text, name).ok()?);
            out.push(if text.follows(term.end, &["DESC"]) { " DESC" } else { "" });
        }
        let count = |at| number(text.bytes(limit.start + at));
        match limit.len() {
            2 => out.push(" ").copy(limit.clone()),
            4 => out.push(format!(" LIMIT {}", count(1)?.saturating_add(count(3)?))),
            _ => return None,
        };
        Some(out)
    }
}
