use rstest::rstest;
use serde_json::Value;

use crate::support::{Desk, WORKER, assert_has};

const TEMPLATE: &str = include_str!("../../../python/offcheck/templates/adapter.py");
const SEARCH: &str = "--devices cpu --jobs 1 --seed 7 --cases 150 --no-scripts --out out";
/// It puts its checkout first on the path, as adapters often do.
const ADAPTER: &str = "
import pathlib, sys
sys.path.insert(0, str(pathlib.Path(__file__).parent / 'src'))
import mylib

class Mine(mylib.MyAdapter):
    name = 'mylib'
";
/// Builds a wheel with one generated file, and needs nothing from a registry.
const BUILD_BACKEND: &str = "
import zipfile

def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f'{folder}/mylib-1-py3-none-any.whl', 'w') as wheel:
        wheel.write('src/mylib/__init__.py', 'mylib/__init__.py')
        wheel.writestr('mylib/generated.py', '')
        wheel.writestr('mylib-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: mylib\\nVersion: 1\\n')
        wheel.writestr('mylib-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n')
        wheel.writestr('mylib-1.dist-info/RECORD', '')
    return 'mylib-1-py3-none-any.whl'
";

/// The template's toy, which spoils the weights of these kinds of layer. All break the same clause.
fn library(kinds: &[&str]) -> String {
    let line = |kind| {
        format!("    if isinstance(module, nn.{kind}):\n        return p.flatten().flip(0).view(p.shape)\n")
    };
    let spoil =
        format!("\n\ndef spoil(module, p):\n{}    return p\n", kinds.iter().map(line).collect::<String>());
    TEMPLATE.replace("nn.Parameter(p.cpu(), ", "nn.Parameter(spoil(module, p.cpu()), ") + &spoil
}

fn commit(desk: &Desk) {
    desk.write(".gitignore", "out\ncache\n__pycache__\ngenerated.py\n");
    ["init --quiet", "add .", "commit --quiet --message=old"]
        .iter()
        .for_each(|line| drop(desk.git("", line)));
}

fn findings(desk: &Desk, known: bool) -> Vec<Value> {
    let all = desk.json("out/report.json")["findings"].as_array().unwrap().clone();
    all.into_iter().filter(|finding| finding["known"] == known).collect()
}

#[test]
fn a_regression_beside_an_old_bug_is_new_and_its_function_is_named() {
    let desk = Desk::new();
    let with_import = |kinds: &[&str]| library(kinds) + "\nimport mylib.generated\n";
    desk.write("adapter.py", ADAPTER);
    desk.write("backend.py", BUILD_BACKEND);
    desk.write(
        "pyproject.toml",
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']",
    );
    desk.write("src/mylib/__init__.py", &with_import(&["Embedding"]));
    desk.write("src/mylib/generated.py", "");
    commit(&desk);
    desk.write("src/mylib/__init__.py", &with_import(&["Embedding", "Conv1d"]));
    let state = || {
        desk.git("", "status --porcelain") + &desk.git("", "for-each-ref") + &desk.git("", "worktree list")
    };
    let before = state();

    let in_github = "GITHUB_STEP_SUMMARY=out/job.md github adapter.py --baseline git:HEAD --out out";
    let said = desk.offcheck(&format!("{in_github} --args '{}'", SEARCH.replace(" --out out", "")), 1);
    assert_has(&said, &["This case passes on git:HEAD", "in spoil", "  if isinstance(module, nn.Conv1d):"]);
    let line = desk.read("src/mylib/__init__.py").lines().position(|it| it.contains("nn.Conv1d):")).unwrap();
    assert_has(&said, &[&format!("\n::error file=src/mylib/__init__.py,line={},title=", line + 1)]);
    assert_eq!(desk.read("out/job.md"), desk.read("out/summary.md"));
    assert!(!findings(&desk, true).is_empty());
    let suspects = findings(&desk, false)[0]["suspects"].to_string();
    assert_has(&suspects, &["spoil", "flip(0)"]);
    for finding in findings(&desk, false) {
        let case = desk.read(&format!("out/{}", finding["case"].as_str().unwrap()));
        assert!(case.contains("conv1d") && !case.contains("embedding"), "{case}");
    }
    assert_eq!(state(), before);
    assert_eq!(desk.json("out/report.json")["settings"]["baseline commit"], desk.git("", "rev-parse HEAD"));
}

#[test]
fn a_fix_in_the_adapters_own_file_passes_and_is_reported() {
    let desk = Desk::new();
    desk.write("before/adapter.py", &library(&["Embedding", "Conv1d"]));
    desk.write("adapter.py", &library(&["Conv1d"]).replace("spoil", "renamed"));
    let said = desk.offcheck(&format!("run adapter.py --baseline before {SEARCH} --verbose"), 0);
    assert_has(&said, &["  old      baseline-same-state.values", "  fixed    "]);
    let fixed = &desk.json("out/report.json")["baseline"]["fixed"][0];
    assert_has(&desk.read(&format!("out/{}", fixed["case"].as_str().unwrap())), &["embedding"]);
    assert!(!desk.path("before/__pycache__").exists());
}

#[test]
fn a_search_is_aimed_at_the_change_and_says_what_it_left() {
    let desk = Desk::new();
    let with = |body: &str| {
        format!(
            "{TEMPLATE}\n\ndef ask(self, _, module):\n    {body}\n    return True\n\nMyAdapter.is_offloaded = ask\n"
        )
    };
    desk.write("before/adapter.py", &with("pass"));
    desk.write(
        "adapter.py",
        &with("if module == 'b':\n        if len(module) > 1:\n            return False"),
    );
    let search = |jobs: &str| {
        let search = SEARCH.replace("--jobs 1", jobs);
        let said = desk.offcheck(&format!("run adapter.py --baseline before {search}"), 0);
        assert_has(&said, &["No case ran 1 of 3 changed lines", "in ask: return False"]);
        let report = desk.json("out/report.json");
        (report["change"].clone(), report["cases_digest"].clone())
    };
    let (change, digest) = search("--jobs 1");
    assert!((40..400).contains(&change["variations"].as_u64().unwrap()), "{change}");
    assert_eq!(search("--jobs 2"), (change, digest));
    ["out/summary.md", "out/report.html"]
        .iter()
        .for_each(|file| assert_has(&desk.read(file), &["return False"]));
}

#[rstest]
#[case::the_same("names = [*model._buffers]", false)]
#[case::another_result("names = [0] if list(model.buffers()) else []", true)]
#[case::an_altered_argument("names = [*model._buffers]; model.seen = 1", true)]
fn a_green_run_says_if_the_change_never_made_a_difference(#[case] now: &str, #[case] differs: bool) {
    let desk = Desk::new();
    let with = |line: &str| {
        format!("{}\ndef look(model):\n    {line}\n    return names\n", offloading_after("look(model)", &[]))
    };
    desk.write("before/adapter.py", &with("names = list(model._buffers)"));
    desk.write("adapter.py", &with(now));
    let said = desk.offcheck(&format!("run adapter.py --baseline before {}", SEARCH.replace("150", "60")), 0);
    assert_eq!(said.contains("Cases ran "), differs, "{said}");
    assert_eq!(said.contains("No changed function returned or altered anything else"), !differs, "{said}");
    let change = &desk.json("out/report.json")["change"];
    if now.contains("buffers()) else") {
        // Every case runs the line, so only the few in which it differs can have been varied.
        assert!(change["variations"].as_u64() > Some(10), "{change}");
    }
}

#[test]
fn more_damage_where_an_old_bug_strikes_too_is_new() {
    let desk = Desk::new();
    let with = |kept: &str| {
        let spoil = format!("\n\ndef spoil(name, p):\n    return p if name in {kept} else p * 0 + 7\n");
        TEMPLATE.replace("nn.Parameter(p.cpu(), ", "nn.Parameter(spoil(name, p.cpu()).to(p.dtype), ") + &spoil
    };
    // Every layer's weight comes before its bias, and is the first that is wrong on both sides.
    desk.write("before/adapter.py", &with("['bias']"));
    desk.write("adapter.py", &with("[]"));
    desk.write("tree.toml", "format = 1\nmodules = [{ path = 'a', kind = 'linear' }]");
    desk.offcheck(&format!("run adapter.py --baseline before --from tree.toml {SEARCH} --fail-fast"), 1);

    // The replay tells the regression from the old bug, which stays when the change is undone.
    let replay = replay_of_the_finding(&desk);
    desk.offcheck(&replay, 1);
    desk.write("adapter.py", &with("['bias']"));
    desk.offcheck(&replay, 0);
}

fn replay_of_the_finding(desk: &Desk) -> String {
    let command = findings(desk, false)[0]["replay"].as_str().unwrap().to_owned();
    format!("{} --no-scripts --out again", &command[command.find("replay ").unwrap()..])
}

/// The toy, with a first line for its `offload`.
fn offloading_after(line: &str, kinds: &[&str]) -> String {
    let patch = "\n\ndef offload(self, model, *rest, usual=MyAdapter.offload):\n    LINE\n    usual(self, model, *rest)\n";
    format!(
        "{}{}\nMyAdapter.offload = offload\nimport offcheck\n",
        library(kinds),
        patch.replace("LINE", line)
    )
}

#[rstest]
#[case::the_adapter_does_not_fit("raise TypeError", "pass", &["Conv1d"], "passes none of")]
#[case::neither_side_offloads("raise RuntimeError", "raise RuntimeError", &[], "move")]
#[case::more_is_declined("pass", "if list(model.buffers()): raise offcheck.Declined('no')", &[], "is now declined: no")]
fn deep_a_comparison_that_says_too_little_has_no_verdict(
    #[case] before: &str,
    #[case] now: &str,
    #[case] kinds: &[&str],
    #[case] message: &str,
) {
    let desk = Desk::new();
    desk.write("before/adapter.py", &offloading_after(before, kinds));
    desk.write("adapter.py", &offloading_after(now, kinds));
    desk.offcheck(&format!("run adapter.py --baseline before {SEARCH}"), 3);
    assert_has(&desk.json("out/report.json")["errors"].to_string(), &[message]);
}

#[test]
fn deep_a_failure_that_a_fix_uncovers_is_said_to_fail_on_the_baseline_too() {
    let desk = Desk::new();
    let raises = "if any(isinstance(each, nn.Conv1d) for each in model.modules()): raise RuntimeError";
    desk.write("before/adapter.py", &offloading_after(raises, &["Conv1d"]));
    desk.write("adapter.py", &offloading_after("pass", &["Conv1d"]));
    let said = desk.offcheck(&format!("run adapter.py --baseline before {SEARCH} --verbose"), 1);
    assert_has(&said, &["may only have uncovered it"]);
    assert!(findings(&desk, false).iter().all(|finding| finding["passes_on"].is_null()));
}

#[test]
fn an_advisory_fails_the_run_only_if_it_held_on_the_baseline() {
    let desk = Desk::new();
    desk.write(
        "worker.py",
        &WORKER.replace(r#""claims": ["same-state","#, r#""advisories": ["same-state"], "claims": ["#),
    );
    let (good, bad) = ("'cmd:python3 worker.py'", "'cmd:env FROZEN_BUG=1 python3 worker.py'");
    desk.offcheck(&format!("run {bad} --baseline {bad} {SEARCH}"), 0);
    assert_has(
        &desk.offcheck(&format!("run {bad} --baseline {good} {SEARCH} --verbose"), 1),
        &["FAILED same-state.values"],
    );
    let replay = replay_of_the_finding(&desk);
    desk.offcheck(&replay, 1);
    desk.offcheck(&replay.replace("FROZEN_BUG=1", ""), 0);
}

#[test]
fn deep_a_baseline_that_cannot_be_had_is_an_error() {
    let desk = Desk::new();
    desk.write("adapter.py", ADAPTER);
    desk.write("src/mylib/__init__.py", TEMPLATE);
    desk.write("empty/other.py", "");
    commit(&desk);
    for (backend, base, message) in [
        ("adapter.py", "nowhere", "there is no baseline `nowhere`"),
        ("accelerate", "empty", "does not hold `accelerate`"),
        ("adapter.py", ".", "is the code under test"),
        ("adapter.py", "git:no-such-branch", "has no commit `no-such-branch`"),
        ("accelerate", "git:HEAD", "git does not track"),
    ] {
        let line = format!("run {backend} --baseline {base} {SEARCH}");
        assert_has(&desk.offcheck(&line, 2), &[message]);
    }
}

#[test]
fn deep_excuses_that_cannot_be_checked_are_said_to_be() {
    let desk = Desk::new();
    let run = format!("FROZEN_BUG=1 run 'cmd:python3 worker.py' {SEARCH}");
    desk.offcheck(&format!("{run} --update-known known.toml"), 0);
    assert_has(
        &desk.offcheck(&format!("{run} --known known.toml"), 0),
        &["went unchecked", "frozen-worker==1"],
    );
}
