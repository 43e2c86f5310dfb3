//! One row of an INSERT, and what it does to the rows that are in its way on any shard.

use std::sync::Arc;

use super::{Batch, has_values_for};
use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::Executor;
use crate::gate::exec::insert::write_groups;
use crate::gate::exec::keys::change::{Edit, cannot_find_again};
use crate::gate::exec::keys::read::{Found, Search};
use crate::gate::exec::keys::unique::{Attempt, Clash};
use crate::gate::exec::keys::unless_ignored;
use crate::gate::exec::stored_write::BATCH_ROWS;
use crate::gate::exec::write::sum;
use crate::health::shard::Shard;
use crate::routing::image::{Datum, Image};
use crate::sql::quote;
use crate::wire::error::{Code, unsupported};

pub(super) struct Insertion<'i> {
    pub batch: &'i Batch<'i>,
    pub row: usize,
    /// Its own, or all for a reference table.
    pub shards: &'i [&'i Arc<Shard>],
}

/// Whether an upsert has changed a row, or a REPLACE has deleted one.
fn has_clashed(end: &ResultEnd) -> bool {
    end.ok.affected_rows > 1
}

fn without_repeats<'r>(rows: impl Iterator<Item = &'r Found>) -> Vec<Found> {
    let mut seen = std::collections::HashSet::new();
    rows.filter(|row| seen.insert(row.image.condition())).cloned().collect()
}

impl<'i> Insertion<'i> {
    fn given(&self) -> &'i Image {
        &self.batch.given[self.row]
    }

    fn shard(&self) -> &'i Arc<Shard> {
        self.shards[0]
    }

    async fn send(&self, exec: &mut Executor<'_>, shards: &[&Arc<Shard>]) -> ExecResult {
        let Batch { keeper, rows, .. } = self.batch;
        let groups = shards.iter().map(|shard| (*shard, vec![self.row])).collect();
        let written = write_groups(exec, &keeper.request, rows.plan, &groups, rows.fills).await?;
        Ok(sum(written.into_iter().map(|(_, end)| end)))
    }

    /// It is tried as if nothing were in its way, since looking first would lock gaps.
    pub async fn run(&self, exec: &mut Executor<'_>) -> ExecResult {
        let Batch { keeper, table, rows, .. } = *self.batch;
        let (effect, follows_clashes) = (&rows.keys.effect, rows.keys.follows_clashes);
        let conditions = exec.vars.diagnostics.new_conditions.len();
        if rows.plan.upsert && !effect.deletes {
            self.check_leading_parents(exec).await?;
        }
        let mut replaced = 0;
        loop {
            let attempt = async |exec: &mut Executor<'_>| self.attempt(exec).await;
            let ((reply, stored), clashes) = keeper.claim(exec, table, attempt).await?;
            let mut end = if clashes.is_empty() { reply? } else { reply.unwrap_or_default() };
            let has_met_own = follows_clashes && has_clashed(&end);
            match clashes.first() {
                None if !has_met_own => {
                    if let Some(stored) = stored {
                        self.require_parents(exec, &stored).await?;
                    }
                    end.ok.affected_rows += replaced;
                    return Ok(end);
                }
                Some(clash) if !rows.plan.upsert => {
                    return Err(keeper.duplicate(exec, table, clash).await);
                }
                _ if !keeper.request.plan.scan.effects.assigns.is_empty() => {
                    let what = "assigning a variable in an upsert or a REPLACE that meets a row under a key across shards";
                    return Err(unsupported(what).into());
                }
                _ => exec.vars.diagnostics.new_conditions.truncate(conditions),
            }
            if !effect.deletes {
                return self.upsert(exec, clashes).await;
            }
            let mut clashes = clashes;
            if has_met_own {
                let own = self.own_clashes(exec, &clashes).await?;
                if without_repeats(own.iter().map(|own| &own.row)).len() as u64
                    != end.ok.affected_rows - 1
                {
                    return Err(self.unknown_clash());
                }
                clashes.extend(own);
            }
            // One row's cascade may take the next.
            self.sort_by_keys(exec, &mut clashes).await?;
            let first = Vec::from_iter(clashes.into_iter().take(1).map(|clash| clash.row));
            let edit = Edit { set: None, ignores: false };
            replaced += keeper.change_rows(exec, table, first, edit, None).await?.ok.affected_rows;
        }
    }

    /// Its outcome is the reply, and the row's values if it may have been inserted.
    async fn attempt(
        &self,
        exec: &mut Executor<'_>,
    ) -> Result<Attempt<'i, (ExecResult, Option<Image>)>, Failure> {
        let Batch { rows, .. } = *self.batch;
        let end = match self.send(exec, self.shards).await {
            // The row whose update has failed need not be the one to update.
            Err(failure)
                if failure.error.is(Code::DUPLICATE) && rows.keys.effect.sets.is_some() =>
            {
                let claims = self.batch.claims(self.row, self.shard(), self.given());
                return Ok(Attempt { outcome: (Err(failure), None), claims, is_wanted: false });
            }
            end => end?,
        };
        let is_inserted = end.ok.affected_rows == 1 || rows.keys.effect.deletes;
        let stored = if is_inserted { Some(self.stored(exec, &end).await?) } else { None };
        let claims = match &stored {
            Some(stored) => self.batch.claims(self.row, self.shard(), stored),
            // Another shard may have a row by an earlier key, which is then the one to update.
            None if rows.plan.upsert => self.batch.claims(self.row, self.shard(), self.given()),
            None => Vec::new(),
        };
        let is_wanted = !(rows.keys.follows_clashes && has_clashed(&end));
        Ok(Attempt { outcome: (Ok(end), stored), claims, is_wanted })
    }

    /// The values of the row that has just been inserted.
    async fn stored(&self, exec: &mut Executor<'_>, end: &ResultEnd) -> Result<Image, Failure> {
        let Batch { keeper, table, .. } = *self.batch;
        let mut row = self.given().clone();
        if let Some(id) = table.table.columns.iter().find(|column| column.auto_increment)
            && row.get(&id.name).is_some_and(Datum::is_null)
        {
            let made = Datum::integer(end.ok.insert_id.into());
            row = row.after(&Image::from_iter([(id.name.clone(), made)]));
        }
        if self.batch.links().all(|link| has_values_for(&row, &link))
            && self.batch.has_unique_values(&row)
        {
            return Ok(row);
        }
        let columns = keeper.keys.watched(table);
        match keeper.find_again(exec, table, &columns, (&row, Some(self.shard()))).await? {
            Some(found) => Ok(found.image),
            None if self.may_be_absent() => Ok(Image::default()),
            None => Err(cannot_find_again(table)),
        }
    }

    /// A client that counts found rows gets the reply of an insert for an upsert that has changed nothing.
    fn may_be_absent(&self) -> bool {
        self.batch.rows.keys.effect.sets.is_some() && self.batch.keeper.request.identity.found_rows
    }

    async fn require_parents(&self, exec: &mut Executor<'_>, row: &Image) -> Result<(), Failure> {
        let Batch { keeper, table, .. } = *self.batch;
        for link in self.batch.links() {
            let names = || link.key.child_columns();
            let values = Vec::from_iter(row.renamed(names(), names()));
            let is_stored = Search { on: Some(self.shard()), ..Search::for_any(table, &values) };
            if !keeper.lock_parents(exec, &link, &[row]).await?
                && (!self.may_be_absent() || keeper.exists(exec, is_stored).await?)
            {
                return Err(keeper.keys.lacks_parent(&link).into());
            }
        }
        Ok(())
    }

    /// The rows of its own shard that have its values in a unique key. Where a part of a key is not
    /// known, there may be more. By the keys of `others` there is only a rival's attempt, which waits for this one.
    async fn own_clashes(
        &self,
        exec: &mut Executor<'_>,
        others: &[Clash<'_>],
    ) -> Result<Vec<Clash<'i>>, Failure> {
        let Batch { keeper, table, .. } = *self.batch;
        let (given, mut clashes) = (self.given(), Vec::new());
        for (name, key) in keeper.keys.unique_keys(table) {
            let key = &key.ok_or_else(|| self.unknown_clash())?;
            let is_elsewhere = others.iter().any(|clash| clash.key == name);
            if is_elsewhere || key.is_null_in(given) || self.batch.has_new_id(self.row, key) {
                continue;
            } else if key.condition(given).is_empty() {
                return Err(self.unknown_clash());
            }
            let values = given.only(&key.columns);
            let rows = keeper.rows_by_key(exec, table, self.shard(), (key, &values)).await?;
            if rows.len() >= BATCH_ROWS {
                return Err(self.unknown_clash());
            }
            clashes.extend(rows.into_iter().map(|row| Clash {
                key: name,
                values: values.clone(),
                row,
            }));
        }
        Ok(clashes)
    }

    /// The names of the table's indexes, in the order in which MySQL checks them.
    async fn index_order(&self, exec: &mut Executor<'_>) -> Result<Vec<String>, Failure> {
        let Batch { keeper, table, .. } = *self.batch;
        let step = keeper.step(exec)?;
        let sql = format!("SHOW INDEX FROM {}", keeper.name(exec, table)?);
        let indexes = exec.ask(&step, quote::in_charset(step.text, &sql)?).await?.rows;
        let names = indexes.iter().filter_map(|row| row.get(2)?.as_deref());
        Ok(names.map(|name| String::from_utf8_lossy(name).into()).collect())
    }

    async fn sort_by_keys(
        &self,
        exec: &mut Executor<'_>,
        clashes: &mut [Clash<'_>],
    ) -> Result<(), Failure> {
        if without_repeats(clashes.iter().map(|clash| &clash.row)).len() > 1 {
            let order = self.index_order(exec).await?;
            clashes.sort_by_key(|clash| {
                order.iter().position(|own| own == clash.key).unwrap_or(usize::MAX)
            });
        }
        Ok(())
    }

    /// InnoDB looks for a parent when it comes to the foreign key's index. Where that is unique, an
    /// upsert fails for want of the parent unless an earlier key has met a row.
    async fn check_leading_parents(&self, exec: &mut Executor<'_>) -> Result<(), Failure> {
        let Batch { keeper, table, .. } = *self.batch;
        let given = self.given();
        'links: for link in self.batch.links() {
            let leads = |key: &String| table.key_starts_with(key, link.key.child_columns());
            if !table.table.unique_keys.keys().any(leads)
                || keeper.lock_parents(exec, &link, &[given]).await?
            {
                continue;
            }
            let order = self.index_order(exec).await?;
            let earlier = Vec::from_iter(order.iter().take_while(|key| !leads(key)));
            let keys = keeper.keys.unique_keys(table).into_iter().filter_map(|(_, key)| key);
            for key in keys
                .filter(|key| earlier.iter().any(|own| *own == key.name) && !key.is_null_in(given))
            {
                let values = key.values_in(given).ok_or_else(|| self.unknown_clash())?;
                for shard in &keeper.request.serving().shards {
                    if !keeper.rows_by_key(exec, table, shard, (&key, &values)).await?.is_empty() {
                        continue 'links;
                    }
                }
            }
            return Err(keeper.keys.lacks_parent(&link).into());
        }
        Ok(())
    }

    fn unknown_clash(&self) -> Failure {
        unsupported(format_args!(
            "this upsert or REPLACE across shards, since a unique key of `{}` is on a \
             value that MySQL works out; use UPDATE or DELETE",
            self.batch.table.name
        ))
        .into()
    }

    /// Updates the row that is in the way by the first key. `others` are those of other shards.
    async fn upsert(&self, exec: &mut Executor<'_>, others: Vec<Clash<'i>>) -> ExecResult {
        let Batch { keeper, table, .. } = *self.batch;
        let mut clashes = self.own_clashes(exec, &others).await?;
        clashes.extend(others);
        self.sort_by_keys(exec, &mut clashes).await?;
        let shard = &clashes.first().ok_or_else(|| self.unknown_clash())?.row.shard;
        // The new row's BEFORE INSERT trigger would run there, away from the rows of its shard key.
        if !Arc::ptr_eq(shard, self.shard()) && keeper.keys.has_tied_triggers(table) {
            return Err(unsupported(format_args!(
                "an upsert of `{}` that meets a row of another shard, since its triggers use sharded tables; use UPDATE",
                table.name
            ))
            .into());
        }
        let there =
            clashes.iter().map(|clash| &clash.row).filter(|row| Arc::ptr_eq(&row.shard, shard));
        let rows = without_repeats(there);
        // A row whose update is skipped has been found all the same.
        let mut skipped = ResultEnd::default();
        skipped.ok.affected_rows = keeper.request.identity.found_rows.into();
        let manner = (self.batch.rows.plan.ignore, skipped);
        unless_ignored(exec, manner, async |exec| self.update(exec, shard, &rows).await).await
    }

    /// Runs the upsert on a shard where it will change one of these rows.
    async fn update(
        &self,
        exec: &mut Executor<'_>,
        shard: &Arc<Shard>,
        rows: &[Found],
    ) -> ExecResult {
        let Batch { keeper, table, .. } = *self.batch;
        keeper.keys.identity(table).ok_or_else(|| cannot_find_again(table))?;
        let write = async |exec: &mut Executor<'_>| {
            let (end, after) = self.update_in_place(exec, shard, rows).await?;
            let claims = rows
                .iter()
                .zip(&after)
                .flat_map(|(before, after)| keeper.new_claims(table, before, after));
            Ok(Attempt { claims: claims.collect(), outcome: (end, after), is_wanted: true })
        };
        let (end, after) = keeper.claim_or_fail(exec, table, write).await?;
        let updates = Vec::from_iter(
            rows.iter().zip(&after).map(|(before, after)| (&before.image, &after.image)),
        );
        keeper.follow_updates(exec, table, &updates, None).await.map(|()| end)
    }

    /// Whether the row has been inserted on this other shard after all.
    async fn has_strayed(
        &self,
        exec: &mut Executor<'_>,
        shard: &Arc<Shard>,
    ) -> Result<bool, Failure> {
        let Batch { keeper, table, .. } = *self.batch;
        if !self.may_be_absent() || self.batch.has_unique_values(self.given()) {
            return Ok(!self.may_be_absent());
        }
        Ok(keeper.find_again(exec, table, &[], (self.given(), Some(shard))).await?.is_some())
    }

    /// Returns the reply, and what the rows have become. One that has taken the new row's shard key
    /// moves to that row's shard.
    async fn update_in_place(
        &self,
        exec: &mut Executor<'_>,
        shard: &Arc<Shard>,
        rows: &[Found],
    ) -> Result<(ResultEnd, Vec<Found>), Failure> {
        let Batch { keeper, table, .. } = *self.batch;
        let (is_elsewhere, columns) =
            (!Arc::ptr_eq(shard, self.shard()), keeper.keys.watched(table));
        let sets = self.batch.rows.keys.effect.set_columns().unwrap_or_default();
        let set = self
            .given()
            .only(&Vec::from_iter(sets.iter().filter_map(|name| table.table.column(name))));
        let there = [shard];
        let in_place = async |exec: &mut Executor<'_>| {
            let end = self.send(exec, if is_elsewhere { &there } else { self.shards }).await?;
            let (mut after, mut moved) = (Vec::new(), None);
            for row in rows {
                let found =
                    keeper.find_again(exec, table, &columns, (&row.image, Some(shard))).await?;
                let mut new = match found {
                    Some(found) => found,
                    None => {
                        let image = &row.image.after(&set);
                        keeper.read_again(exec, table, &columns, (image, Some(shard))).await?
                    }
                };
                // A key that is only spelled otherwise still finds the row.
                let names = new.image.names().into_iter();
                let changed = names.filter(|name| !row.image.agrees_in(&new.image, name));
                if is_elsewhere && keeper.keys.sets_shard_key(table, &Vec::from_iter(changed)) {
                    moved = Some((row, keeper.read_to_move(exec, table, row, &new.image).await?));
                    new.shard = self.shard().clone();
                }
                after.push(new);
            }
            if is_elsewhere && end.ok.affected_rows == 1 && self.has_strayed(exec, shard).await? {
                let words = "the upsert is undone: a trigger has given its row other keys at the second try";
                return Err(Code::GENERAL.with(words).into());
            }
            Ok((end, after, moved))
        };
        let (end, after, moved) = exec.tentatively(in_place, |(.., moved)| moved.is_none()).await?;
        if let Some((row, whole)) = moved {
            keeper.move_row(exec, &keeper.request, table, row, &whole).await?;
        }
        Ok((end, after))
    }
}
