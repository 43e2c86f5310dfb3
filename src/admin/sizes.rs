//! The sizes of tables and shards. The servers are asked only while somebody looks, and not often.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_swap::ArcSwap;
use futures_util::{StreamExt, stream};
use tokio::sync::Mutex;

use crate::backend::admin::bytes;
use crate::catalog::{Directory, Keyspace};
use crate::health::shard::Shard;
use crate::routing::range::ShardName;
use crate::routing::sizes::{self, QUESTION, Size, Sizes};
use crate::sql::quote;
use crate::topology::names::TabletType;

/// Readings begin at least so far apart, and at least so many times their own duration.
const INTERVAL: Duration = Duration::from_secs(30);
const SPACING: u32 = 20;
const SHARDS_AT_ONCE: usize = 8;
/// How long an answer waits for a reading, before it makes do with the last.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct KeyspaceSizes {
    /// Those that have answered.
    pub shards: BTreeMap<ShardName, Size>,
    /// Empty unless all that serve have answered.
    pub tables: Sizes,
}

pub type Reading = BTreeMap<Arc<str>, KeyspaceSizes>;

#[derive(Default)]
pub struct SizeReader {
    last: Arc<ArcSwap<Reading>>,
    /// When the next reading is due. It is locked during one.
    due: Arc<Mutex<Option<Instant>>>,
}

impl SizeReader {
    pub async fn read(&self, directory: &Arc<Directory>) -> Arc<Reading> {
        if let Ok(mut due) = self.due.clone().try_lock_owned()
            && due.is_none_or(|due| due <= Instant::now())
        {
            let (directory, last) = (directory.clone(), self.last.clone());
            let reading = tokio::spawn(async move {
                let (began, view, mut all) = (Instant::now(), directory.view(), Reading::new());
                for keyspace in view.keyspaces.values().filter(|own| !own.is_standby()) {
                    all.insert(keyspace.name.clone(), read_keyspace(&directory, keyspace).await);
                }
                last.store(Arc::new(all));
                *due = Some(began + INTERVAL.max(began.elapsed() * SPACING));
            });
            drop(tokio::time::timeout(PATIENCE, reading).await);
        }
        self.last.load_full()
    }
}

async fn read_keyspace(directory: &Directory, keyspace: &Keyspace) -> KeyspaceSizes {
    let shards = &keyspace.serving(TabletType::Primary).shards;
    let read = |at: usize| async move { (at, read_shard(directory, keyspace, &shards[at]).await) };
    let mut answers = stream::iter(0..shards.len()).map(read).buffered(SHARDS_AT_ONCE);
    let mut found = KeyspaceSizes::default();
    while let Some((at, answer)) = answers.next().await {
        let (name, Ok(parts)) = (&shards[at].id.shard, answer) else { continue };
        let whole = found.shards.entry(name.clone()).or_default();
        parts.values().for_each(|part| whole.add(part));
        sizes::add_shard(&mut found.tables, &keyspace.record.vschema, name, &parts);
    }
    if found.shards.len() < shards.len() {
        found.tables.clear();
    }
    found
}

async fn read_shard(directory: &Directory, keyspace: &Keyspace, shard: &Shard) -> Result<Sizes> {
    let mut admin = directory.primary(shard).await?;
    admin.run("SET information_schema_stats_expiry = 0, lock_wait_timeout = 1").await?;
    let rows = admin.rows(format!("{QUESTION}{}", quote::text(&keyspace.name))).await?;
    let cells =
        |row: &mysql_async::Row| (0..row.len()).map(|at| bytes(row, at).map(Vec::from)).collect();
    Ok(rows.iter().filter_map(|row| Size::parse(&cells(row))).collect())
}
