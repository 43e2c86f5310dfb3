//! Passes over the rows that exist, to build the entries of their lookup indexes or to check them, and
//! over the entries, to sweep away those whose rows are gone.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result};
use mysql_async::Row;
use tokio::time::{Instant, sleep};

use super::meter::Meter;
use super::violations::scanner;
use crate::backend::admin::{bytes, error_code};
use crate::backend::entries::{self, BATCH, TABLE, Writer};
use crate::catalog::Directory;
use crate::health::shard::Shard;
use crate::routing::key::stored_list;
use crate::routing::lookup::{Entry, Index};
use crate::routing::range::ShardMap;
use crate::sql::quote;
use crate::wire::error::Code;

const DEADLINE: Duration = Duration::from_secs(60);
/// How many entries one statement marks or deletes.
const CHUNK: usize = 10_000;
/// Writing waits, for this long at most, while a replica of the shard lags.
const THROTTLE: Duration = Duration::from_secs(10);
/// InnoDB lists its transactions anew only after nobody has asked for 100 ms.
const POLL: Duration = Duration::from_millis(200);
/// An entry that seems to be missing may be on its way.
const SECOND_LOOK: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Job {
    /// See [`entries::upsert`].
    Fill { keeps_fresh: bool },
    /// Of so many rows on each shard.
    Check { rows: u64 },
}

/// The shards that have a keyspace's rows and entries, now or after a switch.
pub struct Backfiller<'a> {
    directory: &'a Directory,
    map: ShardMap,
    shards: Vec<(Arc<Shard>, Option<Writer>)>,
}

impl<'a> Backfiller<'a> {
    pub fn new(directory: &'a Directory, mut shards: Vec<Arc<Shard>>) -> Result<Self> {
        shards.sort_by(|a, b| a.id.shard.cmp(&b.id.shard));
        let map = ShardMap::new(shards.iter().map(|shard| shard.id.shard.clone()).collect());
        let shards = shards.into_iter().map(|shard| (shard, None)).collect();
        Ok(Self { directory, map: map.map_err(Error::msg)?, shards })
    }

    async fn writer(&mut self, number: usize) -> Result<&mut Writer> {
        let (shard, kept) = &mut self.shards[number];
        let (began, backend) = (Instant::now(), &self.directory.monitor.backend);
        while shard.lagging_replica().is_some() && began.elapsed() < THROTTLE {
            sleep(POLL).await;
        }
        let keyspace = shard.serves().then_some(shard.id.keyspace.as_str());
        Ok(match kept {
            Some(writer) => writer,
            None => kept.insert(
                Writer::connect(backend, keyspace, shard.require_primary()?, DEADLINE).await?,
            ),
        })
    }

    /// Reads each shard's rows in one snapshot. A check returns how many lack their entry.
    pub async fn pass(&mut self, index: &Index, job: Job, meter: &Meter) -> Result<u64> {
        let present = index
            .parts
            .iter()
            .map(|part| format!("{} IS NOT NULL", quote::name(&part.column.name)));
        let present = Vec::from_iter(present).join(" AND ");
        let limit = if let Job::Check { rows } = job { rows } else { u64::MAX };
        let mut missing = 0;
        for shard in Vec::from_iter(self.shards.iter().map(|(shard, _)| shard.clone())) {
            let table = quote::table(&shard.id.keyspace, &index.table);
            let sql = format!(
                "SELECT {} FROM {table} WHERE {present} LIMIT {limit}",
                stored_list(&index.parts)
            );
            let mut server = scanner(self.directory, &shard).await?;
            let (mut cursor, mut batch) = (server.cursor(sql).await?, Vec::new());
            loop {
                let row = cursor.next().await?;
                batch.extend(row.as_ref().and_then(|row| entry(index, row, &shard)));
                if row.is_none() || batch.len() >= BATCH * self.shards.len().min(16) {
                    meter.advance(batch.len() as u64);
                    missing += self.handle(std::mem::take(&mut batch), job).await?;
                }
                if row.is_none() {
                    break;
                }
            }
        }
        Ok(missing)
    }

    async fn handle(&mut self, batch: Vec<Entry>, job: Job) -> Result<u64> {
        let mut missing = 0;
        for (number, mut own) in entries::by_shard(batch, &self.map) {
            let writer = self.writer(number).await?;
            let Job::Fill { keeps_fresh } = job else {
                drop_present(writer, &mut own).await?;
                if !own.is_empty() {
                    sleep(SECOND_LOOK).await;
                    drop_present(writer, &mut own).await?;
                }
                missing += own.len() as u64;
                continue;
            };
            while let Err(error) = writer.write(&own, keeps_fresh).await {
                if error_code(&error) != Some(Code::DEADLOCK.0) {
                    return Err(error);
                }
            }
        }
        Ok(missing)
    }

    /// Marks every entry for the sweep with this number, which is not 0.
    pub async fn mark(&mut self, sweep: u32) -> Result<()> {
        self.in_chunks(&format!("UPDATE {TABLE} SET doubt = {sweep} WHERE TRUE")).await
    }

    /// Deletes the entries that nobody has written since.
    pub async fn sweep(&mut self, sweep: u32) -> Result<()> {
        self.in_chunks(&format!("DELETE FROM {TABLE} WHERE doubt = {sweep}")).await
    }

    async fn in_chunks(&mut self, statement: &str) -> Result<()> {
        for number in 0..self.shards.len() {
            let mut next = Some(0);
            while let Some(first) = next {
                let admin = &mut self.writer(number).await?.admin;
                let end = format!(
                    "SELECT value_id FROM {TABLE} WHERE value_id >= {first} ORDER BY 1 LIMIT {CHUNK}, 1"
                );
                let last: u64 = admin.rows(end).await?.pop().unwrap_or(u64::MAX);
                match admin
                    .run(format!("{statement} AND value_id BETWEEN {first} AND {last}"))
                    .await
                {
                    Err(error) if error_code(&error) == Some(Code::DEADLOCK.0) => {}
                    done => next = done.map(|()| last.checked_add(1))?,
                }
            }
        }
        Ok(())
    }

    /// Returns when the writes that are under way on the primaries have ended, and with `readers` all
    /// other transactions too.
    pub async fn outlast_transactions(&self, readers: bool) -> Result<()> {
        let all = "SELECT CONCAT(trx_mysql_thread_id, ' ', trx_started) FROM information_schema.innodb_trx";
        let own = format!("{all} WHERE trx_mysql_thread_id = CONNECTION_ID()");
        let open = format!(
            "{all} WHERE trx_mysql_thread_id <> CONNECTION_ID() \
             AND ({readers} OR trx_rows_modified > 0 OR trx_query IS NOT NULL)"
        );
        for (shard, _) in &self.shards {
            let mut server = self.directory.primary(shard).await?;
            // A statement that waits for its table has no transaction yet.
            let began = Instant::now();
            while server.processes().await?.iter().any(|own| {
                own.state.contains("metadata lock")
                    && own.running + Duration::from_secs(1) >= began.elapsed()
            }) {
                sleep(POLL).await;
            }
            // The list is a cache, and known to be new once it has this transaction.
            server
                .run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT")
                .await?;
            while server.rows::<String>(&own).await?.is_empty() {
                sleep(POLL).await;
            }
            let mut left = HashSet::<String>::from_iter(server.rows(&open).await?);
            server.run("COMMIT").await?;
            while !left.is_empty() {
                sleep(POLL).await;
                let all: Vec<String> = server.rows(all).await?;
                // A branch that has been prepared may have lost its connection.
                left.retain(|own| all.iter().any(|now| now == own || is_detached(now, own)));
            }
        }
        Ok(())
    }
}

fn is_detached(now: &str, earlier: &str) -> bool {
    now.strip_prefix("0 ").is_some_and(|started| earlier.ends_with(started))
}

fn entry(index: &Index, row: &Row, shard: &Shard) -> Option<Entry> {
    let parts = index.parts.iter().enumerate().map(|(at, part)| part.place_stored(bytes(row, at)));
    let value = index.value_id(&Vec::from_iter(parts))?;
    Some(Entry { value, is_unique: index.is_unique, shard: shard.id.shard.clone() })
}

/// Leaves those that the shard lacks.
async fn drop_present(writer: &mut Writer, wanted: &mut Vec<Entry>) -> Result<()> {
    let rows: Vec<Row> =
        writer.admin.rows(entries::select(wanted.iter().map(|own| own.value))).await?;
    let mut found =
        Vec::from_iter(rows.iter().filter_map(|row| entries::parse(bytes(row, 0), bytes(row, 1))));
    found.sort();
    wanted.retain(|entry| {
        let from = found.partition_point(|(value, _)| *value < entry.value);
        let mut own = found[from..].iter().take_while(|(value, _)| *value == entry.value);
        !own.any(|(_, shard)| shard.overlaps(&entry.shard))
    });
    Ok(())
}
