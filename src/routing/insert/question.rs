//! Asks MySQL what a column would store for some cells, by storing them in a temporary copy of it.
//! Rounding, truncation, defaults, conversions and their errors are then all MySQL's own.

use super::{Cell, Fill, IdColumn, InsertPlan};
use crate::routing::key::KeyColumn;
use crate::routing::schema::ColumnType;
use crate::sql::quote::{self, encoded};
use crate::sql::splice::{Outbound, Splice};
use crate::sql::text::Text;
use crate::wire::error::ServerError;

/// One column of some rows of an INSERT.
pub struct Question<'a> {
    pub plan: &'a InsertPlan,
    pub cells: Vec<&'a Cell>,
    column: &'a str,
    /// NULL asks an AUTO_INCREMENT column for an id, as zero does.
    null_as_zero: bool,
    /// What to read back, with the column as `v`.
    select: String,
}

impl<'a> Question<'a> {
    pub const DROP: &'static str = "DROP TEMPORARY TABLE IF EXISTS _shardgate_keys";

    /// Each answer has the digits of an id.
    pub fn about_ids(plan: &'a InsertPlan, id: &'a IdColumn, rows: &[usize]) -> Self {
        let cells = rows.iter().map(|&row| &plan.rows[row].id).collect();
        Self {
            plan,
            cells,
            column: &id.name,
            null_as_zero: true,
            select: "CAST(v AS BINARY)".into(),
        }
    }

    /// Each answer has what [`KeyColumn::place_stored`] takes, and then what [`Self::fill`] does.
    pub fn about_keys(
        plan: &'a InsertPlan,
        (part, key): (usize, &'a KeyColumn),
        rows: &[usize],
    ) -> Self {
        let printed =
            if key.column.kind == ColumnType::Printed { "CONVERT(v USING utf8mb4)" } else { "v" };
        Self {
            plan,
            cells: rows.iter().map(|&row| &plan.rows[row].key[part]).collect(),
            column: &key.column.name,
            null_as_zero: plan.part_is_id(part),
            select: format!("{}, CAST({printed} AS BINARY)", key.stored_sql("v")),
        }
    }

    /// SQL for a key that was read back, which stands for its expression from then on.
    pub fn fill(key: &KeyColumn, stored: Option<&[u8]>) -> Fill {
        Fill::Sql(match (&key.column.kind, stored) {
            (_, None) => "NULL".into(),
            (ColumnType::Text { charset, .. }, Some(bytes)) => quote::stored(charset, bytes),
            (ColumnType::Binary { .. }, Some(bytes)) => quote::bytes("binary", bytes),
            (_, Some(text)) => quote::bytes("utf8mb4", text),
        })
    }

    /// The statements that make the copy, store the cells, and read them back.
    pub fn statements(
        &self,
        text: &Text<'_>,
        mut insert: Splice<'_>,
    ) -> Result<(Vec<u8>, Outbound<'static>, Vec<u8>), ServerError> {
        let table = encoded(text, &self.plan.table)?;
        let column = encoded(text, self.column)?;
        let head = b"CREATE TEMPORARY TABLE _shardgate_keys (_row INT PRIMARY KEY) SELECT 0 _row, ";
        let create = [head.as_slice(), &column, b" FROM ", &table, b" LIMIT 0"].concat();
        insert.push(if self.plan.ignore { "INSERT IGNORE" } else { "INSERT" });
        insert.push(" INTO _shardgate_keys (_row, ").push(&column).push(") VALUES ");
        for (number, cell) in self.cells.iter().enumerate() {
            insert.push(format!("{}({number},", if number == 0 { "" } else { "," }));
            match cell {
                Cell::Given(span, _) if self.null_as_zero => {
                    insert.push("IFNULL(").copy(span.clone()).push(",0)")
                }
                Cell::Given(span, _) => insert.copy(span.clone()),
                Cell::Absent | Cell::Default(_) => insert.push("DEFAULT"),
            }
            .push(")");
        }
        let before = format!("SELECT {} FROM (SELECT _row, ", self.select);
        let after = format!(" v FROM _shardgate_keys) k ORDER BY _row LIMIT {}", self.cells.len());
        Ok((create, insert.finish(), [before.as_bytes(), &column, after.as_bytes()].concat()))
    }
}
