//! Every workflow's work on rows: the [`schema`] for the targets, the [`replicator_set`] of rows and changes into
//! them, and the [`diff`]. The controller decides when each runs, and moves the [`traffic`]. What is
//! particular to a workflow on some [`tables`] is where they are kept, and how they are fenced.

mod batch;
mod column_map;
pub mod diff;
mod indexes;
pub mod inventory;
pub mod layout;
pub mod objects;
pub mod other_databases;
pub mod programs;
pub mod progress;
mod replicator;
pub mod replicator_set;
mod router;
pub mod schema;
pub mod sidecar;
mod statements;
pub mod stop;
pub mod tables;
pub mod tally;
pub mod traffic;
mod writer;

use std::sync::Arc;

use anyhow::Result;

use crate::health::shard::Shard;
use crate::routing::range::ShardName;
use crate::sql::quote;
use crate::topology::names::TabletType;
use crate::topology::{ShardId, Topology};
use crate::vstream::Engine;
use crate::vstream::journal::SIDECAR;
use crate::vstream::picker::TabletPicker;
use crate::vstream::ranking::Preference;
use crate::vstream::source::Source;

/// Where a flow reads: it spares the primary when it can.
pub const SOURCE_TYPES: [TabletType; 3] =
    [TabletType::Replica, TabletType::Rdonly, TabletType::Primary];

/// One keyspace's servers, as one controller reaches them.
#[derive(Clone)]
pub struct WorkflowContext {
    pub engine: Arc<Engine>,
    pub term: Arc<Topology>,
    pub keyspace: String,
    /// Where its tables are: the keyspace's own, or a workflow's standby.
    pub database: String,
}

impl WorkflowContext {
    pub fn new(engine: Arc<Engine>, term: Arc<Topology>, keyspace: &str) -> Self {
        Self { engine, term, keyspace: keyspace.into(), database: keyspace.into() }
    }

    pub fn of_keyspace(&self, keyspace: &str) -> Self {
        Self::new(self.engine.clone(), self.term.clone(), keyspace)
    }

    pub fn in_database(&self, database: String) -> Self {
        Self { database, ..self.clone() }
    }

    /// One of the tables in which a flow into it keeps its state. A standby has its own.
    fn sidecar(&self, table: &str) -> String {
        match self.database == self.keyspace {
            true => format!("{SIDECAR}.{table}"),
            false => quote::table(&self.database, &format!("{SIDECAR}_{table}")),
        }
    }

    /// The job of writing one source's rows to it.
    fn applying(&self, source: &ShardName) -> String {
        match self.database == self.keyspace {
            true => format!("apply {source}"),
            false => format!("apply {source} in {}", self.database),
        }
    }

    /// The shards that take the keyspace's writes.
    pub fn serving(&self) -> Result<Vec<ShardName>> {
        let map = self.term.snapshot().keyspace(&self.keyspace)?.serving(TabletType::Primary, "");
        Ok(map.map_err(anyhow::Error::msg)?.names().to_vec())
    }

    pub fn id(&self, shard: &ShardName) -> ShardId {
        ShardId { keyspace: self.keyspace.clone(), shard: shard.clone() }
    }

    pub fn picker(&self, shard: &ShardName, kinds: &[TabletType]) -> TabletPicker {
        let preference = Preference { kinds: kinds.into(), cells: Vec::new() };
        TabletPicker::new(self.engine.clone(), self.id(shard), preference)
    }

    pub fn shard(&self, shard: &ShardName) -> Result<Arc<Shard>> {
        Ok(self.picker(shard, &[]).shard()?)
    }

    /// A connection that fails when its tablet has been silent for `health.abandon_after`.
    pub async fn primary(&self, name: &ShardName) -> Result<Source> {
        Source::connect(&self.engine, &self.shard(name)?.require_primary()?).await
    }

    /// A connection to a primary for one job. It ends the one that had this job before, so that a
    /// controller which was frozen holds no lock and changes nothing when it thaws.
    pub async fn fenced_connection(&self, shard: &ShardName, job: &str) -> Result<Source> {
        let mut server = self.primary(shard).await?;
        self.take_job(&mut server, job).await?;
        let settings = "SET foreign_key_checks = OFF, innodb_lock_wait_timeout = 10, sql_safe_updates = OFF, sql_notes = OFF, innodb_strict_mode = OFF";
        server.query(settings).await.map(|_| server)
    }

    /// Gives such a connection one more job.
    async fn take_job(&self, server: &mut Source, job: &str) -> Result<()> {
        let lock =
            format!("'shardgate job {:016x}'", twox_hash::XxHash64::oneshot(0, job.as_bytes()));
        let [holder] = server.row(format!("SELECT IS_USED_LOCK({lock})")).await?;
        self.term.confirm_term().await?;
        if let Ok(holder) = holder.parse::<u64>() {
            server.kill(holder).await?;
        }
        let [taken] = server.row(format!("SELECT GET_LOCK({lock}, 5)")).await?;
        anyhow::ensure!(
            taken == "1",
            "an earlier connection to {} does not end",
            server.pool.alias
        );
        self.term.confirm_term().await
    }
}
