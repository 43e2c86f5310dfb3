//! Carries out operators' commands: checks, then one write of a record, then a wait for the servers.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Error, Result, bail, ensure};

use super::Controller;
use super::arguments::{
    AddTablet, ChangeType, Command, CreateKeyspace, InitShard, NamedShard, NamedTablet,
    PauseRecovery, SetDurability,
};
use super::decide::Step;
use super::tablet::Tablet;
use crate::gtid::GtidSet;
use crate::health::probe::Observation;
use crate::routing::range::{ShardMap, ShardName};
use crate::routing::vschema::VSchema;
use crate::topology::ShardId;
use crate::topology::names::{
    Address, Durability, Epoch, TabletAlias, TabletType, check_keyspace_name,
};
use crate::topology::records::{
    KeyspaceRecord, ShardRecord, TabletRecord, keyspace_key, shard_key,
};

/// How long a command waits for the servers to follow its record.
const SETTLE: Duration = Duration::from_secs(30);
/// The shards, or single tablets of them, whose servers a command waits for.
type Awaited = Vec<(ShardId, Option<TabletAlias>)>;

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

#[expect(
    clippy::disallowed_methods,
    reason = "it orders nothing: it is shown to people, and ends their pauses"
)]
pub fn wall_clock() -> SystemTime {
    SystemTime::now()
}

pub fn promote(record: &mut ShardRecord, alias: &TabletAlias) {
    record.primary_since = Some(humantime::format_rfc3339_seconds(wall_clock()).to_string());
    (record.primary, record.epoch) = (Some(alias.clone()), Epoch(record.epoch.0 + 1));
}

impl Controller {
    /// Returns what to tell the operator.
    pub async fn execute(&self, command: Command) -> Result<String> {
        // A reparent takes only its shard's lock, so that no other command can delay it.
        let urgent = matches!(command, Command::ReparentPlanned(_) | Command::ReparentEmergency(_));
        let one_at_a_time = if urgent { None } else { Some(self.commands.lock().await) };
        self.remember().await?;
        let awaited = &mut Awaited::new();
        let outcome = match command {
            Command::KeyspaceCreate(create) => self.create_and_open(&create, awaited).await,
            Command::KeyspaceSetDurability(set) => self.set_durability(set, awaited).await,
            Command::ShardAdd(NamedShard { shard }) => self
                .add_shard(&shard)
                .await
                .map(|()| format!("added shard {shard}; it serves no traffic")),
            Command::ShardInit(init) => self.init_shard(init, awaited).await,
            Command::ShardRemove(NamedShard { shard }) => self.remove_shard(&shard).await,
            Command::ReparentPlanned(reparent) => self.reparent_planned(reparent).await,
            Command::ReparentEmergency(reparent) => self.reparent_in_emergency(&reparent).await,
            Command::RecoveryPause(PauseRecovery { shard, length }) => {
                self.pause(&shard, Some(length)).await
            }
            Command::RecoveryResume(NamedShard { shard }) => self.pause(&shard, None).await,
            Command::TabletAdd(add) => self.add_and_attach(&add, awaited).await,
            Command::TabletRemove(NamedTablet { alias }) => {
                self.retype(&alias, None, awaited).await
            }
            Command::TabletChangeType(ChangeType { alias, kind }) => {
                self.retype(&alias, Some(kind), awaited).await
            }
        };
        self.directory.rebuild();
        drop(one_at_a_time);
        for (id, only) in awaited.iter() {
            self.settle(id, only.as_ref(), SETTLE)
                .await
                .context("the change is recorded and the gate keeps working on it")?;
        }
        outcome
    }

    async fn pause(&self, id: &ShardId, length: Option<Duration>) -> Result<String> {
        ensure!(
            length.is_none_or(|length| length.as_secs() <= 366 * 86_400),
            "a pause lasts a year at most"
        );
        let now = wall_clock().duration_since(UNIX_EPOCH)?;
        let until = length.map(|length| (now + length).as_secs());
        self.directory
            .topology
            .edit_shard(id, |record| {
                Ok(std::mem::replace(&mut record.recovery_paused_until, until))
            })
            .await?;
        Ok(length.map_or(format!("recovery of {id} is resumed"), |length| {
            format!("recovery of {id} is paused for {}", humantime::format_duration(length))
        }))
    }

    pub(super) async fn create_keyspace(
        &self,
        create: &CreateKeyspace,
        vschema: VSchema,
    ) -> Result<()> {
        let (name, topology) = (&create.keyspace, &self.directory.topology);
        let snapshot = topology.snapshot();
        check_keyspace_name(name).map_err(Error::msg)?;
        ensure!(
            !snapshot.keyspaces.keys().any(|known| known.eq_ignore_ascii_case(name)),
            "keyspace `{name}` exists already"
        );
        let mut shards =
            first_shards(&create.shards, &vschema).with_context(|| format!("keyspace `{name}`"))?;
        if let Some(owner) = &create.tablets_of {
            let record = snapshot
                .keyspaces
                .get(owner)
                .with_context(|| format!("there is no keyspace `{owner}`"))?;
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
            collation: create.collation.clone().unwrap_or(DEFAULT_COLLATION.into()),
            tablets_of: create.tablets_of.clone(),
            shards: shards.into_iter().map(|shard| (shard, TabletType::SERVING.into())).collect(),
            vschema,
            ..KeyspaceRecord::default()
        };
        topology
            .edit(&keyspace_key(name), |slot| Ok(slot.get_or_insert(record.clone()).clone()))
            .await
            .map(drop)
    }

    async fn create_and_open(
        &self,
        create: &CreateKeyspace,
        awaited: &mut Awaited,
    ) -> Result<String> {
        let name = &create.keyspace;
        self.create_keyspace(create, VSchema::empty(!create.shards.is_empty())).await?;
        let Some(owner) = &create.tablets_of else {
            return Ok(format!(
                "created keyspace {name}; next: `shardgate tablet add`, then `shardgate shard init`"
            ));
        };
        for (id, record) in self
            .directory
            .topology
            .snapshot()
            .shards
            .iter()
            .filter(|(id, record)| id.keyspace == *owner && record.primary.is_some())
        {
            awaited.push((id.clone(), record.primary.clone()));
        }
        Ok(format!("created keyspace {name} on the tablets of {owner}"))
    }

    async fn set_durability(
        &self,
        SetDurability { keyspace, durability }: SetDurability,
        awaited: &mut Awaited,
    ) -> Result<String> {
        let snapshot = self.directory.topology.snapshot();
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
        self.directory.topology.edit_keyspace(&keyspace, set).await?;
        for (id, record) in shards() {
            awaited.push((id.clone(), record.primary.clone()));
        }
        Ok(format!("keyspace {keyspace} now has durability {durability}"))
    }

    pub(super) async fn add_shard(&self, id: &ShardId) -> Result<()> {
        let (topology, ShardId { keyspace, shard }) = (&self.directory.topology, id);
        let snapshot = topology.snapshot();
        let record = snapshot
            .keyspaces
            .get(keyspace)
            .with_context(|| format!("there is no keyspace `{keyspace}`"))?;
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

    async fn remove_shard(&self, id: &ShardId) -> Result<String> {
        let remove = |record: &mut KeyspaceRecord| match record.shards.remove(&id.shard) {
            Some(serving) if serving.is_empty() => Ok(()),
            Some(_) => {
                bail!("shard {id} serves traffic; removing it would leave a gap in the keyspace")
            }
            None => bail!("there is no shard {id}"),
        };
        self.directory.topology.edit_keyspace(&id.keyspace, remove).await?;
        self.directory
            .topology
            .edit(&shard_key(&id.keyspace, &id.shard), |record: &mut Option<ShardRecord>| {
                Ok(record.take())
            })
            .await?;
        Ok(format!("removed shard {id} and its tablets from the topology; their data is untouched"))
    }

    async fn connect(&self, alias: &TabletAlias, address: &Address) -> Result<Tablet> {
        Tablet::connect(&self.directory.monitor.backend, address)
            .await
            .with_context(|| format!("tablet {alias} at {address}"))
    }

    async fn init_shard(
        &self,
        InitShard { shard: id, primary }: InitShard,
        awaited: &mut Awaited,
    ) -> Result<String> {
        let snapshot = self.directory.topology.snapshot();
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
            tablet.kind == TabletType::Replica,
            "{primary} is {}; only a replica can become primary",
            tablet.kind
        );
        if record.primary.is_none() {
            let Observation { executed, replication, .. } =
                self.connect(&primary, &tablet.address).await?.facts().await?.seen;
            ensure!(
                replication.is_none(),
                "{primary} is set up as another server's replica; run STOP REPLICA and RESET REPLICA ALL on it"
            );
            for (alias, other) in record
                .tablets
                .iter()
                .filter(|(alias, tablet)| **alias != primary && tablet.kind != TabletType::Drained)
            {
                let extra = self
                    .connect(alias, &other.address)
                    .await?
                    .facts()
                    .await?
                    .received()
                    .minus(&executed);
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
            self.directory
                .topology
                .edit_shard(&id, |stored| Ok(std::mem::replace(stored, record.clone())))
                .await?;
        }
        awaited.push((id.clone(), None));
        Ok(format!("shard {id} is open with primary {primary}"))
    }

    pub(super) async fn add_tablet(
        &self,
        AddTablet { shard, alias, address, kind }: &AddTablet,
    ) -> Result<()> {
        ensure!(
            *kind != TabletType::Primary,
            "add it as a replica; `shardgate shard init` names a shard's first primary"
        );
        let snapshot = self.directory.topology.snapshot();
        ensure!(
            snapshot.shards.contains_key(shard),
            "there is no shard {shard} with tablets of its own"
        );
        for (id, record) in &snapshot.shards {
            if let Some((known, tablet)) = record
                .tablets
                .iter()
                .find(|(known, tablet)| *known == alias || tablet.address == *address)
            {
                bail!("tablet {known} at {} is in shard {id} already", tablet.address);
            }
        }
        let tablet = TabletRecord { address: address.clone(), kind: *kind };
        self.directory
            .topology
            .edit_shard(shard, |record| Ok(record.tablets.insert(alias.clone(), tablet.clone())))
            .await
            .map(drop)
    }

    async fn add_and_attach(&self, add: &AddTablet, awaited: &mut Awaited) -> Result<String> {
        let AddTablet { shard, alias, address, .. } = add;
        let facts = self.connect(alias, address).await?.facts().await?;
        let snapshot = self.directory.monitor.sync();
        let tablets = snapshot
            .shards
            .keys()
            .filter_map(|id| self.directory.monitor.shard(id))
            .flat_map(|shard| shard.tablets());
        if let Some(twin) = tablets
            .into_iter()
            .find(|tablet| tablet.seen.as_ref().is_some_and(|seen| seen.uuid == facts.seen.uuid))
        {
            bail!(
                "{address} is the server of tablet {}, or a copy of it with the same auto.cnf",
                twin.pool.alias
            );
        }
        let primary = snapshot
            .shards
            .get(shard)
            .and_then(|record| record.tablets.get_key_value(record.primary.as_ref()?));
        if let Some((name, primary)) = primary {
            let extra = facts
                .received()
                .minus(&self.connect(name, &primary.address).await?.facts().await?.seen.executed);
            ensure!(
                extra.is_empty(),
                "{address} has transactions that the primary lacks ({extra}); give it a copy of the primary's data"
            );
        }
        self.add_tablet(add).await?;
        if primary.is_some() {
            awaited.push((shard.clone(), Some(alias.clone())));
        }
        Ok(format!("added tablet {alias} to shard {shard}"))
    }

    /// Ends a replica's acknowledgements, and waits until one that stays has every write that it
    /// may have acknowledged. A failover would not look for them on it any more.
    async fn relieve(
        &self,
        alias: &TabletAlias,
        before: &ShardRecord,
        after: &ShardRecord,
        durability: Durability,
    ) -> Result<()> {
        let open = |alias: &TabletAlias| {
            let (alias, address) =
                (alias.clone(), before.tablets.get(alias).map(|tablet| tablet.address.clone()));
            async move { self.connect(&alias, &address.context("no such tablet")?).await }
        };
        let primary = open(before.primary.as_ref().context("the shard has no primary")?).await;
        let mut primary = primary.with_context(|| {
            format!("{alias} may hold the only copy of a write while the primary is down")
        })?;
        let mut writes = GtidSet::default();
        if let Ok(mut leaving) = open(alias).await {
            leaving.apply(&Step::Acknowledge(false), &self.directory.monitor.backend).await?;
            writes = leaving
                .facts()
                .await?
                .seen
                .replication
                .map(|threads| threads.retrieved)
                .unwrap_or_default();
        }
        let writes = writes.union(&primary.facts().await?.seen.executed);
        for other in after.tablets.keys().filter(|other| after.acknowledges(other, durability)) {
            if async { open(other).await?.wait_for(&writes, Duration::from_secs(3)).await }
                .await
                .is_ok()
            {
                return Ok(());
            }
        }
        bail!(
            "no other acknowledging replica has caught up, so {alias} may hold the only second copy of a write"
        )
    }

    /// Changes a tablet's type, or with `None` removes it.
    async fn retype(
        &self,
        alias: &TabletAlias,
        kind: Option<TabletType>,
        awaited: &mut Awaited,
    ) -> Result<String> {
        ensure!(kind != Some(TabletType::Primary), "change-type does not make a primary");
        let snapshot = self.directory.monitor.sync();
        let (id, before) =
            snapshot.shard_of(alias).with_context(|| format!("there is no tablet {alias}"))?;
        ensure!(
            before.type_of(alias) != TabletType::Primary,
            "{alias} is the primary of shard {id}"
        );
        let durability = snapshot
            .keyspaces
            .get(&id.keyspace)
            .map(|keyspace| keyspace.durability)
            .unwrap_or_default();
        let was_acking = before.primary.is_some()
            && before.acknowledges(alias, durability)
            && kind != Some(TabletType::Replica);
        let change = |record: &mut ShardRecord| {
            ensure!(
                record.epoch == before.epoch,
                "the primary of {id} has just changed; try again"
            );
            let tablet = record
                .tablets
                .remove(alias)
                .with_context(|| format!("there is no tablet {alias}"))?;
            record
                .tablets
                .extend(kind.map(|kind| (alias.clone(), TabletRecord { kind, ..tablet.clone() })));
            ensure!(
                !was_acking || record.can_meet(durability),
                "{alias} is the last replica of {id} that can acknowledge under {durability}"
            );
            Ok(tablet.address)
        };
        let no_reparent = self.lock_shard(id).await;
        let mut after = before.clone();
        change(&mut after)?;
        if was_acking {
            self.relieve(alias, before, &after, durability).await?;
        }
        let address = self.directory.topology.edit_shard(id, change).await?;
        drop(no_reparent);
        let Some(kind) = kind else {
            // Outside the topology nobody would look for a write that only it had acknowledged.
            self.reconcile(id).await;
            let stopped = async {
                self.connect(alias, &address)
                    .await?
                    .apply(&Step::StopReceiving, &self.directory.monitor.backend)
                    .await
            }
            .await;
            let note = if stopped.is_ok() {
                "it no longer receives from the primary"
            } else {
                "it is unreachable: do not let it replicate again"
            };
            return Ok(format!("removed tablet {alias}; {note}"));
        };
        if before.primary.is_some() {
            awaited.push((id.clone(), Some(alias.clone())));
        }
        Ok(format!("tablet {alias} is now {kind}"))
    }
}
