//! What keeps transactions over several shards from committing atomically.

use anyhow::Result;

use super::Finding;
use super::Level::Warning;
use super::privileges::missing_grants;
use crate::backend::admin::{Admin, version_numbers};
use crate::control::Controller;
use crate::control::shard::server::inspect;
use crate::topology::Snapshot;
use crate::topology::features::Feature;
use crate::topology::names::TabletType;

pub const EFFECT: &str = "transactions over several shards commit in turn";
/// Before it, a crash inside an XA statement can leave the binlog and InnoDB at odds.
const CRASH_SAFE: [u32; 3] = [8, 0, 30];
const GRANTS: [(&str, &str); 2] = [
    ("*", "XA_RECOVER_ADMIN"),
    ("_shardgate", "SELECT, INSERT, UPDATE, DELETE, CREATE, LOCK TABLES, GRANT OPTION"),
];

/// Why one server is unfit.
pub async fn examine(admin: &mut Admin, place: &str) -> Result<Vec<Finding>> {
    let finding = |why: &str, fix: &str| Warning.at(place, format!("{EFFECT}: {why}"), fix);
    let version: String = admin.row("SELECT @@version").await?;
    if version_numbers(&version).lt(CRASH_SAFE) {
        return Ok(vec![finding(
            "its XA does not survive a crash",
            "upgrade it to MySQL 8.0.30 or later",
        )]);
    }
    let mut findings = Vec::new();
    if !admin.row::<bool>("SELECT @@global.xa_detach_on_prepare").await? {
        findings
            .push(finding("xa_detach_on_prepare is OFF", "SET PERSIST xa_detach_on_prepare = ON"));
    }
    for (scope, fix) in missing_grants(admin, &GRANTS).await? {
        findings.push(finding(&format!("the gate's account lacks privileges on {scope}.*"), &fix));
    }
    Ok(findings)
}

impl Controller {
    pub(super) async fn examine_atomicity(&self, snapshot: &Snapshot) -> Vec<Finding> {
        let mut findings = Vec::new();
        if !snapshot.has_several_shards() {
            return findings;
        }
        if !self.term.all_gates_know(Feature::AtomicCommit) {
            let why = format!("{EFFECT} while a gate of an older release runs");
            findings.push(Warning.at("gates", why, "upgrade or stop it; see `shardgate status`"));
        }
        for (name, keyspace) in &snapshot.keyspaces {
            if keyspace.watch_only {
                let why =
                    format!("{EFFECT}, since it is watch-only and only a fence keeps XA in bounds");
                findings.push(Warning.at(name, why, "let the gate manage its servers"));
            }
        }
        for (id, record) in
            snapshot.shards.iter().filter(|(id, _)| !self.is_watch_only(&id.keyspace))
        {
            for (alias, tablet) in &record.tablets {
                if !matches!(record.type_of(alias), TabletType::Primary | TabletType::Replica)
                    || !self.directory.monitor.shard(id).is_some_and(|shard| shard.answers(alias))
                {
                    continue;
                }
                let look = async {
                    let mut admin =
                        inspect(&self.directory.monitor.backend, &tablet.address).await?;
                    examine(&mut admin, &alias.to_string()).await
                };
                // A server that cannot be asked has a finding already.
                findings.extend(look.await.unwrap_or_default());
            }
        }
        findings
    }
}
