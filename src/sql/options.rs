//! The session variables that are the gate's own, and that no MySQL knows.

use std::ops::Range;

use super::lexer::Kind;
use super::text::Text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GateOption {
    ReadYourWrites,
    AllowScatter,
    /// In milliseconds; 0 is none.
    QueryTimeout,
}

impl GateOption {
    const ALL: [Self; 3] = [Self::ReadYourWrites, Self::AllowScatter, Self::QueryTimeout];

    pub fn name(self) -> &'static str {
        match self {
            Self::ReadYourWrites => "read_your_writes",
            Self::AllowScatter => "allow_scatter",
            Self::QueryTimeout => "query_timeout",
        }
    }

    /// By its name in lower case, with or without a session's scope before it.
    pub fn named(name: &str) -> Option<Self> {
        let name = ["session.", "local."]
            .iter()
            .find_map(|scope| name.strip_prefix(scope))
            .unwrap_or(name);
        Self::ALL.into_iter().find(|option| option.name() == name)
    }
}

/// The option that one part of a SET assigns, and the tokens of the value.
pub fn assignment(text: &Text<'_>, part: &Range<usize>) -> Option<(GateOption, Range<usize>)> {
    let at = text.past_any(part.start, &["SESSION", "LOCAL"]);
    let name = match text.kind(at)? {
        Kind::SystemVariable => text.variable(at)?,
        _ => text.name(at)?.to_lowercase(),
    };
    Some((
        GateOption::named(&name).filter(|_| text.is_any(at + 1, &["=", ":="]))?,
        at + 2..part.end,
    ))
}

pub fn sets_option(text: &Text<'_>) -> bool {
    text.list(1..text.len()).iter().any(|part| assignment(text, part).is_some())
}
