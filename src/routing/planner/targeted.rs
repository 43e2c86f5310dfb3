//! Guards the keys that span shards from a statement for one shard.

use super::ties::BREAKS_KEYS;
use super::{PlanError, Planner};
use crate::routing::constraints::{Constraints, NamedTable};
use crate::routing::program::Program;
use crate::routing::schema::Schema;
use crate::routing::scope::Scope;
use crate::sql::control::Verb;
use crate::sql::outline::{Change, Outline};
use crate::wire::error::{ServerError, unsupported};

fn has_keys<'a>(keys: Constraints<'a>, table: NamedTable<'a>) -> bool {
    !keys.global_columns(table).is_empty() || keys.may_need_gate_itself(table)
}

impl<'a> Planner<'a> {
    /// Whether a statement that could not be scoped may write a table whose keys span shards.
    pub(super) fn may_write_keys(&self, schema: &'a Schema, outline: Option<&Outline>) -> bool {
        let written = match (&self.plan.verb, outline.map(|own| &own.change)) {
            (Verb::Load, _) | (Verb::Write, Some(Change::Insert(_))) => 1,
            (Verb::Write, _) => self.named.len(),
            _ => 0,
        };
        let keys = Constraints { model: self.model, schema };
        let named = self.named.iter().take(written);
        let stored = named.filter(|own| self.is_stored(own));
        stored.filter_map(|own| keys.table(&own.name)).any(|table| has_keys(keys, table))
    }

    /// In a program, such a statement is refused whatever kept it from being scoped.
    pub(super) fn unless_in_program(&self, error: PlanError) -> PlanError {
        if self.context.nesting.is_some() { unsupported(BREAKS_KEYS).into() } else { error }
    }

    /// With one shard targeted, the gate still sees to the keys of the statement's own writes. It cannot
    /// for those of a program, or of a view over several tables.
    pub(super) fn check_keeps_keys(
        &self,
        schema: &'a Schema,
        programs: &Program,
        scope: Option<&Scope<'_>>,
    ) -> Result<(), ServerError> {
        let keys = Constraints { model: self.model, schema };
        let needs_gate = |program: &Program| {
            schema
                .tables_of(program)
                .any(|(name, table)| has_keys(keys, NamedTable { name, table }))
        };
        let refuse = |what: String| {
            unsupported(format_args!(
                "{what}, with one shard targeted; write the table itself, or see `shardgate keys relax`"
            ))
        };
        let written = scope.into_iter().flat_map(|scope| {
            scope
                .written()
                .into_iter()
                .map(move |table| (&scope.outline.tables[table], &scope.stored[table]))
        });
        let mut sources = Vec::from_iter(self.calls(schema).into_iter().map(|call| call.source));
        for (used, stored) in written {
            match (stored, used.name.as_ref().and_then(|name| self.view(schema, name))) {
                (Some(stored), _) => sources.extend(
                    schema
                        .table(stored.name)
                        .into_iter()
                        .flat_map(|own| &own.triggers.sources)
                        .map(|own| &**own),
                ),
                (None, Some(view)) if needs_gate(&view) => {
                    return Err(refuse(
                        "a write through a view of several tables, whose keys span shards".into(),
                    ));
                }
                _ => {}
            }
        }
        for source in sources.into_iter().filter(|_| programs.writes && needs_gate(programs)) {
            self.prover(schema)
                .check_keeps_keys(source)
                .map_err(|why| refuse(format!("a routine or trigger that {why}")))?;
        }
        Ok(())
    }
}
