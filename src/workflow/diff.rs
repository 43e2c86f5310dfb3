//! Compares one table of one source with its targets, byte for byte. The source is read in chunks,
//! and each target is asked for the same range of keys, so only MySQL ever orders keys.

use std::hash::{BuildHasher, BuildHasherDefault};

use anyhow::Result;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::layout::{Home, Layout, Spread};
use super::{SOURCE_TYPES, WorkflowContext};
use crate::binlog::{Definition, Row};
use crate::routing::range::ShardName;
use crate::vstream::placer::Oracle;
use crate::vstream::source::{Chunk, Source};

/// For each table and each kind of difference.
const SAMPLES: usize = 10;
const BUCKETS: usize = 1 << 16;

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

/// The rows of a table that has no key, in buckets by their hashes: how many each has, and the sum of those.
struct Tally(Vec<(u64, u64)>);

impl Tally {
    async fn of(server: &mut Source, definition: &Definition) -> Result<Self> {
        server.start_rows(&definition.select_all()).await?;
        let (decoder, mut buckets) = (server.columns(definition).await?, vec![(0, 0_u64); BUCKETS]);
        loop {
            let Chunk { rows, is_last } = server.next_rows(&decoder).await?;
            for hash in
                rows.iter().map(|row| BuildHasherDefault::<XxHash64>::default().hash_one(row))
            {
                let (count, sum) = &mut buckets[hash as usize % BUCKETS];
                (*count, *sum) = (*count + 1, sum.wrapping_add(hash));
            }
            if is_last {
                return Ok(Self(buckets));
            }
        }
    }

    fn rows(&self) -> u64 {
        self.0.iter().map(|(count, _)| count).sum()
    }

    /// It counts the fewest rows that explain the difference.
    fn compare(&self, target: &Self, report: &mut TableReport) {
        for (ours, theirs) in self.0.iter().zip(&target.0).filter(|(ours, theirs)| ours != theirs) {
            let swapped = u64::from(ours.0 == theirs.0);
            report.missing += ours.0.saturating_sub(theirs.0) + swapped;
            report.extra += theirs.0.saturating_sub(ours.0) + swapped;
        }
    }
}

/// Connections whose open snapshots show the same transactions of the source.
pub struct Pinned {
    pub source: (ShardName, Source),
    pub targets: Vec<(ShardName, Source)>,
}

impl Pinned {
    /// `is_first` says that this source counts the rows of a reference table.
    pub async fn compare(
        &mut self,
        context: &WorkflowContext,
        table: &str,
        is_first: bool,
    ) -> Result<TableReport> {
        let Self { source: (name, source), targets } = self;
        let layout =
            Layout::new(context, source.any_definition(&context.keyspace, table).await?).await?;
        let (definition, oracle) =
            (&layout.definition, &mut Oracle::new(&context.choice(name, &SOURCE_TYPES)));
        let counts = is_first || !matches!(layout.spread, Spread::Whole(Home::Everywhere));
        let (mut report, mut after) = (TableReport::default(), None);
        if let Spread::Whole(home) = &layout.spread
            && definition.is_keyless()
        {
            let expected = Tally::of(source, definition).await?;
            report.rows_compared = if counts { expected.rows() } else { 0 };
            for (_, target) in targets.iter_mut().filter(|(shard, _)| home.goes(name, shard)) {
                expected.compare(&Tally::of(target, definition).await?, &mut report);
            }
            return Ok(report);
        }
        loop {
            let chunk = source.chunk(definition, after.as_ref()).await?;
            let through =
                chunk.rows.last().filter(|_| !chunk.is_last).map(|row| definition.key.of(row));
            let homes = layout.homes(&Vec::from_iter(&chunk.rows), oracle).await?;
            report.rows_compared += if counts { chunk.rows.len() as u64 } else { 0 };
            let sql = definition.range_query(after.as_ref(), through.as_ref())?;
            for (_, target) in targets.iter_mut() {
                target.start_rows(&sql).await?;
            }
            for (row, _) in chunk.rows.iter().zip(&homes).filter(|(_, home)| !home.is_on(name)) {
                report.note(&layout, name, Some(row), None);
            }
            for (shard, target) in targets.iter_mut() {
                let own = chunk.rows.iter().zip(&homes).filter(|(_, home)| home.goes(name, shard));
                let mut expected: HashMap<Row, &Row> =
                    own.map(|(row, _)| (definition.key.of(row), row)).collect();
                let (decoder, mut has_more) = (target.columns(definition).await?, true);
                while has_more {
                    let Chunk { rows, is_last } = target.next_rows(&decoder).await?;
                    has_more = !is_last;
                    for (row, home) in
                        rows.iter().zip(layout.homes(&Vec::from_iter(&rows), oracle).await?)
                    {
                        // A row that belongs on no source of this target is counted with its first.
                        let is_stray = !home.is_on(shard) && name.contains(shard.start());
                        if home.goes(name, shard) || is_stray {
                            let original = expected.remove(&definition.key.of(row));
                            if original != Some(row) {
                                report.note(&layout, shard, original, Some(row));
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
                    report.note(&layout, shard, Some(row), None);
                }
            }
            if through.is_none() {
                return Ok(report);
            }
            after = through;
        }
    }
}
