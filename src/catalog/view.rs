//! The immutable view that queries read: each keyspace's shards, its model and its plans.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::rules::{Rules, has_standby};
use super::schema::ServerDefaults;
use crate::backend::access::{Identity, Permission};
use crate::health::Monitor;
use crate::health::shard::Shard;
use crate::routing::cache::PlanCache;
use crate::routing::model::{Catalog, Model};
use crate::routing::range::{KeyspaceId, ShardMap, ShardName};
use crate::routing::schema::Schema;
use crate::topology::Snapshot;
use crate::topology::names::TabletType;
use crate::topology::records::KeyspaceRecord;
use crate::wire::error::{Code, ServerError};

/// What has been read from the servers of each keyspace.
pub(super) type Schemas = HashMap<String, (Arc<Schema>, ServerDefaults)>;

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
    /// Itself; or for a workflow's standby, the keyspace whose servers and rights it has.
    pub owner: Arc<str>,
    pub record: Arc<KeyspaceRecord>,
    pub shards: BTreeMap<ShardName, Arc<Shard>>,
    /// `None` until one of its servers has been read.
    pub defaults: Option<ServerDefaults>,
    serving: Vec<Serving>,
    /// By permission, then by the client's FOUND_ROWS flag.
    identities: [[Arc<Identity>; 2]; 2],
}

impl Keyspace {
    fn new(
        monitor: &Monitor,
        snapshot: &Snapshot,
        (name, owner): (&str, &str),
        record: &Arc<KeyspaceRecord>,
    ) -> Result<Self, String> {
        let live = |shard: &ShardName| {
            monitor
                .shard(&snapshot.owner(owner, shard))
                .ok_or_else(|| format!("shard {shard} has no record"))
        };
        let serving = TabletType::SERVING.iter().map(|kind| {
            let map = record.serving(*kind, monitor.cell())?;
            Ok(Serving {
                shards: map.names().iter().map(live).collect::<Result<_, String>>()?,
                map,
            })
        });
        let identities = [Permission::ReadOnly, Permission::ReadWrite].map(|permission| {
            let permission = if name == owner { permission } else { Permission::ReadOnly };
            let credentials = monitor.backend.keyspace_account(owner, permission);
            [false, true].map(|found_rows| {
                Arc::new(Identity {
                    credentials: credentials.clone(),
                    database: name.into(),
                    found_rows,
                })
            })
        });
        Ok(Self {
            name: name.into(),
            owner: owner.into(),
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

    pub fn is_standby(&self) -> bool {
        self.name != self.owner
    }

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
    pub plans: Arc<PlanCache>,
    pub rules: Option<Rules>,
    /// For primary traffic, while a keyspace has one shard for that and several for reads, or logs its
    /// cascades. MySQL then goes on making its ids, and the gate takes over only under a cutover's hold.
    unspread: Option<(Catalog, Arc<PlanCache>)>,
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

    /// See [`Keyspace::owner`].
    pub fn owner_of<'a>(&'a self, keyspace: &'a str) -> &'a str {
        self.keyspaces.get(keyspace).map_or(keyspace, |own| &own.owner)
    }

    /// The error for a keyspace that exists, but that this gate cannot serve.
    pub fn why_missing(&self, keyspace: &str) -> Option<ServerError> {
        if self.keyspaces.contains_key(keyspace) {
            return None;
        }
        let fault = self.snapshot.fault_of(keyspace)?;
        Some(Code::GENERAL.with(format!("keyspace `{keyspace}` is unavailable: {fault}")))
    }

    /// The view of this topology and these schemas. A keyspace that is as it was keeps its
    /// generation, and so its plans.
    pub(super) fn next(
        &self,
        monitor: &Monitor,
        snapshot: Arc<Snapshot>,
        schemas: &Schemas,
        rules: Option<Rules>,
    ) -> Self {
        let mut keyspaces = BTreeMap::new();
        let mut catalog = Catalog::new();
        let standbys = standbys(&snapshot);
        let real = snapshot.keyspaces.iter().map(|(name, record)| (name, name, record));
        for (name, owner, record) in
            real.chain(standbys.iter().map(|(name, owner, record)| (name, *owner, record)))
        {
            let mut keyspace = match Keyspace::new(monitor, &snapshot, (name, owner), record) {
                Ok(keyspace) => keyspace,
                Err(reason) => {
                    tracing::error!(keyspace = name, reason, "the keyspace's record is unusable");
                    continue;
                }
            };
            let known = schemas.get(name);
            keyspace.defaults = known.map(|(_, defaults)| defaults.clone());
            let counted =
                record.counters.keys().filter(|table| record.vschema.home(table).is_some());
            let model = Model {
                spread: keyspace.serving.iter().any(|serving| serving.shards.len() > 1),
                counted: Arc::new(counted.cloned().collect()),
                enforced: Arc::new(record.enforced_keys.clone()),
                unlogged: unlogged(&snapshot, name, record, known.map(|own| &*own.0)).map(Arc::new),
                ..Model::new(
                    keyspace.name.clone(),
                    record.vschema.clone(),
                    known.map(|own| own.0.clone()),
                )
            };
            catalog.insert(model.name.clone(), model);
            keyspaces.insert(keyspace.name.clone(), keyspace);
        }
        let plans = succeed(&mut catalog, &self.catalog, &self.plans);
        let unspread = self.next_unspread(&keyspaces, &catalog);
        let defaults = keyspaces
            .values()
            .filter(|own| !own.is_standby())
            .find_map(|keyspace| keyspace.defaults.clone());
        Self {
            snapshot,
            keyspaces,
            catalog,
            plans,
            rules,
            unspread,
            defaults: defaults.unwrap_or_default(),
        }
    }

    fn next_unspread(
        &self,
        keyspaces: &BTreeMap<Arc<str>, Keyspace>,
        catalog: &Catalog,
    ) -> Option<(Catalog, Arc<PlanCache>)> {
        let mut unspread = catalog.clone();
        let mut differs = false;
        for (model, keyspace) in unspread.values_mut().zip(keyspaces.values()) {
            if (model.spread || model.unlogged.is_some())
                && keyspace.serving(TabletType::Primary).shards.len() == 1
            {
                *model = model.on_one_shard();
                differs = true;
            }
        }
        if !differs {
            return None;
        }
        let (before, plans) = self.unspread.clone().unwrap_or_default();
        let plans = succeed(&mut unspread, &before, &plans);
        Some((unspread, plans))
    }
}

/// A record for the standby of each workflow on tables, after its name and its owner's. So its schema is
/// read, its rows are placed and its reads are planned like any keyspace's.
fn standbys(snapshot: &Snapshot) -> Vec<(String, &String, Arc<KeyspaceRecord>)> {
    let all = snapshot.table_workflows().filter(|(_, own, _)| has_standby(own));
    let standbys = all.filter_map(|(_, workflow, work)| {
        let side = work.live().other();
        let (name, owner) = snapshot.keyspaces.get_key_value(&work.side(side).keyspace)?;
        let record = KeyspaceRecord {
            shards: owner.shards.clone(),
            switches: owner.switches,
            vschema: work.side(side).vschema.clone(),
            ..KeyspaceRecord::default()
        };
        Some((side.standby_database(workflow.id), name, Arc::new(record)))
    });
    standbys.collect()
}

/// See [`Model::unlogged`]. A workflow on tables needs only the cascades that can reach those.
fn unlogged(
    snapshot: &Snapshot,
    name: &str,
    record: &KeyspaceRecord,
    schema: Option<&Schema>,
) -> Option<BTreeSet<String>> {
    let all =
        snapshot.table_workflows().filter(|(_, own, work)| work.involves(name) && !own.is_spent());
    let logged = BTreeSet::from_iter(
        all.flat_map(|(_, own, work)| work.logged.difference(&own.provisions.replayed)),
    );
    record.unlogged_cascades().or_else(|| {
        let tables = schema.filter(|_| !logged.is_empty())?.tables.keys();
        Some(tables.filter(|table| !logged.contains(table)).cloned().collect())
    })
}

/// Gives a generation to each model that has none, and returns the cache for this catalog's plans.
fn succeed(catalog: &mut Catalog, before: &Catalog, plans: &Arc<PlanCache>) -> Arc<PlanCache> {
    static NEXT_GENERATION: AtomicU64 = AtomicU64::new(1);
    for model in catalog.values_mut().filter(|model| model.generation == 0) {
        model.generation = match before.get(&model.name) {
            Some(old) if is_unchanged(old, model) => old.generation,
            _ => NEXT_GENERATION.fetch_add(1, Ordering::Relaxed),
        };
    }
    // Which keyspace a statement runs in depends on which keyspaces there are.
    if catalog.keys().eq(before.keys()) { plans.clone() } else { Arc::default() }
}

/// A schema is replaced only when it changes, but a VSchema is decoded anew with its record.
fn is_unchanged(old: &Model, new: &Model) -> bool {
    old.spread == new.spread
        && (&old.unlogged, old.is_one_shard) == (&new.unlogged, new.is_one_shard)
        && old.counted == new.counted
        && old.enforced == new.enforced
        && old.schema.as_ref().map(Arc::as_ptr) == new.schema.as_ref().map(Arc::as_ptr)
        && (Arc::ptr_eq(&old.vschema, &new.vschema) || old.vschema == new.vschema)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::planner::Context;
    use crate::routing::sample;
    use crate::routing::vschema::VSchema;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn a_change_of_one_keyspace_keeps_the_plans_of_another() {
        let lexed = Lexed::new("select * from item", Dialect::default()).unwrap();
        let plans_of = |catalog: &Catalog, cache: &PlanCache| {
            ["shop", "plain"].map(|name| {
                let context = Context::new(catalog, name);
                cache.plan(&lexed.text(), context, &mut Vec::new()).unwrap()
            })
        };
        let unnumbered = sample::catalog();
        let mut first = unnumbered.clone();
        let cache = succeed(&mut first, &Catalog::new(), &Arc::default());
        let before = plans_of(&first, &cache);

        let mut second = unnumbered.clone();
        second.get_mut("shop").unwrap().schema = sample::catalog()["shop"].schema.clone();
        second.get_mut("plain").unwrap().vschema = Arc::new(VSchema::default());
        let kept = succeed(&mut second, &first, &cache);
        let after = plans_of(&second, &kept);
        assert!(!Arc::ptr_eq(&before[0], &after[0]));
        assert!(Arc::ptr_eq(&before[1], &after[1]));

        second.remove("plain");
        assert!(!Arc::ptr_eq(&succeed(&mut second, &first, &cache), &cache));
    }
}
