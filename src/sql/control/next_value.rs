//! Reads `SELECT NEXT VALUE FROM table` and `SELECT NEXT n VALUES FROM table`.

use super::syntax_error;
use crate::sql::expr::{self, Constant};
use crate::sql::text::{ObjectName, Text};
use crate::wire::error::ServerError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NextValue {
    pub count: Count,
    /// The token at which the table's name starts.
    table_at: usize,
}

/// How many values are asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Count {
    One,
    Given(Constant),
    NotConstant,
}

impl NextValue {
    /// `None` for any other SELECT.
    pub(super) fn of(text: &Text<'_>) -> Option<Self> {
        if text.are(1, &["NEXT", "VALUE"]) && text.is_any(3, &["FROM", "FOR"]) {
            Some(Self { count: Count::One, table_at: 4 })
        } else if text.is(1, "NEXT") && text.is(3, "VALUES") && text.is_any(4, &["FROM", "FOR"]) {
            let count = expr::constant(text, 2..3).map_or(Count::NotConstant, Count::Given);
            Some(Self { count, table_at: 5 })
        } else {
            None
        }
    }

    pub fn table(self, text: &Text<'_>) -> Result<ObjectName, ServerError> {
        match text.object(self.table_at) {
            Some((table, end)) if end == text.len() => Ok(table),
            _ => Err(syntax_error(text, self.table_at)),
        }
    }
}
