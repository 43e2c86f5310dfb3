//! Builds a target's plain secondary indexes after its copy. MySQL sorts them then, which is much
//! quicker than adding to them row by row. The sidecar's `deferred` lists those that are still to come.

use anyhow::{Context, Result};

use super::WorkflowContext;
use crate::backend::admin::error_code;
use crate::sql::quote;
use crate::topology::table_work::Object;
use crate::vstream::source::{Source, text_of};

/// Cuts the text of SHOW CREATE TABLE into the table without them, and the clauses that add them.
fn split(sql: &[u8]) -> Option<(String, String)> {
    let lines = str::from_utf8(sql).ok()?.split('\n');
    let (keys, mut rest): (Vec<&str>, Vec<&str>) =
        lines.partition(|line| line.starts_with("  KEY `"));
    let last = rest.iter().position(|line| line.starts_with(')'))?.checked_sub(1)?;
    rest[last] = rest[last].trim_end_matches(',');
    let clauses: Vec<String> =
        keys.iter().map(|key| format!("ADD {}", key.trim_start().trim_end_matches(','))).collect();
    (!keys.is_empty()).then(|| (rest.join("\n"), clauses.join(", ")))
}

/// Makes a table in the selected database without them, if MySQL allows that. It refuses one without the
/// index that its AUTO_INCREMENT column needs.
pub async fn create_without(
    server: &mut Source,
    context: &WorkflowContext,
    table: &Object,
) -> Result<bool> {
    let Some((sql, clauses)) = split(&table.sql) else { return Ok(false) };
    server.query(format!("SET {}", table.settings)).await?;
    if server.query(sql).await.is_err() {
        return Ok(false);
    }
    let [name, clauses] =
        [&table.name, &clauses].map(|text| quote::bytes("binary", text.as_bytes()));
    let deferred = context.sidecar("deferred");
    server.query(format!("INSERT INTO {deferred} VALUES ({name}, {clauses})")).await.map(|_| true)
}

/// It can be repeated, and the writers of a merge take turns.
pub async fn build(server: &mut Source, context: &WorkflowContext) -> Result<()> {
    const BUILT_ALREADY: u16 = 1061;
    let (deferred, keyspace) = (context.sidecar("deferred"), &context.database);
    let lock = format!("CONCAT('shardgate indexes ', CRC32({}))", quote::text(keyspace));
    server.query(format!("DO GET_LOCK({lock}, -1)")).await?;
    // With the default of 1 MiB the sort takes more passes. MySQL before 8.0.27 has no such setting.
    drop(
        server
            .query("SET innodb_ddl_buffer_size = GREATEST(@@innodb_ddl_buffer_size, 64 << 20)")
            .await,
    );
    for row in server.query(format!("SELECT name, clauses FROM {deferred}")).await?.rows {
        let [table, clauses] = [0, 1].map(|index| row.get(index).map(text_of).unwrap_or_default());
        match server
            .query(format!("ALTER TABLE {} {clauses}", quote::table(keyspace, &table)))
            .await
        {
            Err(error) if error_code(&error) == Some(BUILT_ALREADY) => {}
            built => drop(built.with_context(|| format!("cannot build the indexes of `{table}`"))?),
        }
    }
    for sql in
        [format!("DELETE FROM {deferred}"), "COMMIT".into(), format!("DO RELEASE_LOCK({lock})")]
    {
        server.query(sql).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_keys_are_put_off() {
        let sql = "CREATE TABLE `t` (\n  `a` int,\n  UNIQUE KEY `u` (`a`),\n  KEY `k` (`a`),\n  KEY `l` ((`a` + 1))\n) ENGINE=InnoDB";
        let (table, clauses) = split(sql.as_bytes()).unwrap();
        assert_eq!(
            table,
            "CREATE TABLE `t` (\n  `a` int,\n  UNIQUE KEY `u` (`a`)\n) ENGINE=InnoDB"
        );
        assert_eq!(clauses, "ADD KEY `k` (`a`), ADD KEY `l` ((`a` + 1))");
        assert_eq!(split(table.as_bytes()), None);
    }
}
