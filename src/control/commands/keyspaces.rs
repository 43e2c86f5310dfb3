//! The commands that create and change keyspaces and shards.

use anyhow::{Context, Error, Result, bail, ensure};
use mysql_common::collations::CollationId;

use super::Awaited;
use crate::control::Controller;
use crate::control::arguments::{CreateKeyspace, InitShard, SetDurability, SetNewTables};
use crate::control::shard::reparent::promote;
use crate::health::probe::Observation;
use crate::routing::range::{ShardMap, ShardName};
use crate::routing::vschema::VSchema;
use crate::topology::features::Feature;
use crate::topology::names::{Durability, NewTables, TabletType, check_keyspace_name};
use crate::topology::records::{KeyspaceRecord, ShardRecord, keyspace_key, shard_key};
use crate::topology::{ShardId, Topology};

pub const DEFAULT_COLLATION: &str = "utf8mb4_0900_ai_ci";

/// The shards of a keyspace with this VSchema, checked.
pub fn first_shards(shards: &[ShardName], vschema: &VSchema) -> Result<Vec<ShardName>> {
    let map =
        ShardMap::new(if shards.is_empty() { ShardName::even_split(1) } else { shards.to_vec() })
            .map_err(Error::msg)?;
    ensure!(
        vschema.sharded || map.names().len() == 1,
        "it has several shards, so its VSchema must say \"sharded\": true"
    );
    Ok(map.names().to_vec())
}

pub async fn create_keyspace(
    topology: &Topology,
    create: &CreateKeyspace,
    vschema: VSchema,
) -> Result<()> {
    let name = &create.keyspace;
    let snapshot = topology.snapshot();
    check_keyspace_name(name).map_err(Error::msg)?;
    if let Some(fault) = snapshot.fault_of(name) {
        bail!("keyspace `{name}` exists already, but {fault}");
    }
    ensure!(
        !snapshot.keyspaces.keys().any(|known| known.eq_ignore_ascii_case(name)),
        "keyspace `{name}` exists already"
    );
    ensure!(
        !create.watch_only || create.durability == Durability::None,
        "a watch-only keyspace has durability none"
    );
    let collation = create.collation.as_deref().unwrap_or(DEFAULT_COLLATION).to_lowercase();
    ensure!(
        CollationId::from(collation.as_str()) != CollationId::UNKNOWN_COLLATION_ID,
        "`{collation}` is no collation; use a name that SHOW COLLATION lists"
    );
    let mut shards =
        first_shards(&create.shards, &vschema).with_context(|| format!("keyspace `{name}`"))?;
    if let Some(owner) = &create.tablets_of {
        let record = snapshot.keyspace(owner)?;
        let plain = !(record.vschema.sharded || vschema.sharded || record.tablets_of.is_some())
            && record.shards.len() == 1;
        ensure!(
            plain,
            "`{owner}` is sharded or lives on another's tablets; only an unsharded keyspace can lend its own"
        );
        shards = record.shards.keys().cloned().collect();
    }
    for shard in shards.iter().filter(|_| create.tablets_of.is_none()) {
        topology
            .edit(&shard_key(name, shard), |record| Ok(record.replace(ShardRecord::default())))
            .await?;
    }
    let record = KeyspaceRecord {
        durability: create.durability,
        watch_only: create.watch_only,
        collation,
        tablets_of: create.tablets_of.clone(),
        shards: shards.into_iter().map(|shard| (shard, TabletType::SERVING.into())).collect(),
        vschema: vschema.into(),
        ..KeyspaceRecord::default()
    };
    topology
        .edit(&keyspace_key(name), |slot| Ok(slot.get_or_insert(record.clone()).clone()))
        .await
        .map(drop)
}

pub async fn add_shard(topology: &Topology, id: &ShardId) -> Result<()> {
    let ShardId { keyspace, shard } = id;
    let snapshot = topology.snapshot();
    let record = snapshot.keyspace(keyspace)?;
    ensure!(record.vschema.sharded, "`{keyspace}` is unsharded; apply a sharded VSchema first");
    ensure!(
        !record.shards.keys().any(|known| known.same_range(shard)),
        "shard {id} exists already"
    );
    topology
        .edit(&shard_key(keyspace, shard), |record| Ok(record.replace(ShardRecord::default())))
        .await?;
    topology
        .edit_keyspace(keyspace, |record| {
            Ok(record.shards.insert(shard.clone(), Default::default()))
        })
        .await
        .map(drop)
}

pub async fn remove_shard(topology: &Topology, id: &ShardId) -> Result<String> {
    let remove = |record: &mut KeyspaceRecord| match record.shards.remove(&id.shard) {
        _ if record.workflow_on(&id.shard).is_some() => {
            bail!("shard {id} is part of a workflow; complete or cancel that first")
        }
        Some(serving) if serving.is_empty() => Ok(()),
        Some(_) => {
            bail!("shard {id} serves traffic; removing it would leave a gap in the keyspace")
        }
        None => bail!("there is no shard {id}"),
    };
    topology.edit_keyspace(&id.keyspace, remove).await?;
    topology
        .edit(&shard_key(&id.keyspace, &id.shard), |record: &mut Option<ShardRecord>| {
            Ok(record.take())
        })
        .await?;
    Ok(format!("removed shard {id} and its tablets from the topology; their data is untouched"))
}

impl Controller {
    pub async fn create_and_open(
        &self,
        create: &CreateKeyspace,
        awaited: &mut Awaited,
    ) -> Result<String> {
        let name = &create.keyspace;
        create_keyspace(&self.term, create, VSchema::empty(!create.shards.is_empty())).await?;
        let Some(owner) = &create.tablets_of else {
            return Ok(format!(
                "created keyspace {name}; next: `shardgate tablet add`, then `shardgate shard init`"
            ));
        };
        for (id, record) in self
            .term
            .snapshot()
            .shards
            .iter()
            .filter(|(id, record)| id.keyspace == *owner && record.primary.is_some())
        {
            awaited.push((id.clone(), record.primary.clone()));
        }
        Ok(format!("created keyspace {name} on the tablets of {owner}"))
    }

    pub async fn set_durability(
        &self,
        SetDurability { keyspace, durability }: SetDurability,
        awaited: &mut Awaited,
    ) -> Result<String> {
        let snapshot = self.term.snapshot();
        self.check_managed(&keyspace)?;
        let shards = || {
            snapshot
                .shards
                .iter()
                .filter(|(id, record)| id.keyspace == keyspace && record.primary.is_some())
        };
        for (id, record) in shards() {
            ensure!(
                record.can_meet(durability),
                "shard {id} has no replica that can acknowledge under {durability}; add one first"
            );
        }
        let set = |record: &mut KeyspaceRecord| match &record.tablets_of {
            Some(owner) => {
                bail!("`{keyspace}` lives on the tablets of `{owner}`; set the durability there")
            }
            None => Ok(std::mem::replace(&mut record.durability, durability)),
        };
        self.term.edit_keyspace(&keyspace, set).await?;
        for (id, record) in shards() {
            awaited.push((id.clone(), record.primary.clone()));
        }
        Ok(format!("keyspace {keyspace} now has durability {durability}"))
    }

    pub async fn set_new_tables(
        &self,
        SetNewTables { keyspace, new_tables }: SetNewTables,
    ) -> Result<String> {
        ensure!(
            self.term.all_gates_know(Feature::WholeTables),
            "a gate of an older release is running, which would ignore this; upgrade it"
        );
        let set = |record: &mut KeyspaceRecord| {
            ensure!(
                record.vschema.sharded,
                "`{keyspace}` is unsharded, so all of its tables are whole"
            );
            record.new_tables = new_tables;
            Ok(())
        };
        self.term.edit_keyspace(&keyspace, set).await?;
        Ok(match new_tables {
            NewTables::Sharded => {
                format!("new tables of {keyspace} are sharded by their primary keys")
            }
            NewTables::Whole => format!(
                "new tables of {keyspace} stay whole, unless ALTER VSCHEMA has given them a shard key"
            ),
        })
    }

    pub async fn init_shard(
        &self,
        InitShard { shard: id, primary }: InitShard,
        awaited: &mut Awaited,
    ) -> Result<String> {
        let snapshot = self.term.snapshot();
        let mut record =
            snapshot.shards.get(&id).with_context(|| format!("there is no shard {id}"))?.clone();
        if let Some(current) = record.primary.as_ref().filter(|current| **current != primary) {
            bail!("shard {id} has primary {current} already; `shard init` names only the first");
        }
        let tablet = record
            .tablets
            .get(&primary)
            .with_context(|| format!("shard {id} has no tablet {primary}; add it first"))?;
        ensure!(
            tablet.tablet_type == TabletType::Replica,
            "{primary} is {}; only a replica can become primary",
            tablet.tablet_type
        );
        if record.primary.is_none() {
            let Observation { executed, replication, .. } =
                self.inspect(&primary, &tablet.address).await?.seen;
            ensure!(
                replication.is_none(),
                "{primary} is set up as another server's replica; run STOP REPLICA and RESET REPLICA ALL on it"
            );
            for (alias, other) in record.tablets.iter().filter(|(alias, tablet)| {
                **alias != primary && tablet.tablet_type != TabletType::Drained
            }) {
                let extra = self.inspect(alias, &other.address).await?.received().minus(&executed);
                ensure!(
                    extra.is_empty(),
                    "{alias} has transactions that {primary} lacks ({extra})"
                );
            }
            promote(&mut record, &primary);
            let durability = snapshot
                .keyspaces
                .get(&id.keyspace)
                .map(|keyspace| keyspace.durability)
                .unwrap_or_default();
            ensure!(
                record.can_meet(durability),
                "shard {id} has no replica that can acknowledge under {durability}; add one first"
            );
            let open = |stored: &mut ShardRecord| {
                promote(stored, &primary);
                Ok(())
            };
            self.term.edit_shard(&id, open).await?;
        }
        awaited.push((id.clone(), None));
        Ok(format!("shard {id} is open with primary {primary}"))
    }
}
