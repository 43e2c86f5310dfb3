//! From a plan and its values to the shards that the statement reaches.

use std::sync::Arc;

use super::Executor;
use super::evaluate::weigh;
use crate::backend::failure::Failure;
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::key::{Placement, Purpose};
use crate::routing::plan::{Keyed, Reached, Tier};
use crate::wire::error::Code;

/// `None` when MySQL must weigh a key first.
pub(super) fn shards_at_once(
    exec: &Executor<'_>,
    request: &Request<'_>,
    keyed: &Keyed,
) -> Option<Reached> {
    let mut weighed = false;
    let shards = keyed.shards(&request.serving().map, |key, constant, purpose| {
        let placement =
            key.place(&request.value(constant, exec.vars), purpose, exec.vars.charsets());
        weighed |= matches!(placement, Placement::Weigh(_));
        placement
    });
    (!weighed).then_some(shards)
}

async fn keyed_shards(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    keyed: &Keyed,
) -> Result<Reached, Failure> {
    let map = &request.serving().map;
    let mut placements = Vec::new();
    let unweighed = keyed.shards(map, |key, constant, purpose: Purpose| {
        let placement =
            key.place(&request.value(constant, exec.vars), purpose, exec.vars.charsets());
        placements.push(placement.clone());
        placement
    });
    let weights = weigh(exec, request, &placements).await?;
    if weights.is_empty() {
        return Ok(unweighed);
    }
    Ok(keyed.shards(map, |key, constant, purpose| {
        match key.place(&request.value(constant, exec.vars), purpose, exec.vars.charsets()) {
            Placement::Weigh(sql) => {
                weights.get(&sql).map_or(Placement::Unsure, |weights| key.by_weights(weights))
            }
            placement => placement,
        }
    }))
}

/// The shards that the statement's keys lead to, and its tier unless one can run it alone.
pub async fn reach<'a>(
    exec: &mut Executor<'_>,
    request: &Request<'a>,
    keyed: &Keyed,
) -> Result<(Vec<&'a Arc<Shard>>, Option<Tier>), Failure> {
    let Reached { shards, unbounded, may_move } = keyed_shards(exec, request, keyed).await?;
    let tier =
        if may_move { Some(Tier::Gather) } else { (shards.len() > 1).then_some(keyed.across) };
    // Each fetch of a gather is judged for itself.
    let scatters = unbounded && tier.is_some_and(|tier| tier != Tier::Gather);
    if scatters && !(exec.vars.options.allow_scatter || request.directives.allow_scatter) {
        let message = "the statement would ask every shard, and allow_scatter is off; give the shard key, or add /*vt+ ALLOW_SCATTER */ after its first word";
        return Err(Code::NOT_SUPPORTED.with(message).into());
    }
    Ok((shards.iter().map(|&index| &request.serving().shards[index]).collect(), tier))
}
