//! `VEXPLAIN`: how a statement would run, on which shards, and the SQL that each would get.
//! It runs nothing and takes no id.

use std::sync::Arc;

use futures_util::future::LocalBoxFuture;

use super::temporary;
use crate::backend::failure::Failure;
use crate::catalog::View;
use crate::gate::exec::derived::Derived;
use crate::gate::exec::gather::fetch::planned_shards;
use crate::gate::exec::{Executor, scatter, tree};
use crate::gate::session::request::{Bindings, Lookups, Request};
use crate::health::shard::Shard;
use crate::routing::explain::{Place, Printed, Step};
use crate::routing::key::{KeyColumn, Placement, Purpose};
use crate::routing::op::{Limit, Op};
use crate::routing::planner::{self, PlanError, no_database};
use crate::routing::range::ShardMap;
use crate::schema::checks;
use crate::sql::control::{Verb, syntax_error};
use crate::sql::ddl::{CreateTable, Ddl};
use crate::sql::directives::Directives;
use crate::sql::expr::Constant;
use crate::sql::splice::{Outbound, Splice};
use crate::sql::split::Lexed;
use crate::sql::text::Text;
use crate::wire::error::ServerError;
use crate::wire::rows::Rows;

type Lines = Vec<Vec<String>>;

pub fn rows(lines: Lines) -> Rows {
    Rows::of_text(&["Keyspace", "Route", "Shard", "Query"], lines)
}

fn line(keyspace: &str, route: &str, shard: &str, sql: &[u8]) -> Vec<String> {
    vec![
        keyspace.into(),
        route.into(),
        shard.into(),
        String::from_utf8_lossy(sql.trim_ascii()).into(),
    ]
}

struct Statement<'a>(&'a Executor<'a>, &'a Request<'a>);

impl Printed for Statement<'_> {
    fn text(&self) -> &Text<'_> {
        self.1.text
    }

    fn splice(&self) -> Splice<'_> {
        self.1.splice()
    }

    fn whole(&self) -> Outbound<'_> {
        self.1.whole()
    }

    fn map(&self) -> &ShardMap {
        &self.1.serving().map
    }

    fn passes_through(&self) -> bool {
        self.1.targeted.is_some() || !self.1.model().is_some_and(|model| model.spread)
    }

    fn window(&self, limit: Option<&Limit>) -> Result<(u64, u64), ServerError> {
        scatter::window(self.0, self.1, limit)
    }

    fn place_new_key(&self, key: &KeyColumn, value: Constant) -> Placement {
        key.place(&self.1.value(value, self.0.vars), Purpose::Store, self.0.vars.charsets())
    }

    fn most_gathered_rows(&self) -> u64 {
        self.0.caller.gate.settings().gather.rows
    }
}

/// For the statement from token `start` on.
pub(super) async fn vexplain(
    exec: &mut Executor<'_>,
    outer: &Text<'_>,
    (start, workflow): (usize, Option<&str>),
    bindings: Bindings<'_>,
) -> Result<Rows, Failure> {
    let text = outer.from(start).ok_or_else(|| syntax_error(outer, start))?;
    let mut coming = None;
    if let Some(name) = workflow {
        let keyspace = exec.vars.target.database.as_deref().ok_or_else(no_database)?;
        coming = Some(Arc::new(exec.caller.gate.directory.view_after(keyspace, name)?));
    }
    if let Some((view, rules)) = coming.as_ref().and_then(|view| Some((view, view.rules.as_ref()?)))
    {
        let ruling = rules.ruling(&text, exec.vars.context(view), exec.vars.target.tablet_type)?;
        let lexed = Lexed::whole(ruling.redirect.rewrite(&text), text.dialect)?;
        let database = ruling.redirect.database.clone().or(exec.vars.target.database.clone());
        let selected = std::mem::replace(&mut exec.vars.target.database, database);
        let lines = explain(exec, &lexed.text(), bindings, coming.as_ref()).await;
        exec.vars.target.database = selected;
        return lines.map(rows);
    }
    explain(exec, &text, bindings, coming.as_ref()).await.map(rows)
}

/// Refuses DDL as running it would. Has lines only for a table that is temporary, or made from a query.
async fn explain_ddl(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
) -> Result<Option<Lines>, Failure> {
    let (text, keyspace) = (request.text, request.keyspace);
    let ddl = Ddl::of(text);
    if !temporary::is_temporary(exec.vars, request, &ddl)? {
        let directory = &exec.caller.gate.directory;
        let model = directory.model(&keyspace.name)?;
        checks::check(directory, keyspace, text, &model.respell(&ddl), &model).await?;
        let Ddl::CreateTable(CreateTable { query: Some(start), .. }) = ddl else { return Ok(None) };
        let on_shard = |shard: &Arc<Shard>| {
            line(&keyspace.name, "empty table", &shard.id.shard.to_string(), text.sql())
        };
        let mut lines = Lines::from_iter(request.serving().shards.iter().map(on_shard));
        if let Some(query) = text.from(start) {
            lines.extend(explain(exec, &query, Bindings::None, None).await?);
        }
        return Ok(Some(lines));
    }
    let mut lines = Lines::new();
    let home = temporary::home(exec, request, &ddl);
    if let Ddl::CreateTable(CreateTable { query: Some(start), .. }) = ddl
        && !temporary::is_on(exec, request, home, start).await
        && let Some(query) = text.from(start)
    {
        lines = explain(exec, &query, Bindings::None, None).await?;
    }
    let shard = home.id.shard.to_string();
    lines.push(line(&keyspace.name, "temporary table", &shard, text.sql()));
    Ok(Some(lines))
}

/// `coming` stands in for the present view. The future is boxed since it recurs.
fn explain<'a>(
    exec: &'a mut Executor<'_>,
    text: &'a Text<'a>,
    bindings: Bindings<'a>,
    coming: Option<&'a Arc<View>>,
) -> LocalBoxFuture<'a, Result<Lines, Failure>> {
    Box::pin(async move {
        let (view, plan) = match coming {
            Some(view) => {
                let plan = planner::plan(text, exec.vars.context(view));
                (view.clone(), Arc::new(plan.map_err(PlanError::into_error)?))
            }
            None => exec.plan(text).await?,
        };
        if matches!(plan.verb, Verb::Control(_)) {
            return Ok(vec![line("", "gate", "", text.sql())]);
        }
        let directives = &Directives { allow_scatter: true, ..Directives::default() };
        let lookups = Lookups::Explained;
        let request =
            &Request { directives, lookups, ..exec.request(text, bindings, &plan, &view)? };
        if plan.verb == Verb::Ddl
            && plan.is_for_all_shards()
            && let Some(lines) = explain_ddl(exec, request).await?
        {
            return Ok(lines);
        }
        let leaf = tree::walk(exec, request).await?;
        if let Op::Rewrite(rewrite) = leaf.op() {
            let derived =
                Derived::new(request, rewrite.statement.render(request.splice(), &[]), true)?;
            return explain(exec, &derived.lexed.text(), derived.bindings(), coming).await;
        }
        let mut lines = Vec::new();
        for Step { route, place, sql } in leaf.op().explain(&Statement(exec, request))? {
            let mut keyspace = &request.keyspace.name;
            let shards = match place {
                Place::Reached => leaf.shards.clone(),
                Place::Shard(index) => vec![&request.serving().shards[index]],
                Place::Planned(plan) => {
                    let step = exec.step(request, plan)?;
                    keyspace = &step.keyspace.name;
                    planned_shards(exec, &step, false).await?.0
                }
                Place::Later => {
                    lines.push(line(keyspace, &route, "known when it runs", &sql));
                    continue;
                }
            };
            lines.extend(
                shards
                    .iter()
                    .map(|shard| line(keyspace, &route, &shard.id.shard.to_string(), &sql)),
            );
        }
        Ok(lines)
    })
}
