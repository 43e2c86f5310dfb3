//! Plans a statement whose routines or triggers use sharded tables.

use super::ties::{BREAKS_KEYS, Prover, carries_over};
use super::{GATHER, PlanError, Planner};
use crate::routing::constraints::{Constraints, NamedTable};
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
use crate::sql::outline::{Change, Outline};
use crate::sql::text::Span;
use crate::wire::error::{Code, ServerError, unsupported};

/// A routine that the statement itself calls.
struct Call<'a> {
    program: &'a Program,
    source: &'a Source,
    at: usize,
    arguments: Vec<Span>,
}

fn has_keys<'a>(keys: Constraints<'a>, table: NamedTable<'a>) -> bool {
    !keys.global_columns(table).is_empty() || keys.may_need_gate_itself(table)
}

impl<'a> Planner<'a> {
    fn prover(&self, schema: &'a Schema) -> Prover<'a> {
        Prover { model: self.model, schema, context: self.context }
    }

    /// It errs toward more.
    fn calls(&self, schema: &'a Schema) -> Vec<Call<'a>> {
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

    /// Whether a statement that could not be scoped may write a table whose keys span shards.
    pub(super) fn may_write_keys(&self, schema: &'a Schema, outline: Option<&Outline>) -> bool {
        let written = match (&self.plan.verb, outline.map(|own| &own.change)) {
            (Verb::Load, _) | (Verb::Write, Some(Change::Insert(_))) => 1,
            (Verb::Write, _) => self.named.len(),
            _ => 0,
        };
        let keys = Constraints { model: self.model, schema };
        let named = self.named.iter().take(written);
        let stored = named.filter(|own| self.is_ours(own) && self.temporary(own).is_none());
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
            let tables =
                program.tables.iter().flat_map(|name| schema.in_any_case(&schema.tables, name));
            tables.into_iter().any(|(name, table)| has_keys(keys, NamedTable { name, table }))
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
