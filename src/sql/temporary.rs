//! The statements by which the gate fills a temporary table from a query across shards, and drops
//! temporary and ordinary tables apart.

use super::directives::Directives;
use super::quote;
use super::splice::{Outbound, Splice};
use super::text::{ObjectName, Text};
use crate::wire::error::ServerError;

/// Has the query's own columns and rows, so that the client's statement can take them from there.
pub const FILLING: &str = "_shardgate_filling";

/// The steps of `CREATE TEMPORARY TABLE … query`.
pub struct Filling {
    pub create: Outbound<'static>,
    pub insert: Outbound<'static>,
    pub finish: Outbound<'static>,
}

impl Filling {
    /// The query starts at this token.
    pub fn new<'a>(splice: impl Fn() -> Splice<'a>, query: usize, directives: &Directives) -> Self {
        let (mut create, mut insert, mut finish) = (splice(), splice(), splice());
        create
            .push(format!("CREATE TEMPORARY TABLE {FILLING} AS ("))
            .copy_from(query)
            .push(") LIMIT 0");
        // The others act when it runs, and are its parent's then.
        let planned = if directives.allow_shard_ranks { "/*vt+ ALLOW_SHARD_RANKS */ " } else { "" };
        insert.push(format!("INSERT {planned}INTO {FILLING} ")).copy_from(query);
        finish.copy(0..query).push(format!(" SELECT * FROM {FILLING} LIMIT {}", u64::MAX));
        Self { create: create.finish(), insert: insert.finish(), finish: finish.finish() }
    }
}

/// The `DROP TABLE` of `text` for some of its tables.
pub fn drop_of(
    text: &Text<'_>,
    tables: &[&ObjectName],
    are_temporary: bool,
) -> Result<Vec<u8>, ServerError> {
    let name = |table: &&ObjectName| quote::object(text, table);
    let names = tables.iter().map(name).collect::<Result<Vec<_>, ServerError>>()?.join(&b',');
    let kind = if are_temporary { "TEMPORARY " } else { "" };
    let condition = if text.are(2, &["IF", "EXISTS"]) { "IF EXISTS " } else { "" };
    Ok([format!("DROP {kind}TABLE {condition}").as_bytes(), &names].concat())
}
