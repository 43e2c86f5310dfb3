//! How far each workflow has come. The controller publishes it, so that any gate can show it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::replicator_set::{Replicator, ReplicatorSet};
use crate::clock;
use crate::routing::range::ShardName;
use crate::topology::Topology;
use crate::topology::names::{TabletAlias, TabletType};
use crate::topology::records::Record;
use crate::topology::workflow::{Kind, REVERSE, Stage};

/// The rate is that of this much time.
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub flow: String,
    /// Why the targets have no schema yet.
    pub failure: Option<String>,
    pub shards: Vec<ShardProgress>,
}

impl Record for Progress {}

/// Of one shard that is being read. Fields may be added, never renamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShardProgress {
    pub shard: ShardName,
    pub state: State,
    pub tablet: Option<TabletAlias>,
    pub table: Option<String>,
    pub rows: u64,
    pub estimated_rows: u64,
    pub rows_per_second: u64,
    pub seconds_left: Option<u64>,
    pub lag_seconds: Option<f64>,
    pub reason: Option<String>,
}

/// A workflow is in the first of these that any of its shards is in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Stopped,
    Waiting,
    Starting,
    Copying,
    Switching,
    Following,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorkflowStatus {
    pub keyspace: String,
    pub workflow: String,
    #[serde(default)]
    pub kind: Kind,
    /// Those that it moves, unless it is a reshard.
    #[serde(default)]
    pub tables: Vec<String>,
    #[serde(default)]
    pub source_keyspace: String,
    /// Its own name, or that of its reverse once writes have moved.
    pub running: String,
    pub state: State,
    pub reason: Option<String>,
    pub sources: Vec<ShardName>,
    pub targets: Vec<ShardName>,
    /// Where each type of traffic goes.
    pub traffic: BTreeMap<TabletType, String>,
    pub shards: Vec<ShardProgress>,
}

pub fn key(keyspace: &str, workflow: &str) -> String {
    format!("live/workflows/{keyspace}/{workflow}")
}

/// Remembers enough of the past for rates.
#[derive(Default)]
pub struct Meter(BTreeMap<ShardName, VecDeque<(Instant, u64)>>);

impl Meter {
    pub fn read(&mut self, flow: &ReplicatorSet) -> Progress {
        let shards = flow
            .replicators
            .iter()
            .map(|replicator| self.read_replicator(flow, replicator))
            .collect();
        Progress { flow: flow.course.name.clone(), failure: None, shards }
    }

    fn read_replicator(&mut self, flow: &ReplicatorSet, replicator: &Replicator) -> ShardProgress {
        let (state, shard_stream, now) =
            (replicator.state.borrow(), replicator.shard_stream.lock().clone(), Instant::now());
        let slowest = state.checkpoints.iter().min_by_key(|own| (!own.copying, own.sequence));
        let (rows, copying) = slowest.map_or((0, false), |own| (own.rows, own.copying));
        let estimated_rows =
            slowest.filter(|_| copying).map_or(rows, |own| own.estimated_rows.max(rows));
        let samples = self.0.entry(replicator.source.clone()).or_default();
        samples.retain(|(then, _)| copying && now - *then < WINDOW);
        samples.push_back((now, rows));
        let rate = |(then, before): &(Instant, u64)| {
            rows.saturating_sub(*before) as f64 / (now - *then).as_secs_f64().max(0.1)
        };
        let rows_per_second = samples.front().map_or(0.0, rate) as u64;
        let age = state
            .micros
            .map(|micros| clock::since_epoch().saturating_sub(Duration::from_micros(micros)));
        let lag = slowest.zip(flow.course.from.shard(&replicator.source).ok()).and_then(
            |(own, shard)| shard.lag_at(state.read.as_ref().unwrap_or(&own.position.gtids), age),
        );
        let slowed = state
            .slowed_by
            .as_ref()
            .filter(|_| copying)
            .map(|alias| format!("slowed down while {alias} lags"));
        let slowed = (copying && flow.course.is_throttled.load(Ordering::Relaxed))
            .then(|| "throttled".into())
            .or(slowed);
        let is_indexing = slowest.is_some_and(|own| own.copying && own.position.to_copy.is_empty());
        let slowed =
            is_indexing.then(|| "the targets are building their indexes".into()).or(slowed);
        ShardProgress {
            shard: replicator.source.clone(),
            state: match state.trouble() {
                Some(trouble) if trouble.stopped => State::Stopped,
                Some(_) => State::Waiting,
                None if shard_stream.reason.is_some() => State::Waiting,
                None if slowest.is_none() => State::Starting,
                None if copying => State::Copying,
                None => State::Following,
            },
            tablet: shard_stream.tablet,
            table: shard_stream.copying.filter(|_| copying),
            rows,
            estimated_rows,
            rows_per_second,
            seconds_left: (estimated_rows - rows).checked_div(rows_per_second),
            lag_seconds: lag.map(|lag| (lag.as_millis() / 100) as f64 / 10.0),
            reason: state
                .trouble()
                .map(|trouble| trouble.reason.clone())
                .or(shard_stream.reason)
                .or(slowed),
        }
    }
}

pub fn gather(topology: &Topology) -> Vec<WorkflowStatus> {
    let (snapshot, mut all) = (topology.snapshot(), Vec::new());
    for (keyspace, record) in &snapshot.keyspaces {
        for (name, workflow) in &record.workflows {
            let published = topology.peek::<Progress>(&key(keyspace, name));
            let Progress { failure, shards, .. } =
                published.filter(|progress| progress.flow == workflow.flow()).unwrap_or_default();
            let place = |kind| {
                let on_targets = record.is_on_targets(workflow, kind);
                let [most, rest] =
                    if on_targets { ["targets", "sources"] } else { ["sources", "targets"] };
                let cells: Vec<&str> = workflow
                    .exceptions
                    .iter()
                    .filter(|(own, _)| *own == kind)
                    .map(|(_, cell)| cell.as_str())
                    .collect();
                (
                    kind,
                    if cells.is_empty() {
                        most.into()
                    } else {
                        format!("{rest} in {}, else {most}", cells.join(", "))
                    },
                )
            };
            all.push(WorkflowStatus {
                keyspace: keyspace.clone(),
                workflow: name.clone(),
                kind: workflow.kind(),
                tables: workflow
                    .tables
                    .iter()
                    .flat_map(|work| work.names.iter().cloned())
                    .collect(),
                source_keyspace: workflow
                    .tables
                    .as_ref()
                    .map_or(keyspace, |work| &work.old.keyspace)
                    .clone(),
                running: format!(
                    "{name}{}",
                    if record.is_switched(workflow) { REVERSE } else { "" }
                ),
                state: match workflow.stage {
                    _ if failure.is_some() => State::Waiting,
                    Stage::Switching | Stage::Opening => State::Switching,
                    _ => shards.iter().map(|shard| shard.state).min().unwrap_or(State::Starting),
                },
                reason: failure.or_else(|| {
                    shards
                        .iter()
                        .min_by_key(|shard| (shard.reason.is_none(), shard.state))?
                        .reason
                        .clone()
                }),
                sources: workflow.sources.clone(),
                targets: workflow.targets.clone(),
                traffic: TabletType::SERVING.map(place).into(),
                shards,
            });
        }
    }
    all
}
