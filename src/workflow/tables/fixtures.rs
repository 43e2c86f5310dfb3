//! The triggers and foreign keys that a side has only while it is live. On a standby, triggers would
//! double their effects, and foreign keys would refuse or repeat what clients do to other tables.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use crate::sql::ddl::shown::{self, ShownKey, foreign_keys};
use crate::sql::quote;
use crate::topology::table_work::{Fixtures, Object, Side};
use crate::vstream::shard_stream::OWN_DDL;
use crate::vstream::source::Source;
use crate::workflow::objects::{create_all, read_objects, read_tables};

/// Whether a key has only one of its two tables among these.
pub fn crosses(key: &ShownKey, names: &BTreeSet<String>) -> bool {
    names.contains(&key.child) != (key.parent_database.is_none() && names.contains(&key.parent))
}

pub(super) fn list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    Vec::from_iter(names.into_iter().map(|name| quote::text(name.as_ref()))).join(", ")
}

/// The tables at both ends of the keys that stay within the database.
pub(super) fn tied(keys: &[ShownKey]) -> BTreeSet<String> {
    let local = keys.iter().filter(|key| key.parent_database.is_none());
    local.flat_map(|key| [key.child.clone(), key.parent.clone()]).collect()
}

/// The kind and the name of each trigger of these tables, in the order in which they fire.
async fn list_triggers(
    server: &mut Source,
    database: &str,
    tables: &BTreeSet<String>,
) -> Result<Vec<[String; 2]>> {
    let (database, tables) = (quote::text(database), list(tables));
    let sql = format!(
        "SELECT 'TRIGGER', trigger_name FROM information_schema.triggers \
         WHERE event_object_schema = {database} AND event_object_table IN ({tables}) ORDER BY action_order, trigger_name"
    );
    server.texts(sql).await
}

/// The other tables whose foreign keys refer to these.
pub async fn children(
    server: &mut Source,
    database: &str,
    tables: &BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    let database = quote::text(database);
    let sql = format!(
        "SELECT table_name FROM information_schema.referential_constraints \
         WHERE constraint_schema = {database} AND unique_constraint_schema = {database} AND referenced_table_name IN ({})",
        list(tables)
    );
    Ok(server
        .texts(sql)
        .await?
        .into_iter()
        .map(|[name]| name)
        .filter(|name| !tables.contains(name))
        .collect())
}

pub async fn read(
    server: &mut Source,
    database: &str,
    names: &BTreeSet<String>,
) -> Result<Fixtures> {
    if names.is_empty() {
        return Ok(Fixtures::default());
    }
    let tied = &children(server, database, names).await? | names;
    let listed = list_triggers(server, database, names).await?;
    let tables = read_tables(server, database, &tied).await?;
    Ok(Fixtures {
        triggers: read_objects(server, database, listed).await?,
        border_keys: tables
            .iter()
            .flat_map(|own| foreign_keys(&own.sql))
            .filter(|key| crosses(key, names))
            .collect(),
    })
}

/// One side's tables under their fenced names.
pub struct Fenced<'a> {
    pub database: &'a str,
    pub names: &'a BTreeSet<String>,
    pub side: Side,
}

impl Fenced<'_> {
    fn tables(&self) -> BTreeSet<String> {
        self.names.iter().map(|name| self.side.fenced_name(name)).collect()
    }

    /// What any table is called now.
    fn name_of(&self, table: &str) -> String {
        if self.names.contains(table) { self.side.fenced_name(table) } else { table.into() }
    }

    async fn definition(&self, server: &mut Source, table: &str) -> Result<Vec<u8>> {
        let found = read_tables(server, self.database, &[table.into()].into()).await?;
        Ok(found.into_iter().flat_map(|own| own.sql).collect())
    }

    async fn alter(&self, server: &mut Source, table: &str, changes: Vec<String>) -> Result<()> {
        if !changes.is_empty() {
            let table = quote::table(self.database, table);
            server
                .query(format!(
                    "{OWN_DDL}ALTER TABLE {table} {}, ALGORITHM = INPLACE",
                    changes.join(", ")
                ))
                .await?;
        }
        Ok(())
    }

    /// Drops the triggers, and the foreign keys to and from other tables.
    pub async fn strip(&self, server: &mut Source, fixtures: &Fixtures) -> Result<()> {
        let tables = self.tables();
        for [_, name] in list_triggers(server, self.database, &tables).await? {
            server
                .query(format!("{OWN_DDL}DROP TRIGGER {}", quote::table(self.database, &name)))
                .await?;
        }
        for child in
            BTreeSet::from_iter(fixtures.border_keys.iter().map(|key| self.name_of(&key.child)))
        {
            let mut keys = foreign_keys(&self.definition(server, &child).await?);
            keys.retain(|key| crosses(key, &tables));
            let changes =
                keys.iter().map(|key| format!("DROP FOREIGN KEY {}", quote::name(&key.name)));
            self.alter(server, &child, changes.collect()).await?;
        }
        Ok(())
    }

    /// Makes those that are missing.
    pub async fn equip(&self, server: &mut Source, fixtures: &Fixtures) -> Result<()> {
        let (tables, mut by_child) = (self.tables(), BTreeMap::<String, Vec<String>>::new());
        for key in &fixtures.border_keys {
            let parent = if key.parent_database.is_some() {
                key.parent.clone()
            } else {
                self.name_of(&key.parent)
            };
            by_child
                .entry(self.name_of(&key.child))
                .or_default()
                .push(format!("ADD {}", key.clause(&parent)));
        }
        for (child, mut changes) in by_child {
            let definition = self.definition(server, &child).await?;
            // A table gains and loses all of them at once.
            if !foreign_keys(&definition).iter().any(|key| crosses(key, &tables)) {
                // An index that MySQL made for a key would get the key's name, unless it is named.
                let indexes =
                    shown::plain_indexes(&definition).into_iter().map(|name| quote::name(&name));
                changes.extend(indexes.map(|name| format!("RENAME INDEX {name} TO {name}")));
                self.alter(server, &child, changes).await?;
            }
        }
        let present = list_triggers(server, self.database, &tables).await?;
        let mut missing = Vec::new();
        for trigger in
            fixtures.triggers.iter().filter(|own| present.iter().all(|[_, name]| *name != own.name))
        {
            let sql = shown::on_table(&trigger.sql, |table| self.name_of(table));
            let sql = sql.with_context(|| format!("cannot read trigger `{}`", trigger.name))?;
            missing.push(Object { sql, ..trigger.clone() });
        }
        create_all(server, self.database, missing.iter().collect()).await
    }
}
