//! What an atomic commit and a consistent snapshot cost, on four shards under `semi_sync`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::scope;
use std::time::Instant;

use crate::pauses::wait_until_healthy;
use crate::support::client::Client;
use crate::support::demo::Demo;
use crate::support::process::StopOnDrop;
use crate::{Spread, in_turns, print_comparison};

const TRANSACTIONS: usize = 200;
const SHARDS: [&str; 4] = ["-40", "40-80", "80-c0", "c0-"];
const MODES: [&str; 2] = ["twopc", "multi"];
const SUM: &str = "select sum(balance) from account";

fn micros(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1e6
}

fn median(times: usize, measure: impl FnMut() -> f64) -> f64 {
    Spread::new(std::iter::repeat_with(measure).take(times).collect()).median
}

fn write(app: &mut Client, ids: &[String]) {
    app.ok("begin");
    for id in ids {
        app.ok(&format!("update account set balance = balance + 1 where id = {id}"));
    }
}

fn transaction(app: &mut Client, ids: &[String]) -> f64 {
    micros(|| {
        write(app, ids);
        app.ok("commit");
    })
}

pub fn run(rounds: usize) {
    let demo = Demo::start(&["--shards=4", "--replicas=1", "--empty"]);
    let mut app = demo.app();
    app.ok("create table account (id bigint primary key, balance bigint not null)");
    let rows = Vec::from_iter((0..100).map(|id| format!("({id}, 0)")));
    app.ok(&format!("insert into account values {}", rows.join(",")));
    let ids = SHARDS.map(|shard| demo.primary_of(shard).1.ok("select min(id) from account"));
    wait_until_healthy(&demo);

    println!("## Atomic commit\n\n| µs | Atomic | `multi` | Ratio |\n|---|--:|--:|--:|");
    for (shards, name) in [(1, "one shard"), (2, "two shards"), (4, "four shards")] {
        let mut compare = |figure: &str, measure: &dyn Fn(&mut Client) -> f64| {
            let results = in_turns(rounds, MODES.len(), |at| {
                app.ok(&format!("set transaction_mode = '{}'", MODES[at]));
                median(TRANSACTIONS, || measure(&mut app))
            });
            print_comparison(&format!("{figure} {name}"), &results, 0);
        };
        compare("`COMMIT` of a row on", &|app| {
            write(app, &ids[..shards]);
            micros(|| drop(app.ok("commit")))
        });
        compare("The whole transaction on", &|app| transaction(app, &ids[..shards]));
    }

    println!("\n| µs | `consistent_reads` | Without | Ratio |\n|---|--:|--:|--:|");
    let mut readers = ["on", "off"].map(|value| {
        let mut reader = demo.app();
        reader.ok(&format!("set consistent_reads = {value}"));
        reader
    });
    let reads =
        in_turns(rounds, 2, |at| median(TRANSACTIONS, || micros(|| drop(readers[at].ok(SUM)))));
    print_comparison("A sum of 100 rows on four shards", &reads, 0);
    app.ok("set transaction_mode = 'twopc'");
    let writes = in_turns(rounds, 2, |at| {
        let (reader, is_done) = (&mut readers[at], &AtomicBool::new(false));
        scope(|scope| {
            scope.spawn(move || {
                while !is_done.load(Ordering::Relaxed) {
                    reader.ok(SUM);
                }
            });
            let _stop = StopOnDrop(is_done);
            median(TRANSACTIONS, || transaction(&mut app, &ids[..2]))
        })
    });
    print_comparison("A transaction on two shards, while a client repeats that sum", &writes, 0);
    println!();
}
