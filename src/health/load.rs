//! The statements that this gate has sent to a shard: how many, how slow, and how many have failed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

/// The upper bounds of the latency histogram. They are few, since each shard has a series for each.
pub const BUCKET_MICROS: [u64; 5] = [1000, 10_000, 100_000, 1_000_000, 10_000_000];
/// Rates are taken over so many seconds.
pub const RECENT_SECONDS: usize = 5;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// How many statements fell into each bucket, and beyond the last.
    pub buckets: [u64; BUCKET_MICROS.len() + 1],
    pub errors: u64,
    pub micros: u64,
}

impl Totals {
    pub fn statements(&self) -> u64 {
        self.buckets.iter().sum()
    }

    fn since(&self, earlier: &Self) -> Self {
        Self {
            buckets: std::array::from_fn(|at| self.buckets[at] - earlier.buckets[at]),
            errors: self.errors - earlier.errors,
            micros: self.micros - earlier.micros,
        }
    }
}

#[derive(Debug, Default)]
pub struct Load {
    buckets: [AtomicU64; BUCKET_MICROS.len() + 1],
    errors: AtomicU64,
    micros: AtomicU64,
    /// The totals at each of the last seconds, oldest first.
    history: Mutex<VecDeque<Totals>>,
}

impl Load {
    /// For so many statements that have each taken so long.
    pub fn count(&self, statements: u64, took: Duration, failed: bool) {
        let micros = took.as_micros() as u64;
        let bucket = BUCKET_MICROS.iter().take_while(|bound| micros > **bound).count();
        self.buckets[bucket].fetch_add(statements, Relaxed);
        self.micros.fetch_add(micros * statements, Relaxed);
        if failed {
            self.count_error();
        }
    }

    /// For a statement that could not be sent.
    pub fn count_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    pub fn totals(&self) -> Totals {
        Totals {
            buckets: self.buckets.each_ref().map(|bucket| bucket.load(Relaxed)),
            errors: self.errors.load(Relaxed),
            micros: self.micros.load(Relaxed),
        }
    }

    /// Those of the last few seconds, and how many seconds that is.
    pub fn recent(&self) -> (Totals, usize) {
        let history = self.history.lock();
        let totals = history.back().zip(history.front()).map(|(last, first)| last.since(first));
        (totals.unwrap_or_default(), history.len().max(2) - 1)
    }

    fn end_second(&self) {
        let mut history = self.history.lock();
        if history.len() > RECENT_SECONDS {
            history.pop_front();
        }
        history.push_back(self.totals());
    }
}

/// The load of the shard's own keyspace, and that of each keyspace which shares its servers.
#[derive(Debug, Default)]
pub struct Loads {
    pub(super) own: Load,
    guests: Mutex<BTreeMap<String, Load>>,
}

impl Loads {
    pub(super) fn of_guest<T>(&self, keyspace: &str, visit: impl FnOnce(&Load) -> T) -> T {
        let mut guests = self.guests.lock();
        match guests.get(keyspace) {
            Some(load) => visit(load),
            None => visit(guests.entry(keyspace.into()).or_default()),
        }
    }

    pub fn end_second(&self) {
        self.own.end_second();
        self.guests.lock().values().for_each(Load::end_second);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_totals_forget_what_is_older() {
        let load = Load::default();
        load.count(1000, Duration::from_secs(11), true);
        for _ in 0..=RECENT_SECONDS {
            load.count(2, Duration::from_millis(1), false);
            load.end_second();
        }
        let recent = Totals { buckets: [10, 0, 0, 0, 0, 0], errors: 0, micros: 10_000 };
        assert_eq!(load.recent(), (recent, RECENT_SECONDS));
        assert_eq!((load.totals().buckets[5], load.totals().errors), (1000, 1));
    }
}
