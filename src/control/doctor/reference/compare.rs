//! Compares two copies of a keyed reference table. Each suspect of the unlocked scans is read again
//! in a transaction of its own, so that clients wait for one row at a time.

use std::fmt;

use anyhow::Result;

use super::locks::{Primaries, Transactions};
use super::mend::{Blocker, Mender};
use super::scan::{Scan, Wanted};
use crate::binlog::Row;
use crate::workflow::layout::Layout;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Report,
    Mend,
}

/// How a row of a copy differs from the first shard's.
pub enum Difference {
    Missing(Row),
    Extra(Row),
    Changed { right: Row, wrong: Row },
}

#[derive(Default)]
pub struct Counts {
    missing: u64,
    extra: u64,
    changed: u64,
    /// The key of the first row that was counted.
    sample: Option<String>,
}

#[derive(Default)]
pub struct Comparison {
    pub mended: Counts,
    pub remaining: Counts,
    /// The key of the first row that could not be mended, and why.
    pub blocked: Option<(String, Blocker)>,
    pub is_cut_short: bool,
}

enum Outcome {
    NoDifference,
    Found(Difference),
    Mended(Difference),
    Blocked(Difference, Blocker),
}

impl Difference {
    pub fn row(&self) -> &Row {
        match self {
            Self::Missing(row) | Self::Extra(row) | Self::Changed { right: row, .. } => row,
        }
    }
}

impl Counts {
    pub fn is_empty(&self) -> bool {
        self.sample.is_none()
    }

    pub fn absorb(&mut self, other: &Self) {
        self.missing += other.missing;
        self.extra += other.extra;
        self.changed += other.changed;
        if self.sample.is_none() {
            self.sample.clone_from(&other.sample);
        }
    }

    fn count(&mut self, layout: &Layout, difference: &Difference) {
        match difference {
            Difference::Missing(_) => self.missing += 1,
            Difference::Extra(_) => self.extra += 1,
            Difference::Changed { .. } => self.changed += 1,
        }
        self.sample.get_or_insert_with(|| layout.describe(difference.row()));
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { missing, extra, changed, sample } = self;
        let sample = sample.as_deref().unwrap_or_default();
        write!(f, "{missing} missing, {extra} extra and {changed} changed rows, such as {sample}")
    }
}

impl Comparison {
    /// After an error it holds what was found and mended until then.
    pub async fn run(
        &mut self,
        primaries: &Primaries<'_>,
        layout: &Layout,
        rows: u64,
        purpose: Purpose,
    ) -> Result<()> {
        let Primaries { context, first, other } = primaries;
        // Walking the first shard finds missing and changed rows; walking the other finds extra ones.
        for (walked, searched, wanted) in
            [(first, other, Wanted::SameRow), (other, first, Wanted::SameKey)]
        {
            let walked = walked.connect(context).await?;
            let searched = searched.connect(context).await?;
            let mut scan = Scan::new(&layout.definition, walked, searched, wanted, rows);
            while let Some(suspects) = scan.next().await? {
                if !suspects.is_empty() {
                    self.settle(primaries, layout, &suspects, wanted, purpose).await?;
                }
            }
            self.is_cut_short |= scan.is_cut_short;
            if !scan.met_unknown_key {
                break;
            }
        }
        Ok(())
    }

    async fn settle(
        &mut self,
        primaries: &Primaries<'_>,
        layout: &Layout,
        suspects: &[Row],
        wanted: Wanted,
        purpose: Purpose,
    ) -> Result<()> {
        let mender = match purpose {
            Purpose::Mend => Some(Mender::new(primaries, &layout.definition).await?),
            Purpose::Report => None,
        };
        let mut transactions = Transactions::open(primaries).await?;
        for suspect in suspects {
            let outcome = loop {
                let attempt =
                    settle_row(&mut transactions, layout, suspect, wanted, mender.as_ref()).await;
                if let Some(outcome) = transactions.end(attempt).await? {
                    break outcome;
                }
            };
            match outcome {
                Outcome::NoDifference => {}
                Outcome::Found(difference) => self.remaining.count(layout, &difference),
                Outcome::Mended(difference) => self.mended.count(layout, &difference),
                Outcome::Blocked(difference, blocker) => {
                    self.remaining.count(layout, &difference);
                    self.blocked
                        .get_or_insert_with(|| (layout.describe(difference.row()), blocker));
                }
            }
        }
        Ok(())
    }
}

async fn settle_row(
    transactions: &mut Transactions<'_>,
    layout: &Layout,
    suspect: &Row,
    wanted: Wanted,
    mender: Option<&Mender<'_>>,
) -> Result<Outcome> {
    let definition = &layout.definition;
    let at_key = definition.at_key(&definition.key.of(suspect))?;
    let select = format!("{} WHERE {at_key}", definition.select_all());
    let mode = if mender.is_some() { "UPDATE" } else { "SHARE" };
    let right = transactions.first.one_row(definition, &format!("{select} FOR SHARE")).await?;
    let found = transactions.other.one_row(definition, &format!("{select} FOR {mode}")).await?;
    // Keys that are equal only by collation make a row a suspect of both scans. One counts it.
    let difference = match (wanted, right, found) {
        (Wanted::SameRow, Some(right), None) => Difference::Missing(right),
        (Wanted::SameRow, Some(right), Some(wrong)) if right != wrong => {
            Difference::Changed { right, wrong }
        }
        (Wanted::SameKey, None, Some(extra)) => Difference::Extra(extra),
        _ => return Ok(Outcome::NoDifference),
    };
    let Some(mender) = mender else {
        transactions.confirm_locks().await?;
        return Ok(Outcome::Found(difference));
    };
    Ok(match mender.mend(transactions, &difference).await? {
        Ok(()) => Outcome::Mended(difference),
        Err(blocker) => Outcome::Blocked(difference, blocker),
    })
}
