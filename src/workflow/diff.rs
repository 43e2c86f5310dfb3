//! Compares one table of one source with its targets, byte for byte. The source is read in chunks,
//! and each target is asked for the same range of keys, so only MySQL ever orders keys.

use anyhow::{Context, Result};
use foldhash::HashMap;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::layout::{Home, Homes, Layout};
use super::replicator_set::Course;
use super::tally::{Tally, changed_columns};
use super::{SOURCE_TYPES, WorkflowContext};
use crate::binlog::Row;
use crate::routing::range::ShardName;
use crate::topology::table_work::Side;
use crate::vstream::placer::RemoteEvaluator;
use crate::vstream::source::{Chunk, Source};

/// For each table and each kind of difference.
const SAMPLES: usize = 10;

/// What `vdiff --json` prints. Fields may be added, never renamed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub tables: Vec<TableReport>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TableReport {
    pub table: String,
    pub rows_compared: u64,
    pub mismatched: u64,
    /// On the source alone.
    pub missing: u64,
    /// On the target alone.
    pub extra: u64,
    /// The rows that serve, and that a lookup on their table would not find.
    #[serde(default)]
    pub missing_entries: u64,
    pub samples: Vec<Sample>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sample {
    pub kind: Difference,
    /// The shard that the workflow writes to.
    pub shard: ShardName,
    pub key: String,
    /// Those that differ in a mismatched row.
    pub columns: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    Mismatched,
    Missing,
    Extra,
}

impl TableReport {
    pub fn differences(&self) -> u64 {
        self.mismatched + self.missing + self.extra
    }

    fn has_room(&self, kind: Difference) -> bool {
        self.samples.iter().filter(|sample| sample.kind == kind).count() < SAMPLES
    }

    pub fn absorb(&mut self, other: Self) {
        self.rows_compared += other.rows_compared;
        self.mismatched += other.mismatched;
        self.missing += other.missing;
        self.extra += other.extra;
        for sample in other.samples {
            if self.has_room(sample.kind) {
                self.samples.push(sample);
            }
        }
    }

    /// The same, with source and target changing places.
    pub fn reverse(&mut self) {
        (self.missing, self.extra) = (self.extra, self.missing);
        for sample in &mut self.samples {
            sample.kind = match sample.kind {
                Difference::Missing => Difference::Extra,
                Difference::Extra => Difference::Missing,
                same => same,
            };
        }
    }

    fn note(
        &mut self,
        layout: &Layout,
        shard: &ShardName,
        source: Option<&Row>,
        target: Option<&Row>,
    ) {
        let (kind, count, row) = match (source, target) {
            (Some(row), Some(_)) => (Difference::Mismatched, &mut self.mismatched, row),
            (Some(row), None) => (Difference::Missing, &mut self.missing, row),
            (None, Some(row)) => (Difference::Extra, &mut self.extra, row),
            (None, None) => return,
        };
        *count += 1;
        if self.has_room(kind) {
            let pairs = row.cells().zip(target.unwrap_or(row).cells());
            let differing =
                layout.definition.table.columns.iter().zip(pairs).filter(|(_, (a, b))| a != b);
            let columns = differing.map(|(column, _)| column.name.clone()).take(SAMPLES).collect();
            self.samples.push(Sample {
                kind,
                shard: shard.clone(),
                key: layout.describe(row),
                columns,
            });
        }
    }
}

/// Connections whose open snapshots show the same transactions of the source.
pub struct Pinned {
    pub source: (ShardName, Source),
    pub targets: Vec<(ShardName, Source)>,
}

impl Pinned {
    /// For a table that neither side shards.
    async fn compare_tallies(&mut self, layout: &Layout, homes: &Homes) -> Result<TableReport> {
        let (Self { source: (name, source), targets }, mut report) = (self, TableReport::default());
        let mut targets =
            Vec::from_iter(targets.iter_mut().filter(|(shard, _)| homes.goes(name, shard)));
        let mut tallying = Vec::new();
        for (_, target) in &mut targets {
            tallying.push(Tally::of(target, layout, Side::New));
        }
        let (ours, all) =
            tokio::try_join!(Tally::of(source, layout, Side::Old), try_join_all(tallying))?;
        report.rows_compared = ours.rows();
        for (theirs, (shard, target)) in all.iter().zip(targets) {
            ours.compare(theirs, &mut report);
            let limit = if layout.is_reshaped { SAMPLES } else { 0 };
            for row in ours.lacking(theirs, layout, [source, target], limit).await? {
                let columns = changed_columns(target, layout, &row).await?;
                let kind =
                    if columns.is_empty() { Difference::Missing } else { Difference::Mismatched };
                report.samples.push(Sample {
                    kind,
                    shard: shard.clone(),
                    key: layout.describe(&row),
                    columns,
                });
            }
        }
        Ok(report)
    }

    /// `is_first` says that this source counts the rows of a reference table.
    pub async fn compare(
        &mut self,
        course: &Course,
        table: &str,
        is_first: bool,
    ) -> Result<TableReport> {
        let (_, target) = self.targets.first_mut().context("a source has no target")?;
        let layout = Layout::read(course, target, table).await?;
        let mut report = match layout.whole().filter(|_| layout.is_keyless || layout.is_reshaped) {
            Some(homes) => self.compare_tallies(&layout, &homes).await?,
            None => self.compare_ranges(&course.from, &layout).await?,
        };
        if layout.is_reference() && !is_first {
            report.rows_compared = 0;
        }
        Ok(report)
    }

    async fn compare_ranges(
        &mut self,
        context: &WorkflowContext,
        layout: &Layout,
    ) -> Result<TableReport> {
        let Self { source: (name, source), targets } = self;
        let (definition, evaluator) =
            (&layout.definition, &mut RemoteEvaluator::new(&context.picker(name, &SOURCE_TYPES)));
        let (mut report, mut after) = (TableReport::default(), None);
        loop {
            let chunk = source.chunk(definition, after.as_ref()).await?;
            let through =
                chunk.rows.last().filter(|_| !chunk.is_last).map(|row| definition.key.of(row));
            let homes = layout.homes(&Vec::from_iter(&chunk.rows), evaluator).await?;
            report.rows_compared += chunk.rows.len() as u64;
            let sql = layout.target.range_query(after.as_ref(), through.as_ref())?;
            for (_, target) in targets.iter_mut() {
                target.start_rows(&sql).await?;
            }
            for (row, _) in chunk.rows.iter().zip(&homes).filter(|(_, homes)| !homes.fits(name)) {
                report.note(layout, name, Some(row), None);
            }
            for (shard, target) in targets.iter_mut() {
                let own = chunk.rows.iter().zip(&homes).filter(|(_, home)| home.goes(name, shard));
                let mut expected: HashMap<Row, &Row> =
                    own.map(|(row, _)| (definition.key.of(row), row)).collect();
                let (decoder, mut has_more) = (target.columns(&layout.target).await?, true);
                while has_more {
                    let Chunk { rows, is_last } = target.next_rows(&decoder).await?;
                    has_more = !is_last;
                    for (row, home) in
                        rows.iter().zip(layout.homes(&Vec::from_iter(&rows), evaluator).await?)
                    {
                        // A row that belongs on no source of this target is counted with its first.
                        let is_stray = (!home.to.is_on(shard)
                            || matches!(home.from, Home::Nowhere))
                            && name.contains(shard.start());
                        if home.goes(name, shard) || is_stray {
                            let original = expected.remove(&definition.key.of(row));
                            if original != Some(row) {
                                report.note(layout, shard, original, Some(row));
                            }
                        }
                    }
                }
                // A flow leaves out a row that is in the way of another source's, if it has changed since.
                let mut primary = match layout.contested.is_some() && !expected.is_empty() {
                    true => Some(context.primary(name).await?),
                    false => None,
                };
                for row in expected.into_values() {
                    if let Some(primary) = &mut primary
                        && !primary.has_now(definition, row).await?
                    {
                        continue;
                    }
                    report.note(layout, shard, Some(row), None);
                }
            }
            if through.is_none() {
                return Ok(report);
            }
            after = through;
        }
    }
}
