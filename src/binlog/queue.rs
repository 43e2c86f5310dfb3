//! Bytes that are added at the back and read in place at the front.

/// Room beyond this is given back once the event that needed it is gone.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Queue {
    bytes: Vec<u8>,
    start: usize,
}

impl Queue {
    pub fn unread(&self) -> &[u8] {
        self.bytes.get(self.start..).unwrap_or_default()
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
        if self.start >= self.bytes.len() {
            self.start = 0;
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_BYTES);
        }
    }

    /// The storage, to append to.
    pub fn back(&mut self) -> &mut Vec<u8> {
        // Moving no more than was consumed keeps the total work linear.
        if self.start > self.unread().len() {
            self.bytes.drain(..self.start);
            self.start = 0;
            self.bytes.shrink_to(KEPT_BYTES);
        }
        &mut self.bytes
    }
}
