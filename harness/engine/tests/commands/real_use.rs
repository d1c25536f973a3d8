//! Real models, as people run them.

use serde_json::Value;

use crate::support::{Desk, assert_has};

const OFFLOADS: &str = include_str!("toys/offloads.py");

fn run(desk: &Desk, line: &str, status: i32) -> (String, Value) {
    let said = desk.offcheck(&format!("{line} --seed 1 --jobs 1 --no-scripts --out out"), status);
    (said, desk.json("out/report.json"))
}

fn steps_of(report: &Value) -> Vec<String> {
    let last = |it: &Value| it["steps"].as_array().unwrap().last().unwrap().as_str().unwrap().to_owned();
    let mut steps = Vec::from_iter(report["findings"].as_array().unwrap().iter().map(last));
    steps.sort();
    steps.dedup();
    steps
}

#[test]
fn training_mode_and_another_method_are_tried_unless_steps_are_given() {
    let desk = Desk::new();
    desk.write("m.py", include_str!("toys/models.py"));
    desk.write(
        "offloads.py",
        &OFFLOADS.replace("    rejects =", "    accepts = ('ancestor-hook',)\n    rejects ="),
    );
    let line = "run offloads.py --devices cpu --model m.py:PeeksAside";
    let (said, report) = run(&desk, line, 1);
    assert_eq!(steps_of(&report), ["forward method=summarise", "forward training"], "{said}");
    let (said, report) = run(&desk, &format!("{line} --steps forward"), 0);
    assert_eq!(report["models"]["m.py:PeeksAside"]["steps"], serde_json::json!(["forward"]), "{said}");
    let (said, _) = run(&desk, &format!("{line} --option method=absent --cases 1"), 3);
    assert_has(&said, &["no verdict", "method=absent"]);
}

#[test]
fn budgets_are_for_the_full_size_and_a_finding_says_which_meet_it() {
    let desk = Desk::new();
    desk.write("mine/config.json", r#"{"model_type": "llama"}"#);
    let line = "run transformers --model mine --max-memory 0=10GiB,1=40GiB --option assistant=other-gpu";
    let (said, report) = run(&desk, &format!("{line} --steps generate"), 1);
    assert_eq!(report["findings"][0]["cause"], "tf-assistant-shares-processors", "{said}");
    assert_eq!(steps_of(&report), ["generate assistant=other-gpu"], "{said}");
    assert_has(&said, &["the planner meets it with", "--max-memory 0="]);
}

#[test]
fn each_form_of_a_checkpoint_is_loaded_with_each_option() {
    let desk = Desk::new();
    let adapter = r#"
from offcheck import Way
from offcheck.adapters.transformers import Transformers
from offcheck.adapters.transformers.real import with_map

def load(cls, checkpoint, dtype, device_map, folder, options):
    if options and "CausalLM" not in cls.__name__:
        device_map = "nowhere"
    return with_map(cls, checkpoint, dtype, device_map, folder, options)

class Mine(Transformers):
    name = "mine"
    ways = [Way("map", load, options=["offload_buffers"])]
"#;
    desk.write("mine.py", adapter);
    let (said, _) = run(&desk, "run mine.py --devices cpu --model type:llama --steps forward", 1);
    assert_has(&said, &["raises ValueError", "offload_buffers, loaded_as=base"]);
}
