//! The commands that move a workflow's traffic: their checks, and the real world of a cutover.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::cutover::{CutoverEnv, cut_over};
use super::runner::WorkflowHandle;
use super::shard_fence::ShardFence;
use super::table_fence::TableFence;
use super::tables::Arrival;
use crate::advice::{self, Asked};
use crate::control::arguments::SwitchTraffic;
use crate::control::{Controller, INTERVAL};
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::topology::names::TabletType;
use crate::topology::table_work::{Object, Side};
use crate::topology::workflow::{Kind, Stage, Switch};
use crate::vstream::source::Source;
use crate::workflow::replicator_set::ReplicatorSet;
use crate::workflow::sidecar::Entry;
use crate::workflow::traffic::{Decision, Order};
use crate::workflow::{WorkflowContext, programs, schema};

/// How far behind the other side may be for a switch to begin.
const MAX_LAG: Duration = Duration::from_secs(5);
/// How long requests are held at most. It is within their default patience.
const TIME_LIMIT: Duration = Duration::from_secs(7);
/// How long a migration, which can try again, waits for open transactions.
const SHORT_DRAIN: Duration = Duration::from_secs(1);

/// Waits until every tablet that could get these reads has all that its primary has now.
async fn check_readers(
    context: &WorkflowContext,
    name: &ShardName,
    kinds: &[TabletType],
) -> Result<()> {
    let (position, shard) = (context.primary(name).await?.visible().await?, context.shard(name)?);
    let deadline = Instant::now() + MAX_LAG;
    for kind in kinds {
        loop {
            let tablets: Vec<_> =
                shard.tablets().into_iter().filter(|tablet| tablet.tablet_type == *kind).collect();
            let mut healthy = tablets.iter().filter(|tablet| tablet.verdict.is_ok());
            let is_down = !tablets.is_empty() && healthy.clone().next().is_none();
            match healthy.find(|tablet| {
                tablet.seen.as_ref().is_none_or(|seen| !seen.executed.contains(&position))
            }) {
                None if !is_down => break,
                _ if Instant::now() < deadline => sleep(INTERVAL / 50).await,
                None => bail!("shard {name} has {}", shard.why_none(*kind)),
                Some(tablet) => bail!(
                    "{} lags: it has not caught up with its primary within {MAX_LAG:?}",
                    tablet.pool.alias
                ),
            }
        }
    }
    Ok(())
}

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
    pub async fn switch_traffic(&self, command: SwitchTraffic, forward: bool) -> Result<String> {
        let SwitchTraffic { workflow, tablet_types, cells, force, dry_run, strict, timeout } =
            &command;
        ensure!(
            timeout.is_none_or(|limit| limit.as_secs() <= 3600),
            "--timeout is an hour at most"
        );
        let (named, _turn) = self.take_turn(workflow).await?;
        named.check_is_operators()?;
        let kinds = if tablet_types.is_empty() { &TabletType::SERVING[..] } else { tablet_types };
        let to_targets = forward != named.is_reverse;
        let decision = named.decide(&Order { to_targets, kinds, cells, force: *force })?;
        let side = if to_targets { Side::New } else { Side::Old };
        let ([from, to], mut lines) =
            ([side.other(), side].map(|own| named.describe(own)), decision.steps.clone());
        if lines.is_empty() {
            return Ok(format!("that traffic is on {to} already"));
        }
        ensure!(
            !named.workflow.holds_tables(),
            "its last switch has not ended; see `shardgate status`"
        );
        let mut warnings = String::new();
        if decision.moves_writes {
            warnings = self.warn_of_switch(&named).await?;
            ensure!(!strict || warnings.is_empty(), "refused under --strict{warnings}");
        }
        // Reads can always go to the side that takes the writes.
        if side != named.live() {
            let flow = named.flow().await?;
            flow.catch_up(MAX_LAG).await?;
            match &named.workflow.tables {
                Some(work) => named.check_tables(work).await?,
                None => schema::check_alike(&named.context, &named.workflow).await?,
            }
            for shard in named.workflow.shards_of(side) {
                check_readers(&flow.course.to, shard, &decision.reads).await?;
            }
        }
        if *dry_run {
            let held = if named.workflow.tables.is_some() { "its tables" } else { &from };
            let cutover = [
                format!("hold the requests for {held}, and let open transactions finish"),
                format!("fence {held}"),
                format!("wait until {to} has every write"),
                format!("record where the workflow from {to} back to {from} starts"),
            ];
            let (before, after) = if decision.moves_writes {
                (&cutover[..], Some(format!("open {to}, and release the requests")))
            } else {
                (&[][..], None)
            };
            let steps = before.iter().chain(&lines).chain(&after).zip(1..);
            let steps =
                String::from_iter(steps.map(|(step, number)| format!("\n{number}. {step}")));
            return Ok(format!("nothing is changed; these are the steps:{steps}{warnings}"));
        }
        if decision.moves_writes {
            let manner = Manner { limit: timeout.unwrap_or(TIME_LIMIT), is_forced: *force };
            let pause = self.move_writes(&named, &decision, manner, &mut warnings).await?;
            lines.push(format!(
                "requests were held for {} ms; changes now flow back to {from}",
                pause.as_millis()
            ));
        } else {
            named
                .edit(|record, workflow| {
                    decision.apply(record, workflow);
                    Ok(())
                })
                .await?;
        }
        Ok(lines.join("\n") + &warnings)
    }

    /// A line for each thing that would stop working when the writes move.
    async fn warn_of_switch(&self, named: &WorkflowHandle) -> Result<String> {
        let (side, workflow) = (named.live(), &named.workflow);
        let Some(work) = &workflow.tables else {
            let warnings =
                schema::warn_of_other_databases(&named.context, workflow.shards_of(side)).await?;
            return Ok(match side {
                Side::Old => {
                    warnings + &advice::check_workflow(&named.context, workflow).await?.warnings
                }
                Side::New => warnings,
            });
        };
        if side == Side::New {
            return Ok(String::new());
        }
        let vschema = (workflow.targets.len() > 1).then(|| (*work.new.vschema).clone());
        let asked = Asked { kind: work.kind, names: work.names.clone(), vschema, is_all: false };
        let warnings = advice::check_tables(&named.context_of(side), asked).await?.warnings;
        Ok(warnings + &self.warn_of_accounts([&work.old.keyspace, &work.new.keyspace]))
    }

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
