//! A small disk for a tablet, which can be filled. It is a tmpfs, so it takes the right to mount:
//! run as root, or under `unshare --map-root-user --mount`.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Command;

use super::demo::Demo;

const SIZE: &str = "size=4g";

/// It must be dropped before its demo.
pub struct Disk(PathBuf);

#[track_caller]
fn run(program: &str, arguments: &[&str]) {
    let status = Command::new(program).args(arguments).status().unwrap();
    assert!(status.success(), "{program} {arguments:?} failed; run this through `make`");
}

impl Disk {
    /// Moves a tablet's data onto a new disk, and starts it again. No gate may be running.
    pub fn give(demo: &Demo, alias: &str) -> Self {
        demo.tablet("kill", alias);
        let [data, old] =
            ["data", "old"].map(|name| demo.dir.join(alias).join(name).display().to_string());
        fs::rename(&data, &old).unwrap();
        fs::create_dir(&data).unwrap();
        run("mount", &["-t", "tmpfs", "-o", SIZE, "tablet", &data]);
        run("cp", &["-a", &format!("{old}/."), &data]);
        fs::remove_dir_all(old).unwrap();
        demo.tablet("start", alias);
        Self(data.into())
    }

    fn resize(&self, size: &str) {
        run("mount", &["-o", &format!("remount,{size}"), self.0.to_str().unwrap()]);
    }

    pub fn fill(&self) {
        let df = Command::new("df")
            .args(["--output=used", "--block-size=1M"])
            .arg(&self.0)
            .output()
            .unwrap();
        let used: u64 =
            String::from_utf8(df.stdout).unwrap().lines().last().unwrap().trim().parse().unwrap();
        self.resize(&format!("size={}m", used + 40));
        let mut ballast = File::create(self.0.join("ballast")).unwrap();
        let error =
            std::iter::repeat_with(|| ballast.write_all(&[0; 1 << 16])).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
    }

    pub fn free(&self) {
        self.resize(SIZE);
        fs::remove_file(self.0.join("ballast")).ok();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).status().ok();
    }
}
