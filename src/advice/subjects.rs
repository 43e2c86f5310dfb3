//! The things that a layout can break, and what it would do to each. Pure.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cascades::{self, Hidden};
use crate::catalog::workload::Seen;
use crate::routing::constraints::{Constraints, Effect};
use crate::routing::forecast::{Forecast, forecast, scatters};
use crate::routing::model::{Catalog, Model};
use crate::routing::planner::{Context, PlanError, check_tied_routine};
use crate::routing::program::{Program, Source};
use crate::routing::schema::Schema;
use crate::routing::site::Site;
use crate::schema::checks::{guarded_column, trigger_fault};
use crate::sql::ddl::trigger;
use crate::sql::lexer::Dialect;
use crate::sql::quote;
use crate::sql::redact::without_literals;
use crate::sql::split::Lexed;
use crate::topology::workflow::EventSite;
use crate::workflow::inventory::{Inventory, TableFacts};

const TIE_OR_KEEP: &str = "tie its rows by the shard key, or keep its tables whole";

/// Something that would stop working. Fields may be added, never renamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    /// `table`, `view`, `routine`, `trigger`, `event` or `statement`.
    pub kind: String,
    pub name: String,
    pub problem: String,
    pub way_out: String,
    /// Whether it keeps a reshard from starting.
    pub stops_reshard: bool,
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} `{}` {}; {}", self.kind, self.name, self.problem, self.way_out)
    }
}

pub enum What {
    /// A table's place and its keys.
    Table(TableFacts),
    View,
    Routine(Arc<Source>),
    /// With its table.
    Trigger(String, Arc<Source>),
    Event(Source),
    Cascade(Hidden),
    /// With how often it has run.
    Statement(Lexed, u64),
}

pub struct Subject {
    pub what: What,
    pub name: String,
    /// The tables whose layout matters to it.
    pub tables: BTreeSet<String>,
}

/// A keyspace under one layout, among the other keyspaces as they are.
pub struct Trial<'a> {
    pub model: &'a Model,
    catalog: Catalog,
}

fn tables_of(schema: &Schema, program: Program) -> BTreeSet<String> {
    schema.tables_of(&schema.reach(program)).map(|(name, _)| name.clone()).collect()
}

/// All that a keyspace has, and the statements that have been seen in it.
pub fn subjects(keys: Constraints<'_>, inventory: &Inventory, seen: Vec<Seen>) -> Vec<Subject> {
    let (schema, mut all) = (keys.schema, Vec::new());
    let mut add = |what, name: &str, tables| all.push(Subject { what, name: name.into(), tables });
    for (name, table) in &schema.tables {
        let facts = inventory.tables.get(name).cloned().unwrap_or_default();
        add(What::Table(facts), name, keys.with_neighbours(name));
        for source in &table.triggers.sources {
            let tables = &tables_of(schema, source.program()) | &[name.clone()].into();
            add(What::Trigger(name.clone(), source.clone()), &source.name, tables);
        }
    }
    for (name, view) in &schema.views {
        add(What::View, name, tables_of(schema, view.clone()));
    }
    for source in schema.routines.values().flat_map(|own| &own.sources) {
        add(What::Routine(source.clone()), &source.name, tables_of(schema, source.program()));
    }
    for (name, event) in &inventory.events {
        add(What::Event(event.clone()), name, tables_of(schema, event.program()));
    }
    for hidden in cascades::hidden(keys, inventory) {
        let (name, tables) = (hidden.parent.clone(), hidden.tables.clone());
        add(What::Cascade(hidden), &name, tables);
    }
    for Seen { sql, dialect, count, .. } in seen {
        let Ok(lexed) = Lexed::new(sql, dialect) else { continue };
        let (mut shape, mut program) = (Vec::new(), Program::of(&lexed.text()));
        program.tables.extend(lexed.text().names().map(|name| name.to_lowercase()));
        without_literals(&lexed.text(), &mut shape);
        let tables = tables_of(schema, program);
        if !tables.is_empty() {
            add(What::Statement(lexed, count), &String::from_utf8_lossy(&shape), tables);
        }
    }
    all
}

fn words(error: PlanError) -> String {
    String::from_utf8_lossy(&error.into_error().message).into()
}

impl Subject {
    pub fn kind(&self) -> &'static str {
        match self.what {
            What::Table(_) | What::Cascade(_) => "table",
            What::View => "view",
            What::Routine(_) => "routine",
            What::Trigger(..) => "trigger",
            What::Event(_) => "event",
            What::Statement(..) => "statement",
        }
    }
}

impl<'a> Trial<'a> {
    pub fn new(model: &'a Model, others: &Catalog) -> Self {
        let mut catalog = others.clone();
        catalog.insert(model.name.clone(), model.clone());
        Self { model, catalog }
    }

    fn context(&self) -> Context<'_> {
        Context::new(&self.catalog, &self.model.name)
    }

    pub fn forecast(&self, statement: &Lexed) -> Result<Forecast, PlanError> {
        forecast(&statement.text(), self.context())
    }

    /// Where an event must run to do what it does on one MySQL.
    pub fn site_of_event(&self, schema: &Schema, event: &Source) -> Result<EventSite, String> {
        match Site::of(self.model, &schema.reach(event.program())) {
            Ok(Site::Anywhere) => Ok(EventSite::At(Vec::new())),
            Ok(Site::At(id)) => Ok(EventSite::At(id.bytes().into())),
            Err(_) if scatters(event, self.context()) => Ok(EventSite::Everywhere),
            Err(why) => Err(why),
        }
    }

    /// What keeps a workflow from moving the table, and the way out.
    fn obstacle(
        &self,
        keys: Constraints<'_>,
        name: &str,
        facts: &TableFacts,
    ) -> Option<(String, &'static str)> {
        let table = keys.table(name)?;
        let engine = facts.engine.as_str();
        let (what, way_out) = match self.model.unweighed_distribution(name, table.table) {
            _ if !["InnoDB", ""].contains(&engine) => {
                (format!("uses {engine}"), "convert it to InnoDB")
            }
            _ if self.model.vschema.layout(name).is_none() => {
                ("has no VSchema entry".into(), "give it one; `shardgate plan` proposes them")
            }
            Err(why) => (format!("cannot be placed: {why}"), "choose another shard key"),
            _ if table.table.is_keyless() && !self.model.vschema.key_columns(name).is_empty() => (
                "is sharded, but has no primary or unique NOT NULL key to copy it by".into(),
                "give it one, or keep it whole",
            ),
            _ => (
                cascades::outside_key(keys, name, facts)?,
                "drop that key, or make the cascades RESTRICT",
            ),
        };
        Some((what, way_out))
    }

    fn key_fault(keys: Constraints<'_>, name: &str) -> Option<String> {
        let table = keys.table(name)?;
        let taken = Effect::each(table).into_iter().filter(|effect| keys.needs_gate(table, effect));
        let refusal = taken.filter_map(|effect| keys.check_triggers(table, &effect).err()).next();
        refusal.map(|error| words(error.into())).or_else(|| keys.warnings(name).into_iter().next())
    }

    pub fn problem(&self, subject: &Subject) -> Option<Problem> {
        let (model, name, keys) = (self.model, &subject.name, Constraints::of(self.model)?);
        let refused = |error| {
            (format!("would be refused: {}", words(error)), "change it, or keep its tables whole")
        };
        let mut stops_reshard = false;
        let (problem, way_out) = match &subject.what {
            What::Table(facts) => match self.obstacle(keys, name, facts) {
                Some(obstacle) => {
                    stops_reshard = true;
                    obstacle
                }
                None => (
                    format!(
                        "would not keep a key as it does now: {}",
                        Self::key_fault(keys, name)?
                    ),
                    "shard the tables of that key by its columns, or keep them whole",
                ),
            },
            What::Cascade(hidden) => {
                stops_reshard = true;
                let problem =
                    format!("has cascades that the binlog would omit, since {}", hidden.why);
                (
                    Some(problem).filter(|_| !hidden.can_be_replayed(keys))?,
                    "keep it whole with all the tables that foreign keys tie it to, or make those keys RESTRICT during the reshard",
                )
            }
            What::View => {
                let query =
                    Lexed::new(format!("SELECT * FROM {}", quote::name(name)), Dialect::default())
                        .ok()?;
                refused(self.forecast(&query).err()?)
            }
            What::Statement(lexed, _) => refused(self.forecast(lexed).err()?),
            What::Routine(source) => {
                let reached = keys.schema.reach(source.program());
                let what = Site::of(model, &reached).err()?;
                match reached.dynamic || reached.defines {
                    true => (
                        format!("could not be called, since it {what}"),
                        "let the application run its statements",
                    ),
                    false => (
                        format!(
                            "could not be called, since it {what} and {}",
                            check_tied_routine(model, source).err()?
                        ),
                        TIE_OR_KEEP,
                    ),
                }
            }
            What::Trigger(table, source) => {
                let lexed = source.lexed();
                let fault = lexed.as_ref().map_or_else(
                    |why| Some(why.clone()),
                    |own| trigger_fault(table, &own.text(), model, keys.schema),
                );
                let assigned =
                    lexed.map(|own| trigger::assigned_columns(&own.text())).unwrap_or_default();
                let assigned = Vec::from_iter(assigned.into_iter().filter(|own| {
                    keys.table(table).is_some_and(|found| {
                        found.table.set_by_triggers.contains(&own.to_lowercase())
                    })
                }));
                match fault {
                    Some(why) => (
                        format!("would have writes to `{table}` refused, since it {why}"),
                        TIE_OR_KEEP,
                    ),
                    None => {
                        let column = guarded_column(table, &assigned, model, keys.schema)?;
                        stops_reshard = true;
                        (
                            format!(
                                "sets `{column}`, which the gate must know before the row is written"
                            ),
                            "shard by another column, or keep the table whole",
                        )
                    }
                }
            }
            What::Event(source) => {
                let why = self.site_of_event(keys.schema, source).err()?;
                (
                    format!("would be disabled, since it {why}"),
                    "keep its tables whole, or let the application run its statements",
                )
            }
        };
        Some(Problem {
            kind: subject.kind().into(),
            name: name.clone(),
            problem,
            way_out: way_out.into(),
            stops_reshard,
        })
    }
}
