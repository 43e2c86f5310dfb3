//! What the gate reads of a schema, and when.

use crate::support::client::Client;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

const DIGESTS: &str = "performance_schema.events_statements_summary_by_digest";

fn on_both_shards(demo: &Demo, sql: &str) {
    for tablet in [LEFT, RIGHT] {
        demo.root(tablet).ok(sql);
    }
}

/// Waits until the gate has begun so many more polls of this server's counters.
fn wait_for_polls(root: &mut Client, count: u64) {
    let sql = format!(
        "select ifnull(sum(count_star), 0) from {DIGESTS} where query_sample_text like 'SHOW GLOBAL STATUS%Com_(alter%'"
    );
    let mut polls = || root.ok(&sql).parse::<u64>().unwrap();
    let wanted = polls() + count;
    wait_for("the polls", || (polls() >= wanted).then_some(()));
}

#[test]
fn ddl_and_a_missing_table_read_no_other_table() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    let mut root = demo.root(LEFT);
    for number in 0..200 {
        root.ok(&format!("create table other{number} (id int primary key)"));
    }
    let scans = format!(
        "select count(*) from {DIGESTS} where digest_text like '%`information_schema`%' \
         and sum_rows_examined / count_star >= 200"
    );
    wait_for("a sweep, which this count must show", || (root.ok(&scans) != "0").then_some(()));
    // A statement that runs during a poll is followed by a sweep, so one clean round is the proof.
    wait_for("a round that reads no other table", || {
        wait_for_polls(&mut root, 1);
        root.ok(&format!("truncate {DIGESTS}"));
        app.fails(1146, "select * from misspelt");
        for sql in [
            "create table a (id bigint unsigned primary key, foreign key (id) references t (id))",
            "alter table a add v varchar(9)",
            "rename table a to b",
            "insert into b values (1, 'x')",
            "drop table b",
        ] {
            app.ok(sql);
        }
        wait_for_polls(&mut root, 2);
        (root.ok(&scans) == "0").then_some(())
    });
    app.fails(1146, "select * from `\u{1f600}`");
}

#[test]
fn outside_changes_are_noticed_even_if_they_end_long_after_they_start() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    let mut root = demo.root(LEFT);
    // The gate refuses this only once it knows the function, and never asks for it by name.
    on_both_shards(&demo, "create function total() returns int return (select count(*) from t)");
    wait_for("the function", || (app.query("select total()").error == Some(1235)).then_some(()));

    let mut blocker = demo.root(LEFT);
    let mut alterer = demo.root(LEFT);
    let alter = "alter table t add extra int default 7";
    demo.root(RIGHT).ok(alter);
    blocker.ok("lock tables t read");
    alterer.send(0x03, alter.as_bytes());
    demo.wait_for_metadata_lock(LEFT, 1);
    let sweeps = format!(
        "select ifnull(sum(count_star), 0) from {DIGESTS} where digest_text like '%`schemata`%'"
    );
    wait_for("the sweeps to stop", || {
        let before = root.ok(&sweeps);
        wait_for_polls(&mut root, 3);
        (root.ok(&sweeps) == before).then_some(())
    });
    let before = root.ok(&sweeps);
    blocker.ok("unlock tables");
    assert_eq!(alterer.reply().error, None);
    wait_for("a sweep", || (root.ok(&sweeps) != before).then_some(()));
    let gathered = "select a.* from t a, t b where a.id = 2 and b.id = 4";
    wait_for("the column", || (app.ok(gathered) == "2,0,7").then_some(()));
}

#[test]
fn ddl_is_followed_into_the_objects_that_depend_on_it() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    foreign_keys_follow_renames(&mut app);
    programs_come_and_go(&demo, &mut app);
    views_follow_their_tables(&mut app);
}

fn foreign_keys_follow_renames(app: &mut Client) {
    for sql in [
        "create table parent (id int primary key, code int, unique (code))",
        "create table spare like parent",
        "create table child (code int primary key, foreign key (code) references parent (code) on update cascade)",
    ] {
        app.ok(sql);
    }
    app.ok("insert into parent values (1, 4)");
    app.ok("insert into spare values (1, 4)");
    app.ok("insert into child values (4)");
    app.ok("rename table parent to swap, spare to parent, swap to spare");
    app.ok("update parent set code = 1");
    assert_eq!(app.ok("table child"), "4");
    app.ok("update spare set code = 2");
    assert_eq!(app.ok("table child"), "2");
    app.ok("drop table child");
    app.ok("update spare set code = 1");
}

fn programs_come_and_go(demo: &Demo, app: &mut Client) {
    let mut left = demo.target("commerce:-80");
    left.ok("create trigger Tidy before update on t for each row delete from spare");
    demo.target("commerce:80-").ok("create trigger Tidy before update on t for each row do 0");
    app.fails(1235, "update t set v = 1");
    app.ok("drop trigger Tidy");
    app.ok("update t set v = 1");

    app.ok("create function Total() returns int return (select count(*) from t)");
    app.fails(1235, "select total()");
    app.ok("drop function TOTAL");
    app.ok("create function total() returns int return 5");
    assert_eq!(app.ok("select total()"), "5");
    on_both_shards(demo, "create procedure fresh() do 0");
    app.ok("call Fresh()");
}

fn views_follow_their_tables(app: &mut Client) {
    for sql in [
        "create view inner_view as select id, v from t",
        "create view outer_view as select id, v from inner_view",
        "alter table t modify v varchar(9)",
        "update t set v = 'text'",
    ] {
        app.ok(sql);
    }
    assert_eq!(app.ok("select v, count(*) from outer_view group by v"), "text,6");
    app.ok("create or replace view inner_view as select id, v from t where id > 4");
    assert_eq!(app.ok("select count(*) from outer_view"), "2");
    app.ok("drop view outer_view, inner_view");
    assert!(app.fails(1146, "select * from inner_view").contains("inner_view"));
}
