//! The labels of an ENUM or a SET. MySQL describes a character beyond U+FFFF as `?`, so such labels
//! are read by storing each one's number in a temporary copy of the column.

use super::lexer::{Dialect, Kind};
use super::split::Lexed;

/// How many a type such as `enum('a','b')` has.
pub fn count(declared: &str) -> usize {
    Lexed::whole(declared, Dialect::default()).map_or(0, |lexed| {
        lexed.text().tokens.iter().filter(|token| token.kind == Kind::String).count()
    })
}

/// Whether a type, as MySQL describes it, may have lost some.
pub fn are_lost(declared: &str) -> bool {
    (declared.starts_with("enum(") || declared.starts_with("set(")) && declared.contains('?')
}

/// The statements that read them.
pub struct Reading {
    /// These come first, and give no rows.
    pub preparation: [Vec<u8>; 3],
    /// Its rows are for [`exact_type`].
    pub query: String,
    pub cleanup: String,
}

impl Reading {
    /// All three names are SQL.
    pub fn new(declared: &str, column: &[u8], table: &[u8], copy: &str) -> Self {
        let is_set = declared.starts_with("set");
        let row = |index: usize| {
            let number = if is_set { 1 << index.min(63) } else { index as u64 + 1 };
            format!("({index}, {number})")
        };
        let rows: Vec<String> = (0..count(declared)).map(row).collect();
        let cleanup = format!("DROP TEMPORARY TABLE IF EXISTS {copy}");
        let create = format!("CREATE TEMPORARY TABLE {copy} (n INT PRIMARY KEY) SELECT 0 n, ");
        Self {
            preparation: [
                cleanup.clone().into(),
                [create.as_bytes(), column, b" label FROM ", table, b" LIMIT 0"].concat(),
                format!("INSERT INTO {copy} VALUES {}", rows.join(",")).into(),
            ],
            query: format!("SELECT HEX(label) FROM {copy} ORDER BY n LIMIT {}", rows.len()),
            cleanup,
        }
    }
}

/// `name` is `enum` or `set`.
pub fn exact_type(name: &str, hex_labels: impl IntoIterator<Item = String>) -> String {
    let labels: Vec<String> = hex_labels.into_iter().map(|hex| format!("X'{hex}'")).collect();
    format!("{name}({})", labels.join(","))
}
