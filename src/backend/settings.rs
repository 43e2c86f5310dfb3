//! A session's system variables, and the statement that takes a connection from one set to another.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::sql::quote;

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

impl Settings {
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

    /// The assignments that give a connection these settings when it has `current`.
    pub fn assignments_from(&self, current: &Self) -> Vec<String> {
        let dropped = current.0.values.keys().filter(|name| self.get(name).is_none());
        let changed = self.0.values.iter().filter(|(name, value)| current.get(name) != Some(value));
        let assign = |name: &str, value: &str| format!("@@SESSION.{}={value}", quote::name(name));
        dropped
            .map(|name| assign(name, "DEFAULT"))
            .chain(changed.map(|(name, value)| assign(name, &literal(name, value))))
            .collect()
    }
}

/// Tracking reports every value as text, but a numeric variable takes no string.
fn literal(name: &str, value: &str) -> String {
    let digits = value.strip_prefix('-').unwrap_or(value);
    if value.is_empty() && name == "character_set_results" {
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
            "@@SESSION.`time_zone`=DEFAULT,@@SESSION.`b`=_utf8mb4 X'7827',@@SESSION.`c`=2.5"
        );
    }
}
