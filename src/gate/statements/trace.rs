//! `VEXPLAIN TRACE`: runs a read, and in place of its rows gives those of each step, and its time.

use std::time::{Duration, Instant};

use crate::backend::failure::Failure;
use crate::gate::frontend::run_under_rules;
use crate::gate::session::Session;
use crate::gate::session::request::Bindings;
use crate::routing::op::Tier;
use crate::sql::control::{Verb, syntax_error};
use crate::sql::text::Text;
use crate::wire::error::unsupported;
use crate::wire::rows::Rows;

type Line = Vec<String>;

pub fn rows(lines: Vec<Line>) -> Rows {
    Rows::of_text(&["Keyspace", "Route", "Shard", "Rows", "Milliseconds", "Query"], lines)
}

fn line(place: [&str; 3], rows: u64, took: Duration, sql: &[u8]) -> Line {
    let millis = format!("{:.3}", took.as_secs_f64() * 1000.0);
    let sql = String::from_utf8_lossy(sql.trim_ascii()).into();
    place.map(String::from).into_iter().chain([rows.to_string(), millis, sql]).collect()
}

pub(super) async fn trace(
    session: &mut Session,
    outer: &Text<'_>,
    mut bindings: Bindings<'_>,
) -> Result<Rows, Failure> {
    let text = outer.from(2).ok_or_else(|| syntax_error(outer, 2))?;
    let (_, plan) = session.executor().plan(&text).await?;
    if plan.verb != Verb::Query || !plan.reads_only {
        let what = "VEXPLAIN TRACE of anything but a read, since it runs it; use VEXPLAIN PLAN";
        return Err(unsupported(what).into());
    }
    if let Bindings::Binary { cursor, .. } = &mut bindings {
        *cursor = None;
    }
    let began = Instant::now();
    session.vars.diagnostics.trace = Some(Box::default());
    let muted = session.client.mute();
    let outcome = run_under_rules(session, &text, bindings).await;
    session.client.unmute(muted);
    let diagnostics = &mut session.vars.diagnostics;
    let steps = diagnostics.trace.take().unwrap_or_default().steps;
    let route = format!("result ({})", Tier::label_of(diagnostics.tier));
    let place = [plan.keyspace.as_deref().unwrap_or_default(), &route, ""];
    let total = line(place, outcome?.rows.unwrap_or(0), began.elapsed(), text.sql());
    let lines = steps
        .iter()
        .map(|own| line([&own.keyspace, &own.route, &own.shard], own.rows, own.took, &own.sql));
    Ok(rows(lines.chain([total]).collect()))
}
