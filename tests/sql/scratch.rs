//! A gather's temporary tables serve the next gather too, and its rows do not.

use crate::support::client::Client;
use crate::support::demo::{Demo, PATIENT};
use crate::support::harness::{LEFT, RIGHT};

const ROWS: u32 = 400;

#[test]
fn tables_are_kept_and_rows_are_not() {
    let mut demo = Demo::shards(2);
    demo.configure("", &format!("[limits]\ngather_rows = 100\n{PATIENT}"));
    let mut app = demo.app();
    let rows = Vec::from_iter((1..=ROWS).map(|id| format!("({id}, {})", id % ROWS + 1))).join(",");
    for table in ["t", "u"] {
        app.ok(&format!("create table {table} (id int primary key, v int)"));
        app.ok(&format!("insert into {table} values {rows}"));
    }
    tables_are_made_once(&demo, &mut app);
    a_failed_gather_leaves_no_row(&demo, &mut app);
    streams_meet_no_limit(&mut app);

    app.ok("alter table u modify v varchar(9)");
    app.ok("update u set v = 'text' where id in (2, 3)");
    assert_eq!(app.ok(&join(1)), "2,text", "the copy follows its table");
}

/// Its copies have no condition of their own, so a row that was left in one would show.
fn join(id: u32) -> String {
    format!(
        "select count(*), max(b.v) from (select * from t where id in ({id}, {id} + 1) limit 9) a \
         join u b on b.id = a.v"
    )
}

fn tables_are_made_once(demo: &Demo, app: &mut Client) {
    let made = || -> u32 {
        let count = |tablet| demo.root(tablet).ok("show global status like 'Com_create_table'");
        [LEFT, RIGHT].map(count).iter().map(|row| row[17..].parse::<u32>().unwrap()).sum()
    };
    let before = made();
    for id in 1..=200 {
        assert_eq!(app.ok(&join(id)), format!("2,{}", id + 3));
    }
    // A gather may begin before the last one's connection is back, and then takes another.
    let made = made() - before;
    assert!((2..100).contains(&made), "{made} tables for 200 gathers");
}

fn a_failed_gather_leaves_no_row(demo: &Demo, app: &mut Client) {
    let small = "from t a join u b on b.id = a.v where a.id < 9";
    for (code, sql) in [
        (1226, "select count(*) from t a join u b on b.id = a.v where a.id < 90".into()),
        (1690, format!("select ~0 + a.id + b.id {small}")),
        (1317, format!("select /*vt+ QUERY_TIMEOUT_MS=200 */ sleep(600) {small}")),
        (1146, format!("select (select count(*) from _shardgate_0) {small}")),
    ] {
        app.fails(code, &sql);
        let mut other = demo.app();
        for id in 50..54 {
            assert_eq!(other.ok(&join(id)), format!("2,{}", id + 3), "after {sql}");
        }
    }
    for target in ["commerce:-80", "commerce:80-"] {
        demo.target(target).fails(1146, "select * from _shardgate_0");
    }
}

/// Each of these has more rows than a gather may take.
fn streams_meet_no_limit(app: &mut Client) {
    app.ok("create function twice(x int) returns int deterministic no sql return 2 * x");
    app.ok("create function plain(x int) returns int return 2 * x");
    app.ok("create view numbers as select id, v, now() at from t");
    app.ok("set @a = 1");
    let values = "now(6);sysdate();uuid();rand();sleep(0);@a;@@version;@@time_zone;version();database();user();\
        connection_id();last_insert_id();row_count();found_rows();twice(v);plain(v);sha2(v, 256);json_array(v);\
        default(v);v member of ('[1]');convert(v using latin1)";
    for value in values.split(';') {
        // A merge draws a random value only to order by it.
        let is_random = ["sysdate()", "uuid()", "rand()"].contains(&value);
        let order = if is_random { "rand()" } else { "id desc" };
        for sql in [
            format!("select {value} from t"),
            format!("select id, concat({value}) from t order by {order}"),
            format!("select id from t where ({value}) is null or id > 0"),
        ] {
            let reply = app.query(&sql);
            assert_eq!(reply.rows.len(), ROWS as usize, "{sql}: {}", reply.message);
        }
        app.ok(&format!("update t set v = v + 0 * length(concat_ws('', {value}))"));
    }
    for sql in [
        "select /*+ SET_VAR(time_zone = '+01:00') */ id, now() from t order by id",
        "select /*+ MAX_EXECUTION_TIME(60000) NO_ICP(t) */ id from t",
        "select * from numbers order by v",
        "select v, count(*), sum(id), avg(id) from t group by v",
        "select distinct v from t",
        "select sql_no_cache * from t a join u b using (id) for update",
    ] {
        let reply = app.query(sql);
        assert_eq!(reply.rows.len(), ROWS as usize, "{sql}: {}", reply.message);
    }
}
