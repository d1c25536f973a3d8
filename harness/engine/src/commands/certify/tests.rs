use offcheck_protocol::{Clause, Feature, Invariant};
use serde_json::{Map, json};
use strum::VariantArray;

use super::{Certificate, Level, Quota, quota::PATIENCE};
use crate::report::{Report, Status, Tally};

const QUOTA: Quota = Quota(200);

/// A run of 3000 cases in which everything held, just often enough.
fn report() -> Report {
    let held =
        |name: &dyn ToString, count| (name.to_string(), json!({ "status": "held", "exercised": count }));
    let report = json!({
        "format": 1, "complete": true, "offcheck": "", "backend": "", "devices": "sim",
        "library": {
            "name": "", "version": "", "accelerators": 2, "operations": [], "added_by_adapter": [],
            "self_observed": true,
        },
        "cases": 3000, "cases_digest": "", "modules": 0, "seconds": 0,
        "invariants": Invariant::VARIANTS.iter().map(|name| held(name, 200)).collect::<Map<_, _>>(),
        "clauses": Clause::VARIANTS.iter().map(|name| held(name, 20)).collect::<Map<_, _>>(),
        "operations": {}, "features": {}, "faults": {}, "declined": {},
        "findings": [], "advisories": [], "stale": [], "errors": [], "replays": [],
    });
    serde_json::from_value(report).unwrap()
}

fn with(clause: Clause, status: Status, exercised: u64) -> Report {
    let mut report = report();
    report.clauses.insert(clause, Tally { status, exercised });
    report
}

#[test]
fn a_level_needs_each_of_its_clauses_and_those_of_the_levels_before() {
    let level = |report: Report| Certificate::new(&report, QUOTA).level;
    assert_eq!(level(report()), Some(Level::FaultTolerant));
    assert_eq!(level(with(Clause::MapTies, Status::NotClaimed, 0)), Some(Level::FaultTolerant));
    assert_eq!(level(with(Clause::CommitDurable, Status::Held, 19)), Some(Level::Surgery));
    assert_eq!(level(with(Clause::RollbackStale, Status::NotClaimed, 0)), Some(Level::Offload));
    assert_eq!(level(with(Clause::OutputValues, Status::Violated, 20)), None);
}

#[test]
fn the_search_goes_on_for_a_rare_clause_only_while_its_level_is_within_reach() {
    assert!(QUOTA.is_settled(&report()));
    let mut rare = with(Clause::CommitDurable, Status::Held, 19);
    assert!(!QUOTA.is_settled(&rare));
    rare.clauses.insert(Clause::RollbackStale, Tally { status: Status::NotClaimed, exercised: 0 });
    assert!(QUOTA.is_settled(&rare));
}

#[test]
fn the_search_gives_up_only_on_an_invariant_that_never_comes_up() {
    let settled = |cases, exercised| {
        let mut report = Report { cases, ..report() };
        report.invariants.insert(Invariant::Recovers, Tally { status: Status::NotExercised, exercised });
        QUOTA.is_settled(&report)
    };
    assert_eq!([settled(PATIENCE - 1, 0), settled(PATIENCE, 1), settled(PATIENCE, 0)], [false, false, true]);
}

#[test]
fn an_opt_in_advisory_has_no_tally_and_holds_nothing_up() {
    let mut report = with(Clause::MapTies, Status::NotExercised, 0);
    report.features.insert(Feature::Accelerator, 1);
    report.clauses.remove(&Clause::MemoryMoved);
    report.checked.insert(Clause::MemoryMoved);
    assert!(QUOTA.is_settled(&report));
    report.checked.insert(Clause::MapTies);
    assert!(!QUOTA.is_settled(&report));
}
