//! What the controller puts right by itself, what it leaves alone, and each kind of durability.

use crate::support::demo::{Demo, PATIENT, wait_for};
use crate::support::harness::{FIRST, LEFT, SECOND};
use crate::support::ledger::{self, Ledger};

fn port_of(demo: &Demo, alias: &str) -> String {
    demo.root(alias).ok("select @@port")
}

#[test]
fn writes_end_at_a_deadline_while_no_replica_acknowledges_and_semi_sync_stays_on() {
    let mut demo = Demo::start(&["--shards=1", "--empty"]);
    demo.configure("", &format!("{PATIENT}\n[health]\nack_timeout = '2s'"));
    let (mut app, mut open) = (demo.app(), demo.app());
    app.ok("create table t (id int primary key)");
    open.ok("begin");
    open.ok("insert into t values (1)");
    [FIRST, SECOND].iter().for_each(|alias| demo.tablet("kill", alias));
    open.send(0x03, b"commit");
    assert!(app.fails(1105, "insert into t values (2)").contains("outcome unknown"));
    assert!(open.reply().message.contains("outcome unknown"));
    demo.wait_for_reason(LEFT, "acknowledge");
    demo.wait_for_problem("no_primary", "no_acks");
    assert!(
        app.fails(1105, "insert into t values (3)")
            .contains("health.ack_timeout; the statement was not sent")
    );
    assert_eq!(app.ok("select count(*), @@rpl_semi_sync_source_enabled from t"), "0,1");

    // A primary that restarts stays closed until a replica has all that it has.
    demo.tablet("kill", LEFT);
    demo.tablet("start", LEFT);
    demo.wait_for_reason(LEFT, "stays closed");
    app.send(0x03, b"insert into t values (4)");
    demo.tablet("start", FIRST);
    assert_eq!((app.reply().affected, demo.primary()), (1, LEFT.into()));
}

#[test]
fn strays_are_put_right_unless_drained_or_paused_and_a_false_primary_is_fenced() {
    let demo = Demo::start(&["--shards=1", "--rdonly=1", "--empty"]);
    let (rdonly, mut app) = ("zone1-0000000103", demo.app());
    app.ok("create table t (id int primary key)");
    let running = |alias| {
        demo.root(alias).ok("select service_state, port from performance_schema.replication_connection_status join performance_schema.replication_connection_configuration")
    };
    let attached = format!("ON,{}", port_of(&demo, LEFT));
    demo.run(&["tablet", "change-type", rdonly, "drained"]);
    demo.root(rdonly).ok("stop replica");
    let mut stray = demo.root(FIRST);
    stray.ok("stop replica");
    stray.query(format!("change replication source to source_port = {}", port_of(&demo, SECOND)));
    stray.query("start replica");
    wait_for("the repair", || (running(FIRST) == attached).then_some(()));
    assert!(running(rdonly).starts_with("OFF"));
    demo.run(&["tablet", "change-type", rdonly, "rdonly"]);

    // One was never told that it is a replica, and the rdonly alone has the last write.
    demo.run(&["recovery", "pause", "commerce/0", "--for", "1h"]);
    for sql in ["stop replica", "reset replica all", "set global read_only = off"] {
        demo.root(SECOND).ok(sql);
    }
    demo.root(FIRST).ok("stop replica");
    app.send(0x03, b"insert into t values (1)");
    let mut ahead = demo.root(rdonly);
    wait_for("the write", || (ahead.ok("select count(*) from t") == "1").then_some(()));
    demo.tablet("kill", LEFT);
    assert!(app.reply().message.contains("outcome unknown"));
    demo.wait_for_reason(LEFT, "recovery is off or paused");
    assert!(
        demo.refused(&["reparent", "emergency", "commerce/0", "--to", rdonly])
            .contains("cannot take over")
    );
    demo.run(&[
        "reparent",
        "emergency",
        "commerce/0",
        "--to",
        SECOND,
        "--wait-replicas-timeout",
        "60s",
    ]);
    assert_eq!(app.ok("select id, @@server_id from t"), "1,102");

    demo.run(&["recovery", "resume", "commerce/0"]);
    demo.tablet("start", LEFT);
    demo.wait_for_tablet(LEFT, |tablet| tablet["healthy"] == true && tablet["type"] == "replica");
}

#[test]
fn a_primary_that_only_the_gate_has_lost_is_not_replaced() {
    let mut demo = Demo::start(&["--shards=1", "--empty"]);
    demo.configure("", PATIENT);
    let (mut app, mut root) = (demo.app(), demo.root(LEFT));
    app.ok("create table t (id int primary key)");
    let lock = |root: &mut crate::support::client::Client, state: &str| {
        root.ok(&format!("alter user shardgate@'127.0.0.1' account {state}"))
    };
    root.ok("set sql_log_bin = off");
    lock(&mut root, "lock");
    for id in root.ok("select id from performance_schema.processlist where user = 'shardgate' and command not like 'Binlog%'").split(' ') {
        root.query(format!("kill {id}"));
    }
    demo.wait_for_tablet(LEFT, |tablet| tablet["healthy"] == false);
    app.send(0x03, b"insert into t values (1)");
    // The replicas' lag counts from the primary's last probe, and so measures the outage.
    demo.wait_for_tablet(FIRST, |tablet| {
        tablet["healthy"] == true && tablet["lag_seconds"].as_f64() > Some(5.0)
    });
    lock(&mut root, "unlock");
    assert_eq!((app.reply().affected, &demo.status()["shards"][0]["epoch"]), (1, &1.into()));
}

#[test]
fn without_semi_sync_a_lost_primary_is_replaced_only_when_that_is_asked_for() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    demo.wait_for_problem("at_risk", "durability_none");
    demo.tablet("kill", LEFT);
    demo.wait_for_reason(LEFT, "durability none");
    demo.wait_for_problem("no_primary", "not replaced, since under durability none");
    demo.restart_gate(|config| {
        config.replace("[recovery]", "[recovery]\npromote_without_semi_sync = true") + PATIENT
    });
    demo.app().ok("create table t (id int primary key)");
    assert_eq!(demo.primary(), FIRST);
}

#[test]
fn under_cross_cell_only_other_cells_acknowledge_and_an_empty_server_is_cloned() {
    let demo = Demo::start(&["--shards=1", "--replicas=3", "--cells=zone1,b", "--empty"]);
    let aliases = [LEFT, "b-0000000101", SECOND, "b-0000000103"];
    demo.app().ok(ledger::TABLE);
    let ledger = Ledger::start(&[demo.port]);
    let acking = |expected: &str| {
        let of =
            |alias| demo.root(alias).ok("select @@rpl_semi_sync_replica_enabled and @@read_only");
        wait_for(expected, || (aliases.map(of).concat() == expected).then_some(()));
    };
    demo.run(&["keyspace", "set-durability", "commerce", "cross_cell"]);
    acking("0101");
    demo.run(&["reparent", "planned", "commerce/0", "--to", aliases[1]]);
    acking("1010");

    let address = format!("127.0.0.1:{}", port_of(&demo, SECOND));
    demo.run(&["tablet", "remove", SECOND]);
    assert!(demo.refused(&["tablet", "rebuild", LEFT]).contains("last replica"));
    for sql in [
        "stop replica",
        "reset replica all",
        "set global super_read_only = off",
        "drop database commerce",
    ] {
        demo.root(SECOND).ok(sql);
    }
    assert!(demo.run(&["tablet", "add", "commerce/0", SECOND, &address]).contains("with a copy"));
    acking("1010");
    demo.run(&["reparent", "planned", "commerce/0", "--to", SECOND]);
    assert_eq!(ledger.audit(&mut demo.app()), [""; 0]);
}
