//! Transactions over several shards, and what happens when a shard fails under one.

use crate::support::client::{APP, Client, Login};
use crate::support::demo::Demo;
use crate::support::harness::{LEFT, RIGHT};

#[test]
fn a_failed_later_commit_names_the_shards_that_committed() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    app.ok("set transaction_mode = 'multi'");
    app.ok("begin");
    app.ok("update t set v = 1 where id in (1, 4)");
    let mut blocker = demo.root(RIGHT);
    blocker.ok("flush tables with read lock");
    app.send(0x03, b"commit");
    demo.wait_for_running(RIGHT, "COMMIT", 1);
    demo.cut_connections(RIGHT);
    let reply = app.reply();
    assert_eq!((reply.error, reply.sqlstate.as_str()), (Some(1180), "SG003"));
    assert!(
        reply.message.contains("Committed on: commerce/-80. Failed on commerce/80-"),
        "{}",
        reply.message
    );
    blocker.ok("unlock tables");
    assert_eq!(app.ok("select id from t where v = 1"), "1");
}

#[test]
fn a_lost_connection_never_lets_half_a_transaction_or_a_second_write_through() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    demo.cut_connections(LEFT);
    assert_eq!(
        app.query("update t set v = 0 where id = 1").error,
        None,
        "a closed idle connection is noticed before use"
    );

    app.ok("begin");
    app.ok("update t set v = 1 where id in (1, 4)");
    demo.cut_connections(RIGHT);
    assert!(app.fails(1105, "update t set v = 1 where id = 2").contains("ROLLBACK"));
    let reply = app.query("commit");
    assert_eq!((reply.error, reply.sqlstate.as_str()), (Some(1180), "SG001"));
    assert_eq!(app.ok("select id from t where v = 1"), "");

    app.send(0x03, b"update t set v = sleep(600) + 2 where id = 1");
    demo.wait_for_running(LEFT, "sleep(600)", 1);
    demo.cut_connections(LEFT);
    let reply = app.reply();
    assert!(reply.message.contains("outcome unknown") && reply.sqlstate == "SG002", "{reply:?}");
    assert_eq!(app.ok("select v from t where id = 1"), "0");

    app.ok("do get_lock('mine', 0)");
    demo.cut_connections(LEFT);
    assert!(app.fails(1105, "select v from t where id = 4").contains("locks are lost"));
    assert_eq!(app.read(), None);
}

#[test]
fn a_deadlock_on_one_shard_rolls_back_all() {
    let demo = Demo::with_table();
    let (mut light, mut heavy) = (demo.app(), demo.app());
    for (client, ids) in [(&mut light, "1, 4"), (&mut heavy, "2, 3, 5")] {
        client.ok("begin");
        client.ok(&format!("update t set v = 1 where id in ({ids})"));
    }
    heavy.send(0x03, b"update t set v = 2 where id = 1");
    demo.wait_for_running(LEFT, "v = 2", 1);
    light.fails(1213, "update t set v = 3 where id = 2");
    assert_eq!(heavy.reply().affected, 1);
    assert_eq!(light.query("do 0").status & 1, 0);
    light.ok("commit");
    assert_eq!(light.ok("select v from t where id = 4"), "0");
}

#[test]
fn a_setting_refuses_transactions_that_span_shards() {
    let mut demo = Demo::with_table();
    demo.configure("", "[routing]\ncross_shard_transactions = false");
    let mut app = demo.app();
    assert!(app.fails(1235, "update t set v = 1").contains("cross_shard_transactions"));
    app.ok("begin");
    app.ok("update t set v = 1 where id = 1");
    app.fails(1235, "update t set v = 1 where id = 4");
    app.ok("commit");
    assert_eq!(app.ok("select id from t where v = 1"), "1");
}

#[test]
fn a_deadlock_in_a_shards_first_statement_rolls_back_all_without_autocommit() {
    let demo = Demo::with_table();
    let mut light = demo.app();
    let mut heavy = demo.app();
    light.ok("set autocommit = 0");
    light.ok("update t set v = 1 where id = 4");
    light.fails(1054, "update t set nothing = 1 where id = 1");
    assert_eq!(light.ok("select v from t where id = 4"), "1", "a mere error undoes no more");
    light.ok("rollback");

    light.ok("update t set v = 1 where id = 4");
    heavy.ok("begin");
    heavy.ok("update t set v = 2 where id in (2, 3, 5)");
    light.send(0x03, b"update t set v = 3 where id in (1, 2)");
    demo.wait_for_lock_wait(LEFT);
    heavy.ok("update t set v = 2 where id = 1");
    assert_eq!(light.reply().error, Some(1213));
    light.ok("commit");
    assert_eq!(light.ok("select v from t where id = 4"), "0");
}

#[test]
fn turning_autocommit_on_reports_a_commit_that_fails() {
    let demo = Demo::with_table();
    let mut app = demo.target("commerce:80-");
    app.ok("set autocommit = 0");
    app.ok("update t set v = 1 where id = 4");
    app.ok("use `commerce:-80`");
    let mut blocker = demo.root(RIGHT);
    blocker.ok("flush tables with read lock");
    app.send(0x03, b"set autocommit = 1");
    demo.wait_for_running(RIGHT, "COMMIT", 1);
    demo.cut_connections(RIGHT);
    assert_eq!(app.reply().error, Some(1105));
    blocker.ok("unlock tables");
    assert_eq!(app.ok("select @@autocommit"), "0");
    assert_eq!(demo.app().ok("select v from t where id = 4"), "0");
}

#[test]
fn a_replayed_scatter_still_ends_its_columns_for_an_old_client() {
    let demo = Demo::with_table();
    let mut app = Client::connect(demo.port, Login { flags: 0, ..APP }).unwrap();
    let mut blocker = demo.root(RIGHT);
    blocker.ok("lock tables t write");
    app.ok("begin");
    app.send(0x03, b"select id from t where id + 0 = 4");
    demo.wait_for_running(RIGHT, "id + 0", 1);
    let waiting =
        "select id from performance_schema.processlist where info like 'select id from t%'";
    let thread = blocker.ok(waiting);
    blocker.ok(&format!("kill {thread}"));
    blocker.ok("unlock tables");
    assert_eq!(app.read().unwrap(), [1]);
    app.read().unwrap();
    assert_eq!(app.read().unwrap()[0], 0xfe, "the EOF after the columns");
    assert_eq!(app.rows(Default::default()).rows, [b"\x014"]);
}

#[test]
fn a_deadlock_that_a_procedure_catches_rolls_back_all() {
    const BLOG: &str = "zone1-0000000101";
    let demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    demo.add_blog(BLOG);
    let mut light = demo.app();
    let mut heavy = demo.target("blog");
    light.ok("create table log (id int primary key)");
    heavy.ok("create table t (id int primary key, v int)");
    heavy.ok("insert into t values (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0)");
    for (round, condition) in ["sqlexception", "1213", "sqlstate '40001'"].into_iter().enumerate() {
        heavy.ok(&format!(
            "create procedure p{round}() begin declare exit handler for {condition} begin end; \
             update t set v = -1 where id = 1; update t set v = -1 where id = 2; end"
        ));
        light.ok("begin");
        light.ok("insert into log values (1)");
        heavy.ok("begin");
        heavy.ok("update t set v = v + 1 where id > 1");
        light.send(0x03, format!("call blog.p{round}()").as_bytes());
        demo.wait_for_lock_wait(BLOG);
        heavy.ok("update t set v = v + 1 where id = 1");
        heavy.ok("commit");
        let reply = light.reply();
        assert_eq!((reply.error, reply.status & 1), (None, 0), "{reply:?}");
        assert_eq!(light.ok("select count(*) from log"), "0", "{condition}");
    }

    // With autocommit off, a procedure that goes on after the deadlock begins a new transaction.
    light.ok("set autocommit = 0");
    for (name, handler, ending) in [
        ("goes_on", "continue handler for 1213 begin end", ""),
        ("fails_later", "continue handler for 1213 begin end", "signal sqlstate '45000';"),
        ("exits", "exit handler for 1213 begin end", ""),
        ("resignals", "exit handler for 1213 resignal", ""),
    ] {
        heavy.ok(&format!(
            "create procedure {name}() begin declare {handler}; \
             update t set v = -1 where id = 1; update t set v = -1 where id = 2; \
             insert into t values (7, 0); {ending} end"
        ));
        light.ok("insert into log values (1)");
        heavy.ok("begin");
        heavy.ok("update t set v = v + 1 where id > 1");
        light.send(0x03, format!("call blog.{name}()").as_bytes());
        demo.wait_for_lock_wait(BLOG);
        heavy.ok("update t set v = v + 1 where id = 1");
        heavy.ok("commit");
        let reply = light.reply();
        assert_eq!((reply.error, reply.sqlstate.as_str()), (Some(1213), "40001"), "{reply:?}");
        light.ok("commit");
        assert_eq!(light.ok("select count(*) from log"), "0", "{name}");
        assert_eq!(heavy.ok("select count(*) from t where v < 0 or id = 7"), "0", "{name}");
    }

    // With no deadlock, the client gets the procedure's own results, warnings, count and error.
    heavy.ok("create procedure calm() begin declare continue handler for 1213 begin end; \
         select 42; insert ignore into t values (1, 0), (8, 0), (9, 0); end");
    light.ok("insert into log values (1)");
    light.send(0x03, b"call blog.calm()");
    let replies = light.replies();
    let [rows, end] = replies.as_slice() else { panic!("{replies:?}") };
    assert_eq!(rows.text(), "42");
    assert_eq!((end.error, end.affected, end.warnings, end.status & 1), (None, 2, 1, 1));
    assert_eq!(light.ok("select row_count(), @@warning_count"), "2,1");
    light.send(0x03, b"call blog.calm()");
    light.replies();
    assert_eq!(light.ok("show warnings").matches("1062").count(), 3);
    light.fails(1644, "call blog.fails_later()");
    light.ok("commit");
    assert_eq!(demo.app().ok("select count(*) from log"), "1");
    assert_eq!(heavy.ok("select id from t where id > 6 order by id"), "7 8 9");
}
