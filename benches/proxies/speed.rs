//! The same point selects directly, through HAProxy in TCP mode, and through the gate.

use std::net::TcpStream;
use std::process::Command;

use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::Spread;
use crate::cluster::{self, ROWS};
use crate::demo::{Demo, free_port, wait_for};
use crate::process::{CpuTime, Running, require};
use crate::sysbench::{Report, Target, Workload};

const WORKLOADS: [Workload; 3] = [
    Workload { name: "text, 16 clients", prepared: false, clients: 16 },
    Workload { name: "prepared, 16 clients", prepared: true, clients: 16 },
    Workload { name: "text, 1 client", prepared: false, clients: 1 },
];

/// One way to the rows.
struct Path {
    name: &'static str,
    target: Target,
    proxy_pid: Option<u32>,
}

struct Sample {
    report: Report,
    /// The proxy's own CPU time per query. The gate's includes its health probes.
    cpu_us: f64,
}

impl Path {
    fn measure(&self, workload: &Workload, seconds: usize) -> Sample {
        let before = self.proxy_pid.map(|pid| (pid, CpuTime::read(pid)));
        let report = self.target.run(workload, seconds);
        let cpu = before.map(|(pid, before)| CpuTime::read(pid).since(&before));
        Sample { cpu_us: cpu.unwrap_or_default().as_secs_f64() * 1e6 / report.queries, report }
    }
}

impl Spread {
    fn of(samples: &[Sample], figure: impl Fn(&Sample) -> f64) -> Self {
        Self::new(samples.iter().map(figure).collect())
    }
}

/// Copies the gate's table into `plain`, a database of one mysqld that the gate does not know.
async fn copy_table(demo: &Demo, root: &mut Conn) {
    let mut gate = cluster::client(demo.port).await.unwrap();
    let mut rows: Vec<(usize, i64, String, String)> =
        gate.query("SELECT id, k, c, pad FROM sbtest1").await.unwrap();
    gate.disconnect().await.unwrap();
    rows.sort();
    assert!(rows.iter().map(|row| row.0).eq(1..=ROWS), "sysbench would select missing rows");
    let rows: Vec<_> =
        rows.iter().map(|(id, k, c, pad)| format!("({id}, {k}, '{c}', '{pad}')")).collect();
    for sql in [
        "CREATE DATABASE plain",
        "CREATE TABLE plain.sbtest1 LIKE commerce.sbtest1",
        &format!("INSERT INTO plain.sbtest1 VALUES {}", rows.join(", ")),
        "CREATE USER app IDENTIFIED BY 'app'",
        "GRANT SELECT ON plain.* TO app",
    ] {
        root.query_drop(sql).await.unwrap();
    }
}

fn start_haproxy(demo: &Demo, threads: usize, mysql_port: u16) -> (Running, u16) {
    let (port, file) = (free_port(), demo.dir.join("haproxy.cfg"));
    let config = format!(
        "global\n  nbthread {threads}\n  maxconn 256\n\
         listen mysql\n  mode tcp\n  bind 127.0.0.1:{port}\n\
         \x20 timeout connect 5s\n  timeout client 1m\n  timeout server 1m\n\
         \x20 server mysqld 127.0.0.1:{mysql_port}\n"
    );
    std::fs::write(&file, config).unwrap();
    let mut haproxy =
        Running(Command::new("haproxy").args(["-db", "-f"]).arg(file).spawn().unwrap());
    wait_for("HAProxy", || {
        assert_eq!(haproxy.0.try_wait().unwrap(), None, "HAProxy did not start");
        TcpStream::connect(("127.0.0.1", port)).ok()
    });
    (haproxy, port)
}

async fn tls_handshakes(root: &mut Conn) -> u64 {
    let row = root.query_first("SHOW GLOBAL STATUS LIKE 'Ssl_accepts'").await.unwrap();
    row.map_or(0, |(_, count): (String, u64)| count)
}

pub async fn run(rounds: usize, seconds: usize) {
    let tools = [require("sysbench", "--version"), require("haproxy", "-v")].join(", ");
    let (demo, cores) = (cluster::start(), std::thread::available_parallelism().unwrap().get());
    let tablet = cluster::tablets(&demo).remove(0);
    let mut root = cluster::root(&demo, &tablet).await;
    let gate = Target { port: demo.port, database: "commerce" };
    gate.prepare();
    copy_table(&demo, &mut root).await;
    let (haproxy, haproxy_port) = start_haproxy(&demo, cores, tablet.port);
    let plain = |port| Target { port, database: "plain" };
    let paths = [
        Path { name: "direct", target: plain(tablet.port), proxy_pid: None },
        Path { name: "HAProxy", target: plain(haproxy_port), proxy_pid: Some(haproxy.0.id()) },
        Path { name: "shardgate", target: gate, proxy_pid: Some(demo.pid()) },
    ];

    let handshakes = tls_handshakes(&mut root).await;
    for warm_up in &paths {
        warm_up.measure(&WORKLOADS[0], 1);
    }
    let mut samples = WORKLOADS.map(|_| paths.each_ref().map(|_| Vec::new()));
    for round in 0..rounds {
        for (workload, samples) in WORKLOADS.iter().zip(&mut samples) {
            eprintln!("round {} of {rounds}: {}", round + 1, workload.name);
            // Each round starts with another path, so that none always runs first.
            for at in (round..round + paths.len()).map(|turn| turn % paths.len()) {
                samples[at].push(paths[at].measure(workload, seconds));
            }
        }
    }
    assert_eq!(tls_handshakes(&mut root).await, handshakes, "a path used TLS");

    let mysql: String = root.query_first("SELECT VERSION()").await.unwrap().unwrap();
    root.disconnect().await.unwrap();
    println!(
        "## Speed\n\n`oltp_point_select` on {ROWS} rows; {cores} cores; MySQL {mysql}, {tools}."
    );
    println!("Medians (min–max) of {rounds} interleaved rounds of {seconds} s.\n");
    print_table(&paths, &samples);
}

fn print_table(paths: &[Path; 3], samples: &[[Vec<Sample>; 3]]) {
    println!(
        "| Workload | Path | Queries/s | Mean µs | p99 µs | Proxy CPU µs/query | CPU ÷ HAProxy |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");
    for (workload, by_path @ [_, haproxy, _]) in WORKLOADS.iter().zip(samples) {
        let baseline = Spread::of(haproxy, |sample| sample.cpu_us).median;
        for (path, samples) in paths.iter().zip(by_path) {
            let cpu = Spread::of(samples, |sample| sample.cpu_us);
            let proxy = match path.proxy_pid {
                Some(_) => format!("{} | {:.2}", cpu.show(1), cpu.median / baseline),
                None => "– | –".into(),
            };
            println!(
                "| {} | {} | {} | {:.0} | {:.0} | {proxy} |",
                workload.name,
                path.name,
                Spread::of(samples, |sample| sample.report.per_second).show(0),
                Spread::of(samples, |sample| sample.report.mean_us).median,
                Spread::of(samples, |sample| sample.report.p99_us).median,
            );
        }
    }
    println!();
}
