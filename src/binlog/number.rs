//! Reads stored numbers and writes them as MySQL does.

use crate::wire::codec::{Malformed, Reader};

/// An unsigned integer of at most eight bytes.
#[inline]
pub fn little_endian(reader: &mut Reader<'_>, bytes: usize) -> Result<u64, Malformed> {
    Ok(reader.take(bytes)?.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

/// An unsigned integer of at most eight bytes.
#[inline]
pub fn big_endian(reader: &mut Reader<'_>, bytes: usize) -> Result<u64, Malformed> {
    Ok(reader.take(bytes)?.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

#[inline]
pub fn put_number(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

/// Reads an integer of one to eight bytes.
#[inline]
pub fn put_integer(
    reader: &mut Reader<'_>,
    bytes: usize,
    unsigned: bool,
    out: &mut Vec<u8>,
) -> Result<(), Malformed> {
    let (value, unused_bits) = (little_endian(reader, bytes)?, 64 - 8 * bytes);
    match unsigned {
        true => put_number(value, out),
        false => put_number(((value << unused_bits) as i64) >> unused_bits, out),
    }
    Ok(())
}

/// Writes the last `width` digits.
#[inline]
pub fn put_padded(mut value: u32, width: usize, out: &mut Vec<u8>) {
    out.resize(out.len() + width, 0);
    for digit in out.iter_mut().rev().take(width) {
        *digit = b'0' + (value % 10) as u8;
        value /= 10;
    }
}

pub fn put_float(value: f32, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let mut buffer = ryu::Buffer::new();
    put_shortest(value.is_finite().then(|| buffer.format_finite(value)).ok_or(Malformed)?, out)
}

pub fn put_double(value: f64, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let mut buffer = ryu::Buffer::new();
    put_shortest(value.is_finite().then(|| buffer.format_finite(value)).ok_or(Malformed)?, out)
}

/// Lays ryu's digits out as MySQL does: with an exponent only under 1e-15, and for whole numbers
/// from 1e15 up.
fn put_shortest(text: &str, out: &mut Vec<u8>) -> Result<(), Malformed> {
    let magnitude = text.trim_start_matches('-');
    if magnitude.len() < text.len() {
        out.push(b'-');
    }
    match magnitude.split_once('e') {
        Some((mantissa, exponent)) => {
            let exponent: isize = exponent.parse().map_err(|_| Malformed)?;
            let digits = mantissa.bytes().filter(u8::is_ascii_digit);
            let start = out.len();
            match exponent {
                -15..0 => {
                    out.extend_from_slice(b"0.");
                    out.resize(out.len() + exponent.unsigned_abs() - 1, b'0');
                    out.extend(digits);
                }
                // ryu gives an exponent this low only to a FLOAT, which is then a whole number.
                0..15 => {
                    out.extend(digits);
                    out.resize(start + exponent.unsigned_abs() + 1, b'0');
                }
                _ => out.extend_from_slice(magnitude.as_bytes()),
            }
        }
        None => match magnitude.strip_suffix(".0") {
            Some(whole) if whole.len() > 15 => {
                let (first, rest) =
                    whole.trim_end_matches('0').split_at_checked(1).ok_or(Malformed)?;
                out.extend_from_slice(first.as_bytes());
                out.extend((!rest.is_empty()).then_some(b'.'));
                out.extend_from_slice(rest.as_bytes());
                out.push(b'e');
                put_number(whole.len() - 1, out);
            }
            whole => out.extend_from_slice(whole.unwrap_or(magnitude).as_bytes()),
        },
    }
    Ok(())
}

/// Reads a DECIMAL: big-endian groups of nine digits, counted outward from the point. The first
/// bit is set unless it is negative, and then all bits are inverted.
pub fn put_decimal(
    reader: &mut Reader<'_>,
    precision: u8,
    scale: u8,
    out: &mut Vec<u8>,
) -> Result<(), Malformed> {
    let whole = usize::from(precision.checked_sub(scale).ok_or(Malformed)?);
    let negative = reader.0.first().ok_or(Malformed)? & 0x80 == 0;
    let mut sign_bit = 0x80;
    let mut group = |digits: usize| {
        let mut value = 0;
        for byte in reader.take(digits.div_ceil(2).min(4))? {
            let byte = byte ^ std::mem::take(&mut sign_bit);
            value = value << 8 | u32::from(if negative { !byte } else { byte });
        }
        if value < 10_u32.pow(digits as u32) { Ok(value) } else { Err(Malformed) }
    };
    out.extend(negative.then_some(b'-'));
    let start = out.len();
    for digits in std::iter::once(whole % 9).chain(std::iter::repeat_n(9, whole / 9)) {
        match group(digits)? {
            value if out.len() > start => put_padded(value, digits, out),
            0 => {}
            value => put_number(value, out),
        }
    }
    out.extend((out.len() == start).then_some(b'0'));
    out.extend((scale > 0).then_some(b'.'));
    let scale = usize::from(scale);
    for digits in std::iter::repeat_n(9, scale / 9).chain([scale % 9]) {
        put_padded(group(digits)?, digits, out);
    }
    Ok(())
}
