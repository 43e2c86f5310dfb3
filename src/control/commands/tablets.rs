//! The commands that add, change and remove tablets.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::Awaited;
use crate::control::Controller;
use crate::control::arguments::AddTablet;
use crate::control::shard::decide::{Facts, Goal, Step, errant};
use crate::control::shard::live::LiveShard;
use crate::control::shard::reconciler::{Server, ShardEnv, ShardReconciler};
use crate::control::shard::server;
use crate::gtid::GtidSet;
use crate::topology::Topology;
use crate::topology::names::{Address, TabletAlias, TabletType};
use crate::topology::records::{OutOfService, ShardRecord, TabletRecord};

/// How long another replica gets to apply what a leaving one has acknowledged.
const RELIEF: Duration = Duration::from_secs(3);

pub async fn add_tablet(
    topology: &Topology,
    AddTablet { shard, alias, address, kind }: &AddTablet,
    out_of_service: Option<OutOfService>,
) -> Result<()> {
    ensure!(
        *kind != TabletType::Primary,
        "add it as a replica; `shardgate shard init` names a shard's first primary"
    );
    let snapshot = topology.snapshot();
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
    let tablet = TabletRecord { out_of_service, ..TabletRecord::new(address.clone(), *kind) };
    topology
        .edit_shard(shard, |record| Ok(record.tablets.insert(alias.clone(), tablet.clone())))
        .await
        .map(drop)
}

/// Makes a change after which a tablet no longer acknowledges. A failover will not look for writes
/// on it any more, so one that stays must have them first.
pub async fn retire(
    reconciler: &mut ShardReconciler<LiveShard>,
    alias: &TabletAlias,
    change: impl Fn(&mut ShardRecord) + Sync,
) -> Result<()> {
    let (goal, id) = (reconciler.env.goal()?, reconciler.env.id.clone());
    let Goal { record, durability, .. } = &goal;
    ensure!(record.tablets.contains_key(alias), "there is no tablet {alias}");
    ensure!(record.type_of(alias) != TabletType::Primary, "{alias} is the primary of shard {id}");
    let mut after = record.clone();
    change(&mut after);
    let leaves = record.acknowledges(alias, *durability) && !after.acknowledges(alias, *durability);
    let Some(primary) = record.primary.as_ref().filter(|_| leaves) else {
        return reconciler.env.edit(&change).await;
    };
    ensure!(
        after.can_meet(*durability),
        "{alias} is the last replica of {id} that can acknowledge under {durability}"
    );
    let survey = reconciler.survey(&goal, &reconciler.answering(&goal)).await;
    ensure!(
        survey.contains_key(primary),
        "{alias} may hold the only copy of a write while the primary is down"
    );
    let mut writes = GtidSet::default();
    if survey.contains_key(alias) {
        reconciler.apply(alias, Step::Acknowledge(false)).await?;
        writes = reconciler.facts(alias).await?.received();
    }
    // Only the primary's own count: the tablet may be leaving because it has others.
    let seen = reconciler.facts(primary).await?.seen;
    let writes = writes.of_server(&seen.uuid).union(&seen.executed);
    for other in survey.keys() {
        if after.acknowledges(other, *durability)
            && reconciler.wait_for(other, &writes, RELIEF).await.is_ok()
        {
            return reconciler.env.edit(&change).await;
        }
    }
    bail!(
        "no other acknowledging replica has caught up, so {alias} may hold the only second copy of a write"
    )
}

impl Controller {
    pub async fn inspect(&self, alias: &TabletAlias, address: &Address) -> Result<Facts> {
        let read = async {
            server::facts(&mut server::inspect(&self.directory.monitor.backend, address).await?)
                .await
        };
        read.await.with_context(|| format!("tablet {alias} at {address}"))
    }

    pub async fn add_and_attach(&self, add: &AddTablet, awaited: &mut Awaited) -> Result<String> {
        let AddTablet { shard, alias, address, kind } = add;
        let facts = self.inspect(alias, address).await?;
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
        let (mut out_of_service, mut how) = (None, String::new());
        if let Some((name, primary)) = primary {
            let extra = errant(&facts, &self.inspect(name, &primary.address).await?);
            if *kind != TabletType::Drained
                && !self.is_watch_only(&shard.keyspace)
                && self.is_empty(address).await?
            {
                match self.check_clone(shard, alias, address).await {
                    Ok(()) => {
                        (out_of_service, how) = (
                            Some(OutOfService::Cloning),
                            ", with a copy of the shard's data".into(),
                        )
                    }
                    Err(error) => {
                        self.check_binlogs(&primary.address, &facts)
                            .await
                            .with_context(|| format!("{error:#}"))?;
                        how = "; it replays the primary's binary logs".into();
                    }
                }
            }
            ensure!(
                extra.is_empty() || out_of_service.is_some(),
                "{address} has transactions that the primary lacks ({extra}); to discard its data, add it with \
                 `--type drained`, run `shardgate tablet rebuild`, and change its type"
            );
            awaited.push((shard.clone(), Some(alias.clone())));
        }
        add_tablet(&self.term, add, out_of_service).await.inspect_err(|_| awaited.clear())?;
        Ok(format!("added tablet {alias} to shard {shard}{how}"))
    }

    /// Changes a tablet's type, or with `None` removes it.
    pub async fn retype(
        &self,
        alias: &TabletAlias,
        kind: Option<TabletType>,
        awaited: &mut Awaited,
    ) -> Result<String> {
        ensure!(kind != Some(TabletType::Primary), "change-type does not make a primary");
        let snapshot = self.directory.monitor.sync();
        let (id, before) =
            snapshot.shard_of(alias).with_context(|| format!("there is no tablet {alias}"))?;
        let change = |record: &mut ShardRecord| match kind {
            Some(kind) => record
                .tablets
                .get_mut(alias)
                .into_iter()
                .for_each(|tablet| tablet.tablet_type = kind),
            None => drop(record.tablets.remove(alias)),
        };
        let reconciler = &mut self.lock_shard(id).await.reconciler;
        retire(reconciler, alias, change).await?;
        if let Some(kind) = kind {
            if before.primary.is_some() && before.out_of_service(alias).is_none() {
                awaited.push((id.clone(), Some(alias.clone())));
            }
            return Ok(format!("tablet {alias} is now {kind}"));
        }
        if self.is_watch_only(&id.keyspace) {
            return Ok(format!("removed tablet {alias}"));
        }
        // Outside the topology nobody would look for a write that only it had acknowledged.
        let address = &before.tablets.get(alias).context("the tablet is gone")?.address;
        let stop =
            async { reconciler.env.connect(address).await?.apply(&Step::StopReceiving).await };
        Ok(match tokio::time::timeout(RELIEF, stop).await {
            Ok(Ok(())) => format!("removed tablet {alias}; it no longer receives from the primary"),
            _ => {
                format!("removed tablet {alias}; it is unreachable: do not let it replicate again")
            }
        })
    }
}
