//! Views: their text, and the table that a simple one shows.

use super::table::Column;
use crate::sql::lexer::{Dialect, Kind};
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
