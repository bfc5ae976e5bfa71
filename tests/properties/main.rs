//! Runs the fuzz targets' checks on seeded mutations of the same samples that the fuzzers start from.

mod checks;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Cuts, overwrites and splices the samples in `fuzz/seeds/TARGET`.
fn check(target: &str, property: fn(&[u8])) {
    let folder = std::fs::read_dir(format!("{}/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut samples: Vec<_> = folder.map(|entry| std::fs::read(entry.unwrap().path()).unwrap()).collect();
    samples.sort();
    let edit = (any::<[Index; 2]>(), 0..8usize, any::<u8>(), select(samples.clone()), 0..3usize);
    let mutated = (select(samples), prop::collection::vec(edit, 0..5)).prop_map(|(mut input, edits)| {
        for ([at, from], length, byte, donor, kind) in edits {
            let (at, from) = (at.index(input.len() + 1), from.index(donor.len()));
            let inserted =
                [&[][..], std::slice::from_ref(&byte), &donor[from..donor.len().min(from + 24)]][kind];
            let removed = if kind == 1 { 1 } else { length };
            input.splice(at..input.len().min(at + removed), inserted.iter().copied());
        }
        input
    });
    let config =
        Config { cases: 10_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&mutated, |input| {
        property(&input);
        Ok(())
    });
    assert_eq!(outcome.map_err(|error| error.to_string()), Ok(()));
}

#[test]
fn watch_framing() {
    check("watch_framing", checks::watch_framing);
}

#[test]
fn request_class() {
    check("request_class", checks::request_class);
}

#[test]
fn certificate_subject() {
    check("certificate_subject", checks::certificate_subject);
}

#[test]
fn config() {
    check("config", checks::config);
}
