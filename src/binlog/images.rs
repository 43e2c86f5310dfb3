//! Decodes the row images of a rows event, a bounded batch at a time.

use std::sync::Arc;

use super::error::Error;
use super::events::kind;
use super::number::{self, little_endian};
use super::row::{Change, Row};
use super::table::{Column, Shape, Table, Type};
use super::table_map::Layout;
use super::{json, temporal};
use crate::wire::codec::{Malformed, Reader};

/// A batch ends with the row that takes it past this.
const BATCH_BYTES: usize = 256 << 10;

pub fn bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 != 0)
}

pub struct RowsHeader {
    pub table_id: u64,
    pub ends_statement: bool,
    pub checks_keys: bool,
}

impl RowsHeader {
    const BYTES: usize = 8;

    pub fn parse(body: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(body);
        let table_id = little_endian(&mut reader, 6)?;
        let flags = reader.u16()?;
        Ok(Self { table_id, ends_statement: flags & 1 != 0, checks_keys: flags & 2 == 0 })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Operation {
    Insert,
    Update,
    /// An update whose JSON values may be lists of edits.
    PartialUpdate,
    Delete,
}

/// A place in one event.
pub struct Images {
    layout: Arc<Layout>,
    operation: Operation,
    offset: usize,
    /// The size of the last row's values, as a guess at the next one's.
    last_bytes: usize,
}

/// The stored JSON values of a before image, one for each JSON column; `None` is NULL.
type Documents<'a> = Vec<Option<&'a [u8]>>;

enum Json<'a, 'b> {
    Whole,
    /// Whole, and remembered for the after image.
    Keep(&'b mut Documents<'a>),
    /// A list of edits where the bitmap says so.
    Edited(&'a [u8], &'b Documents<'a>),
}

impl Images {
    pub fn open(event: u8, body: &[u8], layout: Arc<Layout>) -> Result<Self, Error> {
        let (operation, images) = match event {
            kind::WRITE_ROWS | kind::WRITE_ROWS_V1 => (Operation::Insert, 1),
            kind::UPDATE_ROWS | kind::UPDATE_ROWS_V1 => (Operation::Update, 2),
            kind::PARTIAL_UPDATE_ROWS => (Operation::PartialUpdate, 2),
            _ => (Operation::Delete, 1),
        };
        let mut reader = Reader(body);
        reader.take(RowsHeader::BYTES)?;
        if event >= kind::WRITE_ROWS {
            let extra = reader.u16()?.checked_sub(2).ok_or(Malformed)?;
            reader.take(extra.into())?;
        }
        let count = layout.table.columns.len();
        if reader.varint()? != count as u64 {
            return Err(Error::Malformed);
        }
        for _ in 0..images {
            let present = reader.take(count.div_ceil(8))?;
            if !(0..count).all(|column| bit(present, column)) {
                return Err(Error::PartialImage { table: layout.table.to_string() });
            }
        }
        let offset = body.len() - reader.0.len();
        Ok(Self { layout, operation, offset, last_bytes: (reader.0.len() * 2).min(256) })
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.layout.table
    }

    /// The next changes; none at the end of the event.
    pub fn next_batch(&mut self, body: &[u8]) -> Result<Vec<Change>, Malformed> {
        let mut reader = Reader(body.get(self.offset..).ok_or(Malformed)?);
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while !reader.is_empty() && bytes < BATCH_BYTES {
            let change = self.change(&mut reader)?;
            bytes += change.before.iter().chain(&change.after).map(Row::size).sum::<usize>();
            changes.push(change);
        }
        self.offset = body.len() - reader.0.len();
        Ok(changes)
    }

    fn change(&mut self, reader: &mut Reader<'_>) -> Result<Change, Malformed> {
        const HAS_EDITS: u64 = 1;
        let (before, after) = match self.operation {
            Operation::Insert => (None, Some(self.row(reader, Json::Whole)?)),
            Operation::Delete => (Some(self.row(reader, Json::Whole)?), None),
            Operation::Update => {
                (Some(self.row(reader, Json::Whole)?), Some(self.row(reader, Json::Whole)?))
            }
            Operation::PartialUpdate => {
                let mut documents = Vec::new();
                let before = self.row(reader, Json::Keep(&mut documents))?;
                let json = match reader.varint()? {
                    0 => Json::Whole,
                    HAS_EDITS => {
                        Json::Edited(reader.take(documents.len().div_ceil(8))?, &documents)
                    }
                    _ => return Err(Malformed),
                };
                (Some(before), Some(self.row(reader, json)?))
            }
        };
        Ok(Change { before, after })
    }

    fn row<'a>(
        &mut self,
        reader: &mut Reader<'a>,
        mut json: Json<'a, '_>,
    ) -> Result<Row, Malformed> {
        let columns = &self.layout.table.columns;
        let nulls = reader.take(columns.len().div_ceil(8))?;
        let mut lengths = Vec::with_capacity(columns.len());
        let mut values = Vec::with_capacity(self.last_bytes.min(4096) + 32);
        let mut documents = 0;
        for (index, (column, labels)) in columns.iter().zip(&self.layout.labels).enumerate() {
            let (start, null) = (values.len(), bit(nulls, index));
            if column.kind == Type::Json {
                let stored = if null { None } else { Some(sized(reader, 4)?) };
                match (&json, stored) {
                    (_, None) => {}
                    (Json::Edited(edited, before), Some(edits)) if bit(edited, documents) => {
                        let before = before.get(documents).copied().flatten().ok_or(Malformed)?;
                        json::put_edited(before, edits, &mut values)?;
                    }
                    (_, Some(document)) => json::put_document(document, &mut values)?,
                }
                if let Json::Keep(kept) = &mut json {
                    kept.push(stored);
                }
                documents += 1;
            } else if !null {
                put_value(column, labels, reader, &mut values)?;
            }
            lengths.push(if null { -1 } else { (values.len() - start) as i64 });
        }
        self.last_bytes = values.len();
        Ok(Row { lengths, values })
    }
}

/// Bytes that follow their length.
fn sized<'a>(reader: &mut Reader<'a>, length_bytes: usize) -> Result<&'a [u8], Malformed> {
    let length = little_endian(reader, length_bytes)?;
    reader.take(length as usize)
}

fn put_value(
    column: &Column,
    labels: &[Vec<u8>],
    reader: &mut Reader<'_>,
    out: &mut Vec<u8>,
) -> Result<(), Malformed> {
    match column.shape {
        Shape::Integer { bytes } => {
            number::put_integer(reader, bytes.into(), column.is_unsigned(), out)?;
        }
        Shape::Float => number::put_float(f32::from_bits(reader.u32()?), out)?,
        Shape::Double => number::put_double(f64::from_bits(little_endian(reader, 8)?), out)?,
        Shape::Decimal { precision, scale } => number::put_decimal(reader, precision, scale, out)?,
        Shape::Bit { bits } => out.extend_from_slice(reader.take(bits.div_ceil(8).into())?),
        Shape::Year => {
            let year = u32::from(reader.u8()?);
            number::put_padded(if year == 0 { 0 } else { 1900 + year }, 4, out);
        }
        Shape::Date => temporal::stored_date(reader)?.put_date(out),
        Shape::Time { digits } => temporal::stored_time(reader, digits)?.put_time(digits, out),
        Shape::Datetime { digits } => {
            temporal::stored_datetime(reader, digits)?.put_datetime(digits, out);
        }
        Shape::Timestamp { digits } => {
            temporal::stored_timestamp(reader, digits)?.put_datetime(digits, out);
        }
        Shape::Char { bytes } | Shape::VarChar { bytes } => {
            let value = sized(reader, if bytes > 255 { 2 } else { 1 })?;
            out.extend_from_slice(value);
            if column.kind == Type::Binary {
                // The binlog drops trailing zero bytes, which are part of the value.
                out.resize(out.len() + usize::from(bytes).saturating_sub(value.len()), 0);
            }
        }
        Shape::Blob { length_bytes } => out.extend_from_slice(sized(reader, length_bytes.into())?),
        Shape::Geometry(_) | Shape::Vector { .. } => out.extend_from_slice(sized(reader, 4)?),
        Shape::Json => json::put_document(sized(reader, 4)?, out)?,
        Shape::Enum => {
            let ordinal = little_endian(reader, if labels.len() > 255 { 2 } else { 1 })?;
            // Zero is the empty value that stands for a rejected one.
            if let Some(index) = (ordinal as usize).checked_sub(1) {
                out.extend_from_slice(labels.get(index).ok_or(Malformed)?);
            }
        }
        Shape::Set => {
            let width = if labels.len() > 32 { 8 } else { labels.len().div_ceil(8) };
            let (mut members, start) = (little_endian(reader, width)?, out.len());
            while members != 0 {
                if out.len() > start {
                    out.extend_from_slice(column.charset.comma());
                }
                out.extend_from_slice(
                    labels.get(members.trailing_zeros() as usize).ok_or(Malformed)?,
                );
                members &= members - 1;
            }
        }
    }
    Ok(())
}
