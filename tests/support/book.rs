//! What writers were told about their numbered entries, and the check of that against the table.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::client::{Client, Reply};
use super::demo::wait_for;

/// `entry` is not unique, so that a write which is applied twice shows.
pub const TABLE: &str =
    "create table ledger (id bigint auto_increment primary key, entry bigint not null)";

#[derive(Default)]
struct Answers {
    acknowledged: BTreeSet<u64>,
    /// Those whose error did not say that the outcome is unknown.
    refused: BTreeSet<u64>,
    errors: Vec<String>,
    /// How many had been acknowledged at the last error.
    before_error: usize,
}

pub struct Book {
    is_closed: AtomicBool,
    next: AtomicU64,
    answers: Mutex<Answers>,
}

impl Default for Book {
    /// No two books have the same entries.
    fn default() -> Self {
        static FIRST: AtomicU64 = AtomicU64::new(0);
        let next = FIRST.fetch_add(1 << 32, Ordering::Relaxed).into();
        Self { is_closed: false.into(), next, answers: Mutex::default() }
    }
}

impl Book {
    /// `None` once the writers must stop.
    pub fn next_entry(&self) -> Option<u64> {
        (!self.is_closed.load(Ordering::Relaxed)).then(|| self.next.fetch_add(1, Ordering::Relaxed))
    }

    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub fn record(&self, entries: &[u64], error: Option<Reply>) {
        let mut answers = self.answers.lock();
        let Some(error) = error else { return answers.acknowledged.extend(entries) };
        if !error.is_in_doubt() {
            answers.refused.extend(entries);
        }
        answers.errors.push(error.message);
        answers.before_error = answers.acknowledged.len();
    }

    pub fn acknowledged(&self) -> usize {
        self.answers.lock().acknowledged.len()
    }

    /// Waits for so many more entries to be acknowledged with no error between them.
    #[track_caller]
    pub fn wait_for_progress(&self, entries: usize) {
        let start = self.acknowledged();
        wait_for("writes to be acknowledged", || {
            let answers = self.answers.lock();
            (answers.acknowledged.len() > start.max(answers.before_error) + entries).then_some(())
        });
    }

    /// Checks every write, and returns the errors. The writers must have stopped.
    #[track_caller]
    pub fn audit(&self, reader: &mut Client) -> Vec<String> {
        let rows = reader.ok("select entry from ledger");
        let stored: BTreeSet<u64> = rows.split(' ').map(|entry| entry.parse().unwrap()).collect();
        assert_eq!(stored.len(), rows.split(' ').count(), "a write was applied twice");
        let Answers { acknowledged, refused, errors, .. } = &*self.answers.lock();
        assert_eq!(acknowledged - &stored, [].into(), "acknowledged writes are lost");
        assert!(refused.is_disjoint(&stored), "a refused write was applied: {errors:?}");
        errors.clone()
    }
}
