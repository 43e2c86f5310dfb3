//! Shards that become whole again with no operator. `CRASHES` sets how often the primary is killed.

use rustix::process::Signal;

use crate::support::client::Client;
use crate::support::consumer::Consumer;
use crate::support::demo::{Demo, PATIENT, signal, wait_for};
use crate::support::harness::{FIRST, LEFT, SECOND};
use crate::support::ledger::{self, Ledger};
use crate::support::process::setting;

fn cluster(options: &[&str], settings: &str) -> Demo {
    let mut demo = Demo::start(&[&["--shards=1", "--empty"], options].concat());
    demo.configure("", &format!("{PATIENT}\n{settings}"));
    demo.app().ok(ledger::TABLE);
    demo.wait_until_whole();
    demo
}

fn wait_for_acknowledging(demo: &Demo, alias: &str, expected: &str) {
    let mut root = demo.root(alias);
    wait_for("its role", || {
        root.ok("show status like 'Rpl_semi_sync_replica_status'").ends_with(expected).then_some(())
    });
}

/// Has the primary log a write that no replica receives, and returns the client that waits for it.
fn strand_write(demo: &Demo, entry: i32) -> Client {
    let primary = demo.primary();
    let replicas =
        Vec::from_iter([LEFT, FIRST, SECOND].into_iter().filter(|alias| *alias != primary));
    demo.sh("recovery pause commerce/0");
    for alias in &replicas {
        demo.root(alias).ok("stop replica io_thread");
    }
    let mut app = demo.app();
    app.send(0x03, format!("insert into ledger (entry) values ({entry})").as_bytes());
    let mut root = demo.root(&primary);
    wait_for("the commit", || {
        root.ok("show status like 'Rpl_semi_sync_source_wait_sessions'")
            .ends_with(",1")
            .then_some(())
    });
    app
}

/// Loses the primary with one such write, and returns it once it has been replaced.
fn lose_primary(demo: &Demo, entry: i32, fault: Signal) -> String {
    let old = demo.primary();
    let mut app = strand_write(demo, entry);
    signal(demo.mysqld_pid(&old), fault);
    demo.sh("recovery resume commerce/0");
    demo.wait_for_successor(&old);
    assert!(app.reply().is_in_doubt());
    old
}

#[test]
fn a_primary_that_crashes_again_and_again_is_replaced_each_time() {
    let demo = cluster(&[], "");
    let ledger = Ledger::start(&[demo.port]);
    let crashes = setting("CRASHES", 5);
    for round in 0..crashes {
        let old = demo.primary();
        if round % 2 == 0 {
            // As on a slow disk, it dies with writes in its binlog that it has not sent.
            let mut root = demo.root(&old);
            root.ok("set global binlog_group_commit_sync_delay = 1000000");
            wait_for("a commit", || {
                (!root.ok("select @@global.gtid_owned").is_empty()).then_some(())
            });
        }
        demo.tablet("kill", &old);
        demo.wait_for_successor(&old);
        ledger.wait_for_progress();
        demo.tablet("start", &old);
        demo.wait_until_whole();
    }
    let errors = ledger.audit(&mut demo.app());
    assert!(demo.counter("auto_rebuilds_total") > 0, "no crash has left a write behind");
    assert!(errors.len() <= 2 * crashes, "only what was in flight may fail: {errors:?}");
    eprintln!(
        "{crashes} crashes, {} rebuilds, {} errors",
        demo.counter("auto_rebuilds_total"),
        errors.len()
    );
}

#[test]
fn what_only_a_former_primary_had_is_saved_and_it_is_rebuilt() {
    let demo = cluster(&[], "");
    let saved =
        "select tablet, op, db, tbl, row_after ->> '$.entry' from _shardgate.unacknowledged";
    let killed = lose_primary(&demo, -1, Signal::KILL);
    demo.wait_for_problem("at_risk", "no_successor");
    assert!(demo.http("GET /metrics", "").contains(
        r#"shardgate_problem{kind="at_risk",cause="no_successor",keyspace="commerce",shard="0"} 1"#
    ));
    demo.tablet("start", &killed);
    demo.wait_until_whole();
    assert_eq!(demo.root(&killed).ok(saved), format!("{killed},insert,commerce,ledger,-1"));
    assert!(demo.sh("status").contains("saved in the table _shardgate.unacknowledged"));

    let frozen = lose_primary(&demo, -2, Signal::STOP);
    signal(demo.mysqld_pid(&frozen), Signal::CONT);
    demo.wait_until_whole();
    assert!(demo.root(&frozen).ok(saved).contains(&format!("{frozen},insert,commerce,ledger,-2")));
    assert_eq!(demo.root(&frozen).ok("select count(*) from ledger"), "0");
}

#[test]
fn a_former_primary_stays_quarantined_unless_that_is_asked_for_and_proved_harmless() {
    let mut demo = cluster(&[], "");
    let set = |demo: &mut Demo, from: bool| {
        demo.restart_gate(|config| {
            config.replace(&format!("primary = {from}"), &format!("primary = {}", !from))
        });
    };
    set(&mut demo, true);
    let old = lose_primary(&demo, -1, Signal::KILL);
    demo.tablet("start", &old);
    demo.wait_for_reason(&old, "quarantined");
    demo.sh("recovery resume commerce/0");
    assert_eq!(demo.counter("auto_rebuilds_total"), 0);
    set(&mut demo, false);
    demo.wait_until_whole();

    // Someone writes to the next one while no gate looks, and is told that it is committed.
    let old = lose_primary(&demo, -2, Signal::KILL);
    demo.kill_gate();
    demo.tablet("start", &old);
    for sql in
        ["set global read_only = off", "do sleep(1)", "insert into ledger (entry) values (-3)"]
    {
        demo.root(&old).ok(sql);
    }
    demo.restart_gate(|config| config);
    demo.wait_for_reason(&old, "when it was no longer the primary");
    assert_eq!(demo.root(&old).ok("select entry from ledger"), "-2 -3");
}

#[test]
fn a_delayed_replica_never_leads_and_never_holds_up_a_failover() {
    let mut demo = cluster(&[], "");
    demo.delay(FIRST, 3600);
    assert!(demo.sh("doctor").contains("zone1-0000000101: it is delayed by 3600 s"));
    wait_for_acknowledging(&demo, FIRST, "OFF");
    demo.refuses("reparent planned commerce/0 --to zone1-101", "SOURCE_DELAY");
    demo.refuses("reparent emergency commerce/0 --to zone1-101", "is delayed");
    assert_eq!(Ledger::start(&[demo.port]).audit(&mut demo.app()), [""; 0]);
    let entries = demo.app().ok("select entry from ledger");
    wait_for("the mark", || {
        (demo.root(FIRST).ok("select @@rpl_semi_sync_replica_trace_level") != "32").then_some(())
    });

    // It alone receives the last writes, which therefore nobody acknowledges.
    demo.sh("recovery pause commerce/0");
    let mut fresh = demo.root(SECOND);
    let mut delayed = demo.root(FIRST);
    let received =
        "select received_transaction_set from performance_schema.replication_connection_status";
    demo.kill_gate();
    fresh.ok("stop replica io_thread");
    let mut primary = demo.root(LEFT);
    primary.send(0x03, b"insert into ledger (entry) values (-1)");
    let last = |set: String| set.rsplit(['-', ':']).next().unwrap().parse::<u64>().unwrap();
    wait_for("the write", || (last(delayed.ok(received)) > last(fresh.ok(received))).then_some(()));
    demo.tablet("kill", LEFT);
    fresh.ok("start replica io_thread");
    // The next controller knows of the reserve only from the server.
    demo.restart_gate(|config| config);
    demo.sh("recovery resume commerce/0");

    assert_eq!(demo.wait_for_successor(LEFT), SECOND);
    assert_eq!(demo.app().ok("select entry from ledger"), entries);
    demo.app().ok("insert into ledger (entry) values (-2)");
    let state = "select desired_delay, (select count(*) from ledger) from performance_schema.replication_applier_configuration";
    assert_eq!(delayed.ok(state), "3600,0");
    demo.tablet("start", LEFT);
    demo.wait_for_tablet(LEFT, |tablet| tablet["healthy"] == true);
    wait_for_acknowledging(&demo, FIRST, "OFF");
}

#[test]
fn a_write_that_only_the_reserve_has_received_is_acknowledged_when_that_takes_over() {
    let demo = cluster(&[], "");
    demo.delay(FIRST, 3600);
    wait_for_acknowledging(&demo, FIRST, "OFF");
    let mut consumer = Consumer::from_now(&demo.config(), 1, &["--tablet-type=primary"]);
    let mut app = demo.app();
    // It is seconds before the controller knows, so the reserve has the write before it acknowledges.
    signal(demo.mysqld_pid(SECOND), Signal::STOP);
    app.ok("insert into ledger (entry) values (1)");
    signal(demo.mysqld_pid(SECOND), Signal::CONT);
    app.ok("insert into ledger (entry) values (2)");
    assert_eq!([(); 2].map(|()| consumer.change().0["after"]["entry"].clone()), [1, 2]);
    wait_for_acknowledging(&demo, FIRST, "OFF");
    demo.wait_for_replicas(&[SECOND]);
}

#[test]
fn a_blocked_replica_is_passed_over_unless_it_alone_has_a_write() {
    let demo = cluster(&[], "");
    let mut blocker = demo.root(FIRST);
    blocker.ok("lock tables ledger read");
    demo.app().ok("insert into ledger (entry) values (1)");
    demo.wait_for_replicas(&[SECOND]);
    demo.tablet("kill", LEFT);
    assert_eq!(demo.wait_for_successor(LEFT), SECOND);
    demo.app().ok("insert into ledger (entry) values (2)");
    assert_eq!(blocker.ok("select count(*) from ledger"), "0", "its lock was in nobody's way");

    // Now it acknowledges a write that the only other replica never gets.
    demo.tablet("start", LEFT);
    demo.wait_for_tablet(LEFT, |tablet| tablet["healthy"] == true);
    demo.sh("recovery pause commerce/0");
    demo.root(LEFT).ok("stop replica io_thread");
    demo.app().ok("insert into ledger (entry) values (3)");
    demo.tablet("kill", SECOND);
    demo.sh("recovery resume commerce/0");
    demo.wait_for_successor(SECOND);
    assert_eq!(demo.app().ok("select entry from ledger"), "1 2 3");
}

#[test]
fn a_primary_that_is_slow_or_locked_is_not_replaced() {
    let demo = cluster(&[], "[health]\nstall_timeout = '2s'");
    let mut root = demo.root(LEFT);
    let ledger = Ledger::start(&[demo.port]);
    root.ok("set global binlog_group_commit_sync_delay = 1000000");
    root.ok("do sleep(4)");
    root.ok("set global binlog_group_commit_sync_delay = 0");
    root.ok("flush tables with read lock");
    root.ok("do sleep(5)");
    root.ok("unlock tables");
    assert_eq!((ledger.audit(&mut demo.app()), demo.primary()), (vec![], LEFT.into()));
}

#[test]
fn nobody_is_promoted_once_a_relay_log_has_lost_an_acknowledged_write() {
    let demo = cluster(&[], "");
    demo.delay(SECOND, 3600);
    demo.tablet("kill", FIRST);
    demo.app().ok("insert into ledger (entry) values (1)");
    demo.tablet("kill", LEFT);
    demo.tablet("start", FIRST);
    demo.wait_for_problem("no_primary", "waits for its SOURCE_DELAY");
    let mut delayed = demo.root(SECOND);
    wait_for("the purge", || {
        delayed.ok("stop replica");
        delayed.query("change replication source to source_delay = 0");
        delayed.ok("select received_transaction_set from performance_schema.replication_connection_status").is_empty().then_some(())
    });
    demo.wait_for_problem("no_primary", "has lost transactions that it had received");
    demo.tablet("start", LEFT);
    assert_eq!(
        (demo.app().ok("select entry from ledger"), demo.primary()),
        ("1".into(), LEFT.into())
    );
}

#[test]
fn a_replica_with_an_errant_write_is_reported_and_never_copied() {
    let demo = cluster(&[], "");
    for alias in [FIRST, SECOND] {
        let mut root = demo.root(alias);
        // The controller closes it again within a second.
        wait_for("the write", || {
            root.ok("set global super_read_only = off");
            root.query("insert into ledger (entry) values (1)").error.is_none().then_some(())
        });
    }
    for alias in [FIRST, SECOND] {
        demo.wait_for_problem(
            "at_risk",
            &format!(
                "errant_transactions: Shard commerce/0 could not survive the next fault: {alias}"
            ),
        );
        demo.run(&["tablet", "rebuild", alias]);
    }
    demo.wait_until_whole();
}
