//! Join keys: where the rows that were fetched for one table tell which rows of another matter.

use super::{Builder, Part};
use crate::routing::model::Distribution;
use crate::routing::schema::ColumnType;
use crate::routing::scope::{Resolved, Scope};
use crate::routing::stored::Access;
use crate::sql::expr::{self, ColumnName, Fact};
use crate::sql::outline::{Change, Condition, Test};

/// A row of the follower plays a part only if its value is among the leader's.
#[derive(Debug, Clone, Copy)]
pub struct Link<'a> {
    pub leader: Resolved<'a>,
    pub follower: Resolved<'a>,
    /// Whether the follower's fetch may rely on it.
    pub narrows: bool,
}

impl Link<'_> {
    /// Whether the leader's values, as literals, compare with the follower as its column does.
    fn is_comparable(&self) -> bool {
        use ColumnType::{Binary, Date, DateTime, Decimal, Integer, Text};
        match (&self.leader.column.kind, &self.follower.column.kind) {
            (Text { collation: ours, .. }, Text { collation: theirs, .. }) => ours == theirs,
            (Integer { .. }, Integer { .. })
            | (Binary { .. }, Binary { .. })
            | (Decimal { .. }, Decimal { .. })
            | (DateTime { .. }, DateTime { .. })
            | (Date, Date) => true,
            _ => false,
        }
    }

    /// Whether it ties a subquery in the SET of an UPDATE to a column that may have been set by then.
    fn reads_new_value(&self, scope: &Scope<'_>) -> bool {
        let Change::Update(assignments) = &scope.outline.change else { return false };
        let (column, follower) = (self.leader.column, &scope.outline.tables[self.follower.via]);
        let Some(place) =
            assignments.iter().position(|set| set.value.contains(&follower.span.start))
        else {
            return false;
        };
        // A view may have another name for the column.
        let has_other_names = scope.stored[self.leader.table]
            .as_ref()
            .is_some_and(|stored| stored.access != Access::Direct);
        assignments[..place].iter().any(|set| {
            column.generated || has_other_names || expr::same_name(&set.column.name, &column.name)
        })
    }

    /// Whether the shard of a follower's row has every row of the leader that can match it.
    pub fn is_local(&self, scope: &Scope<'_>) -> bool {
        let (Some(leader), Some(follower)) =
            (&scope.stored[self.leader.table], &scope.stored[self.follower.table])
        else {
            return false;
        };
        let on_keys = scope.is_key(&self.leader)
            && scope.is_key(&self.follower)
            && leader.lies_with(follower);
        leader.model.name == follower.model.name
            && (on_keys || matches!(leader.distribution, None | Some(Distribution::Reference)))
    }
}

impl<'a> Builder<'a> {
    /// The links among the tables that are copied.
    pub(super) fn links(&self, parts: &[Part<'_>]) -> Vec<Link<'a>> {
        let is_copied = |found: Resolved<'_>| parts.iter().any(|part| part.table == found.table);
        let mut links = find(self.scope);
        links.retain(|link| is_copied(link.leader) && is_copied(link.follower));
        links.retain(|link| !link.reads_new_value(self.scope));
        for link in &mut links {
            link.narrows = link.is_comparable() && self.may_narrow(link.follower.table);
        }
        links
    }
}

fn find<'a>(scope: &'a Scope<'a>) -> Vec<Link<'a>> {
    let mut links = Vec::new();
    let mut add = |leader: Resolved<'a>, follower: Resolved<'a>, holds: bool| {
        links.extend((holds && leader.table != follower.table).then_some(Link {
            leader,
            follower,
            narrows: false,
        }));
    };
    for condition in &scope.outline.conditions {
        for (a, b) in equalities(scope, condition) {
            add(a, b, scope.filters(condition, &b));
        }
        for fact in facts(scope, condition) {
            match fact {
                Fact::Within(name, start) => {
                    let (Some(outer), Some((block, inner))) =
                        (scope.seen_from(condition, &name), scope.selected(start))
                    else {
                        continue;
                    };
                    add(inner, outer, scope.filters(condition, &outer));
                    add(
                        outer,
                        inner,
                        scope.is_split_by(block, &inner)
                            && !scope.outline.tables[inner.via].optional,
                    );
                }
                Fact::Exists(start) => {
                    let block =
                        scope.outline.block_at(start).filter(|&block| scope.is_row_by_row(block));
                    let filter =
                        block.and_then(|block| scope.outline.blocks[block].filter.as_ref());
                    let is_filter = |inner: &&Condition| matches!(&inner.test, Test::Expression(test) if filter.is_some_and(|filter| filter.start + 1 == test.start));
                    for (a, b) in scope
                        .outline
                        .conditions
                        .iter()
                        .filter(is_filter)
                        .flat_map(|inner| equalities(scope, inner))
                    {
                        add(a, b, scope.filters(condition, &b));
                    }
                }
                Fact::OneOf(..) | Fact::Equal(..) => {}
            }
        }
    }
    links
}

/// The tables that a condition limits to given values of a column.
pub fn pinned<'a>(scope: &'a Scope<'a>) -> Vec<Resolved<'a>> {
    let of = |condition| {
        facts(scope, condition).into_iter().filter_map(move |fact| match fact {
            Fact::OneOf(name, _) => {
                scope.seen_from(condition, &name).filter(|found| scope.filters(condition, found))
            }
            _ => None,
        })
    };
    scope.outline.conditions.iter().flat_map(of).collect()
}

fn facts(scope: &Scope<'_>, condition: &Condition) -> Vec<Fact> {
    /// Bounds the work of planning; a fact that is left out only widens a fetch.
    const MAX_FACTS: usize = 64;
    match &condition.test {
        Test::Expression(span) => {
            expr::facts(scope.text, span.clone()).into_iter().take(MAX_FACTS).collect()
        }
        Test::Using(..) => Vec::new(),
    }
}

/// The pairs of columns that a condition makes equal, each both ways round.
fn equalities<'a>(
    scope: &'a Scope<'a>,
    condition: &Condition,
) -> Vec<(Resolved<'a>, Resolved<'a>)> {
    let pairs: Vec<_> = match &condition.test {
        Test::Using(names, middle) => {
            let side = |tables, name: &String| {
                scope
                    .among(condition.block, tables, &ColumnName { table: None, name: name.clone() })
                    .column()
            };
            let pair = |name| {
                side(condition.sees.start..*middle, name)
                    .zip(side(*middle..condition.sees.end, name))
            };
            names.iter().filter_map(pair).collect()
        }
        Test::Expression(_) => {
            let pair = |fact| match fact {
                Fact::Equal(a, b) => {
                    scope.seen_from(condition, &a).zip(scope.seen_from(condition, &b))
                }
                _ => None,
            };
            facts(scope, condition).into_iter().filter_map(pair).collect()
        }
    };
    pairs.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]).collect()
}
