//! `no-race`, on a correct prefetcher whose options each leave out one of its waits.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Desk, assert_has};

const PREFETCHER: &str = include_str!("toys/prefetcher.py");

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("toy.py", PREFETCHER);
    desk
}

fn case(options: &str) -> String {
    let steps = format!("{{ op = 'offload', device = 0, options = {{ {options} }} }}, {{ op = 'forward' }}");
    format!("format = 1\nmodules = [{{ path = 'a', kind = 'linear' }}]\nsteps = [{steps}]")
}

#[test]
fn each_missing_wait_is_caught_and_nothing_else_is() {
    let desk = desk();
    let said = desk.offcheck("run toy.py --cases 200 --jobs 1 --seed 2 --out out --no-scripts", 1);
    let found = |finding: &Value| {
        let needs = finding["needs"].as_array().unwrap().iter().filter_map(Value::as_str);
        let waits: Vec<_> = needs.filter_map(|need| need.strip_prefix("option:without=")).collect();
        format!("{} {}", finding["clause"].as_str().unwrap(), waits.join(" "))
    };
    let report = desk.json("out/report.json");
    let found: BTreeSet<_> = report["findings"].as_array().unwrap().iter().map(found).collect();
    let expected = [
        "streams wait-for-load",
        "streams wait-for-compute",
        "streams wait-for-write-back",
        "reuse record-for-compute",
        "reuse record-for-write-back",
        "host host-waits",
    ];
    assert_eq!(found, expected.map(|it| format!("no-race.{it}")).into(), "{said}");
}

#[test]
fn a_race_is_named_drawn_and_scripted() {
    let desk = desk();
    desk.write("cases/racy.toml", &case("without = 'wait-for-load'"));
    desk.write("cases/sound.toml", &case(""));
    desk.offcheck("replay toy.py cases --out out", 1);
    let report = desk.json("out/report.json");
    let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_has(
        finding["message"].as_str().unwrap(),
        &["a wait of the default stream of cuda:0 for side stream 1", "in `copy_` (toy.py:"],
    );
    assert_has(finding["subject"].as_str().unwrap(), &["a."]);
    assert_has(&desk.read("out/report.html"), &[r#"<svg class="race""#, ">side stream 1 of cuda:0</text>"]);
    let script = desk.read(&format!("out/{}", finding["script"].as_str().unwrap()));
    assert_has(&script, &["python -m offcheck.simcuda --races THIS_FILE", "BUG: "]);
}

#[test]
fn where_order_is_not_tracked_nothing_is_said_about_races() {
    let desk = Desk::new();
    let adapter = desk.read("toy.py");
    desk.write("toy.py", &format!("{adapter}\nToy.claims = (*Toy.claims, 'no-race')\n"));
    desk.offcheck("run toy.py --devices cpu --cases 20 --jobs 1 --seed 1 --out out", 0);
    assert_eq!(desk.json("out/report.json")["invariants"].get("no-race"), None);
}
