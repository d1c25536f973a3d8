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
        &[&format!("{declined} of 80 cases"), "no verdict, as the adapter declined most cases"],
    );
}

#[test]
fn an_adapter_that_declines_a_plain_forward_is_told_just_that() {
    let desk = Desk::new();
    let declines = "\n    def before_forward(self, model):\n        raise Declined('never')\n";
    desk.write("toy.py", &format!("{DECLINES}{declines}"));
    assert_has(&desk.offcheck(&format!("run {TOY}"), 3), &["declines to run a plain model", "never"]);
}
