//! Column types, their edge values, and what a statement may do with each while it keeps one right
//! answer.

use crate::dice::Dice;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Integer,
    Decimal,
    Float,
    Bit,
    Year,
    Date,
    Datetime,
    Timestamp,
    Time,
    Text,
    Bytes,
    Enum,
    Set,
    Json,
    Geometry,
}

/// What a type is fit for. Each use includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Store,
    Sort,
    Compare,
    Index,
}

#[derive(Debug, Clone)]
pub struct Type {
    pub sql: String,
    pub family: Family,
    pub fit_for: Use,
    /// Literals that the type holds under every sql_mode and time zone, without a warning.
    pub values: Vec<String>,
    /// Literals that some mode refuses, cuts or rounds.
    pub odd: Vec<String>,
    /// Whether two stored values can be equal and yet look different.
    pub has_spellings: bool,
}

/// The troublesome values that an episode's tables may hold. Each rules out some statements.
#[derive(Debug, Clone, Copy)]
pub struct Oddities {
    /// Texts that are equal and look different.
    pub spellings: bool,
    /// Zero, partial and impossible dates. Under a mode that forbids them, MySQL zeroes or refuses
    /// them only if its plan copies them to a temporary table, so the episode has no such mode.
    pub bad_dates: bool,
}

/// Each collation, with letters from the far end of its character set.
const COLLATIONS: &[(&str, &str)] = &[
    ("utf8mb4_0900_ai_ci", "'é'|'😀'|'中'"),
    ("utf8mb4_0900_as_cs", "'é'|'😀'|'𠀋'"),
    ("utf8mb4_0900_bin", "'é'|'😀'"),
    ("utf8mb4_general_ci", "'é'|'😀'"),
    ("utf8mb4_unicode_ci", "'ß'|'😀'"),
    ("utf8mb4_bin", "'é'|'😀'"),
    ("utf8mb3_general_ci", "'é'|'中'"),
    ("utf8mb3_bin", "'é'|'中'"),
    ("latin1_swedish_ci", "'é'|'€'"),
    ("latin1_german2_ci", "'ö'|'ß'"),
    ("latin2_general_ci", "'ł'|'č'"),
    ("cp1251_general_ci", "'ж'|'я'"),
    ("ascii_general_ci", "'~'"),
    ("ucs2_general_ci", "'é'|'中'"),
    ("utf16_general_ci", "'é'|'😀'"),
    ("utf16le_bin", "'é'|'😀'"),
    ("utf32_unicode_ci", "'é'|'😀'"),
    ("gbk_chinese_ci", "'中'|'乗'"),
    ("gb18030_chinese_ci", "'中'|'😀'"),
    ("big5_chinese_ci", "'中'|'功'"),
    ("sjis_japanese_ci", "'表'|'ソ'"),
    ("ujis_japanese_ci", "'表'|'あ'"),
    ("euckr_korean_ci", "'한'"),
];
const INTEGERS: &[(&str, &str, &str)] = &[
    ("tinyint", "-128|127|-1", "128"),
    ("tinyint unsigned", "255", "-1"),
    ("smallint", "-32768|32767", "32768"),
    ("smallint(4) zerofill", "65535", "-1"),
    ("mediumint", "-8388608|8388607", "8388608"),
    ("int", "-2147483648|2147483647|-1", "2147483648"),
    ("int unsigned", "4294967295", "-1"),
    ("bigint", "-9223372036854775808|9223372036854775807|9007199254740993", "1e19"),
    ("bigint unsigned", "18446744073709551615|9223372036854775808", "-1"),
];
const DAYS: &str = "'2024-02-29'|'2023-12-31'|'2024-01-01'|'1999-09-09'|'2024-03-10'|'1969-12-31'|\
    '1000-01-01'|'9999-12-31'|'2001-01-01'";
const BAD_DATES: &str = "|'0000-00-00'|'1984-00-00'|'2024-05-00'|'2023-02-31'";
const MOMENTS: &str = "'2024-02-29 00:00:00'|'2024-02-29 23:59:59'|'2023-12-31 20:00:00'|\
    '2024-01-01 03:00:00'|'2024-01-01 12:00:00'|'2001-01-01 01:01:01'|'1970-01-02 00:00:01'|\
    '2038-01-18 03:14:07'";

impl Type {
    /// `|` separates the literals.
    pub fn new(sql: &str, family: Family, fit_for: Use, values: &str, odd: &str) -> Self {
        let list = |text: &str| text.split('|').map(String::from).collect();
        Self {
            sql: sql.into(),
            family,
            fit_for,
            values: list(values),
            odd: list(odd),
            has_spellings: false,
        }
    }

    /// Integers that stay so small that no arithmetic overflows.
    pub fn small() -> Self {
        Self::new("int", Family::Integer, Use::Index, "0|1|2|3|4|5|6", "2.5|'4x'|''")
    }

    /// A type that can be a shard key.
    pub fn key(dice: &Dice, oddities: Oddities) -> Self {
        match dice.below(12) {
            0..5 => integer(dice),
            5..8 => short_text(dice, oddities.spellings),
            8 | 9 => temporal(dice, oddities),
            10 => bytes(dice),
            _ => decimal(dice),
        }
    }

    pub fn any(dice: &Dice, oddities: Oddities) -> Self {
        match dice.below(20) {
            0 | 1 => integer(dice),
            2..5 => short_text(dice, oddities.spellings),
            5 => {
                text(dice, dice.one_of("tinytext|text|longtext"), Use::Compare, oddities.spellings)
            }
            6..11 => temporal(dice, oddities),
            11 => bytes(dice),
            12 => decimal(dice),
            13..16 => labels(dice),
            _ => rare(dice),
        }
    }

    /// The text that fills MySQL's 65,535 bytes of a row beside two INTs.
    pub fn widest(dice: &Dice) -> Self {
        let (length, charset) = *dice.pick(&[(16381, "utf8mb4"), (65524, "latin1")]);
        let sql = format!("varchar({length}) charset {charset}");
        let odd = format!("repeat('é', {length})|repeat('x', {length} + 1)");
        Self::new(&sql, Family::Text, Use::Store, "'a'|'b'|''", &odd)
    }

    pub fn has_date(&self) -> bool {
        matches!(self.family, Family::Date | Family::Datetime | Family::Timestamp)
    }

    pub fn is_exact_number(&self) -> bool {
        matches!(self.family, Family::Integer | Family::Decimal) && self.fit_for == Use::Index
    }

    /// An expression that shows all that a column of this type stores, in any time zone.
    pub fn lossless(&self, column: &str) -> String {
        match self.family {
            Family::Text if self.fit_for == Use::Store => format!("sha2({column}, 256)"),
            Family::Text | Family::Bytes | Family::Geometry => format!("hex({column})"),
            Family::Enum | Family::Set | Family::Bit => format!("cast({column} + 0 as unsigned)"),
            Family::Float => format!("cast({column} as double)"),
            Family::Timestamp => format!("unix_timestamp({column})"),
            _ => column.into(),
        }
    }
}

fn integer(dice: &Dice) -> Type {
    let (sql, ends, beyond) = dice.pick(INTEGERS);
    let values = format!("0|1|2|3|4|5|6|7|8|11|{ends}");
    Type::new(sql, Family::Integer, Use::Index, &values, &format!("{beyond}|'7x'|2.5|'9'"))
}

fn decimal(dice: &Dice) -> Type {
    let (sql, values) = dice.pick(&[
        ("decimal(9,2)", "0.00|1.10|-2.25|3.00|19.99|0.01|9999999.99|-9999999.99"),
        ("decimal(30,10)", "0|1.1|-2.25|3|0.0000000001|7|99999999999999999999.9999999999"),
        ("decimal(20,0)", "0|1|2|3|-4|18446744073709551616|-99999999999999999999"),
    ]);
    Type::new(sql, Family::Decimal, Use::Index, values, "1.005|1e30|'x'|0.00000000005")
}

fn short_text(dice: &Dice, spellings: bool) -> Type {
    let mut made = text(dice, dice.one_of("char(5)|varchar(6)|varchar(6)"), Use::Index, spellings);
    // Under PAD_CHAR_TO_FULL_LENGTH, an index and a scan disagree on what equals a NO PAD CHAR.
    if made.sql.starts_with("char") && made.sql.contains("0900") {
        made.fit_for = Use::Sort;
    }
    made
}

fn text(dice: &Dice, shape: &str, fit_for: Use, spellings: bool) -> Type {
    let (collation, letters) = if dice.chance(25) { &COLLATIONS[0] } else { dice.pick(COLLATIONS) };
    let twins = if spellings { "|'A'|'B'|'e'|'ss'" } else { "" };
    let values = format!("'a'|'b'|'ab'|'zz'|''|'10'|'9'|'q''r'|{letters}{twins}");
    let odd = if spellings {
        "'a '|'b       '|'too long a text'|'😀'|'a\\tb'"
    } else {
        "'too long'|12"
    };
    let sql = format!("{shape} collate {collation}");
    Type { has_spellings: spellings, ..Type::new(&sql, Family::Text, fit_for, &values, odd) }
}

fn bytes(dice: &Dice) -> Type {
    let (sql, values) = dice.pick(&[
        ("binary(2)", "x'0000'|x'6100'|x'6120'|x'ffff'|x'5c27'|x'c328'|x'4100'|x'0001'"),
        ("varbinary(4)", "x''|x'00'|x'61'|x'6100'|x'6120'|x'ff'|x'5c27'|x'f09f9880'|x'41'"),
    ]);
    Type::new(sql, Family::Bytes, Use::Index, values, "'b'|x'0102030405'|7")
}

fn temporal(dice: &Dice, oddities: Oddities) -> Type {
    let digits = dice.one_of("||(3)|(6)");
    let make = |name: &str, family, values: &str, odd: &str| {
        Type::new(&format!("{name}{digits}"), family, Use::Index, values, odd)
    };
    let bad = |values| if oddities.bad_dates { values } else { "" };
    match dice.below(10) {
        0..3 => {
            let odd = format!("'2024-01-01 10:00:00'|20240229{}", bad(BAD_DATES));
            Type::new("date", Family::Date, Use::Index, DAYS, &odd)
        }
        3..6 => {
            let values = format!("{MOMENTS}|'9999-12-31 23:59:59'|'1000-01-01 00:00:00'");
            let odd = "'2023-12-31 23:59:59.9999995'|'2024-01-01 12:00:00.123456'|\
                '2024-01-01 12:00:00+05:30'";
            make("datetime", Family::Datetime, &values, &format!("{odd}{}", bad(BAD_DATES)))
        }
        6..9 => {
            let ends = bad("|0|'1970-01-01 00:00:01'|'2038-01-19 03:14:07'");
            let odd = format!("'2024-01-01 12:00:00.654321'|'2024-01-01 12:00:00-03:00'{ends}");
            make("timestamp", Family::Timestamp, MOMENTS, &odd)
        }
        _ => {
            let values = "'-838:59:59'|'838:59:59'|'-00:00:01'|'00:00:00'|'09:30:00'|'24:00:00'";
            make("time", Family::Time, values, "'839:00:00'|'-00:00:00.5'|'10:00:00.9999995'")
        }
    }
}

fn labels(dice: &Dice) -> Type {
    let (name, family, labels, odd) = dice.pick(&[
        ("enum", Family::Enum, "'small'|'medium'|'large'", "'unlisted'|0|2|''"),
        ("enum", Family::Enum, "'plain'|'🚀'|'é'", "'unlisted'|0|2"),
        ("enum", Family::Enum, "'3'|'1'|'it''s'|'a,b'", "'unlisted'|1|'2'"),
        ("set", Family::Set, "'red'|'green'|'blue'", "'blue,red'|'pink'|7|''"),
        ("set", Family::Set, "'x'|'🌍'", "'x,🌍'|'y'|3|''"),
    ]);
    let charset =
        if labels.is_ascii() { dice.one_of("| charset latin1| charset utf8mb3") } else { "" };
    let sql = format!("{name}({}){charset}", labels.replace('|', ","));
    Type::new(&sql, *family, Use::Compare, labels, odd)
}

fn rare(dice: &Dice) -> Type {
    let documents =
        r#"'{"k": 1}'|'{"k": "é😀"}'|'[1, 2.5, null]'|'null'|'"x"'|'18446744073709551615'|'1e100'"#;
    let (sql, family, fit_for, values, odd) = *dice.pick(&[
        ("float", Family::Float, Use::Compare, "0|0.1|-2.5|16777216|1.2345678|3e38|1e-38", "1e39"),
        ("float(7,3)", Family::Float, Use::Sort, "0|0.1|-2.5|9999.999", "1e5|0.0005"),
        (
            "double",
            Family::Float,
            Use::Compare,
            "0|0.1e0|-2.5|1e308|5e-324|0.30000000000000004e0",
            "'x'",
        ),
        (
            "decimal(65,30)",
            Family::Decimal,
            Use::Compare,
            "0|-1.5|0.000000000000000000000000000001",
            "1e40|-1e40",
        ),
        ("bit(1)", Family::Bit, Use::Compare, "0|1", "2|b'1'"),
        (
            "bit(64)",
            Family::Bit,
            Use::Compare,
            "0|1|49|256|9223372036854775807",
            "18446744073709551615|'a'",
        ),
        ("year", Family::Year, Use::Compare, "0|1901|2000|2024|2155", "1900|69|'0'"),
        ("blob", Family::Bytes, Use::Compare, "x''|x'00'|x'ff5c27'|x'61'", "repeat(x'00ff', 200)"),
        ("json", Family::Json, Use::Store, documents, "'{'|json_object('k', true)"),
        (
            "geometry",
            Family::Geometry,
            Use::Store,
            "point(1, 2)|st_geomfromtext('point(3 4)', 4326)",
            "linestring(point(0, 0), point(0.1, 1))",
        ),
    ]);
    Type::new(sql, family, fit_for, values, odd)
}
