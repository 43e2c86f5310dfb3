//! The commit or the rollback of a transaction, one action at a time. It does no I/O.
//!
//! Writers commit in turn, in the order in which they joined; after the first failure all others
//! roll back. Readers come last, since losing one of them loses nothing. A commit protocol with
//! more phases is a matter of more [`Action`]s here: neither the machine nor a statement sees them.

use std::collections::VecDeque;

/// A connection that takes part in a transaction.
#[derive(Debug, Clone, Copy)]
pub struct Participant<P> {
    pub id: P,
    /// Whether MySQL is known to have a transaction open there.
    pub has_begun: bool,
    pub wrote: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Commit,
    RollBack,
}

/// What has come of an [`Action`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Done,
    /// It was refused, or never sent.
    NotDone,
    Unknown,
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
    /// The writers first.
    pending: VecDeque<Participant<P>>,
    commits: bool,
    committed: Vec<P>,
    /// The writer whose commit has failed.
    failed: Option<(P, Answer)>,
    rolled_back: Vec<P>,
}

impl<P: Copy> Ending<P> {
    pub(super) fn commit(mut participants: Vec<Participant<P>>) -> Self {
        participants.sort_by_key(|participant| !participant.wrote);
        Self { commits: true, ..Self::roll_back(participants) }
    }

    pub(super) fn roll_back(participants: Vec<Participant<P>>) -> Self {
        Self {
            pending: participants.into(),
            commits: false,
            committed: Vec::new(),
            failed: None,
            rolled_back: Vec::new(),
        }
    }

    /// For a transaction that a statement has committed on one participant already.
    pub(super) fn after_commit_of(mut self, participant: Participant<P>) -> Self {
        self.committed.extend(participant.wrote.then_some(participant.id));
        self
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
