//! `SET` of the variables that the gate keeps, alone or among MySQL's. `autocommit` is one of them,
//! so that the commit for turning it on is the gate's, on every shard, and never a side effect on one.

use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::derived::{Role, run_derived};
use crate::gate::session::Session;
use crate::gate::session::request::Request;
use crate::routing::op::Op;
use crate::sql::options::{Assigned, GateOption, Operand, SetPart, set_parts};
use crate::sql::splice::Outbound;
use crate::sql::text::Span;
use crate::sql::value::Value;
use crate::wire::error::{Code, unsupported};

/// The user variable through which MySQL evaluates a value.
const EVALUATED: &str = "_shardgate_value";

/// As in MySQL, every value is worked out first, and no part takes effect unless all can.
pub(super) async fn set_options(session: &mut Session, request: &Request<'_>) -> ExecResult {
    let mut values = Vec::new();
    let mut warnings = Vec::new();
    let mut rest = request.splice();
    let mut has_rest = false;
    for part in set_parts(request.text) {
        let (option, span) = match part {
            SetPart::Option(option, span) => (option, span),
            SetPart::Other(span) => {
                rest.push(if has_rest { ", " } else { "SET " }).copy(span);
                has_rest = true;
                continue;
            }
        };
        if !option.is_mysqls() && !matches!(request.plan.root, Op::Any) {
            let what = "a subquery in a SET of the gate's own variables; send two statements";
            return Err(unsupported(what).into());
        }
        let value = match evaluate(session, request, span).await? {
            None => session.vars.default_options.text(option),
            Some(assigned) => {
                let (value, warning) = option.check(&assigned)?;
                warnings.extend(warning);
                value
            }
        };
        let is_about_transaction =
            matches!(option, GateOption::TransactionMode | GateOption::ConsistentReads);
        if is_about_transaction
            && session.txn.has_other_than(None)
            && value != session.vars.options.text(option)
        {
            let words =
                format!("{} can't be changed while a transaction is in progress", option.name());
            return Err(Code::IN_TRANSACTION.with(words).into());
        }
        values.push((option, value));
    }
    let mut end = ResultEnd::default();
    if has_rest {
        end = run(session, request, rest.finish()).await?;
    }
    for (option, value) in values {
        match option {
            GateOption::Autocommit => session.driver().set_autocommit(value == "ON").await?,
            _ => session.vars.options.adopt(option, &value),
        }
        if option.is_mysqls() {
            session.vars.changes.set_variable(option.name(), &value);
        }
    }
    for warning in warnings {
        session.vars.diagnostics.warn(&warning, &mut end);
    }
    Ok(end)
}

async fn run(session: &mut Session, request: &Request<'_>, statement: Outbound<'_>) -> ExecResult {
    run_derived(&mut session.executor(), request, statement, Role::Replacement).await
}

/// The value that these tokens give a variable. `None` is `DEFAULT`.
async fn evaluate(
    session: &mut Session,
    request: &Request<'_>,
    span: Span,
) -> Result<Option<Assigned>, Failure> {
    match Operand::of(request.text, span.clone())? {
        Operand::Default => return Ok(None),
        Operand::Word(word) => return Ok(Some(word)),
        Operand::Constant(constant) => match request.value(constant, &session.vars) {
            Value::Unknown => {}
            value => return Ok(Some(Assigned::from(value))),
        },
        Operand::Expression => {}
    }
    let mut statement = request.splice();
    statement.push(format!("SET @{EVALUATED} = ")).copy(span);
    run(session, request, statement.finish()).await?;
    let value = session.vars.take_user_variable(EVALUATED);
    let value = value.ok_or_else(|| Code::GENERAL.with("MySQL did not evaluate the value"))?;
    Ok(Some(Assigned::from(value.value())))
}
