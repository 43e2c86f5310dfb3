//! What the rows of an INSERT give for the columns that keys across shards depend on.

use super::cells::{Cell, cells};
use super::{Fill, Fills, InsertPlan};
use crate::routing::constraints::{Effect, Link};
use crate::routing::gather::ColumnCodec;
use crate::routing::image::{Datum, Image};
use crate::routing::key::{Charsets, stored_as};
use crate::routing::stored::Stored;
use crate::routing::table::{ColumnDefault, KeyPart};
use crate::sql::expr::Constant;
use crate::sql::outline::Insert;
use crate::sql::text::Text;
use crate::sql::value::Value;
use crate::wire::error::ServerError;

#[derive(Debug, Clone)]
pub struct RowKeys {
    /// Each column whose value the statement decides, with its cell in every row.
    columns: Vec<(ColumnCodec, Vec<Cell>)>,
    pub effect: Effect,
    /// Whether what it does to a row that is in its way matters to such a key.
    pub follows_clashes: bool,
    /// Whether one of those columns has the statement's time for a default.
    pub reads_clock: bool,
}

/// How the cells of a statement that runs are read.
pub struct Known<'a> {
    pub text: &'a Text<'a>,
    pub value: &'a dyn Fn(Constant) -> Value<'a>,
    pub charsets: Charsets<'a>,
    /// Whether the gate has written each cell, as its column stores it.
    pub are_stored: bool,
    /// Whether 0 is an id like any other.
    pub keeps_zero: bool,
}

impl RowKeys {
    pub fn new(text: &Text<'_>, insert: &Insert, stored: &Stored<'_>) -> Result<Self, ServerError> {
        let (keys, table) = stored.constraints();
        let (base, effect) = (table.table, stored.effect_of_insert(text, insert));
        let takes_foreign_keys = keys.takes_foreign_keys(table, &effect);
        let global = keys.global_columns(table).into_iter();
        let mut names = Vec::from_iter(global.map(|column| column.name.as_str()));
        let may_meet_others = !names.is_empty() && effect.sets.is_some();
        let follows_clashes = match effect.set_columns() {
            Some(sets) => {
                let tied = keys.tied_columns(table).into_iter().filter(|_| takes_foreign_keys);
                tied.chain(names.iter().copied()).any(|name| table.may_change(&sets, name))
            }
            None => effect.deletes && takes_foreign_keys && !keys.children(table).is_empty(),
        };
        names.extend(
            table.links().filter(|_| takes_foreign_keys).flat_map(|link| link.key.child_columns()),
        );
        let is_given = |name: &&str| {
            base.column(name)
                .is_some_and(|column| !column.generated && !base.is_set_by_trigger(column))
        };
        let has_odd_default = |name: &&str| {
            base.column(name)
                .is_some_and(|own| own.auto_increment || own.default == ColumnDefault::Unknown)
        };
        let leads_key = |link: Link<'_>| {
            base.unique_keys.keys().any(|key| table.key_starts_with(key, link.key.child_columns()))
        };
        let looks_for_clashes = follows_clashes
            || may_meet_others
            || (effect.sets.is_some() && takes_foreign_keys && table.links().any(leads_key));
        // Such a row must be found again, to see what it has stored.
        if looks_for_clashes || !names.iter().all(is_given) || names.iter().any(has_odd_default) {
            names.extend(keys.identity(table).into_iter().flatten().map(|own| own.name.as_str()));
        }
        if looks_for_clashes {
            names.extend(
                base.unique_keys.values().flatten().flat_map(KeyPart::columns).map(String::as_str),
            );
            let key = stored.key().into_iter().flat_map(|key| key.columns());
            names.extend(key.filter_map(|own| base.column(&own.name)).map(|own| own.name.as_str()));
        }
        let mut columns: Vec<(ColumnCodec, Vec<Cell>)> = Vec::new();
        for column in names.into_iter().filter(is_given).filter_map(|name| base.column(name)) {
            if columns.iter().all(|(codec, _)| codec.column.name != column.name) {
                columns.push((ColumnCodec::new(column), Vec::new()));
            }
        }
        let wanted = Vec::from_iter(columns.iter().map(|(codec, _)| codec.column.name.as_str()));
        for row in cells(text, insert, &stored.table, &wanted)? {
            columns.iter_mut().zip(row).for_each(|((_, cells), cell)| cells.push(cell));
        }
        let reads_clock = columns.iter().any(|(codec, _)| codec.column.reads_clock);
        Ok(Self { columns, effect, follows_clashes, reads_clock })
    }

    /// Whether each value that the rows give is certain to be stored as the gate reads it.
    pub fn are_exact(&self, plan: &InsertPlan, known: &Known<'_>) -> bool {
        let mut others = self.columns.iter().filter(|(codec, _)| !plan.is_id(&codec.column.name));
        others.all(|(codec, cells)| {
            let mut given = cells.iter().filter(|cell| matches!(cell, Cell::Given(..)));
            given.all(|cell| known.datum(codec, cell).is_some())
        })
    }

    /// The values of one row that are known before it is stored. An id that MySQL is yet to make is NULL.
    pub fn image(
        &self,
        plan: &InsertPlan,
        known: &Known<'_>,
        (row, id, fills): (usize, Option<i128>, &Fills),
    ) -> Image {
        let value = |(codec, cells): &(ColumnCodec, Vec<Cell>)| {
            let name = &codec.column.name;
            let part = plan.key().and_then(|key| key.position(name));
            let datum = match part.and_then(|part| fills.of_part(part)) {
                _ if plan.is_id(name) => id.map(Datum::integer),
                Some(Fill::Sql(sql)) => Some(Datum::of_sql(sql)),
                _ => known.datum(codec, cells.get(row)?),
            };
            Some((name.clone(), datum?))
        };
        self.columns.iter().filter_map(value).collect()
    }
}

impl InsertPlan {
    fn is_id(&self, column: &str) -> bool {
        self.id.as_ref().is_some_and(|id| id.name == column)
    }
}

impl Known<'_> {
    fn datum(&self, codec: &ColumnCodec, cell: &Cell) -> Option<Datum> {
        let column = &codec.column;
        let Cell::Given(span, constant) = cell else {
            return match &column.default {
                ColumnDefault::Sql(sql) => Some(Datum::of_sql(sql)),
                ColumnDefault::None => (column.nullable || column.auto_increment).then(Datum::null),
                ColumnDefault::Unknown => None,
            };
        };
        let value = constant.map_or(Value::Unknown, self.value);
        if value == Value::Null {
            return (column.nullable || column.auto_increment).then(Datum::null);
        }
        match stored_as(&column.kind, &value, self.charsets) {
            Some(read) if read == b"0" && column.auto_increment && !self.keeps_zero => {
                Some(Datum::null())
            }
            Some(read) => Datum::stored(codec, Some(&read)).ok(),
            None if self.are_stored => {
                str::from_utf8(self.text.source(span.clone())).ok().map(Datum::of_sql)
            }
            None => None,
        }
    }
}
