//! What the unit tests of several crates share.

pub mod golden;

use proptest::test_runner::{Config, RngSeed};

/// Makes a property test try the same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), cases, failure_persistence: None, ..Config::default() }
}
