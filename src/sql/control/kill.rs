//! Reads `KILL [QUERY | CONNECTION] id`.

use super::syntax_error;
use crate::sql::expr::{self, Constant};
use crate::sql::text::Text;
use crate::sql::value::Value;
use crate::wire::error::ServerError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kill {
    /// Whether it ends the connection, and not only its statement.
    pub connection: bool,
    /// The token at which the id starts.
    id_at: usize,
}

/// How a `KILL` gives the id of a connection.
#[derive(Debug)]
pub enum Victim<'a> {
    /// `CONNECTION_ID()`.
    Caller,
    Variable(String),
    Placeholder,
    Written(Value<'a>),
}

impl Kill {
    pub(super) fn of(text: &Text<'_>) -> Self {
        Self { connection: !text.is(1, "QUERY"), id_at: text.past_any(1, &["QUERY", "CONNECTION"]) }
    }

    /// `None` for an expression that only MySQL could evaluate.
    pub fn victim<'a>(self, text: &Text<'a>) -> Option<Victim<'a>> {
        if text.are(self.id_at, &["CONNECTION_ID", "(", ")"]) && text.len() == self.id_at + 3 {
            return Some(Victim::Caller);
        }
        Some(match expr::constant(text, self.id_at..text.len())? {
            Constant::Variable(at) => Victim::Variable(text.variable(at)?),
            Constant::Placeholder(_) => Victim::Placeholder,
            written => Victim::Written(Value::written(text, written)),
        })
    }

    /// The error for an id that is not an integer.
    pub fn bad_id(self, text: &Text<'_>) -> ServerError {
        syntax_error(text, self.id_at)
    }
}
