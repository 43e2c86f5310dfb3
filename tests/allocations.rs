//! A point select of a known shape allocates nothing, from the client's packet to its reply. The gate
//! runs in this process, and serves the client on the thread whose allocations are counted.
#![allow(clippy::unwrap_used)]

mod support;

use std::net::TcpListener;

use shardgate::internals::{Config, attend, start};
use tokio::runtime::Builder;

use crate::support::client::{APP, Client, integers};
use crate::support::demo::Demo;

const FEW: u64 = 300;
const MANY: u64 = 2300;

fn text(app: &mut Client, count: u64) {
    for id in (1..=6).cycle().take(count as usize) {
        assert_eq!(app.ok(&format!("select id from t where id = {id}")), id.to_string());
    }
}

fn prepared(app: &mut Client, count: u64) {
    let statement = app.prepare("select id from t where id = ?").unwrap();
    for id in (1..=6).cycle().take(count as usize) {
        assert_eq!(app.execute(statement, 0, &integers(&[id], true))[0].rows.len(), 1);
    }
}

fn scatter(app: &mut Client, count: u64) {
    (0..count / 10).for_each(|_| assert_eq!(app.ok("select id from t"), "1 2 3 4 5 6"));
}

#[test]
fn more_point_selects_make_no_more_allocations() {
    let mut demo = Demo::with_table();
    demo.kill_gate();
    let settings = Config::read(&demo.config()).unwrap().settings().unwrap();
    let background = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let running = background.block_on(start(settings)).unwrap();
    let here = Builder::new_current_thread().enable_all().build().unwrap();
    let door = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = door.local_addr().unwrap().port();

    let session = |work: fn(&mut Client, u64), count| {
        let client =
            std::thread::spawn(move || work(&mut Client::connect(port, APP).unwrap(), count));
        let (socket, peer) = door.accept().unwrap();
        socket.set_nonblocking(true).unwrap();
        let counted = allocation_counter::measure(|| {
            here.block_on(attend(running.gate.clone(), socket, peer, None))
        });
        client.join().unwrap();
        counted.count_total
    };
    let growth = |work| {
        session(work, MANY);
        session(work, MANY).saturating_sub(session(work, FEW))
    };
    // A session's buffers grow a few times, whenever its first statement is sampled for the status page.
    for (name, work) in [("text", text as fn(&mut Client, u64)), ("prepared", prepared)] {
        let more = growth(work);
        assert!(more < 10, "{name}: {more} allocations for {} more queries", MANY - FEW);
    }
    assert!(growth(scatter) > 100, "allocations are not being counted");
}
