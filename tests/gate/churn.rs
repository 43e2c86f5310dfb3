//! Seeded inserts, updates, deletes and transactions that run beside a test.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::client::Client;
use crate::support::consumer::{Consumer, Replay};
use crate::support::demo::{Demo, wait_for};

pub const COLUMNS: [&str; 3] = ["id", "v", "u"];
/// What a write that is under way may be told when its primary is lost.
const LOST_PRIMARY: [&str; 6] = [
    "the statement was not sent",
    "outcome unknown",
    "did not commit whole",
    "nothing was committed",
    "the transaction is rolled back",
    "the transaction was rolled back",
];

/// Makes table `c` with so many rows, and table `barrier`.
pub fn create(app: &mut Client, rows: u32) {
    app.ok(
        "create table c (id bigint primary key, v int, u int, pad varchar(300), unique (id, u))",
    );
    app.ok("create table barrier (id bigint primary key, v int)");
    app.ok("insert into barrier (id, v) values (1,0),(2,0),(3,0),(4,0),(5,0),(6,0),(7,0),(8,0)");
    let values: Vec<String> =
        (1..=rows).map(|id| format!("({id}, 0, null, repeat('x', 300))")).collect();
    values
        .chunks(2000)
        .for_each(|chunk| drop(app.ok(&format!("insert into c values {}", chunk.join(",")))));
}

pub struct Churn {
    done: Arc<AtomicBool>,
    writes: Arc<AtomicU64>,
    thread: Option<JoinHandle<Vec<String>>>,
}

impl Churn {
    pub fn start(mut app: Client, rows: u32) -> Self {
        let (done, writes) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU64::new(0)));
        let (stop, count) = (done.clone(), writes.clone());
        let thread = std::thread::spawn(move || {
            let (mut random, mut errors) = (StdRng::seed_from_u64(7), Vec::new());
            while !stop.load(Ordering::Relaxed) {
                let length = if random.random_bool(0.3) { 3 } else { 1 };
                let mut statements: Vec<String> =
                    (0..length).map(|_| statement(&mut random, rows)).collect();
                if length > 1 {
                    statements = [vec!["begin".into()], statements, vec!["commit".into()]].concat();
                }
                match statements
                    .iter()
                    .map(|sql| app.query(sql))
                    .find(|reply| reply.error.is_some())
                {
                    Some(failure) => errors.push(app.ok("rollback") + &failure.message),
                    None => drop(count.fetch_add(1, Ordering::Relaxed)),
                }
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            errors
        });
        Self { done, writes, thread: Some(thread) }
    }

    #[track_caller]
    pub fn wait_for_progress(&self) {
        let before = self.writes.load(Ordering::Relaxed);
        wait_for("more writes", || {
            (self.writes.load(Ordering::Relaxed) > before + 20).then_some(())
        });
    }

    /// Returns the errors that it got.
    pub fn stop(mut self) -> Vec<String> {
        self.done.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }

    /// Stops, and checks that it got no errors but those that the loss of a primary causes.
    #[track_caller]
    pub fn stop_after_failovers(self) {
        let mut errors = self.stop();
        errors.retain(|error| !LOST_PRIMARY.iter().any(|words| error.contains(words)));
        assert_eq!(errors, [""; 0]);
    }
}

impl Drop for Churn {
    fn drop(&mut self) {
        self.done.store(true, Ordering::Relaxed);
    }
}

fn statement(random: &mut StdRng, rows: u32) -> String {
    let [id, other] = [(); 2].map(|()| random.random_range(1..rows + 50));
    match random.random_range(0..4) {
        0 => format!("insert into c (id, v) values ({id}, 1) on duplicate key update v = v + 1"),
        1 => format!("delete from c where id = {id}"),
        2 => format!("update c set u = {other} where id = {id}"),
        _ => format!("update c set v = v + 1 where id in ({id}, {other})"),
    }
}

/// Reads the stream up to a write that is made now on every shard.
#[track_caller]
pub fn catch_up(demo: &Demo, consumer: &mut Consumer, replay: &mut Replay) {
    let mut app = demo.app();
    app.ok("update barrier set v = v + 1");
    let rows = app.ok("select id, v from barrier");
    replay.until(consumer, |replay, line| {
        line["table"] == "barrier" && replay.text("barrier", &["id", "v"]) == rows
    });
}
