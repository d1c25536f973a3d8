//! The step of docs/ci.md that chooses a baseline, run on what GitHub gives it for each event.

use std::process::Command;

use crate::support::Desk;

const DOCS: &str = include_str!("../../../../docs/ci.md");
const NOTHING: &str = "0000000000000000000000000000000000000000";

/// Checks out `head` as the recipe does, and returns the commit that the step chooses.
fn chosen(desk: &Desk, head: &str, before: &str, queued_on: &str) -> String {
    let step = DOCS.split_once("name: Choose the baseline").unwrap().1.split_once("run: |\n").unwrap().1;
    let script: Vec<_> = step.lines().take_while(|line| line.starts_with("          ")).collect();
    let _ = std::fs::remove_dir_all(desk.path("job"));
    desk.git("", &format!("clone --filter=blob:none file://{} job", desk.path("origin").display()));
    desk.git("job", &format!("checkout {head}"));
    desk.write("variables", "");
    let mut bash = Command::new("bash");
    bash.current_dir(desk.path("job")).args(["-e", "-c", &script.join("\n")]);
    bash.envs([("TARGET", "main"), ("BEFORE", before), ("QUEUED_ON", queued_on)]);
    let output = bash.env("GITHUB_ENV", desk.path("variables")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let baseline = desk.read("variables").trim().strip_prefix("OFFCHECK_BASELINE=").unwrap().to_owned();
    baseline
        .strip_prefix("git:")
        .map_or(baseline.clone(), |id| desk.git("job", &format!("log -1 --format=%s {id}")))
}

#[test]
fn every_event_gets_the_commit_that_its_change_started_from() {
    let desk = Desk::new();
    desk.git("", "init --initial-branch=main origin");
    let git = |line: &str| desk.git("origin", line);
    git("config uploadpack.allowFilter true");
    let commit = |name: &str| {
        git(&format!("commit --allow-empty --message={name}"));
        git("rev-parse HEAD")
    };
    let root = commit("root");
    assert_eq!(chosen(&desk, &root, NOTHING, ""), "", "the first commit");
    let (_, fork) = (commit("second"), commit("fork"));
    assert_eq!(chosen(&desk, &fork, NOTHING, ""), "second", "the first push of main");
    assert_eq!(chosen(&desk, &fork, &root, ""), "root", "a push of two commits");
    let dropped = commit("dropped");
    git("reset --hard HEAD~1");
    let tip = commit("tip");
    assert_eq!(chosen(&desk, &tip, &dropped, ""), "dropped", "a forced push");
    assert_eq!(chosen(&desk, &tip, &"1".repeat(40), ""), "fork", "a forced push whose past is gone");

    git(&format!("checkout -b topic {fork}"));
    let (early, late) = (commit("early"), commit("late"));
    for before in [NOTHING, &early, &dropped] {
        assert_eq!(chosen(&desk, &late, before, ""), "fork", "a push to a branch");
    }
    git("checkout -b pull main");
    git("merge --no-ff --message=merged topic");
    assert_eq!(chosen(&desk, &git("rev-parse HEAD"), &early, ""), "tip", "a pull request");
    let ahead = commit("ahead");
    assert_eq!(chosen(&desk, &commit("queued"), "", &ahead), "ahead", "a merge queue");
}
