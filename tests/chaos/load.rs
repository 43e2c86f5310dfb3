//! Clients that write through a gate whatever happens to it, and remember what they were told.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::client::{APP, Client};
use crate::demo::wait_for;

const OWNERS: u64 = 16;
const PURSES: u64 = 4;
const OPENING_BALANCE: u64 = 1000;

#[derive(Default)]
struct Book {
    done: AtomicBool,
    next: AtomicU64,
    acknowledged: Mutex<BTreeSet<u64>>,
    /// Those whose error did not say that the outcome is unknown.
    refused: Mutex<BTreeSet<u64>>,
}

pub struct Load {
    book: Arc<Book>,
    clients: Vec<JoinHandle<()>>,
}

/// `entry` is not unique, so that a write which is applied twice shows.
pub fn create(app: &mut Client) {
    app.ok("create table ledger (owner bigint, id bigint auto_increment, entry bigint not null, primary key (owner, id), key (id))");
    app.ok("create table purse (owner bigint, id bigint, balance bigint not null, primary key (owner, id))");
    let purses =
        (0..OWNERS * PURSES).map(|id| format!("({}, {id}, {OPENING_BALANCE})", id / PURSES));
    app.ok(&format!("insert into purse values {}", purses.collect::<Vec<_>>().join(",")));
}

fn statements(random: &mut StdRng, entry: u64) -> Vec<String> {
    let owner = random.random_range(0..OWNERS);
    let record = format!("insert into ledger (owner, entry) values ({owner}, {entry})");
    if random.random() {
        return vec![record];
    }
    let (amount, first) =
        (random.random_range(-50..50), owner * PURSES + random.random_range(0..PURSES - 1));
    let change = |id, amount: i32| {
        format!("update purse set balance = balance + {amount} where owner = {owner} and id = {id}")
    };
    vec!["begin".into(), change(first, -amount), change(first + 1, amount), record, "commit".into()]
}

/// `None` if the connection is lost, at which the test client panics.
fn survive<T>(call: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).ok()
}

fn write(book: &Book, port: u16, mut random: StdRng) {
    let mut client = None;
    while !book.done.load(Ordering::Relaxed) {
        sleep(Duration::from_millis(40));
        let Some(mut app) =
            client.take().or_else(|| survive(|| Client::connect(port, APP).unwrap()))
        else {
            continue;
        };
        let entry = book.next.fetch_add(1, Ordering::Relaxed);
        let mut replies =
            statements(&mut random, entry).into_iter().map(|sql| survive(|| app.query(&sql)));
        match replies.find(|reply| reply.as_ref().is_none_or(|reply| reply.error.is_some())) {
            None => {
                book.acknowledged.lock().unwrap().insert(entry);
                client = Some(app);
            }
            Some(Some(failure)) if !failure.message.contains("outcome unknown") => {
                book.refused.lock().unwrap().insert(entry);
            }
            Some(_) => {}
        }
    }
}

impl Load {
    pub fn start(ports: [u16; 2], seed: u64) -> Self {
        let (book, report) = (Arc::<Book>::default(), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            if std::thread::current().name() != Some("load") {
                report(panic);
            }
        }));
        let start = |number: usize| {
            let (book, random) = (book.clone(), StdRng::seed_from_u64(seed * 4 + number as u64));
            std::thread::Builder::new()
                .name("load".into())
                .spawn(move || write(&book, ports[number % 2], random))
                .unwrap()
        };
        Self { clients: (0..4).map(start).collect(), book }
    }

    pub fn wait_for_progress(&self) {
        let count = || self.book.acknowledged.lock().unwrap().len();
        let before = count();
        wait_for("writes to be acknowledged", || (count() > before + 20).then_some(()));
    }

    /// Stops the clients and checks every write. Returns how many were acknowledged, and tried.
    pub fn audit(mut self, app: &mut Client) -> (usize, u64) {
        self.book.done.store(true, Ordering::Relaxed);
        self.clients.drain(..).for_each(|client| client.join().unwrap());
        let rows = app.ok("select entry from ledger");
        let (stored, acknowledged): (BTreeSet<u64>, _) = (
            rows.split(' ').map(|entry| entry.parse().unwrap()).collect(),
            self.book.acknowledged.lock().unwrap(),
        );
        assert_eq!(stored.len(), rows.split(' ').count(), "a write was applied twice");
        assert_eq!(&*acknowledged - &stored, [].into(), "acknowledged writes are lost");
        assert_eq!(
            &*self.book.refused.lock().unwrap() & &stored,
            [].into(),
            "refused writes were applied"
        );
        assert_eq!(
            app.ok("select count(distinct id) from ledger"),
            stored.len().to_string(),
            "an id was given twice"
        );
        let totals = app.ok("select sum(balance) from purse group by owner");
        assert_eq!(
            totals,
            vec![(PURSES * OPENING_BALANCE).to_string(); OWNERS as usize].join(" "),
            "transfers do not balance"
        );
        (acknowledged.len(), self.book.next.load(Ordering::Relaxed))
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.book.done.store(true, Ordering::Relaxed);
    }
}
