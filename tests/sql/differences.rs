//! Holds the differences from one MySQL that docs/sql.md lists. Its examples of refusals are run as
//! they stand there.

use std::io::Read;
use std::net::TcpStream;

use crate::support::client::{Client, DEPRECATE_EOF, Reply};
use crate::support::demo::Demo;
use crate::support::harness::{LEFT, RIGHT};

const MANUAL: &str = include_str!("../../docs/sql.md");
const SCHEMA: &[&str] = &[
    "create table t (id int primary key, v int default 5, s varchar(2000), g int as (v + 1), fulltext (s))",
    "insert into t (id, v) values (1, 1), (2, 2), (3, 3), (4, 4), (5, 5), (6, 6)",
    "create table n (id int auto_increment primary key, k int unique)",
    "alter vschema add reference table r",
    "create table r (id int primary key, v int)",
    "alter vschema on keyless add vindex hash (id)",
    "create table keyless (id int)",
    "create view w as select * from t",
    "create function total() returns int reads sql data return (select count(*) from t)",
    "create procedure p(x int) do x",
];

#[test]
fn every_listed_difference_holds() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    SCHEMA.iter().for_each(|sql| drop(app.ok(sql)));
    let section = MANUAL.split("\n## ").find(|section| section.starts_with("Refused")).unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| ")).skip(1);
    let examples: Vec<&str> = rows
        .flat_map(|row| row.split(" | ").nth(1).unwrap().split('`').skip(1).step_by(2))
        .collect();
    assert!(examples.len() > 25);
    for sql in examples {
        let reply = app.query(sql);
        assert!(matches!(reply.error, Some(1235 | 1227 | 1044)), "{sql}: {reply:?}");
    }
    assert_eq!(
        app.ok("select count(*), sum(id), sum(v) from t"),
        "6,21,21",
        "a refusal changes nothing"
    );
    refusals_that_depend_on_the_session(&demo);
    shards_share_no_snapshot(&demo, &mut app);
    more_is_locked(&demo, &mut app);
    values_and_messages(&demo, &mut app);
    packets(&demo, &mut app);
    a_gather_keeps_the_columns_that_it_knows(&demo, &mut app);
}

/// The gate reads schemas from the first shard, so it never learns of this column.
fn a_gather_keeps_the_columns_that_it_knows(demo: &Demo, app: &mut Client) {
    demo.root(RIGHT).ok("alter table n add extra int default 8");
    assert_eq!(app.ok("select * from n where id = 4"), "4,7,8");
    assert_eq!(app.ok("select a.* from n a, n b where a.id = 4 and b.id = 1"), "4,7");
}

/// Plain MySQL 8.4 gets these wrong when its tables are as small as a gather's copies.
#[test]
fn a_condition_on_a_limited_query_is_kept() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    include_str!("../cases/fixture.sql").lines().for_each(|sql| drop(app.ok(sql)));
    let first = "(select * from sale order by n, sale_id limit 8)";
    let count = "select count(*) from item where id > 5 and id < 7 and tag";
    for sql in [
        format!("{count} not in (select buyer from {first} d where n * 2 = 3)"),
        format!("{count} <> all (select buyer from {first} d where n * 2 = 3)"),
        format!("with d as {first} {count} not in (select buyer from d where n * 2 = 3)"),
        format!("{count} not in (with d as {first} select buyer from d where n * 2 = 3)"),
        format!("{count} not in (select buyer from (select 1) o join {first} d where n * 2 = 3)"),
    ] {
        assert_eq!(app.ok(&sql), "1", "{sql}");
    }
}

fn refusals_that_depend_on_the_session(demo: &Demo) {
    let mut app = demo.app();
    app.ok("create function colors() returns int reads sql data return (select count(*) from r)");
    app.ok("create procedure finish() commit");
    app.ok("create view slash as select id, '\\\\' b from t");
    app.ok("create view accent as select id, 'é' b from t");
    app.ok("do get_lock('a', 0)");
    assert_eq!(app.ok("select colors() from t union select 1"), "0 1", "a lock is no write");
    app.ok("begin");
    app.ok("update t set s = ''");
    app.fails(1235, "select colors() from t union select 1");
    app.fails(1235, "call finish()");
    app.ok("rollback");
    app.ok("set names utf8mb4 collate utf8mb4_general_ci");
    assert_eq!(app.ok("select distinct collation(b) from slash"), "utf8mb4_general_ci");
    app.ok("set names utf8mb4 collate utf8mb4_bin");
    app.fails(1235, "select * from slash");
    app.ok("set names latin1");
    app.fails(1235, "select * from accent");
    app.ok("set names utf8mb4, sql_mode = 'NO_BACKSLASH_ESCAPES', sql_auto_is_null = 1");
    app.fails(1235, "select * from slash");
    app.fails(1235, "select * from t where v is null");
    app.ok("set names gbk");
    assert_eq!(app.query(b"insert into t (id, \xd6\xd0) values (1, 1)").error, Some(1235));
}

fn shards_share_no_snapshot(demo: &Demo, app: &mut Client) {
    app.ok("begin");
    app.ok("select v from t where id = 1");
    demo.app().ok("update t set v = 0 where id in (1, 4)");
    assert_eq!(app.ok("select id, v from t where id in (1, 4)"), "1,1 4,0");
    app.ok("commit");
}

fn more_is_locked(demo: &Demo, app: &mut Client) {
    for sql in [
        "select id from t order by id limit 1 for update",
        "update t set v = 9 order by id limit 1",
    ] {
        app.ok("begin");
        app.ok(sql);
        demo.app().fails(3572, "select id from t where id = 4 for update nowait");
        app.ok("rollback");
    }
}

fn values_and_messages(demo: &Demo, app: &mut Client) {
    app.ok("insert into n values (1, 7), (4, 7)");
    assert!(app.fails(1264, "insert into t (id, v) values (9, 0), (11, 1e12)").contains("row 1"));
    let sorted = app.query("select id from t order by cast(concat(id, 'x') as signed)");
    assert!(sorted.warnings > 6, "one MySQL warns once for each row");
    assert_eq!(app.query("select cast('x' as signed) from t where id in (1, 4)").warnings, 1);
    assert_eq!(app.query("analyze table t").rows.len(), 2);
    assert_eq!(
        app.ok("select table_rows < 6 from information_schema.tables where table_name = 't'"),
        "1"
    );

    app.ok("create table j (id int primary key, doc json)");
    app.ok("insert into j values (1, json_array(date '2024-01-01', 1.25, 1.50))");
    let sql = "select doc, json_type(doc->'$[0]'), json_type(doc->'$[1]') from j";
    assert_eq!(app.ok(sql), r#"["2024-01-01", 1.25, 1.50],DATE,DECIMAL"#);
    assert_eq!(
        app.ok(&format!("{sql} union all {sql} where 0")),
        r#"["2024-01-01", 1.25, 1.50],STRING,DOUBLE"#
    );

    app.ok("create function who() returns text no sql return user()");
    assert!(app.ok("select user(), who()").starts_with("app@127.0.0.1,sg_commerce_rw@"));
    assert!(app.ok("select distinct user from information_schema.processlist").starts_with("sg_"));

    app.ok("create table m (id int primary key) engine = myisam");
    app.ok("insert into m values (4)");
    app.fails(1062, "insert into m values (4), (1)");
    assert_eq!([LEFT, RIGHT].map(|tablet| demo.root(tablet).ok("table m")), ["1", "4"]);
}

fn packets(demo: &Demo, app: &mut Client) {
    const AUTO_INCREMENT: u8 = 1 << 1;
    for (sql, flag) in [("select id from n a", AUTO_INCREMENT), ("select a.id from n a, n b", 0)] {
        app.send(0x03, sql.as_bytes());
        let definition = app.read().and(app.read()).unwrap();
        assert!(definition.starts_with(b"\x03def\x08commerce\x01a\x01n\x02id\x02id"), "{sql}");
        assert_eq!(definition[definition.len() - 4] & AUTO_INCREMENT, flag, "{sql}");
        app.rows(Reply::default());
    }
    let (mut socket, mut header) = (TcpStream::connect(("127.0.0.1", demo.port)).unwrap(), [0; 4]);
    socket.read_exact(&mut header).unwrap();
    let mut greeting = vec![0; header[0].into()];
    socket.read_exact(&mut greeting).unwrap();
    let at = greeting.iter().position(|byte| *byte == 0).unwrap() + 14;
    let offered = u32::from_le_bytes([0, 1, 5, 6].map(|offset| greeting[at + offset]));
    const QUERY_ATTRIBUTES: u32 = 1 << 27;
    assert_eq!(offered & (QUERY_ATTRIBUTES | DEPRECATE_EOF), DEPRECATE_EOF);
}
