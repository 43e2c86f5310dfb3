//! The commands that move a workflow's traffic: their checks, and the real world of a cutover.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::cutover::{CutoverEnv, cut_over};
use super::runner::WorkflowHandle;
use crate::advice;
use crate::control::arguments::SwitchTraffic;
use crate::control::{Controller, INTERVAL};
use crate::gtid::GtidSet;
use crate::routing::range::ShardName;
use crate::topology::names::TabletType;
use crate::topology::workflow::{Stage, Switch};
use crate::vstream::source::Source;
use crate::workflow::flow::Flow;
use crate::workflow::objects::Object;
use crate::workflow::sidecar::Entry;
use crate::workflow::traffic::{Decision, Order, list};
use crate::workflow::{WorkflowContext, programs, schema};

/// How far behind the other side may be for a switch to begin.
const MAX_LAG: Duration = Duration::from_secs(5);
/// How long requests are held at most. It is within their default patience.
const TIME_LIMIT: Duration = Duration::from_secs(7);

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

struct LiveCutover<'a> {
    controller: &'a Controller,
    named: &'a WorkflowHandle,
    flow: &'a Flow,
    decision: &'a Decision,
    hold: u64,
    triggers: &'a [Object],
    /// The primaries that writes move to, and where each stood once it had them all.
    arrivals: Vec<(ShardName, Source)>,
    positions: Vec<(ShardName, GtidSet)>,
}

#[async_trait]
impl CutoverEnv for LiveCutover<'_> {
    async fn hold(&mut self) -> Result<()> {
        let Self { named, flow, hold, .. } = *self;
        named
            .edit(|record, workflow| {
                workflow.stage = Stage::Switching;
                record.cutovers.extend(flow.legs.iter().map(|leg| (leg.source.clone(), hold)));
                Ok(())
            })
            .await
    }

    async fn drain(&mut self, limit: Duration) -> bool {
        self.controller.term.wait_for_gates(self.hold, limit).await
    }

    async fn catch_up(&mut self, ends: &[GtidSet], deadline: Instant) -> Result<()> {
        let (flow, programs, triggers) = (self.flow, &self.named.programs(), self.triggers);
        let (has_routines, mut ends) = (!programs.provisions.privileged.is_empty(), ends.to_vec());
        if has_routines {
            let leaving = try_join_all(flow.legs.iter().map(|leg| programs.leave(&leg.source)));
            ends = timeout_at(deadline, leaving)
                .await
                .ok()
                .context("a routine ran past its time limit")??;
        }
        let (ends, sources) = (&ends, self.named.workflow.sides(!self.named.is_switched()).0);
        for (leg, end) in flow.legs.iter().zip(ends) {
            leg.wait(deadline - Instant::now(), |state| state.has(end)).await?;
        }
        // The flow may have written to a primary that is one no longer, so the present ones are asked.
        let mut asking = Vec::new();
        for (shard, server) in &mut self.arrivals {
            asking.push(async move {
                for (leg, end) in
                    flow.legs.iter().zip(ends).filter(|(leg, _)| leg.source.overlaps(shard))
                {
                    let checkpoint = Entry::new(&flow.name, &leg.source).read(server).await?;
                    ensure!(
                        checkpoint.has(end),
                        "{} lacks writes of shard {}",
                        server.pool.alias,
                        leg.source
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
        let Self { named, decision, hold, ref positions, .. } = *self;
        named
            .edit(|record, workflow| {
                // A write that is repeated finds its work done.
                if workflow.stage == Stage::Switching {
                    decision.apply(record, workflow);
                    record.switches += 1;
                    record.rebuild_entries(|_| true);
                    record.cutovers.retain(|_, own| *own != hold);
                    record
                        .cutovers
                        .extend(positions.iter().map(|(shard, _)| (shard.clone(), hold + 1)));
                    workflow.last_switch = Some(Switch {
                        number: record.switches,
                        positions: positions.clone(),
                        unknown: Default::default(),
                    });
                    workflow.stage = Stage::Running;
                }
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
        let kinds = if tablet_types.is_empty() { &TabletType::SERVING[..] } else { tablet_types };
        let to_targets = forward != named.is_reverse;
        let decision = named.decide(&Order { to_targets, kinds, cells, force: *force })?;
        let ((from, to), mut lines) = (named.workflow.sides(to_targets), decision.steps.clone());
        if lines.is_empty() {
            return Ok(format!("that traffic is on {} already", list(to)));
        }
        let flow = named.flow().await?;
        // Reads can always go to the side that takes the writes.
        if named.is_switched() != to_targets {
            flow.catch_up(MAX_LAG).await?;
            schema::check_alike(&named.context, &named.workflow).await?;
            for shard in to {
                check_readers(&named.context, shard, &decision.reads).await?;
            }
            // Those checks took their time.
            flow.catch_up(MAX_LAG).await?;
        }
        let mut warnings = String::new();
        if decision.moves_writes {
            warnings = schema::warn_of_other_databases(&named.context, from).await?;
            if to_targets {
                warnings +=
                    &advice::check_workflow(&named.context, &named.workflow).await?.warnings;
            }
            ensure!(!strict || warnings.is_empty(), "refused under --strict{warnings}");
        }
        if *dry_run {
            let (from, to) = (list(from), list(to));
            let cutover = [
                format!("hold the requests for {from}, and let open transactions finish"),
                format!("fence {from}"),
                format!("wait until {to} has every write"),
                format!("record where the workflow from {to} back to {from} starts"),
            ];
            let (before, after) = if decision.moves_writes {
                (&cutover[..], Some(format!("open {to}, and release the requests")))
            } else {
                (&[][..], None)
            };
            let steps = before
                .iter()
                .chain(&lines)
                .chain(&after)
                .zip(1..)
                .map(|(step, number)| format!("\n{number}. {step}"));
            return Ok(format!(
                "nothing is changed; these are the steps:{}{warnings}",
                steps.collect::<String>()
            ));
        }
        if decision.moves_writes {
            let limit = timeout.unwrap_or(TIME_LIMIT);
            let moved = async {
                named.stop_programs(limit).await?;
                self.cut_over(&named, &flow, &decision, limit).await
            };
            let moved = moved.await;
            // The controller goes on trying.
            if let Err(error) = async { self.named(workflow)?.settle().await }.await {
                warnings += &format!(
                    "\nwarning: events and routines are not yet turned on again: {error:#}"
                );
            }
            let pause = moved?;
            lines.push(format!(
                "requests were held for {} ms; changes now flow back to {}",
                pause.as_millis(),
                list(from)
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

    /// Returns how long requests were held.
    async fn cut_over(
        &self,
        named: &WorkflowHandle,
        flow: &Flow,
        decision: &Decision,
        limit: Duration,
    ) -> Result<Duration> {
        let (context, (from, to)) = (&named.context, named.workflow.sides(!named.is_switched()));
        let triggers = match from.first().filter(|_| named.workflow.provisions.has_triggers) {
            Some(shard) => programs::read_triggers(context, shard).await?,
            None => Vec::new(),
        };
        // No reparent or repair runs on either side meanwhile.
        let (mut locked, mut arrivals) = (Vec::new(), Vec::new());
        for shard in from.iter().chain(to) {
            let mut work = self.lock_shard(&context.id(shard)).await;
            ensure!(
                work.reconciler.pass(None).await.primary_open,
                "shard {shard} has no open primary; see `shardgate status`"
            );
            work.reconciler
                .resolver
                .check_none_in_doubt()
                .with_context(|| format!("shard {shard}"))?;
            locked.push(work);
        }
        for shard in to {
            arrivals.push((shard.clone(), context.primary(shard).await?));
        }
        let mut shards = Vec::from_iter(locked.iter_mut().map(|work| &mut work.reconciler));
        let (leaving, arriving) = shards.split_at_mut(from.len());
        let hold = rand::random::<u32>().into();
        let mut env = LiveCutover {
            controller: self,
            named,
            flow,
            decision,
            hold,
            triggers: &triggers,
            arrivals,
            positions: Vec::new(),
        };
        let pause = cut_over(&mut env, leaving, arriving, limit).await?;
        metrics::counter!("shardgate_cutovers_total").increment(1);
        tracing::warn!(
            keyspace = context.keyspace,
            workflow = named.name,
            to = list(to),
            ?pause,
            "writes have moved"
        );
        Ok(pause)
    }
}
