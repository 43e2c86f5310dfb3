//! What a reshard copies, what a diff finds, and what a workflow refuses.

use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;

use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};

const CREATE: &str = "reshard create commerce w --source-shards -80,80- --target-shards 0";

/// The counts of mismatched, missing and extra rows of `odd`, and the keys of the samples.
fn differences(demo: &Demo, workflow: &str) -> String {
    let output = demo.command(&["vdiff", "commerce", workflow, "--json"]);
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let table =
        report["tables"].as_array().unwrap().iter().find(|table| table["table"] == "odd").unwrap();
    let samples = table["samples"].as_array().unwrap().iter();
    let mut samples: Vec<String> =
        samples.map(|sample| format!("{} {}", sample["kind"], sample["key"])).collect();
    samples.sort();
    assert_eq!(output.status.code(), Some(i32::from(!samples.is_empty())), "{output:?}");
    format!(
        "{} {} {} {}",
        table["mismatched"],
        table["missing"],
        table["extra"],
        samples.join(" ").replace('"', "")
    )
}

#[test]
fn odd_rows_arrive_exactly_and_a_diff_finds_what_is_planted_in_either_direction() {
    let demo = Demo::shards(1);
    let mut app = demo.app();
    app.ok("create table odd (name varchar(20), bin binary(4), doc json, f float, note text, \
        twice double as (f * 2) stored, hidden int invisible, primary key (name, bin desc), key (f), key ((hidden + 1)))");
    app.ok("create view a_outer as select 1 as n");
    app.ok("create view b_inner as select name, 'é' as e from odd");
    app.ok("create or replace view a_outer as select e from b_inner");
    app.ok("create table binned (id int primary key, word text) collate utf8mb4_bin");
    app.ok("set sql_mode = 'PIPES_AS_CONCAT'");
    app.ok("create function greet(x text) returns text deterministic return 'é' || x");
    let fill = |first: u32| {
        let row = |n: u32| {
            let (name, doc) = (
                ["Ünï", "k", "K "][n as usize % 3],
                ["null", "'null'", "'{\"a\": 1.0}'"][n as usize % 3],
            );
            format!("('{name}{n}', x'{:02x}00', {doc}, 1.2345678e{}, 'Text', {n})", n % 256, n % 30)
        };
        let rows: Vec<String> = (first..first + 700).map(row).collect();
        demo.app().ok(&format!(
            "insert into odd (name, bin, doc, f, note, hidden) values {}",
            rows.join(",")
        ));
    };
    fill(0);
    // Every column type, with its edge values.
    let samples = crate::samples::samples(&mut StdRng::seed_from_u64(1), 80000);
    app.ok("set sql_mode = 'ALLOW_INVALID_DATES'");
    let mut fill_samples = |first: usize, create: bool| {
        for (table, sample) in samples.chunks(12).enumerate() {
            let columns: Vec<String> = sample
                .iter()
                .enumerate()
                .map(|(n, sample)| format!("c{n} {}", sample.column_type))
                .collect();
            if create {
                app.ok(&format!(
                    "create table all{table} (id int primary key, {})",
                    columns.join(",")
                ));
            }
            for row in 0..sample.iter().map(|sample| sample.values.len()).max().unwrap().min(16) {
                let values: Vec<&str> = sample
                    .iter()
                    .map(|sample| &*sample.values[row % sample.values.len()])
                    .collect();
                app.ok(&format!(
                    "insert into all{table} values ({}, {})",
                    first + row,
                    values.join(",")
                ));
            }
        }
    };
    fill_samples(0, true);
    demo.add_shards("-80,80-");
    demo.sh("reshard create commerce w --source-shards 0 --target-shards -80,80- --wait");
    fill(700);
    fill_samples(100, false);
    assert_eq!(differences(&demo, "w"), "0 0 0 ");
    let definition = |shard| demo.primary_of(shard).1.ok("show create table odd");
    assert_eq!(definition("80-"), definition("0"));
    let exact =
        "select hex(name), hex(bin), doc is null, doc, cast(f as double), twice, hidden from odd";
    let (before, expected) = (
        demo.app().ok(exact),
        "1 1 1 extra name=k4, bin=0xff000000 mismatched name=k1, bin=0x01000000 missing name=k4, bin=0x04000000",
    );
    let plant = |shards: &[&str], sql: [&str; 2]| {
        for (_, mut root) in shards.iter().map(|shard| demo.primary_of(shard)) {
            sql.iter().for_each(|sql| drop(root.ok(sql)));
        }
    };
    let damage = [
        "update odd set note = 'text' where name = 'k1'",
        "update odd set bin = x'ff' where name = 'k4'",
    ];
    plant(&["-80", "80-"], damage);
    assert_eq!(differences(&demo, "w"), expected);
    plant(
        &["-80", "80-"],
        ["update odd set note = 'Text'", "update odd set bin = x'04' where name = 'k4'"],
    );

    demo.sh("reshard switch-traffic commerce w");
    let mut app = demo.app();
    assert_eq!(app.ok(exact), before);
    assert_eq!(demo.target("commerce:80-").ok("select distinct greet(e) from a_outer"), "éé");
    assert!(demo.sh("doctor").contains("problems: 0"));
    app.ok("delete from odd where hidden > 1000");
    assert_eq!(differences(&demo, "w_reverse"), "0 0 0 ");
    plant(&["0"], damage);
    assert_eq!(differences(&demo, "w_reverse"), expected);
}

#[test]
fn a_workflow_refuses_or_stops_at_what_it_could_not_keep_right() {
    let demo = Demo::with_table();
    let mut app = demo.app();
    demo.add_shards("0,-40");
    demo.refuses(
        "reshard create commerce w --source-shards -80 --target-shards -40",
        "no shard owns the range 40-80",
    );
    demo.refuses("reshard create commerce w --source-shards -80 --target-shards 0", "overlap");
    demo.refuses(
        "reshard create commerce w --source-shards -80 --target-shards 80-",
        "must serve no traffic",
    );
    let target = demo.primary_of("0").0;
    for (aliases, make, unmake, words) in [
        (&[&*target][..], "create table x (id int)", "drop table x", "is not empty"),
        (&[LEFT, RIGHT], "create table x (id int primary key)", "drop table x", "no VSchema entry"),
        (
            &[LEFT, RIGHT],
            "create definer = gone view x as select 1",
            "drop view x",
            "runs as gone@%",
        ),
        (&[LEFT], "create unique index x on t (id, v)", "drop index x on t", "`t` differs"),
    ] {
        aliases.iter().for_each(|alias| drop(demo.root(alias).ok(make)));
        demo.refuses(CREATE, words);
        aliases.iter().for_each(|alias| drop(demo.root(alias).ok(unmake)));
    }

    // Keys 1 and 4 lie on different shards, so each may have this address.
    app.ok(
        "create table member (id bigint primary key, email varchar(50) unique, key (email, id))",
    );
    demo.sh("keys relax commerce");
    app.ok("insert into member values (1, 'ann'), (4, 'Ann'), (2, 'bob')");
    demo.refuses(&format!("{CREATE} --wait"), "clashes with a row of another source");
    demo.refuses("reshard switch-traffic commerce w", "clashes");
    assert_eq!(demo.root(&target).ok("select count(*) from member where email = 'ann'"), "1");
    app.ok("update member set email = 'eve' where id = 4");
    let following = || {
        wait_for("the workflow", || {
            (demo.status()["workflows"][0]["state"] == "following").then_some(())
        })
    };
    following();
    demo.sh("vdiff commerce w");

    // A commit can be in the binlog before it is seen, so a row is judged only once it is not locked.
    let mut rival = demo.root(RIGHT);
    rival.ok("begin");
    rival.ok("update member set email = 'amy' where id = 4");
    app.ok("update member set email = 'eve' where id = 2");
    demo.wait_for_lock_wait(RIGHT);
    rival.ok("commit");
    following();
    demo.sh("vdiff commerce w");

    // A row of the same source that is in the way is only out of date.
    demo.root(&target).ok("insert into member values (3, 'stale')");
    app.ok("insert into member values (5, 'stale')");
    demo.sh("vdiff commerce w");

    // One source is far behind, with an address that has gone to the other since.
    let mut blocker = demo.root(&target);
    blocker.ok("begin");
    blocker.ok("select * from t where id = 1 for update");
    app.ok("update t set v = 5 where id = 1");
    demo.wait_for_lock_wait(&target);
    for sql in [
        "insert into member values (3, 'moved')",
        "delete from member where id = 3",
        "insert into member values (6, 'moved')",
        "update member set email = 'old' where id = 2",
        "update member set email = 'bob' where id = 4",
    ] {
        app.ok(sql);
    }
    wait_for("the other source", || {
        (demo.root(&target).ok("select id from member where email in ('moved', 'bob')") == "4 6")
            .then_some(())
    });
    drop(blocker);
    demo.sh("vdiff commerce w");
    demo.root(&target).ok("alter table member modify email varchar(9)");
    demo.refuses("reshard switch-traffic commerce w", "commerce.member differs");
    demo.root(&target).ok("alter table member modify email varchar(50)");

    assert!(app.fails(1105, "alter vschema on t add vindex hash (v)").contains("workflow `w`"));
    assert!(app.fails(1105, "alter table t add x int").contains("workflow `w`"));
    demo.refuses(
        &format!("vschema apply commerce {}", demo.file("v.json", "{\"sharded\": true}")),
        "workflow `w`",
    );
    demo.refuses("shard remove commerce/0", "part of a workflow");
    demo.refuses("reshard complete commerce w", "writes are still on the sources");
    let mut blocker = demo.root(&target);
    blocker.ok("lock tables t read");
    app.ok("update t set v = 1");
    demo.refuses("reshard switch-traffic commerce w", "the workflow lags");
    drop(blocker);
    demo.root(RIGHT).ok("alter table t add behind_its_back int");
    demo.refuses("reshard switch-traffic commerce w", "alter table t add behind_its_back int");
    assert!(demo.sh("reshard status commerce w").contains("behind_its_back"));
    demo.sh("reshard cancel commerce w");
    assert_eq!(demo.root(&target).ok("show tables"), "");
    demo.root(RIGHT).ok("alter table t drop behind_its_back");
    demo.sh(&format!("{CREATE} --wait"));
    demo.sh("vdiff commerce w");
}
