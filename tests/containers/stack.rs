//! The repository's compose file, run on stand-in images under a name and ports of its own.
//! It touches nothing in Docker that it did not make.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::demo::free_port;
use crate::support::process::succeed;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct Stack {
    /// Where `gate` and `gate2` take clients.
    pub ports: [u16; 2],
    admin_ports: [u16; 2],
    name: String,
    has_compose_plugin: bool,
    clean_up: Child,
}

#[track_caller]
pub fn docker(arguments: &[&str]) -> String {
    succeed(Command::new("docker").args(arguments)).trim().into()
}

fn script(name: &str) -> Command {
    Command::new(format!("{ROOT}/tests/containers/{name}"))
}

impl Stack {
    /// Makes the stand-in images, and starts nothing.
    pub fn new() -> Self {
        docker(&["version"]);
        let name = format!("shardgate-test-{:08x}", rand::random::<u32>());
        let plugin = Command::new("docker").args(["compose", "version"]).output().unwrap();
        // In a process group of its own, it outlives a Ctrl-C.
        let mut clean_up = script("clean-up.sh");
        clean_up.arg(&name).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null());
        let stack = Self {
            ports: [free_port(), free_port()],
            admin_ports: [free_port(), free_port()],
            name,
            has_compose_plugin: plugin.status.success(),
            clean_up: clean_up.spawn().unwrap(),
        };
        let cache = concat!(env!("CARGO_TARGET_TMPDIR"), "/stand-ins");
        succeed(script("stand-ins.sh").args([&stack.name, cache]));
        stack
    }

    fn compose_command(&self) -> Command {
        let mut command =
            Command::new(if self.has_compose_plugin { "docker" } else { "docker-compose" });
        command.args(self.has_compose_plugin.then_some("compose")).current_dir(ROOT);
        command.args(["--file", "docker-compose.yml", "--project-name", &self.name]);
        for (variable, image) in [
            ("RUST_IMAGE", "rust"),
            ("RUNTIME_IMAGE", "debian"),
            ("MYSQL_IMAGE", "mysql"),
            ("ETCD_IMAGE", "etcd"),
            ("GATE_IMAGE", "gate"),
        ] {
            command.env(variable, format!("{}-{image}", self.name));
        }
        for (index, gate) in ["GATE", "GATE2"].into_iter().enumerate() {
            command.env(format!("{gate}_PORT"), self.ports[index].to_string());
            command.env(format!("{gate}_ADMIN_PORT"), self.admin_ports[index].to_string());
        }
        command
    }

    #[track_caller]
    pub fn compose(&self, arguments: &[&str]) -> String {
        succeed(self.compose_command().args(arguments)).trim().into()
    }

    /// The id of a service's container, running or not.
    pub fn container(&self, service: &str) -> String {
        let project = format!("--filter=label=com.docker.compose.project={}", self.name);
        let service = format!("--filter=label=com.docker.compose.service={service}");
        docker(&["ps", "--all", "--quiet", &project, &service])
    }

    pub fn network(&self) -> String {
        format!("{}_default", self.name)
    }

    #[track_caller]
    pub fn exec(&self, service: &str, command: &[&str]) -> String {
        docker(&[&["exec", &self.container(service)], command].concat())
    }

    /// Asks a tablet itself, from inside its container.
    #[track_caller]
    pub fn sql(&self, tablet: &str, sql: &str) -> String {
        self.exec(tablet, &["mysql", "-uroot", "-proot", "--skip-column-names", "--execute", sql])
    }

    #[track_caller]
    pub fn status(&self, gate: &str) -> Value {
        serde_json::from_str(&self.exec(gate, &["shardgate", "status", "--json"])).unwrap()
    }

    /// A server that initialises beside five others can take longer than `wait_for` allows.
    #[track_caller]
    pub fn wait_for_health_check(&self, service: &str) {
        let inspect = ["inspect", "--format={{.State.Health.Status}}", &self.container(service)];
        let deadline = Instant::now() + Duration::from_secs(300);
        while docker(&inspect) != "healthy" {
            assert!(Instant::now() < deadline, "{service} fails its health check");
            std::thread::sleep(Duration::from_millis(500));
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        let failed = std::thread::panicking();
        if failed {
            let status = ["exec", "-T", "gate", "shardgate", "status"];
            let logs = ["logs", "--no-color", "--tail=60"];
            for arguments in [&logs[..], &status] {
                let mut command = self.compose_command();
                command.arg("--profile=second-gate").args(arguments).stdin(Stdio::null());
                command.status().ok();
            }
        }
        // Waiting closes its input.
        let clean = self.clean_up.wait().is_ok_and(|status| status.success());
        assert!(clean || failed, "Docker still holds parts of {}", self.name);
    }
}
