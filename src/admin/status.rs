//! The cluster's state as `shardgate status --json` prints it. Fields may be added, never renamed.

use std::collections::BTreeSet;
use std::time::Duration;

use metrics::gauge;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};

use super::problems::{self, Problem};
use crate::clock;
use crate::control::Recovery;
use crate::control::shard::unacknowledged;
use crate::gtid::GtidSet;
use crate::health::shard::TabletHealth;
use crate::topology::live::{CONTROLLER, GATES, Holder, InDoubt, Notes, Presence, notes_key};
use crate::topology::migration;
use crate::topology::names::{Address, Durability, Epoch, TabletAlias, TabletType};
use crate::topology::query_rule::QueryRule;
use crate::topology::records::TabletRecord;
use crate::vstream::{Engine, StreamStatus};
use crate::workflow::progress::{self, State, WorkflowStatus};

/// How long the status says where a rebuilt tablet's transactions are.
const SAVED_NOTICE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub tablets: Vec<Tablet>,
    pub shards: Vec<Shard>,
    /// Those of the gate that answers.
    pub streams: Vec<StreamStatus>,
    pub workflows: Vec<WorkflowStatus>,
    pub gates: Vec<Gate>,
    /// False while this gate serves from the last topology that it saw, or cannot write to it.
    pub store_reachable: bool,
    #[serde(default)]
    pub problems: Vec<Problem>,
    /// The prepared branches that the resolver could not end.
    #[serde(default)]
    pub transactions: Vec<InDoubt>,
    /// Those that are pending, or have ended within a day.
    #[serde(default)]
    pub migrations: Vec<Migration>,
    /// The query rules that are in force.
    #[serde(default)]
    pub rules: Vec<QueryRule>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Migration {
    pub uuid: String,
    pub keyspace: String,
    pub table: String,
    pub state: migration::State,
    pub is_ready: bool,
    /// Only `SHOW VITESS_MIGRATIONS` says why one has failed, since that may show values of rows.
    pub message: String,
}

impl Migration {
    fn of(own: migration::Migration) -> Option<Self> {
        let is_recent = own.ended_at.is_none_or(|ended| clock::epoch_seconds() < ended + 86_400);
        let message = match own.state {
            migration::State::Queued if own.strategy.postpones_launch => "waits for LAUNCH",
            migration::State::Running if own.is_throttled => "waits for UNTHROTTLE",
            migration::State::Running if own.is_ready && own.strategy.postpones_completion => {
                "waits for COMPLETE"
            }
            _ if own.message.is_empty() => "",
            _ => "see SHOW VITESS_MIGRATIONS",
        };
        let migration::Migration { uuid, keyspace, table, state, is_ready, job, .. } = own;
        (is_recent && job != migration::Job::Direct).then(|| Self {
            uuid,
            keyspace,
            table,
            state,
            is_ready,
            message: message.into(),
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Gate {
    pub name: String,
    pub controller: bool,
    /// Whether it is the one that gave this status.
    pub answering: bool,
    /// One that some gate lacks is off for all.
    #[serde(default)]
    pub features: BTreeSet<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tablet {
    pub alias: TabletAlias,
    pub keyspace: String,
    pub shard: String,
    pub cell: String,
    #[serde(rename = "type")]
    pub kind: TabletType,
    pub address: Address,
    pub healthy: bool,
    pub lag_seconds: Option<f64>,
    pub reason: Option<String>,
    pub connections_in_use: usize,
    pub connections_idle: usize,
    #[serde(default)]
    pub saved_transactions: Option<Saved>,
}

/// What only a former primary had, and where it was put before the tablet was rebuilt.
#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    pub gtids: GtidSet,
    pub table: String,
}

fn saved(record: &TabletRecord) -> Option<Saved> {
    let saved = record.saved.as_ref()?;
    let age = clock::since_epoch().saturating_sub(Duration::from_secs(saved.saved_at));
    (age < SAVED_NOTICE)
        .then(|| Saved { gtids: saved.gtids.clone(), table: unacknowledged::TABLE.into() })
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Shard {
    pub keyspace: String,
    pub shard: String,
    pub primary: Option<TabletAlias>,
    pub epoch: Epoch,
    pub durability: Durability,
    pub serving: Vec<TabletType>,
    pub buffer: Buffer,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Buffer {
    pub state: String,
    pub cause: Option<String>,
    pub waiting: usize,
}

/// What probes have found, what the controller says, and why a former primary was replaced.
fn reason(
    tablet: &TabletHealth,
    record: Option<&TabletRecord>,
    note: Option<&String>,
) -> Option<String> {
    let is_primary = tablet.tablet_type == TabletType::Primary;
    let note = note.filter(|_| tablet.seen.is_some() || is_primary).cloned();
    // Of a tablet that is merely not ready, the note says more.
    let is_plain =
        tablet.seen.is_some() && tablet.out_of_service.is_none() && tablet.impairment().is_none();
    let trouble =
        tablet.trouble().filter(|_| !(is_plain && note.is_some()) || tablet.cannot_store());
    let fault = record.and_then(|record| record.former_primary.as_ref()?.fault.as_ref());
    let replaced = fault.map(|fault| format!("it was replaced as the primary since {fault}"));
    let mut parts = Vec::from_iter([trouble, note, replaced].into_iter().flatten());
    parts.dedup();
    (!parts.is_empty()).then(|| parts.join("; "))
}

impl Status {
    pub fn gather(engine: &Engine, recovery: Recovery) -> Self {
        let directory = &engine.directory;
        let (snapshot, mut status) =
            (directory.monitor.sync(), Self { streams: engine.status(), ..Self::default() });
        let topology = &directory.topology;
        let controller = topology.peek::<Holder>(CONTROLLER).map(|holder| holder.gate);
        status.workflows = progress::gather(topology);
        status.rules = topology.query_rules();
        status.rules.retain(|rule| rule.is_in_force(clock::epoch_seconds()));
        status.migrations = snapshot
            .keyspaces
            .keys()
            .flat_map(|name| topology.migrations(name))
            .filter_map(Migration::of)
            .collect();
        status.store_reachable = topology.is_working();
        status.problems = problems::gather(directory, &snapshot, recovery);
        status.transactions = snapshot.shards.keys().flat_map(|id| topology.in_doubt(id)).collect();
        status.gates.extend(topology.peek_all::<Presence>(GATES).into_iter().map(
            |(name, presence)| Gate {
                features: presence.capabilities.features,
                controller: controller.as_ref() == Some(&name),
                answering: name == topology.gate(),
                name,
            },
        ));
        for (keyspace, record) in &snapshot.keyspaces {
            for name in record.shards.keys() {
                let id = snapshot.owner(keyspace, name);
                let (Some(shard), Some(owner)) =
                    (snapshot.shards.get(&id), snapshot.keyspaces.get(&id.keyspace))
                else {
                    continue;
                };
                let Some((state, cause, waiting)) =
                    directory.monitor.shard(&id).map(|shard| shard.buffer.status())
                else {
                    continue;
                };
                status.shards.push(Shard {
                    keyspace: keyspace.clone(),
                    shard: name.to_string(),
                    primary: shard.primary.clone(),
                    epoch: shard.epoch,
                    durability: owner.durability,
                    serving: record.serves_anywhere(name).into_iter().collect(),
                    buffer: Buffer {
                        state: state.label().into(),
                        cause: cause.map(|cause| cause.label().into()),
                        waiting,
                    },
                });
                let tablets = directory
                    .monitor
                    .shard(&id)
                    .filter(|_| record.tablets_of.is_none())
                    .map(|shard| shard.tablets());
                let Notes(notes) = topology.peek(&notes_key(&id)).unwrap_or_default();
                status.tablets.extend(tablets.into_iter().flatten().map(|tablet| Tablet {
                    alias: tablet.pool.alias.clone(),
                    keyspace: keyspace.clone(),
                    shard: name.to_string(),
                    cell: tablet.pool.alias.cell.clone(),
                    kind: tablet.tablet_type,
                    address: tablet.pool.address.clone(),
                    healthy: tablet.is_healthy(),
                    lag_seconds: tablet.lag.map(|lag| lag.as_millis() as f64 / 1000.0),
                    reason: reason(
                        &tablet,
                        shard.tablets.get(&tablet.alias),
                        notes.get(&tablet.pool.alias),
                    ),
                    connections_in_use: tablet.pool.in_use(),
                    connections_idle: tablet.pool.idle(),
                    saved_transactions: shard.tablets.get(&tablet.alias).and_then(saved),
                }));
            }
        }
        status
    }

    /// Its gauges in Prometheus's format. They are made anew each time, so a series ends with its subject.
    pub fn gauges(&self) -> String {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || self.set_gauges());
        recorder.handle().render()
    }

    fn set_gauges(&self) {
        gauge!("shardgate_store_reachable").set(u8::from(self.store_reachable));
        for Problem { kind, cause, keyspace, shard, .. } in &self.problems {
            let labels = [
                ("kind", kind.clone()),
                ("cause", cause.clone()),
                ("keyspace", keyspace.clone().unwrap_or_default()),
                ("shard", shard.clone().unwrap_or_default()),
            ];
            gauge!("shardgate_problem", &labels).set(1);
        }
        gauge!("shardgate_branches_in_doubt").set(self.transactions.len() as f64);
        let shard_streams = self.streams.iter().flat_map(|stream| stream.shards.values());
        gauge!("shardgate_streams").set(self.streams.len() as f64);
        gauge!("shardgate_stream_shards_waiting")
            .set(shard_streams.filter(|shard_stream| shard_stream.reason.is_some()).count() as f64);
        let stopped = self.workflows.iter().filter(|workflow| workflow.state == State::Stopped);
        let lags = self
            .workflows
            .iter()
            .flat_map(|workflow| &workflow.shards)
            .filter_map(|shard| shard.lag_seconds);
        gauge!("shardgate_workflows_stopped").set(stopped.count() as f64);
        gauge!("shardgate_workflow_lag_seconds").set(lags.fold(0.0, f64::max));
        for tablet in &self.tablets {
            let labels = [
                ("keyspace", tablet.keyspace.clone()),
                ("shard", tablet.shard.clone()),
                ("tablet", tablet.alias.to_string()),
            ];
            gauge!("shardgate_tablet_healthy", &labels).set(u8::from(tablet.healthy));
            gauge!("shardgate_tablet_lag_seconds", &labels)
                .set(tablet.lag_seconds.unwrap_or(f64::NAN));
            gauge!("shardgate_pool_connections_in_use", &labels)
                .set(tablet.connections_in_use as f64);
            gauge!("shardgate_pool_connections_idle", &labels).set(tablet.connections_idle as f64);
        }
    }
}
