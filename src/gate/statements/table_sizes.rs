//! `information_schema.tables` and `SHOW TABLE STATUS` on a sharded keyspace. The gate adds up the
//! shards' sizes, and one shard answers the statement with those sums.

use crate::gate::client::ExecResult;
use crate::gate::exec::{self, Executor};
use crate::gate::session::request::Request;
use crate::routing::sizes::{self, QUESTION, Size, Sizes};
use crate::sql::quote;
use crate::sql::splice::Edit;
use crate::sql::table_sizes::Question;
use crate::wire::error::Code;

/// Programs ask these to learn whether a table exists, so a shard that is down earns only a warning.
pub(super) async fn read(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    question: &Question,
) -> ExecResult {
    let keyspace = request.keyspace;
    let sql = format!("{QUESTION}{} LIMIT {}", quote::text(&keyspace.name), u64::MAX);
    let (up, mut missing): (Vec<_>, Vec<_>) = (request.serving().shards.iter())
        .partition(|shard| shard.pick(request.tablet_type, 0, &[]).is_some());
    let questions = Vec::from_iter(up.iter().map(|shard| (*shard, sql.clone().into_bytes())));
    let mut sum = Sizes::new();
    for (shard, answer) in up.into_iter().zip(exec.ask_aside(request, &questions).await?) {
        match answer {
            Ok(answer) => {
                let parts = answer.rows.iter().filter_map(Size::parse).collect();
                sizes::add_shard(&mut sum, &keyspace.record.vschema, &shard.id.shard, &parts);
            }
            Err(_) => missing.push(shard),
        }
    }
    let mut edits = question.edits(request.text, &keyspace.name, &sizes::as_json(&sum));
    edits.extend(request.edits.iter().cloned());
    let mut end =
        exec::run(exec, &Request { edits: Edit::settle(edits), ..request.clone() }).await?;
    for shard in missing {
        let words =
            format!("shard {} does not answer, so the sizes of tables lack its part", shard.id);
        exec.vars.diagnostics.warn(&Code::GENERAL.with(words), &mut end);
    }
    Ok(end)
}
