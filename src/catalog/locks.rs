//! Keeps a VSchema and the tables that it describes from changing apart, among all gates.
//!
//! DDL locks only its own tables, since it can wait for as long as a transaction lasts. A change of
//! the whole VSchema takes one lock for the cluster, at a moment when no table of its keyspace is
//! locked. DDL passes through that lock after it has its tables', so one of the two sees the other.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use twox_hash::XxHash64;

use super::Directory;
use crate::topology::live::{LOCK_LIMIT, Lock};

const VSCHEMA: &str = "vschema";
const POLL: Duration = Duration::from_millis(50);

fn tables_of(keyspace: &str) -> String {
    format!("tables/{keyspace}/")
}

impl Directory {
    /// Held while a keyspace's VSchema is replaced. The view is current once it is taken.
    pub async fn lock_vschema(&self, keyspace: &str) -> Result<Lock> {
        let is_busy = || self.topology.has_locks_under(&tables_of(keyspace));
        let take = async {
            loop {
                while is_busy() {
                    tokio::time::sleep(POLL).await;
                }
                let lock = self.topology.lock(VSCHEMA).await?;
                self.catch_up().await?;
                if !is_busy() {
                    return Ok(lock);
                }
            }
        };
        let taken = tokio::time::timeout(LOCK_LIMIT, take).await;
        taken.ok().with_context(|| format!("DDL in `{keyspace}` is still under way"))?
    }

    /// Held while these tables and their VSchema entries are made, renamed or dropped. The view is
    /// current once they are taken.
    pub async fn lock_tables(&self, keyspace: &str, tables: Vec<&str>) -> Result<Vec<Lock>> {
        let mut locks = Vec::new();
        // One order for all keeps two statements from waiting for each other.
        let tables: BTreeSet<String> = tables.into_iter().map(str::to_lowercase).collect();
        for table in &tables {
            let name =
                format!("{}{:x}", tables_of(keyspace), XxHash64::oneshot(0, table.as_bytes()));
            let lock = self.topology.lock(&name).await;
            locks.push(lock.with_context(|| format!("cannot lock table `{table}`"))?);
        }
        if !locks.is_empty() {
            drop(self.topology.lock(VSCHEMA).await?);
            self.catch_up().await?;
        }
        Ok(locks)
    }
}
