//! One statement of a client: plans it, hands it to what runs it, and plans it again if that is safe.

use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;

use super::kill_reason::{apply_kill_reason, set_timeout};
use super::{Frontend, moving};
use crate::backend::failure::Failure;
use crate::cold::cold;
use crate::gate::client::{ExecResult, Mark};
use crate::gate::exec::retry::{Attempt, Effect, Work, should_retry};
use crate::gate::session::Session;
use crate::gate::session::request::Bindings;
use crate::gate::{exec, hot_keys, sampling, shapes, statements};
use crate::routing::op::Tier;
use crate::sql::control::{Verb, has_is_null};
use crate::sql::text::Text;
use crate::wire::error::unsupported;

impl Frontend {
    pub(super) async fn statement(
        &mut self,
        text: &Text<'_>,
        bindings: Bindings<'_>,
    ) -> ExecResult {
        self.statements += 1;
        self.session.vars.diagnostics.tier = None;
        self.session.caller.handle.show(text);
        let sampled = sampling::weight(self.lap);
        self.session.sample_weight = sampled;
        let outcome = match self.session.caller.gate.query_rules.has_any() {
            true => cold(run_under_rules(&mut self.session, text, bindings)).await,
            false => run(&mut self.session, text, bindings).await,
        };
        moving::end_statement(&mut self.session);
        let began = std::mem::replace(&mut self.lap, Instant::now());
        let took = self.lap - began;
        let weight = if took >= shapes::ALWAYS { 1 } else { sampled };
        let is_slow = took >= self.session.caller.gate.settings().slow_query;
        if weight > 0 || is_slow {
            self.count_shape(text, took, weight, is_slow);
        }
        outcome
    }

    #[cold]
    fn count_shape(&self, text: &Text<'_>, took: Duration, weight: u64, is_slow: bool) {
        let Session { caller, vars, .. } = &self.session;
        let tier = Tier::label_of(vars.diagnostics.tier);
        if let Some(keyspace) = &vars.target.database {
            caller.gate.directory.workload.count(keyspace, text, weight);
        }
        shapes::with_shape(text, |sql| {
            if is_slow {
                let user = caller.user();
                tracing::warn!(target: "shardgate::slow", seconds = took.as_secs_f64(), tier, user, database = vars.target.database, sql, "slow statement");
            }
            caller.gate.shapes.count(sql, tier, weight, took);
        });
    }
}

async fn run(session: &mut Session, text: &Text<'_>, bindings: Bindings<'_>) -> ExecResult {
    let mark = session.client.mark();
    let mut attempt = Attempt {
        work: Work::Statement,
        tries: 0,
        effect: Effect::Writes,
        to_primary: false,
        has_state: !(session.txn.is_idle() && session.conns.is_empty()),
        reply_started: false,
    };
    loop {
        attempt.tries += 1;
        match plan_and_run(session, text, bindings, &mut attempt.effect).await {
            Err(failure) => cold(take_back(session, failure, attempt, mark)).await?,
            outcome => return outcome,
        }
    }
}

/// For a statement that stands for another one. The future is boxed since it recurs.
pub fn run_instead<'a>(
    session: &'a mut Session,
    text: &'a Text<'a>,
    bindings: Bindings<'a>,
) -> LocalBoxFuture<'a, ExecResult> {
    Box::pin(run(session, text, bindings))
}

/// For a statement as its client wrote it.
pub async fn run_under_rules(
    session: &mut Session,
    text: &Text<'_>,
    bindings: Bindings<'_>,
) -> ExecResult {
    let Session { caller, vars, .. } = &*session;
    if !caller.gate.query_rules.has_any() {
        return run_instead(session, text, bindings).await;
    }
    let admission =
        caller.gate.query_rules.admit(text, vars.target.database.as_deref(), caller.user())?;
    let outer = session.rule_timeout.clone();
    session.rule_timeout = admission.timeout.clone().or(outer.clone());
    let outcome = run_instead(session, text, bindings).await;
    session.rule_timeout = outer;
    outcome
}

/// Readies the session for another try of a statement, or returns its failure.
async fn take_back(
    session: &mut Session,
    failure: Failure,
    attempt: Attempt,
    mark: Mark,
) -> Result<(), Failure> {
    let failure = moving::unless_fenced(session, failure).await;
    let reply_started = session.client.has_sent_since(mark);
    if !should_retry(&failure, Attempt { reply_started, ..attempt }) {
        return Err(failure);
    }
    session.client.rewind(mark);
    session.driver().release_free();
    moving::end_statement(session);
    session.vars.diagnostics.new_conditions.clear();
    let directory = &session.caller.gate.directory;
    directory.follow_topology();
    if attempt.tries > 1 {
        directory.try_to_catch_up().await;
    }
    Ok(())
}

/// Sets `effect` once the statement is planned.
async fn plan_and_run(
    session: &mut Session,
    text: &Text<'_>,
    bindings: Bindings<'_>,
    effect: &mut Effect,
) -> ExecResult {
    session.driver().check_conns()?;
    if session.caller.gate.directory.has_rules()
        && let Some(outcome) = cold(moving::run(session, text, bindings)).await
    {
        return outcome;
    }
    let (view, plan) = session.executor().plan(text).await?;
    *effect = Effect::of(&plan);
    if let Verb::Control(control) = &plan.verb {
        return cold(statements::control(session, control, text, bindings, (&view, &plan))).await;
    }
    session.txn.check_alive()?;
    if session.vars.auto_is_null() && has_is_null(text) {
        let what = "IS NULL while sql_auto_is_null is on; turn it off and use LAST_INSERT_ID()";
        return Err(unsupported(what).into());
    }
    let request = session.executor().request(text, bindings, &plan, &view)?;
    if session.conns.any(|conn| conn.pins.are_opaque()) {
        cold(session.executor().recover_variables(&request)).await?;
    }
    let timeout = set_timeout(session, &plan);
    let outcome = if session.executor().may_need_snapshots()
        && let Err(failure) = cold(session.executor().join_snapshots(&request)).await
    {
        Err(failure)
    } else if statements::is_for_operators(&plan) {
        exec::run(&mut session.executor(), &request).await
    } else {
        cold(statements::run(session, &request)).await
    };
    if session.sample_weight > 0 {
        hot_keys::sample(session, &request);
    }
    if outcome.is_ok() && timeout.is_none() {
        return outcome;
    }
    drop(timeout);
    cold(apply_kill_reason(session, &plan, outcome)).await
}
