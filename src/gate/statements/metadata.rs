//! Questions about the schema and the session that a shard answers: `SHOW`, `DESCRIBE` and
//! `information_schema`. Drivers ask them about the database that they connected to, and that may
//! be a target such as `commerce@replica`, which no MySQL knows.

use crate::gate::client::ExecResult;
use crate::gate::exec;
use crate::gate::exec::relay::{RowWindow, relay};
use crate::gate::frontend::run_instead;
use crate::gate::session::Session;
use crate::gate::session::request::{Bindings, Request};
use crate::sql::ddl::entry;
use crate::sql::expr::Constant;
use crate::sql::metadata::{
    ProcessLists, compared_with_schema, keyspace_of_target, shows_variables, without_targets,
};
use crate::sql::options::GateOption;
use crate::sql::quote;
use crate::sql::split::Lexed;
use crate::sql::table_sizes::Question;
use crate::wire::codec::Reader;
use crate::wire::command;
use crate::wire::reply::Scanner;
use crate::wire::statement::Param;

pub(super) async fn read(session: &mut Session, request: &Request<'_>) -> ExecResult {
    let text = request.text;
    let is_keyspace = |name: &str| request.view.keyspaces.contains_key(name);
    if let Some(sql) = without_targets(text, is_keyspace) {
        return run_instead(session, &Lexed::new(sql, text.dialect)?.text(), request.bindings)
            .await;
    }
    if let Bindings::Binary { params, cursor } = request.bindings
        && let Some(params) = params_without_targets(request, params)
    {
        return run_instead(session, text, Bindings::Binary { params: &params, cursor }).await;
    }
    if request.targeted.is_none()
        && let Some(lists) = ProcessLists::of(text, session.vars.target.database.as_deref())
    {
        let sql = lists.replaced(text, &super::processes::as_table(session).await);
        return run_instead(session, &Lexed::new(sql, text.dialect)?.text(), request.bindings)
            .await;
    }
    if request.targeted.is_none()
        && request.serving().shards.len() > 1
        && request.plan.reads_only
        && let Some(question) = Question::of(text, session.vars.target.database.as_deref())
        && question.is_about(text, session.vars.target.database.as_deref(), &request.keyspace.name)
    {
        return super::table_sizes::read(&mut session.executor(), request, &question).await;
    }
    if let Some(json) = entry_to_carry(session, request) {
        let mut rows = session.executor().ask(request, request.whole().sql).await?;
        if let Some([_, Some(definition)]) = rows.rows.first_mut().map(Vec::as_mut_slice) {
            definition.extend(format!("\n{}", entry::comment(&json)).bytes());
        }
        return Ok(session.client.rows(&rows, false));
    }
    match shows_variables(text) {
        true => show_variables(session, request).await,
        false => exec::run(&mut session.executor(), request).await,
    }
}

/// The VSchema entry that a `SHOW CREATE TABLE` is to show too. Only in a consistent snapshot does
/// it, as for a dump: other programs get MySQL's own text.
fn entry_to_carry(session: &Session, request: &Request<'_>) -> Option<String> {
    if !session.txn.wants_snapshot() || request.bindings.is_binary() {
        return None;
    }
    let shown = entry::shown_table(request.text)?;
    let (name, _) = request.model()?.schema.as_ref()?.named_table(&shown.name)?;
    request.keyspace.record.vschema.export_table(name)
}

/// The parameters with each target that is compared with a schema's name cut down to its keyspace.
fn params_without_targets<'p>(
    request: &Request<'_>,
    params: &[Param<'p>],
) -> Option<Vec<Param<'p>>> {
    let mut changed = params.to_vec();
    for constant in compared_with_schema(request.text) {
        if let Constant::Placeholder(at) = constant
            && let Ok(number) = request.plan.scan.placeholders.binary_search(&at)
            && let Some(Param { bytes: Some(bytes), .. }) = changed.get_mut(number)
            && let Some(keyspace) = str::from_utf8(bytes).ok().and_then(keyspace_of_target)
            && request.view.keyspaces.contains_key(keyspace)
        {
            *bytes = keyspace.as_bytes();
        }
    }
    (changed != params).then_some(changed)
}

/// For this one statement, its connection has the client's values of the variables that the gate keeps.
async fn show_variables(session: &mut Session, request: &Request<'_>) -> ExecResult {
    let exec = &mut session.executor();
    let assignments = GateOption::MASKED
        .map(|option| format!("{}={}", option.name(), exec.vars.options.sql(option)));
    let id = exec.any_connection(request).await?;
    let unmasked = exec.lease(id)?.execute(format!("SET SESSION {}", assignments.join(","))).await;
    exec.end_question(id, unmasked).await?;
    let outcome = exec::run(exec, request).await;
    if let Ok(lease) = exec.lease(id)
        && lease.restore_gate_variables().await.is_err()
    {
        lease.set_broken();
    }
    outcome
}

/// `COM_FIELD_LIST`, which the `mysql` client sends for name completion.
pub async fn field_list(session: &mut Session, body: &[u8]) -> ExecResult {
    let dialect = session.vars.dialect();
    let table = quote::name_bytes(Reader(body).until_zero(), dialect.charset);
    let lexed = Lexed::new([b"DESCRIBE ".into(), table].concat(), dialect)?;
    let text = lexed.text();
    let exec = &mut session.executor();
    let (view, plan) = exec.plan(&text).await?;
    let id = exec.any_connection(&exec.request(&text, Bindings::None, &plan, &view)?).await?;
    let lease = &mut session.conns.get_mut(id)?.lease;
    lease.link.out.command(command::FIELD_LIST, body);
    lease.send().await?;
    relay(lease, &mut session.client, &mut RowWindow::relayed(), Scanner::Rows, false).await
}
