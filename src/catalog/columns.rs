//! Reads a column's description from `information_schema`, and what that does not print exactly.

use anyhow::Result;
use mysql_async::Row;

use crate::backend::admin::{Admin, cell, error_code};
use crate::routing::program::Program;
use crate::routing::table::{Column, ColumnDefault, ColumnType, Table};
use crate::sql::lexer::Dialect;
use crate::sql::{labels, quote};

/// What [`parse`] needs of `information_schema.columns`.
pub const SELECTED: &str = "column_name name, data_type kind, column_type full, character_set_name charset, \
    collation_name collation, character_maximum_length length, numeric_scale scale, datetime_precision digits, \
    extra extra, column_default fallback, is_nullable nullable, column_key role";

pub fn parse(row: &Row) -> Column {
    let bytes = |name| cell::<Vec<u8>>(row, name);
    let text = |name| String::from_utf8_lossy(&bytes(name).unwrap_or_default()).into_owned();
    let number = |name| cell::<u64>(row, name).unwrap_or_default();
    let type_name = text("kind");
    let declared = text("full");
    let extra = text("extra").to_lowercase();
    let kind = match type_name.as_str() {
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => ColumnType::Text {
            charset: text("charset"),
            collation: text("collation"),
            chars: number("length") / if type_name.ends_with("text") { 4 } else { 1 },
        },
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => {
            ColumnType::Binary { bytes: number("length"), padded: type_name == "binary" }
        }
        "decimal" => ColumnType::Decimal { scale: number("scale").min(30) as usize },
        "date" => ColumnType::Date,
        "datetime" => ColumnType::DateTime { digits: number("digits") as usize },
        "timestamp" => ColumnType::Timestamp,
        "time" | "year" | "enum" => ColumnType::Printed,
        other => ColumnType::integer(other, declared.contains("unsigned")).unwrap_or_default(),
    };
    let is_expression = extra.contains("default_generated");
    let printed = bytes("fallback").map(|_| text("fallback"));
    // The quotes in an expression are printed with backslashes before them.
    let expression = printed.as_ref().filter(|_| is_expression).map(|sql| sql.replace("\\'", "'"));
    let effects = expression.map(|sql| Program::read(Some(&sql), Dialect::default()).effects);
    let effects = effects.unwrap_or_default();
    Column {
        name: text("name"),
        kind,
        collation: cell(row, "collation"),
        nullable: text("nullable") == "YES",
        auto_increment: extra.contains("auto_increment"),
        invisible: extra.contains("invisible"),
        computed: extra.contains(" generated") || extra.contains("on update"),
        generated: extra.contains(" generated"),
        random_default: effects.random,
        reads_clock: effects.reads_clock || extra.contains("on update"),
        default: printed.map_or(ColumnDefault::None, |sql| default(&type_name, sql, is_expression)),
        is_primary: text("role") == "PRI",
        is_indexed: !text("role").is_empty(),
        lacks_labels: labels::are_lost(&declared),
        shows: None,
        declared,
    }
}

/// `information_schema` rounds a FLOAT, cuts bytes off at a zero, shows a TIMESTAMP in the reader's
/// zone, and has `?` for a character beyond U+FFFF.
fn default(type_name: &str, printed: String, is_expression: bool) -> ColumnDefault {
    match type_name {
        _ if is_expression && printed.starts_with("CURRENT_TIMESTAMP") => {
            ColumnDefault::Sql(printed)
        }
        _ if is_expression || printed.contains('?') => ColumnDefault::Unknown,
        "float" | "binary" | "varbinary" | "timestamp" => ColumnDefault::Unknown,
        "bit" => ColumnDefault::Sql(printed),
        _ => ColumnDefault::Sql(quote::bytes("utf8mb4", printed.as_bytes())),
    }
}

/// Reads the labels that `information_schema` has printed with `?`. Where MySQL refuses that, they
/// stay unknown.
pub async fn read_labels(
    admin: &mut Admin,
    database: &str,
    name: &str,
    table: &mut Table,
) -> Result<()> {
    let copy = quote::table(database, "_shardgate_labels");
    for column in table.columns.iter_mut().filter(|column| column.lacks_labels) {
        let (source, table) = (quote::name(&column.name), quote::table(database, name));
        let reading =
            labels::Reading::new(&column.declared, source.as_bytes(), table.as_bytes(), &copy);
        let read = async {
            for sql in &reading.preparation {
                admin.run(String::from_utf8_lossy(sql).into_owned()).await?;
            }
            admin.rows::<String>(reading.query.clone()).await
        };
        match read.await {
            Ok(hex) => {
                column.declared = labels::exact_type(column.type_name(), hex);
                column.lacks_labels = false;
            }
            Err(error) if error_code(&error).is_some() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
