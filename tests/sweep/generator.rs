//! Draws an episode from a seed, and holds what the parts of a statement must know of each other.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use crate::dice::Dice;
use crate::scenes::Scene;
use crate::schema::{Clock, Column, Kind, Role, Schema, Table};
use crate::script::{Effect, Episode, Settings, Step};
use crate::session::first_settings;

pub const STEPS: usize = 200;

/// Draws one step.
pub struct Generator<'a> {
    pub dice: &'a Dice,
    pub seed: u64,
    pub schema: &'a Schema,
    pub clock: Clock,
    pub settings: &'a Settings,
    /// The table that the statement writes. MySQL refuses it in a subquery.
    pub target: Cell<Option<&'a Table>>,
    /// MySQL opens a temporary table only once in a statement.
    has_temporary: Cell<bool>,
    aliases: Cell<usize>,
    tags: RefCell<BTreeSet<&'static str>>,
}

/// A table under the name that it has in a statement.
#[derive(Clone)]
pub struct Source<'a> {
    pub alias: String,
    pub table: &'a Table,
}

impl Source<'_> {
    pub fn name(&self, column: &Column) -> String {
        format!("{}.{}", self.alias, column.name)
    }

    pub fn number(&self) -> String {
        self.name(self.table.number())
    }

    pub fn primary_key(&self) -> Vec<String> {
        self.table.with_role(Role::Key).map(|column| self.name(column)).collect()
    }

    /// What stands for it after FROM.
    pub fn declared(&self) -> String {
        if self.alias == self.table.name {
            return self.alias.clone();
        }
        format!("{} {}", self.table.name, self.alias)
    }
}

impl<'a> Generator<'a> {
    /// Records a feature that the statement uses, for the report.
    pub fn tag(&self, tag: &'static str) {
        self.tags.borrow_mut().insert(tag);
    }

    pub fn has_mode(&self, flag: &str) -> bool {
        self.settings["sql_mode"].split([',', '\'']).any(|set| set == flag)
    }

    /// One of the tables that the statement may still use. The first two are sharded, so there is one.
    pub fn table(&self) -> &'a Table {
        let is_free = |table: &&Table| {
            self.target.get().is_none_or(|target| target.base != table.base)
                && !(table.kind == Kind::Temporary && self.has_temporary.get())
        };
        let table = self.dice.any(self.schema.tables.iter().filter(is_free)).unwrap();
        match table.kind {
            Kind::Sharded => {}
            Kind::Reference => self.tag("reference table"),
            Kind::View => self.tag("view"),
            Kind::Temporary => {
                self.tag("temporary table");
                self.has_temporary.set(true);
            }
        }
        table
    }

    pub fn source(&self) -> Source<'a> {
        self.aliased(self.table())
    }

    pub fn aliased(&self, table: &'a Table) -> Source<'a> {
        self.aliases.set(self.aliases.get() + 1);
        Source { alias: format!("t{}", self.aliases.get()), table }
    }

    fn step(&self, scene: Option<Scene>) -> Step {
        let mut step = match (self.dice.below(100), scene) {
            (0..6, Some(scene)) => self.scene(scene),
            (6..9, _) => self.session_step(),
            (9..12, _) => self.side_effect(),
            (12..52, _) => self.write(),
            _ => self.read(),
        };
        step.binary = step.effect != Effect::Session && self.dice.chance(25);
        step
    }
}

pub fn episode(seed: u64) -> Episode {
    let dice = Dice::new(seed);
    let scene = Scene::choose(&dice);
    let clock = if scene == Some(Scene::Volatile) { Clock::Running } else { Clock::Frozen };
    let mut schema = Schema::new(&dice, seed, clock);
    schema.fixtures.extend(scene.map(|scene| scene.fixture(&dice, seed)));
    let mut settings = first_settings(clock, schema.oddities);
    let mut steps = Vec::new();
    while steps.len() < STEPS {
        let generator = Generator {
            dice: &dice,
            seed,
            schema: &schema,
            clock,
            settings: &settings,
            target: Cell::default(),
            has_temporary: Cell::default(),
            aliases: Cell::default(),
            tags: RefCell::default(),
        };
        let change = dice.chance(6).then(|| generator.setting());
        let step = match &change {
            Some((name, value)) => Step::session(format!("set {name} = {value}")),
            None if steps.len() == STEPS - 1 && scene == Some(Scene::Ids) => generator.last_id(),
            None => generator.step(scene),
        };
        steps.push(Step { settings: settings.clone(), tags: generator.tags.take(), ..step });
        settings.extend(change);
    }
    Episode { seed, fixtures: schema.fixtures, steps }
}
