//! Other programs, and what Linux says about them.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::{Child, Command};
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardgate::internals::Mysqld;

pub fn block_on<T: Send>(work: impl Future<Output = T> + Send) -> T {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // The caller may be inside a runtime of its own.
    std::thread::scope(|scope| scope.spawn(|| runtime().block_on(work)).join().unwrap())
}

/// A positive number from the environment.
pub fn setting<T: FromStr + PartialOrd + Default>(name: &str, default: T) -> T {
    let Ok(text) = std::env::var(name) else { return default };
    let number = text.parse().ok().filter(|number| *number > T::default());
    number.unwrap_or_else(|| panic!("{name} must be a positive number, not `{text}`"))
}

/// A process that ends with this value.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// The tool's name and version. It must be installed.
pub fn require(tool: &str, version_flag: &str) -> String {
    let output = Command::new(tool).arg(version_flag).output().unwrap_or_else(|error| {
        panic!("cannot run {tool} ({error}): `apt install {tool}`, and put it on the PATH")
    });
    let text = String::from_utf8_lossy(&output.stdout);
    let version = text.split_whitespace().find(|word| word.starts_with(char::is_numeric));
    format!("{tool} {}", version.unwrap_or("of an unknown version"))
}

/// The nanoseconds that each thread of a process has run for, in user and in kernel mode.
/// They are kept by thread because a thread that ends takes its count with it.
pub struct CpuTime(HashMap<u32, u64>);

impl CpuTime {
    pub fn read(pid: u32) -> Self {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let time = |thread: fs::DirEntry| {
            let line = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            Some((
                thread.file_name().to_str()?.parse().ok()?,
                line.split(' ').next()?.parse().ok()?,
            ))
        };
        let times: HashMap<_, _> = threads.filter_map(time).collect();
        assert!(!times.is_empty(), "this kernel has no /proc/PID/task/*/schedstat");
        Self(times)
    }

    pub fn since(&self, earlier: &Self) -> Duration {
        let spent = |(thread, now): (_, &u64)| now - earlier.0.get(thread).unwrap_or(&0);
        Duration::from_nanos(self.0.iter().map(spent).sum())
    }
}

/// A field of `/proc/PID/status`, such as `VmRSS` or `VmHWM`, in MiB.
pub fn memory_mib(pid: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// One of MySQL's client programs, from beside its server, set to log in as root.
pub fn mysql_tool(name: &str, socket: &Path) -> Command {
    let mysqld = block_on(Mysqld::find()).unwrap();
    let mut command = Command::new(mysqld.client().with_file_name(name));
    command.args(["--no-defaults", "--user=root", "--socket"]).arg(socket);
    command
}

pub fn raise_file_limit(clients: usize) {
    let (maximum, needed) = (getrlimit(Resource::Nofile).maximum, clients as u64 + 500);
    assert!(maximum.is_none_or(|limit| limit >= needed), "raise `ulimit -Hn` to {needed}");
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// Returns what it printed.
pub fn succeed(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}\n{out:.2000}\n{errors}");
    out.into()
}

/// Tells threads to stop, also when an assertion fails.
pub struct StopOnDrop<'a>(pub &'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// One of MySQL's client programs, set to log in to a gate.
pub fn gate_tool(name: &str, port: u16) -> Command {
    let mut command = Command::new(block_on(Mysqld::find()).unwrap().client().with_file_name(name));
    command.args(["--no-defaults", "-h127.0.0.1", "-uapp", "-papp", &format!("-P{port}")]);
    command
}
