//! Plans for inserts and for writes to reference tables.

use super::{PlanError, Planner, no_database};
use crate::routing::colocate::Source;
use crate::routing::insert::{self, Destination, InsertPlan};
use crate::routing::model::Distribution;
use crate::routing::plan::{Route, moves_row};
use crate::routing::schema::Table;
use crate::sql::expr;
use crate::sql::expr::same_name;
use crate::sql::lexer::Kind;
use crate::sql::outline::{self, Assignment, Change, Insert, Outline};
use crate::wire::error::{Code, unsupported};

impl Planner<'_> {
    pub(super) fn insert(
        &self,
        insert: &Insert,
        source: &Source<'_>,
    ) -> Result<InsertPlan, PlanError> {
        let table = source.table.ok_or_else(no_database)?;
        let destination = match &source.distribution {
            Some(Distribution::Keyed(key)) => Destination::Keyed(key.clone()),
            Some(Distribution::Pinned(id)) => Destination::At(id.clone()),
            _ => Destination::Everywhere,
        };
        let (text, id) = (self.text, self.model.id_column(source.name, table));
        // After `AS new (a, b)` a name need not mean the column that it spells.
        let renames_columns =
            text.is(insert.tail.start, "AS") && text.is(insert.tail.start + 2, "(");
        for Assignment { column, value } in &insert.on_duplicate {
            // The key of the row that is there, or of the new row, belongs on this shard.
            let wrapped = text.is_any(value.start, &["VALUES", "LAST_INSERT_ID"]);
            let from = expr::column(text, value.start + usize::from(wrapped)..value.end);
            if !renames_columns && from.is_some_and(|from| same_name(&from.name, &column.name)) {
                continue;
            } else if source.key().is_some_and(|key| same_name(&key.column.name, &column.name)) {
                return Err(moves_row(&column.name).into());
            } else if id.is_some_and(|id| same_name(&id.name, &column.name)) {
                return Err(unsupported(format_args!(
                    "changing AUTO_INCREMENT column `{}` in an upsert",
                    column.name
                ))
                .into());
            }
        }
        InsertPlan::new(self.text, insert, (source.name, table), destination, id).map_err(|error| {
            match error {
                error if error.is(Code::VALUE_COUNT) => self.stale(error),
                error => error.into(),
            }
        })
    }

    /// A write to a reference table must do the very same on every shard.
    pub(super) fn broadcast(
        &self,
        outline: &Outline,
        sources: &[Source<'_>],
        written: &[usize],
    ) -> Result<Route, PlanError> {
        let refuse = |what: &str| {
            Err(unsupported(format_args!(
                "{what} in a write to a reference table, whose copies would differ"
            ))
            .into())
        };
        let effects = &self.plan.scan.effects;
        let sets_default = |at| self.text.are(at, &["=", "DEFAULT"]);
        let has_random_default =
            |table: &Table| table.columns.iter().any(|column| column.random_default);
        let ordered = |at| self.text.is(at, "ORDER");
        if sources.iter().any(Source::is_spread) {
            return Ok(Route::Gather);
        } else if effects.random || effects.locks {
            return refuse("RAND, UUID, SYSDATE or a named lock");
        } else if !effects.assigns.is_empty() || effects.sets_insert_id {
            return refuse("assigning a variable or LAST_INSERT_ID");
        } else if self.text.tokens.iter().any(|token| token.kind == Kind::SystemVariable) {
            return refuse("a system variable");
        } else if (0..self.text.len()).any(sets_default)
            && written.iter().filter_map(|&index| sources[index].table).any(has_random_default)
        {
            return refuse("a default made by RAND or UUID");
        } else if (0..self.text.len()).any(|at| self.text.is(at, "LIMIT"))
            && !(0..self.text.len()).any(ordered)
        {
            return refuse("LIMIT without ORDER BY");
        }
        let (Change::Insert(insert), Some(source)) =
            (&outline.change, written.first().map(|&index| &sources[index]))
        else {
            return Ok(Route::Broadcast(None));
        };
        let table = source.table.ok_or_else(no_database)?;
        if table.columns.iter().any(|column| {
            column.random_default && insert::uses_default(self.text, insert, table, &column.name)
        }) {
            return refuse("a default made by RAND or UUID");
        }
        if self.model.id_column(source.name, table).is_none() {
            return Ok(Route::Broadcast(None));
        } else if matches!(insert.source, outline::Source::Query) {
            return Ok(Route::Gather);
        }
        Ok(Route::Broadcast(Some(Box::new(self.insert(insert, source)?))))
    }
}

/// The entries of the outline's tables whose rows the statement changes.
pub fn written(outline: &Outline, sources: &[Source<'_>]) -> Vec<usize> {
    let outermost = (0..sources.len()).filter(|&index| outline.tables[index].block == 0);
    match &outline.change {
        Change::None => Vec::new(),
        Change::Insert(_) => vec![0],
        Change::Delete(aliases) => outermost
            .filter(|&index| {
                aliases.is_empty()
                    || aliases.iter().any(|name| outline.tables[index].is_called(name))
            })
            .collect(),
        Change::Update(assignments) => {
            let assigned = |&index: &usize| {
                assignments.iter().any(|Assignment { column, .. }| {
                    outline.tables[index].name.is_some()
                        && outline.candidates(0, index..index + 1, column).next().is_some()
                        && sources[index]
                            .table
                            .is_none_or(|table| table.column(&column.name).is_some())
                })
            };
            outermost.filter(assigned).collect()
        }
    }
}
