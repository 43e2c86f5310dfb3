//! Tables and joins.

use super::{Condition, MAX_TABLES, Parsed, Parser, TableUse, Test, Unreadable};
use crate::sql::expr::same_name;
use crate::sql::lexer::Kind;
use crate::sql::text::{ObjectName, Span};

const JOIN_PREFIXES: &[&str] = &["NATURAL", "INNER", "CROSS", "LEFT", "RIGHT", "OUTER"];
/// Bounds the search for a join's condition. Past it the statement is unreadable.
const MAX_OPERAND_TOKENS: usize = 8192;
const INDEX_HINTS: &[&str] = &["USE", "IGNORE", "FORCE"];

impl Parser<'_> {
    pub(super) fn table_list(&mut self, span: Span, block: usize) -> Parsed {
        if span.len() == 1 && self.text.is(span.start, "DUAL") {
            return Ok(());
        }
        self.text.list(span).into_iter().try_for_each(|part| self.joins(part, block))
    }

    pub(super) fn add_table(&mut self, table: TableUse) -> Parsed {
        if self.outline.tables.len() >= MAX_TABLES {
            return Err(Unreadable::TooDeep);
        }
        self.outline.tables.push(table);
        Ok(())
    }

    /// The position after the join operator that stands at `at`.
    fn past_join(&self, at: usize) -> Option<usize> {
        let last = (at..at + 4).find(|&at| !self.text.is_any(at, JOIN_PREFIXES))?;
        self.text.is_any(last, &["JOIN", "STRAIGHT_JOIN"]).then_some(last + 1)
    }

    /// Where a join's right side ends, if that is a join too and has no brackets, as `b JOIN c ON x`
    /// in `a LEFT JOIN b JOIN c ON x ON y`. Each condition belongs to the nearest join that lacks one.
    fn nested_operand(&self, span: Span) -> Option<usize> {
        let text = self.text;
        let (mut open, mut is_nested, mut is_natural) = (1usize, false, false);
        for at in text.outermost(span).take(MAX_OPERAND_TOKENS) {
            if text.is(at, "NATURAL") {
                is_natural = true;
            } else if text.is_any(at, &["JOIN", "STRAIGHT_JOIN"]) && !text.follows(at, &["FOR"]) {
                open += usize::from(!std::mem::take(&mut is_natural));
                is_nested = true;
            } else if text.is_any(at, &["ON", "USING"]) {
                open -= 1;
                if open == 0 {
                    return is_nested.then_some(at);
                }
            }
        }
        None
    }

    fn joins(&mut self, span: Span, block: usize) -> Parsed {
        let (text, first) = (self.text, self.outline.tables.len());
        let mut at = self.factor(span.clone(), block)?;
        while at < span.end {
            let right = self.past_join(at).ok_or(Unreadable::Syntax)?;
            let says = |word| (at..right).any(|at| text.is(at, word));
            let (keeps_left, keeps_right) = (says("LEFT"), says("RIGHT"));
            let middle = self.outline.tables.len();
            at = match self.nested_operand(right..span.end).filter(|_| !says("NATURAL")) {
                Some(end) => self.nested(|parser| parser.joins(right..end, block)).map(|()| end)?,
                None => self.factor(right..span.end, block)?,
            };
            let sees = first..self.outline.tables.len();
            let filters = match (keeps_left, keeps_right) {
                (true, _) => middle..sees.end,
                (_, true) => first..middle,
                _ => sees.clone(),
            };
            let nullable = self.nullable(filters.clone());
            for table in self.outline.tables.get_mut(filters.clone()).unwrap_or_default() {
                table.optional |= keeps_left || keeps_right;
            }
            let test = if at < span.end && text.is(at, "ON") {
                let ends =
                    |&at: &usize| text.is_any(at, &["ON", "USING"]) || self.past_join(at).is_some();
                let body = at + 1..text.outermost(at + 1..span.end).find(ends).unwrap_or(span.end);
                at = body.end;
                self.subqueries(body.clone(), None)?;
                Test::Expression(body)
            } else if at < span.end && text.is(at, "USING") {
                let columns = self.inside(at + 1)?;
                at = columns.end + 1;
                Test::Using(columns.filter_map(|at| text.name(at)).collect(), middle)
            } else {
                continue;
            };
            self.outline.conditions.push(Condition { block, test, sees, filters, nullable });
        }
        Ok(())
    }

    /// Reads one operand of a join, and returns the position after it.
    fn factor(&mut self, span: Span, block: usize) -> Parsed<usize> {
        let text = self.text;
        if text.is(span.start, "{") {
            // ODBC's `{ OJ … }`.
            let end = text.step(span.start);
            return self
                .nested(|parser| parser.joins(span.start + 2..end - 1, block))
                .map(|()| end);
        }
        let mut at = text.past(span.start, &["LATERAL"]);
        let (mut name, mut body) = (None, None);
        if let Some(inner) = text.inside(at) {
            at = inner.end + 1;
            if !self.is_query(inner.start) {
                self.nested(|parser| parser.table_list(inner, block))?;
                return Ok(at);
            }
            body = Some(self.outline.blocks.len());
            self.subquery(inner, None)?;
        } else if text.are(at, &["JSON_TABLE", "("]) {
            let arguments = self.inside(at + 1)?;
            at = arguments.end + 1;
            self.subqueries(arguments, None)?;
        } else {
            let (object, after) = text.object(at).ok_or(Unreadable::Syntax)?;
            at = if text.is(after, "PARTITION") { text.step(after + 1) } else { after };
            name = Some(object);
        }
        let mut alias = name.as_ref().map(|object| object.name.clone()).unwrap_or_default();
        let (named, mut has_alias) = (span.start..at, false);
        at = text.past(at, &["AS"]);
        let reserved = text.is_any(at, &["ON", "USING"]) || text.is_any(at, INDEX_HINTS);
        if at < span.end && text.is_name(at) && !reserved && self.past_join(at).is_none() {
            (alias, has_alias) = (self.name(at)?, true);
            body = body.filter(|_| !text.is(at + 1, "("));
            at = if name.is_none() && text.is(at + 1, "(") { text.step(at + 1) } else { at + 1 };
        }
        let hints = at;
        while at < span.end && text.is_any(at, INDEX_HINTS) {
            let list = (at..span.end).find(|&at| text.kind(at) == Some(Kind::Symbol));
            at = text.step(list.ok_or(Unreadable::Syntax)?);
        }
        let bare = name.as_ref().filter(|object| object.database.is_none());
        let cte =
            bare.and_then(|object| self.ctes.iter().rfind(|(known, _)| *known == object.name));
        let cte = cte.map(|(_, index)| *index);
        self.outline.case_matters |= bare.is_some_and(|ObjectName { name, .. }| {
            self.ctes.iter().any(|(known, _)| known != name && same_name(known, name))
        });
        self.add_table(TableUse {
            block,
            name: name.filter(|_| cte.is_none()),
            alias,
            optional: false,
            span: named,
            has_alias,
            index_hints: hints..at,
            cte,
            body: cte.map_or(body, |cte| self.outline.ctes[cte].body),
            case_matters: false,
        })?;
        Ok(at)
    }
}
