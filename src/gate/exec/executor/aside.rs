//! Questions that go to several shards beside the session's transaction, so that the locks that they
//! take end with them. They must wait for no lock, which could be that transaction's own.

use std::sync::Arc;

use super::{Executor, OnFailure, Scratch};
use crate::backend::failure::{Failure, FailureKind, Progress};
use crate::gate::conns::ConnId;
use crate::gate::session::request::{Membership, Request};
use crate::health::shard::Shard;
use crate::wire::command;

impl Executor<'_> {
    /// Whether each question has found a row. `None` where it has failed.
    ///
    /// Under `LOCK TABLES` they go on the session's own connections, since no other could read the tables.
    pub async fn find_aside(
        &mut self,
        request: &Request<'_>,
        questions: &[(&Arc<Shard>, Vec<u8>)],
    ) -> Result<Vec<Option<bool>>, Failure> {
        let is_locked = self.has_locked_tables();
        let request = &request.with_membership(if is_locked {
            Membership::Joins
        } else {
            Membership::Autocommits
        });
        let mut found = vec![None; questions.len()];
        let mut free = Vec::new();
        for (number, (shard, sql)) in questions.iter().enumerate() {
            match self
                .conns
                .find_for(request, shard)
                .filter(|id| self.txn.contains(*id) && !is_locked)
            {
                Some(beside) => found[number] = self.find_on_scratch(request, beside, sql).await?,
                None => free.push(number),
            }
        }
        let shards = Vec::from_iter(free.iter().map(|&number| questions[number].0));
        let ids = self.connect_all(request, &shards, OnFailure::Stop).await?;
        let ids: Vec<ConnId> = ids.into_iter().collect::<Result<_, _>>()?;
        let mut sent = Vec::new();
        for (&number, &id) in free.iter().zip(&ids) {
            let lease = self.lease(id)?;
            lease.link.out.command(command::QUERY, &questions[number].1);
            sent.push(lease.send().await);
        }
        let mut answers = Vec::new();
        for (sent, &id) in sent.into_iter().zip(&ids) {
            answers.push(match sent {
                Ok(()) => self.lease(id)?.answer().await,
                Err(failure) => Err(failure),
            });
        }
        for ((number, id), answer) in free.into_iter().zip(ids).zip(answers) {
            if self.has_state(id)
                && answer.as_ref().is_err_and(|own| own.progress != Progress::Rejected)
            {
                return self.end_question(id, answer).await.map(|_| found);
            } else if self.lease(id)?.is_broken() {
                self.discard(id);
            }
            found[number] = answer.ok().map(|(rows, _)| !rows.rows.is_empty());
        }
        self.release_free();
        Ok(found)
    }

    async fn find_on_scratch(
        &mut self,
        request: &Request<'_>,
        beside: ConnId,
        sql: &[u8],
    ) -> Result<Option<bool>, Failure> {
        // A gather that waited for a second such connection could be waiting for itself.
        let pool = self.conns.get(beside)?.lease.pool().scratch();
        if self.conns.has_scratch() && !pool.has_room(self.conns.claim(self.caller)) {
            return Ok(None);
        }
        let ask = async |exec: &mut Self, scratch: &mut Scratch| {
            let id = exec.lend_scratch(request, scratch).await?;
            Ok(exec.lease(id)?.query(sql).await.ok().map(|(rows, _)| !rows.rows.is_empty()))
        };
        match self.with_scratch_beside(request, beside, ask).await {
            Err(failure) if failure.kind == FailureKind::ConnectionLost => Ok(None),
            outcome => outcome,
        }
    }
}
