//! The cells of a row in either protocol, found without decoding them.

use std::ops::Range;

use super::codec::{Malformed, PutWire, Reader};
use super::rows::Column;
use super::statement::ParamType;

/// The binary protocol keeps two bits free before those that mark NULLs.
const RESERVED_BITS: usize = 2;

/// How the rows of one result are written.
#[derive(Debug, Clone, Default)]
pub struct RowFormat {
    pub columns: Vec<Column>,
    pub binary: bool,
}

/// A row's packet, and where its values stand in it.
#[derive(Debug, Clone, Default)]
pub struct Cells {
    pub packet: Vec<u8>,
    values: Vec<Option<Range<usize>>>,
}

impl RowFormat {
    fn width(&self, column: &Column) -> Option<usize> {
        ParamType { kind: column.kind, unsigned: false }.width().filter(|_| self.binary)
    }

    /// Finds the values of the packet that `cells` has just been given.
    pub fn split(&self, cells: &mut Cells) -> Result<(), Malformed> {
        let mut reader = Reader(&cells.packet);
        let nulls = match self.binary {
            true => {
                reader.u8().and(reader.take((self.columns.len() + RESERVED_BITS).div_ceil(8)))?
            }
            false => &[],
        };
        cells.values.clear();
        for (bit, column) in (RESERVED_BITS..).zip(&self.columns) {
            let value = match self.width(column) {
                _ if nulls.get(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 != 0) => None,
                Some(width) => Some(reader.take(width)?),
                None => reader.cell()?,
            };
            let end = cells.packet.len() - reader.0.len();
            cells.values.push(value.map(|value| end - value.len()..end));
        }
        Ok(())
    }

    /// Writes a row of the first `count` columns.
    pub fn put<'a>(
        &self,
        count: usize,
        value: impl Fn(usize) -> Option<&'a [u8]>,
        out: &mut Vec<u8>,
    ) {
        let nulls = out.len() + 1;
        if self.binary {
            out.resize(nulls + (count + RESERVED_BITS).div_ceil(8), 0);
        }
        for (index, column) in self.columns.iter().enumerate().take(count) {
            let bit = index + RESERVED_BITS;
            match (value(index), self.width(column)) {
                (None, _) if self.binary => out[nulls + bit / 8] |= 1 << (bit % 8),
                (None, _) => out.push(0xfb),
                (Some(bytes), Some(_)) => out.extend_from_slice(bytes),
                (Some(bytes), None) => out.put_string(bytes),
            }
        }
    }
}

impl Cells {
    /// `None` is NULL.
    pub fn get(&self, column: usize) -> Option<&[u8]> {
        self.packet.get(self.values.get(column)?.clone()?)
    }

    /// Replaces a value. The old one stays in the packet, which can no longer be sent as it is.
    pub fn set(&mut self, column: usize, value: Option<&[u8]>) {
        let start = self.packet.len();
        self.packet.extend_from_slice(value.unwrap_or_default());
        if let Some(place) = self.values.get_mut(column) {
            *place = value.map(|_| start..self.packet.len());
        }
    }
}
