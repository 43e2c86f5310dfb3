//! Saves the transactions that only a former primary has, before it is rebuilt. They go into a table
//! on the shard's primary, so that they are as durable as the shard, and any gate's operator finds them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::backend::pool::Pool;
use crate::backend::semi_sync::{self, SemiSync};
use crate::binlog::{self, AtEnd, Change, Decoder, Item, JsonRows, Row};
use crate::clock;
use crate::gtid::GtidSet;
use crate::sql::quote;
use crate::topology::records::FormerPrimary;
use crate::vstream::Engine;
use crate::vstream::source::Source;

pub const TABLE: &str = "_shardgate.unacknowledged";
const FORMAT: u32 = 1;
const COLUMNS: &str = "(replaced_at DATETIME(3) NOT NULL, tablet VARCHAR(80) NOT NULL, step BIGINT UNSIGNED NOT NULL, \
    gtid VARCHAR(100) NOT NULL, committed_at DATETIME(6) NOT NULL, op VARCHAR(10) NOT NULL, db VARCHAR(64) NOT NULL, \
    tbl VARCHAR(64), row_before LONGTEXT, row_after LONGTEXT, statement LONGTEXT, format INT UNSIGNED NOT NULL, \
    PRIMARY KEY (replaced_at, tablet, step)) ENGINE = InnoDB CHARSET = utf8mb4";

/// No later try can show that nobody was told of a transaction.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unproven(&'static str);

fn text(text: impl AsRef<[u8]>) -> String {
    quote::bytes("utf8mb4", text.as_ref())
}

fn time(micros: u64) -> String {
    format!("'1970-01-01' + INTERVAL {micros} MICROSECOND")
}

/// The last moment, by the server's own clock, at which it committed only what a replica had.
/// `None` if it has done so ever since it was the primary.
async fn end_of_office(server: &mut Source, former: &FormerPrimary) -> Result<Option<u64>> {
    let [variables, _] = semi_sync::QUERIES;
    let semi_sync: SemiSync = server.texts(variables).await?.into_iter().map(Into::into).collect();
    if semi_sync.has_endless_timeout() {
        return Ok(None);
    }
    // It has restarted, and may have been open since with no semi-sync.
    let [_, uptime] = server.row("SHOW GLOBAL STATUS LIKE 'Uptime'").await?;
    let [now] = server.row("SELECT CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS UNSIGNED)").await?;
    let replaced_ago =
        (clock::since_epoch().as_micros() as u64).saturating_sub(former.replaced_at * 1000);
    // The uptime is in whole seconds, and no server commits in its first.
    let started_ago = uptime.parse::<u64>()?.saturating_sub(1) * 1_000_000;
    Ok(Some(now.parse::<u64>()?.saturating_sub(replaced_ago.max(started_ago))))
}

/// Writes the rows of the table, in one transaction.
struct Writer {
    primary: Source,
    /// The values that all of this rebuild's rows start with.
    key: String,
    step: u64,
    /// The values that name the current transaction.
    transaction: String,
}

impl Writer {
    async fn put(&mut self, op: &str, database: &str, rest: [Option<&[u8]>; 4]) -> Result<()> {
        self.step += 1;
        let Self { key, step, transaction, .. } = self;
        let rest = rest.map(|value| value.map_or("NULL".into(), text)).join(", ");
        let values =
            format!("{key}, {step}, {transaction}, '{op}', {}, {rest}, {FORMAT}", text(database));
        self.primary.query(format!("REPLACE INTO {TABLE} VALUES ({values})")).await.map(drop)
    }

    async fn put_rows(&mut self, table: &Arc<binlog::Table>, changes: &[Change]) -> Result<()> {
        let rows = JsonRows::new(table.clone());
        let json = |row: &Row| {
            let mut out = Vec::new();
            rows.put(row, &mut out);
            out
        };
        for change in changes {
            let before = change.before.as_ref().map(json);
            let after = change.after.as_ref().map(json);
            let op = match (&before, &after) {
                (None, _) => "insert",
                (_, None) => "delete",
                _ => "update",
            };
            let rest = [Some(table.name.as_bytes()), before.as_deref(), after.as_deref(), None];
            self.put(op, &table.database, rest).await?;
        }
        Ok(())
    }
}

/// Returns once a replica has acknowledged the copy. It can be repeated. `extra` is what the former
/// primary had, and its successor lacked, when it was quarantined.
pub async fn save(
    engine: &Engine,
    [tablet, primary]: [&Arc<Pool>; 2],
    former: &FormerPrimary,
    extra: &GtidSet,
) -> Result<()> {
    let mut server = Source::connect(engine, tablet).await?;
    let mut primary = Source::connect(engine, primary).await?;
    let [uuid, executed] = server.row("SELECT @@server_uuid, @@global.gtid_executed").await?;
    let executed: GtidSet = executed.parse()?;
    ensure!(extra.of_server(&uuid) == *extra, Unproven("some of them began on another server"));
    ensure!(
        executed.minus(&primary.visible().await?) == *extra,
        Unproven("it has changed since it was compared with the primary")
    );
    let end_of_office = end_of_office(&mut server, former).await?;

    let exists = "SELECT COUNT(*) FROM information_schema.tables WHERE table_schema = '_shardgate' AND table_name = 'unacknowledged'";
    if primary.row(exists).await? == ["0"] {
        primary.query("CREATE DATABASE IF NOT EXISTS _shardgate").await?;
        primary.query(format!("CREATE TABLE IF NOT EXISTS {TABLE} {COLUMNS}")).await?;
    }
    primary.query("BEGIN").await?;
    let key = format!("{}, {}", time(former.replaced_at * 1000), text(tablet.alias.to_string()));
    let mut writer = Writer { primary, key, step: 0, transaction: String::new() };

    server.start_dump(&executed.minus(extra), AtEnd::Stop, Duration::ZERO).await?;
    let mut decoder = Decoder::new(|_, _| true);
    let mut packet = Vec::new();
    let mut open = None;
    let mut saved = GtidSet::default();
    while server.next_row(&mut packet).await.context("cannot read its binlog")? {
        decoder.push(&packet[1..]);
        while let Some(item) = decoder.pull()? {
            match item {
                Item::Begin { gtid, committed_micros } => {
                    ensure!(
                        end_of_office.is_none_or(|end| committed_micros <= end),
                        Unproven("it wrote some of them when it was no longer the primary")
                    );
                    let name = format!("{}:{}", gtid.source, gtid.number);
                    writer.transaction = format!("{}, {}", text(name), time(committed_micros));
                    open = Some(gtid);
                }
                Item::Rows { table, changes, .. } => writer.put_rows(&table, &changes).await?,
                Item::Statement(statement) => {
                    ensure!(!statement.lossy, Unproven("a statement among them is not text"));
                    let rest = [None, None, None, Some(statement.sql.as_bytes())];
                    writer.put("statement", &statement.database, rest).await?;
                }
                Item::Xa(step) => {
                    let sql = step.to_string();
                    writer.put("statement", "", [None, None, None, Some(sql.as_bytes())]).await?;
                }
                Item::Commit => saved.insert(&open.take().context("a commit has no GTID")?),
                Item::Heartbeat => {}
            }
        }
    }
    ensure!(saved == *extra, Unproven("its binlog does not have exactly those"));
    writer.primary.query("COMMIT").await.map(drop)
}
