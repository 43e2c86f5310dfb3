//! Fills a gather's copies: asks the shards for each table's rows, and stores them in batches.
//! The gate holds one batch and the join keys, never a table.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Session;
use super::derived::Derived;
use super::request::Request;
use super::scratch::Scratch;
use super::sources::Sources;
use crate::backend::failure::Failure;
use crate::health::shard::Shard;
use crate::routing::gather::{Copy, Fallbacks, Gather, Keys};
use crate::routing::plan::Route;
use crate::sql::quote;
use crate::sql::splice::Outbound;
use crate::wire::cells::Cells;
use crate::wire::error::{Code, ServerError};

/// The size of the statements that fill a copy, and of those that write rows back.
pub const BATCH_BYTES: usize = 256 << 10;

/// What the fetches of one statement have brought so far.
#[derive(Default)]
struct FetchStats {
    rows: u64,
    bytes: u64,
    /// By copy and column.
    keys: BTreeMap<(usize, usize), Keys>,
    /// Of the shards that were passed over.
    warnings: u16,
}

impl Session {
    /// Returns how many shards were passed over.
    pub(super) async fn fill_copies(
        &mut self,
        request: &Request<'_>,
        gather: &Gather,
        scratch: &mut Scratch,
        fallbacks: &mut Fallbacks,
    ) -> Result<u16, Failure> {
        let mut haul = FetchStats::default();
        for (number, copy) in gather.copies.iter().enumerate() {
            haul.keys
                .extend(copy.leading.iter().map(|&column| ((number, column), Keys::default())));
            let limit = (self.gate.settings().gather.rows - haul.rows).saturating_add(1);
            let Some(fetch) = copy.fetch(limit, |leader| haul.keys.get(&leader)) else { continue };
            let Err(failure) =
                self.fetch_copy(request, (number, copy), fetch, scratch, &mut haul).await
            else {
                continue;
            };
            if failure.error.is(Code::DUPLICATE) {
                fallbacks.no_unique_keys = true;
            } else if failure.error.is_about_names() || failure.error == does_not_fit() {
                // Without a filter, a fetch names nothing but the table's columns.
                let was_bare = std::mem::replace(&mut fallbacks.no_filters, true);
                let failure = if was_bare { does_not_fit().into() } else { failure };
                return Err(self.unless_stale(request, &copy.database, failure).await);
            }
            return Err(failure);
        }
        Ok(haul.warnings)
    }

    async fn fetch_copy(
        &mut self,
        parent: &Request<'_>,
        (number, copy): (usize, &Copy),
        fetch: Outbound<'_>,
        scratch: &mut Scratch,
        haul: &mut FetchStats,
    ) -> Result<(), Failure> {
        let derived = Derived::new(parent, fetch, false)?;
        let text = derived.lexed.text();
        let (view, plan) = self.plan(&text).await?;
        let request = &Request {
            directives: parent.directives,
            ..self.request(&text, derived.bindings(), &plan, &view)?
        };
        let shards = self.fetch_shards(request).await?;
        let (mut sources, conditions) =
            (Sources::default(), self.state.diagnostics.new_conditions.len());
        let mut outcome =
            self.open(request, &shards, (&request.whole(), copy.locks()), &mut sources).await;
        if outcome.is_ok() {
            outcome = self.store((number, copy), &mut sources, scratch, haul).await;
        }
        let passed_over = sources.passed_over.len();
        self.close(request, sources, outcome).await?;
        // The statement itself raises again what its conditions raised on the shards.
        let raised = &mut self.state.diagnostics.new_conditions;
        raised.drain(conditions..raised.len().saturating_sub(passed_over).max(conditions));
        haul.warnings = haul.warnings.saturating_add(passed_over as u16);
        self.release_free();
        Ok(())
    }

    pub(super) async fn fetch_shards<'a>(
        &mut self,
        request: &Request<'a>,
    ) -> Result<Vec<&'a Arc<Shard>>, Failure> {
        match &request.plan.route {
            Route::Any => Ok(vec![self.any_shard(request)]),
            Route::Keyed(keyed) => Ok(self.reach(request, keyed).await?.0),
            _ => Err(Code::SYNTAX.with("the gate cannot route its own fetch").into()),
        }
    }

    async fn store(
        &mut self,
        (number, copy): (usize, &Copy),
        sources: &mut Sources,
        scratch: &mut Scratch,
        haul: &mut FetchStats,
    ) -> Result<(), Failure> {
        if sources.differ {
            return Err(does_not_fit().into());
        }
        let names: Vec<String> =
            copy.columns.iter().map(|codec| quote::name(&codec.column.name)).collect();
        let head = format!("INSERT INTO {} ({}) VALUES ", copy.name, names.join(","));
        let (mut row, mut batch, mut may_warn, mut source) =
            (Cells::default(), Vec::new(), 0usize, 0);
        while source < sources.len() {
            if self.next_row(sources, source, &mut row).await? {
                (haul.rows, haul.bytes) = (haul.rows + 1, haul.bytes + row.packet.len() as u64);
                self.gate.settings().gather.check(haul.rows, haul.bytes)?;
                batch.extend_from_slice(if batch.is_empty() { head.as_bytes() } else { b"," });
                for (column, codec) in copy.columns.iter().enumerate() {
                    batch.push(if column == 0 { b'(' } else { b',' });
                    let start = batch.len();
                    codec
                        .put(row.get(column), sources.layout.binary, &mut batch)
                        .map_err(|_| does_not_fit())?;
                    may_warn += usize::from(codec.may_warn(row.get(column)));
                    if let Some(keys) = haul.keys.get_mut(&(number, column)) {
                        keys.add(&batch[start..]);
                    }
                }
                batch.push(b')');
            } else {
                source += 1;
            }
            if batch.len() >= BATCH_BYTES || (source == sources.len() && !batch.is_empty()) {
                self.check_not_killed()?;
                scratch.bytes += batch.len() as u64;
                if usize::from(scratch.lease()?.execute(&batch).await?.warnings)
                    > std::mem::take(&mut may_warn)
                {
                    return Err(does_not_fit().into());
                }
                batch.clear();
            }
        }
        Ok(())
    }
}

fn does_not_fit() -> ServerError {
    Code::GENERAL.with("a shard's rows do not fit the table as the first shard defines it; finish the DDL on every shard")
}
