//! Reads SQL's `PREPARE` and `EXECUTE`, and what matters about a statement that is prepared.

use super::syntax_error;
use crate::sql::lexer::Kind;
use crate::sql::text::Text;
use crate::wire::error::ServerError;

/// What follows `PREPARE name FROM`.
#[derive(Debug, PartialEq, Eq)]
pub enum Source {
    Variable(String),
    Sql(Vec<u8>),
}

pub fn source(text: &Text<'_>) -> Result<Source, ServerError> {
    if text.len() == 4
        && text.kind(3) == Some(Kind::UserVariable)
        && let Some(name) = text.variable(3)
    {
        return Ok(Source::Variable(name));
    }
    let pieces: Option<Vec<_>> = (3..text.len()).map(|at| text.string(at)).collect();
    pieces.map(|pieces| Source::Sql(pieces.concat())).ok_or_else(|| syntax_error(text, 3))
}

/// The variables of `EXECUTE name [USING …]`, and the position after them.
pub(super) fn using(text: &Text<'_>) -> Result<(Vec<String>, usize), ServerError> {
    let parts = if text.is(2, "USING") { text.list(3..text.len()) } else { Vec::new() };
    let mut names = Vec::new();
    for part in &parts {
        if part.len() != 1 || text.kind(part.start) != Some(Kind::UserVariable) {
            return Err(syntax_error(text, part.start));
        }
        names.extend(text.variable(part.start));
    }
    Ok((names, parts.last().map_or(2, |last| last.end)))
}

pub fn count_placeholders(text: &Text<'_>) -> usize {
    text.tokens.iter().filter(|token| token.kind == Kind::Placeholder).count()
}

/// MySQL opens no cursor on a procedure's results, and `LOAD` must be free to ask for its file.
pub fn allows_cursor(text: &Text<'_>) -> bool {
    !text.is_any(0, &["CALL", "LOAD"])
}
