//! Carries a column's values from one server to another unchanged, whatever the character set,
//! time zone and `sql_mode` of either connection.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use super::json;
use crate::routing::schema::Column;
use crate::sql::quote;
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
}

#[derive(Debug, Clone)]
pub struct ColumnCodec {
    pub column: Column,
    form: Form,
}

impl ColumnCodec {
    pub fn new(column: &Column) -> Self {
        let charset = column.collation.as_deref().and_then(|name| name.split('_').next());
        let form = match column.type_name() {
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "decimal" | "year" => {
                Form::Number
            }
            "float" | "double" => Form::Double,
            "bit" => Form::Bits,
            "date" | "time" | "datetime" => Form::Moment,
            "timestamp" => Form::Timestamp,
            "json" => Form::Json,
            _ => Form::Bytes(charset.unwrap_or("binary").into()),
        };
        Self { column: column.clone(), form }
    }

    /// The definition of a column that holds the same values.
    pub fn definition(&self, name: &str, nullable: bool) -> String {
        let Column { declared, collation, invisible, .. } = &self.column;
        let collation = collation.as_ref().map(|name| format!(" COLLATE {}", quote::name(name)));
        format!(
            "{} {declared}{} {}NULL{}",
            quote::name(name),
            collation.unwrap_or_default(),
            if nullable { "" } else { "NOT " },
            if *invisible { " INVISIBLE" } else { "" },
        )
    }

    /// The expression that reads the column, given its quoted name.
    pub fn reading(&self, name: &[u8]) -> Vec<u8> {
        let (before, after) = match self.form {
            // A FLOAT loses digits when it is printed; a DOUBLE does not.
            Form::Double => ("", " * 1e0"),
            Form::Bits => ("CAST(CAST(", " AS UNSIGNED) AS BINARY)"),
            Form::Timestamp => ("CAST(UNIX_TIMESTAMP(", ") AS BINARY)"),
            _ => ("CAST(", " AS BINARY)"),
        };
        [before.as_bytes(), name, after.as_bytes()].concat()
    }

    /// Whether storing this value may earn a warning, as the empty value of a wrong ENUM does.
    pub fn may_warn(&self, value: Option<&[u8]>) -> bool {
        value.is_some_and(<[u8]>::is_empty) && self.column.type_name() == "enum"
    }

    /// Writes SQL for what [`Self::reading`] gave, in the binary protocol if `binary`.
    pub fn put(
        &self,
        value: Option<&[u8]>,
        binary: bool,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let Some(value) = value else {
            out.extend_from_slice(b"NULL");
            return Ok(());
        };
        let plain = || {
            let is_plain = |byte: &u8| byte.is_ascii_digit() || b"-+.e: ".contains(byte);
            str::from_utf8(value).ok().filter(|_| value.iter().all(is_plain)).ok_or(Malformed)
        };
        match &self.form {
            Form::Number | Form::Bits => out.write_all(plain()?.as_bytes()),
            Form::Double if binary => {
                write!(out, "{:e}", f64::from_le_bytes(value.try_into().or(Err(Malformed))?))
            }
            Form::Double => write!(out, "{:e}", plain()?.parse::<f64>().or(Err(Malformed))?),
            Form::Moment => write!(out, "'{}'", plain()?),
            Form::Timestamp => write!(out, "'{}'", instant(plain()?).ok_or(Malformed)?),
            Form::Json => out.write_all(json::literal(value).ok_or(Malformed)?.as_bytes()),
            Form::Bytes(charset) => out.write_all(quote::bytes(charset, value).as_bytes()),
        }
        .or(Err(Malformed))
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
