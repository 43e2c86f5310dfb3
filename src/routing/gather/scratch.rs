//! The definition of a temporary table that holds a table's values unchanged.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{ColumnCodec, Oddities};
use crate::routing::schema::{Column, ColumnType};
use crate::routing::table::ColumnDefault;
use crate::sql::quote::encoded;
use crate::sql::text::Text;
use crate::wire::error::ServerError;

/// Orders the rows of a table that has no other primary key.
pub(super) const ROW_NUMBER: &str = "_shardgate_row SERIAL INVISIBLE PRIMARY KEY";
/// MySQL allows 65,535 bytes for a row, without its TEXT and BLOB columns.
const MAX_ROW_BYTES: u64 = 65_000;
/// A longer column is in no index whole.
const MAX_KEY_BYTES: u64 = 3072;

#[derive(Debug, Clone)]
pub struct ScratchTable {
    pub name: String,
    pub columns: Vec<ColumnCodec>,
    /// Further columns, which start as NULL, and the indexes.
    rest: Vec<String>,
    /// What follows its name in `CREATE TEMPORARY TABLE`.
    definition: Arc<str>,
    /// The names of `columns` in the client's character set.
    list: Vec<u8>,
}

impl ScratchTable {
    pub(super) fn new(
        text: &Text<'_>,
        name: String,
        columns: Vec<ColumnCodec>,
        rest: Vec<String>,
    ) -> Result<Self, ServerError> {
        let names = columns.iter().map(|codec| encoded(text, &codec.column.name));
        let list = names.collect::<Result<Vec<_>, _>>()?.join(&b',');
        Ok(Self { definition: definition(&columns, &rest), name, columns, rest, list })
    }

    pub fn definition(&self) -> &Arc<str> {
        &self.definition
    }

    /// The same with other types for some of its columns.
    pub fn retyped(&self, types: impl Iterator<Item = (usize, String)>) -> Self {
        let mut columns = self.columns.clone();
        for (column, declared) in types {
            columns[column].column.declared = declared;
        }
        Self { definition: definition(&columns, &self.rest), columns, ..self.clone() }
    }

    pub(super) fn extended(&self, further: impl Iterator<Item = String>) -> Self {
        let rest: Vec<String> = self.rest.iter().cloned().chain(further).collect();
        Self { definition: definition(&self.columns, &rest), rest, ..self.clone() }
    }

    /// Stores these rows. Odd values need a mode that takes them as they come; any mode takes the others.
    pub fn insert(&self, rows: &[u8], oddities: Oddities) -> Vec<u8> {
        let is_odd = oddities != Oddities::default();
        let hint = if is_odd { "/*+ SET_VAR(sql_mode = 'ALLOW_INVALID_DATES') */ " } else { "" };
        let (hint, name) = (hint.as_bytes(), self.name.as_bytes());
        [b"INSERT ", hint, b"INTO ", name, b" (", &self.list, b") VALUES ", rows].concat()
    }

    pub fn size_bytes(&self) -> usize {
        let columns: usize = self.columns.iter().map(ColumnCodec::size_bytes).sum();
        columns
            + self.list.len()
            + self.definition.len()
            + self.rest.iter().map(|part| 32 + part.len()).sum::<usize>()
    }
}

fn definition(columns: &[ColumnCodec], rest: &[String]) -> Arc<str> {
    let columns = columns.iter().map(|codec| codec.definition(&codec.column.name));
    let parts: Vec<String> = columns.chain(rest.iter().cloned()).collect();
    format!("({}) ENGINE=InnoDB ROW_FORMAT=DYNAMIC", parts.join(", ")).into()
}

/// A name that differs with the table's columns, so that a connection can keep many such tables.
pub(super) fn name_for<'c>(label: &str, columns: impl Iterator<Item = &'c Column>) -> String {
    let mut hasher = twox_hash::XxHash64::default();
    for column in columns {
        (&column.name, &column.declared, &column.collation).hash(&mut hasher);
    }
    format!("{label}_{:08x}", hasher.finish() as u32)
}

/// The most bytes that a column takes of a row.
fn width(column: &Column) -> u64 {
    const THREE_BYTES: [&str; 4] = ["utf8", "utf8mb3", "ujis", "eucjpms"];
    const TWO_BYTES: [&str; 7] = ["big5", "cp932", "euckr", "gb2312", "gbk", "sjis", "ucs2"];
    match (&column.kind, column.type_name()) {
        (ColumnType::Text { charset, chars, .. }, "char" | "varchar") => match charset.as_str() {
            own if THREE_BYTES.contains(&own) => 2 + chars * 3,
            own if TWO_BYTES.contains(&own) => 2 + chars * 2,
            own if own.starts_with("utf") || own == "gb18030" => 2 + chars * 4,
            _ => 2 + chars,
        },
        (ColumnType::Binary { bytes, .. }, "binary" | "varbinary") => 2 + bytes,
        _ => 32,
    }
}

/// Makes room for the gate's own columns in the copy of a table whose rows are as wide as MySQL
/// allows: the widest columns become TEXT or BLOB. The table itself still checks their lengths.
pub(super) fn make_room(columns: &mut [Column]) {
    while columns.iter().map(width).sum::<u64>() > MAX_ROW_BYTES {
        let widest = columns.iter_mut().max_by_key(|column| width(column));
        let Some(widest) = widest.filter(|column| width(column) > MAX_KEY_BYTES + 2) else {
            return;
        };
        widest.declared =
            if widest.collation.is_some() { "mediumtext" } else { "mediumblob" }.into();
        if widest.default != ColumnDefault::None {
            widest.default = ColumnDefault::Unknown;
        }
    }
}
