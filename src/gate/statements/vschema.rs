//! `ALTER VSCHEMA`.

use crate::catalog::{Keyspace, View};
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::session::Session;
use crate::gate::session::caller::Caller;
use crate::gate::session::target::Target;
use crate::routing::planner::no_database;
use crate::schema::vschema;
use crate::sql::text::{ObjectName, Text};
use crate::sql::vschema::AlterVSchema;
use crate::task::log_failure;
use crate::wire::error::{Code, ServerError};

/// The keyspace of an object that the caller wants to change.
pub(super) fn writable<'a>(
    (caller, target): (&Caller, &Target),
    object: &ObjectName,
    view: &'a View,
) -> Result<&'a Keyspace, ServerError> {
    let name = object.database_or(target.database.as_deref()).ok_or_else(no_database)?;
    caller.require_write(name)?;
    let unknown = || Code::UNKNOWN_DATABASE.with(format!("Unknown database '{name}'"));
    view.keyspaces.get(name).ok_or_else(unknown)
}

pub(super) async fn alter_vschema(
    session: &mut Session,
    text: &Text<'_>,
    view: &View,
) -> ExecResult {
    let AlterVSchema { object, change } = AlterVSchema::of(text)?;
    let keyspace = &writable((&session.caller, &session.vars.target), &object, view)?.name;
    // It looks at the table's rows, and must see this session's.
    session.driver().commit().await?;
    let directory = &session.caller.gate.directory;
    let warnings = vschema::alter(directory, keyspace, &object.name, &change).await?;
    // The next statement reads the table if this fails.
    log_failure("read the schema", directory.refresh_objects(keyspace, &[&object.name]).await);
    let mut end = ResultEnd::default();
    for warning in warnings {
        session.vars.diagnostics.warn(&Code::GENERAL.with(warning), &mut end);
    }
    Ok(end)
}
