//! Adds to the store what the config file declares and the store has never held.
//! It never removes or changes anything; it reports differences.

use std::collections::BTreeSet;

use anyhow::Result;

use super::arguments::{AddTablet, CreateKeyspace};
use super::commands::LAYOUT;
use super::commands::keyspaces::{add_shard, create_keyspace};
use super::commands::tablets::add_tablet;
use super::shard::reparent::promote;
use crate::routing::vschema::VSchema;
use crate::topology::names::TabletAlias;
use crate::topology::records::{KNOWN_NAMES, KnownNames};
use crate::topology::{ShardId, Snapshot, Topology, Unreadable};

#[derive(Debug, Clone)]
pub struct Declared {
    pub create: CreateKeyspace,
    pub vschema: VSchema,
    /// Every shard, serving or not, with its first primary.
    pub shards: Vec<(ShardId, Option<TabletAlias>)>,
    pub tablets: Vec<AddTablet>,
}

fn names(snapshot: &Snapshot) -> BTreeSet<String> {
    let tablets = snapshot
        .shards
        .values()
        .flat_map(|record| record.tablets.keys())
        .map(|alias| format!("tablet {alias}"));
    let keyspaces = snapshot.keyspaces.keys().map(|name| format!("keyspace {name}"));
    keyspaces.chain(snapshot.shards.keys().map(|id| format!("shard {id}"))).chain(tablets).collect()
}

/// Notes all that the store holds now, and returns all that it has ever held.
pub async fn remember(topology: &Topology) -> Result<BTreeSet<String>> {
    let remember = |held: &mut Option<KnownNames>| {
        let held = held.get_or_insert_default();
        held.names.extend(names(&topology.snapshot()));
        Ok(held.names.clone())
    };
    topology.edit(KNOWN_NAMES, remember).await
}

/// Returns the differences between the file and the store.
pub async fn declare(topology: &Topology, keyspaces: &[Declared]) -> Result<Vec<String>> {
    let _lock = topology.lock(LAYOUT).await?;
    topology.sync().await?;
    let held = match remember(topology).await {
        Err(error) if error.is::<Unreadable>() => {
            return Ok(vec![format!("nothing is added: {error}")]);
        }
        held => held?,
    };
    let (present, mut differences) = (names(&topology.snapshot()), Vec::new());
    let mut is_new = |name: String| {
        let removed = held.contains(&name) && !present.contains(&name);
        differences.extend(
            removed.then(|| format!("{name} was removed from the topology and is not added again")),
        );
        !held.contains(&name)
    };
    let (owners, sharers): (Vec<_>, Vec<_>) =
        keyspaces.iter().partition(|keyspace| keyspace.create.tablets_of.is_none());
    for Declared { create, vschema, shards, tablets } in owners.into_iter().chain(sharers) {
        let snapshot = topology.snapshot();
        let mut keyspaces = create.tablets_of.iter().chain([&create.keyspace]);
        if keyspaces.any(|name| snapshot.fault_of(name).is_some()) {
            continue;
        }
        if is_new(format!("keyspace {}", create.keyspace)) {
            create_keyspace(topology, create, vschema.clone()).await?;
        }
        for (id, primary) in shards {
            if is_new(format!("shard {id}")) && !topology.snapshot().shards.contains_key(id) {
                add_shard(topology, id).await?;
            }
            if !topology.snapshot().shards.contains_key(id) {
                continue;
            }
            for tablet in tablets.iter().filter(|tablet| tablet.shard == *id) {
                if is_new(format!("tablet {}", tablet.alias)) {
                    add_tablet(topology, tablet, None).await?;
                }
            }
            let open = |record: &mut crate::topology::records::ShardRecord| {
                if let Some(alias) = primary
                    .as_ref()
                    .filter(|alias| record.primary.is_none() && record.tablets.contains_key(alias))
                {
                    promote(record, alias);
                }
                Ok(())
            };
            if topology.snapshot().shards.get(id).is_some_and(|record| record.primary.is_none()) {
                topology.edit_shard(id, open).await?;
            }
        }
    }
    remember(topology).await?;
    differences
        .extend(keyspaces.iter().flat_map(|keyspace| compare(keyspace, &topology.snapshot())));
    Ok(differences)
}

fn compare(
    Declared { create, vschema, shards, tablets }: &Declared,
    snapshot: &Snapshot,
) -> Vec<String> {
    let (name, mut differences) = (&create.keyspace, Vec::new());
    let Some(record) = snapshot.keyspaces.get(name) else { return differences };
    if record.durability != create.durability {
        differences.push(format!(
            "keyspace {name} has durability {}; change it with `shardgate keyspace set-durability`",
            record.durability
        ));
    }
    if vschema.sharded != record.vschema.sharded
        || vschema.tables.keys().any(|table| vschema.layout(table) != record.vschema.layout(table))
    {
        differences.push(format!(
            "keyspace {name} has another VSchema; change it with `shardgate vschema apply`"
        ));
    }
    for (id, primary) in shards {
        let current = snapshot
            .shards
            .get(id)
            .and_then(|record| record.primary.as_ref())
            .filter(|current| primary.as_ref().is_some_and(|named| named != *current));
        differences.extend(current.map(|current| format!("shard {id} has primary {current}")));
        if record
            .shards
            .get(&id.shard)
            .is_some_and(|serving| serving.is_empty() == create.shards.contains(&id.shard))
        {
            differences.push(format!(
                "whether shard {id} serves is decided by the topology, not by the file"
            ));
        }
    }
    for AddTablet { shard, alias, address, kind } in tablets {
        if let Some((id, stored)) =
            snapshot.shard_of(alias).and_then(|(id, record)| Some((id, record.tablets.get(alias)?)))
            && (id, &stored.address, stored.tablet_type) != (shard, address, *kind)
        {
            differences.push(format!(
                "tablet {alias} is a {} of shard {id} at {}",
                stored.tablet_type, stored.address
            ));
        }
    }
    differences
}
