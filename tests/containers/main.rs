//! The Dockerfile and the compose file, on a real Docker engine. `make test-all` runs this.
#![allow(clippy::unwrap_used)]

mod ledger;
mod stack;
#[path = "../support/mod.rs"]
mod support;

use ledger::Writer;
use stack::{Stack, docker};

use crate::support::client::{APP, Client};
use crate::support::demo::wait_for;

const GATES: [&str; 2] = ["gate", "gate2"];
const LEFT_SHARD: [&str; 3] = ["zone1-100", "zone1-101", "zone1-102"];

/// Waits until both gates name the same primary for `-80`, other than `old`. Returns its service.
#[track_caller]
fn wait_for_successor(stack: &Stack, old: &str) -> String {
    wait_for("a new primary", || {
        let [first, second] = GATES.map(|gate| stack.status(gate)["shards"][0]["primary"].take());
        let service = first.as_str()?.replace("-0000000", "-");
        (first == second && service != old).then_some(service)
    })
}

/// They must have caught up too: a failover lasts until its winner has applied its backlog.
#[track_caller]
fn wait_for_six_healthy_tablets(stack: &Stack, gate: &str) {
    wait_for("six healthy tablets", || {
        let status = stack.status(gate);
        let healthy = status["tablets"].as_array()?.iter().filter(|it| it["healthy"] == true);
        let current = healthy.filter(|it| it["lag_seconds"].as_f64().is_some_and(|lag| lag < 2.0));
        (current.count() == 6).then_some(())
    });
}

#[test]
fn a_killed_primary_and_then_a_cut_off_one_lose_nothing_acknowledged() {
    let stack = Stack::new();
    stack.compose(&["up", "--detach"]);
    assert_eq!(stack.container("gate2"), "");
    stack.compose(&["--profile=second-gate", "up", "--detach"]);
    for gate in GATES {
        stack.wait_for_health_check(gate);
        wait_for_six_healthy_tablets(&stack, gate);
        assert_ne!(stack.exec(gate, &["id", "--user"]), "0");
        let published = docker(&["port", &stack.container(gate)]);
        assert_eq!(published.matches("-> 127.0.0.1:").count(), 2, "{published}");
    }
    Client::connect(stack.ports[0], APP).unwrap().ok(ledger::TABLE);
    let mut writers = [0, 1].map(|gate| Writer::start(stack.ports[gate]));
    writers.iter().for_each(Writer::wait_for_progress);

    let first = LEFT_SHARD[0];
    docker(&["kill", &stack.container(first)]);
    let second = wait_for_successor(&stack, first);
    writers.iter().for_each(Writer::wait_for_progress);
    docker(&["start", &stack.container(first)]);
    GATES.iter().for_each(|gate| wait_for_six_healthy_tablets(&stack, gate));
    stack.wait_for_health_check(first);
    assert_eq!(stack.sql(first, "select @@super_read_only"), "1");

    // This one lives on, and still takes itself for the primary when it is back.
    let (network, container) = (stack.network(), stack.container(&second));
    docker(&["network", "disconnect", &network, &container]);
    wait_for_successor(&stack, &second);
    writers.iter().for_each(Writer::wait_for_progress);
    assert_eq!(stack.sql(&second, "select @@super_read_only"), "0");
    docker(&["network", "connect", "--alias", &second, &network, &container]);
    GATES.iter().for_each(|gate| wait_for_six_healthy_tablets(&stack, gate));
    assert_eq!(stack.sql(&second, "select @@super_read_only"), "1");

    // Any gate takes the command, and Docker must restart the server on its copy.
    stack.exec("gate2", &["timeout", "3m", "shardgate", "tablet", "rebuild", &second]);
    GATES.iter().for_each(|gate| wait_for_six_healthy_tablets(&stack, gate));
    writers.iter().for_each(Writer::wait_for_progress);

    writers.iter_mut().for_each(Writer::stop);
    let audit = |port| {
        let mut reader = Client::connect(port, APP).unwrap();
        writers.iter().for_each(|writer| writer.audit(&mut reader, 2));
    };
    stack.ports.into_iter().for_each(audit);
    wait_for("three equal copies", || {
        let [a, b, c] = LEFT_SHARD.map(|it| stack.sql(it, "checksum table commerce.ledger"));
        (a == b && b == c).then_some(())
    });

    // The volumes hold the rows, and who is primary.
    stack.compose(&["--profile=second-gate", "down"]);
    stack.compose(&["up", "--detach"]);
    stack.wait_for_health_check("gate");
    wait_for_six_healthy_tablets(&stack, "gate");
    audit(stack.ports[0]);
    Writer::start(stack.ports[0]).wait_for_progress();
}
