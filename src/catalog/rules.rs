//! What workflows on tables mean for a statement: where its tables are now, and which holds concern it.

use std::sync::Arc;

use quick_cache::sync::Cache;

use super::holds::TableHold;
use crate::routing::cache::{MAX_SHAPE_BYTES, is_cacheable, write_key};
use crate::routing::model::Catalog;
use crate::routing::planner::Context;
use crate::routing::redirect::{Named, Redirect};
use crate::sql::text::Text;
use crate::topology::Snapshot;
use crate::topology::names::TabletType;
use crate::topology::table_work::{Routes, TableWork};
use crate::topology::workflow::{Kind, Stage, Workflow};
use crate::wire::error::ServerError;

const CACHED_SHAPES: usize = 2048;

/// Names that have left one keyspace for another.
#[derive(Debug)]
struct Move<'a> {
    from: &'a str,
    to: &'a str,
    routes: &'a Routes,
    is_dropped: bool,
}

/// The earliest first. One that is under way leads to its live side.
fn moves(snapshot: &Snapshot) -> Vec<Move<'_>> {
    let mut all = Vec::new();
    for (to, record) in &snapshot.keyspaces {
        all.extend(record.moved_in.iter().map(|own| {
            (
                own.sequence,
                Move { from: &own.from, to, routes: &own.routes, is_dropped: own.is_dropped },
            )
        }));
    }
    for (.., work) in snapshot.table_workflows().filter(|(.., work)| work.kind == Kind::MoveTables)
    {
        let [from, to] =
            [work.live().other(), work.live()].map(|side| work.side(side).keyspace.as_str());
        all.push((u64::MAX, Move { from, to, routes: &work.routes, is_dropped: false }));
    }
    all.sort_by_key(|(sequence, _)| *sequence);
    all.into_iter().map(|(_, own)| own).collect()
}

/// The keyspace that has what a statement names. `folds_case` is about the names of tables.
pub fn keyspace_of<'a>(snapshot: &'a Snapshot, named: &'a Named, folds_case: bool) -> &'a str {
    let lower = named.name.to_lowercase();
    let has = |routes: &Routes| match named.is_routine {
        true => routes.routines.contains(&lower),
        false if folds_case => routes.tables.iter().any(|own| own.to_lowercase() == lower),
        false => routes.tables.contains(&named.name),
    };
    let follow = |at, own: &Move<'a>| {
        let is_ignored = own.is_dropped && at == named.database;
        if own.from == at && has(own.routes) && !is_ignored { own.to } else { at }
    };
    moves(snapshot).iter().fold(named.database.as_str(), follow)
}

/// Whether the standby of a workflow is a keyspace of the view.
pub(super) fn has_standby(workflow: &Workflow) -> bool {
    !matches!(workflow.stage, Stage::Creating | Stage::Ending)
}

#[derive(Debug)]
pub struct Ruling {
    pub redirect: Redirect,
    pub holds: Vec<Arc<TableHold>>,
}

/// A view has these only while some tables are moving, or have moved.
#[derive(Debug)]
pub struct Rules {
    snapshot: Arc<Snapshot>,
    cell: String,
    pub holds: Vec<Arc<TableHold>>,
    rulings: Cache<Box<[u8]>, Arc<Ruling>>,
}

impl Rules {
    pub(super) fn new(
        snapshot: &Arc<Snapshot>,
        cell: &str,
        holds: Vec<Arc<TableHold>>,
    ) -> Option<Self> {
        let is_needed =
            !holds.is_empty() || snapshot.keyspaces.values().any(|own| !own.moved_in.is_empty());
        let rulings = is_needed.then(|| Cache::new(CACHED_SHAPES))?;
        Some(Self { snapshot: snapshot.clone(), cell: cell.into(), holds, rulings })
    }

    /// The standby's database, if it serves this type of traffic for a table of this keyspace.
    fn standby(&self, keyspace: &str, table: &str, tablet_type: TabletType) -> Option<String> {
        let is_it = |(_, _, work): &(_, _, &TableWork)| {
            work.side(work.live()).keyspace == keyspace && work.names.contains(table)
        };
        let (_, workflow, work) = self.snapshot.table_workflows().find(is_it)?;
        let side = workflow.side_for(tablet_type, &self.cell);
        // The gate makes no grants on the servers of a watch-only keyspace.
        let is_readable = self
            .snapshot
            .keyspaces
            .get(&work.side(side).keyspace)
            .is_some_and(|own| !own.watch_only);
        (side != work.live() && is_readable && has_standby(workflow))
            .then(|| side.standby_database(workflow.id))
    }

    fn home(&self, named: &Named, catalog: &Catalog, tablet_type: TabletType) -> Option<String> {
        let schema = catalog.get(named.database.as_str()).and_then(|model| model.schema.as_ref());
        let keyspace = keyspace_of(&self.snapshot, named, schema.is_some_and(|own| own.folds_case));
        let standby = self
            .standby(keyspace, &named.name, tablet_type)
            .filter(|_| named.is_queried && !named.is_routine);
        standby.or_else(|| (keyspace != named.database).then(|| keyspace.into()))
    }

    fn rule(
        &self,
        text: &Text<'_>,
        context: Context<'_>,
        tablet_type: TabletType,
    ) -> Result<Arc<Ruling>, ServerError> {
        let redirect =
            Redirect::of(text, context, |named| self.home(named, context.catalog, tablet_type))?;
        let is_concerned = |hold: &&Arc<TableHold>| {
            redirect.objects.iter().any(|own| hold.covers(&own.database, &own.name))
        };
        let holds = self.holds.iter().filter(is_concerned).cloned().collect();
        Ok(Arc::new(Ruling { redirect, holds }))
    }

    pub fn ruling(
        &self,
        text: &Text<'_>,
        context: Context<'_>,
        tablet_type: TabletType,
    ) -> Result<Arc<Ruling>, ServerError> {
        if !is_cacheable(text, context) {
            return self.rule(text, context, tablet_type);
        }
        let mut key = Vec::with_capacity(256);
        write_key(text, context, &mut key);
        key.push(tablet_type as u8);
        if let Some(known) = self.rulings.get(key.as_slice()) {
            return Ok(known);
        }
        let ruling = self.rule(text, context, tablet_type)?;
        if key.len() <= MAX_SHAPE_BYTES {
            self.rulings.insert(key.into(), ruling.clone());
        }
        Ok(ruling)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::records::KeyspaceRecord;
    use crate::topology::table_work::MovedIn;

    #[test]
    fn every_name_that_a_table_has_had_leads_to_where_it_is() {
        let (mut snapshot, path) = (Snapshot::default(), ["a", "b", "c", "a", "b"]);
        for (sequence, step) in (1..).zip(path.windows(2)) {
            let mut record =
                snapshot.keyspace(step[1]).map_or_else(|_| KeyspaceRecord::default(), Clone::clone);
            let routes = Routes { tables: ["t".into()].into(), ..Routes::default() };
            record.moved_in.push(MovedIn {
                from: step[0].into(),
                sequence,
                routes,
                is_dropped: false,
            });
            snapshot = snapshot.with_keyspace(step[1], record);
            for (database, name) in
                path[..=sequence as usize].iter().flat_map(|own| [(*own, "t"), (*own, "u")])
            {
                let named = Named {
                    database: database.into(),
                    name: name.into(),
                    is_routine: false,
                    is_queried: false,
                };
                assert_eq!(
                    keyspace_of(&snapshot, &named, false),
                    if name == "t" { step[1] } else { database }
                );
            }
        }
    }
}
