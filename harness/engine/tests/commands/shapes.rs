//! The opt-in shapes that the reference does not take: each shows a fault that no other case does.

use std::fs;

use offcheck::{
    Exit, Report, Search,
    protocol::{Clause, Feature},
};

const ALIGNER: &str = include_str!("toys/aligner.py");

/// Runs a subclass of that adapter, which has this body.
fn run(body: &str, cases: u64) -> Report {
    let folder = tempfile::tempdir().unwrap();
    let adapter = folder.path().join("adapter.py");
    fs::write(&adapter, format!("{ALIGNER}\n\nclass Variant(Aligner):\n{body}\n")).unwrap();
    let mut search = Search::new(adapter.to_str().unwrap());
    (search.seed, search.cases, search.jobs) = (Some(1), Some(cases), Some(1));
    (search.out, search.no_scripts) = (Some(folder.path().join("out")), true);
    offcheck::run(&search).unwrap()
}

const FAULTS: [(Feature, Clause); 5] = [
    (Feature::Scattered, Clause::MapCovers),
    (Feature::ViewTie, Clause::MapTies),
    (Feature::KeywordOnlyNode, Clause::PlacementFunctions),
    (Feature::MethodNode, Clause::ValidNoError),
    (Feature::GraphTwice, Clause::ValidNoError),
];

#[test]
fn a_correct_library_passes_in_every_shape() {
    let report = run("    pass", 200);
    assert_eq!((report.exit(), report.library.accelerators), (Exit::Clean, 4), "{report}");
    for (feature, _) in FAULTS {
        assert!(report.features.get(&feature) > Some(&0), "no {feature} in {report}");
    }
}

#[test]
fn each_fault_is_found_in_its_shape() {
    let report = run("    faulty = True", 300);
    for (feature, clause) in FAULTS {
        let mut findings = report.findings.iter().filter(|finding| finding.clause == clause);
        assert!(
            findings.any(|finding| finding.needs.contains(&feature.to_string())),
            "no {feature} in {report}"
        );
    }
}

#[test]
fn no_fault_is_found_without_its_shape() {
    let report = run("    faulty = True\n    accepts = ('graph',)", 200);
    assert_eq!((report.exit(), report.library.accelerators), (Exit::Clean, 2), "{report}");
}
