//! Reads `CREATE TRIGGER`.

use crate::sql::text::{Span, Text};

/// What fires a trigger.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Insert,
    Update,
    Delete,
}

impl Event {
    pub fn named(word: &str) -> Self {
        match word {
            "INSERT" => Self::Insert,
            "UPDATE" => Self::Update,
            _ => Self::Delete,
        }
    }

    /// That of a `CREATE TRIGGER`.
    pub fn of(text: &Text<'_>) -> Self {
        let on = (1..text.len()).find(|&at| text.is(at, "ON")).unwrap_or(1);
        Self::named(&text.keyword(on - 1))
    }
}

/// The body at `span`, as a text of its own.
pub fn body<'a>(text: &Text<'a>, span: &Span) -> Text<'a> {
    Text { tokens: text.tokens.get(span.clone()).unwrap_or_default(), ..*text }
}

/// Whether a `CREATE TRIGGER` is for after the row is written, when it can set none of its columns.
pub fn is_after(text: &Text<'_>) -> bool {
    (2..text.len()).find(|&at| text.is(at, "ON")).is_some_and(|on| text.is(on - 2, "AFTER"))
}

/// The columns of `NEW` that a body may set. It errs toward more.
pub fn assigned_columns(body: &Text<'_>) -> Vec<String> {
    let mut columns = Vec::new();
    // The list after a query's `INTO`, and the arguments of a `CALL`, may be set.
    let (mut is_in_list, mut is_call) = (false, false);
    for at in 0..body.len() {
        let is_into = body.is(at, "INTO") && !body.follows(at, &["INSERT", "REPLACE", "IGNORE"]);
        is_call = body.is(at, "CALL") || (is_call && !body.is(at, ";"));
        is_in_list = is_into || (is_in_list && !body.is_any(at, &[";", "FROM"]));
        let is_new = body.is(at + 1, ".")
            && body.name(at).is_some_and(|row| row.eq_ignore_ascii_case("new"));
        let is_set = body.follows(at, &["SET", ","]) && body.is_any(at + 3, &["=", ":="]);
        if is_new && (is_in_list || is_call || is_set) {
            columns.extend(body.name(at + 2));
        }
    }
    columns
}
