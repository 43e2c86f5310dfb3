//! Reads Vitess's statements about online schema changes.

use super::syntax_error;
use crate::sql::text::Text;
use crate::wire::error::{ServerError, unsupported};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Launch,
    Complete,
    PostponeCompletion,
    ForceCutover,
    Cancel,
    Retry,
    Cleanup,
    Throttle,
    Unthrottle,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MigrationStatement {
    /// `None` is for all that it applies to.
    Alter(Option<String>, Order),
    Revert(String),
}

fn string(text: &Text<'_>, at: usize) -> Option<String> {
    text.string(at).map(|own| String::from_utf8_lossy(&own).into())
}

impl MigrationStatement {
    pub fn of(text: &Text<'_>) -> Result<Self, ServerError> {
        let id = string(text, 2);
        if text.is(0, "REVERT") {
            return id
                .filter(|_| text.len() == 3)
                .map(Self::Revert)
                .ok_or_else(|| syntax_error(text, 2));
        }
        let at = 2 + usize::from(id.is_some());
        let order = match text.keyword(at).as_str() {
            "LAUNCH" => Order::Launch,
            "COMPLETE" => Order::Complete,
            "POSTPONE" if text.is(at + 1, "COMPLETE") => Order::PostponeCompletion,
            "FORCE_CUTOVER" => Order::ForceCutover,
            "CANCEL" => Order::Cancel,
            "RETRY" => Order::Retry,
            "CLEANUP" => Order::Cleanup,
            "THROTTLE" => Order::Throttle,
            "UNTHROTTLE" => Order::Unthrottle,
            _ => return Err(syntax_error(text, at)),
        };
        let at = at + 1 + usize::from(order == Order::PostponeCompletion);
        let end = if id.is_none() { text.past(at, &["ALL"]) } else { at };
        if text.is_any(end, &["EXPIRE", "RATIO"]) {
            return Err(unsupported("EXPIRE and RATIO; THROTTLE stops the copy until UNTHROTTLE"));
        } else if end != text.len() || (id.is_none() && end == at) {
            return Err(syntax_error(text, end));
        }
        Ok(Self::Alter(id, order))
    }
}

/// Which rows `SHOW VITESS_MIGRATIONS` gives.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    pub keyspace: Option<String>,
    /// For the id, the table or the state.
    pub pattern: Option<String>,
    /// Columns and their values.
    pub equalities: Vec<(String, String)>,
}

impl Wanted {
    pub fn of(text: &Text<'_>) -> Result<Self, ServerError> {
        let (mut own, mut at) = (Self::default(), 2);
        if text.is_any(at, &["FROM", "IN"]) {
            own.keyspace = text.name(at + 1);
            at += 2;
        }
        if text.is(at, "LIKE") {
            own.pattern = Some(string(text, at + 1).ok_or_else(|| syntax_error(text, at))?);
            at += 2;
        }
        while text.is(at, if own.equalities.is_empty() { "WHERE" } else { "AND" })
            && text.is(at + 2, "=")
            && let Some(equality) = text.name(at + 1).zip(string(text, at + 3))
        {
            own.equalities.push(equality);
            at += 4;
        }
        if at != text.len() {
            return Err(unsupported(
                "this filter here; use LIKE 'id', or WHERE column = 'value' AND …",
            ));
        }
        Ok(own)
    }
}
