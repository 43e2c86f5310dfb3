//! What the workflows on tables have in common: their record, what a switch changes in it, and their end.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use async_trait::async_trait;

use super::handle::WorkflowHandle;
use super::table_fence::TableRecord;
use crate::advice::TablesVerdict;
use crate::control::Controller;
use crate::routing::constraints::Kind as KeyKind;
use crate::routing::model::Model;
use crate::routing::vschema::VSchema;
use crate::schema::enforcement;
use crate::sql::ddl::Alteration;
use crate::topology::features::Feature;
use crate::topology::records::{KeyspaceRecord, UnknownFields};
use crate::topology::table_work::{Fixtures, MovedIn, Side, TableSide, TableWork};
use crate::topology::workflow::{Kind, Workflow};
use crate::vstream::fitness::bad_setting;
use crate::workflow::WorkflowContext;
use crate::workflow::objects::read_tables;
use crate::workflow::tables::server::{LiveTableServer, servers};
use crate::workflow::tables::steps::Goal;
use crate::workflow::tables::{fixtures, set_up, standby};

/// One side of a workflow on these tables, with the entries that `vschema` has for them.
pub(super) fn side(
    keyspace: &str,
    vschema: &VSchema,
    names: &BTreeSet<String>,
    fixtures: Fixtures,
) -> TableSide {
    let mut own = VSchema::empty(vschema.sharded);
    names.iter().for_each(|name| own.copy_table(name, vschema));
    TableSide { keyspace: keyspace.into(), vschema: Arc::new(own), fixtures }
}

fn goal(workflow: &Workflow) -> Option<Goal> {
    let work = workflow.tables.as_ref()?;
    let fenced = workflow.last_switch.as_ref().and_then(|switch| switch.fenced.as_ref());
    Some(Goal {
        live: work.live(),
        has_moved: fenced.is_some_and(|(hold, _)| *hold == work.holds),
        is_instant: work.is_instant(),
        is_rekey: work.kind == Kind::Rekey,
        has_fixtures: !(work.old.fixtures.is_empty() && work.new.fixtures.is_empty()),
    })
}

#[async_trait]
impl TableRecord for WorkflowHandle {
    async fn conclude(&self) -> Result<Goal> {
        self.edit(|_, workflow| {
            let Workflow { stage, tables, .. } = workflow;
            tables.iter_mut().for_each(|work| stage.conclude(&mut work.holds));
            Ok(())
        })
        .await?;
        let snapshot = self.context.term.snapshot();
        snapshot
            .keyspace(&self.context.keyspace)?
            .workflows
            .get(&self.name)
            .and_then(goal)
            .context("the workflow has ended")
    }
}

impl WorkflowHandle {
    /// `None` for a reshard.
    pub(super) fn goal(&self) -> Option<Goal> {
        goal(&self.workflow)
    }

    pub(super) fn table_servers(&self) -> Vec<LiveTableServer> {
        servers(&self.context, &self.name, &self.workflow)
    }

    /// Fails if the live side is no longer as the workflow has it, or the other could not take its place.
    pub(super) async fn check_tables(&self, work: &TableWork) -> Result<()> {
        let (side, context) = (work.live(), self.context_of(work.live()));
        let names = |own: &Fixtures| {
            let keys = own.border_keys.iter().map(|key| key.name.clone());
            BTreeSet::from_iter(keys.chain(own.triggers.iter().map(|trigger| trigger.name.clone())))
        };
        for shard in self.workflow.shards_of(side) {
            let server = &mut context.primary(shard).await?;
            let found = names(&fixtures::read(server, &context.keyspace, &work.names).await?);
            let changed = &found ^ &names(&work.side(side).fixtures);
            ensure!(
                changed.is_empty(),
                "`{}` was made or dropped on {} past the gate; undo that, or cancel the workflow",
                changed.first().map_or("", String::as_str),
                context.id(shard)
            );
            if let Some(reshaping) = &work.reshaping {
                let found = read_tables(server, &context.keyspace, &work.names).await?;
                let is_alike = found.iter().all(|own| own.is_like(&reshaping.old));
                ensure!(
                    is_alike,
                    "the table was changed on {} past the gate; cancel the migration",
                    context.id(shard)
                );
            }
        }
        let (other, id) = (side.other(), self.workflow.id);
        let context = standby(&self.context, id, work, other);
        for shard in self.workflow.shards_of(other).iter().take(1) {
            set_up::check_names(&mut context.primary(shard).await?, &context, work, other).await?;
        }
        Ok(())
    }
}

/// What the record of the keyspace that some tables come to must say of them.
pub(super) struct Arrival {
    work: TableWork,
    before: Model,
    after: Model,
    may_enforce: bool,
}

impl Arrival {
    pub fn apply(&self, record: &mut KeyspaceRecord) {
        let Self { work, before, after, may_enforce } = self;
        for name in &work.names {
            Arc::make_mut(&mut record.vschema)
                .copy_table(name, &work.side(work.live().other()).vschema);
            for kind in
                KeyKind::ALL.into_iter().filter(|kind| before.enforced.tables(*kind).contains(name))
            {
                record.enforced_keys.tables_mut(kind).insert(name.clone());
            }
            if work.kind == Kind::Rekey {
                record.automatic_tables.remove(name);
            }
        }
        let columns = work.reshaping.iter().flat_map(|own| {
            own.columns.iter().filter(|(old, new)| own.instant.is_none() || old != new)
        });
        let alterations = Vec::from_iter(columns.map(|(old, new)| Alteration::Column {
            old: old.clone(),
            new: new.clone(),
            definition: None,
        }));
        let tables = &enforcement::with_children(work.names.iter().map(String::as_str), after);
        enforcement::Change {
            tables,
            renames: &[],
            alterations: &alterations,
            before,
            after,
            may_enforce: *may_enforce,
        }
        .follow(record);
        if work.kind != Kind::Migration {
            record.rebuild_entries(|table| work.names.contains(table));
        }
    }
}

impl Controller {
    /// One that has yet to be stored. Its id is that of its databases.
    pub(super) fn table_workflow(
        &self,
        (id, kind): (u32, Kind),
        [old, new]: [TableSide; 2],
        verdict: &TablesVerdict,
    ) -> Result<Workflow> {
        let [sources, targets] =
            [&old, &new].map(|side| self.workflow_context(&side.keyspace).serving());
        let work = TableWork {
            kind,
            names: verdict.names.clone(),
            held: verdict.held.clone(),
            logged: verdict.logged.clone(),
            old,
            new,
            on_new: BTreeSet::new(),
            holds: 0,
            programs: Vec::new(),
            routes: Default::default(),
            reshaping: None,
            drops_standby: false,
            unknown: UnknownFields::new(),
        };
        Ok(Workflow {
            provisions: verdict.provisions.clone(),
            tables: Some(work),
            ..Workflow::new(id, sources?, targets?)
        })
    }

    /// Why another workflow must end before one on these tables, given in lower case, can begin.
    pub(super) fn check_tables_are_free(
        &self,
        keyspace: &str,
        held: &BTreeSet<String>,
        what: &str,
    ) -> Result<()> {
        ensure!(
            self.term.all_gates_know(Feature::TableWorkflows),
            "a gate of an older release is running, which cannot switch single tables; upgrade it"
        );
        let shares = |work: &TableWork| !work.held.is_disjoint(held);
        self.term.snapshot().check_no_workflow(keyspace, what, shares).map_err(Error::msg)
    }

    /// What the binlogs of these keyspaces lack for a workflow.
    pub(super) async fn binlog_obstacles(
        &self,
        contexts: &[&WorkflowContext],
    ) -> Result<Vec<String>> {
        let mut obstacles = Vec::new();
        for context in contexts {
            for shard in context.serving()? {
                let server = &mut context.primary(&shard).await?;
                obstacles.extend(
                    bad_setting(server)
                        .await?
                        .map(|setting| format!("{}: {setting}", server.pool.alias)),
                );
            }
        }
        Ok(obstacles)
    }

    /// The model of a keyspace once it has the standby's tables, under the entries that it has now.
    pub(super) async fn model_with_standby(
        &self,
        named: &WorkflowHandle,
        work: &TableWork,
    ) -> Result<Model> {
        let side = work.live().other();
        let standby = side.standby_database(named.workflow.id);
        self.directory.refresh(&standby).await?;
        let (mut model, standby) =
            (self.directory.model(&work.side(side).keyspace)?, self.directory.model(&standby)?);
        let (schema, copy) =
            model.schema.as_mut().zip(standby.schema).context("its schema cannot be read")?;
        Arc::make_mut(schema).adopt(&copy, &work.names);
        Ok(model)
    }

    /// Comes before a switch's hold. `None` if the tables go back to another keyspace, whose record has
    /// kept all that it said of them.
    pub(super) async fn prepare_arrival(
        &self,
        named: &WorkflowHandle,
        work: &TableWork,
    ) -> Result<Option<Arrival>> {
        let [from, to] = [work.live(), work.live().other()].map(|side| &work.side(side).keyspace);
        if *to != named.context.keyspace {
            let expect = |record: &mut KeyspaceRecord| {
                // Gates then look for the highest ids again.
                record.switches += 1;
                record.rebuild_entries(|table| work.names.contains(table));
                Ok(None)
            };
            return self.term.edit_keyspace(to, expect).await;
        }
        Ok(Some(Arrival {
            work: work.clone(),
            before: self.directory.model(from)?,
            after: self.model_with_standby(named, work).await?,
            may_enforce: enforcement::obstacle(&self.directory, to).is_none(),
        }))
    }

    /// The rest of the end of a workflow whose routing is final. It can be repeated. Returns warnings.
    pub(super) async fn clear_tables(&self, named: &WorkflowHandle) -> Result<String> {
        let (work, mut warnings) =
            (named.workflow.tables.as_ref().context("it moves no tables")?, String::new());
        for side in Side::BOTH {
            let context = named.context_of(side);
            let _still = self.lock_shards(named.owners(side)).await;
            for shard in named.workflow.shards_of(side) {
                if let Err(error) =
                    set_up::clear(&context, shard, (named.workflow.id, work), side).await
                {
                    let database = side.standby_database(named.workflow.id);
                    warnings += &format!(
                        "\nwarning: shard {} keeps database {database} ({error:#})",
                        context.id(shard)
                    );
                }
            }
        }
        let is_moved = work.kind == Kind::MoveTables && named.is_switched();
        if is_moved {
            let leave = |record: &mut KeyspaceRecord| {
                forget(record, &work.names, true);
                Ok(())
            };
            self.term.edit_keyspace(&work.old.keyspace, leave).await?;
        }
        let snapshot = self.term.snapshot();
        let earlier =
            snapshot.keyspaces.values().flat_map(|record| &record.moved_in).map(|own| own.sequence);
        let (from, sequence) = (work.old.keyspace.clone(), earlier.max().unwrap_or(0) + 1);
        let moved = MovedIn { from, sequence, routes: work.routes.clone(), is_dropped: false };
        named
            .remove(|record, _| match work.kind {
                Kind::MoveTables if is_moved => record.moved_in.push(moved.clone()),
                Kind::MoveTables => forget(record, &work.names, false),
                _ => {}
            })
            .await?;
        Ok(warnings)
    }
}

/// Takes tables that it no longer has out of a keyspace's record. An entry that somebody has declared
/// goes only with `all`.
fn forget(record: &mut KeyspaceRecord, names: &BTreeSet<String>, all: bool) {
    for name in names {
        if record.automatic_tables.remove(name) || all {
            Arc::make_mut(&mut record.vschema).tables.remove(name);
        }
        record.counters.remove(name);
        record.backfills.remove(name);
        for kind in KeyKind::ALL {
            record.enforced_keys.tables_mut(kind).remove(name);
        }
    }
}
