//! Runs DDL on every shard. [`crate::schema`] checks it before, and records it after.

use std::sync::Arc;

use super::temporary;
use super::transaction::commit_before;
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::relay::RowWindow;
use crate::gate::exec::{Executor, OnFailure, Order, Part, total, with_one_clock};
use crate::gate::session::Session;
use crate::gate::session::request::{Membership, Request};
use crate::health::shard::Shard;
use crate::routing::plan::Tier;
use crate::schema::record::AppliedDdl;
use crate::schema::{checks, record};
use crate::sql::ddl::Ddl;
use crate::wire::error::Code;

pub(super) async fn ddl(session: &mut Session, request: &Request<'_>) -> ExecResult {
    let text = request.text;
    let keyspace = request.keyspace;
    let ddl = Ddl::of(text);
    if temporary::is_temporary(session, request, &ddl)? {
        session.caller.require_write(&keyspace.name)?;
        return temporary::temporary_ddl(session, request, &ddl).await;
    }
    if let Ddl::Database(name) = &ddl
        && (text.is(0, "DROP") || (text.is(0, "CREATE") && name.as_deref() != Some(&keyspace.name)))
    {
        let message =
            "Access denied; a database is a keyspace here: see `shardgate keyspace create`";
        return Err(Code::DATABASE_DENIED.with(message).into());
    }
    session.caller.require_write(&keyspace.name)?;
    keyspace.record.check_no_workflow("DDL").map_err(|why| Code::GENERAL.with(why))?;
    commit_before(session, request).await?;
    let exec = &mut session.executor();
    let directory = &exec.caller.gate.directory;
    let is_sharded = keyspace.record.vschema.sharded && request.targeted.is_none();
    let named = named_shards(request)?;
    let mut _table_locks = Vec::new();
    if is_sharded {
        exec.release_free();
        exec.wait_for_primaries(request, &Vec::from_iter(&request.serving().shards)).await?;
        let locking = directory.lock_tables(&keyspace.name, record::entries_changed_by(&ddl));
        _table_locks = exec.client.unless_killed(locking).await??;
        directory.refresh(&keyspace.name).await?;
    }
    let before = directory.model(&keyspace.name)?;
    let ddl = before.respell(&ddl);
    // DDL that is being finished was checked, and recorded, when it first ran.
    let is_managed = is_sharded && named.is_none();
    if is_managed
        && let Err(refusal) = checks::check(directory, keyspace, text, &ddl, &before).await
    {
        exec.check_syntax(request).await?;
        return Err(refusal);
    }
    let shards = match named {
        Some(shards) => shards,
        None if request.plan.is_for_all_shards() => request.serving().shards.iter().collect(),
        None => vec![exec.any_shard(request)],
    };
    let mut request = request.with_membership(Membership::Outside);
    if shards.len() > 1 && matches!(ddl, Ddl::AlterTable(..)) {
        // A new column's default fills the rows of every copy of a reference table.
        request = with_one_clock(exec, &request).await?;
    }
    let mut outcome = on_shards(exec, &request, &shards).await?;
    let applied = AppliedDdl { keyspace, text, ddl: &ddl, before: &before };
    let warnings = match is_managed {
        true => record::record(directory, &exec.caller.gate.ids, applied).await.map_err(|error| {
            Code::GENERAL.with(format!("the DDL ran, but the VSchema is not updated ({error:#}); check it with `shardgate vschema show`"))
        })?,
        // The next statement reads the schema if this fails.
        false => directory.refresh(&keyspace.name).await.map(|()| Vec::new()).unwrap_or_default(),
    };
    directory.announce_ddl(&keyspace.name).await;
    let mut unused = ResultEnd::default();
    for warning in warnings {
        let end = outcome.as_mut().unwrap_or(&mut unused);
        exec.vars.diagnostics.warn(&Code::GENERAL.with(warning), end);
    }
    outcome
}

/// The shards of a `SHARDS` directive.
fn named_shards<'a>(request: &Request<'a>) -> Result<Option<Vec<&'a Arc<Shard>>>, Failure> {
    let Some(names) = &request.directives.shards else { return Ok(None) };
    let all = &request.serving().shards;
    let is_named = |shard: &Shard, name: &String| {
        name.parse().is_ok_and(|name| shard.id.shard.same_range(&name))
    };
    if let Some(name) = names.iter().find(|name| !all.iter().any(|shard| is_named(shard, name))) {
        let words =
            format!("SHARDS names `{name:.64}`, which does not serve; see SHOW VITESS_SHARDS");
        return Err(Code::WRONG_ARGUMENTS.with(words).into());
    }
    Ok(Some(all.iter().filter(|shard| names.iter().any(|name| is_named(shard, name))).collect()))
}

/// The outer error means that no shard is known to have changed. The first shard goes alone, so that
/// a mistake in the statement stops there; the others then go at once.
async fn on_shards(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    shards: &[&Arc<Shard>],
) -> Result<ExecResult, Failure> {
    let statement = request.whole();
    let Some((first, rest)) = shards.split_first() else { return Ok(Ok(ResultEnd::default())) };
    if rest.is_empty() {
        return exec.on_shard(request, first, &statement, &mut RowWindow::relayed()).await.map(Ok);
    }
    exec.vars.diagnostics.tier = Some(Tier::Scatter);
    // A shard that is down stops it before any has changed.
    exec.connect_all(request, shards, OnFailure::Stop).await?;
    let on_first = exec.on_shard(request, first, &statement, &mut RowWindow::relayed()).await;
    let on_first = on_first.map_err(|failure| match failure.progress {
        Progress::OutcomeUnknown => failure.noting("no other shard has the DDL"),
        _ => failure,
    })?;
    // From here on, a client that leaves must not leave the shards different.
    exec.caller.handle.outlive_client();
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let parts: Vec<Part<'_>> = rest.iter().map(|shard| (*shard, &statement)).collect();
    let manner = (Order::AtOnce, OnFailure::Continue);
    let mut outcomes = exec.fan_out(request, &parts, manner, &mut RowWindow::relayed()).await?;
    outcomes.sort_by_key(|(number, _)| *number);
    exec.vars.diagnostics.new_conditions.truncate(conditions);
    let warnings = on_first.ok.warnings;
    let mut ends = vec![on_first];
    let mut done = vec![*first];
    let mut failed = Vec::new();
    let mut cause = None;
    for (number, outcome) in outcomes {
        match outcome {
            Ok(end) => {
                ends.push(end);
                done.push(rest[number]);
            }
            Err(failure) => {
                cause.get_or_insert(failure);
                failed.push(rest[number]);
            }
        }
    }
    let Some(cause) = cause else {
        let mut end = total(request, ends);
        end.ok.warnings = warnings;
        return Ok(Ok(end));
    };
    let list = |shards: &[&Arc<Shard>], prefix: &str, separator| {
        Vec::from_iter(shards.iter().map(|shard| format!("{prefix}{}", shard.id.shard)))
            .join(separator)
    };
    let prefix = format!("{}/", request.keyspace.name);
    let note = format!(
        "the DDL is applied on {} but failed on {}; to finish it, send it again with /*vt+ SHARDS={} */ after its first word",
        list(&done, &prefix, ", "),
        list(&failed, &prefix, ", "),
        list(&failed, "", ",")
    );
    Ok(Err(cause.noting(note).with_progress(Progress::Partial)))
}
