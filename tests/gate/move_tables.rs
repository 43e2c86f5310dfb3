//! Tables that move to another keyspace.

use crate::support::client::{APP, Client, Login, integers};
use crate::support::consumer::Consumer;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{FIRST, LEFT};
use crate::support::plans::unsharded;
use crate::support::scribes::{self, Scribes};

const TARGET: &str = "zone1-0000000200";
const STANDBYS: &str = "show databases like '\\_shardgate\\_%'";

#[test]
fn a_table_moves_to_a_sharded_keyspace_and_back_while_its_old_name_serves() {
    let demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    let mut app = demo.app();
    for sql in
        [scribes::TABLE, "create table stays (id int primary key)", "insert into stays values (1)"]
    {
        app.ok(sql);
    }
    demo.add_keyspace("notes", 2);
    let scribes = Scribes::start([demo.app(), demo.app()]);
    let prepared = app.prepare("select count(*) >= ? from note").unwrap();
    let mut stream = Consumer::from_now(&demo.config(), 1, &[]);
    demo.sh("move-tables create notes w --source-keyspace commerce --tables note --wait");
    assert!(demo.sh("status").contains("moves note from commerce"));
    demo.target("notes").ok("select count(*) from note");
    assert!(app.fails(1105, "alter table note add x int").contains("workflow `w`"));
    app.ok("alter table stays add x int");
    demo.sh("vdiff notes w");

    demo.refuses(
        "move-tables switch-traffic notes w --tablet-types primary",
        "would stay on keyspace commerce",
    );
    demo.sh("move-tables switch-traffic notes w --tablet-types replica");
    let mut reader = demo.target("commerce@replica");
    assert!(app.ok("vexplain workflow w select 1 from note").starts_with("notes,scatter"));
    // Only the copy has this row.
    let mut target = demo.root_in(TARGET, "notes");
    let copy = target.ok(STANDBYS);
    target.ok(&format!("insert into {copy}.note values (-1, 0, 0, 'only here')"));
    wait_for("the copy's row", || {
        (reader.ok("select id from note, (select id one from stays) s where tag = 'only here'")
            == "-1")
            .then_some(())
    });
    assert_eq!(app.ok("select count(*) from note where id < 0"), "0");
    target.ok(&format!("delete from {copy}.note where id = -1"));
    assert_eq!(app.ok("show databases like '%shardgate%'"), "");

    // A transaction on another table neither waits nor is in the way.
    let mut other = demo.app();
    other.ok("begin");
    other.ok("update stays set x = 1");
    for direction in ["switch", "reverse", "switch"] {
        demo.switch(&format!("move-tables {direction}-traffic notes w"));
        scribes.wait_for_progress();
        demo.sh("vdiff notes w");
        assert_eq!(app.execute(prepared, 0, &integers(&[0], true))[0].error, None);
        reader.ok("select count(*) from commerce.note");
        assert_eq!(demo.root(LEFT).ok("show tables like 'note'").is_empty(), direction == "switch");
    }
    other.ok("commit");
    while stream.line().is_some_and(|line| !line.contains("\"error\"")) {}
    assert!(stream.finish().1.contains("has moved the rows of `note`"));

    demo.refuses("move-tables cancel notes w", "reverse-traffic");
    demo.sh("move-tables complete notes w");
    scribes.audit(&mut demo.target("notes"));
    assert_eq!([demo.root(LEFT).ok(STANDBYS), target.ok(STANDBYS)], ["", ""]);
    demo.wait_for_replicas(&[FIRST]);
    let joined = "select count(*) from note join stays on stays.id = 1";
    assert_eq!(app.ok(joined), demo.target("notes").ok("select count(*) from note"));
    app.ok("alter table note add x int");
    assert!(app.ok("show columns from note").contains("x,int"));
    demo.sh("move-tables drop-routes commerce");
    app.fails(1146, "select * from note");
}

#[test]
fn a_whole_database_leaves_its_server_with_its_programs() {
    let mut demo = unsharded();
    let mut app = demo.app();
    for sql in [
        "create table parent (id int auto_increment primary key, v int)",
        "create table child (id int primary key, parent int, foreign key (parent) references parent (id) on delete cascade)",
        "create table log (v int)",
        "create trigger logged after insert on parent for each row insert into log values (new.v)",
        "create view big as select id from parent where v > 1",
        "create function twice(v int) returns int deterministic return 2 * v",
        "create function parents() returns int reads sql data return (select count(*) from parent)",
        "create procedure add_parent(v int) insert into parent (v) values (twice(v))",
        "create event tick on schedule every 1 hour starts now() + interval 30 minute do delete from log where v < 0",
        "insert into parent (v) values (1), (2), (3)",
        "insert into child values (1, 1), (2, 2)",
        "delete from parent where id = 3",
    ] {
        app.ok(sql);
    }
    demo.add_keyspace("own", 1);
    demo.configure("", "[[accounts]]\nuser = \"old\"\npassword = \"app\"\nkeyspaces = { commerce = \"read_write\" }");
    let (mut app, create) = (demo.app(), "move-tables create own w --source-keyspace commerce");
    let refusal =
        demo.refused(&Vec::from_iter(format!("{create} --tables parent,nothing").split(' ')));
    for words in [
        "no table `nothing`",
        "foreign key `child_ibfk_1`",
        "trigger `logged` needs `log`",
        "account `old`",
    ] {
        assert!(refusal.contains(words), "{words}: {refusal}");
    }
    demo.refuses(&format!("{create} --all-tables --strict"), "account `old`");
    let mut target = demo.root_in(TARGET, "own");
    demo.sh(&format!("{create} --all-tables --wait"));
    demo.sh("move-tables cancel own w");
    assert_eq!(
        target.ok("select count(*) from information_schema.routines where routine_schema = 'own'"),
        "0"
    );
    assert_eq!(target.ok(STANDBYS), "");

    demo.sh(&format!("{create} --all-tables --wait"));
    app.ok("delete from parent where id = 1");
    let events = "select group_concat(status) from information_schema.events";
    for (round, direction) in ["switch", "reverse", "switch"].into_iter().enumerate() {
        demo.switch(&format!("move-tables {direction}-traffic own w"));
        app.ok("call add_parent(5)");
        let id = 4 + round;
        assert_eq!(app.ok("select max(id), twice(1) from big"), format!("{id},2"));
        app.ok(&format!("insert into child values ({id}, {id})"));
        app.ok(&format!("delete from parent where id = {id}"));
        assert_eq!(
            app.ok("select parents(), (select count(*) from child), (select count(*) from log)"),
            format!("1,1,{id}")
        );
        assert_eq!(app.ok("select parents()"), "1");
        demo.sh("vdiff own w");
        let views = "show tables like 'big'";
        let expected = if direction == "switch" { ["", "big"] } else { ["big", ""] };
        assert_eq!([demo.root(LEFT).ok(views), target.ok(views)], expected);
        assert!(app.ok("show columns from log from commerce").starts_with("v,int"));
        assert_eq!(target.ok(events) == "ENABLED", direction == "switch");
        assert_eq!(demo.root(LEFT).ok(events) == "ENABLED", direction == "reverse");
    }
    demo.sh("move-tables complete own w --keep-sources");
    assert_eq!(demo.root(LEFT).ok("show tables"), "");
    let old = &mut Client::connect(demo.port, Login { user: "old", ..APP }).unwrap();
    old.fails(1044, "select * from parent");

    // They come back by a move of their own.
    demo.sh("move-tables create commerce home --source-keyspace own --all-tables --wait");
    demo.switch("move-tables switch-traffic commerce home");
    demo.sh("move-tables complete commerce home");
    assert_eq!(
        [old.ok("select * from big"), demo.target("own").ok("select * from big")],
        ["2", "2"]
    );
}

#[test]
fn a_switch_that_a_failover_has_lost_is_made_again() {
    let demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    demo.app().ok("create table t (id int primary key)");
    demo.app().ok("insert into t values (1)");
    demo.add_keyspace("own", 1);
    demo.sh("move-tables create own w --source-keyspace commerce --tables t --wait");
    demo.switch("move-tables switch-traffic own w");
    // As on a replica that lacks the last RENAME.
    let lose = |alias: &str| {
        let mut target = demo.root_in(alias, "own");
        let standby = target.ok(STANDBYS);
        target.ok(&format!("rename table t to {standby}.t"));
    };
    let wait = || {
        wait_for("the table", || demo.app().query("select * from t").error.is_none().then_some(()))
    };
    lose(TARGET);
    demo.sh("reparent planned own/0");
    wait();
    lose("zone1-0000000201");
    demo.refuses("move-tables complete own w", "a failover has lost");
    wait();
    demo.sh("move-tables complete own w");
    assert_eq!(demo.app().ok("select * from t"), "1");
}
