//! Builds the first release from git, and replaces its gates one by one under writes.
//! The ignored test records what that release stores, for `tests/gate/upgrade.rs`.
#![allow(clippy::unwrap_used)]

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use support::demo::{BINARY, Demo, printed, signal, wait_for};
use support::etcd::Etcd;
use support::gates::{Gate, store};
use support::ledger::{self, Ledger};
use support::process::{Running, mysql_tool};

const RELEASE: &str = "4571d93";
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn build_release() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(RELEASE);
    fs::create_dir_all(&folder).unwrap();
    let script = format!(
        "git -C '{ROOT}' archive {RELEASE} | tar -x && cargo build --locked --target-dir target"
    );
    assert!(
        Command::new("sh").args(["-c", &script]).current_dir(&folder).status().unwrap().success()
    );
    folder.join("target/debug/shardgate")
}

fn replace(gate: &mut Gate, binary: &Path) {
    signal(gate.process.id(), Signal::TERM);
    assert!(gate.process.wait().unwrap().success());
    gate.process = Gate::spawn_by(binary, &gate.config);
    gate.wait_until_up();
}

#[test]
fn two_gates_are_upgraded_in_turn_and_one_goes_back() {
    let released = build_release();
    let mut demo = Demo::start_by(Command::new(&released), &["--shards=1", "--empty"]);
    let etcd = Etcd::new(&[]);
    demo.app().ok(ledger::TABLE);
    demo.add_shards("-80,80-");
    let export = demo.file("topology.json", &demo.sh("topology export"));
    demo.kill_gate();
    let mut gates = [(); 2].map(|()| Gate::configure(&demo, &store(&etcd)));
    let restore = ["--config", gates[0].1.to_str().unwrap(), "topology", "restore", &export];
    printed(&restore, Command::new(&released).args(restore).output().unwrap());
    let mut gates = gates.each_mut().map(|(port, config)| {
        let mut gate = Gate {
            port: *port,
            process: Gate::spawn_by(&released, config),
            config: config.clone(),
        };
        gate.wait_until_up();
        gate
    });
    gates[0].settle(2);
    let run = |gate: &Gate, line: &str| gate.run(&Vec::from_iter(line.split(' ')));
    run(&gates[0], "reshard create commerce w --source-shards 0 --target-shards -80,80- --wait");

    // The gate that stays has writers throughout, and they get no error.
    let step = |gates: &mut [Gate; 2], index: usize, binary: &Path| {
        let ledger = Ledger::start(&[gates[1 - index].port]);
        replace(&mut gates[index], binary);
        gates[index].settle(2);
        let beside = Ledger::start(&[gates[index].port]);
        run(&gates[index], "reparent planned commerce/0");
        run(&gates[1 - index], "reshard status commerce w --wait");
        for ledger in [ledger, beside] {
            assert_eq!(ledger.audit(&mut gates[index].app()), [""; 0]);
        }
    };
    // Fails over, and returns whether the new kind of record was written for the old primary.
    let fail_over = |gate: &Gate| {
        let primary = || {
            let status = gate.status();
            let source =
                status["shards"].as_array().unwrap().iter().find(|shard| shard["shard"] == "0");
            source.unwrap()["primary"].as_str().unwrap().to_owned()
        };
        let old = primary();
        demo.tablet("kill", &old);
        wait_for("a new primary", || (primary() != old).then_some(()));
        let record = etcd.etcdctl(&["get", "/shardgate/cluster/commerce/shards/0"]);
        demo.tablet("start", &old);
        gate.settle(2);
        record.contains("former_primary")
    };
    let new = Path::new(BINARY);
    step(&mut gates, 0, new);
    assert!(gates[0].run(&["status"]).contains("different releases"));
    assert!(!fail_over(&gates[0]));
    step(&mut gates, 1, new);
    assert!(fail_over(&gates[0]));
    step(&mut gates, 0, &released);
    assert!(gates[1].settle(2) && !fail_over(&gates[1]));

    let ledger = Ledger::start(&gates.each_ref().map(|gate| gate.port));
    run(&gates[1], "vdiff commerce w");
    run(&gates[0], "reshard switch-traffic commerce w");
    run(&gates[0], "reshard complete commerce w");
    assert_eq!(ledger.audit(&mut gates[0].app()), [""; 0]);
}

#[test]
#[ignore = "it rewrites tests/gate/released"]
fn record_what_the_release_stores() {
    let released = build_release();
    let mut demo =
        Demo::start_by(Command::new(&released), &["--shards=1", "--replicas=0", "--empty"]);
    let command = |line: &str| {
        let mut command = Command::new(&released);
        command.arg("--config").arg(demo.config()).args(line.split(' '));
        command
    };
    let run = |line: &str| printed(&[line], command(line).output().unwrap());
    let mut app = demo.app();
    app.ok("create table t (id bigint auto_increment primary key, v int, key (v))");
    app.ok("insert into t (v) values (1), (2), (3), (4)");
    demo.add_shards("-80,80-");
    run("reshard create commerce w --source-shards 0 --target-shards -80,80- --wait");
    // There and back, so that there are journals and an id counter.
    run("reshard switch-traffic commerce w");
    app.ok("insert into t (v) values (5)");
    run("reshard reverse-traffic commerce w");
    app.ok("insert into t (v) values (6)");
    run("reshard status commerce w --wait");
    run("vdiff commerce w");

    let out = Path::new(ROOT).join("tests/gate/released");
    fs::remove_dir_all(&out).ok();
    fs::create_dir(&out).unwrap();
    let checkpoint = out.join("checkpoint.json");
    let line = format!(
        "stream commerce --from=current --tablet-type=primary --checkpoint={}",
        checkpoint.display()
    );
    let stream = Running(command(&line).spawn().unwrap());
    wait_for("the checkpoint", || checkpoint.exists().then_some(()));
    drop(stream);
    fs::write(out.join("export.json"), run("topology export")).unwrap();
    let status = demo.status();
    demo.kill_gate();
    fs::remove_file(demo.dir.join("topology/lock")).unwrap();
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(demo.dir.join("topology"))
            .arg(&out)
            .status()
            .unwrap()
            .success()
    );
    for tablet in status["tablets"].as_array().unwrap() {
        let alias = tablet["alias"].as_str().unwrap();
        let options = [
            "--compact",
            "--hex-blob",
            "--set-gtid-purged=ON",
            "--databases",
            "commerce",
            "_shardgate",
        ];
        let dump = mysql_tool("mysqldump", &demo.socket(alias)).args(options).output().unwrap();
        fs::write(out.join(format!("{alias}.sql")), printed(&options, dump)).unwrap();
    }
}
