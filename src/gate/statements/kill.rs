//! `KILL`, by the gate's own connection ids.

use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::Session;
use crate::gate::session::request::Bindings;
use crate::sql::control::syntax_error;
use crate::sql::expr::{self, Constant};
use crate::sql::text::Text;
use crate::sql::value::{self, Value, Variable};
use crate::wire::error::{Code, ServerError};

/// The id that stands from token `at` on.
pub(super) fn target(
    session: &Session,
    text: &Text<'_>,
    at: usize,
    bindings: Bindings<'_>,
) -> Result<i128, ServerError> {
    let variable = |name: &str| session.vars.user_variable(name).map(Variable::value);
    let value = match (expr::constant(text, at..text.len()), bindings) {
        _ if text.are(at, &["CONNECTION_ID", "(", ")"]) && text.len() == at + 3 => {
            Some(Value::Integer(session.caller.handle.id.into()))
        }
        (Some(Constant::Variable(at)), _) => text.variable(at).and_then(|name| variable(&name)),
        (Some(Constant::Placeholder(_)), Bindings::Binary { params: [param], .. }) => {
            Some(Value::bound(param))
        }
        (Some(Constant::Placeholder(_)), Bindings::Variables([name])) => variable(name),
        (constant, _) => constant.map(|constant| Value::written(text, constant)),
    };
    let id = match value {
        Some(Value::Integer(id)) => Some(id),
        Some(Value::Text(digits, _)) => value::integer(&digits),
        _ => None,
    };
    id.ok_or_else(|| syntax_error(text, at))
}

/// An account may kill only its own connections.
pub async fn kill(session: &mut Session, id: i128, connection: bool) -> ExecResult {
    let caller = &session.caller;
    let victim = u32::try_from(id).ok().and_then(|id| caller.gate.registry.get(id));
    let victim =
        victim.ok_or_else(|| Code::NO_SUCH_THREAD.with(format!("Unknown thread id: {id}")))?;
    if victim.activity.lock().user != caller.user() {
        return Err(Code::KILL_DENIED.with(format!("You are not owner of thread {id}")).into());
    }
    if victim.id == caller.handle.id {
        if connection {
            session.client.close_after_reply();
        }
        return Err(Failure::interrupted());
    }
    victim.kill(connection).await;
    Ok(ResultEnd::default())
}
