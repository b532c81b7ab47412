//! Tests of the model, with no I/O.
//!
//! Each rule has a table test on a hand-built `World`: see `fixture`. `promises`, `captures` and `reference`
//! feed the model through the real parsers instead.

mod advice;
mod annotations;
#[cfg(feature = "lab")]
mod bench;
mod budgets;
mod captures;
mod chores;
mod claims;
mod clocks;
mod controllers;
mod devices;
mod doomed;
mod fixture;
mod holds;
mod host_fixture;
mod host_states;
mod identifying;
mod instances;
mod keeping;
mod last_node;
#[cfg(feature = "lab")]
mod layouts;
mod ledger;
mod lost_hosts;
mod moves;
mod names;
mod neighbours;
mod node_templates;
mod orphans;
mod overcommit;
mod parsers;
mod planning;
#[cfg(feature = "lab")]
mod plans_hold;
mod polling;
mod pool_fixture;
mod pool_sizes;
mod pools;
#[cfg(feature = "lab")]
mod promises;
mod readiness;
mod rebalancing;
mod reboots;
mod reference;
mod removal;
mod replacement;
mod restores;
mod sizes;
mod spread;
mod trouble;
mod verdict;
mod watches;
mod why;

/// The same cases on every run, unless `PROPTEST_RNG_SEED` and `PROPTEST_CASES` say otherwise.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed, contextualize_config};
    contextualize_config(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}
