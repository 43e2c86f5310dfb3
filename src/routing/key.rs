//! Places a value as its column would store it, so that all spellings of one key meet on one
//! shard. Where that is not certain it says so; it never guesses.

use std::sync::Arc;

use super::range::KeyspaceId;
use super::range::ShardName;
use super::schema::{Column, ColumnType};
use super::vindex::{Key, Vindex};
use crate::sql::charset::holds_ascii;
use crate::sql::quote;
use crate::sql::value::{self, Encoding, Value};

/// What MySQL's `WEIGHT_STRING` gives under one collation.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Weights {
    /// Whether the weights come in levels (letters, then accents, then case), cut by two zeros.
    pub levels: bool,
    pub space: Vec<u8>,
    /// The weights of the ASCII characters; empty if a character's depends on its neighbours.
    pub ascii: Vec<Vec<u8>>,
}

impl Weights {
    pub fn first_level<'a>(&self, weights: &'a [u8]) -> &'a [u8] {
        let end = self.levels.then(|| weights.chunks(2).position(|unit| unit == [0, 0])).flatten();
        end.and_then(|units| weights.get(..units * 2)).unwrap_or(weights)
    }

    /// What is hashed. Texts that differ only in later levels or in trailing spaces share it,
    /// which is safe under any padding rule and in CHAR columns.
    fn significant<'a>(&self, weights: &'a [u8]) -> &'a [u8] {
        let mut weights = self.first_level(weights);
        while let Some(shorter) =
            weights.strip_suffix(self.space.as_slice()).filter(|_| !self.space.is_empty())
        {
            weights = shorter;
        }
        weights
    }

    fn of_ascii(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut weights = Vec::with_capacity(text.len() * 2);
        for &byte in text {
            weights.extend_from_slice(self.ascii.get(usize::from(byte))?);
        }
        Some(weights)
    }
}

/// The character sets in which a client's strings arrive and are then read.
#[derive(Debug, Clone, Copy)]
pub struct Charsets<'a> {
    pub client: &'a str,
    pub connection: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Compare,
    Store,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placement {
    At(KeyspaceId),
    /// No row has or can have this key.
    Nowhere,
    /// MySQL must evaluate this expression; [`KeyColumn::by_weights`] takes the result.
    Weigh(String),
    Unsure,
}

impl Placement {
    pub fn id(&self) -> Option<&KeyspaceId> {
        if let Self::At(id) = self { Some(id) } else { None }
    }

    pub fn may_lie_on(&self, shard: &ShardName) -> bool {
        self.id().map_or(*self != Self::Nowhere, |id| shard.contains(id))
    }
}

/// One column of a key, and the vindex that places its values.
#[derive(Debug, Clone, PartialEq)]
pub struct KeyColumn {
    pub column: Column,
    pub vindex: Vindex,
    pub exact_spelling: bool,
    pub weights: Option<Arc<Weights>>,
}

impl KeyColumn {
    /// The vindex that a new table gets.
    pub fn default_vindex(kind: &ColumnType) -> Vindex {
        match kind {
            ColumnType::Integer { .. } => Vindex::Hash,
            ColumnType::Text { .. } => Vindex::CollationXxhash,
            _ => Vindex::Xxhash,
        }
    }

    /// Whether rows that MySQL calls equal in this key always lie on one shard.
    pub fn keeps_equals_together(&self) -> bool {
        match &self.column.kind {
            ColumnType::Text { collation, .. } => {
                self.vindex == Vindex::CollationXxhash
                    || self.exact_spelling
                    || collation == "utf8mb4_0900_bin"
            }
            _ => true,
        }
    }

    /// Whether two texts that MySQL calls equal can be stored on different shards.
    pub fn may_part_equals(&self) -> bool {
        !self.keeps_equals_together() && !self.vindex.takes_numbers()
    }

    /// Whether equal keys of two tables lie on the same shard.
    pub fn colocated_with(&self, other: &Self) -> bool {
        use ColumnType::{Binary, Integer, Printed, Text};
        let comparable = match (&self.column.kind, &other.column.kind) {
            (Integer { .. }, Integer { .. }) | (Binary { .. }, Binary { .. }) => true,
            (Text { collation: ours, .. }, Text { collation: theirs, .. }) => ours == theirs,
            (Printed, _) => false,
            (ours, theirs) => ours == theirs,
        };
        comparable
            && self.vindex == other.vindex
            && self.keeps_equals_together()
            && other.keeps_equals_together()
    }

    pub fn place(&self, value: &Value<'_>, purpose: Purpose, charsets: Charsets<'_>) -> Placement {
        let storing = purpose == Purpose::Store;
        if *value == Value::Null && !storing {
            return Placement::Nowhere;
        }
        match (&self.column.kind, value, Spelled::of(value, charsets)) {
            (ColumnType::Integer { min, max }, _, text) => match integer(value, text) {
                Some(number) if !storing || (*min..=*max).contains(&number) => {
                    self.at(Key::Integer(number))
                }
                _ => Placement::Unsure,
            },
            (ColumnType::Text { charset, collation, chars }, _, Some(text)) => {
                self.place_text(&text, charset, collation, storing.then_some(*chars))
            }
            (ColumnType::Binary { .. }, _, Some(text)) if !storing => {
                self.at(Key::Bytes(text.bytes))
            }
            (ColumnType::Binary { bytes, padded }, _, Some(text))
                if text.fills(*bytes, *padded) =>
            {
                self.at(Key::Bytes(text.bytes))
            }
            // Whether these fit their column depends on the sql_mode, so only MySQL can store them.
            _ if storing => Placement::Unsure,
            (ColumnType::Decimal { scale }, Value::Integer(number), _) => {
                let point = if *scale > 0 { "." } else { "" };
                self.at(Key::Bytes(format!("{number}{point}{}", "0".repeat(*scale)).as_bytes()))
            }
            (ColumnType::Date, Value::Date(date), _) => self.at(Key::Bytes(date.as_bytes())),
            (ColumnType::Date, _, Some(text)) if text.matches(b"0000-00-00") => {
                self.at(Key::Bytes(text.bytes))
            }
            (ColumnType::DateTime { digits: 0 }, _, Some(text))
                if text.matches(b"0000-00-00 00:00:00") =>
            {
                self.at(Key::Bytes(text.bytes))
            }
            _ => Placement::Unsure,
        }
    }

    /// `room` is the column's length when the text is to be stored.
    fn place_text(
        &self,
        text: &Spelled<'_>,
        charset: &str,
        collation: &str,
        room: Option<u64>,
    ) -> Placement {
        let unconverted = text.is_unconverted_in(charset);
        let sure = match room {
            Some(room) => unconverted && text.characters() <= room,
            None => text.collation.is_none_or(|own| own == collation),
        };
        match &self.weights {
            _ if !sure => Placement::Unsure,
            Some(weights) => match weights.of_ascii(text.bytes).filter(|_| unconverted) {
                Some(known) => self.by_weights(&known),
                None => Placement::Weigh(format!(
                    "WEIGHT_STRING(CONVERT({} USING {}) COLLATE {})",
                    quote::bytes(text.charset, text.bytes),
                    quote::name(charset),
                    quote::name(collation),
                )),
            },
            // A CHAR column drops trailing spaces.
            None if !unconverted || text.bytes.ends_with(b" ") => Placement::Unsure,
            None if room.is_some() => self.at(Key::Bytes(text.bytes)),
            None if self.keeps_equals_together() => self.at(Key::Bytes(text.bytes)),
            None if self.vindex.takes_numbers() && value::integer(text.bytes).is_some() => {
                self.at(Key::Bytes(text.bytes))
            }
            None => Placement::Unsure,
        }
    }

    pub fn by_weights(&self, weights: &[u8]) -> Placement {
        self.weights
            .as_ref()
            .map_or(Placement::Unsure, |known| self.at(Key::Bytes(known.significant(weights))))
    }

    /// SQL that reads the stored key for [`Self::place_stored`].
    pub fn stored_sql(&self, column: &str) -> String {
        match (&self.weights, &self.column.kind) {
            (Some(_), _) => format!("WEIGHT_STRING({column})"),
            (_, ColumnType::Timestamp) => format!("CAST(UNIX_TIMESTAMP({column}) AS BINARY)"),
            (_, ColumnType::Decimal { .. }) => format!("CAST({column} + 0 AS BINARY)"),
            _ => format!("CAST({column} AS BINARY)"),
        }
    }

    pub fn place_stored(&self, stored: Option<&[u8]>) -> Placement {
        match (stored, &self.column.kind) {
            (None, _) => self.at(Key::Null),
            (Some(weights), _) if self.weights.is_some() => self.by_weights(weights),
            (Some(digits), ColumnType::Integer { .. }) => value::integer(digits)
                .map_or(Placement::Unsure, |number| self.at(Key::Integer(number))),
            (Some(bytes), _) => self.at(Key::Bytes(bytes)),
        }
    }

    /// SQL that compares with the column as a value does, if that has a place.
    pub fn compared_sql(&self, value: &Value<'_>, charsets: Charsets<'_>) -> Option<String> {
        match (&self.column.kind, value, Spelled::of(value, charsets)) {
            (ColumnType::Integer { .. }, _, text) => Some(integer(value, text)?.to_string()),
            (_, Value::Date(date), _) => Some(quote::bytes("ascii", date.as_bytes())),
            (.., text) => text.map(|text| quote::bytes(text.charset, text.bytes)),
        }
    }

    fn at(&self, key: Key<'_>) -> Placement {
        self.vindex.map(key).map_or(Placement::Nowhere, Placement::At)
    }
}

/// The select list whose cells [`KeyColumn::place_stored`] takes.
pub fn stored_list(parts: &[KeyColumn]) -> String {
    let stored = parts.iter().map(|part| part.stored_sql(&quote::name(&part.column.name)));
    Vec::from_iter(stored).join(", ")
}

/// The digits or the bytes that a column stores for a value, where that is certain under any mode.
pub fn stored_as(kind: &ColumnType, value: &Value<'_>, charsets: Charsets<'_>) -> Option<Vec<u8>> {
    match (kind, Spelled::of(value, charsets)) {
        (ColumnType::Integer { min, max }, text) => integer(value, text)
            .filter(|number| (*min..=*max).contains(number))
            .map(|number| number.to_string().into()),
        // A CHAR column drops trailing spaces.
        (ColumnType::Text { charset, chars, .. }, Some(text)) => (text.is_unconverted_in(charset)
            && text.characters() <= *chars
            && !text.bytes.ends_with(b" "))
        .then(|| text.bytes.into()),
        (ColumnType::Binary { bytes, padded }, Some(text)) => {
            text.fills(*bytes, *padded).then(|| text.bytes.into())
        }
        _ => None,
    }
}

/// The integer that a value stands for beside an integer column.
fn integer(value: &Value<'_>, text: Option<Spelled<'_>>) -> Option<i128> {
    match value {
        Value::Integer(number) | Value::Whole(number) => Some(*number),
        Value::Hex(bytes) if (1..8).contains(&bytes.len()) => {
            Some(bytes.iter().fold(0, |sum, byte| sum << 8 | i128::from(*byte)))
        }
        // Text is compared as a double unless it is a plain literal, so it must be exact as one.
        Value::Text(..) => text.and_then(|text| {
            value::integer(text.bytes)
                .filter(|number| text.collation.is_none() || number.abs() < 1 << 53)
        }),
        _ => None,
    }
}

/// A string that reaches MySQL's comparison with these very bytes.
struct Spelled<'a> {
    bytes: &'a [u8],
    charset: &'a str,
    collation: Option<&'a str>,
}

impl<'a> Spelled<'a> {
    fn of(value: &'a Value<'_>, charsets: Charsets<'a>) -> Option<Self> {
        match value {
            Value::Text(bytes, encoding) => Self::new(bytes, *encoding, charsets),
            Value::Hex(bytes) => Self::new(bytes, Encoding::Charset("binary"), charsets),
            _ => None,
        }
    }

    fn new(bytes: &'a [u8], encoding: Encoding<'a>, charsets: Charsets<'a>) -> Option<Self> {
        let (charset, collation) = match encoding {
            Encoding::Connection if charsets.client != charsets.connection && !bytes.is_ascii() => {
                return None;
            }
            Encoding::Connection => (charsets.connection, None),
            Encoding::Charset(charset) => (charset, None),
            Encoding::Variable(charset, collation) => (charset, Some(collation)),
        };
        holds_ascii(charset).then_some(Self { bytes, charset, collation })
    }

    /// Whether it has the same bytes in this character set.
    fn is_unconverted_in(&self, charset: &str) -> bool {
        (self.bytes.is_ascii() && holds_ascii(charset))
            || (self.charset == "utf8mb4"
                && charset == "utf8mb4"
                && str::from_utf8(self.bytes).is_ok())
    }

    /// Its length, if it is ASCII or UTF-8.
    fn characters(&self) -> u64 {
        self.bytes.iter().filter(|byte| **byte & 0xc0 != 0x80).count() as u64
    }

    /// Whether a binary column of this length stores it as it is.
    fn fills(&self, bytes: u64, padded: bool) -> bool {
        self.bytes.len() as u64 == bytes || (!padded && (self.bytes.len() as u64) < bytes)
    }

    /// Whether it has digits exactly where `pattern` has zeros.
    fn matches(&self, pattern: &[u8]) -> bool {
        let fits = |(byte, wanted): (&u8, &u8)| {
            if *wanted == b'0' { byte.is_ascii_digit() } else { byte == wanted }
        };
        self.bytes.len() == pattern.len() && self.bytes.iter().zip(pattern).all(fits)
    }
}
