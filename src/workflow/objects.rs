//! Reads a database's tables and stored programs as the SQL that creates them.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::programs;
use super::stop::unfit;
use crate::sql::{labels, quote};
use crate::topology::table_work::Object;
use crate::vstream::source::{Source, text_of};

impl Object {
    pub fn is_like(&self, other: &Self) -> bool {
        self.essence() == other.essence()
    }

    /// Leaves out what may differ between shards: the order of keys, and the next id.
    fn essence(&self) -> Vec<Vec<&[u8]>> {
        // An event's text has the time at which each server made it, and whether it runs there.
        if self.kind == "EVENT" {
            return Vec::new();
        }
        let words = |line| {
            let words = <[u8]>::split(line, |byte| b" ,".contains(byte));
            let mut words: Vec<&[u8]> = words
                .filter(|word| !(word.is_empty() || word.starts_with(b"AUTO_INCREMENT=")))
                .collect();
            // A table that was made from this text names the character set of a collation too.
            let names_both =
                |run: &[&[u8]]| run[..2] == [&b"CHARACTER"[..], b"SET"] && run[3] == b"COLLATE";
            if let Some(at) = words.windows(4).position(names_both) {
                words.drain(at..at + 3);
            }
            words
        };
        let mut lines: Vec<Vec<&[u8]>> = self.sql.split(|byte| *byte == b'\n').map(words).collect();
        let columns =
            lines.iter().rposition(|line| line.first().is_some_and(|word| word.starts_with(b"`")));
        lines.split_at_mut(columns.unwrap_or(0)).1.sort();
        lines
    }
}

/// The names of the objects that one side lacks, or has in another form.
pub fn differing<'a>(left: &'a [Object], right: &'a [Object]) -> BTreeSet<&'a str> {
    let [left, right] = [left, right]
        .map(|side| BTreeSet::from_iter(side.iter().map(|own| (own.name.as_str(), own.essence()))));
    left.symmetric_difference(&right).map(|(name, _)| *name).collect()
}

/// Each object of the keyspace, with its kind.
pub async fn list(server: &mut Source, keyspace: &str) -> Result<Vec<[String; 2]>> {
    let keyspace = quote::text(keyspace);
    let (mut objects, lists) = (
        Vec::new(),
        [
            "IF(table_type = 'VIEW', 'VIEW', IF(engine = 'InnoDB', 'TABLE', engine)), table_name FROM information_schema.tables WHERE table_schema",
            "routine_type, routine_name FROM information_schema.routines WHERE routine_schema",
            "'TRIGGER', trigger_name FROM information_schema.triggers WHERE trigger_schema",
            "'EVENT', event_name FROM information_schema.events WHERE event_schema",
        ],
    );
    for list in lists {
        objects.extend(server.texts(format!("SELECT {list} = {keyspace}")).await?);
    }
    objects.sort();
    Ok(objects)
}

async fn read_object(server: &mut Source, [kind, name]: [String; 2]) -> Result<Object> {
    let is_program = ["VIEW", "FUNCTION", "PROCEDURE", "TRIGGER", "EVENT"].contains(&kind.as_str());
    let word = if is_program { &kind } else { "TABLE" };
    let shown = server.query(format!("SHOW CREATE {word} {}", quote::name(&name))).await?;
    let cell = |index: usize| shown.rows.first().and_then(|row| row.get(index)).cloned().flatten();
    let setting = |index| quote::text(&text_of(&cell(index)));
    let text = |at| {
        format!(
            "character_set_client = {}, collation_connection = {}",
            setting(at),
            setting(at + 1)
        )
    };
    let (settings, sql) = match word {
        "EVENT" => {
            (format!("{}, sql_mode = {}, time_zone = {}", text(4), setting(1), setting(2)), cell(3))
        }
        "TABLE" => ("NAMES utf8mb4, sql_mode = 'ALLOW_INVALID_DATES'".into(), cell(1)),
        "VIEW" => (format!("{}, sql_mode = ''", text(2)), cell(1)),
        _ => (format!("{}, sql_mode = {}", text(3), setting(1)), cell(2)),
    };
    let sql =
        sql.with_context(|| format!("the gate's account may not see the text of `{name}`"))?;
    Ok(Object { kind, name, settings, sql })
}

/// Every object of the keyspace.
pub async fn objects(server: &mut Source, keyspace: &str) -> Result<Vec<Object>> {
    let listed = list(server, keyspace).await?;
    read_objects(server, keyspace, listed).await
}

/// Those of these kinds and names. It leaves the session in that database, with no `sql_mode`.
pub async fn read_objects(
    server: &mut Source,
    keyspace: &str,
    listed: Vec<[String; 2]>,
) -> Result<Vec<Object>> {
    server.query(format!("USE {}", quote::name(keyspace))).await?;
    server
        .query("SET NAMES utf8mb4, sql_mode = '', sql_quote_show_create = ON, character_set_results = binary")
        .await?;
    let mut objects = Vec::new();
    for object in listed {
        objects.push(read_object(server, object).await?);
    }
    Ok(objects)
}

/// These tables.
pub async fn read_tables(
    server: &mut Source,
    database: &str,
    names: &BTreeSet<String>,
) -> Result<Vec<Object>> {
    let listed = names.iter().map(|name| ["TABLE".into(), name.clone()]).collect();
    read_objects(server, database, listed).await
}

/// Fails for an ENUM or a SET of these tables that would not be made anew as it is.
pub async fn check_labels(
    server: &mut Source,
    database: &str,
    is_copied: impl Fn(&str) -> bool,
) -> Result<()> {
    let sql = format!(
        "SELECT table_name, column_name, column_type FROM information_schema.columns JOIN information_schema.tables \
         USING (table_schema, table_name) WHERE table_schema = {} AND table_type = 'BASE TABLE' AND column_type LIKE '%?%'",
        quote::text(database)
    );
    for [table, column, declared] in server.texts(sql).await? {
        if !is_copied(&table) || !labels::are_lost(&declared) {
            continue;
        }
        let (copy, source) =
            (quote::table(database, "_shardgate_labels"), quote::table(database, &table));
        let reading = labels::Reading::new(
            &declared,
            quote::name(&column).as_bytes(),
            source.as_bytes(),
            &copy,
        );
        for sql in &reading.preparation {
            server.query(sql).await?;
        }
        let test = "CAST(CONVERT(CONVERT(label USING utf8mb3) USING utf8mb4) AS BINARY) <> CAST(CONVERT(label USING utf8mb4) AS BINARY)";
        let [is_lost] = server.row(format!("SELECT MAX({test}) FROM {copy}")).await?;
        server.query(&reading.cleanup).await?;
        if is_lost == "1" {
            bail!(unfit(format!(
                "`{table}`.`{column}` has a label beyond U+FFFF, which MySQL leaves out of the table's definition; rename that label"
            )));
        }
    }
    Ok(())
}

/// Makes them in a database, with events disabled. A view may need another that comes later in the list.
pub async fn create_all(server: &mut Source, database: &str, mut left: Vec<&Object>) -> Result<()> {
    select_for_ddl(server, database).await?;
    while !left.is_empty() {
        let (mut failed, mut failure) = (Vec::new(), None);
        for object in &left {
            server.query(format!("SET {}", object.settings)).await?;
            let sql =
                if object.kind == "EVENT" { &programs::disabled(object)? } else { &object.sql };
            if let Err(error) = server.query(sql).await {
                failed.push(*object);
                failure.get_or_insert(error.context(format!(
                    "cannot create {} `{}`",
                    object.kind.to_lowercase(),
                    object.name
                )));
            }
        }
        failure.filter(|_| failed.len() == left.len()).map_or(Ok(()), Err)?;
        left = failed;
    }
    server.query("SET NAMES utf8mb4, sql_mode = ''").await.map(drop)
}

/// Selects a database, with settings under which a table comes out as its text says.
pub async fn select_for_ddl(server: &mut Source, database: &str) -> Result<()> {
    let as_written = "SET NAMES utf8mb4, sql_require_primary_key = OFF, explicit_defaults_for_timestamp = ON \
        /*!80030 , sql_generate_invisible_primary_key = OFF */";
    server.query(as_written).await?;
    server.query(format!("USE {}", quote::name(database))).await.map(drop)
}
