//! Statements that go to several shards beside the session's transaction, so that they see the newest
//! rows, and the locks that they take end with them. They must wait for no lock that could be that
//! transaction's own.

use std::sync::Arc;

use super::{Executor, OnFailure, Scratch};
use crate::backend::failure::{Failure, FailureKind, Progress};
use crate::gate::conns::ConnId;
use crate::gate::session::request::{Membership, Request};
use crate::health::shard::Shard;
use crate::wire::command;
use crate::wire::rows::Rows;

/// The failure of one of them leaves the session as it was.
pub type Answers = Vec<Result<Rows, Failure>>;

impl Executor<'_> {
    /// For the keyspace's tables. Under `LOCK TABLES` they go on the session's own connections, since no
    /// other could read those.
    pub async fn ask_aside(
        &mut self,
        request: &Request<'_>,
        questions: &[(&Arc<Shard>, Vec<u8>)],
    ) -> Result<Answers, Failure> {
        match self.has_locked_tables() {
            true => self.aside(&request.with_membership(Membership::Joins), questions).await,
            false => self.run_on_sidecar(request, questions).await,
        }
    }

    /// For the gate's own tables, which no client has locked.
    pub async fn run_on_sidecar(
        &mut self,
        request: &Request<'_>,
        statements: &[(&Arc<Shard>, Vec<u8>)],
    ) -> Result<Answers, Failure> {
        self.aside(&request.with_membership(Membership::Autocommits), statements).await
    }

    async fn aside(
        &mut self,
        request: &Request<'_>,
        statements: &[(&Arc<Shard>, Vec<u8>)],
    ) -> Result<Answers, Failure> {
        let (mut answers, mut free) = (Vec::new(), Vec::new());
        for (number, (shard, sql)) in statements.iter().enumerate() {
            let is_busy = |id: &ConnId| {
                request.membership == Membership::Autocommits
                    && (self.txn.contains(*id)
                        || self.conns.get(*id).is_ok_and(|own| own.pins.locked_tables))
            };
            match self.conns.find_for(request, shard).filter(is_busy) {
                Some(beside) => {
                    answers.push((number, self.on_scratch_beside(request, beside, sql).await?))
                }
                None => free.push(number),
            }
        }
        let shards = Vec::from_iter(free.iter().map(|&number| statements[number].0));
        let ids = self.connect_all(request, &shards, OnFailure::Stop).await?;
        let ids: Vec<ConnId> = ids.into_iter().collect::<Result<_, _>>()?;
        let mut sent = Vec::new();
        for (&number, &id) in free.iter().zip(&ids) {
            if let Some(trace) = &mut self.vars.diagnostics.trace {
                trace.begin_as("lookup".into(), self.conns.get(id)?, &statements[number].1);
            }
            let lease = self.lease(id)?;
            lease.link.out.command(command::QUERY, &statements[number].1);
            sent.push(lease.send().await);
        }
        let mut replies = Vec::new();
        for (sent, &id) in sent.into_iter().zip(&ids) {
            replies.push(match sent {
                Ok(()) => self.lease(id)?.answer().await.map(|(rows, _)| rows),
                Err(failure) => Err(failure),
            });
        }
        for ((number, id), reply) in free.into_iter().zip(ids).zip(replies) {
            self.count_exchange(request, id, reply.is_err());
            if self.has_state(id)
                && reply.as_ref().is_err_and(|own| own.progress != Progress::Rejected)
            {
                return self.end_question(id, reply).await.map(|_| Vec::new());
            } else if self.lease(id)?.is_broken() {
                self.discard(id);
            }
            answers.push((number, reply));
        }
        self.release_free();
        answers.sort_by_key(|(number, _)| *number);
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }

    async fn on_scratch_beside(
        &mut self,
        request: &Request<'_>,
        beside: ConnId,
        sql: &[u8],
    ) -> Result<Result<Rows, Failure>, Failure> {
        // A gather that waited for a second such connection could be waiting for itself.
        let lease = &self.conns.get(beside)?.lease;
        if self.conns.has_scratch()
            && !lease.pool().scratch().has_room(self.conns.claim(self.caller))
        {
            let why = "all connections for gathers are in use; raise backend.pool_size";
            return Ok(Err(Failure::not_sent(FailureKind::Unavailable, &lease.label, why)));
        }
        let ask = async |exec: &mut Self, scratch: &mut Scratch| {
            let id = exec.lend_scratch(request, scratch).await?;
            Ok(exec.lease(id)?.query(sql).await.map(|(rows, _)| rows))
        };
        match self.with_scratch_beside(request, beside, ask).await {
            Err(failure) if failure.kind == FailureKind::ConnectionLost => Ok(Err(failure)),
            outcome => outcome,
        }
    }
}
