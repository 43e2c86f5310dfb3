//! Rows as the JSON objects that `shardgate stream` prints.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::json;
use super::row::Row;
use super::table::{Shape, Table, Type};

pub fn put_json_string(text: &str, out: &mut Vec<u8>) {
    json::put_string(text.as_bytes(), out);
}

/// Writes the rows of one table.
#[derive(Debug)]
pub struct JsonRows {
    table: Arc<Table>,
    /// What precedes each column's value.
    keys: Vec<Vec<u8>>,
}

impl JsonRows {
    pub fn new(table: Arc<Table>) -> Self {
        let keys = table.columns.iter().enumerate().map(|(index, column)| {
            let mut key = if index == 0 { Vec::new() } else { vec![b','] };
            put_json_string(&column.name, &mut key);
            key.push(b':');
            key
        });
        Self { keys: keys.collect(), table }
    }

    /// Appends one object with no line break in it. `row` is as the binlog or a chunk gave it,
    /// with text in each column's own character set.
    pub fn put(&self, row: &Row, out: &mut Vec<u8>) {
        out.push(b'{');
        for ((column, key), cell) in self.table.columns.iter().zip(&self.keys).zip(row.cells()) {
            out.extend_from_slice(key);
            let Some(value) = cell else {
                out.extend_from_slice(b"null");
                continue;
            };
            match (column.shape, column.kind) {
                (Shape::Integer { .. } | Shape::Float | Shape::Double | Shape::Json, _) => {
                    out.extend_from_slice(value);
                }
                (_, Type::Binary | Type::VarBinary | Type::Blob)
                | (_, Type::Bit | Type::Geometry | Type::Vector) => put_base64(value, out),
                _ => put_json_string(&column.charset.to_utf8(value), out),
            }
        }
        out.push(b'}');
    }
}

fn put_base64(bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    // It fails only for want of room.
    BASE64_STANDARD.encode_slice(bytes, out.split_at_mut(start).1).ok();
    out.push(b'"');
}
