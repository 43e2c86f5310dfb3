//! Plans by shape of statement, within a fixed amount of memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::gather::Fallbacks;
use super::op::Op;
use super::plan::Plan;
use super::planner::{Choices, Context, PlanError, plan};
use crate::sql::text::Text;

const CAPACITY_BYTES: u64 = 32 << 20;
/// Longer shapes are bulk statements: they seldom repeat, and cost MySQL far more than their plan.
pub const MAX_SHAPE_BYTES: usize = 16 << 10;

#[derive(Debug, Clone)]
struct BySize;

/// A plan, with its [`generation`].
type Cached = (Arc<Plan>, Option<u64>);

/// That of the newest model that the plan can depend on.
fn generation(plan: &Plan, context: Context<'_>) -> Option<u64> {
    match plan.spans_keyspaces() || plan.names_views {
        true => context.catalog.values().map(|model| model.generation).max(),
        false => Some(context.catalog.get(plan.keyspace.as_ref()?)?.generation),
    }
}

pub fn is_cacheable(text: &Text<'_>, context: Context<'_>) -> bool {
    context.temporary.is_empty() && text.len() <= MAX_SHAPE_BYTES / 2
}

/// Makes `key` all that a statement's plan depends on, beside the catalog.
#[inline]
pub fn write_key(text: &Text<'_>, context: Context<'_>, key: &mut Vec<u8>) {
    let dialect = text.dialect;
    key.clear();
    key.extend([
        dialect.charset as u8,
        dialect.ansi_quotes.into(),
        dialect.backslash_escapes.into(),
        context.targeted.into(),
    ]);
    key.extend(dialect.version.to_le_bytes());
    key.extend_from_slice(context.database.unwrap_or_default().as_bytes());
    key.push(0);
    text.shape(key);
}

impl Weighter<Box<[u8]>, Cached> for BySize {
    /// An upper estimate: what a plan holds grows with the text that it was made from.
    fn weight(&self, shape: &Box<[u8]>, _: &Cached) -> u64 {
        1536 + 12 * shape.len() as u64
    }
}

impl Weighter<Box<[u8]>, Arc<Op>> for BySize {
    fn weight(&self, key: &Box<[u8]>, branch: &Arc<Op>) -> u64 {
        let own = match &**branch {
            Op::Merge(merge) => merge.size_bytes(),
            Op::Gather(gather) => gather.size_bytes(),
            Op::Rewrite(rewrite) => rewrite.statement.size_bytes(),
            _ => 0,
        };
        (512 + key.len() + own) as u64
    }
}

/// The plans for one set of keyspaces. A plan lasts until a model that it was made by changes.
#[derive(Debug)]
pub struct PlanCache {
    plans: Cache<Box<[u8]>, Cached, BySize>,
    /// The children of the plans' [`Op::Branch`]es. Those of a plan that is gone are never found again.
    branches: Cache<Box<[u8]>, Arc<Op>, BySize>,
}

impl Default for PlanCache {
    fn default() -> Self {
        Self {
            plans: Cache::with_weighter(4096, CAPACITY_BYTES, BySize),
            branches: Cache::with_weighter(1024, CAPACITY_BYTES, BySize),
        }
    }
}

impl PlanCache {
    /// `shape` is scratch space, so that a hit allocates nothing.
    pub fn plan(
        &self,
        text: &Text<'_>,
        context: Context<'_>,
        shape: &mut Vec<u8>,
    ) -> Result<Arc<Plan>, PlanError> {
        if !is_cacheable(text, context) {
            return plan(text, context).map(Arc::new);
        }
        write_key(text, context, shape);
        if let Some((plan, made_by)) = self.plans.get(shape.as_slice())
            && made_by == generation(&plan, context)
        {
            return Ok(plan);
        }
        let mut plan = plan(text, context)?;
        if shape.len() > MAX_SHAPE_BYTES {
            return Ok(Arc::new(plan));
        }
        static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);
        plan.cached_as = Some(LAST_NUMBER.fetch_add(1, Ordering::Relaxed));
        let plan = Arc::new(plan);
        self.plans.insert(shape.as_slice().into(), (plan.clone(), generation(&plan, context)));
        Ok(plan)
    }

    /// The child of a branch of `plan`, which `make` plans unless it is cached.
    pub fn branch(
        &self,
        text: &Text<'_>,
        plan: &Plan,
        choices: Choices,
        make: impl FnOnce() -> Result<Op, PlanError>,
    ) -> Result<Arc<Op>, PlanError> {
        let literals = plan.shaping_literals.iter().map(|&at| text.bytes(at));
        let is_small =
            |_: &u64| literals.clone().map(<[u8]>::len).sum::<usize>() <= MAX_SHAPE_BYTES;
        let Some(number) = plan.cached_as.filter(is_small) else { return make().map(Arc::new) };
        let Choices { strategy, fallbacks, locks_sources, ignores_case } = choices;
        let Fallbacks { no_rewrites, no_filters, no_unique_keys } = fallbacks;
        let mut key = Vec::from(number.to_le_bytes());
        key.push(strategy as u8);
        key.extend(
            [no_rewrites, no_filters, no_unique_keys, locks_sources, ignores_case].map(u8::from),
        );
        for literal in literals {
            key.extend((literal.len() as u32).to_le_bytes());
            key.extend(literal);
        }
        if let Some(branch) = self.branches.get(key.as_slice()) {
            return Ok(branch);
        }
        let branch = Arc::new(make()?);
        self.branches.insert(key.into(), branch.clone());
        Ok(branch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::sample;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn shapes_share_a_plan_and_endless_new_ones_do_not_grow_the_cache() {
        let (catalog, cache) = (sample::catalog(), PlanCache::default());
        let context = Context::new(&catalog, "shop");
        let plan = |sql: String| {
            cache
                .plan(
                    &Lexed::new(sql, Dialect::default()).unwrap().text(),
                    context,
                    &mut Vec::new(),
                )
                .unwrap()
        };
        let [one, two, text] =
            ["1", "22", "'1'"].map(|key| plan(format!("select * from item where id = {key}")));
        assert!(Arc::ptr_eq(&one, &two) && !Arc::ptr_eq(&one, &text));
        (0..40_000).for_each(|number| drop(plan(format!("do a{number}"))));
        assert!((1_000..22_000).contains(&cache.plans.len()), "{}", cache.plans.len());
    }
}
