//! Which shards a read by a unique key or a lookup asks, and how the entries behind that stay right.

use std::collections::BTreeSet;

use crate::support::client::Client;
use crate::support::demo::{Demo, wait_for};
use crate::support::gates::{Gate, move_to_etcd, store};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::relay::Relay;

const PEOPLE: &str =
    "create table person (id int primary key, mail varchar(20) unique, city varchar(20))";
const ENTRIES: &str = "select count(*) from _shardgate.lookup_v1";

/// Each has a mail of their own, and shares a city with one other.
fn add_people(app: &mut Client, count: usize) {
    let rows = Vec::from_iter((0..count).map(|id| format!("({id}, 'm{id}', 'c{}')", id / 2)));
    app.ok(&format!("insert into person values {}", rows.join(",")));
}

fn primaries(demo: &Demo) -> Vec<Client> {
    let shards = demo.app().ok("show vitess_shards");
    shards.split(' ').map(|name| demo.primary_of(name.split_once('/').unwrap().1).1).collect()
}

fn sum(primaries: &mut [Client], sql: &str) -> usize {
    primaries.iter_mut().map(|own| own.ok(sql).parse::<usize>().unwrap()).sum()
}

/// The result of a statement, and the numbers of the shards on which it has used `person`.
fn asked(app: &mut Client, primaries: &mut [Client], sql: &str) -> (String, BTreeSet<usize>) {
    // A lock is counted before the reply is sent, and a statement only afterwards.
    let uses = "select ifnull(sum(count_star), 0) from performance_schema.table_lock_waits_summary_by_table \
        where object_schema = 'commerce' and object_name = 'person'";
    let before = Vec::from_iter(primaries.iter_mut().map(|own| own.ok(uses)));
    let result = app.ok(sql);
    (result, (0..primaries.len()).filter(|&at| primaries[at].ok(uses) != before[at]).collect())
}

/// Checks that each statement asks just the shards that have rows for its condition.
#[track_caller]
fn assert_narrow(demo: &Demo, statements: &[&str]) {
    let (app, primaries) = (&mut demo.app(), &mut primaries(demo));
    for sql in statements {
        let condition = sql.split_once("where ").unwrap().1;
        let found = primaries
            .iter_mut()
            .map(|own| own.ok(&format!("select 1 from person where {condition}")));
        let wanted = BTreeSet::from_iter(
            found.enumerate().filter(|(_, rows)| !rows.is_empty()).map(|own| own.0),
        );
        assert!(!wanted.is_empty(), "{sql}");
        assert_eq!(asked(app, primaries, sql).1, wanted, "{sql}");
    }
}

#[test]
fn an_equality_asks_only_the_shards_that_have_the_rows() {
    let mut demo = Demo::shards(4);
    let mut app = demo.app();
    app.ok(PEOPLE);
    add_people(&mut app, 40);
    assert_eq!(app.query("alter vschema on person add vindex lookup (city)").warnings, 0);
    app.ok("update person set city = 'new' where mail = 'm11'");
    let shards = &mut primaries(&demo);
    let stored = "select count(*) from _shardgate.lookup_v1 where slot = ''";
    wait_for("the entries", || (sum(shards, stored) == 40).then_some(()));
    // A new gate remembers nothing.
    demo.configure("", "[routing]\nallow_scatter = false");
    assert_narrow(
        &demo,
        &[
            "select * from person where mail = 'M7'",
            "select * from person where mail = 'm8' order by city limit 1",
            "select count(*) from person where mail = 'm9'",
            "select id from person where mail in ('m1', 'm4')",
            "select id from person where mail = 'm10' for update",
            "update person set city = city where mail = 'm11'",
            "select id from person where city = 'NEW'",
            "select max(id) from person where city in ('c1', 'c3')",
            "delete from person where mail = 'm12'",
            "delete from person where mail in ('m14', 'm15')",
        ],
    );
    let mut app = demo.app();
    assert_eq!(
        app.ok("vexplain select * from person where mail = 'm4'").matches("commerce").count(),
        1
    );
    assert_eq!(asked(&mut app, shards, "select id from person where city = 'nowhere'").1.len(), 1);
    // Under REPEATABLE READ it must lock the value's gap wherever a row could come.
    let locking = "select /*vt+ ALLOW_SCATTER */ id from person where city = 'c1' for update";
    assert_eq!(asked(&mut app, shards, locking).1.len(), 4);

    // A unique key's entries are only hints. A wrong one costs one scatter, which mends it.
    shards[0].ok("insert into person values (1001, 'past', 'past')");
    let own = shards
        .iter_mut()
        .position(|own| own.ok("select id from person where id = 4") == "4")
        .unwrap();
    shards[own].ok("update person set mail = 'm1' where id = 4");
    shards[0].ok("delete from person where id = 1");
    for (mail, id) in [("past", "1001"), ("m1", "4")] {
        let sql = format!("select id from person where mail = '{mail}'");
        let counts = [(); 2]
            .map(|()| asked(&mut app, shards, &sql))
            .map(|(found, asked)| (found, asked.len()));
        assert_eq!(counts, [(id.into(), 4), (id.into(), 1)]);
    }
    shards[0].ok("update person set id = 1 where id = 1001");
    let report = String::from_utf8(demo.command(&["doctor"]).stdout).unwrap();
    assert!(report.contains("1 of 37 rows of `person` have no entry for `city`"), "{report}");

    // The next pass adds what is missing, and sweeps away what no row needs.
    demo.sh("keys enforce commerce --wait");
    assert_eq!(app.ok("select id from person where city = 'past'"), "1");
    let needed = sum(shards, "select count(*) + count(distinct city) from person");
    wait_for("the sweep", || (sum(shards, ENTRIES) == needed).then_some(()));
    assert!(!demo.sh("doctor").contains("entry"));
    assert!(demo.sh("keys status commerce").contains("`person` has a lookup on `city`"));
    app.ok("alter vschema on person drop vindex lookup (city)");
    app.fails(1235, "select id from person where city = 'c1'");
}

#[test]
fn entries_follow_a_split_and_the_way_back() {
    let demo = Demo::shards(1);
    let mut app = demo.app();
    app.ok(PEOPLE);
    app.ok("alter vschema on person add vindex lookup (city)");
    app.ok("alter vschema on cell add vindex multicol (x, y)");
    app.ok("create table cell (x int, y int, primary key (y, x))");
    app.ok("insert into cell values (1, 4), (4, 1), (4, 4)");
    add_people(&mut app, 40);
    demo.add_shards("-80,80-");
    demo.sh("reshard create commerce split --source-shards 0 --target-shards -80,80- --wait");
    let targets = &mut ["-80", "80-"].map(|shard| demo.primary_of(shard).1);
    let hints = "select count(*) from _shardgate.lookup_v1 where slot = ''";
    wait_for("the table", || {
        targets.iter_mut().all(|own| own.query(hints).error.is_none()).then_some(())
    });
    wait_for("the targets' entries", || (sum(targets, hints) == 40).then_some(()));
    assert_eq!(targets.each_mut().map(|own| own.ok("select count(*) from cell")), ["1", "2"]);
    let reads =
        ["select id from person where mail = 'm4'", "select id from person where city = 'c1'"];
    for _ in 0..2 {
        demo.switch("reshard switch-traffic commerce split");
        assert_eq!(app.ok("select count(*) from person where city = 'c5'"), "2");
        demo.sh("keys status commerce --wait");
        assert_narrow(&demo, &reads);
        demo.sh("vdiff commerce split");
        demo.switch("reshard reverse-traffic commerce split");
        // One shard makes no entries, so those that the targets have are not complete any more.
        app.ok("update person set city = 'c5' where city = 'c6'");
        app.ok("delete from person where id in (10, 11)");
    }
    demo.switch("reshard switch-traffic commerce split");
    demo.sh("keys status commerce --wait");
    assert_eq!(app.ok("show tables"), "cell person");
    targets.iter_mut().for_each(|own| drop(own.ok("delete from _shardgate.lookup_v1")));
    demo.refuses("vdiff commerce split", "lack their entry");
}

#[test]
fn a_new_lookup_waits_for_open_writes_and_stops_a_gate_that_has_not_heard_of_it() {
    let mut demo = Demo::shards(2);
    demo.app().ok(PEOPLE);
    demo.app().ok("create table visit (id int auto_increment primary key)");
    let etcd = move_to_etcd(&mut demo);
    let first = Gate::start(&demo, &store(&etcd));
    first.settle(1);
    let relay = Relay::to(etcd.port);
    let second =
        Gate::start(&demo, &store(&etcd).replace(&etcd.port.to_string(), &relay.port.to_string()));
    first.settle(2);
    let (mut app, mut open, mut stale) = (first.app(), first.app(), second.app());
    stale.ok("insert into person values (1, 'a', 'Oslo')");
    stale.ok("insert into visit values ()");
    open.ok("begin");
    open.ok("insert into person values (4, 'b', 'Oslo')");
    relay.set_cut(true);
    assert_eq!(app.query("alter vschema on person add vindex lookup (city)").warnings, 1);
    assert!(
        first.run(&["keys", "status", "commerce"]).contains("`person`: waiting to build entries")
    );
    assert!(
        stale.query("insert into person values (6, 'c', 'Bern')").message.contains("has not heard")
    );
    assert!(stale.query("insert into visit values (), ()").message.contains("has not heard"));
    assert_eq!(stale.ok("select id from person where city = 'Oslo'"), "1");
    open.ok("commit");
    first.run(&["keys", "status", "commerce", "--wait"]);
    assert_eq!(app.ok("select id from person where city = 'oslo' order by id"), "1 4");
    relay.set_cut(false);
    wait_for("the gate to hear", || {
        stale.query("insert into person values (6, 'c', 'Bern')").error.is_none().then_some(())
    });
    assert_eq!(stale.query("insert into visit values ()").insert_id, 2, "a stale plan costs no id");
    let shards = &mut [LEFT, RIGHT].map(|alias| demo.root(alias));
    assert_eq!(
        asked(&mut app, shards, "select id from person where city = 'Bern'"),
        ("6".into(), [1].into())
    );
}

#[test]
fn a_program_that_is_not_proved_to_stay_on_one_shard_is_refused() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    for sql in [
        PEOPLE,
        "create table a (id int primary key, v int)",
        "create table small (id tinyint primary key)",
        "create table numbered (id int auto_increment primary key)",
        "create function v_of(k int) returns int reads sql data return (select v from a where id = k)",
        "create procedure set_to_4(out k int) set k = 4",
        "create table b (id int primary key, v int, u int unique)",
        "create trigger tied after update on b for each row update a set v = new.v where id = new.id",
        "create trigger early before insert on b for each row update a set v = 0 where id = new.id",
        "create view pair as select person.mail, a.v from person join a using (id)",
        "insert into a values (1, 4), (4, 1)",
        "insert into b values (1, 1, 1)",
    ] {
        app.ok(sql);
    }
    for body in [
        "select * from a where v = k",
        "select * from a where id = k + 1",
        "select * from a where id = k or id = j",
        "select * from a where id = 1",
        "select * from a where id = @k",
        "select * from a where id = k union all select * from a",
        "select * from a join b using (v) where a.id = k",
        "begin declare id int default k; select * from a where id = k; end",
        "begin declare k int default 4; select * from a where id = k; end",
        "begin set j = 0, k = 4; select * from a where id = k; end",
        "begin select 1, 4 into j, k; select * from a where id = k; end",
        "begin call set_to_4(k); select * from a where id = k; end",
        "begin select * from a where id = k; select v_of(j); end",
        "begin if v_of(k + 3) then select 1; end if; end",
        "begin select 'it''s'; delete from a; select 'it''s'; end",
        "update a set id = j where id = k",
        "insert into a values (k, 0), (j, 0)",
        "insert into a select v, id from a where id = k",
        "insert into a select k, count(*) from b",
        "insert ignore into small values (k)",
        "insert into numbered values (k)",
        "insert into person values (k, 'm', 'c')",
        "begin select * from a where id = k; call p(k, j); end",
    ] {
        app.ok(&format!("create procedure p(k int, j int) {body}"));
        let reply = app.query("call p(1, 4)");
        assert_eq!(reply.error, Some(1235), "{body}: {}", reply.message);
        app.ok("drop procedure p");
    }
    app.ok("create procedure add_person() insert into person values (1, 'm', 'c')");
    for sql in [
        "select v_of(1), v_of(4)",
        "select v_of(1.5)",
        "select v_of(1) from a",
        "select v_of(v) from a",
        "select v as id from a having v_of(id) > 1",
        "select v id from a order by v_of(id)",
        "select v_of(a.id) from a join b using (v)",
        "insert into a values (6, v_of(1))",
        "update b set id = 4",
        "insert into b values (4, 0, 1) on duplicate key update v = 2",
        "create trigger x after insert on a for each row delete from b where id = new.v",
        "create trigger x after insert on a for each row insert into numbered values ()",
    ] {
        let reply = app.query(sql);
        assert_eq!(reply.error, Some(1235), "{sql}: {}", reply.message);
    }
    app.ok(
        "create procedure copy_people() begin create temporary table few select * from person; \
         insert into person select * from few; end",
    );
    let mut left = demo.target("commerce:-80");
    for sql in ["call add_person()", "call copy_people()", "update pair set mail = 'm'"] {
        assert!(left.fails(1235, sql).contains("keys relax"));
    }
    assert_eq!(app.ok("select * from a order by id"), "1,0 4,1");
}

#[test]
fn an_alter_that_makes_duplicates_on_different_shards_says_so_and_hides_no_row() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    for (change, value) in
        [("modify u int", 1), ("drop column u, add column u decimal(3,1) default 5", 5)]
    {
        app.ok("create table t (id int primary key, u decimal(3,1), unique u (u))");
        app.ok("insert into t values (1, 1.1), (4, 1.2)");
        assert!(app.fails(1062, &format!("alter table t {change}")).contains("keys enforce"));
        assert_eq!(app.ok(&format!("select id from t where u = {value} order by id")), "1 4");
        demo.refuses("keys enforce commerce", &value.to_string());
        app.ok("delete from t where id = 4");
        demo.sh("keys enforce commerce");
        app.fails(1062, &format!("insert into t values (4, {value})"));
        app.ok("drop table t");
    }
}
