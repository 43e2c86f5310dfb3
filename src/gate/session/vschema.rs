//! `ALTER VSCHEMA`.

use super::{ExecResult, Session};
use crate::catalog::{Keyspace, View};
use crate::gate::client::ResultEnd;
use crate::routing::planner::no_database;
use crate::schema::vschema;
use crate::sql::text::{ObjectName, Text};
use crate::sql::vschema::AlterVSchema;
use crate::wire::error::{Code, ServerError};

impl Session {
    pub(super) fn writable<'a>(
        &self,
        object: &ObjectName,
        view: &'a View,
    ) -> Result<&'a Keyspace, ServerError> {
        let name = object.database_or(self.target.database.as_deref()).ok_or_else(no_database)?;
        self.require_write_to(name)?;
        view.keyspaces
            .get(name)
            .ok_or_else(|| Code::UNKNOWN_DATABASE.with(format!("Unknown database '{name}'")))
    }

    pub(super) async fn alter_vschema(&mut self, text: &Text<'_>, view: &View) -> ExecResult {
        let AlterVSchema { object, change } = AlterVSchema::of(text)?;
        let keyspace = &self.writable(&object, view)?.name;
        // It looks at the table's rows, and must see this session's.
        self.commit().await?;
        let directory = self.gate.directory.clone();
        let warnings = vschema::alter(&directory, keyspace, &object.name, &change).await?;
        // A text key needs the weights of its collation.
        directory.refresh(keyspace).await.ok();
        let mut ending = ResultEnd::default();
        for warning in warnings {
            self.state.diagnostics.raise("Warning", &Code::GENERAL.with(warning));
            ending.ok.warnings = ending.ok.warnings.saturating_add(1);
        }
        Ok(ending)
    }
}
