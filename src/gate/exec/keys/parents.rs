//! The child's side of a foreign key: its parent must be there, and stay.

use std::collections::HashSet;

use super::Keeper;
use super::read::{Lock, Search};
use crate::backend::failure::Failure;
use crate::gate::exec::Executor;
use crate::gate::exec::stored_write::BATCH_ROWS;
use crate::routing::constraints::Link;
use crate::routing::image::{self, Image};

impl Keeper<'_> {
    /// Locks the parents of these rows, and returns whether all are there. A row whose values for
    /// the key are not known is passed over.
    ///
    /// A write does this before it starts, too. Else it could hold its row and wait for the parent,
    /// while the parent's DELETE waits for that row.
    pub(super) async fn lock_parents(
        &self,
        exec: &mut Executor<'_>,
        link: &Link<'_>,
        rows: &[&Image],
    ) -> Result<bool, Failure> {
        let key = link.key;
        let wanted =
            rows.iter().filter_map(|row| row.renamed(key.child_columns(), key.parent_columns()));
        let wanted = image::distinct(wanted.filter(|values| !values.has_null()));
        let parent = self.keys.table(&key.parent);
        let columns = parent.and_then(|parent| {
            key.parent_columns().map(|name| parent.table.column(name)).collect::<Option<Vec<_>>>()
        });
        let Some((parent, columns)) = parent.zip(columns) else { return Ok(wanted.is_empty()) };
        let search = |wanted| Search { lock: Lock::Share, ..Search::for_any(parent, wanted) };
        let mut are_there = true;
        for batch in wanted.chunks(BATCH_ROWS) {
            let mut seen = HashSet::new();
            if batch.len() > 1 {
                let several = Search { columns: &columns, limit: BATCH_ROWS, ..search(batch) };
                let found = self.read(exec, several).await?;
                let names = || key.parent_columns();
                let found = found.iter().filter_map(|own| own.image.renamed(names(), names()));
                seen.extend(found.map(|values| values.condition()));
            }
            // Only MySQL knows whether one of those is the same in another spelling.
            for values in batch.chunks(1).filter(|own| !seen.contains(&own[0].condition())) {
                are_there &= self.exists(exec, search(values)).await?;
            }
        }
        Ok(are_there)
    }

    pub(super) async fn require_parents(
        &self,
        exec: &mut Executor<'_>,
        link: &Link<'_>,
        rows: &[&Image],
    ) -> Result<(), Failure> {
        match self.lock_parents(exec, link, rows).await? {
            true => Ok(()),
            false => Err(self.keys.lacks_parent(link).into()),
        }
    }
}
