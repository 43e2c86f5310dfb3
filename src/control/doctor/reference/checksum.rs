//! Compares two copies of a reference table whose rows cannot be matched by a key. The checksum is
//! of the rows as the binary protocol sends them, since MySQL's text drops digits of a FLOAT.

use anyhow::Result;
use twox_hash::XxHash64;

use super::locks::{Primaries, Transactions};
use crate::sql::quote;
use crate::vstream::source::Source;

pub enum Checksums {
    Equal,
    Differ {
        first_rows: u64,
        other_rows: u64,
    },
    /// Without a key, the first rows of two copies need not be the same ones.
    TooManyRows,
}

/// It does not depend on the order of the rows.
#[derive(Default, PartialEq, Eq)]
struct Checksum {
    rows: u64,
    sum: u64,
}

pub async fn compare(primaries: &Primaries<'_>, table: &str, rows: u64) -> Result<Checksums> {
    let context = primaries.context;
    let mut first = primaries.first.connect(context).await?;
    let mut other = primaries.other.connect(context).await?;
    let select = select_all(&mut first, &context.keyspace, table).await?;
    let select = format!("{select} LIMIT {}", rows.saturating_add(1));
    let unlocked = compare_once(&mut first, &mut other, &select, rows).await?;
    if !matches!(unlocked, Checksums::Differ { .. }) {
        return Ok(unlocked);
    }
    let select = format!("{select} FOR SHARE");
    let mut transactions = Transactions::open(primaries).await?;
    loop {
        let attempt =
            compare_once(&mut transactions.first, &mut transactions.other, &select, rows).await;
        if attempt.is_ok() {
            transactions.confirm_locks().await?;
        }
        if let Some(locked) = transactions.end(attempt).await? {
            return Ok(locked);
        }
    }
}

/// It names the columns, since `*` leaves out invisible ones.
async fn select_all(server: &mut Source, database: &str, table: &str) -> Result<String> {
    let sql = format!(
        "SELECT column_name FROM information_schema.columns WHERE table_schema = {} AND table_name = {} ORDER BY ordinal_position",
        quote::text(database),
        quote::text(table)
    );
    let names: Vec<String> =
        server.texts(sql).await?.iter().map(|[name]| quote::name(name)).collect();
    Ok(format!("SELECT {} FROM {}", names.join(", "), quote::table(database, table)))
}

async fn compare_once(
    first: &mut Source,
    other: &mut Source,
    select: &str,
    rows: u64,
) -> Result<Checksums> {
    let first = checksum(first, select).await?;
    let other = checksum(other, select).await?;
    Ok(if first.rows.max(other.rows) > rows {
        Checksums::TooManyRows
    } else if first == other {
        Checksums::Equal
    } else {
        Checksums::Differ { first_rows: first.rows, other_rows: other.rows }
    })
}

async fn checksum(server: &mut Source, select: &str) -> Result<Checksum> {
    server.start_rows(select).await?;
    server.result_columns().await?;
    let mut checksum = Checksum::default();
    let mut packet = Vec::new();
    while server.next_row(&mut packet).await? {
        checksum.rows += 1;
        checksum.sum = checksum.sum.wrapping_add(XxHash64::oneshot(0, &packet));
    }
    Ok(checksum)
}
