//! Replica reads follow health, lag and cell.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::support::demo::{Demo, signal, wait_for};
use crate::support::harness::LEFT;

/// The server ids that answer reads of this type.
fn answering(demo: &Demo, target: &str) -> String {
    let mut client = demo.target(target);
    let ids: BTreeSet<String> =
        (0..40).map(|_| client.query("select @@server_id").text()).collect();
    Vec::from_iter(ids).join(" ")
}

#[test]
fn reads_prefer_near_and_fresh_replicas_and_leave_those_that_fail() {
    let (far, near, twin) = ("b-0000000101", "zone1-0000000102", "b-0000000103");
    let mut demo = Demo::start(&[
        "--shards=1",
        "--replicas=3",
        "--cells=zone1,b",
        "--empty",
        "--low-lag=2s",
        "--no-recovery",
    ]);
    let settle_on = |demo: &Demo, ids: &str| {
        wait_for(ids, || (answering(demo, "commerce@replica") == ids).then_some(()))
    };
    settle_on(&demo, "102");
    assert!(demo.target("commerce@rdonly").fails(1105, "select 1").contains("no rdonly tablet"));
    demo.target("commerce@REPLICA").fails(1290, "create table t (id int primary key)");

    demo.root(near).ok("stop replica sql_thread");
    let stopped = demo.wait_for_tablet(near, |tablet| tablet["healthy"] == false);
    assert_eq!(
        (stopped["reason"].as_str(), stopped["lag_seconds"].as_f64()),
        (Some("replication is stopped"), None)
    );
    settle_on(&demo, "101 103");
    demo.root(near).ok("change replication source to source_delay = 3600");
    demo.root(near).ok("start replica sql_thread");
    demo.app().ok("create table t (id int primary key)");
    demo.wait_for_tablet(near, |tablet| {
        tablet["healthy"] == true && tablet["lag_seconds"].as_f64() > Some(2.0)
    });
    settle_on(&demo, "101 103");

    // A read in flight moves to another tablet, in the end to the lagging one.
    demo.run(&["tablet", "change-type", twin, "rdonly"]);
    assert_eq!(answering(&demo, "commerce@rdonly"), "103");
    let mut reader = demo.target("commerce@replica");
    reader.send(0x03, b"select @@server_id, sleep(if(@@server_id = 101, 600, 0))");
    demo.wait_for_running(far, "sleep(if", 1);
    demo.tablet("kill", far);
    assert_eq!(reader.reply().text(), "102,0");

    demo.restart_gate(|config| {
        config.replace("[health]", "[health]\nabandon_after = '3s'")
            + "[routing]\nread_fallback = ['rdonly', 'primary']"
    });
    let mut reader = demo.target("commerce@replica");
    reader.send(0x03, b"select @@server_id, sleep(if(@@server_id = 102, 600, 0))");
    demo.wait_for_running(near, "sleep(if", 1);
    signal(demo.mysqld_pid(near), Signal::STOP);
    assert_eq!(reader.reply().text(), "103,0", "no request waits for ever on a frozen tablet");
    demo.tablet("kill", twin);
    settle_on(&demo, "100");
    reader.fails(1142, "insert into t values (1)");

    demo.tablet("start", far);
    settle_on(&demo, "101");
    demo.tablet("kill", LEFT);
    demo.wait_for_tablet(LEFT, |tablet| tablet["healthy"] == false);
    assert_eq!(
        reader.ok("select count(*), @@server_id from t"),
        "0,101",
        "replicas serve while the primary is down"
    );
}

#[test]
fn a_gate_that_has_just_started_reads_from_the_replica_that_lags_less() {
    let mut demo = Demo::start(&["--shards=1", "--empty", "--no-recovery"]);
    demo.app().ok("create table t (id int primary key)");
    let mut slow = demo.root("zone1-0000000101");
    for sql in ["stop replica", "change replication source to source_delay = 3600", "start replica"]
    {
        slow.ok(sql);
    }
    // MySQL reports the lag of a statement that carries an old time.
    let mut root = demo.root(LEFT);
    for sql in ["set timestamp = unix_timestamp() - 600", "insert into t values (1)"] {
        root.ok(sql);
    }
    demo.wait_for_replicas(&["zone1-0000000102"]);
    demo.restart_gate(|config| config);
    // The other replica reports the same lag for a moment after it has applied that statement, and
    // the gate believes it until it has seen the primary.
    demo.wait_for_tablet("zone1-0000000102", |tablet| tablet["lag_seconds"].as_f64() == Some(0.0));
    demo.wait_for_tablet("zone1-0000000101", |tablet| tablet["lag_seconds"].as_f64() > Some(599.0));
    assert_eq!(answering(&demo, "commerce@replica"), "102");
}

#[test]
fn with_read_your_writes_a_replica_answers_only_once_it_has_them() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=1", "--empty", "--no-recovery"]);
    let (mut app, mut replica) = (demo.app(), demo.root("zone1-0000000101"));
    app.ok("create table t (id int primary key)");
    let mut delay = |seconds: u32| {
        replica.ok("stop replica sql_thread");
        replica.ok(&format!("change replication source to source_delay = {seconds}"));
        replica.ok("start replica sql_thread");
    };
    let read = |app: &mut crate::support::client::Client| {
        app.ok("use commerce@replica");
        let answer = app.query("select count(*), @@server_id from t").text();
        app.ok("use commerce");
        answer
    };
    wait_for("the table", || (read(&mut app) == "0,101").then_some(()));
    delay(3600);
    app.ok("insert into t values (1)");
    wait_for("a stale read", || (read(&mut app) == "0,101").then_some(()));
    app.fails(1231, "set read_your_writes = 7");
    app.ok("set @a = 5, session read_your_writes = on, time_zone = '+01:00'");
    assert_eq!(app.ok("select @@read_your_writes, @a, @@time_zone"), "1,5,+01:00");
    assert_eq!(read(&mut app), "1,100");
    app.ok("use commerce@replica");
    app.fails(1142, "insert into t values (2)");
    delay(0);
    wait_for("the replica", || (read(&mut app) == "1,101").then_some(()));
    app.ok("begin");
    app.ok("insert into t values (2)");
    assert_eq!(read(&mut app), "2,100");
    app.ok("commit");

    demo.restart_gate(|config| {
        config.replace("user = \"app\"", "user = 'app'\nread_your_writes = true")
    });
    let mut app = demo.app();
    for id in 3..100 {
        app.ok(&format!("insert into t values ({id})"));
        assert!(read(&mut app).starts_with(&format!("{id},")));
    }
}
