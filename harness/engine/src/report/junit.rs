//! `junit.xml`: a test for each clause and for each real model.
//!
//! CI servers follow a test from run to run by its `classname` and `name`, so neither holds a version.

use std::{path::Path, time::Duration};

use itertools::Itertools;
use offcheck_protocol::Clause;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{
    Finding, Model, ModelStatus, Report, Standing, by_cause, show_cause,
    text::{self, indented, plain},
};
use crate::support::error::Exit;

pub fn render(report: &Report) -> String {
    let mut suites = vec![run_suite(report)];
    for invariant in report.invariants.keys() {
        let mut suite = TestSuite::new(invariant.to_string());
        for (clause, tally) in report.clauses_of(*invariant) {
            let mut test = TestCase::new(clause.to_string(), clause_status(report, clause));
            test.add_property(("exercised".to_owned(), tally.exercised.to_string()));
            suite.add_test_case(test);
        }
        suites.push(suite);
    }
    let mut models = TestSuite::new("models");
    for (source, model) in report.models.iter().filter(|(_, model)| model.generated.is_none()) {
        models.add_test_case(TestCase::new(plain(source), model_status(report, source, model)));
    }
    suites.extend((!models.test_cases.is_empty()).then_some(models));

    let subject = format!("offcheck.{}.{}", plain(&report.library.name), report.devices);
    let mut junit = quick_junit::Report::new(&subject);
    // One case serves many tests, so only the whole has a time.
    junit.time = Duration::try_from_secs_f64(report.seconds).ok().filter(|_| report.started);
    for mut suite in suites {
        let class = format!("{subject}.{}", suite.name.as_str());
        suite.test_cases.iter_mut().for_each(|test| _ = test.set_classname(&class));
        junit.add_test_suite(suite);
    }
    junit.to_string().expect("writing to memory cannot fail")
}

/// Only a clause that held passes. A known failure is skipped: CI stays green, and shows no pass.
fn clause_status(report: &Report, clause: Clause) -> TestCaseStatus {
    match report.clause_standing(clause) {
        Standing::Held => TestCaseStatus::success(),
        Standing::Violated | Standing::KnownToFail => broken(report, |finding| finding.clause == clause),
        standing => skipped(&standing.to_string()),
    }
}

fn model_status(report: &Report, source: &str, model: &Model) -> TestCaseStatus {
    let shows = |finding: &Finding| finding.models.iter().any(|other| other == source);
    // A model that held but for an advisory still fails if the baseline kept that.
    if model.status == ModelStatus::Violated || report.new_findings().any(shows) {
        broken(report, shows)
    } else if model.status == ModelStatus::Held {
        TestCaseStatus::success()
    } else {
        skipped(model.reason.as_deref().unwrap_or("skipped"))
    }
}

/// The status of a test that some findings are about.
fn broken(report: &Report, concerns: impl Fn(&Finding) -> bool) -> TestCaseStatus {
    let causes = by_cause(&report.findings).filter(|group| group.iter().any(&concerns));
    let Some(first) = report.new_findings().find(|finding| concerns(finding)) else {
        return skipped(&format!("known to fail: {}", causes.map(|group| &group[0].cause).join(", ")));
    };
    let details = causes.filter(|group| !group[0].known).map(show_cause).join("\n");
    unsuccessful(NonSuccessKind::Failure, &first.message, &details)
}

fn skipped(reason: &str) -> TestCaseStatus {
    let mut status = TestCaseStatus::skipped();
    status.set_message(plain(reason));
    status
}

fn unsuccessful(kind: NonSuccessKind, message: &str, details: &str) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(kind);
    status.set_message(plain(message)).set_description(indented(details, ""));
    status
}

/// Whatever fails the command without breaking a clause, so that the file is never greener than it.
fn run_suite(report: &Report) -> TestSuite {
    let mut suite = TestSuite::new("run");
    suite.add_property(("offcheck", report.offcheck.as_str()));
    if report.started {
        suite.add_properties([
            ("library", text::title(&report.library).as_str()),
            ("torch", &plain(report.library.torch.as_deref().unwrap_or("none"))),
            ("devices", &text::hardware(&report.library, report.devices)),
            ("effort", &text::effort(report)),
            ("caveats", &text::caveats(&report.library).join(" ")),
        ]);
    }
    for replayed in &report.replays {
        if let Some(reason) = &replayed.skipped {
            suite.add_test_case(TestCase::new(name_of(&replayed.file), skipped(reason)));
        }
    }
    for id in &report.stale {
        let status = unsuccessful(NonSuccessKind::Failure, "stale", text::STALE);
        suite.add_test_case(TestCase::new(format!("known failure {}", plain(id)), status));
    }
    if !report.complete || !report.errors.is_empty() || report.exit() == Exit::Error {
        let status = unsuccessful(NonSuccessKind::Error, &text::verdict(report), &report.errors.join("\n"));
        suite.add_test_case(TestCase::new("verdict", status));
    }
    suite
}

/// Each build of offcheck unpacks the corpora into a folder of another name, which is left out.
fn name_of(case: &Path) -> String {
    let corpora = case.ancestors().find(|folder| case.is_absolute() && folder.ends_with("corpora"));
    let relative = corpora.and_then(|corpora| case.strip_prefix(corpora.parent()?).ok());
    plain(&relative.unwrap_or(case).to_string_lossy())
}
