//! The settings, replication and transactions of a shard's servers.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use mysql_async::Row;

use super::Finding;
use super::Level::{self, Problem, Warning};
use super::privileges::{examine_definers, examine_grants};
use crate::backend::access::Permission;
use crate::backend::admin::{Admin, cell, error_code};
use crate::backend::semi_sync::newer_name;
use crate::control::Controller;
use crate::control::shard::decide::errant;
use crate::control::shard::server::{DEADLINE, facts};
use crate::sql::quote;
use crate::topology::names::{Durability, TabletType};
use crate::topology::{ShardId, Snapshot};

/// What a server is used for.
#[derive(Clone, Copy)]
pub struct Role<'a> {
    pub managed: bool,
    pub semi_sync: bool,
    pub keyspaces: &'a [&'a str],
}

#[derive(Clone, Copy, PartialEq)]
enum Needed {
    Always,
    Managed,
    SemiSync,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    /// With SET PERSIST, and no harm to what runs.
    Online,
    /// While it runs, by these steps, which are an operator's to take.
    Steps(&'static str),
    Restart,
}

const TURN_ON_GTIDS: &str = "with no restart, take each step on every server of the shard before the next: \
    SET PERSIST enforce_gtid_consistency = WARN, and mend what the error log then warns of; \
    SET PERSIST enforce_gtid_consistency = ON; SET PERSIST gtid_mode = OFF_PERMISSIVE; \
    SET PERSIST gtid_mode = ON_PERMISSIVE; wait until the status Ongoing_anonymous_transaction_count is 0 and \
    the replicas have caught up; SET PERSIST gtid_mode = ON";

use Change::{Online, Restart, Steps};
use Needed::{Always, Managed, SemiSync};

const SETTINGS: [(&str, &str, Needed, Level, Change, &str); 16] = [
    ("log_bin", "ON", Always, Problem, Restart, "health, failover and streams follow the binlog"),
    (
        "gtid_mode",
        "ON",
        Always,
        Problem,
        Steps(TURN_ON_GTIDS),
        "health, failover and streams go by GTIDs",
    ),
    (
        "enforce_gtid_consistency",
        "ON",
        Always,
        Problem,
        Steps(
            "SET PERSIST enforce_gtid_consistency = WARN, mend what the error log then warns of, and set it to ON",
        ),
        "GTIDs need it",
    ),
    (
        "log_replica_updates",
        "ON",
        Always,
        Problem,
        Restart,
        "a replica could feed no stream and no other replica",
    ),
    ("binlog_format", "ROW", Always, Problem, Online, "streams and resharding need rows"),
    ("binlog_row_image", "FULL", Always, Problem, Online, "streams and resharding need whole rows"),
    (
        "binlog_row_metadata",
        "FULL",
        Always,
        Problem,
        Online,
        "streams and resharding need the columns' names",
    ),
    ("sync_binlog", "1", Always, Problem, Online, "a power loss can undo acknowledged writes"),
    (
        "innodb_flush_log_at_trx_commit",
        "1",
        Always,
        Problem,
        Online,
        "a power loss can undo acknowledged writes",
    ),
    (
        "replica_preserve_commit_order",
        "ON",
        Always,
        Problem,
        Steps(
            "STOP REPLICA SQL_THREAD; SET PERSIST replica_preserve_commit_order = ON; START REPLICA SQL_THREAD",
        ),
        "replicas could commit in different orders",
    ),
    (
        "skip_replica_start",
        "ON",
        Managed,
        Problem,
        Steps("SET PERSIST_ONLY skip_replica_start = ON, which counts from its next start"),
        "after a restart it could acknowledge a former primary",
    ),
    (
        "relay_log_recovery",
        "OFF",
        SemiSync,
        Problem,
        Steps("SET PERSIST_ONLY relay_log_recovery = OFF, which counts from its next start"),
        "a restart discards what it has acknowledged",
    ),
    (
        "rpl_semi_sync_source_wait_point",
        "AFTER_SYNC",
        SemiSync,
        Problem,
        Steps("SET PERSIST rpl_semi_sync_source_wait_point = AFTER_SYNC"),
        "clients could read writes that a failover discards",
    ),
    (
        "performance_schema",
        "ON",
        Always,
        Warning,
        Restart,
        "deadlocks across shards last until a lock times out",
    ),
    (
        "innodb_native_foreign_keys",
        "ON",
        Always,
        Warning,
        Restart,
        "concurrent writes that cascade can stop its replicas with error 1032",
    ),
    (
        "log_bin_trust_function_creators",
        "ON",
        Managed,
        Warning,
        Steps("SET PERSIST log_bin_trust_function_creators = ON"),
        "clients cannot create functions or triggers",
    ),
];

/// These must be the same on all of a shard's tablets.
const ALIKE: [&str; 4] = ["sql_mode", "time_zone", "lower_case_table_names", "collation_server"];

async fn examine_replication(
    admin: &mut Admin,
    place: &str,
    role: Role<'_>,
) -> Result<Vec<Finding>> {
    let channels: Vec<Row> = match admin.rows("SHOW REPLICA STATUS").await {
        // The privileges are reported by themselves.
        Err(error) if error_code(&error).is_some() => Vec::new(),
        channels => channels?,
    };
    let mut findings = Vec::new();
    if channels.len() > 1 && role.managed {
        let names = channels
            .iter()
            .map(|row| quote::text(&cell::<String>(row, "Channel_Name").unwrap_or_default()));
        findings.push(Problem.at(
            place,
            format!(
                "it has several replication channels ({}), and a tablet follows one primary",
                Vec::from_iter(names).join(", ")
            ),
            "leave it out of the shard, or remove the others with RESET REPLICA ALL FOR CHANNEL",
        ));
    }
    if let Some(delay @ 1..) = channels.first().and_then(|row| cell::<u64>(row, "SQL_Delay")) {
        findings.push(Warning.at(
            place,
            format!("it is delayed by {delay} s (SOURCE_DELAY): it never becomes the primary, and its reads are that old"),
            "if that is meant, keep another replica to take over; `tablet change-type` to rdonly keeps replica reads from it",
        ));
    }
    Ok(findings)
}

/// One server's findings, and its variables.
pub async fn examine(
    admin: &mut Admin,
    place: &str,
    role: Role<'_>,
) -> Result<(Vec<Finding>, HashMap<String, String>)> {
    let variables: Vec<(String, String)> = admin.rows("SHOW GLOBAL VARIABLES").await?;
    let has_older_plugins =
        variables.iter().any(|(name, _)| name.starts_with("rpl_semi_sync_master"));
    let values: HashMap<String, String> =
        variables.into_iter().map(|(name, value)| (newer_name(&name), value)).collect();
    let (mut findings, applies) = (Vec::new(), |needed| match needed {
        Always => true,
        Managed => role.managed,
        SemiSync => role.semi_sync,
    });
    for (name, wanted, _, level, change, why) in
        SETTINGS.into_iter().filter(|setting| applies(setting.2))
    {
        if let Some(value) = values.get(name).filter(|value| *value != wanted) {
            let safe = change == Online && role.managed;
            let fix = match change {
                Online if role.managed => format!("SET PERSIST {name} = {wanted}"),
                Online => format!(
                    "SET PERSIST {name} = {wanted}, or set it through whoever manages the server"
                ),
                Steps(steps) if has_older_plugins => steps.replace("_sync_source", "_sync_master"),
                Steps(steps) => steps.into(),
                Restart => format!("set `{name} = {wanted}` in its options, and restart it"),
            };
            findings.push(Finding {
                safe,
                ..level.at(place, format!("{name} is {value}: {why}"), fix)
            });
        }
    }
    for (variable, plugin, needed, level, why) in [
        (
            "rpl_semi_sync_source_enabled",
            "semisync_source",
            SemiSync,
            Problem,
            "it cannot be the primary",
        ),
        (
            "rpl_semi_sync_replica_enabled",
            "semisync_replica",
            SemiSync,
            Problem,
            "it cannot acknowledge writes",
        ),
        (
            "clone_valid_donor_list",
            "mysql_clone",
            Managed,
            Warning,
            "`tablet rebuild` does not work",
        ),
    ] {
        if applies(needed) && !values.contains_key(variable) {
            let name = match plugin.strip_prefix("semisync_") {
                Some(side) => format!("rpl_semi_sync_{side}"),
                None => "clone".into(),
            };
            let fix = format!(
                "INSTALL PLUGIN {name} SONAME '{plugin}.so', with super_read_only off for that moment; \
                 or put `plugin-load-add = {plugin}.so` in its options, and restart it"
            );
            findings.push(level.at(place, format!("it lacks the plugin {plugin}: {why}"), fix));
        }
    }
    findings.extend(examine_replication(admin, place, role).await?);
    // Its option file cannot be seen from here.
    let persisted = "SELECT EXISTS(SELECT 1 FROM performance_schema.persisted_variables \
        WHERE variable_name = 'super_read_only' AND variable_value = 'ON')";
    if role.managed && !admin.row(persisted).await.unwrap_or(false) {
        let finding = "it is not known to start with super_read_only: a former primary could take writes after a restart";
        findings.push(Finding {
            safe: true,
            ..Warning.at(place, finding, "SET PERSIST_ONLY super_read_only = ON")
        });
    }

    let version = values.get("version").map_or("", String::as_str);
    findings.extend(examine_grants(admin, place, role, version).await?);
    Ok((findings, values))
}

impl Controller {
    pub(super) async fn examine_servers(
        &self,
        snapshot: &Snapshot,
        id: &ShardId,
        fix: bool,
    ) -> Vec<Finding> {
        let (Some(record), Some(keyspace)) =
            (snapshot.shards.get(id), snapshot.keyspaces.get(&id.keyspace))
        else {
            return Vec::new();
        };
        let hosted =
            snapshot.keyspaces.keys().filter(|name| snapshot.owner(name, &id.shard) == *id);
        let keyspaces = &hosted.map(String::as_str).collect::<Vec<_>>();
        let role = Role {
            managed: !keyspace.watch_only,
            semi_sync: keyspace.durability != Durability::None,
            keyspaces,
        };
        let (mut findings, mut surveyed, mut seen) = (Vec::new(), Vec::new(), BTreeMap::new());
        if record.primary.is_none() {
            findings.push(Problem.at(id, "it has no primary", "run `shardgate shard init`"));
        }
        let health =
            self.directory.monitor.shard(id).map(|shard| shard.tablets()).unwrap_or_default();
        let mut tablets: Vec<_> =
            health.iter().filter(|tablet| tablet.tablet_type != TabletType::Drained).collect();
        // The primary is read last, so that it has all that a replica can have got from it.
        tablets.sort_by_key(|tablet| tablet.tablet_type == TabletType::Primary);
        for tablet in tablets {
            let alias = &tablet.pool.alias;
            let look = async {
                let mut admin =
                    Admin::connect(&self.directory.monitor.backend, &tablet.pool.address, DEADLINE)
                        .await?;
                let (mut own, values) = examine(&mut admin, &alias.to_string(), role).await?;
                for finding in own.iter_mut().filter(|finding| fix && finding.safe) {
                    self.term.check_term()?;
                    match admin.run(&finding.fix).await {
                        Ok(()) => finding.level = Level::Fixed,
                        Err(error) => finding.finding += &format!("; the fix failed ({error:#})"),
                    }
                }
                findings.extend(own);
                for name in keyspaces.iter().filter(|_| tablet.tablet_type == TabletType::Primary) {
                    let account = self
                        .directory
                        .monitor
                        .backend
                        .keyspace_account(name, Permission::ReadWrite);
                    let found = examine_definers(&mut admin, name, &account.user).await?;
                    findings.extend(
                        found.map(|found| Finding {
                            place: format!("{name}/{}", id.shard),
                            ..found
                        }),
                    );
                }
                anyhow::Ok((values, facts(&mut admin).await?))
            };
            let (values, facts) = match look.await {
                Ok(looked) => looked,
                Err(error) => {
                    findings.push(Problem.at(
                        alias,
                        format!("{error:#}"),
                        "start it, let the gate's account in, or remove the tablet",
                    ));
                    continue;
                }
            };
            if let Some(reason) = tablet.verdict.as_ref().err().filter(|_| record.primary.is_some())
            {
                findings.push(Problem.at(
                    alias,
                    format!("it is unhealthy: {reason}"),
                    "see `shardgate status` and its error log",
                ));
            }
            let value = |name: &str| values.get(name).cloned().unwrap_or_default();
            if let Some((other, _)) =
                seen.insert(format!("id {}", value("server_id")), (alias, String::new()))
            {
                findings.push(Problem.at(
                    alias,
                    format!("it has the server_id of {other}"),
                    "give each server its own",
                ));
            }
            for name in ALIKE {
                let (other, theirs) = seen.entry(name.into()).or_insert((alias, value(name)));
                if *theirs != value(name) {
                    findings.push(Warning.at(
                        alias,
                        format!("its {name} differs from that of {other}"),
                        "set it alike on all tablets",
                    ));
                }
            }
            surveyed.push((alias, facts));
        }
        if let Some((_, primary)) =
            surveyed.pop_if(|(alias, _)| record.primary.as_ref() == Some(alias))
        {
            for (alias, extra) in surveyed
                .iter()
                .map(|(alias, facts)| (alias, errant(facts, &primary)))
                .filter(|(_, extra)| !extra.is_empty())
            {
                let fix = format!("run `shardgate tablet rebuild {alias}`");
                findings.push(Problem.at(
                    alias,
                    format!("it has errant transactions, which the primary lacks ({extra})"),
                    fix,
                ));
            }
        }
        if role.semi_sync
            && record
                .tablets
                .keys()
                .filter(|alias| record.type_of(alias) == TabletType::Replica)
                .count()
                < 2
        {
            findings.push(Warning.at(
                id,
                "it cannot fail over: a new primary would have no replica",
                "run `shardgate tablet add`",
            ));
        }
        findings
    }
}
