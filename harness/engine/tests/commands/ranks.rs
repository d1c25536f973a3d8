//! Cases in several processes.

use std::fs;

use rstest::rstest;

use crate::support::{Desk, QUICK, TOY, assert_has};

const LAYER: &str = "modules = [{ path = 'a', kind = 'linear' }]";

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("ranks.py", include_str!("toys/ranks.py"));
    desk
}

/// The second rank has placeholders, and lags in the update.
fn case(placing: &str, writing: &str) -> String {
    let options =
        |bug: &str| if bug.is_empty() { String::new() } else { format!(", options = {{ bug = '{bug}' }}") };
    let (offload, update) = (options(placing), options(writing));
    format!(
        "format = 1\nranks = 2\nplaceholders = 'meta'\n{LAYER}\nsteps = [{{ op = 'offload'{offload} }}, \
         {{ op = 'update', tensor = 'a.bias', late = 1{update} }}]"
    )
}

/// The processes that have this variable.
fn processes_with(variable: &str) -> Vec<String> {
    let has_it = |folder: &std::path::Path| {
        fs::read(folder.join("environ"))
            .is_ok_and(|it| it.split(|byte| *byte == 0).any(|it| it == variable.as_bytes()))
    };
    let all = fs::read_dir("/proc").unwrap().flatten().map(|it| it.path());
    all.filter(|it| has_it(it)).filter_map(|it| fs::read_to_string(it.join("comm")).ok()).collect()
}

#[test]
fn each_rank_is_judged_and_nothing_outlives_one_that_fails() {
    let desk = desk();
    let bugs = [
        ("copies", "", "bounded-memory.shared", "a.weight on rank 1: expected the shared memory"),
        ("leaks", "", "bounded-memory.shared-freed", "shared memory with no model left"),
        (
            "waits",
            "",
            "accepts-valid.no-hang",
            "rank 1 waits in barrier, which rank 0 has ended the step without",
        ),
        ("dies", "", "accepts-valid.no-crash", "rank 1, signal: 9"),
        ("sleeps", "", "accepts-valid.no-hang", "rank 1 gives no reply within"),
        (
            "raises",
            "",
            "accepts-valid.no-error",
            "offload on rank 1: expected no error, observed ValueError: only",
        ),
        ("", "hasty", "same-state.values", "a.bias on rank 1, before it began the step"),
        ("", "local", "same-state.values", "a.bias on rank 1: expected"),
    ];
    for (placing, writing, ..) in bugs {
        desk.write(&format!("cases/{placing}{writing}.toml"), &case(placing, writing));
    }
    desk.write("cases/sound.toml", &case("", "").replace("ranks = 2", "ranks = 3"));
    let mark = format!("OFFCHECK_TEST={}", desk.path("").display());
    desk.offcheck(
        &format!("{mark} replay ranks.py cases --devices cpu --step-timeout 2 --no-scripts --out out"),
        1,
    );
    assert_eq!(processes_with(&mark), [""; 0]);
    let report = desk.json("out/report.json");
    let findings = report["findings"].as_array().unwrap();
    for (placing, writing, clause, said) in bugs {
        let is_it = |it: &&serde_json::Value| {
            it["clause"] == clause
                && it["replay"].as_str().unwrap().contains(&format!("/{placing}{writing}.toml"))
        };
        let finding =
            findings.iter().find(is_it).unwrap_or_else(|| panic!("{placing}{writing}: {findings:#?}"));
        assert_has(finding["message"].as_str().unwrap(), &[said]);
    }
    let sound =
        report["replays"].as_array().unwrap().iter().find(|it| it["file"] == "cases/sound.toml").unwrap();
    assert_has(&sound["held"].to_string(), &["bounded-memory.shared\"", "shared-freed", "same-state.values"]);
    assert!(findings.iter().all(|it| !it["replay"].as_str().unwrap().contains("sound")));
    // Torch names a segment after the process that has made it.
    let segments =
        fs::read_dir("/dev/shm").unwrap().flatten().filter_map(|it| it.file_name().into_string().ok());
    let makers = segments.filter_map(|name| Some(name.strip_prefix("torch_")?.split('_').next()?.to_owned()));
    let ours = desk.read("pids");
    assert_eq!(Vec::from_iter(makers.filter(|pid| ours.lines().any(|it| it == pid))), [""; 0]);
}

#[test]
fn a_real_model_that_fails_only_in_several_processes_is_a_finding_though_its_twin_fails_too() {
    let desk = desk();
    let edit = "import torch.distributed as dist\ndef edit(model):\n    assert not (WHEN)\n";
    let layout = "layout = { way = 'offload', to = 'cpu' }\nmodel.source = 'offcheck.models.sample:model'";
    let case =
        format!("format = 1\nranks = 2\n[real]\n{layout}\nsurgery = 'edit.py:edit'\nsteps = ['surgery']");
    desk.write("case.toml", &case);
    for (when, status, words) in [
        ("dist.is_initialized() and dist.get_rank()", 1, "AssertionError"),
        ("True", 3, "even without offloading"),
    ] {
        desk.write("edit.py", &edit.replace("WHEN", when));
        let said = desk.offcheck("replay ranks.py case.toml --devices cpu --no-scripts --out out", status);
        assert_has(&said, &[words]);
    }
}

#[test]
fn a_case_is_reduced_to_one_process_if_its_bug_needs_no_more() {
    let desk = desk();
    desk.write("case.toml", &case("zeroes", ""));
    desk.offcheck("reduce ranks.py case.toml --devices cpu --out small.toml", 0);
    let small = desk.read("small.toml");
    assert!(small.contains("zeroes") && !small.contains("ranks") && !small.contains("late"), "{small}");
}

#[test]
fn compressed_tensors_runs_in_two_processes_and_its_script_starts_them() {
    let desk = Desk::new();
    let file = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../corpora/compressed-tensors/ct-ranks-view-offset-lost.toml"
    );
    let said = desk.offcheck(&format!("replay compressed-tensors {file} --out out"), 1);
    assert_has(&said, &["a.weight on rank 1: expected"]);
    let script = desk.json("out/report.json")["findings"][0]["script"].as_str().unwrap().to_owned();
    let script = desk.read(&format!("out/{script}"));
    assert!(script.contains("init_process_group") && !script.contains("adapter"), "{script}");
}

#[rstest]
#[case(&format!("run {QUICK} --ranks 2"), "it takes a Python adapter")]
#[case(&format!("run {TOY} --ranks 2"), "does not say `ranks = True`")]
#[case("run ranks.py --ranks 9", "1..=8")]
#[case("run ranks.py --ranks 2 --program x.py", "cannot be used with")]
fn what_cannot_have_those_ranks_is_refused(#[case] line: &str, #[case] why: &str) {
    assert_has(&desk().offcheck(line, 2), &[why]);
}

#[rstest]
#[case("ranks = 9", "", "`ranks` is from 1 to 8")]
#[case("sliced = true", "", "`sliced` needs `ranks = 2`")]
#[case("ranks = 2", "late = 2,", "`late` is a rank, from 0 to 1")]
#[case("ranks = 2\nplaceholders = 'Other_Dtype'", "module = 'a',", "the first step is a `dispatch`")]
fn a_case_that_misuses_ranks_says_how(#[case] top: &str, #[case] keys: &str, #[case] why: &str) {
    let text = format!("format = 1\n{top}\n{LAYER}\nsteps = [{{ {keys} op = 'offload' }}]");
    assert_has(&text.parse::<offcheck::Case>().unwrap_err().to_string(), &[why]);
}

#[test]
fn deep_compressed_tensors_is_green_in_several_processes() {
    Desk::new().offcheck("run compressed-tensors --ranks 2 --cases 500 --seed 1 --out out", 0);
}

#[test]
fn deep_llm_compressor_saves_the_same_checkpoint_in_several_processes() {
    let desk = Desk::new();
    desk.offcheck("run llm-compressor --model type:llama --ranks 2 --option gptq --cases 2 --out out", 0);
    assert_eq!(desk.json("out/report.json")["clauses"]["round-trip.saved"]["status"], "held");
}
