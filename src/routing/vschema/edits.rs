//! The changes that DDL, `ALTER VSCHEMA` and workflows make to a VSchema.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{AutoIncrement, ColumnVindex, HOME, TableSpec, VSchema, VindexSpec};
use crate::routing::vindex::Vindex;
use crate::sql::expr::same_name;
use crate::sql::vschema::{VSchemaChange, VindexType};

impl VSchema {
    /// Makes a table's entry, and the vindexes that it owns, follow its new name.
    pub fn rename_table(&mut self, from: &str, to: &str) {
        let Some(spec) = self.tables.remove(from) else { return };
        self.tables.insert(to.into(), spec);
        for vindex in self.vindexes.values_mut().filter(|vindex| vindex.owner == from) {
            vindex.owner = to.into();
        }
    }

    /// Shards `table` by `column`.
    pub fn add_table(&mut self, table: &str, column: &str, vindex: Vindex) {
        let spec = VindexSpec { kind: vindex.name().into(), ..VindexSpec::default() };
        let name = self.name_for(spec.kind.clone(), spec);
        let column_vindexes =
            vec![ColumnVindex { column: column.into(), name, ..ColumnVindex::default() }];
        let spec = TableSpec { column_vindexes, ..TableSpec::default() };
        self.tables.insert(table.into(), Arc::new(spec));
    }

    pub fn add_whole_table(&mut self, table: &str) {
        let spec = TableSpec { pinned: HOME.into(), ..TableSpec::default() };
        self.tables.insert(table.into(), Arc::new(spec));
    }

    pub fn add_reference_table(&mut self, table: &str) {
        let spec = TableSpec { kind: "reference".into(), ..TableSpec::default() };
        self.tables.insert(table.into(), Arc::new(spec));
    }

    /// One in which these tables are whole. Those that `makes_ids` keep their `auto_increment`.
    pub fn all_whole<'t>(
        &self,
        tables: impl Iterator<Item = &'t str>,
        makes_ids: impl Fn(&str) -> bool,
    ) -> Self {
        let entry = |table: &str| {
            let own = self.tables.get(table).filter(|_| makes_ids(table));
            let spec = TableSpec {
                kind: if self.is_sequence(table) { "sequence".into() } else { String::new() },
                auto_increment: own.and_then(|own| own.auto_increment.clone()),
                pinned: HOME.into(),
                ..TableSpec::default()
            };
            (table.to_owned(), Arc::new(spec))
        };
        Self { tables: tables.map(entry).collect(), ..Self::empty(true) }
    }

    /// This VSchema after an `ALTER VSCHEMA` of the table or vindex `name`.
    pub fn altered(&self, name: &str, change: &VSchemaChange) -> Result<Self, String> {
        let mut new = self.clone();
        let mut define = |name: &str, VindexType { kind, mut params }: VindexType| {
            let owner = params.remove("owner").unwrap_or_default();
            let spec = VindexSpec { kind, params, owner };
            match *new.vindexes.entry(name.into()).or_insert(spec.clone()) == spec {
                true => Ok(()),
                false => Err(format!("vindex `{name}` is defined otherwise; choose another name")),
            }
        };
        let no_entry = || format!("table `{name}` has no VSchema entry");
        match change.clone() {
            VSchemaChange::CreateVindex(spec) => define(name, spec)?,
            VSchemaChange::DropVindex => {
                new.vindexes.remove(name).ok_or_else(|| format!("there is no vindex `{name}`"))?;
            }
            VSchemaChange::AddTable(kind) => {
                let spec = TableSpec { kind: kind.into(), ..TableSpec::default() };
                new.tables.insert(name.into(), Arc::new(spec));
            }
            VSchemaChange::AddWholeTable => new.add_whole_table(name),
            VSchemaChange::DropTable => drop(new.tables.remove(name).ok_or_else(no_entry)?),
            VSchemaChange::AddVindex { vindex, mut columns, using } => {
                let implied =
                    || VindexType { kind: vindex.to_lowercase(), params: BTreeMap::new() };
                if using.is_some() || !self.vindexes.contains_key(&vindex) {
                    define(&vindex, using.unwrap_or_else(implied))?;
                }
                let is_lookup =
                    |name: &str| new.vindexes.get(name).is_some_and(VindexSpec::is_lookup);
                let column = if columns.len() == 1 { columns.remove(0) } else { String::new() };
                let entry = ColumnVindex { column, columns, name: vindex };
                let spec = Arc::make_mut(new.tables.entry(name.into()).or_default());
                if !is_lookup(&entry.name) {
                    spec.column_vindexes.retain(|own| is_lookup(&own.name));
                    spec.column_vindexes.insert(0, entry);
                    (spec.kind, spec.pinned) = Default::default();
                } else if !spec.column_vindexes.contains(&entry) {
                    spec.column_vindexes.push(entry);
                }
            }
            VSchemaChange::RemoveVindex { vindex, columns } => {
                let spec = Arc::make_mut(new.tables.get_mut(name).ok_or_else(no_entry)?);
                let is_meant = |entry: &ColumnVindex| {
                    let own = entry.columns();
                    entry.name == vindex
                        && columns.iter().all(|column| own.iter().any(|own| same_name(own, column)))
                };
                let further = 1.min(spec.column_vindexes.len())..;
                if spec.column_vindexes.extract_if(further, |own| is_meant(own)).count() == 0 {
                    return Err(format!("`{name}` has no such vindex `{vindex}` beside its first"));
                }
            }
            VSchemaChange::AutoIncrement { column, sequence } => {
                let spec = Arc::make_mut(new.tables.get_mut(name).ok_or_else(no_entry)?);
                spec.auto_increment = Some(AutoIncrement { column, sequence });
            }
        }
        new.check().map(|()| new)
    }

    /// A VSchema with only this table's entry, as JSON.
    pub fn export_table(&self, table: &str) -> Option<String> {
        let mut only = Self::empty(true);
        only.copy_table(table, self);
        serde_json::to_string(&only).ok().filter(|_| self.sharded && !only.tables.is_empty())
    }

    /// Reads what [`Self::export_table`] gave, as the entry of a table of this name.
    pub fn import_table(json: &str, table: &str) -> Result<Self, String> {
        let mut only = Self::parse(json.as_bytes())?;
        let (name, spec) = (only.tables.pop_first())
            .filter(|_| only.sharded && only.tables.is_empty())
            .ok_or("it must be sharded, and have exactly one table")?;
        only.tables.insert(name.clone(), spec);
        only.rename_table(&name, table);
        Ok(only)
    }

    /// Takes over another VSchema's entry for a table, with its vindex.
    pub fn copy_table(&mut self, table: &str, from: &Self) {
        let Some(mut spec) = from.tables.get(table).cloned() else { return };
        for entry in &mut Arc::make_mut(&mut spec).column_vindexes {
            entry.name = self.name_for(
                entry.name.clone(),
                from.vindexes.get(&entry.name).cloned().unwrap_or_default(),
            );
        }
        self.tables.insert(table.into(), spec);
    }

    /// Adds a vindex under `name`, or under a longer name if another has that one.
    fn name_for(&mut self, mut name: String, spec: VindexSpec) -> String {
        while self.vindexes.get(&name).is_some_and(|taken| *taken != spec) {
            name.push('_');
        }
        self.vindexes.insert(name.clone(), spec);
        name
    }

    /// `renames` are pairs of old and new names that take effect at once, as in one ALTER TABLE.
    pub fn rename_columns(&mut self, table: &str, renames: &[(&str, &str)]) {
        let Some(spec) = self.tables.get_mut(table).map(Arc::make_mut) else { return };
        let keys = spec
            .column_vindexes
            .iter_mut()
            .flat_map(|entry| entry.columns.iter_mut().chain([&mut entry.column]));
        for name in keys.chain(spec.auto_increment.iter_mut().map(|auto| &mut auto.column)) {
            if let Some((_, new)) =
                renames.iter().find(|(old, _)| old.to_lowercase() == name.to_lowercase())
            {
                *name = (*new).into();
            }
        }
    }
}
