//! INSERT, REPLACE, UPDATE and DELETE.

use super::{Change, Parsed, Parser, TableUse, Unreadable};
use crate::sql::expr::{self, ColumnName};
use crate::sql::text::{Span, Text};

const OPTIONS: &[&str] = &["LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE"];

#[derive(Debug, Clone)]
pub struct Assignment {
    pub column: ColumnName,
    pub value: Span,
}

impl Assignment {
    /// `SET x = x` changes nothing.
    pub fn is_change(&self, text: &Text<'_>) -> bool {
        expr::column(text, self.value.clone()).as_ref() != Some(&self.column)
    }
}

/// An INSERT or REPLACE. Its table is the first of the outline.
#[derive(Debug, Clone)]
pub struct Insert {
    pub ignore: bool,
    pub replace: bool,
    /// From the start to the table's name and partitions.
    pub head: Span,
    /// The names in the column list, or on the left sides of `SET`.
    pub columns: Option<Vec<Span>>,
    pub source: Source,
    /// The rows or the query, with the word that starts them.
    pub rows: Span,
    /// What follows the rows: a row alias and `ON DUPLICATE KEY UPDATE`.
    pub tail: Span,
    pub on_duplicate: Vec<Assignment>,
}

impl Insert {
    pub fn row_alias(&self, text: &Text<'_>) -> Option<String> {
        text.name(self.tail.start + 1).filter(|_| text.is(self.tail.start, "AS"))
    }
}

#[derive(Debug, Clone)]
pub enum Source {
    /// What stands inside each row's brackets.
    Rows(Vec<Span>),
    /// The right sides of `SET`.
    Set(Vec<Span>),
    Query,
}

impl Parser<'_> {
    pub(super) fn insert(&mut self, span: Span) -> Parsed {
        let text = self.text;
        let options = span.start..text.past_any(span.start, OPTIONS);
        let start = text.past(options.end, &["INTO"]);
        let (table, mut at) = text.object(start).ok_or(Unreadable::Syntax)?;
        if text.is(at, "PARTITION") {
            at = text.step(at + 1);
        }
        let (head, alias) = (0..at, table.name.clone());
        self.add_table(TableUse {
            name: Some(table),
            alias,
            span: start..at,
            ..TableUse::default()
        })?;
        let mut columns = None;
        if let Some(list) = text.inside(at).filter(|list| !self.is_query(list.start)) {
            at = list.end + 1;
            columns = Some(text.list(list)).filter(|names| !names.is_empty());
        }
        const UPSERT: &[&str] = &["ON", "DUPLICATE", "KEY", "UPDATE"];
        let upsert =
            text.outermost(at..span.end).find(|&at| text.are(at, UPSERT)).unwrap_or(span.end);
        let (first, mut end) = (at, upsert);
        let source = if text.is_any(at, &["VALUES", "VALUE"]) {
            let mut rows = Vec::new();
            loop {
                let row = self.inside(text.past(at + 1, &["ROW"]))?;
                at = row.end + 1;
                self.subqueries(row.clone(), None)?;
                rows.push(row);
                if !text.is(at, ",") {
                    break;
                }
            }
            if at < upsert && !text.is(at, "AS") {
                return Err(Unreadable::Syntax);
            }
            end = at;
            Source::Rows(rows)
        } else if text.is(at, "SET") {
            end = text.outermost(at..upsert).find(|&at| text.is(at, "AS")).unwrap_or(upsert);
            let pairs =
                text.list(at + 1..end).into_iter().zip(self.assignments(at + 1..end, None)?);
            let (names, values) =
                pairs.map(|(whole, set)| (whole.start..set.value.start - 1, set.value)).unzip();
            columns = Some(names);
            Source::Set(values)
        } else {
            self.subquery(at..upsert, None)?;
            Source::Query
        };
        self.subqueries(end..upsert, None)?;
        self.outline.change = Change::Insert(Insert {
            ignore: options.into_iter().any(|at| text.is(at, "IGNORE")),
            replace: text.follows(span.start, &["REPLACE"]),
            head,
            columns,
            source,
            rows: first..end,
            tail: end..span.end,
            on_duplicate: self.assignments(upsert + UPSERT.len()..span.end, Some(0))?,
        });
        Ok(())
    }

    pub(super) fn update(&mut self, span: Span) -> Parsed {
        let (text, first) = (self.text, self.outline.tables.len());
        let start = text.past_any(span.start, OPTIONS);
        let set = text
            .outermost(start..span.end)
            .find(|&at| text.is(at, "SET"))
            .ok_or(Unreadable::Syntax)?;
        self.outline.sources = start..set;
        self.table_list(start..set, 0)?;
        let clauses = self.next_clause(set..span.end);
        self.outline.change = Change::Update(self.assignments(set + 1..clauses, Some(0))?);
        self.clauses(clauses..span.end, 0, first)
    }

    pub(super) fn delete(&mut self, span: Span) -> Parsed {
        let (text, first) = (self.text, self.outline.tables.len());
        let start = text.past_any(span.start, OPTIONS);
        let from = self.next_clause(start..span.end);
        if !text.is(from, "FROM") {
            return Err(Unreadable::Syntax);
        }
        let clauses = self.next_clause(from + 1..span.end);
        let using = text.outermost(from..clauses).find(|&at| from == start && text.is(at, "USING"));
        let (targets, tables) = using.map_or((start..from, from), |using| (from + 1..using, using));
        let targets = text.list(targets).into_iter().filter_map(|target| text.object(target.start));
        self.outline.change = Change::Delete(targets.map(|(object, _)| object.name).collect());
        self.outline.sources = tables + 1..clauses;
        self.table_list(tables + 1..clauses, 0)?;
        self.clauses(clauses..span.end, 0, first)
    }

    fn assignments(&mut self, span: Span, outer: Option<usize>) -> Parsed<Vec<Assignment>> {
        let text = self.text;
        self.subqueries(span.clone(), outer)?;
        let read = |part: Span| {
            let equals = part.clone().find(|&at| text.is_any(at, &["=", ":="]))?;
            Some(Assignment {
                column: expr::column(text, part.start..equals)?,
                value: equals + 1..part.end,
            })
        };
        text.list(span).into_iter().map(read).collect::<Option<_>>().ok_or(Unreadable::Syntax)
    }
}
