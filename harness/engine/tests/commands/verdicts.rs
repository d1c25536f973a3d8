//! The exit status of a run on real models answers the user's question.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Desk, assert_has};

const OFFLOADS: &str = include_str!("toys/offloads.py");

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("m.py", include_str!("toys/models.py"));
    desk.write("offloads.py", OFFLOADS);
    desk
}

#[track_caller]
fn run(desk: &Desk, line: &str, status: i32) -> (String, Value) {
    let said = desk.offcheck(&format!("{line} --seed 1 --jobs 1 --no-scripts --out out"), status);
    (said, desk.json("out/report.json"))
}

#[test]
fn a_shipped_known_failure_explains_a_named_model_and_does_not_excuse_it() {
    let (said, report) = run(&desk(), "run transformers --devices cpu --model type:rwkv --cases 1", 1);
    let finding = &report["findings"][0];
    assert_eq!((&finding["cause"], &finding["known"]), (&"tf-rwkv-output".into(), &false.into()), "{said}");
    assert_has(
        &said,
        &[
            "(known as tf-rwkv-output)",
            "Keep `attention.output` and `feed_forward.value` loaded",
            "type:rwkv fails when offloaded",
        ],
    );
}

#[test]
fn the_last_bit_of_an_output_counts_in_the_models_own_dtype() {
    let desk = desk();
    let lossy = "(value.detach().view(torch.int16) & ~1).view(value.dtype).to(device)";
    desk.write("offloads.py", &OFFLOADS.replace("value.detach().to(device)", lossy));
    let (said, report) = run(&desk, "run offloads.py --devices cpu --model m.py:halved --cases 1", 1);
    assert_eq!(report["findings"][0]["clause"], "same-output.values", "{said}");
    assert_has(report["findings"][0]["steps"][0].as_str().unwrap(), &["bf16"]);
}

#[test]
fn a_weight_may_come_back_with_other_strides_and_not_with_other_values() {
    let desk = desk();
    for (loaded, status) in
        [("value.detach().contiguous()", 0), ("value.detach().contiguous().half().float()", 1)]
    {
        desk.write("offloads.py", &OFFLOADS.replace("value.detach().to(", &format!("{loaded}.to(")));
        run(&desk, "run offloads.py --devices cpu --model m.py:transposed --cases 1", status);
    }
}

#[test]
fn a_machine_that_computes_otherwise_with_a_mapped_weight_gives_no_verdict() {
    let desk = desk();
    let uneven = "\ntorch.Tensor.__matmul__ = lambda x, w: torch.matmul(x, w) + w.storage_offset()\n";
    desk.write("offloads.py", &format!("{OFFLOADS}{uneven}"));
    let (said, _) = run(&desk, "run offloads.py --devices cpu --model m.py:Sound", 3);
    assert_has(&said, &["depend on where a weight lies"]);
}

#[test]
fn an_edit_that_is_lost_fails_though_the_map_splits_a_block() {
    let desk = desk();
    desk.write("map.json", r#"{"block.first": "cpu", "block.middle": "disk", "block.last": "cpu"}"#);
    let line = "run accelerate --devices cpu --model m.py:SoundBlock --map map.json --surgery m.py:in_block";
    let (said, report) = run(&desk, line, 1);
    assert_eq!(report["models"]["m.py:SoundBlock"]["layouts"]["dispatch given"], "lost", "{said}");
}

#[test]
fn a_fault_a_race_a_leak_and_an_options_bug_are_found_on_a_real_architecture() {
    let desk = desk();
    desk.write("planted.py", include_str!("toys/planted.py"));
    let (said, report) = run(&desk, "run planted.py --model type:llama", 1);
    let found = |finding: &Value| format!("{} {}", finding["clause"], finding["needs"]).replace('"', "");
    let found = BTreeSet::from_iter(report["findings"].as_array().unwrap().iter().map(found));
    let expected = [
        "recovers.forward [forward-fault]",
        "no-race.streams [option:bug,option:bug=race]",
        "bounded-memory.leak [option:bug,option:bug=leak]",
        "same-output.values [option:bug,option:bug=rounds]",
    ];
    expected.iter().for_each(|it| assert!(found.contains(*it), "{it} is not in {found:?}\n{said}"));
    // Where a fault strikes before anything is loaded, nothing stays.
    assert!(
        report["findings"].as_array().unwrap().iter().all(|it| it["site"]["key"] != "recovers.memory"),
        "{said}"
    );
    assert_eq!(report["models"]["type:llama"]["layouts"]["offload cuda"], "held", "{said}");
}

#[test]
fn placement_is_judged_after_an_edit() {
    let desk = desk();
    desk.write(
        "offloads.py",
        &OFFLOADS.replace(r#"*("same-output", "#, r#"*("stays-meta", "same-output", "#),
    );
    let mut expected = Vec::new();
    for (edit, broken) in [
        ("swap", None),
        ("loads_for_good", Some("stays-meta.parameters")),
        ("adds_a_placeholder", Some("same-state.values")),
        ("leaks", Some("bounded-memory.leak")),
        ("hoards", Some("bounded-memory.peak")),
        ("draws", None),
    ] {
        let real = "layout = { way = 'offload', device = 0 }\nmodel.source = 'm.py:Sound'";
        let steps = format!("surgery = 'm.py:{edit}'\nsteps = ['surgery', 'forward']");
        desk.write(&format!("cases/{edit}.toml"), &format!("format = 1\n[real]\n{real}\n{steps}"));
        expected.push((format!("cases/{edit}.toml"), broken));
    }
    let said = desk.offcheck("replay offloads.py cases --same-process --no-scripts --out out", 1);
    let replays = desk.json("out/report.json")["replays"].clone();
    for (file, broken) in expected {
        let replayed = replays.as_array().unwrap().iter().find(|it| it["file"] == *file).unwrap();
        assert_eq!(
            (&replayed["skipped"], replayed["broken"][0].as_str()),
            (&Value::Null, broken),
            "{file}\n{said}"
        );
    }
}

#[test]
fn an_edit_that_differs_from_itself_gets_no_verdict() {
    let (said, _) =
        run(&desk(), "run offloads.py --devices cpu --model m.py:Sound --surgery m.py:wavers_in_edit", 3);
    assert_has(&said, &["surgery differs from itself"]);
}

#[test]
fn a_library_that_offloads_nothing_fails() {
    let desk = desk();
    desk.write("offloads.py", &OFFLOADS.replace("attach(each, device, hosted)", "each.to(device)"));
    let (said, report) = run(&desk, "run offloads.py --model m.py:Sound --cases 1", 1);
    assert_eq!(report["findings"][0]["clause"], "placement.parameters", "{said}");
}

#[test]
fn a_baseline_notices_a_deleted_file_and_a_model_that_can_no_longer_be_built() {
    let desk = desk();
    let adapter = "import lib\nclass Mine(lib.Toy):\n    name = 'lib'\n";
    desk.write("adapter.py", &format!("import sys\nsys.path.insert(0, 'new')\n{adapter}"));
    ["old", "new"].iter().for_each(|it| desk.write(&format!("{it}/lib/__init__.py"), OFFLOADS));
    desk.write("old/lib/layers.py", "def width():\n    return 4\n");
    let lazy = "class Net(nn.Linear):\n    def forward(self, x):\n        import lib.layers\n        return super().forward(x)\n";
    desk.write("net.py", &format!("import torch\nfrom torch import nn\n{lazy}def net():\n    return Net(4, 4), {{'x': torch.ones(4)}}\n"));
    let (said, report) = run(&desk, "run adapter.py --devices cpu --model net.py:net --baseline old", 3);
    assert_has(&said, &["a regression: a case that the baseline old passes"]);
    assert_eq!(report["change"]["not_followed"], 1, "{said}");
}

#[test]
fn a_layout_that_is_now_declined_hides_no_regression_in_a_later_one() {
    let desk = desk();
    desk.write("old/offloads.py", OFFLOADS);
    let worse = "if str(device) != 'cpu': raise offcheck.Declined('not there')\n        raise RuntimeError";
    desk.write("offloads.py", &format!("import offcheck\n{}", OFFLOADS.replace("hosted = {}", worse)));
    let (said, report) = run(&desk, "run offloads.py --model m.py:Sound --steps forward --baseline old", 1);
    assert_has(&said, &["is now declined", "not there", "raises RuntimeError"]);
    assert_eq!(report["errors"].as_array().unwrap().len(), 1, "{said}");
}
