//! Locks across shards, and reads that leave the primaries or their keyspace.

use crate::support::client::{APP, Client, Login};
use crate::support::demo::{Demo, wait_for};
use crate::support::gates::{Gate, move_to_etcd, store};
use crate::support::harness::RIGHT;

#[test]
fn a_deadlock_across_shards_rolls_back_one_side() {
    let demo = Demo::with_table();
    // The first statements of the two, and then what each waits for.
    for [left, right, to_right, to_left] in [
        [
            "update t set v = v + 1 where id = 1",
            "update t set v = v + 1 where id = 4",
            "update t set v = v + 1 where id = 4",
            "update t set v = v + 1 where id = 1",
        ],
        [
            "insert into t values (9, 1)",
            "update t set v = v + 1 where id = 6",
            "update t set v = v + 1 where id = 6",
            "select * from t where id in (6, 9) order by id for update",
        ],
        [
            "update t set v = v + 1 where id = 2",
            "update t set v = v + 1 where id = 4",
            "update t set v = v + 1 where id in (3, 4) order by id desc limit 1",
            "delete from t where id = 2",
        ],
    ] {
        let (mut first, mut second) = (demo.app(), demo.app());
        let before: u64 = first.ok("select sum(v) from t").parse().unwrap();
        for (client, sql) in [(&mut first, left), (&mut second, right)] {
            client.ok("set innodb_lock_wait_timeout = 1000");
            client.ok("begin");
            client.ok(sql);
        }
        first.send(0x03, to_right.as_bytes());
        demo.wait_for_lock_wait(RIGHT);
        assert!(second.fails(1213, to_left).contains("across shards"));
        assert_eq!(second.query("do 0").status & 1, 0, "its transaction is over");
        assert_eq!(first.reply().affected, 1);
        first.ok("commit");
        assert_eq!(second.ok("select sum(v) from t"), (before + 2).to_string());
    }
    assert!(demo.http("GET /metrics", "").contains("shardgate_deadlocks_total 3"));
    gathered_writes_lose_no_update(&demo);
}

fn gathered_writes_lose_no_update(demo: &Demo) {
    demo.app().ok("update t set v = 0");
    std::thread::scope(|scope| {
        for mut app in [demo.app(), demo.app(), demo.app()] {
            scope.spawn(move || {
                (0..20).for_each(|_| drop(app.ok("update t set v = v + 1 order by id limit 5")))
            });
        }
    });
    assert_eq!(demo.app().ok("select v, count(*) from t group by v"), "0,2 60,5");
}

#[test]
fn gathers_run_on_replicas_for_readers_and_between_keyspaces() {
    let mut demo = Demo::start(&["--replicas", "1"]);
    let reader =
        "[[accounts]]\nuser = 'reader'\npassword = 'r'\nkeyspaces = { commerce = 'read_only' }";
    demo.configure("pool_size = 1", reader);
    let (mut app, mut replica) = (demo.app(), demo.target("commerce@replica"));
    let join =
        "select count(*), count(distinct a.sku) from orders a join orders b on a.id = b.quantity";
    let answer = app.ok(join);
    wait_for("the replicas", || (replica.query(join).text() == answer).then_some(()));
    replica.fails(1290, "delete from orders order by id limit 1");
    app.ok("begin");
    app.ok("update orders set quantity = 0");
    assert_eq!(app.ok(join), "0,0", "a transaction that has the whole pool can gather");
    assert_eq!(replica.ok(join), answer);
    app.ok("rollback");
    let mut reader =
        Client::connect(demo.port, Login { user: "reader", password: "r", ..APP }).unwrap();
    assert_eq!(reader.ok(join), answer);
    for sql in [
        "delete from orders order by id limit 1",
        "insert into customer (email) select sku from orders",
        "alter vschema add reference table x",
        "select next value from customer",
    ] {
        reader.fails(1142, sql);
    }

    demo.add_blog("zone1-0000000101");
    app.ok("create table blog.customer (id int primary key, title varchar(50))");
    assert_eq!(
        app.query("insert into blog.customer select id, city from customer where id in (1, 4)")
            .affected,
        2
    );
    let both = "select commerce.customer.id, title from commerce.customer join blog.customer on title = city and blog.customer.id = 4 where commerce.customer.id < 9";
    assert_eq!(app.ok(both), "4,Lisbon 8,Lisbon");
    let prepared = app.prepare(&both.replace('9', "?")).unwrap();
    assert_eq!(
        app.execute(prepared, 0, &crate::support::client::integers(&[5], true))[0].rows.len(),
        1
    );
    assert_eq!(app.query("update customer c join blog.customer b using (id) set c.city = 'Bern', b.title = c.email").affected, 4);
    assert_eq!(demo.target("blog").ok("select count(*) from customer b join commerce.customer c on title = email and city = 'Bern'"), "2");
    reader.fails(1044, both);

    app.ok("create table blog.seq (id int primary key, next_id bigint, cache bigint) comment 'vitess_sequence'");
    app.ok("insert into blog.seq values (0, 100, 10)");
    app.ok("alter vschema add sequence blog.seq");
    app.ok("begin");
    assert_eq!(app.ok("select next 5 values from blog.seq"), "100");
    app.ok("rollback");
    assert_eq!(app.ok("select next value from blog.seq"), "105");
    app.ok("alter vschema on customer add auto_increment id using blog.seq");
    let next: u64 = app.ok("select next 2 values from blog.seq").parse().unwrap();
    assert_eq!(app.query("insert into customer (email) values ('x')").insert_id, next + 2);
}

#[test]
fn a_deadlock_between_two_gates_ends_at_the_lock_timeout() {
    let mut demo = Demo::with_table();
    let etcd = move_to_etcd(&mut demo);
    let gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    let [mut first, mut second] = gates.each_ref().map(Gate::app);
    for (client, id, seconds) in [(&mut first, 1, 1000), (&mut second, 4, 3)] {
        client.ok(&format!("set innodb_lock_wait_timeout = {seconds}"));
        client.ok("begin");
        client.ok(&format!("update t set v = 1 where id = {id}"));
    }
    first.send(0x03, b"update t set v = 2 where id = 4");
    demo.wait_for_lock_wait(RIGHT);
    second.fails(1205, "update t set v = 2 where id = 1");
    second.ok("rollback");
    assert_eq!(first.reply().affected, 1);
}
