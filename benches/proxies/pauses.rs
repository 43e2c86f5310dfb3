//! The longest pause that a writer sees when a primary changes or a cutover moves it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use crate::spread;
use crate::support::client::{APP, Client};
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{FIRST, SECOND};

pub const TABLE: &str = "create table beat (id bigint auto_increment primary key)";
const SETTLE: Duration = Duration::from_secs(1);

/// The moments at which something happened.
#[derive(Default, Clone)]
pub struct Beats(Arc<Mutex<Vec<Instant>>>);

impl Beats {
    pub fn beat(&self) {
        self.0.lock().unwrap().push(Instant::now());
    }

    pub fn first_after(&self, moment: Instant) -> Instant {
        wait_for("a beat", || self.0.lock().unwrap().iter().copied().find(|beat| *beat > moment))
    }

    /// The longest time without one, in milliseconds, from before `event` until they come again.
    pub fn longest_gap(&self, event: impl FnOnce()) -> f64 {
        sleep(SETTLE);
        let first = self.first_after(Instant::now());
        event();
        self.first_after(Instant::now() + SETTLE);
        let beats = self.0.lock().unwrap();
        let gaps = beats.windows(2).filter(|pair| pair[0] >= first).map(|pair| pair[1] - pair[0]);
        gaps.max().unwrap().as_secs_f64() * 1e3
    }
}

/// One connection that inserts a row every 2 ms.
pub struct Writer {
    pub acknowledged: Beats,
    done: Arc<AtomicBool>,
    thread: JoinHandle<usize>,
}

impl Writer {
    pub fn start(demo: &Demo) -> Self {
        let (acknowledged, done) = (Beats::default(), Arc::<AtomicBool>::default());
        let (beats, stop, mut app) = (acknowledged.clone(), done.clone(), demo.app());
        let thread = std::thread::spawn(move || {
            let mut errors = 0;
            while !stop.load(Ordering::Relaxed) {
                let reply = app.query("insert into beat values (null)");
                match reply.error {
                    None => beats.beat(),
                    Some(_) => {
                        eprintln!("the writer got: {}", reply.message);
                        errors += 1;
                    }
                }
                sleep(Duration::from_millis(2));
            }
            errors
        });
        Self { acknowledged, done, thread }
    }

    /// Returns the number of errors.
    pub fn stop(self) -> usize {
        self.done.store(true, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}

pub fn wait_until_healthy(demo: &Demo) {
    let is_well = |tablet: &serde_json::Value| {
        tablet["reason"].is_null() && tablet["lag_seconds"].as_f64().is_some_and(|lag| lag < 0.5)
    };
    wait_for("healthy tablets", || {
        demo.status()["tablets"].as_array()?.iter().all(is_well).then_some(())
    });
}

pub fn run() {
    let demo = Demo::start(&["--shards=1", "--empty"]);
    demo.app().ok(TABLE);
    demo.app().ok("create table backlog (id int primary key, body mediumtext)");
    let primary = || demo.status()["shards"][0]["primary"].as_str().unwrap().to_owned();
    println!("## Pauses\n\n| Event | Times | Longest pause, ms | Errors |\n|---|--:|--:|--:|");
    let measure = |event: &str, times: usize, round: &dyn Fn(&Beats) -> f64| {
        let writer = Writer::start(&demo);
        let pauses = (0..times).map(|_| {
            wait_until_healthy(&demo);
            round(&writer.acknowledged)
        });
        println!("| {event} | {times} | {} | {} |", spread(pauses.collect(), 0), writer.stop());
    };
    measure("None", 5, &|beats| beats.longest_gap(|| ()));
    measure("Planned reparent", 10, &|beats| {
        beats.longest_gap(|| drop(demo.sh("reparent planned commerce/0")))
    });
    let crash = |beats: &Beats| {
        let old = primary();
        let pause = beats.longest_gap(|| demo.tablet("kill", &old));
        demo.tablet("start", &old);
        demo.wait_for_tablet(&old, |tablet| tablet["healthy"] == true);
        pause
    };
    measure("`kill -9` of the primary", 5, &crash);
    measure("The same, with one replica delayed by an hour", 5, &|beats| {
        let late = if primary() == FIRST { SECOND } else { FIRST };
        demo.delay(late, 3600);
        // It has 100 MB that it has not applied.
        for _ in 0..100 {
            demo.app().ok("replace into backlog values (1, repeat(uuid(), 14000))");
        }
        sleep(SETTLE * 3);
        let pause = crash(beats);
        demo.delay(late, 0);
        pause
    });
    demo.sh("recovery pause commerce/0");
    measure("Restart, from when MySQL takes connections", 5, &|beats| {
        let (alias, socket) = (primary(), demo.socket(&primary()));
        demo.tablet("stop", &alias);
        std::thread::scope(|scope| {
            scope.spawn(|| demo.tablet("start", &alias));
            while std::os::unix::net::UnixStream::connect(&socket).is_err() {
                sleep(Duration::from_millis(2));
            }
            Client::root(&socket, APP);
            let up = Instant::now();
            (beats.first_after(up) - up).as_secs_f64() * 1e3
        })
    });
    demo.app().ok("truncate beat");
    demo.add_shards("-80,80-");
    demo.sh("reshard create commerce w --source-shards 0 --target-shards -80,80- --wait");
    measure("Cutover between one shard and two", 10, &|beats| {
        let is_switched = demo.status()["workflows"][0]["running"] != "w";
        let command = format!(
            "reshard {}-traffic commerce w",
            if is_switched { "reverse" } else { "switch" }
        );
        beats.longest_gap(|| drop(demo.sh(&command)))
    });
    println!();
}
