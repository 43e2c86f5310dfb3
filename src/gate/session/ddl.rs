//! Runs DDL on every shard.

use std::sync::Arc;

use super::ddl_checks::{self, Hazard};
use super::relay::Rows;
use super::request::Request;
use super::write::total;
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ResultEnd;
use crate::health::shard::Shard;
use crate::routing::model::Model;
use crate::routing::plan::Route;
use crate::sql::ddl::Ddl;
use crate::sql::splice::Outbound;
use crate::wire::error::Code;

impl Session {
    pub(super) async fn ddl(&mut self, request: &Request<'_>) -> ExecResult {
        let ddl = Ddl::of(request.text);
        if self.is_temporary(request, &ddl)? {
            self.require_write(request)?;
            return self.temporary_ddl(request, &ddl).await;
        }
        if let Ddl::Database(name) = &ddl
            && (request.text.is(0, "DROP")
                || (request.text.is(0, "CREATE")
                    && name.as_deref() != Some(&request.keyspace.name)))
        {
            let message =
                "Access denied; a database is a keyspace here: see `shardgate keyspace create`";
            return Err(Code::DATABASE_DENIED.with(message).into());
        }
        self.require_write(request)?;
        request.keyspace.record.check_no_workflow("DDL").map_err(|why| Code::GENERAL.with(why))?;
        self.commit_before(request).await?;
        let (directory, name) = (self.gate.directory.clone(), &request.keyspace.name);
        let managed = request.keyspace.record.vschema.sharded && request.targeted.is_none();
        let named = self.named_shards(request)?;
        let changes_vschema = matches!(ddl, Ddl::CreateTable(_) | Ddl::DropTables { .. })
            || !ddl.renames().is_empty();
        if managed {
            self.hold_for_all(request, request.serving().shards.iter().collect()).await?;
        }
        let _lock =
            if managed && changes_vschema { Some(directory.lock_vschema().await?) } else { None };
        if managed {
            directory.refresh(name).await?;
        }
        let before = self.model(name)?;
        let ddl = before.respell(&ddl);
        // DDL that is being finished was checked, and recorded, when it first ran.
        let managed = managed && named.is_none();
        if managed && let Err(refusal) = self.check_ddl(request, &ddl, &before).await {
            self.check_syntax(request).await?;
            return Err(refusal);
        }
        let shards = match (named, &request.plan.route) {
            (Some(shards), _) => shards,
            (None, Route::All) => request.serving().shards.iter().collect(),
            _ => vec![self.any_shard(request)],
        };
        let mut request = Request { transactional: false, ..request.clone() };
        if shards.len() > 1 && matches!(ddl, Ddl::AlterTable(..)) {
            // A new column's default fills the rows of every copy of a reference table.
            request = self.with_one_clock(&request).await?;
        }
        let request = &request;
        let mut outcome = self.ddl_on_shards(request, &shards).await?;
        let warnings = match self.record_ddl(request, &ddl, &before, managed).await {
            Ok(warnings) => warnings,
            Err(error) if managed => {
                return Err(Code::GENERAL.with(format!("the DDL ran, but the VSchema is not updated ({error:#}); check it with `shardgate vschema show`")).into());
            }
            Err(_) => Vec::new(),
        };
        directory.announce_ddl(name).await;
        for warning in warnings {
            self.state.diagnostics.raise("Warning", &Code::GENERAL.with(warning));
            outcome
                .iter_mut()
                .for_each(|ending| ending.ok.warnings = ending.ok.warnings.saturating_add(1));
        }
        outcome
    }

    /// The shards of a `SHARDS` directive.
    fn named_shards<'a>(
        &self,
        request: &Request<'a>,
    ) -> Result<Option<Vec<&'a Arc<Shard>>>, Failure> {
        let Some(names) = &request.directives.shards else { return Ok(None) };
        let all = &request.serving().shards;
        let is_named = |shard: &Shard, name: &String| {
            name.parse().is_ok_and(|name| shard.id.shard.same_range(&name))
        };
        if let Some(name) = names.iter().find(|name| !all.iter().any(|shard| is_named(shard, name)))
        {
            return Err(Code::WRONG_ARGUMENTS
                .with(format!(
                    "SHARDS names `{name:.64}`, which does not serve; see SHOW VITESS_SHARDS"
                ))
                .into());
        }
        Ok(Some(
            all.iter().filter(|shard| names.iter().any(|name| is_named(shard, name))).collect(),
        ))
    }

    pub(super) fn model(&self, keyspace: &str) -> anyhow::Result<Model> {
        self.gate
            .directory
            .view()
            .catalog
            .get(keyspace)
            .cloned()
            .ok_or_else(|| anyhow::anyhow!("there is no keyspace `{keyspace}`"))
    }

    async fn check_ddl(
        &self,
        request: &Request<'_>,
        ddl: &Ddl,
        model: &Model,
    ) -> Result<(), Failure> {
        let Some(schema) = &model.schema else { return Ok(()) };
        for Hazard { table, rows, error } in ddl_checks::check(request.text, ddl, model, schema)? {
            if self.gate.directory.has_rows(request.keyspace, &table, &rows).await? {
                return Err(error.into());
            }
        }
        Ok(())
    }

    /// The outer error means that no shard has changed. The first shard goes alone, so that a
    /// mistake in the statement stops there; the others then go at once.
    async fn ddl_on_shards(
        &mut self,
        request: &Request<'_>,
        shards: &[&Arc<Shard>],
    ) -> Result<ExecResult, Failure> {
        let statement = request.whole();
        let Some((first, rest)) = shards.split_first() else { return Ok(Ok(ResultEnd::default())) };
        self.tier = if rest.is_empty() { self.tier } else { "scatter" };
        // A shard that is down stops it before any has changed.
        self.hold_for_all(request, shards.to_vec()).await?;
        for shard in rest {
            self.connection_to(request, shard).await?;
        }
        let ending =
            self.on_shard(request, first, &statement, &mut Rows::relayed()).await.map_err(
                |failure| match failure.progress == Progress::OutcomeUnknown && !rest.is_empty() {
                    true => Failure {
                        error: failure.error.noting("no other shard has the DDL"),
                        ..failure
                    },
                    false => failure,
                },
            )?;
        let name = |shard: &Shard| format!("{}/{}", request.keyspace.name, shard.id.shard);
        let (mut endings, mut done, mut failures) = (vec![ending], vec![name(first)], Vec::new());
        let warnings = self.state.diagnostics.new_conditions.len();
        for (shard, outcome) in rest.iter().zip(self.at_once(request, rest, &statement).await) {
            let outcome = match outcome {
                Err(failure)
                    if failure.progress == Progress::NotSent
                        || failure.error.is(Code::READ_ONLY) =>
                {
                    self.release_free();
                    self.on_shard(request, shard, &statement, &mut Rows::relayed()).await
                }
                outcome => outcome,
            };
            match outcome {
                Ok(ending) => {
                    endings.push(ending);
                    done.push(name(shard));
                }
                Err(failure) => failures.push((name(shard), failure)),
            }
        }
        self.state.diagnostics.new_conditions.truncate(warnings);
        let Some((_, Failure { progress, error })) = failures.first() else {
            let warnings = endings.first().map_or(0, |first| first.ok.warnings);
            let mut ending = total(request, endings);
            ending.ok.warnings = warnings;
            return Ok(Ok(ending));
        };
        let failed: Vec<&str> = failures.iter().map(|(name, _)| name.as_str()).collect();
        let ranges: Vec<&str> = failed.iter().filter_map(|name| name.rsplit('/').next()).collect();
        let (done, failed, ranges) = (done.join(", "), failed.join(", "), ranges.join(","));
        let note = format!(
            "the DDL is applied on {done} but failed on {failed}; to finish it, send it again with /*vt+ SHARDS={ranges} */ after its first word"
        );
        // With some shards changed it must not be planned again.
        let progress = if *progress == Progress::Rerouted { Progress::Rejected } else { *progress };
        Ok(Err(Failure { progress, error: error.clone().noting(note) }))
    }

    /// Sends a statement to shards whose connections are ready, and then reads each reply.
    async fn at_once(
        &mut self,
        request: &Request<'_>,
        shards: &[&Arc<Shard>],
        statement: &Outbound<'_>,
    ) -> Vec<ExecResult> {
        let (mut sent, mut outcomes) = (Vec::new(), Vec::new());
        for shard in shards {
            sent.push(match self.find_held(request, shard) {
                Some(index) if self.held[index].lease.link.is_quiet() => {
                    self.send(request, index, statement, &mut Rows::relayed()).await.map(|()| index)
                }
                lost => {
                    lost.into_iter().for_each(|index| self.held[index].lease.busy = true);
                    Err(Failure::not_sent(&shard.id, "connection lost"))
                }
            });
        }
        for sent in sent {
            outcomes.push(match sent {
                Ok(index) => self.receive(request, index, &mut Rows::relayed()).await,
                Err(failure) => Err(failure),
            });
        }
        outcomes
    }
}
