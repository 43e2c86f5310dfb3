//! From a plan and its values to the shards that the statement reaches.

use super::evaluate::weigh;
use super::{Executor, lookup};
use crate::backend::failure::Failure;
use crate::cold::cold;
use crate::gate::session::request::Request;
use crate::routing::key::{Placement, Purpose};
use crate::routing::op::{Keyed, Reached};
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

pub async fn reach(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    keyed: &Keyed,
) -> Result<Reached, Failure> {
    let map = &request.serving().map;
    if let Some(lookup) = keyed.lookup.as_ref().filter(|own| lookup::is_usable(exec, request, own))
    {
        let shards = cold(lookup::narrow(exec, request, lookup)).await?;
        let shards = shards.unwrap_or_else(|| (0..map.names().len()).collect());
        return Ok(Reached { shards, unbounded: false, may_move: false });
    }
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

/// For a statement that no shard key limits.
pub(super) fn check_scatter(exec: &Executor<'_>, request: &Request<'_>) -> Result<(), Failure> {
    if exec.vars.options.allow_scatter || request.directives.allow_scatter {
        return Ok(());
    }
    let message = "the statement would ask every shard, and allow_scatter is off; give the shard key, or add /*vt+ ALLOW_SCATTER */ after its first word";
    Err(Code::NOT_SUPPORTED.with(message).into())
}
