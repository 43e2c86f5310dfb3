//! Tablets whose disks fill up. Linux only; see `support/disk.rs` for the right that it takes.
#![allow(clippy::unwrap_used)]

mod support;

use support::demo::{Demo, PATIENT, wait_for};
use support::disk::Disk;
use support::harness::{FIRST, LEFT, SECOND};
use support::ledger::{self, Ledger};

fn cluster(replicas: u8, small: &str) -> (Disk, Demo) {
    let mut demo = Demo::start(&["--shards=1", "--empty", &format!("--replicas={replicas}")]);
    demo.app().ok(ledger::TABLE);
    demo.kill_gate();
    let disk = Disk::give(&demo, small);
    demo.configure("", PATIENT);
    demo.wait_until_whole();
    (disk, demo)
}

/// Frees a tablet's disk. MySQL aborts when a commit that waits for space is ended, so it is started too.
fn repair(demo: &Demo, disk: &Disk, alias: &str) {
    disk.free();
    wait_for("the tablet", || {
        demo.revive(alias);
        demo.status()["tablets"]
            .as_array()?
            .iter()
            .any(|tablet| tablet["alias"] == alias && tablet["healthy"] == true)
            .then_some(())
    });
}

#[test]
fn a_primary_whose_commits_wait_for_space_is_replaced() {
    let cluster = cluster(2, LEFT);
    let (disk, demo) = &cluster;
    let ledger = Ledger::start(&[demo.port]);
    disk.fill();
    demo.wait_for_successor(LEFT);
    demo.wait_for_reason(LEFT, "replaced as the primary since its disk is full, and commits wait");
    ledger.wait_for_progress();
    repair(demo, disk, LEFT);
    demo.wait_until_whole();
    ledger.audit(&mut demo.app());
}

#[test]
fn a_primary_whose_tables_cannot_grow_is_replaced() {
    let cluster = cluster(2, LEFT);
    let (disk, demo) = &cluster;
    let mut app = demo.app();
    app.ok("create table file (id int primary key auto_increment, body longblob)");
    demo.sh("recovery pause commerce/0");
    disk.fill();
    let mut write = || app.query("insert into file (body) values (repeat('x', 1 << 20))");
    wait_for("the verdict", || {
        assert_eq!(write().error, Some(1114));
        support::harness::problem(&demo.status(), "no_primary")
            .filter(|text| text.starts_with("disk_full"))
    });
    assert_eq!(demo.app().ok("select count(*) from file"), "0", "reads go on");
    demo.sh("recovery resume commerce/0");
    wait_for("a write", || write().error.is_none().then_some(()));
    assert_ne!(demo.primary(), LEFT);
    repair(demo, disk, LEFT);
    demo.wait_until_whole();
}

#[test]
fn a_replica_with_a_full_disk_is_unhealthy_and_the_status_says_why_nothing_fails_over() {
    let cluster = cluster(2, FIRST);
    let (disk, demo) = &cluster;
    let ledger = Ledger::start(&[demo.port]);
    disk.fill();
    assert_eq!(demo.wait_for_reason(FIRST, "disk is full")["healthy"], false);
    demo.wait_for_problem("at_risk", "zone1-0000000101 cannot store");
    demo.tablet("kill", LEFT);
    demo.wait_for_problem("no_primary", "not replaced: no tablet can take over");
    // MySQL looks for space again once a minute.
    disk.free();
    demo.wait_for_successor(LEFT);
    ledger.audit(&mut demo.app());
}

#[test]
fn a_shard_fails_over_beside_a_replica_with_a_full_disk_if_another_can_acknowledge() {
    let cluster = cluster(3, FIRST);
    let (disk, demo) = &cluster;
    let ledger = Ledger::start(&[demo.port]);
    disk.fill();
    demo.wait_for_reason(FIRST, "disk is full");
    demo.tablet("kill", LEFT);
    assert!([SECOND, "zone1-0000000103"].contains(&demo.wait_for_successor(LEFT).as_str()));
    ledger.wait_for_progress();
    demo.tablet("start", LEFT);
    repair(demo, disk, FIRST);
    demo.wait_until_whole();
    ledger.audit(&mut demo.app());
}
