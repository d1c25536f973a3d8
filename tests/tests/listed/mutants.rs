//! The judge can fail: each mutant is caught by the clause that it breaks, in a few lines.

use std::collections::BTreeSet;

use libtest_mimic::Trial;
use offcheck::{
    Exit,
    protocol::{Devices, Invariant},
    report::Shows,
};
use offcheck_tests::Mutant;
use strum::VariantArray;

use crate::{support, trial};

const MOST_MODULES: usize = 5;
const MOST_STEPS: usize = 5;

fn is_caught_and_reduced(mutant: &Mutant) {
    let (run, finding) = support::hunt(&support::mutant(mutant.name), mutant.devices, mutant.clause);
    let (report, modules, steps) = (&run.report, finding.modules, finding.steps.len());
    println!("{}: {modules} modules and {steps} steps", mutant.name);
    assert_eq!(report.exit(), Exit::Violated, "{report}");
    assert_eq!(finding.shows, Shows::Always, "{report}");
    assert!(modules <= MOST_MODULES && steps <= MOST_STEPS, "{report}");
    assert!(
        mutant.needs.is_none_or(|feature| feature.is_usual() || finding.needs.contains(&feature.to_string())),
        "{report}"
    );
    support::assert_passes(mutant.devices, report.folder.join(&finding.case), &[]);
}

fn no_shape_is_met_without_its_feature() {
    let names: Vec<_> = Mutant::all().filter(|it| it.needs.is_some()).map(|it| it.name).collect();
    let backend = format!("{} --hidden", support::mutant(&names.join("+")));
    let report = support::run(support::search(&backend, Devices::Sim, support::SEED, 500)).report;
    assert_eq!(report.exit(), Exit::Clean, "{report}");
}

fn every_invariant_has_a_mutant() {
    let covered: BTreeSet<_> = Mutant::all().map(|mutant| mutant.clause.invariant()).collect();
    // Only Python adapters are tracked for races, so those mutants are in the engine's toys/prefetcher.py.
    let judged = Invariant::VARIANTS.iter().copied().filter(|it| *it != Invariant::NoRace);
    assert_eq!(covered, judged.collect());
}

pub fn trials() -> Vec<Trial> {
    // Each clause has its first mutant in the default profile.
    let mut clauses = BTreeSet::new();
    let mutants = Mutant::all().map(|mutant| {
        let profile = if clauses.insert(mutant.clause) { "" } else { "deep_" };
        trial(format!("mutants::{profile}{}", mutant.name), || is_caught_and_reduced(mutant))
    });
    mutants
        .chain([
            trial("mutants::every_invariant_has_a_mutant", every_invariant_has_a_mutant),
            trial("mutants::no_shape_is_met_without_its_feature", no_shape_is_met_without_its_feature),
        ])
        .collect()
}
