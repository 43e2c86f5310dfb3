//! Carries out an atomic commit on a session's connections, and finds out beforehand which of them can
//! take part in one. [`TwoPhase`] decides.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::TxnDriver;
use super::ending::Ending;
use super::obstacle::Obstacle;
use crate::backend::access::Permission;
use crate::backend::decisions::{self, HEARTBEAT, RIGHTS_CHECK};
use crate::backend::failure::{Failure, FailureKind, Operation, Progress};
use crate::backend::pool::Lease;
use crate::clock;
use crate::fault;
use crate::gate::conns::{ConnId, ShardConn};
use crate::health::shard::Shard;
use crate::topology::features::Feature;
use crate::topology::names::TabletType;
use crate::wire::error::Code;
use crate::xa::two_phase::{Action, Answer, Outcome, TwoPhase};
use crate::xa::{ShardTag, TransactionId, Xid};

/// How long a client waits for the resolver to commit a branch whose connection was lost.
const RESOLVER_LIMIT: Duration = Duration::from_secs(10);
/// These keep a connection from being asked for its rights.
const CANNOT_ASK: [Code; 2] = [Code::TOO_MANY_STATEMENTS, Code::READ_ONLY_TRANSACTION];
const POLL: Duration = Duration::from_millis(20);

/// `record` is the statement that inserts the decision, and `xid` is a branch's.
async fn run(
    lease: &mut Lease,
    action: Action,
    record: &str,
    xid: Option<Xid>,
) -> Result<(), Failure> {
    if action == Action::Abandon || !lease.is_idle() {
        return Err(lease.unsent("connection lost"));
    }
    // Outside a transaction the row would commit by itself, and decide for the branches alone.
    if action == Action::Record && !lease.in_transaction() {
        return Err(lease.unsent("it has left the transaction"));
    }
    fault::commit_point();
    lease.link.interrupt.set_abort_on_stall(true);
    let xid = xid.map(|xid| xid.to_string()).unwrap_or_default();
    let sql = match action {
        Action::Prepare => return prepare(lease, &xid).await,
        Action::Record => record,
        Action::Commit => "COMMIT AND NO CHAIN NO RELEASE",
        Action::RollBack | Action::Abandon => "ROLLBACK AND NO CHAIN NO RELEASE",
        Action::CommitBranch => &format!("XA COMMIT {xid}"),
        Action::RollBackBranch => &format!("XA ROLLBACK {xid}"),
    };
    match lease.execute(sql).await {
        Ok(_) => Ok(()),
        Err(failure) if matches!(action, Action::Record | Action::Commit) => Err(failure),
        Err(failure) => {
            lease.set_broken();
            Err(failure)
        }
    }
}

async fn prepare(lease: &mut Lease, xid: &str) -> Result<(), Failure> {
    const IS_FENCED: &str = "SELECT CAST(@@global.read_only AS BINARY) LIMIT 1";
    let statements = [&format!("XA END {xid}"), &format!("XA PREPARE {xid}"), IS_FENCED];
    match lease.query_together(&statements).await?.cell(0) {
        Some(b"0") => Ok(()),
        _ => Err(Failure::from_tablet(Code::READ_ONLY.with("its server has become read-only"))),
    }
}

pub(super) fn answer(is_commit: bool, outcome: &Result<(), Failure>) -> Answer {
    match outcome {
        Ok(()) => Answer::Done,
        // MySQL can report an error after it has committed, as when its binlog fails.
        Err(failure) if is_commit && failure.progress == Progress::Rejected => {
            if failure.is_fenced() { Answer::NotDone } else { Answer::Unknown }
        }
        Err(failure) if failure.progress == Progress::OutcomeUnknown => Answer::Unknown,
        Err(_) => Answer::NotDone,
    }
}

/// Runs until no shard is `awaited` any more. While those answer their probes, it shows the resolver
/// that the gate of a branch is alive, so that a large transaction may take its time.
async fn keep_alive(
    conn: &mut ShardConn,
    is_branch: bool,
    awaited: &watch::Sender<Vec<Arc<Shard>>>,
) {
    let mut left = awaited.subscribe();
    while timeout(HEARTBEAT, left.wait_for(Vec::is_empty)).await.is_err() {
        conn.lease.lend_slot();
        let are_up = awaited.borrow().iter().all(|shard| shard.healthy_primary().is_some());
        if is_branch && are_up && conn.lease.is_idle() {
            // If it has broken, the next action finds that.
            drop(conn.lease.execute("DO 0").await);
        }
    }
}

impl TxnDriver<'_> {
    /// Chooses the decider if there is none. Returns the number of the connection that is to be a
    /// branch, or why it cannot be one. `needs_temporary` is whether the statement that it joins for
    /// may use a temporary table.
    pub async fn ready_branch(
        &mut self,
        id: ConnId,
        needs_temporary: bool,
    ) -> Result<Result<u32, Obstacle>, Failure> {
        while let Some(candidate) = self.txn.poll_candidate() {
            if let Err(obstacle) = self.check_fitness(candidate).await? {
                self.txn.pass_over(candidate, obstacle);
                continue;
            }
            let conn = self.conns.get(candidate)?;
            let began = clock::epoch_seconds() as u32;
            let decider = ShardTag::of(&conn.shard.id);
            let transaction =
                TransactionId::new(began, decider, conn.lease.thread_id, rand::random());
            let is_idle = conn.lease.is_idle() && !conn.lease.in_transaction();
            let begin = self.txn.set_decider(candidate, transaction, is_idle);
            self.run_steps(candidate, Vec::from_iter(begin)).await?;
        }
        let fitness = self.check_fitness(id).await?;
        let ShardConn { pins, lease, .. } = self.conns.get(id)?;
        Ok(match fitness {
            Ok(()) if needs_temporary || pins.temporary_tables || pins.are_opaque() => {
                Err(Obstacle::TemporaryTables)
            }
            Ok(()) if lease.in_transaction() => Err(Obstacle::StoredProgram),
            fitness => fitness.map(|()| lease.thread_id),
        })
    }

    /// What a decider and a branch both need.
    async fn check_fitness(&mut self, id: ConnId) -> Result<Result<(), Obstacle>, Failure> {
        let topology = &self.caller.gate.directory.topology;
        let conn = self.conns.get_mut(id)?;
        let may_write = conn.tablet_type == TabletType::Primary
            && self.caller.account.permission(&conn.keyspace) == Some(Permission::ReadWrite);
        let obstacle = if !topology.all_gates_know(Feature::AtomicCommit) {
            Obstacle::OlderGate
        } else if !topology.snapshot().takes_xa(&conn.shard.id) {
            Obstacle::UnfitShard
        } else if conn.pins.locked_tables {
            Obstacle::LockedTables
        } else if !may_write {
            Obstacle::Privilege
        } else if conn.lease.may_decide || !conn.lease.is_idle() {
            // One that is giving rows cannot be asked. If it lacks the rights, the commit fails whole.
            return Ok(Ok(()));
        } else {
            let lease = &mut conn.lease;
            match lease.prepare(RIGHTS_CHECK.as_bytes()).await {
                Ok(prepared) => {
                    lease.close_statement(prepared.head.id);
                    lease.may_decide = true;
                    return Ok(Ok(()));
                }
                Err(failure) if failure.error.is_about_access() => Obstacle::Privilege,
                Err(failure) if CANNOT_ASK.iter().any(|code| failure.error.is(*code)) => {
                    return Ok(Ok(()));
                }
                Err(failure) => {
                    lease.set_broken();
                    return Err(failure.before_statement(&lease.label));
                }
            }
        };
        Ok(Err(obstacle))
    }

    pub(super) async fn commit_atomically(
        &mut self,
        transaction: TransactionId,
        mut protocol: TwoPhase<ConnId>,
        ending: &Ending<ConnId>,
    ) -> Result<(), Failure> {
        let shard_of = |id: &ConnId| Ok((*id, self.conns.get(*id)?.shard.clone()));
        let shards = protocol.branches.iter().map(shard_of).collect::<Result<Vec<_>, Failure>>()?;
        let tags = shards.iter().map(|(_, shard)| ShardTag::of(&shard.id));
        let record = decisions::record_commit(transaction, tags);
        let mut failures = Vec::new();
        let outcome = loop {
            if let Some(outcome) = protocol.outcome() {
                break outcome;
            }
            let actions = protocol.poll_actions();
            let results = self.side_by_side(&actions, &protocol.branches, &record, ending).await;
            let mut answers = Vec::new();
            for ((action, id), result) in actions.into_iter().zip(results) {
                answers.push(answer(action == Action::Commit, &result));
                if let Err(failure) = result {
                    failures.push((id, self.conns.get(id)?.name(), failure));
                }
            }
            protocol.handle_answers(&answers);
        };
        let label = match outcome {
            Outcome::Committed { .. } => "committed",
            Outcome::RolledBack { .. } => "rolled_back",
            Outcome::Unknown => "unknown",
        };
        metrics::counter!("shardgate_atomic_commits_total", "outcome" => label).increment(1);
        if failures.is_empty() {
            return Ok(());
        }
        // The resolver takes a branch as soon as its connection has gone.
        self.close_broken();
        let waking = shards.clone();
        tokio::spawn(async move {
            sleep(POLL).await;
            waking.iter().for_each(|(_, shard)| shard.wake_controller());
        });
        let (words, progress, cause) = match outcome {
            Outcome::Committed { unfinished } => {
                let left = shards.iter().filter(|(id, _)| unfinished.contains(id));
                self.await_resolver(transaction, left.map(|(_, shard)| &**shard)).await;
                return Ok(());
            }
            Outcome::RolledBack { cause } => (
                "nothing was committed, and the transaction is rolled back".into(),
                Progress::Undone,
                *cause,
            ),
            Outcome::Unknown => {
                let words = format!(
                    "the transaction is committed on all of its shards or on none; ask with SHOW TRANSACTION STATUS FOR '{transaction}'"
                );
                (words, Progress::OutcomeUnknown, protocol.decider)
            }
        };
        let (name, cause) = match failures.iter().find(|(id, ..)| *id == cause) {
            Some((_, name, failure)) => (name.as_str(), failure.error.to_string()),
            None => ("", String::new()),
        };
        let error = Code::DURING_COMMIT
            .with(format!("{words}. Shard {name} failed in the commit: {cause}"));
        Err(Failure::new(FailureKind::TransactionLost, error)
            .with_progress(progress)
            .during(Operation::Commit))
    }

    /// Returns the result of each action, in their order.
    async fn side_by_side(
        &mut self,
        actions: &[(Action, ConnId)],
        branches: &[ConnId],
        record: &str,
        ending: &Ending<ConnId>,
    ) -> Vec<Result<(), Failure>> {
        let shards =
            actions.iter().filter_map(|(_, id)| Some(self.conns.get(*id).ok()?.shard.clone()));
        let awaited = &watch::Sender::new(Vec::from_iter(shards));
        let on_conn = async |conn: &mut ShardConn| {
            let mut result = None;
            if let Some(&(action, id)) = actions.iter().find(|(_, id)| *id == conn.id) {
                result = Some((id, run(&mut conn.lease, action, record, ending.xid(id)).await));
                awaited.send_modify(|shards| {
                    let own = shards.iter().position(|shard| Arc::ptr_eq(shard, &conn.shard));
                    own.map(|index| shards.swap_remove(index));
                });
            }
            let is_branch = branches.contains(&conn.id);
            keep_alive(conn, is_branch, awaited).await;
            result
        };
        let mut results = join_all(self.conns.iter_mut().map(&on_conn)).await;
        let lost = || Err(Failure::unanswered("a shard", "it was closed"));
        let result_of = |(_, id): &(Action, ConnId)| {
            let own = results.iter_mut().find_map(|result| result.take_if(|(own, _)| own == id));
            own.map_or_else(lost, |(_, result)| result)
        };
        actions.iter().map(result_of).collect()
    }

    /// Waits until the client could read its own writes on these shards, or else warns it.
    async fn await_resolver(
        &mut self,
        transaction: TransactionId,
        shards: impl Iterator<Item = &Shard>,
    ) {
        let directory = &self.caller.gate.directory;
        let is_resolved = async |shard: &Shard| {
            let prepared = decisions::prepared(&mut directory.primary(shard).await?).await?;
            anyhow::Ok(prepared.iter().all(|xid| xid.transaction != transaction))
        };
        let wait = async {
            for shard in shards {
                while !is_resolved(shard).await.unwrap_or(false) {
                    shard.wake_controller();
                    sleep(POLL).await;
                }
            }
        };
        if self.conns.all().lending_during(timeout(RESOLVER_LIMIT, wait)).await.is_err() {
            let words = "the transaction is committed, but a shard does not show it yet; see `shardgate transactions list`";
            self.diagnostics.for_end.push(Code::GENERAL.with(words));
        }
    }
}
