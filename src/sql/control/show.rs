//! Reads the forms of `SHOW` that the gate answers itself.

use std::borrow::Cow;

use super::syntax_error;
use crate::sql::text::{ObjectName, Text};
use crate::wire::error::{ServerError, unsupported};
use crate::wire::rows::number;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Show {
    Warnings { errors_only: bool },
    Count { errors_only: bool },
    Databases,
    Keyspaces,
    Shards,
    Tablets,
    VSchemaTables,
    VSchemaVindexes,
    Processlist { is_full: bool },
    Migrations,
}

/// The rows that a `LIMIT` lets through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limit {
    pub skip: usize,
    pub take: usize,
}

impl Show {
    /// `None` for a `SHOW` that a shard answers.
    pub(super) fn of(text: &Text<'_>) -> Option<Self> {
        let counted = text.past(1, &["COUNT", "(", "*", ")"]);
        let errors_only = text.is(counted, "ERRORS");
        Some(match text.keyword(text.past(counted, &["FULL"])).as_str() {
            "WARNINGS" | "ERRORS" if counted > 1 => Self::Count { errors_only },
            "WARNINGS" | "ERRORS" => Self::Warnings { errors_only },
            "DATABASES" | "SCHEMAS" => Self::Databases,
            "KEYSPACES" | "VITESS_KEYSPACES" => Self::Keyspaces,
            "VITESS_SHARDS" => Self::Shards,
            "VITESS_MIGRATIONS" => Self::Migrations,
            "VITESS_TABLETS" => Self::Tablets,
            "VSCHEMA" if text.is(2, "TABLES") => Self::VSchemaTables,
            "VSCHEMA" if text.is(2, "VINDEXES") => Self::VSchemaVindexes,
            "PROCESSLIST" => Self::Processlist { is_full: text.is(1, "FULL") },
            _ => return None,
        })
    }

    /// The pattern after `LIKE`, for a `SHOW` that lists names.
    pub fn pattern<'a>(self, text: &Text<'a>) -> Result<Option<Cow<'a, [u8]>>, ServerError> {
        let words = if self == Self::VSchemaTables { 3 } else { 2 };
        match (2..text.len()).find(|&at| text.is_any(at, &["LIKE", "WHERE"])) {
            Some(at) => match text.string(at + 1) {
                Some(pattern) if text.is(at, "LIKE") && text.len() == at + 2 => Ok(Some(pattern)),
                _ => Err(unsupported("this filter here; use LIKE 'pattern'")),
            },
            None if text.len() > words => Err(syntax_error(text, text.len() - 1)),
            None => Ok(None),
        }
    }
}

/// The `LIMIT` of `SHOW WARNINGS` or `SHOW ERRORS`.
pub fn limit(text: &Text<'_>) -> Result<Limit, ServerError> {
    let count = |at| {
        number(text.bytes(at)).map(|count| count as usize).ok_or_else(|| syntax_error(text, at))
    };
    Ok(match (text.len(), text.is(2, "LIMIT")) {
        (2, _) => Limit { skip: 0, take: usize::MAX },
        (4, true) => Limit { skip: 0, take: count(3)? },
        (6, true) if text.is(4, ",") => Limit { skip: count(3)?, take: count(5)? },
        (6, true) if text.is(4, "OFFSET") => Limit { skip: count(5)?, take: count(3)? },
        _ => return Err(syntax_error(text, 2)),
    })
}

/// The table of `SHOW VSCHEMA VINDEXES [ON table]`.
pub fn vindexes_table(text: &Text<'_>) -> Result<Option<ObjectName>, ServerError> {
    match text.object(4) {
        _ if text.len() == 3 => Ok(None),
        Some((table, end)) if text.is(3, "ON") && end == text.len() => Ok(Some(table)),
        _ => Err(syntax_error(text, 3)),
    }
}
