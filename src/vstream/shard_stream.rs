//! One consumer's events from one shard: the copy, with the binlog between its chunks, and then the
//! binlog alone. A chunk may be ahead of the stream's position, so until the copy is complete a change
//! can come after a row that shows it already; replayed by key, the result is the table.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::copy::{Copier, Snapshot};
use super::cursor::Cursor;
use super::error::{Kind, Result};
use super::feed::Subscription;
use super::filter::Filter;
use super::journal::{Handover, Journal, SIDECAR};
use super::picker::TabletPicker;
use super::position::{Position, TableCopy};
use super::row_filter::RowFilter;
use super::tail::Piece;
use super::{ShardStreamStatus, TICK};
use crate::binlog::{Change, Row, Statement, Table};
use crate::gtid::{Gtid, GtidSet};
use crate::sql::control::{Verb, classify};
use crate::sql::ddl::Ddl;
use crate::sql::lexer::Dialect;
use crate::sql::split::Lexed;
use crate::topology::names::TabletAlias;
use crate::topology::table_work::is_hidden;

/// Transactions with nothing for the consumer move its position at most this often.
const ADVANCE_INTERVAL: Duration = Duration::from_secs(1);

/// What starts a workflow's own statements on users' objects, which leave those as they were.
pub const OWN_DDL: &str = "/* shardgate workflow */ ";

/// A place to resume from.
#[derive(Debug, Clone)]
pub struct Mark {
    pub position: Position,
    pub tablet: Option<Arc<TabletAlias>>,
    /// When the last transaction that was read committed, wanted or not; 0 before the first.
    pub micros: u64,
}

#[derive(Debug, Clone)]
pub enum Event {
    /// A chunk of the copy has no GTID.
    Begin {
        gtid: Option<Gtid>,
        micros: u64,
    },
    Rows {
        table: Arc<Table>,
        changes: Arc<[Change]>,
        copied: bool,
        /// See [`crate::binlog::Item::Rows`].
        checks_keys: bool,
    },
    Commit(Mark),
    Ddl {
        statement: Arc<Statement>,
        micros: u64,
        mark: Mark,
    },
    /// The position has moved with nothing to show.
    Advance(Mark),
    CopyCompleted,
    /// The shard has nothing newer.
    Idle,
    /// Traffic has left the shard. The mark is from just before, and the shard stream ends.
    Journal(Arc<Journal>, Mark),
    /// Some tables have moved to or from the shard, as the journal's handover says. The shard stream goes on.
    Handover(Arc<Journal>),
}

pub type Events = mpsc::Sender<Result<Vec<Event>>>;

/// The transaction under way.
struct Open {
    gtid: Gtid,
    micros: u64,
    begun: bool,
    statement: Option<Arc<Statement>>,
}

pub struct ShardStream {
    pub copier: Copier,
    /// Whether every transaction moves its position at once, wanted or not.
    pub is_exact: bool,
    /// See [`Mark::micros`].
    micros: u64,
    /// Whether it leaves out DDL on anything but its tables, and their handovers.
    pub is_for_tables: bool,
    /// The tables whose changes must not come twice. They stand last in the copy, which takes them from
    /// one snapshot at an exact position, and from their start after an interruption.
    pub snapshot_tables: BTreeSet<String>,
    status: Arc<Mutex<ShardStreamStatus>>,
    subscription: Subscription,
    row_filter: RowFilter,
    cursor: Cursor,
    to_copy: Arc<[TableCopy]>,
    pieces: VecDeque<Piece>,
    tablet: Option<Arc<TabletAlias>>,
    open: Option<Open>,
    out: Vec<Event>,
    /// Since when the position is ahead of what the consumer was told.
    untold: Option<Instant>,
    ddl_count: u64,
    ended: bool,
}

impl ShardStream {
    pub fn new(
        picker: TabletPicker,
        filter: Arc<Filter>,
        status: Arc<Mutex<ShardStreamStatus>>,
    ) -> Self {
        Self {
            subscription: Subscription::new(&picker, status.clone()),
            row_filter: RowFilter::new(filter, &picker),
            copier: Copier::new(picker, status.clone()),
            is_exact: false,
            micros: 0,
            is_for_tables: false,
            snapshot_tables: BTreeSet::new(),
            status,
            cursor: Cursor::default(),
            to_copy: Arc::default(),
            pieces: VecDeque::new(),
            tablet: None,
            open: None,
            out: Vec::new(),
            untold: None,
            ddl_count: 0,
            ended: false,
        }
    }

    /// Sends events until the receiver goes, the journal comes or something fails.
    pub async fn run(
        mut self,
        Position { gtids, to_copy }: Position,
        copies: bool,
        events: Events,
    ) {
        (self.cursor, self.to_copy) = (Cursor::new(gtids), to_copy);
        let work = async {
            if copies {
                self.copy(&events).await?;
            }
            self.copier.disconnect();
            while !self.ended {
                self.step(None, &events).await?;
            }
            Ok(())
        };
        if let Err(error) = work.await {
            events.send(Err(error)).await.ok();
        }
    }

    fn mark(&mut self) -> Mark {
        self.untold = None;
        let position =
            Position { gtids: self.cursor.position.clone(), to_copy: self.to_copy.clone() };
        Mark { position, tablet: self.tablet.clone(), micros: self.micros }
    }

    async fn flush(&mut self, events: &Events) {
        if !self.out.is_empty() {
            self.ended |= events.send(Ok(std::mem::take(&mut self.out))).await.is_err();
        }
    }

    fn has_reached(&self, goal: &GtidSet) -> bool {
        self.open.is_none() && self.cursor.position.contains(goal)
    }

    /// Handles one batch, or as much of it as it takes to reach `goal`.
    async fn step(&mut self, goal: Option<&GtidSet>, events: &Events) -> Result<()> {
        if self.pieces.is_empty() {
            let next = self
                .subscription
                .next(&self.cursor.position, self.cursor.is_between_transactions());
            let batch = match goal {
                None => next.await?,
                Some(_) => match timeout(TICK * 10, next).await {
                    Ok(batch) => batch?,
                    Err(_) => return Ok(()),
                },
            };
            self.pieces.extend(batch.pieces.iter().cloned());
            self.tablet = Some(batch.tablet.clone());
        }
        while !(self.ended || goal.is_some_and(|goal| self.has_reached(goal)))
            && let Some(piece) = self.pieces.pop_front()
        {
            if let Some(piece) = self.cursor.admit(&piece)? {
                self.handle(piece).await?;
            }
        }
        if self.open.is_none()
            && self.untold.is_some_and(|since| since.elapsed() >= ADVANCE_INTERVAL)
        {
            let mark = self.mark();
            self.out.push(Event::Advance(mark));
        }
        self.flush(events).await;
        Ok(())
    }

    async fn handle(&mut self, piece: Piece) -> Result<()> {
        match piece {
            Piece::Begin { gtid, micros } => {
                self.micros = micros;
                self.open = Some(Open { gtid, micros, begun: false, statement: None })
            }
            Piece::Statement(statement) => {
                let wanted = self.is_wanted(&statement);
                self.open
                    .iter_mut()
                    .for_each(|open| open.statement = wanted.then(|| statement.clone()));
            }
            Piece::Rows { table, changes, .. } if table.database == SIDECAR => {
                if let Some(journal) = Journal::find(&table, &changes) {
                    self.handle_journal(journal.map_err(|why| Kind::Precondition.with(why))?)?;
                }
            }
            Piece::Rows { table, changes, checks_keys } => {
                let filtered = self.row_filter.apply(&table, changes).await?;
                let Some((table, changes)) = filtered.filter(|(_, changes)| !changes.is_empty())
                else {
                    return Ok(());
                };
                // Rows after DDL are those of CREATE TABLE … SELECT.
                self.tell_ddl();
                if let Some(open) = self.open.as_mut().filter(|open| !open.begun) {
                    open.begun = true;
                    self.out
                        .push(Event::Begin { gtid: Some(open.gtid.clone()), micros: open.micros });
                }
                self.out.push(Event::Rows { table, changes, copied: false, checks_keys });
            }
            Piece::Commit => {
                self.untold.get_or_insert_with(Instant::now);
                self.tell_ddl();
                if self.open.take().is_some_and(|open| open.begun) {
                    let mark = self.mark();
                    self.out.push(Event::Commit(mark));
                } else if self.is_exact {
                    let mark = self.mark();
                    self.out.push(Event::Advance(mark));
                }
            }
            Piece::Idle(is_current) => {
                if self.untold.is_some() {
                    let mark = self.mark();
                    self.out.push(Event::Advance(mark));
                }
                self.out.extend(is_current.then_some(Event::Idle));
            }
        }
        Ok(())
    }

    fn handle_journal(&mut self, journal: Journal) -> Result<()> {
        let Some(Handover { tables, ddl, .. }) = &journal.handover else {
            let mark = self.mark();
            self.out.push(Event::Journal(Arc::new(journal), mark));
            self.ended = true;
            return Ok(());
        };
        if self.is_for_tables
            || journal.keyspace != self.copier.picker.id.keyspace
            || tables.iter().all(|table| self.row_filter.filter.rule(table).is_none())
        {
            return Ok(());
        }
        if let Some(sql) = ddl {
            let database = journal.keyspace.clone();
            let statement =
                Statement { database, sql: sql.clone(), lossy: false, dialect: Dialect::default() };
            if self.is_wanted(&statement)
                && let Some(open) = &mut self.open
            {
                open.statement = Some(Arc::new(statement));
            }
        } else if let Some(table) = self.to_copy.iter().find(|own| tables.contains(&own.table_name))
        {
            return Err(Kind::Precondition.with(format!(
                "workflow {} has moved `{}` during its copy; start the stream again",
                journal.workflow, table.table_name
            )));
        } else {
            let mark = self.mark();
            self.out.extend([Event::Advance(mark), Event::Handover(Arc::new(journal))]);
        }
        Ok(())
    }

    fn tell_ddl(&mut self) {
        if let Some((statement, micros)) =
            self.open.as_mut().and_then(|open| Some((open.statement.take()?, open.micros)))
        {
            let mark = self.mark();
            self.out.push(Event::Ddl { statement, micros, mark });
        }
    }

    /// Whether it is DDL on something that the consumer sees. The copy follows it.
    fn is_wanted(&mut self, statement: &Statement) -> bool {
        let Ok(lexed) = Lexed::whole(statement.sql.as_bytes(), statement.dialect) else {
            return false;
        };
        let (text, keyspace) = (lexed.text(), &self.copier.picker.id.keyspace);
        if classify(&text) != Ok(Verb::Ddl) || statement.sql.starts_with(OWN_DDL) {
            return false;
        }
        let ddl = Ddl::of(&text);
        let (objects, is_ours) = (ddl.objects(), |database: &Option<String>| {
            database.as_ref().unwrap_or(&statement.database) == keyspace
        });
        let names: Vec<&str> = objects
            .iter()
            .filter(|object| is_ours(&object.database))
            .map(|object| object.name.as_str())
            .collect();
        let wanted = match &ddl {
            _ if names.iter().any(|name| is_hidden(name)) => false,
            _ if self.is_for_tables && objects.is_empty() => false,
            Ddl::Database(name) => is_ours(name),
            _ if objects.is_empty() => is_ours(&None),
            _ => names.iter().any(|name| self.row_filter.filter.rule(name).is_some()),
        };
        if wanted {
            let mut to_copy = self.to_copy.to_vec();
            // Its key may have another order now.
            to_copy
                .iter_mut()
                .filter(|table| names.contains(&table.table_name.as_str()))
                .for_each(|table| table.lastpk.clear());
            for (from, to) in ddl.renames() {
                to_copy
                    .iter_mut()
                    .filter(|table| table.table_name == from)
                    .for_each(|table| table.table_name = to.into());
            }
            to_copy.retain(|table| self.row_filter.filter.rule(&table.table_name).is_some());
            (self.to_copy, self.copier.definition, self.ddl_count) =
                (to_copy.into(), None, self.ddl_count + 1);
        }
        wanted
    }

    /// Follows the binlog up to `goal`, or to the primary's end if a replica had more than that.
    async fn catch_up(&mut self, goal: &GtidSet, events: &Events) -> Result<()> {
        let began = Instant::now();
        while !(self.ended || self.has_reached(goal)) {
            self.step(Some(goal), events).await?;
            if began.elapsed() > TICK * 30 {
                let shard = self.copier.picker.shard()?;
                let primary = shard.tablets().into_iter().find(|tablet| {
                    tablet.tablet_type == crate::topology::names::TabletType::Primary
                        && tablet.verdict.is_ok()
                });
                if primary
                    .and_then(|primary| primary.state.seen)
                    .is_some_and(|seen| self.has_reached(&seen.executed))
                {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn copy(&mut self, events: &Events) -> Result<()> {
        let mut seen = GtidSet::default();
        while let Some(table) = self.to_copy.first().filter(|_| !self.ended).cloned() {
            self.status.lock().copying = Some(table.table_name.clone());
            if self.snapshot_tables.contains(&table.table_name) {
                self.catch_up(&seen, events).await?;
                self.copy_snapshot(events).await?;
                continue;
            }
            let Snapshot { before, after, tablet, rows } =
                self.copier.read(&table, &self.cursor.position).await?;
            let ddl_count = self.ddl_count;
            self.catch_up(&before, events).await?;
            // A chunk that lacks a change which was sent already would undo it for good.
            if self.ended || ddl_count != self.ddl_count || !before.contains(&self.cursor.position)
            {
                continue;
            }
            let (mut to_copy, mut is_last) = (self.to_copy.to_vec(), true);
            let mut copied = None;
            if let Some((definition, chunk)) = rows {
                to_copy
                    .first_mut()
                    .zip(chunk.rows.last())
                    .into_iter()
                    .for_each(|(table, row)| table.advance(&definition, row));
                is_last = chunk.is_last;
                copied = Some((definition.table.clone(), chunk.rows));
            }
            (self.to_copy, self.tablet, seen) =
                (to_copy.split_off(usize::from(is_last)).into(), Some(tablet), after);
            self.send_chunk(copied, events).await?;
        }
        self.catch_up(&seen, events).await?;
        self.status.lock().copying = None;
        self.out.extend((!self.ended).then_some(Event::CopyCompleted));
        self.flush(events).await;
        Ok(())
    }

    async fn send_chunk(
        &mut self,
        chunk: Option<(Arc<Table>, Vec<Row>)>,
        events: &Events,
    ) -> Result<()> {
        let micros = crate::clock::since_epoch().as_micros() as u64;
        self.out.push(Event::Begin { gtid: None, micros });
        if let Some((table, rows)) = chunk {
            let changes = rows.into_iter().map(|row| Change { before: None, after: Some(row) });
            if let Some((table, changes)) = self.row_filter.apply(&table, changes.collect()).await?
            {
                self.out.push(Event::Rows { table, changes, copied: true, checks_keys: false });
            }
        }
        let mark = self.mark();
        self.out.push(Event::Commit(mark));
        self.flush(events).await;
        Ok(())
    }

    /// Copies all the tables that are left, unless the binlog does not pass through the snapshot's position.
    async fn copy_snapshot(&mut self, events: &Events) -> Result<()> {
        let tables = self.to_copy.clone();
        let names = Vec::from_iter(tables.iter().map(|table| table.table_name.as_str()));
        let (mut source, position) = self.copier.freeze(&names, &self.cursor.position).await?;
        self.catch_up(&position, events).await?;
        if self.ended || !(self.has_reached(&position) && position.contains(&self.cursor.position))
        {
            return Ok(());
        }
        let (keyspace, pool) = (self.copier.picker.id.keyspace.clone(), source.pool.clone());
        let lost = |error: anyhow::Error| Kind::Internal.with(error);
        for (number, name) in names.into_iter().enumerate() {
            self.status.lock().copying = Some(name.into());
            let start = async {
                let definition = source.any_definition(&keyspace, name).await?;
                source.start_rows(&definition.select_all()).await?;
                Ok((source.columns(&definition).await?, definition.table))
            };
            let (decoder, table) =
                self.copier.picker.while_healthy(&pool, start).await.map_err(lost)?;
            let mut is_done = false;
            while !(is_done || self.ended) {
                let chunk = self
                    .copier
                    .picker
                    .while_healthy(&pool, source.next_rows(&decoder))
                    .await
                    .map_err(lost)?;
                is_done = chunk.is_last;
                self.to_copy = tables[number + usize::from(is_done)..].into();
                self.send_chunk(Some((table.clone(), chunk.rows)), events).await?;
            }
        }
        Ok(())
    }
}
