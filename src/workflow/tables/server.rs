//! Takes the [`steps`](super::steps) of a switch on one shard's primary.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use async_trait::async_trait;

use super::fixtures::Fenced;
use super::fixtures::list;
use super::steps::{Place, Places, Step};
use super::{job, standby};
use crate::backend::access::Permission;
use crate::backend::admin::error_code;
use crate::backend::login::TOKEN_ATTRIBUTE;
use crate::fault;
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::sql::ddl::online::by_any_algorithm;
use crate::sql::ddl::shown::with_definer;
use crate::sql::quote;
use crate::topology::ShardId;
use crate::topology::table_work::{Object, Side, TableWork, handover_key, rekey_key};
use crate::topology::workflow::{Kind, Workflow};
use crate::vstream::journal::{Handover, Journal};
use crate::vstream::shard_stream::OWN_DDL;
use crate::vstream::source::{Source, explain, is_lock_conflict};
use crate::workflow::WorkflowContext;
use crate::workflow::objects::{create_all, read_tables, select_for_ddl};
use crate::workflow::sidecar::{self, Checkpoint};

/// One shard's primary, as a switch of tables needs it.
#[async_trait]
pub trait TableServer: Send {
    fn has(&self, side: Side) -> bool;
    /// Ends whatever an earlier controller has under way there.
    async fn connect(&mut self) -> Result<()>;
    async fn places(&mut self) -> Result<Places>;
    async fn apply(&mut self, step: &Step) -> Result<()>;
    /// Its position, and the AUTO_INCREMENT counters of a side that is fenced.
    async fn end_of(&mut self, side: Side) -> Result<(GtidSet, BTreeMap<String, u64>)>;
    /// After a call that was given up, or has failed.
    fn disconnect(&mut self);
}

pub struct LiveTableServer {
    /// Of the keyspace that the shard belongs to.
    context: WorkflowContext,
    shard: ShardName,
    /// The keyspace whose record has the workflow, and its name there.
    owner: (String, String),
    /// As it was when last asked for.
    workflow: Workflow,
    connection: Option<Source>,
}

/// One for each shard of either side.
pub fn servers(context: &WorkflowContext, name: &str, workflow: &Workflow) -> Vec<LiveTableServer> {
    let mut shards = BTreeSet::new();
    for (side, work) in
        Side::BOTH.into_iter().flat_map(|side| Some((side, workflow.tables.as_ref()?)))
    {
        shards.extend(
            workflow.shards_of(side).iter().map(|shard| (&work.side(side).keyspace, shard)),
        );
    }
    let server = |(keyspace, shard): (&String, &ShardName)| LiveTableServer {
        context: context.of_keyspace(keyspace),
        shard: shard.clone(),
        owner: (context.keyspace.clone(), name.into()),
        workflow: workflow.clone(),
        connection: None,
    };
    shards.into_iter().map(server).collect()
}

/// One server at one step.
struct Job<'a> {
    context: &'a WorkflowContext,
    name: &'a str,
    workflow: &'a Workflow,
    work: &'a TableWork,
    server: &'a mut Source,
}

impl LiveTableServer {
    pub fn id(&self) -> ShardId {
        self.context.id(&self.shard)
    }

    fn job(&mut self) -> Result<Job<'_>> {
        let (snapshot, (keyspace, name)) = (self.context.term.snapshot(), &self.owner);
        let current = snapshot
            .keyspace(keyspace)?
            .workflows
            .get(name)
            .filter(|own| own.id == self.workflow.id);
        self.workflow.clone_from(current.context("the workflow has ended")?);
        Ok(Job {
            context: &self.context,
            name,
            workflow: &self.workflow,
            work: self.workflow.tables.as_ref().context("it moves no tables")?,
            server: self.connection.as_mut().context("its connection is lost")?,
        })
    }
}

#[async_trait]
impl TableServer for LiveTableServer {
    fn has(&self, side: Side) -> bool {
        self.workflow
            .tables
            .as_ref()
            .is_some_and(|work| work.side(side).keyspace == self.context.keyspace)
    }

    async fn connect(&mut self) -> Result<()> {
        if self.connection.is_none() {
            let mut server = self
                .context
                .fenced_connection(&self.shard, &job(&self.context, self.workflow.id))
                .await?;
            server.query("SET lock_wait_timeout = 1, information_schema_stats_expiry = 0").await?;
            self.connection = Some(server);
        }
        Ok(())
    }

    async fn places(&mut self) -> Result<Places> {
        let sides = Vec::from_iter(Side::BOTH.into_iter().filter(|side| self.has(*side)));
        let (mut job, mut places) = (self.job()?, Places::new());
        for side in sides {
            places.insert(side, job.place(side).await?);
        }
        Ok(places)
    }

    async fn apply(&mut self, step: &Step) -> Result<()> {
        fault::point();
        let id = self.id();
        self.job()?.apply(step).await.map_err(|error| match is_lock_conflict(&error) {
            true => error.context(format!(
                "a transaction locks a table on {id}; end it, or force the switch"
            )),
            false => error.context(format!("shard {id}")),
        })
    }

    async fn end_of(&mut self, side: Side) -> Result<(GtidSet, BTreeMap<String, u64>)> {
        let mut job = self.job()?;
        Ok((job.server.visible().await?, job.counters(side, Place::Fenced).await?))
    }

    fn disconnect(&mut self) {
        self.connection = None;
    }
}

impl Job<'_> {
    /// A table's database and name.
    fn locate(&self, side: Side, place: Place, table: &str) -> [String; 2] {
        match place {
            Place::Live => [self.context.keyspace.clone(), table.into()],
            Place::Fenced => [self.context.keyspace.clone(), side.fenced_name(table)],
            Place::Standby => [side.standby_database(self.workflow.id), table.into()],
        }
    }

    fn sql_name(&self, side: Side, place: Place, table: &str) -> String {
        let [database, name] = self.locate(side, place, table);
        quote::table(&database, &name)
    }

    fn in_catalog(&self, side: Side, place: Place, table: &str) -> String {
        let [database, name] = self.locate(side, place, table).map(|own| quote::text(&own));
        format!("information_schema.tables WHERE table_schema = {database} AND table_name = {name}")
    }

    async fn place(&mut self, side: Side) -> Result<Place> {
        const PLACES: [Place; 3] = [Place::Standby, Place::Fenced, Place::Live];
        let table = self.work.names.first().context("it has no table")?;
        let tests = PLACES
            .map(|place| format!("EXISTS(SELECT 1 FROM {})", self.in_catalog(side, place, table)));
        let found: [String; 3] = self.server.row(format!("SELECT {}", tests.join(", "))).await?;
        let place = PLACES.into_iter().zip(found).find(|(_, is_there)| is_there == "1");
        Ok(place
            .with_context(|| format!("{} lacks a copy of `{table}`", self.server.pool.alias))?
            .0)
    }

    async fn counters(&mut self, side: Side, place: Place) -> Result<BTreeMap<String, u64>> {
        let mut counters = BTreeMap::new();
        for table in self.work.names.iter().filter(|_| !self.work.is_instant()) {
            let found = self
                .server
                .texts(format!(
                    "SELECT auto_increment FROM {}",
                    self.in_catalog(side, place, table)
                ))
                .await?;
            counters.extend(
                found.into_iter().filter_map(|[next]| Some((table.clone(), next.parse().ok()?))),
            );
        }
        Ok(counters)
    }

    async fn apply(&mut self, step: &Step) -> Result<()> {
        let (work, database) = (self.work, self.context.keyspace.as_str());
        let fenced = |side| Fenced { database, names: &work.names, side };
        match step {
            Step::EndBlockers { of_all } => self.end_sessions(true, *of_all).await?,
            Step::EndStrangers => self.end_sessions(false, false).await?,
            Step::Rename(moves) => {
                let each =
                    moves.iter().flat_map(|own| work.names.iter().map(move |table| (own, table)));
                let pairs = Vec::from_iter(each.map(|(&(side, from, to), table)| {
                    format!(
                        "{} TO {}",
                        self.sql_name(side, from, table),
                        self.sql_name(side, to, table)
                    )
                }));
                self.server.query(format!("{OWN_DDL}RENAME TABLE {}", pairs.join(", "))).await?;
            }
            Step::RaiseIds(least) => {
                let side = work.live().other();
                for (table, own) in self.counters(side, Place::Standby).await? {
                    if let Some(next) = least.get(&table).filter(|next| **next > own) {
                        let name = self.sql_name(side, Place::Standby, &table);
                        self.server
                            .query(format!("ALTER TABLE {name} AUTO_INCREMENT = {next}"))
                            .await?;
                    }
                }
            }
            Step::Announce => self.announce().await?,
            Step::Strip(side) => {
                fenced(*side).strip(self.server, &work.side(*side).fixtures).await?
            }
            Step::Equip(side) => {
                fenced(*side).equip(self.server, &work.side(*side).fixtures).await?
            }
            Step::CreateViews => self.create_views().await?,
            Step::DropViews => {
                for view in self.views(work.live().other()) {
                    let name = quote::table(database, &view.name);
                    self.server.query(format!("{OWN_DDL}DROP VIEW IF EXISTS {name}")).await?;
                }
            }
            Step::Lock => {
                let locks = Vec::from_iter(
                    work.names.iter().map(|table| quote::table(database, table) + " WRITE"),
                );
                self.server.query(format!("LOCK TABLES {}", locks.join(", "))).await?;
            }
            Step::Alter => self.alter().await?,
            Step::Unlock => drop(self.server.query("UNLOCK TABLES").await?),
        }
        Ok(())
    }

    /// Those that a side has only while it is live.
    fn views(&self, side: Side) -> Vec<Object> {
        let (work, backend) = (self.work, &self.context.engine.directory.monitor.backend);
        let users = [Side::New, side].map(|own| {
            backend.keyspace_account(&work.side(own).keyspace, Permission::ReadWrite).user
        });
        let is_own = |own: &&Object| {
            own.kind == "VIEW" && (side == Side::New || work.routes.tables.contains(&own.name))
        };
        let for_side = |own: &Object| Object {
            sql: with_definer(&own.sql, users.each_ref().map(String::as_str)),
            ..own.clone()
        };
        work.programs.iter().filter(is_own).map(for_side).collect()
    }

    async fn create_views(&mut self) -> Result<()> {
        let (mut views, database) = (self.views(self.work.live()), &self.context.keyspace);
        if views.is_empty() {
            return Ok(());
        }
        let present = self.server.views(database).await?;
        views.retain(|view| !present.contains(&view.name));
        create_all(self.server, database, views.iter().collect()).await
    }

    /// Ends those that lock a held table, or all. Unless `of_all`, it spares the gates that have drained.
    async fn end_sessions(&mut self, only_blockers: bool, of_all: bool) -> Result<()> {
        let (hold, keyspace) = (self.workflow.table_hold(), quote::text(&self.context.keyspace));
        let drained = self
            .context
            .term
            .presences()
            .into_iter()
            .filter(|gate| !of_all && gate.drained.contains(&hold));
        let tokens = list(drained.map(|gate| gate.token).chain([String::new()]));
        let mut sql = format!(
            "SELECT processlist_id FROM performance_schema.session_connect_attrs JOIN performance_schema.threads USING (processlist_id) \
             WHERE attr_name = '{TOKEN_ATTRIBUTE}' AND attr_value NOT IN ({tokens}) AND processlist_db = {keyspace} \
             AND processlist_user <> SUBSTRING_INDEX(CURRENT_USER(), '@', 1)"
        );
        if only_blockers {
            sql += &format!(
                " AND thread_id IN (SELECT owner_thread_id FROM performance_schema.metadata_locks \
                 WHERE object_schema = {keyspace} AND LOWER(object_name) IN ({}))",
                list(&self.work.held)
            );
        }
        let sessions = match self.server.texts(sql).await {
            // The fence then waits for their locks, and fails.
            Err(error) if only_blockers && error_code(&error).is_some() => Vec::new(),
            found => found?,
        };
        for [id] in sessions {
            self.server.kill(id).await?;
        }
        Ok(())
    }

    async fn announce(&mut self) -> Result<()> {
        let Self { context, name, workflow, work, .. } = *self;
        let switch = workflow.last_switch.as_ref().context("no switch is recorded")?;
        let (live, keyspace) = (work.live(), &context.keyspace);
        let ids = |side| {
            let keyspace = &work.side(side).keyspace;
            workflow
                .shards_of(side)
                .iter()
                .map(move |shard| ShardId { keyspace: keyspace.clone(), shard: shard.clone() })
        };
        let handover = Handover {
            tables: work.names.clone(),
            from: ids(live.other())
                .zip(switch.fenced.iter().flat_map(|(_, ends)| ends.clone()))
                .collect(),
            to: ids(live).collect(),
            ddl: work.reshaping.as_ref().map(|own| own.statement.clone()),
        };
        let notice = Journal::notice(keyspace, workflow.table_hold(), name);
        let journal =
            Journal { format: Journal::HANDOVER_FORMAT, handover: Some(handover), ..notice };
        if work.kind == Kind::Rekey {
            sidecar::add_to_journal(
                self.server,
                &rekey_key(keyspace),
                &Journal::notice(keyspace, switch.number, name),
            )
            .await?;
        }
        let (key, left) =
            (handover_key(keyspace), standby(context, workflow.id, work, live.other()));
        if left.keyspace != *keyspace || work.kind == Kind::Migration {
            return sidecar::add_to_journal(self.server, &key, &journal).await.map(drop);
        }
        let checkpoints = Vec::from_iter(
            switch
                .positions
                .iter()
                .map(|(shard, own)| (shard.clone(), Checkpoint::after(own.clone()))),
        );
        sidecar::begin_flow(
            self.server,
            (&left, &workflow.flow()),
            &checkpoints,
            Some((&key, &journal)),
        )
        .await
    }

    async fn alter(&mut self) -> Result<()> {
        const NOT_INSTANT: [u16; 3] = [1845, 1846, 4092];
        let reshaping = self.work.reshaping.as_ref().context("it is no migration")?;
        let alter = reshaping.instant.as_ref().context("it is not instant")?;
        // The lock of a frozen gate's transaction would stand in the way for good.
        self.end_sessions(true, false).await?;
        let found = read_tables(self.server, &self.context.keyspace, &self.work.names).await?;
        if !found.iter().all(|own| own.is_like(&reshaping.old)) {
            return Ok(());
        }
        select_for_ddl(self.server, &self.context.keyspace).await?;
        self.server
            .query(format!("SET {}, timestamp = {}", alter.settings, reshaping.timestamp))
            .await?;
        let outcome = match self.server.connection.execute(&alter.sql).await.map_err(explain) {
            // Other shards may have it by now, so this one must follow, however long that takes.
            Err(error) if error_code(&error).is_some_and(|code| NOT_INSTANT.contains(&code)) => {
                self.server.query(by_any_algorithm(&alter.sql)).await.map(drop)
            }
            outcome => outcome.map(drop),
        };
        self.server.query("SET NAMES utf8mb4, sql_mode = ''").await?;
        outcome
    }
}
