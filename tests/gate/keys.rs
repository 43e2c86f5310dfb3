//! Unique and foreign keys across shards: under races, beside other locks, and as an operator sees them.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::client::Client;
use crate::support::demo::{Demo, wait_for};
use crate::support::gates::{Gate, move_to_etcd, store};
use crate::support::harness::{LEFT, RIGHT};

const TABLES: [&str; 2] = [
    "create table person (id int primary key, name varchar(9) not null unique)",
    "create table pet (id int primary key, owner int not null, foreign key (owner) references person (id))",
];

fn with_tables() -> Demo {
    let demo = Demo::shards(2);
    for sql in TABLES {
        assert_eq!(demo.app().query(sql).warnings, 0);
    }
    demo
}

/// The values of a query on each shard's own server, sorted.
fn stored(demo: &Demo, sql: &str) -> Vec<String> {
    let texts = [LEFT, RIGHT].map(|alias| demo.root(alias).ok(sql));
    let mut values =
        Vec::from_iter(texts.iter().flat_map(|text| text.split_whitespace()).map(String::from));
    values.sort();
    values
}

/// Sends these in turn, and counts those that succeed. Keys may refuse one, but none may wait in vain.
fn race(mut client: Client, isolation: &str, statements: impl Iterator<Item = String>) -> usize {
    client.ok(&format!("set transaction_isolation = '{isolation}', innodb_lock_wait_timeout = 20"));
    let mut done = 0;
    for sql in statements {
        let reply = client.query(&sql);
        assert!(
            matches!(reply.error, None | Some(1062 | 1213 | 1451 | 1452)),
            "{sql}: {}",
            reply.message
        );
        done += usize::from(reply.error.is_none() && reply.affected > 0);
    }
    done
}

#[test]
fn clients_of_two_gates_race_for_names_and_parents() {
    const ROUNDS: usize = 60;
    let mut demo = with_tables();
    let etcd = move_to_etcd(&mut demo);
    let gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    gates[0].settle(2);
    let clients = [
        (0, "REPEATABLE-READ"),
        (1, "REPEATABLE-READ"),
        (0, "READ-COMMITTED"),
        (1, "READ-COMMITTED"),
    ];
    let run = |statement: &(dyn Fn(usize, usize) -> String + Sync)| {
        let (done, start) = (AtomicUsize::new(0), std::sync::Barrier::new(clients.len()));
        std::thread::scope(|scope| {
            for (number, (gate, isolation)) in clients.into_iter().enumerate() {
                let (client, done, start) = (gates[gate].app(), &done, &start);
                scope.spawn(move || {
                    start.wait();
                    let statements = (0..ROUNDS).map(|round| statement(number, round));
                    done.fetch_add(race(client, isolation, statements), Ordering::Relaxed);
                });
            }
        });
        done.into_inner()
    };

    let named = run(&|client, round| {
        format!("insert into person values ({}, 'n{round}')", round * 4 + client)
    });
    let mut names = stored(&demo, "select name from person");
    assert_eq!(names.len(), named);
    names.dedup();
    assert_eq!((named, names.len()), (ROUNDS, ROUNDS));

    let people = stored(&demo, "select id from person");
    let changed = run(&|client, round| match client % 3 {
        0 => format!("delete from person where id = {}", people[round]),
        _ => format!("insert into pet values ({}, {})", round * 4 + client, people[round]),
    });
    let (left, owners) =
        (stored(&demo, "select id from person"), stored(&demo, "select owner from pet"));
    assert!(owners.iter().all(|owner| left.contains(owner)), "{owners:?} {left:?}");
    assert_eq!(changed, ROUNDS - left.len() + owners.len());

    run(&|client, round| {
        format!(
            "insert into person values ({}, 'u{}') on duplicate key update name = name",
            1000 + round * 4 + client,
            round
        )
    });
    assert_eq!(stored(&demo, "select name from person where name like 'u%'").len(), ROUNDS);
}

#[test]
fn a_write_waits_for_one_that_it_could_contradict_and_for_no_other() {
    let demo = with_tables();
    let (mut first, mut second) = (demo.app(), demo.app());
    second.ok("set innodb_lock_wait_timeout = 20");
    for (end, error) in [("rollback", None), ("commit", Some(1062))] {
        for (own, other, alias) in [(1, 4, LEFT), (4, 1, RIGHT)] {
            first.ok("begin");
            first.ok(&format!("insert into person values ({own}, 'ann')"));
            second.send(0x03, format!("insert into person values ({other}, 'Ann')").as_bytes());
            demo.wait_for_lock_wait(alias);
            first.ok(end);
            assert_eq!(second.reply().error, error);
            assert_eq!(stored(&demo, "select name from person").len(), 1);
            first.ok("delete from person");
        }
    }

    // Both use both shards, and write neighbouring names.
    for client in [&mut first, &mut second] {
        client.ok("set innodb_lock_wait_timeout = 1");
        client.ok("begin");
    }
    first.ok("insert into person values (1, 'a'), (4, 'b')");
    second.ok("insert into person values (2, 'c'), (6, 'd')");
    first.ok("insert into person values (3, 'e')");
    second.ok("insert into person values (11, 'f')");
    for client in [&mut first, &mut second] {
        client.ok("commit");
        client.ok("set innodb_lock_wait_timeout = 20");
    }

    first.ok("begin");
    first.ok("insert into pet values (1, 4)");
    second.send(0x03, b"delete from person where id = 4");
    demo.wait_for_lock_wait(RIGHT);
    first.ok("commit");
    assert_eq!(second.reply().error, Some(1451));
}

#[test]
fn errors_have_the_words_of_one_mysql() {
    let demo = with_tables();
    let mut app = demo.app();
    app.ok("insert into person values (1, 'ann')");
    app.ok("insert into pet values (2, 1)");
    app.ok("create table odd (id int primary key, s text, n int, unique (s(3)), unique twice (n, (n * 2)))");
    app.ok("insert into odd values (1, 'ånna', 1)");
    // The rows of these lie together, so the first shard's MySQL finds the same faults by itself.
    let mut root = demo.root(LEFT);
    for (own, spread) in [
        ("insert into person values (2, 'Ánn')", "insert into person values (4, 'Ánn')"),
        ("insert into pet values (1, 9)", "insert into pet values (4, 9)"),
        ("delete from person", "delete from person"),
        ("insert into odd values (2, 'Ännie', 2)", "insert into odd values (4, 'Ännie', 2)"),
        ("insert into odd values (2, 'bo', 1)", "insert into odd values (4, 'bo', 1)"),
    ] {
        let (own, spread) = (root.query(own), app.query(spread));
        assert!(own.error.is_some());
        assert_eq!(
            (spread.error, spread.sqlstate, spread.message),
            (own.error, own.sqlstate, own.message)
        );
    }
}

#[test]
fn keys_hold_with_one_shard_targeted_and_for_a_loaded_file() {
    let demo = with_tables();
    let mut app = demo.app();
    let loaded =
        app.load("load data local infile 'f' into table person", b"1\tann\n4\tAnn\n6\tbo\n");
    assert_eq!(loaded.message, "Records: 3  Deleted: 0  Skipped: 1  Warnings: 1");
    let loaded = app.load("load data local infile 'f' into table pet", b"1\t6\n4\t4\n");
    assert_eq!((loaded.affected, loaded.warnings), (1, 1));

    let mut right = demo.target("commerce:80-");
    right.fails(1062, "insert into person values (4, 'ann')");
    right.fails(1062, "update person set name = 'ann'");
    right.fails(1451, "delete from person");
    right.ok("insert into pet values (4, 1)");
    assert_eq!(right.query("delete from pet").affected, 1);
    assert_eq!(right.query("update person set name = 'cy'").affected, 1);
    assert_eq!(right.ok("select name from person"), "cy");
    assert_eq!(stored(&demo, "select name from person"), ["ann", "cy"]);
    assert_eq!(stored(&demo, "select id from pet"), ["1"]);
}

#[test]
fn an_operator_relaxes_keys_and_enforces_them_once_the_rows_are_mended() {
    let mut demo = with_tables();
    let mut app = demo.app();
    let format = |demo: &Demo| {
        serde_json::from_str::<serde_json::Value>(&demo.sh("topology export")).unwrap()["format"]
            .clone()
    };
    assert_eq!(demo.sh("keys status commerce").matches("is enforced across shards").count(), 2);
    assert_eq!(format(&demo), 2);

    demo.sh("keys relax commerce");
    assert_eq!(format(&demo), 1, "the first release can read it again");
    app.ok("insert into person values (1, 'ann'), (4, 'Ann')");
    app.fails(1452, "insert into pet values (1, 4)");
    assert!(app.fails(1235, "update person set id = 6 where id = 1").contains("keys enforce"));
    app.ok("insert /*+ set_var(foreign_key_checks = off) */ into pet values (1, 4), (4, 9)");
    for report in [demo.sh("keys status commerce"), demo.sh("doctor")] {
        assert_eq!(report.matches("enforced only within each shard").count(), 2, "{report}");
        assert!(report.contains("shardgate keys enforce commerce"), "{report}");
    }
    let refusal = demo.refused(&["keys", "enforce", "commerce"]);
    assert!(refusal.contains("`person` has several rows with name=ann"), "{refusal}");
    assert!(refusal.contains("owner=9") && !refusal.contains("owner=4"), "{refusal}");
    demo.refuses("keys enforce commerce --tables nope", "no table `nope`");

    app.ok("update person set name = 'bo' where id = 4");
    demo.sh("keys enforce commerce --tables person");
    app.fails(1062, "insert into person values (6, 'ann')");
    app.ok("delete from pet where id = 4");
    demo.sh("keys enforce commerce");
    app.fails(1451, "delete from person where id = 4");

    demo.configure("", "[routing]\ncross_shard_transactions = false");
    let mut app = demo.app();
    assert_eq!(app.query("create table later (id int primary key, u int unique)").warnings, 1);
    let warning = app.ok("show warnings");
    assert!(warning.contains("routing.cross_shard_transactions"), "{warning}");
    app.fails(1235, "insert into person values (6, 'ann')");
    app.ok("insert into person values (6, 'cy')");
}

#[test]
fn keys_hold_from_the_first_split_on() {
    let demo = Demo::shards(1);
    let mut app = demo.app();
    TABLES.iter().for_each(|sql| drop(app.ok(sql)));
    app.ok("insert into person values (1, 'ann'), (4, 'bo')");
    app.ok("insert into pet values (1, 4), (4, 1)");
    demo.add_shards("-80,80-");
    demo.sh("reshard create commerce split --source-shards 0 --target-shards -80,80- --wait");
    demo.switch("reshard switch-traffic commerce split");
    app.fails(1062, "insert into person values (6, 'ann')");
    app.fails(1451, "delete from person where id = 4");
    app.ok("insert into pet values (6, 1)");
    app.ok("update pet set id = 2 where id = 4");
    wait_for("the way back", || {
        (demo.root(LEFT).ok("select id from pet order by id") == "1 2 6").then_some(())
    });
}

#[test]
fn what_would_not_be_exact_is_refused() {
    let demo = with_tables();
    let mut app = demo.app();
    for sql in [
        "create table toy (id int primary key, pet int, foreign key (pet) references pet (id) on delete cascade)",
        "create table noted (id int primary key, pet int)",
        "create trigger note after delete on noted for each row set @gone = old.id",
        "create table plain (id int primary key, v int)",
        "create view checked as select * from plain where v > 0 with check option",
        "alter vschema add whole table w",
        "create table w (id int primary key, owner int, foreign key (owner) references person (id))",
        "create procedure add_w() insert into w values (1, 4)",
        "insert into noted values (1, null)",
        "insert into plain values (1, 1)",
        "alter vschema on cell add vindex multicol (x, y)",
        "create table cell (x int, y int, u int unique, primary key (x, y))",
    ] {
        app.ok(sql);
    }
    for (sql, words) in [
        ("create trigger x after delete on toy for each row set @a = 1", "cascade from `pet`"),
        (
            "alter table noted add foreign key (pet) references pet (id) on delete cascade",
            "cascade from `pet`",
        ),
        ("update noted set id = 4", "INSERT or DELETE triggers"),
        ("update checked set id = 4", "CHECK OPTION"),
        (
            "insert into cell values (1, 1, 1) on duplicate key update x = values(x)",
            "a part of shard key",
        ),
        ("call add_w()", "key or a lookup across shards"),
    ] {
        let message = app.fails(1235, sql);
        assert!(message.contains(words), "{sql}: {message}");
    }
    assert!(
        demo.target("commerce:-80")
            .fails(1235, "insert into w values (1, 4)")
            .contains("USE the keyspace")
    );

    app.ok("create table y (id int primary key, n int unique, s text, g int as (id) stored unique, unique (s(9)))");
    app.ok("insert into y (id, n) values (1, 1), (11, 2), (4, 3), (14, 4)");
    app.fails(1235, "insert into y (id, n) values (6, 1) on duplicate key update s = 'a'");
    app.ok("delete from y where id > 4");
    assert!(
        app.fails(1062, "alter table y modify g int as (id % 3) stored").contains("mend the rows")
    );

    // Committed in turn, a move could lose its row.
    app.ok("lock tables plain write");
    assert!(app.fails(1235, "update plain set id = 4").contains("LOCK TABLES"));
    app.ok("unlock tables");
    app.ok("set transaction_mode = 'multi'");
    assert!(app.fails(1235, "update plain set id = 4").contains("transaction_mode"));
    assert_eq!(
        (app.ok("select id from plain"), app.ok("select id from noted")),
        ("1".into(), "1".into())
    );
}
