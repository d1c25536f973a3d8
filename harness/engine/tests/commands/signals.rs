//! How a run stops when it is told to.

use std::{
    fs,
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use offcheck::{Case, Report};
use rstest::rstest;

use crate::support::{Desk, QUICK, TOY};

#[rstest]
#[case::sigint(libc::SIGINT, format!("{TOY} --no-scripts"))]
#[case::sigterm(libc::SIGTERM, QUICK.replace("--cases 20", "--out out"))]
fn a_signal_leaves_an_incomplete_report_with_its_findings_and_nothing_else(
    #[case] signal: i32,
    #[case] search: String,
) {
    let (desk, scratch) = (Desk::new(), tempfile::tempdir().unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_offcheck"));
    command.current_dir(desk.path("")).args(shlex::split(&format!("run {search} --time 600")).unwrap());
    command.envs([("TOY_BUG", "1"), ("FROZEN_BUG", "1")]);
    let mut child = command.env("TMPDIR", scratch.path()).stdout(Stdio::null()).spawn().unwrap();
    let report = || Report::read(&desk.path("out"));
    while !report().is_ok_and(|report| !report.findings.is_empty()) {
        assert_eq!(child.try_wait().unwrap(), None);
        sleep(Duration::from_millis(20));
    }
    // SAFETY: the process is our own child, and has not been waited for.
    unsafe { libc::kill(child.id() as i32, signal) };

    assert_eq!(child.wait().unwrap().code(), Some(1));
    let report = report().unwrap();
    assert!(!report.complete);
    for finding in &report.findings {
        Case::read(&report.folder.join(&finding.case)).unwrap();
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}
