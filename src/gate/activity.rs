//! Counts of the gate's requests, for its metrics and for the status page's charts.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::MutexGuard;
use serde::Serialize;

use super::Gate;

const SECONDS: usize = 300;

/// The upper bounds of the latency histogram.
const BUCKET_MICROS: [u64; 11] =
    [100, 250, 500, 1000, 2500, 10_000, 50_000, 250_000, 1_000_000, 5_000_000, 30_000_000];

/// Each client keeps its own, so that counting touches nothing shared.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct RequestCounts {
    pub requests: u64,
    pub errors: u64,
    pub total_micros: u64,
    pub longest_micros: u64,
    #[serde(skip)]
    pub statements: u64,
    #[serde(skip)]
    pub shard_statements: u64,
    #[serde(skip)]
    pub batches: u64,
    #[serde(skip)]
    pub batched_reads: u64,
    #[serde(skip)]
    buckets: [u64; BUCKET_MICROS.len()],
}

impl RequestCounts {
    pub fn count(&mut self, took: Duration, failed: bool) {
        let micros = took.as_micros() as u64;
        self.requests += 1;
        self.errors += u64::from(failed);
        self.total_micros += micros;
        self.longest_micros = self.longest_micros.max(micros);
        if let Some(bucket) = BUCKET_MICROS.iter().position(|bound| micros <= *bound) {
            self.buckets[bucket] += 1;
        }
    }

    pub fn absorb(&mut self, other: Self) {
        self.requests += other.requests;
        self.errors += other.errors;
        self.total_micros += other.total_micros;
        self.longest_micros = self.longest_micros.max(other.longest_micros);
        self.statements += other.statements;
        self.shard_statements += other.shard_statements;
        self.batches += other.batches;
        self.batched_reads += other.batched_reads;
        self.buckets.iter_mut().zip(other.buckets).for_each(|(sum, more)| *sum += more);
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        let mut text = String::new();
        for (name, count) in [
            ("shardgate_statements_total", self.statements),
            ("shardgate_shard_statements_total", self.shard_statements),
            ("shardgate_batches_total", self.batches),
            ("shardgate_batched_reads_total", self.batched_reads),
            ("shardgate_statement_errors_total", self.errors),
        ] {
            text += &format!("# TYPE {name} counter\n{name} {count}\n\n");
        }
        let (name, seconds) = ("shardgate_request_duration_seconds", |micros| micros as f64 / 1e6);
        text += &format!("# TYPE {name} histogram\n");
        let mut so_far = 0;
        for (bound, count) in BUCKET_MICROS.into_iter().zip(self.buckets) {
            so_far += count;
            text += &format!("{name}_bucket{{le=\"{}\"}} {so_far}\n", seconds(bound));
        }
        let (count, sum) = (self.requests, seconds(self.total_micros));
        text + &format!(
            "{name}_bucket{{le=\"+Inf\"}} {count}\n{name}_sum {sum}\n{name}_count {count}\n"
        )
    }
}

/// What has been collected from the clients.
#[derive(Debug, Default)]
pub struct Counted {
    pub ever: RequestCounts,
    pub this_second: RequestCounts,
}

/// The counts of each second, oldest first.
#[derive(Debug, Clone, Default, Serialize)]
pub struct History(VecDeque<RequestCounts>);

impl History {
    pub fn push(&mut self, second: RequestCounts) {
        self.0.push_back(second);
        if self.0.len() > SECONDS {
            self.0.pop_front();
        }
    }

    /// The sum of at most so many of the last seconds, and how many that is.
    pub fn last(&self, seconds: usize) -> (RequestCounts, usize) {
        let mut sum = RequestCounts::default();
        self.0.iter().rev().take(seconds).for_each(|second| sum.absorb(*second));
        (sum, self.0.len().clamp(1, seconds))
    }
}

impl Gate {
    /// Takes over what the clients have counted.
    pub(super) fn collect(&self) -> MutexGuard<'_, Counted> {
        let mut counted = self.counted.lock();
        let counts = self.registry.take_counts();
        counted.ever.absorb(counts);
        counted.this_second.absorb(counts);
        counted
    }

    pub fn metrics(&self) -> String {
        self.collect().ever.metrics()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_hold_all_that_is_no_slower() {
        let (mut sum, mut other) = (RequestCounts::default(), RequestCounts::default());
        sum.count(Duration::from_micros(100), false);
        other.count(Duration::from_micros(300), false);
        other.count(Duration::from_secs(31), true);
        sum.absorb(other);
        let text = sum.metrics();
        for line in [
            "errors_total 1",
            "{le=\"0.0001\"} 1",
            "{le=\"0.00025\"} 1",
            "{le=\"0.0005\"} 2",
            "{le=\"30\"} 2",
            "{le=\"+Inf\"} 3",
            "_sum 31.0004",
        ] {
            assert!(text.lines().any(|own| own.ends_with(line)), "{line} in {text}");
        }
    }
}
