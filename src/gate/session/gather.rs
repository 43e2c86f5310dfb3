//! Runs a statement that no shard can run for its own rows: fetches what it needs on the session's
//! own connections, stores that in temporary tables on one tablet, and lets MySQL do the rest.

use std::sync::Arc;

use super::derived::{Derived, Role};
use super::merge::again_if_lost;
use super::relay::Rows;
use super::request::Request;
use super::scratch::Scratch;
use super::sources::Sources;
use super::{Outcome, Session};
use crate::backend::failure::{Failure, Progress};
use crate::routing::gather::{Caution, Copy, Gather, Keys, Sequel, Setting, expand};
use crate::routing::plan::{Route, across_shards};
use crate::routing::planner::PlanError;
use crate::routing::schema::{Column, KeyPart, Table};
use crate::sql::control::Verb;
use crate::sql::outline::Outline;
use crate::sql::splice::Outbound;
use crate::sql::text::ObjectName;
use crate::wire::cells::Cells;
use crate::wire::error::{Code, ServerError, unsupported};

/// The size of the statements that fill a copy, and of those that write rows back.
pub const BATCH_BYTES: usize = 256 << 10;

/// A statement that gathers, made ready.
pub enum Prepared {
    /// This one runs in its place.
    Expanded(Outbound<'static>),
    Planned(Gather),
}

/// What the fetches of one statement have brought so far.
#[derive(Default)]
struct Haul {
    rows: u64,
    bytes: u64,
    /// By copy and column.
    keys: std::collections::BTreeMap<(usize, usize), Keys>,
    /// Of the shards that were passed over.
    warnings: u16,
}

impl Session {
    pub(super) async fn plan_gather(
        &mut self,
        request: &Request<'_>,
        caution: Caution,
    ) -> Result<Prepared, Failure> {
        let outline = match request.plan.verb {
            Verb::Load => Outline::default(),
            _ => Outline::of(request.text).map_err(|_| across_shards("this statement"))?,
        };
        let mut temporary = Vec::new();
        for used in &outline.tables {
            let Some(name) = &used.name else { continue };
            let database = name.database.as_deref().or(self.target.database.as_deref());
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
            caution,
        };
        match Gather::plan(request.text, &outline, setting) {
            Ok(gather) => Ok(Prepared::Planned(gather)),
            Err(PlanError::Refused(error)) => Err(error.into()),
            Err(PlanError::Stale(keyspace, error)) => {
                Err(self.unless_stale(request, &keyspace, error.into()).await)
            }
        }
    }

    /// Has the statement planned again if the keyspace's schema is no longer what it was planned by.
    async fn unless_stale(
        &mut self,
        request: &Request<'_>,
        keyspace: &str,
        failure: Failure,
    ) -> Failure {
        self.gate.directory.refresh(keyspace).await.ok();
        let schema = |view: &crate::gate::directory::View| {
            view.catalog.get(keyspace).and_then(|model| model.schema.clone())
        };
        match schema(&self.gate.directory.view()) == schema(request.view) {
            true => failure,
            false => Failure { progress: Progress::Rerouted, ..failure },
        }
    }

    /// Asks the connection that has one of the session's temporary tables for its columns.
    async fn temporary_table(
        &mut self,
        request: &Request<'_>,
        name: &ObjectName,
        sql: &[u8],
    ) -> Result<Table, Failure> {
        let database = name.database.as_deref().or(self.target.database.as_deref());
        let has_it = |held: &&mut super::Held| {
            held.pins.temporary_tables
                && Some(&*held.keyspace) == database
                && held.kind == request.kind
        };
        let missing = || Code::NO_SUCH_TABLE.with(format!("Table '{}' doesn't exist", name.name));
        let held = self.held.iter_mut().find(has_it).ok_or_else(missing)?;
        let (described, _) = held.lease.query([b"SHOW FULL COLUMNS FROM ", sql].concat()).await?;
        let mut table = Table::default();
        for row in described.rows {
            let cell = |at: usize| {
                Some(request.text.dialect.charset.decode(row.get(at)?.as_deref()?)?.into_owned())
            };
            let (name, declared) = cell(0).zip(cell(1)).ok_or_else(|| {
                unsupported("this temporary table in the connection's character set")
            })?;
            if cell(4).as_deref() == Some("PRI") {
                table
                    .unique_keys
                    .entry("PRIMARY".into())
                    .or_default()
                    .push(KeyPart { column: name.clone(), prefix_only: false });
            }
            let (nullable, extra) =
                (cell(3).as_deref() == Some("YES"), cell(6).unwrap_or_default());
            let (auto_increment, invisible) =
                (extra.contains("auto_increment"), extra.contains("INVISIBLE"));
            table.columns.push(Column {
                name,
                declared,
                collation: cell(2),
                nullable,
                auto_increment,
                invisible,
                ..Column::default()
            });
        }
        Ok(table)
    }

    pub(super) async fn gather(&mut self, request: &Request<'_>) -> Outcome {
        if request.written_back {
            return Err(across_shards("this write").into());
        } else if request.plan.routine_reads
            && self.held.iter().any(|held| held.wrote || held.pins.locked_tables)
        {
            return Err(unsupported("a function that reads tables, in a statement that gathers rows, after a write in the same transaction").into());
        }
        let (may_repeat, mut caution) = (self.may_repeat(request), Caution::default());
        loop {
            let gather = match self.plan_gather(request, caution).await? {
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
            let before = caution;
            let outcome = match self.open_scratch(request).await {
                Ok(mut scratch) => {
                    let outcome =
                        self.gather_on(request, &gather, &mut scratch, &mut caution).await;
                    scratch.release().await;
                    outcome
                }
                Err(failure) => Err(failure),
            };
            self.restart_clock(clock);
            match outcome {
                Err(failure) if caution != before && failure.progress == Progress::Rejected => {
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
            if let Sequel::Insert(staging) = &gather.sequel { Some(&staging.create) } else { None };
        for create in gather.copies.iter().map(|copy| &copy.create).chain(staging) {
            lease.execute(create).await?;
        }
        Ok(())
    }

    /// If it fails and has changed `caution`, the client has had nothing and it may be tried again.
    async fn gather_on(
        &mut self,
        request: &Request<'_>,
        gather: &Gather,
        scratch: &mut Scratch,
        caution: &mut Caution,
    ) -> Outcome {
        self.create_copies(gather, scratch).await?;
        if !matches!(gather.sequel, Sequel::Reply) {
            let unit = self.begin_unit().await?;
            let outcome = async {
                self.fill_copies(request, gather, scratch, caution).await?;
                self.write_back(request, gather, scratch).await
            };
            let outcome = outcome.await;
            return self.end_unit(unit, outcome).await;
        }
        // Tables that lie together are read at one moment, as a join on their shard would.
        let snapshot = gather.copies.len() > 1
            && self.state.autocommit
            && !self.in_transaction()
            && !self.tolerates_errors(request);
        if snapshot {
            self.state.transaction.begin_for_reading();
        }
        let filled = self.fill_copies(request, gather, scratch, caution).await;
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

    /// Returns how many shards were passed over.
    async fn fill_copies(
        &mut self,
        request: &Request<'_>,
        gather: &Gather,
        scratch: &mut Scratch,
        caution: &mut Caution,
    ) -> Result<u16, Failure> {
        let mut haul = Haul::default();
        for (number, copy) in gather.copies.iter().enumerate() {
            haul.keys
                .extend(copy.leading.iter().map(|&column| ((number, column), Keys::default())));
            let limit = (self.gate.settings.gather.rows - haul.rows).saturating_add(1);
            let Some(fetch) = copy.fetch(limit, |leader| haul.keys.get(&leader)) else { continue };
            let Err(failure) =
                self.fetch_copy(request, (number, copy), fetch, scratch, &mut haul).await
            else {
                continue;
            };
            if failure.error.is(Code::DUPLICATE) {
                caution.no_unique_keys = true;
            } else if failure.error.is_about_names() || failure.error == does_not_fit() {
                // Without a filter, a fetch names nothing but the table's columns.
                let was_bare = std::mem::replace(&mut caution.no_filters, true);
                let failure = if was_bare { does_not_fit().into() } else { failure };
                return Err(self.unless_stale(request, &copy.database, failure).await);
            }
            return Err(failure);
        }
        Ok(haul.warnings)
    }

    async fn fetch_copy(
        &mut self,
        parent: &Request<'_>,
        (number, copy): (usize, &Copy),
        fetch: Outbound<'_>,
        scratch: &mut Scratch,
        haul: &mut Haul,
    ) -> Result<(), Failure> {
        let derived = Derived::new(parent, fetch, false)?;
        let text = derived.lexed.text();
        let (view, plan) = self.plan(&text).await?;
        let request = &Request {
            directives: parent.directives,
            ..self.request(&text, derived.bindings(), &plan, &view)?
        };
        let shards = self.fetch_shards(request).await?;
        let (mut sources, conditions) =
            (Sources::default(), self.state.diagnostics.new_conditions.len());
        let mut outcome =
            self.open(request, &shards, (&request.whole(), copy.locks()), &mut sources).await;
        if outcome.is_ok() {
            outcome = self.store((number, copy), &mut sources, scratch, haul).await;
        }
        let passed_over = sources.passed_over.len();
        self.close(request, sources, outcome).await?;
        // The statement itself raises again what its conditions raised on the shards.
        let raised = &mut self.state.diagnostics.new_conditions;
        raised.drain(conditions..raised.len().saturating_sub(passed_over).max(conditions));
        haul.warnings = haul.warnings.saturating_add(passed_over as u16);
        self.release_free();
        Ok(())
    }

    pub(super) async fn fetch_shards<'a>(
        &mut self,
        request: &Request<'a>,
    ) -> Result<Vec<&'a Arc<crate::health::shard::Shard>>, Failure> {
        match &request.plan.route {
            Route::Any => Ok(vec![self.any_shard(request)]),
            Route::Keyed(keyed) => Ok(self.reach(request, keyed).await?.0),
            _ => Err(Code::SYNTAX.with("the gate cannot route its own fetch").into()),
        }
    }

    async fn store(
        &mut self,
        (number, copy): (usize, &Copy),
        sources: &mut Sources,
        scratch: &mut Scratch,
        haul: &mut Haul,
    ) -> Result<(), Failure> {
        if sources.differ {
            return Err(does_not_fit().into());
        }
        let names: Vec<String> = copy
            .columns
            .iter()
            .map(|carried| crate::sql::quote::name(&carried.column.name))
            .collect();
        let head = format!("INSERT INTO {} ({}) VALUES ", copy.name, names.join(","));
        let (mut row, mut batch, mut may_warn, mut source) =
            (Cells::default(), Vec::new(), 0usize, 0);
        while source < sources.len() {
            if self.next_row(sources, source, &mut row).await? {
                (haul.rows, haul.bytes) = (haul.rows + 1, haul.bytes + row.packet.len() as u64);
                self.gate.settings.gather.check(haul.rows, haul.bytes)?;
                batch.extend_from_slice(if batch.is_empty() { head.as_bytes() } else { b"," });
                for (column, carried) in copy.columns.iter().enumerate() {
                    batch.push(if column == 0 { b'(' } else { b',' });
                    let start = batch.len();
                    carried
                        .put(row.get(column), sources.layout.binary, &mut batch)
                        .map_err(|_| does_not_fit())?;
                    may_warn += usize::from(carried.may_warn(row.get(column)));
                    if let Some(keys) = haul.keys.get_mut(&(number, column)) {
                        keys.add(&batch[start..]);
                    }
                }
                batch.push(b')');
            } else {
                source += 1;
            }
            if batch.len() >= BATCH_BYTES || (source == sources.len() && !batch.is_empty()) {
                self.check_not_killed()?;
                scratch.bytes += batch.len() as u64;
                if usize::from(scratch.lease()?.execute(&batch).await?.warnings)
                    > std::mem::take(&mut may_warn)
                {
                    return Err(does_not_fit().into());
                }
                batch.clear();
            }
        }
        Ok(())
    }

    /// Has a statement over several keyspaces prepared, which no shard can do.
    pub(super) async fn describe_gathered(
        &mut self,
        request: &Request<'_>,
    ) -> Result<Vec<Vec<u8>>, Failure> {
        let gather = match self.plan_gather(request, Caution::default()).await? {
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

fn does_not_fit() -> ServerError {
    Code::GENERAL.with("a shard's rows do not fit the table as the first shard defines it; finish the DDL on every shard")
}
