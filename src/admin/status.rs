//! The cluster's state as `shardgate status --json` prints it. Fields may be added, never renamed.

use metrics::gauge;
use serde::{Deserialize, Serialize};

use crate::backend::pool::STALLED;
use crate::health::shard::TabletHealth;
use crate::topology::live::{CONTROLLER, GATES, Holder, Notes, Presence, notes_key};
use crate::topology::names::{Address, Durability, Epoch, TabletAlias, TabletType};
use crate::vstream::{Engine, StreamStatus};
use crate::workflow::progress::{self, State, WorkflowStatus};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub tablets: Vec<Tablet>,
    pub shards: Vec<Shard>,
    /// Those of the gate that answers.
    pub streams: Vec<StreamStatus>,
    pub workflows: Vec<WorkflowStatus>,
    pub gates: Vec<Gate>,
    /// False while this gate serves from the last topology that it saw.
    pub store_reachable: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Gate {
    pub name: String,
    pub controller: bool,
    /// Whether it is the one that gave this status.
    pub answering: bool,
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

/// The controller's note says more than a probe, except about a server that does not answer.
fn reason(tablet: &TabletHealth, note: Option<&String>) -> Option<String> {
    match (&tablet.verdict, note) {
        (Err(failure), Some(note))
            if tablet.seen.is_none() && tablet.kind == TabletType::Primary =>
        {
            Some(format!("{failure}; {note}"))
        }
        (_, Some(note)) if tablet.seen.is_some() && tablet.out_of_service.is_none() => {
            Some(note.clone())
        }
        (Err(failure), _) => Some(failure.to_string()),
        _ => tablet.pool.is_stalled().then(|| STALLED.into()),
    }
}

impl Status {
    pub fn gather(engine: &Engine) -> Self {
        let directory = &engine.directory;
        let (snapshot, mut status) =
            (directory.monitor.sync(), Self { streams: engine.status(), ..Self::default() });
        let topology = &directory.topology;
        let controller = topology.peek::<Holder>(CONTROLLER).map(|holder| holder.gate);
        status.workflows = progress::gather(topology);
        status.store_reachable = topology.is_reachable();
        status.gates.extend(topology.peek_all::<Presence>(GATES).into_keys().map(|name| Gate {
            controller: controller.as_ref() == Some(&name),
            answering: name == topology.gate(),
            name,
        }));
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
                    kind: tablet.kind,
                    address: tablet.pool.address.clone(),
                    healthy: tablet.verdict.is_ok(),
                    lag_seconds: tablet.lag.map(|lag| lag.as_millis() as f64 / 1000.0),
                    reason: reason(&tablet, notes.get(&tablet.pool.alias)),
                    connections_in_use: tablet.pool.in_use(),
                    connections_idle: tablet.pool.idle(),
                }));
            }
        }
        status
    }

    pub fn set_gauges(&self) {
        let lanes = self.streams.iter().flat_map(|stream| stream.shards.values());
        gauge!("shardgate_streams").set(self.streams.len() as f64);
        gauge!("shardgate_stream_shards_waiting")
            .set(lanes.filter(|lane| lane.reason.is_some()).count() as f64);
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
