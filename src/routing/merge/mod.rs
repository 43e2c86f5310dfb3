//! Plans a read that every shard answers for its own rows, in one order, so that the gate can
//! merge them as a stream. It gives up wherever the gate could not compare or add as MySQL does.

mod fold;
mod order;
mod terms;

use bigdecimal::BigDecimal;

pub use self::fold::{Merger, Sorter};
pub use self::order::Position;
use self::terms::{Aggregate, Term};
use super::op::Limit;
use super::plan::Plan;
use super::schema::ColumnType;
use super::scope::Scope;
use crate::sql::expr;
use crate::sql::item::Item;
use crate::sql::item::keep_name;
use crate::sql::lexer::Kind;
use crate::sql::outline::Block;
use crate::sql::splice::{Outbound, Splice};
use crate::sql::template::{Replacement, Template};
use crate::sql::text::Span;

/// MySQL sorts by the first `max_sort_length` bytes only, so longer texts may not come in groups.
const MAX_GROUPED_CHARS: u64 = 256;

/// A column of the shards' rows: one of the client's, or one that the gate has added after them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum At {
    Item(usize),
    Added(usize),
}

#[derive(Debug, Clone)]
struct Key {
    value: At,
    weights: Weights,
    descending: bool,
}

#[derive(Debug, Clone)]
enum Weights {
    /// The value is no text.
    None,
    /// The value is a weight string, and this is its padding.
    Given(Vec<u8>),
    /// The value may turn out to be text: its weights and its collation come along.
    Beside(At, At),
}

#[derive(Debug, Clone)]
enum Fold {
    Count,
    Sum,
    Average {
        sum: At,
        count: At,
    },
    /// MIN or MAX: the first by this key.
    First(Key),
}

#[derive(Debug, Clone)]
pub struct Merge {
    /// Its blank is the most rows that a shard gives.
    statement: Template,
    /// Whether a shard's first rows are enough.
    is_limited: bool,
    pub limit: Option<Limit>,
    pub locks: bool,
    shape: Shape,
}

#[derive(Debug, Clone, Default)]
struct Shape {
    added: usize,
    /// The order in which each shard sends its rows.
    keys: Vec<Key>,
    /// Whether rows with equal keys become one.
    groups: bool,
    folds: Vec<(At, Fold)>,
    /// A sum or count, the comparisons that pass, and a number.
    having: Vec<(At, &'static [std::cmp::Ordering], BigDecimal)>,
    /// The order of the result, if it is not that of `keys`.
    resort: Vec<Key>,
}

struct Builder<'a> {
    scope: &'a Scope<'a>,
    block: &'a Block,
    items: &'a [Item],
    /// An expression of the statement between two pieces of the gate's.
    added: Vec<(String, Span, &'static str)>,
    shape: Shape,
}

impl Merge {
    /// What each shard gets. `wanted` is how many rows the client skips and takes, together.
    pub fn statement(&self, out: Splice<'_>, wanted: u64) -> Outbound<'static> {
        let most = if self.is_limited { wanted } else { u64::MAX };
        self.statement.render(out, &[most.to_string().into()])
    }

    pub fn size_bytes(&self) -> usize {
        let Shape { keys, folds, having, resort, .. } = &self.shape;
        self.statement.size_bytes()
            + 128 * (4 + keys.len() + folds.len() + having.len() + resort.len())
    }

    pub(super) fn plan(scope: &Scope<'_>, plan: &Plan) -> Option<Self> {
        let (text, block) = (scope.text, scope.outline.blocks.first()?);
        let random = plan.scan.effects.random;
        let has = |word| (0..text.len()).any(|at| text.is(at, word));
        if block.intricate
            || block.list.is_empty()
            || text.is(0, "(")
            || has("OVER")
            || has("ROLLUP")
        {
            return None;
        }
        let mut builder = Builder {
            scope,
            block,
            items: scope.items(0),
            added: Vec::new(),
            shape: Shape::default(),
        };
        let order = builder.terms(block.order.as_ref(), false)?;
        let group = builder.terms(block.group.as_ref(), true)?;
        let is_random =
            |term: &Term| term.value.len() == 3 && text.are(term.value.start, &["RAND", "(", ")"]);
        // A random value must be drawn once, for the shard's order and for the gate's.
        let shuffles = matches!(order.as_slice(), [only] if only.item.is_none() && is_random(only));
        let clauses = [Some(&block.list), block.having.as_ref(), block.order.as_ref()];
        let aggregates =
            clauses.into_iter().flatten().any(|clause| scope.aggregates(clause.clone()));
        let grouped = aggregates || !group.is_empty();
        if random && (grouped || block.distinct || !shuffles) || (grouped && block.distinct) {
            return None;
        }
        let tail = [&block.order, &block.limit].into_iter().flatten().chain(&block.locks);
        let mut end = tail.map(|clause| clause.start).min().unwrap_or(text.len());
        let (sorted_by, is_limited) = if block.distinct {
            builder.distinct(order)?
        } else if grouped && !group.iter().any(|term| builder.is_shard_key(term)) {
            end = block.having.as_ref().map_or(end, |having| having.start);
            builder.grouped(group, order)?
        } else {
            (order, true)
        };
        for term in &sorted_by {
            let key = builder.key(term)?;
            builder.shape.keys.push(key);
        }
        let names = plan.unnamed_items.iter().map(|item| keep_name(text, item));
        let names = Replacement::settle(names.collect());
        let mut out = Template::default();
        // One MySQL would order these groups in a temporary table, which changes some columns' types.
        match builder.shape.resort.is_empty() {
            true => out.copy_edited(text, 0..block.list.end, &names),
            false => out
                .copy_edited(text, 0..block.list.start, &names)
                .push(text.hints_before(block.list.start))
                .push(" SQL_BUFFER_RESULT ")
                .copy_edited(text, block.list.clone(), &names),
        };
        for (number, (before, span, after)) in builder.added.iter().enumerate() {
            out.push(", ")
                .push(before)
                .copy(span.clone())
                .push(after)
                .push(format!(" AS _sg{number}"));
        }
        out.push(" ").copy_edited(text, block.list.end..end, &names);
        for (number, term) in sorted_by.iter().enumerate() {
            out.push(if number == 0 { " ORDER BY " } else { ", " });
            match term.item {
                Some(item) => out.push((item + 1).to_string()),
                None if shuffles => out.push("_sg0"),
                None => out.copy(term.written.clone()),
            };
            out.push(if term.descending { " DESC" } else { "" });
        }
        // Without one, `sql_select_limit` would cut a shard's groups short.
        out.push(" LIMIT ").blank(0);
        for lock in &block.locks {
            out.push(" ").copy(lock.clone());
        }
        let shape = Shape { added: builder.added.len(), ..builder.shape };
        let limit = scope.outline.limit.clone().and_then(|span| Limit::of(text, span));
        Some(Self { statement: out, is_limited, limit, locks: !block.locks.is_empty(), shape })
    }
}

impl Builder<'_> {
    fn add(&mut self, before: &str, span: &Span, after: &'static str) -> At {
        self.added.push((before.into(), span.clone(), after));
        At::Added(self.added.len() - 1)
    }

    /// Whether rows that are equal in the term all lie on one shard.
    fn is_shard_key(&self, term: &Term) -> bool {
        self.scope.column(0, term.value.clone()).is_some_and(|found| {
            let stored = self.scope.stored[found.table].as_ref();
            !self.scope.outline.tables[found.via].optional
                && stored.is_some_and(|stored| {
                    stored.is_key(found.column)
                        && stored.key().is_some_and(|key| key.keeps_equals_together())
                })
        })
    }

    fn distinct(&mut self, mut order: Vec<Term>) -> Option<(Vec<Term>, bool)> {
        if self.has_star() || order.iter().any(|term| term.item.is_none()) {
            return None;
        }
        let all: Vec<Term> = (0..self.items.len()).map(|item| self.item_term(item)).collect();
        // Sorting a DISTINCT would turn a BIT into a number.
        let is_bit = |term: &Term| {
            let found = self.scope.column(0, term.value.clone());
            found.is_some_and(|found| found.column.type_name() == "bit")
        };
        if all.iter().any(is_bit) {
            return None;
        } else if all.iter().any(|term| self.is_shard_key(term)) {
            return Some((order, true));
        }
        // Where texts are padded, equal ones can have other weights and so take a row each.
        let is_exact = |term: &Term| {
            self.scope
                .column(0, term.value.clone())
                .is_some_and(|found| self.padding(found).is_none_or(|padding| padding.is_empty()))
        };
        let is_limited = all.iter().all(is_exact);
        let rest: Vec<Term> = all
            .into_iter()
            .filter(|term| order.iter().all(|first| first.item != term.item))
            .collect();
        order.extend(rest);
        self.shape.groups = true;
        Some((order, is_limited))
    }

    fn grouped(&mut self, group: Vec<Term>, order: Vec<Term>) -> Option<(Vec<Term>, bool)> {
        let text = self.scope.text;
        if self.has_star() {
            return None;
        }
        for item in 0..self.items.len() {
            let term = self.item_term(item);
            match Aggregate::of(text, term.value.clone()) {
                Some(aggregate) => drop(self.fold(&aggregate, &term)?),
                None if self.scope.aggregates(term.value.clone()) => return None,
                // A shard without rows would give NULL for it.
                None if group.is_empty() && expr::constant(text, term.value.clone()).is_none() => {
                    return None;
                }
                None => {}
            }
        }
        if let Some(having) = &self.block.having {
            self.having(having.start + 1..having.end)?;
        }
        let in_group = |term: &Term| group.iter().find(|other| self.same(other, term));
        let streams = order.iter().all(|term| in_group(term).is_some());
        let mut sorted_by = Vec::new();
        if streams {
            sorted_by.extend(order.iter().filter_map(|term| {
                Some(Term { descending: term.descending, ..in_group(term)?.clone() })
            }));
        }
        sorted_by.extend(
            group
                .iter()
                .filter(|term| !streams || order.iter().all(|first| !self.same(first, term)))
                .cloned(),
        );
        for term in order.iter().filter(|_| !streams) {
            let key = match Aggregate::of(text, term.value.clone()) {
                Some(aggregate) => self.fold(&aggregate, term)?,
                None if self.scope.aggregates(term.value.clone()) => return None,
                None => self.key(term)?,
            };
            self.shape.resort.push(Key { descending: term.descending, ..key });
        }
        self.shape.groups = true;
        Some((sorted_by, streams && !group.is_empty() && self.shape.having.is_empty()))
    }

    /// Takes comparisons of counts and sums with numbers, joined by AND.
    fn having(&mut self, condition: Span) -> Option<()> {
        use std::cmp::Ordering::{Equal, Greater, Less};
        let text = self.scope.text;
        let (alternatives, tests) = expr::operands(text, text.unbracketed(condition))?;
        for test in tests {
            let test = Some(text.unbracketed(test))
                .filter(|test| test.len() > 2 && alternatives.len() == 1)?;
            let passing: &[_] = match text.bytes(test.end - 2) {
                b"=" => &[Equal],
                b"<" => &[Less],
                b">" => &[Greater],
                b"<=" => &[Less, Equal],
                b">=" => &[Greater, Equal],
                b"<>" | b"!=" => &[Less, Greater],
                _ => return None,
            };
            let digits = str::from_utf8(text.bytes(test.end - 1)).ok()?;
            let is_exact = matches!(text.kind(test.end - 1), Some(Kind::Integer | Kind::Fraction))
                && !digits.contains(['e', 'E'])
                && digits.len() < 30;
            let left = test.start..test.end - 2;
            let term = self
                .term(left.clone(), true)
                .filter(|_| is_exact && expr::constant(text, left).is_none())?;
            let aggregate = Aggregate::of(text, term.value.clone())
                .filter(|found| ["COUNT", "SUM"].contains(&found.name.as_str()))?;
            let at = self.fold(&aggregate, &term)?.value;
            self.shape.having.push((at, passing, digits.parse().ok()?));
        }
        Some(())
    }

    /// Has the shards' values of an aggregate put together, and returns the key that sorts by it.
    fn fold(&mut self, aggregate: &Aggregate, term: &Term) -> Option<Key> {
        let (text, argument) = (self.scope.text, &aggregate.argument);
        let plain = |value| Key { value, weights: Weights::None, descending: false };
        if let Some((at, fold)) =
            self.shape.folds.iter().find(|(at, _)| term.item.map(At::Item) == Some(*at))
        {
            return Some(if let Fold::First(key) = fold { key.clone() } else { plain(*at) });
        }
        let whole = Term { value: argument.clone(), ..term.clone() };
        // A quotient carries more digits into a sum than a shard would show of it.
        let is_exact = !argument.clone().any(|at| text.is(at, "/"));
        if aggregate.distinct && !self.is_shard_key(&whole) {
            return None;
        }
        let at = self.value(term);
        let (fold, key) = match aggregate.name.as_str() {
            "COUNT" => (Fold::Count, plain(at)),
            "SUM" if is_exact => (Fold::Sum, plain(at)),
            "AVG" if is_exact && !aggregate.distinct => {
                let (sum, count) =
                    (self.add("SUM(", argument, ")"), self.add("COUNT(", argument, ")"));
                self.shape.folds.extend([(sum, Fold::Sum), (count, Fold::Count)]);
                (Fold::Average { sum, count }, plain(at))
            }
            "MIN" | "MAX" => {
                let key = self.key_at(at, term)?;
                (Fold::First(Key { descending: aggregate.name == "MAX", ..key.clone() }), key)
            }
            _ => return None,
        };
        self.shape.folds.push((at, fold));
        Some(key)
    }

    fn value(&mut self, term: &Term) -> At {
        term.item.map_or_else(|| self.add("", &term.value, ""), At::Item)
    }

    fn padding(&self, found: super::scope::Resolved<'_>) -> Option<Vec<u8>> {
        let schema = self.scope.stored[found.table].as_ref()?.schema;
        schema.paddings.get(found.column.collation.as_ref()?).cloned()
    }

    /// Adds the columns by which the gate can order rows as MySQL does by `term`.
    fn key(&mut self, term: &Term) -> Option<Key> {
        let Some(found) = self.scope.column(0, term.value.clone()) else {
            let at = self.value(term);
            return self.key_at(at, term);
        };
        let (span, mut weights) = (&term.value, Weights::None);
        let value = match (&found.column.kind, found.column.type_name()) {
            (ColumnType::Text { chars, .. }, _)
                if self.shape.groups && *chars > MAX_GROUPED_CHARS =>
            {
                return None;
            }
            (ColumnType::Binary { bytes, .. }, _)
                if self.shape.groups && *bytes > MAX_GROUPED_CHARS =>
            {
                return None;
            }
            (ColumnType::Text { chars, .. }, _) => {
                weights = Weights::Given(self.padding(found)?);
                // Weights beyond `max_allowed_packet` would be NULL, and MySQL sorts by far fewer.
                match *chars > u16::MAX.into() {
                    true => self.add("WEIGHT_STRING(LEFT(", span, ", 65535))"),
                    false => self.add("WEIGHT_STRING(", span, ")"),
                }
            }
            (ColumnType::Binary { .. }, _) => {
                weights = Weights::Given(Vec::new());
                self.value(term)
            }
            // The hour that repeats when clocks go back is sorted by its instants.
            (ColumnType::Timestamp, _) => self.add("UNIX_TIMESTAMP(", span, ")"),
            (_, "enum" | "set" | "bit") => self.add("CAST(", span, " AS UNSIGNED)"),
            (_, "float" | "double") => self.add("", span, " + 0e0"),
            (ColumnType::Unfit, _) => return None,
            _ => self.value(term),
        };
        Some(Key { value, weights, descending: term.descending })
    }

    /// The key of an expression, whose type only the shards' answers will tell.
    fn key_at(&mut self, value: At, term: &Term) -> Option<Key> {
        let (text, span) = (self.scope.text, &term.value);
        let aggregate = Aggregate::of(text, span.clone());
        let kind = aggregate
            .as_ref()
            .and_then(|found| self.scope.column(0, found.argument.clone()))
            .map(|found| &found.column.kind);
        let is_no_text = aggregate
            .is_some_and(|found| ["COUNT", "SUM", "AVG"].contains(&found.name.as_str()))
            || kind.is_some_and(|kind| {
                matches!(
                    kind,
                    ColumnType::Integer { .. }
                        | ColumnType::Decimal { .. }
                        | ColumnType::Date
                        | ColumnType::DateTime { .. }
                        | ColumnType::Timestamp
                )
            });
        // Without CONCAT, weighing a number earns a warning.
        let weights = match (is_no_text, self.block.group.is_some()) {
            (true, _) => Weights::None,
            // ONLY_FULL_GROUP_BY would not see that these depend on a grouped expression.
            (_, true) => Weights::Beside(
                self.add("ANY_VALUE(WEIGHT_STRING(CONCAT(", span, ")))"),
                self.add("ANY_VALUE(CAST(COLLATION(", span, ") AS BINARY))"),
            ),
            (_, false) => Weights::Beside(
                self.add("WEIGHT_STRING(CONCAT(", span, "))"),
                self.add("CAST(COLLATION(", span, ") AS BINARY)"),
            ),
        };
        Some(Key { value, weights, descending: term.descending })
    }
}
