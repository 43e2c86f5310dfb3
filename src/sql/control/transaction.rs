//! Reads the options of `START TRANSACTION` and `SET TRANSACTION`.

use super::{Control, syntax_error};
use crate::sql::text::Text;
use crate::wire::error::{Code, ServerError};

/// A `SET TRANSACTION` statement, which holds for one transaction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Characteristic {
    pub sql: Vec<u8>,
    /// If it chooses an isolation level: whether that is known to lock gaps.
    pub locks_gaps: Option<bool>,
    /// Its access mode, if it has one.
    pub read_only: Option<bool>,
}

impl Characteristic {
    pub fn of(text: &Text<'_>) -> Self {
        let mode = (0..text.len()).find(|&at| text.is_any(at, &["ONLY", "WRITE"]));
        let assigned = (text.variable(1).as_deref() == Some("transaction_read_only")).then(|| {
            let value = text.string(3).unwrap_or(text.bytes(3).into());
            ["1", "ON", "TRUE"].iter().any(|on| value.eq_ignore_ascii_case(on.as_bytes()))
        });
        Self {
            sql: text.source(0..text.len()).to_vec(),
            locks_gaps: chosen_level_locks_gaps(text),
            read_only: assigned.or(mode.map(|at| text.is(at, "ONLY"))),
        }
    }
}

/// `None` if it chooses no isolation level.
fn chosen_level_locks_gaps(text: &Text<'_>) -> Option<bool> {
    let sets_isolation = |at| {
        text.is(at, "ISOLATION") || text.variable(at).as_deref() == Some("transaction_isolation")
    };
    let locks_gaps = |at| {
        let level = text.string(at).map_or_else(
            || text.keyword(at),
            |level| String::from_utf8_lossy(&level).to_uppercase(),
        );
        matches!(level.as_str(), "REPEATABLE" | "REPEATABLE-READ" | "SERIALIZABLE")
    };
    (0..text.len()).any(sets_isolation).then(|| (0..text.len()).any(locks_gaps))
}

/// The id in `SHOW TRANSACTION STATUS FOR 'id'`.
pub fn asked_id(text: &Text<'_>) -> Result<String, ServerError> {
    let at = text.past(3, &["FOR"]);
    let id = text.string(at).filter(|_| text.len() == at + 1);
    let usage = "write SHOW TRANSACTION STATUS FOR 'id', with the id that a failed commit gave";
    Ok(String::from_utf8_lossy(&id.ok_or_else(|| Code::SYNTAX.with(usage))?).into())
}

/// Whether a locking read may name the tables that it locks, as with `FOR UPDATE OF`.
pub fn may_lock_some_tables(text: &Text<'_>) -> bool {
    (0..text.len()).any(|at| text.is(at, "OF"))
}

/// Whether a `SHOW` reads the data dictionary's tables in the session's transaction. `None` for
/// any other statement.
pub fn shows_dictionary(text: &Text<'_>) -> Option<bool> {
    const LISTS: &[&str] = &[
        "TABLES",
        "COLUMNS",
        "FIELDS",
        "INDEX",
        "INDEXES",
        "KEYS",
        "TRIGGERS",
        "EVENTS",
        "COLLATION",
        "CHARACTER",
        "CHARSET",
        "CHAR",
    ];
    let what = text.past(text.past(1, &["EXTENDED"]), &["FULL"]);
    let is_status =
        text.is_any(what, &["TABLE", "PROCEDURE", "FUNCTION"]) && text.is(what + 1, "STATUS");
    text.is(0, "SHOW").then(|| is_status || text.is_any(what, LISTS))
}

pub(super) fn start(text: &Text<'_>) -> Result<Control, ServerError> {
    let mut read_only = None;
    let mut snapshot = false;
    for option in text.list(2..text.len()) {
        let is = |words: &[&str]| option.len() == words.len() && text.are(option.start, words);
        if is(&["WITH", "CONSISTENT", "SNAPSHOT"]) {
            snapshot = true;
        } else if read_only.is_none() && (is(&["READ", "ONLY"]) || is(&["READ", "WRITE"])) {
            read_only = Some(is(&["READ", "ONLY"]));
        } else {
            return Err(syntax_error(text, option.start));
        }
    }
    Ok(Control::Begin { read_only, snapshot })
}
