//! A keyspace's VSchema, in Vitess's JSON: which column and which function place each table's rows.

mod edits;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::range::KeyspaceId;
use super::vindex::{MULTICOL, Vindex, multicol_parts};
use crate::document;
use crate::sql::expr::same_name;

/// The keyspace id of whole tables. It is the lowest, so the first shard has them, beside named locks
/// and most temporary tables.
const HOME: &str = "00";

/// Vitess's types of vindex that keep a table of their own. Each stands for a lookup index here.
const LOOKUPS: [&str; 6] = [
    "lookup",
    "lookup_unique",
    "lookup_hash",
    "lookup_hash_unique",
    "consistent_lookup",
    "consistent_lookup_unique",
];
const LOOKUP_PARAMS: &[&str] = &[
    "table",
    "from",
    "to",
    "write_only",
    "ignore_nulls",
    "no_verify",
    "read_lock",
    "batch_lookup",
    "autocommit",
    "multi_shard_autocommit",
];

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
    Keyed {
        /// Their names are in lower case.
        columns: Vec<(String, Vindex)>,
        /// See [`super::shard_key::ShardKey::widths`].
        widths: Vec<usize>,
    },
}

/// A column that a lookup vindex is on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LookupColumn<'a> {
    pub column: &'a str,
    /// Whether its type says that no two rows have one value.
    pub says_unique: bool,
}

impl VindexSpec {
    fn is_lookup(&self) -> bool {
        LOOKUPS.contains(&self.kind.as_str())
    }

    fn check(&self) -> Result<(), String> {
        let params: &[&str] = match self.kind.as_str() {
            _ if self.is_lookup() => LOOKUP_PARAMS,
            MULTICOL => &["column_count", "column_bytes", "column_vindex", "exact_spelling"],
            kind if Vindex::named(kind).is_some() => &["exact_spelling"],
            kind => {
                let known = Vindex::NAMED.map(|(name, _)| name).join(", ");
                return Err(format!(
                    ".type: unknown vindex type `{kind}`; the types are {known}, {MULTICOL} and lookup"
                ));
            }
        };
        for (key, value) in &self.params {
            if !params.contains(&key.as_str()) {
                return Err(format!(".params.{key}: this type takes only {}", params.join(", ")));
            } else if key == "exact_spelling" && value.parse::<bool>().is_err() {
                return Err(format!(".params.{key}: it must be \"true\" or \"false\""));
            }
        }
        Ok(())
    }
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
            spec.check().map_err(|why| format!("vindexes.{name}{why}"))?;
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
            let Some(spec) = self.vindexes.get(&entry.name) else {
                return Err(format!(
                    ".column_vindexes[{index}].name: `{}` is not under `vindexes`",
                    entry.name
                ));
            };
            let columns = entry.columns();
            let is_repeat = |(at, name): (usize, &&str)| {
                columns[..at].iter().any(|earlier| same_name(earlier, name))
            };
            let fault = match (spec.kind.as_str(), columns.len()) {
                _ if spec.is_lookup() && index == 0 => Some(
                    "a lookup cannot place rows; give the table a vindex such as `hash` first"
                        .into(),
                ),
                _ if columns.iter().enumerate().any(is_repeat) => {
                    Some("a column is named twice".into())
                }
                (MULTICOL, count) => multicol_parts(&spec.params, count).err(),
                (_, 1) => None,
                (_, 2..) if spec.is_lookup() => None,
                _ => Some("name exactly one column, or use a vindex of type multicol".into()),
            };
            if let Some(fault) = fault {
                return Err(format!(".column_vindexes[{index}]: {fault}"));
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
        let (names, vindex) =
            (spec.column_vindexes.first()?.columns(), self.primary_vindex(table)?);
        let (vindexes, widths) = match vindex.kind.as_str() {
            MULTICOL => multicol_parts(&vindex.params, names.len()).ok()?.into_iter().unzip(),
            kind => (vec![Vindex::named(kind)?], Vec::new()),
        };
        let columns = names.into_iter().map(str::to_lowercase).zip(vindexes).collect();
        Some(Layout::Keyed { columns, widths })
    }

    /// The names of a table's shard key, in lower case. A table that is not sharded has none.
    pub fn key_columns(&self, table: &str) -> Vec<String> {
        match self.layout(table) {
            Some(Layout::Keyed { columns, .. }) => columns.into_iter().map(|own| own.0).collect(),
            _ => Vec::new(),
        }
    }

    /// Those of a sharded table's own lookups. One that another table owns, or that Vitess leaves to
    /// the application, is none of them.
    pub fn lookups(&self, table: &str) -> Vec<LookupColumn<'_>> {
        let spec = self.tables.get(table).filter(|spec| self.sharded && spec.pinned.is_empty());
        let lookups = spec.into_iter().flat_map(|spec| &spec.column_vindexes).filter_map(|entry| {
            let vindex = self.vindexes.get(&entry.name).filter(|own| own.is_lookup())?;
            let is_own = vindex.owner == table
                || (vindex.owner.is_empty() && !vindex.params.contains_key("table"));
            let column = entry.columns().into_iter().next().filter(|_| is_own)?;
            Some(LookupColumn { column, says_unique: vindex.kind.ends_with("_unique") })
        });
        lookups.collect()
    }

    /// Whether it has a vindex of a type that the first release does not know.
    pub fn has_later_types(&self) -> bool {
        self.vindexes.values().any(|spec| spec.kind == MULTICOL || spec.is_lookup())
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

    pub fn is_sequence(&self, table: &str) -> bool {
        self.tables.get(table).is_some_and(|spec| spec.kind.eq_ignore_ascii_case("sequence"))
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
            Some(Layout::Keyed { columns: vec![("id".into(), Vindex::Hash)], widths: Vec::new() })
        );
    }

    #[test]
    fn mistakes_are_reported_with_their_place() {
        for (json, expected) in [
            (
                "{\n\"shraded\": true}",
                "line 2 (shraded): unknown key `shraded`; did you mean `sharded`?",
            ),
            (r#"{"vindexes":{"v":{"type":"cfc"}}}"#, "vindexes.v.type: unknown vindex type `cfc`"),
            (
                r#"{"sharded":true,"vindexes":{"m":{"type":"multicol","params":{"column_bytes":"8"}}},
                    "tables":{"t":{"column_vindexes":[{"columns":["a","b"],"name":"m"}]}}}"#,
                "tables.t.column_vindexes[0]: its column_bytes need more than 8 bytes",
            ),
            (
                r#"{"sharded":true,"vindexes":{"l":{"type":"lookup"}},
                    "tables":{"t":{"column_vindexes":[{"column":"a","name":"l"}]}}}"#,
                "tables.t.column_vindexes[0]: a lookup cannot place rows",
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
