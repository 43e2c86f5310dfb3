//! The locks, among all gates, that keep DDL in one order on every shard, and a VSchema and its
//! tables from changing apart.
//!
//! DDL locks only its own tables, since it can wait for as long as a transaction lasts. Every
//! statement takes their order locks. One that makes, renames or drops them then takes the locks on
//! their entries too. A change of the whole VSchema takes one lock for the cluster, at a moment when
//! no entry of its keyspace is locked. DDL passes through that lock after it has its entries', so one
//! of the two sees the other.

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

fn order_of(keyspace: &str) -> String {
    format!("ddl/{keyspace}/")
}

fn lock_name(prefix: &str, table: &str) -> String {
    format!("{prefix}{:x}", XxHash64::oneshot(0, table.to_lowercase().as_bytes()))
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
        let locks = self.lock_each(&tables_of(keyspace), &tables).await?;
        if !locks.is_empty() {
            drop(self.topology.lock(VSCHEMA).await?);
            self.catch_up().await?;
        }
        Ok(locks)
    }

    /// Held while DDL on these objects is on its way to the shards.
    pub async fn lock_ddl_order(&self, keyspace: &str, objects: &[&str]) -> Result<Vec<Lock>> {
        self.lock_each(&order_of(keyspace), objects).await
    }

    /// Whether DDL on one of these objects may be under way, as far as this gate has heard.
    pub fn has_ddl_on(&self, keyspace: &str, objects: &[&str]) -> bool {
        objects.iter().any(|name| self.topology.is_locked(&lock_name(&order_of(keyspace), name)))
    }

    async fn lock_each(&self, prefix: &str, tables: &[&str]) -> Result<Vec<Lock>> {
        let mut locks = Vec::new();
        // One order for all keeps two statements from waiting for each other.
        let tables: BTreeSet<String> = tables.iter().map(|table| table.to_lowercase()).collect();
        for table in &tables {
            let lock = self.topology.lock(&lock_name(prefix, table)).await;
            locks.push(lock.with_context(|| format!("cannot lock table `{table}`"))?);
        }
        Ok(locks)
    }
}
