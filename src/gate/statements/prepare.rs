//! Preparing a statement, for the binary protocol or by SQL's `PREPARE`.

use futures_util::future::LocalBoxFuture;

use super::{explain, next_value, show};
use crate::backend::connection::Prepared;
use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::derived::Derived;
use crate::gate::exec::gather::{self, Described};
use crate::gate::frontend::{moving, run_under_rules};
use crate::gate::session::Session;
use crate::gate::session::prepared::{Named, unknown_statement};
use crate::gate::session::request::Bindings;
use crate::routing::plan::Plan;
use crate::sql::control::prepare::{Source, count_placeholders, source};
use crate::sql::control::{Control, Verb};
use crate::sql::metadata::without_targets;
use crate::sql::split::Lexed;
use crate::sql::text::Text;
use crate::sql::value::{Value, Variable};
use crate::wire::error::Code;
use crate::wire::rows::Column;
use crate::wire::statement::PrepareOk;

/// Lexes a statement, and has a shard check it and name its columns.
pub async fn prepare(session: &mut Session, sql: &[u8]) -> Result<(Lexed, Prepared), Failure> {
    let limit = session.caller.gate.settings().max_packet_bytes;
    let lexed = session.prepared.lex(sql, session.vars.dialect(), limit)?;
    let prepared = describe(session, &lexed).await?;
    Ok((lexed, prepared))
}

/// For a statement that no shard has prepared as it is written.
fn described(plan: &Plan, columns: Vec<Vec<u8>>) -> Prepared {
    let params = plan.scan.placeholders.iter().take(u16::MAX.into());
    let params = params.map(|_| Column::text("?", 0).definition()).collect();
    Prepared { head: PrepareOk::default(), params, columns }
}

/// The future is boxed since it recurs.
fn describe<'a>(
    session: &'a mut Session,
    lexed: &'a Lexed,
) -> LocalBoxFuture<'a, Result<Prepared, Failure>> {
    Box::pin(async move {
        session.driver().check_conns()?;
        let text = lexed.text();
        if let Some(ruling) = moving::admit(session, &text).await? {
            let again = async |session: &mut Session, lexed: &Lexed| describe(session, lexed).await;
            return moving::redirected(session, &text, &ruling, again).await;
        }
        let (view, plan) = session.executor().plan(&text).await?;
        let Verb::Control(control) = &plan.verb else {
            let exec = &mut session.executor();
            let request = &exec.request(&text, Bindings::None, &plan, &view)?;
            let is_keyspace = |name: &str| view.keyspaces.contains_key(name);
            if plan.verb == Verb::Describe
                && let Some(sql) = without_targets(&text, is_keyspace)
            {
                return describe(session, &Lexed::new(sql, text.dialect)?).await;
            } else if !plan.spans_keyspaces() {
                return exec.describe(request).await;
            }
            let columns = match gather::describe(exec, request).await? {
                Described::Columns(columns) => columns,
                Described::LikeAnother(statement) => {
                    describe(session, &Derived::new(request, statement, true)?.lexed).await?.columns
                }
            };
            return Ok(described(&plan, columns));
        };
        let columns = match control {
            Control::Prepare(_) | Control::Execute(..) | Control::Deallocate(_) | Control::Use => {
                let words = "This command is not supported in the prepared statement protocol yet";
                return Err(Code::NOT_PREPARABLE.with(words).into());
            }
            Control::Show(show) => show::show(session, *show, &text, &view).await?.columns,
            Control::Vexplain(..) => explain::rows(Vec::new()).columns,
            Control::Trace => super::trace::rows(Vec::new()).columns,
            Control::NextValue(_) => next_value::rows(None).columns,
            _ => Vec::new(),
        };
        Ok(described(&plan, columns.iter().map(Column::definition).collect()))
    })
}

pub(super) async fn prepare_named(
    session: &mut Session,
    name: &str,
    text: &Text<'_>,
) -> ExecResult {
    session.prepared.remove_named(name);
    let sql = match source(text)? {
        Source::Sql(sql) => sql,
        Source::Variable(name) => match session.vars.user_variable(&name).map(Variable::value) {
            Some(Value::Text(sql, _)) => sql.into_owned(),
            _ => b"NULL".to_vec(),
        },
    };
    let (lexed, _) = prepare(session, &sql).await?;
    session.prepared.add_named(name, lexed, session.vars.target.database.clone());
    session.vars.changes.state_changed = true;
    let mut end = ResultEnd::default();
    end.ok.info = b"Statement prepared".as_slice().into();
    Ok(end)
}

/// `variables` are those after `USING`.
pub(super) async fn execute_named(
    session: &mut Session,
    name: &str,
    variables: &[String],
) -> ExecResult {
    let Named { lexed, database } =
        session.prepared.get_named(name).ok_or_else(|| unknown_statement(name, "EXECUTE"))?;
    let text = lexed.text();
    if variables.len() != count_placeholders(&text) {
        return Err(Code::WRONG_ARGUMENTS.with("Incorrect arguments to EXECUTE").into());
    }
    let selected = session.vars.target.enter_prepared(&database);
    let outcome = run_under_rules(session, &text, Bindings::Variables(variables)).await;
    if let Some(selected) = selected {
        session.vars.target = selected;
    }
    outcome
}

pub(super) fn deallocate(session: &mut Session, name: &str) -> Result<(), Failure> {
    if !session.prepared.remove_named(name) {
        return Err(unknown_statement(name, "DEALLOCATE PREPARE").into());
    }
    session.vars.changes.state_changed = true;
    Ok(())
}
