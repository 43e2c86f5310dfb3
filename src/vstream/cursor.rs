//! Lets each change through once, although a feed may repeat what a subscriber has had, and may begin
//! a transaction again from another tablet. Pure.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::error::{Kind, Result};
use super::tail::Piece;
use crate::binlog::Change;
use crate::gtid::{Gtid, GtidSet};

/// How many changes there were, and a sum of their hashes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Tally(u64, u64);

impl Tally {
    fn add(&mut self, changes: &[Change]) {
        let hashes = changes
            .iter()
            .map(|change| FixedState::default().hash_one((&change.before, &change.after)));
        *self = Self(self.0 + changes.len() as u64, hashes.fold(self.1, u64::wrapping_add));
    }
}

#[derive(Debug)]
struct Open {
    gtid: Gtid,
    had_statement: bool,
    /// What was let through, and what this reading of the transaction has brought.
    passed: Tally,
    read: Tally,
}

#[derive(Debug, Default)]
pub struct Cursor {
    pub position: GtidSet,
    open: Option<Open>,
    skipping: bool,
}

impl Cursor {
    pub fn new(position: GtidSet) -> Self {
        Self { position, ..Self::default() }
    }

    pub fn is_between_transactions(&self) -> bool {
        self.open.is_none()
    }

    /// What is new of this piece.
    pub fn admit(&mut self, piece: &Piece) -> Result<Option<Piece>> {
        let differs = || {
            Kind::Internal.with(
                "a tablet was lost in the middle of a transaction, and the next has it in another order; resume from the last position",
            )
        };
        match (piece, &mut self.open) {
            (Piece::Begin { gtid, .. }, open) => {
                self.skipping = self.position.has(gtid);
                match open {
                    _ if self.skipping => return Ok(None),
                    Some(open) if open.gtid == *gtid => open.read = Tally::default(),
                    Some(_) => return Err(differs()),
                    None => {
                        let (passed, read) = Default::default();
                        *open =
                            Some(Open { gtid: gtid.clone(), had_statement: false, passed, read });
                        return Ok(Some(piece.clone()));
                    }
                }
                Ok(None)
            }
            (Piece::Idle(_), open) => Ok(open.is_none().then(|| piece.clone())),
            (_, None) => Ok(None),
            _ if self.skipping => Ok(None),
            (Piece::Statement(_), Some(open)) => {
                Ok((!std::mem::replace(&mut open.had_statement, true)).then(|| piece.clone()))
            }
            (Piece::Rows { table, changes, checks_keys }, Some(open)) => {
                let (old, new) =
                    changes.split_at(changes.len().min((open.passed.0 - open.read.0) as usize));
                open.read.add(old);
                if open.read.0 == open.passed.0 && open.read != open.passed {
                    return Err(differs());
                }
                if new.is_empty() {
                    return Ok(None);
                }
                open.read.add(new);
                open.passed = open.read;
                let changes = if old.is_empty() { changes.clone() } else { new.into() };
                Ok(Some(Piece::Rows { table: table.clone(), changes, checks_keys: *checks_keys }))
            }
            (Piece::Commit, Some(open)) if open.read != open.passed => Err(differs()),
            (Piece::Commit, Some(open)) => {
                self.position.insert(&open.gtid);
                self.open = None;
                Ok(Some(Piece::Commit))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::binlog::Table;

    /// A digit begins that transaction, a run of letters is an event with a row for each, and `.` commits.
    fn run(script: &str) -> Result<String> {
        let table = Arc::new(Table {
            database: String::new(),
            name: String::new(),
            columns: Vec::new(),
            primary_key: Vec::new(),
        });
        let (mut cursor, mut out) = (Cursor::default(), String::new());
        for word in script.split(' ') {
            let row = |byte: &u8| Change {
                before: None,
                after: Some([Some(std::slice::from_ref(byte))].into_iter().collect()),
            };
            let piece = match word.parse() {
                Ok(number) => Piece::Begin { gtid: Gtid { source: "s".into(), number }, micros: 0 },
                _ if word == "." => Piece::Commit,
                _ => Piece::Rows {
                    table: table.clone(),
                    changes: word.as_bytes().iter().map(row).collect(),
                    checks_keys: true,
                },
            };
            match cursor.admit(&piece)? {
                Some(Piece::Rows { changes, .. }) => out.extend(
                    changes
                        .iter()
                        .map(|change| char::from(change.after.as_ref().unwrap().values[0])),
                ),
                Some(_) => out += word,
                None => {}
            }
        }
        Ok(out)
    }

    #[test]
    fn a_transaction_that_begins_again_goes_on_where_it_stopped_or_fails() {
        assert_eq!(run("1 a . 2 bc 1 a . 2 b 2 bcd e . 2 bcde . 3 f .").unwrap(), "1a.2bcde.3f.");
        assert_eq!(run("1 ab 1 bac .").unwrap(), "1abc.");
        for reordered in ["1 ab 1 acb .", "1 ab 2 c .", "1 ab 1 a ."] {
            assert!(run(reordered).is_err(), "{reordered}");
        }
    }
}
