//! What XA and the decision table add to the model servers. Each statement that makes a GTID is an
//! event, so a server's state follows from the transactions that it has.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rand::RngExt;

use super::Rule;
use crate::backend::decisions::Decision;
use crate::control::shard::decide::{Branch, Step};
use crate::control::simulation::model::{Bits, Node, OWN};
use crate::control::simulation::world::World;
use crate::health::probe::Mode;
use crate::xa::{ShardTag, TransactionId, Verdict, Xid};

/// One server.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub shard: usize,
    pub index: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Prepare(Xid),
    End(Xid, Verdict),
    /// A decision row is inserted. That of a commit comes with the decider's own writes.
    Decide(TransactionId, Verdict),
    Touch(TransactionId),
    Delete(TransactionId),
}

/// A statement whose connection waits for its commit.
#[derive(Debug, Clone, Copy)]
pub struct Write {
    place: Place,
    bit: usize,
    disconnects: u32,
}

/// A gate's connection, whose transaction has written. Its number is its place in the list.
#[derive(Debug)]
pub struct Session {
    pub place: Place,
    pub disconnects: u32,
    pub is_closed: bool,
    pub is_silent: bool,
    /// Whether a fence has overlooked it, as one may if `performance_schema` is out of room.
    pub is_overlooked: bool,
    /// The decision row that it has inserted, and not yet committed.
    pub holds: Option<TransactionId>,
}

#[derive(Debug)]
pub struct Transaction {
    pub id: TransactionId,
    pub branches: Vec<(usize, Xid)>,
    pub told: Option<Verdict>,
}

#[derive(Debug, Default)]
pub struct Xa {
    without: Option<Rule>,
    /// By shard: each event with its bit, in the order in which they were made.
    log: [Vec<(usize, Event)>; 2],
    pub sessions: Vec<Session>,
    pub transactions: Vec<Transaction>,
    /// The servers whose last position has been taken.
    sealed: BTreeSet<Place>,
    /// That position, of a shard that is retired.
    pub ends: [Option<Bits>; 2],
}

impl Xa {
    pub fn new(without: Option<Rule>) -> Self {
        Self { without, ..Self::default() }
    }

    pub fn events(&self, shard: usize, bits: Bits) -> impl Iterator<Item = Event> {
        self.log[shard].iter().filter(move |(bit, _)| bits >> bit & 1 == 1).map(|(_, event)| *event)
    }
}

impl World {
    pub fn xa_mut(&mut self) -> &mut Xa {
        self.xa.as_mut().unwrap()
    }

    pub fn lacks(&self, rule: Rule) -> bool {
        self.xa.as_ref().is_some_and(|xa| xa.without == Some(rule))
    }

    pub fn node(&self, place: Place) -> &Node {
        &self.shards[place.shard].nodes[place.index]
    }

    /// Those that a server shows.
    fn committed(&self, place: Place) -> impl Iterator<Item = Event> {
        self.xa.iter().flat_map(move |xa| xa.events(place.shard, self.node(place).executed))
    }

    /// Those that wait for the disk or for an acknowledgement, and keep their locks meanwhile.
    fn pending(&self, place: Place) -> impl Iterator<Item = Event> {
        let node = self.node(place);
        self.xa.iter().flat_map(move |xa| xa.events(place.shard, node.waiting | node.unlogged))
    }

    pub fn log(&mut self, place: Place, event: Event) -> Write {
        let model = &mut self.shards[place.shard];
        let write = Write {
            place,
            bit: model.log(place.index),
            disconnects: model.disconnects[place.index],
        };
        self.xa_mut().log[place.shard].push((write.bit, event));
        write
    }

    /// The same for a gate, which must leave a server alone once its position is taken.
    pub fn log_for(&mut self, session: u32, event: Event) -> Write {
        let Session { place, is_overlooked, .. } = self.xa_mut().sessions[session as usize];
        if self.xa_mut().sealed.contains(&place) && !is_overlooked {
            self.broken = Some("a gate has made an errant transaction");
        }
        self.log(place, event)
    }

    /// `Some(false)` if its connection is lost.
    pub fn poll_write(&self, Write { place, bit, disconnects }: Write) -> Option<bool> {
        if self.shards[place.shard].disconnects[place.index] != disconnects {
            return Some(false);
        }
        (self.node(place).executed >> bit & 1 == 1).then_some(true)
    }

    pub fn is_connected(&self, session: u32) -> bool {
        let session = &self.xa.as_ref().unwrap().sessions[session as usize];
        let Place { shard, index } = session.place;
        !session.is_closed && self.shards[shard].disconnects[index] == session.disconnects
    }

    pub fn connections(&self, place: Place) -> BTreeSet<u32> {
        let sessions = self.xa.iter().flat_map(|xa| &xa.sessions).zip(0..);
        let own = sessions
            .filter(|(session, number)| session.place == place && self.is_connected(*number));
        own.map(|(_, number)| number).collect()
    }

    pub fn prepared(&self, place: Place) -> Vec<Xid> {
        let mut xids = Vec::new();
        for event in self.committed(place) {
            match event {
                Event::Prepare(xid) => xids.push(xid),
                Event::End(xid, _) => xids.retain(|own| *own != xid),
                _ => {}
            }
        }
        xids
    }

    /// Whether XA COMMIT and XA ROLLBACK would find the branch.
    pub fn can_end(&self, place: Place, xid: Xid) -> bool {
        self.prepared(place).contains(&xid)
            && !self.pending(place).any(|event| matches!(event, Event::End(own, _) if own == xid))
    }

    pub fn list_branches(&mut self, place: Place) -> Vec<Branch> {
        if self.lacks(Rule::ResolveBehindFence) && self.node(place).mode != Mode::Writable {
            return Vec::new();
        }
        let connections = self.connections(place);
        let prepared = self.prepared(place);
        let branch = |xid: Xid| {
            // A gate that is only slow can be taken for a frozen one.
            let is_silent =
                self.xa_mut().sessions[xid.owner as usize].is_silent || self.chance(0.1);
            Branch { xid, is_abandoned: is_silent || !connections.contains(&xid.owner) }
        };
        prepared.into_iter().map(branch).collect()
    }

    pub fn resolve(&mut self, place: Place, xid: Xid, verdict: Verdict) -> Option<Write> {
        self.can_end(place, xid).then(|| {
            self.note(if verdict == Verdict::Commit {
                "resolver committed"
            } else {
                "resolver rolled back"
            });
            self.log(place, Event::End(xid, verdict))
        })
    }

    pub fn decision(&self, place: Place, id: TransactionId) -> Option<Verdict> {
        self.committed(place).fold(None, |row, event| match event {
            Event::Decide(own, verdict) if own == id => Some(verdict),
            Event::Delete(own) if own == id => None,
            _ => row,
        })
    }

    pub fn is_row_locked(&self, place: Place, id: TransactionId) -> bool {
        self.pending(place).any(|event| {
            matches!(event, Event::Decide(own, _) | Event::Touch(own) | Event::Delete(own) if own == id)
        })
    }

    fn takes_administrators(&self, place: Place) -> bool {
        self.node(place).answers() && self.node(place).mode != Mode::SuperReadOnly
    }

    pub fn upsert(&mut self, place: Place, id: TransactionId) -> Result<(Verdict, Option<Write>)> {
        let row = self.decision(place, id);
        let verdict = row.unwrap_or(Verdict::RollBack);
        if self.lacks(Rule::WriteBeforeVerdict) {
            ensure!(self.node(place).answers(), "cannot connect");
            return Ok((verdict, None));
        }
        ensure!(self.takes_administrators(place), "cannot write");
        let decider = &mut self.xa_mut().sessions[id.connection as usize];
        decider.is_closed |= decider.place == place && decider.holds == Some(id);
        ensure!(!self.is_row_locked(place, id), "lock wait timeout");
        // A resolver that asks again and again would use up the model's bits. Once the row is on most
        // servers, leaving the write out only lets it answer where MySQL might not.
        let has_row = |index: &usize| self.decision(Place { index: *index, ..place }, id) == row;
        let model = &self.shards[place.shard];
        let is_spread = (0..model.nodes.len()).filter(has_row).count() > model.nodes.len() / 2;
        if row.is_some() && model.written[place.index] >= OWN / 3 {
            ensure!(is_spread, "no acknowledgement");
            return Ok((verdict, None));
        }
        let event = row.map_or(Event::Decide(id, verdict), |_| Event::Touch(id));
        Ok((verdict, Some(self.log(place, event))))
    }

    pub fn oldest_decision(&self, place: Place) -> Option<Decision> {
        self.xa.as_ref()?.transactions.iter().find_map(|transaction| {
            let shards = transaction.branches.iter().map(|(shard, _)| ShardTag(*shard as u64));
            let verdict = self.decision(place, transaction.id)?;
            Some(Decision { id: transaction.id, verdict, participants: shards.collect() })
        })
    }

    pub fn delete(&mut self, place: Place, id: TransactionId) {
        let has_room = self.shards[place.shard].written[place.index] < OWN / 3;
        if has_room && self.takes_administrators(place) && !self.is_row_locked(place, id) {
            self.note("deleted decision");
            self.log(place, Event::Delete(id));
        }
    }

    pub fn seal(&mut self, place: Place) {
        if self.xa.is_some() && self.node(place).mode != Mode::Writable {
            self.xa_mut().sealed.insert(place);
        }
    }

    /// What a step of the controller's means for XA.
    pub fn before_step(&mut self, place: Place, step: &Step) {
        if self.xa.is_none() {
            return;
        }
        match step {
            Step::EndBranchSessions | Step::Fence if !self.lacks(Rule::EndSessionsAtFence) => {
                let owners = Vec::from_iter(self.prepared(place).iter().map(|xid| xid.owner));
                for number in self.connections(place) {
                    // At a cutover that can do no harm. At a reparent it would take a rebuild.
                    let is_overlooked = self.node(place).mode == Mode::ReadOnly
                        && !owners.contains(&number)
                        && self.random.random_bool(0.5);
                    let session = &mut self.xa_mut().sessions[number as usize];
                    (session.is_closed, session.is_overlooked) = (!is_overlooked, is_overlooked);
                }
            }
            Step::SetMode(Mode::Writable) => {
                self.xa_mut().sealed.remove(&place);
                let is_inherited = |xid: &Xid| {
                    self.xa
                        .as_ref()
                        .is_some_and(|xa| xa.sessions[xid.owner as usize].place != place)
                };
                if self.node(place).mode != Mode::Writable
                    && self.prepared(place).iter().any(is_inherited)
                {
                    self.broken = Some("a primary has opened beside a branch that lacks its locks");
                }
            }
            _ => {}
        }
    }
}
