//! `sql_safe_updates` judges a write by the indexes of its tables, which their copies lack.

use crate::backend::failure::Failure;
use crate::gate::exec::Executor;
use crate::gate::session::request::Request;
use crate::routing::gather::{Gather, Output};
use crate::wire::error::Code;
use crate::wire::rows::Row;

/// Whether a row of `EXPLAIN` shows a table that is written, and that no index can narrow.
fn scans_target(row: &Row) -> bool {
    let cell = |at: usize| row.get(at).and_then(Option::as_deref);
    matches!(cell(1), Some(b"UPDATE" | b"DELETE"))
        && matches!(cell(4), Some(b"ALL" | b"index"))
        && cell(5).is_none()
}

/// Has a shard judge the statement as it is written, and returns the request for the steps that
/// carry it out.
pub(super) async fn checked<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'a>,
    gather: &Gather,
) -> Result<Request<'a>, Failure> {
    let mut request = request.clone();
    let is_on = request.settings(exec.vars).get("sql_safe_updates") == Some("ON");
    // No shard has all the tables of several keyspaces, so there the copies must do.
    if !is_on || matches!(gather.output, Output::Reply) || request.plan.spans_keyspaces() {
        return Ok(request);
    }
    if gather.may_be_unsafe && exec.explain(&request).await?.iter().any(scans_target) {
        let words = "You are using safe update mode and you tried to update a table without a WHERE that uses a KEY column. ";
        return Err(Code::UNSAFE_UPDATE.with(words).into());
    }
    request.fix(exec.vars, "sql_safe_updates", "OFF");
    Ok(request)
}
