//! How long a server has taken over the last request on a connection, and how many rows it has sent.

use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy)]
pub struct Exchange {
    asked: Instant,
    /// Since when its reply is known to lie unread, while the gate waits for another shard.
    unread_since: Option<Instant>,
    /// `None` until the reply has ended.
    took: Option<Duration>,
    pub rows: u64,
}

impl Exchange {
    pub fn new(asked: Instant) -> Self {
        Self { asked, unread_since: None, took: None, rows: 0 }
    }

    pub fn lies_unread(&mut self, now: Instant) {
        self.unread_since.get_or_insert(now);
    }

    /// The time for which the reply lay unread is not the server's.
    #[inline]
    pub fn reads(&mut self, now: impl FnOnce() -> Instant) {
        if let Some(since) = self.unread_since.take() {
            self.asked += now() - since;
        }
    }

    pub fn end(&mut self, now: Instant) {
        self.took = Some(self.unread_since.unwrap_or(now) - self.asked);
    }

    pub fn took(&self) -> Duration {
        self.took.unwrap_or_else(|| self.asked.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_for_another_shard_is_not_counted() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut exchange = Exchange::new(start);
        exchange.lies_unread(at(8));
        exchange.lies_unread(at(16));
        exchange.reads(|| at(5000));
        exchange.end(at(5002));
        assert_eq!(exchange.took(), Duration::from_millis(10));
    }
}
