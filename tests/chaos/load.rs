//! Clients that write through a gate whatever happens to it, and remember what they were told.

use std::sync::Arc;
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::habit::{HABITS, Habit};
use crate::keys::{self, Told};
use crate::rounds::{self, Fate, Rounds, Write};
use crate::support::book::Book;
use crate::support::client::{APP, Client, Reply};

const OWNERS: u64 = 16;
const PURSES: u64 = 4;
const OPENING_BALANCE: u64 = 1000;
const SUM: &str = "select sum(balance) from purse";
/// One of each habit on each gate.
const CLIENTS: usize = 2 * HABITS.len();

pub struct Load {
    pub rounds: Arc<Rounds>,
    book: Arc<Book>,
    clients: Vec<JoinHandle<()>>,
    readers: Vec<JoinHandle<Vec<String>>>,
    racers: Vec<JoinHandle<Told>>,
}

/// `entry` is not unique, so that a write which is applied twice shows.
pub fn create(app: &mut Client) {
    app.ok("create table ledger (owner bigint, id bigint auto_increment, entry bigint not null, primary key (owner, id), key (id))");
    app.ok("create table purse (owner bigint, id bigint, balance bigint not null, primary key (owner, id))");
    let purses =
        (0..OWNERS * PURSES).map(|id| format!("({}, {id}, {OPENING_BALANCE})", id / PURSES));
    app.ok(&format!("insert into purse values {}", purses.collect::<Vec<_>>().join(",")));
    rounds::create(app);
    keys::create(app);
}

/// One transaction's statements.
struct Work {
    statements: Vec<String>,
    /// The entry that they make in the ledger.
    entry: Option<u64>,
    reference: Option<Write>,
}

/// Locks are taken in one order, so that no deadlock spans two gates, where none would find it.
fn choose_work(random: &mut StdRng, rounds: &Rounds, entry: u64) -> Work {
    let owner = random.random_range(0..OWNERS);
    let record = format!("insert into ledger (owner, entry) values ({owner}, {entry})");
    match random.random_range(0..3) {
        0 => Work { statements: vec![record], entry: Some(entry), reference: None },
        1 => {
            let [debit, credit] = transfer(random);
            Work { statements: vec![debit, credit, record], entry: Some(entry), reference: None }
        }
        _ => {
            let write = rounds.next_write(random.random_bool(0.5).then_some(entry));
            let entry = random.random_bool(0.5).then_some(entry);
            let statements = [write.sql()].into_iter().chain(entry.map(|_| record)).collect();
            Work { statements, entry, reference: Some(write) }
        }
    }
}

/// Between any two purses, and so often between two shards.
fn transfer(random: &mut StdRng) -> [String; 2] {
    let amount: i32 = random.random_range(-50..50);
    let first = random.random_range(0..OWNERS * PURSES - 1);
    let second = random.random_range(first + 1..OWNERS * PURSES);
    [(first, -amount), (second, amount)].map(|(id, amount)| {
        let owner = id / PURSES;
        format!("update purse set balance = balance + {amount} where owner = {owner} and id = {id}")
    })
}

/// `None` if the connection is lost, at which the test client panics.
pub fn survive<T>(call: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).ok()
}

pub fn connect(port: u16, habit: Habit) -> Option<Client> {
    let mut app = survive(|| Client::connect(port, APP).unwrap())?;
    first_error(&mut app, &[habit.setup()]).is_none().then_some(app)
}

/// Sends the statements until one fails.
pub fn first_error(app: &mut Client, statements: &[String]) -> Option<Reply> {
    statements.iter().find_map(|sql| match survive(|| app.query(sql)) {
        Some(reply) => reply.error.map(|_| reply),
        None => Some(Reply {
            message: "the connection to the gate is lost".into(),
            sqlstate: "SG002".into(),
            ..Reply::default()
        }),
    })
}

fn fate(error: Option<&Reply>) -> Fate {
    match error {
        None => Fate::Acknowledged,
        Some(error) if error.is_in_doubt() => Fate::InDoubt,
        Some(_) => Fate::Refused,
    }
}

fn write(book: &Book, rounds: &Rounds, port: u16, habit: Habit, mut random: StdRng) {
    let mut client = None;
    while let Some(entry) = book.next_entry() {
        sleep(Duration::from_millis(40));
        let Some(mut app) = client.take().or_else(|| connect(port, habit)) else { continue };
        let work = choose_work(&mut random, rounds, entry);
        let error = first_error(&mut app, &habit.frame(work.statements, &mut random));
        let fate = fate(error.as_ref());
        book.record(work.entry.as_slice(), error);
        if let Some(write) = &work.reference {
            rounds.record(write, fate);
        }
        // After an error, a client either rolls back and goes on, or hangs up.
        let goes_on = fate == Fate::Acknowledged
            || (random.random() && first_error(&mut app, &["rollback".into()]).is_none());
        client = goes_on.then_some(app);
    }
}

/// Sums the purses in one snapshot after another, and returns every sum that it has got.
fn read(book: &Book, port: u16) -> Vec<String> {
    let mut sums = Vec::new();
    let mut client = None;
    while let Some(turn) = book.next_entry() {
        sleep(Duration::from_millis(200));
        let Some(mut app) = client.take().or_else(|| connect(port, HABITS[0])) else { continue };
        let start = ["start transaction with consistent snapshot", "set consistent_reads = on"];
        if first_error(&mut app, &[start[turn as usize % 2].into()]).is_none()
            && let Some(reply) = survive(|| app.query(SUM)).filter(|reply| reply.error.is_none())
        {
            sums.push(reply.text());
            client = first_error(&mut app, &["commit".into()]).is_none().then_some(app);
        }
    }
    sums
}

fn spawn<T: Send + 'static>(client: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    std::thread::Builder::new().name("load".into()).spawn(client).unwrap()
}

impl Load {
    pub fn start(ports: [u16; 2], seed: u64) -> Self {
        let book = Arc::<Book>::default();
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if std::thread::current().name() != Some("load") {
                report(panic);
            }
        }));
        let rounds = Arc::new(Rounds::start());
        let random = |number: usize| StdRng::seed_from_u64(seed * 100 + number as u64);
        let start = |number: usize| {
            let (book, rounds, random) = (book.clone(), rounds.clone(), random(number));
            spawn(move || write(&book, &rounds, ports[number % 2], HABITS[number / 2], random))
        };
        let start_racer = |number: usize| {
            let (book, random) = (book.clone(), random(CLIENTS + number));
            spawn(move || keys::race(&book, ports[number % 2], HABITS[number / 2], random))
        };
        let start_reader = |port| {
            let book = book.clone();
            spawn(move || read(&book, port))
        };
        let readers = ports.map(start_reader).into();
        let racers = (0..CLIENTS).map(start_racer).collect();
        Self { clients: (0..CLIENTS).map(start).collect(), readers, racers, book, rounds }
    }

    /// Waits for the clients that race under keys, which [`Self::audit`] stops.
    pub fn join_racers(&mut self) -> Vec<Told> {
        self.racers.drain(..).map(|racer| racer.join().unwrap()).collect()
    }

    pub fn wait_for_progress(&self) {
        self.book.wait_for_progress(20);
    }

    /// Stops the clients and checks the ledger and the purses. Returns how many writes were
    /// acknowledged and failed, and how many snapshots were read.
    pub fn audit(&mut self, app: &mut Client) -> (usize, usize, usize) {
        self.book.close();
        self.clients.drain(..).for_each(|client| client.join().unwrap());
        let errors = self.book.audit(app);
        assert_eq!(
            app.ok("select count(distinct id) from ledger"),
            app.ok("select count(*) from ledger"),
            "an id was given twice"
        );
        let total = (OWNERS * PURSES * OPENING_BALANCE).to_string();
        assert_eq!(app.ok(SUM), total, "transfers do not balance");
        let sums = Vec::from_iter(self.readers.drain(..).flat_map(|reader| reader.join().unwrap()));
        let wrong = Vec::from_iter(sums.iter().filter(|sum| **sum != total));
        assert!(
            wrong.is_empty() && sums.len() > 100,
            "of {} snapshots, these were wrong: {wrong:?}",
            sums.len()
        );
        (self.book.acknowledged(), errors.len(), sums.len())
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.book.close();
    }
}
