//! Plans a lexed statement, and hands it to the way that runs it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::relay::Rows;
use super::request::{Bindings, Request};
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::catalog::View;
use crate::cold::cold;
use crate::gate::shapes;
use crate::health::shard::Shard;
use crate::routing::plan::{Plan, Reached, Route, Tier};
use crate::routing::planner::{Context, PlanError};
use crate::sql::control::Verb;
use crate::sql::options::sets_option;
use crate::sql::text::Text;
use crate::wire::error::unsupported;

/// How often one statement is planned, if routing keeps changing under it.
const MAX_PLANS: u8 = 4;

impl Session {
    pub(super) async fn statement(
        &mut self,
        text: &Text<'_>,
        bindings: Bindings<'_>,
    ) -> ExecResult {
        self.statements += 1;
        let (mark, mut plans, began) = (self.client.mark(), 0, self.lap);
        self.tier = "one shard";
        loop {
            plans += 1;
            match self.attempt(text, bindings).await {
                // Its parts are undone by now.
                Err(Failure { progress: Progress::Rerouted, .. })
                    if plans < MAX_PLANS && self.client.rewind(mark) =>
                {
                    self.release_free();
                    self.state.diagnostics.new_conditions.clear();
                    self.gate.directory.follow_topology();
                    if plans > 1 && self.gate.directory.topology.is_reachable() {
                        cold(self.gate.directory.catch_up()).await.ok();
                    }
                }
                outcome => {
                    self.note_cost(text, began);
                    return outcome;
                }
            }
        }
    }

    fn note_cost(&mut self, text: &Text<'_>, began: Instant) {
        self.lap = Instant::now();
        let took = self.lap - began;
        let (weight, is_slow) =
            (shapes::weight(self.lap, took), took >= self.gate.settings().slow_query);
        if weight > 0 || is_slow {
            self.count_shape(text, took, weight, is_slow);
        }
    }

    #[cold]
    fn count_shape(&mut self, text: &Text<'_>, took: Duration, weight: u64, is_slow: bool) {
        shapes::without_literals(text, &mut self.shape);
        let (sql, tier, user) =
            (String::from_utf8_lossy(&self.shape), self.tier, &self.account.credentials.user);
        if is_slow {
            tracing::warn!(target: "shardgate::slow", seconds = took.as_secs_f64(), tier, user, database = self.target.database, sql = &*sql, "slow statement");
        }
        self.gate.shapes.count(&sql, tier, weight, took);
    }

    async fn attempt(&mut self, text: &Text<'_>, bindings: Bindings<'_>) -> ExecResult {
        self.check_held_now()?;
        let (view, plan) = self.plan(text).await?;
        if let Verb::Control(control) = &plan.verb {
            return cold(self.control(control, text, bindings, &view)).await;
        }
        self.state.transaction.check_alive()?;
        if self.state.auto_is_null && (0..text.len()).any(|at| text.are(at, &["IS", "NULL"])) {
            return Err(unsupported(
                "IS NULL while sql_auto_is_null is on; turn it off and use LAST_INSERT_ID()",
            )
            .into());
        }
        let request = self.request(text, bindings, &plan, &view)?;
        if self.held.iter().any(|held| held.pins.opaque) {
            cold(self.recover_variables(&request)).await?;
        }
        let alarm = self.set_alarm(&plan);
        match self.dispatch(&request).await {
            Ok(ending) if alarm.is_none() => Ok(ending),
            outcome => {
                drop(alarm);
                cold(self.apply_verdict(&plan, outcome)).await
            }
        }
    }

    pub(super) async fn dispatch(&mut self, request: &Request<'_>) -> ExecResult {
        let (text, plan) = (request.text, request.plan);
        let shard = match (&plan.verb, &plan.route) {
            (Verb::Set, _) if sets_option(text) => {
                return cold(self.set_options(request)).await;
            }
            (Verb::Ddl, _) => return cold(self.ddl(request)).await,
            (Verb::LockTables | Verb::Maintain, _) => {
                return cold(self.on_tables(request)).await;
            }
            (_, Route::Any) => self.any_shard(request),
            (_, Route::Keyed(keyed)) if keyed.new_ids.is_empty() => {
                match self.shards_at_once(request, keyed) {
                    Some(Reached { shards, may_move: false, .. }) if shards.len() == 1 => {
                        &request.serving().shards[shards[0]]
                    }
                    _ => return cold(self.spread(request)).await,
                }
            }
            (_, Route::Keyed(keyed)) => {
                return cold(self.update_ids(request, &keyed.new_ids)).await;
            }
            _ => return cold(self.spread(request)).await,
        };
        self.on_shard(request, shard, &request.whole(), &mut Rows::relayed()).await
    }

    pub(super) fn context<'a>(&'a self, view: &'a View) -> Context<'a> {
        Context {
            catalog: view.planning(self.target.kind).0,
            database: self.target.database.as_deref(),
            targeted: self.target.shard.is_some(),
            temporary: &self.state.temporary,
        }
    }

    pub(super) async fn plan(
        &mut self,
        text: &Text<'_>,
    ) -> Result<(Arc<View>, Arc<Plan>), Failure> {
        let mut refreshed = false;
        loop {
            let view = self.gate.directory.view();
            let mut shape = std::mem::take(&mut self.shape);
            let planned =
                view.planning(self.target.kind).1.plan(text, self.context(&view), &mut shape);
            self.shape = shape;
            match planned {
                Ok(plan) => return Ok((view, plan)),
                Err(PlanError::Stale(keyspace, _)) if !std::mem::replace(&mut refreshed, true) => {
                    self.account.require(&keyspace)?;
                    // Another gate may have made the table a moment ago.
                    if self.gate.directory.topology.is_reachable() {
                        cold(self.gate.directory.catch_up()).await.ok();
                    }
                    cold(self.gate.directory.refresh(&keyspace)).await?;
                }
                Err(PlanError::Stale(_, error) | PlanError::Refused(error)) => {
                    return Err(error.into());
                }
            }
        }
    }

    /// Every route but the plain way to one shard.
    pub(super) async fn spread(&mut self, request: &Request<'_>) -> ExecResult {
        let serving = request.serving();
        let shards: Vec<&Arc<Shard>> = match &request.plan.route {
            Route::Insert(insert) => return self.insert(request, insert).await,
            Route::Broadcast(Some(insert)) => {
                let request = self.with_one_clock(request).await?;
                return self.insert(&request, insert).await;
            }
            Route::Unreadable => {
                self.describe(request).await?;
                return Err(unsupported(
                    "this statement on a sharded keyspace: it cannot tell which tables it uses",
                )
                .into());
            }
            Route::Any => vec![self.any_shard(request)],
            Route::At(id) => vec![serving.shard_of(id)],
            Route::Broadcast(None) | Route::All => serving.shards.iter().collect(),
            Route::Gather => return cold(self.gather(request)).await,
            Route::Keyed(keyed) => match self.reach(request, keyed).await? {
                (_, Some(Tier::Gather)) => return cold(self.gather(request)).await,
                (shards, Some(tier)) if tier == Tier::Merge || self.tolerates_errors(request) => {
                    return cold(self.merge(request, &shards)).await;
                }
                (shards, _) => shards,
            },
        };
        if let [shard] = shards.as_slice() {
            return self.on_shard(request, shard, &request.whole(), &mut Rows::relayed()).await;
        }
        let request = &self.with_one_clock(request).await?;
        if request.plan.verb == Verb::Query {
            return self.scatter(request, &shards).await;
        }
        let parts: Vec<_> = shards.into_iter().map(|shard| (shard, request.whole())).collect();
        let endings = self.write(request, &parts).await?;
        Ok(super::write::total(request, endings))
    }
}
