//! Makes the plan for a statement. It looks at no literal's value, so the plan holds for every
//! statement of the same shape. What it cannot plan correctly it refuses.

mod objects;
mod writes;

use std::sync::Arc;

use self::objects::{keyspace_of, named_objects};
use self::writes::written;
use super::colocate::{Colocation, Source};
use super::insert::{self, Destination, IdColumn, InsertPlan};
use super::model::{Catalog, Distribution, Model, is_system_schema};
use super::plan::{InsertId, Keyed, Limit, Plan, Route, Tier, across_shards};
use super::program::Program;
use super::range::KeyspaceId;
use super::schema::Schema;
use crate::sql::control::{Verb, classify};
use crate::sql::directives::Directives;
use crate::sql::effects::{Effects, Scan, SessionFact};
use crate::sql::expr::same_name;
use crate::sql::item::named_by_text;
use crate::sql::lexer::Kind;
use crate::sql::outline::{self, Assignment, Change, Outline, Unreadable};
use crate::sql::text::{ObjectName, Span, Text};
use crate::sql::{MAX_DEPTH, expr};
use crate::wire::error::{Code, ServerError, unsupported};

/// A temporary table of the session, and a keyspace id of the shard that has it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Temporary {
    pub keyspace: Arc<str>,
    pub name: String,
    pub at: KeyspaceId,
    pub folds_case: bool,
}

impl Temporary {
    pub fn is(&self, keyspace: &str, name: &str) -> bool {
        *self.keyspace == *keyspace
            && (self.name == name || (self.folds_case && same_name(&self.name, name)))
    }
}

/// What a plan depends on besides the statement.
#[derive(Debug, Clone, Copy)]
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    pub database: Option<&'a str>,
    /// Whether the session has named one shard of `database`.
    pub targeted: bool,
    pub temporary: &'a [Temporary],
}

impl<'a> Context<'a> {
    fn find_temporary(&self, object: &ObjectName) -> Option<&'a Temporary> {
        let database = object.database_or(self.database)?;
        self.temporary.iter().find(|table| table.is(database, &object.name))
    }

    pub fn is_temporary(&self, object: &ObjectName) -> bool {
        self.find_temporary(object).is_some()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PlanError {
    Refused(ServerError),
    /// The error stands unless a fresh look at this keyspace's schema changes things.
    Stale(Arc<str>, ServerError),
}

impl From<ServerError> for PlanError {
    fn from(error: ServerError) -> Self {
        Self::Refused(error)
    }
}

pub fn no_database() -> ServerError {
    Code::NO_DATABASE.with("No database selected")
}

pub fn plan(text: &Text<'_>, context: Context<'_>) -> Result<Plan, PlanError> {
    let verb = classify(text)?;
    let mut plan = Plan {
        reads_only: matches!(verb, Verb::Query | Verb::Describe | Verb::Set | Verb::Do),
        verb,
        keyspace: None,
        route: Route::Any,
        scan: Scan::of(text),
        unnamed_items: Vec::new(),
        insert_id: InsertId::Unchanged,
        uses_tables: false,
        is_plain: false,
        reads_metadata: false,
        routine_reads: false,
        searches_reference: false,
        ignores_by_copy: false,
        spans_keyspaces: false,
        directives: Directives::of(text)?,
    };
    let outline = match plan.verb {
        Verb::Control(_) => return Ok(plan),
        Verb::Query | Verb::Write | Verb::Set | Verb::Do | Verb::Call => Outline::of(text),
        _ => {
            plan.scan.facts.clear();
            Ok(Outline::default())
        }
    };
    let tables =
        outline.iter().flat_map(|outline| &outline.tables).filter_map(|table| table.name.clone());
    let named: Vec<ObjectName> = tables.chain(named_objects(text, &plan)).collect();
    let may_gather = outline.is_ok() && !context.targeted && is_gatherable(&plan.verb);
    let (model, several) = keyspace_of(&named, context, may_gather)?;
    plan.keyspace = model.map(|model| model.name.clone());
    plan.spans_keyspaces = several;
    plan.uses_tables = !named.is_empty() || outline.is_err();
    plan.reads_metadata = plan.uses_tables
        && named
            .iter()
            .all(|object| object.database_or(context.database).is_some_and(is_system_schema));
    if !plan.reads_metadata
        && plan.keyspace.is_some()
        && plan.keyspace.as_deref() == context.database
    {
        plan.scan.facts.retain(|(_, fact)| *fact != SessionFact::Database);
    }
    if let Ok(outline) = &outline {
        let has_fact =
            |item: &Span| plan.scan.facts.iter().any(|(span, _)| item.contains(&span.start));
        plan.unnamed_items = named_by_text(text, outline, has_fact);
    }
    if let Some(model) = model {
        Planner { text, context, model, named: &named, plan: &mut plan }.route(outline, several)?;
    }
    Ok(plan)
}

fn is_gatherable(verb: &Verb) -> bool {
    matches!(verb, Verb::Query | Verb::Write | Verb::Set | Verb::Do)
}

struct Planner<'a> {
    text: &'a Text<'a>,
    context: Context<'a>,
    model: &'a Model,
    named: &'a [ObjectName],
    plan: &'a mut Plan,
}

impl<'a> Planner<'a> {
    fn stale(&self, error: ServerError) -> PlanError {
        PlanError::Stale(self.model.name.clone(), error)
    }

    fn is_ours(&self, object: &ObjectName) -> bool {
        object.database_or(self.context.database) == Some(&self.model.name)
    }

    fn temporary(&self, object: &ObjectName) -> Option<&'a Temporary> {
        self.context.find_temporary(object).filter(|_| self.is_ours(object))
    }

    /// With `several`, the statement names tables of other keyspaces too.
    fn route(
        &mut self,
        outline: Result<Outline, Unreadable>,
        several: bool,
    ) -> Result<(), PlanError> {
        let Some(schema) = self.model.schema.as_deref() else {
            return Err(self.stale(Code::GENERAL.with(format!(
                "the schema of keyspace `{}` cannot be read yet; see `shardgate status`",
                self.model.name
            ))));
        };
        let programs = self.programs(schema)?;
        let targeted = self.context.targeted && self.context.database == Some(&self.model.name);
        if !several && (targeted || !self.model.spread) {
            return self.pass_through(schema, outline.ok());
        }
        let outline = match outline {
            Ok(outline) if outline.case_matters && schema.folds_case => {
                return Err(unsupported(
                    "names of tables that differ only in letter case, under lower_case_table_names; spell them alike",
                )
                .into());
            }
            Ok(outline) => outline,
            Err(Unreadable::TooDeep) => {
                return Err(unsupported(format_args!(
                    "more than {MAX_DEPTH} levels of nesting, 4,096 tables or 16,384 subqueries on a sharded keyspace"
                ))
                .into());
            }
            Err(Unreadable::Syntax) => {
                self.plan.route = Route::Unreadable;
                return Ok(());
            }
        };
        let temporary = self.named.iter().find_map(|object| self.temporary(object));
        self.plan.route = match self.plan.verb {
            Verb::Ddl => Route::All,
            Verb::Describe | Verb::Maintain | Verb::Direct | Verb::Load if temporary.is_some() => {
                Route::At(temporary.map(|table| table.at.clone()).unwrap_or_default())
            }
            Verb::Describe
                if self.text.is(0, "SHOW")
                    && (0..self.text.len()).any(|at| self.text.is(at, "SELECT")) =>
            {
                return Err(across_shards("a subquery in SHOW").into());
            }
            Verb::Set if (0..self.text.len()).any(|at| sets_insert_id(self.text, at)) => {
                return Err(unsupported(
                    "SET insert_id on a sharded keyspace; give the id in the INSERT",
                )
                .into());
            }
            Verb::Describe => Route::Any,
            Verb::Maintain | Verb::LockTables => Route::All,
            Verb::Direct => return Err(across_shards(&self.text.keyword(0)).into()),
            Verb::Load => Route::Gather,
            _ => {
                if let Some(reason) =
                    self.model.needs_all_shards(&programs).filter(|_| self.model.spread)
                {
                    return Err(unsupported(format_args!(
                        "a routine or trigger that {reason}, unless one shard is targeted with USE `keyspace:shard`"
                    )).into());
                }
                match several || self.has_spread_view(schema) {
                    true => Route::Gather,
                    false => self.spread(schema, &outline)?,
                }
            }
        };
        Ok(())
    }

    fn views(&self, schema: &'a Schema) -> impl Iterator<Item = &'a Program> {
        let ours = self
            .named
            .iter()
            .filter(|object| self.is_ours(object) && self.temporary(object).is_none());
        ours.filter_map(|object| Some(schema.find(&schema.views, &object.name)?.1))
    }

    fn has_spread_view(&self, schema: &'a Schema) -> bool {
        self.views(schema)
            .any(|view| self.model.needs_all_shards(&schema.reach(view.clone())).is_some())
    }

    /// Adds the effects of the stored programs that the statement runs, and returns its routines
    /// and triggers as one.
    fn programs(&mut self, schema: &'a Schema) -> Result<Program, PlanError> {
        let mut programs = Program::default();
        if self.plan.verb == Verb::Ddl && crate::sql::ddl::defines_program(self.text) {
            self.plan.scan.effects = Effects::default();
        }
        if matches!(self.plan.verb, Verb::Ddl | Verb::Describe | Verb::LockTables | Verb::Maintain)
        {
            return Ok(programs);
        }
        let writes = matches!(self.plan.verb, Verb::Write | Verb::Load);
        for object in self
            .named
            .iter()
            .filter(|object| self.is_ours(object) && self.temporary(object).is_none())
        {
            let triggers =
                schema.table(&object.name).filter(|_| writes).map(|table| &table.triggers);
            triggers.inspect(|found| programs.merge(found));
            if self.plan.verb == Verb::Call
                && self.named.last() == Some(object)
                && !schema.routines.contains_key(&object.name.to_lowercase())
            {
                let message =
                    format!("PROCEDURE {}.{} does not exist", self.model.name, object.name);
                return Err(self.stale(Code::DOES_NOT_EXIST.with(message)));
            }
        }
        programs.calls.extend(self.plan.scan.calls.iter().map(|call| call.name.to_lowercase()));
        let routines = schema.reach(programs.clone());
        let called = Program { calls: programs.calls.clone(), ..Program::default() };
        self.plan.routine_reads = !schema.reach(called).tables.is_empty();
        self.views(schema).for_each(|view| programs.merge(view));
        let programs = schema.reach(programs);
        self.plan.uses_tables |= programs.dynamic || !programs.tables.is_empty();
        let effects = &mut self.plan.scan.effects;
        effects.merge(&programs.effects);
        effects.sets_insert_id |=
            self.plan.verb == Verb::Call && (programs.writes || programs.dynamic);
        self.plan.reads_only &= !(programs.writes || effects.opaque || effects.changes_locks);
        self.plan.is_plain = matches!(self.plan.verb, Verb::Query | Verb::Write)
            && effects.assigns.is_empty()
            && !(programs.sets || effects.opaque || effects.sets_insert_id);
        Ok(routines)
    }

    fn pass_through(&mut self, schema: &Schema, outline: Option<Outline>) -> Result<(), PlanError> {
        let first = self.named.first().filter(|object| self.temporary(object).is_none());
        let table = first.and_then(|object| schema.named_table(&object.name));
        self.plan.insert_id =
            match (&self.plan.verb, outline.as_ref().map(|outline| &outline.change)) {
                (_, Some(Change::Insert(insert))) => {
                    insert::native_insert_id(self.text, insert, table.map(|(_, table)| table))
                }
                (Verb::Load, _) | (Verb::Write, None) => InsertId::Ask,
                _ => InsertId::Unchanged,
            };
        let (Some((name, table)), Some(Change::Insert(insert))) =
            (table, outline.as_ref().map(|outline| &outline.change))
        else {
            return Ok(());
        };
        let id = self.model.id_column(name, table);
        let destination = match self.model.distribution(name, table) {
            // With one shard named, the gate still makes the ids and refuses rows of other shards.
            Ok(Distribution::Keyed(key)) if self.model.spread => Destination::Keyed(key),
            // The VSchema asks for ids that MySQL would not make.
            _ if id.is_some_and(|id| !id.auto_increment) => Destination::Everywhere,
            _ => return Ok(()),
        };
        if !matches!(insert.source, outline::Source::Query) {
            let plan = InsertPlan::new(self.text, insert, (name, table), destination, id);
            self.plan.route = Route::Insert(Box::new(plan.map_err(|error| self.stale(error))?));
            self.plan.insert_id = InsertId::Unchanged;
        }
        Ok(())
    }

    fn source(
        &self,
        schema: &'a Schema,
        object: Option<&ObjectName>,
    ) -> Result<Source<'a>, PlanError> {
        let unknown = |distribution| Ok(Source { name: "", table: None, distribution });
        let Some(object) = object else { return unknown(None) };
        if let Some(temporary) = self.temporary(object) {
            return unknown(Some(Distribution::Pinned(temporary.at.clone())));
        }
        if object.database.as_deref().is_some_and(is_system_schema) {
            return unknown(Some(Distribution::Pinned(KeyspaceId::default())));
        }
        if !self.is_ours(object) || schema.find(&schema.views, &object.name).is_some() {
            return unknown(None);
        }
        let Some((name, table)) = schema.find(&schema.tables, &object.name) else {
            let message = format!("Table '{}.{}' doesn't exist", self.model.name, object.name);
            return Err(self.stale(Code::NO_SUCH_TABLE.with(message)));
        };
        let distribution = self
            .model
            .distribution(name, table)
            .map_err(|why| self.stale(Code::NOT_SUPPORTED.with(why)))?;
        Ok(Source { name, table: Some(table), distribution: Some(distribution) })
    }

    fn spread(&mut self, schema: &'a Schema, outline: &Outline) -> Result<Route, PlanError> {
        let sources = outline.tables.iter().map(|table| self.source(schema, table.name.as_ref()));
        let sources = sources.collect::<Result<Vec<_>, _>>()?;
        let written = written(outline, &sources);
        for source in written.iter().map(|&index| &sources[index]) {
            if source.distribution.is_none() && self.named.iter().all(|object| self.is_ours(object))
            {
                return Err(unsupported("writing through a view on a sharded keyspace").into());
            }
            let only_adds = matches!(&outline.change, Change::Insert(insert) if !insert.replace && insert.on_duplicate.is_empty());
            if !only_adds && self.model.cascades_into_key(source.name) {
                return Err(unsupported(format_args!(
                    "changing `{}`, whose foreign keys cascade into a shard key",
                    source.name
                ))
                .into());
            }
        }
        if written.iter().any(|&index| sources[index].distribution == Some(Distribution::Reference))
        {
            let inserts = matches!(outline.change, Change::Insert(_));
            let has_children = |&index: &usize| self.model.has_spread_children(sources[index].name);
            self.plan.searches_reference = sources.len() > 1 || !inserts;
            let only_adds =
                matches!(&outline.change, Change::Insert(insert) if insert.on_duplicate.is_empty());
            self.plan.ignores_by_copy =
                !only_adds && outline.ignores(self.text) && written.iter().any(has_children);
            return self.broadcast(outline, &sources, &written);
        }
        if let (Change::Insert(insert), [first, others @ ..]) =
            (&outline.change, sources.as_slice())
        {
            match (first.table, &first.distribution) {
                (Some(_), _)
                    if others.iter().any(Source::is_spread)
                        || matches!(insert.source, outline::Source::Query) =>
                {
                    return Ok(Route::Gather);
                }
                (Some(_), _) => {
                    return self.insert(insert, first).map(|plan| Route::Insert(Box::new(plan)));
                }
                (None, _) => self.plan.insert_id = InsertId::Ask,
            }
        }
        if !sources.iter().any(Source::is_spread) {
            return Ok(Route::Any);
        }
        Ok(self.keyed(outline, &sources)?)
    }

    fn keyed(&self, outline: &Outline, sources: &[Source<'_>]) -> Result<Route, ServerError> {
        let (groups, together) = Colocation::new(self.text, outline, sources).groups(self.text);
        let effects = &self.plan.scan.effects;
        let limit = outline.limit.clone().and_then(|span| limit(self.text, span));
        let leaves_state = !effects.assigns.is_empty() || effects.sets_insert_id;
        let across = match self.plan.verb {
            _ if !together || leaves_state || outline.limit.is_some() != limit.is_some() => {
                Tier::Gather
            }
            Verb::Query if outline.combines_rows => Tier::Merge,
            Verb::Query => Tier::Scatter,
            _ if outline.combines_rows || limit.is_some() => Tier::Gather,
            _ => Tier::Scatter,
        };
        let (mut new_keys, mut new_ids) = (Vec::new(), Vec::new());
        let assignments = match &outline.change {
            Change::Update(assignments) => assignments.as_slice(),
            _ => &[],
        };
        for Assignment { column, value } in assignments {
            for index in outline.candidates(0, 0..sources.len(), column) {
                let source = &sources[index];
                let id = source.table.and_then(|table| self.model.id_column(source.name, table));
                let unchanged = expr::column(self.text, value.clone()).as_ref() == Some(column);
                let constant = expr::constant(self.text, value.clone());
                if let Some(key) = source
                    .key()
                    .filter(|key| !unchanged && same_name(&key.column.name, &column.name))
                {
                    let Some(constant) = constant else { return Ok(Route::Gather) };
                    new_keys.push((key.clone(), constant));
                }
                if let Some(id) = id.filter(|id| !unchanged && same_name(&id.name, &column.name)) {
                    let Some(constant) = constant else { return Ok(Route::Gather) };
                    new_ids.push((IdColumn::new(source.name, id)?, constant));
                }
            }
        }
        Ok(Route::Keyed(Keyed { groups, new_keys, new_ids, across, limit }))
    }
}

fn sets_insert_id(text: &Text<'_>, at: usize) -> bool {
    let variable = text.variable(at).filter(|_| text.kind(at) == Some(Kind::SystemVariable));
    let name = variable.or_else(|| text.name(at)).unwrap_or_default().to_lowercase();
    name.rsplit('.').next() == Some("insert_id") && text.is_any(at + 1, &["=", ":="])
}

fn limit(text: &Text<'_>, span: Span) -> Option<Limit> {
    let number = |at| expr::constant(text, at..at + 1);
    let (offset, count) = match span.len() {
        1 => (None, number(span.start)?),
        3 if text.is(span.start + 1, ",") => (Some(number(span.start)?), number(span.start + 2)?),
        3 if text.is(span.start + 1, "OFFSET") => {
            (Some(number(span.start + 2)?), number(span.start)?)
        }
        _ => return None,
    };
    Some(Limit { span, offset, count })
}
