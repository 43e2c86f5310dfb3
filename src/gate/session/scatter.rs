//! One statement on several shards: reads put end to end, and writes that succeed or fail whole.

use std::sync::Arc;

use super::relay::Rows;
use super::request::Request;
use super::transaction::spans_shards;
use super::{Outcome, Session};
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::Ending;
use crate::health::shard::Shard;
use crate::routing::plan::{Keyed, Route};
use crate::sql::control::Verb;
use crate::sql::splice::{Edit, Outbound};
use crate::sql::value::Value;
use crate::wire::error::Code;

pub type Part<'a> = (&'a Arc<Shard>, Outbound<'a>);

/// The reply to a write from those of its parts.
pub fn total(request: &Request<'_>, endings: Vec<Ending>) -> Ending {
    let counted = if matches!(request.plan.route, Route::Copies(_)) { 1 } else { endings.len() };
    let sum = |mut sum: Ending, part: Ending| {
        sum.ok.absorb(&part.ok);
        sum
    };
    endings.into_iter().take(counted).reduce(sum).unwrap_or_default()
}

impl Session {
    /// Makes `NOW()` the same on every shard, as it is throughout one statement in MySQL.
    pub(super) async fn with_one_clock<'a>(
        &mut self,
        request: &Request<'a>,
    ) -> Result<Request<'a>, Failure> {
        let mut request = request.clone();
        let reads_clock =
            request.plan.scan.effects.reads_clock || matches!(request.plan.route, Route::Copies(_));
        if reads_clock && self.state.settings.get("timestamp").is_none() {
            let now =
                self.ask_any(&request, "SELECT CAST(@@timestamp AS BINARY) LIMIT 1".into()).await?;
            let now = String::from_utf8_lossy(now.cell(0).unwrap_or_default());
            request.settings = Some(self.state.settings.with([("timestamp", Some(&*now))]));
        }
        Ok(request)
    }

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
    ) -> Outcome {
        self.tier = "scatter";
        let (request, mut rows) = self.with_limit(request)?;
        let (statement, mut endings) = (request.whole(), Vec::new());
        // In a transaction the shards go in turn, so that every client takes its locks in one order.
        self.release_free();
        self.hold_for_all(&request, shards.to_vec()).await?;
        let at_once = self.held.is_empty() && self.state.autocommit && !self.in_transaction();
        let in_turn = if at_once {
            self.ask_at_once(&request, shards, &statement, &mut rows, &mut endings).await?
        } else {
            shards.to_vec()
        };
        for shard in in_turn {
            endings.push(self.on_shard(&request, shard, &statement, &mut rows).await?);
        }
        let sent = endings.last().and_then(|ending| ending.rows);
        Ok(Ending { rows: sent, ..total(&request, endings) })
    }

    /// Sends to all, then reads each in turn. Returns the shards that must be asked again.
    async fn ask_at_once<'a>(
        &mut self,
        request: &Request<'_>,
        shards: &[&'a Arc<Shard>],
        statement: &Outbound<'_>,
        rows: &mut Rows,
        endings: &mut Vec<Ending>,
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

    /// Runs the parts of one write in shard order, which keeps two such writes from deadlocking.
    /// If a part fails, the others are undone.
    pub(super) async fn write(
        &mut self,
        request: &Request<'_>,
        parts: &[Part<'_>],
    ) -> Result<Vec<Ending>, Failure> {
        if let [(shard, statement)] = parts {
            return Ok(vec![self.on_shard(request, shard, statement, &mut Rows::relayed()).await?]);
        }
        self.tier = if self.tier == "one shard" { "scatter" } else { self.tier };
        let (own, copies) = (
            self.state.autocommit && !self.in_transaction(),
            matches!(request.plan.route, Route::Copies(_)),
        );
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
                    let ran_here = |held: &super::Held| {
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
    ) -> Outcome {
        if with_savepoint {
            let index = self
                .acquire(request, shard, &mut Vec::new())
                .await
                .map_err(|failure| self.explain_loss(failure))?;
            self.held[index]
                .lease
                .execute("SAVEPOINT _shardgate")
                .await
                .map_err(|failure| self.explain_loss(failure))?;
        }
        self.on_shard(request, shard, statement, &mut Rows::relayed()).await
    }

    /// `LOCK TABLES` and table maintenance, which commit first and go to every shard.
    pub(super) async fn on_tables(&mut self, request: &Request<'_>) -> Outcome {
        self.commit_before(request).await?;
        let serving = request.serving();
        let shards = match &request.plan.route {
            Route::All => serving.shards.iter().collect(),
            Route::At(id) => vec![&serving.shards[serving.map.find(id)]],
            _ => vec![self.any_shard(request)],
        };
        let request = &Request { transactional: false, ..request.clone() };
        if request.plan.verb == Verb::Maintain {
            return self.scatter(request, &shards).await;
        }
        self.unlock_tables().await?;
        self.survey_ids(request).await?;
        for shard in shards {
            if let Err(failure) =
                self.on_shard(request, shard, &request.whole(), &mut Rows::relayed()).await
            {
                self.unlock_tables().await?;
                return Err(failure);
            }
            if let Some(index) = self.find_held(request, shard) {
                self.held[index].pins.locked_tables = true;
            }
        }
        Ok(Ending::default())
    }

    /// The implicit commit before DDL. MySQL makes none for a statement that does not parse.
    pub(super) async fn commit_before(&mut self, request: &Request<'_>) -> Result<(), Failure> {
        if self.held.iter().any(|held| held.joined) {
            self.check_syntax(request).await?;
        }
        self.commit().await
    }
}
