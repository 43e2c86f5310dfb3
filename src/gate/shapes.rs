//! What statements cost, by their text without its literals. A busy thread samples its quick ones.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;

use crate::sql::redact::without_literals;
use crate::sql::text::Text;

const MAX_SHAPES: usize = 1000;
/// Statements that take this long always count, and so do a thread's first in each second.
const ALWAYS: Duration = Duration::from_millis(50);
const FIRST: u64 = 100;
const ONE_IN: u64 = 256;

#[derive(Debug, Clone, Serialize)]
pub struct Shape {
    pub sql: String,
    pub tier: &'static str,
    pub count: u64,
    pub total_seconds: f64,
}

/// By text: each tier that it has run in, with the count and the total time.
type Costs = HashMap<String, Vec<(&'static str, u64, Duration)>>;

#[derive(Default)]
pub struct Shapes(Mutex<Costs>);

/// Shows `visit` the statement without its literals. That allocates nothing after a thread's first.
pub fn with_shape(text: &Text<'_>, visit: impl FnOnce(&str)) {
    thread_local!(static SHAPE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    SHAPE.with_borrow_mut(|shape| {
        without_literals(text, shape);
        visit(&String::from_utf8_lossy(shape));
    });
}

/// How many statements this one stands for; 0 if it is not to be counted.
pub fn weight(now: Instant, took: Duration) -> u64 {
    thread_local!(static SECOND: Cell<Option<(Instant, u64)>> = const { Cell::new(None) });
    let (since, seen) =
        SECOND.get().filter(|(since, _)| now - *since < Duration::from_secs(1)).unwrap_or((now, 0));
    SECOND.set(Some((since, seen + 1)));
    // Scrambled, so that a fixed pattern of statements does not fall into step with it.
    let is_picked = (seen.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40).is_multiple_of(ONE_IN);
    if seen < FIRST || took >= ALWAYS { 1 } else { u64::from(is_picked) * ONE_IN }
}

impl Shapes {
    /// It allocates nothing for a shape that it knows.
    pub fn count(&self, sql: &str, tier: &'static str, weight: u64, took: Duration) {
        let mut shapes = self.0.lock();
        if shapes.len() >= MAX_SHAPES {
            let longest =
                |tiers: &Vec<(_, _, Duration)>| tiers.iter().map(|(.., total)| *total).max();
            let mut totals: Vec<_> = shapes.values().map(longest).collect();
            let median = *totals.select_nth_unstable(MAX_SHAPES / 2).1;
            shapes.retain(|_, tiers| longest(tiers) > median);
        }
        let took = took.saturating_mul(weight as u32);
        match shapes.get_mut(sql).into_iter().flatten().find(|(known, ..)| *known == tier) {
            Some((_, count, total)) => {
                (*count, *total) = (*count + weight, total.saturating_add(took))
            }
            None => shapes.entry(sql.into()).or_default().push((tier, weight, took)),
        }
    }

    pub fn costliest(&self, most: usize) -> Vec<Shape> {
        let mut all = Vec::new();
        for (sql, tiers) in self.0.lock().iter() {
            all.extend(tiers.iter().map(|&(tier, count, total)| Shape {
                sql: sql.clone(),
                tier,
                count,
                total_seconds: total.as_secs_f64(),
            }));
        }
        all.sort_by(|a, b| b.total_seconds.total_cmp(&a.total_seconds));
        all.truncate(most);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sampling_keeps_the_count_about_right() {
        let now = Instant::now();
        let total: u64 = (0..100_000).map(|_| weight(now, Duration::ZERO)).sum();
        assert!((95_000..105_000).contains(&total), "{total}");
    }
}
