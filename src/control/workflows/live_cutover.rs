//! The steps of a [`super::cutover`], on the store and on MySQL.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use tokio::time::{Instant, timeout_at};

use super::cutover::{CutoverEnv, cut_over};
use super::handle::WorkflowHandle;
use super::shard_fence::ShardFence;
use super::switch::MAX_LAG;
use super::table_fence::TableFence;
use super::tables::Arrival;
use crate::control::Controller;
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::topology::table_work::Object;
use crate::topology::workflow::{Kind, Stage, Switch};
use crate::vstream::source::Source;
use crate::workflow::programs;
use crate::workflow::replicator_set::ReplicatorSet;
use crate::workflow::sidecar::Entry;
use crate::workflow::traffic::Decision;

/// How long a migration, which can try again, waits for open transactions.
const SHORT_DRAIN: Duration = Duration::from_secs(1);

/// How a switch of writes goes about it.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    /// How long requests may be held.
    pub limit: Duration,
    /// Whether a switch of tables ends the transactions that are in its way.
    pub is_forced: bool,
}

struct LiveCutover<'a> {
    controller: &'a Controller,
    named: &'a WorkflowHandle,
    flow: &'a ReplicatorSet,
    decision: &'a Decision,
    is_forced: bool,
    hold: u64,
    arrival: Option<Arrival>,
    triggers: &'a [Object],
    /// The primaries that writes move to, and where each stood once it had them all.
    arrivals: Vec<(ShardName, Source)>,
    positions: Vec<(ShardName, GtidSet)>,
    ends: Vec<GtidSet>,
}

#[async_trait]
impl CutoverEnv for LiveCutover<'_> {
    async fn hold(&mut self) -> Result<()> {
        let Self { named, flow, hold, .. } = *self;
        named
            .edit(|record, workflow| {
                match &mut workflow.tables {
                    Some(work) => {
                        ensure!(work.holds <= hold as u32, "another switch has begun");
                        work.holds = hold as u32;
                    }
                    None => record.cutovers.extend(
                        flow.replicators.iter().map(|replicator| (replicator.source.clone(), hold)),
                    ),
                }
                workflow.stage = Stage::Switching;
                Ok(())
            })
            .await
    }

    async fn drain(&mut self, limit: Duration) -> Result<bool> {
        let (term, kind) = (&self.controller.term, self.named.workflow.kind());
        let limit = if kind == Kind::Migration { limit.min(SHORT_DRAIN) } else { limit };
        let is_drained = term.wait_for_gates(self.hold, limit).await;
        if is_drained || self.is_forced || kind == Kind::Reshard {
            return Ok(is_drained);
        }
        // A gate that says nothing is frozen, or cut off. A migration waits until its lease has run out.
        let is_busy = term.presences().iter().any(|gate| gate.busy.contains(&self.hold));
        let way_out = if kind == Kind::Migration {
            "ALTER VITESS_MIGRATION … FORCE_CUTOVER"
        } else {
            "--force"
        };
        ensure!(
            !is_busy,
            "a transaction on its tables was open for over {limit:.0?}; end it, or have {way_out} do so"
        );
        ensure!(kind != Kind::Migration, "a gate does not answer; see `shardgate status`");
        Ok(false)
    }

    async fn catch_up(&mut self, ends: &[GtidSet], deadline: Instant) -> Result<()> {
        let (flow, programs, triggers) = (self.flow, &self.named.programs(), self.triggers);
        let (has_routines, mut ends) = (!programs.provisions.privileged.is_empty(), ends.to_vec());
        if has_routines {
            let leaving = try_join_all(
                flow.replicators.iter().map(|replicator| programs.leave(&replicator.source)),
            );
            ends = timeout_at(deadline, leaving)
                .await
                .ok()
                .context("a routine ran past its time limit")??;
        }
        self.ends.clone_from(&ends);
        let (ends, workflow) = (&ends, &self.named.workflow);
        let sources = workflow.shards_of(self.named.live());
        try_join_all(
            flow.replicators
                .iter()
                .zip(ends)
                .map(|(replicator, end)| replicator.reach(end, deadline - Instant::now())),
        )
        .await?;
        // The flow may have written to a primary that is one no longer, so the present ones are asked.
        let mut asking = Vec::new();
        for (shard, server) in &mut self.arrivals {
            asking.push(async move {
                for (replicator, end) in flow
                    .replicators
                    .iter()
                    .zip(ends)
                    .filter(|(replicator, _)| workflow.feeds(&replicator.source, shard))
                {
                    let checkpoint =
                        Entry::new(&flow.course.to, &flow.course.name, &replicator.source)
                            .read(server)
                            .await?;
                    ensure!(
                        checkpoint.has(end),
                        "{} lacks writes of shard {}",
                        server.pool.alias,
                        replicator.source
                    );
                }
                if has_routines || !triggers.is_empty() {
                    programs.arrive(shard, sources, triggers).await?;
                }
                Ok((shard.clone(), server.visible().await?))
            });
        }
        let positions = timeout_at(deadline, try_join_all(asking)).await;
        self.positions = positions.ok().context("it passed its time limit")??;
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        let Self { named, decision, hold, ref positions, ref ends, ref arrival, .. } = *self;
        named
            .edit(|record, workflow| {
                // A write that is repeated finds its work done.
                if workflow.stage != Stage::Switching {
                    return Ok(());
                }
                decision.apply(record, workflow);
                record.switches += 1;
                let fenced = workflow.tables.as_ref().map(|work| (work.holds, ends.clone()));
                if let Some(work) = &workflow.tables {
                    arrival.iter().for_each(|arrival| arrival.apply(record));
                    workflow.provisions.is_unsettled |= work.kind == Kind::MoveTables;
                    workflow.stage = Stage::Opening;
                } else {
                    record.rebuild_entries(|_| true);
                    record.cutovers.retain(|_, own| *own != hold);
                    record
                        .cutovers
                        .extend(positions.iter().map(|(shard, _)| (shard.clone(), hold + 1)));
                    workflow.stage = Stage::Running;
                }
                let (number, positions) = (record.switches, positions.clone());
                workflow.last_switch =
                    Some(Switch { number, positions, fenced, unknown: Default::default() });
                Ok(())
            })
            .await
    }

    async fn release(&mut self) -> Result<()> {
        self.named.release().await
    }

    fn has_moved(&self) -> Result<bool> {
        Ok(self.controller.named(&self.named.asked())?.is_switched() != self.named.is_switched())
    }
}

impl Controller {
    /// For a caller that has the workflow's turn. Returns how long requests were held.
    pub(super) async fn move_writes(
        &self,
        named: &WorkflowHandle,
        decision: &Decision,
        manner: Manner,
        warnings: &mut String,
    ) -> Result<Duration> {
        let flow = named.flow().await?;
        let moved = async {
            named.stop_programs(manner.limit).await?;
            self.cut_over(named, &flow, decision, manner).await
        };
        let moved = moved.await;
        // The controller goes on trying.
        if let Err(error) = async { self.settle_workflow(&self.named(&named.asked())?).await }.await
        {
            *warnings += &format!("\nwarning: what follows a switch is not yet done: {error:#}");
        }
        moved
    }

    async fn cut_over(
        &self,
        named: &WorkflowHandle,
        flow: &ReplicatorSet,
        decision: &Decision,
        manner: Manner,
    ) -> Result<Duration> {
        let (from, workflow) = (named.live(), &named.workflow);
        let triggers =
            match workflow.shards_of(from).first().filter(|_| workflow.provisions.has_triggers) {
                Some(shard) => programs::read_triggers(&named.context, shard).await?,
                None => Vec::new(),
            };
        let (hold, arrival) = match &workflow.tables {
            Some(work) => (workflow.table_hold() + 1, self.prepare_arrival(named, work).await?),
            None => (rand::random::<u32>().into(), None),
        };
        // All that has come before took its time.
        flow.catch_up(MAX_LAG).await?;
        let [leaving, arriving] = [from, from.other()].map(|side| named.owners(side));
        let mut locked = self.lock_shards([leaving.clone(), arriving].concat()).await;
        for (id, work) in locked.iter_mut().filter(|(id, _)| !self.is_watch_only(&id.keyspace)) {
            let shard = &id.shard;
            ensure!(
                work.reconciler.pass(None).await.primary_open,
                "shard {shard} has no open primary; see `shardgate status`"
            );
            work.reconciler
                .resolver
                .check_none_in_doubt()
                .with_context(|| format!("shard {shard}"))?;
        }
        let mut arrivals = Vec::new();
        for shard in workflow.shards_of(from.other()) {
            arrivals.push((shard.clone(), flow.course.to.primary(shard).await?));
        }
        let env = &mut LiveCutover {
            controller: self,
            named,
            flow,
            decision,
            is_forced: manner.is_forced,
            hold,
            arrival,
            triggers: &triggers,
            arrivals,
            positions: Vec::new(),
            ends: Vec::new(),
        };
        let pause = if let Some(goal) = named.goal() {
            let mut fence = TableFence::new(named, named.table_servers(), goal);
            fence.is_forced = manner.is_forced;
            fence.connect().await?;
            cut_over(env, &mut fence, manner.limit).await?
        } else {
            locked.sort_by_key(|(id, _)| !leaving.contains(id));
            let mut shards =
                Vec::from_iter(locked.iter_mut().map(|(_, work)| &mut work.reconciler));
            let (leaving, arriving) = shards.split_at_mut(leaving.len());
            cut_over(env, &mut ShardFence::new(leaving, arriving), manner.limit).await?
        };
        metrics::counter!("shardgate_cutovers_total").increment(1);
        let (keyspace, to) = (&named.context.keyspace, named.describe(from.other()));
        tracing::warn!(keyspace, workflow = named.name, to, ?pause, "writes have moved");
        Ok(pause)
    }
}
