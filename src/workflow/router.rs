//! Deals one source's rows and changes out to its targets' writers, and says when those commit.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::batch::{Batch, Step};
use super::layout::{Cascades, Layout};
use super::replicator::TICK;
use super::replicator_set::{Course, Replicator};
use super::sidecar::Checkpoint;
use super::stop::Obstacle;
use crate::binlog::{Change, Row, Table};
use crate::gtid::{Gtid, GtidSet};
use crate::health::shard::Shard;
use crate::topology::workflow::Provisions;
use crate::vstream::placer::RemoteEvaluator;
use crate::vstream::shard_stream::Event;

/// Changes go to the targets when there are this many, even in the middle of a transaction.
const BATCH_BYTES: usize = 1 << 20;
/// The copy waits, before each chunk and for this long at most, while a target's replica lags.
const THROTTLE: Duration = Duration::from_secs(10);
/// A flow of some tables commits a position that has brought it nothing only this often, unless that is
/// awaited. Its own commits may be in the binlog that it reads.
const IDLE_COMMITS: Duration = Duration::from_secs(10);

pub struct WriteBatch {
    pub steps: Vec<Step>,
    pub commit: Option<Checkpoint>,
}

pub struct TargetSink {
    shard: Arc<Shard>,
    batch: Batch,
    /// What it had when this attempt began. It is not given that again.
    had: GtidSet,
    batches: mpsc::Sender<WriteBatch>,
}

pub struct Router<'a> {
    course: &'a Course,
    replicator: &'a Replicator,
    sinks: Vec<TargetSink>,
    layouts: HashMap<String, Arc<Layout>>,
    /// The tables whose rows a replayed cascade can change or look at.
    tied: BTreeSet<String>,
    evaluator: RemoteEvaluator,
    limit: watch::Receiver<Option<GtidSet>>,
    /// As of the last whole transaction or chunk.
    checkpoint: Checkpoint,
    is_committed: bool,
    /// The position of the last commit, and its time.
    committed: (GtidSet, Instant),
    /// Whether more than the position has changed since.
    has_news: bool,
    awaited: watch::Receiver<GtidSet>,
    /// The transaction under way; a chunk has no GTID.
    open: Option<Option<Gtid>>,
    unsent_bytes: usize,
    uncommitted_bytes: usize,
}

impl TargetSink {
    pub fn new(shard: Arc<Shard>, had: GtidSet, batches: mpsc::Sender<WriteBatch>) -> Self {
        Self { shard, batch: Batch::default(), had, batches }
    }
}

async fn wait_for_room(sinks: &[TargetSink]) {
    for sink in sinks {
        sink.batches.reserve().await.ok();
    }
}

impl<'a> Router<'a> {
    pub fn new(
        replicator: &'a Replicator,
        sinks: Vec<TargetSink>,
        (layouts, tied): (HashMap<String, Arc<Layout>>, BTreeSet<String>),
        evaluator: RemoteEvaluator,
        start: Checkpoint,
    ) -> Self {
        Self {
            course: &replicator.course,
            replicator,
            sinks,
            layouts,
            tied,
            evaluator,
            limit: replicator.limit.subscribe(),
            committed: (start.position.gtids.clone(), Instant::now()),
            has_news: false,
            awaited: replicator.awaited.subscribe(),
            checkpoint: start,
            is_committed: true,
            open: None,
            unsent_bytes: 0,
            uncommitted_bytes: 0,
        }
    }

    pub async fn run(
        mut self,
        mut events: mpsc::Receiver<crate::vstream::error::Result<Vec<Event>>>,
    ) -> Result<()> {
        loop {
            self.heed_limit().await?;
            let is_due = self.is_commit_due();
            // While a writer is busy, transactions add up, and go in its next commit together.
            let received = tokio::select! {
                () = wait_for_room(&self.sinks), if is_due => {
                    self.commit().await?;
                    continue;
                }
                received = events.recv() => received.context("the reader has stopped")?,
                _ = self.limit.changed() => continue,
                _ = self.awaited.changed() => continue,
            };
            for event in
                received.map_err(|error| Obstacle::StreamEnded(error.kind).stop(error.message))?
            {
                if matches!(event, Event::Journal(..)) {
                    return self.commit().await;
                }
                self.handle(event).await?;
                if self.open.is_none() && self.uncommitted_bytes >= BATCH_BYTES {
                    self.commit().await?;
                }
                self.heed_limit().await?;
            }
        }
    }

    fn is_commit_due(&mut self) -> bool {
        if self.open.is_some() || self.is_committed {
            return false;
        }
        let (position, time) = &self.committed;
        let is_due = self.course.tables().is_none()
            || self.has_news
            || time.elapsed() > IDLE_COMMITS
            || !position.contains(&self.awaited.borrow_and_update());
        let read = (!is_due).then(|| self.checkpoint.position.gtids.clone());
        self.replicator.state.send_modify(|state| state.read = read);
        is_due
    }

    async fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Begin { gtid, micros } => {
                match gtid {
                    Some(_) => {
                        self.replicator.state.send_modify(|state| state.micros = Some(micros))
                    }
                    None => self.throttle().await,
                }
                self.has_news |= gtid.is_none();
                self.open = Some(gtid);
            }
            Event::Rows { table, copied: false, .. } if self.awaits_snapshot(&table.name) => {}
            Event::Rows { table, changes, copied, checks_keys } => {
                self.route(&table, &changes, copied, checks_keys).await?
            }
            Event::Commit(mark) | Event::Advance(mark) => {
                (self.checkpoint.position, self.open, self.is_committed) =
                    (mark.position, None, false);
            }
            // It goes in a commit of its own, since building indexes would commit anything else early.
            Event::CopyCompleted => {
                self.commit().await?;
                (self.checkpoint.copying, self.is_committed) = (false, false);
                self.commit().await?;
            }
            // MySQL drops an event after its last run.
            Event::Ddl { statement, mark, .. } if statement.sql.starts_with("DROP EVENT ") => {
                (self.checkpoint.position, self.is_committed) = (mark.position, false);
            }
            Event::Ddl { statement, .. } => {
                self.commit().await?;
                bail!(Obstacle::DdlOnSource.stop(format!(
                    "DDL ran on the source past the gate, so the workflow can only be cancelled, or completed if writes have moved: {:.1000}",
                    statement.sql
                )));
            }
            Event::Idle | Event::Journal(..) | Event::Handover(_) => {}
        }
        Ok(())
    }

    /// Whether the table's copy is still to come, from a snapshot that will have all changes so far.
    fn awaits_snapshot(&self, table: &str) -> bool {
        let Provisions { keyless, replayed, .. } = &self.course.workflow.provisions;
        (keyless.contains(table) || replayed.contains(table))
            && self.checkpoint.position.to_copy.iter().any(|own| own.table_name == table)
    }

    /// Stands still, with everything committed, while a diff wants it to.
    async fn heed_limit(&mut self) -> Result<()> {
        while self.open.is_none() && !self.checkpoint.copying {
            let position = &self.checkpoint.position.gtids;
            let is_reached =
                self.limit.borrow_and_update().as_ref().is_some_and(|goal| position.contains(goal));
            if !is_reached || self.sinks.iter().any(|sink| !position.contains(&sink.had)) {
                break;
            }
            self.commit().await?;
            self.replicator
                .state
                .send_modify(|state| state.held = Some(self.checkpoint.position.gtids.clone()));
            self.limit.changed().await?;
            self.replicator.state.send_modify(|state| state.held = None);
        }
        Ok(())
    }

    async fn throttle(&self) {
        while self.course.is_throttled.load(Ordering::Relaxed) {
            sleep(TICK).await;
        }
        let began = Instant::now();
        loop {
            let slowed_by = self.sinks.iter().find_map(|sink| sink.shard.lagging_replica());
            self.replicator.state.send_modify(|state| state.slowed_by.clone_from(&slowed_by));
            if slowed_by.is_none() || began.elapsed() > THROTTLE {
                return;
            }
            sleep(TICK).await;
        }
    }

    async fn layout(&mut self, table: &Table) -> Result<Arc<Layout>> {
        if !self.layouts.contains_key(&table.name) {
            let target = &self.sinks.first().context("a source has no target")?.shard.id.shard;
            let layout =
                Layout::read(self.course, &mut self.course.to.primary(target).await?, &table.name)
                    .await?;
            self.layouts.insert(table.name.clone(), layout);
        }
        let fits = |layout: &&Arc<Layout>| {
            let [ours, theirs] =
                [&*layout.definition.table, table].map(|table| table.columns.iter());
            ours.map(|column| (&column.name, column.kind))
                .eq(theirs.map(|column| (&column.name, column.kind)))
        };
        let differs = || {
            Obstacle::ColumnsDiffer { table: table.name.clone() }.stop(format!(
                "{table} has other columns on the source than on the target; cancel the workflow"
            ))
        };
        Ok(self.layouts.get(&table.name).filter(fits).ok_or_else(differs)?.clone())
    }

    fn check_cascades(&self, table: &Table, are_set_off: bool) -> Result<()> {
        ensure!(
            !are_set_off || self.course.workflow.provisions.replayed.contains(&table.name),
            Obstacle::HiddenCascade { table: table.name.clone() }.stop(format!(
                "a write to `{}` past the gate, or by dynamic SQL, may have set off a cascade, which the binlog omits; \
                 the workflow can only be cancelled, or completed if writes have moved",
                table.name
            ))
        );
        Ok(())
    }

    async fn route(
        &mut self,
        table: &Table,
        changes: &[Change],
        copied: bool,
        checks_keys: bool,
    ) -> Result<()> {
        // Its rows are read only to see whether their cascades may have reached those that move.
        if self.course.tables().is_some_and(|work| !work.names.contains(&table.name)) {
            let model = self.course.from.engine.directory.model(&self.course.from.keyspace)?;
            let cascades = Cascades::new(self.course, &model, table);
            return self.check_cascades(
                table,
                checks_keys && changes.iter().any(|own| cascades.are_set_off_by(own)),
            );
        }
        let (layout, source) = (self.layout(table).await?, &self.replicator.source);
        let cascading = Vec::from_iter(
            changes.iter().map(|change| checks_keys && layout.cascades.are_set_off_by(change)),
        );
        self.check_cascades(table, cascading.contains(&true))?;
        self.has_news = true;
        let mut rows: Vec<&Row> = Vec::with_capacity(changes.len());
        for change in changes {
            rows.extend(change.before.iter().chain(&change.after));
        }
        let bytes: usize = rows.iter().map(|row| row.size()).sum();
        let homes = layout.homes(&rows, &mut self.evaluator).await?;
        let mut homes = homes.iter();
        let mut placed = |row| Option::zip(row, row.and_then(|_: &Row| homes.next()));
        let changes: Vec<_> = changes
            .iter()
            .map(|change| (placed(change.before.as_ref()), placed(change.after.as_ref())))
            .collect();
        if let Some((row, homes)) =
            changes.iter().filter_map(|(_, after)| *after).find(|(_, homes)| !homes.fits(source))
        {
            let obstacle = Obstacle::MisplacedRow {
                table: layout.name().into(),
                identity: layout.identity(row),
            };
            let place = if homes.from.is_on(source) {
                "on any shard of the other side".into()
            } else {
                format!("on shard {source}")
            };
            bail!(obstacle.stop(format!(
                "the shard key of the row of `{}` with {} does not place it {place}; mend or delete the row",
                layout.name(),
                layout.describe(row)
            )));
        }
        let gtid = self.open.as_ref().and_then(Option::as_ref);
        for sink in
            self.sinks.iter_mut().filter(|sink| !gtid.is_some_and(|gtid| sink.had.has(gtid)))
        {
            let target = &sink.shard.id.shard;
            let own = changes.iter().map(|(before, after)| {
                [before, after].map(|image| {
                    image.filter(|(_, home)| home.goes(source, target)).map(|(row, _)| row)
                })
            });
            if copied {
                sink.batch.copy(&layout, own.filter_map(|[_, after]| after.cloned()).collect());
            } else {
                for ([before, after], cascades) in own.zip(&cascading) {
                    match cascades {
                        true => sink.batch.replay(&layout, [before, after], &self.tied),
                        false => sink.batch.change(&layout, before, after),
                    }
                }
            }
        }
        self.checkpoint.rows += if copied { changes.len() as u64 } else { 0 };
        self.unsent_bytes += bytes;
        self.uncommitted_bytes += bytes;
        if self.unsent_bytes >= BATCH_BYTES && !copied {
            self.send(false).await?;
        }
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_committed, true) {
            self.checkpoint.sequence += 1;
            self.uncommitted_bytes = 0;
            self.has_news = false;
            self.committed = (self.checkpoint.position.gtids.clone(), Instant::now());
            self.send(true).await?;
        }
        Ok(())
    }

    async fn send(&mut self, commits: bool) -> Result<()> {
        self.unsent_bytes = 0;
        for sink in &mut self.sinks {
            let commit = commits.then(|| {
                let mut checkpoint = self.checkpoint.clone();
                checkpoint.position.gtids = checkpoint.position.gtids.union(&sink.had);
                checkpoint
            });
            let batch = WriteBatch { steps: sink.batch.take(), commit };
            sink.batches.send(batch).await.ok().context("a writer has stopped")?;
        }
        Ok(())
    }
}
