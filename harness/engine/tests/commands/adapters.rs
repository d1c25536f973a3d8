//! The adapters that an author starts from work as they are, and a broken one is explained.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use serde_json::Value;

const OFFCHECK: &str = env!("CARGO_BIN_EXE_offcheck");
const TEMPLATE: &str = "harness/python/offcheck/templates/adapter.py";

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

fn offcheck(command: &str, adapter: &Path, options: &str, out: &Path) -> Output {
    let options = options.split_whitespace().chain(["--seed", "1", "--jobs", "1", "--out"]);
    Command::new(OFFCHECK).arg(command).arg(adapter).args(options).arg(out).output().unwrap()
}

/// The report of a command that must have passed.
fn passed(output: &Output, out: &Path) -> Value {
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{said}");
    serde_json::from_slice(&fs::read(out.join("report.json")).unwrap()).unwrap()
}

fn assert_held(report: &Value, clauses: &[&str]) {
    for clause in clauses {
        assert_eq!(report["clauses"][clause]["status"], "held", "{clause}");
    }
}

#[test]
fn the_template_passes() {
    let out = tempfile::tempdir().unwrap();
    let report = passed(&offcheck("run", &in_checkout(TEMPLATE), "--cases 150", out.path()), out.path());
    assert_held(&report, &["stays-meta.parameters", "same-output.values", "bounded-memory.leak"]);
}

#[test]
fn an_adapter_for_one_operation_passes() {
    let (adapter, out) = (in_checkout("examples/infer_map.py"), tempfile::tempdir().unwrap());
    let report = passed(&offcheck("run", &adapter, "--cases 100", out.path()), out.path());
    assert_held(&report, &["single-device-collapse.inferred"]);
}

#[test]
fn deep_the_adapter_of_the_guide_is_certified_under_faults() {
    let (adapter, out) = (in_checkout("examples/transactions.py"), tempfile::tempdir().unwrap());
    let report = passed(&offcheck("certify", &adapter, "--exercises 5", out.path()), out.path());
    assert!(out.path().join("certificate.json").is_file());
    assert_held(&report, &["atomic-commit.no-trace", "rollback-restores.bytes", "recovers.surgery"]);
    // It claims recovery from no other step, so these all fired in its commits and rollbacks.
    assert_eq!(report["clauses"]["recovers.layout"]["status"], "not-claimed");
    for fault in ["out-of-memory", "disk-full", "short-write"] {
        assert!(report["faults"][fault].as_u64() > Some(0), "{fault}: {}", report["faults"]);
    }
}

#[test]
fn the_guide_quotes_its_adapter() {
    let read = |path| fs::read_to_string(in_checkout(path)).unwrap();
    let (guide, adapter) = (read("docs/reference/adapter-api.md"), read("examples/transactions.py"));
    let section = guide.split("\n## ").find(|section| section.starts_with("Build on")).unwrap();
    let quotes: Vec<_> =
        section.split("```python\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(quotes.len() >= 4);
    let words = |code: &str| code.split_whitespace().collect::<String>();
    for quote in quotes {
        assert!(words(&adapter).contains(&words(quote)), "examples/transactions.py no longer has:\n{quote}");
    }
}

#[test]
fn a_broken_adapter_gets_one_message_and_no_verdict() {
    let folder = tempfile::tempdir().unwrap();
    let (adapter, template) =
        (folder.path().join("adapter.py"), fs::read_to_string(in_checkout(TEMPLATE)).unwrap());
    let line = template.lines().position(|line| line.contains("tensor.rpartition")).unwrap() + 1;
    fs::write(&adapter, template.replace("tensor.rpartition", "tenser.rpartition")).unwrap();

    let output = offcheck("run", &adapter, "--cases 20 --devices cpu", &folder.path().join("out"));
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(3), "{said}");
    assert_eq!(said.matches(&format!("adapter.py:{line}, in stored: NameError")).count(), 1, "{said}");
    assert!(!said.contains("Traceback"), "{said}");
}
