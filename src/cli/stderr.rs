//! The process's stderr. A gate writes it through a bounded queue, so that a reader which has
//! stopped costs log lines, and never holds up a client or the exit.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder};

const QUEUED_LINES: usize = 4096;
/// How long [`Stderr::drain`] waits for the reader.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Stderr {
    /// Waits for the reader and loses nothing, as a command should.
    Direct,
    Queued(Queue),
}

#[derive(Clone)]
pub struct Queue {
    lines: NonBlocking,
    tally: Arc<Tally>,
}

#[derive(Default)]
struct Tally {
    /// The lines given to the queue, including those that it dropped.
    offered: AtomicUsize,
    /// The lines that the queue's thread is done with.
    written: AtomicUsize,
}

/// The far end of the queue, which gets one `write_all` for each line.
struct Sink(Arc<Tally>);

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let outcome = io::stderr().write_all(line);
        self.0.written.fetch_add(1, Ordering::SeqCst);
        outcome.map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Queue {
    fn dropped(&self) -> usize {
        self.lines.error_counter().dropped_lines()
    }

    fn push(&mut self, line: &[u8]) -> io::Result<usize> {
        self.tally.offered.fetch_add(1, Ordering::SeqCst);
        let outcome = self.lines.write(line);
        let dropped = self.dropped();
        if dropped > 0 {
            metrics::counter!("shardgate_log_lines_dropped_total").absolute(dropped as u64);
        }
        outcome
    }
}

impl Stderr {
    pub fn queued() -> Self {
        let tally = Arc::new(Tally::default());
        let (lines, guard) = NonBlockingBuilder::default()
            .lossy(true)
            .buffered_lines_limit(QUEUED_LINES)
            .thread_name("log")
            .finish(Sink(tally.clone()));
        // With a full queue, dropping the guard prints to stdout, which may be the same full pipe.
        // `drain` does the guard's job instead.
        std::mem::forget(guard);
        Self::Queued(Queue { lines, tally })
    }

    /// Writes one line for people. A reader that has gone away is no failure.
    pub fn say(&self, line: &str) {
        self.clone().write_all(format!("{line}\n").as_bytes()).ok();
    }

    /// Waits briefly until the lines that are queued now have been written.
    pub fn drain(&self) {
        let Self::Queued(queue) = self else { return };
        let deadline = Instant::now() + DRAIN_LIMIT;
        let dropped = queue.dropped();
        let accepted = queue.tally.offered.load(Ordering::SeqCst).saturating_sub(dropped);
        while queue.tally.written.load(Ordering::SeqCst) < accepted && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match self {
            // One `write_all` holds stderr's lock throughout, so that threads' lines do not mix.
            Self::Direct => io::stderr().write_all(line).map(|()| line.len()),
            Self::Queued(queue) => queue.push(line),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
