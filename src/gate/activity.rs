//! The gate's requests over the last minutes, for the status page's charts.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

const SECONDS: usize = 300;

/// Each client keeps its own, so that counting touches nothing shared.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub requests: u64,
    pub errors: u64,
    pub total_micros: u64,
    pub longest_micros: u64,
}

impl Tally {
    pub fn count(&mut self, took: Duration, failed: bool) {
        let micros = took.as_micros() as u64;
        self.absorb(Self {
            requests: 1,
            errors: failed.into(),
            total_micros: micros,
            longest_micros: micros,
        });
    }

    pub fn absorb(&mut self, other: Self) {
        self.requests += other.requests;
        self.errors += other.errors;
        self.total_micros += other.total_micros;
        self.longest_micros = self.longest_micros.max(other.longest_micros);
    }
}

/// One tally a second, oldest first.
#[derive(Debug, Clone, Default, Serialize)]
pub struct History(VecDeque<Tally>);

impl History {
    pub fn push(&mut self, second: Tally) {
        self.0.push_back(second);
        if self.0.len() > SECONDS {
            self.0.pop_front();
        }
    }
}
