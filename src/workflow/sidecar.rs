//! The tables that a workflow keeps on each of its shards: in the database `_shardgate`, and in its standby.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::WorkflowContext;
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::sql::quote;
use crate::vstream::journal::Journal;
use crate::vstream::position::Position;
use crate::vstream::source::{Source, explain};

const FORMAT: u32 = 1;
const JOURNAL: &str = "CREATE TABLE IF NOT EXISTS _shardgate.journal (keyspace VARBINARY(64), id BIGINT UNSIGNED, \
    journal JSON NOT NULL, PRIMARY KEY (keyspace, id)) ENGINE = InnoDB";
/// Those of a flow's target.
const TABLES: [(&str, &str); 2] = [
    (
        "checkpoint",
        "source VARBINARY(65) PRIMARY KEY, flow VARBINARY(64) NOT NULL, writer BIGINT UNSIGNED NOT NULL, state LONGBLOB NOT NULL",
    ),
    ("deferred", "name VARBINARY(192) PRIMARY KEY, clauses LONGBLOB NOT NULL"),
];

/// How much of one source a target has. It commits together with the rows.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    format: u32,
    /// Rises with each commit. It orders the checkpoints of a copy.
    pub sequence: u64,
    pub position: Position,
    pub copying: bool,
    /// Of the source's rows, to whichever target they went.
    pub rows: u64,
    pub estimated_rows: u64,
}

fn literal(text: impl AsRef<[u8]>) -> String {
    quote::bytes("binary", text.as_ref())
}

impl Checkpoint {
    pub fn copy(position: Position, estimated_rows: u64) -> Self {
        Self { format: FORMAT, position, copying: true, estimated_rows, ..Self::default() }
    }

    pub fn after(gtids: GtidSet) -> Self {
        Self {
            format: FORMAT,
            position: Position { gtids, ..Position::default() },
            ..Self::default()
        }
    }

    pub fn has(&self, position: &GtidSet) -> bool {
        !self.copying && self.position.gtids.contains(position)
    }
}

pub async fn create(server: &mut Source, context: &WorkflowContext) -> Result<()> {
    server.query("CREATE DATABASE IF NOT EXISTS _shardgate").await?;
    server.query(JOURNAL).await?;
    for (name, columns) in TABLES {
        server
            .query(format!(
                "CREATE TABLE IF NOT EXISTS {} ({columns}) ENGINE = InnoDB",
                context.sidecar(name)
            ))
            .await?;
    }
    Ok(())
}

/// Returns false if it is there already. Probes look for the `key` that is a keyspace's name.
pub async fn add_to_journal(server: &mut Source, key: &str, journal: &Journal) -> Result<bool> {
    let json = quote::bytes("utf8mb4", &serde_json::to_vec(journal)?);
    let (keyspace, id) = (literal(key), journal.id);
    let sql = format!("INSERT IGNORE INTO _shardgate.journal VALUES ({keyspace}, {id}, {json})");
    Ok(server.connection.execute(sql).await.map_err(explain)?.affected_rows > 0)
}

/// Makes these a shard's only checkpoints. With a journal it happens once at most, so that a flow
/// never goes back to its start.
pub async fn begin_flow(
    server: &mut Source,
    (context, flow): (&WorkflowContext, &str),
    checkpoints: &[(ShardName, Checkpoint)],
    journal: Option<(&str, &Journal)>,
) -> Result<()> {
    let table = context.sidecar("checkpoint");
    server.query("BEGIN").await?;
    if let Some((key, journal)) = journal
        && !add_to_journal(server, key, journal).await?
    {
        return server.query("ROLLBACK").await.map(drop);
    }
    server.query(format!("DELETE FROM {table}")).await?;
    for (source, checkpoint) in checkpoints {
        let values = [
            literal(source.to_string()),
            literal(flow),
            "0".into(),
            literal(serde_json::to_vec(checkpoint)?),
        ];
        server.query(format!("INSERT INTO {table} VALUES ({})", values.join(","))).await?;
    }
    server.query("COMMIT").await.map(drop)
}

/// The row of one source on a target.
pub struct Entry {
    table: String,
    condition: String,
    writer: u64,
}

impl Entry {
    pub fn new(context: &WorkflowContext, flow: &str, source: &ShardName) -> Self {
        let condition =
            format!("source = {} AND flow = {}", literal(source.to_string()), literal(flow));
        Self { table: context.sidecar("checkpoint"), condition, writer: rand::random() }
    }

    pub async fn read(&self, server: &mut Source) -> Result<Checkpoint> {
        let sql = format!("SELECT state FROM {} WHERE {}", self.table, self.condition);
        let missing = format!("{} lacks the workflow's checkpoint", server.pool.alias);
        let [state] = server.texts(sql).await?.pop().context(missing)?;
        crate::document::versioned(state.as_bytes(), FORMAT, "it is damaged")
            .map_err(|why| anyhow::anyhow!("the workflow's checkpoint: {why}"))
    }

    /// After this, no earlier writer's commit succeeds.
    pub async fn claim(&self, server: &mut Source) -> Result<Checkpoint> {
        let Self { table, condition, writer } = self;
        server.query(format!("UPDATE {table} SET writer = {writer} WHERE {condition}")).await?;
        self.read(server).await
    }

    /// Ends the transaction that is open.
    pub async fn commit(&mut self, server: &mut Source, checkpoint: &Checkpoint) -> Result<()> {
        // A new number makes the row change even if its state does not.
        let (next, state) = (self.writer.wrapping_add(1), literal(serde_json::to_vec(checkpoint)?));
        let sql = format!(
            "UPDATE {} SET state = {state}, writer = {next} WHERE {} AND writer = {}",
            self.table, self.condition, self.writer
        );
        let changed = server.connection.execute(sql).await.map_err(explain)?.affected_rows;
        ensure!(changed == 1, "another controller has taken the workflow over");
        self.writer = next;
        server.query("COMMIT").await.map(drop)
    }
}
