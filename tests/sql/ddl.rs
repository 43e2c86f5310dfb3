//! DDL on several shards at once, and under locks.

use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

fn columns(demo: &Demo, tablet: &str) -> String {
    demo.root(tablet).ok(
        "select group_concat(column_name order by ordinal_position) from information_schema.columns \
         where table_schema = 'commerce' and table_name = 't'",
    )
}

#[test]
fn shards_run_ddl_side_by_side_and_statements_on_one_table_in_one_order() {
    let demo = Demo::with_table();
    let [mut first, mut second, mut other] = [(); 3].map(|()| demo.app());
    let mut blocker = demo.root(LEFT);
    blocker.ok("lock tables t read");
    first.send(0x03, b"alter table t add a int");
    wait_for("the second shard", || (columns(&demo, RIGHT) == "id,v,a").then_some(()));
    second.send(0x03, b"alter table t add b int");
    // Neither of these waits for the ALTER.
    other.ok("alter vschema add reference table r");
    other.ok("create table r (id int primary key)");
    assert_eq!([LEFT, RIGHT].map(|tablet| columns(&demo, tablet)), ["id,v", "id,v,a"]);
    blocker.ok("unlock tables");
    assert_eq!([first.reply().error, second.reply().error], [None; 2]);
    assert_eq!([LEFT, RIGHT].map(|tablet| columns(&demo, tablet)), ["id,v,a,b"; 2]);
}

#[test]
fn a_failure_says_which_shards_have_the_ddl() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    let everywhere = app.query("alter table t add v int");
    assert_eq!(everywhere, demo.root(LEFT).query("alter table t add v int"));
    assert_eq!(app.query("show warnings").rows.len(), 1);
    assert_eq!(app.query("drop table if exists nothing").warnings, 1);
    assert_eq!(app.query("show warnings").rows.len(), 1);

    // The shard that the gate reads schemas from is the one that fails.
    let create = "table n (id int primary key, constraint taken check (id > 0))";
    demo.root(LEFT).ok("create table rival (id int, constraint taken check (id > 0))");
    let partial = app.query(format!("create {create}"));
    assert_eq!(partial.sqlstate, "SG003");
    assert!(partial.message.contains("applied on commerce/80- but failed on commerce/-80"));
    demo.root(LEFT).ok("drop table rival");
    app.ok(&format!("create /*vt+ SHARDS=-80 */ {create}"));
    app.ok("insert into n values (1), (4)");

    for (cut, sqlstate, words) in [
        (&[LEFT][..], "SG003", "is applied on commerce/80- but may be applied on commerce/-80"),
        (&[LEFT, RIGHT], "SG002", "may be applied on commerce/-80, commerce/80-"),
    ] {
        let mut blockers = Vec::from_iter(cut.iter().map(|tablet| demo.root(tablet)));
        for blocker in &mut blockers {
            blocker.ok("lock tables t read");
        }
        app.send(0x03, format!("alter table t comment '{sqlstate}'").as_bytes());
        for tablet in cut {
            demo.wait_for_metadata_lock(tablet, 1);
            demo.cut_connections(tablet);
        }
        let reply = app.reply();
        assert_eq!(reply.sqlstate, sqlstate);
        assert!(reply.message.contains(words), "{}", reply.message);
        drop(blockers);
        let has_it = || demo.root(LEFT).ok("show create table t").contains("SG003");
        if sqlstate == "SG003" {
            wait_for("the gate to finish it", || has_it().then_some(()));
        }
    }
}

#[test]
fn ddl_that_a_shard_refuses_is_finished_once_the_cause_is_mended() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    app.ok("update t set v = -1 where id = 4");
    let change = "table t add constraint positive check (v >= 0), add w varchar(5) default 'é'";
    assert_eq!(app.query(format!("alter {change}")).sqlstate, "SG003");
    demo.wait_for_problem("unfinished_ddl", "commerce/80- lacks DDL that others have");
    assert!(app.query(format!("alter {change}")).message.contains("'positive' is violated"));
    app.ok("update t set v = 0 where id = 4");
    wait_for("the new column", || app.query("select w from t").error.is_none().then_some(()));
    assert_eq!(app.ok("select distinct w from t"), "é");
    // A script that finishes it by hand comes too late, and goes on.
    app.ok(&format!("alter /*vt+ SHARDS=80- */ {change}"));
    assert!(!demo.status()["problems"].to_string().contains("unfinished_ddl"));
}

#[test]
fn ddl_under_table_locks_waits_neither_for_a_view_nor_for_other_ddl() {
    let demo = Demo::with_table();
    let [mut app, mut other] = [(); 2].map(|()| demo.app());
    let mut root = demo.root(LEFT);
    app.ok("alter table t add mood enum('\u{1f600}', 'b')");
    app.ok("create view high as select id from t where id > 4");
    let timeouts = "select sum(sum_errors) from performance_schema.events_statements_summary_global_by_event_name \
        where event_name in ('statement/sql/show_create_table', 'statement/sql/create_table')";
    let before = root.ok(timeouts);
    app.ok("lock tables t write");
    app.ok("alter table t disable keys");
    // This has the gate read the view while MySQL would make it wait.
    other.fails(1146, "select * from high, misspelt");
    app.ok("alter table t add a int");
    other.send(0x03, b"alter table t add c int");
    for tablet in [LEFT, RIGHT] {
        demo.wait_for_metadata_lock(tablet, 1);
    }
    app.ok("alter table t add b int");
    app.ok("alter table t enable keys");
    app.ok("unlock tables");
    assert_eq!(other.reply().error, None);
    assert_eq!(app.ok("select count(*) from high"), "2");
    assert_eq!([LEFT, RIGHT].map(|tablet| columns(&demo, tablet)), ["id,v,mood,a,b,c"; 2]);
    assert_eq!(root.ok(timeouts), before);
}

#[test]
fn a_unique_key_that_is_finished_later_is_checked_across_shards() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    app.ok("create table u (id int primary key, v int, w int, k int unique)");
    app.ok("insert into u (id, v, w) values (1, 7, 0), (4, 7, -1)");
    // The check of a key whose column changes comes after the DDL.
    let change = "alter table u modify v bigint, add unique (v), add check (w >= 0)";
    assert_eq!(app.query(change).sqlstate, "SG003");
    app.ok("update u set w = 0");
    wait_for("the keys to be relaxed", || {
        (demo.root(RIGHT).ok("show create table u").contains("bigint")
            && app.ok("select id from u where v = 7") == "1 4"
            && app.query("vexplain select id from u where k = 7").rows.len() == 2)
            .then_some(())
    });
}
