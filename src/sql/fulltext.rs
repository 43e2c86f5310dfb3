//! Full-text searches, and whether a statement uses their rank. A row matches alike on any server,
//! but its rank depends on the other rows of its table.

use super::lexer::Kind;
use super::text::{Span, Text};

/// How far before `AGAINST` its `MATCH` may stand: an index has up to 32 columns.
const MAX_COLUMN_TOKENS: usize = 200;

#[derive(Debug, Clone)]
pub struct Search {
    /// From `MATCH` to the end of `AGAINST (…)`.
    pub span: Span,
    pub columns: Vec<Span>,
    pub usage: Usage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    Match,
    /// It is compared with the number at this token. With zero, that is a match too.
    Compared(usize),
    Rank,
}

impl Search {
    /// Whether MySQL gives its rows by rank, unless the query asks for another order.
    pub fn sorts(&self, text: &Text<'_>) -> bool {
        !text.are(self.span.end.saturating_sub(3), &["BOOLEAN", "MODE"])
    }

    /// Whether it adds the words of the best rows.
    pub fn expands(&self, text: &Text<'_>) -> bool {
        text.follows(self.span.end - 1, &["EXPANSION"])
    }
}

pub fn searches(text: &Text<'_>) -> Vec<Search> {
    let read = |at: usize| {
        let start = (0..at).rev().take(MAX_COLUMN_TOKENS).find(|&at| text.is(at, "MATCH"))?;
        let against = text.inside(at + 1)?;
        let span = start..against.end + 1;
        let usage = usage(text, span.clone());
        Some(Search { span, columns: text.list(text.unbracketed(start + 1..at)), usage })
    };
    (0..text.len()).filter(|&at| text.are(at, &["AGAINST", "("])).filter_map(read).collect()
}

fn usage(text: &Text<'_>, mut span: Span) -> Usage {
    const BEFORE_TESTS: &[&str] =
        &["WHERE", "ON", "HAVING", "AND", "OR", "XOR", "NOT", "WHEN", "&&"];
    let is_grouping = |open: usize| {
        text.follows(open, BEFORE_TESTS)
            || text.follows(open, &["SELECT"])
            || !text.is_name(open.wrapping_sub(1))
    };
    while text.follows(span.start, &["("]) && text.is(span.end, ")") && is_grouping(span.start - 1)
    {
        span = span.start - 1..span.end + 1;
    }
    let ends_operand = |at| match text.kind(at) {
        Some(Kind::Symbol) => text.is_any(at, &[")", ",", "&&", "}"]),
        _ => !text.is_any(at, &["IS", "IN", "NOT", "BETWEEN", "DIV", "MOD", "LIKE", "REGEXP"]),
    };
    let starts_test = (text.follows(span.start, BEFORE_TESTS) && !ends_range(text, span.start - 1))
        || (span.start > 1 && text.are(span.start - 2, &["IF", "("]));
    if starts_test && ends_operand(span.end) {
        return Usage::Match;
    }
    let is_compared = (starts_test || text.follows(span.start, &["SELECT", ",", "("]))
        && text.is_any(span.end, &[">", "=", "<>", "!="])
        && matches!(text.kind(span.end + 1), Some(Kind::Integer | Kind::Fraction))
        && ends_operand(span.end + 2);
    if is_compared { Usage::Compared(span.end + 1) } else { Usage::Rank }
}

/// Whether the token is the AND of a BETWEEN.
fn ends_range(text: &Text<'_>, and: usize) -> bool {
    let mut depth = 0usize;
    for at in (0..and).rev().filter(|_| text.is(and, "AND")) {
        if depth == 0 && text.is_any(at, &["(", "AND", "BETWEEN"]) {
            return text.is(at, "BETWEEN");
        }
        depth = depth + usize::from(text.is(at, ")")) - usize::from(text.is(at, "("));
    }
    false
}

pub fn is_zero(text: &Text<'_>, at: usize) -> bool {
    text.bytes(at).iter().all(|byte| matches!(byte, b'0' | b'.'))
}

/// Whether the token is one of the words that choose a kind of search.
pub fn is_modifier(text: &Text<'_>, at: usize) -> bool {
    const MODIFIERS: [&[&str]; 3] = [
        &["IN", "BOOLEAN", "MODE"],
        &["IN", "NATURAL", "LANGUAGE", "MODE"],
        &["WITH", "QUERY", "EXPANSION"],
    ];
    let has_it =
        |words: &&[&str]| (0..words.len().min(at + 1)).any(|back| text.are(at - back, words));
    MODIFIERS.iter().any(has_it)
}
