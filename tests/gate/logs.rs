//! A gate's log, and readers of it that stop.

use std::io::PipeReader;
use std::process::Command;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

use crate::support::demo::{BINARY, Demo, signal, wait_for};

/// Well over what a pipe and the gate's queue hold together.
const STATEMENTS: usize = 8000;

/// Restarts the gate so that it logs every statement. Its stdout and stderr share the returned pipe.
fn restart_into_pipe(demo: &mut Demo, command: &[&str]) -> PipeReader {
    demo.configure("", "[limits]\nslow_query = '1ns'");
    demo.kill_gate();
    let (reader, writer) = std::io::pipe().unwrap();
    let mut gate = Command::new(BINARY);
    gate.arg("--config").arg(demo.config()).args(command).env_remove("SHARDGATE_LOG");
    demo.adopt_gate(gate.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap());
    reader
}

fn run_statements(demo: &Demo, count: usize) {
    let mut app = demo.app();
    let client = std::thread::spawn(move || {
        for _ in 0..count {
            assert_eq!(app.ok("select 1"), "1");
        }
    });
    wait_for("the answers", || client.is_finished().then_some(()));
    client.join().unwrap();
}

fn stop(demo: &mut Demo) {
    signal(demo.pid(), Signal::TERM);
    let pid = Pid::from_raw(demo.pid() as i32).unwrap();
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    wait_for("the gate to exit", || waitid(WaitId::Pid(pid), options).unwrap());
    assert!(demo.wait_for_exit());
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_client_and_no_exit() {
    let mut demo = Demo::shards(1);
    let dir = demo.dir.display().to_string();
    for command in [&["serve"][..], &["demo", "--dir", &dir]] {
        let original = std::fs::read(demo.config()).unwrap();
        let _unread = restart_into_pipe(&mut demo, command);
        run_statements(&demo, STATEMENTS);
        assert!(demo.counter("log_lines_dropped_total") > 0);
        stop(&mut demo);
        std::fs::write(demo.config(), original).unwrap();
    }
}

#[test]
fn lines_that_are_queued_at_the_exit_are_still_written() {
    const FITS_THE_QUEUE: usize = 2000;
    let mut demo = Demo::shards(1);
    let pipe = restart_into_pipe(&mut demo, &["serve"]);
    run_statements(&demo, FITS_THE_QUEUE);
    assert_eq!(demo.counter("log_lines_dropped_total"), 0);
    signal(demo.pid(), Signal::TERM);
    let log = std::io::read_to_string(pipe).unwrap();
    assert_eq!(log.matches("slow statement").count(), FITS_THE_QUEUE);
    assert!(demo.wait_for_exit());
}

#[test]
fn a_gate_that_cannot_start_ends_its_log_with_the_error() {
    let folder = tempfile::tempdir().unwrap();
    let mut gate = Command::new(BINARY);
    gate.arg("--config").arg(folder.path().join("absent.toml")).arg("serve");
    let output = gate.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.lines().last().unwrap().starts_with("error: "), "{log}");
}
