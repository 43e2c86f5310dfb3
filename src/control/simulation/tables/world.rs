//! Two servers that have a workflow's table, its record, and two gates that write to it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use rand::RngExt;
use rand::rngs::StdRng;

use crate::buffer::tables::{Barrier, Phase};
use crate::topology::table_work::Side;
use crate::topology::workflow::Stage;
use crate::workflow::tables::steps::{Goal, Place, Step};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Move,
    Rekey,
    Copying,
    Instant,
}

impl Kind {
    /// The server on which a side keeps a row.
    pub fn home(self, side: Side, row: u64) -> usize {
        match (self, side) {
            (Self::Move, _) => side as usize,
            (Self::Rekey, Side::New) => (row / 2 % 2) as usize,
            _ => (row % 2) as usize,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Record {
    pub stage: Stage,
    pub holds: u32,
    pub live: Side,
    /// How many switches have moved the writes, and the hold of the last.
    pub switches: u32,
    pub moved_at: Option<u32>,
}

#[derive(Debug)]
pub struct Table {
    pub place: Place,
    pub rows: BTreeSet<u64>,
    pub has_trigger: bool,
}

#[derive(Debug, Default)]
pub struct Server {
    pub tables: BTreeMap<Side, Table>,
    /// What clients have written, and how much of that the flow has taken.
    pub binlog: Vec<(Side, u64)>,
    pub flowed: usize,
    /// The controller's connection that counts. Any earlier one has been ended.
    pub connection: u32,
    pub is_locked: bool,
    pub is_altered: bool,
    /// The last switch that its journal has.
    journal: u32,
}

#[derive(Debug)]
pub struct Gate {
    barrier: Barrier,
    heard: Record,
    /// The hold that it has said it is drained for.
    pub drained: Option<u32>,
    /// A frozen one does nothing; one that is cut off goes on with what it has last heard.
    pub is_frozen: bool,
    pub is_cut_off: bool,
    is_connected: [bool; 2],
    /// It has a pass, and its row's server unless that has ended its session.
    transaction: Option<(u64, Option<usize>)>,
}

#[derive(Debug)]
pub struct World {
    pub kind: Kind,
    pub random: StdRng,
    pub record: Record,
    pub revision: u64,
    pub term: u32,
    pub servers: [Server; 2],
    pub gates: [Gate; 2],
    pub is_stormy: bool,
    /// A step that the servers pass over.
    pub omitted: Option<Step>,
    pub acknowledged: BTreeSet<u64>,
    next_row: u64,
    pub broken: Option<&'static str>,
    pub events: BTreeMap<&'static str, u64>,
}

impl World {
    pub fn new(kind: Kind, random: StdRng, omitted: Option<Step>) -> Self {
        let record = Record {
            stage: Stage::Running,
            holds: 0,
            live: Side::Old,
            switches: 0,
            moved_at: None,
        };
        let server = |at: usize| {
            let table = |side| {
                let is_live = side == Side::Old;
                let place = if is_live { Place::Live } else { Place::Standby };
                (side, Table { place, rows: BTreeSet::new(), has_trigger: is_live })
            };
            let sides =
                Side::BOTH.into_iter().filter(|side| kind != Kind::Move || *side as usize == at);
            Server { tables: sides.map(table).collect(), ..Server::default() }
        };
        let gate = |_| Gate {
            barrier: Barrier::default(),
            heard: record,
            drained: None,
            is_frozen: false,
            is_cut_off: false,
            is_connected: [false; 2],
            transaction: None,
        };
        Self {
            kind,
            random,
            record,
            revision: 0,
            term: 0,
            servers: [0, 1].map(server),
            gates: [0, 1].map(gate),
            is_stormy: true,
            omitted,
            acknowledged: BTreeSet::new(),
            next_row: 0,
            broken: None,
            events: BTreeMap::new(),
        }
    }

    pub fn note(&mut self, event: &'static str) {
        *self.events.entry(event).or_default() += 1;
    }

    fn require(&mut self, holds: bool, fault: &'static str) {
        self.broken = self.broken.or((!holds).then_some(fault));
    }

    pub fn strikes(&mut self, odds: f64) -> bool {
        self.is_stormy && self.random.random_bool(odds)
    }

    pub fn goal(&self) -> Goal {
        Goal {
            live: self.record.live,
            has_moved: self.record.moved_at == Some(self.record.holds),
            is_instant: self.kind == Kind::Instant,
            is_rekey: self.kind == Kind::Rekey,
            has_fixtures: true,
        }
    }

    /// The side whose tables have the rows that clients see.
    pub fn serving(&self) -> Side {
        if self.kind == Kind::Instant { Side::Old } else { self.record.live }
    }

    fn blockers(&self, at: usize) -> Vec<usize> {
        Vec::from_iter(
            (0..2).filter(|gate| {
                self.gates[*gate].transaction.is_some_and(|(_, own)| own == Some(at))
            }),
        )
    }

    fn end_sessions(&mut self, at: usize, gates: Vec<usize>, of_all: bool) {
        for gate in gates {
            let own = &mut self.gates[gate];
            if of_all || own.drained != Some(self.record.holds) {
                own.is_connected[at] = false;
                own.transaction
                    .iter_mut()
                    .for_each(|(_, server)| _ = server.take_if(|own| *own == at));
                self.note("session ended");
            }
        }
    }

    pub fn apply(&mut self, at: usize, step: &Step) -> Result<()> {
        if self.omitted.as_ref() == Some(step) {
            return Ok(());
        }
        let (blockers, server) = (self.blockers(at), &mut self.servers[at]);
        match step {
            Step::EndBlockers { of_all } => self.end_sessions(at, blockers, *of_all),
            Step::EndStrangers => self.end_sessions(at, vec![0, 1], false),
            Step::Rename(moves) => {
                for (side, from, _) in moves {
                    ensure!(server.tables[side].place == *from, "there is no such table");
                    ensure!(*from != Place::Live || blockers.is_empty(), "a lock is in the way");
                }
                moves.iter().for_each(|(side, _, to)| server.table(*side).place = *to);
            }
            Step::Announce => server.journal = self.record.switches,
            Step::Strip(side) => server.table(*side).has_trigger = false,
            Step::Equip(side) => server.table(*side).has_trigger = true,
            Step::Lock => {
                ensure!(blockers.is_empty(), "a lock is in the way");
                server.is_locked = true;
            }
            Step::Alter => {
                server.is_altered = true;
                self.end_sessions(at, blockers, false);
            }
            Step::Unlock => server.is_locked = false,
            Step::RaiseIds(_) | Step::CreateViews | Step::DropViews => {}
        }
        Ok(())
    }

    /// Takes one change of a server's binlog to the other side's standby, if that is in its place.
    fn flow(&mut self, at: usize) {
        let Server { binlog, flowed, .. } = &self.servers[at];
        let Some(&(side, row)) = binlog.get(*flowed) else { return };
        let table = self.servers[self.kind.home(side.other(), row)].table(side.other());
        if table.place == Place::Standby {
            table.rows.insert(row);
            let is_doubled = table.has_trigger;
            self.require(!is_doubled, "a trigger has fired twice");
            self.servers[at].flowed += 1;
        }
    }

    fn hear(&mut self, gate: usize) {
        let (own, record) = (&mut self.gates[gate], self.record);
        own.heard = record;
        own.barrier.handle_record(record.stage, record.holds);
    }

    /// Runs the first statement of a transaction, and returns the server that has its row.
    fn begin(&mut self, gate: usize, row: u64) -> Option<usize> {
        let own = &mut self.gates[gate];
        let at = self.kind.home(own.heard.live, row);
        let server = &self.servers[at];
        // A probe, which reads the journal, comes before a new connection.
        own.is_connected[at] |= self.kind != Kind::Rekey || server.journal <= own.heard.switches;
        let is_served = own.is_connected[at] && server.live().is_some() && !server.is_locked;
        if own.heard == self.record && !self.is_stormy {
            self.require(is_served, "a client has had an error");
        }
        if !is_served {
            self.note("stale gate refused");
        }
        is_served.then_some(at)
    }

    fn commit(&mut self, row: u64, at: usize) {
        let Some(side) = self.servers[at].live() else { return };
        let table = self.servers[at].table(side);
        table.rows.insert(row);
        let has_trigger = table.has_trigger;
        self.require(has_trigger, "a trigger has not fired");
        self.servers[at].binlog.push((side, row));
        self.acknowledged.insert(row);
    }

    fn run_gate(&mut self, gate: usize) {
        if !self.gates[gate].is_cut_off && self.random.random() {
            self.hear(gate);
            let own = &mut self.gates[gate];
            own.barrier.handle_refresh(own.heard.holds);
            if own.heard.stage != Stage::Running && own.barrier.is_drained() {
                own.drained = Some(own.heard.holds);
            }
            if own.barrier.phase == Phase::Open {
                let [one, other] = self.servers.each_ref().map(|own| (own.live(), own.is_altered));
                self.require(
                    self.kind == Kind::Move || one == other,
                    "shards differ in a gate's view",
                );
            }
        }
        if let Some((row, server)) = self.gates[gate].transaction {
            if self.random.random_bool(0.5) {
                server.into_iter().for_each(|at| self.commit(row, at));
                self.gates[gate].transaction = None;
                self.gates[gate].barrier.leave();
            }
        } else if self.gates[gate].barrier.enter(false, false) {
            self.next_row += 1;
            self.gates[gate].transaction = Some((self.next_row, self.begin(gate, self.next_row)));
        }
    }

    pub fn tick(&mut self) {
        for at in 0..2 {
            let [freezes, is_cut] = [0.004; 2].map(|odds| self.strikes(odds));
            let is_mended = !self.is_stormy || self.random.random_bool(0.02);
            let gate = &mut self.gates[at];
            gate.is_frozen = (gate.is_frozen && !is_mended) || freezes;
            gate.is_cut_off = (gate.is_cut_off && !is_mended) || is_cut;
            if !gate.is_frozen {
                self.run_gate(at);
            }
            (0..self.random.random_range(0..4)).for_each(|_| self.flow(at));
        }
    }

    /// Checks that a side has each acknowledged row where it belongs, and no other.
    pub fn audit(&mut self, side: Side) {
        for at in 0..2 {
            let own = self.acknowledged.iter().filter(|row| self.kind.home(side, **row) == at);
            let is_right =
                own.eq(self.servers[at].tables.get(&side).iter().flat_map(|table| &table.rows));
            self.require(is_right, "a row is lost or misplaced");
        }
    }
}

impl Server {
    fn table(&mut self, side: Side) -> &mut Table {
        self.tables.get_mut(&side).unwrap()
    }

    /// The side whose table has the name that clients use.
    fn live(&self) -> Option<Side> {
        self.tables.iter().find(|(_, table)| table.place == Place::Live).map(|(side, _)| *side)
    }
}
