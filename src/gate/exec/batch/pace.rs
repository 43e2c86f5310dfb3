//! Whether batches pay. A few reads are quicker side by side than when they wait for each other. So
//! are many whose rows come from disk, since MySQL finds a batch's rows one after the other. Pure: time
//! is passed in.

use std::time::{Duration, Instant};

/// Reads go into batches while each finds so many others under way, on average.
const CROWD: f32 = 1.6;
/// A batch may take twice as long as a lone read, and this much more, and this much for each read.
const SLACK: Duration = Duration::from_millis(1);
const EACH: Duration = Duration::from_micros(50);
/// Batches pause when they have overdrawn that by so much. One adds a third of it at most, and so
/// does one that has failed.
const MAX_DEBT: Duration = Duration::from_millis(150);
const PAUSE: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Pace {
    /// By how much that average is above [`CROWD`].
    excess: f32,
    /// How long a lone read takes, as measured during pauses.
    alone: Duration,
    debt: Duration,
    paused_until: Option<Instant>,
}

impl Pace {
    /// Returns whether the lane is crowded enough for batches.
    pub fn handle_arrival(&mut self, others: usize) -> bool {
        self.excess += (others as f32 - CROWD - self.excess) / 8.0;
        self.excess > 0.0
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until.is_some()
    }

    /// For a read during a pause, which may end it.
    pub fn handle_lone_read(&mut self, now: Instant, took: Duration) {
        self.alone = (self.alone * 15 + took) / 16;
        self.paused_until.take_if(|until| now >= *until);
    }

    /// `took` is `None` if the batch has failed.
    pub fn handle_batch(&mut self, now: Instant, reads: usize, took: Option<Duration>) {
        let allowed = self.alone * 2 + SLACK + EACH * reads as u32;
        let most = allowed + MAX_DEBT / 3;
        let took = took.map_or(most, |took| took.min(most));
        if took < self.alone {
            self.alone = (self.alone * 15 + took) / 16;
        }
        self.debt = (self.debt + took).saturating_sub(allowed);
        if self.debt >= MAX_DEBT {
            self.debt = Duration::ZERO;
            self.paused_until = Some(now + PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a minute in which batches of 16 run, given the microseconds of a round trip and of a row.
    fn share_batched(trip: u64, row: u64, fails: bool) -> f64 {
        let (start, mut pace) = (Instant::now(), Pace::default());
        let (mut passed, mut batched) = (Duration::ZERO, Duration::ZERO);
        while passed < Duration::from_secs(60) {
            let took = Duration::from_micros(trip + row * if pace.is_paused() { 1 } else { 16 });
            passed += took;
            if pace.is_paused() {
                pace.handle_lone_read(start + passed, took);
            } else {
                batched += took;
                pace.handle_batch(start + passed, 16, (!fails).then_some(took));
            }
        }
        batched.div_duration_f64(passed)
    }

    #[test]
    fn reads_are_batched_only_while_several_meet() {
        let mut pace = Pace::default();
        let mut batched = |others: &[usize]| {
            let arrivals = others.iter().cycle().take(100);
            arrivals.filter(|others| pace.handle_arrival(**others)).count()
        };
        assert_eq!([batched(&[0]), batched(&[0, 1, 2])], [0, 0]);
        assert!(batched(&[1, 2, 3, 4]) > 95);
        assert!(batched(&[0]) < 5);
    }

    #[test]
    fn batches_go_on_where_rows_are_in_memory_however_far_the_server_is() {
        assert_eq!(share_batched(200, 5, false), 1.0);
        assert!(share_batched(30_000, 5, false) > 0.9);
    }

    #[test]
    fn batches_are_rare_where_rows_come_from_disk_or_they_fail() {
        assert!(share_batched(200, 500, false) < 0.05);
        assert!(share_batched(200, 10_000, false) < 0.1);
        assert!(share_batched(200, 5, true) < 0.001);
    }
}
