//! Chooses the statements that count for the statistics of shapes and of keys: a thread's first in each
//! second, and a few of the rest, which then stand for many.

use std::cell::Cell;
use std::time::{Duration, Instant};

const FIRST: u64 = 100;
const ONE_IN: u64 = 256;

/// How many statements this one stands for; 0 if it is not to be counted.
pub fn weight(now: Instant) -> u64 {
    thread_local! {
        static SECOND: Cell<Option<(Instant, u64)>> = const { Cell::new(None) };
        static DICE: Cell<u64> = const { Cell::new(0x9e37_79b9_7f4a_7c15) };
    }
    let (since, seen) =
        SECOND.get().filter(|(since, _)| now - *since < Duration::from_secs(1)).unwrap_or((now, 0));
    SECOND.set(Some((since, seen + 1)));
    // At random, so that a fixed pattern of statements does not fall into step with it.
    DICE.set(DICE.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    if seen < FIRST { 1 } else { u64::from((DICE.get() >> 40).is_multiple_of(ONE_IN)) * ONE_IN }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sampling_keeps_the_count_about_right() {
        let now = Instant::now();
        let total: u64 = (0..1_000_000).map(|_| weight(now)).sum();
        assert!((950_000..1_050_000).contains(&total), "{total}");
    }
}
