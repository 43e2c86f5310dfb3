//! The `SET_VAR` hints of a statement. They hold for all of it, in whichever query they stand.

use std::ops::Range;

use super::split::Lexed;
use super::text::Text;

/// MySQL has fewer variables that take a hint.
const MAX_VARIABLES: usize = 128;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SetVars {
    /// In lower case.
    pub names: Vec<String>,
    /// What stands in the comments that set them, as one.
    pub hints: Vec<u8>,
}

impl SetVars {
    pub fn of(text: &Text<'_>) -> Self {
        let mut found = Self::default();
        for comment in comments(text) {
            if let Ok(lexed) = Lexed::whole(&text.request[comment], text.dialect) {
                found.take(&lexed.text());
            }
        }
        found
    }

    fn take(&mut self, hints: &Text<'_>) {
        let known = self.names.len();
        for at in hints.outermost(0..hints.len()).filter(|&at| hints.are(at, &["SET_VAR", "("])) {
            let name = hints.name(at + 2).unwrap_or_default().to_lowercase();
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if is_plain && !self.names.contains(&name) && self.names.len() < MAX_VARIABLES {
                self.names.push(name);
            }
        }
        if self.names.len() > known {
            self.hints.extend([hints.request, b" "].concat());
        }
    }
}

/// The statement with spaces in the place of each `SET_VAR` of this variable.
pub fn without_set_var(text: &Text<'_>, name: &str) -> Vec<u8> {
    let mut sql = text.request.to_vec();
    for comment in comments(text) {
        let Ok(lexed) = Lexed::whole(&text.request[comment.clone()], text.dialect) else {
            continue;
        };
        let hints = lexed.text();
        for at in
            hints.outermost(0..hints.len()).filter(|&at| hints.are(at, &["SET_VAR", "(", name]))
        {
            let (first, last) = (hints.tokens[at], hints.tokens[hints.step(at + 1) - 1]);
            sql[comment.start..][first.start as usize..last.end as usize].fill(b' ');
        }
    }
    sql
}

/// Where the request has the insides of the statement's comments of hints.
fn comments<'t>(text: &'t Text<'_>) -> impl Iterator<Item = Range<usize>> + 't {
    text.tokens.windows(2).enumerate().filter_map(|(at, pair)| {
        let gap = text.between(pair[0].end as usize, pair[1].start as usize);
        let rest = gap.trim_ascii_start().strip_prefix(b"/*+")?;
        let start = pair[1].start as usize - rest.len();
        text.is_any(at, &["SELECT", "INSERT", "REPLACE", "UPDATE", "DELETE"])
            .then_some(start..start + memchr::memmem::find(rest, b"*/")?)
    })
}
