//! The unique keys that lack the shard key, so that equal values can lie on different shards.

use super::{Constraints, NamedTable};
use crate::routing::image::Image;
use crate::routing::schema::{Column, KeyPart};
use crate::sql::ddl::unique::UniqueKey;
use crate::sql::expr::same_name;
use crate::wire::error::{Code, ServerError};

/// How much of the values MySQL puts into an error.
const MAX_ENTRY: usize = 64;

/// Such a key on whole columns.
#[derive(Debug, Clone)]
pub struct GlobalKey<'a> {
    pub name: &'a str,
    pub columns: Vec<&'a Column>,
}

impl GlobalKey<'_> {
    /// The row's values for it. `None` if one is not known.
    pub fn values_in(&self, row: &Image) -> Option<Image> {
        Some(row.only(&self.columns)).filter(|values| values.names().len() == self.columns.len())
    }

    pub fn duplicate(&self, table: &str, values: &Image) -> ServerError {
        let entry = Vec::from_iter(values.values().map(|(_, datum)| datum.printed())).join("-");
        Code::DUPLICATE
            .with(format!("Duplicate entry '{entry:.MAX_ENTRY$}' for key '{table}.{}'", self.name))
    }
}

impl<'a> Constraints<'a> {
    /// Whether a key on these parts lets equal values lie on different shards.
    fn lacks_shard_key(&self, table: NamedTable<'_>, parts: &[KeyPart]) -> bool {
        let covers = |key: String| {
            parts.iter().any(|part| !part.prefix_only && same_name(&part.column, &key))
        };
        self.shard_key(table.name).is_some_and(|key| !covers(key))
    }

    /// Each such key by its name, and whole if the gate can enforce it.
    pub fn spanning_keys(&self, table: NamedTable<'a>) -> Vec<(&'a str, Option<GlobalKey<'a>>)> {
        let keys =
            table.table.unique_keys.iter().filter(|(_, parts)| self.lacks_shard_key(table, parts));
        let whole = |(name, parts): (&'a String, &'a Vec<KeyPart>)| {
            let column =
                |part: &KeyPart| table.table.column(&part.column).filter(|_| !part.prefix_only);
            let columns = parts.iter().map(column).collect::<Option<_>>();
            (name.as_str(), columns.map(|columns| GlobalKey { name, columns }))
        };
        keys.map(whole).collect()
    }

    pub fn enforceable_keys(&self, table: NamedTable<'a>) -> Vec<GlobalKey<'a>> {
        self.spanning_keys(table).into_iter().filter_map(|(_, key)| key).collect()
    }

    /// Those that the gate enforces.
    pub fn global_keys(&self, table: NamedTable<'a>) -> Vec<GlobalKey<'a>> {
        match self.model.spread && self.model.enforced.unique.contains(table.name) {
            true => self.enforceable_keys(table),
            false => Vec::new(),
        }
    }

    /// A key that DDL declares, if the gate will enforce it and the table has its columns already.
    pub fn would_enforce(
        &self,
        table: NamedTable<'a>,
        key: &'a UniqueKey,
    ) -> Option<GlobalKey<'a>> {
        let columns: Vec<&Column> =
            key.columns.iter().map(|name| table.table.column(name)).collect::<Option<_>>()?;
        let shard_key = self
            .shard_key(table.name)
            .filter(|_| self.model.enforced.unique.contains(table.name))?;
        let lacks_it = !columns.iter().any(|column| same_name(&column.name, &shard_key));
        lacks_it.then_some(GlobalKey { name: &key.name, columns })
    }

    /// Whether an UPDATE of these columns may bring a value of such a key to a shard.
    pub fn changes_global_key(&self, table: NamedTable<'a>, sets: &[&str]) -> bool {
        self.global_keys(table).iter().any(|key| {
            self.sets_shard_key(table, sets)
                || key.columns.iter().any(|own| table.may_change(sets, &own.name))
        })
    }

    pub(super) fn unique_warnings(&self, name: &str) -> Vec<String> {
        let Some(table) = self.table(name) else { return Vec::new() };
        let shard_key = self.shard_key(name).unwrap_or_default();
        let warning = |(index, key): (&str, Option<GlobalKey<'_>>)| {
            let why = match key {
                None => " and is on a prefix or an expression; index a generated column instead",
                Some(_) if self.model.enforced.unique.contains(name) => return None,
                Some(_) => "",
            };
            Some(format!(
                "unique key `{index}` of `{name}` is enforced only within each shard, because it lacks the shard key `{shard_key}`{why}"
            ))
        };
        self.spanning_keys(table).into_iter().filter_map(warning).collect()
    }
}
