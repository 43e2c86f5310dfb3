//! Proves that a statement means the same when each shard evaluates it for its own rows. What is
//! not proved is evaluated once, by a gather.

use super::Planner;
use crate::routing::model::Distribution;
use crate::routing::op::{Keyed, Op, Reach};
use crate::routing::plan::{needs_ranks, uses_ranks};
use crate::routing::program::Program;
use crate::routing::schema::Schema;
use crate::routing::scope::{Found, Scope};
use crate::sql::expr;
use crate::sql::fulltext::{self, Search, Usage};
use crate::sql::functions::{self, Nature};
use crate::sql::text::Span;
use crate::wire::error::ServerError;

/// Whether a stored program gives the same on every server, but for its random values.
fn is_portable(schema: &Schema, program: &Program) -> bool {
    let is_known = |name: &String| {
        Nature::named(name).is_some()
            || schema.routines.contains_key(name)
            || program.tables.contains(name) && schema.table(name).is_some()
    };
    !program.effects.depends_on_server && program.calls.iter().all(is_known)
}

/// Whether the token stands in a query or a table function that has no rows of a sharded table.
/// MySQL may work that out once, and join its one result with the rows of every shard.
fn is_in_shared_table(scope: &Scope<'_>, at: usize) -> bool {
    let outline = scope.outline;
    let derived = outline.tables.iter().filter(|used| used.name.is_none()).map(|used| &used.span);
    let is_shared =
        |span: &Span| !outline.tables_in(span.clone()).any(|table| scope.is_spread(table));
    derived
        .chain(outline.ctes.iter().map(|cte| &cte.span))
        .any(|span| span.contains(&at) && is_shared(span))
}

/// Whether `RAND`'s seed comes from the row, so that the generator starts anew for each.
fn is_seeded_by_row(scope: &Scope<'_>, at: usize) -> bool {
    let block = scope.outline.block_of(at);
    let mut names = scope.names(at + 1..scope.text.step(at + 1));
    names.any(|(span, _)| {
        scope.column(block, span).is_some_and(|found| scope.is_spread(found.table))
    })
}

/// Whether a LIMIT without an ORDER BY shows the rows that a search ranks first, from several shards.
fn takes_best_rows(scope: &Scope<'_>, block: usize, search: &Search, op: &Op) -> bool {
    let (text, own) = (scope.text, &scope.outline.blocks[block]);
    let shows_rows = scope.items(block).iter().any(|item| item.is_star(text))
        || scope.names(own.list.clone()).any(|(span, _)| scope.column(block, span).is_some());
    let is_limited_by_key = matches!(op, Op::Keyed(keyed) if keyed.groups.iter().all(|reach| matches!(reach, Reach::Values(..))));
    own.limit.is_some()
        && own.order.is_none()
        && own.filter.as_ref().is_some_and(|filter| filter.contains(&search.span.start))
        && own.keeps_rows(text)
        && search.sorts(text)
        && shows_rows
        && !is_limited_by_key
}

impl Planner<'_> {
    /// Whether some call could give other values on several shards than on one server.
    pub(super) fn must_run_once(&mut self, schema: &Schema, scope: &Scope<'_>) -> bool {
        let (text, outline) = (self.text, scope.outline);
        let mut runs_once = false;
        let mut routines = std::collections::BTreeMap::new();
        for at in (0..text.len()).filter(|&at| functions::is_call(text, at)) {
            let is_proved = match Nature::of_call(text, at) {
                Some(Nature::Unsafe) => false,
                Some(Nature::Fresh) if functions::is_seeded(text, at) => {
                    is_seeded_by_row(scope, at)
                }
                Some(Nature::Fresh) => !is_in_shared_table(scope, at),
                Some(_) => true,
                None if outline.defines_name(text, at) => true,
                None => {
                    let name = text.name(at).unwrap_or_default().to_lowercase();
                    let (is_portable, is_random) =
                        *routines.entry(name).or_insert_with_key(|name| {
                            let routine =
                                schema.routines.get(name).map(|own| schema.reach(own.clone()));
                            self.plan.calls_unknown |= routine.is_none();
                            routine.map_or((false, false), |own| {
                                (is_portable(schema, &own), own.effects.random)
                            })
                        });
                    is_portable && !(is_random && is_in_shared_table(scope, at))
                }
            };
            runs_once |= !is_proved;
        }
        let unwritten =
            outline.tables.iter().zip(&scope.stored).filter(|(_, found)| found.is_none());
        let mut views = unwritten.filter_map(|(used, _)| self.view(schema, used.name.as_ref()?));
        runs_once || views.any(|view| view.effects.random || !is_portable(schema, &view))
    }

    /// Refuses a statement that uses the full-text rank of a sharded table's rows.
    pub(super) fn unless_ranked(&self, scope: &Scope<'_>, op: Op) -> Result<Op, ServerError> {
        let mut zeros = Vec::new();
        for search in fulltext::searches(self.text) {
            let block = scope.outline.block_of(search.span.start);
            let name =
                search.columns.first().and_then(|span| expr::column(self.text, span.clone()));
            let is_keyed = match name.map(|name| scope.among(block, scope.all(), &name)) {
                Some(Found::Column(found)) => {
                    matches!(scope.home(found.table), Some(Distribution::Keyed(_)))
                }
                _ => false,
            };
            match search.usage {
                _ if !is_keyed || self.plan.directives.allow_shard_ranks => {}
                _ if search.expands(self.text) => {
                    return Err(needs_ranks("WITH QUERY EXPANSION", "leave it out"));
                }
                Usage::Match if takes_best_rows(scope, block, &search, &op) => {
                    let what = "a LIMIT that takes the best matches";
                    return Err(needs_ranks(what, "add an ORDER BY"));
                }
                Usage::Match => {}
                Usage::Compared(at) => zeros.push(at),
                Usage::Rank => return Err(uses_ranks()),
            }
        }
        Ok(match op {
            op if zeros.is_empty() => op,
            // Only a lookup at the root can keep the rows that it finds locked.
            Op::Keyed(keyed) => {
                Op::IfZero(zeros, Box::new(Op::Keyed(Keyed { lookup: None, ..keyed })))
            }
            op => Op::IfZero(zeros, Box::new(op)),
        })
    }
}
