//! `shardgate stream`: its tablets, its copy and its checkpoint.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::churn::{self, COLUMNS, Churn};
use crate::support::consumer::{Consumer, Replay};
use crate::support::demo::{BINARY, Demo, PATIENT, signal, wait_for};
use crate::support::harness::{FIRST, LEFT, SECOND};

const REPLICAS: [&str; 2] = [FIRST, SECOND];

/// Writes a row, which must be the very next change, and returns the tablet that it came from.
#[track_caller]
fn pass_row(demo: &Demo, consumer: &mut Consumer, id: u32) -> String {
    demo.app().ok(&format!("insert into t (id) values ({id})"));
    let (line, commit) = consumer.change();
    assert_eq!((&line["op"], &line["after"]["id"]), (&json!("insert"), &json!(id)));
    commit["tablet"].as_str().unwrap().into()
}

#[test]
fn a_stream_leaves_tablets_that_stop_lag_freeze_or_die_with_no_gap_and_no_repeat() {
    let demo =
        Demo::start(&["--shards=1", "--empty", "--no-recovery", "--low-lag=2s", "--high-lag=6s"]);
    demo.app().ok("create table t (id int primary key)");
    let mut consumer = Consumer::from_now(&demo.config(), 1, &[]);
    let mut tablet = pass_row(&demo, &mut consumer, 0);
    let is_fresh = |entry: &Value| entry["healthy"] == true && entry["lag_seconds"] == 0.0;
    for (id, fault) in (1..).zip([
        "applier", "delay", "freeze", "kill", "receiver", "retype", "applier", "delay", "stop",
        "receiver",
    ]) {
        let (old, mut root) = (tablet.clone(), demo.root(&tablet));
        match fault {
            "applier" => drop(root.ok("stop replica sql_thread")),
            "receiver" => drop(root.ok("stop replica io_thread")),
            "delay" => demo.delay(&old, 3600),
            "freeze" => signal(demo.mysqld_pid(&old), Signal::STOP),
            "retype" => drop(demo.run(&["tablet", "change-type", &old, "rdonly"])),
            _ => demo.tablet(fault, &old),
        }
        if fault == "retype" {
            wait_for("the move", || {
                (demo.status()["streams"][0]["shards"]["commerce/0"]["tablet"] != *old)
                    .then_some(())
            });
        }
        tablet = pass_row(&demo, &mut consumer, id);
        assert_ne!(tablet, old, "{fault}");
        match fault {
            "applier" | "receiver" => drop(root.ok("start replica")),
            "delay" => demo.delay(&old, 0),
            "freeze" => signal(demo.mysqld_pid(&old), Signal::CONT),
            "retype" => drop(demo.run(&["tablet", "change-type", &old, "replica"])),
            _ => demo.tablet("start", &old),
        }
        demo.wait_for_tablet(&old, is_fresh);
    }
    let metrics = demo.http("GET /metrics", "");
    for reason in ["unhealthy", "lagging", "type_changed", "connection_lost"] {
        assert!(
            metrics.contains(&format!("shardgate_stream_moves_total{{reason=\"{reason}\"}}")),
            "{reason}"
        );
    }

    // Past the high threshold no tablet will do. The stream waits, and one with a fallback goes on.
    let mut fallback = Consumer::from_now(&demo.config(), 1, &["--tablet-type=replica,primary"]);
    REPLICAS.iter().for_each(|alias| demo.delay(alias, 3600));
    assert_eq!(pass_row(&demo, &mut fallback, 20), LEFT);
    wait_for("the reason", || {
        demo.run(&["status"])
            .lines()
            .find(|line| line.contains("WAITING") && line.contains("high_lag"))
            .map(drop)
    });
    demo.delay(FIRST, 0);
    assert_eq!(consumer.change().0["after"]["id"], 20);
    demo.tablet("kill", LEFT);
    let mut late = Consumer::start(&demo.config(), &[]);
    Replay::default()
        .until(&mut late, |replay, line| line["op"] == "copy_completed" && replay.rows.len() == 12);
}

#[test]
fn a_stream_resumes_with_old_columns_from_whichever_tablet_still_has_its_position() {
    let demo = Demo::start(&["--shards=1", "--empty"]);
    let (mut app, file) = (demo.app(), demo.dir.join("checkpoint"));
    app.ok("create table t (id int primary key, e enum('a','b'), s set('x','y'), j json, b varbinary(4), l char(2) charset latin1)");
    app.ok(r#"insert into t values (1, 'b', 'x,y', '{"k": [1, null]}', x'00ff', 'é')"#);
    demo.wait_for_replicas(&REPLICAS);
    let resume = || {
        Consumer::start(&demo.config(), &["--from=copy", "--checkpoint", file.to_str().unwrap()])
    };
    let (mut consumer, mut row) = (
        resume(),
        json!({ "id": 1, "e": "b", "s": "x,y", "j": { "k": [1, null] }, "b": "AP8=", "l": "é" }),
    );
    let (copied, commit) = consumer.change();
    assert_eq!(
        copied,
        json!({ "op": "copy", "keyspace": "commerce", "shard": "0", "table": "t", "before": null, "after": row })
    );
    assert_eq!(consumer.next(), json!({ "op": "copy_completed", "keyspace": "commerce" }));
    let saved = wait_for("the checkpoint", || {
        std::fs::read_to_string(&file).ok().filter(|text| !text.contains("table_p_ks"))
    });
    assert_eq!(
        serde_json::from_str::<Value>(&saved).unwrap(),
        json!({ "format": 1, "vgtid": commit["vgtid"] })
    );
    drop(consumer);

    let mut root = demo.root(LEFT);
    root.ok("set binlog_transaction_compression = on, binlog_row_value_options = partial_json");
    root.ok("update t set j = json_set(j, '$.k[0]', 2)");
    root.ok("create user secret identified by 'hunter2'");
    app.ok("alter table t drop column b");
    app.ok("delete from t");
    demo.wait_for_replicas(&REPLICAS);
    for (index, alias) in REPLICAS.into_iter().enumerate() {
        let mut replica = demo.root(alias);
        replica.ok("flush local binary logs");
        let newest = replica
            .ok("show binary logs")
            .rsplit(' ')
            .next()
            .unwrap()
            .split(',')
            .next()
            .unwrap()
            .to_owned();
        wait_for("the purge", || {
            replica.ok(&format!("purge binary logs to '{newest}'"));
            (!replica.ok("show binary logs").contains(' ')).then_some(())
        });
        std::fs::write(&file, &saved).unwrap();
        let mut consumer = resume();
        if index == 1 {
            let (code, error) = consumer.finish();
            assert!(code == Some(1) && error.matches("purged").count() == 2, "{error}");
            break;
        }
        let (update, commit) = consumer.change();
        assert_eq!(
            (&update["before"], &update["after"]["j"]["k"], &commit["tablet"]),
            (&row, &json!([2, null]), &json!(REPLICAS[1]))
        );
        assert_eq!(consumer.change().0["statement"], "alter table t drop column b");
        row.as_object_mut().unwrap().remove("b");
        row["j"]["k"][0] = json!(2);
        assert_eq!(consumer.change().0["before"], row);
    }

    std::fs::write(
        &file,
        saved.replace("MySQL56/", "MySQL56/00000000-0000-0000-0000-00000000000a:1-3,"),
    )
    .unwrap();
    assert!(resume().finish().1.contains("lacks (00000000-0000-0000-0000-00000000000a:1-3)"));
    std::fs::write(&file, "{").unwrap();
    assert!(resume().finish().1.contains("damaged"));
}

#[test]
fn what_cannot_be_streamed_is_named_before_anything_is_sent() {
    let demo = Demo::shards(1);
    let (mut root, run) = (demo.root(LEFT), |options: &[&str]| {
        demo.command(&[&["stream", "commerce"], options].concat())
    });
    root.ok("create table a (id int primary key)");
    root.ok("insert into a values (1)");
    root.ok("create table child (id int primary key, foreign key (id) references a (id) on delete cascade)");
    root.ok("create table keyless (v int, unique (v))");
    for (options, words) in [
        (&[][..], "commerce.keyless has no primary key"),
        (&["--tables=a,typo"], "no table `typo`"),
        (&["--tablet-type=rdonly"], "no rdonly tablet"),
    ] {
        let output = run(options);
        assert!(
            output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }

    let mut command = Command::new(BINARY);
    command.arg("--config").arg(demo.config()).args(["stream", "commerce", "--tables=a,child"]);
    let mut head = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert!(
        BufReader::new(head.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap()
            .contains("copy")
    );
    let output = head.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success()
            && errors.lines().count() == 1
            && errors.contains("cascades do to commerce.child"),
        "{output:?}"
    );
    wait_for("the stream to end", || {
        demo.http("GET /metrics", "").contains("shardgate_stream_binlog_readers 0").then_some(())
    });

    root.ok("set global binlog_row_metadata = minimal");
    assert!(
        demo.refused(&["stream", "commerce", "--from=current"])
            .contains("binlog_row_metadata=FULL")
    );
}

#[test]
fn no_transaction_is_sent_that_a_failover_then_discards() {
    let demo = Demo::start(&["--shards=1", "--rdonly=1", "--empty", "--no-recovery"]);
    let (rdonly, mut app) = ("zone1-0000000103", demo.app());
    app.ok("create table t (id int primary key)");
    let mut consumers = ["--tablet-type=primary", "--tablet-type=rdonly,replica"]
        .map(|kind| Consumer::from_now(&demo.config(), 1, &[kind]));
    app.ok("insert into t values (1)");
    assert_eq!(
        consumers.each_mut().map(|consumer| consumer.change().1["tablet"].clone()),
        [LEFT, rdonly]
    );
    demo.wait_for_replicas(&REPLICAS);
    REPLICAS.iter().for_each(|alias| drop(demo.root(alias).ok("stop replica io_thread")));
    app.send(0x03, b"insert into t values (2)");
    let mut ahead = demo.root(rdonly);
    wait_for("the write", || (ahead.ok("select max(id) from t") == "2").then_some(()));
    demo.tablet("kill", LEFT);
    assert!(app.reply().message.contains("outcome unknown"));
    demo.run(&["reparent", "emergency", "commerce/0", "--ignore-replicas", rdonly]);
    app.ok("insert into t values (3)");
    assert_eq!(
        consumers.each_mut().map(|consumer| consumer.change().0["after"]["id"].clone()),
        [3, 3]
    );
}

#[test]
fn subscribers_share_a_reader_and_a_slow_one_holds_up_nobody() {
    let demo = Demo::shards(1);
    demo.app().ok("create table t (id int primary key, big longtext)");
    let mut consumers: Vec<Consumer> =
        (0..5).map(|_| Consumer::from_now(&demo.config(), 1, &[])).collect();
    let mut root = demo.root(LEFT);
    let mut one_reader = || {
        let dumps =
            || demo.http("GET /metrics", "").contains("shardgate_stream_binlog_readers 1\n");
        wait_for("one reader", || {
            (dumps() && root.ok("select count(*) from performance_schema.processlist where command like 'Binlog%'") == "1").then_some(())
        });
    };
    one_reader();
    consumers.truncate(2);
    signal(consumers[1].process.id(), Signal::STOP);
    // One transaction that is larger than every queue and buffer on the way.
    demo.root(LEFT).ok("insert into t with recursive n (i) as (select 1 union all select i + 1 from n where i < 600) select i, repeat('x', 100000) from n");
    for consumer in &mut consumers {
        signal(consumer.process.id(), Signal::CONT);
        let rows = std::iter::from_fn(|| consumer.line())
            .filter(|line| line.starts_with(r#"{"op":"insert""#));
        for (id, line) in (1..=600).zip(rows) {
            assert!(line.contains(&format!(r#"{{"id":{id},"#)) && line.len() > 100_000);
        }
        assert_eq!(consumer.next()["op"], "commit");
    }
    assert!(demo.http("GET /metrics", "").contains("shardgate_stream_slow_subscribers_total"));
    one_reader();
    pass_row(&demo, &mut consumers[1], 1000);
}

#[test]
fn replaying_the_stream_gives_the_tables_whatever_fails() {
    const ROWS: u32 = 30_000;
    let mut demo = Demo::start(&["--empty"]);
    demo.configure("", PATIENT);
    let (mut app, file) = (demo.app(), demo.dir.join("checkpoint"));
    churn::create(&mut app, ROWS);
    let (churn, mut replay) = (Churn::start(demo.app(), ROWS), Replay::default());
    let start = || Consumer::start(&demo.config(), &["--checkpoint", file.to_str().unwrap()]);
    let restart = |consumer: &mut Consumer, replay: &mut Replay| {
        consumer.process.kill().unwrap();
        std::iter::from_fn(|| consumer.line())
            .filter_map(|line| serde_json::from_str(&line).ok())
            .for_each(|line| replay.apply(&line));
        (*consumer, replay.strict) = (start(), false);
    };
    let mut consumer = start();
    replay.until(&mut consumer, |replay, _| replay.rows.len() > 4000);
    wait_for("a key in the checkpoint", || {
        std::fs::read_to_string(&file).ok().filter(|text| text.contains("lastpk"))
    });
    restart(&mut consumer, &mut replay);
    replay.until(&mut consumer, |replay, _| replay.rows.len() > 8000);
    let copying = demo.status()["streams"].as_array().unwrap().last().unwrap()["shards"]["commerce/-80"]["tablet"].as_str().unwrap_or(REPLICAS[0]).to_owned();
    demo.tablet("kill", &copying);
    app.ok("alter table c add column w int");
    replay.until(&mut consumer, |_, line| line["op"] == "copy_completed");
    demo.tablet("start", &copying);
    replay.strict = true;

    let mut after = |fault: &dyn Fn(), replay: &mut Replay, restarts: bool| {
        fault();
        churn.wait_for_progress();
        if restarts {
            restart(&mut consumer, replay);
        }
        churn::catch_up(&demo, &mut consumer, replay);
        replay.strict = true;
    };
    demo.wait_for_tablet(&copying, |tablet| tablet["healthy"] == true);
    after(&|| drop(demo.run(&["reparent", "planned", "commerce/80-"])), &mut replay, false);
    after(
        &|| {
            drop(
                demo.app().ok("create table later (id int primary key)")
                    + &demo.app().ok("insert into later values (1), (4)"),
            )
        },
        &mut replay,
        true,
    );
    after(&|| demo.tablet("stop", "zone1-0000000200"), &mut replay, false);
    after(&|| demo.tablet("kill", LEFT), &mut replay, false);
    after(&|| drop(demo.app().ok("alter table c add column x json")), &mut replay, false);
    churn.stop_after_failovers();
    churn::catch_up(&demo, &mut consumer, &mut replay);
    assert!(replay.text("c", &COLUMNS) == demo.app().ok("select id, v, u from c"));
    assert_eq!(replay.text("later", &["id"]), "1 4");
}
