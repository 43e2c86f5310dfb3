//! The state of a client's transaction: the only place that knows whether one is open, and which
//! connections take part in it. A shard joins at its first use; when one rolls back, all do.
//!
//! It does no I/O. Each method takes an event, and returns the steps that must be run for it.

mod branches;
mod savepoints;

use self::savepoints::Scope;
pub use self::savepoints::{Broadcast, Savepoint, SavepointVerb, ScopeEnd, ScopeToken};
use super::ending::{Ending, Manner, Participant};
use super::obstacle::Obstacle;
use crate::sql::control::transaction::Characteristic;
use crate::sql::options::TransactionMode;
use crate::xa::{TransactionId, Xid};

const MAX_CHARACTERISTICS: usize = 16;

/// What has opened a transaction.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Start {
    /// MySQL, at a statement: with autocommit off, or inside a stored program.
    #[default]
    Implicit,
    /// The client's `BEGIN` or `START TRANSACTION`.
    Explicit { read_only: Option<bool>, snapshot: bool },
    /// The gate, around the parts of one autocommitted statement.
    Statement { reads_only: bool },
}

/// A statement that the driver must run on a participant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Characteristic(Vec<u8>),
    Begin {
        read_only: Option<bool>,
        snapshot: bool,
    },
    /// It takes the place of `Begin`, and has the same options.
    StartBranch {
        xid: Xid,
        read_only: Option<bool>,
        snapshot: bool,
    },
    Savepoint(SavepointVerb, Savepoint),
}

/// Why the machine turns an event down. Its state is then unchanged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// The transaction was rolled back when a connection broke, and the client has not ended it.
    Lost,
    SpansShards,
    /// Under `twopc`, a write that would make the transaction commit in turn.
    NotAtomic(Obstacle),
    /// The same in a transaction that moves a row.
    Divides(Obstacle),
    InTransaction,
    NoSuchSavepoint,
    TooManySavepoints,
}

/// What the end of a statement on one connection shows.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reply {
    /// Whether MySQL says that the connection is in a transaction.
    pub in_transaction: bool,
    pub failed: bool,
    /// Whether only a rollback can have ended the transaction: the error says so, or the statement
    /// never commits and may have caught that error.
    pub aborted: bool,
    pub may_have_written: bool,
}

#[derive(Debug)]
struct Open<P> {
    start: Start,
    characteristics: Vec<Characteristic>,
    savepoints: Vec<String>,
    /// In the order in which they joined.
    participants: Vec<Participant<P>>,
    /// The outermost first.
    scopes: Vec<Scope<P>>,
    /// Whether a participant has joined with an isolation level that locks no gaps.
    reads_committed: bool,
    mode: TransactionMode,
    /// Whether it has moved a row, which a commit in turn could lose or double.
    is_indivisible: bool,
    /// The participant whose commit decides for the XA branches. One is chosen when a second joins.
    decider: Option<(P, TransactionId)>,
    /// The targets whose shards have got their snapshots together.
    snapshots: Vec<String>,
}

#[derive(Debug)]
enum State<P> {
    Idle,
    Open(Open<P>),
    /// A participant's connection broke. Nothing runs until the client has ended the transaction.
    Lost,
}

/// `P` names a participant.
#[derive(Debug)]
pub struct TxnMachine<P> {
    autocommit: bool,
    /// For the next transaction.
    characteristics: Vec<Characteristic>,
    /// Those of this statement's own transaction, once that has been rolled back.
    undone_characteristics: Vec<Characteristic>,
    state: State<P>,
}

impl<P> Default for TxnMachine<P> {
    fn default() -> Self {
        Self {
            autocommit: true,
            characteristics: Vec::new(),
            undone_characteristics: Vec::new(),
            state: State::Idle,
        }
    }
}

impl<P> Open<P> {
    fn new(start: Start, characteristics: Vec<Characteristic>) -> Self {
        Self {
            start,
            characteristics,
            savepoints: Vec::new(),
            participants: Vec::new(),
            scopes: Vec::new(),
            reads_committed: false,
            mode: TransactionMode::default(),
            is_indivisible: false,
            decider: None,
            snapshots: Vec::new(),
        }
    }
}

impl<P: Copy + PartialEq> TxnMachine<P> {
    fn open(&self) -> Option<&Open<P>> {
        if let State::Open(open) = &self.state { Some(open) } else { None }
    }

    /// The open transaction. If there is none, one starts in this way.
    fn open_or(&mut self, start: Start) -> Result<&mut Open<P>, Refusal> {
        if matches!(self.state, State::Idle) {
            self.state = State::Open(Open::new(start, std::mem::take(&mut self.characteristics)));
        }
        if let State::Open(open) = &mut self.state { Ok(open) } else { Err(Refusal::Lost) }
    }

    fn participants(&self) -> &[Participant<P>] {
        self.open().map_or(&[], |open| &open.participants)
    }

    /// Those of the open transaction, or else of the next.
    fn characteristics(&self) -> &[Characteristic] {
        self.open().map_or(&self.characteristics, |open| &open.characteristics)
    }

    /// The session's `autocommit` variable.
    pub fn autocommit(&self) -> bool {
        self.autocommit
    }

    /// Whether one MySQL would say that the client is in a transaction.
    pub fn is_open(&self) -> bool {
        match &self.state {
            State::Idle => false,
            State::Open(open) => {
                open.start != Start::Implicit || open.participants.iter().any(|own| own.has_begun)
            }
            State::Lost => true,
        }
    }

    /// Whether the next statement is a transaction of its own.
    pub fn autocommits(&self) -> bool {
        self.autocommit && !self.is_open()
    }

    /// Whether the next statement needs nothing of the machine, so that its shards are independent.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle) && self.autocommit && self.characteristics.is_empty()
    }

    /// Whether the open transaction is the gate's, of which the client knows nothing.
    pub fn is_for_one_statement(&self) -> bool {
        self.open().is_some_and(|open| matches!(open.start, Start::Statement { .. }))
    }

    /// Whether it is read-only by its own word. Without one, the session's setting holds.
    pub fn read_only(&self) -> Option<bool> {
        let open = self.open().filter(|_| self.is_open())?;
        let own = if let Start::Explicit { read_only, .. } = open.start { read_only } else { None };
        own.or_else(|| open.characteristics.iter().rev().find_map(|set| set.read_only))
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only() == Some(true)
    }

    pub fn check_alive(&self) -> Result<(), Refusal> {
        if matches!(self.state, State::Lost) { Err(Refusal::Lost) } else { Ok(()) }
    }

    pub fn contains(&self, id: P) -> bool {
        self.participants().iter().any(|own| own.id == id)
    }

    /// Whether it has a participant other than `id`.
    pub fn has_other_than(&self, id: Option<P>) -> bool {
        self.participants().iter().any(|own| Some(own.id) != id)
    }

    /// Whether this participant could roll back and begin anew within one statement, so that its
    /// status would not tell the others to roll back. With autocommit off it can.
    pub fn may_begin_anew(&self, id: P) -> bool {
        !self.autocommit && self.contains(id) && self.has_other_than(Some(id))
    }

    pub fn has_written(&self) -> bool {
        self.participants().iter().any(|own| own.wrote)
    }

    /// Whether this transaction may lock no gaps, whatever the session's own level is by now.
    pub fn has_low_isolation(&self) -> bool {
        self.characteristics().iter().any(|own| own.locks_gaps == Some(false))
            || self.open().is_some_and(|open| open.reads_committed)
    }

    /// Whether `SET TRANSACTION` may have made it SERIALIZABLE.
    pub fn has_chosen_high_isolation(&self) -> bool {
        self.characteristics().iter().any(|own| own.locks_gaps == Some(true))
    }

    /// Whether its reads keep one snapshot. The level that was set for it last overrules the session's.
    pub fn repeats_reads(&self, session_reads_committed: bool) -> bool {
        let chosen = self.characteristics().iter().rev().find_map(|own| own.locks_gaps);
        chosen.unwrap_or_else(|| !(session_reads_committed || self.has_low_isolation()))
    }

    /// What `autocommit` must be on a connection. BEGIN would release table locks, so a connection
    /// that has some is kept in the transaction by this instead.
    pub fn backend_autocommit(&self, locks_tables: bool) -> bool {
        let is_begun_by_gate = self.open().is_some_and(|open| open.start != Start::Implicit);
        self.autocommit && !(locks_tables && is_begun_by_gate)
    }

    /// Whether a connection needs [`Self::join`] before it runs a statement that uses tables.
    pub fn must_join(&self, id: P) -> bool {
        !self.is_idle() && !self.contains(id)
    }

    /// Whether the client has asked for a consistent snapshot.
    pub fn wants_snapshot(&self) -> bool {
        self.open().is_some_and(|open| matches!(open.start, Start::Explicit { snapshot: true, .. }))
    }

    /// The targets whose shards have got their snapshots together.
    pub fn snapshots(&self) -> &[String] {
        self.open().map_or(&[], |open| &open.snapshots)
    }

    pub fn handle_snapshots(&mut self, targets: impl Iterator<Item = String>) {
        if let State::Open(open) = &mut self.state {
            open.snapshots.extend(targets);
        }
    }

    /// Brings a connection into the transaction as if it had been there from the start.
    pub fn join(&mut self, id: P, joining: Joining) -> Result<Vec<Step>, Refusal> {
        let autocommits = self.autocommits();
        let open = self.open_or(Start::Implicit)?;
        let is_second = !autocommits && !open.participants.is_empty();
        if is_second && !joining.may_span && open.start != (Start::Statement { reads_only: true }) {
            return Err(Refusal::SpansShards);
        }
        // With autocommit off MySQL begins by itself, and only that is left to it while there is
        // nothing else to lose. Without BEGIN, a shard that rolls back in its first statement looks
        // like one that never began.
        let has_state = !(open.characteristics.is_empty()
            && open.savepoints.is_empty()
            && open.scopes.is_empty());
        let (read_only, snapshot) = match open.start {
            Start::Explicit { read_only, snapshot } => (read_only, snapshot || joining.snapshot),
            _ => (None, joining.snapshot),
        };
        let owner = joining.branch.and_then(Result::ok).filter(|_| !joining.locks_tables);
        let xid =
            open.decider.zip(owner).map(|((_, transaction), owner)| Xid { transaction, owner });
        let begin = match (xid, open.start) {
            _ if joining.locks_tables => None,
            (Some(xid), _) => Some(Step::StartBranch { xid, read_only, snapshot }),
            (_, Start::Implicit) if autocommits || !(is_second || has_state || snapshot) => None,
            _ => Some(Step::Begin { read_only, snapshot }),
        };
        let obstacle = joining.branch.and_then(Result::err);
        open.participants.push(Participant {
            xid,
            obstacle,
            ..Participant::plain(id, begin.is_some())
        });
        open.reads_committed |= joining.reads_committed;
        let characteristics =
            open.characteristics.iter().map(|own| Step::Characteristic(own.sql.clone()));
        let savepoints = (open.savepoints.iter())
            .map(|name| Step::Savepoint(SavepointVerb::Set, Savepoint::Client(name.clone())));
        Ok(characteristics.chain(begin).chain(savepoints).collect())
    }

    /// Takes back the join of a connection that is being closed, and on which nothing has taken effect.
    pub fn withdraw(&mut self, id: P) {
        if let State::Open(open) = &mut self.state {
            open.participants.retain(|own| own.id != id);
            if open.decider.take_if(|(decider, _)| *decider == id).is_some() {
                // Their xids name that connection, so no other can decide for them.
                for branch in open.participants.iter_mut().filter(|own| own.xid.is_some()) {
                    branch.obstacle = Some(Obstacle::StoredProgram);
                }
            }
            for scope in &mut open.scopes {
                scope.marked.retain(|marked| *marked != id);
            }
        }
    }

    /// A statement that may write is about to run there. Returns the savepoints to set before it.
    pub fn before_write(&mut self, id: P, write: Writing) -> Result<Vec<Step>, Refusal> {
        let State::Open(open) = &mut self.state else { return Ok(Vec::new()) };
        let Some(index) = open.participants.iter().position(|own| own.id == id) else {
            return Ok(Vec::new());
        };
        let before = open.participants[index];
        let keyless = (write.is_keyless && before.xid.is_some()).then_some(Obstacle::KeylessTable);
        let locked = write.locks_tables.then_some(Obstacle::LockedTables);
        let obstacle = locked.or(before.obstacle).or(keyless);
        open.participants[index] = Participant { wrote: true, obstacle, ..before };
        let earlier_mode = open.mode;
        let is_indivisible = open.is_indivisible || write.is_indivisible;
        open.mode = if is_indivisible { TransactionMode::TwoPc } else { write.mode };
        if open.mode == TransactionMode::TwoPc
            && let Manner::Hindered(obstacle) = open.manner()
        {
            open.participants[index] = before;
            open.mode = earlier_mode;
            return Err(match is_indivisible {
                true => Refusal::Divides(obstacle),
                false => Refusal::NotAtomic(obstacle),
            });
        }
        open.is_indivisible = is_indivisible;
        let mut steps = Vec::new();
        for (depth, scope) in open.scopes.iter_mut().enumerate() {
            if !scope.owns_transaction && !scope.marked.contains(&id) {
                scope.marked.push(id);
                steps.push(Step::Savepoint(SavepointVerb::Set, Savepoint::Scope(depth)));
            }
        }
        Ok(steps)
    }

    /// A statement has ended on a connection. If it has ended the transaction there, this returns
    /// the same end for the other participants.
    pub fn handle_reply(&mut self, id: P, reply: Reply) -> Option<Ending<P>> {
        if matches!(self.state, State::Idle) && !reply.in_transaction {
            return None;
        }
        let open = self.open_or(Start::Implicit).ok()?;
        let place = open.participants.iter().position(|own| own.id == id);
        match (place, reply.in_transaction) {
            (Some(index), true) => open.participants[index].has_begun = true,
            // A stored program or LOCK TABLES has begun one.
            (None, true) => {
                let wrote = reply.may_have_written;
                open.participants.push(Participant { wrote, ..Participant::plain(id, true) });
            }
            (None, false) => {}
            // A branch cannot commit by itself, and takes nothing but XA ROLLBACK now.
            (Some(index), false) if open.participants[index].xid.is_some() => {
                return Some(self.roll_back());
            }
            (Some(index), false) => {
                let left = open.participants[index];
                self.withdraw(id);
                if reply.aborted || (reply.failed && left.has_begun) {
                    return Some(self.roll_back());
                } else if left.has_begun {
                    return self.commit().ok().map(|ending| ending.after_commit_of(left));
                }
            }
        }
        None
    }

    /// A connection has broken. If it took part, the transaction is lost, and this returns the
    /// other participants, which must be closed.
    pub fn handle_broken(&mut self, id: P) -> Option<Vec<P>> {
        if !self.contains(id) {
            return None;
        }
        if self.autocommits() {
            self.withdraw(id);
            return None;
        }
        let others = self.participants().iter().map(|own| own.id).filter(|other| *other != id);
        let others = others.collect();
        self.state = State::Lost;
        Some(others)
    }

    /// The client's statement is over. `never_began` if MySQL has refused it before its transaction
    /// began, so that the characteristics are still those of the next.
    pub fn end_statement(&mut self, never_began: bool) {
        let undone = std::mem::take(&mut self.undone_characteristics);
        if never_began && !undone.is_empty() {
            self.characteristics = undone;
        }
        let is_open = self.is_open();
        // These have run nothing, or the reply would have settled them.
        while let Some(idle) = self.participants().iter().find(|own| !own.has_begun) {
            self.withdraw(idle.id);
        }
        let State::Open(open) = &mut self.state else { return };
        if is_open {
            return;
        }
        let characteristics = std::mem::take(&mut open.characteristics);
        if open.savepoints.is_empty() {
            self.state = State::Idle;
            if never_began {
                self.characteristics = characteristics;
            }
        } else {
            open.characteristics = characteristics;
        }
    }

    /// The client's `BEGIN`. The transaction before it must have been ended.
    pub fn begin(&mut self, read_only: Option<bool>, snapshot: bool) -> Result<(), Refusal> {
        if !matches!(self.state, State::Idle) {
            return Err(Refusal::InTransaction);
        }
        self.open_or(Start::Explicit { read_only, snapshot }).map(drop)
    }

    /// The same transaction anew, for `AND CHAIN`: see [`Self::resume`].
    pub fn successor(&self) -> Successor {
        let (start, characteristics) = match self.open() {
            Some(open) => (open.start, open.characteristics.clone()),
            None => (Start::Implicit, self.characteristics.clone()),
        };
        let plain = Start::Explicit { read_only: None, snapshot: false };
        Successor { start: if start == Start::Implicit { plain } else { start }, characteristics }
    }

    /// After the client's `COMMIT` or `ROLLBACK`, which also use up the characteristics.
    pub fn resume(&mut self, successor: Option<Successor>) {
        self.characteristics.clear();
        if let (State::Idle, Some(Successor { start, characteristics })) = (&self.state, successor)
        {
            self.state = State::Open(Open::new(start, characteristics));
        }
    }

    /// Ends the transaction. One that is lost ends too, but cannot commit.
    pub fn commit(&mut self) -> Result<Ending<P>, Refusal> {
        match std::mem::replace(&mut self.state, State::Idle) {
            State::Idle => Ok(Ending::commit(Vec::new(), Manner::InTurn)),
            State::Open(open) => {
                let manner = open.manner();
                Ok(Ending::commit(open.participants, manner))
            }
            State::Lost => Err(Refusal::Lost),
        }
    }

    pub fn roll_back(&mut self) -> Ending<P> {
        match std::mem::replace(&mut self.state, State::Idle) {
            State::Open(open) => Ending::roll_back(open.participants),
            State::Idle | State::Lost => Ending::roll_back(Vec::new()),
        }
    }

    /// Rolls back all participants of a transaction that has done nothing yet, and keeps it open.
    pub fn start_over(&mut self) -> Ending<P> {
        let participants = self.participants().to_vec();
        for own in &participants {
            self.withdraw(own.id);
        }
        Ending::roll_back(participants)
    }

    /// Turning autocommit on commits, so the transaction must have been ended first.
    pub fn set_autocommit(&mut self, on: bool) -> Result<(), Refusal> {
        if on && !self.autocommit && !matches!(self.state, State::Idle) {
            return Err(Refusal::InTransaction);
        }
        self.autocommit = on;
        Ok(())
    }

    pub fn set_next(&mut self, characteristic: Characteristic) -> Result<(), Refusal> {
        if self.is_open() {
            return Err(Refusal::InTransaction);
        }
        let next = match &mut self.state {
            State::Open(open) => &mut open.characteristics,
            _ => &mut self.characteristics,
        };
        next.retain(|earlier| *earlier != characteristic);
        next.drain(..next.len().saturating_sub(MAX_CHARACTERISTICS));
        next.push(characteristic);
        Ok(())
    }
}

/// What the machine must know of a connection that joins.
#[derive(Debug, Clone, Copy, Default)]
pub struct Joining {
    pub locks_tables: bool,
    /// Whether it may be the transaction's second.
    pub may_span: bool,
    /// Whether the session's isolation level locks no gaps.
    pub reads_committed: bool,
    /// If a branch is wanted: the number of its connection, or why it cannot be one.
    pub branch: Option<Result<u32, Obstacle>>,
    /// Whether it must get its snapshot now.
    pub snapshot: bool,
}

/// What the machine must know of a write.
#[derive(Debug, Clone, Copy, Default)]
pub struct Writing {
    pub mode: TransactionMode,
    /// Whether it may reach a table that has no key.
    pub is_keyless: bool,
    /// Whether its connection is under `LOCK TABLES`.
    pub locks_tables: bool,
    /// Whether it is half of a row's move.
    pub is_indivisible: bool,
}

/// How the transaction after a `COMMIT AND CHAIN` starts.
#[derive(Debug)]
pub struct Successor {
    start: Start,
    characteristics: Vec<Characteristic>,
}
