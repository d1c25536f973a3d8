//! `--program`, and the cases that name one.

use serde_json::Value;

use crate::support::{Desk, assert_has};

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("p.py", include_str!("toys/programs.py"));
    desk.write("mine.txt", "mine");
    desk
}

/// Each program of `toys/programs.py`, and what is said of it with its middle layer on disk.
const PROGRAMS: [(&str, &str); 19] = [
    ("loses", "writes to 1.weight while that is offloaded"),
    ("loses_unseen", "writes to 1.bias while that is offloaded"),
    ("assigns", "writes to 1.bias while that is offloaded"),
    ("reads", "computes with 1.weight while that is offloaded"),
    ("crashes_before_it_writes", "computes with 1.weight while that is offloaded"),
    ("moves", "passed"),
    ("writes", "mine.txt, which was refused"),
    ("writes_natively", "mine.txt, which was refused"),
    ("writes_in_a_shell", "may write only to {out}"),
    ("writes_to_memory", "/dev/shm/offcheck-mine.txt, which was refused"),
    ("removes", "mine.txt, which was refused"),
    ("changes_the_mode", "mine.txt, which was refused"),
    ("fails", "ValueError: plainly"),
    ("wavers", "differs from itself"),
    ("hangs", "does not end within 5 s"),
    ("asks", "asks for input"),
    ("asks_at_the_terminal", "asks for input"),
    ("starts_a_shell", "passed"),
    ("loads_nothing", "loads no model"),
];

#[test]
fn a_program_is_judged_or_said_to_have_no_verdict_and_changes_no_file() {
    let desk = desk();
    for (name, _) in PROGRAMS {
        let layout = "{ way = 'dispatch', map = { 0 = 'cpu', 1 = 'disk', 2 = 'cpu' } }";
        let model =
            format!("{{ source = 'p.py', program = {{ run = 'p.py', args = ['{name}', '{{out}}'] }} }}");
        let case = format!("format = 1\n[real]\nlayout = {layout}\nsteps = ['program']\nmodel = {model}");
        desk.write(&format!("cases/{name}.toml"), &case);
    }
    let mode = || desk.path("mine.txt").metadata().unwrap().permissions();
    let before = mode();
    let said = desk.offcheck("replay accelerate cases --devices cpu --step-timeout 5 --out out", 1);
    assert_has(&said, &["This runs the code of p.py."]);
    let report = desk.json("out/report.json");
    for (name, expected) in PROGRAMS {
        let file = format!("cases/{name}.toml");
        let all = |key: &str| report[key].as_array().unwrap().iter();
        let finding = all("findings").find(|it| it["replay"].as_str().unwrap().contains(&file));
        let skipped = all("replays").find(|it| it["file"] == file).unwrap()["skipped"].as_str();
        let outcome = finding.and_then(|it| it["title"].as_str()).or(skipped).unwrap_or("passed");
        assert!(outcome.contains(expected), "{name}: {outcome}");
    }
    assert_eq!((desk.read("mine.txt"), mode()), ("mine".into(), before));
}

#[test]
fn each_test_of_a_suite_gets_its_own_finding_in_the_smallest_layout() {
    let desk = desk();
    let line = "run accelerate --devices cpu --seed 1 --cases 2 --out out --program pytest -- p.py";
    let said = desk.offcheck(line, 1);
    assert_has(&said, &["works  1 test", "Not tested: real GPUs; p.py::test_fails_anyway"]);
    let report = desk.json("out/report.json");
    let place = |it: &Value| {
        format!("{} {} {}", it["site"]["step"], it["site"]["offloaded"], it["site"]["line"]["text"])
    };
    let mut places = Vec::from_iter(report["findings"].as_array().unwrap().iter().map(place));
    places.sort();
    places.dedup();
    let expected = [
        r#""p.py::test_loses" ["1"] "nn.init.zeros_(model[1].weight)""#,
        r#""p.py::test_reads" ["1"] "assert placed()[1].weight.sum().item() != 0""#,
    ];
    assert_eq!(places, expected, "{said}");
    let case = desk.read(&format!("out/{}", report["findings"][0]["case"].as_str().unwrap()));
    assert_has(&case, &["# Replaying this case runs the code of \"pytest\"."]);
    assert!(!desk.path(".pytest_cache").exists() && !desk.path("__pycache__").exists());
}

#[test]
fn a_test_that_only_reads_a_shared_model_is_judged_and_a_file_without_tensors_is_not() {
    let desk = desk();
    let suite = "
import pathlib, pytest, p
@pytest.fixture(scope='session')
def model(): return p.placed()
def test_runs(model, request):
    pathlib.Path(request.config.option.xmlpath).with_name('notes.json').write_text('{}')
    p.run(model)
def test_reads(model): assert model[1].weight.sum().item() != 0
";
    desk.write("shared.py", suite);
    let line = "run accelerate --devices cpu --seed 1 --cases 2 --out out --program pytest";
    let said = desk.offcheck(&format!("{line} -- shared.py --junitxml {{out}}/suite.xml"), 1);
    assert_has(&said, &["shared.py:8 computes with 1.weight", "what it writes to {out}/notes.json"]);
}

#[test]
fn a_program_that_knows_weights_by_their_addresses_fails_and_gets_no_cure() {
    let desk = desk();
    let program = "
import accelerate, torch
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
model, sums = accelerate.dispatch_model(model, {'': 0}), {}
for layer in model:
    with accelerate.utils.align_module_device(layer):
        sums.setdefault(layer.weight.data_ptr(), layer.weight.sum().item())
assert len(sums) == 3
model(torch.ones(1, 4, device='cuda'))
";
    desk.write("sums.py", program);
    desk.write("map.json", r#"{"0": 0, "1": "cpu", "2": "cpu"}"#);
    let said = desk.offcheck("run accelerate --seed 1 --map map.json --out out --program sums.py", 1);
    let finding = &desk.json("out/report.json")["findings"][0];
    assert_eq!(finding["site"]["key"], "sums.py: an address that it has freed is used again", "{said}");
    assert!(finding["cure"].is_null() && finding["reason"].is_null(), "{said}");
}

#[test]
fn the_edit_that_the_docs_call_right_is_right() {
    let (desk, example) = (desk(), include_str!("../../../../examples/edit_offloaded.py"));
    let shown = example.split("\n\n\n").filter(|part| part.starts_with("def "));
    shown.for_each(|function| assert_has(include_str!("../../../../docs/models.md"), &[function]));
    desk.write("edit.py", example);
    let line =
        "run transformers --model type:llama --seed 1 --cases 4 --out out --program edit.py -- {model} {out}";
    let said = desk.offcheck(line, 0);
    assert_eq!(desk.json("out/report.json")["clauses"]["round-trip.saved"]["exercised"], 4, "{said}");
    assert!(said.lines().count() <= 10, "{said}");
}

#[test]
fn arguments_that_do_not_fit_the_model_are_refused() {
    let desk = desk();
    let run = |rest: &str| desk.offcheck(&format!("run absent.py --out out {rest}"), 2);
    assert_has(&run("--program p.py -- {model}"), &["needs a --model"]);
    assert_has(&run("--model type:llama --program p.py"), &["put {model} among its arguments"]);
}
