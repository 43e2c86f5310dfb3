//! An operator's limit on the statements of one shape.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Topology;
use super::records::Record;

const PREFIX: &str = "query-rules/";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Block,
    /// On each gate.
    MaxConcurrent(u32),
    Timeout(#[serde(with = "humantime_serde")] Duration),
}

/// `rule list --json` prints it too. Fields may be added, never renamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QueryRule {
    pub keyspace: String,
    pub name: String,
    /// For people to read. It has no literals.
    pub shape: String,
    /// See [`crate::sql::redact::shape_hash`]. JSON's numbers would round it.
    #[serde(with = "hex")]
    pub shape_hash: [u8; 8],
    pub action: Action,
    /// `None` is every account.
    pub account: Option<String>,
    /// In seconds since 1970.
    pub ends_at: Option<u64>,
}

impl Record for QueryRule {}

impl QueryRule {
    pub fn is_in_force(&self, now: u64) -> bool {
        self.ends_at.is_none_or(|end| now < end)
    }
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Block => f.write_str("block"),
            Self::MaxConcurrent(most) => write!(f, "at most {most} at once"),
            Self::Timeout(limit) => write!(f, "stop after {}", humantime::format_duration(*limit)),
        }
    }
}

impl Topology {
    /// Those of all keyspaces, with any that have run out.
    pub fn query_rules(&self) -> Vec<QueryRule> {
        self.peek_all(PREFIX).into_values().collect()
    }

    pub async fn set_query_rule(
        &self,
        keyspace: &str,
        name: &str,
        rule: Option<QueryRule>,
    ) -> Result<()> {
        self.publish(&format!("{PREFIX}{keyspace}/{name}"), rule).await
    }
}
