//! Tells where a server's reply stands from the first byte of each frame.
//! It never decodes a row, so the relay can pass rows on as they are.

use super::codec::{MAX_FRAME, Malformed, Reader};

/// What one frame of a reply is. The server must have agreed to `DEPRECATE_EOF`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    ColumnCount,
    Column,
    /// The first frame of a row.
    Row,
    /// A further frame of a row of 16 MiB or more.
    RestOfRow,
    /// The OK packet that ends a result set.
    End,
    /// A whole result without rows.
    Ok,
    Error,
    /// `LOAD DATA LOCAL` asks for its file.
    FileRequest,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Scanner {
    #[default]
    Start,
    Columns(u64),
    Rows,
    InsideRow,
}

impl Scanner {
    #[inline]
    pub fn next(&mut self, frame: &[u8]) -> Result<Part, Malformed> {
        let full = frame.len() == MAX_FRAME;
        let in_rows = if full { Self::InsideRow } else { Self::Rows };
        let (state, part) = match (*self, frame.first()) {
            (Self::InsideRow, _) => (in_rows, Part::RestOfRow),
            (_, None) => return Err(Malformed),
            (_, Some(0xff)) => (Self::Start, Part::Error),
            (Self::Rows, Some(0xfe)) if !full => (Self::Start, Part::End),
            (Self::Rows, _) => (in_rows, Part::Row),
            (Self::Columns(1), _) => (Self::Rows, Part::Column),
            (Self::Columns(left), _) => (Self::Columns(left.saturating_sub(1)), Part::Column),
            (Self::Start, Some(0x00)) => (Self::Start, Part::Ok),
            (Self::Start, Some(0xfb)) => (Self::Start, Part::FileRequest),
            (Self::Start, _) => (Self::Columns(Reader(frame).varint()?), Part::ColumnCount),
        };
        *self = state;
        Ok(part)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_row_that_starts_like_an_ending_is_still_a_row() {
        let mut scanner = Scanner::Rows;
        assert_eq!(scanner.next(&vec![0xfe; MAX_FRAME]), Ok(Part::Row));
        assert_eq!(scanner.next(&[0xff, 1]), Ok(Part::RestOfRow));
        assert_eq!(scanner.next(&[0x00]), Ok(Part::Row));
        assert_eq!(scanner.next(&[0xfe, 0, 0, 2, 0, 0, 0]), Ok(Part::End));
    }
}
