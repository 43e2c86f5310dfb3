//! Splits and merges under load, and the rules for moving traffic.

use std::process::Command;

use crate::churn::{self, Churn};
use crate::support::client::integers;
use crate::support::consumer::{Consumer, Replay};
use crate::support::demo::{BINARY, Demo, PATIENT, wait_for};
use crate::support::harness::LEFT;
use crate::support::ledger::{self, Ledger};

#[test]
fn one_shard_becomes_two_then_three_then_one_and_clients_notice_nothing() {
    let mut demo = Demo::shards(1);
    demo.configure("", PATIENT);
    let mut app = demo.app();
    churn::create(&mut app, 3000);
    app.ok(ledger::TABLE);
    let (ledger, churn) = (Ledger::start(&[demo.port]), Churn::start(demo.app(), 3000));
    let (mut consumer, mut replay) = (Consumer::start(&demo.config(), &[]), Replay::default());
    replay.until(&mut consumer, |_, line| line["op"] == "copy_completed");
    replay.strict = true;
    let prepared = app.prepare("select id from barrier where id = ?").unwrap();
    for (from, to) in [("0", "-80,80-"), ("-80,80-", "-40,40-c0,c0-"), ("-40,40-c0,c0-", "0")] {
        demo.add_shards(to);
        demo.sh(&format!(
            "reshard create commerce w --source-shards {from} --target-shards {to} --wait"
        ));
        demo.sh("vdiff commerce w");
        let (mut locker, checkpoint) = (demo.app(), demo.dir.join(format!("before{to}")));
        locker.ok("do get_lock('job', 0)");
        let resumed = ["--checkpoint", checkpoint.to_str().unwrap(), "--tables=barrier"];
        let early = Consumer::from_now(&demo.config(), from.split(',').count(), &resumed);
        wait_for("a checkpoint", || checkpoint.exists().then_some(()));
        drop(early);

        demo.switch("reshard switch-traffic commerce w");
        assert!(locker.query("select 1").error.is_some(), "it went on without its lock");
        if from == "-80,80-" {
            churn.wait_for_progress();
            demo.switch("reshard reverse-traffic commerce w");
            churn.wait_for_progress();
            demo.sh("vdiff commerce w");
            demo.switch("reshard switch-traffic commerce w");
        }
        churn.wait_for_progress();
        demo.sh("vdiff commerce w_reverse");
        churn::catch_up(&demo, &mut consumer, &mut replay);
        churn::catch_up(
            &demo,
            &mut Consumer::start(&demo.config(), &resumed),
            &mut Replay::default(),
        );
        demo.sh("reshard complete commerce w");
        assert_eq!(app.ok("show vitess_shards").replace("commerce/", "").replace(' ', ","), to);
        assert_eq!(app.execute(prepared, 0, &integers(&[4], true))[0].rows.len(), 1);
    }
    assert_eq!((ledger.audit(&mut app), churn.stop()), (vec![], vec![]));
    churn::catch_up(&demo, &mut consumer, &mut replay);
    assert_eq!(replay.text("c", &churn::COLUMNS), app.ok("select id, v, u from c"));
    assert_eq!(replay.text("ledger", &["id", "entry"]), app.ok("select id, entry from ledger"));
    assert_eq!(demo.root(LEFT).ok("select count(*) > 2000, @@read_only from c"), "1,1");
}

#[test]
fn writes_leave_no_reads_behind_unless_forced_and_the_old_shard_stays_closed() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=2", "--cells=zone1,zone2", "--empty"]);
    demo.configure("", PATIENT);
    let mut app = demo.app();
    churn::create(&mut app, 20_000);
    let churn = Churn::start(demo.app(), 20_000);
    demo.add_shards("-80,80-");
    let switch = "reshard switch-traffic commerce w";

    // The copy waits for a replica of a target, and outlives a source tablet and a target's primary.
    let mut delayed = demo.root("zone2-0000000301");
    delayed.ok("lock instance for backup");
    demo.sh("reshard create commerce w --source-shards 0 --target-shards -80,80-");
    let mut blocker = demo.primary_of("-80").1;
    blocker.ok("lock tables c read");
    demo.refuses(switch, "the copy of shard 0 has not ended");
    let status = || demo.status()["workflows"][0].clone();
    let source =
        wait_for("a source", || status()["shards"][0]["tablet"].as_str().map(String::from));
    assert_ne!(source, LEFT, "it reads a replica");
    wait_for("lag", || {
        let tablet = demo.wait_for_tablet("zone2-0000000301", |_| true);
        (tablet["lag_seconds"].as_f64()? > 2.5).then_some(())
    });
    for alias in [&*source, "zone1-0000000200"] {
        demo.tablet("kill", alias);
    }
    wait_for("the copy to slow down", || {
        status()["reason"].as_str()?.contains("while zone2-0000000301 lags").then_some(())
    });
    delayed.ok("unlock instance");
    for alias in [&*source, "zone1-0000000200"] {
        demo.tablet("start", alias);
    }
    // Neither a replica of the source nor a target takes the clients' writes.
    assert_eq!(churn.stop(), [""; 0]);
    demo.restart_gate(|config| config);
    let (mut app, churn) = (demo.app(), Churn::start(demo.app(), 20_000));
    demo.sh("reshard status commerce w --wait");
    demo.sh("vdiff commerce w --tablet-types replica");
    demo.refuses(
        "vdiff commerce w --tablet-types rdonly",
        "shard commerce/80- has no rdonly tablet",
    );

    let shards_of = |kind: &str| demo.target(&format!("commerce@{kind}")).ok("show vitess_shards");
    demo.refuses(
        &format!("{switch} --tablet-types primary"),
        "--tablet-types rdonly,replica,primary",
    );
    demo.switch(&format!("{switch} --tablet-types replica --cells zone1"));
    assert_eq!(shards_of("replica"), "commerce/-80 commerce/80-");
    demo.refuses(&format!("{switch} --tablet-types primary"), "replica reads in zone2 would stay");
    assert!(demo.switch(&format!("{switch} --dry-run")).contains("fence 0"));
    assert_eq!(shards_of("primary"), "commerce/0");
    let said = demo.switch(&format!("{switch} --tablet-types primary --force"));
    assert!(
        said.contains("has no rdonly tablets") && said.contains("warning: replica reads in zone2"),
        "{said}"
    );
    demo.refuses("reshard complete commerce w", "replica reads in zone2");
    demo.refuses("reshard cancel commerce w", "writes have moved");
    demo.refuses(
        "reshard reverse-traffic commerce w --tablet-types primary",
        "replica reads in zone1 would stay",
    );

    demo.tablet("stop", LEFT);
    demo.tablet("start", LEFT);
    wait_for("a reparent", || {
        demo.command(&["reparent", "planned", "commerce/0"]).status.success().then_some(())
    });
    churn.wait_for_progress();
    demo.target("commerce:0").fails(1290, "delete from c");
    demo.sh("reshard status commerce w_reverse --wait");
    demo.sh("vdiff commerce w_reverse");
    demo.switch(&format!("{switch} --tablet-types replica"));
    assert_eq!(churn.stop(), [""; 0]);
    demo.sh("vdiff commerce w_reverse --tablet-types primary");
    assert_eq!(
        demo.primary_of("0").1.ok("select id, v, u from c"),
        app.ok("select id, v, u from c")
    );
    demo.sh("reshard complete commerce w");
    demo.restart_gate(|config| config);
    assert_eq!(
        demo.status()["shards"].as_array().unwrap().len(),
        2,
        "the config brings no shard back"
    );
}

#[test]
fn the_manuals_walk_through_works() {
    let demo = Demo::start(&["--replicas=0"]);
    let before = demo.app().ok("select * from orders join product using (sku)");
    let manual = include_str!("../../docs/resharding.md");
    let commands = manual
        .split("```")
        .nth(1)
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("$ shardgate "));
    for line in commands {
        let mut command = Command::new(BINARY);
        command
            .env("SHARDGATE_CONFIG", demo.config())
            .args(line.split('#').next().unwrap().split_whitespace());
        if line.starts_with("demo") {
            command.arg("--dir").arg(&demo.dir);
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
    }
    let mut app = demo.app();
    assert_eq!(app.ok("show vitess_shards"), "commerce/-40 commerce/40-80 commerce/80-");
    assert_eq!(app.ok("select * from orders join product using (sku)"), before);
    assert_eq!(demo.target("commerce:40-80").ok("select count(*) from product"), "3");
    assert!(app.query("insert into customer (email) values ('new')").insert_id > 20);
}

#[test]
fn a_stream_stops_at_the_switch_if_asked_with_a_position_on_the_new_shards() {
    let demo = Demo::shards(1);
    demo.app().ok("create table t (id bigint primary key)");
    demo.add_shards("-80,80-");
    demo.sh("reshard create commerce w --source-shards 0 --target-shards -80,80- --wait");
    let checkpoint = demo.dir.join("position");
    let options = ["--stop-on-reshard", "--checkpoint", checkpoint.to_str().unwrap()];
    let mut consumer = Consumer::from_now(&demo.config(), 1, &options);
    demo.app().ok("insert into t values (1)");
    demo.switch("reshard switch-traffic commerce w");
    demo.app().ok("insert into t values (4)");
    let rest: Vec<String> = std::iter::from_fn(|| consumer.line()).collect();
    let inserts: Vec<&String> = rest.iter().filter(|line| line.contains("\"insert\"")).collect();
    assert!(matches!(inserts[..], [only] if only.contains("\"id\":1")), "{rest:?}");
    assert_eq!(consumer.finish().0, Some(0));
    let (next, _) = Consumer::start(&demo.config(), &options).change();
    assert_eq!((&next["shard"], &next["after"]["id"]), (&"80-".into(), &4.into()));
}
