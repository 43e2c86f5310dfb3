//! The rounds of the reference table `r`, and the comparison of its copies.
//!
//! Each write touches the rows of one short round, so that an update stays quick as the table grows.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::support::client::Client;
use crate::support::demo::wait_for;

/// Writers wait for a beat, so that they race each other from shard to shard.
const BEAT_MILLIS: u64 = 100;
const BEATS_IN_A_ROUND: u64 = 3;
/// The least number of rounds that must be written on two shards and then compared.
const ENOUGH: usize = 60;

#[derive(Default)]
struct Round {
    /// The ids of the inserts that were acknowledged.
    ids: BTreeSet<u64>,
    ids_in_doubt: BTreeSet<u64>,
    /// Whether a write both began and ended while two shards took the writes.
    had_two_shards: bool,
}

pub struct Rounds {
    began: Instant,
    two_shards_since: Mutex<Option<Instant>>,
    by_number: Mutex<BTreeMap<u64, Round>>,
}

/// One statement on the reference table.
pub struct Write {
    round: u64,
    /// The row to insert. Without one, the write updates the whole round.
    new_id: Option<u64>,
    began: Instant,
}

/// What a client was told of a write.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Acknowledged,
    Refused,
    InDoubt,
}

pub fn create(app: &mut Client) {
    app.ok("alter vschema add reference table r");
    app.ok("create table r (round bigint, id bigint, v bigint not null, primary key (round, id))");
}

impl Write {
    pub fn sql(&self) -> String {
        match self.new_id {
            Some(id) => format!("insert into r values ({}, {id}, 0)", self.round),
            None => format!("update r set v = v + 1 where round = {}", self.round),
        }
    }
}

impl Rounds {
    pub fn start() -> Self {
        Self {
            began: Instant::now(),
            two_shards_since: Mutex::default(),
            by_number: Mutex::default(),
        }
    }

    /// To be turned on after a switch to two shards has ended, and off before one back begins.
    pub fn set_two_shards(&self, has_two: bool) {
        *self.two_shards_since.lock() = has_two.then(Instant::now);
    }

    /// Waits for the next beat, and returns a write to that beat's round.
    pub fn next_write(&self, new_id: Option<u64>) -> Write {
        let now = self.began.elapsed().as_millis() as u64;
        let beat = now / BEAT_MILLIS + 1;
        sleep(Duration::from_millis(beat * BEAT_MILLIS - now));
        Write { round: beat / BEATS_IN_A_ROUND, new_id, began: Instant::now() }
    }

    pub fn record(&self, write: &Write, fate: Fate) {
        let had_two_shards = self.two_shards_since.lock().is_some_and(|since| since < write.began);
        let mut rounds = self.by_number.lock();
        let round = rounds.entry(write.round).or_default();
        round.ids.extend(write.new_id.filter(|_| fate == Fate::Acknowledged));
        round.ids_in_doubt.extend(write.new_id.filter(|_| fate == Fate::InDoubt));
        round.had_two_shards |= had_two_shards && fate != Fate::Refused;
    }

    fn on_two_shards(&self) -> usize {
        self.by_number.lock().values().filter(|round| round.had_two_shards).count()
    }

    /// A short run may need more time after its last switch.
    pub fn wait_for_enough(&self) {
        wait_for("rounds on two shards", || (self.on_two_shards() >= ENOUGH).then_some(()));
    }

    /// Checks every round, straight on the shards' primaries. The writers must have stopped.
    /// Returns how many were written on two shards.
    pub fn audit(&self, primaries: &mut [Client; 2]) -> usize {
        let copies = primaries.each_mut().map(read_copy);
        let mut faults = Vec::new();
        for (number, round) in self.by_number.lock().iter() {
            let [left, right] =
                copies.each_ref().map(|copy| copy.get(number).cloned().unwrap_or_default());
            let stored = BTreeSet::from_iter(left.keys().copied());
            if left != right {
                faults.push(format!("the copies of round {number} differ: {left:?}, {right:?}"));
            } else if &stored - &round.ids_in_doubt != round.ids {
                faults.push(format!("round {number} has {left:?}; acknowledged: {:?}", round.ids));
            }
        }
        assert!(
            faults.is_empty(),
            "{} rounds are wrong:\n{:.3000}",
            faults.len(),
            faults.join("\n")
        );
        self.on_two_shards()
    }
}

/// Each row's `v`, by round and id.
fn read_copy(primary: &mut Client) -> BTreeMap<u64, BTreeMap<u64, u64>> {
    let mut copy = BTreeMap::<_, BTreeMap<_, _>>::new();
    for row in primary.ok("select round, id, v from r").split_whitespace() {
        let cells = Vec::from_iter(row.split(',').map(|cell| cell.parse::<u64>().unwrap()));
        copy.entry(cells[0]).or_default().insert(cells[1], cells[2]);
    }
    copy
}
