//! Two shards, of which one takes the writes and a flow feeds the other; their store; the faults;
//! and the promises that must hold at every step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;

use super::gate::Gate;
use super::model::{Bits, Model, Node, OWN, address, alias, uuid};
use super::xa::Xa;
use crate::control::Recovery;
use crate::control::shard::decide::Goal;
use crate::control::shard::rebuild::{self, Job};
use crate::health::probe::Mode;
use crate::topology::names::{Durability, TabletType};
use crate::topology::records::{OutOfService, ShardRecord, TabletRecord};

/// Faults last for this many calls of controllers.
const STORM: u32 = 400;
/// A storm leaves each server some of its transactions for what comes after.
const STORM_WRITES: usize = OWN - 5;

pub type Shared = Arc<Mutex<World>>;
/// Clients' writes, by the shard that took them.
pub type Writes = [Bits; 2];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Routing {
    pub serving: usize,
    pub is_switching: bool,
    /// Whether the other shard takes writes too. There is no flow then.
    pub serves_both: bool,
}

impl Routing {
    pub fn serves(&self, shard: usize) -> bool {
        self.serves_both || shard == self.serving
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Records {
    pub shards: [ShardRecord; 2],
    pub routing: Routing,
}

impl Records {
    pub fn primary(&self, shard: usize) -> usize {
        self.shards[shard].primary.as_ref().unwrap().uid as usize
    }

    pub fn goal(&self, shard: usize) -> Goal {
        Goal {
            record: self.shards[shard].clone(),
            durability: [Durability::SemiSync, Durability::CrossCell][shard],
            mode: if self.routing.serves(shard) { Mode::Writable } else { Mode::ReadOnly },
            is_switching: self.routing.is_switching,
            recovery: Recovery { enabled: true, without_semi_sync: false, rebuilds: true },
            watch_only: false,
            has_reserves: true,
            records_former_primary: true,
        }
    }
}

/// A write that is on its way to the store. It lands only on the record that it was made from.
pub struct LateWrite {
    pub term: u64,
    pub before: Records,
    pub after: Records,
}

pub struct World {
    pub shards: [Model; 2],
    pub records: Records,
    pub gate: Gate,
    pub random: StdRng,
    pub storm: u32,
    pub term: u64,
    /// The controllers that cannot reach the store, and so do not hear that their term is over.
    pub cut_off: BTreeSet<u64>,
    pub late_write: Option<LateWrite>,
    pub connections: u64,
    /// With it, the only writes are those of atomic commits.
    pub xa: Option<Xa>,
    /// The clients' writes that each transaction carries, by shard and bit.
    contents: [BTreeMap<usize, Writes>; 2],
    /// The first promise that did not hold.
    pub broken: Option<&'static str>,
    /// How often each thing has happened that the schedules are meant to reach.
    pub events: BTreeMap<&'static str, u64>,
}

impl World {
    pub fn new(mut random: StdRng) -> Self {
        let mut shards = [(); 2].map(|()| Model::new(random.random_range(3..=5)));
        shards[0].nodes[2] = Node::new(0, random.random_bool(0.3));
        // A fifth server is rdonly.
        let tablet = |index| {
            let kind = if index == 4 { TabletType::Rdonly } else { TabletType::Replica };
            (alias(index), TabletRecord::new(address(index), kind))
        };
        let record = |model: &Model| ShardRecord {
            primary: Some(alias(0)),
            tablets: (0..model.nodes.len()).map(tablet).collect(),
            ..ShardRecord::default()
        };
        Self {
            records: Records { shards: shards.each_ref().map(record), routing: Routing::default() },
            gate: Gate::new(&shards),
            shards,
            random,
            storm: STORM,
            term: 0,
            cut_off: BTreeSet::new(),
            late_write: None,
            connections: 0,
            xa: None,
            contents: Default::default(),
            broken: None,
            events: BTreeMap::new(),
        }
    }

    pub fn chance(&mut self, chance: f64) -> bool {
        self.storm > 0 && self.random.random_bool(chance)
    }

    pub fn note(&mut self, event: &'static str) {
        *self.events.entry(event).or_default() += 1;
    }

    pub fn primary(&self, shard: usize) -> &Node {
        &self.shards[shard].nodes[self.records.primary(shard)]
    }

    pub fn content(&self, shard: usize, transactions: Bits) -> Writes {
        let carried = self.contents[shard].iter().filter(|(bit, _)| transactions >> *bit & 1 == 1);
        carried.fold([0; 2], |all, (_, own)| [all[0] | own[0], all[1] | own[1]])
    }

    /// Whether a shard's primary has committed all of these writes.
    pub fn has(&self, shard: usize, writes: Writes) -> bool {
        let own = self.content(shard, self.primary(shard).executed);
        writes[0] & !own[0] == 0 && writes[1] & !own[1] == 0
    }

    pub fn write(&mut self, shard: usize, index: usize, limit: usize) {
        if let Some(bit) = self.shards[shard].write(index, false, limit) {
            let mut own = [0; 2];
            own[shard] = 1 << bit;
            self.contents[shard].insert(bit, own);
        }
    }

    fn flow(&mut self) {
        let source = self.records.routing.serving;
        let target = 1 - source;
        let writes = self.content(source, self.primary(source).executed);
        if !self.has(target, writes)
            && self.primary(target).waiting == 0
            && let Some(bit) =
                self.shards[target].write(self.records.primary(target), true, STORM_WRITES)
        {
            self.contents[target].insert(bit, writes);
        }
    }

    fn strike(&mut self) {
        let shard = self.random.random_range(0..2);
        let count = self.shards[shard].nodes.len();
        let victim = if self.chance(0.4) {
            self.records.primary(shard)
        } else {
            self.random.random_range(0..count)
        };
        let faults = &mut self.shards[shard].nodes[victim].faults;
        match self.random.random_range(0..200) {
            0..2 => self.shards[shard].crash(victim),
            2..4 => faults.hidden = true,
            4..6 => faults.isolated = true,
            6 => faults.disk_full = true,
            7..9 => faults.blocked = true,
            9..12 => faults.slow = true,
            12 => drop(self.cut_off.insert(self.term)),
            13..17 => self.cut_off.clear(),
            17..50 => *faults = Default::default(),
            _ if self.xa.is_some() => {}
            // Any server gets writes, as from a gate that has missed every change.
            50..110 => (0..count).for_each(|index| self.write(shard, index, STORM_WRITES)),
            110..150 => self.flow(),
            _ => {}
        }
    }

    pub fn tick(&mut self) {
        self.check();
        if self.storm > 0 {
            self.strike();
        }
        if self.random.random_bool(0.1)
            && let Some(LateWrite { term, before, after }) = self.late_write.take()
            && term == self.term
        {
            self.check();
            let Records { shards, routing } = &mut self.records;
            for ((stored, before), after) in shards.iter_mut().zip(before.shards).zip(after.shards)
            {
                if *stored == before {
                    *stored = after;
                }
            }
            if *routing == before.routing {
                *routing = after.routing;
            }
        }
        for model in &mut self.shards {
            model.replicate(&mut self.random, if self.storm > 0 { 0.35 } else { 1.0 });
        }
        self.check();
    }

    pub fn check(&mut self) {
        let serving = self.records.routing.serving;
        let mut broken = None;
        let mut clients_told = [0; 2];
        for (shard, clients_told) in clients_told.iter_mut().enumerate() {
            let by_clients = self.content(shard, Bits::MAX)[shard];
            for (index, told) in std::mem::take(&mut self.shards[shard].told) {
                self.note("acknowledged write");
                if index != self.records.primary(shard)
                    || (shard != serving && told & by_clients != 0)
                {
                    broken = Some("a server that does not take the writes has acknowledged one");
                }
            }
            let primary = self.primary(shard);
            let acknowledged = self.shards[shard].acknowledged;
            if primary.mode != Mode::SuperReadOnly && acknowledged & !primary.executed != 0 {
                broken = Some("a failover has lost an acknowledged write");
            }
            if primary.mode != Mode::SuperReadOnly && primary.delayed {
                broken = Some("a delayed replica is the primary");
            }
            *clients_told = acknowledged & by_clients;
        }
        if self.primary(serving).mode == Mode::Writable && !self.has(serving, clients_told) {
            broken = Some("a cutover has lost an acknowledged write");
        }
        self.broken = self.broken.or(broken);
    }

    /// Does the rebuilds that the controller would, and with `is_attended` those that take an operator.
    pub fn rebuild(&mut self, is_attended: bool) {
        for shard in 0..2 {
            let goal = self.records.goal(shard);
            let donor = self.primary(shard).executed;
            for (alias, tablet) in &goal.record.tablets {
                let Some(OutOfService::Quarantined(extra)) = &tablet.out_of_service else {
                    continue;
                };
                let index = alias.uid as usize;
                let is_own = extra.of_server(&uuid(index)) == *extra;
                if is_own && matches!(rebuild::job(&goal, tablet), Some(Job::Save(..))) {
                    self.note("automatic rebuild");
                    let model = &mut self.shards[shard];
                    if extra.minus(&model.set(model.acknowledged)) != *extra {
                        self.broken = Some("a rebuild has discarded an acknowledged write");
                    }
                } else if !is_attended {
                    continue;
                }
                let node = &mut self.shards[shard].nodes[index];
                *node = Node::new(donor, node.delayed);
                self.records.shards[shard].set_out_of_service(alias, None);
            }
        }
    }

    /// Whether each shard has one open primary, and replicas that have all that it has.
    pub fn is_whole(&self) -> bool {
        let is_whole = |shard: usize| {
            let Goal { record, mode, .. } = self.records.goal(shard);
            let primary = self.primary(shard);
            let nodes = &self.shards[shard].nodes;
            primary.mode == mode
                && primary.waiting == 0
                && nodes.iter().filter(|node| node.mode != Mode::SuperReadOnly).count() == 1
                && nodes.iter().all(|node| node.executed == primary.executed)
                && record.reparent_hold.is_none()
                && self.gate.health(shard).iter().all(|tablet| tablet.is_healthy())
        };
        !self.records.routing.is_switching && self.late_write.is_none() && (0..2).all(is_whole)
    }
}
