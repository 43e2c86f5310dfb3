//! One shard's MySQL servers, reduced to what a failover depends on.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rand::RngExt;
use rand::rngs::StdRng;

use crate::control::shard::decide::{Facts, Step};
use crate::gtid::GtidSet;
use crate::health::commits::{CommitSample, DiskError};
use crate::health::probe::{Mode, Observation, Replication};
use crate::topology::names::{Address, TabletAlias};

/// A set of transactions, with [`OWN`] bits for each server's own.
pub type Bits = u128;
pub const OWN: usize = 25;
const HOUR: Duration = Duration::from_secs(3600);

/// What the schedule does to a server.
#[derive(Debug, Clone, Default)]
pub struct Faults {
    pub down: bool,
    /// Cut off from the controller, and from the other servers.
    pub hidden: bool,
    pub isolated: bool,
    pub disk_full: bool,
    /// A client's lock holds up its applier.
    pub blocked: bool,
    /// Its applier is an hour behind, and nothing speeds it up.
    pub slow: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Node {
    pub faults: Faults,
    /// Whether it has a `SOURCE_DELAY`.
    pub delayed: bool,
    pub mode: Mode,
    pub offline: bool,
    /// The control connection that it listens to.
    pub control: u64,
    pub executed: Bits,
    /// Commits that wait for disk space, and so are not in its binary log.
    pub unlogged: Bits,
    /// In its binary log and waiting for an acknowledgement; and those whose client is still there.
    pub waiting: Bits,
    awaited: Bits,
    /// Whether it has logged [`Step::AskForAck`] behind those.
    has_asked: bool,
    relay_log: Bits,
    source: Option<usize>,
    receiving: bool,
    awaits_disk_space: bool,
    applying: bool,
    started: bool,
    acknowledges: bool,
    is_marked: bool,
    waits_for_acks: bool,
}

impl Node {
    /// As it starts: closed and idle.
    pub fn new(executed: Bits, delayed: bool) -> Self {
        Self {
            executed,
            delayed,
            source: delayed.then_some(0),
            mode: Mode::SuperReadOnly,
            ..Self::default()
        }
    }

    pub fn answers(&self) -> bool {
        !(self.faults.down || self.faults.hidden)
    }
}

pub struct Model {
    pub nodes: Vec<Node>,
    pub acknowledged: Bits,
    /// Who has acknowledged what, since the world last looked.
    pub told: Vec<(usize, Bits)>,
    pub written: [usize; 5],
    /// How often each server has ended all of its clients' connections.
    pub disconnects: [u32; 5],
    sets: HashMap<Bits, GtidSet>,
}

pub fn alias(index: usize) -> TabletAlias {
    TabletAlias { cell: ["a", "b"][index % 2].into(), uid: index as u32 }
}

pub fn address(index: usize) -> Address {
    Address { host: "db".into(), port: index as u16 }
}

pub fn uuid(index: usize) -> String {
    format!("00000000-0000-0000-0000-00000000000{index}")
}

impl Model {
    pub fn new(count: usize) -> Self {
        let nodes = vec![Node::new(0, false); count];
        Self {
            nodes,
            acknowledged: 0,
            told: Vec::new(),
            written: [0; 5],
            disconnects: [0; 5],
            sets: HashMap::new(),
        }
    }

    pub fn set(&mut self, bits: Bits) -> GtidSet {
        let text = || {
            (0..5 * OWN)
                .filter(|bit| bits >> bit & 1 == 1)
                .map(|bit| format!("{}:{},", uuid(bit / OWN), bit % OWN + 1))
        };
        self.sets.entry(bits).or_insert_with(|| text().collect::<String>().parse().unwrap()).clone()
    }

    fn connected_to(&self, index: usize) -> Option<usize> {
        let node = &self.nodes[index];
        node.source.filter(|source| {
            let source = &self.nodes[*source].faults;
            node.receiving && !(node.faults.isolated || source.isolated || source.down)
        })
    }

    fn commit(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let committed = std::mem::take(&mut node.waiting);
        let told = node.awaited & committed;
        node.executed |= committed;
        node.has_asked = false;
        self.acknowledged |= told;
        self.told.extend((told != 0).then_some((index, told)));
    }

    /// Starts a transaction, unless the server refuses it or has made `limit`. Returns its bit.
    pub fn write(&mut self, index: usize, is_admin: bool, limit: usize) -> Option<usize> {
        let node = &mut self.nodes[index];
        let is_open = match is_admin {
            true => node.mode != Mode::SuperReadOnly && !node.offline,
            false => node.mode == Mode::Writable && !node.offline,
        };
        if !is_open || self.written[index] >= limit {
            return None;
        }
        node.awaited |= 1 << (index * OWN + self.written[index]);
        Some(self.log(index))
    }

    /// Starts a transaction whatever the server's mode, as XA statements can.
    pub fn log(&mut self, index: usize) -> usize {
        assert!(self.written[index] < OWN, "the model has no more room");
        let bit = index * OWN + self.written[index];
        self.written[index] += 1;
        self.nodes[index].unlogged |= 1 << bit;
        self.flush(index);
        bit
    }

    pub fn bits(&mut self, set: &GtidSet) -> Bits {
        (0..5 * OWN).map(|bit| 1 << bit).filter(|bit| set.contains(&self.set(*bit))).sum()
    }

    fn flush(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if !node.faults.disk_full {
            node.waiting |= std::mem::take(&mut node.unlogged);
            node.awaits_disk_space = false;
        }
        if !node.waits_for_acks {
            self.commit(index);
        }
    }

    /// Each receiver and each applier makes progress with this chance.
    pub fn replicate(&mut self, random: &mut StdRng, chance: f64) {
        for index in 0..self.nodes.len() {
            self.flush(index);
            if let Some(source) = self.connected_to(index).filter(|_| random.random_bool(chance)) {
                let Node { executed, waiting, has_asked, .. } = self.nodes[source];
                let sent = executed | waiting;
                let node = &mut self.nodes[index];
                if node.faults.disk_full {
                    node.awaits_disk_space |= sent & !(node.relay_log | node.executed) != 0;
                } else {
                    let is_news = has_asked || waiting & !(node.relay_log | node.executed) != 0;
                    node.relay_log |= sent;
                    if node.acknowledges && is_news {
                        self.commit(source);
                    }
                }
            }
            let node = &mut self.nodes[index];
            let Faults { disk_full, blocked, slow, .. } = node.faults;
            let is_held_up = node.waits_for_acks || disk_full || blocked || slow;
            if node.applying && !is_held_up && random.random_bool(chance) {
                node.executed |= node.relay_log;
            }
        }
    }

    /// Crash recovery commits what was waiting.
    pub fn crash(&mut self, index: usize) {
        let Node { executed, waiting, relay_log, source, delayed, .. } = self.nodes[index];
        self.disconnects[index] += 1;
        let faults = Faults { down: true, ..Faults::default() };
        self.nodes[index] =
            Node { faults, relay_log, source, ..Node::new(executed | waiting, delayed) };
    }

    pub fn facts(&mut self, index: usize) -> Facts {
        let node = self.nodes[index].clone();
        let is_acking = |other: &usize| {
            self.connected_to(*other) == Some(index) && self.nodes[*other].acknowledges
        };
        let acking_replicas = (0..self.nodes.len()).filter(is_acking).count() as u64;
        let replication = node.source.map(|source| Replication {
            receiving: node.receiving,
            connected: self.connected_to(index).is_some() || node.awaits_disk_space,
            applying: node.applying,
            retrieved: self.set(node.relay_log),
            reported_lag: Some(if node.faults.slow { HOUR } else { Duration::ZERO }),
            delay: if node.delayed { HOUR } else { Duration::ZERO },
            awaits_disk_space: node.awaits_disk_space,
            ..Replication::running(address(source))
        });
        let hangs = node.unlogged != 0;
        let commits = CommitSample {
            awaits_acks: node.waiting != 0,
            longest_commit: hangs.then_some(HOUR),
            binlog_bytes: None,
            disk_error: hangs.then_some(DiskError { id: 1, age: HOUR }),
        };
        Facts {
            seen: Observation {
                uuid: uuid(index),
                executed: self.set(node.executed),
                mode: node.mode,
                offline: node.offline,
                replication,
                commits: Some(commits),
                ..Observation::default()
            },
            started_by_controller: node.started,
            acknowledges: node.acknowledges,
            is_marked: node.is_marked,
            may_acknowledge: node.acknowledges,
            waits_for_acks: node.waits_for_acks,
            waiting_commits: node.waiting.count_ones().into(),
            acking_replicas,
            ..Facts::default()
        }
    }

    pub fn apply(&mut self, index: usize, step: &Step) -> Result<()> {
        let node = &mut self.nodes[index];
        match step {
            Step::SetMode(mode) => {
                let closes = *mode != Mode::Writable && *mode != node.mode;
                ensure!(!closes || node.waiting | node.unlogged == 0, "lock wait timeout");
                node.mode = *mode;
                node.offline &= *mode == Mode::SuperReadOnly;
            }
            Step::Fence if node.mode != Mode::SuperReadOnly => {
                (node.offline, node.awaited, node.waits_for_acks) = (true, 0, false);
                self.disconnects[index] += 1;
                self.commit(index);
                self.apply(index, &Step::SetMode(Mode::SuperReadOnly))?;
                self.nodes[index].offline = false;
            }
            Step::Admit => node.offline = false,
            Step::EndTransactions => {
                node.awaited = 0;
                self.disconnects[index] += 1;
            }
            Step::EndBlockers => node.faults.blocked = false,
            Step::Acknowledge(on) => (node.acknowledges, node.is_marked) = (*on, false),
            Step::AskForAck => node.has_asked = true,
            Step::MarkReserve => node.is_marked = true,
            Step::WaitForAcks(on) => {
                node.waits_for_acks = *on;
                self.flush(index);
            }
            Step::Follow(source) => {
                node.source = Some(source.port.into());
                return self.apply(index, &Step::Start);
            }
            Step::Start => (node.receiving, node.applying, node.started) = (true, true, true),
            Step::StartApplying => node.applying = true,
            Step::StopApplying => (node.applying, node.started) = (false, false),
            Step::Reconnect => node.receiving = true,
            Step::StopReceiving => {
                (node.receiving, node.awaits_disk_space, node.started) = (false, false, false)
            }
            Step::DiscardRelayLog => {
                (node.receiving, node.applying, node.relay_log) = (false, false, 0)
            }
            Step::Detach => {
                self.apply(index, &Step::StopReceiving)?;
                self.apply(index, &Step::DiscardRelayLog)?;
                self.nodes[index].source = None;
            }
            // It waits for those connections to end, and one that is committing does not.
            Step::EndBranchSessions if node.mode == Mode::SuperReadOnly => {
                ensure!(node.waiting | node.unlogged == 0, "a connection does not end");
            }
            Step::Fence | Step::SetHeartbeat | Step::EndBranchSessions | Step::Resolve(..) => {}
            Step::SetOutOfService(_) => bail!("this is no step for a server"),
        }
        Ok(())
    }
}
