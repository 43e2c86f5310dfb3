//! DDL and AUTO_INCREMENT on a sharded keyspace.

use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

#[test]
fn ddl_keeps_the_vschema_true_and_says_what_it_cannot_promise() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    app.fails(1064, "create table broken (a int,)");
    assert_eq!(app.query("create table u (a int, b int, t_id bigint unsigned, primary key (b, a), unique (a), foreign key (t_id) references t (id))").warnings, 0);
    app.ok("rename table u to w");
    assert_eq!(demo.sh("keys status commerce").matches("of `w` is enforced across").count(), 2);
    app.ok("alter table w rename column b to c");
    assert_eq!(app.ok("show vschema vindexes on w"), "c,hash,hash,,");
    app.ok("drop table w");
    assert_eq!(app.ok("show vschema tables"), "t");
    for harmful in [
        "alter table t modify id varchar(20)",
        "alter table t drop id",
        "create trigger g before insert on t for each row set new.id = 1",
    ] {
        app.fails(1235, harmful);
    }

    demo.root(RIGHT).ok("alter table t add extra int");
    assert!(app.fails(1105, "select * from t").contains("columns differ"));
    assert!(
        app.fails(1060, "alter table t add extra int")
            .contains("applied on commerce/-80 but failed on commerce/80-")
    );

    for tablet in [LEFT, RIGHT] {
        demo.root(tablet).ok("alter table t modify id bigint unsigned after v");
        demo.root(tablet).ok("create table behind (id int primary key)");
    }
    assert!(app.fails(1235, "select * from behind").contains("no VSchema entry"));
    let gathered = "select a.* from t a, t b where a.id = 2 and b.id = 4";
    wait_for("the new order", || (app.ok(gathered) == "0,2,NULL").then_some(()));
    app.ok("insert into t values (1, 7, 0)");
    assert_eq!(app.ok("select v from t where id = 7"), "1");
    demo.root(LEFT).ok("insert into behind values (4)");
    let file = demo.file("v.json", r#"{"sharded":true,"vindexes":{"h":{"type":"hash"}},"tables":{"behind":{"column_vindexes":[{"column":"id","name":"h"}]}}}"#);
    assert!(
        demo.refused(&["vschema", "apply", "commerce", &file])
            .contains("does not match the placement")
    );
    demo.root(LEFT).ok("update behind set id = 1");
    assert!(demo.run(&["vschema", "apply", "commerce", &file]).contains("kept the entry"));
    let reply = wait_for("the entry", || {
        Some(app.query("select * from behind where id = 1")).filter(|reply| reply.error.is_none())
    });
    assert_eq!(reply.text(), "1");
}

#[test]
fn ids_never_repeat_and_stay_above_what_exists() {
    let mut demo = Demo::shards(2);
    demo.app().ok("create table n (k int, id bigint auto_increment, primary key (k, id), key (id)) auto_increment = 50");
    assert_eq!(demo.app().query("insert into n (k) values (1), (4)").insert_id, 50);
    let mut ids: Vec<u64> = std::thread::scope(|scope| {
        let writers = [1, 4, 2, 6].map(|key| {
            let (mut app, sql) = (
                demo.app(),
                format!("insert into n (k) values {}", vec![format!("({key})"); 70].join(",")),
            );
            scope.spawn(move || {
                (0..10).flat_map(|_| (app.query(&sql).insert_id..).take(70)).collect::<Vec<_>>()
            })
        });
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    ids.sort();
    assert_eq!(ids, (52..52 + 2800).collect::<Vec<_>>());
    demo.app().ok("insert into n values (1, 100000)");
    let highest = demo.app().query("insert into n (k) values (4)").insert_id;
    assert_eq!(highest, 100_001);

    // With the rows gone and the tables' own counters reset, only the stored counter remembers.
    demo.app().ok("truncate n");
    demo.restart_gate(|config| config);
    assert!(demo.app().query("insert into n (k) values (1)").insert_id > highest);
    demo.root(RIGHT).ok("insert into n values (4, 900000)");
    demo.restart_gate(|config| config);
    assert_eq!(demo.app().query("insert into n (k) values (1)").insert_id, 900_001);

    let mut app = demo.app();
    app.ok("create table tiny (id tinyint auto_increment primary key)");
    app.ok("insert into tiny values (126), (null)");
    assert!(app.fails(1062, "insert into tiny values (null)").contains("has no ids left"));
    app.fails(1467, "select next value from tiny");
    // MySQL would hand out its highest id again.
    app.ok("delete from tiny");
    app.fails(1062, "insert into tiny values (null)");
}

#[test]
fn nothing_may_move_a_key_or_split_the_copies_of_a_reference_table() {
    let demo = Demo::start(&["--replicas", "0"]);
    let mut app = demo.app();
    for sql in [
        "create table pair (a int primary key, b int)",
        "insert into pair values (0, 0), (1, 4), (4, 1)",
        "alter table pair rename column a to b, rename column b to a",
        "create table word (w varchar(20) primary key)",
        "insert into word values ('a')",
        "alter table word modify w varchar(30)",
        "create table tag (sku varchar(20) primary key, foreign key (sku) references product (sku) on update cascade)",
        "create procedure four(inout x int) set x = 4",
        "create procedure make() create table made (id int primary key)",
        "create procedure undo_all() rollback",
        "alter table product add added datetime(6) default current_timestamp(6), add shelf int",
        "update customer set id = 9223372036854775807 where id = 9223372036854775807",
    ] {
        app.ok(sql);
    }
    assert_eq!(app.ok("select * from pair where a = 4"), "1,4");
    assert_eq!(
        demo.root(LEFT).ok("select * from product"),
        demo.root(RIGHT).ok("select * from product")
    );
    assert_eq!(app.query("insert into customer (email) values ('x')").insert_id, 21);
    for sql in [
        "alter table word default collate utf8mb4_bin, modify w varchar(40)",
        "alter table pair modify b int auto_increment",
        "insert into pair values (1, 4) as n (a, b) on duplicate key update b = n.b",
        "insert into pair (a, b) values (last_insert_id(4), last_insert_id())",
        "insert into orders values (1, 1, 'tea', 1) on duplicate key update id = 500",
        "insert into product (sku, name, price) values ('tea', '', 1) on duplicate key update sku = 'x'",
        "create trigger g before insert on pair for each row call four(new.b)",
        "call make()",
        "set insert_id = 500",
        "show tables where (select count(*) from pair) = 3",
    ] {
        app.fails(1235, sql);
    }
    app.ok("drop table tag");
    for value in ["@n := @n + 1", "last_insert_id(1)", "@@server_id"] {
        app.fails(1235, &format!("update product set shelf = {value}"));
    }
    app.ok("begin");
    app.ok("delete from pair");
    app.fails(1235, "call undo_all()");
    app.ok("rollback");
    assert_eq!(app.query("select * from pair").rows.len(), 3);
}
