//! Undoing part of a transaction: the client's savepoints, and the scopes that make a statement on
//! several shards succeed or fail whole.

use super::{Refusal, Start, State, Step, TxnMachine};
use crate::gate::txn::ending::Ending;

const MAX_SAVEPOINTS: usize = 10_000;
const MAX_SAVEPOINT_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SavepointVerb {
    Set,
    RollBackTo,
    Release,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Savepoint {
    Client(String),
    /// The gate's own, for the statement scope at this depth.
    Scope(usize),
    /// The gate's own, around a CALL. It is gone if the procedure has hidden a rollback.
    Call,
}

/// A step, and the participants that must all run it.
pub type Broadcast<P> = (Step, Vec<P>);

/// What is left to do when a statement scope closes.
#[derive(Debug)]
pub enum ScopeEnd<P> {
    Nothing,
    /// Its work is undone by a savepoint.
    Undo(Broadcast<P>),
    /// It had a transaction of its own, which is committed or rolled back.
    End(Ending<P>),
}

/// The parts of one statement, which succeed or fail together.
#[derive(Debug)]
pub(super) struct Scope<P> {
    pub owns_transaction: bool,
    /// The participants that have its savepoint.
    pub marked: Vec<P>,
}

/// Stands for an open statement scope.
#[derive(Debug)]
#[must_use = "a scope must be closed"]
pub struct ScopeToken {
    depth: usize,
    owns_transaction: bool,
}

impl<P: Copy + PartialEq> TxnMachine<P> {
    pub fn savepoint(&mut self, verb: SavepointVerb, name: &str) -> Result<Broadcast<P>, Refusal> {
        self.check_alive()?;
        let step = Step::Savepoint(verb, Savepoint::Client(name.into()));
        if verb == SavepointVerb::Set && self.autocommits() {
            return Ok((step, Vec::new()));
        }
        let known = self.open().map_or(&[][..], |open| &open.savepoints);
        let position = known.iter().position(|known| known == name);
        if verb == SavepointVerb::Set {
            if known.len() >= MAX_SAVEPOINTS || name.len() > MAX_SAVEPOINT_BYTES {
                return Err(Refusal::TooManySavepoints);
            }
            let names = &mut self.open_or(Start::Implicit)?.savepoints;
            names.retain(|known| known != name);
            names.push(name.into());
        } else {
            let kept = position.ok_or(Refusal::NoSuchSavepoint)?
                + usize::from(verb == SavepointVerb::RollBackTo);
            self.open_or(Start::Implicit)?.savepoints.truncate(kept);
        }
        Ok((step, self.participants().iter().map(|own| own.id).collect()))
    }

    /// From here to [`Self::close_scope`], all writes can be undone together. Outside a
    /// transaction the scope gets one of its own, which also gives its reads one snapshot a shard.
    pub fn open_scope(&mut self, reads_only: bool) -> Result<ScopeToken, Refusal> {
        let owns_transaction = self.autocommits();
        let open = self.open_or(Start::Implicit)?;
        if owns_transaction {
            open.start = Start::Statement { reads_only };
            open.participants.clear();
        }
        open.scopes.push(Scope { owns_transaction, marked: Vec::new() });
        Ok(ScopeToken { depth: open.scopes.len() - 1, owns_transaction })
    }

    /// Keeps the scope's work, or undoes it. Work that is gone with its transaction cannot be kept.
    pub fn close_scope(&mut self, token: ScopeToken, keep: bool) -> Result<ScopeEnd<P>, Refusal> {
        let scope = match &mut self.state {
            State::Open(open) => {
                open.scopes.truncate(token.depth + 1);
                open.scopes.pop()
            }
            _ => None,
        };
        match (token.owns_transaction, keep) {
            (true, true) => self.commit().map(ScopeEnd::End),
            (true, false) => {
                if let Some(open) = self.open() {
                    self.undone_characteristics = open.characteristics.clone();
                }
                Ok(ScopeEnd::End(self.roll_back()))
            }
            (false, true) => self.check_alive().map(|()| ScopeEnd::Nothing),
            (false, false) => Ok(scope.map_or(ScopeEnd::Nothing, |scope| {
                let step =
                    Step::Savepoint(SavepointVerb::RollBackTo, Savepoint::Scope(token.depth));
                ScopeEnd::Undo((step, scope.marked))
            })),
        }
    }
}
