//! Cutovers that meet open transactions, dying controllers and gates that hear nothing of them.

use crate::support::demo::{Demo, PATIENT, wait_for};
use crate::support::gates::{Gate, assert_finished_and_undone, at_each_step, move_to_etcd, store};
use crate::support::harness::{LEFT, RIGHT};
use crate::support::ledger::{self, Ledger};
use crate::support::relay::Relay;

fn split(options: &[&str], from: &str, to: &str) -> Demo {
    let mut demo = Demo::start(&[options, &["--empty"]].concat());
    demo.app().ok(ledger::TABLE);
    demo.app().ok("create table t (id bigint primary key, v int)");
    demo.app().ok("insert into t values (1,0),(2,0),(3,0),(4,0),(5,0),(6,0)");
    demo.add_shards(to);
    demo.sh(&format!(
        "reshard create commerce w --source-shards {from} --target-shards {to} --wait"
    ));
    demo.configure("", PATIENT);
    demo
}

#[test]
fn a_cutover_holds_only_its_own_shards_and_ends_open_transactions_whole() {
    let demo = split(&["--shards=2", "--replicas=0"], "-80", "-40,40-80");
    let (mut open, mut other) = (demo.app(), demo.app());
    let causes = || {
        let status = demo.status();
        let held = status["shards"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|shard| shard["buffer"]["waiting"] != 0);
        held.map(|shard| format!("{} {}", shard["shard"], shard["buffer"]["cause"]))
            .collect::<Vec<_>>()
            .join(" ")
            .replace('"', "")
    };
    demo.tablet("stop", RIGHT);
    open.ok("begin");
    open.ok("update t set v = 1 where id = 1");
    std::thread::scope(|scope| {
        let waits_for_restart = scope.spawn(|| other.ok("update t set v = 4 where id = 4"));
        wait_for("the first hold", || (causes() == "80- primary_down").then_some(()));
        let switch = scope.spawn(|| demo.sh("reshard switch-traffic commerce w"));
        wait_for("the hold", || {
            demo.sh("reshard status commerce w").contains("is switching").then_some(())
        });
        let waits_for_switch = scope.spawn(|| demo.app().ok("update t set v = 2 where id = 2"));
        wait_for("both holds", || (causes() == "-80 cutover 80- primary_down").then_some(()));
        open.ok("update t set v = 1 where id = 3");
        open.ok("commit");
        switch.join().unwrap();
        waits_for_switch.join().unwrap();
        assert_eq!(causes(), "80- primary_down");
        demo.tablet("start", RIGHT);
        waits_for_restart.join().unwrap();
    });
    assert_eq!(open.ok("select * from t"), "1,1 2,2 3,1 4,4 5,0 6,0");

    open.ok("begin");
    open.ok("update t set v = 9 where id in (1, 4)");
    demo.refuses("reshard reverse-traffic commerce w --timeout 200ms", "the switch is undone");
    open.ok("update t set v = 9 where id = 2");
    demo.sh("reshard reverse-traffic commerce w");
    assert!(open.query("commit").error.is_some());
    assert_eq!(demo.app().ok("select * from t"), "1,1 2,2 3,1 4,4 5,0 6,0");
    assert_eq!(demo.root(LEFT).ok("select @@read_only"), "0");
}

#[test]
fn a_scatter_that_is_half_answered_at_a_merge_repeats_no_row() {
    let demo = split(&["--shards=2", "--replicas=0"], "-80,80-", "0");
    for (sql, direction) in [
        ("select id, repeat('x', 99999) from t where v >= 0 for share", "switch"),
        ("update t set v = v + 1", "reverse"),
    ] {
        if direction == "reverse" {
            demo.sh("reshard reverse-traffic commerce w");
        }
        let mut blocker = demo.root(RIGHT);
        blocker.ok("begin");
        blocker.ok("select * from t for update");
        let reply = std::thread::scope(|scope| {
            let scatter = scope.spawn(|| demo.app().query(sql));
            demo.wait_for_running(RIGHT, &sql[..10], 1);
            let switch = scope.spawn(|| demo.sh("reshard switch-traffic commerce w"));
            wait_for("the hold", || {
                demo.sh("reshard status commerce w").contains("is switching").then_some(())
            });
            // The read is cut off by the fence, and the write gets to finish.
            if direction == "reverse" {
                blocker.ok("rollback");
            }
            switch.join().unwrap();
            scatter.join().unwrap()
        });
        let ids: std::collections::BTreeSet<_> = reply.rows.iter().collect();
        assert!(
            ids.len() == reply.rows.len()
                && (reply.error.is_some() || ids.len() + reply.affected as usize == 6)
        );
    }
    assert_eq!(demo.app().ok("select v from t"), "1 1 1 1 1 1");
}

#[test]
fn the_next_controller_finishes_or_undoes_a_switch_that_died_at_any_step() {
    let mut demo = split(&["--shards=1", "--replicas=0"], "0", "-80,80-");
    let etcd = move_to_etcd(&mut demo);
    let mut gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    let open = || {
        ["100", "200", "300"]
            .map(|uid| demo.root(&format!("zone1-0000000{uid}")).ok("select not @@read_only"))
            .concat()
    };
    let outcomes = at_each_step(&mut gates, |round| {
        let (other, steps) = (round.other, round.steps);
        let ledger = Ledger::start(&[other.port]);
        round.switch();
        assert!(["100", "000", "010", "001", "011"].contains(&&*open()), "a range has two owners");
        assert_eq!(ledger.audit(&mut other.app()), [""; 0], "at step {steps}");
        let is_switched = other.app().ok("show vitess_shards") != "commerce/0";
        assert_eq!(open(), if is_switched { "011" } else { "100" });
        other.run(&["vdiff", "commerce", "w"]);
        round.reverse();
        is_switched
    });
    assert_finished_and_undone(&outcomes);
}

#[test]
fn a_gate_that_missed_the_switch_uses_neither_the_old_primary_nor_its_replica() {
    let mut demo = split(&["--shards=1", "--replicas=1", "--no-recovery"], "0", "-80,80-");
    let etcd = move_to_etcd(&mut demo);
    let (mut controller, cable) = (Gate::start(&demo, &store(&etcd)), Relay::to(etcd.port));
    assert!(controller.settle(1));

    // A diff that dies with a replica's applier stopped leaves it to be started, even with no recovery.
    controller.arm("kill", 1);
    assert!(!controller.command(&["vdiff", "commerce", "w"]).status.success());
    let applying = || {
        demo.root("zone1-0000000101")
            .ok("select service_state from performance_schema.replication_applier_status")
    };
    assert_eq!(applying(), "OFF");
    controller.restart();
    wait_for("the applier", || (applying() == "ON").then_some(()));

    let stale =
        Gate::start(&demo, &store(&etcd).replace(&etcd.port.to_string(), &cable.port.to_string()));
    assert!(controller.settle(2));
    let (mut writer, mut reader) = (stale.app(), stale.app());
    reader.ok("use `commerce@replica`");
    reader.ok("select * from t");
    cable.set_cut(true);
    controller.run(&["reshard", "switch-traffic", "commerce", "w"]);
    wait_for("a refusal", || {
        reader.query("select * from t").message.contains("traffic has moved").then_some(())
    });
    std::thread::scope(|scope| {
        let write = scope.spawn(|| writer.query("update t set v = v + 1 where id = 4").affected);
        wait_for("the hold", || {
            (stale.status()["shards"][0]["buffer"]["waiting"] == 1).then_some(())
        });
        cable.set_cut(false);
        assert_eq!(write.join().unwrap(), 1);
    });
    assert_eq!(demo.root("zone1-0000000300").ok("select v from t where id = 4"), "1");
    wait_for("the new replica", || {
        (reader.ok("select v from t where id = 4") == "1").then_some(())
    });
}
