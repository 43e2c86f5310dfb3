//! Progress bars on stderr.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

const BAR_WIDTH: u64 = 20;
/// How often progress is printed where it cannot be redrawn.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

pub fn bar(rows: u64, estimated_rows: u64, is_done: bool) -> String {
    // The estimate may be too low, so only the end fills the bar.
    let percent =
        if is_done { 100 } else { (rows * 100).checked_div(estimated_rows).unwrap_or(0).min(99) };
    let (filled, width) = ((percent * BAR_WIDTH / 100) as usize, BAR_WIDTH as usize);
    format!("[{:.<width$}] {percent:3}%", "#".repeat(filled))
}

/// Lines that are redrawn in place at a terminal, and wiped at the end.
pub struct Board {
    drawn: usize,
    logged: Instant,
}

impl Board {
    pub fn new() -> Self {
        Self { drawn: 0, logged: Instant::now() }
    }

    pub fn draw(&mut self, lines: &[String]) {
        let mut errors = std::io::stderr();
        if errors.is_terminal() {
            // Lines do not wrap meanwhile, so that going up by their number finds the first.
            let text = String::from_iter(
                lines.iter().map(|line| line.replace(char::is_control, " ") + "\n"),
            );
            drop(write!(errors, "{}\x1b[J\x1b[?7l{text}\x1b[?7h", "\x1b[A".repeat(self.drawn)));
            self.drawn = lines.len();
        } else if self.logged.elapsed() >= LOG_INTERVAL && !lines.is_empty() {
            drop(writeln!(errors, "{}", lines.join("\n")));
            self.logged = Instant::now();
        }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.draw(&[]);
    }
}
