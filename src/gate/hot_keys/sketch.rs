//! The most frequent values of a stream in fixed room, by the Space-Saving algorithm. Pure.

/// A value that has more than one part in so many of the weight is always among them.
const COUNTERS: usize = 64;

#[derive(Debug, Clone)]
struct Counter<V> {
    value: V,
    /// Its weight at most, and how much of that it has inherited from the values that it replaced.
    weight: u64,
    inherited: u64,
    samples: u64,
}

#[derive(Debug, Clone)]
pub struct Sketch<V> {
    counters: Vec<Counter<V>>,
    pub total: u64,
}

impl<V> Default for Sketch<V> {
    fn default() -> Self {
        Self { counters: Vec::with_capacity(COUNTERS), total: 0 }
    }
}

impl<V: PartialEq> Sketch<V> {
    pub fn add(&mut self, value: V, weight: u64) {
        self.total += weight;
        if let Some(known) = self.counters.iter_mut().find(|counter| counter.value == value) {
            known.weight += weight;
            known.samples += 1;
        } else if self.counters.len() < COUNTERS {
            self.counters.push(Counter { value, weight, inherited: 0, samples: 1 });
        } else if let Some(least) = self.counters.iter_mut().min_by_key(|counter| counter.weight) {
            let inherited = least.weight;
            *least = Counter { value, weight: inherited + weight, inherited, samples: 1 };
        }
    }

    /// Each value with the weight that it has had at least, and the samples that show that.
    pub fn values(&self) -> impl Iterator<Item = (&V, u64, u64)> {
        self.counters.iter().map(|own| (&own.value, own.weight - own.inherited, own.samples))
    }

    pub fn clear(&mut self) {
        self.counters.clear();
        self.total = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequent_value_stands_out_among_any_number_of_rare_ones() {
        let mut sketch = Sketch::default();
        for turn in 1..=100_000 {
            sketch.add(if turn > 50_000 && turn % 10 == 0 { 0 } else { turn }, 2);
        }
        let frequent = Vec::from_iter(sketch.values().filter(|(_, weight, _)| *weight > 2));
        assert_eq!((frequent, sketch.total), (vec![(&0, 10_000, 5000)], 200_000));
    }
}
