//! Reads the definition that `ALTER TABLE` gives a column, as far as it decides how values are stored.

use crate::sql::text::{Span, Text};
use crate::sql::value;

#[derive(Debug, Clone)]
pub struct ColumnDefinition {
    /// The type's keyword, in upper case.
    pub type_name: String,
    /// The number in brackets after that, or 0.
    pub length: i128,
    pub is_unsigned: bool,
    pub is_generated: bool,
    pub auto_increment: bool,
    /// What follows `COLLATE`, in lower case.
    pub collation: Option<String>,
    /// Whether it chooses a character set, so that the table's default collation does not apply.
    pub names_charset: bool,
}

/// Whether an attribute that starts at this token does.
pub(super) fn says_auto_increment(text: &Text<'_>, at: usize) -> bool {
    text.is(at, "AUTO_INCREMENT") || text.are(at, &["SERIAL", "DEFAULT", "VALUE"])
}

impl ColumnDefinition {
    pub(super) fn of(text: &Text<'_>, span: Span) -> Self {
        let has = |words: &[&str]| span.clone().any(|at| text.is_any(at, words));
        let collate = span.clone().find(|&at| text.is(at, "COLLATE"));
        Self {
            type_name: text.keyword(span.start),
            length: value::integer(text.bytes(span.start + 2)).unwrap_or(0),
            is_unsigned: has(&["UNSIGNED"]),
            is_generated: has(&["AS"]),
            auto_increment: text.is(span.start, "SERIAL")
                || span.clone().any(|at| says_auto_increment(text, at)),
            collation: collate.map(|at| text.name(at + 1).unwrap_or_default().to_lowercase()),
            names_charset: has(&["SET", "CHARSET", "BINARY", "ASCII", "UNICODE"]),
        }
    }
}
