//! The row that a cutover leaves in each shard that traffic has left. It reaches streams through the
//! binlog, in order, and tells them where to go on.

use serde::{Deserialize, Serialize};

use crate::binlog::{Change, Table};
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;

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
}

impl Journal {
    pub const FORMAT: u32 = 1;

    pub fn find(table: &Table, changes: &[Change]) -> Option<Result<Self, String>> {
        let inserted = changes.iter().find(|change| change.before.is_none())?.after.as_ref()?;
        let stored = inserted.cell(table.column("journal")?)?;
        match crate::document::versioned::<Self>(stored, Self::FORMAT, "it is damaged") {
            Ok(notice) if notice.sources.is_empty() => None,
            journal => Some(journal.map_err(|why| format!("a reshard's journal: {why}"))),
        }
    }
}
