//! Runs DDL on every shard. [`crate::schema`] checks it before, and records it after.

use std::sync::Arc;

use super::temporary;
use super::transaction::commit_before;
use crate::backend::failure::{Failure, Progress};
use crate::catalog::Directory;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::relay::RowWindow;
use crate::gate::exec::{Executor, OnFailure, Order, Part, total, with_one_clock};
use crate::gate::session::Session;
use crate::gate::session::request::{Membership, Request};
use crate::health::shard::Shard;
use crate::routing::op::Tier;
use crate::routing::schema::ObjectNames;
use crate::schema::pending::{self, PendingTable};
use crate::schema::record::AppliedDdl;
use crate::schema::{checks, objects, record, turn};
use crate::sql::ddl::{Action, Ddl, only_switches_keys};
use crate::task::log_failure;
use crate::topology::live::Lock;
use crate::wire::error::Code;

/// What has become of DDL that at least one shard has.
struct Sent<'a> {
    outcome: ExecResult,
    /// If some shards lack it: one that has it.
    only_on: Option<&'a Shard>,
}

pub(super) async fn ddl(session: &mut Session, request: &Request<'_>) -> ExecResult {
    let text = request.text;
    let keyspace = request.keyspace;
    let ddl = Ddl::of(text);
    if temporary::is_temporary(&session.vars, request, &ddl)? {
        session.caller.require_write(&keyspace.name)?;
        return temporary::temporary_ddl(session, request, &ddl).await;
    }
    let action = Action::of(text);
    if let Ddl::Database(name) = &ddl
        && (action == Action::Drop
            || (action == Action::Create && name.as_deref() != Some(&keyspace.name)))
    {
        let message =
            "Access denied; a database is a keyspace here: see `shardgate keyspace create`";
        return Err(Code::DATABASE_DENIED.with(message).into());
    }
    session.caller.require_write(&keyspace.name)?;
    keyspace.record.check_no_workflow("DDL").map_err(|why| Code::GENERAL.with(why))?;
    commit_before(session, request).await?;
    let exec = &mut session.executor();
    let request = &request.with_membership(Membership::Outside);
    if !only_switches_keys(text) {
        return change_schema(exec, request, &ddl).await;
    }
    let shards = named_shards(request)?.unwrap_or_else(|| routed_shards(exec, request));
    let pending = exec.caller.gate.directory.begin_ddl(&keyspace.name);
    let end = on_shards(exec, request, &shards).await?.outcome?;
    if shards.len() == request.serving().shards.len() {
        pending.set_followed();
    }
    Ok(end)
}

async fn change_schema(exec: &mut Executor<'_>, request: &Request<'_>, ddl: &Ddl) -> ExecResult {
    let text = request.text;
    let keyspace = request.keyspace;
    let directory = &exec.caller.gate.directory;
    let is_sharded = keyspace.record.vschema.sharded && request.targeted.is_none();
    let named = named_shards(request)?;
    let _locks = if is_sharded { take_turn(exec, request, ddl).await? } else { Vec::new() };
    let before = directory.model(&keyspace.name)?;
    let ddl = before.respell(ddl);
    // DDL that is being finished was checked, and recorded, when it first ran.
    let is_managed = is_sharded && named.is_none();
    if is_managed
        && let Err(refusal) = checks::check(directory, keyspace, text, &ddl, &before).await
    {
        exec.check_syntax(request).await?;
        return Err(refusal);
    }
    let shards = named.unwrap_or_else(|| routed_shards(exec, request));
    let mut request = request.clone();
    if shards.len() > 1 && matches!(ddl, Ddl::AlterTable(..)) {
        // A new column's default fills the rows of every copy of a reference table.
        request = with_one_clock(exec, &request).await?;
    }
    let new_table =
        if is_managed { PendingTable::begin(directory, &before, &ddl).await? } else { None };
    let pending = directory.begin_ddl(&keyspace.name);
    let sent = on_shards(exec, &request, &shards).await;
    let end_note = async || {
        if let Some(table) = &new_table {
            log_failure("end a CREATE TABLE", table.end(directory).await);
        }
    };
    if sent.as_ref().is_err_and(|failure| failure.progress != Progress::OutcomeUnknown) {
        end_note().await;
    }
    let Sent { mut outcome, only_on } = sent?;
    let changed = objects::changed_by(&ddl, &before);
    let refreshed = refresh(directory, &keyspace.name, changed.as_ref()).await;
    let is_everywhere = outcome.is_ok() && shards.len() == request.serving().shards.len();
    if refreshed.is_ok() && is_everywhere && Action::of(text) != Action::Truncate {
        pending.set_followed();
    }
    let applied = AppliedDdl { keyspace, ddl: &ddl, before: &before, only_on };
    let warnings = match refreshed {
        // A sweep reads the schema if that has failed.
        _ if !is_managed => Ok(Vec::new()),
        Ok(()) => record::record(directory, &exec.caller.gate.ids, applied).await,
        Err(error) => Err(error),
    };
    directory.announce_ddl(&keyspace.name, changed.as_ref()).await;
    let warnings = warnings.map_err(|error| {
        Code::GENERAL.with(format!(
            "the DDL ran, but the VSchema is not updated ({error:#}); check it with `shardgate vschema show`"
        ))
    })?;
    end_note().await;
    let mut unused = ResultEnd::default();
    for warning in warnings {
        let end = outcome.as_mut().unwrap_or(&mut unused);
        exec.vars.diagnostics.warn(&Code::GENERAL.with(warning), end);
    }
    outcome
}

/// Waits for earlier DDL on the same objects, and makes the view show them as they are now.
async fn take_turn(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    ddl: &Ddl,
) -> Result<Vec<Lock>, Failure> {
    let keyspace = request.keyspace;
    let directory = &exec.caller.gate.directory;
    exec.release_free();
    exec.wait_for_primaries(request, &Vec::from_iter(&request.serving().shards)).await?;
    let locks = match exec.has_locked_tables() {
        true => exec.client.unless_killed(turn::go_first(directory, keyspace, ddl)).await??,
        false => exec.client.unless_killed(turn::wait(directory, keyspace, ddl)).await??,
    };
    // A workflow may have begun during the wait.
    let snapshot = directory.topology.snapshot();
    let record = snapshot.keyspace(&keyspace.name)?;
    record.check_no_workflow("DDL").map_err(|why| Code::GENERAL.with(why))?;
    if !exec.has_locked_tables() {
        pending::finish_earlier(directory, &keyspace.name, ddl).await?;
    }
    let checked = objects::checked_for(request.text, ddl, &directory.model(&keyspace.name)?);
    directory.refresh_named(&keyspace.name, &checked).await?;
    Ok(locks)
}

async fn refresh(
    directory: &Directory,
    keyspace: &str,
    changed: Option<&ObjectNames>,
) -> anyhow::Result<()> {
    match changed {
        Some(names) => directory.refresh_named(keyspace, names).await,
        None => directory.refresh(keyspace).await,
    }
}

fn routed_shards<'a>(exec: &Executor<'_>, request: &Request<'a>) -> Vec<&'a Arc<Shard>> {
    match request.plan.is_for_all_shards() {
        true => request.serving().shards.iter().collect(),
        false => vec![exec.any_shard(request)],
    }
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

/// Sends the DDL to all shards at once. The error means that no shard is known to have changed.
async fn on_shards<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    shards: &[&'a Arc<Shard>],
) -> Result<Sent<'a>, Failure> {
    let statement = request.whole();
    if let [shard] = shards {
        let end = exec.on_shard(request, shard, &statement, &mut RowWindow::relayed()).await?;
        return Ok(Sent { outcome: Ok(end), only_on: None });
    }
    exec.vars.diagnostics.tier = Some(Tier::Scatter);
    // A shard that is down stops it before any has changed.
    exec.connect_all(request, shards, OnFailure::Stop).await?;
    exec.check_not_killed()?;
    // From here on, a client that leaves must not leave the shards different.
    exec.caller.handle.outlive_client();
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let parts: Vec<Part<'_>> = shards.iter().map(|shard| (*shard, &statement)).collect();
    let manner = (Order::AtOnce, OnFailure::Continue);
    let mut outcomes = exec.fan_out(request, &parts, manner, &mut RowWindow::relayed()).await?;
    outcomes.sort_by_key(|(number, _)| *number);
    let mut ends = Vec::new();
    let mut done: Vec<&Shard> = Vec::new();
    let mut failures = Vec::new();
    for (number, outcome) in outcomes {
        match outcome {
            Ok(end) => {
                ends.push(end);
                done.push(shards[number]);
            }
            Err(failure) => failures.push((&**shards[number], failure)),
        }
    }
    if let Some(failure) = explain(&done, &failures) {
        let Some(shard) = done.first() else { return Err(failure) };
        return Ok(Sent { outcome: Err(failure), only_on: Some(shard) });
    }
    // Every shard has the same to say, so the client hears only the first.
    let warnings = ends.first().map_or(0, |end| end.ok.warnings);
    exec.vars.diagnostics.new_conditions.truncate(conditions + usize::from(warnings));
    let mut end = total(request, ends);
    end.ok.warnings = warnings;
    Ok(Sent { outcome: Ok(end), only_on: None })
}

/// The error for DDL that has failed on any shard: MySQL's own, if every shard has refused it.
fn explain(done: &[&Shard], failures: &[(&Shard, Failure)]) -> Option<Failure> {
    let (unknown, failed): (Vec<_>, Vec<_>) =
        failures.iter().partition(|(_, failure)| failure.progress == Progress::OutcomeUnknown);
    let cause = unknown.first().or(failed.first())?.1.clone();
    if done.is_empty() && unknown.is_empty() {
        return Some(cause);
    }
    let unknown: Vec<&Shard> = unknown.iter().map(|(shard, _)| *shard).collect();
    let failed: Vec<&Shard> = failed.iter().map(|(shard, _)| *shard).collect();
    let mut states = Vec::new();
    for (state, shards) in
        [("is applied on", done), ("may be applied on", &unknown), ("failed on", &failed)]
    {
        if !shards.is_empty() {
            let ids = Vec::from_iter(shards.iter().map(|shard| shard.id.to_string()));
            states.push(format!("{state} {}", ids.join(", ")));
        }
    }
    let states = states.join(" but ");
    if done.is_empty() {
        return Some(cause.noting(format!("the DDL {states}")));
    }
    let rest = Vec::from_iter(failures.iter().map(|(shard, _)| shard.id.shard.to_string()));
    let note = format!(
        "the DDL {states}; to finish it, send it again with /*vt+ SHARDS={} */ after its first word{}",
        rest.join(","),
        if unknown.is_empty() { "" } else { ", naming only the shards that lack it" }
    );
    Some(cause.noting(note).with_progress(Progress::Partial))
}
