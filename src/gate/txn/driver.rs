//! Runs the transaction machine's steps on a session's connections, tells it of those that break,
//! and words its outcomes. It decides nothing about the transaction.

use super::Transaction;
use super::atomic;
use super::ending::{Action, Ending, Manner, Outcome};
use super::machine::{
    Broadcast, Joining, Refusal, Reply, Savepoint, SavepointVerb, ScopeEnd, ScopeToken, Step,
    Writing,
};
use crate::backend::connection::Setup;
use crate::backend::decisions::OPEN_SNAPSHOT;
use crate::backend::failure::{Failure, FailureKind, Operation, Progress};
use crate::cold::cold;
use crate::gate::client::Client;
use crate::gate::conns::{ConnId, ShardConns};
use crate::gate::session::caller::Caller;
use crate::gate::session::diagnostics::Diagnostics;
use crate::sql::control::transaction::Characteristic;
use crate::sql::quote;
use crate::wire::error::Code;
use crate::xa::Xid;

pub struct TxnDriver<'a> {
    pub txn: &'a mut Transaction,
    pub conns: &'a mut ShardConns,
    /// It is disconnected when state that it relies on is lost.
    pub client: &'a mut Client,
    pub caller: &'a Caller,
    pub diagnostics: &'a mut Diagnostics,
}

/// What has gone with the connections that broke.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Loss {
    Transaction,
    SessionState,
}

impl Loss {
    fn words(self) -> &'static str {
        match self {
            Self::Transaction => "the transaction is rolled back; send ROLLBACK",
            Self::SessionState => {
                "this session's temporary tables or locks are lost, so it is closed"
            }
        }
    }
}

pub fn spans_shards() -> Failure {
    Refusal::SpansShards.into()
}

fn transaction_lost(code: Code, words: &str) -> Failure {
    Failure::new(FailureKind::TransactionLost, code.with(words)).with_progress(Progress::Undone)
}

fn nothing_committed() -> Failure {
    let words =
        "nothing was committed: the transaction was rolled back when a shard's connection was lost";
    transaction_lost(Code::DURING_COMMIT, words).during(Operation::Commit)
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let (code, words) = match refusal {
            Refusal::Lost => {
                let words = "the transaction was rolled back when a shard's connection was lost; send ROLLBACK and start again";
                return transaction_lost(Code::GENERAL, words);
            }
            Refusal::SpansShards => (
                Code::NOT_SUPPORTED,
                "this would make a transaction span shards, and transaction_mode is SINGLE or routing.cross_shard_transactions is off",
            ),
            Refusal::NotAtomic(obstacle) => {
                let words = format!(
                    "transaction_mode is TWOPC, and with this write the transaction could not commit atomically: {}",
                    obstacle.words()
                );
                return Code::NOT_SUPPORTED.with(words).into();
            }
            Refusal::Divides(obstacle) => {
                let words = format!(
                    "a transaction that moves a row to another shard must commit atomically, and with this write it could not: {}",
                    obstacle.words()
                );
                return Code::NOT_SUPPORTED.with(words).into();
            }
            Refusal::InTransaction => (
                Code::IN_TRANSACTION,
                "Transaction characteristics can't be changed while a transaction is in progress",
            ),
            Refusal::NoSuchSavepoint => (Code::DOES_NOT_EXIST, "SAVEPOINT does not exist"),
            Refusal::TooManySavepoints => (
                Code::LIMIT_REACHED,
                "a transaction may have 10,000 savepoints, with names of up to 256 bytes",
            ),
        };
        code.with(words).into()
    }
}

fn sql(step: &Step) -> Vec<u8> {
    match step {
        Step::Characteristic(sql) => sql.clone(),
        Step::Begin { read_only, snapshot } => {
            let access = read_only.map(|only| if only { "READ ONLY" } else { "READ WRITE" });
            let options: Vec<&str> =
                access.into_iter().chain(snapshot.then_some("WITH CONSISTENT SNAPSHOT")).collect();
            format!("START TRANSACTION {}", options.join(",")).into()
        }
        Step::StartBranch { xid, .. } => format!("XA START {xid}").into(),
        Step::Savepoint(verb, savepoint) => {
            let verb = match verb {
                SavepointVerb::Set => "SAVEPOINT",
                SavepointVerb::RollBackTo => "ROLLBACK TO",
                SavepointVerb::Release => "RELEASE SAVEPOINT",
            };
            let name = match savepoint {
                // The name goes as ASCII, which every character set reads alike.
                Savepoint::Client(name) => name.escape_default().to_string(),
                Savepoint::Scope(depth) => format!("_shardgate_statement_{depth}"),
                Savepoint::Call => "_shardgate_call".into(),
            };
            format!("{verb} {}", quote::name(&name)).into()
        }
    }
}

impl TxnDriver<'_> {
    /// Runs steps that come before a statement. A connection that fails in one is given up, since
    /// the machine takes them as done.
    pub(super) async fn run_steps(&mut self, id: ConnId, steps: Vec<Step>) -> Result<(), Failure> {
        let lease = &mut self.conns.get_mut(id)?.lease;
        for step in steps {
            let run = async {
                if matches!(step, Step::StartBranch { read_only: Some(false), .. }) {
                    lease.execute("SET TRANSACTION READ WRITE").await?;
                }
                lease.execute(sql(&step)).await?;
                if matches!(step, Step::StartBranch { snapshot: true, .. }) {
                    lease.execute(OPEN_SNAPSHOT).await?;
                }
                Ok::<_, Failure>(())
            };
            if let Err(failure) = run.await {
                lease.set_broken();
                return Err(failure.before_statement(&lease.label));
            }
        }
        Ok(())
    }

    /// `session` marks the connection if the join leaves anything on it.
    pub async fn join(
        &mut self,
        id: ConnId,
        session: u64,
        joining: Joining,
        setup: Setup,
    ) -> Result<(), Failure> {
        let conn = self.conns.get_mut(id)?;
        let steps =
            self.txn.join(id, Joining { locks_tables: conn.pins.locked_tables, ..joining })?;
        if matches!(steps.first(), Some(Step::Characteristic(_))) {
            conn.lease.dirty_owner = Some(session);
        }
        if let ([step @ Step::Begin { snapshot: false, .. }], Setup::WithRead) = (&steps[..], setup)
        {
            return conn.lease.set_up(sql(step), setup).await;
        }
        self.run_steps(id, steps).await.inspect_err(|_| self.txn.withdraw(id))
    }

    pub async fn before_write(&mut self, id: ConnId, write: Writing) -> Result<(), Failure> {
        let steps = self.txn.before_write(id, write)?;
        if steps.is_empty() { Ok(()) } else { cold(self.run_steps(id, steps)).await }
    }

    /// Sets the savepoint that [`Self::check_after_call`] looks for.
    pub async fn mark_before_call(&mut self, id: ConnId) -> Result<(), Failure> {
        self.run_steps(id, vec![Step::Savepoint(SavepointVerb::Set, Savepoint::Call)]).await
    }

    /// Fails, with all participants rolled back, if this one has rolled back during the CALL. It
    /// clears the connection's warnings, so they must have been read.
    pub async fn check_after_call(&mut self, id: ConnId) -> Result<(), Failure> {
        let conn = self.conns.get_mut(id)?;
        let release = sql(&Step::Savepoint(SavepointVerb::Release, Savepoint::Call));
        let Err(failure) = conn.lease.execute(release).await else { return Ok(()) };
        if !failure.error.is(Code::DOES_NOT_EXIST) {
            // Nothing tells whether its earlier work is still there, so it must not commit.
            conn.lease.set_broken();
            return Err(failure);
        }
        let words = format!(
            "Deadlock or lock error on shard {} during the procedure; the transaction is rolled back on all shards; try restarting transaction",
            conn.name()
        );
        self.roll_back().await;
        Err(Code::DEADLOCK.with(words).into())
    }

    /// Ends the transaction on the other participants if a statement has ended it on this one.
    pub async fn handle_reply(&mut self, id: ConnId, reply: Reply) -> Result<(), Failure> {
        match self.txn.handle_reply(id, reply) {
            Some(ending) => cold(self.run_ending(ending)).await,
            None => Ok(()),
        }
    }

    pub async fn commit(&mut self) -> Result<(), Failure> {
        self.check_conns()?;
        let ending = self.txn.commit().map_err(|_| nothing_committed())?;
        self.run_ending(ending).await
    }

    pub async fn roll_back(&mut self) {
        let ending = self.txn.roll_back();
        // A rollback cannot fail: a connection that does not answer is closed.
        drop(self.run_ending(ending).await);
    }

    /// See [`Transaction::start_over`]. Connections that nothing else holds go back.
    pub async fn start_over(&mut self) {
        let ending = self.txn.start_over();
        drop(self.run_ending(ending).await);
        self.release_free();
    }

    async fn run_ending(&mut self, mut ending: Ending<ConnId>) -> Result<(), Failure> {
        let manner = std::mem::replace(&mut ending.manner, Manner::InTurn);
        let mut atomic = Ok(());
        if let Manner::Atomic(transaction, protocol) = &manner {
            atomic = cold(self.commit_atomically(*transaction, protocol.clone(), &ending)).await;
            ending.handle_two_phase(protocol);
        }
        let mut cause = None;
        while let Some((action, id)) = ending.poll_action() {
            let result = match ending.xid(id) {
                Some(xid) => cold(self.end_branch(id, xid, action)).await,
                None => self.end_on(id, action).await,
            };
            if ending.handle_answer(atomic::answer(action == Action::Commit, &result)) {
                cause = result.err();
            }
        }
        if let Manner::Hindered(obstacle) = manner {
            obstacle.counter().increment(1);
            let words = format!(
                "the transaction commits shard by shard, not atomically: {}",
                obstacle.words()
            );
            self.diagnostics.for_end.push(Code::GENERAL.with(words));
        }
        let Some(cause) = cause else { return atomic };
        let failure = match ending.outcome() {
            Outcome::Split { committed, failed, rolled_back } => {
                self.report_split(&committed, failed, &rolled_back, &cause)
            }
            _ => cause,
        };
        Err(failure.during(Operation::Commit))
    }

    async fn end_on(&mut self, id: ConnId, action: Action) -> Result<(), Failure> {
        const ROLLBACK: &str = "ROLLBACK AND NO CHAIN NO RELEASE";
        let (conn, others) = self.conns.split(id)?;
        let lease = &mut conn.lease;
        if !lease.is_idle() {
            return Err(lease.unsent("connection lost"));
        }
        let sql = match action {
            Action::Commit => "COMMIT AND NO CHAIN NO RELEASE",
            Action::RollBack => ROLLBACK,
        };
        let ended = others.lending_during(lease.execute(sql)).await;
        if ended.is_err() && lease.execute(ROLLBACK).await.is_err() {
            lease.set_broken();
        }
        ended.map(drop)
    }

    /// Ends a branch that is not prepared.
    async fn end_branch(&mut self, id: ConnId, xid: Xid, action: Action) -> Result<(), Failure> {
        let (conn, others) = self.conns.split(id)?;
        let lease = &mut conn.lease;
        if !lease.is_idle() {
            return Err(lease.unsent("connection lost"));
        }
        let roll_back = format!("XA ROLLBACK {xid}");
        let last = match action {
            Action::Commit => &format!("XA COMMIT {xid} ONE PHASE"),
            Action::RollBack => &roll_back,
        };
        let ended =
            others.lending_during(lease.query_together(&[&format!("XA END {xid}"), last])).await;
        // After a deadlock, XA END fails and XA ROLLBACK does not.
        if ended.is_err() {
            let failure = lease.execute(roll_back).await.err();
            let is_over = failure.is_none_or(|failure| failure.error.is(Code::XA_UNKNOWN_XID));
            if !is_over || lease.execute("DO 0").await.is_err() || lease.in_transaction() {
                lease.set_broken();
            }
        }
        ended.map(drop)
    }

    fn report_split(
        &self,
        committed: &[ConnId],
        failed: ConnId,
        rolled_back: &[ConnId],
        cause: &Failure,
    ) -> Failure {
        let progress =
            if committed.is_empty() { Progress::OutcomeUnknown } else { Progress::Partial };
        let [committed, failed, rolled_back] = [committed, &[failed], rolled_back].map(|ids| {
            let names: Vec<String> =
                ids.iter().filter_map(|id| Some(self.conns.get(*id).ok()?.name())).collect();
            if names.is_empty() { "none".into() } else { names.join(", ") }
        });
        metrics::counter!("shardgate_partial_commits_total").increment(1);
        tracing::error!(
            committed,
            failed,
            rolled_back,
            "a transaction over several shards did not commit whole"
        );
        let error = Code::DURING_COMMIT.with(format!(
            "the transaction did not commit whole. Committed on: {committed}. Failed on {failed}: {}. Rolled back on: {rolled_back}",
            cause.to_wire()
        ));
        let mut failure = Failure::new(cause.kind, error).with_progress(progress);
        failure.origin = cause.origin;
        failure
    }

    /// The client's `BEGIN`, which commits the transaction before it and releases table locks.
    pub async fn begin(&mut self, read_only: Option<bool>, snapshot: bool) -> Result<(), Failure> {
        self.commit().await?;
        self.unlock_tables().await?;
        Ok(self.txn.begin(read_only, snapshot)?)
    }

    /// The client's `COMMIT` or `ROLLBACK`.
    pub async fn end(&mut self, commit: bool, chain: bool) -> Result<(), Failure> {
        let successor = chain.then(|| self.txn.successor());
        if commit {
            self.commit().await?;
        } else {
            self.roll_back().await;
        }
        if chain {
            // As for BEGIN.
            self.unlock_tables().await?;
        }
        self.txn.resume(successor);
        Ok(())
    }

    /// As in MySQL, autocommit stays off if the commit for turning it on fails.
    pub async fn set_autocommit(&mut self, on: bool) -> Result<(), Failure> {
        if on && !self.txn.autocommit() {
            self.commit().await?;
        }
        Ok(self.txn.set_autocommit(on)?)
    }

    pub fn set_next(&mut self, characteristic: Characteristic) -> Result<(), Failure> {
        Ok(self.txn.set_next(characteristic)?)
    }

    pub async fn unlock_tables(&mut self) -> Result<(), Failure> {
        if self.conns.any(|conn| conn.pins.locked_tables) {
            self.commit().await?;
            self.conns.unlock_tables().await;
        }
        Ok(())
    }

    pub async fn savepoint(&mut self, verb: SavepointVerb, name: &str) -> Result<(), Failure> {
        match self.txn.savepoint(verb, name) {
            Ok(broadcast) => self.run_on_all(broadcast).await,
            Err(Refusal::NoSuchSavepoint) => {
                Err(Code::DOES_NOT_EXIST.with(format!("SAVEPOINT {name} does not exist")).into())
            }
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// If one participant fails in the step they no longer agree, so the transaction is lost.
    async fn run_on_all(&mut self, (step, ids): Broadcast<ConnId>) -> Result<(), Failure> {
        let sql = sql(&step);
        for id in ids {
            let lease = &mut self.conns.get_mut(id)?.lease;
            if let Err(failure) = lease.execute(&sql).await {
                lease.set_broken();
                return Err(self.abort_on_broken_conns(failure));
            }
        }
        Ok(())
    }

    /// Closes a statement scope, given how its work went. A failure undoes all of that work.
    pub async fn close_scope<T>(
        &mut self,
        token: ScopeToken,
        outcome: Result<T, Failure>,
    ) -> Result<T, Failure> {
        let outcome = outcome
            .map_err(|failure| self.abort_on_broken_conns(failure))
            .and_then(|value| self.check_conns().map(|()| value));
        if !self.end_scope(token, outcome.is_ok()).await? {
            return outcome;
        }
        outcome.map_err(|failure| match failure.progress {
            Progress::OutcomeUnknown => {
                let words =
                    "a connection was lost; the statement is undone, and nothing was committed";
                let mut undone = Failure::new(failure.kind, Code::GENERAL.with(words));
                undone.origin = failure.origin;
                undone.with_progress(Progress::Undone).during(failure.operation)
            }
            _ => failure,
        })
    }

    /// Undoes the work of a scope in which nothing has failed.
    pub async fn undo_scope(&mut self, token: ScopeToken) -> Result<(), Failure> {
        match self.check_conns() {
            Ok(()) => self.end_scope(token, false).await.map(drop),
            lost => self.close_scope(token, lost).await,
        }
    }

    /// Returns whether that took anything of the shards.
    async fn end_scope(&mut self, token: ScopeToken, keep: bool) -> Result<bool, Failure> {
        match self.txn.close_scope(token, keep).map_err(|_| nothing_committed())? {
            ScopeEnd::Nothing => return Ok(false),
            ScopeEnd::Undo(broadcast) => self.run_on_all(broadcast).await?,
            ScopeEnd::End(ending) => self.run_ending(ending).await?,
        }
        Ok(true)
    }

    /// Closes the broken connections, and with a participant among them all the others too.
    #[cold]
    pub(super) fn close_broken(&mut self) -> Option<Loss> {
        let mut loss = None;
        while let Some(id) = self.conns.find(|conn| conn.lease.is_broken()) {
            let is_clients = !self.txn.is_for_one_statement();
            let others = self.txn.handle_broken(id);
            if others.is_some() && is_clients {
                loss = loss.or(Some(Loss::Transaction));
            }
            // Closing a connection rolls it back, and waits for no server.
            for closed in others.into_iter().flatten().chain([id]) {
                if self.conns.close(closed).is_some_and(|pins| pins.hold_state()) {
                    loss = Some(Loss::SessionState);
                    self.client.close_after_reply();
                }
            }
        }
        loss
    }

    /// Gives up whatever depended on connections that have broken, and says so in the failure.
    pub fn abort_on_broken_conns(&mut self, failure: Failure) -> Failure {
        match self.close_broken() {
            Some(loss) => failure.noting(loss.words()),
            None => failure,
        }
    }

    /// Notices a connection that has closed since its last use, before anything relies on it.
    pub fn check_conns(&mut self) -> Result<(), Failure> {
        let Some(shard) = self.conns.notice_closed() else { return Ok(()) };
        match self.close_broken() {
            Some(loss @ Loss::SessionState) => {
                let words = format!("shard {shard}: connection lost; {}", loss.words());
                Err(Failure::new(FailureKind::Unavailable, Code::GENERAL.with(words))
                    .with_progress(Progress::NotSent))
            }
            _ => Ok(()),
        }
    }

    /// The client's statement is over, and no reply is due: see [`Transaction::end_statement`].
    pub fn end_statement(&mut self, never_began: bool) {
        self.conns.give_up_unread();
        if self.conns.any(|conn| conn.lease.is_broken()) {
            self.close_broken();
        }
        self.txn.end_statement(never_began);
        self.conns.release_free(|id| self.txn.contains(id));
        self.conns.stamp_writes(self.txn.has_written());
    }

    /// Gives back every connection that neither the transaction nor other state holds.
    pub fn release_free(&mut self) {
        if self.conns.any(|conn| conn.lease.is_broken()) {
            self.close_broken();
        }
        self.conns.release_free(|id| self.txn.contains(id));
    }
}
