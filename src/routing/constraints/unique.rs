//! The unique keys that lack the shard key, so that equal values can lie on different shards, and the
//! columns that lookups are on.

use super::{Constraints, NamedTable, UniqueKey, distinct};
use crate::routing::lookup::{Index, can_be_looked_up};
use crate::routing::model::Distribution;
use crate::routing::schema::{Column, KeyPart};
use crate::sql::expr::same_name;

impl<'a> Constraints<'a> {
    /// Whether rows that agree in the whole columns that `has` names can lie on different shards.
    fn can_lie_apart(&self, table: NamedTable<'_>, has: impl Fn(&str) -> bool) -> bool {
        let Ok(Distribution::Keyed(key)) =
            self.model.unweighed_distribution(table.name, table.table)
        else {
            return false;
        };
        key.parts.iter().any(|part| !has(&part.column.name) || part.may_part_equals())
    }

    /// Each unique key of a table by its name, and whole unless the gate cannot read it.
    pub fn unique_keys(&self, table: NamedTable<'a>) -> Vec<(&'a str, Option<UniqueKey<'a>>)> {
        let read = |(name, parts): (&'a String, &'a Vec<KeyPart>)| {
            (name.as_str(), UniqueKey::new(name, parts, table.table, self.schema))
        };
        table.table.unique_keys.iter().map(read).collect()
    }

    /// Those that span shards.
    pub fn spanning_keys(&self, table: NamedTable<'a>) -> Vec<(&'a str, Option<UniqueKey<'a>>)> {
        let mut keys = self.unique_keys(table);
        keys.retain(|(name, _)| {
            let parts = table.table.unique_keys.get(*name).map(Vec::as_slice).unwrap_or_default();
            self.can_lie_apart(table, |column| {
                parts.iter().any(|part| part.prefix.is_none() && same_name(&part.column, column))
            })
        });
        keys
    }

    pub fn enforceable_keys(&self, table: NamedTable<'a>) -> Vec<UniqueKey<'a>> {
        self.spanning_keys(table).into_iter().filter_map(|(_, key)| key).collect()
    }

    /// Those that the gate enforces.
    pub fn global_keys(&self, table: NamedTable<'a>) -> Vec<UniqueKey<'a>> {
        match self.model.spread && self.model.enforced.unique.contains(table.name) {
            true => self.enforceable_keys(table),
            false => Vec::new(),
        }
    }

    /// A key that DDL declares, if the table has its columns already, and whether the gate will enforce it.
    pub fn declared_key(
        &self,
        table: NamedTable<'a>,
        (name, parts): &'a (String, Vec<KeyPart>),
    ) -> Option<(UniqueKey<'a>, bool)> {
        let key = UniqueKey::new(name, parts, table.table, self.schema)?;
        let spans = self.can_lie_apart(table, |column| key.has_whole(column));
        Some((key, spans && self.model.enforced.unique.contains(table.name)))
    }

    /// The columns of its lookup vindexes, if the gates keep entries for those. A unique key on one of
    /// them serves in its place.
    pub fn looked_up(&self, table: NamedTable<'a>) -> Vec<&'a Column> {
        if !(self.model.spread && self.model.enforced.lookup.contains(table.name)) {
            return Vec::new();
        }
        let (lookups, keys) = (self.model.vschema.lookups(table.name), self.global_keys(table));
        let columns = lookups.iter().filter_map(|lookup| table.table.column(lookup.column));
        distinct(columns.filter(|column| {
            can_be_looked_up(column)
                && !keys.iter().any(|key| key.is_plain() && key.columns == [*column])
        }))
    }

    /// The columns whose values other shards must hear of, when a row gets them.
    pub fn global_columns(&self, table: NamedTable<'a>) -> Vec<&'a Column> {
        let unique = self.global_keys(table).into_iter().flat_map(|key| key.columns);
        distinct(unique.chain(self.looked_up(table)))
    }

    /// Whether an UPDATE of these columns may bring such a value to a shard.
    pub fn changes_global_key(&self, table: NamedTable<'a>, sets: &[&str]) -> bool {
        self.global_columns(table)
            .iter()
            .any(|column| self.sets_shard_key(table, sets) || table.may_change(sets, &column.name))
    }

    /// The ways to find a table's rows by something other than its shard key.
    pub fn indexes(&self, table: NamedTable<'a>) -> Vec<Index> {
        let is_fit = |key: &UniqueKey<'_>| {
            key.is_plain() && key.columns.iter().all(|own| can_be_looked_up(own))
        };
        let unique =
            self.global_keys(table).into_iter().filter(is_fit).map(|key| (key.columns, true));
        let others = self.looked_up(table).into_iter().map(|column| (vec![column], false));
        let index = |(columns, is_unique): (Vec<&Column>, bool)| {
            Index::new(self.model, table.name, &columns, is_unique)
        };
        unique.chain(others).map(index).collect()
    }

    pub(super) fn unique_warnings(&self, name: &str) -> Vec<String> {
        let Some(table) = self.table(name) else { return Vec::new() };
        let shard_key = self.model.vschema.key_columns(name).join(", ");
        let warning = |(index, key): (&str, Option<UniqueKey<'_>>)| {
            let why = match key {
                None => {
                    " and the gate cannot read its expression; index a generated column instead"
                }
                Some(_) if self.model.enforced.unique.contains(name) => return None,
                Some(_) => "",
            };
            Some(format!(
                "unique key `{index}` of `{name}` is enforced only within each shard, because it lacks the shard key `{shard_key}`{why}"
            ))
        };
        self.spanning_keys(table).into_iter().filter_map(warning).collect()
    }

    pub(super) fn lookup_warnings(&self, name: &str) -> Vec<String> {
        let Some(table) = self.table(name) else { return Vec::new() };
        let mut warnings = Vec::new();
        for lookup in self.model.vschema.lookups(name) {
            let what = match table.table.column(lookup.column) {
                None => "has no effect, since there is no such column",
                Some(column) if !can_be_looked_up(column) => {
                    "has no effect, since it is no integer, string, DATE or DATETIME of whole seconds"
                }
                Some(_) if !self.model.enforced.lookup.contains(name) => {
                    "has no entries, so its reads ask every shard"
                }
                Some(column) if lookup.says_unique && !table.table.is_unique_in(&[column]) => {
                    "does not keep its values unique; give the column a UNIQUE KEY"
                }
                Some(_) => continue,
            };
            warnings.push(format!("the lookup on `{name}`.`{}` {what}", lookup.column));
        }
        warnings
    }
}
