//! Unique keys that lack the shard key. A row is written on its shard, where MySQL checks it, and then
//! every other shard is asked for its values.
//!
//! That question goes outside the transaction, since a search that finds nothing would lock a gap for as
//! long as that lasts. Only a row or a lock that it meets is looked at from inside.

use std::sync::Arc;

use super::Keeper;
use super::read::{Found, Lock, Search};
use crate::backend::failure::Failure;
use crate::gate::exec::Executor;
use crate::gate::exec::stored_write::BATCH_ROWS;
use crate::health::shard::Shard;
use crate::routing::constraints::{NamedTable, UniqueKey};
use crate::routing::image::Image;
use crate::sql::quote;
use crate::wire::error::Code;
use crate::wire::rows::Rows;

/// How often a write gives way to others that want the same values, before it waits where it is.
const MAX_YIELDS: usize = 20;
/// An ALTER TABLE may be waiting for this session's transaction, and a question beside that for the ALTER.
const ASK: &str = "SELECT /*+ SET_VAR(lock_wait_timeout = 1) */ 1 FROM";

/// Values of a unique key or of a lookup that have been written on a shard.
pub(super) struct Claim<'c> {
    /// The key by which no other shard may have them, if one could.
    pub key: Option<UniqueKey<'c>>,
    pub values: Image,
    pub shard: Arc<Shard>,
}

/// A row that has a claim's values. It is locked, and has its watched columns.
pub(super) struct Clash<'c> {
    pub key: &'c str,
    pub values: Image,
    pub row: Found,
}

/// What a write has done.
pub(super) struct Attempt<'c, T> {
    pub outcome: T,
    pub claims: Vec<Claim<'c>>,
    /// If not, it is undone even where nothing is in its way.
    pub is_wanted: bool,
}

/// `None` if the search has met another transaction's lock, and was not to wait.
async fn unless_locked<'e, T>(
    exec: &mut Executor<'e>,
    search: impl AsyncFnOnce(&mut Executor<'e>) -> Result<T, Failure>,
) -> Result<Option<T>, Failure> {
    let conditions = exec.vars.diagnostics.new_conditions.len();
    match search(exec).await {
        Err(failure) if failure.error.is(Code::ROW_IS_LOCKED) => {
            exec.vars.diagnostics.new_conditions.truncate(conditions);
            Ok(None)
        }
        found => found.map(Some),
    }
}

impl<'a> Keeper<'a> {
    /// What a row on this shard claims, by the keys whose values it has and that `counts`.
    pub(super) fn claims<'c>(
        &self,
        table: NamedTable<'c>,
        (shard, row): (&Arc<Shard>, &Image),
        counts: impl Fn(&Image) -> bool,
    ) -> Vec<Claim<'c>>
    where
        'a: 'c,
    {
        let keys = self.keys.global_keys(table).into_iter();
        let unique = keys.filter(|key| !key.is_null_in(row));
        let unique = unique.filter_map(|key| Some((key.values_in(row)?, Some(key))));
        let looked_up = self.keys.looked_up(table).into_iter().map(|own| (row.only(&[own]), None));
        let values = unique.chain(looked_up).filter(|(values, _)| counts(values));
        values.map(|(values, key)| Claim { key, values, shard: shard.clone() }).collect()
    }

    /// What an update has brought to the row's shard.
    pub(super) fn new_claims<'c>(
        &self,
        table: NamedTable<'c>,
        before: &Found,
        after: &Found,
    ) -> Vec<Claim<'c>>
    where
        'a: 'c,
    {
        let has_moved = !Arc::ptr_eq(&before.shard, &after.shard);
        self.claims(table, (&after.shard, &after.image), |values| {
            has_moved || !before.image.includes(values)
        })
    }

    pub(super) async fn duplicate(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        Clash { key, values, .. }: &Clash<'_>,
    ) -> Failure {
        let keys = self.keys.global_keys(table);
        let Some(key) = keys.iter().find(|own| own.name == *key) else {
            return Code::DUPLICATE.with("Duplicate entry").into();
        };
        let printed = async {
            let Some(sql) = key.printing(values) else { return Ok(Rows::default()) };
            let step = self.step_for(exec, [values])?;
            exec.ask(&step, quote::in_charset(step.text, &sql)?).await
        };
        match printed.await {
            Ok(rows) => key.duplicate(table.name, values, rows.cell(0)).into(),
            Err(failure) => failure,
        }
    }

    /// Keeps a write unless other shards have rows in its way; then it is undone, and they are returned.
    ///
    /// Two writes of one value can each find the other's row locked. The one on the later shard is
    /// undone while it waits, so that they do not wait for each other.
    pub(super) async fn claim<'c, 'e, T>(
        &self,
        exec: &mut Executor<'e>,
        table: NamedTable<'_>,
        write: impl AsyncFn(&mut Executor<'e>) -> Result<Attempt<'c, T>, Failure>,
    ) -> Result<(T, Vec<Clash<'c>>), Failure> {
        let conditions = exec.vars.diagnostics.new_conditions.len();
        let is_repeatable = self.request.plan.scan.effects.assigns.is_empty();
        let mut yields = if is_repeatable { 0 } else { MAX_YIELDS };
        loop {
            let work = async |exec: &mut Executor<'e>| {
                let attempt = write(exec).await?;
                let search = async |exec: &mut Executor<'e>| {
                    self.clashes(exec, table, &attempt.claims, yields < MAX_YIELDS).await
                };
                let clashes = unless_locked(exec, search).await?;
                Ok((attempt, clashes))
            };
            let is_kept = |(attempt, clashes): &(Attempt<'c, T>, Option<Vec<Clash<'c>>>)| {
                attempt.is_wanted && clashes.as_ref().is_some_and(Vec::is_empty)
            };
            let tried = exec.tentatively(work, is_kept).await?;
            if is_kept(&tried) {
                self.make_entries(exec, table, &tried.0.claims).await?;
            }
            let (attempt, clashes) = tried;
            if let Some(clashes) = clashes {
                return Ok((attempt.outcome, clashes));
            }
            let clashes = self.clashes(exec, table, &attempt.claims, false).await?;
            if !clashes.is_empty() {
                return Ok((attempt.outcome, clashes));
            }
            exec.vars.diagnostics.new_conditions.truncate(conditions);
            yields += 1;
        }
    }

    pub(super) async fn claim_or_fail<'c, 'e, T>(
        &self,
        exec: &mut Executor<'e>,
        table: NamedTable<'_>,
        write: impl AsyncFn(&mut Executor<'e>) -> Result<Attempt<'c, T>, Failure>,
    ) -> Result<T, Failure> {
        let (outcome, clashes) = self.claim(exec, table, write).await?;
        match clashes.first() {
            Some(clash) => Err(self.duplicate(exec, table, clash).await),
            None => Ok(outcome),
        }
    }

    /// With `may_yield`, it fails where it would wait for a shard before the claim's own.
    async fn clashes<'c>(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        claims: &[Claim<'c>],
        may_yield: bool,
    ) -> Result<Vec<Clash<'c>>, Failure> {
        let mut clashes = Vec::new();
        for claim @ Claim { key, values, .. } in claims {
            let Some(key) = key else { continue };
            let doubtful = self.doubtful_shards(exec, table, std::slice::from_ref(claim)).await?;
            let is_held =
                !doubtful.is_empty() && self.was_there_before(exec, table, key, claim).await?;
            for shard in doubtful {
                let yields = may_yield && shard.id.shard < claim.shard.id.shard;
                let lock = if yields || is_held { Lock::UpdateAtOnce } else { Lock::Update };
                let search = async |exec: &mut Executor<'_>| {
                    self.rows_with(exec, table, &shard, (key, values), lock)
                        .await
                        .map(|mut rows| rows.pop())
                };
                let found = match is_held {
                    true => unless_locked(exec, search).await?.flatten(),
                    false => search(exec).await?,
                };
                clashes.extend(found.map(|row| Clash {
                    key: key.name,
                    values: values.clone(),
                    row,
                }));
            }
        }
        Ok(clashes)
    }

    /// Whether a committed row of the claim's own shard has its values, as when an upsert has met that
    /// row. Then a row that is locked on another shard is a rival's attempt, which is waiting for this
    /// transaction. One that is not locked is this transaction's own.
    async fn was_there_before(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        key: &UniqueKey<'_>,
        claim: &Claim<'_>,
    ) -> Result<bool, Failure> {
        if exec.has_locked_tables() {
            return Ok(false);
        }
        let mut step = self.step_for(exec, [&claim.values])?;
        step.fix(exec.vars, "transaction_isolation", "READ-COMMITTED");
        let sql = format!(
            "{ASK} {} WHERE {} LIMIT 1",
            self.name(exec, table)?,
            key.condition(&claim.values)
        );
        let question = (&claim.shard, quote::in_charset(step.text, &sql)?);
        let answers = exec.ask_aside(&step, &[question]).await?;
        Ok(answers.iter().flatten().any(|found| !found.rows.is_empty()))
    }

    async fn rows_with(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        shard: &Arc<Shard>,
        (key, values): (&UniqueKey<'_>, &Image),
        lock: Lock,
    ) -> Result<Vec<Found>, Failure> {
        let columns = self.keys.watched(table);
        let search = Search::to_change(table, &columns, std::slice::from_ref(values));
        self.read(exec, Search { on: Some(shard), by: Some(key), lock, ..search }).await
    }

    /// The rows of one shard that have these values of a key, or of some of its parts. It locks no gap
    /// where there is none.
    pub(super) async fn rows_by_key(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        shard: &Arc<Shard>,
        (key, values): (&UniqueKey<'_>, &Image),
    ) -> Result<Vec<Found>, Failure> {
        if self.are_clear(exec, table, key, &[(shard, vec![values])]).await? == [true] {
            return Ok(Vec::new());
        }
        self.rows_with(exec, table, shard, (key, values), Lock::Update).await
    }

    /// The shards that may have a row in the way of one of these.
    pub(super) async fn doubtful_shards(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        claims: &[Claim<'_>],
    ) -> Result<Vec<Arc<Shard>>, Failure> {
        let shards = &self.step(exec)?.serving().shards;
        let mut doubtful = Vec::new();
        for key in self.keys.global_keys(table) {
            let own = Vec::from_iter(
                claims
                    .iter()
                    .filter(|claim| claim.key.as_ref().is_some_and(|own| own.name == key.name)),
            );
            for batch in own.chunks(BATCH_ROWS) {
                let others = |shard| {
                    let others = batch.iter().filter(|claim| !Arc::ptr_eq(&claim.shard, shard));
                    let values = Vec::from_iter(others.map(|claim| &claim.values));
                    (!values.is_empty()).then_some((shard, values))
                };
                let asked = Vec::from_iter(shards.iter().filter_map(others));
                let are_clear = self.are_clear(exec, table, &key, &asked).await?;
                let unclear = asked.iter().zip(are_clear).filter(|(_, is_clear)| !is_clear);
                doubtful.extend(unclear.map(|((shard, _), _)| Arc::clone(shard)));
            }
        }
        Ok(doubtful)
    }

    /// Whether each shard is sure to have no row with any of its values, and no write of one under way.
    async fn are_clear(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        key: &UniqueKey<'_>,
        asked: &[(&Arc<Shard>, Vec<&Image>)],
    ) -> Result<Vec<bool>, Failure> {
        let step =
            self.step_for(exec, asked.iter().flat_map(|(_, values)| values.iter().copied()))?;
        let (name, index) = (self.name(exec, table)?, quote::name(key.name));
        let mut questions = Vec::new();
        for (shard, values) in asked {
            let sql = format!(
                "{ASK} {name} FORCE INDEX ({index}) WHERE {} LIMIT 1 FOR UPDATE NOWAIT",
                Vec::from_iter(values.iter().map(|own| key.condition(own))).join(" OR ")
            );
            questions.push((*shard, quote::in_charset(step.text, &sql)?));
        }
        let answers = exec.ask_aside(&step, &questions).await?;
        Ok(answers
            .iter()
            .map(|found| found.as_ref().is_ok_and(|own| own.rows.is_empty()))
            .collect())
    }
}
