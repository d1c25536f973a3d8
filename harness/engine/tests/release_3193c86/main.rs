//! A user of the release at commit 3193c86. What they wrote and stored must keep working, so a program here
//! is edited only for a break in the changelog, and `stored` never is. That release wrote what is in
//! `stored`, but for its `cases`; the path of its checkout was then cut from the certified report.

#[path = "../release_ace8bcd/mod.rs"]
mod release_ace8bcd;

use std::{
    convert::Infallible,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use offcheck::{
    Capabilities, Case, Exit, Replay, Report, Search, Shard, Subject,
    case::{ModuleSpec, Op, Step, TensorSpec},
    generate,
    protocol::{Clause, Devices, Kind, Operation},
    report::{Shows, Status},
};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::TestRunner,
};
use serde_json::Value;

const OFFCHECK: &str = env!("CARGO_BIN_EXE_offcheck");
const SEARCH: &str = "--devices cpu --seed 1 --jobs 1 --cases 60";

fn here() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/release_3193c86")
}

fn python() -> String {
    env::var("OFFCHECK_PYTHON").expect("cargo's configuration sets it")
}

fn json(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

#[track_caller]
fn expect(command: &mut Command, status: i32) -> String {
    let output = command.current_dir(here()).env("PYTHONDONTWRITEBYTECODE", "1").output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{said}");
    said
}

/// Runs a command line, with or without the planted bug, and returns the folder that it wrote.
#[track_caller]
fn offcheck(line: &str, bug: bool, status: i32) -> tempfile::TempDir {
    let (out, mut command) = (tempfile::tempdir().unwrap(), Command::new(OFFCHECK));
    command.args(shlex::split(line).unwrap()).arg("--out").arg(out.path());
    expect(command.env("FROZEN_BUG", if bug { "1" } else { "" }), status);
    out
}

#[track_caller]
fn report(line: &str, bug: bool, status: i32) -> Value {
    json(&offcheck(line, bug, status).path().join("report.json"))
}

/// Every field of `old` is in `new`, and its value passes `alike`.
#[track_caller]
fn assert_kept(old: &Value, new: &Value, alike: fn(&Value, &Value) -> bool, at: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().for_each(|(key, old)| {
            let at = format!("{at}/{key}");
            assert_kept(old, new.get(key).unwrap_or_else(|| panic!("{at} is gone")), alike, &at);
        }),
        (Value::Array(old), Value::Array(new)) => {
            assert!(alike(&old.len().into(), &new.len().into()), "{at} has another length");
            old.iter().zip(new).for_each(|(old, new)| assert_kept(old, new, alike, at));
        }
        _ => assert!(alike(old, new), "{at} was {old}, and is {new}"),
    }
}

fn same_type(old: &Value, new: &Value) -> bool {
    old.is_null() || new.is_null() || std::mem::discriminant(old) == std::mem::discriminant(new)
}

#[test]
fn an_adapter_file_passes_and_its_bug_is_found() {
    let clean = report(&format!("run adapter.py {SEARCH}"), false, 0);
    assert_eq!(clean["clauses"]["clean-removal.plain"]["status"], "held");
    let found = report(&format!("run adapter.py {SEARCH} --no-known --no-scripts"), true, 1);
    assert_eq!(found["findings"][0]["clause"], "clean-removal.plain");
    let old = json(&here().join("stored/shard-1/report.json"));
    assert_kept(&old["findings"][0], &found["findings"][0], same_type, "findings");
}

#[test]
fn a_subclass_of_a_built_in_adapter_passes() {
    let report = report("replay subclass.py stored/cases/dispatch.toml", false, 0);
    assert_eq!(report["library"]["name"], "accelerate");
    assert_eq!(report["library"]["added_by_adapter"], serde_json::json!(["validate"]));
    assert_eq!(report["operations"]["validate"], 1);
    assert!(report["operations"].get("unwrap").is_none());
    assert_eq!(report["clauses"]["same-output.values"]["status"], "held");
}

#[test]
fn the_pytest_entry_point_works() {
    let mut pytest = Command::new(python());
    pytest.args(["-m", "pytest", "-p", "no:cacheprovider", "pytest_user.py"]);
    pytest.env("OFFCHECK_COMMAND", OFFCHECK).env("PYTHONPATH", here().join("../../../python"));
    assert!(expect(&mut pytest, 0).contains("3 passed"));
}

#[test]
fn a_worker_of_protocol_1_passes_and_its_bug_is_found() {
    let line = format!("run \"cmd:'{}' worker.py\" {SEARCH}", python());
    assert_eq!(report(&line, false, 0)["clauses"]["same-state.values"]["status"], "held");
    assert_eq!(report(&line, true, 1)["findings"][0]["clause"], "same-state.values");
}

#[test]
fn a_program_calls_the_library() {
    let out = tempfile::tempdir().unwrap();
    let backend = format!("cmd:'{}' '{}'", python(), here().join("worker.py").display());
    let mut search = Search::new(&backend);
    search.subject.devices = Devices::Cpu;
    (search.seed, search.cases, search.jobs) = (Some(1), Some(60), Some(1));
    (search.shard, search.out) = (Some("1/2".parse::<Shard>().unwrap()), Some(out.path().join("run")));
    let report: Report = offcheck::run(&search).unwrap();
    assert_eq!((report.exit(), report.cases, report.new_findings().count()), (Exit::Clean, 30, 0));
    assert_eq!(report.clauses[&Clause::StateValues].status, Status::Held);

    let mut case = Case::default();
    case.modules.extend(["a", "b"].map(|path| ModuleSpec::new(path, Kind::Linear)));
    case.tensors.push(TensorSpec::new("a.scale"));
    case.steps.extend([Op::Forward {}, Op::ReadState {}].map(Step::from));
    let reads = |case: &Case| case.steps.iter().any(|step| step.op.operation() == Operation::ReadState);
    let scope = Capabilities::everything(2);
    let reduced = offcheck::reduce(&case, &scope, |case| Ok::<_, Infallible>(reads(case))).unwrap();
    assert_eq!((reduced.steps.len(), reduced.tensors.len()), (1, 0));

    let drawn = generate::cases(&scope).new_tree(&mut TestRunner::deterministic()).unwrap().current();
    assert_eq!(drawn.to_string().parse::<Case>().unwrap(), drawn);
    let _ = (generate::trees(&scope), generate::ties(&case, &scope), generate::device_maps(&case, &scope));
    let _ = (generate::hook_layouts(&case, &scope), generate::step_sequences(&case, &scope));

    let missing = Replay::new(Subject::new(&backend), vec![out.path().join("missing.toml")]);
    assert_eq!(offcheck::replay(&missing).unwrap_err().exit(), Exit::Usage);
    let unreadable: offcheck::case::CaseError = "format = 2".parse::<Case>().unwrap_err();
    assert!(matches!(offcheck::Error::from(unreadable), offcheck::Error::Case(_)));
}

#[test]
fn a_stored_case_opens_whole() {
    let file = here().join("stored/cases/every-step.toml");
    let as_json = |text: String| toml::from_str::<Value>(&text).unwrap();
    let written_again = as_json(Case::read(&file).unwrap().to_string());
    assert_kept(&as_json(fs::read_to_string(file).unwrap()), &written_again, Value::eq, "");
}

#[test]
fn a_stored_finding_replays_with_the_values_that_it_had() {
    let old = &json(&here().join("stored/shard-1/report.json"))["findings"][0];
    let line = format!("replay adapter.py stored/shard-1/{} --devices cpu", old["case"].as_str().unwrap());
    let new = &report(&line, true, 1)["findings"][0];
    for field in ["clause", "subject", "expected", "observed"] {
        assert_eq!(new[field], old[field]);
    }
}

#[test]
fn a_known_file_still_excuses_its_bug_and_goes_stale_without_it() {
    let line = format!("run adapter.py {SEARCH} --known stored/known.toml");
    assert_eq!(report(&line, true, 0)["findings"][0]["known"], true);
    assert_eq!(report(&line, false, 1)["stale"].as_array().unwrap().len(), 1);
}

#[test]
fn stored_shards_open_whole_and_merge() {
    let folder = here().join("stored/shard-1");
    let opened = Report::read(&folder).unwrap();
    assert_eq!(opened.findings[0].shows, Shows::Always);
    let close = |old: &Value, new: &Value| old == new || (old.is_f64() && new.is_f64());
    assert_kept(&json(&folder.join("report.json")), &serde_json::to_value(opened).unwrap(), close, "");

    let merged = report("merge stored/shard-1 stored/shard-2", false, 1);
    assert_eq!((&merged["cases"], &merged["complete"]), (&60.into(), &true.into()));
    assert_eq!(merged["findings"][0]["clause"], "clean-removal.plain");
}

#[test]
fn a_certificate_keeps_its_fields_and_its_folder_opens() {
    let old = json(&here().join("stored/certified/certificate.json"));
    let out = offcheck("certify adapter.py --devices cpu --seed 1 --jobs 1 --exercises 5", false, 0);
    let mut new = json(&out.path().join("certificate.json"));
    assert_eq!((&new["format"], &new["claims"]), (&old["format"], &old["claims"]));
    // Which clauses stand in the way of a level is a result, and no part of the format.
    assert!(new["unmet"]["offload"].is_object());
    new["unmet"] = old["unmet"].clone();
    assert_kept(&old, &new, same_type, "");
    assert!(expect(Command::new(OFFCHECK).args(["compare", "stored/certified"]), 0).contains("frozen 1.2.0"));
}
