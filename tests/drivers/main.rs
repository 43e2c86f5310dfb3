//! Clients that are not written in Rust. `make test-all` runs these.
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../support/demo.rs"]
mod demo;

use std::process::Command;

use demo::Demo;

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}\n{text}");
    text
}

#[test]
fn pymysql_works() {
    let demo = Demo::start(&["--replicas", "0"]);
    let python = std::env::var("PYTHON").unwrap_or("python3".into());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drivers/use_pymysql.py");
    assert_eq!(succeed(Command::new(python).args([script, &demo.port.to_string()])), "done\n");
}

#[test]
fn sysbench_runs_unchanged_on_two_shards() {
    let demo = Demo::start(&["--replicas", "0", "--empty"]);
    let sysbench = |arguments: &[&str]| {
        let mut command = Command::new("sysbench");
        command.args([
            "oltp_point_select",
            "--mysql-host=127.0.0.1",
            "--mysql-user=app",
            "--mysql-password=app",
            "--mysql-db=commerce",
        ]);
        succeed(
            command
                .arg(format!("--mysql-port={}", demo.port))
                .args(["--tables=2", "--threads=4", "--events=2000", "--time=0"])
                .args(arguments),
        )
    };
    sysbench(&["prepare"]);
    for mode in ["--db-ps-mode=disable", "--db-ps-mode=auto"] {
        let report = sysbench(&[mode, "run"]).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(
            report.contains("queries: 2000 ") && report.contains("ignored errors: 0 "),
            "{report}"
        );
    }
    sysbench(&["cleanup"]);
}
