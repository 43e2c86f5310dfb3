//! Makes the entries by which lookups find the rows that a write has stored.

use std::collections::BTreeSet;

use super::Keeper;
use super::unique::Claim;
use crate::backend::entries::{self, BATCH};
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::exec::Executor;
use crate::gate::exec::evaluate::place_weighed;
use crate::routing::constraints::NamedTable;
use crate::routing::gather::ColumnCodec;
use crate::routing::image::Image;
use crate::routing::key::{Charsets, KeyColumn, Placement, Purpose};
use crate::routing::lookup::{Entry, Index};
use crate::sql::quote;
use crate::wire::error::Code;

/// How often an entry is sent, if its shard changes its primary or gives it up to a deadlock.
const MAX_TRIES: usize = 4;

/// [`Placement::Weigh`] if MySQL must say what the column has stored.
fn place(part: &KeyColumn, values: &Image, charsets: Charsets<'_>) -> Placement {
    let column = &part.column;
    let placed = match values.get(&column.name).and_then(|datum| datum.read.as_deref()) {
        None => Placement::Unsure,
        Some(read) if part.weights.is_none() => part.place_stored(Some(read)),
        Some(read) => part.place(&ColumnCodec::new(column).value(read), Purpose::Compare, charsets),
    };
    if placed != Placement::Unsure {
        return placed;
    }
    let stored = part.stored_sql(&quote::name(&column.name));
    Placement::Weigh(format!("(SELECT {stored} FROM {})", values.as_table(&[column])))
}

/// The claims that have a value of the index.
fn claims_in<'r, 'c>(index: &Index, claims: &'r [Claim<'c>]) -> Vec<&'r Claim<'c>> {
    let has_value = |claim: &&Claim<'_>| {
        let has = |part: &KeyColumn| {
            claim.values.get(&part.column.name).is_some_and(|own| !own.is_null())
        };
        index.parts.iter().all(has)
    };
    claims.iter().filter(has_value).collect()
}

fn entry<'p>(
    index: &Index,
    claim: &Claim<'_>,
    parts: impl IntoIterator<Item = &'p Placement>,
) -> Option<Entry> {
    let shard = claim.shard.id.shard.clone();
    Some(Entry { value: index.value_id(parts)?, is_unique: index.is_unique, shard })
}

impl Keeper<'_> {
    /// For rows that may have committed already. It leaves out the values that only MySQL can place.
    pub(super) fn leave_hints(
        &self,
        exec: &Executor<'_>,
        table: NamedTable<'_>,
        claims: &[Claim<'_>],
    ) {
        let mut hints = Vec::new();
        for index in self.keys.indexes(table) {
            for claim in claims_in(&index, claims) {
                let parts =
                    index.parts.iter().map(|own| place(own, &claim.values, exec.vars.charsets()));
                hints.extend(entry(&index, claim, &Vec::from_iter(parts)));
            }
        }
        exec.caller.gate.hints.leave(&self.keys.model.name, hints);
    }

    /// For rows that are written, and not yet committed. The entries of lookups commit here, so one can
    /// outlive its row, but no row can lack one.
    pub(super) async fn make_entries(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        claims: &[Claim<'_>],
    ) -> Result<(), Failure> {
        let mut made = BTreeSet::new();
        for index in self.keys.indexes(table) {
            let claims = claims_in(&index, claims);
            let step = &self.step_for(exec, claims.iter().map(|claim| &claim.values))?;
            let mut columns = Vec::new();
            for part in &index.parts {
                let placed =
                    claims.iter().map(|claim| place(part, &claim.values, exec.vars.charsets()));
                let mut placed = Vec::from_iter(placed);
                place_weighed(exec, step, part, &mut placed).await?;
                columns.push(placed);
            }
            for (row, claim) in claims.iter().enumerate() {
                let entry = entry(&index, claim, columns.iter().map(|column| &column[row]));
                if entry.is_none() && !index.is_unique {
                    let words = format!(
                        "the lookup on `{}`.`{}` cannot take this value",
                        table.name,
                        index.name()
                    );
                    return Err(Code::GENERAL.with(words).into());
                }
                made.extend(entry);
            }
        }
        let (hints, needed): (Vec<Entry>, Vec<Entry>) =
            made.into_iter().partition(|own| own.is_unique);
        for batch in needed.chunks(BATCH) {
            self.store(exec, batch).await?;
        }
        exec.caller.gate.hints.leave(&self.keys.model.name, hints);
        Ok(())
    }

    async fn store(&self, exec: &mut Executor<'_>, batch: &[Entry]) -> Result<(), Failure> {
        let mut step = self.step(exec)?;
        step.fix(exec.vars, "transaction_isolation", "READ-COMMITTED");
        let serving = step.serving();
        let groups = entries::by_shard(batch.into(), &serving.map);
        let statement = |(shard, own): (usize, Vec<Entry>)| {
            (&serving.shards[shard], entries::upsert(&own, false).into_bytes())
        };
        let mut left = Vec::from_iter(groups.into_iter().map(statement));
        for tries in 1.. {
            let answers = exec.run_on_sidecar(&step, &left).await?;
            let mut failed = Vec::new();
            for (statement, answer) in left.into_iter().zip(answers) {
                let Err(failure) = answer else { continue };
                let is_passing = failure.is_fenced()
                    || failure.kind == FailureKind::ConnectionLost
                    || failure.error.is(Code::DEADLOCK);
                if !is_passing || tries == MAX_TRIES {
                    // The error is not the transaction's own, whatever its number.
                    let place = format_args!("shard {}", statement.0.id);
                    let why =
                        format!("it has not stored the entry of a lookup ({})", failure.error);
                    return Err(Failure::not_sent(FailureKind::Unavailable, place, why));
                }
                statement.0.probe_now().await;
                failed.push(statement);
            }
            left = failed;
            if left.is_empty() {
                break;
            }
        }
        Ok(())
    }
}
