//! Gives a DDL statement its turn, so that two statements on one table reach every shard in one order.

use std::time::Duration;

use super::objects::{entries_changed_by, named_by};
use crate::backend::failure::Failure;
use crate::catalog::{Directory, Keyspace};
use crate::routing::schema::{ObjectNames, Schema};
use crate::sql::ddl::Ddl;
use crate::topology::live::Lock;
use crate::topology::names::TabletType;
use crate::wire::error::Code;

/// How long a session under `LOCK TABLES` waits for a lock whose holder may be waiting for it.
const PATIENCE: Duration = Duration::from_secs(5);

/// Waits for earlier DDL on the same objects. The view is current when it returns.
pub async fn wait(
    directory: &Directory,
    keyspace: &Keyspace,
    ddl: &Ddl,
) -> Result<Vec<Lock>, Failure> {
    let names = named_by(ddl, &directory.model(&keyspace.name)?);
    let objects: Vec<&str> = names.tables.iter().map(String::as_str).collect();
    let mut locks = directory.lock_ddl_order(&keyspace.name, &objects).await?;
    let entries = entries_changed_by(ddl);
    if entries.is_empty() {
        directory.catch_up().await?;
    }
    locks.extend(directory.lock_tables(&keyspace.name, entries).await?);
    Ok(locks)
}

/// The same for a session under `LOCK TABLES`, which earlier DDL may be waiting for. Its table
/// locks put it first on every shard, so it only makes sure that no such DDL is half done.
pub async fn go_first(
    directory: &Directory,
    keyspace: &Keyspace,
    ddl: &Ddl,
) -> Result<Vec<Lock>, Failure> {
    let is_in_the_way = || {
        let words = "other DDL on this table is waiting for this session's locks; UNLOCK TABLES and send it again";
        Failure::from(Code::LOCK_WAIT_TIMEOUT.with(words))
    };
    directory.catch_up().await?;
    let names = named_by(ddl, &directory.model(&keyspace.name)?);
    let objects: Vec<&str> = names.tables.iter().map(String::as_str).collect();
    if directory.has_ddl_on(&keyspace.name, &objects)
        && !shards_agree(directory, keyspace, &names).await?
    {
        return Err(is_in_the_way());
    }
    let locking = directory.lock_tables(&keyspace.name, entries_changed_by(ddl));
    Ok(tokio::time::timeout(PATIENCE, locking).await.map_err(|_| is_in_the_way())??)
}

async fn shards_agree(
    directory: &Directory,
    keyspace: &Keyspace,
    names: &ObjectNames,
) -> anyhow::Result<bool> {
    let mut first: Option<Schema> = None;
    for shard in &keyspace.serving(TabletType::Primary).shards {
        let own =
            directory.describe(&keyspace.name, shard, &keyspace.record.vschema, names).await?;
        match &first {
            None => first = Some(own),
            Some(first) if names.tables.iter().all(|name| first.table(name) == own.table(name)) => {
            }
            Some(_) => return Ok(false),
        }
    }
    Ok(true)
}
