//! Views: their text, and the table that a simple one shows.

use super::schema::Schema;
use super::table::{Column, KeyPart, Table};
use crate::sql::MAX_DEPTH;
use crate::sql::expr::{self, same_name};
use crate::sql::item::Item;
use crate::sql::lexer::{Dialect, Kind};
use crate::sql::outline::Outline;
use crate::sql::split::Lexed;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ViewText {
    pub query: String,
    /// Its column list, if it has one.
    pub columns: Vec<String>,
    /// The collation of its strings, if it has any.
    pub collation: Option<String>,
    /// Its columns as `information_schema` describes them.
    pub described: Vec<Column>,
    pub has_check_option: bool,
}

impl ViewText {
    /// From what `SHOW CREATE VIEW` gives. `None` if that is not UTF-8.
    pub fn read(create: Vec<u8>, collation: String, described: Vec<Column>) -> Option<Self> {
        let lexed = Lexed::whole(create, Dialect::default()).ok()?;
        let text = lexed.text();
        let (_, list) = text.object((0..text.len()).find(|&at| text.is(at, "VIEW"))? + 1)?;
        let columns =
            text.inside(list).into_iter().flatten().filter_map(|at| text.name(at)).collect();
        let start = text.outermost(list..text.len()).find(|&at| text.is(at, "AS"))? + 1;
        let has_check_option = text.are(text.len() - 2, &["CHECK", "OPTION"]);
        let end = text.len() - if has_check_option { 4 } else { 0 };
        let has_strings = (start..end).any(|at| text.kind(at) == Some(Kind::String));
        let query = String::from_utf8(text.source(start..end).into()).ok()?;
        let collation = has_strings.then_some(collation);
        Some(Self { query, columns, collation, described, has_check_option })
    }
}

/// A view that only picks rows and columns of one table. Each shard's view then shows that shard's
/// rows, so it is written as a table is, and MySQL enforces its CHECK OPTION.
#[derive(Debug, Clone)]
pub struct Shown<'a> {
    /// The table that stores the rows.
    pub name: &'a str,
    pub base: &'a Table,
    /// The view's columns, and those of the table's unique keys that it shows whole.
    pub table: Table,
    pub has_check_option: bool,
}

impl<'a> Shown<'a> {
    pub fn by_view(schema: &'a Schema, keyspace: &str, view: &str) -> Option<Self> {
        Self::within(schema, keyspace, view, MAX_DEPTH)
    }

    fn within(schema: &'a Schema, keyspace: &str, name: &str, depth: usize) -> Option<Self> {
        if let Some((name, base)) = schema.named_table(name) {
            return Some(Self { name, base, table: base.clone(), has_check_option: false });
        }
        let (_, view) = schema.find(&schema.view_texts, name).filter(|_| depth > 0)?;
        let lexed = Lexed::new(view.query.as_str(), Dialect::default()).ok()?;
        let text = &lexed.text();
        let outline = Outline::of(text).ok()?;
        let ([used], Some(block)) = (outline.tables.as_slice(), outline.blocks.first()) else {
            return None;
        };
        let object = used.name.as_ref().filter(|_| used.block == 0)?;
        let items = Item::list(text, block.list.clone());
        if object.database_or(Some(keyspace)) != Some(keyspace)
            || !block.is_row_by_row(text)
            || block.distinct
            || block.order.is_some()
            || items.len() != view.described.len()
        {
            return None;
        }
        let inner = Self::within(schema, keyspace, &object.name, depth - 1)?;
        let column = |(item, described): (&Item, &Column)| {
            let shown = expr::column(text, item.value.clone());
            match shown.and_then(|shown| inner.table.column(&shown.name)) {
                Some(shown) => Column {
                    name: described.name.clone(),
                    shows: Some(shown.stored_name().into()),
                    invisible: false,
                    is_primary: false,
                    ..shown.clone()
                },
                None => Column { shows: Some(String::new()), generated: true, ..described.clone() },
            }
        };
        let columns: Vec<Column> = items.iter().zip(&view.described).map(column).collect();
        let part = |part: &KeyPart| {
            // An expression has no name, in a key or in the view.
            let shows_part = |own: &&Column| {
                !part.column.is_empty() && same_name(own.stored_name(), &part.column)
            };
            let shown = columns.iter().find(shows_part)?;
            Some(KeyPart { column: shown.name.clone(), ..part.clone() })
        };
        let keys = inner.base.unique_keys.iter().filter_map(|(name, parts)| {
            Some((name.clone(), parts.iter().map(part).collect::<Option<_>>()?))
        });
        let unique_keys = keys.collect();
        Some(Self {
            table: Table { columns, unique_keys, ..inner.table },
            has_check_option: view.has_check_option || inner.has_check_option,
            ..inner
        })
    }
}
