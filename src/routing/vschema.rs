//! A keyspace's VSchema, in Vitess's JSON: which column and which function place each table's rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::range::KeyspaceId;
use super::vindex::Vindex;
use crate::document;
use crate::sql::vschema::{VSchemaChange, VindexType};

/// The keyspace id of whole tables. It is the lowest, so the first shard has them, beside named locks
/// and most temporary tables.
const HOME: &str = "00";

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a VSchema object")]
pub struct VSchema {
    pub sharded: bool,
    pub vindexes: BTreeMap<String, VindexSpec>,
    /// Shared, so that a copy with one more table costs little.
    pub tables: BTreeMap<String, Arc<TableSpec>>,
    #[serde(alias = "requireExplicitRouting", skip_serializing_if = "is_default")]
    require_explicit_routing: bool,
    #[serde(alias = "foreignKeyMode", skip_serializing_if = "is_default")]
    foreign_key_mode: String,
    #[serde(alias = "multiTenantSpec", skip_serializing_if = "is_default")]
    multi_tenant_spec: Value,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a vindex object")]
pub struct VindexSpec {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(skip_serializing_if = "is_default")]
    pub params: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub owner: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table object")]
pub struct TableSpec {
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    kind: String,
    #[serde(alias = "columnVindexes", skip_serializing_if = "is_default")]
    pub column_vindexes: Vec<ColumnVindex>,
    #[serde(alias = "autoIncrement", skip_serializing_if = "is_default")]
    pub auto_increment: Option<AutoIncrement>,
    /// Kept for Vitess. The gate reads columns from MySQL.
    #[serde(skip_serializing_if = "is_default")]
    columns: Vec<Value>,
    #[serde(alias = "columnListAuthoritative", skip_serializing_if = "is_default")]
    column_list_authoritative: bool,
    #[serde(skip_serializing_if = "is_default")]
    source: String,
    #[serde(skip_serializing_if = "is_default")]
    pinned: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object with `column` and `name`")]
pub struct ColumnVindex {
    #[serde(skip_serializing_if = "is_default")]
    column: String,
    #[serde(skip_serializing_if = "is_default")]
    columns: Vec<String>,
    pub name: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object with `column` and `sequence`")]
pub struct AutoIncrement {
    pub column: String,
    #[serde(skip_serializing_if = "is_default")]
    pub sequence: String,
}

/// Where a table's rows lie. Rows that exist would be lost if this changed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Layout {
    Reference,
    Pinned(KeyspaceId),
    /// The column's name is in lower case.
    Keyed {
        column: String,
        vindex: Vindex,
    },
}

impl ColumnVindex {
    pub fn columns(&self) -> Vec<&str> {
        std::iter::once(&self.column)
            .chain(&self.columns)
            .map(String::as_str)
            .filter(|name| !name.is_empty())
            .collect()
    }
}

impl VSchema {
    pub fn empty(sharded: bool) -> Self {
        Self { sharded, ..Self::default() }
    }

    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let text = document::decode(file)?;
        let mut json = serde_json::Deserializer::from_str(&text);
        let mut vschema: Self = serde_path_to_error::deserialize(&mut json).map_err(|error| {
            let (path, cause) = (error.path().to_string(), error.inner());
            let message = cause.to_string();
            let message =
                document::with_suggestion(message.split(" at line ").next().unwrap_or_default());
            let path = if path.len() > 1 { format!(" ({path})") } else { String::new() };
            let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
            let is_remark = ["//", "/*", "#", "```"].iter().any(|mark| line.contains(mark));
            let hint = if cause.is_syntax() && is_remark {
                "; JSON has no comments or code fences"
            } else {
                ""
            };
            format!("line {}{path}: {message}{hint}", cause.line())
        })?;
        json.end().map_err(|error| error.to_string())?;
        vschema.vindexes.values_mut().for_each(|spec| spec.kind.make_ascii_lowercase());
        vschema
            .tables
            .values_mut()
            .for_each(|spec| Arc::make_mut(spec).kind.make_ascii_lowercase());
        vschema.check()?;
        Ok(vschema)
    }

    fn check(&self) -> Result<(), String> {
        if !["", "unspecified", "disallow", "unmanaged"]
            .contains(&self.foreign_key_mode.to_lowercase().as_str())
        {
            return Err(
                "foreign_key_mode: `shardgate keys` chooses how keys are enforced; use `unmanaged`"
                    .into(),
            );
        }
        for (name, spec) in &self.vindexes {
            if Vindex::named(&spec.kind).is_none() {
                let known = Vindex::NAMED.map(|(name, _)| name).join(", ");
                return Err(format!(
                    "vindexes.{name}.type: unknown vindex type `{}`; the types are {known}",
                    spec.kind
                ));
            }
            if let Some((key, _)) = spec
                .params
                .iter()
                .find(|(key, value)| *key != "exact_spelling" || value.parse::<bool>().is_err())
            {
                return Err(format!(
                    "vindexes.{name}.params.{key}: the only parameter is `exact_spelling`, \"true\" or \"false\""
                ));
            }
        }
        self.tables.iter().try_for_each(|(name, table)| {
            self.check_table(table).map_err(|why| format!("tables.{name}{why}"))
        })
    }

    fn check_table(&self, table: &TableSpec) -> Result<(), String> {
        let keyed = !table.column_vindexes.is_empty();
        match (table.kind.to_lowercase().as_str(), self.sharded) {
            (_, false) if keyed => {
                return Err(": a table has column_vindexes, so set \"sharded\": true".into());
            }
            ("sequence", true) => {
                return Err(".type: a sequence belongs in an unsharded keyspace".into());
            }
            ("reference", _) if keyed => {
                return Err(": a reference table has no column_vindexes".into());
            }
            ("", true) if !keyed && table.pinned.is_empty() => {
                return Err(": give it column_vindexes, \"type\": \"reference\", or \"pinned\": \"00\" to keep it whole".into());
            }
            ("" | "reference" | "sequence", _) => {}
            (other, _) => {
                return Err(format!(
                    ".type: unknown type `{other}`; use `reference`, `sequence` or none"
                ));
            }
        }
        if hex::decode(&table.pinned).is_err() {
            return Err(".pinned: it must be a keyspace id in hex".into());
        }
        if table.auto_increment.as_ref().is_some_and(|auto| auto.column.is_empty()) {
            return Err(".auto_increment: it needs a `column`".into());
        }
        for (index, entry) in table.column_vindexes.iter().enumerate() {
            if entry.name.is_empty() {
                return Err(format!(".column_vindexes[{index}]: it needs the `name` of a vindex"));
            }
            if !self.vindexes.contains_key(&entry.name) {
                return Err(format!(
                    ".column_vindexes[{index}].name: `{}` is not under `vindexes`",
                    entry.name
                ));
            }
            if entry.columns().len() != 1 {
                return Err(format!(".column_vindexes[{index}]: name exactly one column"));
            }
        }
        Ok(())
    }

    pub fn layout(&self, table: &str) -> Option<Layout> {
        let spec = self.tables.get(table).filter(|_| self.sharded)?;
        if spec.kind.eq_ignore_ascii_case("reference") {
            return Some(Layout::Reference);
        }
        if !spec.pinned.is_empty() {
            return Some(Layout::Pinned(KeyspaceId::new(&hex::decode(&spec.pinned).ok()?)));
        }
        let column = spec.column_vindexes.first()?.columns().first()?.to_lowercase();
        Some(Layout::Keyed { column, vindex: Vindex::named(&self.primary_vindex(table)?.kind)? })
    }

    /// Where a table lies, if it is whole on one shard.
    pub fn home(&self, table: &str) -> Option<KeyspaceId> {
        self.tables.get(table).filter(|spec| !spec.pinned.is_empty())?;
        if let Layout::Pinned(id) = self.layout(table)? { Some(id) } else { None }
    }

    fn primary_vindex(&self, table: &str) -> Option<&VindexSpec> {
        self.vindexes.get(&self.tables.get(table)?.column_vindexes.first()?.name)
    }

    /// Whether the application promises always to spell one key of this table the same way.
    pub fn exact_spelling(&self, table: &str) -> bool {
        self.primary_vindex(table)
            .and_then(|spec| spec.params.get("exact_spelling"))
            .is_some_and(|value| value == "true")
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

    pub fn is_sequence(&self, table: &str) -> bool {
        self.tables.get(table).is_some_and(|spec| spec.kind.eq_ignore_ascii_case("sequence"))
    }

    /// This VSchema after an `ALTER VSCHEMA` of the table or vindex `name`.
    pub fn altered(&self, name: &str, change: &VSchemaChange) -> Result<Self, String> {
        let mut new = self.clone();
        let mut define = |name: &str, VindexType { kind, params }: VindexType| {
            let spec = VindexSpec { kind, params, ..VindexSpec::default() };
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
            VSchemaChange::ShardBy { vindex, column, using } => {
                let implied = || VindexType { kind: vindex.clone(), params: BTreeMap::new() };
                if using.is_some() || !self.vindexes.contains_key(&vindex) {
                    define(&vindex, using.unwrap_or_else(implied))?;
                }
                let spec = Arc::make_mut(new.tables.entry(name.into()).or_default());
                spec.column_vindexes =
                    vec![ColumnVindex { column, name: vindex, columns: Vec::new() }];
                (spec.kind, spec.pinned) = Default::default();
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
        let (_, spec) = (only.tables.pop_first())
            .filter(|_| only.sharded && only.tables.is_empty())
            .ok_or("it must be sharded, and have exactly one table")?;
        only.tables.insert(table.into(), spec);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_of_protobuf_json_mean_the_same() {
        let snake = r#"{"sharded":true,"vindexes":{"h":{"type":"hash"}},"tables":{"t":{"column_vindexes":[{"column":"ID","name":"h"}]}}}"#;
        let camel = format!(
            "\u{feff}{}\r\n",
            snake.replace("column_vindexes", "columnVindexes").replace("hash", "HASH")
        );
        let vschema = VSchema::parse(camel.as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&vschema).unwrap(), snake);
        assert_eq!(
            vschema.layout("t"),
            Some(Layout::Keyed { column: "id".into(), vindex: Vindex::Hash })
        );
    }

    #[test]
    fn mistakes_are_reported_with_their_place() {
        for (json, expected) in [
            (
                "{\n\"shraded\": true}",
                "line 2 (shraded): unknown key `shraded`; did you mean `sharded`?",
            ),
            (
                r#"{"vindexes":{"v":{"type":"lookup"}}}"#,
                "vindexes.v.type: unknown vindex type `lookup`",
            ),
            (r#"{"sharded":true,"tables":{"t":{}}}"#, "tables.t: give it column_vindexes"),
            (
                r#"{"sharded":true,"tables":{"t":{"column_vindexes":[{"column":"a","name":"x"}]}}}"#,
                "tables.t.column_vindexes[0].name",
            ),
            ("// shop\n{}", "line 1: expected value; JSON has no comments"),
            ("{} {}", "trailing characters"),
        ] {
            let error = VSchema::parse(json.as_bytes()).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
