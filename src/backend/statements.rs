//! The statements that are kept prepared on a pooled connection, and how many it may keep.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

const MAX_STATEMENTS: usize = 128;
const MAX_STATEMENT_BYTES: usize = 1 << 20;

/// How many statements each connection to a tablet may keep. MySQL's `max_prepared_stmt_count`
/// covers the whole server, and so other gates too.
#[derive(Debug, Default)]
pub struct StatementQuota {
    connections: usize,
    /// 0 until the server has been asked.
    each: AtomicUsize,
}

impl StatementQuota {
    pub fn new(connections: usize) -> Self {
        Self { connections, each: AtomicUsize::new(0) }
    }

    pub fn each(&self) -> Option<usize> {
        Some(self.each.load(Ordering::Relaxed)).filter(|each| *each > 0)
    }

    /// Takes two fifths of the server's limit, so that two gates fit with room to spare.
    pub fn fit(&self, server_limit: usize) {
        let share = server_limit * 2 / 5 / self.connections.max(1);
        self.each.store(share.clamp(1, MAX_STATEMENTS), Ordering::Relaxed);
    }

    /// For a server that is at its limit while a connection keeps so many.
    pub fn halve(&self, kept: usize) {
        self.each.fetch_min((kept / 2).max(1), Ordering::Relaxed);
    }

    /// Undoes a little of [`Self::halve`], by having the server asked again.
    pub fn forget(&self) {
        self.each.store(0, Ordering::Relaxed);
    }
}

#[derive(Debug, Default)]
pub struct StatementCache {
    /// MySQL's id and the time of last use, by text.
    statements: HashMap<Box<[u8]>, (u32, u64), foldhash::fast::RandomState>,
    clock: u64,
}

impl StatementCache {
    pub fn len(&self) -> usize {
        self.statements.len()
    }

    pub fn get(&mut self, sql: &[u8]) -> Option<u32> {
        self.clock += 1;
        let (id, used) = self.statements.get_mut(sql)?;
        *used = self.clock;
        Some(*id)
    }

    /// Returns the ids of the statements that must be closed to keep within `most`.
    pub fn insert(&mut self, sql: &[u8], id: u32, most: usize) -> Vec<u32> {
        let mut evicted = Vec::from_iter(self.statements.remove(sql).map(|(id, _)| id));
        while self.statements.len() >= most.max(1)
            || self.statements.keys().map(|sql| sql.len()).sum::<usize>() > MAX_STATEMENT_BYTES
        {
            let oldest = self.statements.values().map(|(_, used)| *used).min();
            let unused = self.statements.extract_if(|_, (_, used)| Some(*used) == oldest);
            evicted.extend(unused.map(|(_, (id, _))| id));
        }
        self.clock += 1;
        self.statements.insert(sql.into(), (id, self.clock));
        evicted
    }

    /// Empties the cache, and returns the ids.
    pub fn take_all(&mut self) -> Vec<u32> {
        self.statements.drain().map(|(_, (id, _))| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_statement_unused_for_longest_goes_first() {
        let mut cache = StatementCache::default();
        assert!(cache.insert(b"a", 1, 2).is_empty() && cache.insert(b"b", 2, 2).is_empty());
        assert_eq!(cache.get(b"a"), Some(1));
        assert_eq!(cache.insert(b"c", 3, 2), [2]);
        assert_eq!(cache.insert(b"c", 4, 1), [3, 1]);
    }
}
