//! Holds the rows of XA transactions back until the binlog commits them, and then gives them under
//! the GTID of that commit. So a position always stands for the rows that a reader of the server sees
//! there. Pure, and bounded: what it drops or has never had is read from the binlog again.

use std::collections::{HashMap, VecDeque};

use crate::binlog::{Item, Row, Xa};
use crate::gtid::Gtid;

const MAX_BYTES: usize = 16 << 20;
const MAX_BRANCHES: usize = 10_000;

struct Branch {
    /// That of its prepare.
    gtid: Gtid,
    /// `None` if they are too large to keep.
    rows: Option<Vec<Item>>,
    bytes: usize,
}

/// What must be read before the stream can go on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Missing {
    /// The rows of this transaction, which are due next.
    Rows(Gtid),
    /// The prepare of this xid, which lies before the place where reading began.
    Prepare(String),
}

#[derive(Default)]
pub struct Branches {
    /// By xid.
    prepared: HashMap<String, Branch>,
    prepared_bytes: usize,
    /// The transaction under way; and its xid and rows, if it has started a branch.
    gtid: Option<Gtid>,
    open: Option<(String, Branch)>,
}

pub fn size_of_rows(item: &Item) -> usize {
    let Item::Rows { changes, .. } = item else { return 0 };
    let rows = changes.iter().flat_map(|change| change.before.iter().chain(&change.after));
    size_of::<Item>() + rows.map(Row::size).sum::<usize>()
}

impl Branches {
    /// Takes the binlog's next item, and adds those that are now due to `due`. None of these is
    /// an [`Item::Xa`].
    pub fn handle(&mut self, item: Item, due: &mut VecDeque<Item>) -> Option<Missing> {
        match (item, &mut self.open) {
            (item @ Item::Rows { .. }, Some((_, branch))) => {
                branch.bytes += size_of_rows(&item);
                if self.prepared_bytes + branch.bytes > MAX_BYTES {
                    branch.rows = None;
                }
                if let Some(rows) = &mut branch.rows {
                    rows.push(item);
                }
            }
            (Item::Xa(step), _) => return self.handle_step(step, due),
            (item, _) => {
                if let Item::Begin { gtid, .. } = &item {
                    self.gtid = Some(gtid.clone());
                    self.open = None;
                }
                due.push_back(item);
            }
        }
        None
    }

    fn handle_step(&mut self, step: Xa, due: &mut VecDeque<Item>) -> Option<Missing> {
        let committed = match step {
            Xa::Start(xid) => {
                let branch = Branch { gtid: self.gtid.clone()?, rows: Some(Vec::new()), bytes: 0 };
                self.open = Some((xid, branch));
                return None;
            }
            Xa::Prepare => {
                let (xid, branch) = self.open.take()?;
                self.keep(xid, branch);
                return None;
            }
            Xa::RollBack(xid) => {
                self.take(&xid);
                return None;
            }
            Xa::CommitOnePhase => self.open.take()?.1,
            Xa::Commit(xid) => match self.take(&xid) {
                Some(branch) => branch,
                None => return Some(Missing::Prepare(xid)),
            },
        };
        let Some(rows) = committed.rows else { return Some(Missing::Rows(committed.gtid)) };
        due.extend(rows);
        None
    }

    fn keep(&mut self, xid: String, mut branch: Branch) {
        self.take(&xid);
        if branch.rows.is_none() {
            branch.bytes = 0;
        }
        if self.prepared.len() >= MAX_BRANCHES {
            self.prepared.clear();
            self.prepared_bytes = 0;
        }
        self.prepared_bytes += branch.bytes;
        self.prepared.insert(xid, branch);
    }

    fn take(&mut self, xid: &str) -> Option<Branch> {
        let branch = self.prepared.remove(xid)?;
        self.prepared_bytes -= branch.bytes;
        Some(branch)
    }

    pub fn has(&self, xid: &str) -> bool {
        self.prepared.contains_key(xid)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::binlog::{Change, Table};

    /// A digit begins that transaction and `.` ends it. `<x` starts the branch x, `>` prepares it and
    /// `!` commits it in one phase; `+x` and `-x` end it later. Any other word is a row, and `BIG` a huge one.
    fn run(script: &str) -> String {
        let table = Arc::new(Table {
            database: String::new(),
            name: String::new(),
            columns: Vec::new(),
            primary_key: Vec::new(),
        });
        let mut branches = Branches::default();
        let mut words = Vec::new();
        for word in script.split(' ') {
            let item = match (word.parse(), word.split_at(1)) {
                (Ok(number), _) => {
                    Item::Begin { gtid: Gtid { source: "s".into(), number }, committed_micros: 0 }
                }
                (_, (".", _)) => Item::Commit,
                (_, ("<", xid)) => Item::Xa(Xa::Start(xid.into())),
                (_, (">", _)) => Item::Xa(Xa::Prepare),
                (_, ("!", _)) => Item::Xa(Xa::CommitOnePhase),
                (_, ("+", xid)) => Item::Xa(Xa::Commit(xid.into())),
                (_, ("-", xid)) => Item::Xa(Xa::RollBack(xid.into())),
                _ => {
                    let value = word.repeat(if word == "BIG" { MAX_BYTES / 2 } else { 1 });
                    let after = Some([Some(value.as_bytes())].into_iter().collect());
                    Item::Rows {
                        table: table.clone(),
                        changes: vec![Change { before: None, after }],
                        checks_keys: true,
                    }
                }
            };
            let mut due = VecDeque::new();
            let missing = branches.handle(item, &mut due);
            words.extend(due.iter().map(|item| match item {
                Item::Begin { gtid, .. } => gtid.number.to_string(),
                Item::Rows { changes, .. } => {
                    String::from_utf8_lossy(&changes[0].after.as_ref().unwrap().values).into()
                }
                _ => ".".into(),
            }));
            words.extend(missing.map(|missing| match missing {
                Missing::Rows(gtid) => format!("rows-of-{}", gtid.number),
                Missing::Prepare(xid) => format!("find-{xid}"),
            }));
        }
        words.join(" ")
    }

    #[test]
    fn rows_come_with_their_commit_or_never() {
        for (script, expected) in [
            ("1 <x a > . 2 b . 3 <y c > . 4 +y . 5 +x .", "1 . 2 b . 3 . 4 c . 5 a ."),
            ("1 <x a > . 2 -x . 3 <x b > . 4 +x .", "1 . 2 . 3 . 4 b ."),
            ("1 <x a ! .", "1 a ."),
            ("1 <x a 1 <x a b > . 2 +x .", "1 1 . 2 a b ."),
            ("5 +x . 6 -y .", "5 find-x . 6 ."),
            ("1 <x a BIG b > . 2 <y c > . 3 +x . 4 +y .", "1 . 2 . 3 rows-of-1 . 4 c ."),
            ("1 <x BIG ! .", "1 rows-of-1 ."),
        ] {
            assert_eq!(run(script), expected, "{script}");
        }
    }
}
