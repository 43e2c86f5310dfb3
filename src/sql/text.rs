//! One lexed statement, and the ways to look at its tokens.

use std::borrow::Cow;
use std::ops::Range;

use super::lexer::{Dialect, Kind, Token};
use super::quote;

/// A run of tokens, by index. It holds for every statement of the same shape.
pub type Span = Range<usize>;

#[derive(Debug, Clone, Copy)]
pub struct Text<'a> {
    /// The whole request, which the tokens' offsets count in.
    pub request: &'a [u8],
    /// Where this statement starts and ends in the request, with its comments.
    pub start: usize,
    pub end: usize,
    pub tokens: &'a [Token],
    pub dialect: Dialect,
}

impl<'a> Text<'a> {
    /// The statement as the client wrote it.
    pub fn sql(&self) -> &'a [u8] {
        self.between(self.start, self.end)
    }

    pub fn between(&self, start: usize, end: usize) -> &'a [u8] {
        self.request.get(start..end).unwrap_or_default()
    }

    /// The comments after the last token.
    pub fn tail(&self) -> &'a [u8] {
        self.between(self.tokens.last().map_or(self.start, |token| token.end as usize), self.end)
    }

    /// The comments before a token, if there are optimizer hints among them.
    pub fn hints_before(&self, at: usize) -> &'a [u8] {
        let gap = match self.tokens.get(at.wrapping_sub(1)).zip(self.tokens.get(at)) {
            Some((before, after)) if !before.versioned && !after.versioned => {
                self.between(before.end as usize, after.start as usize)
            }
            _ => &[],
        };
        if gap.trim_ascii_start().starts_with(b"/*+") { gap } else { &[] }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    pub fn kind(&self, at: usize) -> Option<Kind> {
        self.tokens.get(at).map(|token| token.kind)
    }

    pub fn bytes(&self, at: usize) -> &'a [u8] {
        self.tokens
            .get(at)
            .map_or(&[], |token| self.between(token.start as usize, token.end as usize))
    }

    /// The source of a run of tokens.
    pub fn source(&self, span: Span) -> &'a [u8] {
        match self.tokens.get(span).unwrap_or_default() {
            [] => &[],
            tokens @ [first, ..] => {
                self.between(first.start as usize, tokens.last().unwrap_or(first).end as usize)
            }
        }
    }

    /// The same from this token to the last.
    pub fn source_from(&self, start: usize) -> &'a [u8] {
        self.source(start..self.len())
    }

    /// Whether the token is this keyword or symbol.
    pub fn is(&self, at: usize, word: &str) -> bool {
        matches!(self.kind(at), Some(Kind::Word | Kind::Symbol))
            && self.bytes(at).eq_ignore_ascii_case(word.as_bytes())
    }

    pub fn is_any(&self, at: usize, words: &[&str]) -> bool {
        words.iter().any(|word| self.is(at, word))
    }

    /// Whether these keywords follow each other from `at`.
    pub fn are(&self, at: usize, words: &[&str]) -> bool {
        words.iter().enumerate().all(|(offset, word)| self.is(at + offset, word))
    }

    /// The position after `words` if they stand at `at`; else `at`.
    pub fn past(&self, at: usize, words: &[&str]) -> usize {
        if self.are(at, words) { at + words.len() } else { at }
    }

    /// The position after any run of these keywords.
    pub fn past_any(&self, mut at: usize, words: &[&str]) -> usize {
        while self.is_any(at, words) {
            at += 1;
        }
        at
    }

    /// The position after the token at `at`, or after the whole dotted name that it starts.
    pub fn past_name(&self, mut at: usize) -> usize {
        while self.is_name(at) && self.is(at + 1, ".") && self.is_name(at + 2) {
            at += 2;
        }
        at + 1
    }

    /// Whether the token before `at` is one of these.
    pub fn follows(&self, at: usize, words: &[&str]) -> bool {
        at > 0 && self.is_any(at - 1, words)
    }

    /// A keyword in upper case, for matching; empty for other tokens.
    pub fn keyword(&self, at: usize) -> String {
        match self.kind(at) {
            Some(Kind::Word) => String::from_utf8_lossy(self.bytes(at)).to_ascii_uppercase(),
            _ => String::new(),
        }
    }

    pub fn is_name(&self, at: usize) -> bool {
        matches!(self.kind(at), Some(Kind::Word | Kind::Name))
    }

    /// The name that the token spells.
    pub fn name(&self, at: usize) -> Option<String> {
        self.is_name(at).then(|| self.decode(self.bytes(at), false)).flatten()
    }

    /// The name of a variable in lower case, without its `@` or `@@`.
    pub fn variable(&self, at: usize) -> Option<String> {
        let name = match (self.kind(at)?, self.bytes(at)) {
            (Kind::SystemVariable, [_, _, name @ ..]) | (Kind::UserVariable, [_, name @ ..]) => {
                name
            }
            _ => return None,
        };
        let escapes = self.dialect.backslash_escapes && !name.starts_with(b"`");
        let mut name = self.decode(name, escapes)?.to_lowercase();
        if self.kind(at) == Some(Kind::SystemVariable) {
            // As in @@session.`autocommit`.
            name.retain(|letter| letter != '`');
        }
        Some(name)
    }

    fn decode(&self, name: &[u8], escapes: bool) -> Option<String> {
        let name = match name.first() {
            Some(b'`' | b'"' | b'\'') => quote::unquote(name, self.dialect.charset, escapes),
            _ => Cow::Borrowed(name),
        };
        self.dialect.charset.decode(&name).map(Cow::into_owned)
    }

    /// The content of a string literal.
    pub fn string(&self, at: usize) -> Option<Cow<'a, [u8]>> {
        let Dialect { charset, backslash_escapes, .. } = self.dialect;
        (self.kind(at)? == Kind::String)
            .then(|| quote::unquote(self.bytes(at), charset, backslash_escapes))
    }

    /// The position after the token at `at`, or after the whole bracket that it opens.
    pub fn step(&self, at: usize) -> usize {
        let mut depth = 0usize;
        for (index, token) in self.tokens.iter().enumerate().skip(at) {
            match (token.kind, self.request.get(token.start as usize)) {
                (Kind::Symbol, Some(b'(' | b'{')) => depth += 1,
                (Kind::Symbol, Some(b')' | b'}')) => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth == 0 {
                return index + 1;
            }
        }
        self.len().max(at + 1)
    }

    /// The positions in `span` that are outside brackets, and those that open one.
    pub fn outermost(&self, span: Span) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(span.start), |&at| Some(self.step(at)))
            .take_while(move |&at| at < span.end)
    }

    /// The tokens inside the bracket that opens at `at`.
    pub fn inside(&self, at: usize) -> Option<Span> {
        let close = self.is(at, "(").then(|| self.step(at) - 1)?;
        (close > at && self.is(close, ")")).then_some(at + 1..close)
    }

    /// The parts of `span` between its outermost commas.
    pub fn list(&self, span: Span) -> Vec<Span> {
        let mut parts = Vec::new();
        let mut start = span.start;
        for comma in self.outermost(span.clone()).filter(|&at| self.is(at, ",")) {
            parts.push(start..comma);
            start = comma + 1;
        }
        if !span.is_empty() {
            parts.push(start..span.end);
        }
        parts
    }

    /// `span` without the brackets that enclose all of it.
    pub fn unbracketed(&self, mut span: Span) -> Span {
        for _ in 0..super::MAX_DEPTH {
            match self.inside(span.start) {
                Some(inner) if inner.end + 1 == span.end => span = inner,
                _ => break,
            }
        }
        span
    }

    /// Reads `table` or `database.table`, and returns the position after it.
    pub fn object(&self, at: usize) -> Option<(ObjectName, usize)> {
        let first = self.name(at)?;
        if self.is(at + 1, ".") && self.is_name(at + 2) {
            return Some((ObjectName { database: Some(first), name: self.name(at + 2)? }, at + 3));
        }
        Some((ObjectName { database: None, name: first }, at + 1))
    }

    /// The statement from this token on.
    pub fn from(&self, at: usize) -> Option<Self> {
        let tokens = self.tokens.get(at..)?;
        Some(Self { tokens, start: tokens.first()?.start as usize, ..*self })
    }

    /// Every name in it, whatever that names.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.len()).filter_map(|at| self.name(at))
    }

    /// All that could name a table or a routine, whatever it does name.
    pub fn possible_objects(&self) -> impl Iterator<Item = ObjectName> {
        (0..self.len()).filter_map(|at| Some(self.object(at)?.0))
    }

    /// Appends what all statements that differ from this one only in literals have in common.
    pub fn shape(&self, out: &mut Vec<u8>) {
        let (Some(first), Some(last)) = (self.tokens.first(), self.tokens.last()) else { return };
        // Each piece carries its length, so that no text can pose as a lifted literal.
        let mut piece = |from: u32, to: u32, kind: u8| {
            let [a, b, c, d] = (to - from).to_le_bytes();
            out.extend_from_slice(&[a, b, c, d, kind]);
            out.extend_from_slice(self.between(from as usize, to as usize));
        };
        let mut from = first.start;
        for token in self.tokens.iter().filter(|token| token.kind.is_literal()) {
            piece(from, token.start, token.kind as u8);
            from = token.end;
        }
        piece(from, last.end, u8::from(first.versioned));
    }
}

/// The name of a table, view or routine.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectName {
    pub database: Option<String>,
    pub name: String,
}

impl ObjectName {
    pub fn database_or<'a>(&'a self, selected: Option<&'a str>) -> Option<&'a str> {
        self.database.as_deref().or(selected)
    }
}
