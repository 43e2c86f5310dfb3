//! An episode as data: its tables and its statements. It depends on the seed alone, never on a reply.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// The session's variables that an episode has set, with their values as SQL.
pub type Settings = BTreeMap<&'static str, String>;

/// Gives the values that statements leave in the session a known start.
pub const RESET_VALUES: &str = "set @v = 2, @w = last_insert_id(0), @me = connection_id()";
/// The settings under which tables are made and loaded.
pub const LAX: &str = "set sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00', autocommit = 1, \
    timestamp = 1700000000";

/// A table or a view.
pub struct Fixture {
    pub name: String,
    pub create: Vec<String>,
    pub load: Option<String>,
    /// The select list by which its rows are compared.
    pub contents: String,
    pub drop: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Effect {
    #[default]
    Read,
    Write,
    Session,
}

#[derive(Default)]
pub struct Step {
    pub effect: Effect,
    /// Statements that prepare for `sql`. Their replies are not compared.
    pub before: Vec<String>,
    pub sql: String,
    /// Reads that show what `sql` has left, compared if it succeeded.
    pub probes: Vec<String>,
    /// Statements that clear up, whatever became of `sql`. Their replies are not compared.
    pub after: Vec<String>,
    /// The table whose rows are compared at the end.
    pub written: Option<String>,
    pub binary: bool,
    pub ordered: bool,
    /// Whether values can fail in different ways, so that the error depends on which is met first.
    pub any_row_error: bool,
    /// Whether the insert id is a generated one, of which only its presence is compared.
    pub any_insert_id: bool,
    /// Those in force when the step begins.
    pub settings: Settings,
    pub tags: BTreeSet<&'static str>,
}

pub struct Episode {
    pub seed: u64,
    pub fixtures: Vec<Fixture>,
    pub steps: Vec<Step>,
}

impl Fixture {
    pub fn is_temporary(&self) -> bool {
        self.create[0].starts_with("create temporary")
    }

    /// The query that shows all of the table. Its LIMIT overrides `sql_select_limit`.
    pub fn query(&self) -> String {
        format!("select {} from {} limit 100000", self.contents, self.name)
    }

    /// Puts the first rows back, and then `settings`.
    pub fn reload(&self, settings: &Settings) -> Vec<String> {
        let mut all = vec!["rollback".to_owned(), format!("{LAX}, foreign_key_checks = 0")];
        if self.is_temporary() {
            all.extend(self.drop.iter().chain(&self.create).cloned());
        } else {
            all.push(format!("delete from {}", self.name));
        }
        all.extend(self.load.clone());
        all.push(format!("{}, foreign_key_checks = 1", set_all(settings)));
        all
    }
}

impl Step {
    pub fn read(sql: String) -> Self {
        Self { sql, ..Self::default() }
    }

    pub fn write(table: &str, sql: String) -> Self {
        Self { effect: Effect::Write, written: Some(table.into()), ..Self::read(sql) }
    }

    pub fn session(sql: String) -> Self {
        Self { effect: Effect::Session, ..Self::read(sql) }
    }
}

/// Whether a statement is for the gate alone.
pub fn is_for_gate(sql: &str) -> bool {
    sql.starts_with("alter vschema")
}

pub fn set_all(settings: &Settings) -> String {
    let each = Vec::from_iter(settings.iter().map(|(name, value)| format!("{name} = {value}")));
    format!("set {}", each.join(", "))
}

impl Episode {
    /// All that runs before the first step.
    pub fn opening(&self) -> Vec<String> {
        let mut all = vec![LAX.to_owned()];
        for fixture in &self.fixtures {
            all.extend(fixture.create.iter().chain(&fixture.load).cloned());
        }
        all.extend([RESET_VALUES.into(), set_all(&self.steps[0].settings)]);
        all
    }

    pub fn fixture(&self, name: &str) -> &Fixture {
        self.fixtures.iter().find(|fixture| fixture.name == name).unwrap()
    }

    pub fn closing(&self) -> Vec<String> {
        let drops = self.fixtures.iter().rev().flat_map(|fixture| fixture.drop.clone());
        ["rollback".into()].into_iter().chain(drops).collect()
    }
}

/// A script for `mysql --force --comments`.
impl fmt::Display for Episode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "-- seed {}", self.seed)?;
        for sql in self.opening() {
            writeln!(out, "{sql};")?;
        }
        for (number, step) in self.steps.iter().enumerate() {
            writeln!(out, "-- {number}{}", if step.binary { ", prepared" } else { "" })?;
            for sql in step.before.iter().chain([&step.sql]).chain(&step.probes).chain(&step.after)
            {
                writeln!(out, "{sql};")?;
            }
        }
        for sql in self.closing() {
            writeln!(out, "{sql};")?;
        }
        Ok(())
    }
}
