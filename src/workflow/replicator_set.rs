//! Keeps rows flowing from the shards that take a workflow's writes to the others, one [`Replicator`] for
//! each. After any failure a replicator starts again from its targets' checkpoints.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::sidecar::{self, Checkpoint};
use super::stop::{Obstacle, Stop};
use super::{WorkflowContext, replicator, tables};
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::topology::names::TabletAlias;
use crate::topology::table_work::TableWork;
use crate::topology::workflow::{REVERSE, Workflow};
use crate::vstream::journal::Journal;
use crate::vstream::{ShardStreamStatus, Task};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A replicator counts as stopped only after so many tries, since rows may be changing meanwhile.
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
pub struct ReplicatorState {
    /// What each target has committed; empty until that is known.
    pub checkpoints: Vec<Checkpoint>,
    /// The position at which it stands still for a diff.
    pub held: Option<GtidSet>,
    /// How far it has read, while that is past the checkpoints and has brought nothing to write.
    pub read: Option<GtidSet>,
    /// When the last transaction that it read was first committed.
    pub micros: Option<u64>,
    pub slowed_by: Option<TabletAlias>,
    trouble: Option<Trouble>,
}

impl ReplicatorState {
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

pub struct Replicator {
    pub source: ShardName,
    /// Each with all of its sources.
    pub targets: Vec<(ShardName, Vec<ShardName>)>,
    pub course: Arc<Course>,
    pub state: watch::Sender<ReplicatorState>,
    /// While this is set, the replicator stands still as soon as it has these transactions.
    pub limit: watch::Sender<Option<GtidSet>>,
    /// A position that somebody waits to see in the checkpoints.
    pub awaited: watch::Sender<GtidSet>,
    pub shard_stream: Arc<Mutex<ShardStreamStatus>>,
}

/// What all the replicators of a flow have in common.
pub struct Course {
    /// The side that takes the writes, and the other.
    pub from: WorkflowContext,
    pub to: WorkflowContext,
    /// As in [`Workflow::flow`].
    pub name: String,
    /// As it was when the flow began.
    pub workflow: Workflow,
    /// While this is set, the copy stands still.
    pub is_throttled: AtomicBool,
}

impl Course {
    pub fn tables(&self) -> Option<&TableWork> {
        self.workflow.tables.as_ref()
    }
}

pub struct ReplicatorSet {
    pub course: Arc<Course>,
    pub replicators: Vec<Arc<Replicator>>,
    _tasks: Vec<Task>,
}

impl ReplicatorSet {
    /// `is_switched` says that it runs from the workflow's targets to its sources.
    pub fn start(
        context: WorkflowContext,
        name: &str,
        workflow: &Workflow,
        is_switched: bool,
    ) -> Arc<Self> {
        let (from, to) = workflow.sides(!is_switched);
        // A switch of tables writes its own.
        let journal =
            workflow.last_switch.as_ref().filter(|_| workflow.tables.is_none()).map(|switch| {
                let name = if is_switched { name.into() } else { format!("{name}{REVERSE}") };
                let notice = Journal::notice(&context.keyspace, switch.number, &name);
                Journal { sources: to.into(), targets: switch.positions.clone(), ..notice }
            });
        let (live, standby) = match &workflow.tables {
            Some(work) => (
                context.of_keyspace(&work.side(work.live()).keyspace),
                tables::standby(&context, workflow.id, work, work.live().other()),
            ),
            None => (context.clone(), context.clone()),
        };
        let course = Arc::new(Course {
            from: live,
            to: standby,
            name: workflow.flow(),
            workflow: workflow.clone(),
            is_throttled: AtomicBool::default(),
        });
        let (mut replicators, mut tasks) = (Vec::new(), Vec::new());
        for source in from {
            let sources = |target| {
                from.iter().filter(|other| workflow.feeds(other, target)).cloned().collect()
            };
            let targets = to.iter().filter(|target| workflow.feeds(source, target));
            let replicator = Arc::new(Replicator {
                source: source.clone(),
                targets: targets.map(|target| (target.clone(), sources(target))).collect(),
                course: course.clone(),
                state: watch::Sender::default(),
                limit: watch::Sender::new(None),
                awaited: watch::Sender::default(),
                shard_stream: Arc::default(),
            });
            if !replicator.targets.is_empty() {
                tasks.push(context.engine.spawn(replicator.clone().keep_running(journal.clone())));
                replicators.push(replicator);
            }
        }
        Arc::new(Self { course, replicators, _tasks: tasks })
    }

    /// Whether the targets have a copy of every table.
    pub fn has_copied(&self) -> bool {
        self.replicators.iter().all(|replicator| replicator.state.borrow().has(&GtidSet::default()))
    }

    pub fn is_copying(&self) -> bool {
        self.replicators
            .iter()
            .any(|replicator| replicator.state.borrow().checkpoints.iter().any(|own| own.copying))
    }

    /// Why it needs an operator, if it does.
    pub fn stop(&self) -> Option<String> {
        let stopped = |replicator: &Arc<Replicator>| {
            Some(replicator.state.borrow().trouble().filter(|own| own.stopped)?.reason.clone())
        };
        self.replicators.iter().find_map(stopped)
    }

    /// Waits briefly until the targets have all that the sources' primaries have now.
    pub async fn catch_up(&self, limit: Duration) -> Result<()> {
        for replicator in &self.replicators {
            let position = self.course.from.primary(&replicator.source).await?.visible().await?;
            replicator.reach(&position, limit).await?;
        }
        Ok(())
    }
}

impl Replicator {
    /// Waits until every target's checkpoint has these transactions.
    pub async fn reach(&self, position: &GtidSet, limit: Duration) -> Result<()> {
        self.awaited.send_replace(position.clone());
        self.wait(limit, |state| state.has(position)).await
    }

    /// Fails with the reason if the condition does not hold in time, or cannot.
    pub async fn wait(
        &self,
        limit: Duration,
        condition: impl Fn(&ReplicatorState) -> bool,
    ) -> Result<()> {
        let is_copying = |state: &ReplicatorState| state.checkpoints.iter().any(|own| own.copying);
        let is_stopped =
            |state: &ReplicatorState| state.trouble().is_some_and(|trouble| trouble.stopped);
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
            (self.state.borrow(), &self.source, self.shard_stream.lock().reason.clone());
        match state.trouble().map(|trouble| trouble.reason.clone()).or(waiting) {
            Some(reason) => bail!("the workflow is not following shard {source}: {reason}"),
            None if is_copying(&state) => {
                bail!("the copy of shard {source} has not ended; see `shardgate status`")
            }
            None => bail!(
                "the workflow lags: it has not caught up with shard {source} within {limit:.1?}"
            ),
        }
    }

    /// Tells the shards that traffic has left, and gives them their checkpoints.
    async fn leave_journal(&self, journal: &Journal) -> Result<()> {
        let Course { to: context, name: flow, .. } = &*self.course;
        for (target, _) in &self.targets {
            let sources = journal.targets.iter().filter(|(source, _)| source.overlaps(target));
            let checkpoints: Vec<_> = sources
                .map(|(source, gtids)| (source.clone(), Checkpoint::after(gtids.clone())))
                .collect();
            let mut server =
                context.fenced_connection(target, &context.applying(&self.source)).await?;
            sidecar::begin_flow(
                &mut server,
                (context, flow),
                &checkpoints,
                Some((&context.keyspace, journal)),
            )
            .await
            .with_context(|| format!("cannot write the journal to {}", server.pool.alias))?;
        }
        Ok(())
    }

    async fn keep_running(self: Arc<Self>, mut journal: Option<Journal>) {
        let mut failures = 0;
        let mut last_at = Vec::new();
        let mut last_obstacle = None;
        loop {
            let began = Instant::now();
            let attempt = async {
                if let Some(unwritten) = &journal {
                    self.leave_journal(unwritten).await?;
                    journal = None;
                }
                replicator::run(&self).await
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
                tracing::warn!(shard = %self.course.from.id(&self.source), needs_operator, "a workflow is interrupted; `shardgate status` says why");
            }
            let trouble = Trouble { reason, stopped: needs_operator && failures >= PATIENCE, at };
            self.state.send_modify(|state| {
                (state.trouble, state.held, state.read) = (Some(trouble), None, None)
            });
            sleep(LONGEST_PAUSE.min(FIRST_PAUSE * 2_u32.pow(failures.min(10) - 1))).await;
        }
    }
}
