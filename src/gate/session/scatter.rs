//! One read on several shards, with their rows put end to end.

use std::sync::Arc;

use super::relay::Rows;
use super::request::Request;
use super::write::total;
use super::{ExecResult, Session};
use crate::backend::failure::Failure;
use crate::gate::client::ResultEnd;
use crate::health::shard::Shard;
use crate::routing::plan::{Keyed, Route};
use crate::sql::control::Verb;
use crate::sql::splice::{Edit, Outbound};
use crate::sql::value::Value;
use crate::wire::error::Code;

impl Session {
    /// How many rows the client skips, and how many it takes.
    pub(super) fn window(&self, request: &Request<'_>) -> Result<(u64, u64), Failure> {
        let Route::Keyed(Keyed { limit: Some(limit), .. }) = &request.plan.route else {
            let take =
                self.state.number("sql_select_limit").filter(|_| request.plan.verb == Verb::Query);
            return Ok((0, take.unwrap_or(u64::MAX)));
        };
        let number = |constant| {
            let number = match request.value(constant, &self.state) {
                Value::Integer(number) => Some(number),
                Value::Text(digits, _)
                    if !matches!(constant, crate::sql::expr::Constant::Literal(_)) =>
                {
                    crate::sql::value::integer(&digits)
                }
                _ => None,
            };
            number
                .and_then(|number| u64::try_from(number).ok())
                .ok_or_else(|| Code::WRONG_ARGUMENTS.with("Incorrect arguments to LIMIT"))
        };
        Ok((limit.offset.map_or(Ok(0), number)?, number(limit.count)?))
    }

    /// The statement for each shard, and the rows of them all that the client wants.
    pub(super) fn with_limit<'a>(
        &self,
        request: &Request<'a>,
    ) -> Result<(Request<'a>, Rows), Failure> {
        let ((skip, take), mut request) = (self.window(request)?, request.clone());
        if let (1.., Route::Keyed(Keyed { limit: Some(limit), .. })) = (skip, &request.plan.route) {
            request.edits.push(Edit {
                span: limit.span.clone(),
                sql: skip.saturating_add(take).to_string().into(),
            });
            request.edits.sort_by_key(|edit| (edit.span.start, edit.span.end));
        }
        Ok((request, Rows::joined(skip, take)))
    }

    pub(super) async fn scatter(
        &mut self,
        request: &Request<'_>,
        shards: &[&Arc<Shard>],
    ) -> ExecResult {
        self.tier = "scatter";
        let (request, mut rows) = self.with_limit(request)?;
        let (statement, mut endings) = (request.whole(), Vec::new());
        // In a transaction the shards go in turn, so that every client takes its locks in one order.
        self.release_free();
        self.hold_for_all(&request, shards.to_vec()).await?;
        let at_once = self.held.is_empty() && self.autocommits();
        let in_turn = if at_once {
            self.ask_at_once(&request, shards, &statement, &mut rows, &mut endings).await?
        } else {
            shards.to_vec()
        };
        for shard in in_turn {
            endings.push(self.on_shard(&request, shard, &statement, &mut rows).await?);
        }
        let sent = endings.last().and_then(|ending| ending.rows);
        Ok(ResultEnd { rows: sent, ..total(&request, endings) })
    }

    /// Sends to all, then reads each in turn. Returns the shards that must be asked again.
    async fn ask_at_once<'a>(
        &mut self,
        request: &Request<'_>,
        shards: &[&'a Arc<Shard>],
        statement: &Outbound<'_>,
        rows: &mut Rows,
        endings: &mut Vec<ResultEnd>,
    ) -> Result<Vec<&'a Arc<Shard>>, Failure> {
        let (mut asked, mut again, mut fatal) = (Vec::new(), Vec::new(), None);
        for shard in shards {
            asked.push(self.acquire(request, shard, &mut Vec::new()).await?);
        }
        let mut sent = Vec::new();
        for &index in &asked {
            sent.push(self.send(request, index, statement, rows).await);
        }
        for ((&index, &shard), sent) in asked.iter().zip(shards).zip(sent) {
            if fatal.is_some() {
                self.registered.handle.stops(&self.held[index].lease);
                self.held[index].lease.busy = true;
                continue;
            }
            let (mark, before) = (self.client.mark(), rows.clone());
            let outcome = match sent {
                Ok(()) => self.receive(request, index, rows).await,
                Err(failure) => Err(failure),
            };
            match outcome {
                Ok(ending) => endings.push(ending),
                Err(failure)
                    if failure.may_replay(request.plan.reads_only)
                        && (rows.unchanged_since(&before) || self.client.rewind(mark)) =>
                {
                    self.held[index].lease.pool().drop_idle();
                    *rows = before;
                    again.push(shard);
                }
                Err(failure) => fatal = Some(failure),
            }
        }
        self.release_free();
        fatal.map_or(Ok(again), Err)
    }
}
