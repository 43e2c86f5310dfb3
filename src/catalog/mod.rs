//! The catalog: joins the topology, the tablets and the schemas into the immutable view that queries read.

mod collations;
mod columns;
mod ddl_counters;
pub mod holds;
pub mod ids;
mod locks;
mod notices;
mod programs;
mod refresh;
pub mod rules;
pub mod schema;
mod tables;
mod view;
mod watch;
pub mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::holds::TableHold;
use self::refresh::Reader;
use self::rules::Rules;
use self::view::Schemas;
pub use self::view::{Keyspace, Serving, View};
use crate::backend::access::Permission;
use crate::backend::admin::Admin;
use crate::backend::pool::Pool;
use crate::health::Monitor;
use crate::health::shard::Shard;
use crate::routing::model::Model;
use crate::sql::quote;
use crate::topology::Topology;
use crate::topology::names::TabletType;
use crate::topology::records::KeyspaceRecord;
use crate::topology::table_work::{Side, is_hidden};
use crate::topology::workflow::Kind;
use crate::wire::error::Code;

const QUERY_DEADLINE: Duration = Duration::from_secs(30);

pub struct Directory {
    pub topology: Arc<Topology>,
    pub monitor: Arc<Monitor>,
    /// Whether the gate's config lets a transaction commit atomically on several shards.
    pub allows_atomic_commits: AtomicBool,
    /// What each account of the gate's config may do, by user and keyspace.
    pub accounts: Mutex<BTreeMap<String, BTreeMap<String, Permission>>>,
    pub workload: workload::Workload,
    /// By the workflow's id.
    holds: Mutex<BTreeMap<u32, Arc<TableHold>>>,
    holds_changed: Notify,
    has_rules: AtomicBool,
    view: ArcSwap<View>,
    schemas: Mutex<Schemas>,
    readers: DashMap<String, Arc<Reader>>,
}

impl Directory {
    pub fn new(topology: Arc<Topology>, monitor: Arc<Monitor>) -> Arc<Self> {
        let directory = Self {
            topology,
            monitor,
            allows_atomic_commits: AtomicBool::default(),
            accounts: Mutex::default(),
            workload: workload::Workload::default(),
            holds: Mutex::default(),
            holds_changed: Notify::new(),
            has_rules: AtomicBool::default(),
            view: ArcSwap::default(),
            schemas: Mutex::default(),
            readers: DashMap::new(),
        };
        directory.rebuild();
        Arc::new(directory)
    }

    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
    }

    /// Makes the view show the newest topology that this gate has heard of.
    pub fn follow_topology(&self) {
        if !Arc::ptr_eq(&self.view().snapshot, &self.topology.snapshot()) {
            self.rebuild();
        }
    }

    /// Makes the view show all that any gate has written by now.
    pub async fn catch_up(&self) -> Result<()> {
        self.topology.sync().await.map(|()| self.follow_topology())
    }

    /// The same, as far as the store allows. Serving goes on without it.
    pub async fn try_to_catch_up(&self) {
        if self.topology.is_reachable()
            && let Err(error) = self.catch_up().await
        {
            tracing::debug!(error = format!("{error:#}"), "cannot catch up with the topology");
        }
    }

    /// A keyspace as the planner sees it now.
    pub fn model(&self, keyspace: &str) -> Result<Model> {
        let model = self.view().catalog.get(keyspace).cloned();
        model.with_context(|| format!("there is no keyspace `{keyspace}`"))
    }

    /// Whether the view has [`Rules`].
    pub fn has_rules(&self) -> bool {
        self.has_rules.load(Ordering::Acquire)
    }

    /// Publishes a view of the newest topology and schemas.
    pub fn rebuild(&self) {
        let mut schemas = self.schemas.lock();
        let snapshot = self.monitor.sync();
        let rules = Rules::new(&snapshot, self.monitor.cell(), self.follow_holds(&snapshot));
        let view = self.view().next(&self.monitor, snapshot, &schemas, rules);
        let is_kept = |name: &str| !is_hidden(name) || view.keyspaces.contains_key(name);
        schemas.retain(|name, _| is_kept(name));
        self.readers.retain(|name, _| is_kept(name));
        self.has_rules.store(view.rules.is_some(), Ordering::Release);
        self.view.store(Arc::new(view));
    }

    /// The view as it will be when all of a workflow's traffic is on its targets.
    pub fn view_after(&self, keyspace: &str, workflow: &str) -> Result<View> {
        let (snapshot, mut schemas) = (self.monitor.sync(), self.schemas.lock().clone());
        let in_source = || {
            let mut all = snapshot.table_workflows();
            all.find(|(name, _, work)| *name == workflow && work.involves(keyspace))
                .map(|(.., work)| &work.new.keyspace)
        };
        let keyspace = in_source().map_or(keyspace, String::as_str);
        let mut record = KeyspaceRecord::clone(snapshot.keyspace(keyspace)?);
        let found = record.workflows.remove(workflow);
        let mut found =
            found.with_context(|| format!("keyspace `{keyspace}` has no workflow `{workflow}`"))?;
        match &mut found.tables {
            None => {
                record.shards.extend(found.sources.into_iter().map(|shard| (shard, [].into())));
                let serving =
                    found.targets.into_iter().map(|shard| (shard, TabletType::SERVING.into()));
                record.shards.extend(serving);
            }
            Some(work) => {
                let standby = schemas.get(&Side::New.standby_database(found.id)).cloned();
                if let Some(((live, _), (standby, _))) = schemas.get_mut(keyspace).zip(standby) {
                    Arc::make_mut(live).adopt(&standby, &work.names);
                }
                for name in &work.names {
                    Arc::make_mut(&mut record.vschema).copy_table(name, &work.new.vschema);
                }
                work.on_new = TabletType::SERVING.into();
                found.exceptions.clear();
                if work.kind == Kind::MoveTables {
                    record.workflows.insert(workflow.into(), found);
                }
            }
        }
        let snapshot = Arc::new(snapshot.with_keyspace(keyspace, record));
        let rules = Rules::new(
            &snapshot,
            self.monitor.cell(),
            self.holds.lock().values().cloned().collect(),
        );
        Ok(View::default().next(&self.monitor, snapshot, &schemas, rules))
    }

    async fn connect(&self, pool: &Pool) -> Result<Admin> {
        let backend = &self.monitor.backend;
        let connecting = tokio::time::timeout(
            backend.connect_timeout,
            Admin::connect(backend, &pool.address, QUERY_DEADLINE),
        );
        connecting.await.with_context(|| format!("tablet {} does not answer", pool.alias))?
    }

    /// The gate's own connection to a shard's primary.
    pub async fn primary(&self, shard: &Shard) -> Result<Admin> {
        self.connect(&*shard.require_primary()?).await
    }

    /// Whether the table has a row that meets `condition` on any shard that serves.
    pub async fn has_rows(
        &self,
        keyspace: &Keyspace,
        table: &str,
        condition: &str,
    ) -> Result<bool> {
        const NO_SUCH_TABLE_OR_DATABASE: [Option<u16>; 2] =
            [Some(Code::NO_SUCH_TABLE.0), Some(Code::UNKNOWN_DATABASE.0)];
        let sql = format!(
            "SELECT EXISTS(SELECT 1 FROM {} WHERE {condition})",
            quote::table(&keyspace.name, table)
        );
        for shard in &keyspace.serving(TabletType::Primary).shards {
            match self.primary(shard).await?.row::<bool>(&sql).await {
                Ok(true) => return Ok(true),
                Err(error)
                    if !NO_SUCH_TABLE_OR_DATABASE
                        .contains(&crate::backend::admin::error_code(&error)) =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(false)
    }
}
