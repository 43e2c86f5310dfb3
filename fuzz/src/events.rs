//! The bytes are a binlog. Without a format description it has no checksums, so damage gets far.

use crate::binlog::{Decoder, Item, JsonRows, put_literal};

pub fn read(bytes: &[u8]) {
    let mut decoder = Decoder::new(|_, table| table != "unwanted").with_event_limit(1 << 20);
    let mut is_open = false;
    for piece in bytes.chunks(1 + bytes.len() % 97 * 13) {
        decoder.push(piece);
        while let Ok(Some(item)) = decoder.pull() {
            let starts = matches!(item, Item::Begin { .. } | Item::Heartbeat);
            assert_ne!(is_open, starts, "{item:?} is out of place");
            is_open = !matches!(item, Item::Commit | Item::Heartbeat);
            let Item::Rows { table, changes, .. } = item else { continue };
            let json = JsonRows::new(table.clone());
            for row in changes.iter().flat_map(|change| [&change.before, &change.after]).flatten() {
                assert_eq!(row.cells().count(), table.columns.len());
                json.put(row, &mut Vec::new());
                for (column, cell) in table.columns.iter().zip(row.cells()) {
                    put_literal(column, cell, &mut Vec::new()).ok();
                }
            }
        }
    }
}
