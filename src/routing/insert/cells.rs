//! What the rows of an INSERT give for its columns.

use smallvec::SmallVec;

use crate::routing::plan::InsertId;
use crate::routing::schema::Table;
use crate::sql::expr::{self, Constant, same_name};
use crate::sql::item::ends_operand;
use crate::sql::outline::{Insert, Source};
use crate::sql::text::{Span, Text};
use crate::wire::error::{Code, ServerError, unsupported};

/// What a row gives for one column.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cell {
    /// The column is left out.
    Absent,
    Default(Span),
    Given(Span, Option<Constant>),
}

impl Cell {
    pub fn constant(&self) -> Option<Constant> {
        if let Self::Given(_, value) = self { *value } else { None }
    }
}

/// What a row gives for several.
pub type Cells = SmallVec<[Cell; 2]>;

/// The columns that it lists, or else those that it means.
pub fn listed(text: &Text<'_>, insert: &Insert, table: &Table) -> Result<Vec<String>, ServerError> {
    let Some(list) = &insert.columns else {
        return Ok(table.visible_columns().map(|column| column.name.clone()).collect());
    };
    let names = list.iter().map(|name| Some(expr::column(text, name.clone())?.name));
    let unreadable =
        || unsupported("this column list; name columns in ASCII, or connect with utf8mb4");
    names.collect::<Option<_>>().ok_or_else(unreadable)
}

/// The cells that each row gives for the stored columns `wanted`.
pub fn cells(
    text: &Text<'_>,
    insert: &Insert,
    table: &Table,
    wanted: &[&str],
) -> Result<Vec<Cells>, ServerError> {
    let names = listed(text, insert, table)?;
    let positions = Vec::from_iter(wanted.iter().map(|wanted| {
        let mut columns = names.iter().map(|name| table.column(name));
        columns.position(|column| column.is_some_and(|own| same_name(own.stored_name(), wanted)))
    }));
    let read = |number: usize, values: &[Span]| {
        if values.len() != names.len() && !(values.is_empty() && insert.columns.is_none()) {
            return Err(Code::VALUE_COUNT
                .with(format!("Column count doesn't match value count at row {number}")));
        }
        let cell = |position: &Option<usize>| match position.and_then(|at| values.get(at)) {
            None => Cell::Absent,
            Some(span) if span.len() == 1 && text.is(span.start, "DEFAULT") => {
                Cell::Default(span.clone())
            }
            Some(span) => Cell::Given(span.clone(), expr::constant(text, span.clone())),
        };
        Ok(positions.iter().map(cell).collect())
    };
    match &insert.source {
        Source::Rows(rows) => {
            if let Some(odd) = rows.iter().position(|row| {
                rows.first().is_some_and(|first| first.is_empty() != row.is_empty())
            }) {
                return Err(Code::VALUE_COUNT
                    .with(format!("Column count doesn't match value count at row {}", odd + 1)));
            }
            rows.iter()
                .enumerate()
                .map(|(index, row)| read(index + 1, &text.list(row.clone())))
                .collect()
        }
        Source::Set(values) => Ok(vec![read(1, values)?]),
        Source::Query => Ok(vec![
            positions
                .iter()
                .map(|at| at.map_or(Cell::Absent, |_| Cell::Given(0..0, None)))
                .collect(),
        ]),
    }
}

/// Whether an INSERT leaves `column` to its default in some row.
pub fn uses_default(text: &Text<'_>, insert: &Insert, table: &Table, column: &str) -> bool {
    cells(text, insert, table, &[column])
        .is_ok_and(|rows| rows.iter().flatten().any(|cell| !matches!(cell, Cell::Given(..))))
}

/// How to learn `LAST_INSERT_ID()` when MySQL itself makes the ids.
pub fn native_insert_id(text: &Text<'_>, insert: &Insert, table: Option<&Table>) -> InsertId {
    let Some(table) = table else { return InsertId::Ask };
    let Some(id) = table.columns.iter().find(|column| column.auto_increment) else {
        return InsertId::FromReply;
    };
    let rows =
        cells(text, insert, table, &[&id.name]).ok().filter(|_| insert.on_duplicate.is_empty());
    let value = |cell: Cell| match cell {
        Cell::Given(_, constant) => constant,
        _ => Some(Constant::Null),
    };
    rows.and_then(|rows| rows.into_iter().flatten().map(value).collect())
        .map_or(InsertId::Ask, InsertId::ByValues)
}

/// Where an expression names columns of the row that it is inserted with, and their stored names.
/// The columns of a subquery are taken for its own.
pub fn columns_read<'t>(text: &Text<'_>, span: Span, table: &'t Table) -> Vec<(Span, &'t str)> {
    let mut found = Vec::new();
    let mut at = span.start;
    while at < span.end {
        let name = at..text.past_name(at);
        if text.is(at, "(") && text.is_any(at + 1, &["SELECT", "WITH"]) {
            at = text.step(at);
            continue;
        }
        let is_operand = text.is_name(at) && (at == span.start || !ends_operand(text, at - 1));
        if is_operand
            && !text.is(name.end, "(")
            && let Some(column) = expr::column(text, name.clone())
            && let Some(column) = table.column(&column.name)
        {
            found.push((name.clone(), column.stored_name()));
        }
        at = name.end;
    }
    found
}
