//! Makes the plan for a statement. It looks at no literal's value, so the plan holds for every
//! statement of the same shape. What it cannot plan correctly it refuses.

mod branch;
mod objects;
mod programs;
mod proof;
mod targeted;
mod tied;
mod ties;
mod whole;
mod writes;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::branch::{Choices, branch, temporary_tables};
use self::objects::keyspace_of;
pub use self::objects::named_objects;
use self::programs::refusal;
pub use self::ties::{check_tied_routine, check_tied_trigger};
use super::colocate::Colocation;
use super::constraints::{Crossing, Effect};
use super::insert::{self, IdColumn};
use super::lookup::Lookup;
use super::model::{Catalog, Model, is_system_schema};
use super::op::{Keyed, Limit, NewKey, Op, Reach, Strategy};
use super::plan::{InsertId, Plan, across_shards};
use super::point::PointRead;
use super::range::KeyspaceId;
use super::schema::{Column, Schema};
use super::scope::Scope;
use super::site::Site;
use super::stored::Stored;
use crate::sql::control::{Verb, classify};
use crate::sql::directives::Directives;
use crate::sql::effects::{Scan, SessionFact};
use crate::sql::expr::same_name;
use crate::sql::item::named_by_text;
use crate::sql::lexer::Kind;
use crate::sql::outline::{Assignment, Change, Outline, Unreadable};
use crate::sql::text::{ObjectName, Span, Text};
use crate::sql::{MAX_DEPTH, expr};
use crate::wire::error::{Code, ServerError, unsupported};

const GATHER: Op = Op::Branch(Strategy::Gather);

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
    /// `None` for a client's own statement.
    pub nesting: Option<Nesting<'a>>,
}

/// For a statement of a stored program: how many programs it is inside, and what is left of the proof's limit.
#[derive(Debug, Clone, Copy)]
pub struct Nesting<'a> {
    depth: u8,
    statements_left: &'a Cell<u32>,
}

impl<'a> Context<'a> {
    /// That of a new session in a keyspace.
    pub fn new(catalog: &'a Catalog, keyspace: &'a str) -> Self {
        Self { catalog, database: Some(keyspace), targeted: false, temporary: &[], nesting: None }
    }

    pub fn find_temporary(&self, object: &ObjectName) -> Option<&'a Temporary> {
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
    /// The error stands unless a fresh look at this object of the keyspace changes things.
    Stale {
        keyspace: Arc<str>,
        object: String,
        error: ServerError,
    },
}

impl PlanError {
    pub(super) fn stale(model: &Model, object: &str, error: ServerError) -> Self {
        Self::Stale { keyspace: model.name.clone(), object: object.into(), error }
    }

    pub fn into_error(self) -> ServerError {
        let (Self::Refused(error) | Self::Stale { error, .. }) = self;
        error
    }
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
    let mut plan = Plan::new(classify(text)?, Scan::of(text), Directives::of(text)?);
    plan.opens_handler = text.is(0, "HANDLER");
    let outline = match plan.verb {
        Verb::Control(_) => return Ok(plan),
        Verb::Query | Verb::Write | Verb::Set | Verb::Do | Verb::Call => Outline::of(text),
        _ => {
            plan.scan.facts.clear();
            plan.scan.server_values.retain(|_| plan.verb == Verb::Load);
            Ok(Outline::default())
        }
    };
    let tables =
        outline.iter().flat_map(|outline| &outline.tables).filter_map(|table| table.name.clone());
    let named: Vec<ObjectName> = tables.chain(named_objects(text, &plan.verb)).collect();
    let may_gather = outline.is_ok() && !context.targeted && is_gatherable(&plan.verb);
    let (model, several) = keyspace_of(&named, context, may_gather)?;
    plan.keyspace = model.map(|model| model.name.clone());
    if several {
        let databases = named.iter().filter_map(|object| object.database_or(context.database));
        let databases: std::collections::BTreeSet<&str> = databases.collect();
        let known = context.catalog.keys().filter(|name| databases.contains(&***name));
        plan.keyspaces = known.cloned().collect();
    }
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
        let facts = plan.scan.facts.iter().map(|(span, _)| span);
        let mut values: Vec<usize> =
            facts.chain(&plan.scan.server_values).map(|span| span.start).collect();
        values.sort_unstable();
        let has_value = |item: &Span| {
            let first = values.get(values.partition_point(|&at| at < item.start));
            first.is_some_and(|at| item.contains(at))
        };
        plan.unnamed_items = named_by_text(text, outline, has_value);
        plan.shaping_literals = outline.shaping_literals(text);
        let limit = outline.limit.clone().filter(|_| plan.verb == Verb::Query);
        plan.has_lock_clause = outline.blocks.iter().any(|block| !block.locks.is_empty());
        let schema = model.and_then(|model| model.schema.as_deref());
        if let Some(schema) = schema.filter(|_| !plan.reads_metadata && !plan.directives.no_batch) {
            plan.point = PointRead::of(text, outline, schema).map(Box::new);
        }
        plan.offset = limit.and_then(|span| Limit::of(text, span)?.offset);
    }
    if let Some(model) = model {
        Planner { text, context, model, named: &named, plan: &mut plan }.route(outline, several)?;
    }
    let has = |word| (0..text.len()).any(|at| text.is(at, word));
    if plan.verb == Verb::Ddl && has("AUTO_INCREMENT") && has("SELECT") {
        // A table that is made from a query can give its rows ids.
        plan.insert_id = InsertId::Ask;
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
            let words = format!(
                "the schema of keyspace `{}` cannot be read yet; see `shardgate status`",
                self.model.name
            );
            return Err(PlanError::stale(self.model, "", Code::GENERAL.with(words)));
        };
        let programs = self.programs(schema)?;
        let targeted = self.context.targeted && self.context.database == Some(&self.model.name);
        let is_spread = self.model.spread
            && (!self.model.is_one_shard || self.may_cascade(schema, outline.as_ref().ok()));
        if !several && (targeted || !is_spread) {
            let outline = outline.ok();
            if is_spread {
                let scope =
                    match outline.as_ref().map(|own| Scope::new(self.text, own, self.context)) {
                        Some(Err(error)) if self.may_write_keys(schema, outline.as_ref()) => {
                            return Err(self.unless_in_program(error));
                        }
                        scope => scope.and_then(Result::ok),
                    };
                self.plan.crossing = self.crossing(schema, scope.as_ref())?;
                self.check_keeps_keys(schema, &programs, scope.as_ref())?;
            }
            let adds_rows = self.plan.verb == Verb::Load
                || outline.as_ref().is_some_and(|own| matches!(own.change, Change::Insert(_)));
            if adds_rows && is_spread {
                let table = self.named.first().filter(|object| self.temporary(object).is_none());
                self.plan.root =
                    table.and_then(|table| self.home_of(schema, table)).map_or(Op::Any, Op::At);
            }
            return self.pass_through(schema, outline.as_ref());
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
                self.plan.root = Op::Unreadable;
                return Ok(());
            }
        };
        let temporary = self.named.iter().find_map(|object| self.temporary(object));
        self.plan.root = match self.plan.verb {
            Verb::Ddl => Op::All,
            Verb::Describe | Verb::Maintain | Verb::Direct | Verb::Load if temporary.is_some() => {
                Op::At(temporary.map(|table| table.at.clone()).unwrap_or_default())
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
            Verb::Describe => self.home_of_named(schema).map_or(Op::Any, Op::At),
            Verb::Maintain => self.home_of_named(schema).map_or(Op::All, Op::At),
            Verb::LockTables => Op::All,
            Verb::Direct => Op::At(self.home_of_named(schema).ok_or_else(|| {
                let verb = self.text.keyword(0);
                unsupported(format_args!(
                    "{verb} across shards; target one shard at a time with USE `keyspace:shard`"
                ))
            })?),
            Verb::Load => {
                let site = self.site_of(&programs);
                self.plan.crossing = self.crossing(schema, None)?;
                if let Some(home) = site.ok().and_then(|site| self.home_of_load(schema, &site)) {
                    self.plan.insert_id = InsertId::Ask;
                    Op::At(home)
                } else {
                    self.check_runs_anywhere(schema).map(|()| GATHER)?
                }
            }
            _ if !several && Site::of(self.model, &programs).is_err() => {
                let what = Site::of(self.model, &programs).err().unwrap_or_default();
                let scope = Scope::new(self.text, &outline, self.context)?;
                self.plan.crossing = scope.crossing();
                let refuse =
                    |why| refusal(&if why == what { why } else { format!("{what} and {why}") });
                let op = self.tied(schema, &scope, refuse)?;
                self.unless_ranked(&scope, op)?
            }
            _ => {
                let site = self.site_of(&programs)?;
                let scope = Scope::new(self.text, &outline, self.context)?;
                self.plan.crossing = scope.crossing();
                let may_go_home = !several && !self.plan.crossing.any();
                if let Some(home) = self.home(schema, &scope, site.clone()).filter(|_| may_go_home)
                {
                    self.plan.root = Op::Keyed(Keyed::new(vec![Reach::At(home)], GATHER));
                    return self.pass_through(schema, Some(&outline));
                } else if site != Site::Anywhere {
                    self.check_runs_anywhere(schema)?;
                }
                let op = match several || self.follow_views(schema, &scope)? {
                    true => GATHER,
                    false => self.spread(schema, &scope)?,
                };
                self.unless_ranked(&scope, op)?
            }
        };
        Ok(())
    }

    /// Whether it may set off a cascade that the gate must log.
    fn may_cascade(&self, schema: &'a Schema, outline: Option<&Outline>) -> bool {
        let outline = outline.filter(|_| matches!(self.plan.verb, Verb::Write | Verb::Load));
        let Some(Ok(scope)) = outline.map(|own| Scope::new(self.text, own, self.context)) else {
            return false;
        };
        let is_view_of_several = |table: usize| {
            let name = scope.outline.tables[table].name.as_ref();
            scope.stored[table].is_none()
                && name.is_some_and(|name| self.view(schema, name).is_some())
        };
        self.crossing(schema, Some(&scope)).is_ok_and(Crossing::any)
            || scope.written().into_iter().any(is_view_of_several)
    }

    fn crossing(
        &self,
        schema: &'a Schema,
        scope: Option<&Scope<'_>>,
    ) -> Result<Crossing, PlanError> {
        if self.plan.verb != Verb::Load {
            return Ok(scope.map(Scope::crossing).unwrap_or_default());
        }
        let deletes = (0..self.text.len()).any(|at| self.text.are(at, &["REPLACE", "INTO"]));
        let stored = match self.named.first().map(|own| Stored::find(own, self.context, true)) {
            Some(Err(error)) if self.may_write_keys(schema, None) => return Err(error),
            stored => stored.and_then(|own| own.ok()?),
        };
        let effect = Effect { inserts: true, deletes, ..Effect::default() };
        Ok(stored.map(|own| own.crossing(&effect)).unwrap_or_default())
    }

    fn pass_through(
        &mut self,
        schema: &Schema,
        outline: Option<&Outline>,
    ) -> Result<(), PlanError> {
        let first = self.named.first().filter(|object| self.temporary(object).is_none());
        let table = first.and_then(|object| schema.named_table(&object.name));
        let insert = match outline.map(|outline| &outline.change) {
            Some(Change::Insert(insert)) => Some(insert),
            _ => None,
        };
        self.plan.insert_id = match (&self.plan.verb, insert) {
            (_, Some(insert)) => {
                insert::native_insert_id(self.text, insert, table.map(|(_, table)| table))
            }
            (Verb::Load, _) => InsertId::Ask,
            (Verb::Write, _) if outline.is_none() => InsertId::Ask,
            _ => InsertId::Unchanged,
        };
        let (Some((name, base)), Some(insert)) = (table, insert) else {
            return Ok(());
        };
        let stored = Stored {
            model: self.model,
            schema,
            name,
            base,
            table: std::borrow::Cow::Borrowed(base),
            access: super::stored::Access::Direct,
            distribution: self.model.distribution(name, base).ok().filter(|_| self.model.spread),
        };
        if let Some(plan) = self.insert_on_one_shard(insert, &stored)? {
            self.plan.root = Op::Insert(Box::new(plan));
            self.plan.insert_id = InsertId::Unchanged;
        }
        Ok(())
    }

    fn spread(&mut self, schema: &'a Schema, scope: &Scope<'_>) -> Result<Op, PlanError> {
        let runs_once = self.must_run_once(schema, scope);
        if let Some(op) = self.write(scope, runs_once)? {
            return Ok(op);
        } else if !scope.all().any(|table| scope.is_spread(table)) {
            return Ok(Op::Any);
        }
        Ok(self.keyed(scope, runs_once)?)
    }

    fn keyed(&self, scope: &Scope<'_>, runs_once: bool) -> Result<Op, ServerError> {
        let outline = scope.outline;
        let colocation = Colocation::new(scope);
        let (groups, leader) = colocation.groups();
        let effects = &self.plan.scan.effects;
        let limit = outline.limit.clone().and_then(|span| Limit::of(self.text, span));
        let leaves_state = !effects.assigns.is_empty() || effects.sets_insert_id;
        let across = match self.plan.verb {
            _ if leader.is_none() || leaves_state || runs_once => GATHER,
            _ if outline.limit.is_some() != limit.is_some() => GATHER,
            Verb::Query if outline.combines_rows => Op::Branch(Strategy::Merge),
            Verb::Query => Op::Scatter(limit),
            _ if outline.combines_rows || limit.is_some() => GATHER,
            _ => Op::Scatter(None),
        };
        let mut keyed = Keyed { named: colocation.named_keys(), ..Keyed::new(groups, across) };
        let mut new_keys = BTreeMap::new();
        let assignments = match &outline.change {
            Change::Update(assignments) => assignments.as_slice(),
            _ => &[],
        };
        for Assignment { column, value } in
            assignments.iter().filter(|set| set.is_change(self.text))
        {
            let constant = expr::constant(self.text, value.clone());
            let found = scope.each_among(0, scope.all(), column);
            for found in found.into_iter().filter_map(|found| found.column()) {
                let Some(stored) = &scope.stored[found.table] else { continue };
                if let Some((key, part)) = stored.key().zip(stored.key_part(found.column)) {
                    let Some(constant) = constant else { return Ok(GATHER) };
                    let (_, parts) = new_keys.entry(found.table).or_insert((key, BTreeMap::new()));
                    parts.insert(part, constant);
                }
                if let Some(id) = stored.id_column().filter(|_| stored.is_id(found.column)) {
                    let Some(constant) = constant else { return Ok(GATHER) };
                    keyed.new_ids.push((IdColumn::new(stored.name, id)?, constant));
                }
            }
        }
        for (table, (key, set)) in new_keys {
            // A part that stays as it is must be known too.
            let value =
                |(part, column): (usize, &Column)| match colocation.values(table, &column.name) {
                    Some(known) if known.len() == 1 && !set.contains_key(&part) => {
                        known.first().copied()
                    }
                    _ => set.get(&part).copied(),
                };
            let Some(values) = key.columns().enumerate().map(value).collect() else {
                return Ok(GATHER);
            };
            keyed.new_keys.push(NewKey { key: key.clone(), values });
        }
        let leader = leader.filter(|_| keyed.new_keys.is_empty() && keyed.new_ids.is_empty());
        keyed.lookup = leader
            .and_then(|table| self.lookup(scope, colocation.lookup(table)?, table))
            .map(Box::new);
        Ok(Op::Keyed(keyed))
    }

    /// Fits a lookup of the leading table to the statement's locks.
    fn lookup(&self, scope: &Scope<'_>, lookup: Lookup, table: usize) -> Option<Lookup> {
        let (plan, outer) = (&*self.plan, scope.outline.blocks.first()?);
        let mut lookup = match plan.verb {
            Verb::Query if !plan.routine_writes => lookup.locking(&scope.lock(table))?,
            Verb::Write if scope.written().contains(&table) => lookup.locking(" FOR UPDATE")?,
            _ => return None,
        };
        let effects = &plan.scan.effects;
        let shows_row = match plan.verb {
            Verb::Query => {
                plan.reads_only
                    && outer.keeps_rows(self.text)
                    && plan.offset.is_none()
                    && !effects.counts_found_rows
            }
            // A row that IGNORE skips has fired its triggers.
            _ => !plan.routine_writes && !scope.outline.ignores(self.text),
        };
        lookup.proves_itself = shows_row
            && plan.is_plain
            && !effects.locks
            && lookup.index.is_unique
            && lookup.count() == 1;
        Some(lookup)
    }
}

fn sets_insert_id(text: &Text<'_>, at: usize) -> bool {
    let variable = text.variable(at).filter(|_| text.kind(at) == Some(Kind::SystemVariable));
    let name = variable.or_else(|| text.name(at)).unwrap_or_default().to_lowercase();
    name.rsplit('.').next() == Some("insert_id") && text.is_any(at + 1, &["=", ":="])
}
