//! Tables that get another shard key, or another kind of place.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::support::client::Client;
use crate::support::consumer::Consumer;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::scribes::{self, Scribes};

pub fn by(column: &str) -> Value {
    json!({ "column_vindexes": [{ "column": column, "name": "h" }] })
}

/// The path of a VSchema with these tables.
pub fn vschema(demo: &Demo, tables: Value) -> String {
    let whole =
        json!({ "sharded": true, "vindexes": { "h": { "type": "xxhash" } }, "tables": tables });
    demo.file("rekey.json", &whole.to_string())
}

#[test]
fn a_shard_key_changes_and_changes_back_under_writes_and_a_stream() {
    let demo = Demo::start(&["--shards=2", "--replicas=1", "--empty"]);
    let mut app = demo.app();
    app.ok(scribes::TABLE);
    let mut stream = Consumer::from_now(&demo.config(), 2, &[]);
    let scribes = Scribes::start([demo.app(), demo.app()]);
    let file = vschema(&demo, json!({ "note": by("owner") }));
    demo.refuses(&format!("vschema apply commerce {file}"), "shardgate rekey");
    demo.sh(&format!("rekey create commerce w --vschema {file} --wait"));
    let shards = |app: &mut Client, prefix: &str| {
        app.query(format!("vexplain {prefix} select * from note where owner = 1")).rows.len()
    };
    assert_eq!([shards(&mut app, ""), shards(&mut app, "workflow w")], [2, 1]);
    demo.sh("vdiff commerce w");
    demo.refuses("move-tables cancel commerce w", "use `shardgate rekey`");
    demo.sh("rekey switch-traffic commerce w --tablet-types replica");
    let mut reader = demo.target("commerce@replica");
    assert_ne!(reader.ok("select count(*) from note"), "0");
    for (direction, expected) in [("switch", 1), ("reverse", 2), ("switch", 1)] {
        demo.switch(&format!("rekey {direction}-traffic commerce w"));
        assert_eq!(shards(&mut app, ""), expected);
        scribes.wait_for_progress();
        demo.sh("vdiff commerce w");
        reader.ok("select count(*) from note");
    }
    demo.sh("rekey complete commerce w");
    scribes.audit(&mut app);
    // The primary key spans the shards now.
    let taken = app.ok("select min(id) from note");
    for owner in 0..4 {
        app.fails(1062, &format!("insert into note values ({taken}, {owner}, 0, 'new')"));
    }
    assert!(demo.command(&["doctor"]).status.success());
    app.ok("insert into note (owner, n, tag) values (1, 1, 'last')");
    // A row that changes its shard may come on the one before it goes from the other.
    let rows = app.ok("select tag from note");
    let (expected, mut counts) = (
        BTreeMap::from_iter(rows.split(' ').map(|tag| (tag.into(), 1))),
        BTreeMap::<String, i32>::new(),
    );
    let mut seen = BTreeSet::new();
    while counts != expected {
        let line = stream.next();
        assert_ne!(line["op"], "ddl");
        for (image, change) in [("before", -1), ("after", 1)] {
            let Some(tag) = line[image]["tag"].as_str() else { continue };
            assert!(seen.insert((image, line[image].to_string())), "it has come twice: {line}");
            *counts.entry(tag.into()).or_default() += change;
        }
        counts.retain(|_, count| *count != 0);
    }
}

#[test]
fn tables_become_whole_sharded_and_reference_with_their_keys_and_triggers() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    for sql in [
        "create table kind (id int auto_increment primary key, name varchar(9))",
        "create table thing (id int primary key, kind int not null, v int, foreign key (kind) references kind (id) on delete cascade)",
        "create trigger shout before insert on kind for each row set new.name = upper(new.name)",
        "insert into kind (name) values ('a'), ('b'), ('c'), ('d'), ('e'), ('f')",
        "insert into thing select id, id, 0 from kind",
    ] {
        app.ok(sql);
    }
    let definitions = || {
        ["kind", "thing"].map(|table| {
            demo.root(RIGHT)
                .ok(&format!("show create table {table}"))
                .split(") ENGINE")
                .next()
                .unwrap()
                .to_owned()
        })
    };
    let before = definitions();
    let count = |table: &str| {
        [LEFT, RIGHT].map(|alias| {
            demo.root(alias).ok(&format!("select count(*) from {table}")).parse::<usize>().unwrap()
        })
    };
    for (round, (table, entry)) in [
        ("kind", json!({ "type": "reference" })),
        ("thing", json!({ "pinned": "00" })),
        ("kind", by("id")),
        ("thing", by("kind")),
        ("kind", json!({ "pinned": "00" })),
    ]
    .into_iter()
    .enumerate()
    {
        let file = vschema(&demo, json!({ table: entry }));
        demo.sh(&format!("rekey create commerce w --vschema {file} --wait"));
        app.ok(&format!("delete from kind where id = {}", round + 1));
        demo.sh("vdiff commerce w");
        demo.switch("rekey switch-traffic commerce w");
        let id = app.query("insert into kind (name) values ('new')").insert_id;
        app.ok(&format!("insert into thing values ({}, {id}, 0)", round + 10));
        app.fails(1452, "insert into thing values (99, 1, 0)");
        assert_eq!(app.ok("select count(*), sum(name = binary upper(name)) from kind join thing on kind = kind.id"), "6,6");
        demo.sh("vdiff commerce w");
        demo.sh("rekey complete commerce w");
        assert_eq!(definitions(), before);
        match (entry["type"].is_string(), entry["pinned"].is_string()) {
            (true, _) => assert_eq!(count(table), [6, 6]),
            (_, true) => assert_eq!(count(table), [6, 0]),
            _ => assert_eq!(count(table).iter().sum::<usize>(), 6),
        }
    }
    let file = vschema(&demo, json!({ "thing": by("nothing") }));
    demo.refuses(&format!("rekey create commerce w --vschema {file}"), "lacks its shard key");
    demo.refuses(
        &format!("rekey create commerce w --vschema {}", vschema(&demo, json!({}))),
        "as it is now",
    );
}

#[test]
fn rows_that_clash_on_their_way_are_settled_behind_the_fence_too() {
    let demo = Demo::shards(2);
    let mut app = demo.app();
    app.ok("create table t (id int primary key, tag int unique)");
    app.ok("insert into t values (1, 1), (4, 4)");
    let file = vschema(&demo, json!({ "t": { "pinned": "00" } }));
    demo.sh(&format!("rekey create commerce w --vschema {file} --wait"));
    let mut blocker = demo.root(LEFT);
    let standby = blocker.ok("select table_schema from information_schema.tables where table_name = 't' and table_schema <> 'commerce'");
    blocker.ok("begin");
    blocker.ok(&format!("select * from {standby}.t for update"));
    // The rows of two shards swap their values, so whichever arrives first meets the other's old state.
    app.ok("begin");
    for (id, tag) in [(1, 0), (4, 1), (1, 4)] {
        app.ok(&format!("update t set tag = {tag} where id = {id}"));
    }
    let mut shards = [LEFT, RIGHT].map(|alias| demo.root(alias));
    std::thread::scope(|scope| {
        scope.spawn(|| demo.switch("rekey switch-traffic commerce w"));
        wait_for("the hold", || {
            demo.sh("rekey status commerce w").contains("is switching").then_some(())
        });
        app.ok("commit");
        for shard in &mut shards {
            wait_for("the fence", || {
                shard.ok("show tables from commerce like 't'").is_empty().then_some(())
            });
        }
        blocker.ok("commit");
    });
    assert_eq!(app.ok("select * from t"), "1,4 4,1");
}
