//! A cluster for a test or a benchmark: the real binary's demo, on free ports, in a folder that
//! is removed with it.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use shardgate::internals::reserve_port;

pub const BINARY: &str = env!("CARGO_BIN_EXE_shardgate");
/// For tests whose requests must outwait a fault, however busy the machine is.
pub const PATIENT: &str = "[buffer]\nrequest_timeout = '100s'\nmax_outage = '100s'";

pub struct Demo {
    pub port: u16,
    pub admin_port: u16,
    pub grpc_port: u16,
    pub dir: PathBuf,
    gate: Child,
    _folder: tempfile::TempDir,
}

/// The binary that runs a demo: `SHARDGATE_BINARY`, else this build's.
fn binary() -> PathBuf {
    std::env::var_os("SHARDGATE_BINARY").map_or(BINARY.into(), PathBuf::from)
}

pub fn free_port() -> u16 {
    reserve_port().unwrap()
}

/// Polls until `condition` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, condition: impl FnMut() -> Option<T>) -> T {
    wait_within(Duration::from_secs(90), what, condition)
}

#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let (began, deadline) = (Instant::now(), Instant::now() + limit);
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        // Many conditions start a process, which must not slow down what they wait for.
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(30), Duration::from_millis(400)),
        );
    }
}

/// What a command printed. It must have succeeded.
#[track_caller]
pub fn printed(arguments: &[&str], output: Output) -> String {
    let (printed, errors) =
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{arguments:?}: {errors}{printed}");
    printed
}

/// Repeats a switch of traffic for as long as it is refused for the other side's lag.
#[track_caller]
pub fn once_caught_up(command: impl Fn() -> Output) -> Output {
    let lags = |output: &Output| {
        String::from_utf8_lossy(&output.stderr).contains("lags: it has not caught up")
    };
    wait_for("the other side to catch up", || Some(command()).filter(|output| !lags(output)))
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn run_demo(mut command: Command, dir: &std::path::Path, options: &[&str]) -> Child {
    command.arg("demo").arg("--dir").arg(dir).args(options);
    let mut demo = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("ready")), "the demo did not start");
    demo
}

impl Demo {
    pub fn start(options: &[&str]) -> Self {
        Self::start_by(Command::new(binary()), options)
    }

    pub fn start_by(command: Command, options: &[&str]) -> Self {
        // A short path, for the sockets. One in memory makes the tests quicker.
        let parent = std::env::var("SHARDGATE_TEST_DIR").unwrap_or("/tmp".into());
        let folder = tempfile::Builder::new().prefix("sg").tempdir_in(parent).unwrap();
        let (dir, port, admin_port) = (folder.path().join("d"), free_port(), free_port());
        let grpc_port = free_port();
        let ports = format!("--port={port} --admin-port={admin_port} --grpc-port={grpc_port}");
        let gate = run_demo(command, &dir, &[options, &Vec::from_iter(ports.split(' '))].concat());
        Self { port, admin_port, grpc_port, dir, gate, _folder: folder }
    }

    /// The gate's process.
    pub fn pid(&self) -> u32 {
        self.gate.id()
    }

    pub fn config(&self) -> PathBuf {
        self.dir.join("shardgate.toml")
    }

    /// Returns the path of a new file.
    pub fn file(&self, name: &str, content: &str) -> String {
        std::fs::write(self.dir.join(name), content).unwrap();
        self.dir.join(name).display().to_string()
    }

    pub fn socket(&self, alias: &str) -> PathBuf {
        self.dir.join(alias).join("mysql.sock")
    }

    pub fn mysqld_pid(&self, alias: &str) -> u32 {
        std::fs::read_to_string(self.dir.join(alias).join("mysqld.pid"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Output {
        Command::new(binary()).arg("--config").arg(self.config()).args(arguments).output().unwrap()
    }

    /// Runs a command that must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        printed(arguments, self.command(arguments))
    }

    /// Runs a command that must be refused, and returns the reason.
    #[track_caller]
    pub fn refused(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments);
        assert_eq!(output.status.code(), Some(1), "{arguments:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// `action` is `kill`, `stop` or `start`.
    pub fn tablet(&self, action: &str, alias: &str) {
        self.run(&["demo", action, alias, "--dir", self.dir.to_str().unwrap()]);
    }

    /// Starts a tablet's mysqld if it has ended, and its supervisor with it.
    pub fn revive(&self, alias: &str) {
        let options = self.dir.join(alias).join("my.cnf").display().to_string();
        let is_its = |process: std::fs::DirEntry| {
            std::fs::read_to_string(process.path().join("cmdline"))
                .is_ok_and(|line| line.contains(&options))
        };
        if !std::fs::read_dir("/proc").unwrap().flatten().any(is_its) {
            self.command(&["demo", "start", alias, "--dir", self.dir.to_str().unwrap()]);
        }
    }

    pub fn add_keyspace(&self, name: &str, shards: u8) {
        self.run(&["demo", "add-keyspace", name, "--shards", &shards.to_string()]);
    }

    pub fn add_shards(&self, ranges: &str) {
        self.run(&["demo", "add-shards", ranges, "--dir", self.dir.to_str().unwrap()]);
    }

    /// Runs a command line that has no quotes in it.
    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        self.run(&Vec::from_iter(line.split_whitespace()))
    }

    /// Runs a switch of traffic as soon as the other side has caught up enough for it.
    #[track_caller]
    pub fn switch(&self, line: &str) -> String {
        let output = once_caught_up(|| self.command(&Vec::from_iter(line.split_whitespace())));
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run(&["status", "--json"])).unwrap()
    }

    /// Waits until a tablet's entry in the status passes `test`, and returns it.
    #[track_caller]
    pub fn wait_for_tablet(&self, alias: &str, test: impl Fn(&Value) -> bool) -> Value {
        let entry = || {
            self.status()["tablets"]
                .as_array()?
                .iter()
                .find(|tablet| tablet["alias"] == alias)
                .cloned()
        };
        wait_for(alias, || entry().filter(&test))
    }

    /// The servers go on running.
    pub fn kill_gate(&mut self) {
        self.gate.kill().unwrap();
        self.gate.wait().unwrap();
    }

    /// Kills the gate alone, changes its config, and runs `serve` in its place.
    pub fn restart_gate(&mut self, change: impl FnOnce(String) -> String) {
        self.kill_gate();
        std::fs::write(self.config(), change(std::fs::read_to_string(self.config()).unwrap()))
            .unwrap();
        let mut serve = Command::new(binary());
        serve
            .arg("--config")
            .arg(self.config())
            .arg("serve")
            .env("SHARDGATE_LOG", "shardgate=warn");
        self.adopt_gate(serve.spawn().unwrap());
    }

    /// Makes this process the gate, in place of one that was killed.
    pub fn adopt_gate(&mut self, gate: Child) {
        self.gate = gate;
        wait_for("the gate", || {
            assert_eq!(self.gate.try_wait().unwrap(), None, "the gate did not start");
            self.command(&["status"]).status.success().then_some(())
        });
    }

    /// Presses Ctrl-C, and returns whether the demo then ended well.
    pub fn interrupt(&mut self) -> bool {
        signal(self.pid(), Signal::INT);
        self.wait_for_exit()
    }

    pub fn wait_for_exit(&mut self) -> bool {
        self.gate.wait().unwrap().success()
    }

    pub fn resume(&mut self) {
        self.gate = run_demo(Command::new(binary()), &self.dir, &[]);
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", String::from_utf8_lossy(&self.command(&["status"]).stdout));
        }
        self.gate.kill().ok();
        self.gate.wait().ok();
        for tablet in std::fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            if tablet.path().join("my.cnf").exists() {
                let mut kill = Command::new(binary());
                kill.args(["demo", "kill", "--dir"])
                    .arg(&self.dir)
                    .arg(tablet.file_name())
                    .status()
                    .ok();
            }
        }
    }
}
