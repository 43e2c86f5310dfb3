//! Finds the databases that share a keyspace's servers, since a fence closes those too.

use std::collections::BTreeSet;

use anyhow::Result;

use super::WorkflowContext;
use crate::routing::range::ShardName;
use crate::sql::quote;
use crate::topology::table_work::is_reserved;

/// Lists a server's databases. Those that the account may not see still show by their InnoDB tables.
pub const DATABASES: &str = "SELECT CONVERT(schema_name USING utf8mb4) COLLATE utf8mb4_bin FROM information_schema.schemata \
    UNION SELECT CONVERT(SUBSTRING_INDEX(name, '/', 1) USING utf8mb4) FROM information_schema.innodb_tables ORDER BY 1";

/// Those of [`DATABASES`] that are neither MySQL's, the gate's nor `own`, as a list for people.
pub fn other_databases(all: Vec<String>, own: &[&str]) -> Option<String> {
    // InnoDB writes a hyphen as in a file's name.
    let names = all.into_iter().map(|name| name.replace("@002d", "-"));
    let is_other = |name: &String| !(is_reserved(name) || own.contains(&name.as_str()));
    let others = BTreeSet::from_iter(names.filter(is_other));
    (!others.is_empty())
        .then(|| Vec::from_iter(others.iter().map(|name| quote::name(name))).join(", "))
}

/// A line for each of these shards whose servers have other databases, since the fence closes those too.
pub async fn warn_of_other_databases(
    context: &WorkflowContext,
    shards: &[ShardName],
) -> Result<String> {
    let mut warnings = String::new();
    for shard in shards {
        let all = context.primary(shard).await?.texts(DATABASES).await?;
        if let Some(others) =
            other_databases(all.into_iter().map(|[name]| name).collect(), &[&context.keyspace])
        {
            warnings += &format!(
                "\nwarning: when writes leave shard {shard} its servers become read-only, and so do their other databases: {others}"
            );
        }
    }
    Ok(warnings)
}
