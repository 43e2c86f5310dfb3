//! Makes the many statements that the gate sends for one of the client's act as one: they see one
//! clock, and succeed or fail together.

use super::request::Request;
use super::{ExecResult, Session};
use crate::backend::failure::{Failure, Progress};
use crate::routing::plan::Route;
use crate::wire::error::Code;

const SAVEPOINT: &str = "_shardgate_statement";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Transaction,
    /// BEGIN would release the session's table locks, so autocommit is off for the time.
    UnderTableLocks,
    Savepoint,
}

/// Whether the gate has stopped the session's clock.
pub struct Clock(bool);

impl Session {
    /// Makes `NOW()` the same on every shard, as it is throughout one statement in MySQL.
    pub(super) async fn with_one_clock<'a>(
        &mut self,
        request: &Request<'a>,
    ) -> Result<Request<'a>, Failure> {
        let mut request = request.clone();
        let reads_clock = request.plan.scan.effects.reads_clock
            || matches!(request.plan.route, Route::Broadcast(_));
        if reads_clock && self.state.settings.get("timestamp").is_none() {
            let now =
                self.ask_any(&request, "SELECT CAST(@@timestamp AS BINARY) LIMIT 1".into()).await?;
            let now = String::from_utf8_lossy(now.cell(0).unwrap_or_default());
            let settings = request.settings.as_ref().unwrap_or(&self.state.settings);
            request.settings = Some(settings.with([("timestamp", Some(&*now))]));
        }
        Ok(request)
    }

    fn set(&mut self, name: &str, value: Option<&str>) {
        self.state.adopt(self.state.settings.with([(name, value)]));
    }

    /// [`Self::restart_clock`] must follow.
    pub(super) async fn stop_clock(&mut self, request: &Request<'_>) -> Result<Clock, Failure> {
        let settings = self.with_one_clock(request).await?.settings;
        let now = settings.as_ref().and_then(|settings| settings.get("timestamp"));
        now.inspect(|now| self.set("timestamp", Some(now)));
        Ok(Clock(now.is_some()))
    }

    pub(super) fn restart_clock(&mut self, Clock(stopped): Clock) {
        if stopped {
            self.set("timestamp", None);
        }
    }

    /// [`Self::end_unit`] must follow.
    pub(super) async fn begin_unit(&mut self) -> Result<Unit, Failure> {
        if !self.autocommits() {
            self.savepoint("SAVEPOINT", SAVEPOINT).await?;
            Ok(Unit::Savepoint)
        } else if self.held.iter().any(|held| held.pins.locked_tables) {
            self.set("autocommit", Some("OFF"));
            Ok(Unit::UnderTableLocks)
        } else {
            self.state.transaction.begin_for_statement();
            Ok(Unit::Transaction)
        }
    }

    pub(super) async fn end_unit(&mut self, unit: Unit, outcome: ExecResult) -> ExecResult {
        if unit == Unit::UnderTableLocks {
            self.set("autocommit", Some("ON"));
        }
        let mut failure = match (unit, outcome) {
            (Unit::Savepoint, Ok(ending)) => {
                return self.savepoint("RELEASE SAVEPOINT", SAVEPOINT).await.map(|_| ending);
            }
            (_, Ok(ending)) => return self.commit().await.map(|()| ending),
            (_, Err(failure)) => failure,
        };
        if unit != Unit::Savepoint {
            self.roll_back().await;
        } else if self.state.transaction.has_savepoint(SAVEPOINT) {
            self.savepoint("ROLLBACK TO", SAVEPOINT).await?;
            self.savepoint("RELEASE SAVEPOINT", SAVEPOINT).await?;
        } else {
            return Err(failure);
        }
        if failure.progress == Progress::OutcomeUnknown {
            let error = Code::GENERAL
                .with("a connection was lost; the statement is undone, and nothing was committed");
            failure = Failure { progress: Progress::NotSent, error };
        }
        Err(failure)
    }
}
