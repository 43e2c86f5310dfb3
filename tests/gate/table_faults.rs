//! Switches of tables that meet dying controllers and frozen gates.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::json;

use crate::rekey::{by, vschema};
use crate::support::demo::{Demo, once_caught_up, signal, wait_for};
use crate::support::etcd::Etcd;
use crate::support::gates::{
    Gate, assert_finished_and_undone, at_each_step, by_role, move_to_etcd, store, stride,
};
use crate::support::harness::LEFT;
use crate::support::scribes::{self, Scribes};

/// Two shards with the table, a trigger on it, and two gates.
fn cluster(has_target: bool) -> (Demo, Etcd, [Gate; 2]) {
    let mut demo = Demo::shards(2);
    demo.app().ok(scribes::TABLE);
    demo.app()
        .ok("create trigger lower before update on note for each row set new.tag = lower(new.tag)");
    if has_target {
        demo.add_keyspace("notes", 1);
    }
    let etcd = move_to_etcd(&mut demo);
    let gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
    (demo, etcd, gates)
}

fn sh(gate: &Gate, line: &str) -> String {
    gate.run(&Vec::from_iter(line.split(' ')))
}

fn is_switched(gate: &Gate) -> Option<bool> {
    let workflow = &gate.status()["workflows"][0];
    (workflow["state"] == "following").then(|| workflow["traffic"]["primary"] == "targets")
}

/// Runs a switch once for each of its steps, with the controller killed at that step. `switch` returns
/// whether the writes have moved.
fn under_writes(gates: &mut [Gate; 2], mut switch: impl FnMut(&Gate) -> bool) -> BTreeSet<bool> {
    at_each_step(gates, |round| {
        let (other, steps) = (round.other, round.steps);
        other.app().ok("delete from note");
        let scribes = Scribes::start([other.app(), other.app()]);
        let has_moved = round.killing(&mut switch);
        scribes.audit(&mut other.app());
        let mut app = other.app();
        app.ok("insert into note (owner, n, tag) values (0, -1, '')");
        app.ok("update note set tag = 'UP' where n = -1");
        assert_eq!(
            app.ok("select tag from note where owner = 0 and tag = 'up'"),
            "up",
            "at step {steps}"
        );
        has_moved
    })
}

/// It goes to and fro, so that each direction has some of the steps.
fn switch_at_each_step(gates: &mut [Gate; 2], command: &str, keyspace: &str) {
    let outcomes = under_writes(gates, |gate| {
        let before = wait_for("the workflow", || is_switched(gate));
        once_caught_up(|| {
            gate.command(&[
                command,
                if before { "reverse-traffic" } else { "switch-traffic" },
                keyspace,
                "w",
            ])
        });
        wait_for("the workflow", || {
            gate.command(&["vdiff", keyspace, "w"]).status.success().then_some(())
        });
        wait_for("the workflow", || is_switched(gate)) != before
    });
    assert_finished_and_undone(&outcomes);
}

/// A gate with an open transaction sleeps through `switch`. What it writes afterwards is refused, or found.
fn sleep_through(gates: &mut [Gate; 2], switch: impl FnOnce(&Gate)) {
    let [controller, sleeper] = by_role(gates);
    controller.app().ok("delete from note");
    let mut open = sleeper.app();
    let mut late = Vec::from_iter((0..4).map(|_| sleeper.app()));
    for (owner, app) in late.iter_mut().enumerate() {
        app.ok(&format!("insert into note (owner, n, tag) values ({owner}, 0, 'early {owner}')"));
    }
    open.ok("begin");
    open.ok("update note set n = 1");
    signal(sleeper.process.id(), Signal::STOP);
    for (owner, app) in late.iter_mut().enumerate() {
        app.send(
            0x03,
            format!("insert into note (owner, n, tag) values ({owner}, 0, 'late {owner}')")
                .as_bytes(),
        );
    }
    switch(controller);
    signal(sleeper.process.id(), Signal::CONT);
    assert!(open.query("commit").error.is_some());
    for (owner, app) in late.iter_mut().enumerate() {
        let reply = app.reply();
        let count = controller
            .app()
            .ok(&format!("select count(*) from note where owner = {owner} and n = 0"));
        assert_eq!(count, if reply.error.is_none() { "2" } else { "1" }, "{}", reply.message);
    }
    wait_for("the sleeper", || {
        sleeper.app().query("update note set n = 2").error.is_none().then_some(())
    });
    assert_eq!(controller.app().ok("select count(*) from note where n <> 2"), "0");
}

#[test]
fn a_move_survives_its_controller_at_each_step_and_a_frozen_gate() {
    let (demo, _etcd, mut gates) = cluster(true);
    sh(&gates[0], "move-tables create notes w --source-keyspace commerce --tables note --wait");
    sleep_through(&mut gates, |gate| drop(sh(gate, "move-tables switch-traffic notes w")));
    assert_eq!(demo.root(LEFT).ok("show tables"), "");
    switch_at_each_step(&mut gates, "move-tables", "notes");
}

#[test]
fn a_rekey_survives_its_controller_at_each_step_and_a_frozen_gate() {
    let (demo, _etcd, mut gates) = cluster(false);
    sh(
        &gates[0],
        &format!(
            "rekey create commerce w --vschema {} --wait",
            vschema(&demo, json!({ "note": by("owner") }))
        ),
    );
    sleep_through(&mut gates, |gate| drop(sh(gate, "rekey switch-traffic commerce w")));
    switch_at_each_step(&mut gates, "rekey", "commerce");
}

#[test]
fn a_migration_survives_its_controller_at_each_step_and_a_frozen_gate() {
    let (_demo, _etcd, mut gates) = cluster(false);
    let migrate = |gate: &Gate, change: &str| {
        let mut app = gate.app();
        app.ok("set ddl_strategy = 'online --retain-artifacts 0s'");
        app.migrate(&format!("alter table note {change}"));
    };
    let mut app = gates[0].app();
    app.ok("set ddl_strategy = 'online --postpone-completion'");
    let id = app.ok("alter table note modify n bigint not null");
    app.wait_until_ready(&id);
    sleep_through(&mut gates, |gate| {
        gate.app().ok("alter vitess_migration complete all");
        assert_eq!(gate.app().outcome(&id), "complete: ");
    });
    let mut round = 0;
    under_writes(&mut gates, |gate| {
        round += 1;
        migrate(
            gate,
            &format!("add c{round} int{}", if round % 4 == 3 { "" } else { ", algorithm = copy" }),
        );
        gate.app().ok(&format!("select c{round} from note"));
        true
    });
    assert!(round > 8 / stride());
}
