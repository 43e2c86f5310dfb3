//! Keeps rows flowing from the shards that take a workflow's writes to the others, one [`Leg`] for
//! each. After any failure a leg starts again from its targets' checkpoints.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::sidecar::{self, Checkpoint};
use super::stop::{Obstacle, Stop};
use super::{WorkflowContext, applying, leg};
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::topology::names::TabletAlias;
use crate::topology::workflow::{Provisions, REVERSE, Workflow};
use crate::vstream::journal::Journal;
use crate::vstream::{LaneStatus, Task};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A leg counts as stopped only after so many tries, since rows may be changing meanwhile.
const PATIENCE: u32 = 5;

#[derive(Debug, Clone)]
pub struct Trouble {
    pub reason: String,
    /// Whether it needs an operator.
    pub stopped: bool,
    /// The targets' sequence numbers. It is over when all have moved on.
    at: Vec<u64>,
}

#[derive(Debug, Default)]
pub struct LegState {
    /// What each target has committed; empty until that is known.
    pub checkpoints: Vec<Checkpoint>,
    /// The position at which it stands still for a diff.
    pub held: Option<GtidSet>,
    /// When the last transaction that it read was first committed.
    pub micros: Option<u64>,
    pub slowed_by: Option<TabletAlias>,
    trouble: Option<Trouble>,
}

impl LegState {
    fn sequences(&self) -> Vec<u64> {
        self.checkpoints.iter().map(|checkpoint| checkpoint.sequence).collect()
    }

    pub fn has(&self, position: &GtidSet) -> bool {
        !self.checkpoints.is_empty() && self.checkpoints.iter().all(|own| own.has(position))
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        self.trouble.as_ref()
    }
}

pub struct Leg {
    pub source: ShardName,
    /// Each with all of its sources.
    pub targets: Vec<(ShardName, Vec<ShardName>)>,
    pub provisions: Provisions,
    pub state: watch::Sender<LegState>,
    /// While this is set, the leg stands still as soon as it has these transactions.
    pub limit: watch::Sender<Option<GtidSet>>,
    pub lane: Arc<Mutex<LaneStatus>>,
}

pub struct Flow {
    pub context: WorkflowContext,
    /// As in [`Workflow::flow`].
    pub name: String,
    pub legs: Vec<Arc<Leg>>,
    _tasks: Vec<Task>,
}

impl Flow {
    /// `is_switched` says that it runs from the workflow's targets to its sources.
    pub fn start(
        context: WorkflowContext,
        name: &str,
        workflow: &Workflow,
        is_switched: bool,
    ) -> Arc<Self> {
        let (from, to) = workflow.sides(!is_switched);
        let journal = workflow.last_switch.as_ref().map(|switch| Journal {
            format: Journal::FORMAT,
            id: switch.number,
            keyspace: context.keyspace.clone(),
            workflow: if is_switched { name.into() } else { format!("{name}{REVERSE}") },
            sources: to.into(),
            targets: switch.positions.clone(),
        });
        let (mut legs, mut tasks) = (Vec::new(), Vec::new());
        for source in from {
            let sources = |target: &ShardName| {
                from.iter().filter(|other| other.overlaps(target)).cloned().collect()
            };
            let targets = to.iter().filter(|target| target.overlaps(source));
            let leg = Arc::new(Leg {
                source: source.clone(),
                targets: targets.map(|target| (target.clone(), sources(target))).collect(),
                provisions: workflow.provisions.clone(),
                state: watch::Sender::default(),
                limit: watch::Sender::new(None),
                lane: Arc::default(),
            });
            tasks.push(context.engine.spawn(leg.clone().keep_running(
                context.clone(),
                workflow.flow(),
                journal.clone(),
            )));
            legs.push(leg);
        }
        Arc::new(Self { context, name: workflow.flow(), legs, _tasks: tasks })
    }

    /// Waits briefly until the targets have all that the sources' primaries have now.
    pub async fn catch_up(&self, limit: Duration) -> Result<()> {
        for leg in &self.legs {
            let position = self.context.primary(&leg.source).await?.visible().await?;
            leg.wait(limit, |state| state.has(&position)).await?;
        }
        Ok(())
    }
}

impl Leg {
    /// Fails with the reason if the condition does not hold in time, or cannot.
    pub async fn wait(&self, limit: Duration, condition: impl Fn(&LegState) -> bool) -> Result<()> {
        let is_copying = |state: &LegState| state.checkpoints.iter().any(|own| own.copying);
        let is_stopped = |state: &LegState| state.trouble().is_some_and(|trouble| trouble.stopped);
        let mut states = self.state.subscribe();
        let settled =
            states.wait_for(|state| condition(state) || is_stopped(state) || is_copying(state));
        if timeout(limit, settled)
            .await
            .is_ok_and(|state| state.is_ok_and(|state| condition(&state)))
        {
            return Ok(());
        }
        let (state, source, waiting) =
            (self.state.borrow(), &self.source, self.lane.lock().reason.clone());
        match state.trouble().map(|trouble| trouble.reason.clone()).or(waiting) {
            Some(reason) => bail!("the workflow is not following shard {source}: {reason}"),
            None if is_copying(&state) => {
                bail!("the copy of shard {source} has not ended; see `shardgate reshard status`")
            }
            None => bail!(
                "the workflow lags: it has not caught up with shard {source} within {limit:.1?}"
            ),
        }
    }

    /// Tells the shards that traffic has left, and gives them their checkpoints.
    async fn leave_journal(
        &self,
        context: &WorkflowContext,
        flow: &str,
        journal: &Journal,
    ) -> Result<()> {
        for (target, _) in &self.targets {
            let sources = journal.targets.iter().filter(|(source, _)| source.overlaps(target));
            let checkpoints: Vec<_> = sources
                .map(|(source, gtids)| (source.clone(), Checkpoint::after(gtids.clone())))
                .collect();
            let mut server = context.fenced_connection(target, &applying(&self.source)).await?;
            sidecar::begin_flow(&mut server, flow, &checkpoints, Some(journal))
                .await
                .with_context(|| format!("cannot write the journal to {}", server.pool.alias))?;
        }
        Ok(())
    }

    async fn keep_running(
        self: Arc<Self>,
        context: WorkflowContext,
        flow: String,
        mut journal: Option<Journal>,
    ) {
        let mut failures = 0;
        let mut last_at = Vec::new();
        let mut last_obstacle = None;
        loop {
            let began = Instant::now();
            let attempt = async {
                if let Some(unwritten) = &journal {
                    self.leave_journal(&context, &flow, unwritten).await?;
                    journal = None;
                }
                leg::run(&context, &flow, &self).await
            };
            // Trouble is over when an attempt lasts; one that is stopped must get further first.
            let recovered = async {
                loop {
                    sleep(LONGEST_PAUSE / 4).await;
                    self.state.send_if_modified(|state| {
                        let now = state.sequences();
                        let has_moved = |trouble: &Trouble| {
                            now.iter().zip(&trouble.at).all(|(now, then)| now > then)
                        };
                        state
                            .trouble
                            .take_if(|trouble| !trouble.stopped || has_moved(trouble))
                            .is_some()
                    });
                }
            };
            let outcome =
                tokio::select! { outcome = attempt => outcome, never = recovered => never };
            let Err(error) = outcome else { return };
            let (at, needs_operator) = (self.state.borrow().sequences(), error.is::<Stop>());
            let reason = format!("{error:#}");
            let obstacle = Some(Obstacle::of(&error));
            // A copy commits some of the binlog before it comes to the same bad row again.
            let is_stuck = at.is_empty()
                || at.iter().zip(&last_at).any(|(now, then)| now <= then)
                || (obstacle == last_obstacle && began.elapsed() < LONGEST_PAUSE * 10);
            failures = if is_stuck { failures + 1 } else { 1 };
            last_at.clone_from(&at);
            last_obstacle = obstacle;
            if failures == 1 {
                // The reason itself may show values from users' rows.
                tracing::warn!(shard = %context.id(&self.source), needs_operator, "a workflow is interrupted; `reshard status` says why");
            }
            let trouble = Trouble { reason, stopped: needs_operator && failures >= PATIENCE, at };
            self.state.send_modify(|state| (state.trouble, state.held) = (Some(trouble), None));
            sleep(LONGEST_PAUSE.min(FIRST_PAUSE * 2_u32.pow(failures.min(10) - 1))).await;
        }
    }
}
