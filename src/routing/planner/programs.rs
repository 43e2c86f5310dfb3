//! What the routines, triggers and views that a statement reaches mean for its plan.

use super::{PlanError, Planner};
use crate::routing::constraints::NamedTable;
use crate::routing::program::Program;
use crate::routing::schema::{Schema, Table};
use crate::routing::scope::Scope;
use crate::routing::site::Site;
use crate::routing::view::Shown;
use crate::sql::control::Verb;
use crate::sql::effects::Effects;
use crate::sql::text::ObjectName;
use crate::wire::error::{Code, ServerError, unsupported};

pub(super) fn refusal(reason: &str) -> ServerError {
    unsupported(format_args!(
        "a routine or trigger that {reason}, unless one shard is targeted with USE `keyspace:shard`"
    ))
}

impl<'a> Planner<'a> {
    /// Whether the name is of this keyspace, and no temporary table hides it.
    pub(super) fn is_stored(&self, object: &ObjectName) -> bool {
        self.is_ours(object) && self.temporary(object).is_none()
    }

    fn stored_objects(&self) -> impl Iterator<Item = &'a ObjectName> {
        self.named.iter().filter(|object| self.is_stored(object))
    }

    /// The view that a table of the statement is, with all that it reaches.
    pub(super) fn view(&self, schema: &Schema, object: &ObjectName) -> Option<Program> {
        let (_, view) = schema.find(&schema.views, &object.name)?;
        self.is_stored(object).then(|| schema.reach(view.clone()))
    }

    /// The routines that the statement itself calls, with all that they reach.
    fn called(&self, schema: &Schema) -> Program {
        let calls = self.plan.scan.calls.iter().map(|call| call.name.to_lowercase());
        schema.reach(Program { calls: calls.collect(), ..Program::default() })
    }

    /// Adds the effects of the stored programs that the statement runs, and returns its routines
    /// and triggers as one.
    pub(super) fn programs(&mut self, schema: &'a Schema) -> Result<Program, PlanError> {
        let mut programs = Program::default();
        let verb = &self.plan.verb;
        if *verb == Verb::Ddl && crate::sql::ddl::defines_program(self.text) {
            self.plan.scan.effects = Effects::default();
        }
        if matches!(verb, Verb::Ddl | Verb::Describe | Verb::LockTables | Verb::Maintain) {
            return Ok(programs);
        }
        let writes = matches!(verb, Verb::Write | Verb::Load);
        let mut views = Program::default();
        let mut stores_clock = false;
        for object in self.stored_objects() {
            let view = schema.find(&schema.views, &object.name).map(|(_, view)| view);
            let shown = view
                .filter(|_| writes)
                .and_then(|_| Shown::by_view(schema, &self.model.name, &object.name));
            let table = shown.map(|shown| shown.base).or_else(|| schema.table(&object.name));
            if let Some(table) = table.filter(|_| writes) {
                programs.merge(&table.triggers);
                stores_clock |= table.columns.iter().any(|column| column.reads_clock);
            }
            view.inspect(|view| views.merge(view));
            if *verb == Verb::Call
                && self.named.last() == Some(object)
                && !schema.routines.contains_key(&object.name.to_lowercase())
            {
                let words = format!("PROCEDURE {}.{} does not exist", self.model.name, object.name);
                return Err(PlanError::stale(
                    self.model,
                    &object.name,
                    Code::DOES_NOT_EXIST.with(words),
                ));
            }
        }
        let called = self.called(schema);
        programs.merge(&called);
        self.plan.routine_reads = !called.tables.is_empty();
        self.plan.routine_writes = called.writes;
        self.plan.names_views = views != Program::default();
        let routines = schema.reach(programs.clone());
        self.plan.program_selects =
            routines.dynamic || (routines.selects && !routines.tables.is_empty());
        programs.merge(&views);
        let programs = schema.reach(programs);
        self.plan.uses_tables |= programs.dynamic || !programs.tables.is_empty();
        self.plan.writes_keyless = self.may_write_keyless(schema, &programs, writes);
        let effects = &mut self.plan.scan.effects;
        effects.merge(&programs.effects);
        effects.reads_clock |= stores_clock && !self.text.is(0, "DELETE");
        effects.sets_insert_id |=
            self.plan.verb == Verb::Call && (programs.writes || programs.dynamic);
        self.plan.reads_only &= !(programs.writes || effects.opaque || effects.changes_locks);
        self.plan.is_plain = matches!(self.plan.verb, Verb::Query | Verb::Write)
            && effects.assigns.is_empty()
            && !(programs.sets || effects.opaque || effects.sets_insert_id);
        Ok(routines)
    }

    /// It errs toward more: a table that a write only reads counts too.
    fn may_write_keyless(&self, schema: &Schema, programs: &Program, writes: bool) -> bool {
        if programs.dynamic {
            return schema.tables.values().any(|table| table.is_keyless());
        }
        let named = self.stored_objects().filter_map(|object| schema.table(&object.name));
        let reached = schema.tables_of(programs);
        (writes && named.into_iter().any(Table::is_keyless))
            || ((writes || programs.writes)
                && reached.into_iter().any(|(_, table)| table.is_keyless()))
    }

    /// Where all of these programs can run.
    pub(super) fn site_of(&self, programs: &Program) -> Result<Site, ServerError> {
        if !self.model.spread {
            return Ok(Site::Anywhere);
        }
        let site = Site::of(self.model, programs).map_err(|reason| refusal(&reason))?;
        if site == Site::Anywhere {
            return Ok(site);
        }
        let mut used = self.context.temporary.iter().filter(|table| {
            table.keyspace == self.model.name
                && programs.tables.contains(&table.name.to_lowercase())
        });
        used.try_fold(site, |site, table| site.with(Site::At(table.at.clone())))
            .ok_or_else(|| refusal("uses a whole table, and a temporary table on another shard"))
    }

    /// For a statement that does not run as it is beside the whole tables. Only their own triggers
    /// may use them then, since those fire where their rows are written.
    pub(super) fn check_runs_anywhere(&self, schema: &'a Schema) -> Result<(), ServerError> {
        self.check_anywhere(&self.called(schema))?;
        if !matches!(self.plan.verb, Verb::Write | Verb::Load) {
            return Ok(());
        }
        for object in self.stored_objects() {
            let shown = Shown::by_view(schema, &self.model.name, &object.name);
            let shown = shown.map(|shown| (shown.name, shown.base));
            let Some((name, table)) = schema.named_table(&object.name).or(shown) else { continue };
            self.check_triggers(schema, NamedTable { name, table }).map_err(|why| refusal(&why))?;
        }
        Ok(())
    }

    fn check_anywhere(&self, routines: &Program) -> Result<(), ServerError> {
        match self.site_of(routines)? {
            Site::Anywhere => Ok(()),
            Site::At(_) => {
                Err(refusal("uses a whole table, in a statement that needs other shards"))
            }
        }
    }

    /// Whether some view must be written out, since no shard's own shows all of its rows.
    pub(super) fn follow_views(
        &self,
        schema: &Schema,
        scope: &Scope<'_>,
    ) -> Result<bool, ServerError> {
        let mut is_spread = false;
        for (used, stored) in scope.outline.tables.iter().zip(&scope.stored) {
            let Some(view) = used.name.as_ref().and_then(|name| self.view(schema, name)) else {
                continue;
            };
            match stored {
                // It runs on the shards as it is, with the functions that it calls.
                Some(_) => {
                    let called = Program { calls: view.calls, ..Program::default() };
                    self.check_anywhere(&schema.reach(called))?;
                }
                None => is_spread |= Site::of(self.model, &view) != Ok(Site::Anywhere),
            }
        }
        Ok(is_spread)
    }
}
