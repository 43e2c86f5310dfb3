//! The values of constants, whether written in a statement or bound to it.

use std::borrow::Cow;

use super::expr::Constant;
use super::lexer::Kind;
use super::quote;
use super::text::Text;
use crate::wire::field;
use crate::wire::statement::Param;

/// Whole numbers up to here are exact in a double.
const EXACT_IN_DOUBLE: f64 = 9_007_199_254_740_992.0;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    Integer(i128),
    /// A DECIMAL or DOUBLE with nothing after its point, such as `4.0`.
    Whole(i128),
    Text(Cow<'a, [u8]>, Encoding<'a>),
    /// `0x04`: a number among numbers and a string among strings.
    Hex(Vec<u8>),
    /// A bound DATE, as `YYYY-MM-DD`.
    Date(String),
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding<'a> {
    Connection,
    Charset(&'a str),
    /// A user variable, whose collation competes with a column's.
    Variable(&'a str, &'a str),
}

/// A user variable as MySQL holds it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Variable {
    /// SQL for a number or a NULL of the variable's type.
    Number(String),
    Signed(i64),
    Unsigned(u64),
    Text {
        bytes: Option<Vec<u8>>,
        charset: String,
        collation: String,
    },
}

impl Variable {
    /// An expression with the variable's value and type.
    pub fn sql(&self) -> String {
        match self {
            Self::Number(sql) => sql.clone(),
            Self::Signed(value) => format!("CAST({value} AS SIGNED)"),
            Self::Unsigned(value) => format!("CAST({value} AS UNSIGNED)"),
            Self::Text { bytes: None, .. } => "NULL".into(),
            Self::Text { bytes: Some(bytes), charset, collation } => {
                format!("{} COLLATE {}", quote::bytes(charset, bytes), quote::name(collation))
            }
        }
    }

    pub fn value(&self) -> Value<'_> {
        match self {
            Self::Number(sql) => fraction(sql.as_bytes()),
            Self::Signed(value) => Value::Integer((*value).into()),
            Self::Unsigned(value) => Value::Integer((*value).into()),
            Self::Text { bytes: None, .. } => Value::Null,
            Self::Text { bytes: Some(bytes), charset, collation } => {
                Value::Text(bytes.into(), Encoding::Variable(charset, collation))
            }
        }
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>()
            + if let Self::Text { bytes: Some(bytes), .. } = self { bytes.len() } else { 0 }
    }
}

/// Reads `[-]digits`.
pub fn integer(text: &[u8]) -> Option<i128> {
    let (negative, digits) = text.strip_prefix(b"-").map_or((false, text), |digits| (true, digits));
    if digits.is_empty() || digits.len() > 30 || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let magnitude = digits.iter().fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
    Some(if negative { -magnitude } else { magnitude })
}

fn fraction(text: &[u8]) -> Value<'static> {
    let text = str::from_utf8(text).unwrap_or_default();
    if text.contains(['e', 'E']) {
        return text.parse().map_or(Value::Unknown, double);
    }
    let (whole, rest) = text.split_once('.').unwrap_or((text, ""));
    integer(whole.as_bytes())
        .filter(|_| rest.bytes().all(|digit| digit == b'0'))
        .map_or(Value::Unknown, Value::Whole)
}

fn double(value: f64) -> Value<'static> {
    if value.fract() == 0.0 && value.abs() < EXACT_IN_DOUBLE {
        Value::Whole(value as i128)
    } else {
        Value::Unknown
    }
}

impl<'a> Value<'a> {
    /// The value of a constant that stands in the text; others are unknown.
    pub fn written(text: &Text<'a>, constant: Constant) -> Self {
        match constant {
            Constant::Null => Self::Null,
            Constant::Literal(at) => Self::literal(text, at),
            Constant::Negative(at) => match Self::literal(text, at) {
                Self::Integer(value) => Self::Integer(-value),
                Self::Whole(value) => Self::Whole(-value),
                _ => Self::Unknown,
            },
            Constant::Introduced(at) => {
                let encoding = Encoding::Charset(if text.follows(at, &["_binary"]) {
                    "binary"
                } else {
                    "utf8mb4"
                });
                match Self::literal(text, at) {
                    Self::Text(bytes, _) => Self::Text(bytes, encoding),
                    Self::Hex(bytes) => Self::Text(bytes.into(), encoding),
                    _ => Self::Unknown,
                }
            }
            _ => Self::Unknown,
        }
    }

    fn literal(text: &Text<'a>, at: usize) -> Self {
        let bytes = text.bytes(at);
        match (text.kind(at), bytes) {
            (Some(Kind::Integer), _) => integer(bytes).map_or(Self::Unknown, Self::Integer),
            (Some(Kind::Fraction), _) => fraction(bytes),
            (Some(Kind::Hex), [b'0', _, digits @ ..] | [_, b'\'', digits @ .., _]) => {
                let padding: &[u8] = if digits.len() % 2 == 1 { b"0" } else { b"" };
                hex::decode([padding, digits].concat()).map_or(Self::Unknown, Self::Hex)
            }
            _ => text
                .string(at)
                .map_or(Self::Unknown, |bytes| Self::Text(bytes, Encoding::Connection)),
        }
    }

    pub fn bound(param: &Param<'a>) -> Self {
        let Some(bytes) = param.bytes else { return Self::Null };
        match (param.of.kind, bytes) {
            (field::DOUBLE, _) => {
                bytes.try_into().map_or(Self::Unknown, |bits| double(f64::from_le_bytes(bits)))
            }
            (field::DECIMAL | field::NEWDECIMAL, _) => fraction(bytes),
            (field::VARCHAR | field::VAR_STRING | field::STRING, _) => {
                Self::Text(bytes.into(), Encoding::Connection)
            }
            (field::TINY_BLOB..=field::BLOB, _) => {
                Self::Text(bytes.into(), Encoding::Charset("binary"))
            }
            (field::DATE, &[low, high, month, day]) => {
                Self::Date(format!("{:04}-{month:02}-{day:02}", u16::from_le_bytes([low, high])))
            }
            _ => param.integer().map_or(Self::Unknown, Self::Integer),
        }
    }
}
