//! Plans a merge or a gather, when a statement first turns out to need one.

use super::programs::refusal;
use super::{Context, PlanError};
use crate::routing::gather::{Fallbacks, Gather, Setting, expand};
use crate::routing::merge::Merge;
use crate::routing::op::{Op, Strategy};
use crate::routing::plan::{Plan, across_shards};
use crate::routing::schema::Table;
use crate::routing::scope::Scope;
use crate::sql::control::Verb;
use crate::sql::outline::Outline;
use crate::sql::text::{ObjectName, Text};

/// What a branch depends on besides its plan and the values of its shaping literals.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Choices {
    pub strategy: Strategy,
    pub fallbacks: Fallbacks,
    /// Whether a write locks the rows that it only reads, as it does above READ COMMITTED.
    pub locks_sources: bool,
    /// Whether the connection's collation ignores case, which a view's strings must agree with.
    pub ignores_case: bool,
}

/// The session's temporary tables that the statement names, each with its own words for it.
pub fn temporary_tables<'t>(text: &Text<'t>, context: Context<'_>) -> Vec<(ObjectName, &'t [u8])> {
    if context.temporary.is_empty() {
        return Vec::new();
    }
    let tables = Outline::of(text).map(|outline| outline.tables).unwrap_or_default();
    let named = tables.into_iter().filter_map(|used| Some((used.name?, text.source(used.span))));
    named.filter(|(name, _)| context.is_temporary(name)).collect()
}

/// `temporary` describes the tables that [`temporary_tables`] gives. A merge needs none.
pub fn branch(
    text: &Text<'_>,
    context: Context<'_>,
    plan: &Plan,
    choices: Choices,
    temporary: &[(ObjectName, Table)],
) -> Result<Op, PlanError> {
    let Choices { strategy, fallbacks, locks_sources, ignores_case } = choices;
    let setting = Setting { context, plan, temporary, locks_sources, fallbacks };
    if plan.verb == Verb::Load {
        return Ok(Op::Gather(Box::new(Gather::for_load(text, setting)?)));
    }
    let outline = Outline::of(text).map_err(|_| across_shards("this statement"))?;
    let scope = Scope::new(text, &outline, context)?;
    if strategy == Strategy::Merge {
        let merge = Merge::plan(&scope, plan);
        return Ok(merge.map_or(super::GATHER, |merge| Op::Merge(Box::new(merge))));
    }
    if plan.needs_own_rows {
        let why = "uses a sharded table, in a statement that needs other shards or whose arguments the gate cannot place";
        return Err(refusal(why).into());
    }
    Ok(match expand(&scope, setting, ignores_case)? {
        Some(rewrite) => Op::Rewrite(rewrite),
        None => Op::Gather(Box::new(Gather::plan(&scope, setting)?)),
    })
}
