//! Where a statement would go under a layout, by the gate's own planner. Pure.

use serde::{Deserialize, Serialize};

use super::gather::Fallbacks;
use super::insert::{Cell, Destination, InsertPlan};
use super::op::{Broadcast, Keyed, Op, Reach, Strategy};
use super::plan::Plan;
use super::planner::{self, Choices, Context, PlanError};
use super::program::Source;
use super::schema::ColumnType;
use super::shard_key::ShardKey;
use crate::sql::body::Body;
use crate::sql::control::{Verb, syntax_error};
use crate::sql::expr::Constant;
use crate::sql::lexer::Kind;
use crate::sql::splice::Splice;
use crate::sql::split::Lexed;
use crate::sql::text::Text;

/// A statement whose values could lead to several shards is taken to need them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    OneShard,
    Lookup,
    Scatter,
    Gather,
    EveryShard,
    Refused,
}

impl Route {
    pub fn describe(self) -> &'static str {
        match self {
            Self::OneShard => "go to one shard",
            Self::Lookup => "go to one shard, found by a unique key or a lookup",
            Self::Scatter => "scatter: several shards run them",
            Self::Gather => "gather: their rows are brought to one shard",
            Self::EveryShard => "write every copy of a reference table",
            Self::Refused => "would be refused",
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    pub route: Route,
    pub writes: bool,
    /// Whether it writes or locks rows of several shards.
    pub spans: bool,
}

/// Whether all of these keys are one and the same, as far as the text tells.
fn are_one<'a>(
    text: &Text<'_>,
    mut keys: impl Iterator<Item = (&'a ShardKey, Vec<Constant>)>,
) -> bool {
    let is_same = |(a, b): (&Constant, &Constant)| match (*a, *b) {
        (Constant::Literal(a), Constant::Literal(b))
        | (Constant::Variable(a), Constant::Variable(b)) => text.bytes(a) == text.bytes(b),
        _ => a == b,
    };
    let Some((first, values)) = keys.next() else { return true };
    keys.all(|(key, own)| key.colocated_with(first) && own.iter().zip(&values).all(is_same))
}

fn is_for_one_shard(text: &Text<'_>, keyed: &Keyed) -> bool {
    // MySQL compares a text with a number as numbers, so that many texts equal one.
    let places = |kind: &ColumnType, value: &Constant| {
        let is_number = matches!(value, Constant::Literal(at) if matches!(text.kind(*at), Some(Kind::Integer | Kind::Fraction)));
        !(is_number && matches!(kind, ColumnType::Text { .. } | ColumnType::Binary { .. }))
    };
    let keys = keyed.groups.iter().map(|group| match group {
        Reach::Values(key, columns) => {
            let values = columns.concat();
            let is_whole =
                columns.iter().all(|own| own.len() == 1) && values.len() == key.parts.len();
            (is_whole
                && key.columns().zip(&values).all(|(column, value)| places(&column.kind, value)))
            .then_some((&**key, values))
        }
        Reach::Arguments(own) => Some((&*own.key, own.values.clone())),
        _ => None,
    });
    let is_home =
        |group: &Reach| matches!((group, &keyed.groups[0]), (Reach::At(a), Reach::At(b)) if a == b);
    let new_keys = keyed.new_keys.iter().map(|own| (&*own.key, own.values.clone()));
    let keys = keys.collect::<Option<Vec<_>>>();
    keyed.groups.iter().all(is_home)
        || keys.is_some_and(|keys| are_one(text, keys.into_iter().chain(new_keys)))
}

fn of_insert(text: &Text<'_>, insert: &InsertPlan) -> Route {
    match &insert.destination {
        Destination::Everywhere => Route::EveryShard,
        Destination::Keyed(key) if insert.rows.len() > 1 => {
            let keys = insert.rows.iter().map(|row| {
                Some((&**key, row.key.iter().map(Cell::constant).collect::<Option<_>>()?))
            });
            match keys
                .collect::<Option<Vec<_>>>()
                .is_some_and(|keys| are_one(text, keys.into_iter()))
            {
                true => Route::OneShard,
                false if insert.runs_once => Route::Gather,
                false => Route::Scatter,
            }
        }
        _ => Route::OneShard,
    }
}

/// It follows the gate's own walk through a plan's tree.
fn walk(text: &Text<'_>, context: Context<'_>, plan: &Plan, op: &Op) -> Result<Route, PlanError> {
    let gather = &Op::Branch(Strategy::Gather);
    Ok(match op {
        Op::IfZero(_, child) => walk(text, context, plan, child)?,
        Op::Any | Op::Keyed(_) | Op::Broadcast(Broadcast { insert: None, .. })
            if plan.crossing.any() =>
        {
            walk(text, context, plan, gather)?
        }
        Op::Broadcast(Broadcast { ignores_by_copy: true, .. }) => {
            walk(text, context, plan, gather)?
        }
        Op::Keyed(keyed) if is_for_one_shard(text, keyed) => Route::OneShard,
        Op::Keyed(keyed) if keyed.lookup.as_ref().is_some_and(|own| own.count() == 1) => {
            Route::Lookup
        }
        Op::Keyed(keyed) => walk(
            text,
            context,
            plan,
            if keyed.new_keys.is_empty() { &keyed.across } else { gather },
        )?,
        Op::Branch(strategy) => {
            let choices = Choices {
                strategy: *strategy,
                fallbacks: Fallbacks::default(),
                locks_sources: true,
                ignores_case: true,
            };
            walk(text, context, plan, &planner::branch(text, context, plan, choices, &[])?)?
        }
        Op::Rewrite(rewrite) => {
            let sql =
                rewrite.statement.render(Splice::new(text, &plan.scan.placeholders, &[]), &[]).sql;
            match Lexed::new(sql, text.dialect) {
                Ok(lexed) => forecast(&lexed.text(), context)?.route,
                Err(_) => Route::Gather,
            }
        }
        Op::Insert(insert) => of_insert(text, insert),
        Op::Any | Op::At(_) | Op::OneShard => Route::OneShard,
        Op::All | Op::Broadcast(_) => Route::EveryShard,
        Op::Scatter(_) | Op::Merge(_) => Route::Scatter,
        Op::Gather(_) => Route::Gather,
        Op::Unreadable => return Err(syntax_error(text, 0).into()),
    })
}

pub fn forecast(text: &Text<'_>, context: Context<'_>) -> Result<Forecast, PlanError> {
    let plan = planner::plan(text, context)?;
    let (route, writes) = (walk(text, context, &plan, &plan.root)?, !plan.reads_only);
    Ok(Forecast { route, writes, spans: writes && (route > Route::Lookup || plan.crossing.any()) })
}

/// Whether a body is nothing but writes that each shard can run for its own rows.
pub fn scatters(source: &Source, context: Context<'_>) -> bool {
    let Ok(lexed) = source.lexed() else { return false };
    let (text, body) = (lexed.text(), Body::new(lexed.text(), Some(&[]), |_| false));
    let is_accounted_for = |at| match body.pieces.iter().any(|piece| piece.contains(&at)) {
        true => text.kind(at) != Some(Kind::UserVariable),
        false => text.is_any(at, &["BEGIN", "END", ";"]),
    };
    let scatters = |piece| {
        let lexed = Lexed::new(body.statement(piece), body.dialect()).ok()?;
        let plan = planner::plan(&lexed.text(), context).ok()?;
        let Op::Keyed(Keyed { across, new_keys, new_ids, .. }) = &plan.root else {
            return None;
        };
        let is_plain = new_keys.is_empty()
            && new_ids.is_empty()
            && !plan.crossing.any()
            && plan.scan.calls.is_empty();
        Some(plan.verb == Verb::Write && is_plain && matches!(**across, Op::Scatter(None)))
    };
    (0..text.len()).all(is_accounted_for)
        && body.pieces.iter().all(|piece| scatters(piece) == Some(true))
}
