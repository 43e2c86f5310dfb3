//! How an operator prints itself: the SQL that it would send, and where to.

use super::gather::Output;
use super::insert::{Cell, Fill, Fills, Form, InsertPlan};
use super::key::{KeyColumn, Placement};
use super::op::{Limit, Op};
use super::plan::Plan;
use super::range::ShardMap;
use crate::sql::control::syntax_error;
use crate::sql::expr::Constant;
use crate::sql::splice::{Outbound, Splice};
use crate::sql::text::Text;
use crate::wire::error::ServerError;

pub struct Step<'a> {
    pub route: String,
    pub place: Place<'a>,
    pub sql: Vec<u8>,
}

pub enum Place<'a> {
    /// The shards that the tree has led to.
    Reached,
    /// This one of the keyspace's.
    Shard(usize),
    /// Those that this plan leads to.
    Planned(&'a Plan),
    /// It is known only when the statement runs.
    Later,
}

/// The statement whose plan is printed, with its session.
pub trait Printed {
    fn text(&self) -> &Text<'_>;
    fn splice(&self) -> Splice<'_>;
    fn whole(&self) -> Outbound<'_>;
    fn map(&self) -> &ShardMap;
    /// Whether the keyspace has one shard, or the session has named one.
    fn passes_through(&self) -> bool;
    /// How many rows the client skips, and how many it takes.
    fn window(&self, limit: Option<&Limit>) -> Result<(u64, u64), ServerError>;
    fn place_new_key(&self, key: &KeyColumn, value: Constant) -> Placement;
    fn most_gathered_rows(&self) -> u64;
}

impl Op {
    /// The steps of a leaf.
    pub fn explain(&self, statement: &impl Printed) -> Result<Vec<Step<'_>>, ServerError> {
        let whole = || statement.whole();
        let (route, sql) = match self {
            Self::Any if statement.passes_through() => ("pass-through", whole()),
            Self::Any => ("any shard", whole()),
            Self::At(_) | Self::OneShard => ("one shard", whole()),
            Self::All | Self::Broadcast(_) => ("every shard", whole()),
            Self::Scatter(limit) => match (limit, statement.window(limit.as_ref())?) {
                (Some(limit), (skip @ 1.., take)) => {
                    ("scatter", limit.widened(statement.splice(), skip.saturating_add(take)))
                }
                _ => ("scatter", whole()),
            },
            Self::Merge(merge) => {
                let (skip, take) = statement.window(merge.limit.as_ref())?;
                ("merge", merge.statement(statement.splice(), skip.saturating_add(take)))
            }
            Self::Gather(gather) => return Ok(gather.explain(statement)),
            Self::Insert(insert) => return Ok(insert.explain(statement)),
            Self::Keyed(_)
            | Self::IfZero(..)
            | Self::Branch(_)
            | Self::Rewrite(_)
            | Self::Unreadable => {
                return Err(syntax_error(statement.text(), 0));
            }
        };
        Ok(vec![Step { route: route.into(), place: Place::Reached, sql: sql.sql.into() }])
    }
}

impl super::gather::Gather {
    fn explain(&self, statement: &impl Printed) -> Vec<Step<'_>> {
        let limit = statement.most_gathered_rows().saturating_add(1);
        let mut steps = Vec::new();
        for fetch in &self.fetches {
            steps.push(Step {
                route: format!("gather into {}", fetch.label()),
                place: Place::Planned(&fetch.plan),
                sql: fetch.query(statement.splice(), limit, &|_| None).sql.into(),
            });
        }
        let sql = self.statement.render(statement.splice(), &[]).sql.into();
        steps.push(Step { route: "gather: run".into(), place: Place::Reached, sql });
        let mut write = |sql: Outbound<'_>| {
            steps.push(Step {
                route: "gather: write".into(),
                place: Place::Later,
                sql: sql.sql.into(),
            });
        };
        let unknown = "…".as_bytes();
        match &self.output {
            Output::Reply => {}
            Output::Insert(staging) => write(staging.statement(statement.splice(), unknown, &[])),
            Output::Change(targets) => {
                for target in targets {
                    let assignments = if target.is_updated() { unknown } else { b"" };
                    write(target.statement(statement.splice(), assignments, unknown));
                }
            }
        }
        steps
    }
}

impl InsertPlan {
    fn explain(&self, statement: &impl Printed) -> Vec<Step<'_>> {
        let later = |is_absent: bool| is_absent.then(|| Fill::Sql("?".into()));
        let first = self.rows.first();
        let fills = Fills {
            id: later(self.id.is_some() && first.is_some_and(|row| row.id == Cell::Absent)),
            key: self.absent_parts().map(|part| (part, Fill::Sql("?".into()))).collect(),
        };
        let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
        for row in &self.rows {
            let placement =
                self.place_constants(row, |key, value| statement.place_new_key(key, value));
            let shard = placement.id().map(|id| statement.map().find(id));
            groups.entry(shard).or_default().push((row, &fills));
        }
        let step = |(shard, rows): (Option<usize>, Vec<_>)| {
            let mut out = statement.splice();
            self.write(statement.text(), &mut out, &rows, Form::Values);
            let place = shard.map_or(Place::Later, Place::Shard);
            Step { route: "by row".into(), place, sql: out.finish().sql.into() }
        };
        groups.into_iter().map(step).collect()
    }
}
