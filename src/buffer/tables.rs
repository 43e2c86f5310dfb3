//! Decides which statements may use a workflow's tables, in one gate. Pure.
//!
//! A session takes a pass with its first such statement, and keeps it until its transaction ends. When a
//! switch begins, only those with a pass go on. Once the last has ended, nobody does until the switch
//! has, and the gate has read the tables anew.

use crate::topology::workflow::Stage;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Open,
    Draining,
    Closed,
    /// The switch has ended, but the gate's schema is from before.
    Refreshing,
}

#[derive(Debug, Clone)]
pub struct Barrier {
    pub phase: Phase,
    /// The number of the last switch that it has heard of.
    pub hold: u32,
    passes: usize,
}

impl Default for Barrier {
    fn default() -> Self {
        Self { phase: Phase::Open, hold: 0, passes: 0 }
    }
}

impl Barrier {
    /// It may have missed any number of the record's changes.
    pub fn handle_record(&mut self, stage: Stage, hold: u32) {
        let is_new = std::mem::replace(&mut self.hold, hold) != hold;
        self.phase = match (stage, self.phase) {
            (Stage::Switching, Phase::Open) => Phase::Draining,
            (Stage::Switching, Phase::Draining) if !is_new => Phase::Draining,
            (Stage::Switching | Stage::Opening, _) => Phase::Closed,
            (_, Phase::Open) if !is_new => Phase::Open,
            _ => Phase::Refreshing,
        };
    }

    /// The schema has been read, after the switch with this number had ended.
    pub fn handle_refresh(&mut self, hold: u32) {
        if (self.phase, self.hold) == (Phase::Refreshing, hold) {
            self.phase = Phase::Open;
        }
    }

    /// Whether a statement may go on now. One with no pass gets one. While the hold drains, that is
    /// only for a session that `may_block` one that has.
    pub fn enter(&mut self, has_pass: bool, may_block: bool) -> bool {
        let is_let_in = match self.phase {
            Phase::Open => true,
            Phase::Draining => has_pass || (may_block && self.passes > 0),
            Phase::Closed | Phase::Refreshing => false,
        };
        self.passes += usize::from(is_let_in && !has_pass);
        is_let_in
    }

    pub fn leave(&mut self) {
        self.passes -= 1;
    }

    /// Whether nothing runs on the tables, and nothing more can start.
    pub fn is_drained(&self) -> bool {
        self.phase != Phase::Open && self.passes == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_under_way_goes_on_under_a_hold_and_nothing_until_the_schema_is_read() {
        let mut barrier = Barrier::default();
        assert!(barrier.enter(false, false));
        barrier.handle_record(Stage::Switching, 1);
        assert!(!barrier.enter(false, false) && barrier.enter(true, false));
        assert!(barrier.enter(false, true) && !barrier.is_drained());
        barrier.leave();
        barrier.leave();
        assert!(barrier.is_drained() && !barrier.enter(false, true));
        barrier.handle_record(Stage::Running, 1);
        barrier.handle_refresh(0);
        assert!(!barrier.enter(false, true));
        barrier.handle_refresh(1);
        assert!(barrier.enter(false, false));
        // It has missed a whole switch.
        barrier.handle_record(Stage::Running, 2);
        assert!(!barrier.enter(true, false));
    }
}
