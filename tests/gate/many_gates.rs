//! Two gates on a real etcd.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::demo::{BINARY, Demo, signal, wait_for};
use crate::support::etcd::Etcd;
use crate::support::gates::{Gate, by_role, store};
use crate::support::harness::LEFT;
use crate::support::ledger::{self, Ledger};

fn cluster(options: &[&str]) -> (Demo, Etcd, [Gate; 2]) {
    let (mut demo, etcd) = (Demo::start(options), Etcd::new(&[]));
    demo.app().ok(ledger::TABLE);
    demo.kill_gate();
    let gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    (demo, etcd, gates)
}

fn controller_dies_at_each_step(kind: &str) {
    let (demo, _etcd, mut gates) = cluster(&["--shards=1", "--empty"]);
    for steps in 0.. {
        let [controller, other] = by_role(&mut gates);
        let ledger = Ledger::start(&[other.port]);
        controller.arm("kill", steps);
        let output = other.command(&["reparent", kind, "commerce/0"]);
        let survived = controller.disarm();
        assert!(
            survived || String::from_utf8_lossy(&output.stderr).contains("controller was lost"),
            "{output:?}"
        );
        let errors = ledger.audit(&mut other.app());
        assert!(
            errors.len() <= if kind == "planned" { 0 } else { 4 },
            "at step {steps}: {errors:?}"
        );
        if survived {
            assert!(steps > 6 && output.status.success(), "{steps} {output:?}");
            break;
        }
        controller.restart();
        other.settle(2);
        let open = (100..103).filter(|uid| {
            demo.root(&format!("zone1-0000000{uid}")).ok("select @@read_only") == "0"
        });
        assert_eq!(open.count(), 1);
    }
}

#[test]
fn a_shard_recovers_when_the_controller_dies_at_any_step_of_a_planned_reparent() {
    controller_dies_at_each_step("planned");
}

#[test]
fn a_shard_recovers_when_the_controller_dies_at_any_step_of_an_emergency_reparent() {
    controller_dies_at_each_step("emergency");
}

#[test]
fn a_gate_that_was_frozen_writes_nothing_to_the_old_primary_and_changes_nothing() {
    let (demo, _etcd, mut gates) = cluster(&["--shards=1", "--empty"]);
    let [controller, other] = by_role(&mut gates);
    let ledger = Ledger::start(&[controller.port, other.port]);
    other.run(&["reparent", "planned", "commerce/0"]);
    let racing = std::thread::scope(|scope| {
        let commands = [&*controller, &*other]
            .map(|gate| scope.spawn(|| gate.command(&["reparent", "planned", "commerce/0"])));
        commands.map(|command| command.join().unwrap().status.success())
    });
    assert!(racing.contains(&true));
    assert_eq!(ledger.audit(&mut other.app()), [""; 0], "every gate holds before the fence");

    controller.settle(2);
    let (old, ledger) = (controller.primary(), Ledger::start(&[controller.port, other.port]));
    signal(other.process.id(), Signal::STOP);
    controller.run(&["reparent", "planned", "commerce/0"]);
    let mut root = demo.root(&old);
    let own_writes = "select gtid_subtract(@@gtid_executed, gtid_subtract(@@gtid_executed, concat(@@server_uuid, ':1-999999999')))";
    let before = root.ok(own_writes);
    signal(other.process.id(), Signal::CONT);
    // If it hears of the new primary while the old one has this write, it stops waiting for the refusal.
    let first = other.app().query("insert into ledger (entry) values (1 << 60)");
    assert!(first.error.is_none() || first.sqlstate == "SG002", "{first:?}");
    assert!(ledger.audit(&mut other.app()).len() <= 2);
    assert_eq!(root.ok(own_writes), before);

    // The controller freezes with its next step decided: the fence, and then the promotion.
    for steps in [1, 3] {
        let [controller, other] = by_role(&mut gates);
        let (primary, ledger) = (other.primary(), Ledger::start(&[other.port]));
        controller.arm("stop", steps);
        assert!(!other.command(&["reparent", "planned", "commerce/0"]).status.success());
        assert!(other.settle(1));
        signal(controller.process.id(), Signal::CONT);
        assert!(!controller.settle(2));
        assert_eq!((ledger.audit(&mut controller.app()), other.primary()), (vec![], primary));
    }
}

#[test]
fn gates_share_tables_and_ids_and_serve_while_etcd_is_stopped() {
    let (_demo, mut etcd, mut gates) = cluster(&["--shards=2", "--replicas=0", "--empty"]);
    let [one, two] = by_role(&mut gates);
    two.app().ok("drop table ledger");
    two.app().ok(ledger::TABLE);
    let (mut first, mut second) = (one.app(), two.app());
    first.ok("create table t (k int, id bigint auto_increment, primary key (k, id), key (id))");
    let taken = second.query("insert into t (k) values (1)").insert_id;
    first.ok(&format!("insert into t values (4, {})", taken + 2));
    two.run(&["recovery", "resume", "commerce/-80"]);
    for _ in 0..3 {
        second.ok("insert into t (k) values (1)");
    }
    let ids = first.ok("select id from t");
    assert_eq!(std::collections::BTreeSet::from_iter(ids.split(' ')).len(), 5, "{ids}");

    let ledger = Ledger::start(&[one.port, two.port]);
    etcd.kill();
    wait_for("the outage to show", || (two.status()["store_reachable"] == false).then_some(()));
    ledger.wait_for_progress();
    assert_eq!(two.app().ok("select id from t"), ids);
    assert!(
        String::from_utf8_lossy(&two.command(&["recovery", "pause", "commerce/-80"]).stderr)
            .contains("etcd")
    );
    assert_eq!(ledger.audit(&mut first), [""; 0]);
    etcd.start();
    wait_for("the store", || (two.status()["store_reachable"] == true).then_some(()));
    two.run(&["recovery", "pause", "commerce/-80"]);

    signal(one.process.id(), Signal::TERM);
    assert!(one.process.wait().unwrap().success() && two.settle(1));
}

#[test]
fn etcd_is_reached_with_tls_and_a_password() {
    let mut demo = Demo::shards(1);
    demo.kill_gate();
    let [(cert, key), (stranger, _)] = ["good", "stranger"].map(|name| demo.certificate(name));
    let etcd = Etcd::new(&[
        format!("--cert-file={cert}"),
        format!("--key-file={key}"),
        format!("--trusted-ca-file={cert}"),
        "--bcrypt-cost=4".into(),
    ]);
    for command in ["user add root:secret", "auth enable"] {
        let tls = [format!("--cacert={cert}"), format!("--cert={cert}"), format!("--key={key}")];
        etcd.etcdctl(&tls.iter().map(String::as_str).chain(command.split(' ')).collect::<Vec<_>>());
    }
    let settings = |password: &str, ca: &str| {
        format!(
            "{}\nuser = 'root'\npassword = '{password}'\ntls = {{ ca = '{ca}', cert = '{cert}', key = '{key}' }}",
            store(&etcd)
        )
    };
    std::thread::scope(|scope| {
        for (settings, cause) in
            [(settings("wrong", &cert), "password"), (settings("secret", &stranger), "certificate")]
        {
            let config = Gate::configure(&demo, &settings).1;
            scope.spawn(move || {
                let output =
                    Command::new(BINARY).arg("--config").arg(config).arg("serve").output().unwrap();
                assert!(
                    !output.status.success()
                        && String::from_utf8_lossy(&output.stderr).contains(cause),
                    "{output:?}"
                );
            });
        }
        let gate = Gate::start(&demo, &settings("secret", &cert));
        gate.app().ok(ledger::TABLE);
        assert_eq!((gate.settle(1), gate.primary()), (true, LEFT.into()));
    });
}

/// Rewrites the keyspace's record, as a switch of traffic does.
fn edit_keyspace(etcd: &Etcd, edit: impl Fn(&mut Value)) {
    let key = "/shardgate/cluster/commerce/keyspace";
    let mut stored: Value =
        serde_json::from_str(&etcd.etcdctl(&["get", "--print-value-only", key])).unwrap();
    edit(&mut stored["record"]);
    etcd.etcdctl(&["put", key, &stored.to_string()]);
}

#[test]
fn a_cutover_holds_its_shards_and_their_requests_are_planned_again() {
    let (mut demo, etcd) = (Demo::shards(3), Etcd::new(&[]));
    for alias in [LEFT, "zone1-0000000200", "zone1-0000000300"] {
        demo.root(alias).ok("create table t (id bigint primary key, v int)");
    }
    demo.kill_gate();
    // The second server becomes a shard that will take over the range of the other two.
    let mut shards = ["-80", "0", "80-"].into_iter();
    let rename = |line: &str| match line.starts_with("name = \"") && !line.contains("commerce") {
        true => {
            shards.next().map(|name| format!("name = '{name}'\nserving = {}", name != "0")).unwrap()
        }
        false => line.to_owned(),
    };
    let config = std::fs::read_to_string(demo.config())
        .unwrap()
        .lines()
        .map(rename)
        .collect::<Vec<_>>()
        .join("\n");
    demo.file("shardgate.toml", &config);
    let gate = Gate::start(&demo, &store(&etcd));
    let vschema = r#"{"sharded": true, "vindexes": {"h": {"type": "hash"}}, "tables": {"t": {"column_vindexes": [{"column": "id", "name": "h"}]}}}"#;
    gate.run(&["vschema", "apply", "commerce", &demo.file("vschema.json", vschema)]);
    let waiting = |count: u64| {
        wait_for("the hold", || {
            let status = gate.status();
            let held: Vec<&Value> = status["shards"]
                .as_array()?
                .iter()
                .map(|shard| &shard["buffer"])
                .filter(|buffer| buffer["cause"] == "cutover")
                .collect();
            (held.len() == 2
                && held.iter().filter_map(|buffer| buffer["waiting"].as_u64()).sum::<u64>()
                    == count)
                .then_some(())
        });
    };
    let begin = |record: &mut Value| record["cutovers"] = serde_json::json!({ "-80": 1, "80-": 1 });
    let [mut open, mut writer, mut prepared, mut reader] = [(); 4].map(|()| gate.app());

    // A transaction that is open may still reach the other shard. The switch is then undone.
    open.ok("begin");
    open.ok("insert into t values (1, 0)");
    edit_keyspace(&etcd, begin);
    waiting(0);
    open.ok("insert into t values (4, 0)");
    open.ok("commit");
    writer.send(0x03, b"update t set v = v + 1");
    waiting(1);
    edit_keyspace(&etcd, |record| record["cutovers"] = serde_json::json!({}));
    assert_eq!(writer.reply().affected, 2);

    let statement = prepared.prepare("insert into t values (?, 0)").unwrap();
    edit_keyspace(&etcd, begin);
    waiting(0);
    writer.send(0x03, b"insert into t values (2, 0), (6, 0)");
    reader.send(0x03, b"select @@server_id from t where id in (1, 4, 9)");
    let executed = std::thread::spawn(move || {
        prepared.execute(statement, 0, &crate::support::client::integers(&[3], true))
    });
    waiting(3);
    demo.root("zone1-0000000200").ok("insert into t values (9, 0)");
    edit_keyspace(&etcd, |record| {
        record["shards"] =
            serde_json::json!({ "-80": [], "80-": [], "0": ["primary", "replica", "rdonly"] });
        record["cutovers"] = serde_json::json!({});
    });
    assert_eq!(
        (writer.reply().affected, reader.reply().text(), executed.join().unwrap()[0].affected),
        (2, "200".into(), 1)
    );
    assert_eq!(demo.root("zone1-0000000200").ok("select id from t"), "2 3 6 9");
    assert_eq!(demo.root(LEFT).ok("select id from t"), "1");
}
