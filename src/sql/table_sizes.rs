//! Rewrites a question about tables so that MySQL answers it with sizes that the gate supplies.

use super::metadata::system_tables;
use super::quote;
use super::splice::Edit;
use super::text::Text;

/// The columns of `information_schema.tables`, and their names in `SHOW TABLE STATUS`.
const COLUMNS: [(&str, &str); 21] = [
    ("TABLE_CATALOG", ""),
    ("TABLE_SCHEMA", ""),
    ("TABLE_NAME", "Name"),
    ("TABLE_TYPE", ""),
    ("ENGINE", "Engine"),
    ("VERSION", "Version"),
    ("ROW_FORMAT", "Row_format"),
    ("TABLE_ROWS", "Rows"),
    ("AVG_ROW_LENGTH", "Avg_row_length"),
    ("DATA_LENGTH", "Data_length"),
    ("MAX_DATA_LENGTH", "Max_data_length"),
    ("INDEX_LENGTH", "Index_length"),
    ("DATA_FREE", "Data_free"),
    ("AUTO_INCREMENT", "Auto_increment"),
    ("CREATE_TIME", "Create_time"),
    ("UPDATE_TIME", "Update_time"),
    ("CHECK_TIME", "Check_time"),
    ("TABLE_COLLATION", "Collation"),
    ("CHECKSUM", "Checksum"),
    ("CREATE_OPTIONS", "Create_options"),
    ("TABLE_COMMENT", "Comment"),
];

/// The columns that differ from shard to shard, in the order in which they are supplied.
const SUPPLIED: [(&str, &str); 7] = [
    ("TABLE_ROWS", "BIGINT UNSIGNED"),
    ("AVG_ROW_LENGTH", "BIGINT UNSIGNED"),
    ("DATA_LENGTH", "BIGINT UNSIGNED"),
    ("INDEX_LENGTH", "BIGINT UNSIGNED"),
    ("DATA_FREE", "BIGINT UNSIGNED"),
    ("AUTO_INCREMENT", "BIGINT UNSIGNED"),
    ("UPDATE_TIME", "DATETIME"),
];

pub enum Question {
    /// A query, with its uses of `information_schema.tables`.
    Query(Vec<super::outline::TableUse>),
    /// `SHOW TABLE STATUS`, and the position after the database's name.
    Status(usize),
}

impl Question {
    /// `None` if the statement cannot show a size.
    pub fn of(text: &Text<'_>, selected: Option<&str>) -> Option<Self> {
        if text.are(0, &["SHOW", "TABLE", "STATUS"]) {
            let end = if text.is_any(3, &["FROM", "IN"]) { 5 } else { 3 };
            let is_sound = end == text.len()
                || (text.is(end, "LIKE")
                    && text.string(end + 1).is_some()
                    && end + 2 == text.len())
                || (text.is(end, "WHERE") && end + 1 < text.len());
            return is_sound.then_some(Self::Status(end));
        }
        let is_size = |name: String| SUPPLIED.iter().any(|own| own.0.eq_ignore_ascii_case(&name));
        let is_star = |at| text.is(at, "*") && !text.follows(at, &["("]);
        let may_show = (0..text.len()).any(is_star) || text.names().any(is_size);
        let uses = system_tables(text, selected, "tables", &["information_schema"])?;
        may_show.then_some(Self::Query(uses))
    }

    /// False for the status of another database, or of none.
    pub fn is_about(&self, text: &Text<'_>, selected: Option<&str>, keyspace: &str) -> bool {
        match self {
            Self::Query(_) => !text.is_any(0, &["EXPLAIN", "DESCRIBE", "DESC", "SHOW"]),
            Self::Status(3) => selected == Some(keyspace),
            Self::Status(_) => text.name(4).as_deref() == Some(keyspace),
        }
    }

    /// `sizes` is a JSON array with an array for each table: its name, and the values of `SUPPLIED`.
    pub fn edits(&self, text: &Text<'_>, keyspace: &str, sizes: &str) -> Vec<Edit> {
        let (tables, keyspace) = (with_sizes(keyspace, sizes), quote::text(keyspace));
        let uses = match self {
            Self::Query(uses) => uses,
            &Self::Status(end) => {
                let shown = COLUMNS.iter().filter(|(_, shown)| !shown.is_empty());
                let list =
                    Vec::from_iter(shown.map(|(name, shown)| format!("`{name}` AS `{shown}`")));
                let query = format!(
                    "SELECT * FROM (SELECT {} FROM {tables} AS `TABLES` WHERE TABLE_SCHEMA = {keyspace}) AS `TABLES`{}",
                    list.join(", "),
                    if text.is(end, "LIKE") { " WHERE `Name`" } else { "" },
                );
                return vec![
                    Edit::new(0..end, query),
                    Edit::new(text.len()..text.len(), "ORDER BY `Name`"),
                ];
            }
        };
        let is = |at, word: &str| text.name(at).is_some_and(|own| own.eq_ignore_ascii_case(word));
        // A derived table is in no database, so a column's name cannot begin with one.
        let qualified = (0..text.len())
            .filter(|&at| {
                is(at, "information_schema") && is(at + 2, "tables") && text.is(at + 3, ".")
            })
            .map(|at| Edit::new(at..at + 2, ""));
        Edit::settle(uses.iter().map(|table| table.replaced_by(&tables)).chain(qualified).collect())
    }
}

/// A derived table like `information_schema.tables`.
fn with_sizes(keyspace: &str, sizes: &str) -> String {
    let column = |(name, _): &(&str, &str)| match SUPPLIED.iter().any(|own| own.0 == *name) {
        true => format!("IF(s.name IS NULL, t.`{name}`, s.`{name}`) AS `{name}`"),
        false => format!("t.`{name}`"),
    };
    let supplied =
        (1..).zip(SUPPLIED).map(|(at, (name, kind))| format!("`{name}` {kind} PATH '$[{at}]'"));
    // DISTINCT has MySQL store the sizes once and index them.
    format!(
        "(SELECT {} FROM information_schema.tables t LEFT JOIN (SELECT DISTINCT * FROM JSON_TABLE(CONVERT(X'{}' USING utf8mb4), '$[*]' \
         COLUMNS (name VARCHAR(64) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$[0]', {})) j) s \
         ON t.TABLE_SCHEMA = {} AND s.name = CONVERT(t.TABLE_NAME USING utf8mb4) COLLATE utf8mb4_bin)",
        Vec::from_iter(COLUMNS.iter().map(column)).join(", "),
        hex::encode(sizes),
        Vec::from_iter(supplied).join(", "),
        quote::text(keyspace),
    )
}
