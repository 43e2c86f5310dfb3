//! How far a pass over a table's rows has come.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;

use crate::catalog::{Directory, Keyspace};
use crate::sql::quote;
use crate::topology::names::TabletType;

#[derive(Debug, Default)]
pub struct Meter(AtomicU64);

impl Meter {
    pub fn advance(&self, rows: u64) {
        self.0.fetch_add(rows, Ordering::Relaxed);
    }

    pub fn rows(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// By InnoDB's statistics, on all of a keyspace's shards.
pub async fn estimate_rows(
    directory: &Directory,
    keyspace: &Keyspace,
    (database, table): (&str, &str),
) -> Result<u64> {
    let sql = format!(
        "SELECT IFNULL(MAX(table_rows), 0) FROM information_schema.tables WHERE table_schema = {} AND table_name = {}",
        quote::text(database),
        quote::text(table)
    );
    let mut rows = 0;
    for shard in &keyspace.serving(TabletType::Primary).shards {
        rows += directory.primary(shard).await?.row::<u64>(&sql).await?;
    }
    Ok(rows)
}
