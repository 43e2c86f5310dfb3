//! Looks for the rows that break a key across shards. It locks nothing, and holds one batch at a time.

use std::time::Duration;

use anyhow::Result;
use mysql_async::Row;

use super::meter::Meter;
use crate::backend::admin::{Admin, bytes};
use crate::backend::settings::NET_WRITE_TIMEOUT;
use crate::catalog::{Directory, Keyspace};
use crate::health::shard::Shard;
use crate::routing::constraints::{Link, NamedTable, UniqueKey};
use crate::routing::gather::ColumnCodec;
use crate::routing::image::{self, Image};
use crate::routing::schema::Column;
use crate::sql::ddl::foreign::ForeignKey;
use crate::sql::quote;
use crate::topology::names::TabletType;
use crate::wire::rows;

/// How many values one question is about.
const BATCH: usize = 200;
/// A search ends when it has found so many.
const MAX_FOUND: usize = 10;
/// Without an index, MySQL reads the whole table before it gives a row.
const SCAN_LIMIT: Duration = Duration::from_secs(24 * 3600);

/// A connection for reading a whole table.
pub(super) async fn scanner(directory: &Directory, shard: &Shard) -> Result<Admin> {
    let mut server = directory.primary(shard).await?;
    server.deadline = SCAN_LIMIT;
    server.run(format!("SET net_write_timeout = {NET_WRITE_TIMEOUT}")).await?;
    Ok(server)
}
/// Rows change during a search, and a commit reaches its shards one by one. So a suspect is looked at
/// again after this time.
const SECOND_LOOK: Duration = Duration::from_millis(200);

/// Some values of a key that the table's rows have, and no parent. There are none if a column is missing.
pub async fn orphans(
    directory: &Directory,
    keyspace: &Keyspace,
    Link { key, child, .. }: Link<'_>,
    parent: NamedTable<'_>,
    meter: &Meter,
) -> Result<Vec<Image>> {
    let columns =
        key.child_columns().map(|name| child.table.column(name)).collect::<Option<Vec<_>>>();
    let has_parent_columns = key.parent_columns().all(|name| parent.table.column(name).is_some());
    let Some(columns) = columns.filter(|_| has_parent_columns) else { return Ok(Vec::new()) };
    let rule = Rule::HasParent(key, quote::table(&keyspace.name, parent.name));
    search(directory, keyspace, (child, &columns), rule, meter).await
}

/// Among which rows duplicates are looked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    EachShard,
    AllShards,
}

/// Some values of a key that several rows have. MySQL need not have the key yet.
pub async fn duplicates(
    directory: &Directory,
    keyspace: &Keyspace,
    table: NamedTable<'_>,
    (key, extent): (&UniqueKey<'_>, Extent),
    meter: &Meter,
) -> Result<Vec<Image>> {
    search(directory, keyspace, (table, &key.columns), Rule::IsUnique(key, extent), meter).await
}

/// The first of these keys in which rows of several shards clash, with their values.
pub async fn first_clash<'k>(
    directory: &Directory,
    keyspace: &Keyspace,
    table: NamedTable<'_>,
    keys: Vec<UniqueKey<'k>>,
) -> Result<Option<(UniqueKey<'k>, Image)>> {
    for key in keys {
        let wanted = (&key, Extent::AllShards);
        let found = duplicates(directory, keyspace, table, wanted, &Meter::default()).await?;
        if let Some(values) = found.into_iter().next() {
            return Ok(Some((key, values)));
        }
    }
    Ok(None)
}

enum Rule<'a> {
    /// With the parent's table, as SQL names it.
    HasParent(&'a ForeignKey, String),
    IsUnique(&'a UniqueKey<'a>, Extent),
}

struct Search<'a> {
    rule: Rule<'a>,
    table: String,
    /// A connection to each shard.
    servers: Vec<Admin>,
}

async fn search(
    directory: &Directory,
    keyspace: &Keyspace,
    (table, columns): (NamedTable<'_>, &[&Column]),
    rule: Rule<'_>,
    meter: &Meter,
) -> Result<Vec<Image>> {
    let shards = &keyspace.serving(TabletType::Primary).shards;
    let codecs = Vec::from_iter(columns.iter().map(|column| ColumnCodec::new(column)));
    let table = quote::table(&keyspace.name, table.name);
    let names = match rule {
        Rule::IsUnique(key, _) => key.terms(),
        Rule::HasParent(..) => columns.iter().map(|column| quote::name(&column.name)).collect(),
    };
    let having = if matches!(rule, Rule::IsUnique(_, Extent::EachShard)) {
        " HAVING COUNT(*) > 1"
    } else {
        ""
    };
    let sql = format!(
        "SELECT {}, COUNT(*) FROM {table} WHERE {} IS NOT NULL GROUP BY {}{having}",
        image::select_list(&codecs),
        names.join(" IS NOT NULL AND "),
        names.join(", ")
    );
    let mut search = Search { rule, table, servers: Vec::new() };
    for shard in shards {
        search.servers.push(directory.primary(shard).await?);
    }
    let mut found = Vec::new();
    for (number, shard) in shards.iter().enumerate() {
        let mut server = scanner(directory, shard).await?;
        let (mut cursor, mut batch) = (server.cursor(sql.clone()).await?, Vec::new());
        while found.len() < MAX_FOUND {
            let Some(row) = cursor.next().await? else {
                found.extend(search.among(number, batch).await?);
                break;
            };
            let values = Image::read(&codecs, |at| bytes(&row, at))?;
            let rows = bytes(&row, codecs.len()).and_then(rows::number).unwrap_or(1);
            meter.advance(rows);
            match search.rule {
                Rule::IsUnique(..) if rows > 1 => found.push(values),
                Rule::IsUnique(_, Extent::EachShard) => {}
                _ => batch.push(values),
            }
            if batch.len() == BATCH {
                found.extend(search.among(number, std::mem::take(&mut batch)).await?);
            }
        }
        if found.len() >= MAX_FOUND {
            break;
        }
    }
    Ok(image::distinct(found).into_iter().take(MAX_FOUND).collect())
}

/// Whether any of these servers has a row that meets each of these conditions.
async fn has_each(servers: &mut [Admin], table: &str, wanted: &[String]) -> Result<Vec<bool>> {
    let ask = |condition| format!("EXISTS(SELECT 1 FROM {table} WHERE {condition}) e");
    let sql = format!("SELECT {}", Vec::from_iter(wanted.iter().map(ask)).join(","));
    let mut answers = vec![false; wanted.len()];
    for server in servers.iter_mut().filter(|_| !wanted.is_empty()) {
        let row: Row = server.row(&sql).await?;
        for (at, answer) in answers.iter_mut().enumerate() {
            *answer |= bytes(&row, at) == Some(b"1");
        }
    }
    Ok(answers)
}

fn keep(values: Vec<Image>, answers: Vec<bool>, wanted: bool) -> Vec<Image> {
    values
        .into_iter()
        .zip(answers)
        .filter(|(_, answer)| *answer == wanted)
        .map(|(own, _)| own)
        .collect()
}

impl Search<'_> {
    /// For the table's own rows that have these values.
    fn conditions(&self, values: &[Image]) -> Vec<String> {
        let condition = |own: &Image| match self.rule {
            Rule::IsUnique(key, _) => key.condition(own),
            Rule::HasParent(..) => own.condition(),
        };
        values.iter().map(condition).collect()
    }

    /// Those of these values, from the shard with this number, that break the rule.
    async fn among(&mut self, shard: usize, values: Vec<Image>) -> Result<Vec<Image>> {
        let suspects = self.suspects(shard, values).await?;
        if suspects.is_empty() {
            return Ok(suspects);
        }
        tokio::time::sleep(SECOND_LOOK).await;
        self.suspects(shard, suspects).await
    }

    async fn suspects(&mut self, shard: usize, values: Vec<Image>) -> Result<Vec<Image>> {
        let values = match &self.rule {
            Rule::HasParent(key, parent) => {
                let as_parent =
                    |own: &Image| own.renamed(key.child_columns(), key.parent_columns());
                let parents =
                    Vec::from_iter(values.iter().filter_map(as_parent).map(|own| own.condition()));
                keep(values, has_each(&mut self.servers, parent, &parents).await?, false)
            }
            Rule::IsUnique(..) => {
                let wanted = self.conditions(&values);
                let elsewhere =
                    has_each(&mut self.servers[shard + 1..], &self.table, &wanted).await?;
                keep(values, elsewhere, true)
            }
        };
        let wanted = self.conditions(&values);
        let are_there = has_each(&mut self.servers[shard..=shard], &self.table, &wanted).await?;
        Ok(keep(values, are_there, true))
    }
}
