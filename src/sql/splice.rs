//! Builds a statement from pieces of a client's. Each piece keeps its bytes and its parameters.

use std::borrow::Cow;
use std::cmp::Reverse;

use super::text::{Span, Text};

/// A statement for a shard.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outbound<'a> {
    pub sql: Cow<'a, [u8]>,
    /// What its `?` are bound to; `None` when they are the client's, in order.
    pub slots: Option<Vec<Slot>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    /// The client's parameter of this number.
    Client(usize),
    /// An unsigned integer, little-endian.
    Number([u8; 8]),
}

impl<'a> From<&'a [u8]> for Outbound<'a> {
    fn from(sql: &'a [u8]) -> Self {
        Self { sql: sql.into(), slots: None }
    }
}

impl Outbound<'_> {
    /// Whether it has any of the client's parameters, or may have.
    pub fn has_parameters(&self) -> bool {
        self.slots.as_ref().is_none_or(|slots| !slots.is_empty())
    }
}

/// New text in the place of some tokens. With an empty span it goes after the token before.
#[derive(Debug, Clone)]
pub struct Edit<Sql = Vec<u8>> {
    pub span: Span,
    pub sql: Sql,
}

impl<Sql: PartialEq> Edit<Sql> {
    pub fn new(span: Span, sql: impl Into<Sql>) -> Self {
        Self { span, sql: sql.into() }
    }

    /// Puts edits in the order that a [`Splice`] needs, without those inside or equal to others.
    pub fn settle(mut edits: Vec<Self>) -> Vec<Self> {
        edits.sort_by_key(|edit| (edit.span.start, !edit.span.is_empty(), Reverse(edit.span.end)));
        edits.dedup_by(|later, kept| {
            later.span.start < kept.span.end || (later.span == kept.span && later.sql == kept.sql)
        });
        edits
    }
}

pub struct Splice<'a> {
    text: &'a Text<'a>,
    placeholders: &'a [usize],
    /// In order of position. They apply wherever their tokens are copied.
    edits: &'a [Edit],
    sql: Vec<u8>,
    slots: Vec<Slot>,
}

impl<'a> Splice<'a> {
    pub fn new(text: &'a Text<'a>, placeholders: &'a [usize], edits: &'a [Edit]) -> Self {
        Self { text, placeholders, edits, sql: Vec::new(), slots: Vec::new() }
    }

    pub fn push(&mut self, sql: impl AsRef<[u8]>) -> &mut Self {
        self.sql.extend_from_slice(sql.as_ref());
        self
    }

    /// Adds a number as a parameter, so that the statement's text does not vary with it.
    pub fn bind(&mut self, number: u64) -> &mut Self {
        self.slots.push(Slot::Number(number.to_le_bytes()));
        self.push("?")
    }

    pub fn copy(&mut self, span: Span) -> &mut Self {
        self.copy_with(span, |_| true)
    }

    /// Copies the rest of the statement.
    pub fn copy_from(&mut self, start: usize) -> &mut Self {
        self.copy(start..self.text.len())
    }

    /// Copies with the edits that replace tokens, and without those that only add an alias.
    pub fn copy_values(&mut self, span: Span) -> &mut Self {
        self.copy_with(span, |edit| !edit.span.is_empty())
    }

    fn copy_with(&mut self, span: Span, applies: impl Fn(&&Edit) -> bool) -> &mut Self {
        let mut from = span.start;
        let first = self.edits.partition_point(|edit| edit.span.end <= span.start);
        let within = self.edits.iter().skip(first).take_while(|edit| edit.span.end <= span.end);
        for edit in within.filter(applies) {
            self.verbatim(from..edit.span.start);
            if from < edit.span.start {
                self.push(self.text.hints_before(edit.span.start));
            }
            self.push(" ").push(&edit.sql).push(" ");
            from = edit.span.end;
        }
        self.verbatim(from..span.end);
        self
    }

    fn verbatim(&mut self, span: Span) {
        let tokens = self.text.tokens.get(span.clone()).unwrap_or_default();
        let (Some(first), Some(last)) = (tokens.first(), tokens.last()) else { return };
        // A piece that begins or ends inside a versioned comment gets the missing mark.
        self.push(if first.versioned { "/*! " } else { "" });
        self.push(self.text.source(span.clone()));
        self.push(if last.versioned { " */" } else { "" });
        let number = |position| self.placeholders.partition_point(|&at| at < position);
        self.slots.extend((number(span.start)..number(span.end)).map(Slot::Client));
    }

    pub fn finish(self) -> Outbound<'static> {
        Outbound { sql: self.sql.into(), slots: Some(self.slots) }
    }
}
