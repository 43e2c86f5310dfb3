//! Carries out operators' commands: checks, then one write of a record, then a wait for the servers.

mod cascades;
mod clones;
pub mod keys;
pub mod keyspaces;
mod query_rules;
mod reparents;
pub mod tablets;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio_util::task::AbortOnDropHandle;

use crate::clock;
use crate::control::arguments::{ChangeType, Command, NamedShard, NamedTablet, PauseRecovery};
use crate::control::{Controller, declare};
use crate::topology::ShardId;
use crate::topology::names::TabletAlias;

/// How long a command waits for the servers to follow its record.
const SETTLE: Duration = Duration::from_secs(30);
/// The lock of those who check several records before they write one.
pub const LAYOUT: &str = "layout";

/// The shards, or single tablets of them, whose servers a command waits for.
pub type Awaited = Vec<(ShardId, Option<TabletAlias>)>;

impl Controller {
    /// Returns what to tell the operator.
    pub async fn execute(self: &Arc<Self>, command: Command) -> Result<String> {
        self.term.sync().await?;
        // A reparent, or a pause of recovery, does not wait for the layout lock, and a diff may take days.
        let alone = matches!(
            command,
            Command::ReparentPlanned(_)
                | Command::ReparentEmergency(_)
                | Command::RecoveryPause(_)
                | Command::RecoveryResume(_)
                | Command::Vdiff(_)
                | Command::Doctor(_)
                | Command::KeysStatus(_)
                | Command::KeysProgress(_)
                | Command::KeysEnforce(_)
                | Command::RuleAdd(_)
                | Command::RuleRemove(_)
        );
        let one_at_a_time = if alone { None } else { Some(self.term.lock(LAYOUT).await?) };
        // Only a command that changes the layout can remove what must be remembered.
        if !alone {
            declare::remember(&self.term).await?;
        }
        let awaited = &mut Awaited::new();
        let outcome = match command {
            Command::KeyspaceCreate(create) => self.create_and_open(&create, awaited).await,
            Command::KeyspaceSetDurability(set) => self.set_durability(set, awaited).await,
            Command::KeyspaceSetNewTables(set) => self.set_new_tables(set).await,
            Command::KeyspaceSetCascades(set) => self.set_cascades(set).await,
            Command::KeysStatus(named) => self.keys_status(&named).await,
            Command::KeysProgress(named) => Ok(serde_json::to_string(&self.key_passes(&named)?)?),
            Command::KeysEnforce(named) => self.enforce_keys(&named).await,
            Command::KeysRelax(named) => self.relax_keys(&named).await,
            Command::ShardAdd(NamedShard { shard }) => keyspaces::add_shard(&self.term, &shard)
                .await
                .map(|()| format!("added shard {shard}; it serves no traffic")),
            Command::ShardInit(init) => self.init_shard(init, awaited).await,
            Command::ShardRemove(NamedShard { shard }) => {
                if !self.term.snapshot().serving_xa().any(|serving| *serving == shard) {
                    self.check_decides_nothing(&shard).await?;
                }
                keyspaces::remove_shard(&self.term, &shard).await
            }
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
            Command::TabletRebuild(NamedTablet { alias }) => {
                self.order_rebuild(&alias, awaited).await
            }
            Command::ReshardCreate(create) => self.create_reshard(create).await,
            Command::MoveTablesCreate(create) => self.create_move(create).await,
            Command::MoveTablesDropRoutes(routes) => self.drop_routes(routes).await,
            Command::RekeyCreate(create) => self.create_rekey(create).await,
            Command::ReshardSwitchTraffic(switch) => self.switch_traffic(switch, true).await,
            Command::ReshardReverseTraffic(switch) => self.switch_traffic(switch, false).await,
            Command::ReshardComplete(complete) => self.complete_workflow(complete).await,
            Command::ReshardCancel(cancel) => self.cancel_workflow(cancel).await,
            Command::RuleAdd(rule) => self.add_rule(rule).await,
            Command::RuleRemove(rule) => self.remove_rule(rule).await,
            Command::Doctor(doctor) => self.doctor(doctor).await,
            Command::Vdiff(diff) => self.vdiff(diff).await,
        };
        self.directory.rebuild();
        drop(one_at_a_time);
        for (id, only) in awaited.iter() {
            if let Some(alias) = only {
                self.wait_for_copy(id, alias).await?;
            }
            self.settle(id, only.as_ref(), SETTLE)
                .await
                .context("the change is recorded and the gate keeps working on it")?;
        }
        outcome
    }

    /// Runs long work away from probes and control. It ends if this future is dropped, but not if an
    /// operator hangs up.
    pub async fn away_from_control<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        AbortOnDropHandle::new(self.engine.runtime.spawn(work)).await?
    }

    async fn pause(&self, id: &ShardId, length: Option<Duration>) -> Result<String> {
        ensure!(
            length.is_none_or(|length| length.as_secs() <= 366 * 86_400),
            "a pause lasts a year at most"
        );
        let now = clock::since_epoch();
        let until = length.map(|length| (now + length).as_secs());
        self.term
            .edit_shard(id, |record| {
                Ok(std::mem::replace(&mut record.recovery_paused_until, until))
            })
            .await?;
        Ok(length.map_or(format!("recovery of {id} is resumed"), |length| {
            format!("recovery of {id} is paused for {}", humantime::format_duration(length))
        }))
    }
}
