//! A table's present definition, from `information_schema`, and the key to copy it by.

use std::sync::Arc;

use super::error::Error;
use super::row::Row;
use super::table::{Declared, GEOMETRIES, Shape, Table};
use crate::sql::charset::Charset;
use crate::sql::quote;
use crate::wire::codec::Malformed;
use crate::wire::rows::{self, BINARY_COLLATION};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Definition {
    /// Equal to what the binlog gives, but for one loss: `information_schema` shows a character
    /// beyond U+FFFF in an ENUM or SET label as `?`. Row values are not affected.
    pub table: Arc<Table>,
    pub key: Key,
    /// For each column, whether MySQL computes it, so that a write must leave it out.
    pub generated: Vec<bool>,
}

/// The primary key, or else a unique key of NOT NULL columns.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Key {
    pub index: String,
    pub parts: Vec<KeyPart>,
    /// Whether the optimizer may use the index.
    pub visible: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeyPart {
    /// An index into the table's columns.
    pub column: usize,
    pub descending: bool,
    /// Whether the index holds only the start of the value. Each chunk must then be sorted.
    pub prefix: bool,
}

impl Key {
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().map(|part| part.column)
    }

    /// The key's values in a whole row.
    pub fn of(&self, row: &Row) -> Row {
        row.project(self.columns())
    }
}

impl Definition {
    /// The queries for the columns and for the keys, to run in the text protocol on a connection
    /// whose results are UTF-8 or unconverted.
    pub fn queries(database: &str, table: &str) -> [String; 2] {
        let [database, table] =
            [database, table].map(|name| quote::bytes("utf8mb3", name.as_bytes()));
        let this_table = format!("TABLE_SCHEMA = {database} AND TABLE_NAME = {table}");
        [
            format!(
                "SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, IS_NULLABLE, COLUMN_KEY, EXTRA, \
                 COALESCE(CHARACTER_OCTET_LENGTH, NUMERIC_PRECISION), \
                 COALESCE(DATETIME_PRECISION, NUMERIC_SCALE), ID \
                 FROM information_schema.COLUMNS \
                 LEFT JOIN information_schema.COLLATIONS USING (COLLATION_NAME) \
                 WHERE {this_table} ORDER BY ORDINAL_POSITION"
            ),
            format!(
                "SELECT INDEX_NAME, COLUMN_NAME, COLLATION, SUB_PART, IS_VISIBLE \
                 FROM information_schema.STATISTICS \
                 WHERE {this_table} AND NON_UNIQUE = 0 ORDER BY INDEX_NAME, SEQ_IN_INDEX"
            ),
        ]
    }

    pub fn require_key(self) -> Result<Self, Error> {
        if self.is_keyless() {
            Err(Error::NoKey { table: self.table.to_string() })
        } else {
            Ok(self)
        }
    }

    pub fn is_keyless(&self) -> bool {
        self.key.parts.is_empty()
    }

    /// Builds it from the rows of the two [`Self::queries`]. The table may have no key.
    pub fn parse_any(
        database: &str,
        name: &str,
        column_rows: &[rows::Row],
        key_rows: &[rows::Row],
    ) -> Result<Self, Error> {
        let full_name = format!("{database}.{name}");
        if column_rows.is_empty() {
            return Err(Error::NoTable { table: full_name });
        }
        let (mut columns, mut generated, mut primary) = (Vec::new(), Vec::new(), Vec::new());
        for row in column_rows {
            let [name, data_type, column_type, nullable, key, extra, size, scale, collation] =
                texts(row)?;
            let Some(shape) = shape(data_type, size, scale) else {
                let what = format!("the type {column_type}");
                return Err(Error::Unsupported { table: full_name, column: name.into(), what });
            };
            let labelled = matches!(shape, Shape::Enum | Shape::Set);
            primary.extend((key == "PRI").then_some(columns.len()));
            generated
                .push(extra.contains("VIRTUAL GENERATED") || extra.contains("STORED GENERATED"));
            columns.push(Declared {
                name: name.into(),
                shape,
                unsigned: !labelled && column_type.contains(" unsigned"),
                nullable: nullable == "YES",
                invisible: extra.contains("INVISIBLE"),
                collation: collation.parse().unwrap_or(BINARY_COLLATION),
                labels: if labelled { labels(column_type)? } else { Vec::new() },
            });
        }
        // With no PRIMARY KEY, MySQL marks the columns of the unique key that stands in for it.
        let is_primary = |key: &Key| {
            key.parts.len() == primary.len() && key.columns().all(|at| primary.contains(&at))
        };
        let rank = |key: &Key| {
            let slow = !key.visible || key.parts.iter().any(|part| part.prefix);
            (key.index != "PRIMARY", !is_primary(key), slow, key.parts.len())
        };
        let key = usable_keys(&columns, key_rows)?.into_iter().min_by_key(rank);
        let key = key.unwrap_or_default();
        let primary_key = if is_primary(&key) { key.columns().collect() } else { Vec::new() };
        let table = Arc::new(Table::new(database, name, columns, primary_key)?);
        Ok(Self { table, key, generated })
    }
}

/// NULL is the empty string.
fn texts<const N: usize>(row: &rows::Row) -> Result<[&str; N], Malformed> {
    let cells = row.iter().map(|cell| str::from_utf8(cell.as_deref().unwrap_or_default()));
    let cells: Vec<&str> = cells.collect::<Result<_, _>>().map_err(|_| Malformed)?;
    cells.try_into().map_err(|_| Malformed)
}

/// The unique keys that have no expression and no nullable column.
fn usable_keys(columns: &[Declared], rows: &[rows::Row]) -> Result<Vec<Key>, Malformed> {
    let rows: Vec<[&str; 5]> = rows.iter().map(texts).collect::<Result<_, _>>()?;
    let part = |[_, name, order, prefix, _]: &[&str; 5]| {
        let column = columns.iter().position(|column| column.name == *name && !column.nullable)?;
        Some(KeyPart { column, descending: *order == "D", prefix: !prefix.is_empty() })
    };
    let keys = rows.chunk_by(|[a, ..], [b, ..]| a == b).filter_map(|rows| {
        let [index, .., visible] = *rows.first()?;
        let parts = rows.iter().map(part).collect::<Option<_>>()?;
        Some(Key { index: index.into(), parts, visible: visible == "YES" })
    });
    Ok(keys.collect())
}

/// `size` counts a string's bytes or a number's digits.
fn shape(data_type: &str, size: &str, scale: &str) -> Option<Shape> {
    let (size, scale) = (size.parse::<u16>().ok(), scale.parse::<u8>().ok());
    Some(match data_type {
        "tinyint" => Shape::Integer { bytes: 1 },
        "smallint" => Shape::Integer { bytes: 2 },
        "mediumint" => Shape::Integer { bytes: 3 },
        "int" => Shape::Integer { bytes: 4 },
        "bigint" => Shape::Integer { bytes: 8 },
        "float" => Shape::Float,
        "double" => Shape::Double,
        "decimal" => Shape::Decimal { precision: size?.try_into().ok()?, scale: scale? },
        "bit" => Shape::Bit { bits: size? },
        "year" => Shape::Year,
        "date" => Shape::Date,
        "time" => Shape::Time { digits: scale? },
        "datetime" => Shape::Datetime { digits: scale? },
        "timestamp" => Shape::Timestamp { digits: scale? },
        "char" | "binary" => Shape::Char { bytes: size? },
        "varchar" | "varbinary" => Shape::VarChar { bytes: size? },
        "tinytext" | "tinyblob" => Shape::Blob { length_bytes: 1 },
        "text" | "blob" => Shape::Blob { length_bytes: 2 },
        "mediumtext" | "mediumblob" => Shape::Blob { length_bytes: 3 },
        "longtext" | "longblob" => Shape::Blob { length_bytes: 4 },
        "enum" => Shape::Enum,
        "set" => Shape::Set,
        "json" => Shape::Json,
        "vector" => Shape::Vector { dimensions: size? / 4 },
        other => Shape::Geometry(GEOMETRIES.iter().find(|name| **name == other)?),
    })
}

/// Reads the list in `enum('a','it''s',x'ff')`.
fn labels(column_type: &str) -> Result<Vec<Vec<u8>>, Malformed> {
    let list = column_type.split_once('(').and_then(|(_, list)| list.strip_suffix(')'));
    // A quote inside a label is doubled, so a comma outside one follows an even number of them.
    let mut quoted = false;
    let between_labels = |byte: &u8| {
        quoted ^= *byte == b'\'';
        !quoted && *byte == b','
    };
    let label = |token: &[u8]| match token {
        [b'x', b'\'', digits @ .., b'\''] => hex::decode(digits).map_err(|_| Malformed),
        [b'\'', .., b'\''] => Ok(quote::unquote(token, Charset::Utf8, true).into_owned()),
        _ => Err(Malformed),
    };
    list.ok_or(Malformed)?.as_bytes().split(between_labels).map(label).collect()
}
