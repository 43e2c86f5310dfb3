//! The row that a cutover leaves in each shard that traffic has left. It reaches streams through the
//! binlog, in order, and tells them where to go on.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::binlog::{Change, Table};
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::topology::ShardId;

pub const SIDECAR: &str = "_shardgate";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    pub format: u32,
    pub id: u64,
    pub keyspace: String,
    pub workflow: String,
    /// Empty in the notice of a workflow's end or of a new lookup, which is for probes alone.
    pub sources: Vec<ShardName>,
    /// Each with its position at the moment when it had all of the sources' writes and none of its own.
    pub targets: Vec<(ShardName, GtidSet)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handover: Option<Handover>,
}

/// A switch of some tables. It stands in the binlog of both sides, after the last change of the one and
/// before the first of the other.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    pub tables: BTreeSet<String>,
    /// Each with a position that has its last change of them.
    pub from: Vec<(ShardId, GtidSet)>,
    pub to: Vec<ShardId>,
    /// For a migration, after which every row is on the shard where it was.
    pub ddl: Option<String>,
}

impl Journal {
    pub const FORMAT: u32 = 1;
    /// That of one with a handover, which older gates' streams must not pass over.
    pub const HANDOVER_FORMAT: u32 = 2;

    /// One that is for probes alone.
    pub fn notice(keyspace: &str, id: u64, workflow: &str) -> Self {
        Self {
            format: Self::FORMAT,
            id,
            keyspace: keyspace.into(),
            workflow: workflow.into(),
            sources: Vec::new(),
            targets: Vec::new(),
            handover: None,
        }
    }

    pub fn find(table: &Table, changes: &[Change]) -> Option<Result<Self, String>> {
        let inserted = changes.iter().find(|change| change.before.is_none())?.after.as_ref()?;
        let stored = inserted.cell(table.column("journal")?)?;
        match crate::document::versioned::<Self>(stored, Self::HANDOVER_FORMAT, "it is damaged") {
            Ok(notice) if notice.sources.is_empty() && notice.handover.is_none() => None,
            journal => Some(journal.map_err(|why| format!("a reshard's journal: {why}"))),
        }
    }
}
