//! Runs a script, and works out from the replies alone what must be stored and what must not.

use std::collections::BTreeMap;

use crate::script::{Script, Step};
use crate::support::client::{APP, Client, DEPRECATE_EOF, Login, Reply, integers};

const IN_TRANSACTION: u16 = 1;
const AUTOCOMMIT: u16 = 2;

/// An entry, and one of the places.
type Row = (u64, usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Stored,
    NotStored,
    InDoubt,
}

#[derive(Default)]
pub struct Told {
    pub log: Vec<String>,
    /// What has contradicted an earlier reply.
    contradictions: Vec<String>,
    fates: BTreeMap<Row, Fate>,
    /// Rows of which all or none are stored, and rows of which some are.
    whole: Vec<Vec<Row>>,
    partial: Vec<Vec<Row>>,
    /// The rows of the open transaction, and how many of them each savepoint keeps.
    pending: Vec<Row>,
    savepoints: Vec<(char, usize)>,
}

/// The session's status bits. `None` if the gate has closed it.
fn ping(app: &mut Client) -> Option<u16> {
    app.send(0x0e, b"");
    let reply = app.read().filter(|reply| reply[0] == 0)?;
    Some(u16::from_le_bytes([reply[3], reply[4]]))
}

fn send(app: &mut Client, sql: &str, value: u64, binary: bool) -> Reply {
    if !binary {
        return app.query(sql.replace('?', &value.to_string()));
    }
    let values = vec![value; sql.matches('?').count()];
    let params = if values.is_empty() { Vec::new() } else { integers(&values, true) };
    app.prepare(sql).map_or_else(|error| *error, |id| app.execute(id, 0, &params).remove(0))
}

impl Told {
    /// Its entries count up from `first_entry`.
    pub fn run(script: &Script, port: u16, first_entry: u64) -> Self {
        let flags = if script.deprecates_eof { DEPRECATE_EOF } else { 0 };
        let mut app = Client::connect(port, Login { flags, ..APP }).unwrap();
        let mut told = Self::default();
        let mut status = AUTOCOMMIT;
        for (entry, &step) in (first_entry..).zip(&script.steps) {
            let (sql, value, binary) = match step {
                Step::Write(sql, _) => (sql.to_owned(), entry, script.binary),
                Step::Read(sql) => (sql.to_owned(), first_entry, script.binary),
                Step::Begin => ("begin".into(), 0, false),
                Step::Commit => ("commit".into(), 0, script.binary),
                Step::RollBack => ("rollback".into(), 0, script.binary),
                Step::Autocommit(on) => (format!("set autocommit = {on}"), 0, false),
                Step::Savepoint(name) => (format!("savepoint {name}"), 0, false),
                Step::RollBackTo(name) => (format!("rollback to {name}"), 0, false),
                Step::ImplicitCommit(sql) => (sql.to_owned(), 0, false),
            };
            let reply = send(&mut app, &sql, value, binary);
            let after = ping(&mut app);
            let Reply { error, sqlstate, message, .. } = &reply;
            told.log
                .push(format!("{sql} [{value}]: {error:?} {sqlstate} {message}; status {after:?}"));
            if let (Step::Read(_), None) = (step, reply.error) {
                told.check_read(&reply, binary);
            }
            told.handle(step, entry, &reply, (status, after));
            let Some(after) = after else { break };
            status = after;
        }
        told.settle(Fate::NotStored);
        told
    }

    fn settle(&mut self, fate: Fate) {
        self.fates.extend(self.pending.drain(..).map(|row| (row, fate)));
        self.savepoints.clear();
    }

    /// The pending rows were to be committed, and this is the reply.
    fn settle_by(&mut self, reply: &Reply) {
        if reply.sqlstate == "SG003" && reply.error == Some(1180) {
            self.partial.push(self.pending.clone());
        } else if reply.message.contains("SHOW TRANSACTION STATUS") {
            self.whole.push(self.pending.clone());
        }
        self.settle(match reply.error {
            None => Fate::Stored,
            Some(_) if reply.is_in_doubt() => Fate::InDoubt,
            Some(_) => Fate::NotStored,
        });
    }

    fn handle(
        &mut self,
        step: Step,
        entry: u64,
        reply: &Reply,
        (before, after): (u16, Option<u16>),
    ) {
        let is_open = after.is_some_and(|status| status & IN_TRANSACTION != 0);
        let succeeded = reply.error.is_none();
        match step {
            Step::Write(_, places) => {
                let rows = places.iter().map(|&place| (entry, place));
                if before & (AUTOCOMMIT | IN_TRANSACTION) == AUTOCOMMIT {
                    self.pending.extend(rows);
                    self.settle_by(reply);
                } else if succeeded {
                    self.pending.extend(rows);
                } else {
                    self.fates.extend(rows.map(|row| (row, Fate::NotStored)));
                }
            }
            Step::Read(_) => {}
            Step::Autocommit(on) if !on || before & AUTOCOMMIT != 0 => {}
            Step::Autocommit(_) | Step::Commit | Step::ImplicitCommit(_)
                if !succeeded && is_open => {}
            Step::Begin | Step::Commit | Step::Autocommit(_) => self.settle_by(reply),
            // Its error can be the commit's, or come after the commit.
            Step::ImplicitCommit(_) if !succeeded && !reply.is_in_doubt() => {
                self.whole.push(self.pending.clone());
                self.settle(Fate::InDoubt);
            }
            Step::ImplicitCommit(_) => self.settle_by(reply),
            Step::RollBack => self.settle(Fate::NotStored),
            Step::Savepoint(_) | Step::RollBackTo(_) if !succeeded => {}
            Step::Savepoint(name) => {
                self.savepoints.retain(|(own, _)| *own != name);
                self.savepoints.push((name, self.pending.len()));
            }
            Step::RollBackTo(name) => {
                let place = self.savepoints.iter().position(|(own, _)| *own == name).unwrap();
                let undone = self.pending.drain(self.savepoints[place].1..);
                self.fates.extend(undone.map(|row| (row, Fate::NotStored)));
                self.savepoints.truncate(place + 1);
            }
        }
        if reply.error == Some(1213) && !is_open {
            self.settle(Fate::NotStored);
        }
        if after.is_some() && !is_open && !self.pending.is_empty() {
            self.contradictions.push(format!("the transaction has ended unannounced at {step:?}"));
        }
        if let (Step::Autocommit(on), true, Some(after)) = (step, succeeded, after)
            && on != (after & AUTOCOMMIT != 0)
        {
            self.contradictions.push("autocommit is not as it was set".into());
        }
    }

    /// A read sees the session's own rows, and none that are undone.
    fn check_read(&mut self, reply: &Reply, binary: bool) {
        let number = |row: &Vec<u8>| match binary {
            true => u64::from_le_bytes(row[2..].try_into().unwrap()),
            false => str::from_utf8(&row[1..]).unwrap().parse().unwrap(),
        };
        let mut seen: Vec<u64> = reply.rows.iter().map(number).collect();
        let in_doubt = |entry: &u64| {
            (0..2).any(|place| self.fates.get(&(*entry, place)) == Some(&Fate::InDoubt))
        };
        let stored =
            self.fates.iter().filter(|(_, fate)| **fate == Fate::Stored).map(|(row, _)| row);
        let own = stored.chain(&self.pending).filter(|(_, place)| *place < 2);
        let mut expected: Vec<u64> = own.map(|(entry, _)| *entry).collect();
        seen.retain(|entry| !in_doubt(entry));
        seen.sort();
        expected.sort();
        if seen != expected {
            self.contradictions.push(format!("a read gave {seen:?}, not {expected:?}"));
        }
    }

    pub fn assert_consistent(&self) {
        assert!(
            self.contradictions.is_empty(),
            "{:?}\n{}",
            self.contradictions,
            self.log.join("\n")
        );
    }

    pub fn fates(&self) -> impl Iterator<Item = Fate> {
        self.fates.values().copied()
    }

    /// `stored` tells how often each row is.
    pub fn check(&self, stored: &BTreeMap<Row, usize>) {
        let count = |row: &Row| stored.get(row).copied().unwrap_or(0);
        let log = || self.log.join("\n");
        for (row, fate) in &self.fates {
            let allowed = match fate {
                Fate::Stored => 1..=1,
                Fate::NotStored => 0..=0,
                Fate::InDoubt => 0..=1,
            };
            assert!(
                allowed.contains(&count(row)),
                "{row:?} is {fate:?}, and there {} times\n{}",
                count(row),
                log()
            );
        }
        for rows in &self.whole {
            let present: usize = rows.iter().map(count).sum();
            assert!(
                present == 0 || present == rows.len(),
                "{rows:?} are stored in part\n{}",
                log()
            );
        }
        for rows in &self.partial {
            assert!(rows.iter().any(|row| count(row) > 0), "none of {rows:?} is stored\n{}", log());
        }
    }
}
