//! The few forms of expression that routing can use: columns, constants, and tests of equality.

use super::MAX_DEPTH;
use super::lexer::Kind;
use super::text::{Span, Text};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ColumnName {
    pub table: Option<String>,
    pub name: String,
}

/// Whether two names differ in letter case at most.
pub fn same_name(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b) || (!a.is_ascii() && a.to_lowercase() == b.to_lowercase())
}

pub fn column(text: &Text<'_>, span: Span) -> Option<ColumnName> {
    let span = text.unbracketed(span);
    let well_formed = span
        .clone()
        .enumerate()
        .all(|(n, at)| if n % 2 == 0 { text.is_name(at) } else { text.is(at, ".") });
    match span.len() {
        1 if well_formed => Some(ColumnName { table: None, name: text.name(span.start)? }),
        3 | 5 if well_formed => Some(ColumnName {
            table: Some(text.name(span.end - 3)?),
            name: text.name(span.end - 1)?,
        }),
        _ => None,
    }
}

/// A value that the gate can know without running anything. The numbers are token positions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Constant {
    Null,
    Literal(usize),
    Negative(usize),
    /// A string after `_binary`, `_utf8mb4` or another introducer.
    Introduced(usize),
    Placeholder(usize),
    Variable(usize),
    LastInsertId,
}

impl Constant {
    /// Its name, if it is a user variable.
    pub fn variable(self, text: &Text<'_>) -> Option<String> {
        let Self::Variable(at) = self else { return None };
        text.variable(at)
    }
}

pub fn constant(text: &Text<'_>, span: Span) -> Option<Constant> {
    let span = text.unbracketed(span);
    let (first, last) = (span.start, span.end.checked_sub(1)?);
    Some(match (span.len(), text.kind(last)?) {
        (1, kind) if kind.is_literal() => Constant::Literal(last),
        (1, Kind::Placeholder) => Constant::Placeholder(last),
        (1, Kind::UserVariable) => Constant::Variable(last),
        (1, Kind::Word) if text.is(last, "NULL") => Constant::Null,
        (2, Kind::Integer | Kind::Fraction) if text.is(first, "-") => Constant::Negative(last),
        (2, Kind::String | Kind::Hex) if text.is_any(first, &["_binary", "_utf8mb4"]) => {
            Constant::Introduced(last)
        }
        (3, _) if text.are(first, &["LAST_INSERT_ID", "(", ")"]) => Constant::LastInsertId,
        _ => return None,
    })
}

/// Something that every row passing a condition satisfies.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fact {
    OneOf(ColumnName, Vec<Constant>),
    Equal(ColumnName, ColumnName),
    /// The column is `IN` the subquery that starts at this token.
    Within(ColumnName, usize),
    /// The subquery that starts at this token has a row.
    Exists(usize),
}

pub fn facts(text: &Text<'_>, condition: Span) -> Vec<Fact> {
    facts_within(text, condition, MAX_DEPTH)
}

fn facts_within(text: &Text<'_>, span: Span, depth: usize) -> Vec<Fact> {
    let span = text.unbracketed(span);
    // The ANDs of a subquery in brackets are its own.
    let is_query = text.outermost(span.clone()).any(|at| text.is_any(at, &["SELECT", "TABLE"]));
    let Some((alternatives, terms)) =
        operands(text, span.clone()).filter(|_| depth > 0 && !is_query)
    else {
        return Vec::new();
    };
    if alternatives.len() > 1 {
        let mut each = alternatives.into_iter().map(|part| facts_within(text, part, depth - 1));
        let first = each.next().unwrap_or_default();
        return each.fold(first, in_either);
    }
    if terms.len() > 1 {
        return terms.into_iter().flat_map(|term| facts_within(text, term, depth - 1)).collect();
    }
    comparison(text, span).unwrap_or_default()
}

/// Splits a condition at its ORs and at its ANDs. `None` if a weaker operator rules it.
pub fn operands(text: &Text<'_>, span: Span) -> Option<(Vec<Span>, Vec<Span>)> {
    let (mut ors, mut ands) = (Vec::new(), Vec::new());
    let (mut cases, mut betweens) = (0usize, 0usize);
    for at in text.outermost(span.clone()) {
        if text.is(at, "CASE") {
            cases += 1;
        } else if cases > 0 {
            // END is not reserved: after an operator or a keyword it is a column.
            let ends_operand =
                text.kind(at - 1).is_some_and(|kind| kind.is_literal() || kind == Kind::Name)
                    || text.follows(at, &[")", "?", "NULL", "END"]);
            cases -= usize::from(text.is(at, "END") && ends_operand);
        } else if text.is_any(at, &["XOR", "||", ":="]) {
            return None;
        } else if text.is(at, "BETWEEN") {
            betweens += 1;
        } else if text.is(at, "OR") {
            ors.push(at);
        } else if text.is(at, "AND") && betweens > 0 {
            betweens -= 1;
        } else if text.is_any(at, &["AND", "&&"]) {
            ands.push(at);
        }
    }
    let cut = |marks: Vec<usize>| {
        let starts = std::iter::once(span.start).chain(marks.iter().map(|mark| mark + 1));
        starts.zip(marks.iter().copied().chain([span.end])).map(|(start, end)| start..end).collect()
    };
    (cases == 0).then(|| (cut(ors), cut(ands)))
}

/// What holds when one of two conditions does.
fn in_either(left: Vec<Fact>, right: Vec<Fact>) -> Vec<Fact> {
    const MAX_FACTS: usize = 64;
    let widen = |fact| {
        let (column, mut values) = match fact {
            Fact::OneOf(column, values) => (column, values),
            Fact::Equal(..) => return right.contains(&fact).then_some(fact),
            _ => return None,
        };
        values.extend(right.iter().find_map(|other| match other {
            Fact::OneOf(same, more) if *same == column => Some(more),
            _ => None,
        })?);
        Some(Fact::OneOf(column, values))
    };
    left.into_iter().take(MAX_FACTS).filter_map(widen).collect()
}

fn comparison(text: &Text<'_>, span: Span) -> Option<Vec<Fact>> {
    let whole = |span: &Span| text.inside(span.start).filter(|inner| inner.end + 1 == span.end);
    if text.is(span.start, "EXISTS") {
        return Some(vec![Fact::Exists(whole(&(span.start + 1..span.end))?.start)]);
    }
    let operator = text.outermost(span.clone()).find(|&at| text.is_any(at, &["=", "IN"]))?;
    let (left, right) = (span.start..operator, operator + 1..span.end);
    if text.is(operator, "=") {
        // These are spelled like columns.
        let is_value = |side: &Span| side.len() == 1 && text.is_any(side.start, &["TRUE", "FALSE"]);
        if is_value(&left) || is_value(&right) {
            return None;
        }
        let fact = match (column(text, left.clone()), constant(text, right.clone())) {
            (Some(column), Some(value)) => Fact::OneOf(column, vec![value]),
            (Some(first), None) => Fact::Equal(first, column(text, right)?),
            (None, _) => Fact::OneOf(column(text, right)?, vec![constant(text, left)?]),
        };
        return Some(vec![fact]);
    }
    if text.is(right.start + 1, "SELECT") {
        return Some(vec![Fact::Within(column(text, left)?, whole(&right)?.start)]);
    }
    let list = text.list(whole(&right)?);
    if let Some(column) = column(text, left.clone()) {
        let values = list.into_iter().map(|value| constant(text, value)).collect::<Option<_>>()?;
        return Some(vec![Fact::OneOf(column, values)]);
    }
    // (a, b) IN ((1, 2), (3, 4))
    let rows: Vec<Vec<Span>> =
        list.iter().map(|row| Some(text.list(whole(row)?))).collect::<Option<_>>()?;
    let fact = |(index, name)| {
        let values = rows.iter().map(|row| constant(text, Span::clone(row.get(index)?)));
        Some(Fact::OneOf(column(text, name)?, values.collect::<Option<_>>()?))
    };
    Some(text.list(whole(&left)?).into_iter().enumerate().filter_map(fact).collect())
}

/// Whether the token starts an aggregate or marks a window function.
pub fn is_aggregate(text: &Text<'_>, at: usize) -> bool {
    const AGGREGATES: &[&str] = &[
        "COUNT",
        "SUM",
        "MIN",
        "MAX",
        "AVG",
        "GROUP_CONCAT",
        "BIT_AND",
        "BIT_OR",
        "BIT_XOR",
        "STD",
        "STDDEV",
        "STDDEV_POP",
        "STDDEV_SAMP",
        "VARIANCE",
        "VAR_POP",
        "VAR_SAMP",
        "JSON_ARRAYAGG",
        "JSON_OBJECTAGG",
        "ST_COLLECT",
    ];
    text.is(at, "OVER") || (text.is(at + 1, "(") && text.is_any(at, AGGREGATES))
}
