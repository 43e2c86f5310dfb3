//! A client's transaction over one or more shards. A shard joins at its first use, and shards
//! commit in turn; when one rolls back, all do.

use super::request::Request;
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ResultEnd;
use crate::routing::plan::Route;
use crate::sql::quote;
use crate::wire::error::{Code, ServerError};

const MAX_SAVEPOINTS: usize = 10_000;

#[derive(Debug, Default)]
pub struct Transaction {
    /// The statement that starts it on each shard, once the client has begun one.
    begin: Option<String>,
    /// `SET TRANSACTION` statements: for the next transaction, and for this one.
    next: Vec<Vec<u8>>,
    current: Vec<Vec<u8>>,
    savepoints: Vec<String>,
    /// A connection died under it. Nothing runs until the client has ended it.
    lost: bool,
    /// It is the gate's, and only gives one statement's reads a snapshot of each shard.
    only_reads: bool,
}

impl Transaction {
    pub fn is_read_only(&self) -> bool {
        self.begin.as_ref().is_some_and(|begin| begin.contains("READ ONLY"))
    }

    pub fn check_alive(&self) -> Result<(), ServerError> {
        if self.lost {
            return Err(Code::GENERAL.with("the transaction was rolled back when a shard's connection was lost; send ROLLBACK and start again"));
        }
        Ok(())
    }

    /// A statement outside a transaction was a transaction of its own.
    pub fn statement_over(&mut self, error: Option<&ServerError>) {
        // MySQL refuses such a write before its transaction starts.
        if error.is_some_and(|error| error.is(Code::READ_ONLY_TRANSACTION)) {
            self.next.append(&mut self.current);
        }
        self.current.clear();
    }

    /// Starts the transaction in which the gate wraps one statement.
    pub fn begin_for_statement(&mut self) {
        self.begin = Some("BEGIN".into());
    }

    pub fn begin_for_reading(&mut self) {
        self.begin_for_statement();
        self.only_reads = true;
    }

    pub fn has_savepoint(&self, name: &str) -> bool {
        self.savepoints.iter().any(|known| known == name)
    }
}

pub fn spans_shards() -> Failure {
    Code::NOT_SUPPORTED.with("this would make a transaction span shards, and routing.cross_shard_transactions is off").into()
}

impl Session {
    pub(super) fn in_transaction(&self) -> bool {
        let transaction = &self.state.transaction;
        transaction.begin.is_some() || transaction.lost || self.held.iter().any(|held| held.joined)
    }

    /// Whether the next statement is a transaction of its own.
    pub(super) fn autocommits(&self) -> bool {
        self.state.autocommit && !self.in_transaction()
    }

    pub(super) fn must_join(&self, request: &Request<'_>, index: usize) -> bool {
        let Transaction { next, current, .. } = &self.state.transaction;
        request.transactional
            && !self.held[index].joined
            && (self.in_transaction()
                || !self.state.autocommit
                || !next.is_empty()
                || !current.is_empty())
    }

    /// Brings a shard into the transaction as if it had been there from the start.
    pub(super) async fn join(
        &mut self,
        request: &Request<'_>,
        index: usize,
    ) -> Result<(), Failure> {
        let is_second = self.held.iter().any(|held| held.joined);
        if is_second
            && !self.state.transaction.only_reads
            && !self.gate.settings().cross_shard_transactions
            && !matches!(request.plan.route, Route::Broadcast(_))
        {
            return Err(spans_shards());
        }
        let (open, autocommit) = (self.in_transaction(), self.state.autocommit);
        let (transaction, held) = (&mut self.state.transaction, &mut self.held[index]);
        transaction.current.append(&mut transaction.next);
        for characteristic in &transaction.current {
            held.lease.dirty_owner = Some(self.state.token);
            held.lease.execute(characteristic).await?;
        }
        // With autocommit off MySQL begins by itself, but then a later shard that rolls back in its
        // first statement would look like one that never began. BEGIN would release table locks.
        let needs_begin = open
            || !(autocommit
                || (transaction.savepoints.is_empty() && transaction.current.is_empty()));
        if let Some(begin) = transaction
            .begin
            .as_deref()
            .or(needs_begin.then_some("BEGIN"))
            .filter(|_| !held.pins.locked_tables)
        {
            held.lease.execute(begin).await?;
        }
        for name in &transaction.savepoints {
            held.lease.execute(savepoint_sql("SAVEPOINT", name)).await?;
        }
        held.joined = held.lease.in_transaction();
        Ok(())
    }

    pub(super) fn lose_transaction(&mut self) {
        // Closing a connection rolls it back, and waits for no server.
        for held in self.held.iter_mut().filter(|held| held.joined) {
            (held.joined, held.lease.busy) = (false, true);
        }
        self.state.transaction = Transaction { lost: true, ..Transaction::default() };
        self.drop_broken();
    }

    pub(super) async fn begin(
        &mut self,
        read_only: Option<bool>,
        snapshot: bool,
    ) -> Result<(), Failure> {
        self.commit().await?;
        self.unlock_tables().await?;
        let access = read_only.map(|read_only| if read_only { "READ ONLY" } else { "READ WRITE" });
        let options: Vec<&str> =
            access.into_iter().chain(snapshot.then_some("WITH CONSISTENT SNAPSHOT")).collect();
        let transaction = &mut self.state.transaction;
        transaction.begin = Some(format!("START TRANSACTION {}", options.join(",")));
        transaction.current = std::mem::take(&mut transaction.next);
        Ok(())
    }

    pub(super) fn set_next_transaction(&mut self, sql: &[u8]) -> Result<(), ServerError> {
        if self.in_transaction() {
            return Err(Code::IN_TRANSACTION.with(
                "Transaction characteristics can't be changed while a transaction is in progress",
            ));
        }
        let next = &mut self.state.transaction.next;
        next.retain(|earlier| earlier != sql);
        next.drain(..next.len().saturating_sub(16));
        next.push(sql.to_vec());
        Ok(())
    }

    pub(super) async fn end(
        &mut self,
        commit: bool,
        chain: Option<bool>,
        release: Option<bool>,
    ) -> ExecResult {
        let completion = self.state.settings.get("completion_type");
        let (chain, release) = (
            chain.unwrap_or(completion == Some("CHAIN")),
            release.unwrap_or(completion == Some("RELEASE")),
        );
        let Transaction { begin, current, .. } = &self.state.transaction;
        let again = chain.then(|| Transaction {
            begin: begin.clone().or(Some("BEGIN".into())),
            current: current.clone(),
            ..Transaction::default()
        });
        if commit {
            self.commit().await?;
        } else {
            self.roll_back().await;
        }
        self.state.transaction = again.unwrap_or_default();
        self.client.closing |= release;
        Ok(ResultEnd::default())
    }

    fn take_transaction(&mut self) -> Transaction {
        let next = std::mem::take(&mut self.state.transaction.next);
        std::mem::replace(
            &mut self.state.transaction,
            Transaction { next, ..Transaction::default() },
        )
    }

    async fn end_on(&mut self, index: usize, verb: &str) -> Result<(), Failure> {
        let held = &mut self.held[index];
        (held.joined, held.wrote) = (false, false);
        let ended = held.lease.execute(format!("{verb} AND NO CHAIN NO RELEASE")).await;
        if ended.is_err() && !held.lease.busy {
            held.lease.busy = held.lease.execute("ROLLBACK AND NO CHAIN NO RELEASE").await.is_err();
        }
        ended.map(drop)
    }

    pub(super) async fn commit(&mut self) -> Result<(), Failure> {
        self.check_held_now()?;
        if self.take_transaction().lost {
            return Err(Code::DURING_COMMIT.with("nothing was committed: the transaction was rolled back when a shard's connection was lost").into());
        }
        let mut committed = Vec::new();
        while let Some(index) = self.held.iter().position(|held| held.joined && held.wrote) {
            let Err(mut failure) = self.end_on(index, "COMMIT").await else {
                committed.push(index);
                continue;
            };
            let rest: Vec<String> = self
                .held
                .iter()
                .filter(|held| held.joined && held.wrote)
                .map(|held| held.name())
                .collect();
            self.roll_back().await;
            if !committed.is_empty()
                || (failure.progress == Progress::OutcomeUnknown && !rest.is_empty())
            {
                let committed: Vec<String> =
                    committed.iter().map(|&index| self.held[index].name()).collect();
                let list = |names: &[String]| {
                    if names.is_empty() { "none".into() } else { names.join(", ") }
                };
                let (committed, rest, here) =
                    (list(&committed), list(&rest), self.held[index].name());
                metrics::counter!("shardgate_partial_commits_total").increment(1);
                tracing::error!(
                    committed,
                    failed = here,
                    rolled_back = rest,
                    "a transaction over several shards did not commit whole"
                );
                failure.error = Code::DURING_COMMIT.with(format!(
                    "the transaction did not commit whole. Committed on: {committed}. Failed on {here}: {}. Rolled back on: {rest}",
                    failure.error
                ));
            }
            return Err(failure);
        }
        // The shards that are left have only read; losing one of them now loses nothing.
        self.end_on_all("COMMIT").await;
        Ok(())
    }

    /// The implicit commit before DDL. MySQL makes none for a statement that does not parse.
    pub(super) async fn commit_before(&mut self, request: &Request<'_>) -> Result<(), Failure> {
        if self.held.iter().any(|held| held.joined) {
            self.check_syntax(request).await?;
        }
        self.commit().await
    }

    pub(super) async fn roll_back(&mut self) {
        self.take_transaction();
        self.end_on_all("ROLLBACK").await;
    }

    async fn end_on_all(&mut self, verb: &str) {
        while let Some(index) = self.held.iter().position(|held| held.joined) {
            drop(self.end_on(index, verb).await);
        }
    }

    /// `verb` is `SAVEPOINT`, `ROLLBACK TO` or `RELEASE SAVEPOINT`.
    pub(super) async fn savepoint(&mut self, verb: &str, name: &str) -> ExecResult {
        self.state.transaction.check_alive()?;
        let open = !self.autocommits();
        let names = &mut self.state.transaction.savepoints;
        match (verb, names.iter().position(|known| known == name)) {
            ("SAVEPOINT", _) if !open => return Ok(ResultEnd::default()),
            ("SAVEPOINT", _) if names.len() >= MAX_SAVEPOINTS || name.len() > 256 => {
                return Err(Code::LIMIT_REACHED
                    .with("a transaction may have 10,000 savepoints, with names of up to 256 bytes")
                    .into());
            }
            ("SAVEPOINT", _) => {
                names.retain(|known| known != name);
                names.push(name.into());
            }
            (_, None) => {
                return Err(Code::DOES_NOT_EXIST
                    .with(format!("SAVEPOINT {name} does not exist"))
                    .into());
            }
            (_, Some(position)) => names.truncate(position + usize::from(verb == "ROLLBACK TO")),
        }
        self.on_joined(&savepoint_sql(verb, name), |_| true).await.map(|()| ResultEnd::default())
    }

    /// Runs a savepoint statement on the chosen shards. If one fails, they no longer agree.
    pub(super) async fn on_joined(
        &mut self,
        sql: &str,
        chosen: impl Fn(&super::ShardConn) -> bool,
    ) -> Result<(), Failure> {
        for held in self.held.iter_mut().filter(|held| held.joined && chosen(held)) {
            if let Err(failure) = held.lease.execute(sql).await {
                held.lease.busy = true;
                return Err(self.abort_on_broken_conns(failure));
            }
        }
        Ok(())
    }
}

/// The name goes as ASCII, which every character set reads alike.
fn savepoint_sql(verb: &str, name: &str) -> String {
    format!("{verb} {}", quote::name(&name.escape_default().to_string()))
}
