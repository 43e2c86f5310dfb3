//! Moves a workflow's traffic. One write of the keyspace's record moves writes: before it the old
//! side is fenced and the new one closed, and after it the old side can never open. So whichever
//! controller next finds a hold has only to lift it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join_all, try_join_all};
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep};

use super::runner::WorkflowHandle;
use crate::control::arguments::SwitchTraffic;
use crate::control::shard::decide::Step;
use crate::control::shard::reconciler::ShardEnv as _;
use crate::control::{Controller, INTERVAL, ShardWork};
use crate::gtid::GtidSet;
use crate::health::probe::Mode;
use crate::routing::range::ShardName;
use crate::topology::live::DRAIN;
use crate::topology::names::TabletType;
use crate::topology::workflow::{Stage, Switch};
use crate::vstream::source::Source;
use crate::workflow::flow::Flow;
use crate::workflow::sidecar::Entry;
use crate::workflow::traffic::{Decision, Order, list};
use crate::workflow::{WorkflowContext, schema};

/// How far behind the other side may be for a switch to begin.
const MAX_LAG: Duration = Duration::from_secs(5);
/// How long requests are held at most. It is within their default patience.
const TIME_LIMIT: Duration = Duration::from_secs(7);

type Shards = [OwnedMutexGuard<ShardWork>];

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
                shard.tablets().into_iter().filter(|tablet| tablet.kind == *kind).collect();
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

/// Returns the last position of a shard's primary.
async fn fence(work: &mut ShardWork, is_drained: bool) -> Result<GtidSet> {
    let primary = work.reconciler.env.goal()?.record.primary.context("a shard has no primary")?;
    // One that has restarted is closed until a pass has checked that it has lost nothing.
    ensure!(
        work.reconciler.facts(&primary).await?.seen.mode == Mode::Writable,
        "{primary} is not open"
    );
    if !is_drained {
        work.reconciler.apply(&primary, Step::EndTransactions).await?;
    }
    work.reconciler.apply(&primary, Step::SetMode(Mode::ReadOnly)).await?;
    Ok(work.reconciler.facts(&primary).await?.seen.executed)
}

/// Gives each primary the mode that the record implies, and has this gate see it.
async fn open(context: &WorkflowContext, locked: &mut Shards) {
    let mut opening = Vec::new();
    for work in locked {
        opening.push(async {
            work.reconciler.pass(None).await.ok();
            if let Ok(shard) = context.shard(&work.reconciler.env.id.shard) {
                shard.probe_now().await;
            }
        });
    }
    join_all(opening).await;
}

impl Controller {
    pub async fn switch_traffic(&self, command: SwitchTraffic, forward: bool) -> Result<String> {
        let SwitchTraffic { workflow, tablet_types, cells, force, dry_run, timeout } = &command;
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
                "nothing is changed; these are the steps:{}",
                steps.collect::<String>()
            ));
        }
        if decision.moves_writes {
            let pause =
                self.cut_over(&named, &flow, &decision, timeout.unwrap_or(TIME_LIMIT)).await?;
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
        Ok(lines.join("\n"))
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
        // No reparent or repair runs on either side meanwhile.
        let (mut locked, mut arrivals) = (Vec::new(), Vec::new());
        for shard in from.iter().chain(to) {
            let mut work = self.lock_shard(&context.id(shard)).await;
            ensure!(
                work.reconciler.pass(None).await?.primary_open,
                "shard {shard} has no open primary; see `shardgate status`"
            );
            locked.push(work);
        }
        for shard in to {
            arrivals.push((shard.clone(), context.primary(shard).await?));
        }
        let ((leaving, arriving), began) = (locked.split_at_mut(from.len()), Instant::now());
        let moved =
            self.move_writes(named, flow, decision, leaving, &mut arrivals, began + limit).await;
        if moved.is_ok() {
            open(context, arriving).await;
        }
        // This write also makes one fail that is still on its way to the store.
        let released = named.release().await;
        let pause = began.elapsed();
        open(context, leaving).await;
        released.context(
            "the controller finishes or undoes the switch; see `shardgate reshard status`",
        )?;
        if self.named(&named.asked())?.is_switched() == named.is_switched() {
            moved.context("the switch is undone, and traffic is where it was")?;
        }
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

    async fn move_writes(
        &self,
        named: &WorkflowHandle,
        flow: &Flow,
        decision: &Decision,
        leaving: &mut Shards,
        arrivals: &mut [(ShardName, Source)],
        deadline: Instant,
    ) -> Result<()> {
        let (hold, left) = (u64::from(rand::random::<u32>()), || deadline - Instant::now());
        named
            .edit(|record, workflow| {
                workflow.stage = Stage::Switching;
                record.cutovers.extend(flow.legs.iter().map(|leg| (leg.source.clone(), hold)));
                Ok(())
            })
            .await?;
        let (is_drained, mut fencing) =
            (self.term.wait_for_gates(hold, DRAIN.min(left())).await, Vec::new());
        ensure!(!left().is_zero(), "open transactions did not finish within its time limit");
        for work in leaving {
            fencing.push(fence(work, is_drained));
        }
        // Each is waited for, so that no control connection is left in the middle of a step.
        let ends: Vec<GtidSet> = join_all(fencing).await.into_iter().collect::<Result<_>>()?;
        for (leg, end) in flow.legs.iter().zip(&ends) {
            leg.wait(left(), |state| state.has(end)).await?;
        }
        // The flow may have written to a primary that is one no longer, so the present ones are asked.
        let (ends, mut asking) = (&ends, Vec::new());
        for (shard, server) in arrivals {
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
                Ok((shard.clone(), server.visible().await?))
            });
        }
        let positions = tokio::time::timeout_at(deadline, try_join_all(asking))
            .await
            .ok()
            .context("it passed its time limit")??;
        named
            .edit(|record, workflow| {
                // A write that is repeated finds its work done.
                if workflow.stage == Stage::Switching {
                    decision.apply(record, workflow);
                    record.switches += 1;
                    record.cutovers.retain(|_, own| *own != hold);
                    record
                        .cutovers
                        .extend(positions.iter().map(|(shard, _)| (shard.clone(), hold + 1)));
                    workflow.last_switch =
                        Some(Switch { number: record.switches, positions: positions.clone() });
                    workflow.stage = Stage::Running;
                }
                Ok(())
            })
            .await
    }
}
