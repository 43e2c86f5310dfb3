//! Reads a table's definition from the binlog itself, so that old rows get their old columns.
//! The server repeats it before every statement; each distinct one is parsed once.

use std::sync::Arc;

use foldhash::HashMap;

use super::charset::Charset;
use super::error::Error;
use super::number::little_endian;
use super::table::{Declared, GEOMETRIES, Shape, Table};
use crate::wire::codec::{Malformed, Reader};
use crate::wire::rows::BINARY_COLLATION;

const MAX_COLUMNS: usize = 4096;
/// The cache starts afresh at this size.
const CACHE_BYTES: usize = 16 << 20;
/// The most that the tables of one statement may take.
const STATEMENT_BYTES: usize = 256 << 20;

/// Codes of the optional fields at the end of the event.
mod field {
    pub const SIGNEDNESS: usize = 1;
    pub const DEFAULT_CHARSET: usize = 2;
    pub const COLUMN_CHARSETS: usize = 3;
    pub const NAMES: usize = 4;
    pub const SET_LABELS: usize = 5;
    pub const ENUM_LABELS: usize = 6;
    pub const GEOMETRY_TYPES: usize = 7;
    pub const PRIMARY_KEY: usize = 8;
    pub const PRIMARY_KEY_WITH_PREFIXES: usize = 9;
    pub const LABEL_DEFAULT_CHARSET: usize = 10;
    pub const LABEL_COLUMN_CHARSETS: usize = 11;
    pub const VISIBILITY: usize = 12;
    pub const VECTOR_DIMENSIONS: usize = 13;
    pub const COUNT: usize = 14;
}

type Fields<'a> = [Option<&'a [u8]>; field::COUNT];
pub type Wanted = Box<dyn Fn(&str, &str) -> bool + Send>;

/// All that is needed to decode a table's rows.
#[derive(Debug)]
pub struct Layout {
    pub table: Arc<Table>,
    /// Each column's labels in its own character set.
    pub labels: Vec<Vec<Vec<u8>>>,
    /// About the memory that this takes.
    bytes: usize,
}

/// In both maps, `None` is a table that is not wanted.
pub struct TableMaps {
    wanted: Wanted,
    by_content: HashMap<Box<[u8]>, Option<Arc<Layout>>>,
    cache_bytes: usize,
    /// The tables of the current statement.
    by_id: HashMap<u64, Option<Arc<Layout>>>,
    statement_bytes: usize,
}

impl TableMaps {
    pub fn new(wanted: Wanted) -> Self {
        let (by_content, by_id) = Default::default();
        Self { wanted, by_content, cache_bytes: 0, by_id, statement_bytes: 0 }
    }

    pub fn is_wanted(&self, database: &str, table: &str) -> bool {
        (self.wanted)(database, table)
    }

    pub fn map(&mut self, body: &[u8]) -> Result<(), Error> {
        let mut reader = Reader(body);
        let (id, _flags) = (little_endian(&mut reader, 6)?, reader.u16()?);
        let content = reader.0;
        let size = |layout: &Option<Arc<Layout>>| layout.as_ref().map_or(64, |known| known.bytes);
        let layout = match self.by_content.get(content) {
            Some(layout) => layout.clone(),
            None => {
                let (database, name) = (name(&mut reader)?, name(&mut reader)?);
                let layout = match (self.wanted)(database, name) {
                    true => Some(Arc::new(parse(database, name, reader)?)),
                    false => None,
                };
                if self.cache_bytes > CACHE_BYTES {
                    self.by_content.clear();
                    self.cache_bytes = 0;
                }
                self.cache_bytes += content.len() + size(&layout);
                self.by_content.insert(content.into(), layout.clone());
                layout
            }
        };
        self.statement_bytes += size(&layout);
        self.by_id.insert(id, layout);
        if self.statement_bytes > STATEMENT_BYTES { Err(Error::Malformed) } else { Ok(()) }
    }

    pub fn get(&self, id: u64) -> Result<Option<Arc<Layout>>, Malformed> {
        self.by_id.get(&id).cloned().ok_or(Malformed)
    }

    pub fn end_statement(&mut self) {
        self.by_id.clear();
        self.statement_bytes = 0;
    }
}

fn name<'a>(reader: &mut Reader<'a>) -> Result<&'a str, Malformed> {
    let name = reader.string()?;
    reader.u8()?;
    str::from_utf8(name).map_err(|_| Malformed)
}

fn parse(database: &str, name: &str, mut reader: Reader<'_>) -> Result<Layout, Error> {
    let content_bytes = reader.0.len();
    let (types, mut sizes) = (reader.string()?, Reader(reader.string()?));
    if !(1..=MAX_COLUMNS).contains(&types.len()) {
        return Err(Error::Malformed);
    }
    let nullable = reader.take(types.len().div_ceil(8))?;
    let mut fields: Fields<'_> = Default::default();
    while !reader.is_empty() {
        let (code, value) = (reader.u8()?, reader.string()?);
        if let Some(known) = fields.get_mut(usize::from(code)) {
            *known = Some(value);
        }
    }
    let table = || format!("{database}.{name}");
    let mut names =
        Reader(fields[field::NAMES].ok_or_else(|| Error::NoMetadata { table: table() })?);
    let mut columns = Vec::with_capacity(types.len());
    for (index, code) in types.iter().enumerate() {
        let column = String::from_utf8_lossy(names.string()?).into_owned();
        let Some(shape) = shape(*code, &mut sizes)? else {
            let what = format!("type number {code}");
            return Err(Error::Unsupported { table: table(), column, what });
        };
        columns.push(Declared {
            name: column,
            shape,
            unsigned: false,
            nullable: super::images::bit(nullable, index),
            invisible: fields[field::VISIBILITY]
                .is_some_and(|bits| high_bit(bits, index) == Ok(false)),
            collation: BINARY_COLLATION,
            labels: Vec::new(),
        });
    }
    add_collations(&mut columns, &fields)?;
    let labels = add_details(&mut columns, &fields)?;
    let label_count: usize = labels.iter().map(Vec::len).sum();
    let bytes = content_bytes * 4 + columns.len() * 256 + label_count * 64;
    let table = Table::new(database, name, columns, primary_key(&fields)?)?;
    Ok(Layout { table: Arc::new(table), labels, bytes })
}

/// `None` for a type that no supported server writes.
fn shape(code: u8, sizes: &mut Reader<'_>) -> Result<Option<Shape>, Malformed> {
    Ok(Some(match code {
        1 => Shape::Integer { bytes: 1 },
        2 => Shape::Integer { bytes: 2 },
        9 => Shape::Integer { bytes: 3 },
        3 => Shape::Integer { bytes: 4 },
        8 => Shape::Integer { bytes: 8 },
        4 => sizes.u8().map(|_| Shape::Float)?,
        5 => sizes.u8().map(|_| Shape::Double)?,
        10 => Shape::Date,
        13 => Shape::Year,
        15 => Shape::VarChar { bytes: sizes.u16()? },
        16 => Shape::Bit { bits: u16::from(sizes.u8()?) + 8 * u16::from(sizes.u8()?) },
        17 => Shape::Timestamp { digits: sizes.u8()? },
        18 => Shape::Datetime { digits: sizes.u8()? },
        19 => Shape::Time { digits: sizes.u8()? },
        242 => sizes.u8().map(|_| Shape::Vector { dimensions: 0 })?,
        245 => sizes.u8().map(|_| Shape::Json)?,
        246 => Shape::Decimal { precision: sizes.u8()?, scale: sizes.u8()? },
        252 => Shape::Blob { length_bytes: sizes.u8()? },
        254 => match (sizes.u8()?, sizes.u8()?) {
            (247, _) => Shape::Enum,
            (248, _) => Shape::Set,
            // Two bits of the inner type code hold the high bits of the length, inverted.
            (inner, low) => Shape::Char { bytes: u16::from(!inner & 0x30) << 4 | u16::from(low) },
        },
        255 => sizes.u8().map(|_| Shape::Geometry(GEOMETRIES[0]))?,
        _ => return Ok(None),
    }))
}

/// Unlike the binlog's other bitmaps, the optional fields count from a byte's highest bit.
fn high_bit(bits: &[u8], index: usize) -> Result<bool, Malformed> {
    Ok(bits.get(index / 8).ok_or(Malformed)? << (index % 8) & 0x80 != 0)
}

fn small(reader: &mut Reader<'_>) -> Result<u16, Malformed> {
    u16::try_from(reader.varint()?).map_err(|_| Malformed)
}

/// Strings have one list, and ENUMs and SETs another. Each is either a collation for every such
/// column, or a default and the exceptions.
fn add_collations(columns: &mut [Declared], fields: &Fields<'_>) -> Result<(), Malformed> {
    let (mut strings, mut labelled) = (Vec::new(), Vec::new());
    for column in columns {
        match column.shape {
            Shape::Char { .. }
            | Shape::VarChar { .. }
            | Shape::Blob { .. }
            | Shape::Vector { .. } => strings.push(&mut column.collation),
            Shape::Enum | Shape::Set => labelled.push(&mut column.collation),
            _ => {}
        }
    }
    for (mut collations, default, each) in [
        (strings, fields[field::DEFAULT_CHARSET], fields[field::COLUMN_CHARSETS]),
        (labelled, fields[field::LABEL_DEFAULT_CHARSET], fields[field::LABEL_COLUMN_CHARSETS]),
    ] {
        let mut reader = Reader(default.or(each).unwrap_or_default());
        let default = default.map(|_| small(&mut reader)).transpose()?;
        for collation in &mut collations {
            **collation = default.map_or_else(|| small(&mut reader), Ok)?;
        }
        while !reader.is_empty() {
            let index = usize::from(small(&mut reader)?);
            **collations.get_mut(index).ok_or(Malformed)? = small(&mut reader)?;
        }
    }
    Ok(())
}

/// Adds what only some types have, and returns each column's labels as they are stored.
fn add_details(
    columns: &mut [Declared],
    fields: &Fields<'_>,
) -> Result<Vec<Vec<Vec<u8>>>, Malformed> {
    let list = |code: usize| Reader(fields.get(code).copied().flatten().unwrap_or_default());
    let (mut enums, mut sets) = (list(field::ENUM_LABELS), list(field::SET_LABELS));
    let (mut geometries, mut vectors) =
        (list(field::GEOMETRY_TYPES), list(field::VECTOR_DIMENSIONS));
    let (mut numbers, mut all_labels) = (0, Vec::with_capacity(columns.len()));
    for column in columns {
        let mut labels = Vec::new();
        match &mut column.shape {
            Shape::Integer { .. }
            | Shape::Float
            | Shape::Double
            | Shape::Decimal { .. }
            | Shape::Year => {
                column.unsigned = high_bit(list(field::SIGNEDNESS).0, numbers)?;
                numbers += 1;
            }
            Shape::Enum => labels = read_labels(&mut enums)?,
            Shape::Set => labels = read_labels(&mut sets)?,
            Shape::Geometry(name) => {
                *name = GEOMETRIES.get(usize::from(small(&mut geometries)?)).ok_or(Malformed)?;
            }
            Shape::Vector { dimensions } => *dimensions = small(&mut vectors)?,
            _ => {}
        }
        let readable = |label: &Vec<u8>| match Charset::of_collation(column.collation) {
            Some(charset) if !charset.is_binary() => charset.to_utf8(label).as_bytes().to_vec(),
            _ => label.clone(),
        };
        column.labels = labels.iter().map(readable).collect();
        all_labels.push(labels);
    }
    Ok(all_labels)
}

fn read_labels(reader: &mut Reader<'_>) -> Result<Vec<Vec<u8>>, Malformed> {
    (0..small(reader)?).map(|_| reader.string().map(<[u8]>::to_vec)).collect()
}

fn primary_key(fields: &Fields<'_>) -> Result<Vec<usize>, Malformed> {
    let with_prefixes = fields[field::PRIMARY_KEY_WITH_PREFIXES];
    let mut reader = Reader(with_prefixes.or(fields[field::PRIMARY_KEY]).unwrap_or_default());
    let mut key = Vec::new();
    while !reader.is_empty() && key.len() < MAX_COLUMNS {
        key.push(usize::from(small(&mut reader)?));
        if with_prefixes.is_some() {
            reader.varint()?;
        }
    }
    Ok(key)
}
