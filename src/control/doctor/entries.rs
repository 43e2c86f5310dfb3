//! Whether rows have their entries in the lookup indexes.

use anyhow::Result;

use super::Finding;
use super::Level::{Problem, Warning};
use crate::control::Controller;
use crate::topology::records::KeyspaceRecord;

impl Controller {
    pub(super) async fn examine_entries(
        &self,
        keyspace: &str,
        record: &KeyspaceRecord,
        rows: u64,
        findings: &mut Vec<Finding>,
    ) -> Result<()> {
        for table in record.enforced_keys.unique.union(&record.enforced_keys.lookup) {
            for (index, checked, missing) in self.check_entries(keyspace, table, rows).await? {
                let (level, effect) = match index.is_unique {
                    false if missing > 0 => (Problem, "miss them"),
                    // A few are lost with each gate that dies, and come back when they are read.
                    true if missing * 20 > checked => (Warning, "ask every shard"),
                    _ => continue,
                };
                let finding = format!(
                    "{missing} of {checked} rows of `{table}` have no entry for `{}`, so reads by that {effect}",
                    index.name()
                );
                let fix = format!("run `shardgate keys enforce {keyspace} --tables {table}`");
                findings.push(level.at(keyspace, finding, fix));
            }
        }
        Ok(())
    }
}
