//! `KILL`, by the gate's own connection ids.

use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::Session;
use crate::gate::session::request::Bindings;
use crate::sql::control::kill::{Kill, Victim};
use crate::sql::text::Text;
use crate::sql::value::{self, Value, Variable};
use crate::wire::error::{Code, ServerError};

/// The id of the connection that the statement names.
pub(super) fn target(
    session: &Session,
    statement: Kill,
    text: &Text<'_>,
    bindings: Bindings<'_>,
) -> Result<i128, ServerError> {
    let variable = |name: &str| session.vars.user_variable(name).map(Variable::value);
    let value = match (statement.victim(text), bindings) {
        (Some(Victim::Caller), _) => Some(Value::Integer(session.caller.handle.id.into())),
        (Some(Victim::Variable(name)), _) => variable(&name),
        (Some(Victim::Placeholder), Bindings::Binary { params: [param], .. }) => {
            Some(Value::bound(param))
        }
        (Some(Victim::Placeholder), Bindings::Variables([name])) => variable(name),
        (Some(Victim::Written(value)), _) => Some(value),
        (Some(Victim::Placeholder) | None, _) => None,
    };
    let id = match value {
        Some(Value::Integer(id)) => Some(id),
        Some(Value::Text(digits, _)) => value::integer(&digits),
        _ => None,
    };
    id.ok_or_else(|| statement.bad_id(text))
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
