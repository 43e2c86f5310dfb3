//! `LOCK TABLES` and table maintenance.

use super::relay::Rows;
use super::request::Request;
use super::{ExecResult, Session};
use crate::backend::failure::Failure;
use crate::gate::client::ResultEnd;
use crate::routing::plan::Route;
use crate::sql::control::Verb;

impl Session {
    pub(super) async fn unlock_tables(&mut self) -> Result<(), Failure> {
        if self.held.iter().any(|held| held.pins.locked_tables) {
            self.commit().await?;
        }
        for held in self.held.iter_mut().filter(|held| held.pins.locked_tables) {
            held.pins.locked_tables = false;
            held.lease.busy |= held.lease.execute("UNLOCK TABLES").await.is_err();
        }
        Ok(())
    }

    /// `LOCK TABLES` and table maintenance, which commit first and go to every shard.
    pub(super) async fn on_tables(&mut self, request: &Request<'_>) -> ExecResult {
        self.commit_before(request).await?;
        let serving = request.serving();
        let shards = match &request.plan.route {
            Route::All => serving.shards.iter().collect(),
            Route::At(id) => vec![serving.shard_of(id)],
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
        Ok(ResultEnd::default())
    }
}
