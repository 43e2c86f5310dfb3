//! Which column of a migration's old table becomes which of its new one, and whether a value is still
//! the same there. Pure.
//!
//! MySQL converts each value when it is written. Both sides are then brought to one spelling, so any
//! difference that is left is a value that was cut, rounded or replaced.

use std::borrow::Cow;
use std::hash::Hasher;

use bigdecimal::BigDecimal;
use smallvec::SmallVec;
use twox_hash::XxHash64;

use crate::binlog::{Column, Definition, Row, Type, flag};
use crate::topology::table_work::Side;

/// What a value is compared as.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Bytes,
    /// Bytes that the new column fills up with zeros.
    Padded,
    Text,
    Number,
    Time,
    Json,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Family {
    Exact,
    Approximate,
    Bit,
    Date,
    Time,
    Json,
    Label,
    String,
}

fn family(column: &Column) -> Family {
    use Type::*;
    match column.kind {
        Float32 | Float64 => Family::Approximate,
        Bit => Family::Bit,
        Date | Datetime | Timestamp => Family::Date,
        Time => Family::Time,
        Json => Family::Json,
        Enum | Set => Family::Label,
        Text | Blob | VarChar | VarBinary | Char | Binary | Geometry | Vector => Family::String,
        _ => Family::Exact,
    }
}

/// `None` where a value that is written as a literal would come out otherwise than by ALTER TABLE.
fn form(old: &Column, new: &Column) -> Option<Form> {
    use Family::*;
    Some(match (family(old), family(new)) {
        (Exact | Approximate | Bit, Exact | Approximate | Bit)
        | (Exact, String)
        | (String, Exact | Approximate) => Form::Number,
        (Date, Date | String) | (Time, Time | String) | (String, Date | Time) => Form::Time,
        (Json | String, Json) | (Json, String) => Form::Json,
        (Label | String, Label | String) if new.kind == Type::Binary => Form::Padded,
        (Label | String, Label | String) if old.charset.is_binary() || new.charset.is_binary() => {
            Form::Bytes
        }
        (Label | String, Label | String) => Form::Text,
        _ => return None,
    })
}

fn number(column: &Column, cell: &[u8], beside: &Column) -> Option<BigDecimal> {
    let text = column.charset.to_utf8(cell);
    match (column.kind, beside.kind) {
        (Type::Bit, _) => {
            Some(cell.iter().fold(0_u64, |sum, byte| sum << 8 | u64::from(*byte)).into())
        }
        // A FLOAT is the DOUBLE that it widens to.
        (Type::Float32, Type::Float64) => {
            format!("{:e}", f64::from(text.parse::<f32>().ok()?)).parse().ok()
        }
        _ if text.len() > 400 => None,
        _ => text.trim().parse().ok(),
    }
}

/// Whether each of its values has one spelling, and the same in any other such column.
fn is_plain_integer(column: &Column) -> bool {
    column.column_type.split([' ', '(']).next().is_some_and(|name| name.ends_with("int"))
        && family(column) == Family::Exact
        && !column.column_type.contains("zerofill")
}

fn time(text: &str) -> &str {
    let whole =
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text };
    whole.trim_end_matches(" 00:00:00")
}

impl Form {
    /// `beside` is the column of the other side.
    fn spell<'a>(self, column: &Column, cell: &'a [u8], beside: &Column) -> Cow<'a, [u8]> {
        let text = || column.charset.to_utf8(cell);
        let spelled = match self {
            Self::Bytes => None,
            Self::Padded => {
                return cell[..cell.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]
                    .into();
            }
            Self::Text => Some(text().into_owned()),
            Self::Number if is_plain_integer(column) && is_plain_integer(beside) => None,
            Self::Number => {
                number(column, cell, beside).map(|own| own.normalized().to_scientific_notation())
            }
            Self::Time => Some(time(&text()).into()),
            Self::Json => {
                serde_json::from_str::<serde_json::Value>(&text()).ok().map(|own| own.to_string())
            }
        };
        spelled.map_or(cell.into(), |text| text.into_bytes().into())
    }
}

#[derive(Debug, Clone)]
pub struct Pair {
    /// Indexes into the columns of the two tables.
    pub from: usize,
    pub to: usize,
    pub old: Column,
    pub new: Column,
    /// `None` if the column stores its values as before.
    pub form: Option<Form>,
}

impl Pair {
    fn value<'a>(&self, side: Side, cells: &[Option<&'a [u8]>]) -> Option<Cow<'a, [u8]>> {
        let (at, column, beside) = match side {
            Side::Old => (self.from, &self.old, &self.new),
            Side::New => (self.to, &self.new, &self.old),
        };
        let cell = cells.get(at).copied().flatten()?;
        Some(self.form.unwrap_or(Form::Bytes).spell(column, cell, beside))
    }

    /// The column whose kind of literal finds an old value in the new column by its index.
    pub fn literal_column(&self) -> &Column {
        let becomes_text =
            (family(&self.old), family(&self.new)) == (Family::Exact, Family::String);
        if becomes_text && self.new.charset.to_utf8(b"1") == "1" { &self.new } else { &self.old }
    }
}

/// The columns that a flow writes. It leaves out those that MySQL works out by itself.
#[derive(Debug, Clone)]
pub struct ColumnMap(pub Vec<Pair>);

impl ColumnMap {
    /// For a table that is the same on both sides.
    pub fn identity(table: &Definition) -> Self {
        let stored = table.table.columns.iter().enumerate().filter(|(at, _)| !table.generated[*at]);
        Self(
            stored
                .map(|(at, own)| Pair {
                    from: at,
                    to: at,
                    old: own.clone(),
                    new: own.clone(),
                    form: None,
                })
                .collect(),
        )
    }

    /// `names` are pairs of an old and a new one.
    pub fn new(
        old: &Definition,
        new: &Definition,
        names: &[(String, String)],
    ) -> Result<Self, String> {
        let mut pairs = Vec::new();
        for (before, after) in names {
            let found = old.table.column(before).zip(new.table.column(after));
            let (from, to) = found.ok_or_else(|| format!("column `{before}` is gone"))?;
            if new.generated[to] {
                continue;
            }
            let (old, new) = (old.table.columns[from].clone(), new.table.columns[to].clone());
            let form = if (&old.column_type, old.charset) != (&new.column_type, new.charset) {
                Some(form(&old, &new).ok_or_else(|| {
                    format!(
                        "a copy would not turn `{before}` from {:.40} into {:.40} as MySQL does; use ddl_strategy = 'direct', or add a new column",
                        old.column_type, new.column_type
                    )
                })?)
            } else {
                (new.flags & !old.flags & flag::NOT_NULL != 0).then_some(Form::Bytes)
            };
            pairs.push(Pair { from, to, old, new, form });
        }
        Ok(Self(pairs))
    }

    pub fn converts(&self) -> bool {
        self.0.iter().any(|pair| pair.form.is_some())
    }

    /// Whether rows have the same key on both sides: the old table's, which the new one has in its own.
    pub fn keeps_key(&self, old: &Definition, new: &Definition) -> bool {
        let is_in_key = |pair: &&Pair| new.key.columns().any(|at| at == pair.to);
        let shared = Vec::from_iter(self.0.iter().filter(is_in_key).map(|pair| pair.from));
        !old.is_keyless()
            && shared.len() == new.key.parts.len()
            && old.key.columns().all(|at| shared.contains(&at))
    }

    fn hash_of<'a>(pairs: impl Iterator<Item = &'a Pair>, side: Side, row: &Row) -> u64 {
        let (cells, mut hasher) =
            (SmallVec::<[_; 32]>::from_iter(row.cells()), XxHash64::default());
        for value in pairs.map(|pair| pair.value(side, &cells)) {
            hasher.write_u32(value.as_ref().map_or(u32::MAX, |own| own.len() as u32));
            hasher.write(&value.unwrap_or_default());
        }
        hasher.finish()
    }

    /// The same on both sides for a row that has kept its values.
    pub fn hash(&self, side: Side, row: &Row) -> u64 {
        Self::hash_of(self.0.iter(), side, row)
    }

    /// The same for the columns of the old table's key alone.
    pub fn hash_key(&self, old: &Definition, side: Side, row: &Row) -> u64 {
        Self::hash_of(
            self.0.iter().filter(|pair| old.key.columns().any(|at| at == pair.from)),
            side,
            row,
        )
    }

    /// The new names of the columns in which two rows differ.
    pub fn differing(&self, old: &Row, new: &Row) -> Vec<String> {
        let [old, new] = [old, new].map(|row| Vec::from_iter(row.cells()));
        let differs = |pair: &&Pair| pair.value(Side::Old, &old) != pair.value(Side::New, &new);
        self.0.iter().filter(differs).map(|pair| pair.new.name.clone()).collect()
    }
}
