//! Streams, copies and reshards beside prepared branches.

use crate::support::bank::{self, Bank, SUM, TOTAL};
use crate::support::client::Client;
use crate::support::consumer::{Consumer, Replay};
use crate::support::demo::Demo;
use crate::support::harness::LEFT;

fn prepare(root: &mut Client, name: &str, sql: &str) {
    for sql in [
        &format!("xa start '{name}'"),
        sql,
        &format!("xa end '{name}'"),
        &format!("xa prepare '{name}'"),
    ] {
        root.ok(sql);
    }
}

/// The ids that the stream gives before the row with this one.
fn ids_until(consumer: &mut Consumer, last: i64) -> Vec<i64> {
    let ids = std::iter::repeat_with(|| consumer.next()["after"]["id"].as_i64()).flatten();
    ids.take_while(|id| *id != last).collect()
}

#[test]
fn a_stream_gives_a_branch_at_its_commit_wherever_it_has_started() {
    let demo = Demo::shards(1);
    let root = &mut demo.root(LEFT);
    demo.app().ok("create table t (id int primary key, body mediumtext)");
    let mut early = Consumer::from_now(&demo.config(), 1, &[]);
    prepare(root, "old", "insert into t values (1, '')");
    // More than the first search for a prepare covers, and in another file.
    root.ok("flush binary logs");
    (0..100).for_each(|id| drop(root.ok(&format!("create view v{id} as select 1"))));
    prepare(root, "undone", "insert into t values (2, '')");
    let large = Vec::from_iter((10..30).map(|id| format!("({id}, repeat('x', 1000000))")));
    prepare(root, "large", &format!("insert into t values {}", large.join(",")));
    root.ok("insert into t values (3, '')");
    assert_eq!(ids_until(&mut early, 3), [0; 0]);

    // A type of its own gives each a reader of its own.
    let mut late = Consumer::from_now(&demo.config(), 1, &["--tablet-type=primary"]);
    let mut copy = Consumer::start(&demo.config(), &["--tablet-type=rdonly,primary"]);
    assert_eq!(ids_until(&mut copy, 3), [0; 0]);
    for sql in [
        "xa rollback 'undone'",
        "xa commit 'large'",
        "xa commit 'old'",
        "xa start 'one'",
        "insert into t values (4, '')",
        "xa end 'one'",
        "xa commit 'one' one phase",
        "insert into t values (5, '')",
    ] {
        root.ok(sql);
    }
    for consumer in [&mut early, &mut late, &mut copy] {
        assert_eq!(ids_until(consumer, 5), Vec::from_iter((10..30).chain([1, 4])));
    }
    drop((early, late, copy));

    prepare(root, "purged", "insert into t values (6, '')");
    root.ok("flush binary logs");
    let newest = root.ok("show binary logs");
    let newest = newest.rsplit(' ').next().unwrap().split(',').next().unwrap();
    crate::support::demo::wait_for("the old logs to go", || {
        root.ok(&format!("purge binary logs to '{newest}'"));
        (!root.ok("show binary logs").contains(' ')).then_some(())
    });
    let mut stranded = Consumer::from_now(&demo.config(), 1, &[]);
    root.ok("xa commit 'purged'");
    let (code, errors) = stranded.finish();
    assert!(code == Some(1) && errors.contains("start again with a copy"), "{errors}");
}

#[test]
fn a_reshard_and_a_stream_under_transfers_lose_no_half() {
    let demo = Demo::shards(2);
    bank::create(&mut demo.app());
    demo.add_shards("80-c0,c0-");
    let bank = Bank::open(&[demo.port; 3]);
    let mut consumer = Consumer::start(&demo.config(), &[]);
    let stream = std::thread::spawn(move || {
        let mut replay = Replay::default();
        replay.until(&mut consumer, |_, line| line["op"] == "copy_completed");
        replay.strict = true;
        replay.until(&mut consumer, |replay, _| replay.rows.len() == 80);
        replay
    });
    demo.sh("reshard create commerce w --source-shards 80- --target-shards 80-c0,c0- --wait");
    for direction in ["switch", "reverse", "switch"] {
        demo.sh("vdiff commerce w");
        demo.switch(&format!("reshard {direction}-traffic commerce w"));
        bank.wait_for_progress();
    }
    bank.close();
    demo.sh("reshard complete commerce w");
    let mut app = demo.app();
    assert_eq!(app.ok(SUM), TOTAL);
    // These reach every shard, and so end the stream's reading.
    let marks = Vec::from_iter((100..140).map(|id| format!("({id}, 0)")));
    app.ok(&format!("insert into account values {}", marks.join(",")));
    let replay = stream.join().unwrap();
    assert_eq!(
        replay.text("account", &["id", "balance"]),
        app.ok("select id, balance from account")
    );
}
