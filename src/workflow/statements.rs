//! The SQL by which a flow writes and finds a source's rows in its target. Pure.

use anyhow::{Result, bail};
use foldhash::HashMap;
use smallvec::SmallVec;

use super::column_map::{Form, Pair};
use super::layout::Layout;
use super::stop::unfit;
use crate::binlog::{Column, Definition, Row, Type, put_literal};
use crate::sql::quote;
use crate::topology::table_work::Side;

const STATEMENT_BYTES: usize = 512 << 10;
/// How many rows one statement looks for.
pub const FOUND_AT_ONCE: usize = 200;

/// Rows of [`Layout::retained`], by the hash of their keys.
pub type Retained = HashMap<u64, Row>;

pub fn table_name(layout: &Layout) -> String {
    quote::table(&layout.target.table.database, layout.name())
}

fn put_value(
    layout: &Layout,
    column: &Column,
    cell: Option<&[u8]>,
    sql: &mut Vec<u8>,
) -> Result<()> {
    let is_wide = |cell| column.charset.to_utf8(cell).chars().any(|char| char > '\u{ffff}');
    if matches!(column.kind, Type::Enum | Type::Set)
        && !column.charset.is_binary()
        && cell.is_some_and(is_wide)
    {
        // Only a workflow that an older gate has set up comes here; `check_labels` stops the others.
        bail!(unfit(format!(
            "`{}`.`{}` has a label beyond U+FFFF, which MySQL leaves out of the table's definition",
            layout.name(),
            column.name
        )));
    }
    Ok(put_literal(column, cell, sql)?)
}

/// The target's columns that get their values from [`Layout::retained`].
fn restored(layout: &Layout) -> Vec<(usize, &Column)> {
    let all = layout.retained.iter().flat_map(|own| own.table.columns.iter().enumerate());
    all.filter(|(at, _)| {
        !layout.target.generated[*at] && layout.columns.0.iter().all(|pair| pair.to != *at)
    })
    .collect()
}

/// A statement for as many of the rows as fit, and their number.
pub fn insert(
    verb: &str,
    layout: &Layout,
    rows: &[Row],
    retained: &Retained,
) -> Result<(Vec<u8>, usize)> {
    let (pairs, restored) = (&layout.columns.0, restored(layout));
    let columns = pairs.iter().map(|pair| &pair.new).chain(restored.iter().map(|(_, own)| *own));
    let names = Vec::from_iter(columns.map(|column| quote::name(&column.name)));
    let mut sql =
        format!("{verb} INTO {} ({}) VALUES ", table_name(layout), names.join(",")).into_bytes();
    let mut count = 0;
    for row in rows {
        sql.extend_from_slice(if count == 0 { b"(" } else { b",(" });
        let cells = SmallVec::<[_; 32]>::from_iter(row.cells());
        for pair in pairs {
            put_value(layout, &pair.old, cells.get(pair.from).copied().flatten(), &mut sql)?;
            sql.push(b',');
        }
        for (at, column) in &restored {
            match retained.get(&layout.columns.hash_key(&layout.definition, Side::Old, row)) {
                Some(earlier) => put_value(layout, column, earlier.cell(*at), &mut sql)?,
                None => sql.extend(b"DEFAULT"),
            }
            sql.push(b',');
        }
        sql.pop_if(|byte| *byte == b',');
        sql.push(b')');
        count += 1;
        if sql.len() >= STATEMENT_BYTES {
            break;
        }
    }
    Ok((sql, count))
}

/// What follows the SET of an UPDATE that gives a row these values.
pub fn assignments(layout: &Layout, row: &Row) -> Result<Vec<u8>> {
    let mut sql = Vec::new();
    for pair in &layout.columns.0 {
        sql.extend(format!("{} = ", quote::name(&pair.new.name)).bytes());
        put_value(layout, &pair.old, row.cell(pair.from), &mut sql)?;
        sql.push(b',');
    }
    sql.pop();
    Ok(sql)
}

/// That a column has this value, and none that its collation takes for the same.
fn equality(pair: &Pair, row: &Row) -> Result<String> {
    let (name, mut value) = (quote::name(&pair.new.name), Vec::new());
    put_literal(pair.literal_column(), row.cell(pair.from), &mut value)?;
    let value = String::from_utf8_lossy(&value);
    let exactly =
        |[name, value]: [&str; 2]| format!("CAST({name} AS BINARY) <=> CAST({value} AS BINARY)");
    // The first test can use an index.
    let is_converted =
        (&pair.old.column_type, pair.old.charset) != (&pair.new.column_type, pair.new.charset);
    Ok(match pair.form.filter(|_| is_converted) {
        Some(Form::Bytes) => format!("{name} <=> {value} AND {}", exactly([&name, &value])),
        None if pair.old.kind == Type::Json => exactly([&name, &value]),
        None if !pair.old.charset.is_binary() => {
            format!("{name} <=> {value} AND {}", exactly([&name, &value]))
        }
        Some(Form::Json) => format!("CAST({name} AS JSON) <=> CAST({value} AS JSON)"),
        Some(Form::Padded) => format!("{name} <=> CAST({value} AS BINARY({}))", pair.new.length),
        Some(Form::Text) => {
            let [ours, theirs] =
                [&*name, &value].map(|own| format!("CONVERT({own} USING utf8mb4)"));
            format!("{name} <=> {value} AND {}", exactly([&ours, &theirs]))
        }
        _ => format!("{name} <=> {value}"),
    })
}

/// For this row, and for no row of another source that has the same key. Without a key, it is for the
/// rows that have all of its values.
pub fn condition(layout: &Layout, row: &Row, contested: Option<&[usize]>) -> Result<String> {
    let Layout { definition, is_keyless, is_reshaped, .. } = layout;
    let is_compared = |pair: &&Pair| match (is_keyless, is_reshaped) {
        (true, _) => true,
        (_, true) => definition.key.columns().any(|at| at == pair.from),
        _ => contested.is_some_and(|columns| columns.contains(&pair.from)),
    };
    let mut sql = if *is_keyless || *is_reshaped {
        "TRUE".into()
    } else {
        definition.at_key(&definition.key.of(row))?
    };
    for pair in layout.columns.0.iter().filter(is_compared) {
        sql += &format!(" AND {}", equality(pair, row)?);
    }
    Ok(sql)
}

/// For any of these rows.
pub fn any_of(layout: &Layout, rows: &[Row], contested: Option<&[usize]>) -> Result<String> {
    let conditions: Vec<String> =
        rows.iter().map(|row| condition(layout, row, contested)).collect::<Result<_>>()?;
    Ok(format!("({})", conditions.join(") OR (")))
}

/// A query for these rows in the target, or in a table like it.
pub fn select(layout: &Layout, table: &Definition, rows: &[Row]) -> Result<String> {
    Ok(format!("{} WHERE {}", table.select_all(), any_of(layout, rows, None)?))
}
