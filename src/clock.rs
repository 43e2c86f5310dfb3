//! The time of day. It orders no writes: it is shown to people, dates records and transaction ids, and
//! ends pauses and retention.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

#[expect(clippy::disallowed_methods, reason = "this is the one place that may read it")]
pub fn since_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Whole seconds since 1970, as records store a time.
pub fn epoch_seconds() -> u64 {
    since_epoch().as_secs()
}

/// In RFC 3339.
pub fn timestamp() -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch()).to_string()
}
