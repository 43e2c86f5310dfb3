//! What all of a gate's clients together may keep in it: memory for gathers and sorts, and space
//! for the rows of cursors.
//!
//! A fifth of the memory is shared. The rest is for one large statement at a time, for which the
//! others queue in order. A statement with that turn never waits for memory, so all get through.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::wire::error::{Code, ServerError};

/// Every statement has this much without asking; the pools bound how many run at once.
const FREE_BYTES: u64 = 512 << 10;
/// Shared memory is taken in steps of this size.
const STEP_BYTES: u64 = 256 << 10;
/// Each takes a file descriptor and its buffers.
const MAX_CURSOR_FILES: u64 = 1024;

/// The most that one statement may bring together, and that all may keep in memory.
#[derive(Debug, Clone, Copy)]
pub struct GatherLimits {
    pub rows: u64,
    pub bytes: u64,
    pub memory_bytes: u64,
}

impl GatherLimits {
    pub fn check(self, rows: u64, bytes: u64) -> Result<(), ServerError> {
        let (limit, unit) = match (rows > self.rows, bytes > self.bytes) {
            (true, _) => (self.rows, "rows"),
            (_, true) => (self.bytes, "bytes"),
            _ => return Ok(()),
        };
        Err(Code::LIMIT_REACHED.with(format!(
            "the statement needs over {limit} {unit} from the shards in one place; narrow it (VEXPLAIN shows what it fetches) \
             or raise limits.gather_{unit}"
        )))
    }

    fn large_bytes(self) -> u64 {
        self.bytes.min(self.memory_bytes - self.memory_bytes / 5)
    }

    fn shared_bytes(self) -> u64 {
        self.memory_bytes - self.large_bytes()
    }
}

#[derive(Debug, Default)]
pub struct Budget {
    shared_memory: Arc<AtomicU64>,
    large_turn: Arc<Mutex<()>>,
    cursor_bytes: Arc<AtomicU64>,
    cursor_files: Arc<AtomicU64>,
}

/// A part of a total, which goes back when this is dropped.
#[derive(Debug)]
struct Share {
    total: Arc<AtomicU64>,
    bytes: u64,
}

impl Share {
    fn of(total: &Arc<AtomicU64>) -> Self {
        Self { total: total.clone(), bytes: 0 }
    }

    fn try_add(&mut self, bytes: u64, limit: u64) -> bool {
        let add = |total: u64| total.checked_add(bytes).filter(|total| *total <= limit);
        let fits = self.total.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        self.bytes += if fits { bytes } else { 0 };
        fits
    }

    fn give_back(&mut self) {
        self.total.fetch_sub(std::mem::take(&mut self.bytes), Ordering::Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.give_back();
    }
}

/// The memory of one statement.
#[derive(Debug)]
pub struct Reservation {
    limits: GatherLimits,
    shared: Share,
    large_turn: Arc<Mutex<()>>,
    turn: Option<OwnedMutexGuard<()>>,
}

/// The space of one cursor.
#[derive(Debug)]
pub struct CursorSpace {
    rows: Share,
    limit: u64,
    memory: Share,
    memory_limit: u64,
    files: Share,
}

impl Budget {
    pub fn reservation(&self, limits: GatherLimits) -> Reservation {
        let shared = Share::of(&self.shared_memory);
        Reservation { limits, shared, large_turn: self.large_turn.clone(), turn: None }
    }

    pub fn cursor_space(&self, limit: u64, limits: GatherLimits) -> CursorSpace {
        CursorSpace {
            rows: Share::of(&self.cursor_bytes),
            limit,
            memory: Share::of(&self.shared_memory),
            // Cursors can stay open for long, so they leave room for statements.
            memory_limit: limits.shared_bytes() / 2,
            files: Share::of(&self.cursor_files),
        }
    }
}

impl Reservation {
    /// Whether the statement may hold so many bytes now. If not, it must [`Self::wait_for_turn`].
    pub fn try_grow_to(&mut self, bytes: u64) -> Result<bool, ServerError> {
        let missing = bytes.saturating_sub(FREE_BYTES + self.shared.bytes);
        if missing > 0 && bytes > self.limits.large_bytes() {
            return Err(Code::LIMIT_REACHED.with(format!(
                "the statement needs over {} bytes of the gate's memory; narrow it, or raise limits.gather_memory",
                self.limits.large_bytes()
            )));
        }
        Ok(missing == 0
            || self.turn.is_some()
            || self
                .shared
                .try_add(missing.next_multiple_of(STEP_BYTES), self.limits.shared_bytes()))
    }

    pub async fn wait_for_turn(&mut self) {
        metrics::counter!("shardgate_memory_waits_total").increment(1);
        self.turn = Some(self.large_turn.clone().lock_owned().await);
        self.shared.give_back();
    }
}

impl CursorSpace {
    pub fn grow(&mut self, bytes: usize) -> Result<(), ServerError> {
        if self.rows.try_add(bytes as u64, self.limit) {
            return Ok(());
        }
        Err(Code::LIMIT_REACHED.with(format!(
            "the gate's open cursors need over {} bytes; close some, read without a cursor, or raise limits.cursor_bytes",
            self.limit
        )))
    }

    pub fn take_file(&mut self) -> Result<(), ServerError> {
        if self.files.try_add(1, MAX_CURSOR_FILES) {
            return Ok(());
        }
        Err(Code::LIMIT_REACHED.with(format!(
            "the gate keeps the rows of {MAX_CURSOR_FILES} open cursors in files already; close some, or read without a cursor"
        )))
    }

    /// Whether the rows may stay in memory.
    pub fn keep_in_memory(&mut self) -> bool {
        self.memory.try_add(self.rows.bytes, self.memory_limit)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_closed_cursor_makes_room_for_another_file() {
        let limits = GatherLimits { rows: 0, bytes: 0, memory_bytes: 0 };
        let budget = Budget::default();
        let open = || {
            let mut space = budget.cursor_space(MIB, limits);
            space.take_file().ok().map(|()| space)
        };
        let mut cursors: Vec<_> = std::iter::from_fn(open).take(2000).collect();
        assert_eq!(cursors.len(), 1024);
        cursors.pop();
        assert!(open().is_some());
    }

    #[test]
    fn large_statements_take_turns_and_small_ones_pass() {
        let limits = GatherLimits { rows: 0, bytes: 80 * MIB, memory_bytes: 100 * MIB };
        let budget = Budget::default();
        let [mut first, mut second, mut small] = [(); 3].map(|()| budget.reservation(limits));
        assert_eq!(first.try_grow_to(20 * MIB), Ok(true));
        assert_eq!(second.try_grow_to(20 * MIB), Ok(false));
        assert_eq!(small.try_grow_to(FREE_BYTES), Ok(true));
        assert!(first.wait_for_turn().now_or_never().is_some());
        assert_eq!(first.try_grow_to(80 * MIB), Ok(true));
        assert!(first.try_grow_to(81 * MIB).is_err());
        assert_eq!(second.try_grow_to(20 * MIB), Ok(true), "the first has left the shared part");
        assert!(second.wait_for_turn().now_or_never().is_none());
        drop(first);
        assert!(second.wait_for_turn().now_or_never().is_some());
        assert_eq!(budget.shared_memory.load(Ordering::Relaxed), 0);
    }
}
