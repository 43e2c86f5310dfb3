//! Sends DDL to the shards, and says which of them have it.

use std::sync::Arc;

use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ExecResult;
use crate::gate::exec::relay::RowWindow;
use crate::gate::exec::{Executor, OnFailure, Order, Part, total};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::op::Tier;
use crate::routing::range::KeyspaceId;
use crate::sql::splice::Outbound;
use crate::wire::error::Code;

/// What has become of DDL that at least one shard has.
pub struct Sent<'a> {
    pub outcome: ExecResult,
    /// If some shards lack it: one that has it.
    pub only_on: Option<&'a Shard>,
}

pub fn routed_shards<'a>(exec: &Executor<'_>, request: &Request<'a>) -> Vec<&'a Arc<Shard>> {
    match request.plan.is_for_all_shards() {
        true => request.serving().shards.iter().collect(),
        false => vec![exec.any_shard(request)],
    }
}

/// The shards of a `SHARDS` directive.
pub fn named_shards<'a>(request: &Request<'a>) -> Result<Option<Vec<&'a Arc<Shard>>>, Failure> {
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

/// Sends the DDL to all shards at once. The `home` of a whole table goes first, since only its rows
/// can make it fail. The error means that no shard is known to have changed.
pub async fn on_shards<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    statement: &Outbound<'_>,
    (home, mut shards): (Option<KeyspaceId>, Vec<&'a Arc<Shard>>),
) -> Result<Sent<'a>, Failure> {
    if let [shard] = shards[..] {
        let end = exec.on_shard(request, shard, statement, &mut RowWindow::relayed()).await?;
        return Ok(Sent { outcome: Ok(end), only_on: None });
    }
    exec.vars.diagnostics.tier = Some(Tier::Scatter);
    // A shard that is down stops it before any has changed.
    exec.connect_all(request, &shards, OnFailure::Stop).await?;
    exec.check_not_killed()?;
    // From here on, a client that leaves must not leave the shards different.
    exec.caller.handle.outlive_client();
    let conditions = exec.vars.diagnostics.new_conditions.len();
    let is_home = |shard: &Shard| home.as_ref().is_some_and(|id| shard.id.shard.contains(id));
    shards.sort_by_key(|shard| !is_home(shard));
    let mut outcomes = Vec::new();
    if let Some(shard) = shards.first().filter(|shard| is_home(shard)) {
        match exec.on_shard(request, shard, statement, &mut RowWindow::relayed()).await {
            Err(failure) if failure.progress != Progress::OutcomeUnknown => return Err(failure),
            outcome => outcomes.push((0, outcome)),
        }
    }
    let first = outcomes.len();
    let parts: Vec<Part<'_>> = shards[first..].iter().map(|shard| (*shard, statement)).collect();
    let manner = (Order::AtOnce, OnFailure::Continue);
    match exec.fan_out(request, &parts, manner, &mut RowWindow::relayed()).await {
        Ok(rest) => outcomes.extend(rest.into_iter().map(|(at, outcome)| (first + at, outcome))),
        Err(failure) if first == 0 => return Err(failure),
        Err(failure) => outcomes.extend((first..shards.len()).map(|at| (at, Err(failure.clone())))),
    }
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
