//! The commit or the rollback of a transaction, one action at a time. It does no I/O.
//!
//! Several writers commit by [`TwoPhase`] if they can. Otherwise they commit in turn, in the order in
//! which they joined, and after the first failure all others roll back. Readers come last, since
//! losing one of them loses nothing.

use std::collections::VecDeque;

use super::obstacle::Obstacle;
pub use crate::xa::two_phase::Answer;
use crate::xa::two_phase::TwoPhase;
use crate::xa::{TransactionId, Xid};

/// A connection that takes part in a transaction.
#[derive(Debug, Clone, Copy)]
pub struct Participant<P> {
    pub id: P,
    /// Whether MySQL is known to have a transaction open there.
    pub has_begun: bool,
    pub wrote: bool,
    /// Set if it is an XA branch.
    pub xid: Option<Xid>,
    /// Why it is none, or must not be prepared.
    pub obstacle: Option<Obstacle>,
}

impl<P> Participant<P> {
    pub fn plain(id: P, has_begun: bool) -> Self {
        Self { id, has_begun, wrote: false, xid: None, obstacle: None }
    }
}

/// How the writers of a transaction can commit.
#[derive(Debug)]
pub enum Manner<P> {
    /// There is one at most, or the session has asked for no more.
    InTurn,
    Hindered(Obstacle),
    Atomic(TransactionId, TwoPhase<P>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Commit,
    RollBack,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome<P> {
    /// Every writer has committed, or all have rolled back, as was asked.
    Whole,
    /// Nothing is committed.
    Failed,
    /// The only writer did not answer.
    Unknown,
    /// Some writers are committed, or one may be, and others may not be.
    Split { committed: Vec<P>, failed: P, rolled_back: Vec<P> },
}

#[derive(Debug)]
#[must_use = "the participants stay in their transactions until every action has been run"]
pub struct Ending<P> {
    /// An atomic commit comes before all actions, and takes the place of its participants'.
    pub manner: Manner<P>,
    /// The writers first.
    pending: VecDeque<Participant<P>>,
    commits: bool,
    committed: Vec<P>,
    /// The writer whose commit has failed.
    failed: Option<(P, Answer)>,
    rolled_back: Vec<P>,
}

impl<P: Copy + PartialEq> Ending<P> {
    pub(super) fn commit(mut participants: Vec<Participant<P>>, manner: Manner<P>) -> Self {
        participants.sort_by_key(|participant| !participant.wrote);
        Self { manner, commits: true, ..Self::roll_back(participants) }
    }

    pub(super) fn roll_back(participants: Vec<Participant<P>>) -> Self {
        Self {
            manner: Manner::InTurn,
            pending: participants.into(),
            commits: false,
            committed: Vec::new(),
            failed: None,
            rolled_back: Vec::new(),
        }
    }

    /// For a transaction that a statement has committed on one participant already.
    pub(super) fn after_commit_of(mut self, participant: Participant<P>) -> Self {
        if participant.wrote {
            self.committed.push(participant.id);
            if self.pending.iter().any(|other| other.wrote) {
                self.manner = Manner::Hindered(Obstacle::StoredProgram);
            }
        }
        self
    }

    /// The xid of a participant that has not ended yet.
    pub fn xid(&self, id: P) -> Option<Xid> {
        self.pending.iter().find(|participant| participant.id == id)?.xid
    }

    /// Leaves only the actions for the readers, once an atomic commit has ended the rest.
    pub fn handle_two_phase(&mut self, protocol: &TwoPhase<P>) {
        self.pending.retain(|own| !own.wrote && own.id != protocol.decider);
    }

    /// The next thing to do. It stays the same until [`Self::handle_answer`].
    pub fn poll_action(&self) -> Option<(Action, P)> {
        let action = if self.commits { Action::Commit } else { Action::RollBack };
        self.pending.front().map(|participant| (action, participant.id))
    }

    /// Returns whether this answer is the one that has made the commit fail.
    pub fn handle_answer(&mut self, answer: Answer) -> bool {
        let Some(Participant { id, wrote: true, .. }) = self.pending.pop_front() else {
            return false;
        };
        match (self.commits, answer) {
            (false, _) => self.rolled_back.push(id),
            (true, Answer::Done) => self.committed.push(id),
            (true, _) => {
                self.failed = Some((id, answer));
                self.commits = false;
                return true;
            }
        }
        false
    }

    pub fn outcome(self) -> Outcome<P> {
        let Self { committed, rolled_back, .. } = self;
        match self.failed {
            None => Outcome::Whole,
            Some((_, Answer::NotDone)) if committed.is_empty() => Outcome::Failed,
            Some(_) if committed.is_empty() && rolled_back.is_empty() => Outcome::Unknown,
            Some((failed, _)) => Outcome::Split { committed, failed, rolled_back },
        }
    }
}
