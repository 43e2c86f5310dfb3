//! Plans a statement whose routines or triggers use sharded tables.

use super::ties::{Prover, carries_over};
use super::{GATHER, PlanError, Planner};
use crate::routing::constraints::NamedTable;
use crate::routing::op::{Keyed, NewKey, Op, Reach};
use crate::routing::program::{Program, Source, SourceKind};
use crate::routing::program_writes;
use crate::routing::schema::Schema;
use crate::routing::scope::Scope;
use crate::routing::site::Site;
use crate::sql::control::Verb;
use crate::sql::ddl::trigger::Event;
use crate::sql::expr;
use crate::sql::functions::is_call;
use crate::sql::outline::Change;
use crate::sql::text::Span;
use crate::wire::error::{Code, ServerError};

/// A routine that the statement itself calls.
pub(super) struct Call<'a> {
    program: &'a Program,
    pub source: &'a Source,
    at: usize,
    arguments: Vec<Span>,
}

impl<'a> Planner<'a> {
    pub(super) fn prover(&self, schema: &'a Schema) -> Prover<'a> {
        Prover { model: self.model, schema, context: self.context }
    }

    /// It errs toward more.
    pub(super) fn calls(&self, schema: &'a Schema) -> Vec<Call<'a>> {
        let text = self.text;
        let procedure = text.past_name(1).saturating_sub(1);
        let call = |at: usize| {
            let is_procedure = self.plan.verb == Verb::Call && at == procedure;
            let kind = if is_procedure { SourceKind::Procedure } else { SourceKind::Function };
            let name = text.name(at).filter(|_| is_procedure || is_call(text, at))?;
            let program = schema.routines.get(&name.to_lowercase())?;
            let source = program.sources.iter().find(|source| source.kind == kind)?;
            let arguments = text.list(text.inside(at + 1).unwrap_or_default());
            Some(Call { program, source, at, arguments })
        };
        (0..text.len()).filter_map(call).collect()
    }

    /// Fails unless the table's triggers can run wherever one of its rows lies.
    pub(super) fn check_triggers(
        &self,
        schema: &'a Schema,
        table: NamedTable<'_>,
    ) -> Result<(), String> {
        let reached = schema.reach(table.table.triggers.clone());
        match Site::of(self.model, &reached) {
            Ok(site) if site.suits(self.model, table.name) => return Ok(()),
            Ok(_) => return Err(format!("uses a whole table for the rows of `{}`", table.name)),
            Err(why) if reached.dynamic || reached.defines => return Err(why),
            Err(_) => {}
        }
        let check = |source: &Source| {
            self.prover(schema).trigger(table, source.lexed()?.text(), source.is_strict)
        };
        table.table.triggers.sources.iter().try_for_each(|source| check(source))
    }

    /// The rows that a call uses, unless they lie with those that it is evaluated for.
    fn reach_of(
        &self,
        schema: &'a Schema,
        scope: &Scope<'_>,
        call: &Call<'_>,
    ) -> Result<Option<Reach>, String> {
        let (text, reached) = (self.text, schema.reach(call.program.clone()));
        match Site::of(self.model, &reached) {
            Ok(Site::Anywhere) => return Ok(None),
            Ok(Site::At(id)) => return Ok(Some(Reach::At(id))),
            Err(why) if reached.dynamic || reached.defines => return Err(why),
            Err(why)
                if text.follows(call.at, &["."])
                    && text.name(call.at.wrapping_sub(2)).as_deref() != Some(&self.model.name) =>
            {
                return Err(why);
            }
            Err(_) => {}
        }
        let Some((key, numbers)) = self.prover(schema).routine(call.source)? else {
            return Ok(None);
        };
        let arguments = numbers.iter().map(|&number| call.arguments.get(number).cloned());
        let arguments: Vec<Span> =
            arguments.collect::<Option<_>>().ok_or("is given too few arguments")?;
        if let Some(values) =
            arguments.iter().map(|span| expr::constant(text, span.clone())).collect()
        {
            return Ok(Some(Reach::Arguments(NewKey { key, values })));
        }
        match scope.key_of_row(scope.outline.block_of(call.at), &arguments) {
            Some((_, own)) if carries_over(own, &key) && !reached.writes => Ok(None),
            _ => Err(format!(
                "is given neither a constant nor a row's shard key for `{}`",
                key.name()
            )),
        }
    }

    /// MySQL lets no trigger write a table of its statement, and would not see that of a gathered one.
    fn check_tables_are_free(&self, scope: &Scope<'_>) -> Result<(), ServerError> {
        let (written, change) = (scope.written(), &scope.outline.change);
        for stored in written.iter().filter_map(|&table| scope.stored[table].as_ref()) {
            let event = match change {
                Change::Insert(_) => Event::Insert,
                Change::Update(_) => Event::Update,
                _ => Event::Delete,
            };
            let fired = stored
                .base
                .triggers
                .sources
                .iter()
                .filter(|own| own.kind == SourceKind::Trigger(event));
            let writes = fired.flat_map(|source| program_writes::direct(self.model, source).0);
            let mut tables = writes.filter(|write| write.is_sure).map(|write| write.table);
            if let Some(name) =
                tables.find(|name| scope.stored.iter().flatten().any(|own| own.name == name))
            {
                return Err(Code::TABLE_IN_USE.with(format!(
                    "Can't update table '{name}' in stored function/trigger because it is already used by statement \
                     which invoked this stored function/trigger."
                )));
            }
        }
        Ok(())
    }

    /// `refuse` makes the error from what is wrong with a program.
    pub(super) fn tied(
        &mut self,
        schema: &'a Schema,
        scope: &Scope<'_>,
        refuse: impl Fn(String) -> ServerError,
    ) -> Result<Op, PlanError> {
        for stored in scope.written().into_iter().filter_map(|table| scope.stored[table].as_ref()) {
            self.check_triggers(schema, stored.constraints().1).map_err(&refuse)?;
        }
        self.check_tables_are_free(scope)?;
        let mut groups = Vec::new();
        for call in
            self.calls(schema).iter().filter(|call| !scope.outline.defines_name(self.text, call.at))
        {
            groups.extend(self.reach_of(schema, scope, call).map_err(&refuse)?);
            self.plan.needs_own_rows |=
                Site::of(self.model, &schema.reach(call.program.clone())) != Ok(Site::Anywhere);
        }
        let op = match self.follow_views(schema, scope)? {
            true => GATHER,
            false => self.spread(schema, scope)?,
        };
        Ok(match op {
            op if groups.is_empty() => op,
            Op::Any => Op::Keyed(Keyed::new(groups, GATHER)),
            Op::Keyed(keyed) => {
                groups.extend(keyed.groups);
                Op::Keyed(Keyed { groups, lookup: None, across: Box::new(GATHER), ..keyed })
            }
            _ => {
                return Err(
                    refuse("is called in a statement that needs other shards".into()).into()
                );
            }
        })
    }
}
