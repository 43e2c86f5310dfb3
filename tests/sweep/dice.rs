//! An episode's only source of chance. It rolls through a shared reference, so that the parts of a
//! statement can be drawn inside one `format!`.

use std::cell::RefCell;
use std::ops::Range;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

pub struct Dice(RefCell<StdRng>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(RefCell::new(StdRng::seed_from_u64(seed)))
    }

    pub fn within(&self, range: Range<usize>) -> usize {
        self.0.borrow_mut().random_range(range)
    }

    pub fn below(&self, end: usize) -> usize {
        self.within(0..end)
    }

    pub fn chance(&self, percent: usize) -> bool {
        self.below(100) < percent
    }

    pub fn pick<'a, T>(&self, from: &'a [T]) -> &'a T {
        &from[self.below(from.len())]
    }

    /// One of the texts that `|` separates.
    pub fn one_of<'a>(&self, choices: &'a str) -> &'a str {
        self.any(choices.split('|')).unwrap()
    }

    /// `text`, or else nothing.
    pub fn maybe<'a>(&self, percent: usize, text: &'a str) -> &'a str {
        if self.chance(percent) { text } else { "" }
    }

    pub fn any<T>(&self, from: impl IntoIterator<Item = T>) -> Option<T> {
        let mut all = Vec::from_iter(from);
        (!all.is_empty()).then(|| all.swap_remove(self.below(all.len())))
    }

    pub fn shuffled<T>(&self, from: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut all = Vec::from_iter(from);
        all.shuffle(&mut *self.0.borrow_mut());
        all
    }

    /// From one to `most` results of `make`.
    pub fn some<T>(&self, most: usize, mut make: impl FnMut() -> T) -> Vec<T> {
        (0..=self.below(most)).map(|_| make()).collect()
    }
}
