//! What a statement may cost: how much it fetches, how long it runs and how many shards it asks.

use crate::support::client::Client;
use crate::support::demo::{Demo, PATIENT};
use crate::support::harness::{LEFT, RIGHT};

#[test]
fn work_is_pushed_down_and_limits_name_their_settings() {
    let mut demo = Demo::shards(2);
    demo.configure(
        "",
        &format!("[limits]\ngather_rows = 12000\ngather_bytes = '1 MiB'\n{PATIENT}"),
    );
    let mut app = demo.app();
    for (table, columns) in [
        ("customer", "grp int, note varchar(200)"),
        ("orders", "customer_id int, note varchar(200), key (customer_id)"),
    ] {
        let rows: String =
            (0..13_000).map(|id| format!("{id}\t{}\t{}\n", id / 10, "x".repeat(200))).collect();
        app.ok(&format!("create table {table} (id int primary key, {columns})"));
        assert_eq!(
            app.load(&format!("load data local infile 'rows' into table {table}"), rows.as_bytes())
                .affected,
            13_000
        );
    }
    little_is_fetched(&demo, &mut app);
    vexplain_shows_each_step(&mut app);
    assert_eq!(app.ok("select count(distinct grp) from customer"), "1300");
    assert!(app.fails(1226, "select std(grp) from customer").contains("12000 rows"));
    assert!(
        app.fails(1226, "select grp from customer group by grp, id + 1 order by count(*)")
            .contains("limits.gather_")
    );
    assert!(
        app.fails(1226, "select std(length(note)) from customer where id < 9000")
            .contains("limits.gather_bytes")
    );
    app.ok("begin");
    app.ok("delete from orders where id = 1");
    assert!(
        app.fails(1226, "update orders set note = '' where id in (select grp + id from customer)")
            .contains("limits.gather_")
    );
    assert_eq!(
        app.ok("select count(*) from orders where note <> ''"),
        "12999",
        "the transaction goes on"
    );
    app.ok("rollback");
    scatters_can_be_refused(&mut app);
    statements_time_out(&demo, &mut app);
    a_lost_shard_can_be_a_warning(&demo, &mut app);
}

/// How many rows each shard sends for a statement, and how many it examines.
fn cost(demo: &Demo, app: &mut Client, sql: &str, expected: &str) -> [[u64; 2]; 2] {
    let read = |tablet| {
        let sums = demo.root(tablet).ok(
            "select sum(sum_rows_sent), sum(sum_rows_examined) \
             from performance_schema.events_statements_summary_by_user_by_event_name where user like 'sg%'",
        );
        let (sent, examined) = sums.split_once(',').unwrap();
        [sent, examined].map(|sum| sum.parse::<u64>().unwrap())
    };
    let before = [LEFT, RIGHT].map(read);
    assert_eq!(app.ok(sql), expected, "{sql}");
    let after = [LEFT, RIGHT].map(read);
    [0, 1].map(|shard| [0, 1].map(|kind| after[shard][kind] - before[shard][kind]))
}

fn little_is_fetched(demo: &Demo, app: &mut Client) {
    assert_eq!(
        cost(demo, app, "select id from orders order by id limit 10", "0 1 2 3 4 5 6 7 8 9"),
        [[10, 10]; 2]
    );
    app.ok("create view placed as select customer_id as buyer, id from orders");
    for (sql, expected, most) in [
        ("select count(*), avg(grp), max(id) from customer", "13000,649.5000,12999", 2),
        (
            "select count(*) from customer c join orders o using (id) where exists (select 1 from orders where id = c.id)",
            "13000",
            2,
        ),
        ("select grp, count(*) from customer group by grp order by grp desc limit 1", "1299,10", 2),
        (
            "select min(o.id), count(*) from orders o join customer c on c.id = o.customer_id where c.id = 4",
            "40,10",
            12,
        ),
        (
            "select min(grp) from customer where id in (select customer_id from orders where id = 77)",
            "0",
            3,
        ),
        (
            "select (select count(*) from placed where buyer = c.id) from customer c where id in (4, 5)",
            "10 10",
            24,
        ),
        (
            "select count(*) from (select * from orders order by id desc limit 3) o join customer c on c.id = customer_id",
            "3",
            8,
        ),
    ] {
        let sent: u64 = cost(demo, app, sql, expected).iter().map(|[sent, _]| sent).sum();
        assert!(sent <= most, "{sql}: {sent} rows");
    }
    // Too many join keys to send: each shard finds them for itself.
    let sql = "select count(distinct customer_id) from customer c join orders o on o.id = c.id where grp < 1001 and customer_id >= 1000";
    assert_eq!(app.ok(sql), "1");
    assert_eq!(app.query("delete from orders where note = 'none' order by id limit 5").affected, 0);
    assert_eq!(app.query("update customer set note = 'first' order by id limit 5").affected, 5);
}

fn vexplain_shows_each_step(app: &mut Client) {
    let merge = app.ok("vexplain select grp from customer order by grp limit 2, 3");
    assert_eq!(merge.matches("select grp from customer ORDER BY 1 LIMIT 5").count(), 2, "{merge}");
    assert!(merge.starts_with("commerce,merge,-80,"), "{merge}");
    let gather = app.ok(
        "vexplain select grp from customer c join orders o on c.id = customer_id where c.id = 4",
    );
    for step in [
        "gather into _shardgate_0,80-,",
        "gather into _shardgate_1,-80,",
        "`customer_id` IN (@join_keys)",
        "gather: run",
    ] {
        assert!(gather.contains(step), "{gather}");
    }
    assert!(!gather.contains("_shardgate_0,-80") && !gather.contains("note"), "{gather}");
    assert!(
        app.ok("vexplain delete from orders order by id limit 1")
            .contains("ORDER BY `id` limit 1 FOR UPDATE")
    );
}

fn scatters_can_be_refused(app: &mut Client) {
    app.ok("set allow_scatter = off");
    for sql in [
        "select id from customer limit 1",
        "select count(*) from customer",
        "delete from orders",
        "select id from customer union select 1",
    ] {
        assert!(app.fails(1235, sql).contains("allow_scatter"));
    }
    assert_eq!(app.ok("select @@allow_scatter, count(*) from customer where id in (1, 4)"), "0,2");
    assert_eq!(
        app.ok("select c.id from orders o join customer c on c.id = customer_id where o.id = 47"),
        "4"
    );
    assert_eq!(app.ok("select /*vt+ ALLOW_SCATTER WORKLOAD_NAME=report */ count(distinct buyer) from placed where buyer < 3"), "3");
    app.ok("set allow_scatter = default");
}

fn statements_time_out(demo: &Demo, app: &mut Client) {
    let slow = "id from customer where sleep(600) = 0";
    app.fails(1317, &format!("select /*vt+ QUERY_TIMEOUT_MS=50 */ {slow} order by id"));
    app.ok("begin");
    app.ok("update customer set grp = -1 where id in (1, 4)");
    app.ok("set query_timeout = 500");
    for sql in [
        "select sleep(600)".into(),
        format!("select {slow}"),
        format!("select {slow} and id < 9 union select 1"),
        "update customer set grp = 7 + sleep(600) where id < 9".into(),
    ] {
        assert!(app.fails(1317, &sql).contains("query_timeout"));
    }
    assert_eq!(app.ok("select /*vt+ QUERY_TIMEOUT_MS=0 */ sleep(0.6), @@query_timeout"), "0,500");
    [LEFT, RIGHT].iter().for_each(|tablet| demo.wait_for_running(tablet, "sleep(600)", 0));
    app.ok("set query_timeout = 0");
    assert_eq!(
        app.ok("select id from customer where grp = -1"),
        "1 4",
        "only the statements are undone"
    );
    app.ok("rollback");
}

fn a_lost_shard_can_be_a_warning(demo: &Demo, app: &mut Client) {
    demo.tablet("kill", LEFT);
    demo.wait_for_tablet(LEFT, |tablet| tablet["healthy"] == false);
    for rest in [
        "id from customer where id in (1, 4)",
        "max(id) from customer where id in (1, 4, 5)",
        "id from customer where id in (1, 4) union select 4",
    ] {
        let reply = app.query(format!("select /*vt+ SCATTER_ERRORS_AS_WARNINGS */ {rest}"));
        assert_eq!((reply.text().as_str(), reply.warnings), ("4", 1), "{rest}: {reply:?}");
        assert!(app.ok("show warnings").contains("commerce/-80"));
    }
}
