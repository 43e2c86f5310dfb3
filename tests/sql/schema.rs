//! The VSchema through SQL, and schemas that change under the gate.

use crate::support::client::Client;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

#[test]
fn the_vschema_follows_sql_and_tables_change_under_the_gate() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    keys_are_chosen(&demo, &mut app);
    ddl_is_finished(&demo, &mut app);
    a_swap_is_noticed(&demo, &mut app);
    let (mut other, id) = (demo.app(), app.id);
    app.send(0x03, b"select sleep(600) from t order by id");
    [LEFT, RIGHT].iter().for_each(|tablet| demo.wait_for_running(tablet, "sleep(600)", 1));
    wait_for("the statement", || {
        other
            .ok("show processlist")
            .split(' ')
            .any(|row| row.starts_with(&format!("{id},app,")) && row.contains(",commerce,Query,"))
            .then_some(())
    });
    other.ok(&format!("kill query {id}"));
    app.reply();
    [LEFT, RIGHT].iter().for_each(|tablet| demo.wait_for_running(tablet, "sleep(600)", 0));
}

fn keys_are_chosen(demo: &Demo, app: &mut Client) {
    for sql in [
        "alter vschema on review add vindex hash (t_id)",
        "create table review (id int auto_increment primary key, t_id bigint)",
        "insert into review (t_id) values (4), (4), (1)",
        "create table color (name varchar(9) primary key)",
        "alter vschema add reference table color",
        "insert into color values ('red'), ('blue')",
        "create table mail (id int primary key, address varchar(50))",
        "alter vschema on mail add vindex by_text (address) using collation_xxhash",
        "insert into mail values (1, 'Ann')",
    ] {
        app.ok(sql);
    }
    assert_eq!(
        [LEFT, RIGHT].map(|tablet| demo.root(tablet).ok("select id from review")),
        ["3", "1 2"]
    );
    assert_eq!([LEFT, RIGHT].map(|tablet| demo.root(tablet).ok("table color")), ["blue red"; 2]);
    assert!(app.ok("vexplain select * from mail where address = 'ann'").contains("one shard"));
    assert!(
        app.fails(1105, "alter vschema add reference table review").contains("placement of rows")
    );
    app.fails(1064, "alter vschema on review");
    assert_eq!(app.ok("select next 3 values from review"), "4");
    assert_eq!(app.query("insert into review (t_id) select id from t where id = 6").insert_id, 7);
    assert_eq!(app.query("update review set t_id = 4 where id = 1").error, None);
    for sql in [
        "create table ticket (id int primary key)",
        "alter vschema on ticket add auto_increment id using tickets",
        "lock tables ticket write",
        "alter table ticket disable keys",
        "insert into ticket values (7), (null)",
        "unlock tables",
    ] {
        app.ok(sql);
    }
    assert_eq!(app.ok("table ticket"), "7 8");
    app.ok("drop table ticket");
    app.ok("alter vschema drop table ticket");
    app.ok("rename table review to opinion, color to shade");
    assert_eq!(app.ok("show vschema vindexes on opinion"), "t_id,hash,hash,,");
    assert_eq!(app.ok("select count(*) from opinion, shade"), "8");
    app.ok("drop table opinion, shade, mail");
    assert_eq!(
        app.ok("show vschema tables"),
        "mail opinion shade t",
        "entries that were asked for outlast their tables"
    );
    ["mail", "opinion", "shade"]
        .iter()
        .for_each(|table| drop(app.ok(&format!("alter vschema drop table {table}"))));
    assert_eq!(app.ok("show vschema tables"), "t");
}

fn ddl_is_finished(demo: &Demo, app: &mut Client) {
    app.ok("update t set v = if(id = 6, 4, id)");
    let message = app.fails(3819, "alter table t add constraint own check (v = id), add extra int");
    assert!(message.contains("/*vt+ SHARDS=80- */"), "{message}");
    app.fails(1105, "select * from t order by id");
    app.ok("update t set v = id");
    app.fails(
        1210,
        "alter /*vt+ SHARDS=40-80 */ table t add constraint own check (v = id), add extra int",
    );
    app.ok("alter /*vt+ SHARDS=80- */ table t add constraint own check (v = id), add extra int");
    assert_eq!(
        demo.root(LEFT).ok("show create table t"),
        demo.root(RIGHT).ok("show create table t")
    );
}

fn a_swap_is_noticed(demo: &Demo, app: &mut Client) {
    for tablet in [LEFT, RIGHT] {
        for sql in [
            "create table _t_new (fresh int default 8, v varchar(9), id bigint unsigned primary key)",
            "insert into _t_new (v, id) select concat('v', v), id from t",
            "rename table t to _t_old, _t_new to t",
            "drop table _t_old",
        ] {
            demo.root(tablet).ok(sql);
        }
    }
    assert_eq!(app.ok("select a.v, a.fresh from t a, t b where a.id = 2 and b.id = 4"), "v2,8");
    app.ok("insert into t values (1, 'x', 7)");
    assert_eq!(app.ok("select * from t where id = 7"), "1,x,7");
}
