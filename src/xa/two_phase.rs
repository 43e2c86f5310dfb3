//! The gate's side of an atomic commit, one round of actions at a time.
//!
//! The decider is a plain transaction, and the others are XA branches. Its commit, which stores a
//! decision row, is the commit of them all. The gate ends a branch only when it knows how that has
//! gone, and only on the connection that prepared it. Every other branch is the resolver's.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Inserts the decision row. It is not done unless the decider is still in its transaction.
    Record,
    /// It is not done if the server turns out to be read-only afterwards, since XA passes the fence.
    Prepare,
    Commit,
    RollBack,
    CommitBranch,
    RollBackBranch,
    /// Closes the connection, which tells the resolver that the branch is its own.
    Abandon,
}

/// What has come of an action.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Done,
    /// It was refused, or never sent.
    NotDone,
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome<P> {
    /// The resolver commits the branches that are `unfinished`.
    Committed {
        unfinished: Vec<P>,
    },
    /// `cause` is the participant that has failed.
    RolledBack {
        cause: P,
    },
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Phase<P> {
    Prepare,
    Decide,
    Commit,
    RollBack { cause: P },
    Abandon,
    Done(Outcome<P>),
}

/// `P` names a participant.
#[derive(Debug, Clone)]
pub struct TwoPhase<P> {
    pub decider: P,
    pub branches: Vec<P>,
    phase: Phase<P>,
}

impl<P: Copy> TwoPhase<P> {
    pub fn new(decider: P, branches: Vec<P>) -> Self {
        Self { decider, branches, phase: Phase::Prepare }
    }

    /// What to do next, side by side. It stays the same until [`Self::handle_answers`].
    pub fn poll_actions(&self) -> Vec<(Action, P)> {
        let (on_decider, on_branches) = match self.phase {
            Phase::Prepare => (Some(Action::Record), Some(Action::Prepare)),
            Phase::Decide => (Some(Action::Commit), None),
            Phase::Commit => (None, Some(Action::CommitBranch)),
            Phase::RollBack { .. } => (Some(Action::RollBack), Some(Action::RollBackBranch)),
            Phase::Abandon => (Some(Action::Abandon), Some(Action::Abandon)),
            Phase::Done(_) => (None, None),
        };
        let branches = self.branches.iter().filter_map(|branch| Some((on_branches?, *branch)));
        on_decider.map(|action| (action, self.decider)).into_iter().chain(branches).collect()
    }

    /// Takes one answer for each action, in their order.
    pub fn handle_answers(&mut self, answers: &[Answer]) {
        let actions = self.poll_actions();
        let is_done = |index: usize| answers.get(index) == Some(&Answer::Done);
        let failed = actions.iter().enumerate().filter(|(index, _)| !is_done(*index));
        let failed: Vec<P> = failed.map(|(_, (_, participant))| *participant).collect();
        self.phase = match (&self.phase, failed.first()) {
            (Phase::Prepare, None) => Phase::Decide,
            (Phase::Prepare, Some(&cause)) => Phase::RollBack { cause },
            (Phase::Decide, None) => Phase::Commit,
            (Phase::Decide, Some(&cause)) if answers == [Answer::NotDone] => {
                Phase::RollBack { cause }
            }
            (Phase::Decide, Some(_)) => Phase::Abandon,
            (Phase::Commit, _) => Phase::Done(Outcome::Committed { unfinished: failed }),
            (&Phase::RollBack { cause }, _) => Phase::Done(Outcome::RolledBack { cause }),
            (Phase::Abandon, _) => Phase::Done(Outcome::Unknown),
            (Phase::Done(_), _) => return,
        };
    }

    /// `None` while there are actions left.
    pub fn outcome(&self) -> Option<&Outcome<P>> {
        if let Phase::Done(outcome) = &self.phase { Some(outcome) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::Answer::{Done, NotDone, Unknown};
    use super::*;

    /// The answers not given are `Done`.
    fn run(given: &[Answer]) -> (String, Outcome<u8>) {
        let mut protocol = TwoPhase::new(0, vec![1, 2]);
        let mut given = given.iter().copied();
        let mut rounds = Vec::new();
        while protocol.outcome().is_none() {
            let actions = protocol.poll_actions();
            rounds.push(format!("{:?}", actions.last().unwrap().0));
            let answers = Vec::from_iter(actions.iter().map(|_| given.next().unwrap_or(Done)));
            protocol.handle_answers(&answers);
        }
        (rounds.join(" "), protocol.outcome().unwrap().clone())
    }

    #[test]
    fn branches_are_ended_only_as_the_decision_is_known_to_have_gone() {
        let committed = |unfinished: &[u8]| Outcome::Committed { unfinished: unfinished.into() };
        let rolled_back = |cause| Outcome::RolledBack { cause };
        let table: [(&[Answer], _, _); 7] = [
            (&[], "Prepare Commit CommitBranch", committed(&[])),
            (&[Unknown], "Prepare RollBackBranch", rolled_back(0)),
            (&[Done, Done, NotDone], "Prepare RollBackBranch", rolled_back(2)),
            (&[Done, Unknown], "Prepare RollBackBranch", rolled_back(1)),
            (&[Done, Done, Done, NotDone], "Prepare Commit RollBackBranch", rolled_back(0)),
            (&[Done, Done, Done, Unknown], "Prepare Commit Abandon", Outcome::Unknown),
            (&[Done, Done, Done, Done, Unknown], "Prepare Commit CommitBranch", committed(&[1])),
        ];
        for (answers, rounds, outcome) in table {
            assert_eq!(run(answers), (rounds.into(), outcome), "{answers:?}");
        }
    }
}
