//! What is stored about an online schema change. A workflow of the same name does its work on rows.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Topology;
use super::records::{Record, UnknownFields};
use super::table_work::{Fixtures, Object, Reshaping};
use crate::sql::ddl::online::Alter;
use crate::sql::strategy::Strategy;

const PREFIX: &str = "migrations/";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Queued,
    Running,
    Complete,
    Failed,
    Cancelled,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Complete => "complete",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn is_pending(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Job {
    /// With the session's settings.
    Alter(Alter, String),
    /// The id of the migration that it takes back.
    Revert(String),
    /// DDL that copies no rows, and has run at once.
    Direct,
}

/// What it takes to revert a migration.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Undo {
    pub reshaping: Reshaping,
    pub fixtures: Fixtures,
    /// Where the table's rows lay. The old table is of no use once that has changed.
    pub placement: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    pub uuid: String,
    pub keyspace: String,
    pub table: String,
    /// Its place in the keyspace's queue.
    pub number: u64,
    /// As the client sent it.
    pub statement: String,
    pub job: Job,
    pub strategy: Strategy,
    pub state: State,
    /// Why it has failed, or is waiting.
    pub message: String,
    /// The id of its workflow, which is new for each attempt.
    pub workflow: u32,
    /// These are in seconds since 1970.
    pub added_at: u64,
    pub started_at: Option<u64>,
    pub ended_at: Option<u64>,
    pub rows: u64,
    /// Whether its copy has been compared.
    pub is_ready: bool,
    pub is_instant: bool,
    pub is_throttled: bool,
    pub wants_cancel: bool,
    /// Whether its switch ends the transactions that are in its way.
    pub is_forced: bool,
    /// Whether the servers may still have its databases.
    pub has_artifacts: bool,
    pub undo: Option<Undo>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl Record for Migration {}

fn key(keyspace: &str, uuid: &str) -> String {
    format!("{PREFIX}{keyspace}/{uuid}")
}

impl Migration {
    /// One that has not been given its place in the queue.
    pub fn new(
        (keyspace, table): (&str, &str),
        statement: String,
        job: Job,
        strategy: Strategy,
        now: u64,
    ) -> Self {
        let hex = format!("{:032x}", rand::random::<u128>());
        Self {
            uuid: [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("_"),
            keyspace: keyspace.into(),
            table: table.into(),
            number: 0,
            statement,
            job,
            strategy,
            state: State::Queued,
            message: String::new(),
            workflow: rand::random(),
            added_at: now,
            started_at: None,
            ended_at: None,
            rows: 0,
            is_ready: false,
            is_instant: false,
            is_throttled: false,
            wants_cancel: false,
            is_forced: false,
            has_artifacts: false,
            undo: None,
            unknown: UnknownFields::new(),
        }
    }

    pub fn end(&mut self, state: State, message: String, now: u64) {
        (self.state, self.message, self.ended_at) = (state, message, Some(now));
    }

    /// Whether it has ended, and nothing more is to be kept for a revert.
    pub fn is_expired(&self, now: u64) -> bool {
        let kept =
            if self.state == State::Complete { self.strategy.retention.as_secs() } else { 0 };
        self.ended_at.is_some_and(|ended| now >= ended.saturating_add(kept))
    }

    /// Whether it may start, given the migrations that were queued before it.
    pub fn may_start(&self, earlier: &[Self]) -> bool {
        let is_in_the_way = |other: &Self| {
            let is_parked = match other.state {
                State::Queued => other.strategy.postpones_launch,
                _ => other.is_ready && other.strategy.postpones_completion,
            };
            other.table == self.table || !(is_parked || self.strategy.is_concurrent)
        };
        !self.strategy.postpones_launch
            && !earlier.iter().any(|other| other.state.is_pending() && is_in_the_way(other))
    }
}

impl Object {
    /// The ALTER of a migration, on a table in the selected database.
    pub fn altering(table: &str, sql: Vec<u8>, settings: &str) -> Self {
        Self { kind: "TABLE".into(), name: table.into(), settings: settings.into(), sql }
    }
}

impl Topology {
    /// A keyspace's, in the order of its queue.
    pub fn migrations(&self, keyspace: &str) -> Vec<Migration> {
        let all: BTreeMap<String, Migration> = self.peek_all(&key(keyspace, ""));
        let mut all = Vec::from_iter(all.into_values());
        all.sort_by_key(|own| own.number);
        all
    }

    pub fn migration(&self, keyspace: &str, uuid: &str) -> Option<Migration> {
        self.peek(&key(keyspace, uuid))
    }

    pub async fn add_migration(&self, migration: &Migration) -> Result<()> {
        self.publish(&key(&migration.keyspace, &migration.uuid), Some(migration.clone())).await
    }

    pub async fn remove_migration(&self, migration: &Migration) -> Result<()> {
        self.publish::<Migration>(&key(&migration.keyspace, &migration.uuid), None).await
    }

    /// Changes the stored record of this one.
    pub async fn edit_migration<T>(
        &self,
        migration: &Migration,
        mut change: impl FnMut(&mut Migration) -> T,
    ) -> Result<T> {
        let edit = |own: &mut Option<Migration>| {
            own.as_mut().map(&mut change).context("the migration is gone")
        };
        self.edit(&key(&migration.keyspace, &migration.uuid), edit).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_keeps_its_order_and_a_parked_migration_lets_others_by() {
        let on = |table: &str, flags: &str, state, is_ready| {
            let strategy = Strategy::parse(&format!("online {flags}")).unwrap().unwrap();
            let new = Migration::new(("k", table), String::new(), Job::Direct, strategy, 0);
            Migration { state, is_ready, ..new }
        };
        let postponed = "--postpone-completion";
        for (earlier, table, flags, expected) in [
            (on("a", "", State::Running, false), "b", "", false),
            (on("a", "", State::Running, false), "b", "--allow-concurrent", true),
            (on("a", "", State::Running, false), "a", "--allow-concurrent", false),
            (on("a", "", State::Failed, false), "a", "", true),
            (on("a", "", State::Failed, false), "a", "--postpone-launch", false),
            (on("a", postponed, State::Running, false), "b", "", false),
            (on("a", postponed, State::Running, true), "b", "", true),
            (on("a", postponed, State::Running, true), "a", "", false),
            (on("a", "--postpone-launch", State::Queued, false), "b", "", true),
        ] {
            let own = on(table, flags, State::Queued, false);
            assert_eq!(
                own.may_start(std::slice::from_ref(&earlier)),
                expected,
                "{earlier:?} {own:?}"
            );
        }
    }
}
