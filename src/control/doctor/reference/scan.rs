//! Finds, without locks, the rows of one copy that another copy seems to lack. One is read in chunks
//! and the other is asked for the same range of keys, so only MySQL ever orders keys.

use anyhow::Result;
use foldhash::HashMap;

use crate::binlog::{Definition, Row};
use crate::vstream::source::Source;

/// What the searched copy must have for a row not to be a suspect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    SameRow,
    SameKey,
}

pub struct Scan<'a> {
    definition: &'a Definition,
    walked: Source,
    searched: Source,
    wanted: Wanted,
    /// The key of the last row that was read.
    after: Option<Row>,
    rows_left: u64,
    is_done: bool,
    /// Whether the walked copy has more rows than were to be read.
    pub is_cut_short: bool,
    /// Whether the searched copy showed a key that the walked one did not.
    pub met_unknown_key: bool,
}

impl<'a> Scan<'a> {
    pub fn new(
        definition: &'a Definition,
        walked: Source,
        searched: Source,
        wanted: Wanted,
        rows: u64,
    ) -> Self {
        Self {
            definition,
            walked,
            searched,
            wanted,
            after: None,
            rows_left: rows,
            is_done: false,
            is_cut_short: false,
            met_unknown_key: false,
        }
    }

    /// The suspects of the next chunk, in the order of the key; `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<Row>>> {
        if self.is_done {
            return Ok(None);
        }
        let definition = self.definition;
        let mut chunk = self.walked.chunk(definition, self.after.as_ref()).await?;
        self.is_cut_short = chunk.rows.len() as u64 > self.rows_left;
        self.is_done = chunk.is_last || self.is_cut_short;
        if self.is_cut_short {
            chunk.rows.truncate(self.rows_left as usize);
            if chunk.rows.is_empty() {
                return Ok(None);
            }
        }
        let is_open_ended = chunk.is_last && !self.is_cut_short;
        let through =
            chunk.rows.last().filter(|_| !is_open_ended).map(|row| definition.key.of(row));
        let mut suspects: HashMap<Row, &Row> =
            chunk.rows.iter().map(|row| (definition.key.of(row), row)).collect();

        // A row that this limit hides stays a suspect, and the locking read clears it.
        let limit = self.rows_left.saturating_add(1);
        let range = definition.range_query(self.after.as_ref(), through.as_ref())?;
        self.searched.start_rows(&format!("{range} LIMIT {limit}")).await?;
        let decoder = self.searched.columns(definition).await?;
        let mut packet = Vec::new();
        while self.searched.next_row(&mut packet).await? {
            let row = decoder.decode(&packet)?;
            let key = definition.key.of(&row);
            match suspects.get(&key) {
                Some(own) if self.wanted == Wanted::SameKey || **own == row => {
                    suspects.remove(&key);
                }
                Some(_) => {}
                None => self.met_unknown_key = true,
            }
        }
        self.rows_left -= chunk.rows.len() as u64;
        self.after = through;
        let is_suspect = |row: &&Row| suspects.contains_key(&definition.key.of(row));
        Ok(Some(chunk.rows.iter().filter(is_suspect).cloned().collect()))
    }
}
