//! A large cluster: scripted servers from `benches/fleet`, a real etcd and real gates.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use shardgate::internals::ShardName;

use crate::spread;
use crate::support::demo::{free_port, wait_within};
use crate::support::etcd::Etcd;
use crate::support::gates::{Gate, store};
use crate::support::process::{CpuTime, Running, memory_mib};

const TABLETS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(600);
/// As long as the controller's round over a thousand calm shards.
const WINDOW: Duration = Duration::from_secs(30);
/// After so long, nobody follows a change closely any more.
const SETTLING: Duration = Duration::from_secs(55);
const KILLS: usize = 5;

struct Fleet {
    process: Running,
    output: BufReader<ChildStdout>,
}

impl Fleet {
    fn start(servers: usize) -> (Self, Vec<u64>) {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args([
            "run",
            "--quiet",
            "--locked",
            "--release",
            "--manifest-path",
            "benches/fleet/Cargo.toml",
        ]);
        cargo
            .arg(concat!("--target-dir=", env!("CARGO_TARGET_TMPDIR"), "/fleet"))
            .arg(servers.to_string());
        let mut process = cargo.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut fleet = Self { process: Running(process), output };
        let ports = fleet.numbers();
        assert_eq!(ports.len(), servers, "the fleet did not start; see `ulimit -Hn`");
        (fleet, ports)
    }

    fn numbers(&mut self) -> Vec<u64> {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.split_whitespace().map(|word| word.parse().unwrap()).collect()
    }

    fn ask(&mut self, line: &str) -> Vec<u64> {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.numbers()
    }

    /// The mean probes a second of the primaries and of the replicas, while `work` runs. The shards
    /// that are killed do not count.
    fn probe_rates(&mut self, work: impl FnOnce(&mut Self)) -> [f64; 2] {
        let (before, began) = (self.ask("probes"), Instant::now());
        work(self);
        let (after, seconds) = (self.ask("probes"), began.elapsed().as_secs_f64());
        [true, false].map(|of_primaries| {
            let counted =
                (KILLS * TABLETS..after.len()).filter(|at| (at % TABLETS == 0) == of_primaries);
            let rates = Vec::from_iter(counted.map(|at| (after[at] - before[at]) as f64 / seconds));
            rates.iter().sum::<f64>() / rates.len() as f64
        })
    }
}

struct FleetGate {
    process: Running,
    admin_port: u16,
}

impl FleetGate {
    fn start(folder: &Path, common: &str) -> Self {
        let [port, admin_port, grpc_port] = [(); 3].map(|()| free_port());
        let listen = |name, port| format!("[{name}]\nlisten = '127.0.0.1:{port}'\n");
        let own = listen("mysql", port) + &listen("admin", admin_port) + &listen("grpc", grpc_port);
        let config: PathBuf = folder.join(format!("{port}.toml"));
        std::fs::write(&config, own + common).unwrap();
        Self { process: Running(Gate::spawn(&config)), admin_port }
    }

    fn get(&self, path: &str) -> Option<String> {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let mut response =
            agent.get(format!("http://127.0.0.1:{}{path}", self.admin_port)).call().ok()?;
        response.body_mut().with_config().limit(1 << 30).read_to_string().ok()
    }

    /// Waits until it serves, finds all tablets healthy and all shards whole.
    fn wait_until_ready(&mut self) -> Value {
        wait_within(PATIENCE, "the gate", || {
            assert_eq!(self.process.0.try_wait().unwrap(), None, "the gate did not start");
            sleep(Duration::from_millis(200));
            let status: Value = serde_json::from_str(&self.get("/api/status")?).ok()?;
            let is_well =
                status["tablets"].as_array()?.iter().all(|tablet| tablet["healthy"] == true);
            (is_well && status["problems"].as_array()?.is_empty()).then_some(status)
        })
    }

    /// Whether its recent events have one with these words about this shard.
    fn has_logged(&self, message: &str, shard: &ShardName) -> bool {
        let activity: Value = serde_json::from_str(&self.get("/api/activity").unwrap()).unwrap();
        let is_it = |event: &Value| {
            let details = event["details"].as_str().unwrap();
            event["message"] == message
                && details.split(' ').any(|own| own.ends_with(&format!("shop/{shard}")))
        };
        activity["events"].as_array().unwrap().iter().any(is_it)
    }
}

fn layout(shards: &[ShardName], ports: &[u64]) -> String {
    let mut config = String::from("[[keyspaces]]\nname = 'shop'\ndurability = 'semi_sync'\n");
    for (number, (shard, ports)) in shards.iter().zip(ports.chunks(TABLETS)).enumerate() {
        writeln!(config, "[[keyspaces.shards]]\nname = '{shard}'\ntablets = [").unwrap();
        for (at, port) in ports.iter().enumerate() {
            let (uid, kind) =
                (number * TABLETS + at + 1, if at == 0 { "primary" } else { "replica" });
            writeln!(
                config,
                "{{ alias = 'zone1-{uid}', address = '127.0.0.1:{port}', type = '{kind}' }},"
            )
            .unwrap();
        }
        config += "]\n";
    }
    config
}

fn print_rates(when: &str, [primary, replica]: [f64; 2]) {
    println!(
        "| Probes a second of a primary and of a replica, {when} | {primary:.2}, {replica:.2} |"
    );
}

pub fn run(count: u16) {
    let (shards, folder) = (ShardName::even_split(count), tempfile::tempdir().unwrap());
    let (etcd, (mut fleet, ports)) = (Etcd::new(&[]), Fleet::start(shards.len() * TABLETS));
    let common = format!(
        "[backend]\nuser = 'shardgate'\npassword = 'scripted'\n[topology.etcd]\n{}\n{}",
        store(&etcd),
        layout(&shards, &ports)
    );
    println!(
        "## A large cluster\n\n{count} shards of {TABLETS} scripted servers.\n\n| Figure | Value |\n|---|--:|"
    );
    let began = Instant::now();
    let mut gates = vec![FleetGate::start(folder.path(), &common)];
    gates[0].wait_until_ready();
    println!(
        "| The first gate declares and sets up all shards, s | {:.0} |",
        began.elapsed().as_secs_f64()
    );
    sleep(SETTLING);

    let mut starts = Vec::new();
    let mut grow = |gates: &mut Vec<FleetGate>| {
        for _ in 0..2 {
            let (began, mut gate) = (Instant::now(), FleetGate::start(folder.path(), &common));
            gate.wait_until_ready();
            starts.push(began.elapsed().as_secs_f64());
            gates.push(gate);
        }
        sleep(Duration::from_secs(8));
    };
    grow(&mut gates);
    let before = Vec::from_iter(gates.iter().map(|gate| CpuTime::read(gate.process.0.id())));
    print_rates("with three gates", fleet.probe_rates(|_| sleep(WINDOW)));
    for (number, (gate, before)) in gates.iter().zip(before).enumerate() {
        let (pid, who) =
            (gate.process.0.id(), if number == 0 { "the controller" } else { "another gate" });
        let cores = CpuTime::read(pid).since(&before).div_duration_f64(WINDOW);
        println!(
            "| Idle cores and peak MiB of {who} | {cores:.2}, {:.0} |",
            memory_mib(pid, "VmHWM")
        );
    }
    grow(&mut gates);
    print_rates("with five gates", fleet.probe_rates(|_| sleep(WINDOW)));
    println!("| A further gate is ready, s | {} |", spread(starts, 1));

    let (mut noticed, mut replaced) = (Vec::new(), Vec::new());
    let rates = fleet.probe_rates(|fleet| {
        for (number, shard) in shards.iter().enumerate().take(KILLS) {
            fleet.ask(&format!("kill {}", number * TABLETS));
            let began = Instant::now();
            let wait = |gate: &FleetGate, message| {
                wait_within(SETTLING, message, || gate.has_logged(message, shard).then_some(()));
                began.elapsed().as_secs_f64()
            };
            noticed.push(
                gates.iter().map(|gate| wait(gate, "tablet is unhealthy")).fold(0.0, f64::max),
            );
            replaced.push(wait(&gates[0], "the shard has a new primary"));
            sleep((WINDOW / KILLS as u32).saturating_sub(began.elapsed()));
        }
    });
    println!("| A killed primary is noticed by all five gates, s | {} |", spread(noticed, 2));
    println!("| It is replaced, s | {} |", spread(replaced, 2));
    print_rates("of the other shards meanwhile", rates);
    println!();
}
