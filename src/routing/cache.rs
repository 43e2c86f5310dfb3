//! Plans by shape of statement, within a fixed amount of memory.

use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::plan::Plan;
use super::planner::{Context, PlanError, plan};
use crate::sql::text::Text;

const CAPACITY_BYTES: u64 = 32 << 20;
/// Longer shapes are bulk statements: they seldom repeat, and cost MySQL far more than their plan.
const MAX_SHAPE_BYTES: usize = 16 << 10;

#[derive(Debug, Clone)]
struct BySize;

/// A plan, with the generation of its keyspace's model.
type Cached = (Arc<Plan>, Option<u64>);

impl Weighter<Box<[u8]>, Cached> for BySize {
    /// An upper estimate: what a plan holds grows with the text that it was made from.
    fn weight(&self, shape: &Box<[u8]>, _: &Cached) -> u64 {
        1536 + 12 * shape.len() as u64
    }
}

/// The plans for one set of keyspaces. A plan lasts until its keyspace's model changes.
#[derive(Debug)]
pub struct PlanCache(Cache<Box<[u8]>, Cached, BySize>);

impl Default for PlanCache {
    fn default() -> Self {
        Self(Cache::with_weighter(4096, CAPACITY_BYTES, BySize))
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
        if !context.temporary.is_empty() || text.len() > MAX_SHAPE_BYTES / 2 {
            return plan(text, context).map(Arc::new);
        }
        let dialect = text.dialect;
        shape.clear();
        shape.extend([
            dialect.charset as u8,
            dialect.ansi_quotes.into(),
            dialect.backslash_escapes.into(),
            context.targeted.into(),
        ]);
        shape.extend(dialect.version.to_le_bytes());
        shape.extend_from_slice(context.database.unwrap_or_default().as_bytes());
        shape.push(0);
        text.shape(shape);
        let generation =
            |plan: &Plan| Some(context.catalog.get(plan.keyspace.as_ref()?)?.generation);
        if let Some((plan, made_by)) = self.0.get(shape.as_slice())
            && made_by == generation(&plan)
        {
            return Ok(plan);
        }
        let plan = Arc::new(plan(text, context)?);
        if shape.len() <= MAX_SHAPE_BYTES {
            self.0.insert(shape.as_slice().into(), (plan.clone(), generation(&plan)));
        }
        Ok(plan)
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
        let context =
            Context { catalog: &catalog, database: Some("shop"), targeted: false, temporary: &[] };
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
        assert!((1_000..22_000).contains(&cache.0.len()), "{}", cache.0.len());
    }
}
