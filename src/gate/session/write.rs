//! One write on several shards, which succeeds or fails whole.

use std::sync::Arc;

use super::relay::Rows;
use super::request::Request;
use super::transaction::spans_shards;
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ResultEnd;
use crate::health::shard::Shard;
use crate::routing::plan::Route;
use crate::sql::splice::Outbound;

pub type Part<'a> = (&'a Arc<Shard>, Outbound<'a>);

/// The reply to a write from those of its parts.
pub fn total(request: &Request<'_>, endings: Vec<ResultEnd>) -> ResultEnd {
    let counted = if matches!(request.plan.route, Route::Broadcast(_)) { 1 } else { endings.len() };
    let sum = |mut sum: ResultEnd, part: ResultEnd| {
        sum.ok.absorb(&part.ok);
        sum
    };
    endings.into_iter().take(counted).reduce(sum).unwrap_or_default()
}

impl Session {
    /// Runs the parts of one write in shard order, which keeps two such writes from deadlocking.
    /// If a part fails, the others are undone.
    pub(super) async fn write(
        &mut self,
        request: &Request<'_>,
        parts: &[Part<'_>],
    ) -> Result<Vec<ResultEnd>, Failure> {
        if let [(shard, statement)] = parts {
            return Ok(vec![self.on_shard(request, shard, statement, &mut Rows::relayed()).await?]);
        }
        self.tier = if self.tier == "one shard" { "scatter" } else { self.tier };
        let (own, copies) = (self.autocommits(), matches!(request.plan.route, Route::Broadcast(_)));
        if !(self.gate.settings().cross_shard_transactions || copies) {
            return Err(spans_shards());
        }
        self.hold_for_all(request, parts.iter().map(|(shard, _)| *shard).collect()).await?;
        let mut request = request.clone();
        if own && self.held.iter().any(|held| held.pins.locked_tables) {
            request.settings = Some(
                request
                    .settings
                    .as_ref()
                    .unwrap_or(&self.state.settings)
                    .with([("autocommit", Some("OFF"))]),
            );
        } else if own {
            self.state.transaction.begin_for_statement();
        }
        let (mut endings, mut warnings) = (Vec::new(), None);
        for (shard, statement) in parts {
            let can_be_undone = !own && endings.len() + 1 < parts.len();
            match self.write_part(&request, shard, statement, can_be_undone).await {
                Ok(ending) => endings.push(ending),
                Err(mut failure) if own => {
                    self.roll_back().await;
                    if failure.progress == Progress::OutcomeUnknown {
                        failure = Failure::not_sent(
                            format_args!("shard {}", shard.id),
                            "connection lost; nothing was committed",
                        );
                    }
                    return Err(failure);
                }
                Err(failure) => {
                    let done = &parts[..endings.len()];
                    let ran_here = |held: &super::ShardConn| {
                        held.keyspace == request.keyspace.name
                            && held.kind == request.kind
                            && done.iter().any(|(shard, _)| Arc::ptr_eq(shard, &held.shard))
                    };
                    self.on_joined("ROLLBACK TO _shardgate", ran_here).await?;
                    return Err(failure);
                }
            }
            let conditions = &mut self.state.diagnostics.new_conditions;
            if copies {
                conditions.truncate(*warnings.get_or_insert(conditions.len()));
            }
        }
        if own {
            self.commit().await?;
        }
        Ok(endings)
    }

    async fn write_part(
        &mut self,
        request: &Request<'_>,
        shard: &Arc<Shard>,
        statement: &Outbound<'_>,
        with_savepoint: bool,
    ) -> ExecResult {
        if with_savepoint {
            let index = self.connection_to(request, shard).await?;
            self.held[index]
                .lease
                .execute("SAVEPOINT _shardgate")
                .await
                .map_err(|failure| self.abort_on_broken_conns(failure))?;
        }
        self.on_shard(request, shard, statement, &mut Rows::relayed()).await
    }
}
