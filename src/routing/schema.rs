//! What MySQL says of a keyspace's tables and stored programs, as far as routing cares.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::key::Weights;
use super::program::Program;
pub use super::table::{Column, ColumnType, KeyPart, Table};
pub use super::view::ViewText;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Schema {
    pub tables: BTreeMap<String, Table>,
    pub views: BTreeMap<String, Program>,
    /// The views whose definitions the gate may read.
    pub view_texts: BTreeMap<String, ViewText>,
    /// Procedures and functions, by name in lower case.
    pub routines: BTreeMap<String, Program>,
    /// The weights of the collations that shard keys have.
    pub weights: BTreeMap<String, Arc<Weights>>,
    /// The weight of a space under each collation of a column, if it pads texts to compare them.
    pub paddings: BTreeMap<String, Vec<u8>>,
    /// Whether the server ignores the case of table names.
    pub folds_case: bool,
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
            objects.iter().find(|(known, _)| known.to_lowercase() == lower)
        })
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.find(&self.tables, name).map(|(_, table)| table)
    }

    /// `program` together with every routine, view and trigger that it can reach.
    pub fn reach(&self, mut program: Program) -> Program {
        loop {
            let before = program.clone();
            if before.tables.is_empty() && before.calls.is_empty() {
                return program;
            }
            let named = |name: &String| {
                !before.tables.is_empty() && before.tables.contains(&name.to_lowercase())
            };
            let routines = before.calls.iter().filter_map(|name| self.routines.get(name));
            let views = self.views.iter().filter(|(name, _)| named(name)).map(|(_, view)| view);
            let written = self.tables.iter().filter(|(name, _)| before.writes && named(name));
            for reached in routines.chain(views).chain(written.map(|(_, table)| &table.triggers)) {
                program.merge(reached);
            }
            if program == before {
                return program;
            }
        }
    }
}
