//! Reads a shard's binlog from a position on, and changes tablet by GTID whenever it should.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use tokio::time::timeout;

use super::TICK;
use super::choice::Choice;
use super::error::Result;
use super::fitness::{check_not_discarded, purged_beyond, unfit};
use super::journal::SIDECAR;
use super::kept::Kept;
use super::picker::{Candidate, Move};
use super::source::Source;
use crate::backend::admin::error_code;
use crate::backend::pool::Pool;
use crate::binlog::{self, AtEnd, Change, Decoder, Item, Statement, Table};
use crate::gtid::{Gtid, GtidSet};
use crate::health::probe::Observation;
use crate::topology::names::TabletAlias;
use crate::wire::codec::MAX_FRAME;
use crate::wire::error::ServerError;

const HEARTBEAT: Duration = Duration::from_millis(250);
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

struct Reader {
    source: Source,
    alias: Arc<TabletAlias>,
    decoder: Decoder,
    /// Whether the next frame goes on with the last one's packet.
    continued: bool,
    since: Instant,
    heard: Instant,
    /// The transaction under way.
    open: Option<Gtid>,
    /// One that is not yet known to be safe to send.
    doubtful: Option<Item>,
}

pub struct Tail {
    choice: Choice,
    pub position: GtidSet,
    reader: Option<Reader>,
    kept: Kept,
    reviewed: Instant,
    patience: Duration,
}

impl Reader {
    /// `None` when more bytes are needed.
    fn pull(&mut self) -> anyhow::Result<Option<Item>> {
        if let Some(item) = self.doubtful.take() {
            return Ok(Some(item));
        }
        loop {
            if let Some(item) = self.decoder.pull()? {
                return Ok(Some(item));
            }
            let Some(frame) = self.source.connection.link.frame() else { return Ok(None) };
            match (std::mem::replace(&mut self.continued, frame.len() == MAX_FRAME), frame) {
                (true, event) | (false, [0, event @ ..]) => self.decoder.push(event),
                (false, [0xff, ..]) => return Err(ServerError::parse(frame)?.into()),
                _ => return Err(anyhow!("it ended the binlog")),
            }
        }
    }
}

impl Tail {
    pub fn new(choice: Choice, position: GtidSet) -> Self {
        Self {
            choice,
            position,
            reader: None,
            kept: Kept::default(),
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
                            && self.is_purged_on(&reader.source.pool).await);
                    self.choice.refuse(&reader.alias, &error, lasting);
                    (
                        if lasting { Move::Unreadable } else { Move::ConnectionLost },
                        format!("{error:#}"),
                    )
                }
            };
            metrics::counter!("shardgate_stream_moves_total", "reason" => reason.label())
                .increment(1);
            tracing::warn!(shard = %self.choice.id, tablet = %reader.alias, reason = reason.label(), detail, "a stream leaves a tablet");
            if !batch.pieces.is_empty() {
                return Ok(Read::Batch(batch));
            }
        }
    }

    /// Whether the tablet has purged transactions that the stream still needs. A tablet that cannot
    /// be asked now is asked again before it is next read.
    async fn is_purged_on(&mut self, pool: &Arc<Pool>) -> bool {
        let choice = &self.choice;
        let position = &self.position;
        let ask = async {
            let mut source = Source::connect(&choice.engine, pool).await?;
            purged_beyond(&mut source, position).await
        };
        choice.while_healthy(pool, ask).await.is_ok_and(|gone| !gone.is_empty())
    }

    /// Fills the batch with what has come, or waits for something. Returns any reason to move.
    async fn read(
        &mut self,
        reader: &mut Reader,
        batch: &mut Batch,
    ) -> anyhow::Result<Option<(Move, String)>> {
        let mut trusted = Kept::trusts(&self.choice, &reader.alias);
        while batch.bytes < BATCH_BYTES {
            if batch.pieces.is_empty() && self.reviewed.elapsed() >= TICK {
                if let Some(reason) = self.review(reader)? {
                    return Ok(Some(reason));
                }
                trusted = Kept::trusts(&self.choice, &reader.alias);
            }
            let piece = match reader.pull()? {
                None if batch.pieces.is_empty() => {
                    match timeout(TICK, reader.source.connection.link.fill()).await {
                        Ok(filled) => filled
                            .context("connection lost")
                            .map(|()| reader.heard = Instant::now())?,
                        Err(_) => self.check_silence(reader)?,
                    }
                    continue;
                }
                None => break,
                Some(Item::Begin { gtid, committed_micros })
                    if !(trusted || self.kept.has(&gtid)) =>
                {
                    let mut wanted = GtidSet::default();
                    wanted.insert(&gtid);
                    reader.doubtful = Some(Item::Begin { gtid, committed_micros });
                    if !batch.pieces.is_empty() {
                        break;
                    }
                    self.kept.confirm(&self.choice, &wanted).await?;
                    continue;
                }
                Some(Item::Begin { gtid, committed_micros }) => {
                    reader.open = Some(gtid.clone());
                    Piece::Begin { gtid, micros: committed_micros }
                }
                Some(Item::Rows { table, changes }) => {
                    let rows =
                        changes.iter().flat_map(|change| change.before.iter().chain(&change.after));
                    batch.bytes += rows.map(binlog::Row::size).sum::<usize>();
                    Piece::Rows { table, changes: changes.into() }
                }
                Some(Item::Statement(statement)) => {
                    batch.bytes += statement.sql.len();
                    Piece::Statement(Arc::new(statement))
                }
                Some(Item::Commit) => {
                    reader.open.take().iter().for_each(|gtid| self.position.insert(gtid));
                    self.patience = BRIEF_SILENCE;
                    Piece::Commit
                }
                Some(Item::Heartbeat) => {
                    let tablets = self.choice.shard()?.tablets();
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

    fn check_silence(&mut self, reader: &Reader) -> anyhow::Result<()> {
        let (silence, others) =
            (reader.heard.elapsed(), self.choice.candidates(&*self.choice.shard()?));
        let has_other =
            self.choice.preference.rank(&others).iter().any(|other| other.alias != *reader.alias);
        if silence >= SILENCE || (silence >= self.patience && has_other) {
            self.patience = SILENCE.min(self.patience * 2);
            anyhow::bail!("it has gone silent");
        }
        Ok(())
    }

    fn review(&mut self, reader: &Reader) -> Result<Option<(Move, String)>> {
        self.reviewed = Instant::now();
        self.choice.forgive();
        let shard = self.choice.shard()?;
        let tablets = shard.tablets();
        let Some(current) =
            tablets.iter().find(|tablet| Arc::ptr_eq(&tablet.pool, &reader.source.pool))
        else {
            return Ok(Some((Move::TypeChanged, "it was removed".into())));
        };
        let reason = self.choice.preference.reason_to_leave(
            &Candidate::from(current),
            &self.choice.candidates(&shard),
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

    async fn open(&mut self) -> Result<std::result::Result<Reader, String>> {
        loop {
            let pool = match self.choice.best()? {
                Ok(pool) => pool,
                Err(why) => {
                    check_not_discarded(&self.choice, &self.position).await?;
                    tokio::time::sleep(TICK).await;
                    return Ok(Err(why));
                }
            };
            let (choice, position) = (&self.choice, &self.position);
            let attempt = async {
                let mut source = Source::connect(&choice.engine, &pool).await?;
                match unfit(&mut source, position).await? {
                    Some(refusal) => Ok(Err(refusal)),
                    None => dump(source, position, &choice.id.keyspace).await.map(Ok),
                }
            };
            match self.choice.while_healthy(&pool, attempt).await {
                Ok(Ok(reader)) => {
                    tracing::info!(shard = %self.choice.id, tablet = %pool.alias, "a stream reads a tablet");
                    return Ok(Ok(reader));
                }
                Ok(Err((reason, lasting))) => {
                    check_not_discarded(&self.choice, &self.position).await?;
                    self.choice.refuse(&pool.alias, reason, lasting);
                }
                Err(error) => self.choice.refuse(&pool.alias, error, false),
            }
        }
    }
}

async fn dump(mut source: Source, position: &GtidSet, keyspace: &str) -> anyhow::Result<Reader> {
    source.start_dump(position, AtEnd::Wait, HEARTBEAT).await?;
    let keyspace = keyspace.to_owned();
    let decoder = Decoder::new(move |database, table| {
        database == keyspace || (database, table) == (SIDECAR, "journal")
    });
    let (alias, now) = (Arc::new(source.pool.alias.clone()), Instant::now());
    Ok(Reader {
        source,
        alias,
        decoder,
        continued: false,
        since: now,
        heard: now,
        open: None,
        doubtful: None,
    })
}
