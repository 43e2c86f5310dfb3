//! The gate's own questions to MySQL on a client's behalf. They bring no connection into the
//! transaction, and their answers do not go to the client.

use std::sync::Arc;

use super::Executor;
use super::bindings::write_request;
use super::rows::{read_columns, read_row, row_format};
use crate::backend::connection::Prepared;
use crate::backend::failure::{Failure, Origin, Progress};
use crate::backend::pool::Lease;
use crate::gate::conns::ConnId;
use crate::gate::session::request::{Membership, Request};
use crate::gate::txn::Reply;
use crate::health::shard::Shard;
use crate::sql::splice::Outbound;
use crate::wire::cells::Cells;
use crate::wire::error::Code;
use crate::wire::rows::{Row, Rows};

impl Executor<'_> {
    /// A connection for a question. It is one that the session holds if there is one, so that a
    /// full pool cannot make a transaction wait for itself.
    pub async fn any_connection(&mut self, request: &Request<'_>) -> Result<ConnId, Failure> {
        let membership = match request.membership {
            Membership::Autocommits => Membership::Autocommits,
            _ => Membership::Outside,
        };
        let request = request.with_membership(membership);
        self.connect(&request, self.any_shard(&request)).await
    }

    /// The connection that the request has used on this shard, if the session still has it.
    pub fn used_connection(&self, request: &Request<'_>, shard: &Arc<Shard>) -> Option<ConnId> {
        self.conns.find_for(request, shard)
    }

    /// For SQL of the gate's own, whose outcome must then go through [`Self::end_question`].
    pub fn lease(&mut self, id: ConnId) -> Result<&mut Lease, Failure> {
        Ok(&mut self.conns.get_mut(id)?.lease)
    }

    /// Runs a piece of the client's statement, with its parameters.
    pub async fn run_piece(
        &mut self,
        request: &Request<'_>,
        id: ConnId,
        piece: &Outbound<'_>,
    ) -> Result<(), Failure> {
        let lease = &mut self.conns.get_mut(id)?.lease;
        write_request(lease, self.vars, request, piece, false).await?;
        lease.answer().await.map(drop)
    }

    /// Takes in what a question that has failed means for the session. Even one that only opens a
    /// table can lose a deadlock.
    pub async fn end_question<T>(
        &mut self,
        id: ConnId,
        answer: Result<T, Failure>,
    ) -> Result<T, Failure> {
        let Err(failure) = answer else { return answer };
        let failure = failure.before_statement(&self.conns.get(id)?.lease.label);
        if failure.origin == Origin::Tablet && failure.error.aborts_transaction() {
            let reply = Reply { failed: true, aborted: true, ..Reply::default() };
            self.driver().handle_reply(id, reply).await?;
        }
        Err(self.driver().abort_on_broken_conns(failure))
    }

    pub async fn ask(
        &mut self,
        request: &Request<'_>,
        sql: impl AsRef<[u8]>,
    ) -> Result<Rows, Failure> {
        let id = self.any_connection(request).await?;
        let answer = self.lease(id)?.query(sql).await;
        let (rows, _) = self.end_question(id, answer).await?;
        self.release_free();
        Ok(rows)
    }

    /// Has a shard prepare the statement, for its columns or for its error.
    pub async fn describe(&mut self, request: &Request<'_>) -> Result<Prepared, Failure> {
        let id = self.any_connection(request).await?;
        let prepared = self.lease(id)?.prepare_and_keep(&request.whole().sql, None).await;
        self.end_question(id, prepared).await
    }

    pub async fn check_syntax(&mut self, request: &Request<'_>) -> Result<(), Failure> {
        match self.describe(request).await {
            Err(failure)
                if failure.error.is(Code::SYNTAX)
                    || failure.error.aborts_transaction()
                    || failure.progress != Progress::Rejected =>
            {
                Err(failure)
            }
            _ => Ok(()),
        }
    }

    /// What `EXPLAIN` says of the statement on one shard: the text of each row's cells.
    pub async fn explain(&mut self, request: &Request<'_>) -> Result<Vec<Row>, Failure> {
        let id = self.any_connection(request).await?;
        let mut statement = request.splice();
        statement.push("EXPLAIN FORMAT=TRADITIONAL ").copy_from(0);
        let (lease, statement) = (&mut self.conns.get_mut(id)?.lease, statement.finish());
        let read = async {
            write_request(lease, self.vars, request, &statement, false).await?;
            lease.send().await?;
            let format = row_format(&read_columns(lease).await?, request.bindings.is_binary())?;
            let (mut rows, mut row) = (Vec::new(), Cells::default());
            while read_row(lease, &format, &mut row).await?.is_none() {
                rows.push((0..format.columns.len()).map(|at| row.get(at).map(Vec::from)).collect());
            }
            Ok(rows)
        };
        let rows = read.await;
        self.end_question(id, rows).await
    }
}
