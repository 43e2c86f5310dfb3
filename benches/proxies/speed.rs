//! The same work directly, through HAProxy in TCP mode, and through the gate.

use std::net::TcpStream;
use std::process::Command;

use crate::cluster::{self, ROWS};
use crate::support::client::Client;
use crate::support::demo::{Demo, free_port, wait_for};
use crate::support::process::{CpuTime, Running, require};
use crate::sysbench::{Gate, Report, Target, WORKLOADS, Workload};
use crate::{in_turns, spread};

/// One way to the rows.
struct Path {
    name: &'static str,
    gate: Option<Gate>,
    target: Target,
    proxy_pid: Option<u32>,
}

struct Sample {
    report: Report,
    /// The proxy's own CPU time per query. The gate's includes its health probes.
    cpu_us: f64,
}

impl Path {
    fn through(name: &'static str, gate: Gate, demo: &Demo) -> Self {
        let target = Target { port: demo.port, database: "commerce" };
        target.prepare();
        Self { name, gate: Some(gate), target, proxy_pid: Some(demo.pid()) }
    }

    fn measure(&self, workload: &Workload, seconds: usize) -> Sample {
        let before = self.proxy_pid.map(|pid| (pid, CpuTime::read(pid)));
        let report = self.target.run(workload, seconds);
        let cpu = before.map(|(pid, before)| CpuTime::read(pid).since(&before));
        Sample { cpu_us: cpu.unwrap_or_default().as_secs_f64() * 1e6 / report.queries, report }
    }
}

fn start_haproxy(demo: &Demo, threads: usize, mysql_port: u16) -> (Running, u16) {
    let port = free_port();
    let config = format!(
        "global\n  nbthread {threads}\n  maxconn 256\n\
         listen mysql\n  mode tcp\n  bind 127.0.0.1:{port}\n\
         \x20 timeout connect 5s\n  timeout client 1m\n  timeout server 1m\n\
         \x20 server mysqld 127.0.0.1:{mysql_port}\n"
    );
    let file = demo.file("haproxy.cfg", &config);
    let mut haproxy = Running(Command::new("haproxy").args(["-db", "-f", &file]).spawn().unwrap());
    wait_for("HAProxy", || {
        assert_eq!(haproxy.0.try_wait().unwrap(), None, "HAProxy did not start");
        TcpStream::connect(("127.0.0.1", port)).ok()
    });
    (haproxy, port)
}

pub fn run(rounds: usize, seconds: usize) {
    let tools = [require("sysbench", "--version"), require("haproxy", "-v")].join(", ");
    let cores = std::thread::available_parallelism().unwrap().get();
    let (one, two) = (cluster::start(1), cluster::start(2));
    let mut unbatched = cluster::start(2);
    unbatched.configure("", "[routing]\nbatch_reads = false");
    let tablet = cluster::tablets(&one).remove(0);
    let mut root = tablet.open_plain(&one);
    let (haproxy, haproxy_port) = start_haproxy(&one, cores, tablet.port);
    let plain = |port| Target { port, database: "plain" };
    plain(tablet.port).prepare();
    let paths = [
        Path { name: "Direct", gate: None, target: plain(tablet.port), proxy_pid: None },
        Path {
            name: "HAProxy",
            gate: None,
            target: plain(haproxy_port),
            proxy_pid: Some(haproxy.0.id()),
        },
        Path::through("Gate, one shard", Gate::OneShard, &one),
        Path::through("Gate, two shards", Gate::TwoShards, &two),
        Path::through("The same, batching off", Gate::TwoShardsUnbatched, &unbatched),
    ];
    let mysql = root.ok("select version()");
    println!("## Cost per query\n\n{ROWS} rows; {cores} cores; MySQL {mysql}, {tools}.");
    println!("{rounds} interleaved rounds of {seconds} s; ÷ is within a round.\n");
    println!(
        "| Work | Path | Queries/s | p99 µs | CPU µs | CPU ÷ HAProxy's | Queries/s ÷ direct | p99 ÷ direct |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    let handshakes = |root: &mut Client| root.ok("show global status like 'Ssl_accepts'");
    let before = handshakes(&mut root);
    let (wanted, mut gains) = (std::env::var("BENCH_WORK").unwrap_or_default(), Vec::new());
    for workload in WORKLOADS.iter().filter(|own| own.name.contains(&wanted)) {
        let is_used = |path: &&Path| path.gate.is_none_or(|gate| workload.gates.contains(&gate));
        let paths = Vec::from_iter(paths.iter().filter(is_used));
        paths.iter().for_each(|warm_up| _ = warm_up.measure(workload, 1));
        let samples = in_turns(rounds, paths.len(), |at| paths[at].measure(workload, seconds));
        for (path, own) in paths.iter().zip(&samples) {
            println!(
                "| {} | {} | {} |",
                workload.name,
                path.name,
                cells(own, [&samples[0], &samples[1]])
            );
        }
        if let [_, _, on, off] = samples.as_slice() {
            let gain =
                on.iter().zip(off).map(|(on, off)| on.report.per_second / off.report.per_second);
            gains.push(format!("| {} | {} |", workload.name, spread(gain.collect(), 2)));
        }
    }
    assert_eq!(handshakes(&mut root), before, "a path used TLS");
    println!("\n| Work | Queries/s ÷ batching off |\n|---|--:|\n{}\n", gains.join("\n"));
}

fn cells(own: &[Sample], [direct, haproxy]: [&[Sample]; 2]) -> String {
    let figures: [fn(&Sample) -> f64; 3] =
        [|sample| sample.report.per_second, |sample| sample.report.p99_us, |sample| sample.cpu_us];
    let [rate, p99, cpu] = [(0, direct), (1, direct), (2, haproxy)].map(|(at, peer)| {
        let figure = figures[at];
        let values: Vec<f64> = own.iter().map(figure).collect();
        let ratios = values.iter().zip(peer).map(|(own, theirs)| own / figure(theirs));
        let is_missing = values.iter().all(|value| *value == 0.0);
        let ratio = if is_missing || std::ptr::eq(own, peer) {
            String::new()
        } else {
            spread(ratios.collect(), 2)
        };
        let median = crate::Spread::new(values).median;
        let digits = usize::from(median < 100.0);
        (if is_missing { String::new() } else { format!("{median:.digits$}") }, ratio)
    });
    [rate.0, p99.0, cpu.0, cpu.1, rate.1, p99.1].join(" | ")
}
