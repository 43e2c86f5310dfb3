//! Up to which moment a replica is known to have every write of its primary. Pure.

use std::time::Instant;

use crate::gtid::GtidSet;

/// A primary's position, read by a probe that began at this moment.
pub type Reading = (Instant, GtidSet);

#[derive(Debug, Clone, Default)]
pub struct Freshness {
    pub as_of: Option<Instant>,
    /// The next reading to reach. A replica that always lags a little never has the latest.
    goal: Option<Reading>,
}

impl Freshness {
    pub fn handle_probe(&mut self, executed: &GtidSet, latest: &Reading) {
        // A new primary may lack what the old one had.
        let goal = self.goal.take().filter(|(_, position)| latest.1.contains(position));
        let reached = |reading: &&Reading| executed.contains(&reading.1);
        let moment = [Some(latest), goal.as_ref()]
            .into_iter()
            .flatten()
            .find(reached)
            .map(|reading| reading.0);
        match moment {
            Some(_) => (self.as_of, self.goal) = (moment, Some(latest.clone())),
            None => self.goal = goal.or_else(|| Some(latest.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::gtid::tests::set;

    #[test]
    fn a_replica_that_always_lags_still_advances_and_is_never_overrated() {
        let (start, mut freshness) = (Instant::now(), Freshness::default());
        let at = |second| start + Duration::from_secs(second);
        for second in 4..100 {
            let latest = (at(second), set(&format!("A:1-{second}")));
            freshness.handle_probe(&set(&format!("A:1-{}", second - 3)), &latest);
            assert!(freshness.as_of <= Some(at(second - 3)));
        }
        assert!(freshness.as_of >= Some(at(93)));
    }
}
