//! Runs a statement that no shard can run for its own rows: fetches what it needs on the session's
//! own connections, stores that in temporary tables on one tablet, and lets MySQL do the rest.

use super::derived::{Derived, Role};
use super::merge::again_if_lost;
use super::relay::Rows;
use super::request::Request;
use super::scratch::Scratch;
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::catalog::View;
use crate::routing::gather::{Copy, Fallbacks, Gather, Output, Setting, expand};
use crate::routing::plan::across_shards;
use crate::routing::planner::PlanError;
use crate::sql::control::Verb;
use crate::sql::outline::Outline;
use crate::sql::splice::Outbound;
use crate::wire::error::unsupported;

/// A statement that gathers, made ready.
pub enum Prepared {
    /// This one runs in its place.
    Expanded(Outbound<'static>),
    Planned(Box<Gather>),
}

impl Session {
    pub(super) async fn plan_gather(
        &mut self,
        request: &Request<'_>,
        fallbacks: Fallbacks,
    ) -> Result<Prepared, Failure> {
        let outline = match request.plan.verb {
            Verb::Load => Outline::default(),
            _ => Outline::of(request.text).map_err(|_| across_shards("this statement"))?,
        };
        let mut temporary = Vec::new();
        for used in &outline.tables {
            let Some(name) = &used.name else { continue };
            let database = name.database_or(self.target.database.as_deref());
            if let Some(keyspace) = database.filter(|name| request.view.catalog.contains_key(*name))
            {
                self.account.require(keyspace)?;
            }
            if self.context(request.view).is_temporary(name) {
                temporary.push((
                    name.clone(),
                    self.temporary_table(request, name, request.text.source(used.span.clone()))
                        .await?,
                ));
            }
        }
        let context = self.context(request.view);
        let collation = self.state.settings.get("collation_connection").unwrap_or_default();
        if let Some(expanded) = expand(request.text, &outline, (context, collation))? {
            return Ok(Prepared::Expanded(expanded));
        }
        let locks_sources = !self
            .state
            .settings
            .get("transaction_isolation")
            .is_some_and(|level| level.starts_with("READ"));
        let setting = Setting {
            context,
            plan: request.plan,
            edits: &request.edits,
            temporary: &temporary,
            locks_sources,
            fallbacks,
        };
        match Gather::plan(request.text, &outline, setting) {
            Ok(gather) => Ok(Prepared::Planned(Box::new(gather))),
            Err(PlanError::Refused(error)) => Err(error.into()),
            Err(PlanError::Stale(keyspace, error)) => {
                Err(self.unless_stale(request, &keyspace, error.into()).await)
            }
        }
    }

    /// Has the statement planned again if the keyspace's schema is no longer what it was planned by.
    pub(super) async fn unless_stale(
        &mut self,
        request: &Request<'_>,
        keyspace: &str,
        failure: Failure,
    ) -> Failure {
        self.gate.directory.refresh(keyspace).await.ok();
        let schema =
            |view: &View| view.catalog.get(keyspace).and_then(|model| model.schema.clone());
        match schema(&self.gate.directory.view()) == schema(request.view) {
            true => failure,
            false => Failure { progress: Progress::Rerouted, ..failure },
        }
    }

    pub(super) async fn gather(&mut self, request: &Request<'_>) -> ExecResult {
        self.tier = "gather";
        if request.written_back {
            return Err(across_shards("this write").into());
        } else if request.plan.routine_reads
            && self.held.iter().any(|held| (held.joined && held.wrote) || held.pins.locked_tables)
        {
            return Err(unsupported("a function that reads tables, in a statement that gathers rows, after a write in the same transaction").into());
        }
        let (may_repeat, mut fallbacks) = (self.may_repeat(request), Fallbacks::default());
        loop {
            let gather = match self.plan_gather(request, fallbacks).await? {
                Prepared::Expanded(statement) => {
                    return self.run_derived(request, statement, Role::Replacement).await;
                }
                Prepared::Planned(gather) => gather,
            };
            if request.plan.verb == Verb::Write && !request.plan.spans_keyspaces {
                // MySQL's objections to the statement as it is written.
                self.describe(request).await?;
            }
            let clock = self.stop_clock(request).await?;
            let before = fallbacks;
            let outcome = match self.open_scratch(request).await {
                Ok(mut scratch) => {
                    let outcome =
                        self.gather_on(request, &gather, &mut scratch, &mut fallbacks).await;
                    scratch.release().await;
                    outcome
                }
                Err(failure) => Err(failure),
            };
            self.restart_clock(clock);
            match outcome {
                Err(failure) if fallbacks != before && failure.progress == Progress::Rejected => {
                    self.state.diagnostics.new_conditions.clear()
                }
                outcome => return outcome.map_err(|failure| again_if_lost(failure, may_repeat)),
            }
        }
    }

    pub(super) async fn create_copies(
        &mut self,
        gather: &Gather,
        scratch: &mut Scratch,
    ) -> Result<(), Failure> {
        let lease = scratch.for_gate().await?;
        let staging =
            if let Output::Insert(staging) = &gather.output { Some(&staging.create) } else { None };
        for create in gather.copies.iter().map(|copy| &copy.create).chain(staging) {
            lease.execute(create).await?;
        }
        Ok(())
    }

    /// If it fails and has changed `fallbacks`, the client has had nothing and it may be tried again.
    async fn gather_on(
        &mut self,
        request: &Request<'_>,
        gather: &Gather,
        scratch: &mut Scratch,
        fallbacks: &mut Fallbacks,
    ) -> ExecResult {
        self.create_copies(gather, scratch).await?;
        if !matches!(gather.output, Output::Reply) {
            let unit = self.begin_unit().await?;
            let outcome = async {
                self.fill_copies(request, gather, scratch, fallbacks).await?;
                self.write_back(request, gather, scratch).await
            };
            let outcome = outcome.await;
            return self.end_unit(unit, outcome).await;
        }
        // Tables that lie together are read at one moment, as a join on their shard would.
        let snapshot =
            gather.copies.len() > 1 && self.autocommits() && !self.tolerates_errors(request);
        if snapshot {
            self.state.transaction.begin_for_reading();
        }
        let filled = self.fill_copies(request, gather, scratch, fallbacks).await;
        if snapshot {
            self.roll_back().await;
        }
        self.release_free();
        let warnings = filled?;
        let origin = |copy: &Copy| [copy.name.clone(), copy.database.clone(), copy.table.clone()];
        let rows = Rows::of_copies(gather.copies.iter().map(origin).collect());
        let mut ending = self.on_scratch(request, scratch, &gather.statement, rows).await?;
        ending.ok.warnings = ending.ok.warnings.saturating_add(warnings);
        Ok(ending)
    }

    /// Has a statement over several keyspaces prepared, which no shard can do.
    pub(super) async fn describe_gathered(
        &mut self,
        request: &Request<'_>,
    ) -> Result<Vec<Vec<u8>>, Failure> {
        let gather = match self.plan_gather(request, Fallbacks::default()).await? {
            Prepared::Planned(gather) => gather,
            Prepared::Expanded(statement) => {
                return Ok(self
                    .describe_again(&Derived::new(request, statement, true)?.lexed)
                    .await?
                    .columns);
            }
        };
        let mut scratch = self.open_scratch(request).await?;
        let prepared = async {
            self.create_copies(&gather, &mut scratch).await?;
            let lease = scratch.lease()?;
            lease.configure(&self.state.settings).await?;
            lease.prepare(&gather.statement.sql).await
        };
        let prepared = prepared.await;
        scratch.release().await;
        Ok(prepared?.columns)
    }
}
