//! The connection on which a gather keeps its temporary tables. It is part of no transaction of the
//! session's, and comes from a pool of its own. The tables stay for the next gather; their rows, and
//! all else of the session's, are gone before anyone else has it.

use std::sync::Arc;
use std::time::Duration;

use super::Executor;
use super::rows::{read_columns, read_row, row_format};
use super::temporary;
use crate::backend::connection::Prepared;
use crate::backend::connection::Setup;
use crate::backend::failure::Failure;
use crate::backend::pool::Lease;
use crate::backend::settings::Undo;
use crate::gate::client::ExecResult;
use crate::gate::conns::ConnId;
use crate::gate::exec::relay::RowWindow;
use crate::gate::session::request::{Membership, Request};
use crate::health::shard::Shard;
use crate::routing::gather::ScratchTable;
use crate::routing::table::Table;
use crate::sql::splice::Outbound;
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::command;
use crate::wire::ok::OkPacket;

/// The size of the statements that fill a copy, and of those that write rows back.
pub const BATCH_BYTES: usize = 256 << 10;
/// MySQL frees the disk space of a session's temporary tables only when it ends.
const MAX_KEPT_BYTES: u64 = 8 << 20;
/// How many tables a connection keeps between gathers.
const MAX_KEPT_TABLES: usize = 64;
const CLEARING_LIMIT: Duration = Duration::from_secs(30);

/// Under these the gate's own SQL means what it says, whatever the session has set.
const OWN_SETTINGS: [(&str, &str); 7] = [
    ("sql_mode", "ALLOW_INVALID_DATES"),
    ("character_set_client", "utf8mb4"),
    ("character_set_results", "utf8mb4"),
    ("collation_connection", "utf8mb4_0900_ai_ci"),
    ("sql_select_limit", "18446744073709551615"),
    ("sql_safe_updates", "OFF"),
    ("max_execution_time", "0"),
];

pub struct Scratch {
    id: ConnId,
    /// The names of the tables in use, and of those among them that are still to be made, with their
    /// definitions.
    tables: Vec<String>,
    wanted: Vec<(String, Arc<str>)>,
    /// INSERTs that wait to travel with the next request, each with the warnings that it may earn.
    unsent: Vec<(Vec<u8>, usize)>,
    stage: Stage,
    /// How much has been stored on it.
    pub stored_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Untouched,
    /// Its rows are few, and are stored in a transaction, whose rollback empties the tables.
    InTransaction,
    /// Its rows are committed, and go with their tables.
    Committing,
}

impl Scratch {
    /// Has it keep this table from now on.
    pub fn add_table(&mut self, table: &ScratchTable) {
        self.tables.push(table.name.clone());
        self.wanted.push((table.name.clone(), table.definition().clone()));
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.iter().map(|(sql, _)| sql.len()).sum()
    }

    /// For a statement whose work must not be rolled back, or may be large.
    pub fn commit_each_statement(&mut self) {
        self.stage = Stage::Committing;
    }
}

/// Empties a gather's tables and gives its connection back. The client need not wait for this.
async fn clear(mut lease: Lease, scratch: Scratch) -> Result<(), Failure> {
    let is_small = scratch.stored_bytes <= BATCH_BYTES as u64;
    if lease.dirty_owner.is_some() {
        lease.reset().await?;
    } else if scratch.stage == Stage::InTransaction && is_small {
        lease.execute("ROLLBACK AND NO CHAIN NO RELEASE").await?;
    } else if scratch.stage != Stage::Untouched {
        lease.execute("COMMIT AND NO CHAIN NO RELEASE").await?;
        drop_tables(&mut lease, &scratch.tables).await?;
    }
    let surplus = lease.scratch_tables.len().saturating_sub(MAX_KEPT_TABLES);
    let oldest: Vec<String> =
        lease.scratch_tables[..surplus].iter().map(|(name, _)| name.clone()).collect();
    drop_tables(&mut lease, &oldest).await?;
    lease.release();
    Ok(())
}

async fn drop_tables(lease: &mut Lease, names: &[String]) -> Result<(), Failure> {
    if !names.is_empty() {
        lease.scratch_tables.retain(|(name, _)| !names.contains(name));
        lease.close_kept_statements();
        lease.execute(format!("DROP TEMPORARY TABLE IF EXISTS {}", names.join(","))).await?;
    }
    Ok(())
}

impl Executor<'_> {
    /// Lends `work` a connection on the tablet where a statement without tables would run.
    pub async fn with_scratch<T>(
        &mut self,
        request: &Request<'_>,
        work: impl AsyncFnOnce(&mut Self, &mut Scratch) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let beside = self.any_connection(request).await?;
        self.with_scratch_beside(request, beside, work).await
    }

    /// The same on the tablet of this connection.
    pub(super) async fn with_scratch_beside<T>(
        &mut self,
        request: &Request<'_>,
        beside: ConnId,
        work: impl AsyncFnOnce(&mut Self, &mut Scratch) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let id = self.lease_scratch(request, beside, false).await?;
        let (tables, wanted, unsent) = Default::default();
        let mut scratch =
            Scratch { id, tables, wanted, unsent, stage: Stage::Untouched, stored_bytes: 0 };
        let outcome = work(self, &mut scratch).await;
        if let Some(lease) =
            self.conns.take_scratch(scratch.id).filter(|_| scratch.stored_bytes <= MAX_KEPT_BYTES)
        {
            // A connection that cannot be cleared is closed, and the next gather opens another.
            tokio::spawn(tokio::time::timeout(CLEARING_LIMIT, clear(lease, scratch)));
        }
        outcome
    }

    async fn lease_scratch(
        &mut self,
        request: &Request<'_>,
        beside: ConnId,
        keeps_it: bool,
    ) -> Result<ConnId, Failure> {
        let request = &self.on_scratch(request);
        let keeps = |id| self.txn.contains(id) || (keeps_it && id == beside);
        let session = (self.caller, &mut *self.client);
        self.conns
            .lease_scratch(session, (request, request.settings(self.vars)), beside, keeps)
            .await
    }

    /// Moves to a tablet of this shard, unless rows have been sent or that would mean a wait. The
    /// session then holds a connection there too, so that a failover or a cutover waits for it.
    pub async fn move_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
        shard: &Arc<Shard>,
    ) -> Result<bool, Failure> {
        if scratch.stage != Stage::Untouched {
            return Ok(false);
        }
        let beside = self.connect(&request.with_membership(Membership::Outside), shard).await?;
        let pool = self.conns.get(beside)?.lease.pool().scratch();
        if Arc::ptr_eq(&pool, self.conns.get(scratch.id)?.lease.pool()) {
            return Ok(true);
        } else if !pool.has_room(self.conns.claim(self.caller)) {
            return Ok(false);
        }
        let id = self.lease_scratch(request, beside, true).await?;
        if let Some(lease) = self.conns.take_scratch(std::mem::replace(&mut scratch.id, id)) {
            lease.release();
        }
        Ok(true)
    }

    /// The request as it runs there. A table could not be made in a read-only transaction.
    fn on_scratch<'r>(&self, request: &Request<'r>) -> Request<'r> {
        let mut request = request.with_membership(Membership::Autocommits);
        request.unset(self.vars, "transaction_read_only");
        request
    }

    /// The connection, ready for pieces of the client's statement. It must be left with no new table.
    pub async fn lend_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &Scratch,
    ) -> Result<ConnId, Failure> {
        self.make_ready(&self.on_scratch(request), scratch.id, Setup::InTurn)
            .await
            .map(|()| scratch.id)
    }

    /// The connection, ready for the gate's own SQL.
    async fn scratch_for_gate(
        &mut self,
        request: &Request<'_>,
        scratch: &Scratch,
    ) -> Result<&mut Lease, Failure> {
        let own = OWN_SETTINGS.map(|(name, value)| (name, Some(value)));
        let settings = self.on_scratch(request).settings(self.vars).with(own);
        let token = self.vars.token;
        let lease = self.lease(scratch.id)?;
        if !settings.can_restore(lease.settings()) {
            lease.dirty_owner = Some(token);
        }
        lease.configure(&settings, true, (Undo::KeepingState, Setup::InTurn)).await?;
        Ok(lease)
    }

    async fn make_tables(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), Failure> {
        for table in std::mem::take(&mut scratch.wanted) {
            let (name, definition) = &table;
            let kept = &self.lease(scratch.id)?.scratch_tables;
            let place = kept.iter().position(|(own, _)| own == name);
            if let Some(place) = place.filter(|&place| kept[place] == table) {
                self.lease(scratch.id)?.scratch_tables[place..].rotate_left(1);
                continue;
            }
            let mut request = request.clone();
            if definition.contains("timestamp") {
                // Else MySQL gives such a column a default of its own. No transaction may change this.
                request.fix(self.vars, "explicit_defaults_for_timestamp", "ON");
                if scratch.stage == Stage::InTransaction {
                    self.lease(scratch.id)?.execute("COMMIT AND NO CHAIN NO RELEASE").await?;
                    scratch.commit_each_statement();
                }
            }
            let lease = self.scratch_for_gate(&request, scratch).await?;
            if place.is_some() {
                drop_tables(lease, std::slice::from_ref(name)).await?;
            }
            lease.execute(format!("CREATE TEMPORARY TABLE {name} {definition}")).await?;
            lease.scratch_tables.push(table);
        }
        Ok(())
    }

    /// Makes the tables, and queues the rows for the next request, which is under the session's settings.
    async fn queue_rows(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), Failure> {
        self.make_tables(request, scratch).await?;
        self.make_ready(&self.on_scratch(request), scratch.id, Setup::InTurn).await?;
        let (effects, insert_id) = (&request.plan.scan.effects, self.vars.insert_id);
        let lease = self.lease(scratch.id)?;
        if scratch.stage == Stage::Untouched {
            scratch.stage = Stage::InTransaction;
            lease.queue(b"BEGIN", 0);
        }
        for (sql, warnings) in scratch.unsent.drain(..) {
            lease.queue(&sql, warnings);
        }
        if effects.reads_insert_id || effects.sets_insert_id {
            // Some copies number their rows.
            lease.queue(format!("DO LAST_INSERT_ID({insert_id})").as_bytes(), 0);
        }
        Ok(())
    }

    /// Stores rows by an INSERT, which waits until there are enough to send.
    pub async fn store_on_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
        (sql, allowed_warnings): (Vec<u8>, usize),
    ) -> Result<(), Failure> {
        scratch.stored_bytes += sql.len() as u64;
        scratch.unsent.push((sql, allowed_warnings));
        if scratch.unsent_bytes() < BATCH_BYTES {
            return Ok(());
        }
        self.check_not_killed()?;
        if scratch.stage == Stage::Untouched {
            scratch.commit_each_statement();
        }
        self.queue_rows(request, scratch).await?;
        self.lease(scratch.id)?.send_queued().await
    }

    /// Has MySQL count its tables' rows and values. It does so when it opens a table, and a temporary
    /// one stays open, so it would choose an order of joins as if all were empty.
    pub async fn analyze_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), Failure> {
        if scratch.stage == Stage::Untouched {
            scratch.commit_each_statement();
        }
        self.queue_rows(request, scratch).await?;
        // It ends any transaction.
        scratch.commit_each_statement();
        let sql = format!("ANALYZE NO_WRITE_TO_BINLOG TABLE {}", scratch.tables.join(", "));
        self.lease(scratch.id)?.query(sql).await.map(drop)
    }

    /// Runs a statement of the gate's own there.
    pub async fn execute_on_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
        sql: impl AsRef<[u8]>,
    ) -> Result<OkPacket, Failure> {
        self.queue_rows(request, scratch).await?;
        self.scratch_for_gate(request, scratch).await?.execute(sql).await
    }

    /// Starts a query of the gate's own there, whose rows [`Self::next_scratch_row`] gives.
    pub async fn query_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &Scratch,
        sql: &[u8],
    ) -> Result<RowFormat, Failure> {
        let lease = self.scratch_for_gate(request, scratch).await?;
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

    /// The columns of the table `name`, which a piece of the client's statement makes for the purpose.
    pub async fn probe_on_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
        (name, create): (&str, &Outbound<'_>),
    ) -> Result<Table, Failure> {
        self.queue_rows(request, scratch).await?;
        self.run_piece(request, scratch.id, create).await?;
        self.make_ready(
            &self.for_description(&self.on_scratch(request)),
            scratch.id,
            Setup::InTurn,
        )
        .await?;
        let lease = self.lease(scratch.id)?;
        let described = async {
            let table = temporary::describe(lease, request.text, name.as_bytes()).await?;
            drop_tables(lease, &[name.into()]).await.map(|()| table)
        };
        described.await.inspect_err(|_| lease.set_broken())
    }

    /// Prepares the client's statement there, for its columns.
    pub async fn describe_on_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
        statement: &Outbound<'_>,
    ) -> Result<Prepared, Failure> {
        self.queue_rows(request, scratch).await?;
        let lease = self.lease(scratch.id)?;
        let prepared = lease.prepare(&statement.sql).await?;
        lease.close_statement(prepared.head.id);
        Ok(prepared)
    }

    /// Runs the client's statement there, with the request's settings and the session's variables.
    pub async fn run_on_scratch(
        &mut self,
        request: &Request<'_>,
        scratch: &mut Scratch,
        statement: &Outbound<'_>,
        mut rows: RowWindow,
    ) -> ExecResult {
        self.queue_rows(request, scratch).await?;
        let request = &self.on_scratch(request);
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
