//! The exit status of a run on real models answers the user's question.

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
    assert_has(&said, &["the known bug tf-rwkv-output", "type:rwkv fails when offloaded"]);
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
