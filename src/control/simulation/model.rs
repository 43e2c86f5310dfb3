//! One shard's MySQL servers, reduced to what a failover depends on.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use rand::RngExt;
use rand::rngs::StdRng;

use crate::control::shard::decide::{Facts, Step};
use crate::gtid::GtidSet;
use crate::health::probe::{Mode, Observation, Replication};
use crate::topology::names::{Address, TabletAlias, TabletType};
use crate::topology::records::{ShardRecord, TabletRecord};

/// A set of transactions, with this many bits for each server's own.
pub type Bits = u128;
const OWN: usize = 25;

#[derive(Debug, Clone, Default)]
pub struct Node {
    pub down: bool,
    /// Cut off from the controller, and from the other servers.
    pub hidden: bool,
    pub isolated: bool,
    pub writable: bool,
    /// The control connection that it listens to.
    pub seat: u64,
    pub executed: Bits,
    /// In its binary log and waiting for an acknowledgement; and those whose client is still there.
    waiting: Bits,
    awaited: Bits,
    relay_log: Bits,
    source: Option<usize>,
    receiving: bool,
    applying: bool,
    started: bool,
    acknowledges: bool,
    waits_for_acks: bool,
}

pub struct Model {
    pub nodes: Vec<Node>,
    pub record: ShardRecord,
    pub acknowledged: Bits,
    /// The first promise that did not hold.
    pub broken: Option<&'static str>,
    written: [usize; 5],
    sets: HashMap<Bits, GtidSet>,
}

pub fn alias(index: usize) -> TabletAlias {
    TabletAlias { cell: ["a", "b"][index % 2].into(), uid: index as u32 }
}

pub fn address(index: usize) -> Address {
    Address { host: "db".into(), port: index as u16 }
}

fn uuid(index: usize) -> String {
    format!("00000000-0000-0000-0000-00000000000{index}")
}

impl Model {
    /// A fifth server is rdonly.
    pub fn new(count: usize) -> Self {
        let tablet = |index| {
            let kind = if index == 4 { TabletType::Rdonly } else { TabletType::Replica };
            (alias(index), TabletRecord { address: address(index), kind, out_of_service: None })
        };
        let tablets = (0..count).map(tablet).collect();
        let record = ShardRecord { primary: Some(alias(0)), tablets, ..ShardRecord::default() };
        Self {
            nodes: vec![Node::default(); count],
            record,
            acknowledged: 0,
            broken: None,
            written: [0; 5],
            sets: HashMap::new(),
        }
    }

    pub fn primary(&self) -> usize {
        self.record.primary.as_ref().unwrap().uid as usize
    }

    fn set(&mut self, bits: Bits) -> GtidSet {
        let text = || {
            (0..5 * OWN)
                .filter(|bit| bits >> bit & 1 == 1)
                .map(|bit| format!("{}:{},", uuid(bit / OWN), bit % OWN + 1))
        };
        self.sets.entry(bits).or_insert_with(|| text().collect::<String>().parse().unwrap()).clone()
    }

    pub fn has(&mut self, index: usize, position: &GtidSet) -> bool {
        self.set(self.nodes[index].executed).contains(position)
    }

    fn connected_to(&self, index: usize) -> Option<usize> {
        let node = &self.nodes[index];
        node.source.filter(|source| {
            let source = &self.nodes[*source];
            node.receiving && !(node.isolated || source.isolated || source.down)
        })
    }

    fn commit(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        node.executed |= std::mem::take(&mut node.waiting);
        let told = std::mem::take(&mut node.awaited);
        if told != 0 && index != self.primary() {
            self.broken.get_or_insert("a server that is not the primary acknowledged a write");
        }
        self.acknowledged |= told;
    }

    /// Any server gets writes, as from a gate that has missed every change.
    pub fn write(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if node.writable && self.written[index] < OWN {
            let bit = 1 << (index * OWN + self.written[index]);
            self.written[index] += 1;
            (node.waiting, node.awaited) = (node.waiting | bit, node.awaited | bit);
            if !node.waits_for_acks {
                self.commit(index);
            }
        }
    }

    /// Each receiver and each applier makes progress with this chance.
    pub fn replicate(&mut self, random: &mut StdRng, chance: f64) {
        for index in 0..self.nodes.len() {
            if let Some(source) = self.connected_to(index).filter(|_| random.random_bool(chance)) {
                self.nodes[index].relay_log |=
                    self.nodes[source].executed | self.nodes[source].waiting;
                if self.nodes[index].acknowledges {
                    self.commit(source);
                }
            }
            let node = &mut self.nodes[index];
            if node.applying && !node.waits_for_acks && random.random_bool(chance) {
                node.executed |= node.relay_log;
            }
        }
        let primary = &self.nodes[self.primary()];
        if primary.writable && self.acknowledged & !primary.executed != 0 {
            self.broken.get_or_insert("an acknowledged write is lost");
        }
    }

    /// Crash recovery commits what was waiting, and the server will start closed and idle.
    pub fn crash(&mut self, index: usize) {
        let Node { executed, waiting, relay_log, source, .. } = self.nodes[index];
        self.nodes[index] =
            Node { down: true, executed: executed | waiting, relay_log, source, ..Node::default() };
    }

    pub fn facts(&mut self, index: usize) -> Facts {
        let node = self.nodes[index].clone();
        let is_acking = |other: &usize| {
            self.connected_to(*other) == Some(index) && self.nodes[*other].acknowledges
        };
        let acking_replicas = (0..self.nodes.len()).filter(is_acking).count() as u64;
        let replication = node.source.map(|source| Replication {
            source: address(source),
            receiving: node.receiving,
            connected: self.connected_to(index).is_some(),
            applying: node.applying,
            retrieved: self.set(node.relay_log),
            reported_lag: None,
            error: 0,
        });
        let mode = if node.writable { Mode::Writable } else { Mode::SuperReadOnly };
        Facts {
            seen: Observation {
                uuid: uuid(index),
                executed: self.set(node.executed),
                mode,
                offline: false,
                replication,
            },
            started_by_controller: node.started,
            acknowledges: node.acknowledges,
            waits_for_acks: node.waits_for_acks,
            waiting_commits: node.waiting.count_ones().into(),
            acking_replicas,
        }
    }

    pub fn apply(&mut self, index: usize, step: &Step) -> Result<()> {
        let node = &mut self.nodes[index];
        match step {
            Step::SetMode(mode) => {
                ensure!(node.waiting == 0 || *mode == Mode::Writable, "lock wait timeout");
                node.writable = *mode == Mode::Writable;
            }
            Step::Fence if node.writable => {
                (node.awaited, node.writable, node.waits_for_acks) = (0, false, false);
                self.commit(index);
            }
            Step::EndTransactions => node.awaited = 0,
            Step::Acknowledge(on) => node.acknowledges = *on,
            Step::WaitForAcks(true) => node.waits_for_acks = true,
            Step::WaitForAcks(false) => {
                node.waits_for_acks = false;
                self.commit(index);
            }
            Step::Follow(source) => {
                node.source = Some(source.port.into());
                return self.apply(index, &Step::Start);
            }
            Step::Start => (node.receiving, node.applying, node.started) = (true, true, true),
            Step::StartApplying => node.applying = true,
            Step::StopApplying => (node.applying, node.started) = (false, false),
            Step::Reconnect => node.receiving = true,
            Step::StopReceiving => (node.receiving, node.started) = (false, false),
            Step::Detach => {
                (node.receiving, node.applying, node.started) = (false, false, false);
                (node.source, node.relay_log) = (None, 0);
            }
            Step::Fence | Step::Admit => {}
            Step::SetOutOfService(_) => bail!("this is no step for a server"),
        }
        Ok(())
    }
}
