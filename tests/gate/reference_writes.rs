//! Writes to a reference table leave its copies equal.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::client::APP;
use crate::support::demo::Demo;
use crate::support::harness::{LEFT, RIGHT};
use crate::support::process::StopOnDrop;
use crate::support::twins::Twins;

#[track_caller]
fn assert_equal_copies(demo: &Demo) {
    let [left, right] = [LEFT, RIGHT].map(|tablet| demo.root(tablet).ok("table r"));
    assert_eq!(left, right);
}

#[test]
fn searching_writes_under_read_committed_miss_no_row_on_any_shard() {
    const SESSION: &str = "set session transaction isolation level read committed";
    const NEXT: &str = "set transaction isolation level read committed";
    const UPDATE: &str = "update r set v = v + 1";
    let demo = Demo::shards(2);
    let mut app = demo.app();
    app.ok("alter vschema add reference table r");
    app.ok("create table r (id int primary key, v int)");
    for statements in [
        &[SESSION, UPDATE][..],
        &[NEXT, UPDATE],
        &[SESSION, "begin", UPDATE, "commit"],
        &[SESSION, "set autocommit = 0", "delete from r where id % 3 = 0", "commit"],
        &[SESSION, "begin", "replace into r select -1, count(*) from r", "commit"],
    ] {
        app.ok("delete from r");
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _stop = StopOnDrop(&is_done);
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    let mut searcher = demo.app();
                    for sql in statements {
                        searcher.ok(sql);
                    }
                }
            });
            let insert = |first: u32| {
                let mut inserter = demo.app();
                scope.spawn(move || {
                    inserter.ok(SESSION);
                    for id in first..first + 100 {
                        inserter.ok(&format!("insert into r values ({id}, 0)"));
                    }
                })
            };
            let outcomes = [insert(0), insert(100)].map(|inserter| inserter.join());
            assert!(outcomes.iter().all(Result::is_ok));
        });
        assert_equal_copies(&demo);
    }
}

#[test]
fn ignore_skips_a_row_on_all_shards_if_it_has_children_on_any() {
    let (sharded, plain) = (Demo::shards(2), Demo::shards(1));
    sharded.app().ok("alter vschema add reference table r");
    let mut twins = Twins::new(&sharded, &plain, APP);
    twins.agree("create table r (id int primary key, code int unique)");
    twins.gate.ok(
        "create table c (id int primary key, parent int, foreign key (parent) references r (code))",
    );
    twins.plain.ok(
        "create table c (id int primary key, parent int, foreign key (parent) references r (code))",
    );
    twins.agree("insert into r values (1, 1), (2, 2), (3, 3), (4, 4), (5, 5)");
    // Code 1 has a child on the left shard, 2 on the right, and 3 on both.
    twins.agree("insert into c values (1, 1), (4, 2), (2, 3), (6, 3)");
    for rows in [
        "values (1, 0)",
        "values (1, 0), (2, 0)",
        "select id, 0 from c",
        "select * from (table r) s",
    ] {
        let sql = format!("insert ignore into r {rows} on duplicate key update code = r.id + 20");
        twins.agree(&sql);
        twins.agree("select * from r");
        twins.agree("update r set code = 4 where id = 4");
    }
    twins.agree("insert ignore into r values (5, 0) on duplicate key update code = 6");
    for sql in [
        "update ignore r set code = code + 10",
        "begin",
        "delete ignore from r where id < 5",
        "commit",
        "delete low_priority ignore r from r",
    ] {
        twins.agree(sql);
        twins.agree("select * from r");
    }
    assert_eq!(twins.gate.ok("select id from r"), "1 2 3");
    assert_equal_copies(&sharded);
}

#[test]
fn no_spelling_gives_each_copy_a_value_of_its_own() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    app.ok("alter vschema add reference table r");
    app.ok("create table r (id int primary key, v bigint, token char(36) default (uuid()))");
    app.ok("insert into r values (1, 0, 'a'), (2, 0, 'b')");
    app.ok("create function own_id() returns bigint no sql return @@server_id");
    app.ok("update r set v = own_id()");
    app.fails(1235, "update r set token := default");
    app.fails(1235, "delete from r where id in (select * from (select 1 order by 1) one) limit 1");
    assert_equal_copies(&demo);
    app.ok("create trigger stamp before update on r for each row set new.v = @@server_id");
    app.fails(1235, "update r set token = 'c'");
    assert_equal_copies(&demo);
}
