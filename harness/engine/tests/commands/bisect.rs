use std::{fs, os::unix::fs::PermissionsExt};

use crate::support::{Desk, OFFLOADED, assert_has};

/// A Python whose pip has five releases, and whose worker needs no torch: 0.9 is too old, 0.39 is good, 0.40 does not
/// start, and the others are bad.
const PYTHON: &str = r#"#!/bin/sh
case "$*" in
  *"pip index"*) echo "Available versions: 0.42, 0.41, 0.40, 0.39, 0.9"; exit ;;
  *"pip install"* | *"pip list"*) exit ;;
  *worker.ranges*) exec "${OFFCHECK_PYTHON:-python3}" "$@" ;;
esac
case "$PYTHONPATH" in
  *diffusers-0.39*) ;;
  *diffusers-0.40*) echo "no such module" >&2; exit 1 ;;
  *) export FROZEN_BUG=1 ;;
esac
exec "${OFFCHECK_PYTHON:-python3}" parent.py
"#;
const PARENT: &str = "
import os, sys
from offcheck.wire import Wire
from offcheck.worker import parent, startup

startup.load = startup.set_up_devices = lambda *_: None
wire = Wire()
while request := wire.receive():
    earlier, wire = wire, parent.fork(wire, **request[1])
    if wire is not earlier and request[1]['loads']:
        os.dup2(wire._input.fileno(), 0)
        os.dup2(wire._output.fileno(), 1)
        os.execv(sys.executable, [sys.executable, 'worker.py'])
";
const BISECT: &str = "OFFCHECK_CACHE=cache bisect diffusers case.toml --python ./python --devices cpu";

fn desk(about: &str) -> Desk {
    let desk = Desk::new();
    desk.write("case.toml", &format!("{OFFLOADED}[about]\n{about}"));
    desk.write("python", PYTHON);
    desk.write("parent.py", PARENT);
    fs::set_permissions(desk.path("python"), fs::Permissions::from_mode(0o755)).unwrap();
    desk
}

#[test]
fn the_release_that_broke_a_case_is_found_past_an_untestable_one() {
    let said = desk("clause = 'same-state.values'").offcheck(&format!("{BISECT} --to 0.41"), 0);
    let found = "Broken in 0.41, or in the untestable 0.40. The last good release is 0.39.";
    assert_has(&said, &["cannot drive diffusers 0.9:", found, "Still broken in 0.41"]);
}

#[test]
fn a_failure_of_another_clause_is_neither_good_nor_bad() {
    let said = desk("clause = 'clean-removal.plain'").offcheck(&format!("{BISECT} --releases 0.42"), 3);
    assert_has(&said, &["fails in another way", "no release could be tested"]);
}

#[test]
fn a_backend_or_range_without_releases_is_refused() {
    let desk = desk("");
    assert_has(&desk.offcheck(&format!("{BISECT} --from 0.41 --to 0.40"), 2), &["no release"]);
    for backend in ["reference", "toy.py", "cmd:true", "accelerate==1.0.0"] {
        assert_has(
            &desk.offcheck(&format!("bisect {backend} case.toml"), 2),
            &["no releases to choose from"],
        );
    }
}
