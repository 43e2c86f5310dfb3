//! The statements that this gate has seen, without their literals, for `shardgate plan`.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::sql::lexer::Dialect;
use crate::sql::stand_ins;
use crate::sql::text::Text;

/// When there are so many, the rarer half goes.
const MAX_STATEMENTS: usize = 4000;
/// A busy gate counts one statement in 256 for them all.
const SAMPLING_ERROR: u64 = 1024;
const MAX_BYTES: usize = 16 << 10;

/// All the statements that differ only in their values.
#[derive(Debug, Clone)]
pub struct Seen {
    pub keyspace: String,
    /// One of them, with stand-ins for its values.
    pub sql: Vec<u8>,
    pub dialect: Dialect,
    pub count: u64,
}

#[derive(Debug, Default)]
pub struct Workload(Mutex<HashMap<u64, Seen>>);

impl Workload {
    /// It allocates nothing for a statement that it knows.
    pub fn count(&self, keyspace: &str, text: &Text<'_>, count: u64) {
        if !stand_ins::may_use_rows(text) {
            return;
        }
        let id = stand_ins::fingerprint(keyspace, text);
        if let Some(known) = self.0.lock().get_mut(&id) {
            known.count += count;
            return;
        }
        let Some(sql) = stand_ins::example(text, MAX_BYTES) else { return };
        let mut all = self.0.lock();
        if all.len() >= MAX_STATEMENTS {
            let mut counts = Vec::from_iter(all.iter().map(|(id, own)| (own.count, *id)));
            let median = *counts.select_nth_unstable(MAX_STATEMENTS / 2).1;
            all.retain(|id, own| (own.count, *id) > median);
        }
        all.insert(id, Seen { keyspace: keyspace.into(), sql, dialect: text.dialect, count });
    }

    /// Those of a keyspace, and those that only `other` has. Its counts are exact, and stand unless they
    /// are far too low. The most frequent come first.
    pub fn with(&self, other: Self, keyspace: &str) -> Vec<Seen> {
        let mut all = other.0.into_inner();
        for (id, own) in self.0.lock().iter().filter(|(_, own)| own.keyspace == keyspace) {
            let exact = all.get(id).map(|known| known.count);
            let count =
                exact.filter(|exact| own.count < 2 * exact + SAMPLING_ERROR).unwrap_or(own.count);
            all.insert(*id, Seen { count, ..own.clone() });
        }
        let mut all = Vec::from_iter(all.into_values());
        all.sort_by(|a, b| (b.count, &a.sql).cmp(&(a.count, &b.sql)));
        all
    }
}
