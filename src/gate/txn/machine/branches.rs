//! Which participant of a transaction decides it, which are XA branches, and so how it can commit.

use super::{Open, Start, State, Step, TxnMachine};
use crate::gate::txn::ending::{Manner, Participant};
use crate::gate::txn::obstacle::Obstacle;
use crate::sql::options::TransactionMode;
use crate::xa::TransactionId;
use crate::xa::two_phase::TwoPhase;

impl<P: Copy + PartialEq> Open<P> {
    pub(super) fn manner(&self) -> Manner<P> {
        let writers = || self.participants.iter().filter(|own| own.wrote);
        if writers().count() < 2 || !self.mode.is_atomic() {
            return Manner::InTurn;
        }
        let branches = || writers().filter(|own| self.decider.is_none_or(|(id, _)| id != own.id));
        match (self.decider, branches().find_map(|own| own.obstacle)) {
            (Some((decider, id)), None) if branches().all(|own| own.xid.is_some()) => {
                Manner::Atomic(id, TwoPhase::new(decider, branches().map(|own| own.id).collect()))
            }
            (_, obstacle) => Manner::Hindered(obstacle.unwrap_or(Obstacle::StoredProgram)),
        }
    }
}

impl<P: Copy + PartialEq> TxnMachine<P> {
    pub fn is_branch(&self, id: P) -> bool {
        self.participants().iter().any(|own| own.id == id && own.xid.is_some())
    }

    /// Whether the next connection to join should be an XA branch, if it can be one.
    pub fn wants_branch(&self, mode: TransactionMode, session_reads_only: bool) -> bool {
        mode.is_atomic()
            && !(self.autocommits()
                || self.participants().is_empty()
                || self.read_only().unwrap_or(session_reads_only))
            && self.open().is_some_and(|open| open.start != Start::Statement { reads_only: true })
    }

    /// While there is no decider, the next participant that may be fit for that.
    pub fn poll_candidate(&self) -> Option<P> {
        let open = self.open().filter(|open| open.decider.is_none())?;
        let is_fit = |own: &&Participant<P>| {
            own.xid.is_none() && own.obstacle.is_none_or(Obstacle::spares_decider)
        };
        open.participants.iter().find(is_fit).map(|own| own.id)
    }

    /// Makes a candidate the decider of the transaction with this id. If MySQL has not begun there
    /// and it `is_idle`, this returns the step that does, so that the decider stays to the end.
    pub fn set_decider(
        &mut self,
        id: P,
        transaction: TransactionId,
        is_idle: bool,
    ) -> Option<Step> {
        let State::Open(open) = &mut self.state else { return None };
        open.decider = Some((id, transaction));
        let own =
            open.participants.iter_mut().find(|own| own.id == id && !own.has_begun && is_idle)?;
        own.has_begun = true;
        Some(Step::Begin { read_only: None, snapshot: false })
    }

    /// Notes why a candidate cannot decide.
    pub fn pass_over(&mut self, id: P, obstacle: Obstacle) {
        let State::Open(open) = &mut self.state else { return };
        for own in open.participants.iter_mut().filter(|own| own.id == id) {
            own.obstacle = Some(obstacle);
        }
    }
}
