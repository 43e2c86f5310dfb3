//! `shardgate doctor` on copies of reference tables that have come apart.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::support::client::Client;
use crate::support::demo::{Demo, wait_for};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::process::StopOnDrop;

const CLEAN: &str = "problems: 0; warnings: 0\n";

fn add_reference_table(demo: &Demo, name: &str, columns: &str) {
    let mut app = demo.app();
    app.ok(&format!("alter vschema add reference table {name}"));
    app.ok(&format!("create table {name} ({columns})"));
}

fn run_all(mut client: Client, statements: &[&str]) {
    for sql in statements {
        client.ok(sql);
    }
}

fn numbers(last: u32) -> String {
    Vec::from_iter((1..=last).map(|id| format!("({id})"))).join(",")
}

/// Checks the exit code of a doctor's run and the words in its report.
#[track_caller]
fn expect(demo: &Demo, line: &str, code: i32, all_words: &[&str]) {
    let output = demo.command(&Vec::from_iter(line.split(' ')));
    let report = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(code), "{report}");
    for words in all_words {
        assert!(report.contains(words), "{words}: {report}");
    }
}

#[test]
fn differing_copies_are_found_mended_exactly_and_then_clean() {
    let demo = Demo::shards(2);
    let columns = "id int primary key, u int unique, f float, b varbinary(9), j json, l char(3) charset latin1, \
        at timestamp(6) null on update current_timestamp(6), g int as (id + 1), hidden int invisible";
    add_reference_table(&demo, "r", columns);
    add_reference_table(&demo, "word", "w varchar(9) primary key");
    demo.app().ok(&format!("insert into r (id) values {}", numbers(2000)));
    demo.app().ok(r#"update r set u = id, f = 1.2345678, b = x'00ff27', j = '{"a": 1.0}', l = 'é', at = '2020-01-02 03:04:05.678', hidden = 7"#);
    demo.app().ok("insert into word values ('tea')");
    assert_eq!(demo.sh("doctor"), CLEAN);

    let damage = [
        "delete from r where id in (150, 1999)",
        // Row 0 takes a unique value that a missing row needs.
        "insert into r (id, u) values (0, 150), (3000, null), (3001, null)",
        "update r set f = 1.2345679, at = at where id = 200",
        "update r set hidden = null, b = '', j = '1', l = 'e' where id = 1800",
        "update word set w = 'TEA'",
    ];
    run_all(demo.root(RIGHT), &damage);
    let found = "commerce/80-: reference table `r` differs from its copy on shard -80: 2 missing, 3 extra and 2 changed rows, such as id=";
    let case = "0 missing, 0 extra and 1 changed rows, such as w=tea";
    expect(&demo, "doctor", 1, &[&format!("problem: {found}150"), case, "--fix` does it"]);
    let limited =
        ["0 missing, 1 extra and 0 changed rows, such as id=0", "only the first 149 rows of `r`"];
    expect(&demo, "doctor --rows 149", 1, &limited);

    let contents = "select *, hidden, cast(f as double), (select w from word) from r order by id";
    let before = demo.root(LEFT).query(contents).rows;
    expect(&demo, "doctor --fix", 0, &[&format!("fixed: {found}"), case, CLEAN]);
    assert_eq!(before.len(), 2000);
    assert!(demo.root(LEFT).query(contents).rows == before);
    assert!(demo.root(RIGHT).query(contents).rows == before);
    assert_eq!(demo.sh("doctor"), CLEAN);
}

#[test]
fn mending_changes_no_child_row_and_fires_no_trigger() {
    let demo = Demo::shards(2);
    add_reference_table(&demo, "r", "id int primary key, code int unique, v int");
    add_reference_table(
        &demo,
        "leaf",
        "id int primary key, r int, foreign key (r) references r (id)",
    );
    add_reference_table(&demo, "watched", "id int primary key");
    let setup = [
        "create table child (id bigint primary key, r int, code int, \
         foreign key (r) references r (id) on delete cascade, foreign key (code) references r (code) on update cascade)",
        "create trigger bump before insert on watched for each row set new.id = new.id + 1",
        "insert into r values (1, 1, 0), (2, 2, 0), (3, 3, 0)",
        "insert into leaf values (3, 3)",
        "insert into watched values (1)",
    ];
    run_all(demo.app(), &setup);
    let damage = [
        "update r set v = 9 where id = 1",
        "update r set code = 20 where id = 2",
        "delete from leaf",
        "delete from r where id = 3",
        "insert into r values (8, 8, 0), (9, 9, 0)",
        "insert into leaf values (8, 8)",
        "insert into child values (4, 9, null), (6, 1, 20)",
        "delete from watched",
    ];
    run_all(demo.root(RIGHT), &damage);
    let blocked = [
        "0 missing, 1 extra and 1 changed rows, such as id=2; the row with id=2 is not mended, since rows of `commerce`.`child` refer to it",
        "after USE `commerce:80-`",
        "would fire trigger `bump`",
        "problems: 2;",
    ];
    expect(&demo, "doctor --fix", 1, &blocked);
    let mut right = demo.root(RIGHT);
    assert_eq!(right.ok("select * from child order by id"), "4,9,NULL 6,1,20");
    assert_eq!(right.ok("select * from r order by id"), "1,1,0 2,20,0 3,3,0 9,9,0");
    assert_eq!(right.ok("select * from leaf"), "3,3");

    run_all(demo.target("commerce:80-"), &["delete from child", "insert into watched values (1)"]);
    expect(&demo, "doctor --fix", 0, &[CLEAN]);
    assert_eq!(demo.sh("doctor"), CLEAN);
}

#[test]
fn copies_without_a_key_or_under_a_lock_or_a_workflow_are_only_reported() {
    let demo = Demo::shards(2);
    add_reference_table(&demo, "r", "id int primary key");
    add_reference_table(&demo, "heap", "f float");
    run_all(demo.app(), &["insert into r values (1)", "insert into heap values (1.2345678), (2)"]);
    run_all(demo.root(RIGHT), &["delete from heap", "insert into heap values (2), (1.2345678)"]);
    expect(&demo, "doctor", 0, &["problems: 0; warnings: 1"]);
    demo.root(RIGHT).ok("update heap set f = 1.2345679 where f < 2");
    expect(&demo, "doctor --fix", 1, &["`heap` differs", "2 rows here and 2 there"]);
    expect(&demo, "doctor --rows 1", 0, &["`heap` was not compared"]);
    demo.app().ok("drop table heap");

    demo.root(RIGHT).ok("delete from r");
    let mut holder = demo.root(LEFT);
    holder.ok("begin");
    holder.ok("select * from r for update");
    expect(&demo, "doctor --fix", 0, &["keep its rows locked"]);
    holder.ok("rollback");

    demo.add_shards("80-c0,c0-");
    demo.sh("reshard create commerce w --source-shards 80- --target-shards 80-c0,c0-");
    expect(&demo, "doctor --fix", 1, &["1 missing", "complete or cancel workflow `w` first"]);
    assert_eq!(demo.root(RIGHT).ok("select count(*) from r"), "0");
}

#[test]
fn a_watch_only_keyspace_is_not_mended() {
    let mut demo = Demo::shards(2);
    add_reference_table(&demo, "r", "id int primary key");
    demo.root(RIGHT).ok("insert into r values (1)");
    let export = demo.sh("topology export");
    let export = export.replace(r#""watch_only": false"#, r#""watch_only": true"#);
    demo.kill_gate();
    demo.run(&["topology", "restore", &demo.file("watched.json", &export)]);
    demo.restart_gate(|config| config);
    expect(&demo, "doctor --fix", 1, &["1 extra", "no rows in a watch-only keyspace"]);
    assert_eq!(demo.root(RIGHT).ok("select * from r"), "1");
}

#[test]
fn writers_cause_no_finding_and_lose_nothing_to_a_fix() {
    let demo = Demo::shards(2);
    add_reference_table(&demo, "r", "id int primary key, v int default 0");
    add_reference_table(&demo, "heap", "v int");
    demo.app().ok(&format!("insert into r (id) values {}", numbers(5)));
    demo.app().ok("insert into heap values (0)");
    let stop = AtomicBool::new(false);
    let rounds = AtomicU64::new(0);
    std::thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        for own in [101, 102] {
            let mut app = demo.app();
            let stop = &stop;
            let rounds = &rounds;
            scope.spawn(move || {
                while !stop.load(Ordering::SeqCst) {
                    app.ok(&format!("insert into r (id) values ({own})"));
                    app.ok("update r set v = v + 1 where id in (1, 2, 3, 4, 5)");
                    app.ok("update heap set v = v + 1");
                    app.ok(&format!("delete from r where id = {own}"));
                    rounds.fetch_add(1, Ordering::SeqCst);
                }
            });
        }
        wait_for("the writers", || (rounds.load(Ordering::SeqCst) > 0).then_some(()));
        for _ in 0..8 {
            // The one warning is that `heap` has no key.
            expect(&demo, "doctor", 0, &["problems: 0; warnings: 1"]);
            assert!(!demo.sh("doctor --fix").contains("fixed: "));
            run_all(
                demo.root(RIGHT),
                &["update r set v = -1000000 where id = 2", "delete from r where id = 4"],
            );
            expect(&demo, "doctor --fix", 0, &["1 missing, 0 extra and 1 changed"]);
        }
    });
    let rounds = rounds.into_inner();
    let expected = Vec::from_iter((1..=5).map(|id| format!("{id},{rounds}"))).join(" ");
    for alias in [LEFT, RIGHT] {
        assert_eq!(demo.root(alias).ok("select * from r order by id"), expected);
    }
}
