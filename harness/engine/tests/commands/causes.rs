//! Which cases a search takes, and what it keeps of bugs that look like one.

use crate::support::{ADAPTER, Desk, TOY, assert_has};

/// One needs a saved buffer far down, which is no feature. The other needs one with an odd shape.
const TWO_BUGS: &str = "any(name.count('.') > 1 or each.dim() != 1 for name, each in model.named_buffers() \
                        if name in model.state_dict())";
const WITH_BUFFERS: &str = "Adapter):
    def add_tensor(self, model, tensor, new, persistent):
        model.a.register_buffer('b', new)
";

#[test]
fn a_second_bug_that_the_first_seems_to_explain_is_listed_with_it() {
    let desk = Desk::new();
    desk.write("toy.py", &ADAPTER.replace("list(model.buffers())", TWO_BUGS));
    let said = desk.offcheck(
        &format!("TOY_BUG=1 run {} --cases 600 --no-scripts --verbose", TOY.replace("--seed 1", "--seed 4")),
        1,
    );
    let report = desk.json("out/report.json");
    let findings = report["findings"].as_array().unwrap();
    let first =
        findings.iter().find(|it| it["needs"] == serde_json::json!(["buffer", "infer-map"])).expect(&said);
    let alike = first["alike"].as_array().expect(&said);
    let second = alike.iter().find(|it| it["needs"].as_array().unwrap().len() > 2).expect(&said);
    let case = second["case"].as_str().unwrap();
    assert_has(&desk.read(&format!("out/{case}")), &["shape = ["]);
    let name = case.trim_start_matches("findings/");
    [said, desk.read("out/report.html")].iter().for_each(|text| assert_has(text, &[name]));
}

#[test]
fn the_advisories_of_one_clause_are_reduced_and_told_apart() {
    let desk = Desk::new();
    let two_wastes = "list(model.buffers()) or any(type(it).__name__ == 'Conv1d' for it in model.modules())";
    let advised = "advisories = ('accepts-valid.no-error',)\n    claims";
    desk.write("toy.py", &ADAPTER.replace("list(model.buffers())", two_wastes).replace("claims", advised));
    desk.offcheck(&format!("TOY_BUG=1 run {TOY} --cases 150"), 0);
    let report = desk.json("out/report.json");
    let advisories = report["advisories"].as_array().unwrap();
    for need in ["buffer", "conv1d"] {
        let its = advisories.iter().find(|it| it["needs"] == serde_json::json!([need, "infer-map"]));
        let its = its.unwrap_or_else(|| panic!("no {need} in {advisories:?}"));
        assert_eq!((&its["reduced"], &its["modules"]), (&true.into(), &1.into()));
    }
    let share = |run: &str, all: &str| {
        let [run, all] = [run, all].map(|key| report["combinations"][key].as_f64().unwrap());
        run / all
    };
    assert!(
        0.0 < share("triples_run", "triples")
            && share("triples_run", "triples") < share("pairs_run", "pairs")
    );
    assert_has(&desk.read("out/summary.md"), &["% of the pairs"]);
}

#[test]
fn a_habit_that_a_library_leaves_hides_no_bug_of_a_later_step() {
    let desk = Desk::new();
    let habit = "        usual(list(model.buffers()), 'infer', 'have buffers')\n        if os.environ";
    desk.write(
        "toy.py",
        &format!(
            "from offcheck.promises import usual\n{}",
            ADAPTER.replace("        if os.environ", habit).replace("Adapter):\n", WITH_BUFFERS)
        ),
    );
    let steps = "{ op = 'infer-map' }, { op = 'add-tensor', tensor = { path = 'a.b', role = 'buffer' } }, { op = 'infer-map' }";
    desk.write(
        "case.toml",
        &format!("format = 1\nmodules = [{{ path = 'a', kind = 'linear' }}]\nsteps = [{steps}]"),
    );
    desk.offcheck("TOY_BUG=1 replay toy.py case.toml --devices cpu --no-scripts --out out", 1);
    let report = desk.json("out/report.json");
    assert_eq!((&report["advisories"][0]["step"], &report["findings"][0]["step"]), (&1.into(), &3.into()));
    assert_has(&report["advisories"][0]["reason"].to_string(), &["`infer` should have buffers"]);
}

#[test]
fn deep_a_search_with_no_number_of_cases_takes_more_small_ones() {
    let desk = Desk::new();
    let modules_a_case = |budget: &str| {
        desk.offcheck(&format!("run {TOY} {budget}"), 0);
        let report = desk.json("out/report.json");
        report["modules"].as_f64().unwrap() / report["cases"].as_f64().unwrap()
    };
    let (timed, counted) = (modules_a_case("--time 5"), modules_a_case("--time 100 --cases 300"));
    assert!(timed < 0.9 * counted, "{timed} and {counted}");
}
