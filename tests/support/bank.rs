//! Clients that move money between accounts on different shards, beside a test's readers and faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::client::{APP, Client};
use super::demo::wait_for;

const ACCOUNTS: u64 = 40;
pub const SUM: &str = "select sum(balance) from account";
pub const TOTAL: &str = "4000";

pub fn create(app: &mut Client) {
    app.ok("create table account (id bigint primary key, balance bigint not null)");
    let rows = Vec::from_iter((0..ACCOUNTS).map(|id| format!("({id}, 100)")));
    app.ok(&format!("insert into account values {}", rows.join(",")));
}

/// The statements of one transfer. All take their locks in one order, so that no deadlock spans
/// two gates, where none would find it.
pub fn transfer(random: &mut StdRng) -> [String; 2] {
    let first = random.random_range(0..ACCOUNTS - 1);
    let second = random.random_range(first + 1..ACCOUNTS);
    let amount: i32 = random.random_range(1..50);
    [(first, -amount), (second, amount)].map(|(id, amount)| {
        format!("update account set balance = balance + {amount} where id = {id}")
    })
}

pub struct Bank {
    is_closed: Arc<AtomicBool>,
    committed: Arc<AtomicUsize>,
    clients: Vec<JoinHandle<()>>,
}

impl Bank {
    /// One client for each port. Any error fails the test.
    pub fn open(ports: &[u16]) -> Self {
        let mut bank =
            Self { is_closed: Arc::default(), committed: Arc::default(), clients: Vec::new() };
        for (port, seed) in ports.iter().zip(0..) {
            let (is_closed, committed) = (bank.is_closed.clone(), bank.committed.clone());
            let mut app = Client::connect(*port, APP).unwrap();
            bank.clients.push(std::thread::spawn(move || {
                let mut random = StdRng::seed_from_u64(seed);
                while !is_closed.load(Ordering::Relaxed) {
                    let [debit, credit] = transfer(&mut random);
                    for sql in ["begin", &debit, &credit, "commit"] {
                        app.ok(sql);
                    }
                    committed.fetch_add(1, Ordering::Relaxed);
                }
            }));
        }
        bank.wait_for_progress();
        bank
    }

    pub fn wait_for_progress(&self) {
        let goal = self.committed.load(Ordering::Relaxed) + 20;
        wait_for("transfers", || {
            assert!(!self.clients.iter().any(JoinHandle::is_finished), "a transfer has failed");
            (self.committed.load(Ordering::Relaxed) >= goal).then_some(())
        });
    }

    pub fn close(mut self) {
        self.wait_for_progress();
        self.is_closed.store(true, Ordering::Relaxed);
        self.clients.drain(..).for_each(|client| client.join().unwrap());
    }
}

impl Drop for Bank {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }
}
