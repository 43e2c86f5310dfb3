//! Background work that nobody waits for. Its failures are logged and counted, and a panic ends
//! neither it nor the gate.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;

const RESTART_DELAY: Duration = Duration::from_secs(1);

pub const RESTARTS: &str = "shardgate_task_restarts_total";
pub const FAILURES: &str = "shardgate_task_failures_total";

/// Runs what `start` gives until it returns, and starts it again after each panic.
pub async fn supervise<F: Future<Output = ()>>(task: String, mut start: impl FnMut() -> F) {
    while AssertUnwindSafe(start()).catch_unwind().await.is_err() {
        metrics::counter!(RESTARTS).increment(1);
        tracing::error!(task, "a task has panicked, and is started again");
        tokio::time::sleep(RESTART_DELAY).await;
    }
}

/// For an error that no caller could act on. `work` is what was tried, as in "read the schema".
pub fn log_failure<T>(work: &str, outcome: Result<T>) -> Option<T> {
    FailureLog::default().check(work, outcome)
}

/// As [`log_failure`], for work that repeats: each failure is counted, but the same one is logged once.
#[derive(Debug, Default)]
pub struct FailureLog {
    last: Option<String>,
}

impl FailureLog {
    pub fn check<T>(&mut self, work: &str, outcome: Result<T>) -> Option<T> {
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if error.is_some() {
            metrics::counter!(FAILURES).increment(1);
            if error != self.last {
                tracing::warn!(work, error, "background work has failed");
            }
        }
        self.last = error;
        outcome.ok()
    }
}
