//! The buffer and planned reparents, under writes that are all checked afterwards.

use rustix::process::Signal;
use serde_json::json;

use crate::support::demo::{Demo, PATIENT, signal, wait_for};
use crate::support::harness::{FIRST, LEFT, RIGHT};
use crate::support::ledger::{self, Ledger};

fn wait_for_buffer(demo: &Demo, shard: usize, state: &str, waiting: usize) {
    let expected = json!({ "state": state, "cause": (state != "open").then_some("primary_down"), "waiting": waiting });
    wait_for(state, || (demo.status()["shards"][shard]["buffer"] == expected).then_some(()));
}

#[test]
fn each_shard_holds_its_requests_only_for_its_own_primary() {
    let mut demo = Demo::with_table();
    demo.configure("", "[buffer]\nrequest_timeout = '5m'\nmax_outage = '5m'\nmax_requests = 2");
    let (mut left, mut right) = (demo.app(), demo.app());
    demo.tablet("kill", RIGHT);
    right.ok("begin");
    right.send(0x03, b"update t set v = v + 1 where id = 4");
    let mut leaver = demo.app();
    leaver.send(0x03, b"update t set v = v + 100");
    wait_for_buffer(&demo, 1, "holding", 2);
    assert!(demo.app().fails(1105, "select v from t where id = 4").contains("buffer.max_requests"));
    drop(leaver);
    wait_for_buffer(&demo, 1, "holding", 1);

    // The other shard fails twice while this one stays down, and is held and released both times.
    for action in ["kill", "stop"] {
        demo.tablet(action, LEFT);
        left.send(0x03, b"update t set v = v + 1 where id = 1");
        wait_for_buffer(&demo, 0, "holding", 1);
        demo.tablet("start", LEFT);
        assert_eq!(left.reply().affected, 1);
        wait_for_buffer(&demo, 0, "open", 0);
    }
    demo.tablet("start", RIGHT);
    assert_eq!(right.reply().affected, 1);
    right.ok("commit");
    assert_eq!(left.ok("select id, v from t where v > 0"), "1,2 4,1");
    assert!(
        demo.http("GET /metrics", "").contains(
            r#"shardgate_buffer_requests_total{cause="primary_down",end="client_gone"} 1"#
        )
    );

    demo.restart_gate(|config| config.replace("max_outage = '5m'", "max_outage = '1s'"));
    demo.tablet("kill", LEFT);
    wait_for_buffer(&demo, 0, "failing", 0);
    assert!(demo.app().fails(1105, "select v from t where id = 1").contains("buffer.max_outage"));
}

#[test]
fn a_rolling_restart_longer_than_any_one_outage_may_be_fails_no_request() {
    let mut demo = Demo::with_table();
    demo.configure("", "[buffer]\nrequest_timeout = '20s'");
    let (began, mut clients, mut rounds) = (std::time::Instant::now(), [demo.app(), demo.app()], 0);
    let shards = [
        (LEFT, "update t set v = v + 1 where id = 1"),
        (RIGHT, "update t set v = v + 1 where id = 4"),
    ];
    let take_down = |shard: usize, client: &mut crate::support::client::Client| {
        demo.tablet("kill", shards[shard].0);
        client.send(0x03, shards[shard].1.as_bytes());
        wait_for_buffer(&demo, shard, "holding", 1);
    };
    take_down(0, &mut clients[0]);
    // Each goes down before the other is back, so some shard is down all the time.
    while began.elapsed().as_secs() < 22 {
        let (down, up) = (rounds % 2, 1 - rounds % 2);
        take_down(up, &mut clients[up]);
        demo.tablet("start", shards[down].0);
        assert_eq!(clients[down].reply().message, "Rows matched: 1  Changed: 1  Warnings: 0");
        rounds += 1;
    }
    demo.tablet("start", shards[rounds % 2].0);
    assert_eq!(clients[rounds % 2].reply().affected, 1);
    let total: usize =
        demo.app().ok("select v from t").split(' ').map(|v| v.parse::<usize>().unwrap()).sum();
    assert_eq!(total, rounds + 1);
    assert!(!demo.http("GET /metrics", "").contains("outages_total{cause=\"cutover\""));
}

#[test]
fn twenty_planned_reparents_give_clients_no_error_and_lose_no_write() {
    let demo = Demo::start(&["--shards=1", "--empty"]);
    demo.app().ok(ledger::TABLE);
    let (ledger, mut pinned) = (Ledger::start(&[demo.port]), demo.app());
    pinned.ok("create temporary table mine (id int)");
    for to in ["zone1-101", "zone1-102", "zone1-100"].into_iter().cycle().take(20) {
        demo.run(&["reparent", "planned", "commerce/0", "--to", to]);
    }
    assert_eq!(ledger.audit(&mut demo.app()), [""; 0]);
    assert!(pinned.fails(1105, "select * from mine").contains("temporary tables"));
    assert_eq!(
        (demo.primary(), &demo.status()["shards"][0]["epoch"]),
        ("zone1-0000000102".into(), &json!(21))
    );
    let total = demo.app().ok("select count(*) from ledger");
    for alias in [LEFT, "zone1-0000000101", "zone1-0000000102"] {
        let mut root = demo.root(alias);
        wait_for("every write", || (root.ok("select count(*) from ledger") == total).then_some(()));
        assert_eq!(root.ok("select @@super_read_only") == "0", alias.ends_with("102"));
    }
}

#[test]
fn a_reparent_that_fails_or_is_cut_short_leaves_the_old_primary_open() {
    let mut demo = Demo::start(&["--shards=1", "--empty"]);
    let mut app = demo.app();
    app.ok("create table t (id int primary key)");
    let mut blocker = demo.root(LEFT);
    blocker.ok("lock tables t write");
    assert!(demo.refused(&["reparent", "planned", "commerce/0"]).contains("cannot fence"));
    blocker.ok("unlock tables");
    app.ok("insert into t values (1)");

    // As a gate leaves it that dies after the fence and the detaching of its candidate.
    let (record, mut old, mut candidate) = (
        demo.dir.join("topology/cluster/commerce/shards/0.json"),
        demo.root(LEFT),
        demo.root("zone1-0000000101"),
    );
    demo.restart_gate(|config| {
        old.ok("set global super_read_only = on");
        ["stop replica", "reset replica all"].iter().for_each(|sql| drop(candidate.ok(sql)));
        let text = std::fs::read_to_string(&record).unwrap();
        std::fs::write(&record, text.replace(r#""reparent_hold": null"#, r#""reparent_hold": 7"#))
            .unwrap();
        config
    });
    let mut app = demo.app();
    app.ok("insert into t values (2)");
    assert_eq!(demo.status()["shards"][0]["primary"], LEFT);

    // A transaction that outlasts the drain fails whole.
    demo.wait_for_tablet("zone1-0000000101", |tablet| tablet["healthy"] == true);
    app.ok("begin");
    app.ok("insert into t values (3)");
    demo.run(&["reparent", "planned", "commerce/0", "--to", "zone1-101"]);
    app.fails(1180, "commit");
    assert_eq!(app.ok("select id, @@server_id from t"), "1,101 2,101");
}

#[test]
fn a_killed_or_frozen_primary_is_replaced_and_nothing_acknowledged_is_lost() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=3", "--empty"]);
    demo.configure("", PATIENT);
    demo.app().ok(ledger::TABLE);
    for fault in [Signal::KILL, Signal::STOP] {
        let (old, ledger) = (demo.primary(), Ledger::start(&[demo.port]));
        signal(demo.mysqld_pid(&old), fault);
        wait_for("a new primary", || (demo.primary() != old).then_some(()));
        if fault == Signal::STOP {
            signal(demo.mysqld_pid(&old), Signal::CONT);
            demo.wait_for_tablet(&old, |tablet| {
                tablet["healthy"] == true && tablet["type"] == "replica"
            });
            assert_eq!(demo.root(&old).ok("select @@super_read_only"), "1");
        }
        let errors = ledger.audit(&mut demo.app());
        assert!(errors.len() <= 2, "only what was in flight may fail: {errors:?}");
    }
}

#[test]
fn an_emergency_reparent_keeps_what_was_acknowledged_and_only_that() {
    let demo = Demo::start(&["--shards=1", "--empty"]);
    let (first, second, mut app) = ("zone1-0000000101", "zone1-0000000102", demo.app());
    demo.run(&["recovery", "pause", "commerce/0"]);
    app.ok("create table t (id int primary key)");

    // The old primary is alive, and stuck in a commit that no replica receives.
    [first, second].iter().for_each(|alias| drop(demo.root(alias).ok("stop replica io_thread")));
    app.send(0x03, b"insert into t values (1)");
    demo.wait_for_running(LEFT, "values (1)", 1);
    demo.run(&["reparent", "emergency", "commerce/0", "--to", first]);
    assert!(app.reply().message.contains("outcome unknown"));

    // One replica has acknowledged a write without applying it, and the other lacks it.
    demo.root(LEFT).ok("stop replica sql_thread");
    demo.root(second).ok("stop replica io_thread");
    app.ok("insert into t values (2)");
    assert!(demo.refused(&["tablet", "change-type", LEFT, "drained"]).contains("only second copy"));
    let mut relieved = demo.root(LEFT);
    wait_for("its role", || {
        (relieved.ok("select @@rpl_semi_sync_replica_enabled") == "1").then_some(())
    });
    demo.run(&["keyspace", "set-durability", "commerce", "semi_sync"]);
    demo.root(LEFT).ok("stop replica io_thread");
    app.send(0x03, b"insert into t values (3)");
    let mut root = demo.root(first);
    wait_for("the commit", || {
        root.ok("show status like 'Rpl_semi_sync_source_wait_sessions'")
            .ends_with(",1")
            .then_some(())
    });
    demo.tablet("kill", first);
    assert!(app.reply().message.contains("outcome unknown"));
    signal(demo.mysqld_pid(LEFT), Signal::STOP);
    demo.wait_for_reason(LEFT, "no answer");
    assert!(
        demo.refused(&["reparent", "emergency", "commerce/0"])
            .contains(&format!("--ignore-replicas {LEFT}"))
    );
    signal(demo.mysqld_pid(LEFT), Signal::CONT);
    demo.wait_for_tablet(LEFT, |tablet| tablet["reason"] == "replication is stopped");
    demo.run(&["reparent", "emergency", "commerce/0", "--to", second]);
    assert_eq!(app.ok("select id, @@server_id from t where id > 1"), "2,102");

    // The old primary comes back with the write that nobody acknowledged.
    demo.tablet("start", first);
    let returned = demo.wait_for_reason(first, "the primary lacks");
    let uuid = demo.root(first).ok("select @@server_uuid");
    assert!(returned["reason"].as_str().unwrap().contains(&uuid), "{returned}");
    assert_eq!(
        (&returned["healthy"], demo.root(first).ok("select @@super_read_only")),
        (&json!(false), "1".into())
    );
    demo.run(&["tablet", "rebuild", first]);
    app.ok("insert into t values (4)");
    let mut rebuilt = demo.root(first);
    wait_for("the new write", || {
        (rebuilt.ok("select id from t where id > 1") == "2 4").then_some(())
    });
    demo.run(&["reparent", "planned", "commerce/0", "--to", first]);
}

#[test]
fn the_new_primary_runs_the_events_that_the_old_one_ran() {
    let demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    let mut app = demo.app();
    app.ok("create table tick (id serial)");
    app.ok("create event ticking on schedule every 1 second do insert into tick values ()");
    app.ok("create event resting on schedule every 1 second disable do delete from tick");
    wait_for("the record", || demo.sh("topology export").contains("ticking").then_some(()));
    let enabled = "select event_name from information_schema.events where status = 'ENABLED'";
    for (old, new) in [(LEFT, FIRST), (FIRST, LEFT)] {
        demo.sh("reparent planned commerce/0");
        let mut ticks = || app.ok("select count(*) from tick").parse::<u32>().unwrap();
        let before = ticks();
        wait_for("a run", || (ticks() > before).then_some(()));
        assert_eq!(demo.root(new).ok(enabled), "ticking");
        wait_for("the replica", || demo.root(old).ok(enabled).is_empty().then_some(()));
    }
}
