//! Searches and replays as every suite runs them: seeded, on one worker, in a folder of their own.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::{env, path::PathBuf};

use offcheck::{
    Exit, Replay, Report, Search, Subject,
    protocol::{Clause, Devices},
    report::{Finding, Replayed, Status},
};
use tempfile::TempDir;

/// The seed of every search that needs only one.
pub const SEED: u64 = 1;
/// The cases of a default run.
const DEFAULT_CASES: u64 = 2000;
/// The parts in which [`hunt`] takes a default run.
const SHARDS: u32 = 5;

/// A report, and the folder that its paths lead into.
pub struct Run {
    pub report: Report,
    _folder: TempDir,
}

/// A path that was known at build time, unless nextest gives another, as it does from an archive.
pub fn relocated(variable: &str, built: &str) -> PathBuf {
    env::var_os(variable).map_or_else(|| built.into(), PathBuf::from)
}

/// The backend that a program serves.
pub fn command(program: PathBuf, arguments: &[&str]) -> String {
    let words = [program.to_str().expect("the path is text")].into_iter().chain(arguments.iter().copied());
    format!("cmd:{}", shlex::try_join(words).unwrap())
}

/// The backend of a mutant.
pub fn mutant(name: &str) -> String {
    command(relocated("NEXTEST_BIN_EXE_offcheck_mutant", env!("CARGO_BIN_EXE_offcheck-mutant")), &[name])
}

/// The reference, from a binary that cargo is sure to build for this package's tests.
pub fn reference() -> String {
    mutant("reference")
}

pub fn search(backend: &str, devices: Devices, seed: u64, cases: u64) -> Search {
    let mut search = Search::new(backend);
    search.subject.devices = devices;
    (search.seed, search.cases, search.jobs) = (Some(seed), Some(cases), Some(1));
    (search.fail_fast, search.no_scripts) = (true, true);
    search
}

pub fn try_run(mut search: Search) -> Result<Run, offcheck::Error> {
    let folder = TempDir::new().unwrap();
    search.out = Some(folder.path().to_owned());
    Ok(Run { report: offcheck::run(&search)?, _folder: folder })
}

pub fn run(search: Search) -> Run {
    try_run(search).unwrap_or_else(|error| panic!("{error}"))
}

/// Replays one case, and requires a verdict on it.
pub fn replay(backend: &str, devices: Devices, case: PathBuf) -> Replayed {
    replay_all(backend, devices, vec![case]).remove(0)
}

pub fn replay_all(backend: &str, devices: Devices, cases: Vec<PathBuf>) -> Vec<Replayed> {
    let folder = TempDir::new().unwrap();
    let mut subject = Subject::new(backend);
    subject.devices = devices;
    let mut options = Replay::new(subject, cases);
    (options.out, options.no_scripts) = (Some(folder.path().to_owned()), true);
    let report = offcheck::replay(&options).unwrap_or_else(|error| panic!("{error}"));
    assert!(
        report.complete && report.errors.is_empty() && report.replays.len() == options.paths.len(),
        "{report}"
    );
    report.replays
}

/// Requires that a case runs to its end on the reference, and puts these clauses to the test.
pub fn assert_passes(devices: Devices, case: PathBuf, clauses: &[Clause]) {
    assert_passed(&replay(&reference(), devices, case), clauses);
}

pub fn assert_passed(replayed: &Replayed, clauses: &[Clause]) {
    let text = format!("{}\n{}", replayed.file.display(), std::fs::read_to_string(&replayed.file).unwrap());
    assert_eq!(replayed.skipped, None, "{text}");
    assert_eq!(replayed.broken, [], "{text}");
    assert!(!replayed.held.is_empty(), "nothing was exercised by\n{text}");
    for clause in clauses {
        assert!(replayed.held.contains(clause), "{clause} was not exercised by\n{text}");
    }
}

/// Requires a clean run, in which each invariant held this often and every operation was used.
pub fn assert_holds(report: &Report, times: u64) {
    assert_eq!(report.exit(), Exit::Clean, "{report}");
    for (invariant, tally) in &report.invariants {
        assert!(tally.status == Status::Held && tally.exercised >= times, "{invariant}: {tally:?}");
    }
    for operation in &report.library.operations {
        assert!(report.operations.get(operation).is_some_and(|count| *count > 0), "no {operation} ran");
    }
}

/// Searches one default run for a finding of a clause.
///
/// A bug may first show under another clause, as when the step at fault was not probed. Stopping
/// there would miss the clause, and going on would reduce every symptom. So the run is taken in
/// shards, each up to its first finding.
pub fn hunt(backend: &str, devices: Devices, clause: Clause) -> (Run, Finding) {
    let mut others = Vec::new();
    for shard in 1..=SHARDS {
        let mut search = search(backend, devices, SEED, DEFAULT_CASES);
        search.shard = Some(format!("{shard}/{SHARDS}").parse().unwrap());
        let run = run(search);
        assert!(run.report.complete && run.report.errors.is_empty(), "{}", run.report);
        if let Some(finding) = run.report.findings.iter().find(|finding| finding.clause == clause).cloned() {
            return (run, finding);
        }
        others.extend(run.report.findings.iter().map(|found| format!("{}: {}", found.clause, found.message)));
    }
    panic!("no finding of {clause} in {DEFAULT_CASES} cases. Other findings: {others:#?}")
}
