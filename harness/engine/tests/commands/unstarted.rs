//! A command that cannot start still leaves a report for CI to show.

use rstest::rstest;

use crate::support::{Desk, OFFLOADED, QUICK, assert_has};

#[rstest]
#[case::the_worker_dies("run 'cmd:python3 dies.py' --jobs 1", 3, "out of luck")]
#[case::no_adapter("run missing.py", 2, "there is no adapter file")]
#[case::no_known_file("run toy.py --known missing.toml", 2, "missing.toml")]
#[case::no_place_for_known("run toy.py --update-known toy.py/known.toml", 2, "is not a folder")]
#[case::replay("replay 'cmd:python3 dies.py' case.toml", 3, "out of luck")]
#[case::no_case("replay toy.py missing.toml", 2, "missing.toml")]
#[case::certify("certify 'cmd:python3 dies.py' --jobs 1", 3, "out of luck")]
#[case::merge("merge missing", 2, "missing")]
fn the_error_is_in_every_format(#[case] line: &str, #[case] status: i32, #[case] error: &str) {
    let desk = Desk::new();
    desk.write("dies.py", "exit('out of luck')");
    desk.write("case.toml", OFFLOADED);
    desk.offcheck(&format!("{line} --out out"), status);
    for file in ["summary.md", "junit.xml", "report.html"] {
        let text = desk.read(&format!("out/{file}"));
        assert_has(&text, &[error, "no verdict"]);
        assert!(!text.contains("CUDA devices") && !text.contains("made the observations"), "{text}");
    }
    assert_eq!(offcheck::Report::read(&desk.path("out")).unwrap().exit(), offcheck::Exit::Error);
    assert_has(&desk.offcheck("compare out", 2), &["did not start", error]);
}

#[test]
fn an_error_between_the_start_and_the_first_case_is_in_the_report() {
    let desk = Desk::new();
    let entry = "id = 'a'\nversions = '*'\nreason = 'old'\nclauses = []\nwitness = 'gone.toml'";
    desk.write("known.toml", &format!("format = 1\n[[known]]\n{entry}"));
    desk.offcheck(&format!("run {QUICK} --known known.toml --out out"), 2);
    assert_has(&desk.read("out/summary.md"), &["gone.toml"]);
}

#[test]
fn mistakes_cost_no_results_and_leave_no_stray_folder() {
    let desk = Desk::new();
    desk.offcheck(&format!("run {QUICK} --out out"), 0);
    let results = desk.read("out/report.json");
    desk.write("mine/summary.md", "mine");
    for out in ["--out out", "--out out", "--out mine", ""] {
        assert_has(&desk.offcheck(&format!("run missing.py {out}"), 2), &["there is no adapter file"]);
    }
    assert_eq!([desk.read("out/previous-report.json"), desk.read("mine/summary.md")], [&results, "mine"]);
    assert!(!desk.path("offcheck-out").exists());
}
