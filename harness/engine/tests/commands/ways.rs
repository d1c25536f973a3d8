//! A user's adapter that lists its own ways to offload a real model.

use rstest::rstest;

use crate::support::{Desk, assert_has};

const LOADER: &str = include_str!("toys/loader.py");

#[rstest]
#[case::sound("None", None, "held")]
#[case::wrong_values("'zeroes'", Some("same-output.values"), "silently gives wrong results")]
#[case::broken_promise(
    "'forgets'",
    Some("accepts-valid.no-error"),
    "`from_pretrained` should record the map"
)]
fn a_loader_is_tested_on_a_real_model(#[case] bug: &str, #[case] clause: Option<&str>, #[case] text: &str) {
    let desk = Desk::new();
    desk.write("loader.py", &LOADER.replace("BUG = None", &format!("BUG = {bug}")));
    let line = "run loader.py --model loader.py:net --devices cpu --jobs 1 --seed 1 --cases 2 --no-scripts";
    let said = desk.offcheck(&format!("{line} --out out"), i32::from(clause.is_some()));
    let report = desk.json("out/report.json");
    assert_eq!(report["findings"][0]["clause"].as_str(), clause, "{said}");
    assert_eq!(report["clauses"]["stays-meta.parameters"]["status"] == "held", bug != "'forgets'", "{said}");
    assert_has(&said, &[text]);
}
