//! Clients that write numbered entries without a pause, and remember the answer to each.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::client::{APP, Client};
use crate::demo::wait_for;

/// The gate chooses the key, so an entry that is applied twice makes two rows.
pub const TABLE: &str = "create table ledger \
    (id bigint auto_increment primary key, writer int not null, entry bigint not null)";

#[derive(Default)]
struct Answers {
    acknowledged: BTreeSet<u64>,
    errors: Vec<(u64, String)>,
}

/// It stops when it is dropped.
pub struct Writer {
    id: usize,
    answers: Arc<Mutex<Answers>>,
    done: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    pub fn start(id: usize, port: u16) -> Self {
        let mut app = Client::connect(port, APP).unwrap();
        let mut writer = Self { id, answers: Arc::default(), done: Arc::default(), thread: None };
        let (answers, done) = (writer.answers.clone(), writer.done.clone());
        writer.thread = Some(std::thread::spawn(move || {
            for entry in (0..).take_while(|_| !done.load(Ordering::Relaxed)) {
                let reply =
                    app.query(format!("insert into ledger (writer, entry) values ({id}, {entry})"));
                match reply.error {
                    None => drop(answers.lock().acknowledged.insert(entry)),
                    Some(_) => answers.lock().errors.push((entry, reply.message)),
                }
            }
        }));
        writer
    }

    /// Waits for so many writes in a row to succeed that some have gone to each shard.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let count = || {
            let answers = self.answers.lock();
            let next = (answers.acknowledged.len() + answers.errors.len()) as u64;
            (next, answers.errors.last().map_or(0, |(entry, _)| entry + 1))
        };
        let (start, _) = count();
        wait_for("writes to succeed", || {
            let (next, after_last_error) = count();
            (next >= start.max(after_last_error) + 100).then_some(())
        });
    }

    pub fn stop(&mut self) {
        self.done.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }

    /// Each of the `faults` may have cost it the answer to one write, and nothing else.
    #[track_caller]
    pub fn audit(&self, reader: &mut Client, faults: usize) {
        let rows = reader.ok(&format!("select entry from ledger where writer = {}", self.id));
        let mut stored = BTreeSet::<u64>::new();
        for entry in rows.split_whitespace() {
            assert!(stored.insert(entry.parse().unwrap()), "entry {entry} was applied twice");
        }
        let Answers { acknowledged, errors } = &*self.answers.lock();
        let lost: Vec<_> = acknowledged.difference(&stored).collect();
        assert!(lost.is_empty(), "acknowledged and lost: {lost:?}");
        assert!(
            errors.len() <= faults
                && errors.iter().all(|(_, error)| error.contains("outcome unknown")),
            "{:?}",
            &errors[..errors.len().min(10)]
        );
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.done.store(true, Ordering::Relaxed);
    }
}
