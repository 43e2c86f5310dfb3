//! Gates that share the probing, as they do in a large cluster, on real servers.

use crate::support::client::{APP, Client, Login};
use crate::support::demo::{Demo, wait_for};
use crate::support::gates::{Gate, move_to_etcd, store};
use crate::support::harness::LEFT;

#[test]
fn a_gate_that_does_not_probe_a_shard_hears_of_its_failover_and_serves_it() {
    let mut demo = Demo::start(&["--shards", "1", "--empty"]);
    demo.app().ok("create table t (id int primary key)");
    let mut etcd = move_to_etcd(&mut demo);
    let shared = format!("{}\n[health]\nprobe_all_up_to = 0", store(&etcd));
    let gates = [(); 4].map(|()| Gate::start(&demo, &shared));
    let is_resting = |gate: &&Gate| gate.status()["tablets"][0]["lag_seconds"].is_null();
    // The controller may still attend to it, and two gates watch it.
    let idle = wait_for("a gate to rest", || gates.iter().find(is_resting));
    assert_eq!(idle.status()["tablets"][0]["healthy"], true);

    demo.tablet("kill", LEFT);
    for gate in &gates {
        wait_for("a new primary", || {
            let status = gate.status();
            let tablets = status["tablets"].as_array()?;
            let serves =
                tablets.iter().any(|own| own["type"] == "primary" && own["healthy"] == true);
            (serves && tablets[0]["healthy"] == false).then_some(())
        });
    }
    demo.tablet("start", LEFT);
    gates.iter().for_each(|gate| _ = gate.settle(gates.len()));
    let idle = wait_for("a gate to rest again", || gates.iter().find(is_resting));
    idle.app().ok("insert into t values (1)");
    let mut reader =
        Client::connect(idle.port, Login { database: "commerce@replica", ..APP }).unwrap();
    wait_for("the replica", || (reader.ok("select id from t") == "1").then_some(()));

    // Without the store no notice can come, so each gate looks for itself.
    etcd.kill();
    demo.tablet("kill", LEFT);
    for gate in &gates {
        wait_for("its own probe", || {
            (gate.status()["tablets"][0]["healthy"] == false).then_some(())
        });
    }
}
