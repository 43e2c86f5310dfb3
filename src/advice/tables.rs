//! What a keyspace's schema means for a workflow on some of its tables.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::cascades::{is_cascading, tied_to};
use super::subjects::{Subject, Trial, What};
use super::survey::Survey;
use super::{MAX_WARNINGS, keys_of, problems_of, warnings};
use crate::routing::constraints::Constraints;
use crate::routing::model::Model;
use crate::routing::program::SourceKind;
use crate::routing::vschema::VSchema;
use crate::topology::table_work::Routes;
use crate::topology::workflow::{EventSite, Kind, Provisions};
use crate::workflow::WorkflowContext;
use crate::workflow::inventory::Inventory;

pub struct Asked {
    pub kind: Kind,
    pub names: BTreeSet<String>,
    /// It has their entries, if they are to be placed anew on several shards.
    pub vschema: Option<VSchema>,
    /// Whether a move takes even the stored programs that use no table.
    pub is_all: bool,
}

#[derive(Default)]
pub struct TablesVerdict {
    /// These three are as in a workflow's record.
    pub names: BTreeSet<String>,
    pub held: BTreeSet<String>,
    pub logged: BTreeSet<String>,
    pub provisions: Provisions,
    /// By kind, and name in lower case: whether a move takes it away, or only copies it.
    pub programs: BTreeMap<(String, String), bool>,
    pub routes: Routes,
    pub obstacles: Vec<String>,
    /// A line for each thing that would stop working.
    pub warnings: String,
    pub inventory: Inventory,
}

struct Judge<'a> {
    survey: &'a Survey,
    keys: Constraints<'a>,
    asked: &'a Asked,
    /// The source's schema under the entries that the tables will have.
    coming: Option<Model>,
    verdict: TablesVerdict,
    warnings: Vec<String>,
}

impl Judge<'_> {
    fn is_move(&self) -> bool {
        self.asked.kind == Kind::MoveTables
    }

    fn check_table(&mut self, name: &str) {
        let Self { keys, survey, asked, .. } = *self;
        let (Some(table), Some(facts)) = (keys.table(name), survey.inventory.tables.get(name))
        else {
            return self.verdict.obstacles.push(format!("there is no table `{name}`"));
        };
        self.verdict.names.insert(name.into());
        let mut refuse = |why: String| self.verdict.obstacles.push(format!("table `{name}` {why}"));
        if facts.engine != "InnoDB" {
            refuse(format!("uses {}; convert it to InnoDB", facts.engine));
        }
        if let Some(child) = &facts.outside_child {
            refuse(format!(
                "is the parent of `{child}` in another database; drop that foreign key"
            ));
        }
        if asked.kind != Kind::Migration
            && table.table.is_keyless()
            && survey.model.spread
            && !survey.model.vschema.key_columns(name).is_empty()
        {
            refuse(
                "is sharded, but has no primary or unique NOT NULL key to copy it by; give it one"
                    .into(),
            );
        }
        for link in table.links().chain(keys.children(table)) {
            let other = [link.child.name, &link.key.parent]
                .into_iter()
                .find(|own| !asked.names.contains(*own));
            match other {
                Some(other) if asked.kind == Kind::MoveTables => {
                    refuse(format!(
                        "is tied to `{other}` by foreign key `{}`; move them together, or drop that key",
                        link.name
                    ));
                }
                Some(other) if keys.table(other).is_none() && is_cascading(&link) => {
                    refuse(format!(
                        "gets cascades from `{other}`, which the binlog omits; make that key RESTRICT"
                    ));
                }
                _ => {}
            }
        }
        if table.links().any(|link| is_cascading(&link)) {
            self.verdict.logged.extend(tied_to(keys, name));
        }
        self.verdict.provisions.keyless.extend(table.table.is_keyless().then(|| name.into()));
        self.verdict.held.extend(keys.with_neighbours(name));
    }

    /// Has the target's MySQL repeat the cascades that the gate cannot carry out, where that is exact.
    fn check_cascades(&mut self) {
        let Self { keys, survey, asked, .. } = *self;
        for subject in &survey.subjects {
            let What::Cascade(hidden) = &subject.what else { continue };
            if hidden.tables.is_disjoint(&self.verdict.logged) {
                continue;
            }
            let coming = self.coming.as_ref().and_then(Constraints::of);
            let is_whole = [keys]
                .into_iter()
                .chain(coming)
                .all(|own| !own.model.spread || hidden.can_be_replayed(own));
            if is_whole && hidden.tables.is_subset(&asked.names) {
                self.verdict.provisions.replayed.extend(hidden.tables.iter().cloned());
            } else {
                self.verdict.obstacles.push(format!(
                    "the binlog would omit the cascades of `{}`, since {}; make those keys RESTRICT meanwhile",
                    hidden.parent, hidden.why
                ));
            }
        }
        self.verdict.provisions.logs_cascades =
            !self.verdict.logged.is_subset(&self.verdict.provisions.replayed);
        self.verdict.held.extend(self.verdict.logged.iter().cloned());
    }

    /// Holds what can reach a held table, and decides what a move takes along.
    fn check_program(&mut self, subject: &Subject, tables: &BTreeSet<String>) {
        let (kind, held, is_dynamic) = match &subject.what {
            What::View => ("VIEW", &subject.name, false),
            What::Routine(source) => {
                let kind =
                    if source.kind == SourceKind::Function { "FUNCTION" } else { "PROCEDURE" };
                (kind, &subject.name, self.keys.schema.reach(source.program()).dynamic)
            }
            What::Trigger(table, _) => ("TRIGGER", table, false),
            What::Event(_) => ("EVENT", &subject.name, false),
            _ => return,
        };
        let (names, name) = (&self.asked.names, &subject.name);
        let is_concerned = !subject.tables.is_disjoint(tables) || self.asked.is_all;
        if (is_concerned || is_dynamic) && kind != "EVENT" {
            self.verdict.held.insert(held.clone());
        }
        let staying = subject.tables.difference(names).next().filter(|_| self.is_move());
        match (staying, &subject.what) {
            (Some(_), _) if !is_concerned => return,
            (Some(other), What::Trigger(..)) => {
                return self.verdict.obstacles.push(format!("trigger `{name}` needs `{other}` beside the tables that move; move them together, or drop it"));
            }
            (Some(other), _) => {
                let kind = subject.kind();
                return self.warnings.push(format!("{kind} `{name}` would fail, since it also uses `{other}`, which stays; move them together, or change it"));
            }
            (None, What::Trigger(..)) => return,
            (None, What::Event(source)) if is_concerned => {
                let site = match &self.coming {
                    Some(model) => Trial::new(model, &self.survey.catalog)
                        .site_of_event(self.keys.schema, source),
                    None => Ok(EventSite::At(Vec::new())),
                };
                self.verdict
                    .provisions
                    .events
                    .insert(name.clone(), site.unwrap_or(EventSite::Nowhere));
            }
            (None, What::Event(_)) => return,
            _ => {}
        }
        if self.is_move() {
            self.verdict.programs.insert((kind.into(), name.to_lowercase()), is_concerned);
            let routes = &mut self.verdict.routes;
            match kind {
                "VIEW" if is_concerned => routes.tables.extend([name.clone()]),
                "FUNCTION" | "PROCEDURE" if is_concerned => {
                    routes.routines.extend([name.to_lowercase()]);
                }
                _ => {}
            }
        }
    }

    /// What the new entries would break.
    fn check_layout(&mut self) {
        let (Some(coming), names) = (&self.coming, &self.asked.names) else { return };
        let is_asked = |subject: &&Subject| match &subject.what {
            What::Cascade(_) => false,
            _ if self.is_move() => !subject.tables.is_empty() && subject.tables.is_subset(names),
            _ => !subject.tables.is_disjoint(names),
        };
        for problem in problems_of(self.survey, coming, is_asked) {
            match (problem.stops_reshard, problem.kind == "table" && !names.contains(&problem.name))
            {
                (false, _) => self.warnings.push(problem.to_string()),
                (true, false) => self.verdict.obstacles.push(problem.to_string()),
                // That table itself is not copied.
                (true, true) => {}
            }
        }
    }
}

fn judge(survey: &Survey, asked: &Asked) -> Result<TablesVerdict> {
    let coming = asked.vschema.as_ref().map(|given| {
        let mut vschema = if asked.kind == Kind::Rekey {
            VSchema::clone(&survey.model.vschema)
        } else {
            VSchema::empty(true)
        };
        asked.names.iter().for_each(|name| vschema.copy_table(name, given));
        survey.coming(vschema)
    });
    let mut judge = Judge {
        survey,
        keys: keys_of(&survey.model)?,
        asked,
        coming,
        verdict: TablesVerdict::default(),
        warnings: Vec::new(),
    };
    asked.names.iter().for_each(|name| judge.check_table(name));
    judge.check_cascades();
    let tables = judge.verdict.held.clone();
    survey.subjects.iter().for_each(|subject| judge.check_program(subject, &tables));
    judge.check_layout();
    let mut verdict = judge.verdict;
    if !verdict.provisions.events.is_empty() {
        verdict.provisions.ran.clone_from(&survey.inventory.running);
    }
    // The events that are disabled go too.
    for own in survey.inventory.defined.iter().filter(|own| asked.is_all && own.kind == "EVENT") {
        verdict.programs.insert((own.kind.clone(), own.name.to_lowercase()), true);
    }
    verdict.routes.tables.extend(asked.names.iter().cloned());
    verdict.obstacles.dedup();
    verdict.obstacles.truncate(MAX_WARNINGS);
    Ok(TablesVerdict {
        held: verdict.held.iter().map(|name| name.to_lowercase()).collect(),
        warnings: warnings(judge.warnings.into_iter()),
        inventory: survey.inventory.clone(),
        ..verdict
    })
}

/// While the context's keyspace has the tables.
pub async fn check_tables(context: &WorkflowContext, asked: Asked) -> Result<TablesVerdict> {
    let survey = match asked.vschema {
        Some(_) => Survey::read(context, None).await?,
        None => Survey::of_objects(context).await?,
    };
    context.engine.runtime.spawn_blocking(move || judge(&survey, &asked)).await?
}
