//! Proposes a VSchema. Pure.
//!
//! Small tables that are seldom written are copied, and the others start on their primary keys. Each then
//! tries its other indexed columns, and keeps the one under which the statements and keys cost least.
//! Whatever would still stop working gets its tables whole.

use std::collections::{BTreeMap, BTreeSet};

use super::subjects::{Subject, Trial, What};
use super::survey::Survey;
use crate::routing::constraints::{Constraints, Link, NamedTable};
use crate::routing::forecast::{Forecast, Route};
use crate::routing::key::KeyColumn;
use crate::routing::schema::Column;
use crate::routing::vschema::VSchema;
use crate::sql::ddl::foreign::Rule;
use crate::sql::expr::same_name;

/// A reference table has so many rows at most, and this share of the keyspace's writes.
const MOST_COPIED_ROWS: u64 = 10_000;
const MOST_COPIED_WRITES: f64 = 0.01;
/// No shard key has one value in more than this share of its rows.
const MOST_COMMON: f64 = 0.2;
const PASSES: usize = 3;

/// The costs of a statement by its route, of a key across shards and of something broken. All the
/// statements together weigh 1, so keys decide only where statements do not.
fn cost_of(Forecast { route, spans, .. }: Forecast) -> f64 {
    let own = match route {
        Route::OneShard => 1.0,
        Route::Lookup => 2.0,
        Route::Scatter => 4.0,
        Route::EveryShard => 5.0,
        Route::Gather | Route::Refused => 10.0,
    };
    own + if spans { 2.0 } else { 0.0 }
}
const FOREIGN_KEY: f64 = 0.05;
const UNIQUE_KEY: f64 = 0.01;
const BROKEN: f64 = 100.0;

#[derive(Clone)]
enum Choice<'a> {
    By(&'a Column),
    Reference,
    Whole,
}

pub struct Proposal {
    pub vschema: VSchema,
    pub reasons: BTreeMap<String, String>,
}

struct Search<'a> {
    survey: &'a Survey,
    keys: Constraints<'a>,
    /// By table, the subjects that its layout matters to.
    concerned: BTreeMap<&'a str, Vec<usize>>,
    runs: f64,
    most_rows: u64,
    proposal: Proposal,
}

/// The columns that a table could be sharded by, with the first of its primary key first.
pub fn candidates(table: NamedTable<'_>) -> Vec<&Column> {
    let fits = |column: &&Column| {
        let nulls =
            |link: &Link<'_>| [link.key.on_delete, link.key.on_update].contains(&Rule::SetNull);
        let is_nulled = table
            .links()
            .filter(nulls)
            .flat_map(|link| link.key.child_columns())
            .any(|own| same_name(own, &column.name));
        let is_long = column.type_name().ends_with("text") || column.type_name().ends_with("blob");
        column.is_indexed
            && column.can_place_rows()
            && !(is_nulled || is_long || table.table.is_set_by_trigger(column))
    };
    let mut columns = Vec::from_iter(
        table.table.columns.iter().filter(fits).filter(|_| !table.table.is_keyless()),
    );
    columns.sort_by_key(|column| Some(*column) != table.table.first_primary_column());
    columns
}

fn choose(vschema: &mut VSchema, table: &str, choice: &Choice<'_>) {
    match choice {
        Choice::By(column) => {
            vschema.add_table(table, &column.name, KeyColumn::default_vindex(&column.kind))
        }
        Choice::Reference => vschema.add_reference_table(table),
        Choice::Whole => vschema.add_whole_table(table),
    }
}

impl<'a> Search<'a> {
    fn tables(&self) -> impl Iterator<Item = NamedTable<'a>> + use<'a> {
        self.keys.schema.tables.iter().map(|(name, table)| NamedTable { name, table })
    }

    fn subjects(&self, table: &str) -> impl Iterator<Item = &'a Subject> {
        let all = &self.survey.subjects;
        self.concerned.get(table).into_iter().flatten().map(move |&at| &all[at])
    }

    fn set(&mut self, table: &str, choice: &Choice<'_>, reason: String) {
        choose(&mut self.proposal.vschema, table, choice);
        self.proposal.reasons.insert(table.into(), reason);
    }

    fn is_sharded(&self, table: &str) -> bool {
        !self.proposal.vschema.key_columns(table).is_empty()
    }

    fn even_candidates(&self, table: NamedTable<'a>) -> Vec<&'a Column> {
        let is_even =
            |column: &&Column| self.survey.commonest(table.name, &column.name) <= MOST_COMMON;
        candidates(table).into_iter().filter(is_even).collect()
    }

    /// The tables that are worth a copy on every shard.
    fn reference_tables(&self) -> BTreeSet<&'a str> {
        let writes = &self.survey.writes;
        let all_writes = writes.values().sum::<u64>() as f64;
        // With few writes to go by, only its size can tell that a table does not grow with the others.
        let ratio = if all_writes * MOST_COPIED_WRITES >= 1.0 { 10 } else { 100 };
        let is_fit = |table: &NamedTable<'_>| {
            let is_joined = |subject: &Subject| {
                matches!(subject.what, What::Statement(..)) && subject.tables.len() > 1
            };
            let rows = self.survey.rows(table.name);
            (1..=MOST_COPIED_ROWS.min(self.most_rows / ratio)).contains(&rows)
                && writes.get(table.name).copied().unwrap_or(0) as f64
                    <= all_writes * MOST_COPIED_WRITES
                && !table.table.is_keyless()
                && table.table.triggers.sources.is_empty()
                && (!self.keys.children(*table).is_empty()
                    || self.subjects(table.name).any(is_joined))
        };
        let mut copied = BTreeSet::from_iter(self.tables().filter(is_fit).map(|table| table.name));
        let has_other_parent = |table: &NamedTable<'_>, copied: &BTreeSet<&str>| {
            copied.contains(table.name)
                && table.links().any(|link| !copied.contains(link.key.parent.as_str()))
        };
        while let Some(table) = self.tables().find(|table| has_other_parent(table, &copied)) {
            copied.remove(table.name);
        }
        copied
    }

    fn start(&mut self) {
        let copied = self.reference_tables();
        for table in self.tables() {
            let (choice, reason) = match self.even_candidates(table).first() {
                _ if copied.contains(table.name) => {
                    (Choice::Reference, "it is small, seldom written, and used with other tables")
                }
                _ if self.survey.model.vschema.is_sequence(table.name) => {
                    (Choice::Whole, "it is a sequence")
                }
                Some(column) => (Choice::By(column), ""),
                None if table.table.is_keyless() => (Choice::Whole, "it has no primary key"),
                None if candidates(table).is_empty() => {
                    (Choice::Whole, "none of its indexed columns can place rows")
                }
                None => {
                    (Choice::Whole, "each of its indexed columns has one value in too many rows")
                }
            };
            self.set(table.name, &choice, reason.into());
        }
    }

    /// Of all that these tables' layout matters to.
    fn cost(&self, vschema: &VSchema, tables: &[&str]) -> f64 {
        let model = &self.survey.coming(vschema.clone());
        let (trial, keys) =
            (Trial::new(model, &self.survey.catalog), Constraints { model, ..self.keys });
        let cost = |subject: &Subject| match &subject.what {
            What::Statement(lexed, count) => {
                trial.forecast(lexed).map_or(BROKEN, |own| cost_of(own) * *count as f64 / self.runs)
            }
            _ if trial.problem(subject).is_some() => BROKEN,
            What::Table(_) => {
                let size =
                    0.1 + self.survey.rows(&subject.name) as f64 / self.most_rows.max(1) as f64;
                let unique =
                    keys.table(&subject.name).map_or(0, |table| keys.global_keys(table).len());
                size * (keys.spanning(&subject.name).len() as f64 * FOREIGN_KEY
                    + unique as f64 * UNIQUE_KEY)
            }
            _ => 0.0,
        };
        let concerned = BTreeSet::from_iter(
            tables.iter().filter_map(|table| self.concerned.get(table)).flatten(),
        );
        concerned.into_iter().map(|&at| cost(&self.survey.subjects[at])).sum()
    }

    /// The table on this column, and each sharded child on the column by which it refers to that.
    fn with_children(
        &self,
        table: NamedTable<'a>,
        column: &'a Column,
    ) -> Vec<(&'a str, &'a Column)> {
        let (mut moves, mut next) = (vec![(table.name, column)], 0);
        while let Some((parent, column)) = moves.get(next).copied() {
            next += 1;
            for link in
                self.keys.table(parent).map(|own| self.keys.children(own)).unwrap_or_default()
            {
                let pair =
                    link.key.columns.iter().find(|(_, theirs)| same_name(theirs, &column.name));
                let own = self
                    .even_candidates(link.child)
                    .into_iter()
                    .find(|own| pair.is_some_and(|pair| same_name(&pair.0, &own.name)));
                let is_free = self.is_sharded(link.child.name)
                    && moves.iter().all(|(name, _)| *name != link.child.name);
                moves.extend(own.filter(|_| is_free).map(|own| (link.child.name, own)));
            }
        }
        moves
    }

    /// Returns whether it has found a better key for the table.
    fn improve(&mut self, table: NamedTable<'a>) -> bool {
        let mut has_changed = false;
        for column in self.even_candidates(table) {
            let all = self.with_children(table, column);
            for moves in [&all[..1], &all] {
                let mut changed = self.proposal.vschema.clone();
                moves
                    .iter()
                    .for_each(|(name, column)| choose(&mut changed, name, &Choice::By(column)));
                let tables = Vec::from_iter(moves.iter().map(|(name, _)| *name));
                if changed != self.proposal.vschema
                    && self.cost(&changed, &tables) + 1e-9
                        < self.cost(&self.proposal.vschema, &tables)
                {
                    (self.proposal.vschema, has_changed) = (changed, true);
                }
            }
        }
        has_changed
    }

    fn works(&self, vschema: &VSchema, subject: &Subject) -> bool {
        Trial::new(&self.survey.coming(vschema.clone()), &self.survey.catalog)
            .problem(subject)
            .is_none()
    }

    /// The tables that must be whole for a subject to work: its sharded ones, else all of its own, else
    /// also those that foreign keys tie to them, step by step. `None` if that does not save it.
    fn tables_that_save(&self, subject: &Subject) -> Option<BTreeSet<String>> {
        let mut tables =
            BTreeSet::from_iter(subject.tables.iter().filter(|own| self.is_sharded(own)).cloned());
        loop {
            let mut changed = self.proposal.vschema.clone();
            tables.iter().for_each(|table| changed.add_whole_table(table));
            if self.works(&changed, subject) {
                return Some(tables);
            }
            let near = BTreeSet::from_iter(
                tables.iter().flat_map(|table| self.keys.with_neighbours(table)),
            );
            let sharded =
                BTreeSet::from_iter(near.iter().filter(|own| self.is_sharded(own)).cloned());
            let more = [&sharded, &subject.tables, &near]
                .into_iter()
                .find(|more| !more.is_subset(&tables))?;
            tables = &tables | more;
        }
    }

    /// A table that becomes whole can break something else, so it goes on until nothing changes.
    fn save(&mut self) {
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for subject in self.survey.subjects.iter().filter(|own| !own.tables.is_empty()) {
                if self.works(&self.proposal.vschema, subject) {
                    continue;
                }
                let reason = match &subject.what {
                    What::Table(_) => {
                        format!("a key of `{}` would not hold otherwise", subject.name)
                    }
                    What::Cascade(hidden) => format!(
                        "a reshard could not follow the cascades of `{}` otherwise: {}",
                        subject.name, hidden.why
                    ),
                    _ => format!(
                        "{} `{:.60}` would stop working otherwise",
                        subject.kind(),
                        subject.name
                    ),
                };
                for table in self.tables_that_save(subject).unwrap_or_default() {
                    if self.proposal.vschema.home(&table).is_none() {
                        self.set(&table, &Choice::Whole, reason.clone());
                        has_changed = true;
                    }
                }
            }
        }
    }

    fn explain_keys(&mut self) {
        let model = &self.survey.coming(self.proposal.vschema.clone());
        let (trial, keys) =
            (Trial::new(model, &self.survey.catalog), Constraints { model, ..self.keys });
        for table in self.tables() {
            let Some(column) = model.vschema.key_columns(table.name).pop() else { continue };
            let is_primary =
                table.table.first_primary_column().is_some_and(|own| same_name(&own.name, &column));
            let mut reasons =
                Vec::from_iter(is_primary.then(|| "it leads the primary key".to_owned()));
            let parents =
                table.links().filter(|link| !keys.spans(link)).map(|link| link.key.parent.as_str());
            let children = keys
                .children(table)
                .into_iter()
                .filter(|link| !keys.spans(link))
                .map(|link| link.child.name);
            let near = BTreeSet::from_iter(
                parents.chain(children).filter(|own| *own != table.name && self.is_sharded(own)),
            );
            if !near.is_empty() {
                reasons.push(format!(
                    "its rows lie with those of `{}`",
                    Vec::from_iter(near).join("`, `")
                ));
            }
            let (mut narrow, mut all) = (0, 0);
            for subject in self.subjects(table.name) {
                if let What::Statement(lexed, count) = &subject.what {
                    all += count;
                    narrow += count
                        * u64::from(
                            trial.forecast(lexed).is_ok_and(|own| own.route <= Route::Lookup),
                        );
                }
            }
            reasons.extend(
                (narrow * 100)
                    .checked_div(all)
                    .map(|share| format!("{share}% of its statements go to one shard")),
            );
            let reason = if reasons.is_empty() {
                "no other column spreads its rows at less cost".into()
            } else {
                reasons.join("; ")
            };
            self.proposal.reasons.insert(table.name.into(), reason);
        }
    }
}

pub fn propose(survey: &Survey, keys: Constraints<'_>) -> Proposal {
    let (mut concerned, mut runs) = (BTreeMap::<&str, Vec<usize>>::new(), 1.0);
    for (at, subject) in survey.subjects.iter().enumerate() {
        subject.tables.iter().for_each(|table| concerned.entry(table).or_default().push(at));
        runs += if let What::Statement(_, count) = subject.what { count as f64 } else { 0.0 };
    }
    let most_rows = survey.inventory.tables.values().map(|table| table.rows).max().unwrap_or(0);
    let proposal = Proposal { vschema: VSchema::empty(true), reasons: BTreeMap::new() };
    let mut search = Search { survey, keys, concerned, runs, most_rows, proposal };
    search.start();
    let sharded = Vec::from_iter(search.tables().filter(|table| search.is_sharded(table.name)));
    for _ in 0..PASSES {
        if sharded.iter().filter(|table| search.improve(**table)).count() == 0 {
            break;
        }
    }
    search.save();
    search.explain_keys();
    // An entry that stays as it is keeps its lookups, and one that has changed its ids.
    let (old, mut vschema) = (&survey.model.vschema, VSchema::empty(true));
    for NamedTable { name, .. } in search.tables() {
        let stays = old.layout(name) == search.proposal.vschema.layout(name);
        vschema.copy_table(name, if stays { old } else { &search.proposal.vschema });
        if let Some((own, before)) = vschema.tables.get_mut(name).zip(old.tables.get(name)) {
            std::sync::Arc::make_mut(own).auto_increment.clone_from(&before.auto_increment);
        }
    }
    Proposal { vschema, ..search.proposal }
}
