//! Works out which of a statement's tables are limited to given keys, and which lie together.

use super::model::Distribution;
use super::op::Reach;
use super::scope::{Found, Resolved, Scope};
use crate::sql::expr::{self, ColumnName, Constant, Fact};
use crate::sql::outline::{Condition, Outline, Test};

pub struct Colocation<'a> {
    scope: &'a Scope<'a>,
    values: Vec<Option<Vec<Constant>>>,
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
            values: vec![None; count],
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
                let found = key(&column).filter(|found| scope.filters(condition, found));
                if let Some(known) = found.map(|found| &mut self.values[found.table])
                    && known.as_ref().is_none_or(|known| values.len() < known.len())
                {
                    *known = Some(values);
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
                    && self.lie_together(&outer, &inner)
                {
                    self.followers[outer.table].push(inner.table);
                }
            }
            Fact::Exists(_) => {}
        }
    }

    fn lie_together(&self, a: &Resolved<'_>, b: &Resolved<'_>) -> bool {
        let stored = |found: &Resolved<'_>| self.scope.stored[found.table].as_ref();
        stored(a).zip(stored(b)).is_some_and(|(a, b)| a.lies_with(b))
    }

    fn join(&mut self, condition: &Condition, a: Resolved<'_>, b: Resolved<'_>) {
        for (leader, follower) in [(a, b), (b, a)] {
            if self.lie_together(&a, &b) && self.scope.filters(condition, &follower) {
                self.followers[leader.table].push(follower.table);
            }
        }
    }

    /// The shard key that a name certainly is, given the tables that have it. Several have it only
    /// under USING, where it is that of a side that is kept.
    fn key(&self, candidates: Vec<Found<'a>>) -> Option<Resolved<'a>> {
        let is_key = |found: &Resolved<'_>| {
            found.is_direct
                && self.scope.is_key(found)
                && (found.via == found.table || !self.shares_queries)
        };
        let keys = candidates.into_iter().map(|found| found.column().filter(is_key));
        let keys: Vec<Resolved<'a>> = keys.collect::<Option<_>>()?;
        if let [only] = keys.as_slice() {
            return Some(*only);
        }
        let kept = keys.iter().find(|key| !self.scope.outline.tables[key.via].optional)?;
        keys.iter().all(|other| self.lie_together(kept, other)).then_some(*kept)
    }

    /// What limits the rows of one table, whatever those of the others are.
    pub fn reach(&self, table: usize) -> Reach {
        match (self.scope.home(table), &self.values[table]) {
            (Some(Distribution::Pinned(id)), _) => Reach::At(id.clone()),
            (Some(Distribution::Keyed(key)), Some(values)) => {
                Reach::Values(key.clone(), values.clone())
            }
            _ => Reach::All,
        }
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

    /// The reach of each group of tables, and whether shards can answer each for its own rows.
    pub fn groups(&self) -> (Vec<Reach>, bool) {
        let scope = self.scope;
        let mut spread: Vec<usize> = scope.all().filter(|&table| scope.is_spread(table)).collect();
        spread.sort_by_key(|&table| match (&self.values[table], scope.home(table)) {
            (_, Some(Distribution::Pinned(_))) => 0,
            (Some(values), _) => values.len(),
            (None, _) => usize::MAX,
        });
        let leads_all = |&leader: &usize| {
            let mut covered = vec![false; self.followers.len()];
            self.cover(leader, &mut covered);
            spread.iter().all(|&table| covered[table])
        };
        // Each row of the result must come from exactly one row of the leading table.
        let in_every_row = |&table: &usize| self.is_in_every_row(table);
        if let Some(root) = spread.iter().copied().filter(in_every_row).find(leads_all) {
            return (vec![self.reach(root)], true);
        }
        let mut covered = vec![false; self.followers.len()];
        let mut groups = Vec::new();
        for table in spread {
            if !covered[table] {
                self.cover(table, &mut covered);
                groups.push(self.reach(table));
            }
        }
        (groups, false)
    }
}
