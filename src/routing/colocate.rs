//! Works out which of a statement's tables are limited to given keys, and which lie together.

use std::collections::{BTreeMap, BTreeSet};

use super::lookup::{Index, Lookup};
use super::model::Distribution;
use super::op::{NamedKeys, Reach};
use super::scope::{Found, Resolved, Scope};
use super::stored::Access;
use crate::sql::expr::{self, ColumnName, Constant, Fact};
use crate::sql::outline::{Condition, Outline, Test};

pub struct Colocation<'a> {
    scope: &'a Scope<'a>,
    /// For each table, the values that its stored columns are limited to.
    values: Vec<BTreeMap<String, Vec<Constant>>>,
    /// The parts of the shard key in which a table equals its leader, by the leader and itself.
    equal_parts: BTreeMap<(usize, usize), BTreeSet<usize>>,
    /// `followers[a]` holds `b` if a row of `b` matters only beside a row of `a` with its key.
    followers: Vec<Vec<usize>>,
    /// Whether a common table expression is used twice, so that one use does not limit its tables.
    shares_queries: bool,
}

impl<'a> Colocation<'a> {
    pub fn new(scope: &'a Scope<'a>) -> Self {
        let count = scope.all().len();
        let mut ctes: Vec<usize> =
            scope.outline.tables.iter().filter_map(|used| used.cte).collect();
        ctes.sort_unstable();
        let mut this = Self {
            scope,
            values: vec![BTreeMap::new(); count],
            equal_parts: BTreeMap::new(),
            followers: vec![Vec::new(); count],
            shares_queries: ctes.windows(2).any(|pair| pair[0] == pair[1]),
        };
        for condition in &scope.outline.conditions {
            match &condition.test {
                Test::Expression(span) => {
                    for fact in expr::facts(scope.text, span.clone()) {
                        this.learn(condition, fact);
                    }
                }
                Test::Using(columns, middle) => {
                    for name in columns {
                        let column = ColumnName { table: None, name: name.clone() };
                        let side =
                            |range| this.key(scope.each_among(condition.block, range, &column));
                        if let (Some(a), Some(b)) =
                            (side(condition.sees.start..*middle), side(*middle..condition.sees.end))
                        {
                            this.join(condition, a, b);
                        }
                    }
                }
            }
        }
        this
    }

    fn learn(&mut self, condition: &Condition, fact: Fact) {
        let scope = self.scope;
        let key = |name: &ColumnName| self.key(scope.each_seen_from(condition, name));
        match fact {
            Fact::OneOf(column, values) => {
                let found = self.column(scope.each_seen_from(condition, &column));
                if let Some(found) = found.filter(|found| scope.filters(condition, found)) {
                    let name = found.column.stored_name();
                    let known = &mut self.values[found.table];
                    if known.get(name).is_none_or(|known| values.len() < known.len()) {
                        known.insert(name.into(), values);
                    }
                }
            }
            Fact::Equal(a, b) => {
                if let (Some(a), Some(b)) = (key(&a), key(&b)) {
                    self.join(condition, a, b);
                }
            }
            Fact::Within(column, start) => {
                let selected = scope.selected(start).filter(|(block, found)| {
                    scope.is_split_by(*block, found) && !scope.outline.tables[found.via].optional
                });
                let inner = selected.and_then(|(_, found)| self.key(vec![Found::Column(found)]));
                if let (Some(outer), Some(inner)) = (key(&column), inner)
                    && scope.is_key(&outer)
                    && self.lie_together(&outer, &inner)
                {
                    self.followers[outer.table].push(inner.table);
                }
            }
            Fact::Exists(_) => {}
        }
    }

    /// Which part of its table's shard key a column is, and how many parts that has.
    fn part(&self, found: &Resolved<'_>) -> Option<(usize, usize)> {
        let stored = self.scope.stored[found.table].as_ref()?;
        Some((stored.key_part(found.column)?, stored.key()?.parts.len()))
    }

    /// Whether both are the same part of keys that place equal rows together.
    fn lie_together(&self, a: &Resolved<'_>, b: &Resolved<'_>) -> bool {
        let stored = |found: &Resolved<'_>| self.scope.stored[found.table].as_ref();
        stored(a).zip(stored(b)).is_some_and(|(a, b)| a.lies_with(b))
            && self.part(a).is_some_and(|part| Some(part) == self.part(b))
    }

    fn join(&mut self, condition: &Condition, a: Resolved<'_>, b: Resolved<'_>) {
        let Some((part, count)) = self.part(&a).filter(|_| self.lie_together(&a, &b)) else {
            return;
        };
        for (leader, follower) in [(a, b), (b, a)] {
            if self.scope.filters(condition, &follower) {
                let equal = self.equal_parts.entry((leader.table, follower.table)).or_default();
                if equal.insert(part) && equal.len() == count {
                    self.followers[leader.table].push(follower.table);
                }
            }
        }
    }

    /// The column that a name certainly is, given the tables that have it. Several have it only under
    /// USING, where it counts if it is a part of their shard keys, as that of a side that is kept.
    fn column(&self, candidates: Vec<Found<'a>>) -> Option<Resolved<'a>> {
        let is_sure = |found: &Resolved<'_>| {
            found.is_direct && (found.via == found.table || !self.shares_queries)
        };
        let keys = candidates.into_iter().map(|found| found.column().filter(is_sure));
        let keys: Vec<Resolved<'a>> = keys.collect::<Option<_>>()?;
        if let [only] = keys.as_slice() {
            return Some(*only);
        }
        let kept = keys.iter().find(|key| !self.scope.outline.tables[key.via].optional)?;
        keys.iter().all(|other| self.lie_together(kept, other)).then_some(*kept)
    }

    /// The same if it is a part of a shard key.
    fn key(&self, candidates: Vec<Found<'a>>) -> Option<Resolved<'a>> {
        self.column(candidates).filter(|found| self.part(found).is_some())
    }

    /// The values that a stored column of a table is limited to.
    pub fn values(&self, table: usize, column: &str) -> Option<&Vec<Constant>> {
        self.values[table].get(column)
    }

    /// What limits the rows of one table, whatever those of the others are.
    pub fn reach(&self, table: usize) -> Reach {
        match self.scope.home(table) {
            Some(Distribution::Pinned(id)) => Reach::At(id.clone()),
            Some(Distribution::Keyed(key)) => {
                let known = key.columns().map_while(|own| self.values(table, &own.name).cloned());
                match Vec::from_iter(known) {
                    known if known.is_empty() => Reach::All,
                    known => Reach::Values(key.clone(), known),
                }
            }
            _ => Reach::All,
        }
    }

    pub fn named_keys(&self) -> Vec<NamedKeys> {
        const MAX_TABLES: usize = 8;
        const MAX_VALUES: usize = 64;
        let named = |table: usize| {
            let stored = self.scope.stored[table].as_ref()?;
            let key = stored.key()?.clone();
            let values = self.values(table, &key.parts.first()?.column.name)?;
            let values = values.iter().copied().take(MAX_VALUES).collect();
            Some(NamedKeys { table: stored.name.into(), key, values })
        };
        self.scope.all().filter_map(named).take(MAX_TABLES).collect()
    }

    /// The best index that limits a table's rows, where its shard key does not.
    pub fn lookup(&self, table: usize) -> Option<Lookup> {
        let stored =
            self.scope.stored[table].as_ref().filter(|own| own.access == Access::Direct)?;
        if self.values[table].is_empty() || !matches!(self.reach(table), Reach::All) {
            return None;
        }
        let lookup = |index: Index| {
            let values =
                index.parts.iter().map(|part| self.values(table, &part.column.name).cloned());
            Lookup::new(values.collect::<Option<_>>()?, index)
        };
        let (keys, named) = stored.constraints();
        let lookups = keys.indexes(named).into_iter().filter_map(lookup);
        lookups.min_by_key(|lookup| (!lookup.index.is_unique, lookup.count()))
    }

    /// Whether the shard of a row of `leader` has every row of these tables that matters beside it.
    /// No other table's part in that is counted on.
    pub fn leads(&self, leader: usize, tables: &[usize]) -> bool {
        let mut covered = vec![true; self.followers.len()];
        for &table in tables.iter().chain([&leader]) {
            covered[table] = false;
        }
        self.cover(leader, &mut covered);
        let keyspace = |table: usize| Some(&self.scope.stored[table].as_ref()?.model.name);
        let is_everywhere =
            |table| !self.scope.is_spread(table) && keyspace(table) == keyspace(leader);
        tables.iter().all(|&table| covered[table] || is_everywhere(table))
    }

    /// For each table, a number that it shares with those that equal keys tie it to.
    pub fn families(&self) -> Vec<usize> {
        let mut families: Vec<usize> = self.scope.all().collect();
        for (leader, followers) in self.followers.iter().enumerate() {
            for &follower in followers {
                let (kept, merged) = (families[leader], families[follower]);
                for family in families.iter_mut().filter(|family| **family == merged) {
                    *family = kept;
                }
            }
        }
        families
    }

    /// Marks `leader` and all that follow it.
    fn cover(&self, leader: usize, covered: &mut [bool]) {
        let mut pending = vec![leader];
        while let Some(table) = pending.pop() {
            if !std::mem::replace(&mut covered[table], true) {
                pending.extend(&self.followers[table]);
            }
        }
    }

    /// Whether the table is in the outermost block, or in queries that only pass its rows on to it.
    fn is_in_every_row(&self, table: usize) -> bool {
        let Outline { tables, blocks, .. } = self.scope.outline;
        let mut used = &tables[table];
        for _ in 0..crate::sql::MAX_DEPTH {
            if used.optional || used.block == 0 {
                break;
            }
            let (index, block) = (used.block, &blocks[used.block]);
            let Some(outer) = tables.iter().find(|outer| outer.body == Some(index)) else { break };
            let uses = tables.iter().filter(|other| other.body == Some(index)).count();
            if uses > 1
                || block.distinct
                || block.order.is_some()
                || !self.scope.is_row_by_row(index)
            {
                break;
            }
            used = outer;
        }
        used.block == 0 && !used.optional
    }

    /// The reach of each group of tables. If shards can answer each for its own rows, there is one
    /// group, and the table that leads it comes second.
    pub fn groups(&self) -> (Vec<Reach>, Option<usize>) {
        let scope = self.scope;
        let mut spread: Vec<usize> = scope.all().filter(|&table| scope.is_spread(table)).collect();
        spread.sort_by_cached_key(|&table| match self.reach(table) {
            Reach::Values(key, known) => {
                (key.parts.len() - known.len(), known.iter().map(Vec::len).max().unwrap_or(0))
            }
            Reach::All => (usize::MAX, self.lookup(table).map_or(usize::MAX, |own| own.count())),
            _ => (0, 0),
        });
        let leads_all = |&leader: &usize| {
            let mut covered = vec![false; self.followers.len()];
            self.cover(leader, &mut covered);
            spread.iter().all(|&table| covered[table])
        };
        // Each row of the result must come from exactly one row of the leading table.
        let in_every_row = |&table: &usize| self.is_in_every_row(table);
        if let Some(root) = spread.iter().copied().filter(in_every_row).find(leads_all) {
            return (vec![self.reach(root)], Some(root));
        }
        let mut covered = vec![false; self.followers.len()];
        let mut groups = Vec::new();
        for table in spread {
            if !covered[table] {
                self.cover(table, &mut covered);
                groups.push(self.reach(table));
            }
        }
        (groups, None)
    }
}
