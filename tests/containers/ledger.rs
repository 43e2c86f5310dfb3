//! A client that writes without a pause.

use std::sync::Arc;
use std::thread::JoinHandle;

use crate::support::book::Book;
pub use crate::support::book::TABLE;
use crate::support::client::{APP, Client};

/// It stops when it is dropped.
pub struct Writer {
    book: Arc<Book>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    pub fn start(port: u16) -> Self {
        let (mut app, book) = (Client::connect(port, APP).unwrap(), Arc::<Book>::default());
        let own = book.clone();
        let thread = std::thread::spawn(move || {
            while let Some(entry) = own.next_entry() {
                let reply = app.query(format!("insert into ledger (entry) values ({entry})"));
                own.record(&[entry], reply.error.and(Some(reply)));
            }
        });
        Self { book, thread: Some(thread) }
    }

    /// Waits for so many writes in a row to succeed that some have gone to each shard.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        self.book.wait_for_progress(100);
    }

    pub fn stop(&mut self) {
        self.book.close();
        self.thread.take().unwrap().join().unwrap();
    }

    /// Each of the `faults` may have cost it the answer to one write, and nothing else.
    #[track_caller]
    pub fn audit(&self, reader: &mut Client, faults: usize) {
        let errors = self.book.audit(reader);
        assert!(
            errors.len() <= faults && errors.iter().all(|error| error.contains("outcome unknown")),
            "{:?}",
            &errors[..errors.len().min(10)]
        );
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.book.close();
    }
}
