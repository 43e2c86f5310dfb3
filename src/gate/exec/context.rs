//! One context for a statement: its hints, its clock and what it reads of the server are fixed once,
//! and every statement that is derived from it runs under them.

use super::Executor;
use crate::backend::failure::{Failure, Origin};
use crate::gate::session::request::Request;
use crate::sql::mode::SqlMode;
use crate::sql::quote;
use crate::sql::splice::Edit;
use crate::wire::codec::Malformed;
use crate::wire::field;

/// The most values in one question.
const BATCH: usize = 500;

/// For a statement that goes to each shard with its own hints. Only one of those concerns the gate.
pub async fn for_shards<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'a>,
) -> Result<Request<'a>, Failure> {
    let scan = &request.plan.scan;
    match scan.server_values.is_empty()
        && !scan.set_vars.names.iter().any(|name| name == "sql_select_limit")
    {
        true => with_one_clock(exec, request).await,
        false => fixed(exec, request).await,
    }
}

/// For a statement of which others are made.
pub async fn fixed<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'a>,
) -> Result<Request<'a>, Failure> {
    let mut request = request.clone();
    if request.has_context {
        return with_one_clock(exec, &request).await;
    }
    fix_hints(exec, &mut request).await?;
    let mut request = with_one_clock(exec, &request).await?;
    splice_server_values(exec, &mut request).await?;
    request.has_context = true;
    Ok(request)
}

/// Makes `NOW()` the same on every shard, as it is throughout one statement in MySQL.
pub async fn with_one_clock<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'a>,
) -> Result<Request<'a>, Failure> {
    let mut request = request.clone();
    let reads_clock = request.plan.scan.effects.reads_clock || request.plan.is_broadcast();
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

/// Has MySQL say what each `SET_VAR` comes to. It passes over a wrong one, and adjusts some values.
async fn fix_hints(exec: &mut Executor<'_>, request: &mut Request<'_>) -> Result<(), Failure> {
    let set_vars = &request.plan.scan.set_vars;
    for name in &set_vars.names {
        let value = format!("CAST(@@SESSION.{name} AS BINARY) LIMIT 1");
        let before = match exec.ask(request, format!("SELECT {value}")).await {
            Ok(rows) => rows,
            // No session has such a variable.
            Err(failure)
                if failure.origin == Origin::Tablet
                    && matches!(failure.error.code.0, 1193 | 1238 | 1064) =>
            {
                continue;
            }
            Err(failure) => return Err(failure),
        };
        let hinted = [b"SELECT /*+ ", &*set_vars.hints, b"*/ ", value.as_bytes()].concat();
        let after = exec.ask(request, hinted).await?;
        let Some(value) = after.cell(0).filter(|value| Some(*value) != before.cell(0)) else {
            continue;
        };
        let value = String::from_utf8_lossy(value);
        // A hint takes effect when the statement has been read.
        let value = match (name.as_str(), &*value) {
            ("sql_mode", mode) => SqlMode(mode).reading_as(request.sql_mode(exec.vars)),
            ("sql_safe_updates", "1") => "ON".into(),
            (_, value) => value.into(),
        };
        request.fix(exec.vars, name, &value);
    }
    Ok(())
}

/// Asks one server for the system variables and the like, and puts its values in their place.
async fn splice_server_values(
    exec: &mut Executor<'_>,
    request: &mut Request<'_>,
) -> Result<(), Failure> {
    let mut edits = Vec::new();
    for spans in request.plan.scan.server_values.chunks(BATCH) {
        let sources: Vec<&[u8]> =
            spans.iter().map(|span| request.text.source(span.clone())).collect();
        let asked = |source: &&[u8]| {
            [b"IF(0, ", *source, b", NULL), CAST(", source, b" AS BINARY)"].concat()
        };
        let list = sources.iter().map(asked).collect::<Vec<_>>().join(&b',');
        let hints = &request.plan.scan.set_vars.hints;
        let head = if hints.is_empty() { Vec::new() } else { [b"/*+ ", &**hints, b"*/ "].concat() };
        let rows = exec.ask(request, [b"SELECT ", &*head, &list, b" LIMIT 1"].concat()).await?;
        for (number, (span, source)) in spans.iter().zip(sources).enumerate() {
            let column = rows.columns.get(2 * number).ok_or(Malformed)?;
            let digits = |value| String::from_utf8_lossy(value).into_owned();
            let value = match (rows.cell(2 * number + 1), column.kind) {
                (None, _) => "NULL".into(),
                (Some(value), field::LONGLONG) if column.is_unsigned() => {
                    format!("CAST({} AS UNSIGNED)", digits(value))
                }
                (Some(value), field::LONGLONG | field::DOUBLE) => digits(value),
                (Some(value), _) => quote::bytes("utf8mb4", value),
            };
            // The original stays, for its type and for any warning that it earns.
            edits.push(Edit::new(
                span.clone(),
                [b"IF(1, ", value.as_bytes(), b", ", source, b")"].concat(),
            ));
        }
    }
    if !edits.is_empty() {
        request.add_edits(edits);
    }
    Ok(())
}
