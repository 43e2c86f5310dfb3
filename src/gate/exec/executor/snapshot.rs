//! Gives the shards that a transaction reads their snapshots together, under the gate's barrier, so
//! that it sees each atomic commit whole.

use std::sync::Arc;

use super::{Executor, OnFailure};
use crate::backend::connection::Setup;
use crate::backend::decisions::OPEN_SNAPSHOT;
use crate::backend::failure::{Failure, FailureKind, Progress};
use crate::gate::barrier::Denial;
use crate::gate::conns::ConnId;
use crate::gate::session::request::{Bindings, Membership, Request};
use crate::health::shard::Shard;
use crate::routing::plan::Plan;
use crate::sql::control::Verb;
use crate::sql::control::transaction::{may_lock_some_tables, shows_dictionary};
use crate::topology::names::TabletType;
use crate::wire::error::{Code, unsupported};
use crate::xa::ShardTag;

/// How often a reader tries for its snapshots.
const MAX_TRIES: u8 = 4;

/// Another try may mend a failure of kind [`FailureKind::ConnectionLost`].
fn no_snapshot(kind: FailureKind, why: &str) -> Failure {
    let error = Code::GENERAL.with(format!("cannot take a consistent snapshot: {why}"));
    Failure::new(kind, error).with_progress(Progress::NotSent)
}

fn keyspaces_of(request: &Request<'_>) -> Vec<Arc<str>> {
    match request.plan.spans_keyspaces() {
        true => request.plan.keyspaces.clone(),
        false => vec![request.keyspace.name.clone()],
    }
}

/// Names the tablets of a keyspace that the request may reach.
fn target(request: &Request<'_>, keyspace: &str) -> String {
    let shard = request.targeted.map(|shard| shard.id.to_string()).unwrap_or_default();
    format!("{keyspace}:{shard}@{}", request.tablet_type)
}

/// Whether a statement that takes values from tables may read them without locks.
fn reads_plainly(request: &Request<'_>) -> bool {
    let plan = request.plan;
    let locks_all = plan.scan.locks_rows
        && !(plan.routine_reads || plan.names_views)
        && !may_lock_some_tables(request.text);
    matches!(plan.verb, Verb::Query | Verb::Set | Verb::Do | Verb::Call)
        && plan.uses_tables
        && !locks_all
}

/// Whether InnoDB may give the transaction its snapshot at this statement. It errs toward yes, since
/// a shard that has got one by itself keeps it.
fn may_open_snapshot(request: &Request<'_>) -> bool {
    let plan = request.plan;
    match plan.verb {
        Verb::Describe => shows_dictionary(request.text).unwrap_or(plan.uses_tables),
        Verb::Direct => plan.uses_tables,
        _ => plan.program_selects || reads_plainly(request),
    }
}

impl Executor<'_> {
    /// Whether [`Self::join_snapshots`] may have anything to do.
    pub fn may_need_snapshots(&self) -> bool {
        self.vars.options.consistent_reads || self.txn.wants_snapshot()
    }

    /// Whether `consistent_reads` applies to the request.
    pub fn reads_consistently(&self, request: &Request<'_>) -> bool {
        self.wants_consistent_reads(request)
            && !request.plan.reads_metadata
            && reads_plainly(request)
    }

    fn wants_consistent_reads(&self, request: &Request<'_>) -> bool {
        self.vars.options.consistent_reads
            && request.tablet_type == TabletType::Primary
            && !self.has_locked_tables()
    }

    /// In a transaction that wants them, takes the snapshots of the request's keyspaces if it lacks them.
    pub async fn join_snapshots(&mut self, request: &Request<'_>) -> Result<(), Failure> {
        // A transaction that may use only one shard gets its snapshot when that joins.
        let keeps_to_one =
            !self.may_span(request) && !matches!(request.plan.verb, Verb::Control(_));
        if self.txn.autocommits() || self.txn.is_for_one_statement() || keeps_to_one {
            return Ok(());
        }
        let is_asked = self.txn.wants_snapshot()
            && request.membership == Membership::Joins
            && !matches!(request.plan.verb, Verb::Ddl | Verb::LockTables | Verb::Maintain);
        let mut keyspaces = keyspaces_of(request);
        keyspaces.retain(|name| !self.txn.snapshots().contains(&target(request, name)));
        let is_due = self.wants_consistent_reads(request) && may_open_snapshot(request);
        if keyspaces.is_empty() || !(is_asked || is_due) {
            return Ok(());
        }
        if !(self.txn.repeats_reads(request.reads_committed(self.vars)) || is_asked) {
            // Each of its statements has a snapshot of its own; see `read_consistently`.
            return Ok(());
        }
        let has_read_one_shard = |name: &Arc<str>| {
            let (start, end) = (format!("{name}:"), format!("@{}", request.tablet_type));
            self.txn.snapshots().iter().any(|own| own.starts_with(&start) && own.ends_with(&end))
        };
        if request.targeted.is_none() && keyspaces.iter().any(has_read_one_shard) {
            let what = "a consistent snapshot of a keyspace in a transaction that has read one of its shards by name; end the transaction first";
            return Err(unsupported(what).into());
        }
        self.take_snapshots(request, &keyspaces, None).await?;
        if !self.txn.snapshots().is_empty() {
            let words = format!(
                "the snapshot of `{}` is later than this transaction's others, so a transaction over both may show in part",
                keyspaces.join("`, `")
            );
            self.vars.diagnostics.for_end.push(Code::GENERAL.with(words));
        }
        self.txn.handle_snapshots(keyspaces.iter().map(|name| target(request, name)));
        Ok(())
    }

    /// Runs a read over several shards under `consistent_reads`. `shards` are those that it needs, if
    /// they are known.
    pub async fn read_consistently<'r, T>(
        &mut self,
        request: &Request<'r>,
        shards: Option<&[&Arc<Shard>]>,
        read: impl AsyncFnOnce(&mut Self, &Request<'r>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let repeats_reads =
            self.txn.repeats_reads(!self.txn.autocommits() && request.reads_committed(self.vars));
        if self.txn.is_for_one_statement() {
            return read(self, request).await;
        } else if !repeats_reads {
            let what = "consistent_reads over several shards in a transaction below REPEATABLE READ, which keeps no snapshot";
            return Err(unsupported(what).into());
        } else if !self.txn.autocommits() || self.tolerates_errors(request) {
            return read(self, request).await;
        }
        let mut request = request.clone();
        // Outside a transaction, MySQL reads a snapshot under every level.
        request.fix(self.vars, "transaction_isolation", "REPEATABLE-READ");
        let is_read_only = request.plan.reads_only;
        let scope = self.txn.open_scope(is_read_only)?;
        let outcome = match self.take_snapshots(&request, &keyspaces_of(&request), shards).await {
            Ok(()) => read(self, &request).await,
            Err(failure) => Err(failure),
        };
        self.driver().close_scope(scope, outcome).await
    }

    /// On all shards of these keyspaces, or `only` on some. A shard keeps the snapshot that it has
    /// got, so after a failure a transaction that has done nothing begins anew, and any other is lost.
    async fn take_snapshots(
        &mut self,
        parent: &Request<'_>,
        keyspaces: &[Arc<str>],
        only: Option<&[&Arc<Shard>]>,
    ) -> Result<(), Failure> {
        let is_fresh = !self.txn.has_other_than(None);
        for tries in 1.. {
            let Err(failure) = self.try_snapshots(parent, keyspaces, only).await else { break };
            if !is_fresh || self.txn.check_alive().is_err() {
                for conn in self.conns.iter_mut().filter(|conn| self.txn.contains(conn.id)) {
                    conn.lease.set_broken();
                }
                return Err(self.driver().abort_on_broken_conns(failure));
            }
            self.driver().start_over().await;
            if failure.kind != FailureKind::ConnectionLost || tries == MAX_TRIES {
                return Err(failure);
            }
        }
        Ok(())
    }

    async fn try_snapshots(
        &mut self,
        parent: &Request<'_>,
        keyspaces: &[Arc<str>],
        only: Option<&[&Arc<Shard>]>,
    ) -> Result<(), Failure> {
        let plan_for = |name: &Arc<str>| Plan {
            keyspace: Some(name.clone()),
            ..Plan::new(Verb::Query, Default::default(), Default::default())
        };
        let plans = Vec::from_iter(keyspaces.iter().map(plan_for));
        let mut requests = Vec::new();
        let mut conns = Vec::new();
        // Nobody waits for a connection under the barrier.
        for plan in &plans {
            let mut request = self.request(parent.text, Bindings::None, plan, parent.view)?;
            request.inherit(self.vars, parent);
            request.tablet_type = parent.tablet_type;
            let all =
                request.targeted.map_or(request.serving().shards.as_slice(), std::slice::from_ref);
            let all = Vec::from_iter(all);
            let shards = only.unwrap_or(&all);
            let ids = match conns.is_empty() {
                true => self.connect_all(&request, shards, OnFailure::Stop).await?,
                // That would give up the connections of the other keyspaces to wait for a pool.
                false => {
                    let mut ids = Vec::new();
                    for shard in shards {
                        ids.push(Ok(self.connect(&request, shard).await?));
                    }
                    ids
                }
            };
            for id in ids {
                conns.push((requests.len(), id?));
            }
            requests.push(request);
        }
        let snapshot = self.caller.gate.directory.topology.snapshot();
        let mut primaries = Vec::new();
        for (_, id) in &conns {
            let conn = self.conns.get(*id)?;
            if conn.tablet_type == TabletType::Primary
                && snapshot.serving_xa().any(|id| *id == conn.shard.id)
            {
                primaries.push((ShardTag::of(&conn.shard.id), conn.lease.pool().clone()));
            }
        }
        let mut pass = None;
        if primaries.len() > 1 {
            let entering = self.client.unless_killed(self.caller.gate.barrier.enter(primaries));
            let entered = self.conns.all().lending_during(entering).await?;
            pass = Some(entered.map_err(|denial| match denial {
                Denial::Blocked(why) => no_snapshot(FailureKind::Unavailable, &why),
                Denial::Moved(why) => no_snapshot(FailureKind::ConnectionLost, &why),
            })?);
        }
        for (index, id) in &conns {
            self.open_snapshot(&requests[*index], *id).await?;
        }
        if let Some(pass) = pass
            && !pass.finish().await
        {
            let why = "a shard was too slow, or has failed, while commits were held";
            return Err(no_snapshot(FailureKind::ConnectionLost, why));
        }
        Ok(())
    }

    async fn open_snapshot(&mut self, request: &Request<'_>, id: ConnId) -> Result<(), Failure> {
        if !self.txn.contains(id) {
            return self.join(request, id, (true, Setup::InTurn)).await;
        }
        let snapshot = self.caller.gate.directory.topology.snapshot();
        let conn = self.conns.get_mut(id)?;
        if !snapshot.takes_xa(&conn.shard.id) {
            return Ok(());
        }
        let opened = conn.lease.execute(OPEN_SNAPSHOT).await;
        opened.map(drop).map_err(|failure| failure.before_statement(&conn.lease.label))
    }
}
