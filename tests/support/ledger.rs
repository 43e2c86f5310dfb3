//! Writers that run beside a test's faults.

use std::sync::Arc;
use std::thread::JoinHandle;

use super::book::Book;
use super::client::{APP, Client};

pub const TABLE: &str = super::book::TABLE;

pub struct Ledger {
    book: Arc<Book>,
    writers: Vec<JoinHandle<()>>,
}

fn write(book: &Book, mut app: Client, in_transaction: bool) {
    while let Some(first) = book.next_entry() {
        let second = in_transaction.then(|| book.next_entry()).flatten();
        let entries: Vec<u64> = [first].into_iter().chain(second).collect();
        let inserts =
            entries.iter().map(|entry| format!("insert into ledger (entry) values ({entry})"));
        let frame = |verb: &str| in_transaction.then(|| verb.to_owned());
        let statements = frame("begin").into_iter().chain(inserts).chain(frame("commit"));
        let failure = statements.map(|sql| app.query(sql)).find(|reply| reply.error.is_some());
        if failure.is_some() {
            app.ok("rollback");
        }
        book.record(&entries, failure);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

impl Ledger {
    /// Two writers for each port: one with autocommit, and one with short transactions.
    pub fn start(ports: &[u16]) -> Self {
        let (book, mut writers) = (Arc::<Book>::default(), Vec::new());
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
        self.book.wait_for_progress(20);
    }

    /// Stops the writers, checks every write, and returns the errors that they got.
    #[track_caller]
    pub fn audit(mut self, reader: &mut Client) -> Vec<String> {
        self.wait_for_progress();
        self.book.close();
        self.writers.drain(..).for_each(|writer| writer.join().unwrap());
        self.book.audit(reader)
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.book.close();
    }
}
