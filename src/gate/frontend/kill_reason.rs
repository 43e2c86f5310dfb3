//! Statements that the gate itself stops: at their timeout, or to end a deadlock.

use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::gate::client::ExecResult;
use crate::gate::registry::KillReason;
use crate::gate::session::Session;
use crate::routing::plan::Plan;
use crate::sql::control::Verb;
use crate::wire::error::Code;

/// Dropping the result turns the timeout off. DDL has none, since stopping it could leave it on
/// some shards only.
pub(super) fn set_timeout(session: &Session, plan: &Plan) -> Option<AbortOnDropHandle<()>> {
    let limit = plan.directives.timeout_ms.unwrap_or(session.vars.options.query_timeout_ms);
    if limit == 0 || plan.verb == Verb::Ddl {
        return None;
    }
    let killing =
        session.caller.handle.kill_after(Duration::from_millis(limit), KillReason::TimedOut);
    Some(AbortOnDropHandle::new(tokio::spawn(killing)))
}

/// Gives a statement that the gate has stopped the error for the reason.
pub(super) async fn apply_kill_reason(
    session: &mut Session,
    plan: &Plan,
    outcome: ExecResult,
) -> ExecResult {
    let reason = session.caller.handle.take_kill_reason();
    let was_interrupted = match &outcome {
        Err(failure) => failure.error.is(Code::INTERRUPTED) || failure.error.is(Code::SORT_ABORTED),
        // SLEEP() answers a kill with a value.
        Ok(_) => plan.verb == Verb::Query && plan.reads_only,
    };
    match reason {
        Some(KillReason::TimedOut) if was_interrupted => {
            let message = "Query execution was interrupted: it took longer than query_timeout or QUERY_TIMEOUT_MS allows";
            Err(Code::INTERRUPTED.with(message).into())
        }
        Some(KillReason::Deadlocked) if was_interrupted => {
            session.driver().roll_back().await;
            let message =
                "Deadlock found across shards when trying to get lock; try restarting transaction";
            Err(Code::DEADLOCK.with(message).into())
        }
        _ => outcome,
    }
}
