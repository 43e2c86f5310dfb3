//! Describes a temporary table, which only the connection that has it can see.

use super::Executor;
use crate::backend::connection::Setup;
use crate::backend::failure::Failure;
use crate::backend::pool::Lease;
use crate::gate::conns::ShardConn;
use crate::gate::session::request::{Membership, Request};
use crate::routing::table::{Column, ColumnDefault, ColumnType, KeyPart, Table};
use crate::sql::charset::of_collation;
use crate::sql::labels;
use crate::sql::quote::encoded;
use crate::sql::text::{ObjectName, Text};
use crate::wire::error::Code;
use crate::wire::rows::Row;

impl Executor<'_> {
    /// For one of the session's, which the client calls `sql`.
    pub async fn describe_temporary(
        &mut self,
        request: &Request<'_>,
        name: &ObjectName,
        sql: &[u8],
    ) -> Result<Table, Failure> {
        let database = name.database_or(self.vars.target.database.as_deref());
        let has_it = |conn: &ShardConn| {
            conn.pins.temporary_tables
                && Some(&*conn.keyspace) == database
                && conn.tablet_type == request.tablet_type
        };
        let missing = || Code::NO_SUCH_TABLE.with(format!("Table '{}' doesn't exist", name.name));
        let id = self.conns.find(has_it).ok_or_else(missing)?;
        self.make_ready(&self.for_description(request), id, Setup::InTurn).await?;
        let table = describe(self.lease(id)?, request.text, sql).await;
        self.end_question(id, table).await
    }

    /// The request under whose settings [`describe`] gets every column, in UTF-8.
    pub(super) fn for_description<'r>(&self, request: &Request<'r>) -> Request<'r> {
        let mut request = request.with_membership(Membership::Autocommits);
        request.fix(self.vars, "sql_select_limit", &u64::MAX.to_string());
        request.fix(self.vars, "character_set_results", "utf8mb4");
        request
    }
}

pub(super) async fn describe(
    lease: &mut Lease,
    text: &Text<'_>,
    name: &[u8],
) -> Result<Table, Failure> {
    let (described, _) = lease.query([b"SHOW FULL COLUMNS FROM ", name].concat()).await?;
    let columns: Vec<Column> = described.rows.iter().map(column).collect();
    let part = |column: &Column| KeyPart::whole(&column.name);
    let primary: Vec<KeyPart> = columns.iter().filter(|own| own.is_primary).map(part).collect();
    let mut table = Table { columns, ..Table::default() };
    table.unique_keys.extend((!primary.is_empty()).then(|| ("PRIMARY".into(), primary)));
    for column in table.columns.iter_mut().filter(|column| column.lacks_labels) {
        let source = encoded(text, &column.name)?;
        let reading = labels::Reading::new(&column.declared, &source, name, "_shardgate_labels");
        match read_labels(lease, &reading).await {
            Ok(hex) => {
                column.declared = labels::exact_type(column.type_name(), hex);
                column.lacks_labels = false;
            }
            Err(failure) if lease.is_broken() || failure.error.aborts_transaction() => {
                return Err(failure);
            }
            // They stay unknown, as in a transaction that may make no table.
            Err(_) => {}
        }
    }
    Ok(table)
}

async fn read_labels(lease: &mut Lease, reading: &labels::Reading) -> Result<Vec<String>, Failure> {
    for sql in &reading.preparation {
        lease.execute(sql).await?;
    }
    let (labels, _) = lease.query(&reading.query).await?;
    lease.execute(&reading.cleanup).await?;
    Ok(labels.rows.iter().map(|row| cell(row, 0).unwrap_or_default()).collect())
}

fn cell(row: &Row, at: usize) -> Option<String> {
    Some(String::from_utf8_lossy(row.get(at)?.as_deref()?).into_owned())
}

/// From a row of `SHOW FULL COLUMNS`.
fn column(row: &Row) -> Column {
    let [name, declared, nullable, key, extra] =
        [0, 1, 3, 4, 6].map(|at| cell(row, at).unwrap_or_default());
    let collation = cell(row, 2);
    let mut words = declared.split(['(', ')', ' ']);
    let (type_name, length) = (words.next().unwrap_or_default(), words.next());
    let kind = match (type_name, length.and_then(|length| length.parse().ok()), collation.clone()) {
        ("char" | "varchar", Some(chars), Some(collation)) => {
            let charset = of_collation(&collation).into();
            ColumnType::Text { charset, collation, chars }
        }
        ("binary" | "varbinary", Some(bytes), _) => {
            ColumnType::Binary { bytes, padded: type_name == "binary" }
        }
        _ => ColumnType::integer(type_name, declared.contains("unsigned")).unwrap_or_default(),
    };
    Column {
        name,
        kind,
        lacks_labels: labels::are_lost(&declared),
        declared,
        collation,
        nullable: nullable == "YES",
        is_primary: key == "PRI",
        generated: extra.contains(" GENERATED"),
        auto_increment: extra.contains("auto_increment"),
        invisible: extra.contains("INVISIBLE"),
        default: cell(row, 5).map_or(ColumnDefault::None, |_| ColumnDefault::Unknown),
        ..Column::default()
    }
}
