//! Runs a keyspace's online schema changes. Each is a workflow that the controller steers by itself.
//!
//! A migration's record and its workflow change in separate writes. Each step looks at both, so it goes
//! on from wherever an earlier controller has stopped.

mod checks;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::handle::WorkflowHandle;
use super::live_cutover::Manner;
use super::tables::side;
use crate::advice::{self, Asked};
use crate::clock::epoch_seconds;
use crate::control::arguments::NamedWorkflow;
use crate::control::commands::LAYOUT;
use crate::control::{Controller, INTERVAL};
use crate::routing::schema::ObjectNames;
use crate::routing::vschema::VSchema;
use crate::task::FailureLog;
use crate::topology::migration::{Job, Migration, State, Undo};
use crate::topology::names::TabletType;
use crate::topology::workflow::{Kind, Stage};
use crate::workflow::stop::{Stop, classify, unfit};
use crate::workflow::tables::rehearsal::{Change, Rehearsed, rehearse};
use crate::workflow::tables::set_up::drop_databases;
use crate::workflow::traffic::Order;

const POLL: Duration = Duration::from_millis(25);
/// How long it waits after a failed try, at first and at most.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How many that have ended are kept for people to look at.
const HISTORY: usize = 100;

impl Controller {
    /// Runs for as long as the keyspace exists.
    pub(in crate::control) async fn run_migrations(self: Arc<Self>, keyspace: String) {
        let (mut changes, mut failures) = (self.term.changes(), FailureLog::default());
        let (mut tasks, mut running) = (JoinSet::new(), HashMap::new());
        loop {
            while tasks.try_join_next().is_some() {}
            running.retain(|_, task: &mut AbortHandle| !task.is_finished());
            let (all, snapshot) = (self.term.migrations(&keyspace), self.term.snapshot());
            let workflows =
                snapshot.keyspaces.get(&keyspace).into_iter().flat_map(|record| &record.workflows);
            let mut due = BTreeSet::from_iter(
                workflows.filter(|(_, own)| own.kind() == Kind::Migration).map(|(name, _)| name),
            );
            for (at, own) in all.iter().enumerate() {
                let is_due = match own.state {
                    State::Queued => own.wants_cancel || own.may_start(&all[..at]),
                    State::Running => true,
                    _ => {
                        own.has_artifacts
                            && own.is_expired(epoch_seconds())
                            && !is_being_reverted(own, &all)
                    }
                };
                due.extend(is_due.then_some(&own.uuid));
            }
            for uuid in due {
                let asked = NamedWorkflow { keyspace: keyspace.clone(), workflow: uuid.clone() };
                running
                    .entry(uuid.clone())
                    .or_insert_with(|| tasks.spawn(self.clone().run_migration(asked)));
            }
            if let Some(oldest) = all
                .iter()
                .rev()
                .filter(|own| !own.state.is_pending() && !own.has_artifacts)
                .nth(HISTORY)
            {
                failures.check("forget a migration", self.term.remove_migration(oldest).await);
            }
            timeout(if running.is_empty() { INTERVAL } else { INTERVAL / 10 }, changes.changed())
                .await
                .ok();
        }
    }

    /// Returns when the migration has nothing to do for now.
    async fn run_migration(self: Arc<Self>, asked: NamedWorkflow) {
        let mut pause = FIRST_PAUSE;
        loop {
            let migration = self.term.migration(&asked.keyspace, &asked.workflow);
            let error = match self.step_migration(&asked, migration.as_ref()).await {
                Ok(true) => continue,
                Ok(false) => return,
                Err(error) => error,
            };
            // Only a switch that has moved the writes is sure to be the end of its tries.
            let has_moved = self.named(&asked).is_ok_and(|named| named.is_switched());
            let (message, is_final) = (format!("{error:#}"), error.is::<Stop>() && !has_moved);
            if let Some(migration) = migration.filter(|own| own.state == State::Running) {
                let note = |own: &mut Migration| match is_final {
                    true => own.end(State::Failed, message.clone(), epoch_seconds()),
                    false => own.message.clone_from(&message),
                };
                if self.term.edit_migration(&migration, note).await.is_ok() && is_final {
                    tracing::warn!(
                        keyspace = asked.keyspace,
                        migration = asked.workflow,
                        "a migration has failed"
                    );
                    continue;
                }
            }
            let noted = self.term.migration(&asked.keyspace, &asked.workflow);
            let changed = async {
                while self.term.migration(&asked.keyspace, &asked.workflow) == noted {
                    sleep(POLL * 4).await;
                }
            };
            timeout(pause, changed).await.ok();
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Returns whether there is more to do.
    async fn step_migration(
        self: &Arc<Self>,
        asked: &NamedWorkflow,
        migration: Option<&Migration>,
    ) -> Result<bool> {
        let named = self.named(asked).ok();
        let Some(migration) = migration else {
            // A topology that was restored has workflows, and no migrations.
            return self.end_migration(asked, None).await.map(|()| false);
        };
        let edit = async |change: &(dyn Fn(&mut Migration) + Sync)| {
            self.term.edit_migration(migration, change).await
        };
        match (migration.state, named) {
            (State::Queued | State::Running, None) if migration.wants_cancel => {
                edit(&|own| own.end(State::Cancelled, String::new(), epoch_seconds())).await?;
            }
            (State::Queued, None) => {
                let earlier = self
                    .term
                    .migrations(&asked.keyspace)
                    .into_iter()
                    .take_while(|own| own.uuid != migration.uuid);
                if !migration.may_start(&Vec::from_iter(earlier)) {
                    return Ok(false);
                }
                edit(&|own| {
                    (own.state, own.started_at, own.has_artifacts) =
                        (State::Running, Some(epoch_seconds()), true)
                })
                .await?;
            }
            (State::Running, None) => self
                .start_migration(asked, migration)
                .await
                .map_err(|error| classify(error, None))?,
            (State::Running, Some(named)) => self.steer(named, migration).await?,
            (_, Some(_)) => self.end_migration(asked, Some(migration)).await?,
            (_, None) if migration.has_artifacts && migration.is_expired(epoch_seconds()) => {
                let context = self.workflow_context(&asked.keyspace);
                for shard in context.serving()? {
                    let _still =
                        self.lock_shard(&self.term.snapshot().owner(&asked.keyspace, &shard)).await;
                    drop_databases(&context, &shard, migration.workflow).await?;
                }
                edit(&|own| (own.has_artifacts, own.undo) = (false, None)).await?;
            }
            (_, None) => return Ok(false),
        }
        Ok(true)
    }

    /// Ends its workflow. The old table stays for a revert.
    async fn end_migration(
        &self,
        asked: &NamedWorkflow,
        migration: Option<&Migration>,
    ) -> Result<()> {
        let (named, _turn) = self.take_turn(asked).await?;
        let is_kept = named.is_switched() && migration.is_none_or(|own| !own.is_instant);
        self.end_workflow(&named, !is_kept).await.map(drop)
    }

    /// Where a table's rows lie.
    fn placement(&self, keyspace: &str, table: &str) -> Result<String> {
        let layout = self.directory.model(keyspace)?.vschema.layout(table);
        Ok(format!("{layout:?} on {:?}", self.workflow_context(keyspace).serving()?))
    }

    async fn rehearse(&self, migration: &Migration) -> Result<Rehearsed> {
        let (keyspace, table) = (&migration.keyspace, &migration.table);
        let context = &self.workflow_context(keyspace);
        let uuid = match &migration.job {
            Job::Alter(alter, settings) => {
                return rehearse(context, migration, Change::Alter(alter, settings)).await;
            }
            Job::Revert(uuid) => uuid,
            Job::Direct => bail!(unfit("its DDL ran at once, and cannot be tried again")),
        };
        let earlier = self.term.migration(keyspace, uuid);
        let gone = || unfit(format!("migration {uuid} can no longer be reverted"));
        let (undo, earlier) =
            earlier.as_ref().and_then(|own| Some((own.undo.as_ref()?, own))).ok_or_else(gone)?;
        let is_retained =
            !earlier.is_instant && undo.placement == self.placement(keyspace, table)?;
        rehearse(context, migration, Change::Revert(undo, is_retained.then_some(earlier.workflow)))
            .await
    }

    async fn start_migration(&self, asked: &NamedWorkflow, migration: &Migration) -> Result<()> {
        let (keyspace, context) = (&asked.keyspace, self.workflow_context(&asked.keyspace));
        let names = BTreeSet::from([migration.table.clone()]);
        let _layout = self.term.lock(LAYOUT).await?;
        let _order = self.directory.lock_ddl_order(keyspace, &[&migration.table]).await?;
        let asked_tables =
            Asked { kind: Kind::Migration, names: names.clone(), vschema: None, is_all: false };
        let mut verdict = advice::check_tables(&context, asked_tables).await?;
        // It waits for the other workflow.
        self.check_tables_are_free(keyspace, &verdict.held, "this migration")?;
        let is_there = verdict.inventory.tables.contains_key(&migration.table);
        ensure!(is_there, unfit(format!("there is no table `{}`", migration.table)));
        let Rehearsed { reshaping, fixtures: [before, after], is_keyless } =
            self.rehearse(migration).await?;
        let is_instant = reshaping.instant.is_some();
        if is_instant {
            (verdict.provisions, verdict.logged) = Default::default();
        } else {
            verdict.obstacles.extend(self.binlog_obstacles(&[&context]).await?);
            ensure!(verdict.obstacles.is_empty(), unfit(verdict.obstacles.join("; ")));
            verdict.provisions.keyless = names.iter().filter(|_| is_keyless).cloned().collect();
        }
        let old = self.directory.model(keyspace)?.vschema;
        let mut new = VSchema::clone(&old);
        let renames =
            Vec::from_iter(reshaping.columns.iter().map(|(old, new)| (old.as_str(), new.as_str())));
        new.rename_columns(&migration.table, &renames);
        let sides = [side(keyspace, &old, &names, before), side(keyspace, &new, &names, after)];
        let mut workflow =
            self.table_workflow((migration.workflow, Kind::Migration), sides, &verdict)?;
        workflow.tables.iter_mut().for_each(|work| work.reshaping = Some(reshaping.clone()));
        self.term
            .edit_migration(migration, |own| {
                (own.is_instant, own.is_ready) = (is_instant, false);
                own.message.clear();
            })
            .await?;
        self.create_workflow(asked, workflow, |_| {}).await
    }

    /// Takes a migration that has a workflow one step further.
    async fn steer(self: &Arc<Self>, named: WorkflowHandle, migration: &Migration) -> Result<()> {
        let (asked, work) =
            (named.asked(), named.workflow.tables.as_ref().context("it moves no tables")?);
        let is_lost = named.is_switched() && named.workflow.stage == Stage::Running && {
            let _turn = named.runner.turn.lock().await;
            !named.has_names().await?
        };
        if named.workflow.stage != Stage::Running || is_lost {
            let (named, _turn) = self.take_turn(&asked).await?;
            return self.advance(&named).await;
        } else if named.is_switched() {
            return self.complete_migration(&named, migration).await;
        } else if migration.wants_cancel {
            return self.end_migration(&asked, Some(migration)).await;
        }
        self.check_placement(&named, work).await?;
        let flow = named.flow().await?;
        flow.course.is_throttled.store(migration.is_throttled, Ordering::Relaxed);
        let is_changed =
            || self.term.migration(&asked.keyspace, &asked.workflow).as_ref() != Some(migration);
        let must_wait = || {
            migration.is_throttled
                || (migration.is_ready && migration.strategy.postpones_completion)
        };
        if migration.is_ready && flow.is_copying() {
            // A failover has taken the end of its copy back.
            return self.term.edit_migration(migration, |own| own.is_ready = false).await;
        }
        while must_wait() || !flow.has_copied() {
            flow.stop().map_or(Ok(()), |why| Err(unfit(why)))?;
            if is_changed() || (migration.is_ready && flow.is_copying()) {
                return Ok(());
            }
            sleep(if must_wait() { POLL * 8 } else { POLL }).await;
        }
        flow.stop().map_or(Ok(()), |why| Err(unfit(why)))?;
        if !migration.is_ready {
            let is_cancelled = async {
                while self
                    .term
                    .migration(&asked.keyspace, &asked.workflow)
                    .is_some_and(|own| !own.wants_cancel)
                {
                    sleep(POLL * 8).await;
                }
            };
            let rows = tokio::select! { rows = self.compare_migration(&named) => rows?, () = is_cancelled => return Ok(()) };
            let ready = |own: &mut Migration| {
                (own.is_ready, own.rows, own.message) = (true, rows, String::new())
            };
            return self.term.edit_migration(migration, ready).await;
        }
        self.check_new_keys(&named, work).await?;
        let (named, _turn) = self.take_turn(&asked).await?;
        named.check_tables(work).await.map_err(|error| classify(error, None))?;
        let decision = named.decide(&Order {
            to_targets: true,
            kinds: &TabletType::SERVING,
            cells: &[],
            force: true,
        })?;
        // The checks have taken their time.
        if is_changed() {
            return Ok(());
        }
        let manner =
            Manner { limit: migration.strategy.hold_limit, is_forced: migration.is_forced };
        self.move_writes(&named, &decision, manner, &mut String::new()).await.map(drop)
    }

    async fn complete_migration(
        &self,
        named: &WorkflowHandle,
        migration: &Migration,
    ) -> Result<()> {
        let work = named.workflow.tables.as_ref().context("it moves no tables")?;
        let keyspace = &migration.keyspace;
        let message = self.recheck_new_keys(named, work).await?;
        let (reshaping, placement) =
            (work.reshaping.clone(), self.placement(keyspace, &migration.table)?);
        let undo = reshaping.map(|reshaping| Undo {
            reshaping,
            fixtures: work.old.fixtures.clone(),
            placement,
        });
        let complete = |own: &mut Migration| {
            own.end(State::Complete, message.clone(), epoch_seconds());
            own.undo.clone_from(&undo);
        };
        self.term.edit_migration(migration, complete).await?;
        let tables = work.names.clone();
        self.directory
            .announce_ddl(keyspace, Some(&ObjectNames { tables, ..ObjectNames::default() }))
            .await;
        Ok(())
    }
}

/// Whether a migration under way reads this one's old table.
fn is_being_reverted(migration: &Migration, all: &[Migration]) -> bool {
    all.iter().any(|own| own.state.is_pending() && own.job == Job::Revert(migration.uuid.clone()))
}
