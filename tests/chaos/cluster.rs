//! Two gates, etcd and four shards, with a cable that can be cut in front of most of them.

use std::collections::BTreeMap;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::client::Client;
use crate::support::demo::{BINARY, Demo, signal, wait_for, wait_within};
use crate::support::disk::Disk;
use crate::support::etcd::Etcd;
use crate::support::gates::{Gate, store};
use crate::support::process::{Running, memory_mib};
use crate::support::relay::Relay;

pub const FAULTS: [&str; 13] = [
    "fill a disk",
    "block an applier",
    "fail the store under a reparent",
    "kill a primary",
    "kill a replica",
    "freeze a tablet",
    "cut a tablet off",
    "planned reparent",
    "emergency reparent",
    "restart etcd",
    "kill a gate",
    "freeze a gate",
    "cut a gate off from etcd",
];

pub struct Cluster {
    /// The first is never killed, so that a leak in it would show.
    pub gates: [Gate; 2],
    to_etcd: [Relay; 2],
    to_tablets: BTreeMap<String, Relay>,
    disks: BTreeMap<String, Disk>,
    etcd: Etcd,
    demo: Demo,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn shard_of(entry: &Value) -> String {
    format!("{}/{}", text(&entry["keyspace"]), text(&entry["shard"]))
}

impl Cluster {
    pub fn start() -> Self {
        let (mut demo, etcd) = (Demo::start(&["--shards=1", "--empty"]), Etcd::new(&[]));
        demo.add_shards("-80,80-");
        demo.add_keyspace("side", 1);
        let (status, mut topology, mut to_tablets) =
            (demo.status(), demo.sh("topology export"), BTreeMap::new());
        demo.kill_gate();
        let mut disks = BTreeMap::new();
        for tablet in status["tablets"].as_array().unwrap() {
            let (alias, address) = (text(&tablet["alias"]), text(&tablet["address"]));
            let relay = Relay::to(address.rsplit(':').next().unwrap().parse().unwrap());
            topology = topology
                .replace(&format!("\"{address}\""), &format!("\"127.0.0.1:{}\"", relay.port));
            to_tablets.insert(alias.to_owned(), relay);
            // The controller attaches the replicas again, through the cables.
            let mut root = demo.root_in(alias, "mysql");
            root.ok("stop replica");
            root.ok("reset replica all");
            disks.insert(alias.to_owned(), Disk::give(&demo, alias));
        }
        Gate::restore(&demo, &store(&etcd), &demo.file("topology.json", &topology));
        let to_etcd = [(); 2].map(|()| Relay::to(etcd.port));
        let gates = to_etcd.each_ref().map(|cable| {
            Gate::start(&demo, &format!("endpoints = ['127.0.0.1:{}']\nlease = '3s'", cable.port))
        });
        let cluster = Self { gates, to_etcd, to_tablets, disks, etcd, demo };
        cluster.heal();
        cluster
    }

    /// Runs a command until it is done: it may meet a controller that is just being replaced.
    pub fn insist(&self, line: &str) {
        wait_for(line, || {
            let output = self.gates[0].command(&Vec::from_iter(line.split(' ')));
            eprint!("{}", String::from_utf8_lossy(&output.stderr));
            output.status.success().then_some(())
        });
    }

    /// Waits until all is well. It gives no command, but starts a mysqld that has ended, as systemd would.
    pub fn heal(&self) {
        wait_within(Duration::from_secs(300), "healthy tablets that have caught up", || {
            let status = self.gates[0].status();
            let tablets = status["tablets"].as_array()?;
            for tablet in tablets.iter().filter(|tablet| tablet["healthy"] == false) {
                self.demo.revive(text(&tablet["alias"]));
            }
            let is_current =
                |tablet: &Value| tablet["lag_seconds"].as_f64().is_some_and(|lag| lag < 2.0);
            let is_settled = |gate: &Gate| gate.poll_settled(2).is_some();
            (tablets.iter().all(is_current) && self.gates.iter().all(is_settled)).then_some(())
        });
    }

    /// Makes a fault, lets it last, and takes it away again.
    pub fn strike(&mut self, fault: &str, random: &mut StdRng) {
        let status = self.gates[0].status();
        let wanted = match fault {
            "kill a primary" => "primary",
            "kill a replica" | "block an applier" => "replica",
            _ => ["primary", "replica"].choose(random).unwrap(),
        };
        let tablets: Vec<&Value> = status["tablets"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|tablet| tablet["type"] == wanted)
            .collect();
        let (tablet, gate) = (tablets.choose(random).unwrap(), random.random_range(0..2));
        let (alias, shard, length) = (
            text(&tablet["alias"]),
            &shard_of(tablet),
            Duration::from_millis(random.random_range(500..9000)),
        );
        eprintln!("fault: {fault} ({alias} of {shard}; gate {gate}; {length:?})");
        let freeze = |pid| {
            signal(pid, Signal::STOP);
            sleep(length);
            signal(pid, Signal::CONT);
        };
        let cut = |cable: &Relay| {
            cable.set_cut(true);
            sleep(length);
            cable.set_cut(false);
        };
        match fault {
            "kill a primary" | "kill a replica" => {
                self.demo.tablet("kill", alias);
                sleep(length);
                self.demo.tablet("start", alias);
            }
            "freeze a tablet" => freeze(self.demo.mysqld_pid(alias)),
            "cut a tablet off" => cut(&self.to_tablets[alias]),
            "fill a disk" => {
                self.disks[alias].fill();
                sleep(length);
                self.disks[alias].free();
            }
            "block an applier" => {
                let mut blocker = self.demo.root_in(alias, "mysql");
                blocker.ok("flush tables with read lock");
                sleep(length / 2);
                // Every other time, its primary dies meanwhile.
                let primary = self.primary(shard);
                if random.random() {
                    self.demo.tablet("kill", &primary);
                }
                sleep(length / 2);
                self.demo.tablet("start", &primary);
            }
            "fail the store under a reparent" => {
                let mut reparent = Command::new(BINARY);
                reparent
                    .arg("--config")
                    .arg(&self.gates[0].config)
                    .args(["reparent", "planned", shard]);
                let _reparent = Running(reparent.spawn().unwrap());
                sleep(Duration::from_millis(random.random_range(20..300)));
                self.etcd.kill();
                sleep(length);
                self.etcd.start();
            }
            "planned reparent" => self.insist(&format!("reparent planned {shard}")),
            "emergency reparent" => self.insist(&format!("reparent emergency {shard}")),
            "restart etcd" => {
                self.etcd.kill();
                sleep(length);
                self.etcd.start();
            }
            "kill a gate" => self.gates[1].restart(),
            "freeze a gate" => freeze(self.gates[gate].process.id()),
            _ => cut(&self.to_etcd[gate]),
        }
    }

    pub fn file(&self, name: &str, content: &str) -> String {
        self.demo.file(name, content)
    }

    /// Straight to a shard's primary, past the gates and the cables.
    pub fn primary_of(&self, shard: &str) -> Client {
        self.demo.root(&self.primary(shard))
    }

    fn primary(&self, shard: &str) -> String {
        let status = self.gates[0].status();
        let mut entries = status["shards"].as_array().unwrap().iter();
        text(&entries.find(|entry| shard_of(entry) == shard).unwrap()["primary"]).into()
    }

    /// The first gate's resident memory in MiB, and its open files.
    pub fn footprint(&self) -> (usize, usize) {
        let pid = self.gates[0].process.id();
        (
            memory_mib(pid, "RssAnon") as usize,
            std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        )
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", String::from_utf8_lossy(&self.gates[0].command(&["status"]).stdout));
        }
    }
}
