//! The topology as one file, and its way back into a store. A backup may be older than a failover or
//! a reshard, so MySQL is asked first.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::commands::LAYOUT;
use super::shard::decide::errant;
use super::shard::server::{facts, inspect};
use crate::backend::access::BackendSettings;
use crate::backend::semi_sync::SemiSync;
use crate::document;
use crate::health::probe::{Mode, last_switch};
use crate::topology::live::{GATES, Presence};
use crate::topology::names::{Durability, TabletAlias, TabletType, check_keyspace_name};
use crate::topology::records::{
    Counter, FORMAT, KNOWN_NAMES, KeyspaceRecord, KnownNames, Record, ShardRecord, counter_key,
    keyspace_key, shard_key,
};
use crate::topology::{ShardId, Topology};

#[derive(Debug, Serialize, Deserialize)]
pub struct Backup {
    /// The highest of its records.
    format: u32,
    keyspaces: BTreeMap<String, Arc<KeyspaceRecord>>,
    shards: BTreeMap<ShardId, ShardRecord>,
    /// By keyspace, then by number.
    counters: BTreeMap<String, BTreeMap<u64, Counter>>,
    held: KnownNames,
}

impl Backup {
    /// A damaged record is exported as this gate last read it, and so can be restored.
    pub fn of(topology: &Topology) -> Result<Self> {
        let snapshot = topology.snapshot();
        let keyspaces = snapshot.keyspaces.keys().map(|name| keyspace_key(name));
        let shards = snapshot.shards.keys().map(|id| shard_key(&id.keyspace, &id.shard));
        let known: BTreeSet<String> = keyspaces.chain(shards).collect();
        if let Some((_, fault)) = snapshot.unreadable.iter().find(|(key, _)| !known.contains(*key))
        {
            bail!("the export would not be whole: {fault}");
        }
        let counters = snapshot.keyspaces.iter().map(|(name, record)| {
            let stored =
                |number: &u64| Some((*number, topology.peek(&counter_key(name, *number))?));
            (name.clone(), record.counters.values().filter_map(stored).collect())
        });
        Ok(Self {
            format: snapshot.keyspaces.values().map(Record::format).max().unwrap_or(1),
            keyspaces: snapshot.keyspaces.clone(),
            shards: snapshot.shards.clone(),
            counters: counters.collect(),
            held: topology.peek(KNOWN_NAMES).unwrap_or_default(),
        })
    }

    pub fn parse(file: &[u8]) -> Result<Self> {
        let text = document::decode(file).map_err(Error::msg)?;
        let other = "it is not what `topology export` prints";
        let backup: Self =
            document::versioned(text.as_bytes(), FORMAT, other).map_err(Error::msg)?;
        backup
            .keyspaces
            .keys()
            .chain(backup.counters.keys())
            .try_for_each(|name| check_keyspace_name(name))
            .map_err(Error::msg)?;
        for (name, record) in &backup.keyspaces {
            for kind in TabletType::SERVING {
                record
                    .serving(kind, "")
                    .map_err(Error::msg)
                    .with_context(|| format!("keyspace `{name}`"))?;
            }
            for shard in record.shards.keys() {
                let id = ShardId {
                    keyspace: record.tablets_of.clone().unwrap_or(name.clone()),
                    shard: shard.clone(),
                };
                ensure!(backup.shards.contains_key(&id), "it lacks shard {id}");
            }
        }
        Ok(backup)
    }

    /// Fails if a server of this shard knows better than the backup.
    async fn check(
        &self,
        backend: &BackendSettings,
        id: &ShardId,
        record: &ShardRecord,
        ignored: &[TabletAlias],
    ) -> Result<()> {
        let keyspace = self.keyspaces.get(&id.keyspace).cloned().unwrap_or_default();
        let (switches, mut survey) = (keyspace.switches, Vec::new());
        let mut tablets: Vec<_> =
            record.tablets.iter().filter(|(alias, _)| !ignored.contains(alias)).collect();
        // The primary is read last, so that it has all that a replica can have got from it.
        tablets.sort_by_key(|(alias, _)| record.type_of(alias) == TabletType::Primary);
        for (alias, tablet) in tablets {
            let silent = || {
                format!(
                    "{alias} must be asked; if it is gone for good, pass --ignore-tablets {alias}"
                )
            };
            let admin = &mut inspect(backend, &tablet.address).await.with_context(silent)?;
            ensure!(
                last_switch(admin, &id.keyspace).await.map(|(any, rekey)| any.max(rekey))?
                    <= switches,
                "{alias} has seen a workflow or a new lookup since the backup was made; use a later one"
            );
            if keyspace.durability != Durability::None {
                ensure!(
                    SemiSync::read(admin).await?.acking_replicas() < record.tablets.len() as u64,
                    "more replicas acknowledge the writes of {alias} than the backup lists; add the others to the file"
                );
            }
            if record.type_of(alias) != TabletType::Drained
                && record.out_of_service(alias).is_none()
            {
                survey.push((alias, facts(admin).await?));
            }
        }
        let Some((primary, address)) = record.primary_at() else {
            return Ok(());
        };
        let own = survey.iter().find(|(alias, _)| *alias == primary).map(|(_, facts)| facts);
        for (alias, facts) in &survey {
            let source = facts.seen.replication.as_ref().map(|threads| &threads.source);
            let objection = match (source, own.map(|own| errant(facts, own))) {
                (Some(source), _) if source != address => {
                    format!("{alias} replicates from {source}")
                }
                _ if *alias == primary => continue,
                _ if facts.seen.mode == Mode::Writable
                    || (facts.seen.mode == Mode::ReadOnly && !keyspace.watch_only) =>
                {
                    format!("{alias} is open for writes")
                }
                (_, Some(extra)) if !extra.is_empty() => {
                    format!("{alias} has transactions that it lacks ({extra})")
                }
                _ => continue,
            };
            bail!(
                "the backup names {primary} as the primary, but {objection}; correct `primary` in the file"
            );
        }
        Ok(())
    }

    /// It drops no tablet unasked, and lowers no epoch and no counter.
    pub async fn restore(
        &self,
        topology: &Topology,
        backend: &BackendSettings,
        ignored: &[TabletAlias],
    ) -> Result<String> {
        let _lock = topology.lock(LAYOUT).await?;
        topology.sync().await?;
        if let Some(gate) = topology.peek_all::<Presence>(GATES).keys().next() {
            bail!("gate {gate} is running; stop every gate first");
        }
        for (name, stored) in &topology.snapshot().keyspaces {
            let is_older =
                self.keyspaces.get(name).is_some_and(|record| record.switches < stored.switches);
            ensure!(
                !is_older,
                "keyspace `{name}` has had a workflow, an online schema change or a new lookup since the backup was made; use a later one"
            );
        }
        for (id, stored) in &topology.snapshot().shards {
            let known = self.shards.get(id).map(|record| &record.tablets);
            let is_new = |alias: &&TabletAlias| {
                !ignored.contains(alias) && known.is_none_or(|known| !known.contains_key(alias))
            };
            if let Some(alias) = stored.tablets.keys().find(is_new)
                && self.keyspaces.contains_key(&id.keyspace)
            {
                bail!("{alias} has joined shard {id} since the backup was made; use a later one");
            }
        }
        for (id, record) in &self.shards {
            self.check(backend, id, record, ignored)
                .await
                .with_context(|| format!("shard {id}"))?;
        }
        for (id, record) in &self.shards {
            let put = |stored: &mut Option<ShardRecord>| {
                let epoch =
                    stored.as_ref().map_or(record.epoch, |stored| stored.epoch.max(record.epoch));
                Ok(stored.replace(ShardRecord { epoch, ..record.clone() }))
            };
            topology.restore(&shard_key(&id.keyspace, &id.shard), put).await?;
        }
        for (name, counters) in &self.counters {
            for (number, Counter { next, floor, unknown, .. }) in counters {
                let raise = |stored: &mut Option<Counter>| {
                    let stored = stored.get_or_insert_default();
                    (stored.next, stored.floor) =
                        (stored.next.max(*next), stored.floor.max(*floor));
                    stored.unknown.extend(unknown.clone());
                    Ok(())
                };
                topology.restore(&counter_key(name, *number), raise).await?;
            }
        }
        let remember = |stored: &mut Option<KnownNames>| {
            let stored = stored.get_or_insert_with(|| self.held.clone());
            stored.names.extend(self.held.names.iter().cloned());
            Ok(())
        };
        topology.restore(KNOWN_NAMES, remember).await?;
        for (name, record) in &self.keyspaces {
            let put = |stored: &mut Option<KeyspaceRecord>| {
                let last_counter = stored
                    .as_ref()
                    .map_or(0, |stored| stored.last_counter)
                    .max(record.last_counter);
                Ok(stored.replace(KeyspaceRecord { last_counter, ..KeyspaceRecord::clone(record) }))
            };
            topology.restore(&keyspace_key(name), put).await?;
        }
        Ok(format!(
            "restored {} keyspaces and {} shards; start a gate, and run `shardgate doctor`",
            self.keyspaces.len(),
            self.shards.len()
        ))
    }
}
