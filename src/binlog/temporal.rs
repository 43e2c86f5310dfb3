//! Reads dates and times in each form that MySQL stores or sends, and writes their text.

use super::number::{big_endian, little_endian, put_padded};
use crate::wire::codec::{Malformed, Reader};

/// Any field may be zero, and the date need not exist.
#[derive(Debug, Clone, Copy, Default)]
pub struct Moment {
    negative: bool,
    year: u32,
    month: u32,
    day: u32,
    hour: u32,
    minute: u32,
    second: u32,
    micros: u32,
}

impl Moment {
    pub fn put_date(self, out: &mut Vec<u8>) {
        let ([a, b], [c, d]) = (pair(self.year / 100), pair(self.year));
        let ([e, f], [g, h]) = (pair(self.month), pair(self.day));
        out.extend_from_slice(&[a, b, c, d, b'-', e, f, b'-', g, h]);
    }

    /// `digits` is the length of the fraction, at most 6.
    pub fn put_time(self, digits: u8, out: &mut Vec<u8>) {
        out.extend(self.negative.then_some(b'-'));
        if self.hour > 99 {
            put_padded(self.hour / 100, 1, out);
        }
        let ([a, b], [c, d], [e, f]) = (pair(self.hour), pair(self.minute), pair(self.second));
        out.extend_from_slice(&[a, b, b':', c, d, b':', e, f]);
        if digits > 0 {
            out.push(b'.');
            put_padded(self.micros, 6, out);
            out.truncate(out.len() - usize::from(6_u8.saturating_sub(digits)));
        }
    }

    pub fn put_datetime(self, digits: u8, out: &mut Vec<u8>) {
        self.put_date(out);
        out.push(b' ');
        self.put_time(digits, out);
    }

    /// From MySQL's packed integer: bit fields, above 24 bits of microseconds.
    pub fn of_packed_time(packed: i64) -> Self {
        let (fields, micros) = (packed.unsigned_abs() >> 24, packed.unsigned_abs() & 0xff_ffff);
        Self {
            negative: packed < 0,
            hour: (fields >> 12 & 0x3ff) as u32,
            minute: (fields >> 6 & 0x3f) as u32,
            second: (fields & 0x3f) as u32,
            micros: micros as u32,
            ..Self::default()
        }
    }

    pub fn of_packed_datetime(packed: i64) -> Self {
        let (time, date) = (Self::of_packed_time(packed), (packed.unsigned_abs() >> 41) as u32);
        let (months, day) = (date >> 5, date & 31);
        Self { year: months / 13, month: months % 13, day, hour: time.hour & 31, ..time }
    }
}

fn pair(value: u32) -> [u8; 2] {
    [b'0' + (value / 10 % 10) as u8, b'0' + (value % 10) as u8]
}

/// The bytes that a fraction of so many digits takes, and the microseconds in its unit.
fn fraction(digits: u8) -> (usize, i64) {
    match digits {
        0 => (0, 0),
        1 | 2 => (1, 10_000),
        3 | 4 => (2, 100),
        _ => (3, 1),
    }
}

/// Whole part and fraction are one big-endian number, offset so that it sorts as bytes.
fn stored_packed(reader: &mut Reader<'_>, whole: usize, digits: u8) -> Result<i64, Malformed> {
    let (bytes, unit) = fraction(digits);
    let offset = 1 << (8 * (whole + bytes) - 1);
    let value = big_endian(reader, whole + bytes)?.wrapping_sub(offset) as i64;
    let magnitude = value.unsigned_abs();
    let micros = (magnitude & ((1 << (8 * bytes)) - 1)) as i64 * unit;
    Ok(((magnitude >> (8 * bytes) << 24) as i64 | micros).wrapping_mul(value.signum()))
}

pub fn stored_time(reader: &mut Reader<'_>, digits: u8) -> Result<Moment, Malformed> {
    stored_packed(reader, 3, digits).map(Moment::of_packed_time)
}

pub fn stored_datetime(reader: &mut Reader<'_>, digits: u8) -> Result<Moment, Malformed> {
    stored_packed(reader, 5, digits).map(Moment::of_packed_datetime)
}

pub fn stored_date(reader: &mut Reader<'_>) -> Result<Moment, Malformed> {
    let date = little_endian(reader, 3)? as u32;
    Ok(Moment { year: date >> 9, month: date >> 5 & 15, day: date & 31, ..Moment::default() })
}

/// Seconds since 1970 in UTC, where zero is the zero date.
pub fn stored_timestamp(reader: &mut Reader<'_>, digits: u8) -> Result<Moment, Malformed> {
    let (seconds, (bytes, unit)) = (big_endian(reader, 4)? as u32, fraction(digits));
    let micros = big_endian(reader, bytes)? as u32 * unit as u32;
    if seconds == 0 {
        return Ok(Moment { micros, ..Moment::default() });
    }
    // Counted from 1 March of the year 0, a leap day is the last day of its year.
    let quarter_days = 4 * (seconds / 86_400 + 719_468) + 3;
    let (century, in_century) = (quarter_days / 146_097, (quarter_days % 146_097) | 3);
    let (year, in_year) = (100 * century + in_century / 1461, in_century % 1461 / 4);
    let from_march = (5 * in_year + 2) / 153;
    Ok(Moment {
        negative: false,
        year: year + from_march / 10,
        month: (from_march + 2) % 12 + 1,
        day: in_year - (153 * from_march + 2) / 5 + 1,
        hour: seconds / 3600 % 24,
        minute: seconds / 60 % 60,
        second: seconds % 60,
        micros,
    })
}

/// The binary protocol leaves out trailing fields that are zero.
fn sent<const N: usize>(reader: &mut Reader<'_>) -> Result<[u8; N], Malformed> {
    let (sent, mut fields) = (reader.string()?, [0; N]);
    fields.get_mut(..sent.len()).ok_or(Malformed)?.copy_from_slice(sent);
    Ok(fields)
}

pub fn sent_datetime(reader: &mut Reader<'_>) -> Result<Moment, Malformed> {
    let [low, high, month, day, hour, minute, second, micros @ ..] = sent::<11>(reader)?;
    let [month, day, hour, minute, second] = [month, day, hour, minute, second].map(u32::from);
    let (year, micros) = (u16::from_le_bytes([low, high]).into(), u32::from_le_bytes(micros));
    Ok(Moment { negative: false, year, month, day, hour, minute, second, micros })
}

pub fn sent_time(reader: &mut Reader<'_>) -> Result<Moment, Malformed> {
    let [negative, days, _, _, _, hour, minute, second, micros @ ..] = sent::<12>(reader)?;
    Ok(Moment {
        negative: negative != 0,
        hour: u32::from(days) * 24 + u32::from(hour),
        minute: minute.into(),
        second: second.into(),
        micros: u32::from_le_bytes(micros),
        ..Moment::default()
    })
}
