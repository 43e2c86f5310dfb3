//! Chooses the statements that count for the statistics of shapes and of keys: a thread's first in each
//! second, and ever fewer of the rest, which then stand for many.

use std::cell::Cell;
use std::time::{Duration, Instant};

const FIRST: u64 = 100;
/// About so many more count each time that the second's statements double, down to one in [`ONE_IN`].
const PER_DOUBLING: u64 = 32;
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
    let one_in =
        if seen < FIRST { 1 } else { (seen / PER_DOUBLING).min(ONE_IN).next_power_of_two() };
    u64::from((DICE.get() >> 40) & (one_in - 1) == 0) * one_in
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sampling_keeps_the_count_about_right() {
        let mut now = Instant::now();
        for rate in [50, 150, 400, 3000, 100_000] {
            let second = |_| {
                now += Duration::from_secs(1);
                (0..rate).map(|_| weight(now)).sum::<u64>()
            };
            let total: u64 = (0..20).map(second).sum();
            assert!(total.abs_diff(20 * rate) < 2 * rate, "{total} for {rate} a second");
        }
    }
}
