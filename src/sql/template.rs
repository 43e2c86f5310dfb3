//! SQL that is made of a statement's pieces, for every statement of that shape.

use super::splice::{Edit, Outbound, Splice};
use super::text::{Span, Text};

#[derive(Debug, Clone, PartialEq, Eq)]
enum Piece {
    Sql(Vec<u8>),
    /// The statement's own tokens, with its literals and parameters.
    Tokens(Span),
    /// Something that is known only when the statement runs, by its number.
    Blank(usize),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Template(Vec<Piece>);

/// Something else in the place of some tokens. With an empty span it goes after the token before.
pub type Replacement = Edit<Template>;

impl<T: AsRef<[u8]>> From<T> for Template {
    fn from(sql: T) -> Self {
        Self(vec![Piece::Sql(sql.as_ref().into())])
    }
}

impl Template {
    pub fn of(span: Span) -> Self {
        Self(vec![Piece::Tokens(span)])
    }

    pub fn push(&mut self, sql: impl AsRef<[u8]>) -> &mut Self {
        match self.0.last_mut() {
            Some(Piece::Sql(last)) => last.extend_from_slice(sql.as_ref()),
            _ => self.0.push(Piece::Sql(sql.as_ref().into())),
        }
        self
    }

    pub fn copy(&mut self, span: Span) -> &mut Self {
        self.0.push(Piece::Tokens(span));
        self
    }

    pub fn blank(&mut self, number: usize) -> &mut Self {
        self.0.push(Piece::Blank(number));
        self
    }

    pub fn append(&mut self, other: &Self) -> &mut Self {
        self.0.extend_from_slice(&other.0);
        self
    }

    /// Copies `span` with those of the edits that lie in it. They must be settled.
    pub fn copy_edited(&mut self, text: &Text<'_>, span: Span, edits: &[Replacement]) -> &mut Self {
        let mut from = span.start;
        let first = edits.partition_point(|edit| edit.span.end <= span.start);
        for edit in edits.iter().skip(first).take_while(|edit| edit.span.end <= span.end) {
            if from < edit.span.start {
                self.copy(from..edit.span.start).push(text.hints_before(edit.span.start));
            }
            self.push(" ").append(&edit.sql).push(" ");
            from = edit.span.end;
        }
        self.copy(from..span.end)
    }

    /// Adds it to `out`. A blank that `blanks` lacks is shown as `…`.
    pub fn write(&self, out: &mut Splice<'_>, blanks: &[Vec<u8>]) {
        for piece in &self.0 {
            match piece {
                Piece::Sql(sql) => out.push(sql),
                Piece::Tokens(span) => out.copy_values(span.clone()),
                Piece::Blank(number) => {
                    out.push(blanks.get(*number).map_or("…".as_bytes(), Vec::as_slice))
                }
            };
        }
    }

    pub fn render(&self, mut out: Splice<'_>, blanks: &[Vec<u8>]) -> Outbound<'static> {
        self.write(&mut out, blanks);
        out.finish()
    }

    /// For one that has none of a statement's tokens.
    pub fn into_sql(self) -> Vec<u8> {
        let sql = |piece| if let Piece::Sql(sql) = piece { sql } else { Vec::new() };
        self.0.into_iter().flat_map(sql).collect()
    }

    pub fn size_bytes(&self) -> usize {
        let own = |piece: &Piece| if let Piece::Sql(sql) = piece { sql.capacity() } else { 0 };
        self.0.iter().map(own).sum::<usize>() + self.0.capacity() * size_of::<Piece>()
    }
}
