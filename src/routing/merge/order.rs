//! Compares rows as MySQL sorts them: NULL first, numbers and times by value, text by its weights.

use std::cmp::Ordering;
use std::sync::Arc;

use bigdecimal::BigDecimal;
use smallvec::SmallVec;

use crate::sql::value;
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::codec::{Malformed, Reader};
use crate::wire::field;
use crate::wire::rows::Column;

/// The shards' columns have a type that the gate does not compare or add.
#[derive(Debug, Clone, Copy)]
pub struct Unmergeable;

#[derive(Debug, Clone)]
pub enum Reading {
    Integer,
    Decimal,
    Double,
    Date,
    Time,
    /// With the bytes that the shorter of two is padded by.
    Bytes(Arc<[u8]>),
}

impl Reading {
    /// For a column that holds no text.
    pub fn of(column: &Column) -> Result<Self, Unmergeable> {
        const FLOATING: u8 = 31;
        Ok(match column.kind {
            field::TINY
            | field::SHORT
            | field::LONG
            | field::INT24
            | field::LONGLONG
            | field::YEAR
            | field::NULL => Self::Integer,
            field::DECIMAL | field::NEWDECIMAL => Self::Decimal,
            // With fixed decimals, or as a FLOAT, the text has lost digits.
            field::DOUBLE if column.decimals >= FLOATING => Self::Double,
            field::DATE | field::DATETIME | field::TIMESTAMP => Self::Date,
            field::TIME => Self::Time,
            _ => return Err(Unmergeable),
        })
    }
}

#[derive(Debug, Clone)]
pub struct SortColumn {
    pub index: usize,
    pub reading: Reading,
    pub descending: bool,
}

#[derive(Debug, Clone)]
enum Sortable {
    Null,
    Integer(i128),
    Decimal(BigDecimal),
    Double(f64),
    Bytes(Vec<u8>, Arc<[u8]>),
}

/// Where a row stands in an order.
#[derive(Debug, Clone, Default)]
pub struct Position(SmallVec<[(Sortable, bool); 2]>);

pub fn parse<T: std::str::FromStr>(text: &[u8]) -> Result<T, Malformed> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(Malformed)
}

pub fn integer(layout: &RowFormat, index: usize, bytes: &[u8]) -> Result<i128, Malformed> {
    if !layout.binary {
        return value::integer(bytes).ok_or(Malformed);
    }
    let unsigned = layout.columns.get(index).is_some_and(Column::is_unsigned);
    let negative = !unsigned && bytes.last().is_some_and(|byte| byte & 0x80 != 0);
    let mut wide = [if negative { 0xff } else { 0 }; 16];
    wide.get_mut(..bytes.len()).ok_or(Malformed)?.copy_from_slice(bytes);
    Ok(i128::from_le_bytes(wide))
}

/// A date or a time as a number that sorts alike. `widths` are those of its binary fields.
fn moment(layout: &RowFormat, bytes: &[u8], widths: &[usize]) -> i128 {
    if !layout.binary {
        let digits = bytes.iter().filter(|byte| byte.is_ascii_digit()).take(30);
        return digits.fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
    }
    let mut reader = Reader(bytes);
    widths.iter().fold(0, |sum, &width| {
        let field = reader.take(width).unwrap_or_default();
        sum << (8 * width) | field.iter().rev().fold(0, |sum, byte| sum << 8 | i128::from(*byte))
    })
}

impl Position {
    pub fn of(layout: &RowFormat, order: &[SortColumn], row: &Cells) -> Result<Self, Malformed> {
        let mut position = Self::default();
        for column in order {
            let value = match (row.get(column.index), &column.reading) {
                (None, _) => Sortable::Null,
                (Some(bytes), Reading::Integer) => {
                    Sortable::Integer(integer(layout, column.index, bytes)?)
                }
                (Some(bytes), Reading::Decimal) => Sortable::Decimal(parse(bytes)?),
                (Some(bytes), Reading::Double) if layout.binary => {
                    Sortable::Double(f64::from_le_bytes(bytes.try_into().or(Err(Malformed))?))
                }
                (Some(bytes), Reading::Double) => Sortable::Double(parse(bytes)?),
                (Some(bytes), Reading::Date) => {
                    Sortable::Integer(moment(layout, bytes, &[2, 1, 1, 1, 1, 1, 4]))
                }
                (Some(bytes), Reading::Time) => {
                    let negative = bytes.first() == Some(if layout.binary { &1 } else { &b'-' });
                    let unsigned = bytes.get(usize::from(layout.binary)..).unwrap_or_default();
                    Sortable::Integer(
                        moment(layout, unsigned, &[4, 1, 1, 1, 4]) * if negative { -1 } else { 1 },
                    )
                }
                (Some(bytes), Reading::Bytes(padding)) => {
                    Sortable::Bytes(bytes.into(), padding.clone())
                }
            };
            position.0.push((value, column.descending));
        }
        Ok(position)
    }
}

fn padded(a: &[u8], b: &[u8], padding: &[u8]) -> Ordering {
    let common = a.len().min(b.len());
    let ((a, a_rest), (b, b_rest)) = (a.split_at(common), b.split_at(common));
    let beside_padding = |rest: &[u8]| rest.iter().cmp(padding.iter().cycle().take(rest.len()));
    a.cmp(b).then_with(|| beside_padding(a_rest)).then_with(|| beside_padding(b_rest).reverse())
}

impl Ord for Position {
    fn cmp(&self, other: &Self) -> Ordering {
        for ((a, descending), (b, _)) in self.0.iter().zip(&other.0) {
            let order = match (a, b) {
                (Sortable::Integer(a), Sortable::Integer(b)) => a.cmp(b),
                (Sortable::Decimal(a), Sortable::Decimal(b)) => a.cmp(b),
                (Sortable::Double(a), Sortable::Double(b)) => (a + 0.0).total_cmp(&(b + 0.0)),
                (Sortable::Bytes(a, padding), Sortable::Bytes(b, _)) => padded(a, b, padding),
                _ => matches!(b, Sortable::Null).cmp(&matches!(a, Sortable::Null)),
            };
            if order.is_ne() {
                return if *descending { order.reverse() } else { order };
            }
        }
        Ordering::Equal
    }
}

impl PartialOrd for Position {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Position {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Position {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_makes_trailing_spaces_equal_and_a_tab_smaller() {
        assert_eq!(padded(b"a", b"a  ", b" "), Ordering::Equal);
        assert_eq!(padded(b"a\t", b"a", b" "), Ordering::Less);
        assert_eq!(padded(b"a", b"a ", b""), Ordering::Less);
    }
}
