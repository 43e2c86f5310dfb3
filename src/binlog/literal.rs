//! SQL for the values of a row. A value may have come from a client, as a last key does, so
//! nothing reaches the SQL unchecked or unencoded.

use super::error::Error;
use super::json;
use super::number::{self, big_endian};
use super::table::{Column, Shape};
use crate::wire::codec::{Malformed, Reader};

/// For a session that reads chunks or runs literals: text comes unconverted, TIMESTAMP is in UTC,
/// and every value that a table can hold is accepted as it is.
pub const SESSION_SETTINGS: &str = "SET NAMES utf8mb4, character_set_results = NULL, \
    time_zone = '+00:00', sql_mode = 'NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES', \
    sql_auto_is_null = OFF, max_sort_length = 16384 \
    /*!80030 , show_gipk_in_create_table_and_information_schema = ON */";

/// Appends ASCII text that stores `cell` in `column` exactly, and that compares equal to it.
/// After an error, what was appended must not be run.
pub fn put_literal(column: &Column, cell: Option<&[u8]>, out: &mut Vec<u8>) -> Result<(), Error> {
    let Some(value) = cell else {
        out.extend_from_slice(b"NULL");
        return Ok(());
    };
    put_value(column, value, out).map_err(|_| Error::BadValue { column: column.name.clone() })
}

fn put_value(column: &Column, value: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    let text = || str::from_utf8(value).map_err(|_| Malformed);
    match column.shape {
        Shape::Integer { .. } | Shape::Decimal { .. } | Shape::Year if is_number(value) => {
            out.extend_from_slice(value);
        }
        // MySQL compares a FLOAT as the double that it widens to.
        Shape::Float => put_double(text()?.parse::<f32>().map_err(|_| Malformed)?.into(), out)?,
        Shape::Double => put_double(text()?.parse().map_err(|_| Malformed)?, out)?,
        Shape::Bit { .. } if value.len() <= 8 => {
            number::put_number(big_endian(&mut Reader(value), value.len())?, out);
        }
        Shape::Date | Shape::Time { .. } | Shape::Datetime { .. } | Shape::Timestamp { .. }
            if value.iter().all(|byte| byte.is_ascii_digit() || b"-:. ".contains(byte)) =>
        {
            put_quoted(value, out);
        }
        Shape::Json => json::put_expression(value, out)?,
        Shape::Char { .. }
        | Shape::VarChar { .. }
        | Shape::Blob { .. }
        | Shape::Enum
        | Shape::Set
        | Shape::Geometry(_)
        | Shape::Vector { .. } => put_string(column.charset.name(), value, out),
        _ => return Err(Malformed),
    }
    Ok(())
}

/// Without an exponent it would be a DECIMAL, which has no negative zero.
fn put_double(value: f64, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let start = out.len();
    number::put_double(value, out)?;
    if !out.iter().skip(start).any(|byte| *byte == b'e') {
        out.extend_from_slice(b"e0");
    }
    Ok(())
}

/// Whether it is digits, with an optional sign, fraction and exponent.
pub fn is_number(text: &[u8]) -> bool {
    let digits = |part: &[u8]| !part.is_empty() && part.iter().all(u8::is_ascii_digit);
    let mut parts =
        text.splitn(2, |byte| *byte == b'e').map(|part| part.strip_prefix(b"-").unwrap_or(part));
    parts.next().is_some_and(|mantissa| mantissa.splitn(2, |byte| *byte == b'.').all(digits))
        && parts.all(digits)
}

/// A literal gives way to the collation of the column that it is compared with.
pub fn put_string(charset: &str, bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'_');
    out.extend_from_slice(charset.as_bytes());
    if bytes.iter().all(|byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'\'' | b'\\')) {
        put_quoted(bytes, out);
    } else {
        out.extend_from_slice(b" X");
        put_quoted(hex::encode(bytes).as_bytes(), out);
    }
}

fn put_quoted(plain: &[u8], out: &mut Vec<u8>) {
    out.push(b'\'');
    out.extend_from_slice(plain);
    out.push(b'\'');
}
