//! Workers that misbehave as processes get the right verdict, and leave nothing behind.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use offcheck::{
    Error, Exit, Report, Subject,
    protocol::{Clause, Devices},
    report::Shows,
};
use rstest::rstest;

use crate::support::{self, SEED};

/// Fewer than the errors after which a run gives up. About half of them provoke the worker.
const CASES: u64 = 9;
/// Each hang costs this much, and a step takes about a thousandth of it.
const SHORT: Duration = Duration::from_secs(1);

/// Searches a tree of one layer, which keeps reductions short, and then looks for leftovers.
fn try_search(habit: &str, limits: impl FnOnce(&mut Subject)) -> Result<Report, Error> {
    let folder = tempfile::tempdir().unwrap();
    let (notes, tree) = (folder.path(), folder.path().join("tree.toml"));
    fs::write(&tree, "format = 1\nmodules = [{ path = \"a\", kind = \"linear\" }]\n").unwrap();
    let program =
        support::relocated("NEXTEST_BIN_EXE_offcheck_unruly", env!("CARGO_BIN_EXE_offcheck-unruly"));
    let backend = support::command(program, &[habit, notes.to_str().unwrap()]);
    let mut search = support::search(&backend, Devices::Cpu, SEED, CASES);
    (search.from, search.fail_fast) = (Some(tree), false);
    limits(&mut search.subject);
    let result = support::try_run(search).map(|run| run.report);
    assert_nothing_is_left(notes);
    assert!(result.is_err() || notes.join("provocations").exists(), "no case provoked the worker");
    result
}

/// As [`try_search`], for a run that must go on to its last case.
fn search(habit: &str, limits: impl FnOnce(&mut Subject)) -> Report {
    let report = try_search(habit, limits).unwrap_or_else(|error| panic!("{error}"));
    assert!(report.complete, "{report}");
    assert_eq!(report.cases + report.errors.len() as u64, CASES, "{report}");
    report
}

fn assert_nothing_is_left(notes: &Path) {
    for folder in fs::read_to_string(notes.join("folders")).unwrap().lines() {
        let scratch = Path::new(folder).parent().unwrap();
        assert!(!scratch.exists(), "{} is still there", scratch.display());
    }
    // A signal takes a moment to arrive, and an orphan stays a zombie where nothing reaps it.
    let runs = |id| fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    let (deadline, ids) = (Instant::now() + 20 * SHORT, fs::read_to_string(notes.join("processes")).unwrap());
    while let Some(id) = ids.lines().find(|id| runs(id.to_owned())) {
        assert!(Instant::now() < deadline, "process {id} is still running");
        thread::sleep(Duration::from_millis(20));
    }
}

fn usual(_: &mut Subject) {}

fn impatient(subject: &mut Subject) {
    subject.step_timeout = SHORT;
}

fn frugal(subject: &mut Subject) {
    subject.memory_limit = 400;
}

#[rstest]
#[case::crashes("crashes", usual, Clause::ValidNoCrash, "the process ended")]
#[case::crashes_in_fork("crashes-in-fork", usual, Clause::ValidNoCrash, "exit status: 101")]
#[case::crashes_leaving_child("crashes-leaving-child", usual, Clause::ValidNoCrash, "exit status: 1")]
#[case::exits("exits", usual, Clause::ValidNoCrash, "exit status: 0")]
#[case::eats_memory("eats-memory", frugal, Clause::ValidNoCrash, "MiB of memory")]
#[case::hangs("hangs", impatient, Clause::ValidNoHang, "no reply within")]
fn a_step_without_a_reply_is_a_finding(
    #[case] habit: &str,
    #[case] limits: fn(&mut Subject),
    #[case] clause: Clause,
    #[case] observed: &str,
) {
    let report = search(habit, limits);
    assert!(report.exit() == Exit::Violated && report.errors.is_empty(), "{report}");
    let [finding] = &report.findings[..] else { panic!("expected one finding: {report}") };
    assert_eq!((finding.clause, finding.shows), (clause, Shows::Always), "{report}");
    assert!(finding.observed.contains(observed), "{report}");
    assert!(finding.stderr.contains(&format!("last words of {habit}")), "{finding:?}");
}

#[rstest]
#[case::wrong_json("sends-wrong-json", usual, "does not fit the protocol")]
#[case::wrong_reply("sends-wrong-reply", usual, "owes the reply `acted`")]
#[case::noise("sends-noise", impatient, "in place of a reply")]
#[case::endless_line("sends-endless-line", usual, "a line that does not end")]
#[case::endless_lines("sends-endless-lines", usual, "lines that are no replies")]
#[case::exits_in_set_up("exits-in-set-up", usual, "cannot set up")]
fn a_broken_protocol_is_an_error_and_no_finding(
    #[case] habit: &str,
    #[case] limits: fn(&mut Subject),
    #[case] problem: &str,
) {
    let report = search(habit, limits);
    assert!(report.exit() == Exit::Error && report.findings.is_empty(), "{report}");
    assert!(!report.errors.is_empty(), "{report}");
    for error in &report.errors {
        assert!(error.contains(problem) && error.contains(&format!("last words of {habit}")), "{error}");
    }
}

#[rstest]
#[case::exits("exits-before-hello", 300, "ended before it said hello")]
#[case::hangs("hangs-before-hello", 5, "--start-timeout")]
fn a_worker_that_does_not_start_is_an_error(
    #[case] habit: &str,
    #[case] seconds: u64,
    #[case] problem: &str,
) {
    let error =
        try_search(habit, |subject| subject.start_timeout = Duration::from_secs(seconds)).unwrap_err();
    let message = error.to_string();
    assert_eq!(error.exit(), Exit::Error, "{message}");
    assert!(message.contains(problem) && message.contains(&format!("last words of {habit}")), "{message}");
}

#[rstest]
#[case::prints("prints", usual)]
#[case::forks_children("forks-children", usual)]
#[case::slow_machine("stalls-once", impatient)]
fn a_harmless_habit_is_no_finding(#[case] habit: &str, #[case] limits: fn(&mut Subject)) {
    let report = search(habit, limits);
    assert_eq!(report.exit(), Exit::Clean, "{report}");
}

#[rstest]
#[case::wavers("wavers", Shows::Sometimes)]
#[case::remembers_cases("remembers-cases", Shows::AfterEarlierCases)]
fn an_unsteady_finding_says_when_it_shows(#[case] habit: &str, #[case] shows: Shows) {
    let report = search(habit, usual);
    assert!(report.exit() == Exit::Violated && report.errors.is_empty(), "{report}");
    for finding in &report.findings {
        assert_eq!(finding.shows, shows, "{report}");
        assert_eq!(finding.replay.contains("--same-process"), shows == Shows::AfterEarlierCases, "{report}");
    }
}
