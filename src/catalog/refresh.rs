//! Reads the objects that a statement names again, at a cost that does not depend on the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use super::Directory;
use super::ddl_counters::OwnDdl;
use super::notices::SeenNotices;
use super::schema::{Reading, ServerDefaults, read_defaults};
use super::watch::Watcher;
use crate::backend::admin::Admin;
use crate::backend::pool::Pool;
use crate::health::shard::Shard;
use crate::routing::schema::{ObjectNames, Schema};
use crate::routing::vschema::VSchema;
use crate::topology::names::TabletType;

/// Beyond so many objects, the whole schema is read, which costs far less for each of them.
pub(super) const MAX_NAMED: usize = 256;

/// What the gate keeps in order to read one keyspace's schema.
#[derive(Default)]
pub(super) struct Reader {
    /// Held while objects are read by name, and while any schema is published.
    pub named: tokio::sync::Mutex<NamedReads>,
    /// Held through a sweep. It is taken before `named`.
    pub watcher: Arc<tokio::sync::Mutex<Watcher>>,
    pub notices: Arc<tokio::sync::Mutex<SeenNotices>>,
    pub own_ddl: parking_lot::Mutex<OwnDdl>,
    /// Whether the published schema may lack something that only a sweep will find.
    pub needs_sweep: AtomicBool,
}

#[derive(Default)]
pub(super) struct NamedReads {
    connection: Option<Connection>,
    /// What has been read since the last sweep began, and so may be newer than that sweep.
    pub since_sweep: ObjectNames,
}

/// Its owner takes it out while it is in use, so that a reading which is dropped closes it.
pub(super) struct Connection {
    pub pool: Arc<Pool>,
    pub admin: Admin,
    /// Whether it has been used before.
    pub is_reused: bool,
}

impl Connection {
    pub fn cannot_read(&self, keyspace: &str) -> String {
        format!("cannot read the schema of `{keyspace}` from {}", self.pool.alias)
    }
}

impl Directory {
    pub(super) fn reader(&self, keyspace: &str) -> Arc<Reader> {
        self.readers.entry(keyspace.into()).or_default().clone()
    }

    pub(super) fn known(&self, keyspace: &str) -> Option<(Arc<Schema>, ServerDefaults)> {
        self.schemas.lock().get(keyspace).cloned()
    }

    pub(super) fn publish(&self, keyspace: &str, schema: Arc<Schema>, defaults: ServerDefaults) {
        self.schemas.lock().insert(keyspace.into(), (schema, defaults));
        self.rebuild();
    }

    /// A connection to the tablet that a keyspace's schema is read from: `kept`, if that still is one.
    pub(super) async fn schema_connection(
        &self,
        name: &str,
        kept: Option<Connection>,
    ) -> Result<Connection> {
        self.follow_topology();
        let view = self.view();
        let keyspace =
            view.keyspaces.get(name).with_context(|| format!("there is no keyspace `{name}`"))?;
        // A replica may be behind, so it serves only when nothing is known at all.
        let kinds = &TabletType::SERVING[..if keyspace.defaults.is_some() { 1 } else { 3 }];
        let shards = &keyspace.serving(TabletType::Primary).shards;
        let pool =
            kinds.iter().find_map(|kind| shards.iter().find_map(|shard| shard.pick(*kind, 0, &[])));
        let pool = pool.with_context(|| {
            format!("keyspace `{name}` has no healthy primary; see `shardgate status`")
        })?;
        // The server may have restarted since the last reading.
        if let Some(mut kept) = kept.filter(|kept| Arc::ptr_eq(&kept.pool, &pool))
            && kept.admin.run("DO 0").await.is_ok()
        {
            return Ok(Connection { is_reused: true, ..kept });
        }
        Ok(Connection { admin: self.connect_for_schema(&pool).await?, pool, is_reused: false })
    }

    async fn connect_for_schema(&self, pool: &Pool) -> Result<Admin> {
        let mut admin = self.connect(pool).await?;
        // This is the shortest wait that MySQL offers. What a lock hides is read later.
        admin.run("SET lock_wait_timeout = 1").await?;
        Ok(admin)
    }

    /// Makes the view show the tables, views and routines of these names as they are now.
    pub async fn refresh_objects(&self, keyspace: &str, names: &[&str]) -> Result<()> {
        let tables = names.iter().map(|name| (*name).to_owned()).collect();
        let routines = names.iter().map(|name| name.to_lowercase()).collect();
        self.refresh_named(keyspace, &ObjectNames { tables, routines }).await
    }

    /// The same, for a caller that knows which names are not routines'.
    pub async fn refresh_named(&self, keyspace: &str, names: &ObjectNames) -> Result<()> {
        let reader = self.reader(keyspace);
        let mut named = reader.named.lock().await;
        let Some((known, defaults)) = self.known(keyspace).filter(|_| names.len() <= MAX_NAMED)
        else {
            drop(named);
            return self.refresh(keyspace).await;
        };
        let mut connection = self.schema_connection(keyspace, named.connection.take()).await?;
        let cannot_read = connection.cannot_read(keyspace);
        let vschema = self.model(keyspace)?.vschema;
        let mut reading =
            Reading::new(&mut connection.admin, keyspace, &vschema, &known, &defaults);
        let read = read_with_dependents(&mut reading, names).await.context(cannot_read)?;
        let Reading { found, is_complete, .. } = reading;
        named.connection = Some(connection);
        reader.needs_sweep.fetch_or(!is_complete, Ordering::Relaxed);
        let changed = known.differences(&found, &read);
        if !changed.is_empty() || found.weights.len() != known.weights.len() {
            let mut schema = Schema::clone(&known);
            schema.take_over(&found, &changed);
            self.publish(keyspace, Arc::new(schema), defaults);
        }
        named.since_sweep.extend(read);
        Ok(())
    }

    /// Loads the weights of the collations that a change of the VSchema has given to shard keys.
    pub async fn load_weights(&self, keyspace: &str) -> Result<()> {
        let model = self.model(keyspace)?;
        for table in model.vschema.tables.keys().filter(|table| model.lacks_weights(table)) {
            self.load_weights_of(keyspace, table).await?;
        }
        Ok(())
    }

    /// The same for one table.
    pub async fn load_weights_of(&self, keyspace: &str, table: &str) -> Result<()> {
        if self.model(keyspace)?.lacks_weights(table) {
            self.refresh_objects(keyspace, &[table]).await?;
        }
        Ok(())
    }

    /// These tables and their parents as one shard has them, with the weights that `vschema` needs.
    /// It may have other tables too. The view does not change.
    pub async fn describe(
        &self,
        keyspace: &str,
        shard: &Shard,
        vschema: &VSchema,
        names: &ObjectNames,
    ) -> Result<Schema> {
        let mut admin = self.connect_for_schema(&*shard.require_primary()?).await?;
        let defaults = read_defaults(&mut admin).await?;
        let known = self.known(keyspace).map(|(schema, _)| schema).unwrap_or_default();
        let mut reading = Reading::new(&mut admin, keyspace, vschema, &known, &defaults);
        if names.len() > MAX_NAMED {
            reading.read_all().await?;
            return Ok(reading.found);
        }
        reading.read_database().await?;
        reading.read_named(names).await?;
        let keys = reading.found.tables.values().flat_map(|table| table.foreign_keys.values());
        let tables = keys.map(|key| key.parent.clone()).collect();
        reading.read_named(&ObjectNames { tables, ..ObjectNames::default() }).await?;
        Ok(reading.found)
    }
}

/// Reads these objects, and then those that their changes have changed too. Returns the exact
/// names of all that it has read, but for those that are neither known nor found.
async fn read_with_dependents(
    reading: &mut Reading<'_>,
    names: &ObjectNames,
) -> Result<ObjectNames> {
    let known = reading.known;
    let mut read = ObjectNames::default();
    let mut next = names.clone();
    while !next.is_empty() {
        reading.read_named(&next).await?;
        for name in &next.tables {
            let table = known.find(&known.tables, name).map(|(name, _)| name);
            let view = known.find(&known.views, name).map(|(name, _)| name);
            read.tables.extend(table.or(view).cloned());
        }
        let routines = next.routines.iter().map(|name| name.to_lowercase());
        read.routines.extend(routines.filter(|name| known.routines.contains_key(name)));
        let found = &reading.found;
        read.tables.extend(found.tables.keys().chain(found.views.keys()).cloned());
        read.routines.extend(found.routines.keys().cloned());
        next = dependents(known, found, &known.differences(found, &read));
        next.tables.retain(|name| !read.tables.contains(name));
    }
    Ok(read)
}

/// The views that use a changed object, and the tables whose foreign keys refer to a table or a
/// column that is gone, since that may have been renamed.
fn dependents(known: &Schema, found: &Schema, changed: &ObjectNames) -> ObjectNames {
    let mut dependents = ObjectNames::default();
    for parent in &changed.tables {
        let has = |column| found.table(parent).is_some_and(|table| table.column(column).is_some());
        for (name, child) in known.children(parent) {
            let keys = child.foreign_keys.values().filter(|key| key.parent == *parent);
            if !keys.flat_map(|key| &key.columns).all(|(_, theirs)| has(theirs)) {
                dependents.tables.insert(name.into());
            }
        }
    }
    let tables = changed.tables.iter().map(|name| name.to_lowercase()).collect();
    for (name, view) in &known.views {
        if !view.tables.is_disjoint(&tables) || !view.calls.is_disjoint(&changed.routines) {
            dependents.tables.insert(name.clone());
        }
    }
    dependents
}
