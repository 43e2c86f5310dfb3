//! Stops the gate, the deciding primary and a participant's primary at each step of an atomic commit.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::client::{Client, Reply};
use crate::support::demo::{Demo, signal, wait_for, wait_within};
use crate::support::etcd::Etcd;
use crate::support::gates::{Gate, by_role, move_to_etcd, store};

/// The gate stops before each. On the first two shards it sends them in this order.
const STEPS: [&str; 4] = ["record", "prepare", "commit", "commit the branch"];
const SHARDS: [&str; 2] = ["-80", "80-"];
/// The resolver's promise. A busy machine only makes the failover before it slower.
const RESOLVED_WITHIN: Duration = Duration::from_secs(10);

struct Cluster {
    gates: [Gate; 2],
    etcd: Etcd,
    demo: Demo,
    transfers: u32,
}

impl Cluster {
    fn start(replicas: &str) -> Self {
        Self::on(Demo::start(&["--shards=2", replicas, "--empty"]))
    }

    fn on(mut demo: Demo) -> Self {
        demo.app()
            .ok("create table half (owner bigint, transfer int, primary key (owner, transfer))");
        let etcd = move_to_etcd(&mut demo);
        let mut gates = [(); 2].map(|()| Gate::start(&demo, &store(&etcd)));
        by_role(&mut gates);
        Self { gates, etcd, demo, transfers: 0 }
    }

    fn primary(&self, shard: &str) -> String {
        let status = self.gates[0].status();
        let entry = status["shards"].as_array().unwrap().iter().find(|own| own["shard"] == shard);
        entry.unwrap()["primary"].as_str().unwrap().into()
    }

    /// Returns a client of the second gate, which is frozen in that client's commit. `-80` decides.
    fn stop_at(&mut self, step: usize) -> Client {
        by_role(&mut self.gates);
        self.transfers += 1;
        let mut app = self.gates[1].app();
        app.ok("set transaction_mode = 'twopc'");
        app.ok("begin");
        for owner in [1, 4] {
            app.ok(&format!("insert into half values ({owner}, {})", self.transfers));
        }
        self.gates[1].freeze_in_commit(step, || app.send(0x03, b"commit"));
        app
    }

    fn thaw(&self) {
        signal(self.gates[1].process.id(), Signal::CONT);
    }

    fn wait_until_resolved(&self) {
        wait_within(RESOLVED_WITHIN, "the end of every branch", || {
            let is_clear =
                |shard: &&str| self.demo.root(&self.primary(shard)).ok("xa recover").is_empty();
            SHARDS.iter().all(is_clear).then_some(())
        });
    }

    /// Checks the last transfer against what its client was told, and returns whether it is there.
    #[track_caller]
    fn audit(&self, reply: Option<Reply>, what: &str) -> bool {
        self.wait_until_resolved();
        let mut app = self.gates[0].app();
        let halves =
            app.ok(&format!("select count(*) from half where transfer = {}", self.transfers));
        assert!(halves == "0" || halves == "2", "{what}: half a transfer");
        let is_there = halves == "2";
        let Some(reply) = reply else { return is_there };
        let told = match (reply.error, reply.sqlstate.as_str()) {
            (None, _) => true,
            (Some(1180), "SG001") => false,
            (Some(1180), "SG002") => {
                let question =
                    reply.message.split("ask with ").nth(1).unwrap().split(". ").next().unwrap();
                let state = app.ok(question);
                assert!(!state.ends_with("UNKNOWN"), "{what}");
                state.ends_with("COMMITTED")
            }
            _ => panic!("{what}: {reply:?}"),
        };
        assert_eq!(told, is_there, "{what}: {reply:?}");
        is_there
    }

    /// Waits until all of each shard's servers have the same transactions, and no branch.
    fn wait_until_alike(&self) {
        let status = wait_for("whole shards", || {
            let status = self.gates[0].status();
            let is_well = |tablet: &Value| tablet["healthy"] == true && tablet["reason"].is_null();
            status["tablets"].as_array()?.iter().all(is_well).then_some(status)
        });
        for tablet in status["tablets"].as_array().unwrap() {
            let primary = self.primary(tablet["shard"].as_str().unwrap());
            let [mut own, mut primary] =
                [tablet["alias"].as_str().unwrap(), &primary].map(|alias| self.demo.root(alias));
            let executed = "select @@gtid_executed";
            wait_for("equal servers", || (own.ok(executed) == primary.ok(executed)).then_some(()));
            assert_eq!(own.ok("xa recover"), "");
        }
    }
}

#[test]
fn a_gate_that_dies_or_freezes_at_any_step_leaves_a_whole_transfer_or_none() {
    let mut cluster = Cluster::start("--replicas=1");
    for (step, name) in STEPS.iter().enumerate() {
        let is_decided = step == 3;
        let _client = cluster.stop_at(step);
        cluster.gates[1].restart();
        assert_eq!(cluster.audit(None, name), is_decided, "killed before: {name}");

        let mut app = cluster.stop_at(step);
        cluster.wait_until_resolved();
        cluster.thaw();
        // Until it has prepared, nobody takes its transaction from it.
        assert_eq!(cluster.audit(Some(app.reply()), name), step != 2, "frozen before: {name}");

        // The old primary must not get an errant transaction from the gate when that thaws.
        let mut app = cluster.stop_at(step);
        cluster.gates[0].run(&["reparent", "planned", "commerce/80-"]);
        cluster.thaw();
        assert_eq!(cluster.audit(Some(app.reply()), name), is_decided, "reparented before: {name}");
        cluster.wait_until_alike();
    }
    let status = cluster.gates[0].status();
    assert!(
        status["tablets"].as_array().unwrap().iter().all(|own| own["saved_transactions"].is_null())
    );
}

#[test]
fn a_cutover_beside_a_frozen_gate_moves_a_whole_transfer_or_none() {
    let demo = Demo::shards(2);
    demo.add_shards("80-c0,c0-");
    let mut cluster = Cluster::on(demo);
    cluster.gates[0].run(&[
        "reshard",
        "create",
        "commerce",
        "w",
        "--source-shards=80-",
        "--target-shards=80-c0,c0-",
        "--wait",
    ]);
    for (step, name) in STEPS.iter().enumerate() {
        let mut app = cluster.stop_at(step);
        cluster.gates[0].run(&["reshard", "switch-traffic", "commerce", "w"]);
        cluster.thaw();
        assert_eq!(cluster.audit(Some(app.reply()), name), step == 3, "switched before: {name}");
        cluster.gates[0].run(&["vdiff", "commerce", "w_reverse"]);
        by_role(&mut cluster.gates);
        cluster.gates[0].run(&["reshard", "reverse-traffic", "commerce", "w"]);
    }
}

#[test]
fn a_tablet_that_has_a_prepared_branch_can_be_rebuilt() {
    let demo = Demo::start(&["--shards=1", "--replicas=2", "--empty"]);
    demo.app().ok("create table t (id int primary key)");
    let (mut primary, replica) = (demo.root("zone1-0000000100"), "zone1-0000000101");
    let insert = "insert into commerce.t values (1)";
    for sql in ["xa start 'a', 'b'", insert, "xa end 'a', 'b'", "xa prepare 'a', 'b'"] {
        primary.ok(sql);
    }
    wait_for("the branch", || (!demo.root(replica).ok("xa recover").is_empty()).then_some(()));
    demo.sh(&format!("tablet rebuild {replica}"));
    primary.ok("xa commit 'a', 'b'");
    let mut replica = demo.root(replica);
    wait_for("its row", || (replica.ok("select id from commerce.t") == "1").then_some(()));
}

#[test]
fn nothing_is_prepared_while_a_gate_of_the_first_release_runs() {
    let cluster = Cluster::start("--replicas=0");
    let mut app = cluster.gates[1].app();
    app.ok("set transaction_mode = 'twopc'");
    let mut write = || app.query("replace into half values (1, 0), (4, 0)");
    let key = "/shardgate/live/gates/older";
    cluster.etcd.etcdctl(&["put", key, r#"{"format": 1, "record": {"drained": []}}"#]);
    wait_for("a refusal", || write().message.contains("older release").then_some(()));
    assert!(cluster.gates[0].run(&["doctor"]).contains("older release"));
    cluster.etcd.etcdctl(&["del", key]);
    wait_for("an atomic commit", || write().error.is_none().then_some(()));
}

fn stop_primary_at_each_step(shard: &str) {
    let mut cluster = Cluster::start("--replicas=2");
    for (step, name) in STEPS.iter().enumerate() {
        for fault in ["kill", "freeze"] {
            let old = cluster.primary(shard);
            let pid = cluster.demo.mysqld_pid(&old);
            let mut app = cluster.stop_at(step);
            match fault {
                "kill" => cluster.demo.tablet("kill", &old),
                _ => signal(pid, Signal::STOP),
            }
            cluster.thaw();
            wait_for("a new primary", || (cluster.primary(shard) != old).then_some(()));
            let what = format!("{fault} before: {name}");
            let is_there = cluster.audit(Some(app.reply()), &what);
            assert!(is_there || step < 3, "{what}");
            match fault {
                "kill" => cluster.demo.tablet("start", &old),
                _ => signal(pid, Signal::CONT),
            }
            cluster.wait_until_alike();
            assert_eq!(cluster.audit(None, &what), is_there, "{what}");
        }
    }
}

#[test]
fn a_deciding_primary_that_stops_at_any_step_leaves_a_whole_transfer_or_none() {
    stop_primary_at_each_step(SHARDS[0]);
}

#[test]
fn a_participants_primary_that_stops_at_any_step_leaves_a_whole_transfer_or_none() {
    stop_primary_at_each_step(SHARDS[1]);
}
