//! Statements that the gate itself stops: at their timeout, or to end a deadlock.

use std::time::Duration;

use tokio::task::JoinHandle;

use super::{ExecResult, Session};
use crate::gate::registry::KillReason;
use crate::routing::plan::Plan;
use crate::sql::control::Verb;
use crate::wire::error::Code;

/// Dropping it turns it off.
pub struct Alarm(JoinHandle<()>);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Session {
    /// DDL has no timeout, since stopping it could leave it on some shards only.
    pub(super) fn set_alarm(&self, plan: &Plan) -> Option<Alarm> {
        let limit = plan.directives.timeout_ms.unwrap_or(self.state.timeout_ms);
        if limit == 0 || plan.verb == Verb::Ddl {
            return None;
        }
        let handle = self.registered.handle.clone();
        let since = handle.activity.lock().busy_since?;
        Some(Alarm(tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(limit)).await;
            if handle.condemn(since, KillReason::TimedOut) {
                handle.stop().await;
            }
        })))
    }

    /// Gives a statement that the gate has stopped the error for the reason.
    pub(super) async fn apply_verdict(&mut self, plan: &Plan, outcome: ExecResult) -> ExecResult {
        let verdict = {
            let mut activity = self.registered.handle.activity.lock();
            activity.killed &= activity.verdict.is_none();
            activity.verdict.take()
        };
        let interrupted = match &outcome {
            Err(failure) => {
                failure.error.is(Code::INTERRUPTED) || failure.error.is(Code::SORT_ABORTED)
            }
            // SLEEP() answers a kill with a value.
            Ok(_) => plan.verb == Verb::Query && plan.reads_only,
        };
        match verdict.filter(|_| interrupted) {
            None => outcome,
            Some(KillReason::TimedOut) => {
                let message = "Query execution was interrupted: it took longer than query_timeout or QUERY_TIMEOUT_MS allows";
                Err(Code::INTERRUPTED.with(message).into())
            }
            Some(KillReason::Deadlocked) => {
                self.roll_back().await;
                Err(Code::DEADLOCK.with("Deadlock found across shards when trying to get lock; try restarting transaction").into())
            }
        }
    }
}
