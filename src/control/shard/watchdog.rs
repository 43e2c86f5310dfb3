//! When the controller replaces a primary by itself. Pure.

use std::time::{Duration, Instant};

use crate::health::commits::CommitFault;
use crate::health::state::TabletState;
use crate::health::unhealthy::Impairment;
use crate::topology::names::TabletType;

/// How long a primary must be lost before it is replaced.
const GRACE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(2);
/// A shard needs a person after so many promotions in that time, if it has not been whole since.
const MAX_PROMOTIONS: usize = 3;
const PROMOTION_WINDOW: Duration = Duration::from_secs(600);

/// Why a primary that answers cannot do its job, if another could.
pub fn commit_fault(tablet: &TabletState) -> Option<CommitFault> {
    match tablet.impairment()? {
        Impairment::CannotCommit(fault) if fault.is_own() => Some(fault),
        _ => None,
    }
}

/// Whether the primary cannot commit; or the gate cannot reach it, and no replica that the gate
/// can reach does either.
pub fn is_lost(tablets: &[TabletState]) -> bool {
    let Some(primary) = tablets.iter().find(|tablet| tablet.tablet_type == TabletType::Primary)
    else {
        return false;
    };
    if primary.seen.is_some() || !primary.is_probed() {
        return commit_fault(primary).is_some();
    }
    // Whether each tablet is connected to it. One whose receiver is stopped or stuck cannot tell.
    let view = |tablet: &TabletState| match &tablet.seen.as_ref()?.replication {
        Some(threads) if threads.source == primary.address => {
            (threads.receiving && !tablet.cannot_store()).then_some(threads.connected)
        }
        _ => (tablet.tablet_type != TabletType::Drained).then_some(false),
    };
    tablets.iter().filter_map(view).max() == Some(false)
}

pub fn is_whole(tablets: &[TabletState]) -> bool {
    tablets.iter().all(|tablet| tablet.is_healthy() || tablet.tablet_type == TabletType::Drained)
}

#[derive(Debug, Default)]
pub struct Watchdog {
    next_attempt: Option<Instant>,
    /// Those since the shard was last whole.
    promotions: Vec<Instant>,
}

impl Watchdog {
    pub fn should_promote(&mut self, now: Instant, is_lost: bool) -> bool {
        self.promotions.retain(|then| now - *then < PROMOTION_WINDOW);
        self.next_attempt = is_lost.then(|| self.next_attempt.unwrap_or(now + GRACE));
        self.next_attempt.is_some_and(|next| now >= next) && !self.has_given_up()
    }

    pub fn has_given_up(&self) -> bool {
        self.promotions.len() >= MAX_PROMOTIONS
    }

    pub fn handle_promotion(&mut self, now: Instant) {
        self.promotions.push(now);
        self.next_attempt = None;
    }

    pub fn handle_failure(&mut self, now: Instant) {
        self.next_attempt = Some(now + RETRY);
    }

    pub fn handle_whole(&mut self) {
        self.promotions.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of ten losses, ten seconds apart, are answered by a promotion.
    fn promotions(watchdog: &mut Watchdog, start: Instant, heals: bool) -> usize {
        let at = |seconds| start + Duration::from_secs(seconds);
        let promotes = |time: &u64| {
            assert!(!watchdog.should_promote(at(*time), true), "a blip is sat out");
            let is_due = watchdog.should_promote(at(time + 1), true);
            if is_due {
                watchdog.handle_promotion(at(time + 1));
            }
            if heals {
                watchdog.handle_whole();
            }
            watchdog.should_promote(at(time + 2), false);
            is_due
        };
        (0..100).step_by(10).filter(promotes).count()
    }

    #[test]
    fn only_a_shard_that_keeps_failing_without_becoming_whole_is_left_alone() {
        let start = Instant::now();
        let mut watchdog = Watchdog::default();
        assert_eq!(promotions(&mut watchdog, start, true), 10);
        assert_eq!(promotions(&mut watchdog, start + PROMOTION_WINDOW, false), 3);
        assert_eq!(promotions(&mut watchdog, start + PROMOTION_WINDOW * 3, false), 3);
    }
}
