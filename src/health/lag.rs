//! Replication lag from GTID sets: a replica is as old as the oldest position that it lacks.
//! It needs no heartbeat writes and no synchronised clocks, and unknown lag is never zero.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::gtid::GtidSet;

const MAX_POSITIONS: usize = 512;

/// The positions that a shard's primary has had.
#[derive(Debug, Default)]
pub struct History {
    /// Each with the time when it was first seen; every one contains those before it.
    positions: VecDeque<(Instant, GtidSet)>,
    last_seen: Option<Instant>,
}

impl History {
    pub fn handle_primary(&mut self, now: Instant, executed: &GtidSet) {
        self.last_seen = Some(now);
        // A new primary may lack what the old one had; no replica will ever get that.
        while self.positions.back().is_some_and(|(_, position)| !executed.contains(position)) {
            self.positions.pop_back();
        }
        if self.positions.back().is_none_or(|(_, position)| position != executed) {
            self.positions.push_back((now, executed.clone()));
        }
        if self.positions.len() > MAX_POSITIONS {
            self.thin(now);
        }
    }

    /// Merges the two neighbours that lie closest for their age. The merged position keeps the
    /// earlier time, so a lag can only be overstated.
    fn thin(&mut self, now: Instant) {
        let spread = |&index: &usize| {
            let (from, to) = (self.positions[index].0, self.positions[index + 2].0);
            (to - from).as_micros() * 1_000_000 / (now - from).as_micros().max(1)
        };
        if let Some(index) = (1..self.positions.len() - 2).min_by_key(spread)
            && let Some((since, _)) = self.positions.remove(index)
        {
            self.positions[index].0 = since;
        }
    }

    /// The lag of a replica that had `executed` at `now`, and said that it was `reported` behind.
    pub fn lag(
        &self,
        now: Instant,
        executed: &GtidSet,
        reported: Option<Duration>,
        primary_up: bool,
    ) -> Option<Duration> {
        let Some(last_seen) = self.last_seen else { return reported };
        let first_missing =
            self.positions.partition_point(|(_, position)| executed.contains(position));
        match self.positions.get(first_missing) {
            Some((since, _)) if first_missing == 0 => Some(reported?.max(now - *since)),
            Some((since, _)) => Some(now - *since),
            None if primary_up => Some(Duration::ZERO),
            None => Some(now - last_seen),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gtid::tests::set;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn a_stalled_replica_lags_although_it_reports_zero() {
        let (start, mut history) = (Instant::now(), History::default());
        history.handle_primary(start, &set("A:1-5"));
        history.handle_primary(start + seconds(10), &set("A:1-6"));
        history.handle_primary(start + seconds(50), &set("A:1-7"));
        let lag =
            |executed, reported, up| history.lag(start + seconds(60), &set(executed), reported, up);
        assert_eq!(lag("A:1-5", Some(seconds(0)), true), Some(seconds(50)));
        assert_eq!(lag("A:1-7", None, true), Some(seconds(0)));
        assert_eq!(lag("A:1-7", None, false), Some(seconds(10)), "grows while the primary is down");
        assert_eq!(
            lag("A:1-4", Some(seconds(600)), true),
            Some(seconds(600)),
            "older than this gate"
        );
        assert_eq!(lag("A:1-4", None, true), None);
    }

    #[test]
    fn positions_that_a_new_primary_lacks_are_forgotten() {
        let (start, mut history) = (Instant::now(), History::default());
        for (at, position) in [(0, "A:1-5"), (1, "A:1-6"), (2, "A:1-5,B:1")] {
            history.handle_primary(start + seconds(at), &set(position));
        }
        assert_eq!(
            history.lag(start + seconds(9), &set("A:1-5,B:1"), None, true),
            Some(seconds(0))
        );
    }

    #[test]
    fn a_long_history_stays_small_and_overstates_lag_only_slightly() {
        let (start, mut history) = (Instant::now(), History::default());
        for at in 1..=5000 {
            history.handle_primary(start + seconds(at), &set(&format!("A:1-{at}")));
        }
        assert_eq!(history.positions.len(), MAX_POSITIONS);
        for behind in [3, 30, 300, 3000] {
            let executed = set(&format!("A:1-{}", 4999 - behind));
            let lag = history.lag(start + seconds(5000), &executed, None, true).unwrap().as_secs();
            assert!((behind..=behind + behind / 20).contains(&lag), "{behind} {lag}");
        }
    }
}
