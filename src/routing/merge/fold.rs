//! A merge with the types of the shards' columns known: it orders rows, and makes one of several.

use std::collections::BTreeMap;

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, RoundingMode, Signed};

use super::order::{Position, Reading, SortColumn, Unmergeable, integer, parse};
use super::{At, Fold, Key, Merge, Shape, Weights};
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::codec::Malformed;
use crate::wire::error::{ServerError, unsupported};
use crate::wire::field;
use crate::wire::rows::Column;

/// At this scale MySQL may have kept more digits than it shows.
const MAX_SCALE: u8 = 30;
/// MySQL divides decimals in words of so many digits, and cuts off the rest before it rounds.
const WORD_DIGITS: u8 = 9;

pub struct Merger<'a> {
    shape: &'a Shape,
    pub layout: RowFormat,
    /// How many of the columns are the client's.
    pub visible: usize,
    keys: Vec<SortColumn>,
    resort: Vec<SortColumn>,
    /// For each fold that picks a value, what it picks by.
    picks: Vec<Option<SortColumn>>,
}

fn is_text(column: &Column) -> bool {
    const ENUM_OR_SET: u16 = 256 | 2048;
    matches!(column.kind, field::VARCHAR | field::TINY_BLOB..=field::STRING)
        && column.flags & ENUM_OR_SET == 0
}

impl<'a> Merger<'a> {
    /// `sample` is any row, if there is one. `paddings` are by collation.
    pub fn new(
        merge: &'a Merge,
        layout: RowFormat,
        sample: Option<&Cells>,
        paddings: &BTreeMap<String, Vec<u8>>,
    ) -> Result<Self, Unmergeable> {
        let shape = &merge.shape;
        let visible = layout.columns.len().checked_sub(shape.added).ok_or(Unmergeable)?;
        let mut merger = Self {
            shape,
            layout,
            visible,
            keys: Vec::new(),
            resort: Vec::new(),
            picks: Vec::new(),
        };
        let bind = |key: &Key| {
            let (at, reading) = match &key.weights {
                Weights::Given(padding) => (key.value, Reading::Bytes(padding.as_slice().into())),
                Weights::Beside(weights, collation) if is_text(merger.column(key.value)?) => {
                    let name = sample.map_or(Some(b"binary".as_slice()), |row| {
                        row.get(merger.index(*collation))
                    });
                    let name = String::from_utf8_lossy(name.ok_or(Unmergeable)?);
                    let padding = match name == "binary" || name.contains("_0900_") {
                        true => &[][..],
                        false => paddings.get(&*name).ok_or(Unmergeable)?,
                    };
                    (*weights, Reading::Bytes(padding.into()))
                }
                _ => (key.value, Reading::of(merger.column(key.value)?)?),
            };
            Ok(SortColumn { index: merger.index(at), reading, descending: key.descending })
        };
        let pick = |(at, fold): &(At, Fold)| match (fold, merger.column(*at)?) {
            (Fold::First(key), _) => bind(key).map(Some),
            (Fold::Count, Column { kind: field::LONGLONG, .. }) => Ok(None),
            // A sum of floating-point numbers depends on the order of its terms.
            (
                Fold::Sum | Fold::Average { .. },
                Column { kind: field::NEWDECIMAL, decimals: ..MAX_SCALE, .. },
            ) => Ok(None),
            _ => Err(Unmergeable),
        };
        let picks = shape.folds.iter().map(pick).collect::<Result<_, _>>()?;
        let keys = shape.keys.iter().map(bind).collect::<Result<_, _>>()?;
        let resort = shape.resort.iter().map(bind).collect::<Result<_, _>>()?;
        (merger.keys, merger.resort, merger.picks) = (keys, resort, picks);
        Ok(merger)
    }

    fn index(&self, at: At) -> usize {
        match at {
            At::Item(item) => item,
            At::Added(added) => self.visible + added,
        }
    }

    fn column(&self, at: At) -> Result<&Column, Unmergeable> {
        self.layout.columns.get(self.index(at)).ok_or(Unmergeable)
    }

    /// Whether rows at the same position become one.
    pub fn groups(&self) -> bool {
        self.shape.groups
    }

    /// Where a row stands in the order in which the shards send theirs.
    pub fn position(&self, row: &Cells) -> Result<Position, Malformed> {
        Position::of(&self.layout, &self.keys, row)
    }

    /// MySQL sorts long texts by their first bytes only, and a shard's groups then come apart.
    pub fn check_order(&self, earlier: &Position, later: &Position) -> Result<(), ServerError> {
        match self.groups() && later < earlier {
            true => Err(unsupported(
                "grouping across shards by texts that differ only after max_sort_length; raise it",
            )),
            false => Ok(()),
        }
    }

    /// Where a finished group stands in the result, if that has another order.
    pub fn final_position(&self, row: &Cells) -> Result<Option<Position>, Malformed> {
        (!self.resort.is_empty()).then(|| Position::of(&self.layout, &self.resort, row)).transpose()
    }

    fn number(&self, row: &Cells, at: At) -> Result<Option<BigDecimal>, Malformed> {
        let read = |bytes| match self.column(at) {
            Ok(Column { kind: field::LONGLONG, .. }) => {
                integer(&self.layout, self.index(at), bytes).map(BigDecimal::from)
            }
            _ => parse(bytes),
        };
        row.get(self.index(at)).map(read).transpose()
    }

    fn scale(&self, at: At) -> u8 {
        self.column(at).map_or(0, |column| column.decimals)
    }

    /// Adds another shard's row of the same group.
    pub fn absorb(&self, group: &mut Cells, row: &Cells) -> Result<(), Malformed> {
        for ((at, fold), pick) in self.shape.folds.iter().zip(&self.picks) {
            let index = self.index(*at);
            match (fold, pick) {
                (Fold::Count, _) => {
                    let count = |row: &Cells| {
                        integer(&self.layout, index, row.get(index).ok_or(Malformed)?)
                    };
                    let sum = (count(group)? + count(row)?) as u64;
                    let bytes = if self.layout.binary {
                        sum.to_le_bytes().into()
                    } else {
                        sum.to_string().into_bytes()
                    };
                    group.set(index, Some(&bytes));
                }
                (Fold::Sum, _) => {
                    let Some(more) = self.number(row, *at)? else { continue };
                    let sum = more + self.number(group, *at)?.unwrap_or_default();
                    group.set(
                        index,
                        Some(sum.with_scale(self.scale(*at).into()).to_plain_string().as_bytes()),
                    );
                }
                (_, Some(pick)) if row.get(index).is_some() => {
                    let position =
                        |row| Position::of(&self.layout, std::slice::from_ref(pick), row);
                    if group.get(index).is_none() || position(row)? < position(group)? {
                        group.set(index, row.get(index));
                        group.set(pick.index, row.get(pick.index));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Works out a group's averages, and returns whether it passes HAVING.
    pub fn finish(&self, group: &mut Cells) -> Result<bool, Malformed> {
        for (at, fold) in &self.shape.folds {
            let Fold::Average { sum, count } = fold else { continue };
            let Some(sum) = self.number(group, *sum)? else { continue };
            let count =
                self.number(group, *count)?.filter(|count| count.is_positive()).ok_or(Malformed)?;
            let digits = i64::from(self.scale(*at).next_multiple_of(WORD_DIGITS));
            let quotient: BigInt =
                sum.with_scale(digits).into_bigint_and_scale().0 / count.into_bigint_and_scale().0;
            let average = BigDecimal::new(quotient, digits)
                .with_scale_round(self.scale(*at).into(), RoundingMode::HalfUp);
            group.set(self.index(*at), Some(average.to_plain_string().as_bytes()));
        }
        for (at, passing, bound) in &self.shape.having {
            if !self.number(group, *at)?.is_some_and(|number| passing.contains(&number.cmp(bound)))
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Sorts finished groups, keeping no more than twice as many as are wanted.
#[derive(Default)]
pub struct Sorter {
    rows: Vec<(Position, Cells)>,
    pub bytes: u64,
}

impl Sorter {
    pub fn len(&self) -> u64 {
        self.rows.len() as u64
    }

    fn size(row: &Cells) -> u64 {
        (2 * row.packet.len() + size_of::<(Position, Cells)>()) as u64
    }

    pub fn push(&mut self, position: Position, row: Cells) {
        self.bytes += Self::size(&row);
        self.rows.push((position, row));
    }

    /// The first so many rows, in order.
    pub fn sorted(mut self, wanted: u64) -> Self {
        self.rows.sort_by(|(a, _), (b, _)| a.cmp(b));
        let kept = wanted.min(self.len()) as usize;
        self.bytes -= self.rows.drain(kept..).map(|(_, row)| Self::size(&row)).sum::<u64>();
        self
    }

    pub fn into_rows(self) -> impl Iterator<Item = Cells> {
        self.rows.into_iter().map(|(_, row)| row)
    }
}
