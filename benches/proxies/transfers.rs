//! Transactions over two shards, from as many clients as a pool has connections and from many more.
//! A client holds a connection of one pool while it waits for one of the other.

use std::thread::{ScopedJoinHandle, scope, sleep};
use std::time::{Duration, Instant};

use rand::seq::IndexedRandom;

use crate::cluster;
use crate::support::client::Client;
use crate::support::demo::Demo;
use crate::{Spread, in_turns, spread};

const POOL_SIZE: usize = 8;
const CLIENTS: [usize; 2] = [POOL_SIZE, 64];
/// So many that two transfers seldom want the same row.
const ACCOUNTS: usize = 50_000;
const POOL_IS_FULL: u16 = 1040;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Tally {
    /// Those that were committed before the round's end.
    transfers: usize,
    pool_errors: usize,
    other_errors: Vec<String>,
}

struct Round {
    tallies: Vec<Tally>,
    /// The most that the gate had open to one tablet.
    peak_connections: usize,
}

pub fn run(rounds: usize, seconds: usize) {
    let mut demo = Demo::shards(2);
    demo.configure(&format!("pool_size = {POOL_SIZE}"), "");
    let mut roots = Vec::new();
    for tablet in cluster::tablets(&demo) {
        demo.wait_for_tablet(&tablet.alias, |entry| entry["healthy"] == true);
        roots.push(demo.root(&tablet.alias));
    }
    fill(&mut demo.app());
    let ids = [0, 1].map(|shard| {
        Vec::from_iter(roots[shard].ok("select id from account").split(' ').map(String::from))
    });
    let length = Duration::from_secs(seconds as u64);
    let results = in_turns(rounds, CLIENTS.len(), |at| {
        let clients = (0..CLIENTS[at]).map(|_| demo.app()).collect();
        round(clients, &ids, &mut roots, length)
    });
    print(&results, length);
}

fn fill(app: &mut Client) {
    app.ok("create table account (id bigint primary key, balance bigint not null)");
    for rows in Vec::from_iter((0..ACCOUNTS).map(|id| format!("({id}, 0)"))).chunks(1000) {
        app.ok(&format!("insert into account values {}", rows.join(",")));
    }
}

/// A transfer that is under way at the end is finished, or fails at the gate's `pool_timeout`.
fn round(
    clients: Vec<Client>,
    ids: &[Vec<String>; 2],
    roots: &mut [Client],
    length: Duration,
) -> Round {
    let end = Instant::now() + length;
    scope(|scope| {
        let start = |client| scope.spawn(move || transfer_until(end, client, ids));
        let threads = Vec::from_iter(clients.into_iter().map(start));
        let mut peak_connections = 0;
        while !threads.iter().all(ScopedJoinHandle::is_finished) {
            peak_connections = roots.iter_mut().map(connections).fold(peak_connections, usize::max);
            sleep(SAMPLE_INTERVAL);
        }
        let tallies = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        Round { tallies, peak_connections }
    })
}

fn connections(root: &mut Client) -> usize {
    let sql = "select count(*) from performance_schema.processlist where user = 'sg_commerce_rw'";
    root.ok(sql).parse().unwrap()
}

fn transfer_until(end: Instant, mut client: Client, ids: &[Vec<String>; 2]) -> Tally {
    let mut tally = Tally::default();
    let change = |shard: usize, amount: i32| {
        let id = ids[shard].choose(&mut rand::rng()).unwrap();
        format!("update account set balance = balance + {amount} where id = {id}")
    };
    while Instant::now() < end {
        let from = rand::random_range(0..2);
        let statements = ["begin".into(), change(from, -1), change(1 - from, 1), "commit".into()];
        let mut replies = statements.iter().map(|sql| client.query(sql));
        let Some(failure) = replies.find(|reply| reply.error.is_some()) else {
            tally.transfers += usize::from(Instant::now() < end);
            continue;
        };
        match failure.error {
            Some(POOL_IS_FULL) => tally.pool_errors += 1,
            _ => tally.other_errors.push(failure.message),
        }
        client.ok("rollback");
    }
    tally
}

impl Round {
    fn total(&self, count: impl Fn(&Tally) -> usize) -> usize {
        self.tallies.iter().map(count).sum()
    }
}

/// `results` has the rounds of each number of `CLIENTS`.
fn print(results: &[Vec<Round>], length: Duration) {
    let rates = |rounds: &[Round]| -> Vec<f64> {
        let transfers = rounds.iter().map(|round| round.total(|tally| tally.transfers));
        transfers.map(|count| count as f64 / length.as_secs_f64()).collect()
    };
    let sum = |rounds: &[Round], count: fn(&Tally) -> usize| {
        rounds.iter().map(|round| round.total(count)).sum::<usize>().to_string()
    };
    let row = |figure: &str, value: &dyn Fn(&[Round]) -> String| {
        println!("| {figure} | {} | {} |", value(&results[0]), value(&results[1]));
    };
    let [few, many] = CLIENTS;
    println!("## Transfers between two shards, with pools of {POOL_SIZE}\n");
    println!("| Figure | {few} clients | {many} clients |\n|---|--:|--:|");
    row("Transfers a second", &|rounds| spread(rates(rounds), 0));
    let medians = [0, 1].map(|at| Spread::new(rates(&results[at])).median);
    println!("| Ratio of the medians; the aim is 0.8 or more | | {:.2} |", medians[1] / medians[0]);
    row("Pool errors (1040); the aim is none", &|rounds| sum(rounds, |tally| tally.pool_errors));
    row("Other errors", &|rounds| sum(rounds, |tally| tally.other_errors.len()));
    row("Most connections to one tablet", &|rounds| {
        rounds.iter().map(|round| round.peak_connections).max().unwrap().to_string()
    });
    let mut tallies = results.iter().flatten().flat_map(|round| &round.tallies);
    if let Some(error) = tallies.find_map(|tally| tally.other_errors.first()) {
        println!("\nOne of the other errors: {error}");
    }
    println!();
}
