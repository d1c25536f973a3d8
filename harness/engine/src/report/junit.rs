//! `junit.xml`: a suite for each invariant, and a test for each clause.

use std::time::Duration;

use offcheck_protocol::Clause;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{
    Report, Standing, by_cause,
    text::{self, indented, plain},
};
use crate::support::error::Exit;

pub fn render(report: &Report) -> String {
    let setting = text::setting(&report.library, report.devices);
    let mut junit = quick_junit::Report::new(format!("offcheck: {setting}"));
    junit.set_time(Duration::try_from_secs_f64(report.seconds).unwrap_or_default());
    junit.add_test_suite(run_suite(report));
    for invariant in report.invariants.keys() {
        let mut suite = TestSuite::new(invariant.to_string());
        for (clause, tally) in report.clauses_of(*invariant) {
            let mut test = TestCase::new(clause.to_string(), status(report, clause));
            test.set_classname(&setting).add_property(("exercised".to_owned(), tally.exercised.to_string()));
            suite.add_test_case(test);
        }
        junit.add_test_suite(suite);
    }
    junit.to_string().expect("writing to memory cannot fail")
}

/// Only a clause that held passes. A known failure is skipped: CI stays green, and shows no pass.
fn status(report: &Report, clause: Clause) -> TestCaseStatus {
    let causes: Vec<_> = by_cause(&report.findings)
        .filter(|group| group.iter().any(|finding| finding.clause == clause))
        .collect();
    let mut status = TestCaseStatus::skipped();
    match report.clause_standing(clause) {
        Standing::Held => return TestCaseStatus::success(),
        Standing::Violated => {
            let new = causes.iter().filter(|group| !group[0].known);
            let details: Vec<_> = new.map(|group| text::Cause(group).to_string()).collect();
            let first = report.new_findings().find(|finding| finding.clause == clause);
            status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            status
                .set_message(first.map(|finding| plain(&finding.message)).unwrap_or_default())
                .set_description(indented(&details.join("\n"), ""))
        }
        Standing::KnownToFail => {
            let ids: Vec<_> = causes.iter().map(|group| plain(&group[0].cause)).collect();
            status.set_message(format!("known to fail: {}", ids.join(", ")))
        }
        standing => status.set_message(standing.to_string()),
    };
    status
}

/// Whatever fails the command without breaking a clause, so that the file is never greener than it.
fn run_suite(report: &Report) -> TestSuite {
    let mut suite = TestSuite::new("run");
    suite.add_properties([
        ("offcheck", report.offcheck.as_str()),
        ("devices", &text::hardware(&report.library, report.devices)),
        ("effort", &text::effort(report)),
        ("caveats", &text::caveats(&report.library).join(" ")),
    ]);
    for replayed in &report.replays {
        if let Some(reason) = &replayed.skipped {
            let mut status = TestCaseStatus::skipped();
            status.set_message(plain(reason));
            suite.add_test_case(TestCase::new(plain(&replayed.file.to_string_lossy()), status));
        }
    }
    let mut add = |name: String, kind, message: &str, details: &str| {
        let mut status = TestCaseStatus::non_success(kind);
        status.set_message(plain(message)).set_description(indented(details, ""));
        suite.add_test_case(TestCase::new(name, status));
    };
    for id in &report.stale {
        add(format!("known failure {}", plain(id)), NonSuccessKind::Failure, "stale", text::STALE);
    }
    if !report.complete || !report.errors.is_empty() || report.exit() == Exit::Error {
        add("verdict".into(), NonSuccessKind::Error, &text::verdict(report), &report.errors.join("\n"));
    }
    suite
}
