//! action.yml, and the command that it runs.

use crate::support::{Desk, assert_has};

const ACTION: &str = include_str!("../../../../action.yml");

#[test]
fn the_action_gives_its_inputs_to_the_shell_only_as_variables() {
    let is_setting = |line: &str| line.trim().split_once(": ${{ ").is_some_and(|(key, _)| key != "run");
    let expanded = Vec::from_iter(ACTION.lines().filter(|line| line.contains("${{")));
    assert!(!expanded.is_empty() && expanded.iter().all(|line| is_setting(line)), "{expanded:?}");
}

#[test]
fn what_a_user_or_a_library_says_is_no_command() {
    let desk = Desk::new();
    let github = "github 'cmd:python3 worker.py' --baseline none";
    let args = "--devices cpu --jobs 1 --seed 1 --cases 20";
    let said = desk.offcheck(&format!("FROZEN_BUG=1 {github} --args '{args}' --out 'a\n::warning::b'"), 1);
    let (word, rest) = said.strip_prefix("::stop-commands::").unwrap().split_once('\n').unwrap();
    let commands = rest.split_once(&format!("\n::{word}::\n")).unwrap().1;
    assert!(!commands.is_empty() && commands.lines().all(|it| it.starts_with("::error title=")), "{said}");

    let said = desk.offcheck(&format!("{github} --args '--seed \"$(touch planted)\n::warning::b\"'"), 2);
    assert_has(&said, &["::error title=offcheck::in `args`", "$(touch planted)%0A::warning::b"]);
    assert!(!desk.path("planted").exists());
    assert!(said.lines().all(|line| !line.trim_start().starts_with("::warning")), "{said}");
}
