//! The catalog: joins the topology, the tablets and the schemas into the immutable view that queries read.

mod columns;
pub mod ids;
mod locks;
pub mod schema;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use dashmap::DashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;

use self::schema::ServerDefaults;
use crate::backend::access::{Identity, Permission};
use crate::backend::admin::Admin;
use crate::backend::pool::Pool;
use crate::health::Monitor;
use crate::health::shard::Shard;
use crate::routing::cache::PlanCache;
use crate::routing::model::{Catalog, Model};
use crate::routing::range::{KeyspaceId, ShardMap, ShardName};
use crate::routing::schema::Schema;
use crate::sql::quote;
use crate::topology::live::{Notice, schema_key};
use crate::topology::names::TabletType;
use crate::topology::records::KeyspaceRecord;
use crate::topology::store::Version;
use crate::topology::{Snapshot, Topology};
use crate::wire::error::Code;

/// How often each schema is read again, to notice DDL that did not pass through this gate.
const SCHEMA_INTERVAL: Duration = Duration::from_secs(2);
const QUERY_DEADLINE: Duration = Duration::from_secs(30);

/// The shards that serve one type of traffic.
#[derive(Debug)]
pub struct Serving {
    pub map: ShardMap,
    pub shards: Vec<Arc<Shard>>,
}

impl Serving {
    pub fn shard_of(&self, id: &KeyspaceId) -> &Arc<Shard> {
        &self.shards[self.map.find(id)]
    }
}

#[derive(Debug)]
pub struct Keyspace {
    pub name: Arc<str>,
    pub record: KeyspaceRecord,
    pub shards: BTreeMap<ShardName, Arc<Shard>>,
    /// `None` until one of its servers has been read.
    pub defaults: Option<ServerDefaults>,
    serving: Vec<Serving>,
    /// By permission, then by the client's FOUND_ROWS flag.
    identities: [[Arc<Identity>; 2]; 2],
}

impl Keyspace {
    pub fn serving(&self, kind: TabletType) -> &Serving {
        &self.serving[(kind as usize).min(self.serving.len() - 1)]
    }

    pub fn identity(&self, permission: Permission, found_rows: bool) -> &Arc<Identity> {
        &self.identities[permission as usize][usize::from(found_rows)]
    }
}

#[derive(Debug, Default)]
pub struct View {
    pub snapshot: Arc<Snapshot>,
    pub keyspaces: BTreeMap<Arc<str>, Keyspace>,
    pub catalog: Catalog,
    pub plans: PlanCache,
    /// For primary traffic, while a keyspace has one shard for that and several for reads. MySQL
    /// then goes on making its ids, and the gate takes over only under a cutover's hold.
    unspread: Option<(Catalog, PlanCache)>,
    /// Those of the first keyspace, for a client that has selected none.
    pub defaults: ServerDefaults,
}

impl View {
    pub fn planning(&self, kind: TabletType) -> (&Catalog, &PlanCache) {
        match &self.unspread {
            Some((catalog, plans)) if kind == TabletType::Primary => (catalog, plans),
            _ => (&self.catalog, &self.plans),
        }
    }
}

/// The connection on which a keyspace's schema is read, and when the last reading began.
#[derive(Default)]
struct Reader {
    connection: Option<(Arc<Pool>, Admin)>,
    began: Option<Instant>,
    took: Duration,
    /// The last notice of DDL from before that reading.
    notice: Option<Version>,
}

pub struct Directory {
    pub topology: Arc<Topology>,
    pub monitor: Arc<Monitor>,
    view: ArcSwap<View>,
    schemas: Mutex<HashMap<String, (Arc<Schema>, ServerDefaults)>>,
    readers: DashMap<String, Arc<tokio::sync::Mutex<Reader>>>,
}

impl Directory {
    pub fn new(topology: Arc<Topology>, monitor: Arc<Monitor>) -> Arc<Self> {
        let (view, schemas, readers) = Default::default();
        let directory = Self { topology, monitor, view, schemas, readers };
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

    /// Tells the other gates to read a keyspace's schema again. Without it they do so a little later.
    pub async fn announce_ddl(&self, keyspace: &str) {
        if self.topology.is_reachable() {
            self.topology.publish(&schema_key(keyspace), Some(Notice(rand::random()))).await.ok();
        }
    }

    /// Publishes a view of the newest topology and schemas.
    pub fn rebuild(&self) {
        let schemas = self.schemas.lock();
        let mut view = View { snapshot: self.monitor.sync(), ..View::default() };
        for (name, record) in view.snapshot.keyspaces.iter().rev() {
            let mut keyspace = match self.keyspace(&view.snapshot, name, record) {
                Ok(keyspace) => keyspace,
                Err(reason) => {
                    tracing::error!(keyspace = name, reason, "the keyspace's record is unusable");
                    continue;
                }
            };
            let known = schemas.get(name);
            let model = Model {
                name: keyspace.name.clone(),
                spread: keyspace.serving.iter().any(|serving| serving.shards.len() > 1),
                vschema: record.vschema.clone(),
                schema: known.map(|(schema, _)| schema.clone()),
            };
            if let Some((_, defaults)) = known {
                view.defaults = defaults.clone();
                keyspace.defaults = Some(defaults.clone());
            }
            view.catalog.insert(model.name.clone(), model);
            view.keyspaces.insert(keyspace.name.clone(), keyspace);
        }
        for (name, keyspace) in &view.keyspaces {
            let is_spread = view.catalog.get(name).is_some_and(|model| model.spread);
            if is_spread && keyspace.serving(TabletType::Primary).shards.len() == 1 {
                let copy = || (view.catalog.clone(), PlanCache::default());
                let (catalog, _) = view.unspread.get_or_insert_with(copy);
                catalog.entry(name.clone()).and_modify(|model| model.spread = false);
            }
        }
        self.view.store(Arc::new(view));
    }

    fn keyspace(
        &self,
        snapshot: &Snapshot,
        name: &str,
        record: &KeyspaceRecord,
    ) -> Result<Keyspace, String> {
        let live = |shard: &ShardName| {
            self.monitor
                .shard(&snapshot.owner(name, shard))
                .ok_or_else(|| format!("shard {shard} has no record"))
        };
        let serving = TabletType::SERVING.iter().map(|kind| {
            let map = record.serving(*kind, self.monitor.cell())?;
            Ok(Serving {
                shards: map.names().iter().map(live).collect::<Result<_, String>>()?,
                map,
            })
        });
        let identities = [Permission::ReadOnly, Permission::ReadWrite].map(|permission| {
            let credentials = self.monitor.backend.keyspace_account(name, permission);
            [false, true].map(|found_rows| {
                Arc::new(Identity {
                    credentials: credentials.clone(),
                    database: name.into(),
                    found_rows,
                })
            })
        });
        Ok(Keyspace {
            name: name.into(),
            record: record.clone(),
            defaults: None,
            shards: record
                .shards
                .keys()
                .map(|shard| Ok((shard.clone(), live(shard)?)))
                .collect::<Result<_, String>>()?,
            serving: serving.collect::<Result<_, String>>()?,
            identities,
        })
    }

    /// Gives the first probes and the first reading of each schema a moment, so that a gate does
    /// not greet its first clients with errors.
    pub async fn warm_up(&self) {
        let view = self.view();
        let warm = view.keyspaces.values().map(|keyspace| async move {
            while !keyspace.shards.values().all(|shard| shard.is_probed()) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            self.refresh_if_due(&keyspace.name).await;
        });
        drop(tokio::time::timeout(Duration::from_secs(5), join_all(warm)).await);
    }

    /// Keeps the view current.
    pub async fn follow(self: Arc<Self>) {
        let mut topology = self.topology.subscribe();
        let follow_topology = async {
            while topology.changed().await.is_ok() {
                self.follow_topology();
            }
        };
        let follow_schemas = async {
            let mut changes = self.topology.changes();
            loop {
                tokio::time::timeout(crate::health::PROBE_INTERVAL, changes.changed()).await.ok();
                join_all(self.view().keyspaces.keys().map(|name| self.refresh_if_due(name))).await;
            }
        };
        tokio::join!(follow_topology, follow_schemas);
    }

    async fn refresh_if_due(&self, keyspace: &str) {
        // A schema that is slow to read is read less often, so this never loads a server much.
        let due = |reader: &Reader| {
            reader.began.is_none_or(|began| began.elapsed() > SCHEMA_INTERVAL.max(reader.took * 20))
                || reader.notice != self.topology.version(&schema_key(keyspace))
        };
        if self.reader(keyspace).try_lock().is_ok_and(|reader| due(&reader))
            && let Err(error) = self.refresh(keyspace).await
        {
            tracing::debug!(keyspace, error = format!("{error:#}"), "cannot read the schema");
        }
    }

    fn reader(&self, keyspace: &str) -> Arc<tokio::sync::Mutex<Reader>> {
        self.readers.entry(keyspace.into()).or_default().clone()
    }

    /// Makes the view show the keyspace's schema as it is now. Callers that wait share one reading.
    pub async fn refresh(&self, name: &str) -> Result<()> {
        let (asked, reader) = (Instant::now(), self.reader(name));
        let mut reader = reader.lock().await;
        if reader.began.is_some_and(|began| began > asked) {
            return Ok(());
        }
        let (began, notice) = (Instant::now(), self.topology.version(&schema_key(name)));
        self.follow_topology();
        let (view, known) = (self.view(), self.schemas.lock().get(name).cloned());
        let keyspace =
            view.keyspaces.get(name).with_context(|| format!("there is no keyspace `{name}`"))?;
        // A replica may be behind, so it serves only when nothing is known at all.
        let kinds = &TabletType::SERVING[..if known.is_some() { 1 } else { 3 }];
        let shards = &keyspace.serving(TabletType::Primary).shards;
        let pool =
            kinds.iter().find_map(|kind| shards.iter().find_map(|shard| shard.pick(*kind, 0, &[])));
        let pool = pool.with_context(|| {
            format!("keyspace `{name}` has no healthy primary; see `shardgate status`")
        })?;
        let mut kept = reader.connection.take().filter(|(used, _)| Arc::ptr_eq(used, &pool));
        // The server may have restarted since the last reading.
        if let Some((_, admin)) = &mut kept
            && admin.run("DO 0").await.is_err()
        {
            kept = None;
        }
        let mut admin = match kept {
            Some((_, admin)) => admin,
            None => self.connect(&pool).await?,
        };
        let read = schema::read(
            &mut admin,
            name,
            &keyspace.record.vschema,
            known.as_ref().map(|(schema, _)| &**schema),
        );
        let (schema, defaults) = read
            .await
            .with_context(|| format!("cannot read the schema of `{name}` from {}", pool.alias))?;
        let current = (Arc::new(schema), defaults);
        if known.as_ref() != Some(&current) {
            self.schemas.lock().insert(name.into(), current);
            self.rebuild();
        }
        *reader = Reader {
            connection: Some((pool, admin)),
            began: Some(began),
            took: began.elapsed(),
            notice,
        };
        Ok(())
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
