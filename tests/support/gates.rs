//! Gates of their own, on etcd, in front of a demo's servers.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};

use serde_json::Value;

use super::client::{APP, Client};
use super::demo::{BINARY, Demo, PATIENT, free_port, once_caught_up, printed, wait_for};
use super::etcd::Etcd;
use super::process::setting;

/// A `shardgate serve` in front of a demo's servers.
pub struct Gate {
    pub port: u16,
    pub config: PathBuf,
    pub process: Child,
}

impl Gate {
    pub fn spawn(config: &Path) -> Child {
        Self::spawn_by(Path::new(BINARY), config)
    }

    pub fn spawn_by(binary: &Path, config: &Path) -> Child {
        let mut serve = Command::new(binary);
        serve
            .env("SHARDGATE_FAULT", config.with_extension("fault"))
            .env("SHARDGATE_COMMIT_FAULT", config.with_extension("commit-fault"))
            .env("SHARDGATE_LOG", "shardgate=warn");
        serve.arg("--config").arg(config).arg("serve").spawn().unwrap()
    }

    pub fn configure(demo: &Demo, store: &str) -> (u16, PathBuf) {
        let (port, text) =
            (free_port(), std::fs::read_to_string(demo.config()).unwrap().replace(PATIENT, ""));
        let moved =
            |text: String, from, to| text.replace(&format!(":{from}\""), &format!(":{to}\""));
        let text = moved(moved(text, demo.port, port), demo.admin_port, free_port());
        let text = moved(text, demo.grpc_port, free_port());
        (
            port,
            demo.file(
                &format!("{port}.toml"),
                &format!("{text}\n{PATIENT}\n[topology.etcd]\n{store}"),
            )
            .into(),
        )
    }

    /// Puts an export of the topology into a store.
    pub fn restore(demo: &Demo, store: &str, file: &str) {
        let mut restore = Command::new(BINARY);
        restore.arg("--config").arg(Self::configure(demo, store).1);
        assert!(restore.args(["topology", "restore", file]).status().unwrap().success());
    }

    pub fn start(demo: &Demo, store: &str) -> Self {
        let (port, config) = Self::configure(demo, store);
        let mut gate = Self { port, process: Self::spawn(&config), config };
        gate.wait_until_up();
        gate
    }

    pub fn wait_until_up(&mut self) {
        wait_for("the gate", || {
            assert_eq!(self.process.try_wait().unwrap(), None, "the gate did not start");
            self.command(&["status"]).status.success().then_some(())
        });
    }

    pub fn restart(&mut self) {
        self.process.kill().ok();
        self.process.wait().unwrap();
        self.process = Self::spawn(&self.config);
        self.wait_until_up();
    }

    pub fn command(&self, arguments: &[&str]) -> Output {
        Command::new(BINARY).arg("--config").arg(&self.config).args(arguments).output().unwrap()
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        printed(arguments, self.command(arguments))
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run(&["status", "--json"])).unwrap()
    }

    pub fn app(&self) -> Client {
        Client::connect(self.port, APP).unwrap()
    }

    pub fn primary(&self) -> String {
        self.status()["shards"][0]["primary"].as_str().unwrap().into()
    }

    /// Returns whether this gate is the controller, once there are so many gates and all is healthy.
    pub fn settle(&self, gates: usize) -> bool {
        wait_for("a healthy cluster", || self.poll_settled(gates))
    }

    pub fn poll_settled(&self, gates: usize) -> Option<bool> {
        let status = self.status();
        let (listed, tablets) = (status["gates"].as_array()?, status["tablets"].as_array()?);
        let controller = listed.iter().find(|gate| gate["controller"] == true)?;
        let healthy = tablets.iter().all(|tablet| {
            tablet["healthy"] == true
                && tablet["lag_seconds"].is_number()
                && tablet["reason"].is_null()
        });
        (listed.len() == gates && healthy && status["shards"][0]["buffer"]["state"] == "open")
            .then(|| controller["answering"] == true)
    }

    /// Has the gate kill or freeze itself, as the controller, after so many more steps.
    pub fn arm(&self, fault: &str, steps: usize) {
        std::fs::write(self.config.with_extension("fault"), format!("{fault} {steps}")).unwrap();
    }

    /// Has the gate freeze itself after so many more steps of atomic commits, runs `commit`, and
    /// returns once it is frozen.
    pub fn freeze_in_commit(&self, steps: usize, commit: impl FnOnce()) {
        std::fs::write(self.config.with_extension("commit-fault"), format!("stop {steps}"))
            .unwrap();
        commit();
        let status = format!("/proc/{}/status", self.process.id());
        wait_for("the gate to freeze", || {
            std::fs::read_to_string(&status).unwrap().contains("T (stopped)").then_some(())
        });
    }

    /// Whether the fault had not struck.
    pub fn disarm(&self) -> bool {
        std::fs::remove_file(self.config.with_extension("fault")).is_ok()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

pub fn store(etcd: &Etcd) -> String {
    format!("endpoints = ['127.0.0.1:{}']\nlease = '2s'", etcd.port)
}

/// The controller, and the other one.
pub fn by_role(gates: &mut [Gate; 2]) -> [&mut Gate; 2] {
    gates[1].settle(2);
    if !gates[0].settle(2) {
        gates.reverse();
    }
    gates.each_mut()
}

/// Moves the demo's records to etcd as they are, and ends its own gate.
pub fn move_to_etcd(demo: &mut Demo) -> Etcd {
    let (etcd, file) = (Etcd::new(&[]), demo.file("topology.json", &demo.sh("topology export")));
    demo.kill_gate();
    Gate::restore(demo, &store(&etcd), &file);
    etcd
}

/// One round of [`at_each_step`].
pub struct Round<'a> {
    controller: &'a mut Gate,
    pub other: &'a Gate,
    pub steps: usize,
    has_survived: bool,
}

impl Round<'_> {
    /// Kills the controller at this round's step of `work`, if that has so many.
    pub fn killing<T>(&mut self, work: impl FnOnce(&Gate) -> T) -> T {
        self.controller.arm("kill", self.steps);
        let outcome = work(self.other);
        self.has_survived = self.controller.disarm();
        outcome
    }

    /// The same for the switch of reshard `w`.
    pub fn switch(&mut self) {
        let output = self.killing(|gate| {
            once_caught_up(|| gate.command(&["reshard", "switch-traffic", "commerce", "w"]))
        });
        assert_eq!(self.has_survived, output.status.success(), "{output:?}");
    }

    /// Undoes it for the next round.
    pub fn reverse(&self) {
        let reverse = ["reshard", "reverse-traffic", "commerce", "w"];
        if !self.has_survived {
            printed(&reverse, once_caught_up(|| self.other.command(&reverse)));
        }
    }
}

/// `STEP_STRIDE=3` has [`at_each_step`] try every third step.
pub fn stride() -> usize {
    setting("STEP_STRIDE", 1)
}

/// For rounds that tell whether their switch was finished.
#[track_caller]
pub fn assert_finished_and_undone(outcomes: &BTreeSet<bool>) {
    assert!(outcomes.contains(&false), "no switch was undone");
    // A stride may pass over the few steps that follow the commit.
    assert!(outcomes.contains(&true) || stride() > 1, "no switch was finished");
}

/// Runs rounds until the controller survives one. Returns the outcomes of the others.
pub fn at_each_step(
    gates: &mut [Gate; 2],
    mut run: impl FnMut(&mut Round<'_>) -> bool,
) -> BTreeSet<bool> {
    let mut outcomes = BTreeSet::new();
    for steps in (0..).step_by(stride()) {
        let [controller, other] = by_role(gates);
        let mut round = Round { controller, other, steps, has_survived: false };
        let outcome = run(&mut round);
        if round.has_survived {
            break;
        }
        outcomes.insert(outcome);
        round.controller.restart();
    }
    outcomes
}
