//! The statements that are kept prepared on a pooled connection, and how many it may keep.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::wire::field;
use crate::wire::statement::{Param, ParamType};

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

/// The parameters of one execution.
#[derive(Debug, Clone, Copy)]
pub struct Arguments<'a> {
    pub params: &'a [Param<'a>],
    /// Whether a NULL may meet a parameter of any type, since no result's column could show that.
    pub is_null_untyped: bool,
}

const NO_TYPE: ParamType = ParamType { kind: field::NULL, unsigned: false };

/// One type for all that MySQL treats alike.
fn family(param: &Param<'_>) -> ParamType {
    match param.of.kind {
        _ if param.bytes.is_none() => NO_TYPE,
        field::TINY | field::SHORT | field::LONG => ParamType { kind: field::LONGLONG, ..param.of },
        _ => param.of,
    }
}

#[derive(Debug)]
struct Kept {
    id: u32,
    used: u64,
    /// Those that it has run with. MySQL keeps them: after a DOUBLE it takes a DECIMAL as one too.
    /// So other types need another statement, or one client's would change the next one's answer.
    types: Option<Box<[ParamType]>>,
}

impl Kept {
    /// Whether it would answer as a new statement would. If so, it notes the types.
    fn take(&mut self, Arguments { params, is_null_untyped }: Arguments<'_>) -> bool {
        let types = self.types.get_or_insert_with(|| params.iter().map(family).collect());
        let fits = |(own, new): (&ParamType, ParamType)| {
            *own == new || (is_null_untyped && (*own == NO_TYPE || new == NO_TYPE))
        };
        if !types.iter().zip(params.iter().map(family)).all(fits) {
            return false;
        }
        for (own, param) in types.iter_mut().zip(params).filter(|(own, _)| **own == NO_TYPE) {
            *own = family(param);
        }
        true
    }
}

#[derive(Debug, Default)]
pub struct StatementCache {
    by_text: HashMap<Box<[u8]>, Vec<Kept>, foldhash::fast::RandomState>,
    clock: u64,
}

impl StatementCache {
    pub fn len(&self) -> usize {
        self.by_text.values().map(Vec::len).sum()
    }

    /// MySQL's id for a statement that may run with these arguments.
    pub fn get(&mut self, sql: &[u8], arguments: Arguments<'_>) -> Option<u32> {
        self.clock += 1;
        let mut all = self.by_text.get_mut(sql)?.iter_mut();
        let kept = all.find_map(|kept| kept.take(arguments).then_some(kept))?;
        kept.used = self.clock;
        Some(kept.id)
    }

    /// Adds one that is about to run with `arguments`. With none, it replaces all of that text.
    /// Returns the ids of the statements that must be closed, to keep within `most`.
    pub fn insert(
        &mut self,
        (sql, id): (&[u8], u32),
        arguments: Option<Arguments<'_>>,
        most: usize,
    ) -> Vec<u32> {
        let replaced = if arguments.is_none() { self.by_text.remove(sql) } else { None };
        let mut evicted = Vec::from_iter(replaced.into_iter().flatten().map(|kept| kept.id));
        while self.len() >= most.max(1)
            || self.by_text.iter().map(|(sql, all)| sql.len() * all.len()).sum::<usize>()
                > MAX_STATEMENT_BYTES
        {
            let oldest = self.by_text.values().flatten().map(|kept| kept.used).min();
            self.by_text.retain(|_, all| {
                let unused = all.extract_if(.., |kept| Some(kept.used) == oldest);
                evicted.extend(unused.map(|kept| kept.id));
                !all.is_empty()
            });
        }
        self.clock += 1;
        let types = arguments.map(|arguments| arguments.params.iter().map(family).collect());
        self.by_text.entry(sql.into()).or_default().push(Kept { id, used: self.clock, types });
        evicted
    }

    /// Empties the cache, and returns the ids.
    pub fn take_all(&mut self) -> Vec<u32> {
        self.by_text.drain().flat_map(|(_, all)| all).map(|kept| kept.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONE: Arguments<'_> = Arguments { params: &[], is_null_untyped: false };

    #[test]
    fn the_statement_unused_for_longest_goes_first() {
        let mut cache = StatementCache::default();
        assert!(cache.insert((b"a", 1), None, 2).is_empty());
        assert!(cache.insert((b"b", 2), None, 2).is_empty());
        assert_eq!(cache.get(b"a", NONE), Some(1));
        assert_eq!(cache.insert((b"c", 3), None, 2), [2]);
        assert_eq!(cache.insert((b"c", 4), None, 1), [3, 1]);
    }

    #[test]
    fn a_statement_serves_only_the_types_that_it_has_run_with() {
        let param = |kind, bytes| [Param { of: ParamType { kind, unsigned: false }, bytes }];
        let [tiny, long, double] = [field::TINY, field::LONG, field::DOUBLE]
            .map(|kind| param(kind, Some(b"1".as_slice())));
        let null = param(field::LONG, None);
        let of_read = |params| Arguments { params, is_null_untyped: false };
        let mut cache = StatementCache::default();
        cache.insert((b"a", 1), None, 9);
        assert_eq!(cache.get(b"a", of_read(&tiny)), Some(1));
        assert_eq!(cache.get(b"a", of_read(&double)), None);
        assert!(cache.insert((b"a", 2), Some(of_read(&double)), 9).is_empty());
        assert_eq!(cache.get(b"a", of_read(&double)), Some(2));
        assert_eq!(cache.get(b"a", of_read(&long)), Some(1));
        assert_eq!(cache.get(b"a", of_read(&null)), None);
        assert_eq!(cache.get(b"a", Arguments { params: &null, is_null_untyped: true }), Some(1));
    }
}
