//! The real cutover, fence, steps and barrier of a move, a rekey and both kinds of migration, under
//! controllers that die or are deposed, a failing store, and gates that are frozen or cut off.

mod controller;
mod world;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::time::sleep;

use self::world::{Kind, World};
use super::{common_events, seeds, simulate};
use crate::topology::table_work::Side;
use crate::topology::workflow::Stage;
use crate::workflow::tables::steps::Step;

type Shared = Arc<Mutex<World>>;

const TICK: Duration = Duration::from_millis(20);
const KINDS: [Kind; 4] = [Kind::Move, Kind::Rekey, Kind::Copying, Kind::Instant];

/// Returns what has happened, or the first promise that was broken.
async fn run(
    seed: u64,
    omitted: Option<Step>,
) -> Result<BTreeMap<&'static str, u64>, &'static str> {
    let world = World::new(KINDS[seed as usize % 4], StdRng::seed_from_u64(seed), omitted);
    let shared = Arc::new(Mutex::new(world));
    let mut controller = tokio::spawn(controller::control(shared.clone(), 0));
    for tick in 0..1200 {
        sleep(TICK).await;
        let world = &mut *shared.lock();
        world.is_stormy = tick < 900;
        world.tick();
        if world.strikes(0.02) {
            // Else the old one goes on, unaware.
            if world.strikes(0.5) {
                controller.abort();
            }
            world.term += 1;
            controller = tokio::spawn(controller::control(shared.clone(), world.term));
        }
        if tick % 20 == 0 {
            world.audit(world.serving());
        }
        world.broken.map_or(Ok(()), Err)?;
    }
    let world = &mut *shared.lock();
    world.audit(world.serving());
    world.broken.map_or(Ok(()), Err)?;
    let is_new = world.record.live == Side::New;
    let is_settled = world.record.stage == Stage::Running
        && world
            .servers
            .iter()
            .all(|own| own.is_altered == (is_new && world.kind == Kind::Instant));
    is_settled.then(|| std::mem::take(&mut world.events)).ok_or("the last switch has not ended")
}

#[test]
fn switches_of_tables_lose_and_misplace_no_write() {
    let events = common_events(seeds("0..200"), async |seed| run(seed, None).await.unwrap());
    assert_eq!(events.len(), 5, "the schedules are too tame");
}

#[test]
fn each_step_of_a_switch_is_needed() {
    for (step, fault) in [
        (Step::Announce, "a row is lost or misplaced"),
        (Step::EndStrangers, "a row is lost or misplaced"),
        (Step::Strip(Side::Old), "a trigger has fired twice"),
        (Step::Equip(Side::New), "a trigger has not fired"),
        (Step::Alter, "the last switch has not ended"),
    ] {
        let breaks = |seed| simulate(run(seed, Some(step.clone()))).unwrap() == Err(fault);
        assert!((0..200).any(breaks), "nothing goes wrong without {step:?}");
    }
}
