//! Runs a diff. For each table and source it holds the workflow still, takes a snapshot of the source
//! at a known position, lets the workflow come to exactly that position, and takes the targets'.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use futures_util::future::try_join_all;

use super::handle::WorkflowHandle;
use crate::control::Controller;
use crate::control::arguments::Diff;
use crate::control::shard::decide::Step;
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::topology::names::TabletType;
use crate::topology::workflow::Kind;
use crate::vstream::source::Source;
use crate::workflow::diff::{Pinned, Report, TableReport};
use crate::workflow::replicator_set::{Course, Replicator, ReplicatorSet};
use crate::workflow::sidecar::Entry;
use crate::workflow::{SOURCE_TYPES, WorkflowContext};

/// How long a tablet or the workflow gets to reach a position.
const CATCH_UP: Duration = Duration::from_secs(30);
const ATTEMPTS: usize = 6;
/// Keeps the report within what the topology store takes.
const MAX_SAMPLES: usize = 300;

/// Lets the replicator go on when this is dropped.
struct Pause<'a>(&'a Replicator);

impl Pause<'_> {
    /// Returns the position at which the replicator stands, which has at least `goal`.
    async fn until(&self, goal: &GtidSet) -> Result<GtidSet> {
        self.0.limit.send_replace(Some(goal.clone()));
        self.0
            .wait(CATCH_UP, |state| {
                state.held.as_ref().is_some_and(|held| held.contains(goal) && state.has(held))
            })
            .await?;
        Ok(self.0.state.borrow().held.clone().unwrap_or_default())
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.limit.send_replace(None);
    }
}

/// Health alone decides: a shard that serves nothing will do.
async fn connect(
    context: &WorkflowContext,
    shard: &ShardName,
    kinds: &[TabletType],
) -> Result<(ShardName, Source)> {
    let pool = context.picker(shard, kinds).best()?.map_err(Error::msg)?;
    Ok((shard.clone(), Source::connect(&context.engine, &pool).await?))
}

async fn reach(server: &mut Source, position: &GtidSet) -> Result<()> {
    let has_it = server.executed_after(position, CATCH_UP).await?.contains(position);
    ensure!(has_it, "{} lags: it has not caught up within {CATCH_UP:?}", server.pool.alias);
    Ok(())
}

impl Controller {
    /// Returns the report as JSON.
    pub async fn vdiff(self: &Arc<Self>, Diff { workflow, tablet_types }: Diff) -> Result<String> {
        let kinds = if tablet_types.is_empty() { SOURCE_TYPES.into() } else { tablet_types };
        Ok(serde_json::to_string(&self.diff(self.named(&workflow)?, kinds).await?)?)
    }

    pub(super) async fn diff(
        self: &Arc<Self>,
        named: WorkflowHandle,
        kinds: Vec<TabletType>,
    ) -> Result<Report> {
        let (flow, controller) = (named.flow().await?, self.clone());
        let ended = "traffic was switched, or the workflow ended, during the diff";
        let work = async move {
            tokio::select! {
                report = controller.compare(&named, &flow, &kinds) => report,
                () = named.outlive(&flow) => bail!(ended),
            }
        };
        self.away_from_control(work).await
    }

    async fn compare(
        &self,
        named: &WorkflowHandle,
        flow: &ReplicatorSet,
        kinds: &[TabletType],
    ) -> Result<Report> {
        let (course, mut sides, mut refusals) = (&*flow.course, Vec::new(), Vec::new());
        // A diff stops a replica's applier, which is not the gate's to do where it only watches.
        let kinds_in = |context: &WorkflowContext| match self.is_watch_only(&context.keyspace) {
            true => &[TabletType::Primary],
            false => kinds,
        };
        for (context, side) in [(&course.from, named.live()), (&course.to, named.live().other())] {
            for shard in named.workflow.shards_of(side) {
                refusals.extend(context.picker(shard, kinds_in(context)).best()?.err());
            }
        }
        ensure!(refusals.is_empty(), "{}", refusals.join("\n"));
        flow.catch_up(CATCH_UP).await?;
        for replicator in &flow.replicators {
            let source = connect(&course.from, &replicator.source, kinds_in(&course.from)).await?;
            let mut pinned = Pinned { source, targets: Vec::new() };
            for (target, _) in &replicator.targets {
                pinned.targets.push(connect(&course.to, target, kinds_in(&course.to)).await?);
            }
            sides.push((replicator, pinned));
        }
        let (_, first) = sides.first_mut().context("the workflow copies nothing")?;
        let (mut report, mut room, context) = (Report::default(), MAX_SAMPLES, &course.from);
        let tables = match course.tables() {
            Some(work) => Vec::from_iter(work.names.iter().cloned()),
            None => first.source.1.tables(&context.keyspace).await?,
        };
        for table in &tables {
            let mut comparing = Vec::new();
            for (index, (replicator, pinned)) in sides.iter_mut().enumerate() {
                comparing.push(async move {
                    self.pin(named, flow, replicator, pinned, table).await?;
                    pinned.compare(course, table, index == 0).await
                });
            }
            let mut total = TableReport { table: table.clone(), ..TableReport::default() };
            let parts =
                try_join_all(comparing).await.with_context(|| format!("table `{table}`"))?;
            parts.into_iter().for_each(|part| total.absorb(part));
            let is_migration = named.workflow.kind() == Kind::Migration;
            if !is_migration
                && self.directory.model(&context.keyspace)?.enforced.lookup.contains(table)
            {
                let counts = self.check_entries(&context.keyspace, table, u64::MAX).await?;
                total.missing_entries =
                    counts.iter().filter(|(index, ..)| !index.is_unique).map(|own| own.2).sum();
            }
            if named.is_reverse != named.is_switched() {
                total.reverse();
            }
            total.samples.truncate(room);
            room -= total.samples.len();
            report.tables.push(total);
        }
        Ok(report)
    }

    async fn pin(
        &self,
        named: &WorkflowHandle,
        flow: &ReplicatorSet,
        replicator: &Replicator,
        pinned: &mut Pinned,
        table: &str,
    ) -> Result<()> {
        let Course { from: context, to, name, .. } = &*flow.course;
        let entry = Entry::new(to, name, &replicator.source);
        'attempts: for attempt in 0..ATTEMPTS {
            let _turn = named.runner.turn.lock().await;
            let is_current = self.named(&named.asked())?.workflow.flow() == *name;
            ensure!(is_current, "traffic was switched during the diff; run it again");
            let (pause, source) = (Pause(replicator), &mut pinned.source.1);
            reach(source, &pause.until(&GtidSet::default()).await?).await?;
            let Some(position) =
                self.freeze(context, &replicator.source, source, table, attempt).await?
            else {
                continue;
            };
            pause.until(&position).await?;
            for (shard, target) in &mut pinned.targets {
                reach(target, &to.primary(shard).await?.visible().await?).await?;
                target.snapshot().await?;
                if entry.read(target).await?.position.gtids != position {
                    continue 'attempts;
                }
            }
            return Ok(());
        }
        bail!(
            "shard {} and its targets could not be brought to one position in {ATTEMPTS} tries; end the long transactions that have written the table",
            replicator.source
        )
    }

    /// Takes the source's snapshot while nothing can commit. `None` if the table is too busy now.
    async fn freeze(
        &self,
        context: &WorkflowContext,
        shard: &ShardName,
        source: &mut Source,
        table: &str,
        attempt: usize,
    ) -> Result<Option<GtidSet>> {
        source.query("COMMIT").await?;
        let (id, alias) =
            (self.term.snapshot().owner(&context.keyspace, shard), source.pool.alias.clone());
        let reconciler = &mut self.lock_shard(&id).await.reconciler;
        let snapshot_now = self.term.snapshot();
        if snapshot_now
            .shards
            .get(&id)
            .is_some_and(|record| record.type_of(&alias) != TabletType::Primary)
        {
            reconciler.apply(&alias, Step::StopApplying).await?;
            let position = source.snapshot().await;
            reconciler.apply(&alias, Step::Start).await?;
            return position.map(Some);
        }
        source.exact_snapshot(&context.engine, (&context.keyspace, &[table]), attempt).await
    }
}
