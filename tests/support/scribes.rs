//! Clients that insert, change, move and delete their own rows, and know what each of those must be.
//! Any error, and any read that differs from what they have written, fails the test.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::client::Client;
use super::demo::wait_for;

pub const TABLE: &str = "create table note (id bigint auto_increment primary key, owner int not null, \
    n int not null, tag varchar(30) not null unique, key (owner))";

/// What one has written: its rows by their ids, and every id that it has been given.
#[derive(Default)]
struct Written {
    rows: BTreeMap<u64, String>,
    ids: Vec<u64>,
}

#[derive(Default)]
struct Shared {
    is_closed: AtomicBool,
    rounds: AtomicU64,
}

pub struct Scribes {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<Written>>,
}

fn write(shared: &Shared, mut app: Client) -> Written {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (mut random, mut own) =
        (StdRng::seed_from_u64(NEXT.fetch_add(1, Ordering::Relaxed)), Written::default());
    // Gaps that one's locks cover would make another's insert a deadlock's victim.
    app.ok("set session transaction isolation level read committed");
    while !shared.is_closed.load(Ordering::Relaxed) {
        let in_transaction = random.random_bool(0.3);
        if in_transaction {
            app.ok("begin");
        }
        for _ in 0..=usize::from(in_transaction) {
            let (n, owner) = (NEXT.fetch_add(1, Ordering::Relaxed), random.random_range(0..50));
            let known = own.rows.keys().nth(random.random_range(0..=own.rows.len())).copied();
            let id = match (known, random.random_range(0..5)) {
                (Some(id), 0) => {
                    app.ok(&format!("delete from note where id = {id}"));
                    own.rows.remove(&id);
                    continue;
                }
                (Some(id), 1 | 2) => {
                    app.ok(&format!(
                        "update note set owner = {owner}, n = {n}, tag = 't{n}' where id = {id}"
                    ));
                    id
                }
                _ => {
                    let reply = app.query(format!(
                        "insert into note (owner, n, tag) values ({owner}, {n}, 't{n}')"
                    ));
                    assert_eq!(reply.error, None, "{}", reply.message);
                    own.ids.push(reply.insert_id);
                    reply.insert_id
                }
            };
            own.rows.insert(id, format!("{id},{owner},{n},t{n}"));
            assert_eq!(
                app.ok(&format!(
                    "select id, owner, n, tag from note where owner = {owner} and id = {id}"
                )),
                own.rows[&id]
            );
        }
        if in_transaction {
            app.ok("commit");
        }
        shared.rounds.fetch_add(1, Ordering::Relaxed);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    own
}

impl Scribes {
    /// The table must be empty.
    pub fn start(apps: impl IntoIterator<Item = Client>) -> Self {
        let shared = Arc::<Shared>::default();
        let spawn = |app| {
            let shared = shared.clone();
            std::thread::spawn(move || write(&shared, app))
        };
        let own = Self { threads: apps.into_iter().map(spawn).collect(), shared };
        own.wait_for_progress();
        own
    }

    #[track_caller]
    pub fn wait_for_progress(&self) {
        let goal = self.shared.rounds.load(Ordering::Relaxed) + 10;
        wait_for("writes", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "a client has failed");
            (self.shared.rounds.load(Ordering::Relaxed) > goal).then_some(())
        });
    }

    /// Stops them, and checks that the table has exactly their rows, and that no id was given twice.
    #[track_caller]
    pub fn audit(mut self, reader: &mut Client) {
        self.wait_for_progress();
        self.shared.is_closed.store(true, Ordering::Relaxed);
        let (mut rows, mut ids) = (BTreeMap::new(), BTreeSet::new());
        for own in self.threads.drain(..).map(|thread| thread.join().unwrap()) {
            assert!(own.ids.iter().all(|id| ids.insert(*id)), "an id was given twice");
            rows.extend(own.rows);
        }
        let expected = Vec::from_iter(BTreeSet::from_iter(rows.into_values())).join(" ");
        assert_eq!(reader.ok("select id, owner, n, tag from note"), expected);
    }
}

impl Drop for Scribes {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::Relaxed);
    }
}
