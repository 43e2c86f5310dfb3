//! The order of a gather's fetches. The table that is likely to give the fewest rows goes first, and
//! lends its keys to others. The gate has no statistics, so it goes by keys, indexes and types.

use super::links::{self, Link};
use super::{Builder, Part};
use crate::routing::op::Reach;
use crate::routing::schema::{Column, ColumnType};

/// Why a table may give few rows, from the best reason to none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Narrowing {
    ByKey,
    /// It joins a table that gives few rows for one of the better reasons.
    ByFewKeys,
    ByIndex,
    /// It is a reference table, so small, and some condition narrows it.
    Reference,
    ByEquality,
    /// It joins a table that is narrowed for one of the worse reasons.
    ByKeys,
    ByFilter,
    /// No table that is left can narrow it.
    Last,
    None,
}

impl Narrowing {
    fn gives_few(self) -> bool {
        self <= Self::ByEquality && self != Self::Reference
    }
}

/// Whether a column has so few values that an equality leaves much of its table.
fn is_flag(column: &Column) -> bool {
    matches!(column.type_name(), "enum" | "tinyint" | "bit")
        || matches!(column.kind, ColumnType::Text { chars: ..=1, .. })
}

impl<'a> Builder<'a> {
    pub(super) fn in_order(&self, mut waiting: Vec<Part<'a>>, links: &[Link<'_>]) -> Vec<Part<'a>> {
        let pinned = links::pinned(self.scope);
        let links: Vec<&Link<'_>> = links.iter().filter(|link| link.narrows).collect();
        let mut done: Vec<(Part<'a>, Narrowing)> = Vec::new();
        while !waiting.is_empty() {
            let rank = |part: &Part<'_>| {
                let leaders = || links.iter().filter(|link| link.follower.table == part.table);
                let place = |link: &&Link<'_>| {
                    done.iter().position(|(own, _)| own.table == link.leader.table)
                };
                let led = || leaders().filter_map(place).map(|at| (at, done[at].1));
                let equal = || {
                    pinned
                        .iter()
                        .filter(|found| found.table == part.table)
                        .map(|found| found.column)
                };
                let is_led = led().any(|(_, how)| how <= Narrowing::ByFilter);
                let is_reference =
                    self.scope.stored[part.table].as_ref().is_some_and(|own| own.is_reference());
                let signs = [
                    (
                        Narrowing::ByKey,
                        part.first_rows.is_some()
                            || matches!(self.colocation.reach(part.table), Reach::Values(..))
                            || (!is_reference
                                && part.definition.is_unique_in(&equal().collect::<Vec<_>>())),
                    ),
                    (Narrowing::ByFewKeys, led().any(|(_, how)| how.gives_few())),
                    (Narrowing::Reference, is_reference && (is_led || part.filter.is_some())),
                    (Narrowing::ByIndex, equal().any(|column| column.is_indexed)),
                    (Narrowing::ByEquality, equal().any(|column| !is_flag(column))),
                    (Narrowing::ByKeys, is_led),
                    (Narrowing::ByFilter, part.filter.is_some()),
                    (Narrowing::Last, leaders().all(|link| place(link).is_some())),
                ];
                let how =
                    signs.iter().find(|(_, holds)| *holds).map_or(Narrowing::None, |(how, _)| *how);
                // Among equals: one that its keys cannot multiply, and then one near the start.
                let is_unique =
                    |link: &&&Link<'_>| part.definition.is_unique_in(&[link.follower.column]);
                let multiplies = match is_led {
                    true => !leaders().filter(is_unique).any(|link| place(link).is_some()),
                    false => {
                        leaders().any(|link| !is_unique(&link)) && how >= Narrowing::ByEquality
                    }
                };
                (how, multiplies, led().map(|(at, _)| at).min())
            };
            let Some(((how, ..), next)) = waiting.iter().map(rank).zip(0..).min() else { break };
            done.push((waiting.remove(next), how));
        }
        done.into_iter().map(|(part, _)| part).collect()
    }
}
