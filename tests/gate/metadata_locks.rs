//! DDL that waits for transactions, and what waits behind it.

use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

#[test]
fn a_deadlock_on_metadata_locks_across_shards_ends_and_the_ddl_goes_through() {
    let demo = Demo::shards(4);
    let mut app = demo.app();
    app.ok("create table t (id int primary key)");
    let rows: Vec<String> = (1..30).map(|id| format!("({id})")).collect();
    app.ok(&format!("insert into t values {}", rows.join(",")));
    let [second, third] = ["40-80", "80-c0"].map(|shard| {
        let id = demo.target(&format!("commerce:{shard}")).ok("select min(id) from t");
        format!("select * from t where id = {id}")
    });
    let mut readers = [&second, &third].map(|sql| {
        let mut reader = demo.app();
        reader.ok("begin");
        reader.ok(sql);
        reader
    });
    app.send(0x03, b"alter table t add c int");
    for tablet in [RIGHT, "zone1-0000000300"] {
        demo.wait_for_metadata_lock(tablet, 1);
    }
    readers[0].send(0x03, third.as_bytes());
    demo.wait_for_metadata_lock("zone1-0000000300", 2);
    assert!(readers[1].fails(1213, &second).contains("across shards"));
    assert_eq!(readers[0].reply().rows.len(), 1);
    readers[0].ok("commit");
    assert_eq!(app.reply().error, None);
    assert_eq!(demo.counter("deadlocks_total"), 1);
}

#[test]
fn a_deadlock_between_a_named_lock_and_a_row_on_another_shard_ends() {
    let demo = Demo::with_table();
    let mut named = demo.app();
    let mut row = demo.app();
    named.ok("do get_lock('job', 0)");
    row.ok("begin");
    row.ok("update t set v = 1 where id = 4");
    named.send(0x03, b"update t set v = 2 where id = 4");
    demo.wait_for_lock_wait(RIGHT);
    row.fails(1213, "select get_lock('job', 1000)");
    assert_eq!(named.reply().affected, 1);
}

#[test]
fn a_drop_that_waits_for_a_transaction_holds_up_no_other_table() {
    let demo = Demo::with_table();
    let [mut reader, mut dropper, mut creator, mut other] = [(); 4].map(|()| demo.app());
    reader.ok("begin");
    reader.ok("select * from t");
    dropper.send(0x03, b"drop table t");
    demo.wait_for_metadata_lock(LEFT, 1);
    creator.send(0x03, b"create table T (k int primary key)");
    for sql in ["create table a (id int primary key)", "rename table a to b", "drop table b"] {
        other.ok(sql);
    }
    // A change of the whole VSchema waits for the DDL, and holds up nobody either.
    other.send(0x03, b"alter vschema add reference table r");
    demo.app().ok("create table c (id int primary key)");
    reader.ok("commit");
    assert_eq!([dropper, creator, other].map(|mut client| client.reply().error), [None; 3]);
    wait_for("the VSchema", || (reader.ok("show vschema tables") == "T c r").then_some(()));
}

#[test]
fn ddl_that_one_shard_has_reaches_the_rest_after_a_hang_up_or_a_cut_connection() {
    let demo = Demo::with_table();
    let has_column = |alias, name: &str| {
        !demo.root(alias).ok(&format!("show columns from t like '{name}'")).is_empty()
    };
    let mut blocker = demo.root(LEFT);
    let mut app = demo.app();
    blocker.ok("lock tables t read");
    app.send(0x03, b"alter table t add a int");
    demo.wait_for_metadata_lock(LEFT, 1);
    wait_for("the other shard", || has_column(RIGHT, "a").then_some(()));
    demo.wait_for_running(RIGHT, "add a", 0);
    demo.cut_connections(RIGHT);
    blocker.ok("unlock tables");
    assert_eq!(app.reply().error, None);
    assert!(has_column(LEFT, "a"));

    let mut second_blocker = demo.root(RIGHT);
    blocker.ok("lock tables t read");
    second_blocker.ok("lock tables t read");
    app.send(0x03, b"alter table t add b int");
    demo.wait_for_metadata_lock(LEFT, 1);
    // This client hangs up after the first, so its end shows that the first one's grace is over.
    let mut witness = demo.app();
    witness.send(0x03, b"do sleep(600)");
    let is_asleep = || {
        let sql = "select 1 from information_schema.processlist where state = 'User sleep'";
        [LEFT, RIGHT].into_iter().any(|alias| !demo.root(alias).ok(sql).is_empty())
    };
    wait_for("the witness to sleep", || is_asleep().then_some(()));
    drop(app);
    blocker.ok("unlock tables");
    drop(witness);
    wait_for("the witness to be killed", || (!is_asleep()).then_some(()));
    second_blocker.ok("unlock tables");
    wait_for("the shards to agree", || {
        (has_column(LEFT, "b") && has_column(RIGHT, "b")).then_some(())
    });
}
