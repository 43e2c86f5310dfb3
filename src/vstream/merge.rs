//! Joins the shard streams of one consumer's shards into a stream in which transactions never interleave.

mod start;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::mpsc;

pub use self::start::Request;
use super::error::{Kind, Result};
use super::filter::Filter;
use super::journal::{Handover, Journal};
use super::position::{Position, ShardPosition, TableCopy};
use super::shard_stream::{Event, Mark, ShardStream};
use super::{Engine, Report, Task};
use crate::topology::ShardId;

/// With `minimize_skew`, how far one shard's transactions may be ahead of another's.
const MAX_SKEW: Duration = Duration::from_secs(2);

pub enum Output {
    /// An event of the shard with this index in the VGTID, which shows its mark already.
    Shard(usize, Event),
    /// Every shard's copy is complete.
    CopyCompleted,
    /// The VGTID now lists the journal's targets in place of its sources.
    Resharded(Arc<Journal>),
}

struct Running {
    id: ShardId,
    events: mpsc::Receiver<Result<Vec<Event>>>,
    pending: VecDeque<Event>,
    copying: bool,
    /// The time of its last transaction; `None` while it holds nobody back.
    micros: Option<u64>,
    journal: Option<Arc<Journal>>,
    _task: Task,
}

pub struct Stream {
    engine: Arc<Engine>,
    request: Request,
    filter: Arc<Filter>,
    report: Arc<Report>,
    shard_streams: Vec<Running>,
    pub vgtid: Vec<ShardPosition>,
    pub warnings: Vec<String>,
    /// The shard stream that goes first, and whether it is inside a transaction.
    turn: usize,
    inside: bool,
    due: Option<Output>,
}

impl Stream {
    fn launch(
        &mut self,
        shard_stream: ShardStream,
        position: Position,
        copies: bool,
        announce: bool,
    ) {
        let (id, (sender, events)) = (shard_stream.copier.picker.id.clone(), mpsc::channel(1));
        let mut entry = ShardPosition {
            keyspace: id.keyspace.clone(),
            shard: id.shard.to_string(),
            ..ShardPosition::default()
        };
        entry.set(&position);
        let tablet = shard_stream
            .copier
            .picker
            .best()
            .ok()
            .and_then(|best| best.ok())
            .map(|pool| Arc::new(pool.alias.clone()));
        let pending = announce
            .then(|| Event::Advance(Mark { position: position.clone(), tablet, micros: 0 }))
            .into_iter()
            .collect();
        let task = self.engine.spawn(shard_stream.run(position, copies, sender));
        self.vgtid.push(entry);
        self.shard_streams.push(Running {
            id,
            events,
            pending,
            copying: copies,
            micros: (!copies).then_some(0),
            journal: None,
            _task: task,
        });
    }

    pub fn is_inside_transaction(&self) -> bool {
        self.inside
    }

    fn may_go(&self, index: usize) -> bool {
        let time = |shard_stream: &Running| match shard_stream.pending.front() {
            Some(Event::Begin { gtid: Some(_), micros } | Event::Ddl { micros, .. }) => {
                Some(*micros)
            }
            _ => None,
        };
        let Some(shard_stream) =
            self.shard_streams.get(index).filter(|shard_stream| !shard_stream.pending.is_empty())
        else {
            return false;
        };
        if let Some(Event::Handover(journal)) = shard_stream.pending.front() {
            return journal.handover.as_ref().is_none_or(|own| self.has_last_changes(own));
        }
        let Some(own) =
            time(shard_stream).filter(|_| self.request.minimize_skew && !shard_stream.copying)
        else {
            return true;
        };
        let others = self.shard_streams.iter().filter(|other| {
            !other.copying
                && other.journal.is_none()
                && !matches!(other.pending.front(), Some(Event::Handover(_)))
        });
        others
            .filter_map(|other| time(other).or(other.micros))
            .all(|other| own <= other + MAX_SKEW.as_micros() as u64)
    }

    /// Whether it has given all that it will of the tables' changes on the shards that they have left.
    fn has_last_changes(&self, handover: &Handover) -> bool {
        self.shard_streams.iter().zip(&self.vgtid).all(|(shard_stream, entry)| {
            let end = handover.from.iter().find(|(id, _)| *id == shard_stream.id);
            end.is_none_or(|(_, end)| {
                entry.gtids().is_ok_and(|own| own.is_some_and(|own| own.contains(end)))
            })
        })
    }

    /// Fails unless the stream reads both sides, since it would miss changes or rows.
    fn check_handover(&self, journal: &Journal) -> Result<()> {
        let Some(Handover { tables, from, to, .. }) = &journal.handover else { return Ok(()) };
        let mut shards = from.iter().map(|(id, _)| id).chain(to);
        let Some(lacking) =
            shards.find(|id| self.shard_streams.iter().all(|shard_stream| shard_stream.id != **id))
        else {
            return Ok(());
        };
        let table = tables
            .iter()
            .find(|table| self.filter.rule(table).is_some())
            .map_or("", String::as_str);
        let [from, to] = [from.first().map(|(id, _)| id), to.first()]
            .map(|id| id.map_or("", |id| id.keyspace.as_str()));
        Err(Kind::Precondition.with(format!(
            "workflow {} has moved the rows of `{table}` from the shards of `{from}` to those of `{to}`, and this stream \
             does not read {lacking}; go on from this position without the moved tables, or start again with a copy",
            journal.workflow
        )))
    }

    /// What can be had without a wait.
    pub fn ready(&mut self) -> Result<Option<Output>> {
        loop {
            if let Some(output) = self.due.take() {
                return Ok(Some(output));
            }
            let mut turns = (0..if self.inside { 1 } else { self.shard_streams.len() })
                .map(|step| (self.turn + step) % self.shard_streams.len());
            let Some(index) = turns.find(|index| self.may_go(*index)) else { return Ok(None) };
            let (shard_stream, entry) = (&mut self.shard_streams[index], &mut self.vgtid[index]);
            let Some(event) = shard_stream.pending.pop_front() else { return Ok(None) };
            self.turn = index;
            match &event {
                Event::Begin { gtid, micros } => {
                    (self.inside, shard_stream.micros) = (true, gtid.as_ref().map(|_| *micros))
                }
                Event::Rows { .. } => {}
                Event::Commit(mark) | Event::Ddl { mark, .. } | Event::Advance(mark) => {
                    entry.set(&mark.position);
                    // A shard that writes only other tables must not hold the rest back.
                    shard_stream.micros = shard_stream.micros.map(|own| own.max(mark.micros));
                    (self.inside, self.turn) = (false, index + 1);
                }
                Event::Idle => {
                    shard_stream.micros = None;
                    continue;
                }
                Event::CopyCompleted => {
                    shard_stream.copying = false;
                    self.due = self
                        .shard_streams
                        .iter()
                        .all(|shard_stream| !shard_stream.copying)
                        .then_some(Output::CopyCompleted);
                }
                Event::Handover(journal) => {
                    self.check_handover(journal)?;
                    continue;
                }
                Event::Journal(journal, mark) => {
                    entry.set(&mark.position);
                    shard_stream.journal = Some(journal.clone());
                    self.follow(journal)?;
                    continue;
                }
            }
            return Ok(Some(Output::Shard(index, event)));
        }
    }

    /// Once every source has come to the journal, goes on with the targets.
    fn follow(&mut self, journal: &Arc<Journal>) -> Result<()> {
        let is_source = |shard_stream: &Running| {
            shard_stream.id.keyspace == journal.keyspace
                && journal.sources.contains(&shard_stream.id.shard)
        };
        let sources: Vec<usize> = (0..self.shard_streams.len())
            .filter(|index| is_source(&self.shard_streams[*index]))
            .collect();
        if sources.len() < journal.sources.len() && !self.request.stop_on_reshard {
            return Err(Kind::Internal.with(format!("workflow {} has resharded this stream's shards together with others; stream them all", journal.workflow)));
        }
        if sources.iter().any(|index| self.shard_streams[*index].journal.is_none()) {
            return Ok(());
        }
        let (mut tables, mut copies) = (std::collections::BTreeSet::new(), false);
        for index in sources.into_iter().rev() {
            let shard_stream = self.shard_streams.remove(index);
            self.report.shard_streams.lock().remove(&shard_stream.id);
            tables.extend(
                self.vgtid.remove(index).table_p_ks.into_iter().map(|table| table.table_name),
            );
            copies |= shard_stream.copying;
        }
        for (shard, gtids) in &journal.targets {
            let shard_stream = self.shard_stream(&ShardId {
                keyspace: journal.keyspace.clone(),
                shard: shard.clone(),
            })?;
            let to_copy = tables.iter().cloned().map(TableCopy::new).collect();
            self.launch(shard_stream, Position { gtids: gtids.clone(), to_copy }, copies, false);
        }
        self.due = Some(Output::Resharded(journal.clone()));
        Ok(())
    }

    /// Nothing is lost if the wait is given up.
    pub async fn next(&mut self) -> Result<Output> {
        poll_fn(|context| {
            loop {
                if let Some(output) = self.ready()? {
                    return Poll::Ready(Ok(output));
                }
                let mut has_more = false;
                for shard_stream in self.shard_streams.iter_mut().filter(|shard_stream| {
                    shard_stream.pending.is_empty() && shard_stream.journal.is_none()
                }) {
                    if let Poll::Ready(events) = shard_stream.events.poll_recv(context) {
                        shard_stream.pending = events
                            .ok_or_else(|| {
                                Kind::Internal
                                    .with(format!("the reader of {} has stopped", shard_stream.id))
                            })??
                            .into();
                        has_more = true;
                    }
                }
                if !has_more {
                    return Poll::Pending;
                }
            }
        })
        .await
    }
}
