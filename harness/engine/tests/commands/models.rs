//! `--model` and `--surgery`, on small models that a function gives, and generated models.

use serde_json::{Value, json};

use crate::support::{Desk, assert_has};

const OFFLOADS: &str = include_str!("toys/offloads.py");
const MODELS: &str = include_str!("toys/models.py");
const KINDS: &str = include_str!("toys/kinds.py");
const OWN_STEP: &str = include_str!("../../../../examples/own_step.py");

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("m.py", MODELS);
    desk.write(
        "offloads.py",
        &OFFLOADS.replace("    rejects =", "    accepts = ('ancestor-hook',)\n    rejects ="),
    );
    desk
}

/// Runs a command whose last argument is a folder, and returns what it said and the report there.
fn run(desk: &Desk, line: &str, status: i32) -> (String, Value) {
    let said = desk.offcheck(&format!("run {line} --seed 1 --out out"), status);
    (said, desk.json("out/report.json"))
}

#[test]
fn one_cause_in_two_models_is_one_finding_that_says_where_and_can_be_excused() {
    let desk = desk();
    let models = "accelerate --devices cpu --cases 2 --model m.py:Peeks --model m.py:PeeksToo --model m.py:Sound --jobs 1";
    let (said, report) = run(&desk, &format!("{models} --no-known --verbose"), 1);
    let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{said}") };
    assert_eq!(finding["models"], json!(["m.py:Peeks", "m.py:PeeksToo"]));
    let site = &finding["site"];
    assert_eq!((&site["offloaded"], &site["tensor"]), (&json!(["middle"]), &json!("middle.bias")));
    assert_eq!((&site["architecture"], &site["line"]["line"]), (&json!("Peeks"), &json!(24)));
    assert_eq!(report["models"]["m.py:Sound"]["status"], "held");
    assert_eq!(report["models"]["m.py:Peeks"]["status"], "violated");
    for page in [said, desk.read("out/summary.md"), desk.read("out/report.html")] {
        assert_has(&page, &["dispatch disk", "raises", "1 held, 2 violated", "m.py:24, in Peeks.forward"]);
    }
    let script = desk.read(&format!("out/{}", finding["script"].as_str().unwrap()));
    assert!(!script.contains("import offcheck") && !script.contains("from offcheck"), "{script}");
    let replay = format!(
        "replay accelerate --devices cpu --no-scripts --out again out/{}",
        finding["case"].as_str().unwrap()
    );
    assert_has(&desk.offcheck(&replay, 1), &["middle.bias"]);

    desk.write("known.toml", "format = 1\n");
    run(&desk, &format!("{models} --no-scripts --update-known known.toml"), 0);
    let (_, report) = run(&desk, &format!("{models} --known known.toml"), 0);
    assert_eq!(report["findings"][0]["known"], true);
    desk.write("m.py", &MODELS.replace("x + self.middle.bias", "self.middle(x)"));
    assert_has(&run(&desk, &format!("{models} --known known.toml"), 1).0, &["Stale known failure"]);
}

#[test]
fn only_what_holds_to_the_end_once_its_blocks_are_loaded_whole_is_an_advisory() {
    let line =
        "accelerate --devices cpu --cases 1 --no-scripts --no-known --jobs 1 --model m.py:PeeksInBlock";
    let (said, report) = run(&desk(), &format!("{line} --model m.py:CountsInBlock --model m.py:Opaque"), 1);
    let wrong =
        report["findings"].as_array().unwrap().iter().filter(|it| it["clause"] == "same-output.values");
    let mut models: Vec<_> = wrong.map(|it| it["models"].to_string()).collect();
    models.sort();
    assert_eq!(models, [r#"["m.py:CountsInBlock"]"#, r#"["m.py:Opaque"]"#], "{said}");
    assert_eq!(report["advisories"][0]["site"]["tensor"], "block.middle.bias", "{said}");
}

#[test]
fn deep_a_model_that_cannot_be_judged_is_skipped_with_its_reason_and_the_run_goes_on() {
    let desk = desk();
    // Apart, so that a slow machine cannot reach the one limit before the other.
    for (limit, skips) in [
        ("--step-timeout 10", &[("crashes", "SIGABRT"), ("hangs", "no reply"), ("wavers", "itself")][..]),
        ("--step-timeout 300 --memory-limit 1500", &[("grows", "MiB")]),
    ] {
        let models: String = skips.iter().map(|(name, _)| format!(" --model m.py:{name}")).collect();
        let (said, report) =
            run(&desk, &format!("offloads.py --devices cpu --jobs 1 {limit}{models} --model m.py:Sound"), 3);
        for (name, why) in skips {
            let model = &report["models"][format!("m.py:{name}")];
            assert_eq!(model["status"], "skipped", "{said}");
            assert_has(model["reason"].as_str().unwrap(), &[why]);
        }
        assert_eq!(report["models"]["m.py:Sound"]["status"], "held");
        assert_eq!(report["findings"], json!([]));
    }
}

#[test]
fn an_edit_is_lost_holds_or_gets_no_verdict() {
    let desk = desk();
    let edit = |name: &str, status| {
        run(&desk, &format!("offloads.py --devices cpu --model m.py:Sound --surgery m.py:{name}"), status)
    };
    let (said, report) = edit("in_slot", 1);
    assert_eq!(report["models"]["m.py:Sound"]["layouts"]["offload cpu"], "lost", "{said}");
    assert_eq!(report["findings"][0]["site"]["tensor"], "middle.weight");
    assert_has(
        &said,
        &["At fault: your code, at m.py:", "model.middle.weight.data.mul_(2)", "docs/models.md"],
    );
    assert!(report["findings"][0]["script"].is_string());
    let (said, report) =
        run(&desk, "offloads.py --devices cpu --model m.py:Spare --surgery m.py:in_spare", 1);
    assert_eq!(report["findings"][0]["clause"], "same-state.values", "{said}");
    assert!(report["findings"][0]["script"].is_string());
    edit("swap", 0);
    assert_has(&edit("nothing", 3).0, &["the edit changes nothing even without offloading"]);
}

#[test]
fn deep_a_step_of_an_adapters_own_holds_and_a_bug_planted_in_it_is_found() {
    let desk = desk();
    desk.write("own.py", OWN_STEP);
    let (said, report) = run(&desk, "own.py --cases 2 --jobs 1", 0);
    let sample = report["models"].as_object().unwrap().values().next().unwrap();
    assert_eq!(sample["layouts"]["then halve-biases"], "held", "{said}");
    desk.write("own.py", &OWN_STEP.replace("if has_offloaded_params(layer):", "if False:"));
    let (said, report) = run(&desk, "own.py --cases 2 --jobs 1", 1);
    assert_has(&said, &["halve-biases", "the values that it was loaded with"]);
    assert!(report["findings"][0]["script"].is_string());
}

#[test]
fn shards_merge_into_the_whole_run() {
    let desk = desk();
    let line = "run offloads.py --devices cpu --seed 1 --jobs 1 --no-scripts --model m.py:Peeks --model m.py:PeeksToo";
    (1..=2).for_each(|index| drop(desk.offcheck(&format!("{line} --shard {index}/2 --out {index}"), 1)));
    assert_eq!(desk.json("1/report.json")["models"].as_object().unwrap().len(), 1);
    desk.offcheck("merge 1 2 --out out", 1);
    let report = desk.json("out/report.json");
    assert_eq!(report["models"].as_object().unwrap().len(), 2);
    assert_eq!(report["findings"].as_array().unwrap().len(), 1);
    assert_eq!(report["findings"][0]["models"], json!(["m.py:Peeks", "m.py:PeeksToo"]));
}

#[test]
fn a_baseline_excuses_only_what_it_fails_too() {
    let desk = desk();
    desk.write("old/offloads.py", &desk.read("offloads.py"));
    let line = "offloads.py --devices cpu --jobs 1 --no-scripts --baseline old --model m.py:Peeks --model m.py:Sound";
    let (_, report) = run(&desk, line, 0);
    assert_eq!(report["findings"][0]["known"], true);
    desk.write(
        "offloads.py",
        &desk
            .read("offloads.py")
            .replace("value.detach().to(device)", "value.detach().to(device).half().float()"),
    );
    let (said, report) = run(&desk, line, 1);
    assert_eq!(report["findings"][0]["passes_on"], "old", "{said}");
    assert_has(&said, &[".half().float()"]);
}

#[test]
fn deep_bad_input_is_refused_with_its_cause() {
    let desk = desk();
    for (arguments, message) in [
        ("cmd:true --model m.py:Sound", "needs a Python adapter"),
        ("offloads.py --surgery m.py:swap", "--model"),
        ("offloads.py --model m.py:Absent", "has no function `Absent`"),
        ("offloads.py --model m.py", "m.py:function"),
        ("offloads.py --model m.py:Sound --surgery m.py:crashes", "must take the model"),
        ("accelerate --model m.py:Sound --map \"{'frist': 'disk'}\"", "did you mean `first`?"),
        ("accelerate --model m.py:Sound --map \"{'first': 'disk'}\"", "no key covers `last.bias`"),
        (
            "accelerate --model m.py:Tied --map \"{'first': 'disk', 'middle': 'cpu', 'last': 'cpu'}\"",
            "which are tied",
        ),
    ] {
        let line = format!("run {arguments} --devices cpu --out out");
        assert_has(&desk.offcheck(&line, 2), &[message]);
    }
}

/// Each mutant of `toys/kinds.py`, the step that shows it, the clause that it then breaks, and the kinds that catch it.
const MUTANTS: [(&str, &str, &str, &str); 11] = [
    (
        "MakesPlainParameters",
        "remove",
        "same-state.metadata",
        "parameter-subclass +_is_hf_initialized +_no_weight_decay +note",
    ),
    (
        "RoundsInnerTensors",
        "remove",
        "clean-removal.plain",
        "wrapper-subclass torchao-int8 torchao-dynamic torchao-int4 torchao-float8",
    ),
    ("KeepsOnlyData", "remove", "clean-removal.plain", "bnb-int8 bnb-4bit"),
    ("FreesEveryTensor", "remove", "clean-removal.plain", "tensor-attribute"),
    ("ReadsOnlyParameters", "read-state", "round-trip.state", "extra-tensor extra-state"),
    (
        "LoadsOnlyWeightsAndBiases",
        "remove",
        "clean-removal.plain",
        "parametrized weight-norm parameter-list parameter-dict",
    ),
    ("CopiesEachName", "remove", "clean-removal.ties", "view-slices view-row tie"),
    ("TakesAnAddressForATie", "forward", "same-output.values", "view-transposed"),
    ("RefusesWhatIsNoModule", "forward", "accepts-valid.no-error", "empty-children"),
    ("TurnsTheCompilerOff", "forward", "accepts-valid.no-error", "compile-fullgraph"),
    (
        "TurnsTheCompilerOff",
        "forward",
        "same-output.values",
        "compile-whole compile-in-place compile-forward compile-blocks compile-blocks-in-place",
    ),
];

#[test]
fn each_kind_catches_a_mutant_that_a_plain_model_does_not() {
    let (desk, mut expected) = (Desk::new(), Vec::new());
    desk.write("kinds.py", KINDS);
    let mut add = |way: &str, kind: &str, step: &str, broken: Option<&'static str>| {
        let (layer, steps) = match kind {
            _ if kind.starts_with("compile") => ("plain".to_owned(), json!([kind, step])),
            _ if kind.starts_with('+') => (format!("plain {kind}"), json!([step])),
            _ => (kind.to_owned(), json!([step])),
        };
        let model = format!("{{ source = 'generated', blocks = 1, block = ['{layer}'] }}");
        let file = format!("cases/{way}-{kind}.toml");
        desk.write(
            &file,
            &format!("format = 1\n[real]\nlayout.way = '{way}'\nsteps = {steps}\nmodel = {model}"),
        );
        expected.push((file, broken));
    };
    for (mutant, step, clause, kinds) in MUTANTS {
        add(mutant, "plain", step, None);
        for kind in kinds.split(' ') {
            add("Sound", kind, step, None);
            add(mutant, kind, step, Some(clause));
        }
    }
    let said = desk.offcheck("replay kinds.py cases --devices cpu --same-process --no-scripts --out out", 1);
    let report = desk.json("out/report.json");
    let wrong = expected.iter().filter_map(|(file, broken)| {
        let replayed = report["replays"].as_array().unwrap().iter().find(|it| it["file"] == **file);
        let right = replayed.is_some_and(|it| it["skipped"].is_null() && it["broken"][0].as_str() == *broken);
        (!right).then(|| format!("{file}: {replayed:?}"))
    });
    assert_eq!(Vec::from_iter(wrong), [""; 0], "{said}");
}

#[test]
fn a_default_search_has_generated_models_if_the_adapter_opts_in() {
    let desk = desk();
    let opted = "    generated_models = {'it is a toy': '!resident'}\n    rejects =";
    desk.write("offloads.py", &OFFLOADS.replace("    rejects =", opted));
    let (said, report) =
        run(&desk, "offloads.py --devices cpu --jobs 1 --cases 200 --no-scripts --verbose", 0);
    assert_eq!(report["cases"], 200);
    assert_eq!(report["models"]["generated"]["generated"]["judged"], 4);
    assert_has(&said, &["4 generated models, 0 skipped", "No generated model had"]);
}
