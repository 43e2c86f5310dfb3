//! The controller when its store fails, a record is unreadable, or its own work is cut short.

use serde_json::Value;

use crate::support::client::{APP, Client, Login};
use crate::support::demo::{Demo, PATIENT, wait_for};
use crate::support::etcd::Etcd;
use crate::support::gates::{Gate, by_role, move_to_etcd, store};
use crate::support::harness::{FIRST, LEFT, RIGHT, problem};
use crate::support::ledger::{self, Ledger};

/// Starts a planned reparent, and runs `fail` while an open transaction keeps it in its hold.
fn fail_under_hold(
    app: &mut Client,
    command: impl Fn(&[&str]) -> std::process::Output + Sync,
    fail: impl FnOnce(),
) {
    app.ok("begin");
    app.ok("insert into ledger (entry) values (-1)");
    std::thread::scope(|scope| {
        let reparent = scope.spawn(|| command(&["reparent", "planned", "commerce/0"]));
        wait_for("the hold", || {
            let status: Value =
                serde_json::from_slice(&command(&["status", "--json"]).stdout).ok()?;
            (status["shards"][0]["buffer"]["cause"] == "reparent").then_some(())
        });
        fail();
        app.query("rollback");
        app.ok("insert into ledger (entry) values (1 << 60)");
        // With no store it cannot hear how the command has ended, and says so after a while.
        assert!(!reparent.join().unwrap().status.success());
    });
}

#[test]
fn the_old_primary_serves_again_when_the_folder_fails_under_a_reparent() {
    let mut demo = Demo::start(&["--shards=1", "--empty"]);
    demo.configure("", PATIENT);
    demo.app().ok(ledger::TABLE);
    let ledger = Ledger::start(&[demo.port]);
    let draft = demo.dir.join("topology/cluster/commerce/shards/0.json.draft");
    fail_under_hold(
        &mut demo.app(),
        |line| demo.command(line),
        || std::fs::create_dir(&draft).unwrap(),
    );
    ledger.wait_for_progress();
    demo.wait_for_problem("store_lost", "writes_fail");
    assert_eq!((demo.primary(), &demo.status()["store_reachable"]), (LEFT.into(), &false.into()));
    assert!(demo.counter("task_failures_total") > 0);
    std::fs::remove_dir(draft).unwrap();
    demo.wait_until_whole();
    demo.sh("reparent planned commerce/0");
    ledger.audit(&mut demo.app());
}

#[test]
fn the_old_primary_serves_again_when_etcd_stops_under_a_reparent() {
    let mut demo = Demo::start(&["--shards=1", "--empty"]);
    let mut etcd = Etcd::new(&[]);
    demo.app().ok(ledger::TABLE);
    demo.kill_gate();
    let mut gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    let [controller, other] = by_role(&mut gates);
    let ledger = Ledger::start(&[controller.port, other.port]);
    fail_under_hold(&mut other.app(), |line| other.command(line), || etcd.kill());
    ledger.wait_for_progress();
    assert!(problem(&controller.status(), "store_lost").unwrap().starts_with("unreachable"));
    etcd.start();
    other.settle(2);
    assert_eq!(other.primary(), LEFT);
    ledger.audit(&mut other.app());
}

#[test]
fn an_unreadable_record_affects_only_its_keyspace() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=3", "--empty"]);
    demo.add_blog("zone1-0000000103");
    demo.app().ok(ledger::TABLE);
    let etcd = move_to_etcd(&mut demo);
    let mut gate = Gate::start(&demo, &store(&etcd));
    gate.settle(1);
    let key = "/shardgate/cluster/blog/keyspace";
    let blog = |gate: &Gate| Client::connect(gate.port, Login { database: "blog", ..APP });
    let wait_for_fault = |gate: &Gate, cause: &str| {
        wait_for(cause, || {
            problem(&gate.status(), "unreadable_record").filter(|text| text.starts_with(cause))
        });
    };

    // A field of a later release outlives a rewrite.
    let mut stored: Value =
        serde_json::from_str(&etcd.etcdctl(&["get", "--print-value-only", key])).unwrap();
    stored["record"]["later"] = 7.into();
    etcd.etcdctl(&["put", key, &stored.to_string()]);
    gate.run(&["vschema", "apply", "blog", &demo.file("vschema.json", r#"{"sharded": true}"#)]);
    let good = etcd.etcdctl(&["get", "--print-value-only", key]);
    assert!(good.contains(r#""later": 7"#) && good.contains(r#""sharded": true"#), "{good}");

    // A damaged one is served as it was last read, and can be exported so.
    etcd.etcdctl(&["put", key, "{"]);
    wait_for_fault(&gate, "damaged");
    let mut reader = blog(&gate).unwrap();
    assert_eq!(reader.ok("select 1"), "1");
    let export = demo.file("topology.json", &gate.run(&["topology", "export"]));

    etcd.etcdctl(&["put", key, r#"{"format": 99}"#]);
    wait_for_fault(&gate, "newer");
    wait_for("the refusal", || {
        reader.query("select * from post").message.contains("needs a newer shardgate").then_some(())
    });
    gate.restart();
    assert!(blog(&gate).err().unwrap().message.contains("needs a newer shardgate"));
    assert!(!gate.command(&["keyspace", "create", "blog"]).status.success());
    assert!(!gate.command(&["topology", "export"]).status.success());
    let ledger = Ledger::start(&[gate.port]);
    demo.tablet("kill", LEFT);
    wait_for("a new primary", || (gate.primary() != LEFT).then_some(()));
    ledger.audit(&mut gate.app());

    // It leaves the office to a gate that can read the record.
    let later_gate = "/shardgate/live/gates/later";
    let presence = r#"{"format": 1, "record": {"drained": [], "capabilities": {"format": 99}}}"#;
    etcd.etcdctl(&["put", later_gate, presence]);
    wait_for("its resignation", || problem(&gate.status(), "no_controller"));
    etcd.etcdctl(&["del", later_gate]);
    wait_for("its return", || problem(&gate.status(), "no_controller").is_none().then_some(()));

    let mut restored: Value =
        serde_json::from_str(&std::fs::read_to_string(export).unwrap()).unwrap();
    assert_eq!(restored["keyspaces"]["blog"]["later"], 7);
    restored["keyspaces"].as_object_mut().unwrap().remove("commerce");
    restored["shards"].as_object_mut().unwrap().remove("commerce/0");
    etcd.etcdctl(&["put", key, "{"]);
    crate::support::demo::signal(gate.process.id(), rustix::process::Signal::TERM);
    gate.process.wait().unwrap();
    Gate::restore(&demo, &store(&etcd), &demo.file("blog.json", &restored.to_string()));
    gate.restart();
    assert_eq!(blog(&gate).unwrap().ok("select 1"), "1");
}

#[test]
fn a_task_that_panics_is_started_again() {
    let mut demo = Demo::start(&["--shards=1", "--empty"]);
    demo.app().ok(ledger::TABLE);
    demo.kill_gate();
    demo.adopt_gate(Gate::spawn(&demo.config()));
    demo.wait_until_whole();
    let arm = || std::fs::write(demo.config().with_extension("fault"), "panic 1").unwrap();
    arm();
    demo.refuses("reparent planned commerce/0", "controller was lost");
    demo.wait_until_whole();
    arm();
    demo.tablet("kill", LEFT);
    demo.wait_for_successor(LEFT);
    demo.app().ok("insert into ledger (entry) values (1)");
    assert_eq!(demo.counter("task_restarts_total"), 2);
}

#[test]
fn a_cutover_keeps_its_timeout_when_the_fence_is_slow() {
    let demo = Demo::shards(1);
    let mut app = demo.app();
    app.ok(ledger::TABLE);
    demo.add_shards("-80,80-");
    demo.sh("reshard create commerce w --source-shards 0 --target-shards -80,80- --wait");
    let mut blocker = demo.root(LEFT);
    blocker.ok("lock tables mysql.time_zone write");
    // Left to itself, the fence would give up after two seconds, with another error.
    demo.refuses(
        "reshard switch-traffic commerce w --timeout 700ms",
        "not fenced within its time limit",
    );
    blocker.ok("unlock tables");
    app.ok("insert into ledger (entry) values (1)");
    assert_eq!(blocker.ok("select @@read_only, count(*) from ledger"), "0,1");
}

#[test]
fn a_create_table_whose_gate_is_killed_is_finished_or_undone() {
    let mut demo = Demo::shards(2);
    let exists = |demo: &Demo, table: &str| {
        [LEFT, RIGHT]
            .map(|alias| demo.root(alias).ok(&format!("show tables like '{table}'")) == table)
    };
    let cut_short = |demo: &mut Demo, table: &str, blocked: &[&str]| {
        let mut blockers = Vec::from_iter(blocked.iter().map(|alias| demo.root(alias)));
        for blocker in &mut blockers {
            blocker.ok("lock instance for backup");
        }
        let mut app = demo.app();
        app.send(0x03, format!("create table {table} (id int primary key)").as_bytes());
        for alias in blocked {
            demo.wait_for_metadata_lock(alias, 1);
        }
        wait_for("the other shard", || {
            (exists(demo, table)[0] != blocked.contains(&LEFT)).then_some(())
        });
        demo.kill_gate();
        for alias in blocked {
            demo.cut_connections(alias);
        }
        drop(blockers);
        demo.restart_gate(|config| config);
    };
    cut_short(&mut demo, "alone", &[RIGHT]);
    wait_for("the entry", || demo.sh("vschema show commerce").contains("alone").then_some(()));
    cut_short(&mut demo, "again", &[RIGHT]);
    demo.app().ok("create table if not exists again (id int primary key)");
    for table in ["alone", "again"] {
        demo.app().ok(&format!("insert into {table} values (1), (4)"));
        assert_eq!(
            [LEFT, RIGHT].map(|alias| demo.root(alias).ok(&format!("table {table}"))),
            ["1", "4"]
        );
    }
    cut_short(&mut demo, "never", &[LEFT, RIGHT]);
    let notes = demo.dir.join("topology/pending-tables/commerce");
    wait_for("the note to go", || notes.read_dir().unwrap().next().is_none().then_some(()));
    assert_eq!(exists(&demo, "never"), [false; 2]);
}

#[test]
fn etcd_may_turn_on_authentication_and_change_its_users() {
    let mut demo = Demo::start(&["--shards=1", "--replicas=1", "--empty"]);
    demo.kill_gate();
    let key = demo.file("jwt.key", "secret");
    let tokens = format!("--auth-token=jwt,priv-key={key},sign-method=HS256,ttl=1h");
    let etcd = Etcd::new(&[tokens, "--bcrypt-cost=4".into()]);
    let gate = Gate::start(&demo, &format!("{}\nuser = 'root'\npassword = 'secret'", store(&etcd)));
    for line in ["user add root:secret", "auth enable", "--user=root:secret user add other:secret"]
    {
        etcd.etcdctl(&Vec::from_iter(line.split(' ')));
        gate.run(&["recovery", "pause", "commerce/0"]);
    }
    gate.run(&["reparent", "planned", "commerce/0"]);
    assert_eq!(gate.primary(), FIRST);
}
