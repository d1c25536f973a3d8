//! The cure that a real model's finding gets.

use std::{env, process::Command};

use crate::support::{Desk, assert_has};

/// It exits with 0 only if the model works on disk after the lines that are put in place of CURE.
const PLAIN: &str = "
import accelerate, torch, m
model, x = m.PeeksTwice(), torch.ones(2, 4)
expected = model(x)
accelerate.disk_offload(model, 'offload', 'cpu')
CURE
assert model(x).equal(expected) and model.first.weight.is_meta
";

#[test]
fn a_cure_covers_what_fails_next_and_works_when_it_is_pasted() {
    let desk = Desk::new();
    desk.write("m.py", include_str!("toys/models.py"));
    let line =
        "run accelerate --devices cpu --model m.py:PeeksTwice --cases 1 --seed 1 --no-scripts --out out";
    let said = desk.offcheck(line, 1);
    let cure = &desk.json("out/report.json")["findings"][0]["cure"];
    let lines = cure["lines"].as_str().unwrap();
    assert_has(&said, &["the model's own code, at m.py:", "fails  forward raises", &format!("\n{lines}\n")]);
    assert_has(cure["advice"].as_str().unwrap(), &["`middle`", "`last`"]);
    desk.write("plain.py", &PLAIN.replace("CURE", lines));
    let mut python = Command::new(env::var("OFFCHECK_PYTHON").unwrap());
    let ended = python.arg("plain.py").current_dir(desk.path("")).output().unwrap();
    assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
}
