//! A backend that is hardly put to the test does not pass.

use serde_json::json;

use crate::support::{Desk, TOY, assert_has};

/// The toy, which answers in its first case and gives a new reason for declining each of the others.
const DECLINES: &str = r#"
from offcheck import Adapter, Declined

class Declines(Adapter):
    claims = ("map-valid.covers", "accepts-valid")
    first, calls = None, 0

    def infer_map(self, model):
        self.first, self.calls = model if self.first is None else self.first, self.calls + 1
        if model is not self.first:
            raise Declined(f"not call {self.calls}")
        return {"": "cpu"}
"#;

#[test]
fn a_run_that_is_nearly_all_declined_has_no_verdict() {
    let desk = Desk::new();
    desk.write("toy.py", DECLINES);
    let said = desk.offcheck(&format!("run {TOY} --cases 80"), 3);
    let report = desk.json("out/report.json");
    let declined = report["declined_cases"].as_u64().unwrap();
    assert!((61..80).contains(&declined), "{declined}");
    assert_eq!(report["clauses"]["map-valid.covers"], json!({ "status": "held", "exercised": 1 }));
    assert_has(
        &said,
        &[&format!("{declined} declined cases"), "no verdict, as the adapter declined most cases"],
    );
}

#[test]
fn an_adapter_that_declines_a_plain_forward_is_told_just_that() {
    let desk = Desk::new();
    let declines = "\n    def before_forward(self, model):\n        raise Declined('never')\n";
    desk.write("toy.py", &format!("{DECLINES}{declines}"));
    assert_has(&desk.offcheck(&format!("run {TOY}"), 3), &["declines to run a plain model", "never"]);
}

const NO_OP: &str = r#"
from offcheck import Adapter

class Noop(Adapter):
    claims = ("same-output", "same-state", "accepts-valid", "round-trip.state")
    rejects = ("start-on-device",)

    def offload(self, model, module, to, device, layout):
        pass

    def read_state(self, model):
        return model.state_dict()

    def stored(self, model, tensor):
        return None
"#;
const SIMULATED: &str = "toy.py --jobs 1 --seed 1 --out out";

#[test]
fn an_adapter_that_offloads_nothing_neither_passes_nor_is_certified() {
    let desk = Desk::new();
    desk.write("toy.py", NO_OP);
    assert_has(&desk.offcheck(&format!("run {SIMULATED} --cases 60"), 3), &["no step was seen to offload"]);
    assert_eq!(desk.json("out/report.json")["clauses"]["round-trip.state"]["status"], "not-exercised");
    assert_has(
        &desk.offcheck(&format!("certify {SIMULATED} --exercises 2 --time 3"), 3),
        &["No certificate"],
    );
    desk.write(
        "case.toml",
        "format = 1\nmodules = [{ path = 'a', kind = 'linear' }]\nsteps = [{ op = 'offload' }]",
    );
    assert_has(&desk.offcheck("replay toy.py case.toml", 3), &["exercises nothing"]);
}

#[test]
fn a_map_that_is_always_the_first_device_is_not_certified() {
    let desk = Desk::new();
    let first =
        "str(next(iter((*model.parameters(), *model.buffers(), __import__('torch').ones(1)))).device)";
    desk.write("toy.py", &crate::support::ADAPTER.replace(r#""cpu""#, first));
    let line =
        format!("TOY_CLAIMS='map-valid.covers map-valid.matches' certify {SIMULATED} --exercises 5 --time 3");
    assert_has(&desk.offcheck(&line, 3), &["a constant answer would have too: map-valid.matches"]);
    assert_eq!(desk.json("out/report.json")["clauses"]["map-valid.matches"]["status"], "not-exercised");
}

#[test]
fn a_library_that_only_offloads_reaches_the_level_and_the_line_says_on_how_little() {
    let desk = Desk::new();
    desk.write("toy.py", include_str!("toys/offloads.py"));
    let said = desk.offcheck(&format!("certify {SIMULATED} --exercises 10 --level offload"), 0);
    let cases = &desk.json("out/certificate.json")["cases"];
    assert_has(&said, &["level offload, no known", &format!("after {cases} cases with --exercises 10.")]);
}
