//! Statements that the gate itself stops: at their timeout, or to end a deadlock.

use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::gate::client::ExecResult;
use crate::gate::handle::KillReason;
use crate::gate::query_rules::Enforced;
use crate::gate::session::Session;
use crate::routing::plan::Plan;
use crate::sql::control::Verb;
use crate::wire::error::Code;

/// The statement's time limit, and the query rule that sets it, if that is shorter than its own.
fn limit<'a>(session: &'a Session, plan: &Plan) -> Option<(Duration, Option<&'a Enforced>)> {
    let own = plan.directives.timeout_ms.unwrap_or(session.vars.options.query_timeout_ms);
    let own = (own > 0).then(|| Duration::from_millis(own));
    match &session.rule_timeout {
        Some((limit, rule)) if own.is_none_or(|own| *limit < own) => Some((*limit, Some(rule))),
        _ => Some((own?, None)),
    }
}

/// Dropping the result turns the timeout off. DDL has none, since stopping it could leave it on
/// some shards only.
pub(super) fn set_timeout(session: &Session, plan: &Plan) -> Option<AbortOnDropHandle<()>> {
    let (limit, _) = limit(session, plan).filter(|_| plan.verb != Verb::Ddl)?;
    let killing = session.caller.handle.kill_after(limit, KillReason::TimedOut);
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
            let rule = limit(session, plan).and_then(|(_, rule)| rule);
            Err(rule.map_or_else(|| Code::INTERRUPTED.with(message), Enforced::refusal).into())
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
