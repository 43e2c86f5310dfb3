//! Tables that lie whole on one shard, and tables that are made from a query.

use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

fn counts(demo: &Demo, table: &str) -> [String; 2] {
    [LEFT, RIGHT].map(|alias| demo.root(alias).ok(&format!("select count(*) from {table}")))
}

#[test]
fn a_keyspace_keeps_new_tables_whole_but_for_those_that_have_a_shard_key() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    demo.sh("keyspace set-new-tables commerce whole");
    app.ok("alter vschema on big add vindex hash (id)");
    let mut make = |table: &str| {
        app.ok(&format!("create table {table} (id int auto_increment primary key)"));
        app.ok(&format!("insert into {table} values (1), (4)"));
        counts(&demo, table)
    };
    assert_eq!(make("small"), ["2", "0"]);
    assert_eq!(make("big"), ["1", "1"]);
    demo.sh("keyspace set-new-tables commerce sharded");
    assert_eq!(make("later"), ["1", "1"]);

    assert_eq!(app.load("load data local infile 'f' into table small", b"0\n0\n").error, None);
    assert_eq!(app.ok("select last_insert_id(), max(id) from small"), "5,6");
    let mut reader = demo.app();
    reader.ok("handler small open");
    assert_eq!(reader.ok("handler small read `PRIMARY` last"), "6");
    assert_eq!(app.ok("checksum table small"), demo.root(LEFT).ok("checksum table small"));
    let refusal = app.query("alter vschema on small add vindex hash (id)").message;
    assert!(refusal.contains("now: a whole table"), "{refusal}");

    demo.add_shards("-40,40-80");
    demo.sh("reshard create commerce split --source-shards -80 --target-shards -40,40-80 --wait");
    demo.switch("reshard switch-traffic commerce split");
    app.ok("insert into small values (null)");
    assert_eq!(demo.primary_of("-40").1.ok("select count(*), max(id) > 6 from small"), "5,1");
}

#[test]
fn a_program_that_would_need_two_shards_is_refused() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    let pinned = r#"{"sharded":true,"tables":{"far":{"pinned":"f0"}}}"#;
    demo.run(&["vschema", "apply", "commerce", &demo.file("v.json", pinned)]);
    for sql in [
        "alter vschema add reference table r",
        "create table r (id int primary key, v int)",
        "create table near (id int auto_increment unique)",
        "create table far (id int auto_increment primary key)",
        "create function nears() returns int return (select count(*) from near)",
        "create procedure add_far() insert into far values (null)",
        "create procedure add_near() insert into near values (null)",
        "create procedure copy() insert into far select * from near",
        "create view shown as select id, nears() n from t",
        "create view mixed as select r.v from r join near using (id)",
        "call add_far()",
        "call add_near()",
        "insert into r values (1, 1)",
        "update mixed set v = 2",
    ] {
        app.ok(sql);
    }
    assert_eq!(
        (counts(&demo, "near"), counts(&demo, "far")),
        (["1", "0"].map(String::from), ["0", "1"].map(String::from))
    );
    assert_eq!(counts(&demo, "r where v = 2"), ["1", "1"]);
    for (sql, words) in [
        ("create table x select n from (select @a := @a + 1 n) d", "computes a variable"),
        ("create temporary table x select last_insert_id(id) from t", "sets the last id"),
        ("call copy()", "pinned elsewhere"),
        ("select nears() from t where id = 4", "needs other shards"),
        ("select nears() from far", "needs other shards"),
        ("select * from shown", "needs other shards"),
        ("update shown set id = id where n = 0", "needs other shards"),
        ("insert into t (id) values (nears() + 39)", "needs other shards"),
        ("update r set v = nears()", "needs other shards"),
        ("load data local infile 'f' into table far (@a) set id = nears()", "needs other shards"),
        ("create trigger g after insert on t for each row call add_near()", "for the rows of `t`"),
        ("create trigger g after insert on far for each row call add_near()", "rows of `far`"),
    ] {
        let message = app.fails(1235, sql);
        assert!(message.contains(words), "{sql}: {message}");
    }

    demo.target("commerce:80-").ok("insert into far values (null)");
    let astray = demo.target("commerce:80-").fails(1235, "insert into near select null");
    assert!(astray.contains("whole on commerce/-80"), "{astray}");
    let mut other = demo.app();
    other.ok("create temporary table x (id int)");
    other.fails(1235, "create table x select id from t");
    other.ok("create table y select @n := @n + 1 n from t, (select @n := 0) start");
    assert_eq!(other.ok("select max(n) = count(*) from y"), "1");

    for alias in [LEFT, RIGHT] {
        demo.root(alias).ok("create trigger g after delete on t for each row delete from near");
    }
    wait_for("the trigger", || app.query("delete from t where id = 99").error);

    // Ids that the gate has given out are not MySQL's to make any more.
    let taken: u64 = app.ok("select next value from near").parse().unwrap();
    wait_for("the counter", || app.query("call add_near()").error);
    assert!(app.query("insert into near values (null)").insert_id > taken);
}

#[test]
fn a_table_whose_query_is_killed_is_dropped_unless_another_client_has_written_to_it() {
    let demo = Demo::with_table();
    let (mut app, mut blocker) = (demo.app(), demo.root(RIGHT));
    let id = app.ok("select connection_id()");
    blocker.ok("begin");
    blocker.ok("update t set v = 1");
    app.send(0x03, b"create table copy select * from t");
    demo.wait_for_lock_wait(RIGHT);
    demo.app().ok(&format!("kill query {id}"));
    assert_eq!(app.reply().error, Some(1317));
    assert_eq!([app.ok("show tables"), app.ok("show vschema tables")], ["t", "t"]);
    assert_eq!(demo.root(RIGHT).ok("show tables"), "t");

    app.send(0x03, b"create table copy select id from t");
    demo.wait_for_lock_wait(RIGHT);
    demo.app().ok("insert into copy values (99)");
    demo.app().ok(&format!("kill query {id}"));
    assert!(app.reply().message.contains("left behind"));
    assert_eq!(app.ok("select id from copy"), "99");
}
