//! A table as a stream describes it. It holds only what both the binlog and `information_schema`
//! can tell, so that either gives an equal value: no display widths, ZEROFILL or secondary keys.

use std::fmt;

use super::charset::Charset;
use super::error::Error;
use crate::wire::rows::BINARY_COLLATION;

/// The discriminants are those of Vitess's `query.Type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum Type {
    Int8 = 257,
    Uint8 = 770,
    Int16 = 259,
    Uint16 = 772,
    Int24 = 261,
    Uint24 = 774,
    Int32 = 263,
    Uint32 = 776,
    Int64 = 265,
    Uint64 = 778,
    Float32 = 1035,
    Float64 = 1036,
    Timestamp = 2061,
    Date = 2062,
    Time = 2063,
    Datetime = 2064,
    Year = 785,
    Decimal = 18,
    Text = 6163,
    Blob = 10260,
    VarChar = 6165,
    VarBinary = 10262,
    Char = 6167,
    Binary = 10264,
    Bit = 2073,
    Enum = 2074,
    Set = 2075,
    Geometry = 2077,
    Json = 2078,
    Vector = 2083,
}

/// Bits of [`Column::flags`], as in MySQL's protocol.
pub mod flag {
    pub const NOT_NULL: u32 = 1;
    pub const PRIMARY_KEY: u32 = 2;
    pub const BLOB: u32 = 16;
    pub const UNSIGNED: u32 = 32;
    pub const BINARY: u32 = 128;
    pub const ENUM: u32 = 256;
    pub const SET: u32 = 2048;
    pub const PART_KEY: u32 = 16384;
    pub const NUMBER: u32 = 32768;
}

/// Indexed by the binlog's code for each.
pub const GEOMETRIES: [&str; 8] = [
    "geometry",
    "point",
    "linestring",
    "polygon",
    "multipoint",
    "multilinestring",
    "multipolygon",
    "geomcollection",
];

/// A type with the sizes that decide how its values are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Integer { bytes: u8 },
    Float,
    Double,
    Decimal { precision: u8, scale: u8 },
    Bit { bits: u16 },
    Year,
    Date,
    Time { digits: u8 },
    Datetime { digits: u8 },
    Timestamp { digits: u8 },
    Char { bytes: u16 },
    VarChar { bytes: u16 },
    Blob { length_bytes: u8 },
    Enum,
    Set,
    Json,
    Geometry(&'static str),
    Vector { dimensions: u16 },
}

/// What a source of definitions has read about one column.
#[derive(Debug)]
pub struct Declared {
    pub name: String,
    pub shape: Shape,
    pub unsigned: bool,
    pub nullable: bool,
    pub invisible: bool,
    pub collation: u16,
    pub labels: Vec<Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    /// As in `int unsigned`, `varchar(9)` or `enum('a','b')`.
    pub column_type: String,
    /// MySQL's id, which Vitess calls `charset`. It is 63, binary, for all but text.
    pub collation: u16,
    pub charset: Charset,
    pub flags: u32,
    /// As MySQL reports it: bytes for strings, bits for BIT, characters for the rest.
    pub length: u32,
    pub decimals: u32,
    /// The members of an ENUM or a SET in UTF-8, or as they are if its character set is binary.
    pub labels: Vec<Vec<u8>>,
    pub invisible: bool,
    pub(super) shape: Shape,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    pub database: String,
    pub name: String,
    pub columns: Vec<Column>,
    /// Indexes into `columns`. Where none is declared, this is the unique key that MySQL uses in
    /// its place, or empty.
    pub primary_key: Vec<usize>,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.name)
    }
}

impl Table {
    pub(super) fn new(
        database: &str,
        name: &str,
        declared: Vec<Declared>,
        primary_key: Vec<usize>,
    ) -> Result<Self, Error> {
        let mut columns = Vec::with_capacity(declared.len());
        for column in declared {
            let charset =
                Charset::of_collation(column.collation).ok_or_else(|| Error::Unsupported {
                    table: format!("{database}.{name}"),
                    column: column.name.clone(),
                    what: format!("collation number {}", column.collation),
                })?;
            columns.push(Column::new(column, charset)?);
        }
        for index in &primary_key {
            let column = columns.get_mut(*index).ok_or(Error::Malformed)?;
            column.flags |= flag::PRIMARY_KEY | flag::PART_KEY;
        }
        Ok(Self { database: database.into(), name: name.into(), columns, primary_key })
    }

    /// Finds a column as MySQL does, without regard to case.
    pub fn column(&self, name: &str) -> Option<usize> {
        let name = name.to_lowercase();
        self.columns.iter().position(|column| column.name.to_lowercase() == name)
    }
}

impl Column {
    fn new(declared: Declared, charset: Charset) -> Result<Self, Error> {
        let Declared { shape, nullable, collation, .. } = declared;
        let (kind, mut column_type, length, decimals) =
            describe(&declared, charset).ok_or(Error::Malformed)?;
        let number = matches!(
            shape,
            Shape::Integer { .. } | Shape::Float | Shape::Double | Shape::Decimal { .. }
        );
        let unsigned = number && declared.unsigned;
        if unsigned {
            column_type.push_str(" unsigned");
        }
        let mut flags = match shape {
            _ if number => flag::NUMBER,
            Shape::Year => flag::NUMBER | flag::UNSIGNED,
            Shape::Bit { .. } => flag::UNSIGNED,
            Shape::Enum => flag::ENUM,
            Shape::Set => flag::SET,
            Shape::Blob { .. } | Shape::Json | Shape::Geometry(_) | Shape::Vector { .. } => {
                flag::BLOB
            }
            _ => 0,
        };
        let binary = collation == BINARY_COLLATION && flags & (flag::NUMBER | flag::UNSIGNED) == 0;
        for (set, bit) in
            [(!nullable, flag::NOT_NULL), (unsigned, flag::UNSIGNED), (binary, flag::BINARY)]
        {
            flags |= if set { bit } else { 0 };
        }
        let Declared { name, labels, invisible, .. } = declared;
        Ok(Self {
            name,
            kind,
            column_type,
            collation,
            charset,
            flags,
            length,
            decimals: decimals.into(),
            labels,
            invisible,
            shape,
        })
    }

    pub fn is_unsigned(&self) -> bool {
        self.flags & flag::UNSIGNED != 0
    }
}

/// The type, its text, its length and its decimals; `None` for sizes that MySQL does not have.
fn describe(column: &Declared, charset: Charset) -> Option<(Type, String, u32, u8)> {
    const FLOATING: u8 = 31;
    let string = |text, binary| if charset.is_binary() { binary } else { text };
    let sized = |(kind, name): (Type, &str), bytes: u16| {
        (kind, format!("{name}({})", bytes / u16::from(charset.max_bytes())), bytes.into(), 0)
    };
    let temporal = |kind, name: &str, length: u32, digits: u8| match digits {
        0 => Some((kind, name.to_owned(), length, 0)),
        1..=6 => Some((kind, format!("{name}({digits})"), length + 1 + u32::from(digits), digits)),
        _ => None,
    };
    let label_lengths = column.labels.iter().map(|label| match charset.is_binary() {
        true => label.len(),
        false => String::from_utf8_lossy(label).chars().count(),
    });
    let in_bytes = |characters: usize| u32::try_from(characters * usize::from(charset.max_bytes()));
    Some(match column.shape {
        Shape::Integer { bytes } => {
            let (name, signed, unsigned) = match bytes {
                1 => ("tinyint", (Type::Int8, 4), (Type::Uint8, 3)),
                2 => ("smallint", (Type::Int16, 6), (Type::Uint16, 5)),
                3 => ("mediumint", (Type::Int24, 9), (Type::Uint24, 8)),
                4 => ("int", (Type::Int32, 11), (Type::Uint32, 10)),
                _ => ("bigint", (Type::Int64, 20), (Type::Uint64, 20)),
            };
            let (kind, length) = if column.unsigned { unsigned } else { signed };
            (kind, name.into(), length, 0)
        }
        Shape::Float => (Type::Float32, "float".into(), 12, FLOATING),
        Shape::Double => (Type::Float64, "double".into(), 22, FLOATING),
        Shape::Decimal { precision: precision @ 1..=65, scale } if scale <= precision => {
            let length = precision + u8::from(scale > 0) + u8::from(!column.unsigned);
            (Type::Decimal, format!("decimal({precision},{scale})"), length.into(), scale)
        }
        Shape::Bit { bits: bits @ 1..=64 } => (Type::Bit, format!("bit({bits})"), bits.into(), 0),
        Shape::Year => (Type::Year, "year".into(), 4, 0),
        Shape::Date => (Type::Date, "date".into(), 10, 0),
        Shape::Time { digits } => temporal(Type::Time, "time", 10, digits)?,
        Shape::Datetime { digits } => temporal(Type::Datetime, "datetime", 19, digits)?,
        Shape::Timestamp { digits } => temporal(Type::Timestamp, "timestamp", 19, digits)?,
        Shape::Char { bytes } => {
            sized(string((Type::Char, "char"), (Type::Binary, "binary")), bytes)
        }
        Shape::VarChar { bytes } => {
            sized(string((Type::VarChar, "varchar"), (Type::VarBinary, "varbinary")), bytes)
        }
        Shape::Blob { length_bytes } => {
            let size =
                ["tiny", "", "medium", "long"].get(usize::from(length_bytes.checked_sub(1)?))?;
            let (kind, name) = string((Type::Text, "text"), (Type::Blob, "blob"));
            (kind, format!("{size}{name}"), u32::MAX >> (32 - 8 * length_bytes), 0)
        }
        Shape::Enum => {
            let length = in_bytes(label_lengths.max()?).ok()?;
            (Type::Enum, format!("enum({})", label_list(&column.labels)), length, 0)
        }
        Shape::Set if column.labels.len() <= 64 => {
            let with_commas = label_lengths.map(|length| length + 1).sum::<usize>();
            let length = in_bytes(with_commas.checked_sub(1)?).ok()?;
            (Type::Set, format!("set({})", label_list(&column.labels)), length, 0)
        }
        Shape::Json => (Type::Json, "json".into(), u32::MAX, 0),
        Shape::Geometry(name) => (Type::Geometry, name.into(), u32::MAX, 0),
        Shape::Vector { dimensions } => {
            (Type::Vector, format!("vector({dimensions})"), u32::from(dimensions) * 4, FLOATING)
        }
        Shape::Decimal { .. } | Shape::Bit { .. } | Shape::Set => return None,
    })
}

/// Labels as `information_schema` writes them.
fn label_list(labels: &[Vec<u8>]) -> String {
    let quoted = labels.iter().map(|label| match str::from_utf8(label) {
        Ok(text) => crate::sql::quote::text(text)
            .replace('\0', "\\0")
            .replace('\n', "\\n")
            .replace('\r', "\\r"),
        Err(_) => format!("x'{}'", hex::encode(label)),
    });
    quoted.collect::<Vec<_>>().join(",")
}
