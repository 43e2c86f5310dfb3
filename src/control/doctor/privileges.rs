//! What the gate's account may do on a server.

use anyhow::Result;

use super::Finding;
use super::Level::{Problem, Warning};
use super::servers::Role;
use crate::backend::access::Permission;
use crate::backend::admin::Admin;
use crate::sql::quote;

const TO_WATCH: &str = "PROCESS, REPLICATION CLIENT, REPLICATION SLAVE, CREATE USER, SHOW_ROUTINE";
const TO_MANAGE: &str = "RELOAD, SYSTEM_VARIABLES_ADMIN, PERSIST_RO_VARIABLES_ADMIN, REPLICATION_SLAVE_ADMIN, CONNECTION_ADMIN, \
    SYSTEM_USER, BACKUP_ADMIN, CLONE_ADMIN";
const ON_SIDECAR: &str = "SELECT, INSERT, UPDATE, DELETE, CREATE";

/// Those of `wanted` that the lines of SHOW GRANTS do not give on a database, or with `*` on all.
fn lacking<'a>(grants: &[String], database: &str, wanted: &'a str) -> Vec<&'a str> {
    let gives = |line: &String, right: &str| {
        let Some((rights, rest)) = line.trim_start_matches("GRANT ").split_once(" ON ") else {
            return false;
        };
        let scope = rest.split(".* TO ").next().unwrap_or_default().replace(['`', '"', '\\'], "");
        let is_listed = rights.split(',').any(|own| own.trim() == right || own == "ALL PRIVILEGES");
        (scope == "*" || scope == database)
            && if right == "GRANT OPTION" { line.ends_with(right) } else { is_listed }
    };
    wanted.split(", ").filter(|right| !grants.iter().any(|line| gives(line, right))).collect()
}

/// Each database on which the gate's account lacks some of the `wanted` rights, and the GRANT for them.
pub(super) async fn missing_grants(
    admin: &mut Admin,
    wanted: &[(&str, &str)],
) -> Result<Vec<(String, String)>> {
    let grants: Vec<String> = admin.rows("SHOW GRANTS").await?;
    let account: String = admin.row("SELECT CURRENT_USER()").await?;
    let (user, host) = account.rsplit_once('@').unwrap_or_default();
    let missing = |&(database, rights): &(&str, &str)| {
        let rights = lacking(&grants, database, rights).join(", ");
        let scope = if database == "*" { "*".into() } else { quote::name(database) };
        let grant =
            format!("GRANT {rights} ON {scope}.* TO {}@{}", quote::text(user), quote::text(host));
        (!rights.is_empty()).then_some((scope, grant))
    };
    Ok(wanted.iter().filter_map(missing).collect())
}

pub(super) async fn examine_grants(
    admin: &mut Admin,
    place: &str,
    role: Role<'_>,
    version: &str,
) -> Result<Vec<Finding>> {
    let definers = match version.starts_with("8.0.") {
        true => "SET_USER_ID",
        false => "SET_ANY_DEFINER, ALLOW_NONEXISTENT_DEFINER",
    };
    let on_keyspace = format!("{}, GRANT OPTION", Permission::ReadWrite.privileges());
    let managing = [
        ("*", TO_MANAGE),
        ("*", definers),
        ("_shardgate", ON_SIDECAR),
        ("performance_schema", "SELECT"),
    ];
    let wanted = [("*", TO_WATCH)].into_iter().chain(managing.into_iter().filter(|_| role.managed));
    let wanted = wanted.chain(role.keyspaces.iter().map(|name| (*name, on_keyspace.as_str())));
    let lacks = |(scope, fix)| {
        Problem.at(place, format!("the gate's account lacks privileges on {scope}.*"), fix)
    };
    Ok(missing_grants(admin, &Vec::from_iter(wanted)).await?.into_iter().map(lacks).collect())
}

/// The views, routines, triggers and events that a dump could not replace through the gate.
pub async fn examine_definers(
    admin: &mut Admin,
    keyspace: &str,
    own_user: &str,
) -> Result<Option<Finding>> {
    const SHOWN: usize = 5;
    let own = format!("{own_user}@%");
    let mut foreign = Vec::new();
    for (kind, table, prefix) in [
        ("view", "views", "table"),
        ("routine", "routines", "routine"),
        ("trigger", "triggers", "trigger"),
        ("event", "events", "event"),
    ] {
        let sql = format!(
            "SELECT {prefix}_name, definer FROM information_schema.{table} WHERE {prefix}_schema = {} AND definer <> {}",
            quote::text(keyspace),
            quote::text(&own)
        );
        let found: Vec<(String, String)> = admin.rows(sql).await?;
        foreign.extend(found.iter().map(|(name, definer)| format!("{kind} `{name}` of {definer}")));
    }
    let count = foreign.len();
    foreign.truncate(SHOWN);
    Ok((count > 0).then(|| {
        Warning.at(
            keyspace,
            format!(
                "objects that another account defines: {count}, such as {}. Through the gate, a dump cannot \
                 replace them (error 1227) or read such routines",
                foreign.join(", ")
            ),
            format!(
                "create them again straight on each primary with DEFINER = {}@'%', once the gate has made that account",
                quote::text(own_user)
            ),
        )
    }))
}
