//! Semi-synchronous replication, under the names of either pair of plugins. MySQL 8.0 and 8.4 also
//! ship the older pair, which says "master" and "slave", and a server cannot have both.

use std::collections::HashMap;

use anyhow::Result;

use super::admin::Admin;

/// A variable's name as the newer plugins have it, in lower case.
pub fn newer_name(name: &str) -> String {
    let name = name.to_lowercase();
    match name.starts_with("rpl_semi_sync") {
        true => name.replace("master", "source").replace("slave", "replica"),
        false => name,
    }
}

/// Reads a server's semi-sync variables and counters.
pub const QUERIES: [&str; 2] =
    ["SHOW GLOBAL VARIABLES LIKE 'rpl_semi_sync%'", "SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync%'"];

/// After this wait MySQL would acknowledge a commit that no replica has. It is 136 years.
pub const ENDLESS_TIMEOUT_MS: &str = "4294967295000";

/// The controller marks a replica in reserve with a bit of this variable that MySQL does not use.
pub const MARK: &str = "replica_trace_level";
pub const MARKED: &str = "4128";

/// Each value, with its name on this server, by its newer name.
#[derive(Debug)]
pub struct SemiSync(HashMap<String, (String, String)>);

impl FromIterator<(String, String)> for SemiSync {
    fn from_iter<T: IntoIterator<Item = (String, String)>>(rows: T) -> Self {
        Self(rows.into_iter().map(|(name, value)| (newer_name(&name), (name, value))).collect())
    }
}

impl SemiSync {
    pub async fn read(admin: &mut Admin) -> Result<Self> {
        let mut rows = Vec::new();
        for sql in QUERIES {
            rows.extend(admin.rows::<(String, String)>(sql).await?);
        }
        Ok(rows.into_iter().collect())
    }

    fn get(&self, ending: &str) -> &str {
        self.0.get(&format!("rpl_semi_sync_{ending}")).map_or("", |(_, value)| value)
    }

    /// The assignment for `SET` that gives `rpl_semi_sync_{ending}` a value.
    pub fn assignment(&self, ending: &str, value: &str) -> String {
        let newer = format!("rpl_semi_sync_{ending}");
        format!("GLOBAL {} = {value}", self.0.get(&newer).map_or(&newer, |(name, _)| name))
    }

    pub fn is_source_enabled(&self) -> bool {
        self.get("source_enabled") == "ON"
    }

    /// Only the controller sets such a timeout, on a primary, and a restart forgets it.
    pub fn has_endless_timeout(&self) -> bool {
        self.get("source_timeout").len() >= 10
    }

    pub fn is_replica_enabled(&self) -> bool {
        self.get("replica_enabled") == "ON"
    }

    /// The receiver reads its setting only when it connects, so it may go on after that is turned off.
    pub fn may_acknowledge(&self) -> bool {
        self.is_replica_enabled() || self.get("replica_status") == "ON"
    }

    pub fn is_marked(&self) -> bool {
        self.get(MARK) == MARKED
    }

    pub fn waiting_commits(&self) -> u64 {
        self.get("source_wait_sessions").parse().unwrap_or(0)
    }

    pub fn acking_replicas(&self) -> u64 {
        self.get("source_clients").parse().unwrap_or(0)
    }
}
