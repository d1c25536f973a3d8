//! A plain script exits with 1 on a library that has the bug, and with 0 on one that does not.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use offcheck::{Report, protocol::Clause};

use crate::support::Desk;

const ON_HOST: &str = r#"{ op = "dispatch", map = { BUG = "cpu", b = 0 } }"#;
const RUN: &str = r#"{ op = "dispatch", map = { BUG = "cpu", b = 0 } }, { op = "forward" }"#;
const ON_DISK: &str = r#"{ op = "dispatch", map = { BUG = "disk", b = 0 } }"#;
const PLAN: &str = r#"{ op = "plan", budgets = { 0 = 300, cpu = 9999 } }"#;

/// The bugs of `harness/python/tests/planted`: the name, the kind of its layer, the clause and the steps.
const BUGS: &[(&str, &str, &str, &str)] = &[
    ("not_meta", "linear", "stays-meta.parameters", ON_HOST),
    ("wrong_value", "linear", "same-state.values", ON_HOST),
    ("wrong_output", "linear", "same-output.values", RUN),
    ("wrong_dtype", "linear", "same-output.dtype", RUN),
    ("boxed", "linear", "same-output.containers", RUN),
    ("frozen", "linear", "same-state.requires-grad", ON_HOST),
    ("extra_name", "linear", "same-state.names", ON_HOST),
    ("recast", "linear", "same-state.metadata", ON_HOST),
    ("misplaced", "linear", "placement.parameters", ON_HOST),
    ("on_host", "linear", "placement.execution", RUN),
    ("hooked", "linear", "single-device-collapse.no-hooks", r#"{ op = "dispatch", map = { "" = 0 } }"#),
    ("wasteful", "linear", "bounded-memory.peak", RUN),
    ("leaky", "linear", "bounded-memory.leak", ON_HOST),
    ("litter", "linear", "bounded-memory.disk", ON_DISK),
    ("raises", "linear", "accepts-valid.no-error", ON_HOST),
    ("crashes", "linear", "accepts-valid.no-crash", ON_HOST),
    (
        "lenient",
        "linear",
        "fails-closed.refused",
        r#"{ op = "check-map", map = { b = "cpu" }, bad_map = true }"#,
    ),
    ("sticky", "linear", "clean-removal.plain", r#"{ op = "offload" }, { op = "remove" }"#),
    ("scribbles", "linear", "round-trip.untouched", r#"{ op = "load", map = { "" = 0 } }"#),
    ("greedy", "linear", "map-valid.budgets", PLAN),
    ("forgetful", "linear", "map-valid.covers", PLAN),
    ("parting", "linear", "map-valid.ties", PLAN),
    ("answer", "conv1d", "placement.answers", r#"{ op = "is-offloaded", module = "BUG" }"#),
    (
        "scope",
        "embedding",
        "placement.scope",
        r#"{ op = "offload" }, { op = "load-module", module = "BUG" }"#,
    ),
];

/// Prints the exit status and the name of each script that it is given.
const RUN_ALL: &str = "
import pathlib, sys
from offcheck import simcuda
from offcheck.scripts.run import run
simcuda.install(2)
import accelerate, torch._dynamo
for file in sys.argv[1:]:
    status, output = run(pathlib.Path(file).read_text(), 120, lambda: None)
    print(status, file, repr(output))
";

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

fn python() -> Command {
    let mut python = Command::new(env::var_os("OFFCHECK_PYTHON").expect("cargo's configuration sets it"));
    python.env("PYTHONPATH", in_checkout("harness/python"));
    python
}

fn write_cases(folder: &Path, bugs: &[(&str, &str, &str, &str)]) {
    for (name, kind, _, steps) in bugs {
        let modules = format!(r#"{{ path = "BUG", kind = "{kind}" }}, {{ path = "b", kind = "linear" }}"#);
        let ties = if *name == "parting" { r#"["BUG.weight", "b.weight"]"# } else { "" };
        let case = format!("format = 1\nmodules = [{modules}]\nties = [{ties}]\nsteps = [{steps}]\n");
        fs::write(folder.join(format!("{name}.toml")), case.replace("BUG", name)).unwrap();
    }
}

/// Replays the cases in `folder` on the accelerate that has the planted bugs.
fn replay(backend: &str, folder: &Path, out: &Path) -> Report {
    let output = Command::new(env!("CARGO_BIN_EXE_offcheck"))
        .args(["replay", backend])
        .arg(folder)
        .arg("--out")
        .arg(out)
        .env("PYTHONPATH", in_checkout("harness/python/tests/planted"))
        .env("OFFCHECK_EXPLAIN_SCRIPTS", "1")
        .output()
        .unwrap();
    eprintln!("{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(output.status.code(), Some(1));
    serde_json::from_slice(&fs::read(out.join("report.json")).unwrap()).unwrap()
}

fn script_of(report: &Report, bug: &str) -> Option<PathBuf> {
    let finding = report.findings.iter().find(|finding| finding.replay.contains(&format!("/{bug}.toml")));
    finding.unwrap_or_else(|| panic!("{bug} is not found")).script.clone()
}

#[test]
fn deep_each_script_shows_its_planted_bug_and_clears_the_real_library() {
    let (cases, out) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    write_cases(cases.path(), BUGS);
    let report = replay("accelerate", cases.path(), out.path());

    let mut scripts = Vec::new();
    for (bug, _, clause, _) in BUGS {
        let file = out.path().join(script_of(&report, bug).unwrap_or_else(|| panic!("{bug} has no script")));
        let text = fs::read_to_string(&file).unwrap();
        let (header, code) = text[3..].split_once("\"\"\"").unwrap();
        let promise = clause.parse::<Clause>().unwrap().promise();
        assert!(header.replace('\n', " ").contains(promise) && !code.contains("offcheck"), "{text}");
        assert!(!code.contains("promised(True") && !code.contains("promised(False"), "{text}");
        scripts.push(file);
    }
    let output = python().args(["-c", RUN_ALL]).args(&scripts).output().unwrap();
    let endings = String::from_utf8_lossy(&output.stdout);
    let cleared = endings.lines().filter(|line| line.starts_with("0 ")).count();
    assert_eq!(cleared, BUGS.len(), "{endings}{}", String::from_utf8_lossy(&output.stderr));

    // As its header says to run it, and then without the devices that it needs.
    let script = out.path().join(script_of(&report, "leaky").unwrap());
    let paths = env::join_paths(["harness/python", "harness/python/tests/planted"].map(in_checkout)).unwrap();
    let simulated = python().env("PYTHONPATH", paths).args(["-m", "offcheck.simcuda"]).arg(&script).output();
    assert_eq!(simulated.unwrap().status.code(), Some(1));
    let without = python().env("CUDA_VISIBLE_DEVICES", "").arg(&script).output();
    assert_eq!(without.unwrap().status.code(), Some(2));
}

#[test]
fn a_subclass_gets_scripts_but_not_for_its_patches_to_the_library() {
    let (cases, out) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let adapter = cases.path().join("adapter.py");
    let text = "
from accelerate.utils import modeling
from offcheck.adapters.accelerate import Accelerate

modeling.infer_auto_device_map.__wrapped__.__code__ = (lambda *_, **__: {'': 0}).__code__

class Mine(Accelerate):
    def check_map(self, model, device_map):
        super().check_map(model, device_map)
";
    fs::write(&adapter, text).unwrap();
    let mut bugs: Vec<_> = BUGS.iter().copied().filter(|bug| bug.0 == "lenient").collect();
    bugs.push(("patched", "linear", "map-valid.budgets", PLAN));
    write_cases(cases.path(), &bugs);
    let report = replay(adapter.to_str().unwrap(), cases.path(), out.path());
    let script = fs::read_to_string(out.path().join(script_of(&report, "lenient").unwrap())).unwrap();
    assert!(script.contains("check_device_map(model, {'b': 'cpu'})"), "{script}");
    assert_eq!(script_of(&report, "patched"), None);
}

/// The exit status of a script that runs on the CPU, with nothing of offcheck's at hand.
fn status_of(script: &Path) -> Option<i32> {
    let code = fs::read_to_string(script).unwrap();
    assert!(!code.rsplit("\"\"\"\n\nimport").next().unwrap().contains("offcheck"), "{code}");
    python().env_remove("PYTHONPATH").arg(script).output().unwrap().status.code()
}

#[test]
fn the_template_with_a_bug_in_its_toy_gets_a_script() {
    let folder = tempfile::tempdir().unwrap();
    let (adapter, out) = (folder.path().join("adapter.py"), folder.path().join("out"));
    let offcheck = || Command::new(env!("CARGO_BIN_EXE_offcheck"));
    assert!(offcheck().arg("new-adapter").arg(&adapter).output().unwrap().status.success());
    let (right, wrong) = ("nn.Parameter(p.cpu(), ", "nn.Parameter(p.cpu().flip(0), ");
    fs::write(&adapter, fs::read_to_string(&adapter).unwrap().replace(right, wrong)).unwrap();
    let options = "--devices cpu --seed 1 --jobs 1 --fail-fast --out".split(' ');
    let run = offcheck().arg("run").arg(&adapter).args(options).arg(&out).output().unwrap();
    assert_eq!(run.status.code(), Some(1));

    let script = out.join(Report::read(&out).unwrap().findings[0].script.as_ref().unwrap());
    assert_eq!(status_of(&script), Some(1));
    fs::write(&script, fs::read_to_string(&script).unwrap().replace(wrong, right)).unwrap();
    assert_eq!(status_of(&script), Some(0));
}

#[test]
fn a_script_imports_the_library_beside_the_adapter_and_so_sees_its_fix() {
    let (folder, out) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (adapter, library) = (folder.path().join("adapter.py"), folder.path().join("edits.py"));
    let text = "
import edits
from offcheck import Adapter

class Mine(Adapter):
    name = 'edits'
    claims = ['rollback-restores.bytes']

    def checkout(self, model, tensor):
        return edits.begin(model.get_parameter(tensor))

    def commit(self, model, transaction, value):
        transaction.commit(value)

    def rollback(self, model, transaction):
        transaction.undo()
";
    let buggy = "
class Edit:
    def commit(self, value):
        self.old = self.weight.data
        self.weight.data.copy_(value)

    def undo(self):
        self.weight.data.copy_(self.old)

def begin(weight):
    edit = Edit()
    edit.weight = weight
    return edit, weight.detach().clone()
";
    fs::write(&adapter, text).unwrap();
    fs::write(&library, buggy).unwrap();
    let steps =
        ["checkout", "commit", "rollback"].map(|op| format!(r#"{{ op = "{op}", tensor = "b.bias" }}"#));
    write_cases(folder.path(), &[("undo", "linear", "", &steps.join(", "))]);
    let report = replay(adapter.to_str().unwrap(), folder.path(), out.path());

    let script = out.path().join(script_of(&report, "undo").unwrap());
    assert_eq!(status_of(&script), Some(1));
    fs::write(&library, buggy.replace("= self.weight.data", "= self.weight.data.clone()")).unwrap();
    assert_eq!(status_of(&script), Some(0));
}

/// Our own words, which would mean nothing to a library's maintainer.
const OUR_WORDS: [&str; 5] = ["twin", "import offcheck", "from offcheck", "tensors_in", "same-output"];

#[test]
fn deep_real_models_get_scripts_that_fit_a_bug_report_and_the_cures_on_file() {
    let mut lengths = Vec::new();
    for library in ["accelerate", "compressed-tensors", "diffusers", "llm-compressor", "peft", "transformers"]
    {
        let desk = Desk::new();
        for entry in fs::read_dir(in_checkout(&format!("known/{library}-witnesses"))).unwrap() {
            let file = entry.unwrap().path();
            let text = fs::read_to_string(&file).unwrap();
            if text.contains("[real]") && !text.contains(r#"source = "generated""#) {
                desk.write(&format!("cases/{}", file.file_name().unwrap().to_str().unwrap()), &text);
            }
        }
        desk.offcheck(&format!("replay {library} cases --out out"), 1);
        let report = Report::read(&desk.path("out")).unwrap();
        let known: toml::Table =
            fs::read_to_string(in_checkout(&format!("known/{library}.toml"))).unwrap().parse().unwrap();
        for entry in known["known"].as_array().unwrap().iter().filter(|it| it.get("cure").is_some()) {
            let forms = [entry]
                .into_iter()
                .chain(entry.get("also").and_then(|it| it.as_array()).into_iter().flatten());
            let names = Vec::from_iter(forms.filter_map(|it| it["witness"].as_str()?.rsplit('/').next()));
            let own = Vec::from_iter(
                report
                    .findings
                    .iter()
                    .filter(|it| names.iter().any(|name| it.replay.ends_with(&format!("/{name}")))),
            );
            let is_on_file = |it: &&offcheck::report::Finding| {
                it.cure.as_ref().map(|it| &*it.advice) == entry["cure"].as_str()
            };
            assert!(own.is_empty() || own.iter().any(is_on_file), "{}", entry["id"]);
        }
        // A model that needs a package which is not installed is skipped.
        for replayed in report.replays.iter().filter(|it| it.skipped.is_none()) {
            let name = replayed.file.file_stem().unwrap().to_str().unwrap();
            let script = script_of(&report, name).unwrap_or_else(|| panic!("{name} has no script"));
            let text = fs::read_to_string(desk.path("out").join(script)).unwrap();
            assert!(!OUR_WORDS.iter().any(|word| text.contains(word)), "{text}");
            assert!(!text.contains("\ndef ") && !text.contains("\nclass "), "a helper is copied: {text}");
            lengths.push((text.lines().count(), name.to_owned()));
        }
    }
    lengths.sort();
    assert!(lengths.len() > 100, "{lengths:?}");
    assert!(lengths[lengths.len() / 2].0 <= 30, "{lengths:?}");
    assert!(lengths[(lengths.len() * 9).div_ceil(10) - 1].0 <= 40, "{lengths:?}");
}

#[test]
fn deep_a_real_models_script_imports_the_users_file_and_so_sees_its_fix() {
    let (desk, models) = (Desk::new(), include_str!("toys/models.py"));
    for (model, bug, fix) in
        [("Peeks", "x + self.middle.bias", "self.middle(x)"), ("Opaque", " + self.middle.bias.is_meta", "")]
    {
        desk.write("m.py", models);
        let layout = "{ way = 'dispatch', map = { first = 'cpu', middle = 'disk', last = 'cpu' } }";
        let real = format!("layout = {layout}\nmodel.source = 'm.py:{model}'\nsteps = ['forward']");
        desk.write("case.toml", &format!("format = 1\n[real]\n{real}"));
        desk.offcheck("replay accelerate case.toml --devices cpu --out out", 1);
        let script = Report::read(&desk.path("out")).unwrap().findings[0].script.clone().unwrap();
        let script = desk.path("out").join(script);
        let text = fs::read_to_string(&script).unwrap();
        assert!(text.lines().count() <= 30 && text.contains("It imports m.py"), "{text}");
        assert!(text.contains("\ndispatch_model(model, "), "{text}");

        let unrelated = models.replace(bug, &format!("{fix} + 1 / 0"));
        for (file, status) in [(models, 1), (&models.replace(bug, fix), 0), (&unrelated, 2), ("", 2)] {
            desk.write("m.py", file);
            let mut run = python();
            run.env_remove("PYTHONPATH").current_dir(desk.path("")).arg("-B").arg(&script);
            assert_eq!(run.output().unwrap().status.code(), Some(status), "{text}");
        }
    }
}
