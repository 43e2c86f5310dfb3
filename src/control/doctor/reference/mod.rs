//! Compares each shard's copy of a reference table with the first shard's, and mends it on request.
//! Nothing is reported or changed on the word of an unlocked read, since clients may be writing.

mod checksum;
mod compare;
mod locks;
mod mend;
mod scan;

use std::sync::Arc;

use anyhow::Result;

use self::checksum::Checksums;
use self::compare::{Comparison, Counts, Purpose};
use self::locks::Primaries;
use super::Finding;
use super::Level::{Fixed, Problem, Warning};
use crate::routing::range::ShardName;
use crate::vstream::source::is_lock_conflict;
use crate::workflow::WorkflowContext;
use crate::workflow::layout::Layout;

/// Mending one row can unblock another, in any table, through a foreign key or a unique key. So the
/// copies with blocked rows are gone over again while that helps, this many times at most.
const ROUNDS: usize = 10;

pub enum Table {
    Keyed(Arc<Layout>),
    /// Its rows cannot be matched one by one.
    Keyless(String),
}

/// A reference table, and a shard whose copy of it should equal the first shard's.
pub struct TableCopy {
    pub table: Table,
    pub shard: ShardName,
}

/// One keyspace's check of its reference tables.
pub struct Check<'a> {
    pub context: &'a WorkflowContext,
    /// The shard with the lowest key range. Its copies are taken to be right.
    pub first: &'a ShardName,
    pub rows: u64,
    pub fix: bool,
}

/// How far the check of one copy of a keyed table has come.
struct Progress<'a> {
    layout: &'a Layout,
    shard: &'a ShardName,
    /// In all rounds together.
    mended: Counts,
    /// That of the latest round.
    comparison: Comparison,
    failure: Option<anyhow::Error>,
}

/// Why `--fix` must leave the keyspace's rows alone, as advice.
fn refusal(context: &WorkflowContext) -> Option<String> {
    let snapshot = context.term.snapshot();
    let record = snapshot.keyspaces.get(&context.keyspace)?;
    if record.watch_only {
        return Some(
            "mend the copy by hand; `--fix` changes no rows in a watch-only keyspace".into(),
        );
    }
    let workflow = snapshot
        .table_workflows()
        .find(|(.., work)| work.involves(&context.keyspace))
        .map(|(name, ..)| name);
    let workflow = workflow.or(record.workflows.keys().next())?;
    Some(format!(
        "complete or cancel workflow `{workflow}` first; `--fix` changes no rows while a workflow runs"
    ))
}

impl Check<'_> {
    pub async fn run(&self, copies: &[TableCopy], findings: &mut Vec<Finding>) {
        let mut keyed = Vec::new();
        for TableCopy { table, shard } in copies {
            match table {
                Table::Keyless(name) => findings.extend(self.check_keyless(name, shard).await),
                Table::Keyed(layout) => keyed.push(Progress {
                    layout,
                    shard,
                    mended: Counts::default(),
                    comparison: Comparison::default(),
                    failure: None,
                }),
            }
        }
        let refusal = refusal(self.context);
        let purpose = if self.fix && refusal.is_none() { Purpose::Mend } else { Purpose::Report };
        for round in 0..ROUNDS {
            let mut has_mended = false;
            for progress in &mut keyed {
                let is_blocked =
                    progress.comparison.blocked.is_some() && progress.failure.is_none();
                if round == 0 || is_blocked {
                    progress.failure = self.compare(progress, purpose).await.err();
                    progress.mended.absorb(&progress.comparison.mended);
                    has_mended |= !progress.comparison.mended.is_empty();
                }
            }
            if !has_mended {
                break;
            }
        }
        for progress in &keyed {
            self.report(progress, refusal.as_deref(), findings);
        }
    }

    async fn compare(&self, progress: &mut Progress<'_>, purpose: Purpose) -> Result<()> {
        progress.comparison = Comparison::default();
        let primaries = Primaries::find(self.context, self.first, progress.shard)?;
        progress.comparison.run(&primaries, progress.layout, self.rows, purpose).await
    }

    fn report(&self, progress: &Progress<'_>, refusal: Option<&str>, findings: &mut Vec<Finding>) {
        let Progress { layout, shard, mended, comparison, failure } = progress;
        let table = layout.name();
        let place = self.context.id(shard);
        let differs = self.differs(table);
        let safe_fix = format!("make its rows equal to those on shard {}", self.first);
        if !mended.is_empty() {
            let finding = Fixed.at(&place, format!("{differs}: {mended}"), &safe_fix);
            findings.push(Finding { safe: true, ..finding });
        }
        if !comparison.remaining.is_empty() {
            let what = format!("{differs}: {}", comparison.remaining);
            findings.push(match (&comparison.blocked, refusal) {
                (Some((key, blocker)), _) => Problem.at(
                    &place,
                    format!("{what}; the row with {key} is not mended, since {blocker}"),
                    blocker.way_out(&format!("{}:{shard}", self.context.keyspace)),
                ),
                (None, Some(refusal)) => Problem.at(&place, what, refusal),
                (None, None) => Finding { safe: true, ..Problem.at(&place, what, safe_fix) },
            });
        }
        if comparison.is_cut_short {
            let what = format!("only the first {} rows of `{table}` were checked", self.rows);
            findings.push(Warning.at(&place, what, "pass a larger --rows"));
        }
        findings.extend(failure.as_ref().map(|error| self.unfinished(table, shard, error)));
    }

    async fn check_keyless(&self, table: &str, shard: &ShardName) -> Option<Finding> {
        let compare = async {
            let primaries = Primaries::find(self.context, self.first, shard)?;
            checksum::compare(&primaries, table, self.rows).await
        };
        let place = self.context.id(shard);
        match compare.await {
            Ok(Checksums::Equal) => None,
            Ok(Checksums::TooManyRows) => Some(Warning.at(
                place,
                format!("`{table}` was not compared: it has no key, and over {} rows", self.rows),
                "pass a larger --rows",
            )),
            Ok(Checksums::Differ { first_rows, other_rows }) => Some(Problem.at(
                place,
                format!(
                    "{}: the checksums differ, with {other_rows} rows here and {first_rows} there",
                    self.differs(table)
                ),
                "mend the copy by hand; `--fix` needs a primary key to match rows",
            )),
            Err(error) => Some(self.unfinished(table, shard, &error)),
        }
    }

    fn differs(&self, table: &str) -> String {
        format!("reference table `{table}` differs from its copy on shard {}", self.first)
    }

    fn unfinished(&self, table: &str, shard: &ShardName, error: &anyhow::Error) -> Finding {
        let place = self.context.id(shard);
        let what = format!("the comparison of `{table}` with shard {} did not end", self.first);
        if is_lock_conflict(error) {
            let what = format!("{what}: other transactions keep its rows locked");
            Warning.at(place, what, "run it again when they have ended")
        } else {
            Problem.at(
                place,
                format!("{what}: {error:#}"),
                "mend the other findings, and run it again",
            )
        }
    }
}
