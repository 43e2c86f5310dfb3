//! What a session's next statement may ask about the last: its warnings and counts.

use super::trace::Trace;
use crate::gate::client::ResultEnd;
use crate::routing::op::Tier;
use crate::wire::error::{Code, ServerError};
use crate::wire::rows::{Row, number};

const MAX_WARNINGS: usize = 1024;

/// What a statement can ask about the one before it.
#[derive(Debug, Default)]
pub struct Diagnostics {
    /// Rows of `SHOW WARNINGS`.
    pub conditions: Vec<Row>,
    pub count: u64,
    pub row_count: i64,
    pub found_rows: u64,
    /// The same for the statement under way.
    pub new_conditions: Vec<Row>,
    pub new_found_rows: Option<u64>,
    /// How the statement under way runs; `None` is on one shard.
    pub tier: Option<Tier>,
    pub trace: Option<Box<Trace>>,
    /// Warnings about the transaction, for the end of the statement under way.
    pub for_end: Vec<ServerError>,
    kept: bool,
}

pub fn is_error(condition: &Row) -> bool {
    condition.first().is_some_and(|level| level.as_deref() == Some(b"Error"))
}

/// The error that a warning would be in a write under a strict mode. `None` for one that is about
/// the statement's form or its plan, and not about a value.
pub fn strict_error(condition: &Row) -> Option<ServerError> {
    const HARMLESS: [u64; 12] =
        [1287, 1681, 1739, 3090, 3126, 3128, 3135, 3170, 3719, 3778, 4079, 4095];
    let [Some(level), Some(code), Some(message)] = condition.as_slice() else { return None };
    let code = number(code).filter(|code| level == b"Warning" && !HARMLESS.contains(code))?;
    let state = match code {
        1022 | 1048 | 1062 | 1216 | 1217 | 1451 | 1452 | 1586 | 1761 | 1762 => b"23000",
        1242 => b"21000",
        1264 => b"22003",
        1292 => b"22007",
        1365 => b"22012",
        1406 => b"22001",
        _ => b"HY000",
    };
    Some(Code(code as u16, *state).with(message.as_slice()))
}

/// The error that a warning would be in a write without IGNORE, outside strict mode.
pub fn ignored_error(condition: &Row) -> Option<ServerError> {
    const IGNORED: [u16; 15] =
        [1022, 1062, 1216, 1217, 1242, 1369, 1451, 1452, 1526, 1586, 1591, 1748, 1761, 1762, 3819];
    strict_error(condition).filter(|error| IGNORED.contains(&error.code.0))
}

impl Diagnostics {
    /// Names the next statements for shards, if they are traced.
    pub fn trace_as(&mut self, route: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.route = Some(route());
        }
    }

    /// Adds a warning of the gate's to the statement that ends so.
    pub fn warn(&mut self, warning: &ServerError, end: &mut ResultEnd) {
        self.raise("Warning", warning);
        end.ok.warnings = end.ok.warnings.saturating_add(1);
    }

    fn raise(&mut self, level: &str, error: &ServerError) {
        self.add([vec![
            Some(level.into()),
            Some(error.code.0.to_string().into()),
            Some(error.message.clone()),
        ]]);
    }

    /// Adds one shard's conditions, and returns how many were left out as repeats. One that a shard
    /// raises once, in the words of an earlier shard, is about the statement and not about a row;
    /// where each shard has `own_rows`, only a deprecation is.
    pub fn add_from_shard(&mut self, conditions: Vec<Row>, own_rows: bool) -> u16 {
        let is_repeat = |condition: &Row| {
            let is_deprecation =
                condition.get(1).is_some_and(|code| code.as_deref() == Some(b"1287"));
            (!own_rows || is_deprecation)
                && self.new_conditions.contains(condition)
                && conditions.iter().filter(|other| *other == condition).count() == 1
        };
        let fresh: Vec<Row> = conditions
            .iter()
            .take(MAX_WARNINGS)
            .filter(|condition| !is_repeat(condition))
            .cloned()
            .collect();
        let repeats = conditions.len().min(MAX_WARNINGS) - fresh.len();
        self.add(fresh);
        repeats as u16
    }

    fn add(&mut self, conditions: impl IntoIterator<Item = Row>) {
        let room = MAX_WARNINGS - self.new_conditions.len();
        self.new_conditions.extend(conditions.into_iter().take(room));
    }

    /// Puts conditions that were taken out of `new_conditions` back before those raised since.
    pub fn put_back(&mut self, earlier: Vec<Row>) {
        let later = std::mem::replace(&mut self.new_conditions, earlier);
        self.add(later);
    }

    pub fn errors(&self) -> u64 {
        self.conditions.iter().filter(|condition| is_error(condition)).count() as u64
    }

    /// A `COM_STMT_PREPARE` that succeeds must leave nothing for the next statement.
    pub fn end_prepare(&mut self) {
        self.new_conditions.clear();
        self.kept = false;
    }

    /// Marks the statement under way as one that only looks at the diagnostics.
    pub fn keep(&mut self) {
        self.kept = true;
    }

    pub fn finish(&mut self, mut outcome: Result<&mut ResultEnd, &ServerError>) {
        while let Some(warning) = self.for_end.pop() {
            self.warn(&warning, outcome.as_deref_mut().unwrap_or(&mut ResultEnd::default()));
        }
        let end = outcome.as_deref().ok();
        self.row_count =
            end.filter(|end| end.rows.is_none()).map_or(-1, |end| end.ok.affected_rows as i64);
        if std::mem::take(&mut self.kept) && end.is_some() {
            return;
        }
        if let Err(error) = outcome
            && !self.new_conditions.iter().any(is_error)
        {
            self.raise("Error", error);
        }
        self.found_rows =
            self.new_found_rows.take().or(end.and_then(|end| end.rows)).unwrap_or(self.found_rows);
        self.conditions = std::mem::take(&mut self.new_conditions);
        self.count =
            (self.conditions.len() as u64).max(end.map_or(0, |end| end.ok.warnings.into()));
    }
}
