//! The transaction machine against model servers, with no MySQL and no I/O.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::ending::{Action, Answer, Ending, Manner, Outcome};
use super::machine::*;
use super::obstacle::Obstacle;
use crate::sql::control::transaction::Characteristic;
use crate::sql::options::TransactionMode;
use crate::xa::{ShardTag, TransactionId};

type Machine = TxnMachine<usize>;

const BEGIN: Step = Step::Begin { read_only: None, snapshot: false };
const JOINING: Joining = Joining {
    locks_tables: false,
    may_span: true,
    reads_committed: false,
    branch: None,
    snapshot: false,
};
const IN_TURN: Writing = Writing {
    mode: TransactionMode::Multi,
    is_keyless: false,
    locks_tables: false,
    is_indivisible: false,
};
const STILL_OPEN: Reply =
    Reply { in_transaction: true, failed: false, aborted: false, may_have_written: true };

/// A transaction that has written on these participants and then read on those.
fn open(writers: &[usize], readers: &[usize]) -> Machine {
    let mut machine = Machine::default();
    machine.begin(None, false).unwrap();
    for &id in readers.iter().chain(writers) {
        assert_eq!(machine.join(id, JOINING), Ok(vec![BEGIN]));
    }
    for &id in writers {
        assert_eq!(machine.before_write(id, IN_TURN), Ok(vec![]));
    }
    machine
}

/// Gives the answers in turn, and `Done` after them.
fn finish(mut ending: Ending<usize>, answers: &[Answer]) -> (Vec<(Action, usize)>, Outcome<usize>) {
    let mut actions = Vec::new();
    while let Some(action) = ending.poll_action() {
        ending.handle_answer(answers.get(actions.len()).copied().unwrap_or(Answer::Done));
        actions.push(action);
    }
    (actions, ending.outcome())
}

#[test]
fn a_commit_stops_at_the_first_writer_that_fails() {
    use Action::{Commit, RollBack};
    use Answer::{Done, NotDone, Unknown};
    let split = |committed: &[usize], failed, rolled_back: &[usize]| Outcome::Split {
        committed: committed.into(),
        failed,
        rolled_back: rolled_back.into(),
    };
    type Row = (&'static [usize], &'static [Answer], &'static [Action], Outcome<usize>);
    let table: [Row; 8] = [
        (&[1, 2], &[], &[Commit, Commit, Commit], Outcome::Whole),
        (&[1, 2], &[Done, Done, Unknown], &[Commit, Commit, Commit], Outcome::Whole),
        (&[1], &[NotDone], &[Commit, RollBack], Outcome::Failed),
        (&[1], &[Unknown], &[Commit, RollBack], Outcome::Unknown),
        (&[1, 2], &[NotDone], &[Commit, RollBack, RollBack], Outcome::Failed),
        (&[1, 2], &[Unknown], &[Commit, RollBack, RollBack], split(&[], 1, &[2])),
        (&[1, 2], &[Done, Unknown], &[Commit, Commit, RollBack], split(&[1], 2, &[])),
        (&[1, 2, 3], &[Done, NotDone], &[Commit, Commit, RollBack, RollBack], split(&[1], 2, &[3])),
    ];
    for (writers, answers, expected, outcome) in table {
        // The reader has joined first, and still ends last.
        let order = writers.iter().copied().chain([0]);
        let expected = (expected.iter().copied().zip(order).collect(), outcome);
        assert_eq!(finish(open(writers, &[0]).commit().unwrap(), answers), expected);
    }
}

/// Each letter is a participant: `w` writes, `r` reads and `k` writes a keyless table. `t` has
/// temporary tables and `u` is on an unfit shard; both write.
fn manner(mode: TransactionMode, script: &str) -> String {
    let kinds = script.as_bytes();
    let mut machine = Machine::default();
    machine.begin(None, false).unwrap();
    for (id, kind) in kinds.iter().enumerate() {
        let mut joining = JOINING;
        if machine.wants_branch(mode, false) {
            while let Some(candidate) = machine.poll_candidate() {
                let transaction = TransactionId::new(0, ShardTag(0), 0, 0);
                match kinds[candidate] {
                    b'u' => machine.pass_over(candidate, Obstacle::UnfitShard),
                    _ => assert_eq!(machine.set_decider(candidate, transaction, true), None),
                }
            }
            joining.branch = Some(match kind {
                b't' => Err(Obstacle::TemporaryTables),
                b'u' => Err(Obstacle::UnfitShard),
                _ => Ok(id as u32),
            });
        }
        machine.join(id, joining).unwrap();
        if *kind != b'r'
            && let Err(refusal) =
                machine.before_write(id, Writing { mode, is_keyless: *kind == b'k', ..IN_TURN })
        {
            return format!("{refusal:?} at {id}");
        }
    }
    match machine.commit().unwrap().manner {
        Manner::Atomic(_, protocol) => {
            format!("{} decides {:?}", protocol.decider, protocol.branches)
        }
        manner => format!("{manner:?}"),
    }
}

#[test]
fn several_writers_commit_atomically_unless_a_branch_cannot_be_prepared() {
    use TransactionMode::{Auto, Multi, TwoPc};
    for (mode, script, expected) in [
        (Auto, "w", "InTurn"),
        (Auto, "rwr", "InTurn"),
        (Auto, "wrw", "0 decides [2]"),
        (Auto, "rww", "0 decides [1, 2]"),
        (Auto, "kw", "0 decides [1]"),
        (Auto, "tw", "0 decides [1]"),
        (Auto, "wk", "Hindered(KeylessTable)"),
        (Auto, "wt", "Hindered(TemporaryTables)"),
        (Auto, "uww", "Hindered(UnfitShard)"),
        (Multi, "ww", "InTurn"),
        (TwoPc, "rk", "InTurn"),
        (TwoPc, "rkw", "NotAtomic(KeylessTable) at 2"),
        (TwoPc, "wwu", "NotAtomic(UnfitShard) at 2"),
    ] {
        assert_eq!(manner(mode, script), expected, "{mode:?} {script}");
    }
}

#[test]
fn what_a_reply_outside_the_transaction_means_for_the_others() {
    let reply = |failed, aborted| Reply { failed, aborted, ..Reply::default() };
    let locked = Joining { locks_tables: true, ..JOINING };
    for (what, joining, reply, expected) in [
        ("a deadlock", JOINING, reply(true, true), Some(Action::RollBack)),
        ("a timeout that rolls back", JOINING, reply(true, false), Some(Action::RollBack)),
        ("a deadlock that was caught", JOINING, reply(false, true), Some(Action::RollBack)),
        ("an implicit commit", JOINING, reply(false, false), Some(Action::Commit)),
        ("an error before MySQL began", locked, reply(true, false), None),
        ("a deadlock with no BEGIN before it", locked, reply(true, true), Some(Action::RollBack)),
    ] {
        let mut machine = Machine::default();
        machine.set_autocommit(false).unwrap();
        assert_eq!(machine.join(1, JOINING), Ok(vec![]), "the first shard begins by itself");
        assert!(machine.handle_reply(1, STILL_OPEN).is_none());
        machine.join(2, joining).unwrap();
        let action = machine.handle_reply(2, reply).and_then(|ending| ending.poll_action());
        assert_eq!(action, expected.map(|action| (action, 1)), "{what}");
        assert_eq!(machine.is_open(), expected.is_none(), "{what}");
    }
}

#[test]
fn a_late_participant_gets_all_that_came_before_it() {
    let mut machine = Machine::default();
    let level = b"set transaction isolation level read committed".to_vec();
    machine
        .set_next(Characteristic { sql: level.clone(), locks_gaps: Some(false), read_only: None })
        .unwrap();
    machine.begin(Some(true), false).unwrap();
    for (verb, name) in
        [(SavepointVerb::Set, "a"), (SavepointVerb::Set, "b"), (SavepointVerb::RollBackTo, "a")]
    {
        machine.savepoint(verb, name).unwrap();
    }
    let expected = vec![
        Step::Characteristic(level),
        Step::Begin { read_only: Some(true), snapshot: false },
        Step::Savepoint(SavepointVerb::Set, Savepoint::Client("a".into())),
    ];
    assert_eq!(machine.join(1, JOINING), Ok(expected));
    assert!(machine.is_read_only() && machine.has_low_isolation());
    assert_eq!(machine.join(2, Joining::default()), Err(Refusal::SpansShards));
    assert_eq!(machine.savepoint(SavepointVerb::Release, "b"), Err(Refusal::NoSuchSavepoint));
}

#[test]
fn a_lost_transaction_refuses_everything_until_the_client_ends_it() {
    let mut machine = open(&[1, 2], &[]);
    assert_eq!(machine.handle_broken(9), None);
    assert_eq!(machine.handle_broken(1), Some(vec![2]));
    machine.end_statement(false);
    assert!(machine.is_open());
    assert_eq!(machine.join(3, JOINING), Err(Refusal::Lost));
    assert_eq!(machine.savepoint(SavepointVerb::Set, "a"), Err(Refusal::Lost));
    assert_eq!(machine.commit().err(), Some(Refusal::Lost));
    assert!(machine.is_idle());
}

/// One connection to a MySQL that stores numbers.
#[derive(Debug, Default)]
struct Server {
    stored: BTreeSet<u32>,
    /// The writes of its open transaction.
    open: Option<Vec<u32>>,
    savepoints: Vec<(Savepoint, usize)>,
}

impl Server {
    fn run(&mut self, step: &Step) {
        match step {
            Step::Characteristic(_) => {}
            Step::Begin { .. } | Step::StartBranch { .. } => {
                assert!(self.open.is_none(), "BEGIN would commit");
                self.open = Some(Vec::new());
            }
            Step::Savepoint(verb, name) => {
                let place = self.savepoints.iter().position(|(own, _)| own == name);
                if *verb == SavepointVerb::Set {
                    self.savepoints.retain(|(own, _)| own != name);
                    self.savepoints.push((name.clone(), self.open.as_ref().map_or(0, Vec::len)));
                    return;
                }
                let place = place.expect("the savepoint is missing here");
                if let (SavepointVerb::RollBackTo, Some(open)) = (verb, &mut self.open) {
                    open.truncate(self.savepoints[place].1);
                }
                self.savepoints.truncate(place + usize::from(*verb == SavepointVerb::RollBackTo));
            }
        }
    }

    fn end(&mut self, commits: bool) {
        self.stored.extend(self.open.take().into_iter().flatten().filter(|_| commits));
        self.savepoints.clear();
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    None,
    Error,
    Deadlock,
    Disconnect,
}

#[derive(Debug, Clone)]
enum Event {
    /// A write on some servers. The fault strikes its last part.
    Write(Vec<usize>, Fault),
    Begin,
    Commit,
    RollBack,
    Autocommit(bool),
    Savepoint(SavepointVerb, &'static str),
}

/// A driver over model servers, and what one MySQL would have done with the same events.
#[derive(Default)]
struct Model {
    machine: Machine,
    servers: [Server; 3],
    last_entry: u32,
    promised: BTreeSet<u32>,
    pending: Vec<u32>,
    savepoints: Vec<(&'static str, usize)>,
    is_lost: bool,
}

impl Model {
    fn run_ending(&mut self, mut ending: Ending<usize>) {
        while let Some((action, id)) = ending.poll_action() {
            self.servers[id].end(action == Action::Commit);
            ending.handle_answer(Answer::Done);
        }
    }

    fn end(&mut self, commits: bool) {
        let ending =
            if commits { self.machine.commit().ok() } else { Some(self.machine.roll_back()) };
        assert_eq!(ending.is_none(), commits && self.is_lost);
        ending.into_iter().for_each(|ending| self.run_ending(ending));
        self.forget(commits && !self.is_lost);
    }

    fn forget(&mut self, commits: bool) {
        self.promised.extend(self.pending.drain(..).filter(|_| commits));
        self.savepoints.clear();
        self.is_lost = false;
    }

    /// False if the part has failed.
    fn write_part(&mut self, id: usize, fault: Fault) -> bool {
        let mut steps = Vec::new();
        if self.machine.must_join(id) {
            steps = self.machine.join(id, JOINING).unwrap();
        }
        steps.extend(self.machine.before_write(id, IN_TURN).unwrap());
        let server = &mut self.servers[id];
        steps.iter().for_each(|step| server.run(step));
        match (fault, &mut server.open) {
            (Fault::None, Some(open)) => open.push(self.last_entry),
            (Fault::None, None) if self.machine.autocommit() => {
                server.stored.insert(self.last_entry);
            }
            (Fault::None, open) => *open = Some(vec![self.last_entry]),
            (Fault::Error, _) => {}
            (Fault::Deadlock | Fault::Disconnect, _) => server.end(false),
        }
        if fault == Fault::Disconnect {
            for other in self.machine.handle_broken(id).into_iter().flatten() {
                self.servers[other].end(false);
            }
            return false;
        }
        let reply = Reply {
            in_transaction: server.open.is_some(),
            failed: fault != Fault::None,
            aborted: fault == Fault::Deadlock,
            may_have_written: true,
        };
        if let Some(ending) = self.machine.handle_reply(id, reply) {
            self.run_ending(ending);
        }
        fault == Fault::None
    }

    fn write(&mut self, ids: &[usize], fault: Fault) {
        assert_eq!(self.machine.check_alive().is_err(), self.is_lost);
        if self.is_lost {
            return;
        }
        let autocommits = self.machine.autocommits();
        let scope = (ids.len() > 1).then(|| self.machine.open_scope(false).unwrap());
        let first = self.last_entry + 1;
        let succeeded = ids.iter().enumerate().all(|(number, &id)| {
            self.last_entry += 1;
            self.write_part(id, if number + 1 == ids.len() { fault } else { Fault::None })
        });
        match scope.map(|scope| self.machine.close_scope(scope, succeeded).unwrap()) {
            Some(ScopeEnd::End(ending)) => self.run_ending(ending),
            Some(ScopeEnd::Undo((step, ids))) => {
                ids.into_iter().for_each(|id| self.servers[id].run(&step))
            }
            _ => {}
        }
        self.pending.extend((first..=self.last_entry).filter(|_| succeeded));
        match fault {
            _ if autocommits => self.forget(true),
            Fault::Deadlock => self.forget(false),
            Fault::Disconnect => self.is_lost = true,
            _ => {}
        }
    }

    fn savepoint(&mut self, verb: SavepointVerb, name: &'static str) {
        let place = self.savepoints.iter().position(|(own, _)| *own == name);
        let autocommits = self.machine.autocommits();
        let outcome = self.machine.savepoint(verb, name);
        assert_eq!(
            outcome.is_err(),
            self.is_lost || (verb != SavepointVerb::Set && place.is_none())
        );
        let Ok((step, ids)) = outcome else { return };
        ids.into_iter().for_each(|id| self.servers[id].run(&step));
        match (verb, place) {
            (SavepointVerb::Set, _) if autocommits => {}
            (SavepointVerb::RollBackTo, Some(place)) => {
                self.pending.truncate(self.savepoints[place].1);
                self.savepoints.truncate(place + 1);
            }
            (SavepointVerb::Release, Some(place)) => self.savepoints.truncate(place),
            _ => {
                self.savepoints.retain(|(own, _)| *own != name);
                self.savepoints.push((name, self.pending.len()));
            }
        }
    }

    fn apply(&mut self, event: &Event) {
        match *event {
            Event::Write(ref ids, fault) => self.write(ids, fault),
            Event::Begin => {
                self.end(true);
                self.machine.begin(None, false).unwrap();
            }
            Event::Commit => self.end(true),
            Event::RollBack => self.end(false),
            Event::Autocommit(on) => {
                if on && !self.machine.autocommit() {
                    self.end(true);
                }
                self.machine.set_autocommit(on).unwrap();
            }
            Event::Savepoint(verb, name) => self.savepoint(verb, name),
        }
        self.machine.end_statement(false);
    }
}

fn event() -> impl Strategy<Value = Event> {
    use proptest::sample::{select, subsequence};
    let fault = prop_oneof![
        6 => Just(Fault::None),
        3 => select(&[Fault::Error, Fault::Deadlock, Fault::Disconnect][..]),
    ];
    let verb = select(&[SavepointVerb::Set, SavepointVerb::RollBackTo, SavepointVerb::Release][..]);
    prop_oneof![
        8 => (subsequence(vec![0, 1, 2], 1..=3), fault).prop_map(|(ids, fault)| Event::Write(ids, fault)),
        2 => Just(Event::Begin),
        2 => Just(Event::Commit),
        1 => Just(Event::RollBack),
        2 => any::<bool>().prop_map(Event::Autocommit),
        5 => (verb, select(&["a", "b"][..])).prop_map(|(verb, name)| Event::Savepoint(verb, name)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, ..crate::proptests::seeded() })]

    #[test]
    fn the_shards_together_store_what_one_mysql_would(events in proptest::collection::vec(event(), 1..30)) {
        let mut model = Model::default();
        for event in &events {
            model.apply(event);
            let stored = model.servers.iter().flat_map(|server| server.stored.iter().copied());
            prop_assert_eq!(&stored.collect::<BTreeSet<_>>(), &model.promised);
            prop_assert!(model.machine.is_open() || model.pending.is_empty());
            for (id, server) in model.servers.iter().enumerate() {
                prop_assert_eq!(server.open.is_some(), model.machine.contains(id), "server {}", id);
            }
        }
    }
}
