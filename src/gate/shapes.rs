//! What statements cost, by their text without its literals. A busy thread samples its quick ones.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use crate::sql::redact::without_literals;
use crate::sql::text::Text;

const MAX_SHAPES: usize = 1000;
/// Statements that take this long always count.
pub const ALWAYS: Duration = Duration::from_millis(50);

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
