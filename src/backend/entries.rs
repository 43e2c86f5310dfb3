//! The table in which each shard keeps its part of the lookup indexes' entries, and the connections
//! that write it in the background. It holds hashes, and no value of a row.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::access::{BackendSettings, Permission};
use super::admin::Admin;
use super::pool::Pool;
use crate::routing::lookup::{Entry, ValueId};
use crate::routing::range::{ShardMap, ShardName};
use crate::wire::rows::number;

/// The name has the format's version.
pub const NAME: &str = "lookup_v1";
pub const TABLE: &str = "_shardgate.lookup_v1";
/// `slot` is empty for a unique value, and else the shard again. `doubt` is the number of a sweep that
/// will delete the entry unless it is written again.
pub const DEFINITION: &str = "CREATE TABLE IF NOT EXISTS _shardgate.lookup_v1 (value_id BIGINT UNSIGNED, \
    slot VARBINARY(65), shard VARBINARY(65) NOT NULL, doubt INT UNSIGNED NOT NULL DEFAULT 0, \
    PRIMARY KEY (value_id, slot)) ENGINE = InnoDB";
/// The most entries in one statement.
pub const BATCH: usize = 2000;
/// A read that finds so many entries for its values has not seen all.
pub const MAX_READ: usize = 100_000;

/// The entries must be in order, so that two such statements do not deadlock. With `keeps_fresh`, one
/// that has been written since a sweep began stays as it is.
pub fn upsert<'e>(entries: impl IntoIterator<Item = &'e Entry>, keeps_fresh: bool) -> String {
    let row = |Entry { value, is_unique, shard }: &Entry| match is_unique {
        true => format!("({},'','{shard}')", value.0),
        false => format!("({},'{shard}','{shard}')", value.0),
    };
    let rows = Vec::from_iter(entries.into_iter().map(row)).join(",");
    let shard = if keeps_fresh { "IF(doubt = 0, lookup_v1.shard, new.shard)" } else { "new.shard" };
    format!(
        "INSERT INTO {TABLE} (value_id, slot, shard) VALUES {rows} AS new \
         ON DUPLICATE KEY UPDATE shard = {shard}, doubt = 0"
    )
}

/// Its rows are for [`parse`], in any character set.
pub fn select(values: impl IntoIterator<Item = ValueId>) -> String {
    let list = Vec::from_iter(values.into_iter().map(|value| value.0.to_string())).join(",");
    format!(
        "SELECT CAST(value_id AS BINARY), shard FROM {TABLE} WHERE value_id IN ({list}) LIMIT {MAX_READ}"
    )
}

pub fn parse(value: Option<&[u8]>, shard: Option<&[u8]>) -> Option<(ValueId, ShardName)> {
    Some((ValueId(number(value?)?), str::from_utf8(shard?).ok()?.parse().ok()?))
}

/// The entries by the numbers of the shards that keep them, each group in order.
pub fn by_shard(mut entries: Vec<Entry>, map: &ShardMap) -> BTreeMap<usize, Vec<Entry>> {
    // The sort is stable, so the later of two entries for one unique value wins.
    entries.sort_by_key(|entry| entry.value);
    entries.dedup();
    let mut groups = BTreeMap::<usize, Vec<Entry>>::new();
    for entry in entries {
        groups.entry(map.find(&entry.value.place())).or_default().push(entry);
    }
    groups
}

/// A connection to one primary. It has the keyspace's account, so that a fence stops it.
pub struct Writer {
    pub pool: Arc<Pool>,
    pub admin: Admin,
}

impl Writer {
    /// Without a keyspace it has the gate's own account, for a shard that takes no clients' writes.
    pub async fn connect(
        backend: &BackendSettings,
        keyspace: Option<&str>,
        pool: Arc<Pool>,
        deadline: Duration,
    ) -> Result<Self> {
        let own = keyspace.map(|name| backend.keyspace_account(name, Permission::ReadWrite));
        let account = own.as_ref().unwrap_or(&backend.admin);
        let mut admin = Admin::connect_as(account, backend, &pool.address, deadline).await?;
        admin.run("SET transaction_isolation = 'READ-COMMITTED'").await?;
        Ok(Self { pool, admin })
    }

    pub async fn write(&mut self, entries: &[Entry], keeps_fresh: bool) -> Result<()> {
        for batch in entries.chunks(BATCH) {
            self.admin.run(upsert(batch, keeps_fresh)).await?;
        }
        Ok(())
    }
}
