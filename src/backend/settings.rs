//! A session's system variables, and the statement that takes a connection from one set to another.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::sql::quote;

/// How long MySQL waits for the gate to read. A scatter reads its shards in turn, so the others
/// must wait for as long as the client is slow.
pub const NET_WRITE_TIMEOUT: &str = "86400";

/// Common variables that any account may set, that change no other, and that a new connection
/// copies from their global value. Assigning that value puts them back. `DEFAULT` would not: it
/// turns `foreign_key_checks` off.
const COPIED_FROM_GLOBAL: &[&str] = &[
    "auto_increment_increment",
    "auto_increment_offset",
    "cte_max_recursion_depth",
    "default_storage_engine",
    "div_precision_increment",
    "explicit_defaults_for_timestamp",
    "foreign_key_checks",
    "group_concat_max_len",
    "information_schema_stats_expiry",
    "innodb_lock_wait_timeout",
    "lc_time_names",
    "lock_wait_timeout",
    "max_execution_time",
    "net_read_timeout",
    "optimizer_switch",
    "sort_buffer_size",
    "sql_auto_is_null",
    "sql_notes",
    "sql_quote_show_create",
    "sql_safe_updates",
    "sql_select_limit",
    "time_zone",
    "transaction_isolation",
    "transaction_read_only",
    "unique_checks",
];

/// Tracking reports NULL as an empty text, which these variables would not take.
const EMPTY_MEANS_NULL: &[&str] =
    &["character_set_results", "innodb_ft_user_stopword_table", "innodb_tmpdir"];

/// SQL for the value that a variable has on a new connection, where that is known.
fn initial_value(name: &str) -> Option<String> {
    match name {
        "timestamp" => Some("0".into()),
        "net_write_timeout" => Some(NET_WRITE_TIMEOUT.into()),
        _ => COPIED_FROM_GLOBAL.contains(&name).then(|| format!("@@GLOBAL.{name}")),
    }
}

/// How a connection gets rid of a variable whose initial value is not known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Undo {
    /// By a reset.
    Exactly,
    /// By `DEFAULT`, for a connection that has state of the same session. It must be reset before
    /// another session has it.
    KeepingState,
}

/// An immutable set of variables that differ, or may differ, from a server's defaults.
#[derive(Debug, Clone, Default)]
pub struct Settings(Arc<Inner>);

#[derive(Debug, Default)]
struct Inner {
    values: BTreeMap<String, String>,
    /// All of `values` in one piece, so that comparing is one `memcmp`.
    flat: String,
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.flat == other.0.flat
    }
}

impl Eq for Settings {}

impl std::hash::Hash for Settings {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.flat.len().hash(state);
    }
}

impl Settings {
    /// Whether a statement's text means the same under both.
    pub fn parse_alike(&self, other: &Self) -> bool {
        const PARSING_VARIABLES: [&str; 5] = [
            "sql_mode",
            "character_set_client",
            "character_set_connection",
            "collation_connection",
            "div_precision_increment",
        ];
        PARSING_VARIABLES.into_iter().all(|name| self.get(name) == other.get(name))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.values.get(name).map(String::as_str)
    }

    /// A copy with these variables set, or with `None` put back to their defaults.
    pub fn with<'a>(&self, changes: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> Self {
        let mut values = self.0.values.clone();
        for (name, value) in changes {
            match value {
                Some(value) => values.insert(name.into(), value.into()),
                None => values.remove(name),
            };
        }
        let flat =
            values.iter().map(|(name, value)| format!("{name}={}:{value}", value.len())).collect();
        Self(Arc::new(Inner { values, flat }))
    }

    /// The variables that `current` has and these lack.
    fn dropped<'a>(&'a self, current: &'a Self) -> impl Iterator<Item = &'a String> {
        current.0.values.keys().filter(|name| self.get(name).is_none())
    }

    /// Whether assignments can take a connection exactly from `current` to these. If not, only a
    /// reset can.
    pub fn can_restore(&self, current: &Self) -> bool {
        self == current || self.dropped(current).all(|name| initial_value(name).is_some())
    }

    /// The assignments that give a connection these settings when it has `current`.
    pub fn assignments_from(&self, current: &Self) -> Vec<String> {
        if self == current {
            return Vec::new();
        }
        let changed = self.0.values.iter().filter(|(name, value)| current.get(name) != Some(value));
        let assign = |name: &str, value: &str| format!("@@SESSION.{}={value}", quote::name(name));
        self.dropped(current)
            .map(|name| assign(name, initial_value(name).as_deref().unwrap_or("DEFAULT")))
            .chain(changed.map(|(name, value)| assign(name, &literal(name, value))))
            .collect()
    }
}

/// Tracking reports every value as text, but a numeric variable takes no string.
fn literal(name: &str, value: &str) -> String {
    let digits = value.strip_prefix('-').unwrap_or(value);
    if value.is_empty() && EMPTY_MEANS_NULL.contains(&name) {
        "NULL".into()
    } else if digits.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit())
        && digits.parse::<f64>().is_ok()
    {
        value.into()
    } else {
        quote::bytes("utf8mb4", value.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_differences_are_sent_and_leftovers_are_undone() {
        let theirs = Settings::default().with([("a", Some("1")), ("time_zone", Some("+01:00"))]);
        let ours =
            Settings::default().with([("a", Some("1")), ("b", Some("x'")), ("c", Some("2.5"))]);
        assert_eq!(
            ours.assignments_from(&theirs).join(","),
            "@@SESSION.`time_zone`=@@GLOBAL.time_zone,@@SESSION.`b`=_utf8mb4 X'7827',@@SESSION.`c`=2.5"
        );
        assert!(ours.can_restore(&theirs));
        assert!(!theirs.can_restore(&ours), "`b` is not known to be safe");
    }
}
