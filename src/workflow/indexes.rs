//! Builds a target's plain secondary indexes after its copy. MySQL sorts them then, which is much
//! quicker than adding to them row by row. `_shardgate.deferred` lists those that are still to come.

use anyhow::{Context, Result};

use crate::backend::admin::error_code;
use crate::sql::quote;
use crate::vstream::source::{Source, text_of};

/// Cuts the text of SHOW CREATE TABLE into the table without them, and the clauses that add them.
pub fn split(sql: &[u8]) -> Option<(String, String)> {
    let lines = str::from_utf8(sql).ok()?.split('\n');
    let (keys, mut rest): (Vec<&str>, Vec<&str>) =
        lines.partition(|line| line.starts_with("  KEY `"));
    let last = rest.iter().position(|line| line.starts_with(')'))?.checked_sub(1)?;
    rest[last] = rest[last].trim_end_matches(',');
    let clauses: Vec<String> =
        keys.iter().map(|key| format!("ADD {}", key.trim_start().trim_end_matches(','))).collect();
    (!keys.is_empty()).then(|| (rest.join("\n"), clauses.join(", ")))
}

pub async fn defer(server: &mut Source, table: &str, clauses: &str) -> Result<()> {
    let [table, clauses] = [table, clauses].map(|text| quote::bytes("binary", text.as_bytes()));
    server
        .query(format!("INSERT INTO _shardgate.deferred VALUES ({table}, {clauses})"))
        .await
        .map(drop)
}

/// It can be repeated, and the writers of a merge take turns.
pub async fn build(server: &mut Source, keyspace: &str) -> Result<()> {
    const BUILT_ALREADY: u16 = 1061;
    server.query("DO GET_LOCK('shardgate indexes', -1)").await?;
    for row in server.query("SELECT name, clauses FROM _shardgate.deferred").await?.rows {
        let [table, clauses] = [0, 1].map(|index| row.get(index).map(text_of).unwrap_or_default());
        match server
            .query(format!("ALTER TABLE {} {clauses}", quote::table(keyspace, &table)))
            .await
        {
            Err(error) if error_code(&error) == Some(BUILT_ALREADY) => {}
            built => drop(built.with_context(|| format!("cannot build the indexes of `{table}`"))?),
        }
    }
    for sql in ["DELETE FROM _shardgate.deferred", "COMMIT", "DO RELEASE_LOCK('shardgate indexes')"]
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
