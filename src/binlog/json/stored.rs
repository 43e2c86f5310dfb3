//! Finds the parts of a stored JSON document without copying them.

use crate::binlog::number::little_endian;
use crate::wire::codec::{Malformed, Reader};

/// MySQL allows 100 levels.
pub const MAX_DEPTH: usize = 128;

/// Type codes of values.
pub mod kind {
    pub const SMALL_OBJECT: u8 = 0;
    pub const LARGE_OBJECT: u8 = 1;
    pub const SMALL_ARRAY: u8 = 2;
    pub const LARGE_ARRAY: u8 = 3;
    pub const LITERAL: u8 = 4;
    pub const INT16: u8 = 5;
    pub const UINT16: u8 = 6;
    pub const INT32: u8 = 7;
    pub const UINT32: u8 = 8;
    pub const INT64: u8 = 9;
    pub const UINT64: u8 = 10;
    pub const DOUBLE: u8 = 11;
    pub const STRING: u8 = 12;
    pub const OPAQUE: u8 = 15;
}

/// Offsets in a corrupt document can point at the same bytes again and again. A sound one has no
/// more entries and bytes of text than its size, so reading stops there.
pub struct Budget(pub usize);

impl Budget {
    pub fn spend(&mut self, bytes: usize) -> Result<(), Malformed> {
        self.0 = self.0.checked_sub(bytes).ok_or(Malformed)?;
        Ok(())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Value<'a> {
    pub kind: u8,
    /// It starts with the value, and may go on past it.
    pub bytes: &'a [u8],
}

impl<'a> Value<'a> {
    /// MySQL reads an empty document, which a NOT NULL column can hold, as `null`.
    pub fn of_document(document: &'a [u8]) -> Self {
        match document {
            [kind, bytes @ ..] => Self { kind: *kind, bytes },
            [] => Self { kind: kind::LITERAL, bytes: &[0] },
        }
    }

    /// `None` for a scalar.
    pub fn container(self) -> Result<Option<Container<'a>>, Malformed> {
        let (is_object, width) = match self.kind {
            kind::SMALL_OBJECT => (true, 2),
            kind::LARGE_OBJECT => (true, 4),
            kind::SMALL_ARRAY => (false, 2),
            kind::LARGE_ARRAY => (false, 4),
            _ => return Ok(None),
        };
        let mut reader = Reader(self.bytes);
        let count = little_endian(&mut reader, width)? as usize;
        let bytes = Reader(self.bytes).take(little_endian(&mut reader, width)? as usize)?;
        let keys = reader.take(if is_object { count.saturating_mul(width + 2) } else { 0 })?;
        let values = reader.take(count.saturating_mul(width + 1))?;
        Ok(Some(Container { is_object, width, bytes, keys: Reader(keys), values: Reader(values) }))
    }
}

/// The members of an object or an array that are still to be read.
pub struct Container<'a> {
    pub is_object: bool,
    /// The size of an offset.
    width: usize,
    bytes: &'a [u8],
    keys: Reader<'a>,
    values: Reader<'a>,
}

impl<'a> Container<'a> {
    /// The key is empty in an array.
    pub fn next_member(
        &mut self,
        budget: &mut Budget,
    ) -> Result<Option<(&'a [u8], Value<'a>)>, Malformed> {
        if self.values.is_empty() {
            return Ok(None);
        }
        let (bytes, width) = (self.bytes, self.width);
        let follow = |offset: &mut Reader<'_>| {
            bytes.get(little_endian(offset, width)? as usize..).ok_or(Malformed)
        };
        let key = match self.is_object {
            true => Reader(follow(&mut self.keys)?).take(self.keys.u16()?.into())?,
            false => &[],
        };
        budget.spend(1 + width + key.len())?;
        let kind = self.values.u8()?;
        let inline = matches!(
            (kind, width),
            (kind::LITERAL | kind::INT16 | kind::UINT16, _) | (kind::INT32 | kind::UINT32, 4)
        );
        let bytes = if inline { self.values.take(width) } else { follow(&mut self.values) }?;
        Ok(Some((key, Value { kind, bytes })))
    }
}

/// Bytes that follow their length, which comes seven bits at a time.
pub fn sized<'a>(reader: &mut Reader<'a>, budget: &mut Budget) -> Result<&'a [u8], Malformed> {
    let mut length = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = reader.u8()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            budget.spend(length)?;
            return reader.take(length);
        }
    }
    Err(Malformed)
}
