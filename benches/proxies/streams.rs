//! How soon a stream delivers and moves, how fast it decodes, and what it costs.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::pauses::{Beats, Writer, wait_until_healthy};
use crate::support::consumer::Consumer;
use crate::support::demo::{BINARY, Demo, signal, wait_for};
use crate::support::process::{Running, memory_mib, mysql_tool};
use crate::{cluster, spread};

const SUBSCRIBERS: usize = 50;

fn row(figure: &str, value: impl std::fmt::Display) {
    println!("| {figure} | {value} |");
}

pub fn run(rounds: usize, rows: usize, transaction_mb: usize) {
    println!("## Streams\n\n| Figure | Value |\n|---|--:|");
    live(&Demo::start(&["--shards=1", "--empty", "--no-recovery"]));
    let mut demo = Demo::start(&["--shards=1", "--replicas=0", "--empty"]);
    backlog(&demo, rounds, rows);
    cluster::restart_gate(&mut demo);
    huge_transaction(&demo, transaction_mb);
    println!();
}

fn live(demo: &Demo) {
    let mut app = demo.app();
    app.ok(crate::pauses::TABLE);
    let mut consumer = Consumer::from_now(&demo.config(), 1, &[]);
    let (mut commits, mut delays): (Vec<f64>, Vec<f64>) = (0..500)
        .map(|_| {
            let sent = Instant::now();
            app.ok("insert into beat values (null)");
            let committed = Instant::now();
            consumer.change();
            ((committed - sent).as_secs_f64() * 1e3, committed.elapsed().as_secs_f64() * 1e3)
        })
        .unzip();
    [&mut commits, &mut delays].into_iter().for_each(|times| times.sort_by(f64::total_cmp));
    row(
        "From a commit's reply to its line, through a replica: median, p99",
        format!("{:.1} ms, {:.1} ms", delays[250], delays[495]),
    );
    row("The commit itself: median", format!("{:.1} ms", commits[250]));

    let mut others: Vec<Consumer> =
        (1..SUBSCRIBERS).map(|_| Consumer::from_now(&demo.config(), 1, &[])).collect();
    app.ok("insert into beat values (null)");
    others.iter_mut().for_each(|other| drop(other.change()));
    std::thread::sleep(Duration::from_secs(3));
    let dumps =
        "select count(*) from information_schema.processlist where command like 'Binlog Dump%'";
    let replicas = cluster::tablets(demo).into_iter().skip(1);
    let connections: usize =
        replicas.map(|tablet| demo.root(&tablet.alias).ok(dumps).parse::<usize>().unwrap()).sum();
    row(&format!("Binlog connections for {SUBSCRIBERS} subscribers"), connections);
    drop(others);

    let (writer, delivered, process) =
        (Writer::start(demo), Beats::default(), consumer.process.id());
    let beats = delivered.clone();
    let reader = std::thread::spawn(move || {
        std::iter::from_fn(|| consumer.line()).for_each(|_| beats.beat())
    });
    for fault in ["whose replication is stopped", "that is killed", "that is frozen"] {
        let gaps = (0..3).map(|_| {
            wait_until_healthy(demo);
            let shard_stream = || {
                demo.status()["streams"].as_array()?.first()?["shards"]["commerce/0"]["tablet"]
                    .as_str()
                    .map(String::from)
            };
            let alias = wait_for("a tablet", shard_stream);
            let (mut root, pid) = (demo.root(&alias), demo.mysqld_pid(&alias));
            let gap = delivered.longest_gap(|| match fault {
                "that is killed" => signal(pid, Signal::KILL),
                "that is frozen" => signal(pid, Signal::STOP),
                _ => drop(root.ok("stop replica sql_thread")),
            });
            ["kill", "start"].iter().for_each(|action| demo.tablet(action, &alias));
            gap
        });
        row(&format!("Pause to leave a tablet {fault}, ms"), spread(gaps.collect(), 0));
    }
    writer.stop();
    signal(process, Signal::TERM);
    reader.join().unwrap();
}

/// The seconds until a program has printed so many lines that start like this.
fn time_lines(command: &mut Command, start: &[u8], count: usize) -> f64 {
    let began = Instant::now();
    let mut program = Running(command.stdout(Stdio::piped()).spawn().unwrap());
    let (mut output, mut line) =
        (BufReader::with_capacity(1 << 20, program.0.stdout.take().unwrap()), Vec::new());
    for _ in 0..count {
        line.clear();
        while !line.starts_with(start) {
            line.clear();
            assert_ne!(output.read_until(b'\n', &mut line).unwrap(), 0, "{command:?} ended early");
        }
    }
    began.elapsed().as_secs_f64()
}

/// Marks the present position, and returns a way to time a stream from there.
fn from_here(demo: &Demo) -> impl Fn(usize) -> f64 {
    let path = demo.dir.join("checkpoint");
    std::fs::remove_file(&path).ok();
    let consumer = Consumer::from_now(&demo.config(), 1, &["--checkpoint", path.to_str().unwrap()]);
    let position = wait_for("a checkpoint", || std::fs::read(&path).ok());
    drop(consumer);
    move |rows| {
        std::fs::write(&path, &position).unwrap();
        let mut stream = Command::new(BINARY);
        stream
            .arg("--config")
            .arg(demo.config())
            .args(["stream", "commerce", "--checkpoint"])
            .arg(&path);
        time_lines(&mut stream, b"{\"op\":\"insert\"", rows)
    }
}

fn backlog(demo: &Demo, rounds: usize, rows: usize) {
    let tablet = cluster::tablets(demo).remove(0);
    let (mut app, mut root) = (demo.app(), demo.root(&tablet.alias));
    app.ok(cluster::SALES);
    root.ok("flush binary logs");
    let logs = root.ok("show binary logs");
    let (log, stream) =
        (logs.rsplit(' ').next().unwrap().split(',').next().unwrap(), from_here(demo));
    cluster::fill_sales(&mut app, 0..rows);
    let mut peer = mysql_tool("mysqlbinlog", &demo.socket(&tablet.alias));
    peer.args(["-vv", "--read-from-remote-server", "--to-last-log", log]);
    let (ours, theirs): (Vec<f64>, Vec<f64>) =
        (0..rounds).map(|_| (stream(rows), time_lines(&mut peer, b"### INSERT", rows))).unzip();
    let ratios = ours.iter().zip(&theirs).map(|(ours, theirs)| theirs / ours).collect();
    row(&format!("A backlog of {rows} rows: `shardgate stream`, s"), spread(ours, 2));
    row("The same: `mysqlbinlog -vv`, s", spread(theirs, 2));
    row("Times as fast", spread(ratios, 1));
}

fn huge_transaction(demo: &Demo, megabytes: usize) {
    let mut app = demo.app();
    app.ok("create table heavy (id int auto_increment primary key, body text)");
    let (stream, values) = (from_here(demo), vec!["(repeat('x', 10000))"; 100].join(","));
    app.ok("begin");
    (0..megabytes).for_each(|_| drop(app.ok(&format!("insert into heavy (body) values {values}"))));
    app.ok("commit");
    stream(megabytes * 100);
    row(
        &format!("The gate's peak memory over a transaction of {megabytes} MB"),
        format!("{:.0} MiB", memory_mib(demo.pid(), "VmHWM")),
    );
}
