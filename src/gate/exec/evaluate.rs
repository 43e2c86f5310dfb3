//! Asks MySQL what the gate will not work out for itself: weights of text, and values as a
//! column would store them.

use std::collections::{BTreeSet, HashMap};

use super::Executor;
use crate::backend::failure::Failure;
use crate::gate::conns::ConnId;
use crate::gate::session::request::{Membership, Request};
use crate::routing::insert::Cell;
use crate::routing::key::Placement;
use crate::routing::plan::Route;
use crate::sql::quote::encoded;
use crate::wire::error::{Code, unsupported};
use crate::wire::rows::Rows;

/// The most keys in one question.
const BATCH: usize = 500;

/// One column of the rows of an INSERT.
pub struct Question<'a> {
    pub table: &'a str,
    pub column: &'a str,
    pub cells: Vec<&'a Cell>,
    pub ignore: bool,
    /// NULL asks an AUTO_INCREMENT column for an id, as zero does.
    pub null_as_zero: bool,
    /// What to read back, with the column as `v`.
    pub select: String,
}

/// Makes `NOW()` the same on every shard, as it is throughout one statement in MySQL.
pub async fn with_one_clock<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'a>,
) -> Result<Request<'a>, Failure> {
    let mut request = request.clone();
    let reads_clock =
        request.plan.scan.effects.reads_clock || matches!(request.plan.route, Route::Broadcast(_));
    if reads_clock && request.settings(exec.vars).get("timestamp").is_none() {
        let now = exec.ask(&request, "SELECT CAST(@@timestamp AS BINARY) LIMIT 1").await?;
        request.fix(
            exec.vars,
            "timestamp",
            &String::from_utf8_lossy(now.cell(0).unwrap_or_default()),
        );
    }
    Ok(request)
}

/// The results of the expressions of every [`Placement::Weigh`].
pub(super) async fn weigh(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    placements: &[Placement],
) -> Result<HashMap<String, Vec<u8>>, Failure> {
    let wanted = placements.iter().filter_map(|placement| {
        if let Placement::Weigh(sql) = placement { Some(sql.as_str()) } else { None }
    });
    let wanted: Vec<&str> = wanted.collect::<BTreeSet<_>>().into_iter().collect();
    let mut weights = HashMap::new();
    for batch in wanted.chunks(BATCH) {
        let rows = exec.ask(request, &format!("SELECT {} LIMIT 1", batch.join(" w,"))).await?;
        weights.extend(
            batch
                .iter()
                .enumerate()
                .filter_map(|(column, sql)| Some(((*sql).to_owned(), rows.cell(column)?.to_vec()))),
        );
    }
    Ok(weights)
}

/// Stores the cells in a temporary copy of their column, so rounding, truncation, defaults,
/// conversions and their errors are all MySQL's own.
pub(super) async fn store_and_read(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    question: Question<'_>,
) -> Result<Rows, Failure> {
    if !request.plan.scan.effects.assigns.is_empty() {
        return Err(unsupported(
            "assigning a user variable in an INSERT whose shard key must be computed",
        )
        .into());
    }
    let reads_insert_id = |cell: &&Cell| matches!(cell, Cell::Given(span, _) if span.clone().any(|at| request.text.is(at, "LAST_INSERT_ID")));
    if request.plan.scan.effects.sets_insert_id && question.cells.iter().any(reads_insert_id) {
        return Err(
            unsupported("LAST_INSERT_ID in a shard key while the same INSERT sets it").into()
        );
    }
    // Without autocommit the temporary table would start a transaction on a shard of its own.
    let request = request.with_membership(Membership::Autocommits);
    let id = exec.any_connection(&request).await?;
    let answer = use_scratch_table(exec, &request, id, &question).await;
    let lease = exec.lease(id)?;
    if lease.execute("DROP TEMPORARY TABLE IF EXISTS _shardgate_keys").await.is_err() {
        lease.set_broken();
    }
    let answer = exec.end_question(id, answer).await;
    exec.release_free();
    answer.and_then(|rows| match rows.rows.len() == question.cells.len() {
        true => Ok(rows),
        false => Err(Code::GENERAL.with("MySQL did not evaluate every shard key").into()),
    })
}

async fn use_scratch_table(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    id: ConnId,
    question: &Question<'_>,
) -> Result<Rows, Failure> {
    let table = encoded(request.text, question.table)?;
    let column = encoded(request.text, question.column)?;
    let create = [
        b"CREATE TEMPORARY TABLE _shardgate_keys (_row INT PRIMARY KEY) SELECT 0 _row, ",
        &*column,
        b" FROM ",
        &table,
        b" LIMIT 0",
    ];
    exec.lease(id)?.execute(create.concat()).await?;
    let mut insert = request.splice();
    insert
        .push(if question.ignore { "INSERT IGNORE" } else { "INSERT" })
        .push(" INTO _shardgate_keys (_row, ")
        .push(&column)
        .push(") VALUES ");
    for (number, cell) in question.cells.iter().enumerate() {
        insert.push(format!("{}({number},", if number == 0 { "" } else { "," }));
        match cell {
            Cell::Given(span, _) if question.null_as_zero => {
                insert.push("IFNULL(").copy(span.clone()).push(",0)")
            }
            Cell::Given(span, _) => insert.copy(span.clone()),
            Cell::Absent | Cell::Default(_) => insert.push("DEFAULT"),
        }
        .push(")");
    }
    exec.run_piece(request, id, &insert.finish()).await?;
    let lease = exec.lease(id)?;
    let from = format!(" v FROM _shardgate_keys) k ORDER BY _row LIMIT {}", question.cells.len());
    Ok(lease
        .query(
            [
                b"SELECT ",
                question.select.as_bytes(),
                b" FROM (SELECT _row, ",
                &column,
                from.as_bytes(),
            ]
            .concat(),
        )
        .await?
        .0)
}
