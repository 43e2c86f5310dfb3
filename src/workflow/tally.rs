//! Compares two tables whose rows cannot be matched in the order of a key, by hashes of those rows.

use anyhow::Result;
use foldhash::HashMap;

use super::diff::TableReport;
use super::layout::Layout;
use super::statements;
use crate::binlog::Row;
use crate::topology::table_work::Side;
use crate::vstream::source::Source;

const BUCKETS: usize = 1 << 16;

/// Hands over each row of one side's table, after its hash.
async fn scan(
    server: &mut Source,
    layout: &Layout,
    side: Side,
    mut take: impl FnMut(u64, Row),
) -> Result<()> {
    let table = if side == Side::Old { &layout.definition } else { &layout.target };
    server.scan(table, &table.select_all(), |row| take(layout.columns.hash(side, &row), row)).await
}

/// A table's rows in buckets by their hashes: how many each has, and the sum of those.
pub struct Tally(Vec<(u64, u64)>);

impl Tally {
    pub async fn of(server: &mut Source, layout: &Layout, side: Side) -> Result<Self> {
        let mut buckets = vec![(0, 0_u64); BUCKETS];
        let count = |hash, _| {
            let (count, sum) = &mut buckets[hash as usize % BUCKETS];
            (*count, *sum) = (*count + 1, sum.wrapping_add(hash));
        };
        scan(server, layout, side, count).await.map(|()| Self(buckets))
    }

    pub fn rows(&self) -> u64 {
        self.0.iter().map(|(count, _)| count).sum()
    }

    /// It counts the fewest rows that explain the difference.
    pub fn compare(&self, target: &Self, report: &mut TableReport) {
        for (ours, theirs) in self.0.iter().zip(&target.0).filter(|(ours, theirs)| ours != theirs) {
            let swapped = u64::from(ours.0 == theirs.0);
            report.missing += ours.0.saturating_sub(theirs.0) + swapped;
            report.extra += theirs.0.saturating_sub(ours.0) + swapped;
        }
    }

    /// Up to so many rows of the source that the target lacks. It reads both tables again.
    pub async fn lacking(
        &self,
        theirs: &Self,
        layout: &Layout,
        [source, target]: [&mut Source; 2],
        limit: usize,
    ) -> Result<Vec<Row>> {
        let is_short =
            |at: &usize| self.0[*at] != theirs.0[*at] && self.0[*at].0 >= theirs.0[*at].0;
        let buckets = Vec::from_iter((0..BUCKETS).filter(is_short).take(limit));
        let (mut counts, mut rows) = (HashMap::<u64, u64>::default(), Vec::new());
        let is_wanted = |hash: u64| buckets.contains(&(hash as usize % BUCKETS));
        if buckets.is_empty() {
            return Ok(rows);
        }
        let count = |hash, _| {
            if is_wanted(hash) {
                *counts.entry(hash).or_default() += 1;
            }
        };
        scan(target, layout, Side::New, count).await?;
        let take = |hash, row| match counts.get_mut(&hash) {
            Some(count @ 1..) => *count -= 1,
            _ if is_wanted(hash) && rows.len() < limit => rows.push(row),
            _ => {}
        };
        scan(source, layout, Side::Old, take).await.map(|()| rows)
    }
}

/// The columns in which the target's row with this one's key differs from it. None if it has no such row.
pub async fn changed_columns(
    target: &mut Source,
    layout: &Layout,
    row: &Row,
) -> Result<Vec<String>> {
    let sql = statements::select(layout, &layout.target, std::slice::from_ref(row))? + " LIMIT 1";
    let found = target.one_row(&layout.target, &sql).await?;
    Ok(found.map(|theirs| layout.columns.differing(row, &theirs)).unwrap_or_default())
}

/// What a migration would do to a row that has this key, and differs in these columns.
pub fn loss(key: &str, columns: &[String]) -> String {
    match columns {
        [] => format!(
            "the row with {key} would be lost, as a duplicate in a unique key or since its key is cut"
        ),
        _ => format!("the row with {key} would not keep its value in `{}`", columns.join("`, `")),
    }
}

pub async fn describe_loss(target: &mut Source, layout: &Layout, row: &Row) -> Result<String> {
    let key = layout.describe(row);
    Ok(match layout.is_keyless {
        true => format!("the row with {key} would not keep its values"),
        false => loss(&key, &changed_columns(target, layout, row).await?),
    })
}
