//! `shardgate doctor`: looks for what would make routing, a failover or a stream go wrong.

pub mod atomic;
mod data;
mod entries;
pub mod privileges;
mod reference;
pub mod servers;

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Controller;
use super::arguments::Doctor;

/// Keeps the report within what the topology store takes.
const MAX_FINDINGS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Problem,
    Warning,
    Fixed,
}

/// Fields may be added, never renamed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    /// A tablet, a shard or a keyspace.
    pub place: String,
    pub finding: String,
    pub fix: String,
    /// Whether `--fix` does it.
    pub safe: bool,
}

impl Level {
    pub fn at(self, place: impl ToString, finding: impl ToString, fix: impl ToString) -> Finding {
        Finding {
            level: self,
            place: place.to_string(),
            finding: finding.to_string(),
            fix: fix.to_string(),
            safe: false,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub findings: Vec<Finding>,
}

impl Controller {
    /// Returns the report as JSON.
    pub(super) async fn doctor(self: &Arc<Self>, Doctor { fix, rows }: Doctor) -> Result<String> {
        let controller = self.clone();
        let examine = async move {
            let (snapshot, mut findings) = (controller.term.snapshot(), Vec::new());
            for id in snapshot.shards.keys() {
                findings.extend(controller.examine_servers(&snapshot, id, fix).await);
            }
            findings.extend(controller.examine_atomicity(&snapshot).await);
            if let Some(error) = controller.term.write_failure() {
                let finding = format!("it takes no writes ({error}), so nothing fails over");
                findings.push(Level::Problem.at(
                    "topology store",
                    finding,
                    "check its disk, or etcd's alarms",
                ));
            }
            for (name, fault) in snapshot.faults() {
                findings.push(Level::Problem.at(name, fault, "see `shardgate status`"));
            }
            for (name, record) in &snapshot.keyspaces {
                let context = controller.workflow_context(name);
                let rows = rows.unwrap_or(data::ROWS);
                let examined = async {
                    data::examine(&context, record, rows, fix, &mut findings).await?;
                    controller.examine_entries(name, record, rows, &mut findings).await
                };
                if let Err(error) = examined.await {
                    findings.push(Level::Problem.at(
                        name,
                        format!("its tables cannot be checked: {error:#}"),
                        "see `shardgate status`",
                    ));
                }
            }
            findings.sort_by_key(|finding| finding.level);
            findings.truncate(MAX_FINDINGS);
            Ok(Report { findings })
        };
        Ok(serde_json::to_string(&self.away_from_control(examine).await?)?)
    }
}
