//! Lets this crate's tests kill, freeze or panic a gate at a chosen step. It is in no other build.

/// A step of the controller's.
pub fn point() {
    strike("SHARDGATE_FAULT");
}

/// A step of an atomic commit.
pub fn commit_point() {
    strike("SHARDGATE_COMMIT_FAULT");
}

/// The variable names a file. While that holds `kill N`, `stop N` or `panic N`, N more steps go by.
#[cfg(feature = "internals")]
fn strike(variable: &str) {
    use rustix::process::{Signal, getpid, kill_process};

    let Some(path) = std::env::var_os(variable) else { return };
    let order = std::fs::read_to_string(&path).unwrap_or_default();
    let Some((fault, left)) = order.split_once(' ') else { return };
    match left.parse::<u32>() {
        Ok(left @ 1..) => drop(std::fs::write(path, format!("{fault} {}", left - 1))),
        _ => {
            drop(std::fs::remove_file(path));
            assert_ne!(fault, "panic", "a test has asked for this");
            kill_process(getpid(), if fault == "kill" { Signal::KILL } else { Signal::STOP }).ok();
            // Another thread may be the one to take the signal, and this one must not run on until it has.
            let is_pending = |status: String| !status.contains("ShdPnd:\t0000000000000000");
            while std::fs::read_to_string("/proc/self/status").is_ok_and(is_pending) {
                std::thread::yield_now();
            }
        }
    }
}

#[cfg(not(feature = "internals"))]
fn strike(_: &str) {}
