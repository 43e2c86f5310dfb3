//! What a shard's primary has told this gate of its keyspace's changes, and how long ago. It lets the
//! controller stop the writes of gates that it cannot reach through the store.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// A write goes by no older probe than this, unless a new one has failed too.
pub const MAX_AGE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct News {
    since: Instant,
    /// When the primary's last probe began, in microseconds after `since`.
    probed: AtomicU64,
    changes: Journaled,
    /// Those that have put rows on other shards of the same servers, so that MySQL is no fence.
    pub rekeys: Journaled,
}

/// The last change of one kind in the journal, at the first look and now.
#[derive(Debug, Default)]
pub struct Journaled {
    first: OnceLock<u64>,
    last: AtomicU64,
}

impl Journaled {
    pub fn handle(&self, change: u64) {
        // What was there before may be from another topology, and the gate has just read its own.
        if change > *self.first.get_or_init(|| change) {
            self.last.fetch_max(change, Ordering::SeqCst);
        }
    }

    pub fn is_past(&self, changes: u64) -> bool {
        self.last.load(Ordering::SeqCst) > changes
    }
}

impl News {
    pub fn new(now: Instant) -> Self {
        Self {
            since: now,
            probed: 0.into(),
            changes: Journaled::default(),
            rekeys: Journaled::default(),
        }
    }

    pub fn handle_journal(&self, change: u64) {
        self.changes.handle(change);
    }

    pub fn handle_probe(&self, began: Instant) {
        self.probed
            .fetch_max(began.duration_since(self.since).as_micros() as u64, Ordering::SeqCst);
    }

    /// When the primary's last probe began.
    pub fn as_of(&self) -> Instant {
        self.since + Duration::from_micros(self.probed.load(Ordering::SeqCst))
    }

    pub fn is_old(&self, now: Instant) -> bool {
        now > self.as_of() + MAX_AGE
    }

    pub fn tells_of_more_than(&self, changes: u64) -> bool {
        self.changes.is_past(changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_after_the_first_look_counts_and_a_frozen_gate_must_look_again() {
        let start = Instant::now();
        let news = News::new(start);
        news.handle_journal(3);
        assert!(!news.tells_of_more_than(0));
        news.handle_journal(4);
        assert_eq!([3, 4].map(|known| news.tells_of_more_than(known)), [true, false]);
        news.handle_probe(start + MAX_AGE);
        assert_eq!([2, 3].map(|times| news.is_old(start + MAX_AGE * times)), [false, true]);
    }
}
