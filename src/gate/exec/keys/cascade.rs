//! The parent's side of a foreign key: what becomes of the children when it goes or changes. The
//! order of the steps, and so which of them are refused, is InnoDB's.

use super::Keeper;
use super::change::Edit;
use super::read::Search;
use crate::backend::failure::Failure;
use crate::gate::exec::Executor;
use crate::gate::exec::stored_write::changed_rows;
use crate::routing::constraints::{Link, NamedTable};
use crate::routing::image::{self, Datum, Image};
use crate::sql::ddl::foreign::Rule;
use crate::sql::ddl::trigger::Event;
use crate::sql::quote;
use crate::wire::error::Code;

/// InnoDB's limit, which counts the statement's own row.
const MAX_DEPTH: usize = 15;

/// Rows that are being changed, and the cascade that has led to them.
#[derive(Clone, Copy)]
pub(super) struct Path<'p> {
    pub table: NamedTable<'p>,
    /// As they were before.
    pub rows: &'p [&'p Image],
    pub is_update: bool,
    pub cause: Option<Cause<'p>>,
}

#[derive(Clone, Copy)]
pub(super) struct Cause<'p> {
    pub link: Link<'p>,
    pub parents: &'p Path<'p>,
}

impl<'p> Path<'p> {
    /// Itself, and each level above.
    fn levels(&self) -> impl Iterator<Item = &Path<'p>> {
        std::iter::successors(Some(self), |own| Some(own.cause?.parents))
    }
}

impl Keeper<'_> {
    /// InnoDB changes a row's other indexes only after its cascades. So meanwhile a row on the path counts
    /// as a child by the values that it had, and not by those that it gets.
    async fn has_child(
        &self,
        exec: &mut Executor<'_>,
        link: Link<'_>,
        path: &Path<'_>,
        (values, after): (&[Image], Option<&Image>),
    ) -> Result<bool, Failure> {
        let is_late = !link.child.is_ordered_by(link.key.child_columns());
        let levels = path.levels().filter(|own| is_late && own.table.name == link.child.name);
        let columns = Vec::from_iter(
            link.key.child_columns().filter_map(|name| link.child.table.column(name)),
        );
        for row in levels
            .flat_map(|own| own.rows)
            .map(|row| row.only(&columns))
            .filter(|row| !row.has_null())
        {
            if values.iter().any(|own| row.includes(own)) {
                return Ok(true);
            } else if columns.iter().any(|column| column.collation.is_some()) {
                let sql = format!(
                    "SELECT 1 FROM {} WHERE {}",
                    row.as_table(&columns),
                    image::any_of(values)
                );
                let step = self.step_for(exec, values)?;
                if exec.ask(&step, quote::in_charset(step.text, &sql)?).await?.cell(0).is_some() {
                    return Ok(true);
                }
            }
        }
        let itself = after.filter(|_| is_late && path.table.name == link.child.name);
        let also =
            itself.map(|row| format!(" AND NOT ({})", self.locator(link.child, row).condition()));
        self.exists(
            exec,
            Search {
                also: also.as_deref().unwrap_or_default(),
                ..Search::for_any(link.child, values)
            },
        )
        .await
    }

    /// For rows that are deleted, or with `after` for one that has become that.
    pub(super) async fn follow(
        &self,
        exec: &mut Executor<'_>,
        link: Link<'_>,
        path: &Path<'_>,
        after: Option<&Image>,
    ) -> Result<(), Failure> {
        let key = link.key;
        let as_child = |row: &Image| row.renamed(key.parent_columns(), key.child_columns());
        let before = path.rows.iter().filter_map(|row| as_child(row));
        let before = image::distinct(before.filter(|values| !values.has_null()));
        if before.is_empty() {
            return Ok(());
        }
        let rule = if after.is_some() { key.on_update } else { key.on_delete };
        let set = match rule {
            Rule::SetNull => {
                Some(key.child_columns().map(|name| (name.into(), Datum::null())).collect())
            }
            // In a column that stays as it is, a child keeps its own spelling.
            _ => after.and_then(as_child).map(|new| {
                let has_changed = |name: &str| !before.iter().all(|old| old.agrees_in(&new, name));
                let changed = new.values().filter(|(name, _)| has_changed(name));
                changed.map(|(name, datum)| (name.into(), datum.clone())).collect()
            }),
        };
        // A cascade may not update a table that has been updated on the way to it.
        let comes_back = set.is_some()
            && path.levels().any(|own| own.is_update && own.table.name == link.child.name);
        if rule.changes_children() && !comes_back {
            return self.cascade(exec, Cause { link, parents: path }, &before, set.as_ref()).await;
        }
        match self.has_child(exec, link, path, (&before, after)).await? {
            true => Err(self.keys.has_children(&link).into()),
            false => Ok(()),
        }
    }

    /// Deletes the children that have these values, or gives them those of `set`.
    async fn cascade(
        &self,
        exec: &mut Executor<'_>,
        cause: Cause<'_>,
        before: &[Image],
        set: Option<&Image>,
    ) -> Result<(), Failure> {
        let Cause { link, parents } = cause;
        let columns = self.keys.watched(link.child);
        let also = set.map(not_yet).unwrap_or_default();
        let search = Search { also: &also, ..Search::to_change(link.child, &columns, before) };
        loop {
            exec.check_not_killed()?;
            let children = self.read(exec, search).await?;
            if children.is_empty() {
                return Ok(());
            } else if parents.levels().count() >= MAX_DEPTH {
                let words =
                    format!("Foreign key cascade delete/update exceeds max depth of {MAX_DEPTH}.");
                return Err(Code::CASCADE_TOO_DEEP.with(words).into());
            }
            self.keys
                .check_cascade(&link, if set.is_some() { Event::Update } else { Event::Delete })?;
            let is_last = children.len() < search.limit;
            let earlier = std::mem::take(&mut exec.vars.diagnostics.new_conditions);
            let edit = Edit { set, ignores: false };
            let outcome = self.change_rows(exec, link.child, children, edit, Some(cause)).await;
            exec.vars.diagnostics.new_conditions = earlier;
            let end = outcome.map_err(|failure| self.restate(&link, failure))?;
            if is_last || changed_rows(&end.ok) == 0 {
                return Ok(());
            }
        }
    }

    /// Gives a child's failure the error that the parent's statement has for it.
    fn restate(&self, link: &Link<'_>, failure: Failure) -> Failure {
        if failure.error.is(Code::NULL_REFUSED) || failure.error.is(Code::TOO_LONG) {
            return self.keys.has_children(link).into();
        } else if !failure.error.is(Code::DUPLICATE) {
            return failure;
        }
        let words = format!(
            "Foreign key constraint for table '{}' would lead to a duplicate entry in table '{}'",
            link.key.parent, link.child.name
        );
        Code::DUPLICATE_BY_CASCADE.with(words).into()
    }
}

/// A condition for the rows that lack these values. A text that changes only its spelling would be
/// found again and again.
fn not_yet(set: &Image) -> String {
    let has = |(name, datum): (&str, &Datum)| match datum.sql.starts_with('_') {
        true => format!("CAST({} AS BINARY) <=> CAST({} AS BINARY)", quote::name(name), datum.sql),
        false => format!("{} <=> {}", quote::name(name), datum.sql),
    };
    format!(" AND NOT ({})", Vec::from_iter(set.values().map(has)).join(" AND "))
}
