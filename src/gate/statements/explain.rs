//! `VEXPLAIN`: how a statement would run, on which shards, and the SQL that each would get.
//! It runs nothing and takes no id.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;

use crate::backend::failure::Failure;
use crate::gate::exec::derived::Derived;
use crate::gate::exec::gather::{self, GatherPlan, fetch};
use crate::gate::exec::{Executor, merge, route, scatter};
use crate::gate::session::request::{Bindings, Request};
use crate::health::shard::Shard;
use crate::routing::gather::{Fallbacks, Output};
use crate::routing::insert::{Cell, Destination, Fill, Fills, InsertPlan};
use crate::routing::key::{Placement, Purpose};
use crate::routing::plan::{Route, Tier};
use crate::sql::control::{Verb, syntax_error};
use crate::sql::directives::Directives;
use crate::sql::text::Text;
use crate::wire::rows::Rows;

type Steps = Vec<Vec<String>>;

const LATER: &str = "known when it runs";

pub fn rows(steps: Steps) -> Rows {
    Rows::of_text(&["Keyspace", "Route", "Shard", "Query"], steps)
}

fn step(keyspace: &str, route: &str, shard: &str, sql: &[u8]) -> Vec<String> {
    vec![
        keyspace.into(),
        route.into(),
        shard.into(),
        String::from_utf8_lossy(sql.trim_ascii()).into(),
    ]
}

fn on_each(request: &Request<'_>, route: &str, shards: &[&Arc<Shard>], sql: &[u8]) -> Steps {
    shards
        .iter()
        .map(|shard| step(&request.keyspace.name, route, &shard.id.shard.to_string(), sql))
        .collect()
}

/// For the statement from token `start` on.
pub(super) async fn vexplain(
    exec: &mut Executor<'_>,
    outer: &Text<'_>,
    start: usize,
    bindings: Bindings<'_>,
) -> Result<Rows, Failure> {
    let tokens = outer.tokens.get(start..).unwrap_or_default();
    let first = tokens.first().ok_or_else(|| syntax_error(outer, start))?;
    let text = Text { tokens, start: first.start as usize, ..*outer };
    explain(exec, &text, bindings, None).await.map(rows)
}

/// With `route`, the statement is a step of a gather.
fn explain<'a>(
    exec: &'a mut Executor<'_>,
    text: &'a Text<'a>,
    bindings: Bindings<'a>,
    route: Option<&'a str>,
) -> LocalBoxFuture<'a, Result<Steps, Failure>> {
    Box::pin(async move {
        let (view, plan) = exec.plan(text).await?;
        if matches!(plan.verb, Verb::Control(_)) {
            return Ok(vec![step("", "gate", "", text.sql())]);
        }
        let directives = &Directives { allow_scatter: true, ..Directives::default() };
        let request = &Request { directives, ..exec.request(text, bindings, &plan, &view)? };
        match route {
            Some(route) => Ok(on_each(
                request,
                route,
                &fetch::fetch_shards(exec, request, false).await?,
                &request.whole().sql,
            )),
            None => explain_route(exec, request).await,
        }
    })
}

async fn explain_route(exec: &mut Executor<'_>, request: &Request<'_>) -> Result<Steps, Failure> {
    let serving = request.serving();
    let (route, shards) = match &request.plan.route {
        Route::Insert(insert) => return Ok(explain_insert(exec, request, insert)),
        Route::Gather => return explain_gather(exec, request).await,
        Route::Unreadable => return Err(syntax_error(request.text, 0).into()),
        Route::Any
            if request.targeted.is_some() || !request.model().is_some_and(|model| model.spread) =>
        {
            ("pass-through", vec![exec.any_shard(request)])
        }
        Route::Any => ("any shard", vec![exec.any_shard(request)]),
        Route::At(id) => ("one shard", vec![serving.shard_of(id)]),
        Route::All | Route::Broadcast(_) => ("every shard", serving.shards.iter().collect()),
        Route::Keyed(keyed) => match route::reach(exec, request, keyed).await? {
            (shards, None) => ("one shard", shards),
            (shards, Some(Tier::Scatter)) => {
                return Ok(on_each(
                    request,
                    "scatter",
                    &shards,
                    &scatter::with_limit(exec, request)?.0.whole().sql,
                ));
            }
            (shards, Some(Tier::Merge)) => match merge::plan(exec, request)? {
                Some(merge) => {
                    return Ok(on_each(request, "merge", &shards, &merge.statement.sql));
                }
                None => return explain_gather(exec, request).await,
            },
            (_, Some(Tier::Gather)) => return explain_gather(exec, request).await,
        },
    };
    Ok(on_each(request, route, &shards, &request.whole().sql))
}

async fn explain_gather(exec: &mut Executor<'_>, request: &Request<'_>) -> Result<Steps, Failure> {
    let gather = match gather::plan(exec, request, Fallbacks::default()).await? {
        GatherPlan::Planned(gather) => gather,
        GatherPlan::Expanded(statement) => {
            let derived = Derived::new(request, statement, true)?;
            return explain(exec, &derived.lexed.text(), derived.bindings(), None).await;
        }
    };
    let mut steps = Vec::new();
    let limit = exec.caller.gate.settings().gather.rows.saturating_add(1);
    for copy in &gather.copies {
        let derived =
            Derived::new(request, copy.fetch(limit, |_| None).unwrap_or_default(), false)?;
        steps.extend(
            explain(
                exec,
                &derived.lexed.text(),
                derived.bindings(),
                Some(&format!("gather into {}", copy.name)),
            )
            .await?,
        );
    }
    steps.extend(on_each(
        request,
        "gather: run",
        &[exec.any_shard(request)],
        &gather.statement.sql,
    ));
    let later = |sql: &[u8]| step(&request.keyspace.name, "gather: write", LATER, sql);
    match &gather.output {
        Output::Reply => {}
        Output::Insert(staging) => {
            steps.push(later(&[&staging.head.sql, "…".as_bytes(), &staging.tail.sql].concat()))
        }
        Output::Change(targets) => steps.extend(
            targets.iter().map(|target| later(&[&target.head.sql, " …".as_bytes()].concat())),
        ),
    }
    Ok(steps)
}

fn explain_insert(exec: &Executor<'_>, request: &Request<'_>, plan: &InsertPlan) -> Steps {
    let map = &request.serving().map;
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for row in &plan.rows {
        let placement = match (&plan.destination, &row.key) {
            (Destination::At(id), _) => Placement::At(id.clone()),
            (Destination::Keyed(key), Cell::Given(_, Some(value))) => {
                key.place(&request.value(*value, exec.vars), Purpose::Store, exec.vars.charsets())
            }
            _ => Placement::Unsure,
        };
        let shard = if let Placement::At(id) = placement { Some(map.find(&id)) } else { None };
        groups.entry(shard).or_default().push(row);
    }
    let later = |absent: bool| absent.then(|| Fill::Sql("?".into()));
    let first = plan.rows.first();
    let fills = Fills {
        id: later(plan.id.is_some() && first.is_some_and(|row| row.id == Cell::Absent)),
        key: later(
            plan.key().is_some()
                && !plan.key_is_id()
                && first.is_some_and(|row| row.key == Cell::Absent),
        ),
    };
    let row = |(shard, rows): (Option<usize>, Vec<_>)| {
        let mut splice = request.splice();
        plan.write(&mut splice, rows.into_iter().map(|row| (row, &fills)), false);
        let shard = shard.map_or(LATER.into(), |index| map.names()[index].to_string());
        step(&request.keyspace.name, "by row", &shard, &splice.finish().sql)
    };
    groups.into_iter().map(row).collect()
}
