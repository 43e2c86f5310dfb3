//! A real etcd on free ports, in a folder that is removed with it.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::demo::{free_port, wait_for};
use super::process::block_on;

pub struct Etcd {
    pub port: u16,
    program: PathBuf,
    arguments: Vec<String>,
    process: Option<Child>,
    _folder: tempfile::TempDir,
}

impl Etcd {
    /// With a certificate among `options` it speaks TLS to clients.
    pub fn new(options: &[String]) -> Self {
        let program = block_on(shardgate::internals::find_etcd()).unwrap();
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let has_tls = options.iter().any(|option| option.starts_with("--cert-file"));
        let clients = format!("{}://127.0.0.1:{port}", if has_tls { "https" } else { "http" });
        let peers = format!("http://127.0.0.1:{}", free_port());
        let mut arguments = vec![
            format!("--data-dir={}", folder.path().display()),
            format!("--listen-client-urls={clients}"),
            format!("--advertise-client-urls={clients}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=default={peers}"),
            "--heartbeat-interval=30".into(),
            "--election-timeout=300".into(),
        ];
        arguments.extend_from_slice(options);
        let mut etcd = Self { port, program, arguments, process: None, _folder: folder };
        etcd.start();
        etcd
    }

    pub fn start(&mut self) {
        let mut command = Command::new(&self.program);
        // Older versions refuse to run on Arm without it.
        command.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
        let process = self
            .process
            .insert(command.args(&self.arguments).stderr(Stdio::null()).spawn().unwrap());
        wait_for("etcd", || {
            assert_eq!(process.try_wait().unwrap(), None, "etcd did not start");
            TcpStream::connect(("127.0.0.1", self.port)).ok()
        });
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().ok();
            process.wait().ok();
        }
    }

    #[track_caller]
    pub fn etcdctl(&self, arguments: &[&str]) -> String {
        let mut command = Command::new(self.program.with_file_name("etcdctl"));
        let output = command
            .arg(format!("--endpoints=127.0.0.1:{}", self.port))
            .args(arguments)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill();
    }
}
