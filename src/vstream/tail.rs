//! Reads a shard's binlog from a position on, and changes tablet by GTID whenever it should.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::time::timeout;

use super::TICK;
use super::branches::size_of_rows;
use super::durability::DurabilityTracker;
use super::error::Result;
use super::fitness::{check_not_discarded, purged_beyond, unfit};
use super::picker::TabletPicker;
use super::ranking::{Candidate, Move};
use super::reader::{Pulled, Reader};
use super::source::Source;
use crate::backend::admin::error_code;
use crate::backend::pool::Pool;
use crate::binlog::{self, Change, Item, Statement, Table};
use crate::gtid::{Gtid, GtidSet};
use crate::health::probe::Observation;
use crate::topology::names::TabletAlias;

/// A server that sends not even heartbeats for this long is left, whatever its probes say.
const SILENCE: Duration = Duration::from_secs(15);
/// It is left after this already if another tablet will do. The time doubles until a transaction gets
/// through, since a huge event can keep every server quiet.
const BRIEF_SILENCE: Duration = Duration::from_millis(1200);
const BATCH_BYTES: usize = 256 << 10;
/// MySQL's error for a binlog that it cannot send.
const CANNOT_SEND: u16 = 1236;

/// After a change of tablet, an unfinished transaction begins again.
#[derive(Debug, Clone)]
pub enum Piece {
    Begin {
        gtid: Gtid,
        micros: u64,
    },
    Rows {
        table: Arc<Table>,
        changes: Arc<[Change]>,
        checks_keys: bool,
    },
    Statement(Arc<Statement>),
    Commit,
    /// The tablet has nothing more. True if it is not behind its primary either.
    Idle(bool),
}

#[derive(Debug)]
pub struct Batch {
    pub pieces: Vec<Piece>,
    pub tablet: Arc<TabletAlias>,
    /// The position before it, unless it starts inside a transaction.
    pub start: Option<GtidSet>,
    pub bytes: usize,
}

pub enum Read {
    Batch(Batch),
    /// Why it has no tablet.
    Waiting(String),
}

/// The tablet that is being read.
struct Reading {
    binlog: Reader,
    alias: Arc<TabletAlias>,
    since: Instant,
    heard: Instant,
    /// The transaction under way.
    open: Option<Gtid>,
}

pub struct Tail {
    picker: TabletPicker,
    pub position: GtidSet,
    reader: Option<Reading>,
    kept: DurabilityTracker,
    reviewed: Instant,
    patience: Duration,
}

impl Tail {
    pub fn new(picker: TabletPicker, position: GtidSet) -> Self {
        Self {
            picker,
            position,
            reader: None,
            kept: DurabilityTracker::default(),
            reviewed: Instant::now(),
            patience: BRIEF_SILENCE,
        }
    }

    pub fn is_inside_transaction(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.open.is_some())
    }

    pub async fn next(&mut self) -> Result<Read> {
        loop {
            let Some(mut reader) = self.reader.take() else {
                match self.open().await? {
                    Ok(reader) => self.reader = Some(reader),
                    Err(why) => return Ok(Read::Waiting(why)),
                }
                continue;
            };
            let start = reader.open.is_none().then(|| self.position.clone());
            let mut batch =
                Batch { pieces: Vec::new(), tablet: reader.alias.clone(), start, bytes: 0 };
            let (reason, detail) = match self.read(&mut reader, &mut batch).await {
                Ok(None) => {
                    self.reader = Some(reader);
                    return Ok(Read::Batch(batch));
                }
                Ok(Some((reason, detail))) => (reason, detail),
                Err(error) => {
                    let lasting = error.is::<binlog::Error>()
                        || (error_code(&error) == Some(CANNOT_SEND)
                            && self.is_purged_on(&reader.binlog.pool).await);
                    self.picker.refuse(&reader.alias, &error, lasting);
                    (
                        if lasting { Move::Unreadable } else { Move::ConnectionLost },
                        format!("{error:#}"),
                    )
                }
            };
            metrics::counter!("shardgate_stream_moves_total", "reason" => reason.label())
                .increment(1);
            tracing::warn!(shard = %self.picker.id, tablet = %reader.alias, reason = reason.label(), detail, "a stream leaves a tablet");
            if !batch.pieces.is_empty() {
                return Ok(Read::Batch(batch));
            }
        }
    }

    /// Whether the tablet has purged transactions that the stream still needs. A tablet that cannot
    /// be asked now is asked again before it is next read.
    async fn is_purged_on(&mut self, pool: &Arc<Pool>) -> bool {
        let picker = &self.picker;
        let position = &self.position;
        let ask = async {
            let mut source = Source::connect(&picker.engine, pool).await?;
            purged_beyond(&mut source, position).await
        };
        picker.while_healthy(pool, ask).await.is_ok_and(|gone| !gone.is_empty())
    }

    /// Fills the batch with what has come, or waits for something. Returns any reason to move.
    async fn read(
        &mut self,
        reader: &mut Reading,
        batch: &mut Batch,
    ) -> anyhow::Result<Option<(Move, String)>> {
        let mut trusted = DurabilityTracker::trusts(&self.picker, &reader.alias);
        while batch.bytes < BATCH_BYTES {
            if batch.pieces.is_empty() && self.reviewed.elapsed() >= TICK {
                if let Some(reason) = self.review(reader)? {
                    return Ok(Some(reason));
                }
                trusted = DurabilityTracker::trusts(&self.picker, &reader.alias);
            }
            let item = match reader.binlog.pull()? {
                Pulled::Item(item) => item,
                Pulled::NeedsBytes if batch.pieces.is_empty() => {
                    match timeout(TICK, reader.binlog.fill()).await {
                        Ok(filled) => filled.map(|()| reader.heard = Instant::now())?,
                        Err(_) => self.check_silence(reader)?,
                    }
                    continue;
                }
                Pulled::NeedsBytes => break,
                Pulled::NeedsLookBack(missing) => {
                    let open = reader.open.as_ref().context("a commit has no GTID")?;
                    let pool = reader.binlog.pool.clone();
                    let search =
                        reader.binlog.look_back(&self.picker, missing, &self.position, open);
                    self.picker.while_healthy(&pool, search).await?;
                    reader.heard = Instant::now();
                    continue;
                }
            };
            batch.bytes += size_of_rows(&item);
            let piece = match item {
                Item::Begin { gtid, committed_micros } if !(trusted || self.kept.has(&gtid)) => {
                    let mut wanted = GtidSet::default();
                    wanted.insert(&gtid);
                    reader.binlog.put_back(Item::Begin { gtid, committed_micros });
                    if !batch.pieces.is_empty() {
                        break;
                    }
                    self.kept.confirm(&self.picker, &wanted).await?;
                    continue;
                }
                Item::Begin { gtid, committed_micros } => {
                    reader.open = Some(gtid.clone());
                    Piece::Begin { gtid, micros: committed_micros }
                }
                Item::Rows { table, changes, checks_keys } => {
                    Piece::Rows { table, changes: changes.into(), checks_keys }
                }
                Item::Xa(_) => continue,
                Item::Statement(statement) => {
                    batch.bytes += statement.sql.len();
                    Piece::Statement(Arc::new(statement))
                }
                Item::Commit => {
                    reader.open.take().iter().for_each(|gtid| self.position.insert(gtid));
                    self.patience = BRIEF_SILENCE;
                    Piece::Commit
                }
                Item::Heartbeat => {
                    let tablets = self.picker.shard()?.tablets();
                    // MySQL also sends heartbeats while it skips what the position has.
                    let is_read = |seen: &Observation| self.position.contains(&seen.executed);
                    let own = tablets.iter().find(|tablet| {
                        tablet.pool.alias == *reader.alias
                            && tablet.seen.as_ref().is_some_and(is_read)
                    });
                    Piece::Idle(
                        own.and_then(|tablet| tablet.lag).is_some_and(|lag| lag.as_secs() == 0),
                    )
                }
            };
            batch.bytes += size_of::<Piece>();
            batch.pieces.push(piece);
        }
        Ok(None)
    }

    fn check_silence(&mut self, reader: &Reading) -> anyhow::Result<()> {
        let (silence, others) =
            (reader.heard.elapsed(), self.picker.candidates(&*self.picker.shard()?));
        let has_other =
            self.picker.preference.rank(&others).iter().any(|other| other.alias != *reader.alias);
        if silence >= SILENCE || (silence >= self.patience && has_other) {
            self.patience = SILENCE.min(self.patience * 2);
            anyhow::bail!("it has gone silent");
        }
        Ok(())
    }

    fn review(&mut self, reader: &Reading) -> Result<Option<(Move, String)>> {
        self.reviewed = Instant::now();
        self.picker.forgive();
        let shard = self.picker.shard()?;
        let tablets = shard.tablets();
        let Some(current) =
            tablets.iter().find(|tablet| Arc::ptr_eq(&tablet.pool, &reader.binlog.pool))
        else {
            return Ok(Some((Move::TypeChanged, "it was removed".into())));
        };
        let reason = self.picker.preference.reason_to_leave(
            &Candidate::from(current),
            &self.picker.candidates(&shard),
            reader.since.elapsed(),
        );
        // A move that is only for the better waits for the end of the transaction.
        let reason = reason.filter(|reason| {
            reader.open.is_none() || !matches!(reason, Move::Lagging | Move::BetterType)
        });
        Ok(reason.map(|reason| {
            (
                reason,
                current.verdict.as_ref().err().map(ToString::to_string).unwrap_or_else(|| {
                    format!(
                        "it is a {} with lag {:?}",
                        current.tablet_type,
                        current.lag.unwrap_or_default()
                    )
                }),
            )
        }))
    }

    async fn open(&mut self) -> Result<std::result::Result<Reading, String>> {
        loop {
            let pool = match self.picker.best()? {
                Ok(pool) => pool,
                Err(why) => {
                    check_not_discarded(&self.picker, &self.position).await?;
                    tokio::time::sleep(TICK).await;
                    return Ok(Err(why));
                }
            };
            let (picker, position) = (&self.picker, &self.position);
            let attempt = async {
                let mut source = Source::connect(&picker.engine, &pool).await?;
                match unfit(&mut source, position).await? {
                    Some(refusal) => Ok(Err(refusal)),
                    None => Reader::start(source, position, &picker.id.keyspace).await.map(Ok),
                }
            };
            match self.picker.while_healthy(&pool, attempt).await {
                Ok(Ok(binlog)) => {
                    tracing::info!(shard = %self.picker.id, tablet = %pool.alias, "a stream reads a tablet");
                    let alias = Arc::new(pool.alias.clone());
                    let now = Instant::now();
                    return Ok(Ok(Reading { binlog, alias, since: now, heard: now, open: None }));
                }
                Ok(Err((reason, lasting))) => {
                    check_not_discarded(&self.picker, &self.position).await?;
                    self.picker.refuse(&pool.alias, reason, lasting);
                }
                Err(error) => self.picker.refuse(&pool.alias, error, false),
            }
        }
    }
}
