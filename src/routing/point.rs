//! A read of plain columns by a whole unique key, and the one statement that does the work of many such.
//!
//! That statement also gives back each row's key. A read gets the row whose key has the very bytes that
//! it asked for, which is equal under any collation; the gate never compares texts in any other way.

use std::io::Write;

use smallvec::SmallVec;

use super::key::{Charsets, stored_as};
use super::schema::{Column, ColumnType, Schema, Table};
use crate::sql::expr::{self, Constant};
use crate::sql::item::Item;
use crate::sql::outline::Outline;
use crate::sql::quote;
use crate::sql::text::{Span, Text};
use crate::sql::value::{self, Encoding, Value};
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::field;
use crate::wire::statement::{Param, ParamType};

const MAX_PARTS: usize = 8;
const MAX_VALUE_BYTES: usize = 1024;

#[derive(Debug, Clone)]
pub struct PointRead {
    /// The statement for many keys, before and after the condition on those.
    head: Vec<u8>,
    tail: Vec<u8>,
    parts: Vec<Part>,
    limit: Option<Constant>,
}

/// An equality between a column and a constant.
#[derive(Debug, Clone)]
struct Part {
    /// The column as the statement names it.
    sql: Vec<u8>,
    kind: ColumnType,
    constant: Constant,
}

/// What a column must hold.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stored {
    /// With its 64 bits as a parameter has them.
    Integer(i128, [u8; 8]),
    Bytes(Vec<u8>),
}

/// A value for each part.
pub type Key = SmallVec<[Stored; 1]>;

impl Stored {
    fn integer(number: i128) -> Self {
        Self::Integer(number, (number as u64).to_le_bytes())
    }
}

fn plain_column<'t>(text: &Text<'_>, span: Span, table: &'t Table) -> Option<&'t Column> {
    table.column(&expr::column(text, span)?.name)
}

/// `column = constant`, either way round, or `column IN (constant)`.
fn equality<'t>(text: &Text<'_>, term: Span, table: &'t Table) -> Option<(&'t Column, Part)> {
    let sign = text.outermost(term.clone()).find(|&at| text.is_any(at, &["=", "IN"]))?;
    let (mut name, mut constant) = (term.start..sign, sign + 1..term.end);
    if text.is(sign, "IN") {
        text.inside(sign + 1)?;
    } else if expr::constant(text, name.clone()).is_some() {
        std::mem::swap(&mut name, &mut constant);
    }
    let column = plain_column(text, name.clone(), table)?;
    let constant = expr::constant(text, constant)
        .filter(|own| !matches!(own, Constant::Variable(_) | Constant::LastInsertId))?;
    use ColumnType::{Binary, Date, Integer, Text};
    matches!(column.kind, Integer { .. } | Text { .. } | Binary { .. } | Date).then(|| {
        (column, Part { sql: text.source(name).into(), kind: column.kind.clone(), constant })
    })
}

fn is_null_test(text: &Text<'_>, term: Span, table: &Table) -> bool {
    [&["IS", "NULL"][..], &["IS", "NOT", "NULL"]].into_iter().any(|words| {
        let start = term.end.saturating_sub(words.len()).max(term.start);
        text.are(start, words) && plain_column(text, term.start..start, table).is_some()
    })
}

impl PointRead {
    /// `None` for any other statement. Its one table must be of this schema.
    pub fn of(text: &Text<'_>, outline: &Outline, schema: &Schema) -> Option<Self> {
        let ([block], [used]) = (outline.blocks.as_slice(), outline.tables.as_slice()) else {
            return None;
        };
        let (_, table) = schema.named_table(&used.name.as_ref()?.name)?;
        let (from, filter) = (block.from.clone()?, block.filter.clone()?);
        let order = block.order.clone().unwrap_or(filter.end..filter.end);
        let limit = block.limit.clone().unwrap_or(order.end..order.end);
        let (_, after_name) = text.object(from.start + 1)?;
        let after_alias = text.past(after_name, &["AS"]) + usize::from(used.has_alias);
        // The clauses must follow each other with nothing between or after them.
        let starts =
            [block.list.start, from.start, from.end, filter.start, order.start, limit.start];
        let is_bare = starts == [1, block.list.end, after_alias, from.end, filter.end, order.end]
            && limit.end == text.len()
            && text.is(0, "SELECT")
            && text.hints_before(1).is_empty()
            && text.tokens.iter().all(|token| !token.versioned)
            && (0..filter.start).all(|at| text.is_name(at) || text.is_any(at, &[",", ".", "*"]));
        let is_plain = |item: &Item| {
            item.is_star(text) || plain_column(text, item.value.clone(), table).is_some()
        };
        let is_plain_order = |term: Span| {
            let end = term.end - usize::from(text.follows(term.end, &["ASC", "DESC"]));
            plain_column(text, term.start..end, table).is_some()
        };
        if !(is_bare
            && Item::list(text, block.list.clone()).iter().all(is_plain)
            && (order.is_empty()
                || text.list(order.start + 2..order.end).into_iter().all(is_plain_order)))
        {
            return None;
        }
        let limit = match limit.is_empty() {
            true => None,
            false => Some(
                expr::constant(text, limit.start + 1..limit.end).filter(|_| limit.len() == 2)?,
            ),
        };

        let condition = text.unbracketed(filter.start + 1..filter.end);
        let (_, terms) = expr::operands(text, condition).filter(|(ors, _)| ors.len() == 1)?;
        let (mut parts, mut columns, mut tail) = (Vec::new(), Vec::new(), b")".to_vec());
        for term in terms.into_iter().map(|term| text.unbracketed(term)) {
            if is_null_test(text, term.clone(), table) {
                tail.extend([b" AND ", text.source(term)].concat());
            } else {
                let (column, part) = equality(text, term, table)?;
                columns.push(column.name.as_str());
                parts.push(part);
            }
        }
        let (index, _) = table.unique_keys.iter().find(|(_, key)| {
            key.iter().all(|part| part.prefix.is_none() && columns.contains(&part.column.as_str()))
        })?;
        tail.extend([b" ", text.source(order)].concat());

        let mut head = text.source(0..from.start).to_vec();
        for (number, Part { sql, kind, .. }) in parts.iter().enumerate() {
            let is_integer = matches!(kind, ColumnType::Integer { .. });
            let (before, after) = if is_integer { ("", "") } else { ("CAST(", " AS BINARY)") };
            let alias = format!("{after} AS _shardgate_{number}");
            head.extend([b",", before.as_bytes(), sql, alias.as_bytes()].concat());
        }
        // MySQL could otherwise scan a small table, or a large one whose index has been dropped.
        let index = quote::encoded(text, index).ok()?;
        head.extend([b" ", text.source(from), b" FORCE INDEX (", &index, b") WHERE ("].concat());
        (parts.len() <= MAX_PARTS).then_some(Self { head, tail, parts, limit })
    }

    /// What a read with these values asks for. `None` unless MySQL is sure to compare each value as
    /// it stands, and to warn of none.
    pub fn key<'v>(
        &self,
        value: impl Fn(Constant) -> Value<'v>,
        charsets: Charsets<'_>,
    ) -> Option<Key> {
        let gives_a_row = |limit| matches!(value(limit), Value::Integer(1..=0x7fff_ffff));
        let stored = |part: &Part| part.stored(value(part.constant), charsets);
        self.limit.is_none_or(gives_a_row).then(|| self.parts.iter().map(stored).collect())?
    }

    /// Whether a key that no row has given back is sure to have no row. A text could be equal to
    /// one that is spelled otherwise.
    pub fn knows_misses(&self) -> bool {
        self.parts.iter().all(|part| matches!(part.kind, ColumnType::Integer { .. }))
    }

    /// The statement for these keys. If it `binds` them, [`Self::params`] go with it.
    pub fn statement(&self, keys: &[&Key], binds: bool) -> Vec<u8> {
        let mut sql = Vec::with_capacity(self.head.len() + self.tail.len() + 32 + 16 * keys.len());
        let put = |sql: &mut Vec<u8>, part: &Part, stored: &Stored| match stored {
            _ if binds => sql.push(b'?'),
            Stored::Integer(number, _) => sql.extend(itoa::Buffer::new().format(*number).bytes()),
            Stored::Bytes(bytes) => {
                let is_binary = matches!(part.kind, ColumnType::Binary { .. });
                sql.extend(
                    quote::bytes(if is_binary { "binary" } else { "utf8mb4" }, bytes).bytes(),
                );
            }
        };
        sql.extend(&self.head);
        for (number, key) in keys.iter().enumerate() {
            if let [only] = self.parts.as_slice() {
                match number {
                    0 => sql.extend(only.sql.iter().chain(b" IN (")),
                    _ => sql.push(b','),
                }
                put(&mut sql, only, &key[0]);
                sql.extend((number + 1 == keys.len()).then_some(b')'));
                continue;
            }
            for (at, (part, stored)) in self.parts.iter().zip(*key).enumerate() {
                let joint = if at > 0 {
                    " AND "
                } else if number > 0 {
                    " OR "
                } else {
                    ""
                };
                sql.extend(joint.as_bytes().iter().chain(&part.sql).chain(b"="));
                put(&mut sql, part, stored);
            }
        }
        sql.extend(&self.tail);
        // It overrules `sql_select_limit`, and leaves room for a row too many to show.
        write!(sql, " LIMIT {}", keys.len() + 1).unwrap_or(());
        sql
    }

    pub fn params<'k>(&self, keys: &[&'k Key]) -> Vec<Param<'k>> {
        let param = |(part, stored): (&Part, &'k Stored)| {
            let kind = match part.kind {
                ColumnType::Integer { .. } => field::LONGLONG,
                ColumnType::Binary { .. } => field::BLOB,
                _ => field::VAR_STRING,
            };
            let unsigned = matches!(part.kind, ColumnType::Integer { min: 0, .. });
            let bytes = match stored {
                Stored::Integer(_, bits) => bits.as_slice(),
                Stored::Bytes(bytes) => bytes,
            };
            Param { of: ParamType { kind, unsigned }, bytes: Some(bytes) }
        };
        keys.iter().flat_map(|key| self.parts.iter().zip(*key)).map(param).collect()
    }

    /// How many of the statement's columns are the client's.
    pub fn visible(&self, format: &RowFormat) -> Option<usize> {
        let visible = format.columns.len().checked_sub(self.parts.len())?;
        let is_as_planned = |(part, column): (&Part, &crate::wire::rows::Column)| {
            use field::{INT24, LONG, LONGLONG, SHORT, TINY};
            !matches!(part.kind, ColumnType::Integer { .. })
                || matches!(column.kind, TINY | SHORT | INT24 | LONG | LONGLONG)
        };
        self.parts.iter().zip(&format.columns[visible..]).all(is_as_planned).then_some(visible)
    }

    /// The key that a row of the statement gives back.
    pub fn key_of(&self, format: &RowFormat, visible: usize, row: &Cells) -> Option<Key> {
        let stored = |(at, part): (usize, &Part)| {
            let (bytes, column) = (row.get(at)?, format.columns.get(at)?);
            let of = ParamType { kind: field::LONGLONG, unsigned: column.is_unsigned() };
            match part.kind {
                ColumnType::Integer { .. } if format.binary => {
                    Param { of, bytes: Some(bytes) }.integer().map(Stored::integer)
                }
                ColumnType::Integer { .. } => value::integer(bytes).map(Stored::integer),
                _ => Some(Stored::Bytes(bytes.into())),
            }
        };
        (visible..).zip(&self.parts).map(stored).collect()
    }
}

impl Part {
    fn stored(&self, value: Value<'_>, charsets: Charsets<'_>) -> Option<Stored> {
        let is_bound = matches!(self.constant, Constant::Placeholder(_));
        let bytes = match (&self.kind, &value) {
            (ColumnType::Integer { min, max }, Value::Integer(number)) => {
                return (*min..=*max).contains(number).then(|| Stored::integer(*number));
            }
            (ColumnType::Integer { .. }, Value::Text(_, Encoding::Connection)) => {
                let number = value::integer(&stored_as(&self.kind, &value, charsets)?)?;
                return (number.abs() < 1 << 53).then(|| Stored::integer(number));
            }
            (ColumnType::Date, Value::Date(date)) => sure_date(date.as_bytes())?,
            (ColumnType::Date, Value::Text(date, Encoding::Connection)) => sure_date(date)?,
            // A literal that is no text in its character set may earn a warning.
            (ColumnType::Binary { .. }, Value::Text(bytes, encoding))
                if !(is_bound || bytes.is_ascii() || *encoding == Encoding::Charset("binary")) =>
            {
                return None;
            }
            (ColumnType::Binary { .. }, _) | (_, Value::Text(_, Encoding::Connection)) => {
                stored_as(&self.kind, &value, charsets)?
            }
            _ => return None,
        };
        (bytes.len() <= MAX_VALUE_BYTES).then_some(Stored::Bytes(bytes))
    }
}

/// A date as MySQL prints it, if it is valid in any year and under any `sql_mode`.
fn sure_date(text: &[u8]) -> Option<Vec<u8>> {
    const DAYS: [i128; 12] = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    let [_, _, _, _, b'-', _, _, b'-', _, _] = text else { return None };
    let [year, month, day] = [0..4, 5..7, 8..10].map(|span| value::integer(&text[span]));
    let days = DAYS.get(usize::try_from(month? - 1).ok()?)?;
    (year? >= 1000 && (1..=*days).contains(&day?)).then(|| text.into())
}
