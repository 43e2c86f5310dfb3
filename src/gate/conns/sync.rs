//! Before a statement: makes a connection look like the session's own.

use super::ShardConn;
use crate::backend::connection::Setup;
use crate::backend::failure::Failure;
use crate::backend::settings::Undo;
use crate::gate::session::request::Request;
use crate::gate::session::vars::SessionVars;
use crate::routing::model::is_system_schema;
use crate::routing::plan::InsertId;
use crate::sql::charset::Charset;
use crate::sql::quote;

/// A user variable as the client's character set spells it.
pub fn variable_sql(name: &str, charset: Charset) -> Vec<u8> {
    let quoted = format!("@{}", quote::name(name));
    charset.encode(&quoted).map_or_else(|| quoted.clone().into(), Into::into)
}

/// Whether MySQL must know the session's `LAST_INSERT_ID()` for this statement.
fn needs_insert_id(vars: &SessionVars, request: &Request<'_>) -> bool {
    let effects = &request.plan.scan.effects;
    effects.reads_insert_id || effects.opaque || request.insert_id(vars) == InsertId::Ask
}

impl ShardConn {
    /// Counts the statement, and says whether [`Self::sync`] must come before it.
    pub fn needs_sync(
        &mut self,
        vars: &SessionVars,
        request: &Request<'_>,
        autocommit: bool,
    ) -> bool {
        self.lease.count_statement(request.plan.is_plain && !self.pins.opaque)
            || self.lease.settings() != request.settings(vars)
            || self.lease.autocommit() != autocommit
            || self.lease.dirty_owner.is_some_and(|owner| owner != vars.token)
            || needs_insert_id(vars, request)
            || request.variables().next().is_some()
            || request.plan.reads_metadata
            || self.in_system_schema
    }

    /// Sends the settings that the connection lacks, and the variables that the statement names.
    pub async fn sync(
        &mut self,
        vars: &SessionVars,
        request: &Request<'_>,
        (autocommit, setup): (bool, Setup),
    ) -> Result<(), Failure> {
        let synced = self.send_state(vars, request, (autocommit, setup)).await;
        synced.map_err(|failure| failure.before_statement(&self.lease.label))
    }

    async fn send_state(
        &mut self,
        vars: &SessionVars,
        request: &Request<'_>,
        (autocommit, setup): (bool, Setup),
    ) -> Result<(), Failure> {
        let lease = &mut self.lease;
        if lease.dirty_owner.is_some_and(|owner| owner != vars.token) {
            lease.reset().await?;
        }
        lease.update_tracking().await?;
        let settings = request.settings(vars);
        let has_state = self.is_scratch || self.pins.keep_connection() || lease.in_transaction();
        let undo = if has_state { Undo::KeepingState } else { Undo::Exactly };
        if has_state && !settings.can_restore(lease.settings()) {
            lease.dirty_owner = Some(vars.token);
        }
        let setup = if has_state { Setup::InTurn } else { setup };
        lease.configure(settings, autocommit, (undo, setup)).await?;
        let system = (vars.target.database.as_deref())
            .filter(|name| request.plan.reads_metadata && is_system_schema(name));
        if system.is_some() || self.in_system_schema {
            // If the USE fails, the connection may be in either.
            self.in_system_schema = true;
            lease.execute(format!("USE {}", quote::name(system.unwrap_or(&self.keyspace)))).await?;
            self.in_system_schema = system.is_some();
        }
        let variables: Vec<_> = match request.plan.scan.effects.opaque {
            true => vars.user_variables().collect(),
            false => request
                .variables()
                .filter_map(|name| Some((name, vars.user_variable(name)?)))
                .collect(),
        };
        for (name, value) in variables {
            lease.dirty_owner = Some(vars.token);
            let variable = variable_sql(name, vars.dialect().charset);
            lease.execute([b"SET ", &*variable, b"=", value.sql().as_bytes()].concat()).await?;
        }
        if needs_insert_id(vars, request) {
            lease.execute(format!("SET last_insert_id={}", vars.insert_id)).await?;
        }
        Ok(())
    }
}
