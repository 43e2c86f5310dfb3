//! What the property tests share.

use proptest::test_runner::{Config, RngSeed};

/// They try the same cases on every run, unless `PROPTEST_RNG_SEED` names others.
pub fn seeded() -> Config {
    let config = Config { failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(1), ..config },
        RngSeed::Fixed(_) => config,
    }
}
