//! Small result sets held in memory: those that the gate makes up, and the answers to its own
//! questions.

use bytes::BufMut;

use super::codec::{Malformed, PutWire, Reader};
use super::field;

pub const BINARY_COLLATION: u16 = 63;
const NOT_NULL: u16 = 1;
const UNSIGNED: u16 = 32;
const BINARY: u16 = 128;

/// A row in text form; `None` is NULL.
pub type Row = Vec<Option<Vec<u8>>>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Column {
    pub name: Vec<u8>,
    pub collation: u16,
    pub length: u32,
    pub kind: u8,
    pub flags: u16,
    pub decimals: u8,
}

impl Column {
    pub fn text(name: &str, length: u32) -> Self {
        let (collation, kind) = (255, field::VAR_STRING);
        Self { name: name.into(), collation, length: length * 4, kind, flags: 0, decimals: 31 }
    }

    /// An unsigned `LONG` or `LONGLONG`.
    pub fn number(name: &str, kind: u8, length: u32) -> Self {
        let flags = NOT_NULL | UNSIGNED | BINARY;
        Self { name: name.into(), collation: BINARY_COLLATION, length, kind, flags, decimals: 0 }
    }

    pub fn signed(self) -> Self {
        Self { flags: self.flags & !UNSIGNED, ..self }
    }

    pub fn is_unsigned(&self) -> bool {
        self.flags & UNSIGNED != 0
    }

    pub fn is_bytes(&self) -> bool {
        self.collation == BINARY_COLLATION
            && (field::TINY_BLOB..=field::STRING).contains(&self.kind)
    }

    pub fn parse(payload: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        for _catalog_schema_table_and_original_table in 0..4 {
            reader.string()?;
        }
        let name = reader.string()?.to_vec();
        reader.string()?;
        reader.varint()?;
        Ok(Self {
            name,
            collation: reader.u16()?,
            length: reader.u32()?,
            kind: reader.u8()?,
            flags: reader.u16()?,
            decimals: reader.u8()?,
        })
    }

    /// The packet that describes it.
    pub fn definition(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for text in [b"def".as_slice(), b"", b"", b"", &self.name, b""] {
            out.put_string(text);
        }
        out.put_u8(0x0c);
        out.put_u16_le(self.collation);
        out.put_u32_le(self.length);
        out.put_u8(self.kind);
        out.put_u16_le(self.flags);
        out.put_u8(self.decimals);
        out.put_u16_le(0);
        out
    }
}

#[derive(Debug, Clone, Default)]
pub struct Rows {
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}

impl Rows {
    /// A result whose columns are all text.
    pub fn of_text(names: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let cells = |row: Vec<String>| row.into_iter().map(|cell| Some(cell.into())).collect();
        Self {
            columns: names.iter().map(|name| Column::text(name, 1024)).collect(),
            rows: rows.into_iter().map(cells).collect(),
        }
    }

    /// A cell of the first row.
    pub fn cell(&self, column: usize) -> Option<&[u8]> {
        self.rows.first()?.get(column)?.as_deref()
    }

    pub fn number(&self, column: usize) -> Option<u64> {
        number(self.cell(column)?)
    }

    pub fn push_text_row(&mut self, payload: &[u8]) -> Result<(), Malformed> {
        let mut reader = Reader(payload);
        let row = self.columns.iter().map(|_| Ok(reader.cell()?.map(<[u8]>::to_vec)));
        self.rows.push(row.collect::<Result<_, Malformed>>()?);
        Ok(())
    }
}

pub fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub fn put_text_row(row: &Row, out: &mut Vec<u8>) {
    for cell in row {
        match cell {
            Some(bytes) => out.put_string(bytes),
            None => out.put_u8(0xfb),
        }
    }
}

/// Writes a row whose columns come from [`Column::text`] and [`Column::number`].
pub fn put_binary_row(columns: &[Column], row: &Row, out: &mut Vec<u8>) {
    out.put_u8(0);
    let nulls = out.len();
    out.put_bytes(0, (row.len() + 2).div_ceil(8));
    for (index, (column, cell)) in columns.iter().zip(row).enumerate() {
        match (cell, column.kind) {
            (None, _) => out[nulls + (index + 2) / 8] |= 1 << ((index + 2) % 8),
            (Some(text), field::LONG) => out.put_u32_le(number(text).unwrap_or(0) as u32),
            (Some(text), field::LONGLONG) => out.put_u64_le(number(text).unwrap_or(0)),
            (Some(text), _) => out.put_string(text),
        }
    }
}

/// A column's definition with another origin. `origin` maps a table to a database and a table.
pub fn with_origin<'a>(
    definition: &[u8],
    origin: impl FnOnce(&[u8]) -> Option<(&'a str, &'a str)>,
) -> Option<Vec<u8>> {
    let mut reader = Reader(definition);
    let [catalog, _, alias, table] = [(); 4].map(|()| reader.string().unwrap_or_default());
    let ((database, table), mut out) = (origin(table)?, Vec::new());
    for text in [catalog, database.as_bytes(), alias, table.as_bytes()] {
        out.put_string(text);
    }
    out.extend_from_slice(reader.0);
    Some(out)
}
