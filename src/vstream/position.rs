//! Where a stream stands on one shard, in the form that consumers store. Pure.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::error::{Kind, Result};
use crate::binlog::{Column, Definition, Row, Type};
use crate::gtid::GtidSet;

const FLAVOR: &str = "MySQL56/";
pub const CURRENT: &str = "current";

/// One entry of a VGTID.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardPosition {
    pub keyspace: String,
    #[serde(default)]
    pub shard: String,
    /// Empty to copy first, `current`, or a set after which to go on.
    #[serde(default)]
    pub gtid: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub table_p_ks: Vec<TableCopy>,
}

/// A table that is still to be copied.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableCopy {
    pub table_name: String,
    /// The key of the last row that was sent; empty before the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lastpk: Vec<KeyValue>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyValue {
    pub name: String,
    /// Vitess's number for its type.
    #[serde(rename = "type")]
    pub kind: i32,
    pub value: String,
}

/// Consumers store a key as UTF-8 text, so other bytes go as `x'…'`, with this type.
const HEX_VALUE: i32 = 4129;

impl KeyValue {
    pub fn new(name: &str, kind: i32, bytes: &[u8]) -> Self {
        let is_text = ![Type::Binary, Type::VarBinary, Type::Blob, Type::Bit]
            .map(|kind| kind as i32)
            .contains(&kind);
        match str::from_utf8(bytes).ok().filter(|text| is_text && !text.contains('\0')) {
            Some(text) => Self { name: name.into(), kind, value: text.into() },
            None => Self {
                name: name.into(),
                kind: HEX_VALUE,
                value: format!("x'{}'", hex::encode(bytes)),
            },
        }
    }

    fn bytes(&self) -> Option<Vec<u8>> {
        match self.kind {
            HEX_VALUE => hex::decode(self.value.strip_prefix("x'")?.strip_suffix('\'')?).ok(),
            _ => Some(self.value.clone().into()),
        }
    }
}

fn key_columns(definition: &Definition) -> impl Iterator<Item = &Column> {
    definition.key.columns().filter_map(|column| definition.table.columns.get(column))
}

impl TableCopy {
    pub fn new(table_name: String) -> Self {
        Self { table_name, lastpk: Vec::new() }
    }

    pub fn advance(&mut self, definition: &Definition, row: &Row) {
        let key = definition.key.of(row);
        let value = |(column, cell): (&Column, Option<&[u8]>)| {
            KeyValue::new(&column.name, column.kind as i32, cell.unwrap_or_default())
        };
        self.lastpk = key_columns(definition).zip(key.cells()).map(value).collect();
    }

    /// `None` to start from the first row, as when the table has another key by now.
    pub fn last_key(&self, definition: &Definition) -> Option<Row> {
        let names = self.lastpk.iter().map(|value| &value.name);
        let values: Vec<Vec<u8>> =
            self.lastpk.iter().map(KeyValue::bytes).collect::<Option<_>>()?;
        let fits = names.eq(key_columns(definition).map(|column| &column.name));
        fits.then(|| values.iter().map(|value| Some(value.as_slice())).collect())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub gtids: GtidSet,
    /// In the order of the copy.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub to_copy: Arc<[TableCopy]>,
}

pub fn gtid_text(gtids: &GtidSet) -> String {
    format!("{FLAVOR}{gtids}")
}

impl ShardPosition {
    pub fn set(&mut self, position: &Position) {
        (self.gtid, self.table_p_ks) = (gtid_text(&position.gtids), position.to_copy.to_vec());
    }

    /// `None` for an empty or `current` one.
    pub fn gtids(&self) -> Result<Option<GtidSet>> {
        if ["", CURRENT].contains(&self.gtid.as_str()) {
            return Ok(None);
        }
        let bad = |why: String| {
            Kind::Invalid.with(format!("the position of {}/{}: {why}", self.keyspace, self.shard))
        };
        let set = self.gtid.strip_prefix(FLAVOR).ok_or_else(|| {
            bad(format!("it must be empty, `{CURRENT}` or `{FLAVOR}` and a GTID set"))
        })?;
        set.parse().map(Some).map_err(|error: crate::gtid::BadGtidSet| bad(error.to_string()))
    }
}
