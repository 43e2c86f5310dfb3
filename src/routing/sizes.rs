//! The size of a table, from what each shard says of its part.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::range::ShardName;
use super::vschema::{Layout, VSchema};
use crate::wire::rows::{Row, number};

/// Asks for the rows that [`Size::parse`] takes, whatever the session's settings are. A database's
/// name must follow.
pub const QUESTION: &str = "SELECT CAST(table_name AS BINARY), CAST(table_rows AS BINARY), \
    CAST(data_length AS BINARY), CAST(index_length AS BINARY), CAST(data_free AS BINARY), \
    CAST(auto_increment AS BINARY), CAST(update_time AS BINARY) FROM information_schema.tables \
    WHERE table_type = 'BASE TABLE' AND table_schema = ";

/// MySQL's estimates.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Size {
    pub rows: u64,
    data_bytes: u64,
    index_bytes: u64,
    free_bytes: u64,
    next_id: Option<u64>,
    updated: Option<String>,
}

/// By the table's name.
pub type Sizes = BTreeMap<String, Size>;

impl Size {
    pub fn parse(row: &Row) -> Option<(String, Self)> {
        let cell = |at: usize| row.get(at)?.as_deref();
        let text = |at| String::from_utf8(cell(at)?.into()).ok();
        let [rows, data_bytes, index_bytes, free_bytes] =
            [1, 2, 3, 4].map(|at| cell(at).and_then(number).unwrap_or(0));
        let (next_id, updated) = (cell(5).and_then(number), text(6));
        Some((text(0)?, Self { rows, data_bytes, index_bytes, free_bytes, next_id, updated }))
    }

    pub fn bytes(&self) -> u64 {
        self.data_bytes.saturating_add(self.index_bytes)
    }

    pub fn add(&mut self, part: &Self) {
        self.rows = self.rows.saturating_add(part.rows);
        self.data_bytes = self.data_bytes.saturating_add(part.data_bytes);
        self.index_bytes = self.index_bytes.saturating_add(part.index_bytes);
        self.free_bytes = self.free_bytes.saturating_add(part.free_bytes);
        self.next_id = self.next_id.max(part.next_id);
        self.updated = self.updated.take().max(part.updated.clone());
    }
}

/// Adds one shard's parts to the sum. A reference table counts once, and a whole one where it is.
pub fn add_shard(sum: &mut Sizes, vschema: &VSchema, shard: &ShardName, parts: &Sizes) {
    for (name, part) in parts {
        let counts = match vschema.layout(name) {
            Some(Layout::Reference) => !sum.contains_key(name),
            Some(Layout::Pinned(id)) => shard.contains(&id),
            _ => true,
        };
        if counts {
            sum.entry(name.clone()).or_default().add(part);
        }
    }
}

/// As [`crate::sql::table_sizes::Question::edits`] takes them.
pub fn as_json(sizes: &Sizes) -> String {
    let row = |(name, size): (&String, &Size)| {
        let Size { rows, data_bytes, index_bytes, free_bytes, next_id, updated } = size;
        let mean = data_bytes.checked_div(*rows).unwrap_or(0);
        json!([name, rows, mean, data_bytes, index_bytes, free_bytes, next_id, updated])
    };
    Value::from_iter(sizes.iter().map(row)).to_string()
}
