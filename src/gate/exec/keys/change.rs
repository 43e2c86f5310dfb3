//! Updates or deletes rows that are known, and then sees to their parents and children.

use std::sync::Arc;

use futures_util::future::LocalBoxFuture;

use super::cascade::{Cause, Path};
use super::read::{Found, Search};
use super::unique::Attempt;
use super::{IGNORED, Keeper, Statement, unless_ignored, untargeted};
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::Executor;
use crate::gate::exec::derived::Role;
use crate::gate::exec::stored_write::{changed_rows, check_found};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::constraints::{Effect, Link, NamedTable};
use crate::routing::gather::Oddities;
use crate::routing::image::{self, Image};
use crate::routing::schema::Column;
use crate::sql::ddl::foreign::Rule;
use crate::sql::quote;
use crate::wire::error::unsupported;

#[derive(Clone, Copy)]
pub struct Edit<'e> {
    /// `None` deletes the rows.
    pub set: Option<&'e Image>,
    pub ignores: bool,
}

/// A row before and after an update.
pub(super) type Update<'u> = (&'u Image, &'u Image);

/// Changes the rows of a keyspace's table that these values find. Several must be free of order.
pub async fn change(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    place: (&Arc<str>, &str),
    rows: &[Image],
    edit: Edit<'_>,
) -> ExecResult {
    let sets = edit.set.map(|set| set.names().into_iter().map(String::from).collect());
    let effect = Effect { deletes: sets.is_none(), sets, ..Effect::default() };
    let (keeper, table) = Keeper::new(exec, request, place, &effect)?;
    let columns = keeper.keys.watched(table);
    let mut total = ResultEnd::default();
    let mut skipped = ResultEnd::default();
    if edit.set.is_some() {
        total.ok.info = b"Rows matched: 0  Changed: 0  Warnings: 0".as_slice().into();
        skipped.ok.info = b"Rows matched: 1  Changed: 0  Warnings: 1".as_slice().into();
        skipped.ok.affected_rows = request.identity.found_rows.into();
    }
    for rows in rows.chunks(if edit.ignores { 1 } else { usize::MAX }) {
        let work = async |exec: &mut Executor<'_>| {
            let found = keeper.read(exec, Search::to_change(table, &columns, rows)).await?;
            untargeted(exec, async |exec| keeper.change_rows(exec, table, found, edit, None).await)
                .await
        };
        let end = unless_ignored(exec, (edit.ignores, skipped.clone()), work).await?;
        let is_skipped = edit.ignores && end.ok.warnings > 0 && changed_rows(&end.ok) == 0;
        if let Some(set) = edit.set.filter(|_| is_skipped && keeper.checks) {
            keeper.try_cascades(exec, table, rows, set).await?;
        }
        total.ok.absorb(&end.ok);
    }
    Ok(total)
}

impl Keeper<'_> {
    /// InnoDB runs the cascades of a primary key before it stores the new one. So a row that is then
    /// skipped has still failed the statement, if its cascade has made a duplicate.
    async fn try_cascades(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        rows: &[Image],
        set: &Image,
    ) -> Result<(), Failure> {
        let mut links = self.keys.children(table);
        links.retain(|link| table.is_ordered_by(link.key.parent_columns()));
        if !links.iter().any(|link| link.key.on_update == Rule::Cascade) {
            return Ok(());
        }
        let (columns, earlier) =
            (self.keys.watched(table), exec.vars.diagnostics.new_conditions.len());
        let cascades = async |exec: &mut Executor<'_>| {
            for Found { image, .. } in
                &self.read(exec, Search::to_change(table, &columns, rows)).await?
            {
                let (path, after) = (
                    Path { table, rows: &[image], is_update: true, cause: None },
                    image.after(set),
                );
                for link in links.iter().filter(|link| {
                    link.key.parent_columns().any(|name| !image.agrees_in(&after, name))
                }) {
                    untargeted(exec, async |exec| {
                        self.follow(exec, *link, &path, Some(&after)).await
                    })
                    .await?;
                }
            }
            Ok(())
        };
        match exec.tentatively(cascades, |()| false).await {
            Err(failure) if !IGNORED.iter().any(|code| failure.error.is(*code)) => {
                return Err(failure);
            }
            _ => exec.vars.diagnostics.new_conditions.truncate(earlier),
        }
        Ok(())
    }

    /// What finds a row again. In a table with no key it finds all that are alike to foreign keys.
    pub(super) fn locator(&self, table: NamedTable<'_>, row: &Image) -> Image {
        self.keys.identity(table).map_or_else(|| row.clone(), |columns| row.only(&columns))
    }

    /// The rows are locked, and have their watched columns. The future is boxed since it recurs.
    pub(super) fn change_rows<'f>(
        &'f self,
        exec: &'f mut Executor<'_>,
        table: NamedTable<'f>,
        mut rows: Vec<Found>,
        edit: Edit<'f>,
        cause: Option<Cause<'f>>,
    ) -> LocalBoxFuture<'f, ExecResult> {
        Box::pin(async move {
            let sets = edit.set.map(Image::names);
            if rows.is_empty() {
                return Ok(ResultEnd::default());
            } else if rows.len() == 1 || self.keys.is_order_free(table, sets.as_deref()) {
                return self.change_together(exec, table, &rows, edit, cause).await;
            }
            rows.sort_by_cached_key(|row| row.image.sort_key());
            let (columns, mut total) = (self.keys.watched(table), ResultEnd::default());
            for Found { shard, image } in &rows {
                // An earlier row's cascade may have changed it, or taken it from this parent.
                let mut wanted = [self.locator(table, image)];
                for name in cause.iter().flat_map(|cause| cause.link.key.child_columns()) {
                    image.get(name).inspect(|&datum| wanted[0].add(name, datum.clone()));
                }
                let search = Search {
                    on: Some(shard),
                    limit: 1,
                    ..Search::to_change(table, &columns, &wanted)
                };
                let row = self.read(exec, search).await?;
                if !row.is_empty() {
                    total
                        .ok
                        .absorb(&self.change_together(exec, table, &row, edit, cause).await?.ok);
                }
            }
            Ok(total)
        })
    }

    async fn change_together(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        rows: &[Found],
        edit: Edit<'_>,
        cause: Option<Cause<'_>>,
    ) -> ExecResult {
        let before = Vec::from_iter(rows.iter().map(|row| &row.image));
        let Some(set) = edit.set else {
            let end = self.write(exec, table, rows, edit, cause.is_some()).await?;
            let path = Path { table, rows: &before, is_update: false, cause };
            for link in self.keys.children(table).into_iter().filter(|_| self.checks) {
                self.follow(exec, link, &path, None).await?;
            }
            return Ok(end);
        };
        let expected = Vec::from_iter(before.iter().map(|row| row.after(set)));
        let updates = Vec::from_iter(before.iter().copied().zip(&expected));
        for (link, children) in self.new_children(table, &updates, cause) {
            self.lock_parents(exec, &link, &children).await?;
        }
        let (sets, columns) = (set.names(), self.keys.watched(table));
        let may_claim = self.keys.changes_global_key(table, &sets);
        // InnoDB's cascades leave ON UPDATE columns alone, and no generated one may depend on theirs.
        let has_surprises =
            cause.is_none() && columns.iter().any(|column| table.table.changes_by_itself(column));
        let must_read = (has_surprises && (self.checks || may_claim))
            || (may_claim && self.keys.sets_shard_key(table, &sets));
        let write = async |exec: &mut Executor<'_>| {
            let end = self.write(exec, table, rows, edit, cause.is_some()).await?;
            let (mut after, mut claims) = (Vec::new(), Vec::new());
            for (row, image) in rows.iter().zip(&expected).filter(|_| changed_rows(&end.ok) > 0) {
                let new = match must_read {
                    true => self.read_again(exec, table, &columns, (image, None)).await?,
                    false => Found { shard: row.shard.clone(), image: image.clone() },
                };
                claims.extend(self.new_claims(table, row, &new));
                after.push(new.image);
            }
            Ok(Attempt { outcome: (end, after), claims, is_wanted: true })
        };
        let (end, after) = match may_claim {
            true => self.claim_or_fail(exec, table, write).await?,
            false => write(exec).await?.outcome,
        };
        let updates = Vec::from_iter(before.iter().copied().zip(&after));
        self.follow_updates(exec, table, &updates, cause).await.map(|()| end)
    }

    /// The stored values of the row whose key `row` has, if it is there.
    pub(super) async fn find_again(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        columns: &[&Column],
        (row, on): (&Image, Option<&Arc<Shard>>),
    ) -> Result<Option<Found>, Failure> {
        let is_known = |column: &&Column| {
            row.get(&column.name).is_some() && !table.table.changes_by_itself(column)
        };
        if !self.keys.identity(table).is_some_and(|key| key.iter().all(is_known)) {
            return Err(cannot_find_again(table));
        }
        let wanted = [self.locator(table, row)];
        let search = Search { on, limit: 1, ..Search::to_change(table, columns, &wanted) };
        Ok(self.read(exec, search).await?.pop())
    }

    /// The same for a row that has just been written.
    pub(super) async fn read_again(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        columns: &[&Column],
        place: (&Image, Option<&Arc<Shard>>),
    ) -> Result<Found, Failure> {
        self.find_again(exec, table, columns, place).await?.ok_or_else(|| cannot_find_again(table))
    }

    /// For each of the table's keys, the updated rows that must have a parent by it.
    fn new_children<'u, 't>(
        &self,
        table: NamedTable<'t>,
        updates: &[Update<'u>],
        cause: Option<Cause<'_>>,
    ) -> Vec<(Link<'t>, Vec<&'u Image>)> {
        let links =
            table.links().filter(|link| self.checks && !cause.is_some_and(|own| own.link.is(link)));
        let changed = |link: Link<'t>| {
            let differs = |(before, after): &&Update<'u>| {
                link.checked_columns().any(|name| !before.agrees_in(after, name))
            };
            (link, updates.iter().filter(differs).map(|(_, after)| *after).collect())
        };
        links.map(changed).collect()
    }

    pub(super) async fn follow_updates(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        updates: &[Update<'_>],
        cause: Option<Cause<'_>>,
    ) -> Result<(), Failure> {
        for link in self.keys.children(table).into_iter().filter(|_| self.checks) {
            for &(before, after) in updates {
                if link.key.parent_columns().any(|name| !before.agrees_in(after, name)) {
                    let path = Path { table, rows: &[before], is_update: true, cause };
                    self.follow(exec, link, &path, Some(after)).await?;
                }
            }
        }
        for (link, children) in self.new_children(table, updates, cause) {
            self.require_parents(exec, &link, &children).await?;
        }
        Ok(())
    }

    /// Changes the rows themselves, with one statement for each shard.
    async fn write(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        rows: &[Found],
        edit: Edit<'_>,
        is_cascade: bool,
    ) -> ExecResult {
        let mut request = self.request.clone();
        let mode = request.sql_mode(exec.vars);
        if is_cascade && edit.set.is_some() && !mode.is_strict() {
            // A value that the child cannot hold must not be cut to fit.
            let strict = mode.changed(&[], &["STRICT_ALL_TABLES"]);
            request.fix(exec.vars, "sql_mode", &strict);
        }
        let mut total = ResultEnd::default();
        for rows in rows.chunk_by(|a, b| Arc::ptr_eq(&a.shard, &b.shard)) {
            let statement = self.statement(exec, table, rows, edit, is_cascade)?;
            let end = match (statement.run(exec, &request, Role::WriteBack).await, rows, edit.set) {
                (Err(failure), [row], Some(set))
                    if failure.kind == FailureKind::NeedsGather
                        && self.keys.sets_shard_key(table, &set.names()) =>
                {
                    self.relocate(exec, &request, table, (row, set), &statement).await?
                }
                (outcome, ..) => outcome?,
            };
            if self.keys.identity(table).is_some() {
                check_found(&end.ok, rows.len(), false)?;
            }
            total.ok.absorb(&end.ok);
        }
        Ok(total)
    }

    pub(super) fn statement(
        &self,
        exec: &Executor<'_>,
        table: NamedTable<'_>,
        rows: &[Found],
        Edit { set, ignores }: Edit<'_>,
        is_cascade: bool,
    ) -> Result<Statement, Failure> {
        let locators = image::distinct(rows.iter().map(|row| self.locator(table, &row.image)));
        let (name, condition) = (self.name(exec, table)?, image::any_of(&locators));
        let mut oddities = locators.iter().map(Image::oddities).sum::<Oddities>().when_compared();
        let Some(set) = set else {
            return Ok(Statement {
                sql: format!("DELETE FROM {name} WHERE {condition}"),
                oddities,
                ignores,
            });
        };
        oddities.add(set.oddities());
        let keep = |column: &str| format!("{0} = {0}", quote::name(column));
        let assign = |(column, datum): (&str, &image::Datum)| match rows
            .iter()
            .all(|row| row.image.agrees_in(set, column))
        {
            true => keep(column),
            false => format!("{} = {}", quote::name(column), datum.sql),
        };
        let mut assignments = Vec::from_iter(set.values().map(assign));
        let mut columns = table.table.columns.iter().filter(|column| !column.generated);
        if is_cascade {
            let stamps =
                columns.filter(|column| column.computed && set.get(&column.name).is_none());
            assignments.extend(stamps.map(|column| keep(&column.name)));
        } else if assignments.is_empty() {
            assignments
                .extend(columns.find(|column| !column.computed).map(|column| keep(&column.name)));
        }
        let (ignore, assignments) = (if ignores { "IGNORE " } else { "" }, assignments.join(", "));
        Ok(Statement {
            sql: format!("UPDATE {ignore}{name} SET {assignments} WHERE {condition}"),
            oddities,
            ignores,
        })
    }
}

pub(super) fn cannot_find_again(table: NamedTable<'_>) -> Failure {
    unsupported(format_args!(
        "this write to `{}` across shards, since it could not find the row again; the table needs a primary key \
         whose values the statement gives, and that no trigger, expression or upsert changes",
        table.name
    ))
    .into()
}
