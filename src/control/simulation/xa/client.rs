//! A gate's client that commits one transaction after another, on whichever servers take writes.

use std::time::Duration;

use futures_util::future::join_all;
use rand::RngExt;
use rand::seq::IteratorRandom;
use tokio::time::sleep;

use super::Rule;
use super::servers::{Event, Place, Session, Transaction, Write};
use crate::control::simulation::model::OWN;
use crate::control::simulation::world::{Shared, World};
use crate::health::probe::Mode;
use crate::xa::two_phase::{Action, Answer, Outcome, TwoPhase};
use crate::xa::{ShardTag, TransactionId, Verdict, Xid};

/// How often a gate looks for an answer before it gives the connection up.
const PATIENCE: usize = 40;

async fn pause(world: &Shared, most_millis: u64) {
    let millis = world.lock().random.random_range(0..most_millis);
    sleep(Duration::from_millis(millis)).await;
}

/// Any server that is open will do, as for a gate that has missed every change.
fn connect(world: &mut World, shard: usize) -> Option<u32> {
    let model = &world.shards[shard];
    let is_open = |index: &usize| {
        let node = &model.nodes[*index];
        // The resolver needs the rest of the model's room.
        node.mode == Mode::Writable && !node.offline && model.written[*index] < OWN / 4
    };
    let index = (0..model.nodes.len()).filter(is_open).choose(&mut world.random)?;
    let session = Session {
        place: Place { shard, index },
        disconnects: model.disconnects[index],
        is_closed: false,
        is_silent: false,
        is_overlooked: false,
        holds: None,
    };
    let sessions = &mut world.xa_mut().sessions;
    sessions.push(session);
    Some(sessions.len() as u32 - 1)
}

/// Some transactions have a branch on the decider's server too, as for two keyspaces.
fn begin(world: &mut World) -> Option<(usize, TransactionId, TwoPhase<u32>)> {
    let shard = world.random.random_range(0..2);
    let decider = connect(world, shard)?;
    let id = TransactionId::new(0, ShardTag(shard as u64), decider, 0);
    let mut branches = Vec::new();
    for shard in [1 - shard, shard].into_iter().take(1 + usize::from(world.chance(0.2))) {
        branches.push((shard, Xid { transaction: id, owner: connect(world, shard)? }));
    }
    let protocol = TwoPhase::new(decider, branches.iter().map(|(_, xid)| xid.owner).collect());
    let transactions = &mut world.xa_mut().transactions;
    transactions.push(Transaction { id, branches, told: None });
    Some((transactions.len() - 1, id, protocol))
}

/// Has the server start on an action. The error is an answer that comes at once.
fn send(
    world: &mut World,
    action: Action,
    id: TransactionId,
    number: u32,
) -> Result<Write, Answer> {
    let place = world.xa_mut().sessions[number as usize].place;
    let xid = Xid { transaction: id, owner: number };
    let is_fenced = world.node(place).mode != Mode::Writable;
    let event = match action {
        _ if !world.is_connected(number) => return Err(Answer::Unknown),
        Action::Record | Action::Commit if is_fenced => return Err(Answer::NotDone),
        Action::Record if world.decision(place, id).is_some() || world.is_row_locked(place, id) => {
            return Err(Answer::NotDone);
        }
        Action::Record => {
            world.xa_mut().sessions[number as usize].holds = Some(id);
            return Err(Answer::Done);
        }
        Action::RollBack | Action::Abandon => {
            world.xa_mut().sessions[number as usize].is_closed = true;
            return Err(Answer::Done);
        }
        Action::Prepare => Event::Prepare(xid),
        Action::Commit => Event::Decide(id, Verdict::Commit),
        _ if !world.can_end(place, xid) => return Err(Answer::NotDone),
        Action::CommitBranch => Event::End(xid, Verdict::Commit),
        Action::RollBackBranch => Event::End(xid, Verdict::RollBack),
    };
    Ok(world.log_for(number, event))
}

async fn exchange(world: &Shared, action: Action, id: TransactionId, number: u32) -> Answer {
    let is_late = world.lock().chance(0.25);
    pause(world, if is_late { 600 } else { 10 }).await;
    let sent = send(&mut world.lock(), action, id, number);
    let mut answer = sent.err().unwrap_or(Answer::Unknown);
    if let Ok(write) = sent {
        for _ in 0..PATIENCE {
            sleep(Duration::from_millis(30)).await;
            let world = world.lock();
            if let Some(is_done) = world.poll_write(write) {
                answer = if is_done && world.is_connected(number) { Answer::Done } else { answer };
                break;
            }
        }
    }
    let world = &mut *world.lock();
    let place = world.xa_mut().sessions[number as usize].place;
    if world.chance(0.1) || answer == Answer::Unknown {
        world.xa_mut().sessions[number as usize].is_closed = true;
        return match action {
            Action::Commit if world.lacks(Rule::LeaveUnknownToResolver) => Answer::NotDone,
            _ => Answer::Unknown,
        };
    }
    let is_fenced =
        world.node(place).mode != Mode::Writable && !world.lacks(Rule::CheckFenceAfterPrepare);
    if action == Action::Prepare && is_fenced { Answer::NotDone } else { answer }
}

pub async fn run(world: Shared) {
    let world = &world;
    while world.lock().storm > 0 {
        pause(world, 300).await;
        let Some((number, id, mut protocol)) = begin(&mut world.lock()) else { continue };
        let own = [&protocol.branches[..], &[protocol.decider]].concat();
        let change = |change: &dyn Fn(&mut Session)| {
            let mut world = world.lock();
            own.iter().for_each(|number| change(&mut world.xa_mut().sessions[*number as usize]));
        };
        // The gate may die, or freeze, before any round.
        while protocol.outcome().is_none() && !world.lock().chance(0.05) {
            if world.lock().chance(0.1) {
                change(&|session| session.is_silent = true);
                pause(world, 2000).await;
                change(&|session| session.is_silent = false);
            }
            let actions = protocol.poll_actions().into_iter();
            let answers =
                join_all(actions.map(|(action, own)| exchange(world, action, id, own))).await;
            protocol.handle_answers(&answers);
        }
        change(&|session| session.is_closed = true);
        let (event, told) = match protocol.outcome() {
            Some(Outcome::Committed { .. }) => ("committed", Some(Verdict::Commit)),
            Some(Outcome::RolledBack { .. }) => ("rolled back", Some(Verdict::RollBack)),
            _ => ("unknown outcome", None),
        };
        let world = &mut *world.lock();
        world.note(event);
        world.xa_mut().transactions[number].told = told;
    }
}
