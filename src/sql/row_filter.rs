//! Reads the `select … from TABLE [where …]` by which a stream's consumer picks columns and rows.
//! Nothing of its text may reach a server, except as a quoted name or a checked literal.

use super::lexer::Kind;
use super::text::{Span, Text};
use super::{expr, quote};

const MAX_COLUMNS: usize = 4096;
const MAX_CONDITIONS: usize = 100;
const OPERATORS: [&str; 7] = ["=", "!=", "<>", "<", "<=", ">", ">="];

pub const BAD_WHERE: &str =
    "WHERE takes up to 100 terms, joined by AND: a column against a literal, or in_keyrange(…)";

#[derive(Debug, Default)]
pub struct RowFilter {
    /// `None` is all of them.
    pub columns: Option<Vec<String>>,
    /// A row must meet them all.
    pub conditions: Vec<Condition>,
}

#[derive(Debug)]
pub enum Condition {
    /// `in_keyrange('range')`, by the table's own shard key.
    InOwnRange { range: String },
    /// `in_keyrange(column, 'vindex', 'range')`.
    InRange { column: String, vindex: String, range: String },
    /// `value` is SQL that is safe to run.
    Compare { column: String, operator: &'static str, value: String },
}

impl RowFilter {
    /// An empty text lets everything through. Any other must read `table`, so none is valid
    /// without one. The error says what is wrong.
    pub fn parse(text: &Text<'_>, table: Option<&str>) -> Result<Self, &'static str> {
        if text.is_empty() {
            return Ok(Self::default());
        }
        let from = text
            .outermost(0..text.len())
            .find(|&at| text.is(at, "FROM"))
            .filter(|_| text.is(0, "SELECT"))
            .ok_or("it must be empty, a key range or `select … from TABLE [where …]`")?;
        let (read, after) = text.object(from + 1).ok_or("a table must follow FROM")?;
        if table != Some(&read.name) {
            return Err("a SELECT must read the one table that its rule names");
        }
        let mut filter = Self::default();
        if !(from == 2 && text.is(1, "*")) {
            let names = columns(text, 1..from).ok_or("it can select only `*` or columns")?;
            filter.columns = Some(names);
        }
        if after < text.len() {
            filter.conditions = where_clause(text, after).ok_or(BAD_WHERE)?;
        }
        Ok(filter)
    }
}

fn column(text: &Text<'_>, span: Span) -> Option<String> {
    expr::column(text, span).map(|column| column.name)
}

fn columns(text: &Text<'_>, list: Span) -> Option<Vec<String>> {
    let names: Option<Vec<_>> =
        text.list(list).into_iter().map(|span| column(text, span)).collect();
    names.filter(|names| (1..=MAX_COLUMNS).contains(&names.len()))
}

/// The conditions of a WHERE that stands at `at` and ends the statement.
fn where_clause(text: &Text<'_>, at: usize) -> Option<Vec<Condition>> {
    if !text.is(at, "WHERE") {
        return None;
    }
    let mut conditions = Vec::new();
    let mut start = at + 1;
    let ands = text.outermost(start..text.len()).filter(|&at| text.is(at, "AND"));
    for end in ands.chain([text.len()]) {
        if conditions.len() == MAX_CONDITIONS {
            return None;
        }
        let span = text.unbracketed(start..end);
        let is_range = text.is(span.start, "in_keyrange");
        conditions.push(if is_range { key_range(text, span)? } else { comparison(text, span)? });
        start = end + 1;
    }
    Some(conditions)
}

fn key_range(text: &Text<'_>, call: Span) -> Option<Condition> {
    let string = |span: &Span| {
        String::from_utf8(text.string(span.start).filter(|_| span.len() == 1)?.into()).ok()
    };
    let arguments = text.inside(call.start + 1).filter(|inside| inside.end + 1 == call.end)?;
    match text.list(arguments).as_slice() {
        [range] => Some(Condition::InOwnRange { range: string(range)? }),
        [name, vindex, range] => Some(Condition::InRange {
            column: column(text, name.clone())?,
            vindex: string(vindex)?,
            range: string(range)?,
        }),
        _ => None,
    }
}

fn comparison(text: &Text<'_>, span: Span) -> Option<Condition> {
    let operator_at = |at| OPERATORS.into_iter().find(|operator| text.is(at, operator));
    let (at, operator) = span.clone().find_map(|at| Some((at, operator_at(at)?)))?;
    let literal = text.past(at + 1, &["-"]);
    let sign = if literal > at + 1 { "-" } else { "" };
    let value = match text.kind(literal).filter(|_| literal + 1 == span.end)? {
        Kind::Integer | Kind::Fraction => {
            format!("{sign}{}", str::from_utf8(text.bytes(literal)).ok()?)
        }
        Kind::String if sign.is_empty() => quote::bytes("utf8mb4", &text.string(literal)?),
        _ => return None,
    };
    Some(Condition::Compare { column: column(text, span.start..at)?, operator, value })
}
