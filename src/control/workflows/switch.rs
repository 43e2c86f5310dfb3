//! The commands that move a workflow's traffic, and their checks.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep};

use super::handle::WorkflowHandle;
use super::live_cutover::Manner;
use crate::advice::{self, Asked};
use crate::control::arguments::SwitchTraffic;
use crate::control::{Controller, INTERVAL};
use crate::routing::range::ShardName;
use crate::topology::names::TabletType;
use crate::topology::table_work::Side;
use crate::workflow::other_databases::warn_of_other_databases;
use crate::workflow::traffic::Order;
use crate::workflow::{WorkflowContext, schema};

/// How far behind the other side may be for a switch to begin.
pub(super) const MAX_LAG: Duration = Duration::from_secs(5);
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
                warn_of_other_databases(&named.context, workflow.shards_of(side)).await?;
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
}
