//! The gate's own connection for reading a tablet's rows and binlog exactly.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::Engine;
use crate::backend::access::Identity;
use crate::backend::admin::error_code;
use crate::backend::connection::Connection;
use crate::backend::failure::{Failure, Progress};
use crate::backend::pool::Pool;
use crate::binlog::{self, AtEnd, ChunkRows, Definition, Row, SESSION_SETTINGS};
use crate::gtid::GtidSet;
use crate::sql::quote;
use crate::wire::error::{Code, ServerError};
use crate::wire::reply::{Part, Scanner};
use crate::wire::rows::{Column, Rows};
use crate::wire::statement::write_execute;

/// MySQL's own limit on a row.
const MAX_ROW_BYTES: usize = 1 << 30;
/// A chunk stops at twice this, and the next is sized to come near it.
const CHUNK_BYTES: usize = 4 << 20;
const GROUP_BYTES: usize = 1 << 20;

/// Whether a statement failed only because others held locks, so that it may be tried again.
pub fn is_lock_conflict(error: &anyhow::Error) -> bool {
    error_code(error)
        .is_some_and(|code| [Code::LOCK_WAIT_TIMEOUT.0, Code::DEADLOCK.0].contains(&code))
}

/// MySQL's own errors keep their type, so that callers can tell them from a lost connection.
pub fn explain(failure: Failure) -> anyhow::Error {
    match failure.progress {
        Progress::Rejected => failure.error.into(),
        _ => anyhow!("{}", failure.error),
    }
}

pub fn text_of(cell: &Option<Vec<u8>>) -> String {
    String::from_utf8_lossy(cell.as_deref().unwrap_or_default()).into()
}

pub struct Source {
    pub pool: Arc<Pool>,
    pub connection: Connection,
    /// How many rows the next chunk asks for.
    limit: u64,
}

pub struct Chunk {
    pub rows: Vec<Row>,
    pub is_last: bool,
}

impl Source {
    pub async fn connect(engine: &Engine, pool: &Arc<Pool>) -> Result<Self> {
        let credentials = engine.directory.monitor.backend.admin.clone();
        let identity =
            Arc::new(Identity { credentials, database: String::new(), found_rows: false });
        let connection = pool.connect(&identity).await.map_err(explain)?;
        let mut source = Self { pool: pool.clone(), connection, limit: 0 };
        source.query(SESSION_SETTINGS).await?;
        let settings = "SET autocommit = ON, transaction_isolation = 'READ-COMMITTED', lock_wait_timeout = 10, \
            wait_timeout = 604800, max_execution_time = 0, sql_select_limit = DEFAULT";
        source.query(settings).await?;
        Ok(source)
    }

    pub async fn query(&mut self, sql: impl AsRef<[u8]>) -> Result<Rows> {
        Ok(self.connection.query(sql).await.map_err(explain)?.0)
    }

    /// Each row as text.
    pub async fn texts<const N: usize>(
        &mut self,
        sql: impl AsRef<[u8]>,
    ) -> Result<Vec<[String; N]>> {
        let row = |row: &Vec<_>| {
            std::array::from_fn(|column| row.get(column).map(text_of).unwrap_or_default())
        };
        Ok(self.query(sql).await?.rows.iter().map(row).collect())
    }

    pub async fn row<const N: usize>(&mut self, sql: impl AsRef<[u8]>) -> Result<[String; N]> {
        self.texts(sql).await?.pop().context("the server's answer has no row")
    }

    /// Waits briefly for these transactions, and returns all that the tablet has then.
    pub async fn executed_after(&mut self, position: &GtidSet, limit: Duration) -> Result<GtidSet> {
        if !position.is_empty() {
            self.query(format!(
                "DO WAIT_FOR_EXECUTED_GTID_SET('{position}', {})",
                limit.as_secs_f32()
            ))
            .await?;
        }
        let [executed] = self.row("SELECT @@global.gtid_executed").await?;
        Ok(executed.parse()?)
    }

    /// A set that has every transaction which an earlier read can have seen. MySQL shows a commit
    /// a moment before it lists it, so those under way are waited for.
    pub async fn visible(&mut self) -> Result<GtidSet> {
        let [owned] = self.row("SELECT @@global.gtid_owned").await?;
        let without_threads = owned
            .split('#')
            .map(|piece| piece.trim_start_matches(|char: char| char.is_ascii_digit()));
        let first = owned.split('#').next().unwrap_or_default();
        let owned: String = std::iter::once(first).chain(without_threads.skip(1)).collect();
        self.executed_after(&owned.parse().unwrap_or_default(), Duration::from_secs(1)).await
    }

    /// Returns the snapshot's position, which is exact for the tables on which nothing is committing.
    pub async fn snapshot(&mut self) -> Result<GtidSet> {
        self.query("SET transaction_isolation = 'REPEATABLE-READ'").await?;
        self.query("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await?;
        self.executed_after(&GtidSet::default(), Duration::ZERO).await
    }

    /// Takes one while nothing can commit on these tables. `None` if they are too busy for this attempt.
    pub async fn exact_snapshot(
        &mut self,
        engine: &Engine,
        (database, tables): (&str, &[&str]),
        attempt: usize,
    ) -> Result<Option<GtidSet>> {
        let mut locker = Self::connect(engine, &self.pool).await?;
        // If this gate freezes, MySQL ends the connection, and the lock with it.
        locker.query("SET lock_wait_timeout = 1, wait_timeout = 5").await?;
        let [is_closed] = locker.row("SELECT @@super_read_only").await?;
        // A read lock lets writers go first, so on a busy table it may never get its turn.
        let mode = if attempt < 2 || is_closed == "1" { "READ" } else { "WRITE" };
        let locks = tables.iter().map(|table| format!("{} {mode}", quote::table(database, table)));
        match locker.query(format!("LOCK TABLES {}", Vec::from_iter(locks).join(", "))).await {
            Ok(_) => {
                let position = self.snapshot().await?;
                // It fails if the lock has not lasted.
                locker.query("UNLOCK TABLES").await.map(|_| Some(position))
            }
            Err(error) if is_lock_conflict(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn tables(&mut self, database: &str) -> Result<Vec<String>> {
        self.names(database, "BASE TABLE").await
    }

    pub async fn views(&mut self, database: &str) -> Result<Vec<String>> {
        self.names(database, "VIEW").await
    }

    async fn names(&mut self, database: &str, table_type: &str) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT table_name FROM information_schema.tables WHERE table_schema = {} AND table_type = '{table_type}'",
            quote::text(database)
        );
        let mut names: Vec<String> =
            self.texts(sql).await?.into_iter().map(|[name]| name).collect();
        names.sort();
        Ok(names)
    }

    /// The tables that a foreign key's cascade changes without a word in the binlog.
    pub async fn cascading(&mut self, database: &str) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT DISTINCT table_name FROM information_schema.referential_constraints WHERE constraint_schema = {} \
             AND (update_rule IN ('CASCADE', 'SET NULL') OR delete_rule IN ('CASCADE', 'SET NULL'))",
            quote::text(database)
        );
        Ok(self.texts(sql).await?.into_iter().map(|[name]| name).collect())
    }

    pub async fn definition(&mut self, database: &str, table: &str) -> Result<Definition> {
        Ok(self.any_definition(database, table).await?.require_key()?)
    }

    /// The table may lack a key.
    pub async fn any_definition(&mut self, database: &str, table: &str) -> Result<Definition> {
        let [columns, keys] = Definition::queries(database, table);
        let (columns, keys) = (self.query(columns).await?, self.query(keys).await?);
        Ok(Definition::parse_any(database, table, &columns.rows, &keys.rows)?)
    }

    /// The next rows in the order of the key, within a bound on their size.
    pub async fn chunk(&mut self, definition: &Definition, after: Option<&Row>) -> Result<Chunk> {
        let limit = if after.is_some() { self.limit.max(1) } else { 100 };
        let (mut rows, mut bytes, mut sent) = (Vec::new(), 0, 0);
        self.start_rows(&definition.chunk_query(after, limit)?).await?;
        let decoder = self.columns(definition).await?;
        let mut packet = Vec::new();
        while self.next_row(&mut packet).await? {
            sent += 1;
            if bytes < 2 * CHUNK_BYTES {
                let row = decoder.decode(&packet)?;
                bytes += row.size();
                rows.push(row);
            }
        }
        self.limit = ((rows.len() * CHUNK_BYTES / bytes.max(1)) as u64).clamp(1, limit * 16);
        Ok(Chunk { is_last: sent < limit && rows.len() as u64 == sent, rows })
    }

    /// The next rows of a query that has been started, within a bound on their size.
    pub async fn next_rows(&mut self, decoder: &ChunkRows) -> Result<Chunk> {
        let (mut rows, mut bytes, mut packet) = (Vec::new(), 0, Vec::new());
        while bytes < GROUP_BYTES {
            if !self.next_row(&mut packet).await? {
                return Ok(Chunk { rows, is_last: true });
            }
            rows.push(decoder.decode(&packet)?);
            bytes += rows.last().map_or(0, Row::size);
        }
        Ok(Chunk { rows, is_last: false })
    }

    /// Hands over each row of a query of all the columns.
    pub async fn scan(
        &mut self,
        definition: &Definition,
        sql: &str,
        mut take: impl FnMut(Row),
    ) -> Result<()> {
        self.start_rows(sql).await?;
        let (decoder, mut packet) = (self.columns(definition).await?, Vec::new());
        while self.next_row(&mut packet).await? {
            take(decoder.decode(&packet)?);
        }
        Ok(())
    }

    /// For such a query that finds few rows.
    pub async fn all_rows(&mut self, definition: &Definition, sql: &str) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        self.scan(definition, sql, |row| rows.push(row)).await.map(|()| rows)
    }

    /// For one that finds one row at most.
    pub async fn one_row(&mut self, definition: &Definition, sql: &str) -> Result<Option<Row>> {
        Ok(self.all_rows(definition, sql).await?.pop())
    }

    /// Whether this primary has exactly this row. The lock waits for a commit that is in the binlog
    /// already and cannot be seen yet, as while it awaits an acknowledgement.
    pub async fn has_now(&mut self, definition: &Definition, row: &Row) -> Result<bool> {
        let at_key = definition.at_key(&definition.key.of(row))?;
        let sql = format!("{} WHERE {at_key} FOR SHARE", definition.select_all());
        Ok(self.one_row(definition, &sql).await?.as_ref() == Some(row))
    }

    /// Runs a query through the binary protocol. [`Self::columns`] and [`Self::next_row`] read its answer.
    pub async fn start_rows(&mut self, sql: &str) -> Result<()> {
        let id = self.connection.prepare(sql.as_bytes()).await.map_err(explain)?.head.id;
        write_execute(id, 0, &[], &mut self.connection.link.out);
        self.connection.close_statement(id);
        self.connection.send().await.map_err(explain)
    }

    /// Asks for the transactions that `position` lacks. Each event comes as a row would.
    pub async fn start_dump(
        &mut self,
        position: &GtidSet,
        at_end: AtEnd,
        heartbeat: Duration,
    ) -> Result<()> {
        self.query(binlog::dump_settings(heartbeat)).await?;
        // The upper half of the ids, where servers' own are rare.
        let server_id = NonZeroU32::MIN.saturating_add(rand::random::<u32>() | 1 << 31);
        let request = binlog::dump_request(position, server_id, at_end);
        self.connection.link.out.command(binlog::DUMP_COMMAND, &request);
        self.connection.send().await.map_err(explain)
    }

    pub async fn columns(&mut self, definition: &Definition) -> Result<ChunkRows> {
        let columns = self.result_columns().await?;
        Ok(ChunkRows::new(definition.table.clone(), &columns)?)
    }

    /// Takes the place of [`Self::columns`] for rows that will not be decoded.
    pub async fn result_columns(&mut self) -> Result<Vec<Column>> {
        let (mut scanner, mut columns) = (Scanner::Start, Vec::new());
        while scanner != Scanner::Rows {
            let packet = self.connection.packet().await.map_err(explain)?;
            match scanner.next(&packet)? {
                Part::ColumnCount => {}
                Part::Column => columns.push(Column::parse(&packet)?),
                _ => return Err(binlog::Error::Malformed.into()),
            }
        }
        Ok(columns)
    }

    pub async fn next_row(&mut self, packet: &mut Vec<u8>) -> Result<bool> {
        self.connection.link.packet(packet, MAX_ROW_BYTES).await.context("connection lost")?;
        match packet.first() {
            Some(0) => Ok(true),
            Some(0xfe) => Ok(false),
            _ => Err(ServerError::parse(packet)?.into()),
        }
    }

    /// Ends a session, unless it has ended.
    pub async fn kill(&mut self, id: impl std::fmt::Display) -> Result<()> {
        match self.query(format!("KILL {id}")).await {
            Err(error) if error_code(&error) != Some(Code::NO_SUCH_THREAD.0) => Err(error),
            _ => Ok(()),
        }
    }
}
