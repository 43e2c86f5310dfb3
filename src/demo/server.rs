//! One mysqld of a demo, in a folder of its own. It outlives the process that started it, and
//! is only ever signalled after a check that its pid still belongs to this folder.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mysql_async::OptsBuilder;
use rustix::process::{Pid, Signal, kill_process};

use super::install::{Mysqld, as_root};
use crate::backend::admin::Admin;
use crate::sql::quote;

const START_LIMIT: Duration = Duration::from_secs(120);
const STOP_LIMIT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

/// A server starts closed and not replicating; the controller gives it its role.
const OPTIONS: &str = "\
bind-address = 127.0.0.1
skip-name-resolve
loose-mysqlx = OFF
character-set-server = utf8mb4
collation-server = utf8mb4_0900_ai_ci
super-read-only = ON
skip-replica-start
gtid-mode = ON
enforce-gtid-consistency = ON
log-bin = binlog
relay-log = relay
binlog-row-metadata = FULL
log-bin-trust-function-creators = ON
plugin-load-add = semisync_source.so
plugin-load-add = semisync_replica.so
plugin-load-add = mysql_clone.so
local-infile = ON
loose-innodb-native-foreign-keys = ON
max-connections = 1000
loose-innodb-redo-log-capacity = 32M
performance-schema-digests-size = 1000
performance-schema-events-statements-history-long-size = 100
performance-schema-error-size = 0
";

/// Runs its arguments again whenever they exit with 16, by which mysqld asks for a restart after a
/// clone. `$0` is the file for the pid.
const SUPERVISOR: &str = r#"export MYSQLD_PARENT_PID=$$
while :; do "$@" & echo $! > "$0"; wait $!; [ $? = 16 ] || exit; done"#;

#[derive(Debug, Clone)]
pub struct Server {
    pub folder: PathBuf,
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for item in fs::read_dir(from)? {
        let item = item?;
        let target = to.join(item.file_name());
        if item.file_type()?.is_dir() {
            copy_folder(&item.path(), &target)
        } else {
            fs::copy(item.path(), target).map(drop)
        }?;
    }
    Ok(())
}

impl Server {
    /// Every server of the demo in `dir`.
    pub fn all(dir: &Path) -> Vec<Self> {
        let folders = fs::read_dir(dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|item| Self { folder: item.path() });
        folders.filter(|server| server.options().exists()).collect()
    }

    pub fn options(&self) -> PathBuf {
        self.folder.join("my.cnf")
    }

    pub fn port(&self) -> Option<u16> {
        let options = fs::read_to_string(self.options()).ok()?;
        options.lines().find_map(|line| line.strip_prefix("port = ")?.parse().ok())
    }

    fn socket(&self) -> PathBuf {
        self.folder.join("mysql.sock")
    }

    fn argument(&self) -> String {
        format!("--defaults-file={}", self.options().display())
    }

    pub fn create(&self, template: &Path, server_id: u32, port: u16) -> Result<()> {
        ensure!(
            self.socket().as_os_str().len() < 100,
            "{} is too long for a Unix socket; choose a shorter --dir",
            self.socket().display()
        );
        copy_folder(template, &self.folder.join("data"))
            .with_context(|| format!("cannot fill {}", self.folder.display()))?;
        let paths = [
            ("datadir", "data"),
            ("socket", "mysql.sock"),
            ("pid-file", "mysqld.pid"),
            ("log-error", "error.log"),
            ("tmpdir", ""),
        ];
        let paths = paths
            .map(|(key, name)| format!("{key} = \"{}\"\n", self.folder.join(name).display()))
            .concat();
        Ok(fs::write(
            self.options(),
            format!("[mysqld]\nserver-id = {server_id}\nport = {port}\n{paths}{OPTIONS}"),
        )?)
    }

    /// `launched.pid` is there at once; mysqld writes its own only when it is nearly up.
    fn pid(&self) -> Option<Pid> {
        ["launched.pid", "mysqld.pid"].into_iter().find_map(|file| {
            let pid: i32 = fs::read_to_string(self.folder.join(file)).ok()?.trim().parse().ok()?;
            let command_line = match Path::new("/proc/self").exists() {
                true => fs::read(format!("/proc/{pid}/cmdline")).ok()?,
                false => {
                    Command::new("ps")
                        .args(["-ww", "-o", "command=", "-p", &pid.to_string()])
                        .output()
                        .ok()?
                        .stdout
                }
            };
            String::from_utf8_lossy(&command_line)
                .contains(&self.argument())
                .then(|| Pid::from_raw(pid))?
        })
    }

    /// Returns when it takes connections. One that runs already is left as it is.
    pub async fn start(&self, mysqld: &Mysqld) -> Result<Admin> {
        let mut exit = None;
        if self.pid().is_none() {
            drop(fs::remove_file(self.folder.join("mysql.sock.lock")));
            let mut command = Command::new("/bin/sh");
            command
                .args(["-c", SUPERVISOR])
                .arg(self.folder.join("launched.pid"))
                .arg(&mysqld.path);
            // In a process group of its own, a Ctrl-C does not reach it before the gate has stopped.
            command
                .arg(self.argument())
                .args(as_root())
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(Stdio::null());
            let mut child = command
                .stderr(
                    fs::File::options()
                        .create(true)
                        .append(true)
                        .open(self.folder.join("error.log"))?,
                )
                .spawn()?;
            let waiter = std::thread::spawn(move || child.wait());
            // Without a pause for other tasks, so that a stop which comes next finds the process.
            while self.pid().is_none() && !waiter.is_finished() {
                std::thread::sleep(POLL / 50);
            }
            exit = Some(waiter);
        }
        let began = Instant::now();
        loop {
            let root = OptsBuilder::default().socket(self.socket().to_str()).user(Some("root"));
            match Admin::open(root, STOP_LIMIT).await {
                Ok(admin) => return Ok(admin),
                Err(_)
                    if began.elapsed() < START_LIMIT
                        && exit.as_ref().is_none_or(|exit| !exit.is_finished()) =>
                {
                    tokio::time::sleep(POLL).await
                }
                Err(_) => {
                    let log = fs::read_to_string(self.folder.join("error.log")).unwrap_or_default();
                    let mut errors: Vec<&str> =
                        log.lines().rev().filter(|line| line.contains("[ERROR]")).take(4).collect();
                    errors.reverse();
                    bail!(
                        "the mysqld in {} did not start:\n{}",
                        self.folder.display(),
                        errors.join("\n")
                    );
                }
            }
        }
    }

    /// Starts a new server and gives it the gate's account, outside the binary log.
    pub async fn start_first(&self, mysqld: &Mysqld, user: &str, password: &str) -> Result<()> {
        let (mut root, account) =
            (self.start(mysqld).await?, format!("{}@'127.0.0.1'", quote::text(user)));
        root.run(format!(
            "SET sql_log_bin = OFF; SET GLOBAL super_read_only = OFF; CREATE USER {account} IDENTIFIED BY {}; \
             GRANT ALL ON *.* TO {account} WITH GRANT OPTION; SET PERSIST super_read_only = ON",
            quote::text(password)
        ))
        .await
    }

    /// Returns when the process is gone. If a clean shutdown takes too long, it is killed.
    pub async fn stop(&self, signal: Signal) -> Result<()> {
        let (Some(pid), began) = (self.pid(), Instant::now()) else { return Ok(()) };
        kill_process(pid, signal)?;
        // A frozen server must thaw to obey.
        kill_process(pid, Signal::CONT).ok();
        while self.pid() == Some(pid) {
            if began.elapsed() > STOP_LIMIT {
                kill_process(pid, Signal::KILL).ok();
            }
            tokio::time::sleep(POLL).await;
        }
        // Its command line is gone a moment before its files and ports are free.
        let exiting = || {
            let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero()));
            status.is_ok_and(|status| {
                !(status.contains("State:\tZ") && status.contains("Threads:\t1\n"))
            })
        };
        while exiting() && began.elapsed() < STOP_LIMIT * 2 {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }
}
