//! The files that ship beside the program, and the demo's ports.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::demo::{Demo, free_port};

const COMPOSE: &str = include_str!("../../docker-compose.yml");
const UNIT: &str = include_str!("../../contrib/shardgate.service");
const CONFIGURATION: &str = include_str!("../../docs/configuration.md");

fn number_after(text: &str, words: &str) -> u32 {
    let rest = text.split_once(words).unwrap().1;
    rest.split(|letter: char| !letter.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[test]
fn compose_and_systemd_wait_for_a_whole_drain() {
    let drain = number_after(CONFIGURATION, "`limits.drain_timeout` | `");
    assert!(
        number_after(
            COMPOSE.split_once("x-gate:").unwrap().1.split_once("services:").unwrap().0,
            "stop_grace_period: "
        ) > drain
    );
    assert!(number_after(UNIT, "TimeoutStopSec=") > drain);
}

#[test]
fn the_unit_lets_its_user_read_an_adopted_config_and_write_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("shardgate.toml");
    std::fs::write(&config, "").unwrap();
    std::fs::set_permissions(&config, PermissionsExt::from_mode(0o600)).unwrap();
    for line in UNIT.lines().filter_map(|line| line.strip_prefix("ExecStartPre=+")) {
        let owner = if line.contains("chgrp") { " $(id -g) " } else { " $(id -u) " };
        let line = line
            .replace(" shardgate ", owner)
            .replace("/etc/shardgate", folder.path().to_str().unwrap());
        assert!(Command::new("sh").args(["-c", &line]).status().unwrap().success(), "{line}");
    }
    assert_eq!(config.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert!(
        folder.path().join("topology").is_dir()
            && UNIT.contains("ReadWritePaths=-/etc/shardgate/topology")
    );
}

#[test]
fn the_demos_servers_keep_to_their_range_of_ports() {
    // Tests running side by side take turns at the ports, so two in a row may take a few tries.
    let mut ports = std::iter::repeat_with(|| (free_port(), free_port()));
    let (first, last) = ports.find(|(first, last)| first + 1 == *last).unwrap();
    let demo = Demo::start(&[
        "--shards=1",
        "--replicas=0",
        "--empty",
        &format!("--server-ports={first}-{last}"),
    ]);
    demo.add_shards("-80");
    let status = demo.status();
    let mut addresses =
        [0, 1].map(|index| status["tablets"][index]["address"].as_str().unwrap().to_owned());
    addresses.sort();
    assert_eq!(addresses, [first, last].map(|port| format!("127.0.0.1:{port}")));
    demo.refuses(
        &format!("demo add-shards 80- --dir {}", demo.dir.display()),
        "wider --server-ports",
    );
}
