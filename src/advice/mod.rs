//! Says what a layout would do to a keyspace before its rows move: `shardgate plan`, and the same check
//! for a workflow. It reads a [`survey`], may [`propose`] a VSchema, and judges each of the [`subjects`].

mod cascades;
mod propose;
mod subjects;
mod survey;
mod tables;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use self::cascades::outside_key;
use self::propose::{Proposal, candidates, propose};
use self::subjects::{Problem, Trial, What};
use self::survey::{Sampler, Survey, top_share};
pub use self::tables::{Asked, TablesVerdict, check_tables};
use crate::routing::constraints::Constraints;
use crate::routing::forecast::Route;
use crate::routing::model::{Distribution, Model};
use crate::routing::range::{ShardMap, ShardName};
use crate::routing::vschema::{Layout, VSchema};
use crate::topology::workflow::{EventSite, Provisions, Workflow};
use crate::vstream::placer::{Placer, RemoteEvaluator};
use crate::workflow::inventory::Inventory;
use crate::workflow::traffic::list;
use crate::workflow::{SOURCE_TYPES, WorkflowContext};

const DEFAULT_SHARDS: u16 = 4;
/// A workflow names so many of the things that would stop working.
const MAX_WARNINGS: usize = 100;

/// What `plan --json` prints. Fields may be added, never renamed.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub vschema: VSchema,
    /// How many even shards the skew is for.
    pub shards: u16,
    pub tables: Vec<TableReport>,
    /// The share of the statements that would take each route.
    pub routes: BTreeMap<Route, f64>,
    pub spanning_writes: f64,
    /// The most frequent first.
    pub statements: Vec<StatementReport>,
    pub problems: Vec<Problem>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TableReport {
    pub table: String,
    pub rows: u64,
    pub bytes: u64,
    /// `sharded`, `reference`, `whole` or `none`.
    pub layout: String,
    pub key: Vec<String>,
    pub reason: String,
    /// The shares of its rows that have the commonest key, and that the fullest shard would get.
    pub commonest_key: Option<f64>,
    pub fullest_shard: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StatementReport {
    pub sql: String,
    pub count: u64,
    pub route: Route,
    pub spans_shards: bool,
}

fn keys_of(model: &Model) -> Result<Constraints<'_>> {
    Constraints::of(model).context("its schema cannot be read")
}

/// What works now and would not under this model, and what keeps a reshard from starting.
fn problems_of(
    survey: &Survey,
    coming: &Model,
    is_asked: impl Fn(&&subjects::Subject) -> bool,
) -> Vec<Problem> {
    let [now, then] = [&survey.model, coming].map(|model| Trial::new(model, &survey.catalog));
    let is_placed = |table: &String| coming.vschema.layout(table).is_some();
    let problem = |subject: &subjects::Subject| {
        let problem = then.problem(subject)?;
        let is_table = matches!(subject.what, What::Table(_));
        let is_old = survey.model.spread
            && !matches!(subject.what, What::Event(_))
            && now.problem(subject).is_some();
        // A table that has no entry is named once, and not again for each of its uses.
        ((problem.stops_reshard || !is_old) && (is_table || subject.tables.iter().all(is_placed)))
            .then_some(problem)
    };
    survey.subjects.iter().filter(is_asked).filter_map(problem).collect()
}

fn judge(survey: &Survey, Proposal { vschema, mut reasons }: Proposal, shards: u16) -> Report {
    let coming = &survey.coming(vschema.clone());
    let mut report = Report { shards, ..Report::default() };
    let (trial, mut runs, mut writes) = (Trial::new(coming, &survey.catalog), 0.0, 0.0);
    for subject in &survey.subjects {
        let What::Statement(lexed, count) = &subject.what else { continue };
        let (forecast, weight) = (trial.forecast(lexed).ok(), *count as f64);
        let (route, spans_shards) =
            forecast.map_or((Route::Refused, false), |own| (own.route, own.spans));
        runs += weight;
        writes += if forecast.is_some_and(|own| own.writes) { weight } else { 0.0 };
        report.spanning_writes += if spans_shards { weight } else { 0.0 };
        *report.routes.entry(route).or_default() += weight;
        report.statements.push(StatementReport {
            sql: subject.name.clone(),
            count: *count,
            route,
            spans_shards,
        });
    }
    // Only a statement that is refused has a problem, so no other is planned again.
    let refused = report.statements.iter().filter(|own| own.route == Route::Refused);
    let refused = BTreeSet::from_iter(refused.map(|own| own.sql.as_str()));
    report.problems = problems_of(survey, coming, |subject| {
        !matches!(subject.what, What::Statement(..)) || refused.contains(subject.name.as_str())
    });
    report.routes.values_mut().for_each(|share| *share /= f64::max(runs, 1.0));
    report.spanning_writes /= f64::max(writes, 1.0);
    for (table, facts) in &survey.inventory.tables {
        let layout = match vschema.layout(table) {
            Some(Layout::Keyed { .. }) => "sharded",
            Some(Layout::Reference) => "reference",
            Some(Layout::Pinned(_)) => "whole",
            None => "none",
        };
        report.tables.push(TableReport {
            table: table.clone(),
            rows: facts.rows,
            bytes: facts.bytes,
            layout: layout.into(),
            key: vschema.key_columns(table),
            reason: reasons.remove(table).unwrap_or("as given".into()),
            commonest_key: None,
            fullest_shard: None,
        });
    }
    let moves = |own: &&TableReport| {
        survey.model.spread
            && own.rows > 0
            && survey.model.vschema.layout(&own.table) != vschema.layout(&own.table)
    };
    let moved = list(report.tables.iter().filter(moves).map(|own| format!("`{}`", own.table)));
    if !moved.is_empty() {
        report.notes.push(format!(
            "the rows of {moved} lie otherwise now, and `vschema apply` moves no rows"
        ));
    }
    if survey.unread > 0 {
        report.notes.push(format!(
            "{} shapes of statement are too rare, or too long for MySQL's digests, and are left out unless this gate has run them",
            survey.unread
        ));
    }
    Report { vschema, ..report }
}

/// Judges a VSchema, or proposes one.
pub async fn plan(
    context: &WorkflowContext,
    given: Option<VSchema>,
    shards: Option<u16>,
) -> Result<Report> {
    let shards = shards.unwrap_or(DEFAULT_SHARDS).clamp(2, 256);
    ensure!(
        given.as_ref().is_none_or(|own| own.sharded),
        "sharded: there is nothing to judge unless this is true"
    );
    let mut survey = Survey::read(context, None).await?;
    let (mut sampler, model) =
        (Sampler::connect(context, &survey.shards).await?, survey.model.clone());
    let keys = keys_of(&model)?;
    for table in
        keys.schema.tables.keys().filter(|_| given.is_none()).filter_map(|name| keys.table(name))
    {
        let names =
            Vec::from_iter(candidates(table).into_iter().map(|column| column.name.as_str()));
        if !names.is_empty() {
            let (_, rows) = sampler
                .sample(table.name, &names, survey.rows(table.name))
                .await
                .with_context(|| format!("table `{}`", table.name))?;
            for (at, name) in names.into_iter().enumerate() {
                let share = top_share(rows.iter().map(|row| row.cell(at)));
                survey
                    .commonest
                    .extend(share.map(|share| ((table.name.into(), name.into()), share)));
            }
        }
    }
    let think = move || {
        let proposal = match given {
            Some(vschema) => Proposal { vschema, reasons: BTreeMap::new() },
            None => propose(&survey, keys_of(&survey.model)?),
        };
        anyhow::Ok((judge(&survey, proposal, shards), survey))
    };
    let (mut report, survey) = context.engine.runtime.spawn_blocking(think).await??;
    let (coming, map) = (
        survey.coming(report.vschema.clone()),
        ShardMap::new(ShardName::even_split(shards)).map_err(Error::msg)?,
    );
    let evaluator = &mut RemoteEvaluator::new(
        &context.picker(survey.shards.first().context("there is no shard")?, &SOURCE_TYPES),
    );
    for own in &mut report.tables {
        let Some(Ok(Distribution::Keyed(key))) =
            keys.table(&own.table).map(|found| coming.distribution(found.name, found.table))
        else {
            continue;
        };
        let (table, rows) = sampler
            .sample(&own.table, &Vec::from_iter(own.key.iter().map(String::as_str)), own.rows)
            .await?;
        let ids = Placer::new(&table, key)?.place_all(&Vec::from_iter(&rows), evaluator).await?;
        own.commonest_key = top_share(rows.iter());
        own.fullest_shard = top_share(ids.iter().map(|id| id.as_ref().map(|id| map.find(id))));
    }
    Ok(report)
}

/// What a keyspace's schema means for a workflow.
pub struct Verdict {
    pub provisions: Provisions,
    pub obstacles: Vec<String>,
    /// A line for each thing that would stop working.
    pub warnings: String,
    pub inventory: Inventory,
}

fn provide(survey: &Survey, coming: &Model) -> Result<Provisions> {
    let (keys, trial) = (keys_of(coming)?, Trial::new(coming, &survey.catalog));
    let mut provisions = Provisions::default();
    for table in keys.schema.tables.keys().filter_map(|name| keys.table(name)) {
        provisions.logs_cascades |= table.links().any(|link| cascades::is_cascading(&link));
        provisions.has_triggers |= !table.table.triggers.sources.is_empty();
        provisions.keyless.extend(table.table.is_keyless().then(|| table.name.into()));
    }
    for subject in &survey.subjects {
        match &subject.what {
            What::Cascade(hidden) => provisions.replayed.extend(hidden.tables.iter().cloned()),
            What::Event(source) => {
                let site = trial.site_of_event(keys.schema, source).unwrap_or(EventSite::Nowhere);
                provisions.events.insert(subject.name.clone(), site);
            }
            _ => {}
        }
    }
    for own in
        survey.inventory.defined.iter().filter(|own| own.definer != survey.inventory.own_account)
    {
        let routine = keys
            .schema
            .routines
            .get(&own.name.to_lowercase())
            .filter(|_| ["PROCEDURE", "FUNCTION"].contains(&own.kind.as_str()));
        if routine
            .map(|own| keys.schema.reach(own.clone()))
            .is_some_and(|own| own.writes || own.dynamic)
        {
            provisions.privileged.insert((own.kind.clone(), own.name.clone()));
        }
    }
    if !provisions.events.is_empty() {
        provisions.ran.clone_from(&survey.inventory.running);
    }
    Ok(provisions)
}

/// A line for each.
fn warnings(all: impl Iterator<Item = String>) -> String {
    let mut lines = Vec::from_iter(all.take(MAX_WARNINGS + 1));
    if let Some(last) = lines.get_mut(MAX_WARNINGS) {
        *last = "`shardgate plan --vschema` lists more".into();
    }
    lines.iter().map(|line| format!("\nwarning: {line}")).collect()
}

/// While its sources take the writes.
pub async fn check_workflow(context: &WorkflowContext, workflow: &Workflow) -> Result<Verdict> {
    let survey = Survey::read(context, Some(&workflow.sources)).await?;
    let is_spread = !workflow.targets.iter().all(ShardName::is_whole_range);
    let think = move || {
        let coming = &survey.coming(VSchema::clone(&survey.model.vschema));
        let (obstacles, others): (Vec<_>, Vec<_>) =
            problems_of(&survey, coming, |_| true).into_iter().partition(|own| own.stops_reshard);
        let warnings = warnings(others.iter().filter(|_| is_spread).map(ToString::to_string));
        let obstacles = obstacles.iter().take(MAX_WARNINGS).map(ToString::to_string).collect();
        Ok(Verdict {
            provisions: provide(&survey, coming)?,
            obstacles,
            warnings,
            inventory: survey.inventory,
        })
    };
    context.engine.runtime.spawn_blocking(think).await?
}

/// A line for each group of tables whose cascades the gate could not log.
pub async fn hidden_cascades(context: &WorkflowContext) -> Result<Vec<String>> {
    let survey = Survey::of_objects(context).await?;
    let keys = keys_of(&survey.model)?;
    let line = |subject: &subjects::Subject| match &subject.what {
        What::Cascade(own) => Some(format!(
            "the binlog would still omit the cascades of `{}`, since {}; change that, or make the keys RESTRICT",
            own.parent, own.why
        )),
        What::Table(facts) => {
            Some(format!("`{}` {}", subject.name, outside_key(keys, &subject.name, facts)?))
        }
        _ => None,
    };
    Ok(survey.subjects.iter().filter_map(line).collect())
}
