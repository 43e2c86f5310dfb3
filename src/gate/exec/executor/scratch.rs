//! The connection on which a gather keeps its temporary tables. It is part of no transaction, comes
//! from a pool of its own, and is reset or closed before anyone else has it.

use super::Executor;
use super::streams::{read_columns, read_row, row_format};
use crate::backend::connection::Prepared;
use crate::backend::failure::Failure;
use crate::backend::pool::Lease;
use crate::backend::settings::{Settings, Undo};
use crate::gate::client::ExecResult;
use crate::gate::conns::ConnId;
use crate::gate::exec::relay::RowWindow;
use crate::gate::session::request::{Membership, Request};
use crate::routing::plan::{InsertId, Plan};
use crate::sql::splice::Outbound;
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::command;
use crate::wire::ok::OkPacket;

/// MySQL frees the disk space of a session's temporary tables only when it ends.
const MAX_KEPT_BYTES: u64 = 8 << 20;

pub struct Scratch {
    id: ConnId,
    /// How much has been stored on it.
    pub stored_bytes: u64,
}

/// Under these, every value that a table can hold is stored as it comes.
fn own_settings() -> Settings {
    let settings = [
        ("sql_mode", "ALLOW_INVALID_DATES"),
        ("explicit_defaults_for_timestamp", "ON"),
        ("character_set_client", "utf8mb4"),
        ("character_set_results", "utf8mb4"),
        ("collation_connection", "utf8mb4_0900_ai_ci"),
    ];
    Settings::default().with(settings.map(|(name, value)| (name, Some(value))))
}

impl Executor<'_> {
    /// Lends `work` a connection on the tablet where a statement without tables would run.
    pub async fn with_scratch<T>(
        &mut self,
        request: &Request<'_>,
        work: impl AsyncFnOnce(&mut Self, &mut Scratch) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let beside = self.any_connection(request).await?;
        let in_transaction = |id| self.txn.contains(id);
        let session = (self.caller, &mut *self.client);
        let id = self.conns.lease_scratch(session, request, beside, in_transaction).await?;
        let mut scratch = Scratch { id, stored_bytes: 0 };
        let outcome = work(self, &mut scratch).await;
        if scratch.stored_bytes <= MAX_KEPT_BYTES {
            self.conns.reset_and_release(id).await;
        }
        self.conns.close(id);
        outcome
    }

    /// The connection, ready for the gate's own SQL.
    async fn scratch_for_gate(&mut self, scratch: &Scratch) -> Result<&mut Lease, Failure> {
        let lease = self.lease(scratch.id)?;
        lease.configure(&own_settings(), true, Undo::KeepingState).await?;
        Ok(lease)
    }

    /// Runs a statement of the gate's own there.
    pub async fn execute_on_scratch(
        &mut self,
        scratch: &Scratch,
        sql: impl AsRef<[u8]>,
    ) -> Result<OkPacket, Failure> {
        self.scratch_for_gate(scratch).await?.execute(sql).await
    }

    /// Starts a query of the gate's own there, whose rows [`Self::next_scratch_row`] gives.
    pub async fn query_scratch(
        &mut self,
        scratch: &Scratch,
        sql: &[u8],
    ) -> Result<RowFormat, Failure> {
        let lease = self.scratch_for_gate(scratch).await?;
        lease.link.out.command(command::QUERY, sql);
        lease.send().await?;
        Ok(row_format(&read_columns(lease).await?, false)?)
    }

    /// False at the end of the rows.
    pub async fn next_scratch_row(
        &mut self,
        scratch: &Scratch,
        format: &RowFormat,
        row: &mut Cells,
    ) -> Result<bool, Failure> {
        Ok(read_row(self.lease(scratch.id)?, format, row).await?.is_none())
    }

    /// Prepares the client's statement there, for its columns.
    pub async fn describe_on_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &Scratch,
        statement: &Outbound<'_>,
    ) -> Result<Prepared, Failure> {
        let lease = &mut self.conns.get_mut(scratch.id)?.lease;
        lease.configure(request.settings(self.vars), true, Undo::KeepingState).await?;
        lease.prepare(&statement.sql).await
    }

    /// Runs the client's statement there, with the request's settings and the session's variables.
    pub async fn run_on_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &Scratch,
        statement: &Outbound<'_>,
        mut rows: RowWindow,
    ) -> ExecResult {
        // It changes nothing but copies.
        let plan =
            &Plan { reads_only: true, insert_id: InsertId::Unchanged, ..request.plan.clone() };
        let request = &Request { plan, ..request.with_membership(Membership::Autocommits) };
        self.make_ready(request, scratch.id).await?;
        let in_flight = self.send(request, scratch.id, statement, false).await?;
        let end = self.receive(request, in_flight, &mut rows).await?;
        let lease = self.lease(scratch.id)?;
        match lease.is_broken() {
            // What the statement has left there could not be read back.
            true => Err(lease.unanswered("it had the gathered rows")),
            false => Ok(end),
        }
    }
}
