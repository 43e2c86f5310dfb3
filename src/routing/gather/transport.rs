//! Carries a column's values from one server to another unchanged, whatever the character set,
//! time zone and `sql_mode` of either connection.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use super::json;
use crate::routing::schema::Column;
use crate::routing::table::ColumnDefault;
use crate::sql::charset::of_collation;
use crate::sql::mode::{STRICT, SqlMode};
use crate::sql::quote;
use crate::sql::template::Template;
use crate::sql::value::{self, Encoding, Value};
use crate::wire::codec::Malformed;
use crate::wire::rows::number;

#[derive(Debug, Clone, PartialEq, Eq)]
enum Form {
    Number,
    Double,
    Bits,
    /// A date or a time that has no zone.
    Moment,
    Timestamp,
    Json,
    /// With its character set.
    Bytes(String),
    /// The same after a digit, which is 0 for the blank that stands for a wrong label.
    Label(String),
}

/// The values that a table can hold, though a strict mode would refuse them from a user.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Oddities {
    /// A zero, partial or invalid date.
    pub has_dates: bool,
    /// How many blank ENUMs, each of which earns a warning when it is stored.
    pub blanks: usize,
}

impl std::iter::Sum for Oddities {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = Self::default();
        parts.for_each(|part| sum.add(part));
        sum
    }
}

impl Oddities {
    pub fn add(&mut self, other: Self) {
        self.has_dates |= other.has_dates;
        self.blanks += other.blanks;
    }

    /// What matters of these when the values are only compared.
    pub fn when_compared(self) -> Self {
        Self { blanks: 0, ..self }
    }

    /// The user's mode, changed no more than storing these needs, since it also rules defaults,
    /// generated columns and checks. `None` if it serves as it is. With `finds_rows`, the statement
    /// compares stored texts with their columns.
    pub fn mode(self, users: SqlMode<'_>, finds_rows: bool) -> Option<String> {
        const PADDED: &str = "PAD_CHAR_TO_FULL_LENGTH";
        let (mut removed, mut added) = (Vec::new(), Vec::new());
        if self.has_dates {
            removed.extend(["NO_ZERO_DATE", "NO_ZERO_IN_DATE"]);
            added.push("ALLOW_INVALID_DATES");
        }
        if self.blanks > 0 {
            removed.extend(STRICT);
        }
        removed.extend((finds_rows && users.has(PADDED)).then_some(PADDED));
        (!removed.is_empty()).then(|| users.changed(&removed, &added))
    }
}

/// Whether a printed date or time starts with a day that no calendar has.
fn is_odd_date(printed: &[u8]) -> bool {
    let part = |range| printed.get(range).and_then(number);
    let (Some(year), Some(month), Some(day), Some(b'-')) =
        (part(0..4), part(5..7), part(8..10), printed.get(4))
    else {
        return false;
    };
    let is_leap = year % 4 == 0 && (year % 100 != 0 || (year % 400 == 0 && year > 0));
    let days = match month {
        2 => 28 + u64::from(is_leap),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    };
    month == 0 || !(1..=days).contains(&day)
}

#[derive(Debug, Clone)]
pub struct ColumnCodec {
    pub column: Column,
    form: Form,
}

impl ColumnCodec {
    pub fn new(column: &Column) -> Self {
        let charset = column.collation.as_deref().map(of_collation);
        let form = match column.type_name() {
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "decimal" | "year" => {
                Form::Number
            }
            "float" | "double" => Form::Double,
            "bit" => Form::Bits,
            "date" | "time" | "datetime" => Form::Moment,
            "timestamp" => Form::Timestamp,
            "json" => Form::Json,
            "enum" => Form::Label(charset.unwrap_or("binary").into()),
            _ => Form::Bytes(charset.unwrap_or("binary").into()),
        };
        Self { column: column.clone(), form }
    }

    pub fn is_number(&self) -> bool {
        self.form == Form::Number
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + 256 + self.column.declared.len()
    }

    /// The definition of a column that holds the same values.
    pub fn definition(&self, name: &str) -> String {
        let Column { declared, collation, nullable, invisible, default, .. } = &self.column;
        let collation = collation.as_ref().map(|name| format!(" COLLATE {}", quote::name(name)));
        let default = if let ColumnDefault::Sql(sql) = default {
            format!(" DEFAULT {sql}")
        } else {
            String::new()
        };
        format!(
            "{} {declared}{} {}NULL{default}{}",
            quote::name(name),
            collation.unwrap_or_default(),
            if *nullable { "" } else { "NOT " },
            if *invisible { " INVISIBLE" } else { "" },
        )
    }

    /// The expression that reads the column, given SQL for its value.
    pub fn reading(&self, value: &Template) -> Template {
        let mut sql = Template::default();
        let (before, after) = match self.form {
            // A FLOAT loses digits when it is printed; a DOUBLE does not.
            Form::Double => ("", " * 1e0"),
            Form::Bits => ("CAST(CAST(", " AS UNSIGNED) AS BINARY)"),
            Form::Timestamp => ("CAST(UNIX_TIMESTAMP(", ") AS BINARY)"),
            Form::Label(_) => {
                sql.push("CONCAT(CAST(SIGN(").append(value).push(" + 0) AS BINARY), ");
                ("CAST(", " AS BINARY))")
            }
            _ => ("CAST(", " AS BINARY)"),
        };
        sql.push(before).append(value).push(after);
        sql
    }

    /// Writes SQL that stores what [`Self::reading`] gave, in the binary protocol if `binary`.
    pub fn put(
        &self,
        value: Option<&[u8]>,
        binary: bool,
        out: &mut Vec<u8>,
    ) -> Result<Oddities, Malformed> {
        let mut oddities = Oddities::default();
        let Some(value) = value else {
            out.extend_from_slice(b"NULL");
            return Ok(oddities);
        };
        let plain = || {
            let is_plain = |byte: &u8| byte.is_ascii_digit() || b"-+.e: ".contains(byte);
            str::from_utf8(value).ok().filter(|_| value.iter().all(is_plain)).ok_or(Malformed)
        };
        match (&self.form, value) {
            (Form::Number | Form::Bits, _) => out.write_all(plain()?.as_bytes()),
            (Form::Double, _) if binary => {
                write!(out, "{:e}", f64::from_le_bytes(value.try_into().or(Err(Malformed))?))
            }
            (Form::Double, _) => write!(out, "{:e}", plain()?.parse::<f64>().or(Err(Malformed))?),
            (Form::Moment, _) => {
                oddities.has_dates = is_odd_date(value);
                write!(out, "'{}'", plain()?)
            }
            (Form::Timestamp, _) => {
                let instant = instant(plain()?).ok_or(Malformed)?;
                oddities.has_dates = is_odd_date(instant.as_bytes());
                write!(out, "'{instant}'")
            }
            (Form::Json, _) => out.write_all(json::literal(value).ok_or(Malformed)?.as_bytes()),
            (Form::Label(charset), [b'1', bytes @ ..]) | (Form::Bytes(charset), bytes) => {
                out.write_all(quote::stored(charset, bytes).as_bytes())
            }
            (Form::Label(_), _) => {
                oddities.blanks = 1;
                out.write_all(b"0")
            }
        }
        .or(Err(Malformed))?;
        Ok(oddities)
    }

    /// The same for an expression, in which the value must have its column's type. `None` for a type
    /// that no literal has.
    pub fn put_typed(&self, value: Option<&[u8]>, out: &mut Vec<u8>) -> Option<Oddities> {
        let Column { declared, collation, .. } = &self.column;
        let cast = match (&self.form, collation, value) {
            (Form::Moment | Form::Timestamp | Form::Json, ..) => {
                Some(declared.replace("timestamp", "datetime"))
            }
            (_, _, None) => None,
            (Form::Bits | Form::Label(_), ..) => return None,
            // It prints with zeros that its value lacks.
            (Form::Double, ..) if declared.contains('(') => return None,
            _ if declared.contains("zerofill")
                || ["set", "year"].contains(&self.column.type_name()) =>
            {
                return None;
            }
            (Form::Bytes(charset), Some(collation), Some(bytes)) => {
                let sql = format!(
                    "({} COLLATE {})",
                    quote::bytes(charset, bytes),
                    quote::name(collation)
                );
                out.extend(sql.bytes());
                return Some(Oddities::default());
            }
            (Form::Bytes(_), ..) => None,
            (Form::Number | Form::Double, ..) => match self.column.type_name() {
                "float" => Some("FLOAT".into()),
                name => (name.ends_with("int") && declared.contains("unsigned"))
                    .then(|| "UNSIGNED".into()),
            },
        };
        out.extend_from_slice(if cast.is_some() { b"CAST(" } else { b"(" });
        let oddities = self.put(value, false, out).ok()?;
        out.extend(cast.map_or(")".into(), |cast| format!(" AS {cast})")).bytes());
        Some(oddities)
    }

    /// SQL to look for a value in another column of its kind, under any mode. If the second is true it
    /// is a number, for that column as a number: the mode may know no such date.
    pub(super) fn join_key(&self, value: &[u8]) -> (Vec<u8>, bool) {
        match &self.form {
            Form::Bytes(charset) => (quote::bytes(charset, value).into(), false),
            Form::Moment if is_odd_date(value) => (
                value
                    .iter()
                    .copied()
                    .filter(|byte| byte.is_ascii_digit() || *byte == b'.')
                    .collect(),
                true,
            ),
            _ => {
                // The copy has taken this value, so it is well formed.
                let mut sql = Vec::new();
                self.put(Some(value), false, &mut sql)
                    .map_or((b"NULL".into(), false), |_| (sql, false))
            }
        }
    }

    /// A join key as a shard key would take it.
    pub fn value<'v>(&'v self, value: &'v [u8]) -> Value<'v> {
        match &self.form {
            Form::Number => value::integer(value).map_or(Value::Unknown, Value::Integer),
            Form::Bytes(charset) => Value::Text(value.into(), Encoding::Charset(charset)),
            Form::Moment => Value::Text(value.into(), Encoding::Charset("ascii")),
            _ => Value::Unknown,
        }
    }
}

/// Seconds since 1970 as a time with its zone, which no change of the clocks makes ambiguous.
fn instant(seconds: &str) -> Option<String> {
    let (whole, fraction) = seconds.split_at(seconds.find('.').unwrap_or(seconds.len()));
    let whole = u32::try_from(number(whole.as_bytes())?).ok()?;
    if whole == 0 {
        return Some("0000-00-00 00:00:00".into());
    }
    let utc = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(whole.into()));
    Some(utc.to_string().replace('T', " ").replace('Z', &format!("{fraction}+00:00")))
}
