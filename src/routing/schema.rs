//! What MySQL says of a keyspace's tables and stored programs, as far as routing cares.
//! No lookup of a table visits every table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::key::Weights;
use super::program::Program;
pub use super::table::{Column, ColumnType, KeyPart, Table};
pub use super::view::ViewText;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Schema {
    /// Added by [`Self::add_table`], which keeps the index.
    pub tables: BTreeMap<String, Arc<Table>>,
    /// Added by [`Self::add_view`], likewise.
    pub views: BTreeMap<String, Program>,
    /// The views whose definitions the gate may read.
    pub view_texts: BTreeMap<String, ViewText>,
    /// A hash of what `information_schema` prints of each view's definition.
    pub view_digests: BTreeMap<String, u64>,
    /// The names of each table's triggers, in lower case.
    pub trigger_names: BTreeMap<String, BTreeSet<String>>,
    /// Procedures and functions, by name in lower case.
    pub routines: BTreeMap<String, Program>,
    /// The weights of the collations that shard keys, unique keys and lookups have.
    pub weights: BTreeMap<String, Arc<Weights>>,
    /// The weight of a space under each collation of a column, if it pads texts to compare them.
    pub paddings: BTreeMap<String, Vec<u8>>,
    /// Whether the server ignores the case of table names.
    pub folds_case: bool,
    pub index: Index,
}

/// Finds tables and views by something other than their exact names.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Index {
    /// Each name that has a capital letter, after its spelling in lower case.
    spellings: BTreeSet<(String, String)>,
    /// Each table that has a foreign key, after that key's parent.
    children: BTreeSet<(String, String)>,
}

/// Some of a schema's objects, which need not exist.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ObjectNames {
    /// Tables and views.
    pub tables: BTreeSet<String>,
    pub routines: BTreeSet<String>,
}

impl ObjectNames {
    pub fn len(&self) -> usize {
        self.tables.len() + self.routines.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn extend(&mut self, other: Self) {
        self.tables.extend(other.tables);
        self.routines.extend(other.routines);
    }
}

/// The second halves of the pairs that start with `first`.
fn paired_with<'a>(
    pairs: &'a BTreeSet<(String, String)>,
    first: &str,
) -> impl Iterator<Item = &'a str> {
    let from = pairs.range((first.to_owned(), String::new())..);
    from.take_while(move |pair| pair.0 == first).map(|pair| pair.1.as_str())
}

fn copy_entry<T: Clone>(to: &mut BTreeMap<String, T>, from: &BTreeMap<String, T>, name: &str) {
    match from.get(name) {
        Some(value) => to.insert(name.into(), value.clone()),
        None => to.remove(name),
    };
}

impl Schema {
    /// The entry for a table's name as a statement spells it.
    pub fn find<'a, T>(
        &self,
        objects: &'a BTreeMap<String, T>,
        name: &str,
    ) -> Option<(&'a String, &'a T)> {
        objects.get_key_value(name).or_else(|| {
            let lower = self.folds_case.then(|| name.to_lowercase())?;
            self.in_any_case(objects, &lower).next()
        })
    }

    /// The tables or views whose names are `lower` in lower case.
    pub fn in_any_case<'a, T>(
        &self,
        objects: &'a BTreeMap<String, T>,
        lower: &str,
    ) -> impl Iterator<Item = (&'a String, &'a T)> {
        let others = paired_with(&self.index.spellings, lower);
        let others = others.filter_map(|name| objects.get_key_value(name));
        objects.get_key_value(lower).into_iter().chain(others)
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.named_table(name).map(|(_, table)| table)
    }

    /// A table, with its name as MySQL spells it.
    pub fn named_table(&self, name: &str) -> Option<(&str, &Table)> {
        self.find(&self.tables, name).map(|(name, table)| (name.as_str(), &**table))
    }

    /// The tables whose foreign keys refer to this one.
    pub fn children(&self, parent: &str) -> impl Iterator<Item = (&str, &Table)> {
        paired_with(&self.index.children, parent).filter_map(|name| self.named_table(name))
    }

    pub fn table_of_trigger(&self, trigger: &str) -> Option<&str> {
        let trigger = trigger.to_lowercase();
        let found = self.trigger_names.iter().find(|(_, names)| names.contains(&trigger));
        found.map(|(table, _)| table.as_str())
    }

    /// `program` together with every routine, view and trigger that it can reach.
    pub fn reach(&self, mut program: Program) -> Program {
        loop {
            let before = program.clone();
            for routine in before.calls.iter().filter_map(|name| self.routines.get(name)) {
                program.merge(routine);
            }
            for name in &before.tables {
                for (_, view) in self.in_any_case(&self.views, name) {
                    program.merge(view);
                }
                for (_, table) in self.in_any_case(&self.tables, name).filter(|_| before.writes) {
                    program.merge(&table.triggers);
                }
            }
            if program == before {
                return program;
            }
        }
    }

    pub fn add_table(&mut self, name: &str, table: Arc<Table>) {
        self.remove(name);
        self.add_spelling(name);
        for key in table.foreign_keys.values() {
            self.index.children.insert((key.parent.clone(), name.into()));
        }
        self.tables.insert(name.into(), table);
    }

    /// The tables that a program names.
    pub fn tables_of<'a>(
        &'a self,
        program: &'a Program,
    ) -> impl Iterator<Item = (&'a String, &'a Arc<Table>)> {
        program.tables.iter().flat_map(|name| self.in_any_case(&self.tables, name))
    }

    /// Takes these tables, and the weights that they need, from a copy that lacks their triggers and
    /// their foreign keys to other tables.
    pub fn adopt(&mut self, copy: &Self, names: &BTreeSet<String>) {
        self.weights.extend(copy.weights.clone());
        self.paddings.extend(copy.paddings.clone());
        for (name, table) in names.iter().filter_map(|name| copy.named_table(name)) {
            let mut table = table.clone();
            if let Some(own) = self.table(name) {
                table.foreign_keys.clone_from(&own.foreign_keys);
                table.triggers.clone_from(&own.triggers);
                table.trigger_events.clone_from(&own.trigger_events);
                table.set_by_triggers.clone_from(&own.set_by_triggers);
            }
            self.add_table(name, Arc::new(table));
        }
    }

    pub fn add_view(&mut self, name: &str, view: Program) {
        self.remove(name);
        self.add_spelling(name);
        self.views.insert(name.into(), view);
    }

    fn add_spelling(&mut self, name: &str) {
        let lower = name.to_lowercase();
        if lower != name {
            self.index.spellings.insert((lower, name.into()));
        }
    }

    fn remove(&mut self, name: &str) {
        self.views.remove(name);
        self.index.spellings.remove(&(name.to_lowercase(), name.into()));
        let Some(table) = self.tables.remove(name) else { return };
        for key in table.foreign_keys.values() {
            self.index.children.remove(&(key.parent.clone(), name.into()));
        }
    }

    /// Those of these objects that `other` describes differently. Names must be spelled exactly.
    pub fn differences(&self, other: &Self, names: &ObjectNames) -> ObjectNames {
        let table_differs = |name: &&String| {
            self.tables.get(*name) != other.tables.get(*name)
                || self.trigger_names.get(*name) != other.trigger_names.get(*name)
                || self.views.get(*name) != other.views.get(*name)
                || self.view_texts.get(*name) != other.view_texts.get(*name)
                || self.view_digests.get(*name) != other.view_digests.get(*name)
        };
        let routine_differs =
            |name: &&String| self.routines.get(*name) != other.routines.get(*name);
        ObjectNames {
            tables: names.tables.iter().filter(table_differs).cloned().collect(),
            routines: names.routines.iter().filter(routine_differs).cloned().collect(),
        }
    }

    /// Makes these objects what they are in `other`, and learns the collations that it knows.
    pub fn take_over(&mut self, other: &Self, names: &ObjectNames) {
        for name in &names.tables {
            match (other.tables.get(name), other.views.get(name)) {
                (Some(table), _) => self.add_table(name, table.clone()),
                (None, Some(view)) => self.add_view(name, view.clone()),
                (None, None) => self.remove(name),
            }
            copy_entry(&mut self.view_texts, &other.view_texts, name);
            copy_entry(&mut self.view_digests, &other.view_digests, name);
            copy_entry(&mut self.trigger_names, &other.trigger_names, name);
        }
        for name in &names.routines {
            copy_entry(&mut self.routines, &other.routines, name);
        }
        self.weights.extend(other.weights.clone());
        self.paddings.extend(other.paddings.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::ddl::foreign::ForeignKey;

    #[test]
    fn the_index_follows_tables_that_come_and_go() {
        let key = ForeignKey { parent: "p".into(), ..ForeignKey::default() };
        let table = Table { foreign_keys: [("k".into(), key)].into(), ..Table::default() };
        let empty = Schema { folds_case: true, ..Schema::default() };
        let mut schema = empty.clone();
        schema.add_table("Child", Arc::new(table));
        assert_eq!(schema.named_table("CHILD").unwrap().0, "Child");
        assert_eq!(Vec::from_iter(schema.children("p").map(|(name, _)| name)), ["Child"]);
        let names = ObjectNames { tables: ["Child".into()].into(), ..ObjectNames::default() };
        assert_eq!(schema.differences(&empty, &names), names);
        schema.take_over(&empty, &names);
        assert_eq!(schema, empty);
    }
}
