use crate::support::{Desk, QUICK, add_finding, assert_has, report, set_status};

#[test]
fn the_table_tells_the_six_outcomes_apart() {
    let (desk, mut worse) = (Desk::new(), report(1, 1));
    worse["library"]["version"] = "0.9".into();
    set_status(&mut worse, "stays-meta.buffers", "not-claimed");
    set_status(&mut worse, "atomic-commit", "not-claimed");
    set_status(&mut worse, "recovers", "not-exercised");
    add_finding(&mut worse, "fresh", "same-output.values", false);
    add_finding(&mut worse, "old", "same-state.names", true);
    desk.store("better", &report(1, 1));
    desk.store("worse", &worse);
    let rows = [
        "| Invariant | `toy 1.0` | `toy 0.9` |",
        "| `placement` | held | held |",
        "| `stays-meta` | held | partly claimed (1/2) |",
        "| `atomic-commit` | held | not claimed |",
        "| `recovers` | held | not exercised |",
        "| `same-output` | held | **violated** |",
        "| `same-state` | held | **known to fail** |",
        "| Devices | 2 simulated CUDA devices |",
    ];
    assert_has(&desk.offcheck("compare better worse/report.json --markdown", 1), &rows);
    assert_has(
        &desk.offcheck("compare worse --markdown --clauses", 1),
        &["| `stays-meta.buffers` | not claimed |"],
    );
}

#[test]
fn a_backend_is_run_beside_a_stored_report() {
    let desk = Desk::new();
    desk.store("stored", &report(1, 1));
    let said = desk.offcheck(&format!("compare stored {QUICK} --out out"), 0);
    assert_has(&said, &["partly claimed (1/2)", "the CPU"]);
    assert_has(&desk.read("out/compare.md"), &["| Seed | 7 | 1 |", "| Cases | 10 | 20 |"]);
    assert_has(&desk.read("out/2/report.html"), &["frozen-worker 1"]);
}

#[test]
fn a_wrong_item_is_refused_before_anything_runs() {
    let desk = Desk::new();
    assert_has(&desk.offcheck("compare toy.py acelerate --out out", 2), &["did you mean `accelerate`"]);
    assert_has(&desk.offcheck("compare toy.py gone/report.json --out out", 2), &["gone/report.json"]);
    assert!(!desk.path("out").exists());
}
