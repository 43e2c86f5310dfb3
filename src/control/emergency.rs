//! Replaces a primary that may be dead, frozen or alive. It assumes nothing: every tablet that
//! answers is cut off from new writes, and only then are they compared.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use futures_util::future::join_all;

use super::Controller;
use super::arguments::EmergencyReparent;
use super::commands::wall_clock;
use super::decide::Step;
use super::election::{Ballot, Elected, Watchdog};
use super::tablet::Tablet;
use crate::health::shard::{NOT_PROBED, Shard, TabletHealth};
use crate::topology::ShardId;
use crate::topology::names::{Durability, TabletAlias, TabletType};

const WAIT_FOR_REPLICAS: Duration = Duration::from_secs(15);

/// Whether the gate cannot reach the primary, and no replica that it can reach does either.
fn is_lost(tablets: &[TabletHealth]) -> bool {
    let is_down = |tablet: &TabletHealth| {
        tablet.kind == TabletType::Primary
            && tablet.seen.is_none()
            && tablet.verdict != Err(NOT_PROBED.into())
    };
    let Some(primary) = tablets.iter().find(|tablet| is_down(tablet)) else { return false };
    // Whether each tablet is connected to it. One whose receiver was stopped cannot tell.
    let view = |tablet: &TabletHealth| match &tablet.seen.as_ref()?.replication {
        Some(threads) if threads.source == primary.pool.address => {
            threads.receiving.then_some(threads.connected)
        }
        _ => (tablet.kind != TabletType::Drained).then_some(false),
    };
    tablets.iter().filter_map(view).max() == Some(false)
}

impl Controller {
    pub(super) async fn reparent_in_emergency(
        &self,
        command: &EmergencyReparent,
    ) -> Result<String> {
        let shard = self.live_shard(&command.shard)?;
        self.change_primary(&shard, self.take_over(&shard, command)).await
    }

    async fn take_over(&self, shard: &Shard, command: &EmergencyReparent) -> Result<TabletAlias> {
        let (backend, (record, durability)) =
            (&self.directory.monitor.backend, self.record(&shard.id)?);
        ensure!(record.primary.is_some(), "it has never had a primary; see `shardgate shard init`");
        for alias in command.to.iter().chain(&command.ignore_replicas) {
            ensure!(record.tablets.contains_key(alias), "it has no tablet {alias}");
        }
        let is_stuck = |tablet: &TabletHealth| {
            tablet
                .seen
                .as_ref()
                .and_then(|seen| seen.replication.as_ref())
                .is_some_and(|threads| !threads.applying)
        };
        let stuck: Vec<TabletAlias> = shard
            .tablets()
            .into_iter()
            .filter(is_stuck)
            .map(|tablet| tablet.pool.alias.clone())
            .collect();
        let ballot = Ballot {
            record: &record,
            durability,
            wanted: command.to.as_ref(),
            ignored: &command.ignore_replicas,
            stuck: &stuck,
        };
        let takes_part = |tablet: &TabletHealth| {
            tablet.seen.is_some()
                && tablet.kind != TabletType::Drained
                && !ballot.ignored.contains(&tablet.pool.alias)
        };
        let mut connecting = Vec::new();
        for pool in shard.tablets().into_iter().filter(takes_part).map(|tablet| tablet.pool) {
            connecting.push(async move {
                Some((pool.alias.clone(), Tablet::connect(backend, &pool.address).await.ok()?))
            });
        }
        let mut tablets: BTreeMap<TabletAlias, Tablet> =
            join_all(connecting).await.into_iter().flatten().collect();
        // What would be refused whatever the tablets hold is refused before anything is touched.
        ballot
            .elect(&tablets.keys().map(|alias| (alias.clone(), Default::default())).collect())
            .map_err(Error::msg)?;

        self.hold_requests(shard).await?;
        shard
            .tablets()
            .iter()
            .filter(|tablet| tablet.kind == TabletType::Primary)
            .for_each(|tablet| tablet.pool.abandon());
        for step in [Step::StopReceiving, Step::Fence] {
            for (alias, tablet) in &mut tablets {
                tablet
                    .apply(&step, backend)
                    .await
                    .with_context(|| format!("cannot {step} on {alias}"))?;
            }
        }
        let mut received = BTreeMap::new();
        for (alias, tablet) in &mut tablets {
            received.insert(alias.clone(), tablet.facts().await?.received());
        }
        let Elected { primary, source } = ballot.elect(&received).map_err(Error::msg)?;
        let (everything, limit) = (
            received.remove(&source).unwrap_or_default(),
            command.wait_replicas_timeout.unwrap_or(WAIT_FOR_REPLICAS),
        );
        let ahead = tablets.get_mut(&source).context("the source is gone")?;
        ahead
            .apply_relay_log(&everything, limit)
            .await
            .with_context(|| format!("{source} has not applied what it received"))?;
        let address = ahead.address.clone();
        let winner = tablets.get_mut(&primary).context("the winner is gone")?;
        if primary != source {
            winner.apply(&Step::Follow(address), backend).await?;
            winner
                .wait_for(&everything, limit)
                .await
                .with_context(|| format!("{primary} does not catch up from {source}"))?;
        }
        winner.detach().await?;
        Ok(primary)
    }

    /// Promotes when the replicas too have lost the primary. Without semi-sync that could lose
    /// writes, so it is left to an operator.
    pub(super) async fn recover(&self, id: &ShardId, watchdog: &mut Watchdog) -> Result<()> {
        let (tablets, (record, durability)) = (self.live_shard(id)?.tablets(), self.record(id)?);
        let allowed = self.repairs(&record) && durability != Durability::None;
        if watchdog.should_promote(Instant::now(), allowed && is_lost(&tablets)) {
            let command = EmergencyReparent {
                shard: id.clone(),
                to: None,
                ignore_replicas: Vec::new(),
                wait_replicas_timeout: None,
            };
            let shard = self.live_shard(id)?;
            let take_over = async {
                // An operator's reparent may have come first.
                ensure!(
                    self.record(id)?.0.epoch == record.epoch,
                    "its primary has changed meanwhile"
                );
                self.take_over(&shard, &command).await
            };
            self.promote_after(&shard, take_over).await?;
            watchdog.handle_promotion(Instant::now());
        }
        Ok(())
    }

    pub(super) fn repairs(&self, record: &crate::topology::records::ShardRecord) -> bool {
        self.repair
            && record.recovery_paused_until.is_none_or(|until| {
                wall_clock() >= std::time::UNIX_EPOCH + Duration::from_secs(until)
            })
    }
}
