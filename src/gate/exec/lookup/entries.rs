//! Reads the entries of a lookup index.

use std::sync::Arc;
use std::time::Instant;

use crate::backend::entries::{self, MAX_READ};
use crate::backend::failure::Failure;
use crate::gate::exec::Executor;
use crate::gate::exec::batch::lane::{Lanes, Turn};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::lookup::ValueId;
use crate::routing::range::ShardName;

/// `None` if they cannot be read.
type Entries = Option<Vec<(ValueId, ShardName)>>;

thread_local! {
    static LANES: Lanes<ValueId, Entries> = Lanes::default();
}

pub(super) async fn read(
    exec: &mut Executor<'_>,
    step: &Request<'_>,
    asked: &[(&Arc<Shard>, Vec<ValueId>)],
) -> Result<Entries, Failure> {
    let select = |values: &[ValueId]| entries::select(values.iter().copied()).into_bytes();
    let questions = Vec::from_iter(asked.iter().map(|(shard, values)| (*shard, select(values))));
    let mut found = Vec::new();
    for answer in exec.run_on_sidecar(step, &questions).await? {
        let Some(read) = answer.ok().filter(|read| read.rows.len() < MAX_READ) else {
            return Ok(None);
        };
        for row in &read.rows {
            let cell = |at: usize| row.get(at)?.as_deref();
            let Some(entry) = entries::parse(cell(0), cell(1)) else { return Ok(None) };
            found.push(entry);
        }
    }
    Ok(Some(found))
}

/// The entry of one unique value, in a batch with those that other clients want of that shard.
pub(super) async fn read_hint(
    exec: &mut Executor<'_>,
    step: &Request<'_>,
    shard: &Arc<Shard>,
    value: ValueId,
) -> Result<Entries, Failure> {
    let lane = LANES.with(|lanes| lanes.find(exec, step, (shard, 0)));
    let lone_turn = lane.as_ref().and_then(|lane| lane.enter_alone());
    let turn = match lane.filter(|_| lone_turn.is_none()) {
        Some(lane) => lane.wait(exec, value).await?,
        None => Turn::Alone,
    };
    let mut turn = match turn {
        Turn::Leads(turn, _) => turn,
        Turn::Answered(entries) => return Ok(entries),
        Turn::Alone => return read(exec, step, &[(shard, vec![value])]).await,
    };
    exec.connect(step, shard).await?;
    let (members, began) = (turn.take_members().await, Instant::now());
    let values = members.iter().map(|member| member.question).chain([value]).collect();
    let found = read(exec, step, &[(shard, values)]).await?;
    if !members.is_empty() {
        turn.end_batch(exec, found.as_ref().map(|_| began.elapsed()));
    }
    let own = |value| Some(found.as_ref()?.iter().filter(|own| own.0 == value).cloned().collect());
    for member in members.into_iter().filter(|_| found.is_some()) {
        let entries = own(member.question);
        member.answer(entries);
    }
    Ok(own(value))
}
