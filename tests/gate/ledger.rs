//! Writers that run beside a test's faults, and the check of what became of their writes.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use crate::client::{APP, Client};
use crate::demo::wait_for;

/// `entry` is not unique, so that a write which is applied twice shows.
pub const TABLE: &str =
    "create table ledger (id bigint auto_increment primary key, entry bigint not null)";

#[derive(Default)]
struct Book {
    done: AtomicBool,
    next: AtomicU64,
    acknowledged: Mutex<BTreeSet<u64>>,
    /// Those whose error did not say that the outcome is unknown.
    refused: Mutex<BTreeSet<u64>>,
    errors: Mutex<Vec<String>>,
}

pub struct Ledger {
    book: Arc<Book>,
    writers: Vec<JoinHandle<()>>,
}

fn write(book: &Book, mut app: Client, in_transaction: bool) {
    while !book.done.load(Ordering::Relaxed) {
        let first = book.next.fetch_add(2, Ordering::Relaxed);
        let entries = first..first + 1 + u64::from(in_transaction);
        let inserts =
            entries.clone().map(|entry| format!("insert into ledger (entry) values ({entry})"));
        let frame = |verb: &str| in_transaction.then(|| verb.to_owned());
        let statements = frame("begin").into_iter().chain(inserts).chain(frame("commit"));
        match statements.map(|sql| app.query(sql)).find(|reply| reply.error.is_some()) {
            None => book.acknowledged.lock().unwrap().extend(entries),
            Some(failure) => {
                app.ok("rollback");
                if !(failure.message.contains("outcome unknown")
                    || failure.message.contains("did not commit whole"))
                {
                    book.refused.lock().unwrap().extend(entries);
                }
                book.errors.lock().unwrap().push(failure.message);
            }
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

impl Ledger {
    /// Two writers for each port: one with autocommit, and one with short transactions.
    pub fn start(ports: &[u16]) -> Self {
        static FIRST_ENTRY: AtomicU64 = AtomicU64::new(0);
        let next = FIRST_ENTRY.fetch_add(1 << 32, Ordering::Relaxed).into();
        let (book, mut writers) = (Arc::new(Book { next, ..Book::default() }), Vec::new());
        for (port, in_transaction) in ports.iter().flat_map(|port| [(*port, false), (*port, true)])
        {
            let (book, app) = (book.clone(), Client::connect(port, APP).unwrap());
            writers.push(std::thread::spawn(move || write(&book, app, in_transaction)));
        }
        let ledger = Self { book, writers };
        ledger.wait_for_progress();
        ledger
    }

    #[track_caller]
    pub fn wait_for_progress(&self) {
        let count = || self.book.acknowledged.lock().unwrap().len();
        let before = count();
        wait_for("writes to be acknowledged", || (count() > before + 20).then_some(()));
    }

    /// Stops the writers, checks every write, and returns the errors that they got.
    #[track_caller]
    pub fn audit(mut self, reader: &mut Client) -> Vec<String> {
        self.wait_for_progress();
        self.book.done.store(true, Ordering::Relaxed);
        self.writers.drain(..).for_each(|writer| writer.join().unwrap());
        let rows = reader.ok("select entry from ledger");
        let stored: BTreeSet<u64> = rows.split(' ').map(|entry| entry.parse().unwrap()).collect();
        assert_eq!(stored.len(), rows.split(' ').count(), "a write was applied twice");
        let lost = &*self.book.acknowledged.lock().unwrap() - &stored;
        assert!(lost.is_empty(), "acknowledged writes are lost: {lost:?}");
        let errors = self.book.errors.lock().unwrap().clone();
        assert!(
            self.book.refused.lock().unwrap().is_disjoint(&stored),
            "a refused write was applied: {errors:?}"
        );
        errors
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.book.done.store(true, Ordering::Relaxed);
    }
}
