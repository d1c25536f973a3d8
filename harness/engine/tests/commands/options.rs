//! An adapter's options, the clauses about cost, and `--coverage`, on a toy whose options make it wasteful.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{ADAPTER, Desk, QUICK, TOY, WORKER, assert_has};

const WASTEFUL: &str = include_str!("toys/wasteful.py");

fn case(options: &str) -> String {
    let step = format!("{{ op = 'offload', options = {{ {options} }} }}");
    format!("format = 1\nmodules = [{{ path = 'a', kind = 'linear' }}]\nsteps = [{step}]")
}

#[test]
fn deep_each_kind_of_waste_breaks_its_own_clause_and_needs_its_option() {
    let desk = Desk::new();
    desk.write("toy.py", WASTEFUL);
    let said = desk.offcheck("run toy.py --cases 250 --jobs 1 --seed 1 --out out --no-scripts --coverage", 1);
    let report = desk.json("out/report.json");
    let found = |finding: &Value| {
        let needs = finding["needs"].as_array().unwrap().iter().filter_map(Value::as_str);
        let values: Vec<_> = needs.filter_map(|need| need.strip_prefix("option:waste=")).collect();
        format!("{} {}", finding["clause"].as_str().unwrap(), values.join(" "))
    };
    let found: BTreeSet<_> = report["findings"].as_array().unwrap().iter().map(found).collect();
    let expected =
        ["allocated allocates", "moved moves", "read reads"].map(|it| format!("bounded-memory.{it}"));
    assert_eq!(found, expected.into(), "{said}");
    assert!(report["options"]["option:waste=nothing"].as_u64() > Some(0));

    let coverage = &report["coverage"];
    assert_eq!(coverage["never_entered"], json!(["never_called"]));
    assert_eq!(coverage["ran"].as_u64().map(|ran| ran + 1), coverage["statements"].as_u64());
    assert_eq!(coverage["branches_ran"], coverage["branches"]);
    for text in [said, desk.read("out/report.html")] {
        assert_has(
            &text,
            &["Never entered", "never_called", "attach(unused)", "has not opted in", "partial-offload"],
        );
    }
}

#[test]
fn deep_a_finding_that_needs_an_option_has_it_in_its_script() {
    let desk = Desk::new();
    let library =
        "def infer(model, dtype=None, deep=False):\n    assert dtype is None\n    return {'': 'cpu'}\n";
    desk.write("mylib.py", library);
    let declared =
        "    tuning = Options('infer_map', dtype=[torch.float16], deep=[True])\n\n    def infer_map";
    let adapter = ADAPTER
        .replace("from offcheck import", "import mylib, torch\nfrom offcheck import Options,")
        .replace("    def infer_map", declared)
        .replace(r#"{"": "cpu"}"#, "mylib.infer(model, **self.tuning)");
    desk.write("toy.py", &adapter);
    desk.offcheck(&format!("run {TOY} --cases 60"), 1);
    let finding = &desk.json("out/report.json")["findings"][0];
    assert_has(finding["steps"][0].as_str().unwrap(), &[r#"options = { dtype = "torch.float16" }"#]);
    assert_has(
        &desk.read(&format!("out/{}", finding["script"].as_str().unwrap())),
        &["dtype=torch.float16)"],
    );
}

#[test]
fn a_stored_case_never_runs_without_the_options_that_it_names() {
    let desk = Desk::new();
    desk.write("toy.py", WASTEFUL);
    desk.write("cases/name.toml", &case("waist = 'moves'"));
    desk.write("cases/value.toml", &case("waste = true"));
    desk.offcheck("replay toy.py cases --devices cpu --out out", 3);
    let replays = desk.json("out/report.json")["replays"].to_string();
    assert_has(&replays, &["does not declare `option:waist`", "has no option waste = True"]);
}

#[test]
fn a_mistake_in_the_options_is_named_with_its_line() {
    let desk = Desk::new();
    desk.write("toy.py", &WASTEFUL.replace(r#"Options("offload""#, r#"Options("ofload""#));
    assert_has(&desk.offcheck(&format!("run {TOY}"), 3), &["toy.py:", "did you mean 'offload'?"]);
}

#[test]
fn merged_shards_have_what_they_ran_between_them() {
    let desk = Desk::new();
    for (index, missed, always_default) in [(1, [2, 3], json!(["a", "b"])), (2, [3, 4], json!(["b"]))] {
        let mut report = crate::support::report(index, 2);
        let function = json!({
            "file": "lib.py", "name": "f", "statements": 4, "missed": missed, "branches": 2,
            "missed_branches": [[1, index == 1]], "always_default": always_default, "never_default": [],
        });
        report["coverage"] = json!({
            "statements": 4, "ran": 2, "branches": 2, "branches_ran": 1, "never_entered": [], "functions": [function],
        });
        desk.store(&format!("shard-{index}"), &report);
    }
    let said = desk.offcheck("merge shard-1 shard-2 --verbose --out all", 0);
    assert_has(&said, &["3 of 4 (75%) statements", "2 of 2 (100%) branches", "f(b)"]);
}

/// The worker loses the values under its option, and says in either form that this is not promised.
#[rstest::rstest]
#[case::promised("reply", 1)]
#[case::in_the_outcome(r#"{"acted": {**reply["acted"], "unpromised": [{"reason": "lossy"}]}}"#, 0)]
#[case::as_a_reply(r#"{"unpromised": {"reason": "lossy", "outcome": reply["acted"]}}"#, 0)]
fn any_worker_has_options_and_unpromised_steps(#[case] marked: &str, #[case] status: i32) {
    let desk = Desk::new();
    let declared = r#""options": [{"operation": "offload", "name": "lossy", "values": [True]}], "rejects""#;
    let acted = format!(
        "        lossy = 'options' in fields\n        reply = {marked} if lossy else reply\n    elif request == \"look\""
    );
    let worker = WORKER
        .replace(r#""rejects""#, declared)
        .replace(r#"os.environ.get("FROZEN_BUG")"#, "lossy")
        .replace(r#"    elif request == "look""#, &acted);
    desk.write("worker.py", &worker);
    let said = desk
        .offcheck(&format!("run {} --verbose --out out", QUICK.replace("--cases 20", "--cases 100")), status);
    let report = desk.json("out/report.json");
    assert!(report["options"]["option:lossy"].as_u64() > Some(0), "{said}");
    assert_has(&said, &[if status == 0 { "not promised: lossy" } else { "options = { lossy = true }" }]);
    assert_eq!(report["advisories"][0]["clause"].as_str(), (status == 0).then_some("same-state.values"));
}
