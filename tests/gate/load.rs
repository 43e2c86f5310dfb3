//! Finding where load goes, as docs/troubleshooting.md has it: by shard, by key and by step.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use crate::support::client::integers;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

fn top(demo: &Demo) -> Value {
    serde_json::from_str(&demo.sh("top --json")).unwrap()
}

#[test]
fn top_names_the_shard_and_the_key_that_take_half_of_a_skewed_load() {
    let demo = Demo::with_table();
    let odd = "`<b>\x1b[2J'\"\u{202e}`";
    demo.app().ok(&format!("create table {odd} (tenant varchar(20) primary key)"));
    let is_over = AtomicBool::new(false);
    let load = || {
        let mut app = demo.app();
        let prepared = app.prepare("select v from t where id = ?").unwrap();
        for other in (100..200_000).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            app.execute(prepared, 0, &integers(&[4], true));
            app.ok(&format!("update t set v = 1 where id = {other}"));
            if other % 10 == 0 {
                app.ok(&format!("select 1 from {odd} where tenant = 'Zoë\x1b[31m'"));
            }
        }
    };
    let (reading, screen) = std::thread::scope(|scope| {
        scope.spawn(load);
        let shows_the_skew = |reading: &Value| {
            let share = |list: &str| reading[list][0]["share"].as_f64().unwrap_or(0.0);
            reading["hot_keys"][1].is_object()
                && (0.4..0.6).contains(&share("hot_keys"))
                && (0.65..0.85).contains(&share("shards"))
        };
        let reading = wait_for("the skew", || Some(top(&demo)).filter(shows_the_skew));
        let screen = demo.sh("top");
        is_over.store(true, Ordering::Relaxed);
        (reading, screen)
    });
    let (key, text_key) = (&reading["hot_keys"][0], &reading["hot_keys"][1]);
    assert_eq!([&key["table"], &key["column"], &key["value"]], ["t", "id", "4"]);
    assert_eq!([&key["shards"][0], &reading["shards"][0]["shard"]], ["80-"; 2]);
    assert!(text_key["value"] == "Zoë\x1b[31m" && text_key["shards"][0].is_string(), "{text_key}");
    assert!(screen.contains("id = 4") && screen.contains("<b> [2J'\""), "{screen}");
    assert!(!screen.contains(['\x1b', '\u{202e}']), "{screen:?}");

    assert!(demo.http("GET /api/hot-keys", "").contains(" 401 "));
    for path in ["/metrics", "/api/load", "/api/activity", "/api/processes"] {
        assert!(!demo.http(&format!("GET {path}"), "").contains("Zoë"), "{path}");
    }
}

#[test]
fn a_slow_or_failing_shard_is_told_from_the_others() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    let of = |name: &str, shard: &str| {
        let series = format!("shardgate_shard_{name}{{keyspace=\"commerce\",shard=\"{shard}\"}} ");
        let metrics = demo.http("GET /metrics", "");
        metrics.lines().find_map(|line| line.strip_prefix(&series)?.parse::<f64>().ok())
    };
    let mut holder = demo.root_in(LEFT, "commerce");
    holder.ok("lock tables t write");
    app.send(0x03, b"select count(*) from t");
    wait_for("the statement to be old", || {
        (top(&demo)["processes"][0]["seconds"].as_f64()? > 3.0).then_some(())
    });
    holder.ok("unlock tables");
    assert_eq!(app.reply().text(), "6");
    let seconds = ["-80", "80-"].map(|shard| of("duration_seconds_sum", shard).unwrap());
    assert!(seconds[0] > seconds[1] + 2.0, "{seconds:?}");
    wait_for("the verdict", || demo.sh("top").contains("Shard commerce/-80 takes").then_some(()));

    (0..10).for_each(|_| drop(app.fails(1062, "insert into t (id) values (4)")));
    assert_eq!(["-80", "80-"].map(|shard| of("errors_total", shard)), [Some(0.0), Some(10.0)]);
    wait_for("the verdict", || demo.sh("top").contains("of requests fail").then_some(()));
    assert!(wait_for("a size", || of("size_bytes", "80-")) >= 16_384.0);
}

#[test]
fn a_trace_gives_the_rows_of_each_step_and_none_of_the_result() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    let mut steps = |sql: &str| {
        let reply = app.query(format!("vexplain trace {sql}"));
        assert_eq!(reply.error, None, "{reply:?}");
        let step = |row: &Vec<u8>| {
            let cells = reply.cells(row);
            assert!(cells[4].parse::<f64>().unwrap() > 0.0, "{cells:?}");
            cells[1..4].join(" ")
        };
        Vec::from_iter(reply.rows.iter().map(step)).join("; ")
    };
    assert_eq!(steps("select * from t where id = 4"), "one shard 80- 1; result (one shard)  1");
    assert_eq!(
        steps("select repeat('x', 99999) from t"),
        "scatter -80 4; scatter 80- 2; result (scatter)  6"
    );
    assert_eq!(steps("select count(*) from t"), "merge -80 1; merge 80- 1; result (merge)  1");
    let joined = steps("select a.id from t a join t b on b.id = a.id + 1");
    assert!(joined.starts_with("gather into ") && joined.contains("; gather: run "), "{joined}");
    assert!(joined.ends_with(" 5; result (gather)  5"), "{joined}");

    let prepared = app.prepare("vexplain trace select v from t where id = ?").unwrap();
    assert_eq!(app.execute(prepared, 0, &integers(&[4], true))[0].rows.len(), 2);
    app.fails(1054, "vexplain trace select nothing from t");
    app.fails(1235, "vexplain trace delete from t");
    assert_eq!(app.ok("select count(*) from t"), "6");
}

#[test]
fn the_sizes_of_tables_are_those_of_all_shards() {
    let demo = Demo::start(&["--replicas", "0"]);
    let mut app = demo.app();
    app.ok("create view v as select 1");
    app.ok("analyze table customer, product");
    let counts =
        ["customer", "product"].map(|name| app.ok(&format!("select count(*) from {name}")));
    for sql in [
        "select table_rows from information_schema.tables where table_schema = database() and table_name in ('customer', 'product') order by table_name",
        "SELECT SUM(`T`.TABLE_ROWS) FROM INFORMATION_SCHEMA.`TABLES` AS T WHERE T.table_name IN ('customer', 'product') GROUP BY table_name ORDER BY table_name",
        "select information_schema.tables.table_rows from information_schema.tables where table_name in ('customer', 'product') order by table_name",
    ] {
        assert_eq!(app.ok(sql), counts.join(" "), "{sql}");
    }
    let mut one = demo.target("commerce:-80");
    for sql in [
        "show table status",
        "SHOW TABLE STATUS FROM `commerce` LIKE 'cust%'",
        "show table status in commerce where name = 'customer' or `rows` is null",
        "select * from information_schema.tables where table_schema = 'commerce' order by 3",
        "select table_name, data_length from information_schema.tables where table_name = 'v'",
    ] {
        let [whole, part] = [&mut app, &mut one].map(|client| client.query(sql));
        assert_eq!((whole.error, whole.warnings), (None, 0), "{sql}: {whole:?}");
        assert_eq!((&whole.columns, whole.rows.len()), (&part.columns, part.rows.len()), "{sql}");
    }
    let status = app.query("show table status like 'customer'");
    assert_eq!(status.cells(&status.rows[0])[4], counts[0]);
    assert_eq!(status.cells(&status.rows[0])[6], "32768");
    let prepared = app.prepare(
        "select * from information_schema.tables where table_rows = ? and table_name = 'customer'",
    );
    let rows = integers(&[counts[0].parse().unwrap()], true);
    assert_eq!(app.execute(prepared.unwrap(), 0, &rows)[0].rows.len(), 1);

    demo.tablet("kill", RIGHT);
    demo.wait_for_tablet(RIGHT, |tablet| tablet["healthy"] == false);
    assert_eq!(app.query("show table status like 'customer'").warnings, 1);
    assert!(app.ok("show warnings").contains("commerce/80- does not answer"));
}
