//! The statements that concern the session, its transaction or the schema, which the gate carries
//! out itself or in steps. Unlike an operator, these see the whole [`Session`].

mod ddl;
mod explain;
mod kill;
mod metadata;
mod migration;
mod migration_list;
mod next_value;
mod prepare;
mod processes;
mod set;
mod show;
mod table_locks;
mod table_sizes;
mod temporary;
mod trace;
mod transaction;
mod vschema;

pub use self::kill::kill;
pub use self::metadata::field_list;
pub use self::prepare::prepare;
use super::client::{ExecResult, ResultEnd};
use super::exec;
use super::session::Session;
use super::session::request::{Bindings, Request};
use super::session::target::Target;
use super::txn::SavepointVerb;
use crate::catalog::View;
use crate::routing::plan::Plan;
use crate::sql::control::show::Show;
use crate::sql::control::{Control, Verb, used_target};
use crate::sql::options::sets_option;
use crate::sql::text::Text;
use crate::wire::error::Code;

/// Whether a statement goes to [`exec::run`] as it is, and not to [`run`].
pub fn is_for_operators(plan: &Plan) -> bool {
    let is_special = matches!(
        plan.verb,
        Verb::Set | Verb::Ddl | Verb::LockTables | Verb::Maintain | Verb::Describe
    );
    !(is_special || plan.reads_metadata)
}

/// A statement that shards run, with something of the gate's before or after it.
pub async fn run(session: &mut Session, request: &Request<'_>) -> ExecResult {
    match request.plan.verb {
        Verb::Set if sets_option(request.text) => set::set_options(session, request).await,
        Verb::Ddl => ddl::ddl(session, request).await,
        Verb::LockTables => table_locks::lock_tables(session, request).await,
        Verb::Maintain => table_locks::maintain(session, request).await,
        Verb::Describe | Verb::Query => metadata::read(session, request).await,
        _ => exec::run(&mut session.executor(), request).await,
    }
}

/// A statement that the gate carries out itself.
pub async fn control(
    session: &mut Session,
    control: &Control,
    text: &Text<'_>,
    bindings: Bindings<'_>,
    (view, plan): (&View, &Plan),
) -> ExecResult {
    let request = |session: &mut Session| session.executor().request(text, bindings, plan, view);
    let mut rows = None;
    match control {
        Control::Nothing if text.sql().trim_ascii().is_empty() => {
            return Err(Code::EMPTY_QUERY.with("Query was empty").into());
        }
        Control::Nothing => {}
        Control::Begin { read_only, snapshot } => {
            session.driver().begin(*read_only, *snapshot).await?;
            if *snapshot {
                transaction::take_snapshots(session, text, (view, plan)).await?;
            }
        }
        Control::End { commit, chain, release } => {
            transaction::end(session, *commit, *chain, *release).await?;
        }
        Control::Savepoint(name) => session.driver().savepoint(SavepointVerb::Set, name).await?,
        Control::RollbackTo(name) => {
            session.driver().savepoint(SavepointVerb::RollBackTo, name).await?;
        }
        Control::ReleaseSavepoint(name) => {
            session.driver().savepoint(SavepointVerb::Release, name).await?;
        }
        Control::NextTransaction => {
            let request = request(session)?;
            transaction::set_next(session, &request).await?;
        }
        Control::UnlockTables => session.driver().unlock_tables().await?,
        Control::Use => return select(session, &used_target(text)?),
        Control::Kill(statement) => {
            let id = kill::target(session, *statement, text, bindings)?;
            return kill(session, id, statement.connection).await;
        }
        Control::Prepare(name) => return prepare::prepare_named(session, name, text).await,
        Control::Execute(name, variables) => {
            return prepare::execute_named(session, name, variables).await;
        }
        Control::Deallocate(name) => prepare::deallocate(session, name)?,
        Control::AlterVSchema => return vschema::alter_vschema(session, text, view).await,
        Control::Migration => return migration::steer(session, text, bindings, view).await,
        Control::Show(show) => {
            if *show == Show::Migrations {
                // Another gate may have queued one a moment ago.
                session.caller.gate.directory.try_to_catch_up().await;
            }
            rows = Some(show::show(session, *show, text, view).await?);
        }
        Control::TransactionStatus => rows = Some(transaction::status(session, text, view).await?),
        Control::NextValue(next) => {
            let request = request(session)?;
            let first = next_value::next_value(&mut session.executor(), &request, *next).await?;
            rows = Some(next_value::rows(Some(first)));
        }
        Control::Trace => rows = Some(trace::trace(session, text, bindings).await?),
        Control::Vexplain(start, workflow) => {
            rows = Some(
                explain::vexplain(
                    &mut session.executor(),
                    text,
                    (*start, workflow.as_deref()),
                    bindings,
                )
                .await?,
            );
        }
    }
    Ok(rows
        .map_or_else(ResultEnd::default, |rows| session.client.rows(&rows, bindings.is_binary())))
}

/// `USE`.
pub fn select(session: &mut Session, name: &[u8]) -> ExecResult {
    let view = session.caller.gate.directory.view();
    let target = session.vars.target.select(name, &session.caller.account, &view)?;
    session.vars.changes.schema = target.name();
    session.vars.changes.state_changed = true;
    enter(session, target, &view);
    Ok(ResultEnd::default())
}

/// Makes this the session's target.
pub fn enter(session: &mut Session, target: Target, view: &View) {
    session.caller.handle.activity.lock().database.clone_from(&target.database);
    session.vars.select(target, view);
}
