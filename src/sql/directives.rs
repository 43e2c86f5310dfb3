//! Vitess's directives, as in `SELECT /*vt+ QUERY_TIMEOUT_MS=100 */ …`.

use super::text::Text;
use crate::wire::error::{Code, ServerError};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Directives {
    pub timeout_ms: Option<u64>,
    pub errors_as_warnings: bool,
    pub allow_scatter: bool,
    /// Whether a full-text rank may be that of a row among its shard's.
    pub allow_shard_ranks: bool,
    pub no_batch: bool,
    /// The only shards that DDL is to reach.
    pub shards: Option<Vec<String>>,
}

impl Directives {
    /// Only comments between tokens count, since only those are part of a statement's shape.
    /// Directives that mean nothing here, such as `WORKLOAD_NAME`, are passed over.
    pub fn of(text: &Text<'_>) -> Result<Self, ServerError> {
        let mut directives = Self::default();
        for (before, after) in text.tokens.iter().zip(text.tokens.iter().skip(1)) {
            let gap = text.between(before.end as usize, after.start as usize);
            if gap.len() < "/*vt+*/".len() {
                continue;
            }
            for comment in String::from_utf8_lossy(gap).split("/*vt+").skip(1) {
                let words = comment.split("*/").next().unwrap_or_default().split_whitespace();
                words.into_iter().try_for_each(|word| directives.take(word))?;
            }
        }
        Ok(directives)
    }

    fn take(&mut self, word: &str) -> Result<(), ServerError> {
        let (name, value) = word.split_once('=').unwrap_or((word, "true"));
        let is_on = !["0", "false"].contains(&value.to_lowercase().as_str());
        match name.to_uppercase().as_str() {
            "QUERY_TIMEOUT_MS" => {
                let wrong = |_| {
                    Code::WRONG_ARGUMENTS.with("QUERY_TIMEOUT_MS takes a number of milliseconds")
                };
                self.timeout_ms = Some(value.parse::<u32>().map_err(wrong)?.into());
            }
            "SCATTER_ERRORS_AS_WARNINGS" => self.errors_as_warnings = is_on,
            "ALLOW_SCATTER" => self.allow_scatter = is_on,
            "ALLOW_SHARD_RANKS" => self.allow_shard_ranks = is_on,
            "NO_BATCH" => self.no_batch = is_on,
            "SHARDS" => self.shards = Some(value.split(',').map(String::from).collect()),
            _ => {}
        }
        Ok(())
    }
}
