use serde_json::{Value, json};

use crate::support::{Desk, QUICK, WORKER, add_finding, assert_has, report, set_status};

type Change = fn(&mut Value);

#[test]
fn tallies_add_up_and_duplicates_keep_their_smallest_case() {
    let (desk, mut one, mut two) = (Desk::new(), report(1, 2), report(2, 2));
    set_status(&mut one, "recovers", "not-exercised");
    add_finding(&mut one, "large", "same-output.values", false)["modules"] = 9.into();
    add_finding(&mut two, "small", "same-output.values", false);
    add_finding(&mut two, "unlike", "same-output.values", false)["needs"] = json!(["buffer"]);
    add_finding(&mut one, "old", "same-state.names", true);
    add_finding(&mut two, "old", "same-state.names", true);
    desk.store("one", &one);
    desk.store("two", &two);
    desk.write("two/findings/small.earlier/000.toml", "earlier");
    desk.offcheck("merge two one/report.json --out all", 1);

    let all = desk.json("all/report.json");
    let totals = json!([all["complete"], all["cases"], all["cases_digest"], all["operations"], all["shard"]]);
    assert_eq!(totals, json!([true, 20, "0000000000000002", { "dispatch": 24 }, null]));
    assert_eq!(all["invariants"]["recovers"], json!({ "status": "held", "exercised": 10 }));
    let causes: Value =
        all["findings"].as_array().unwrap().iter().map(|f| json!([f["cause"], f["count"]])).collect();
    assert_eq!(causes, json!([["small", 4], ["unlike", 2], ["old", 4]]));
    assert_eq!(all["findings"][0]["replay"], "offcheck replay toy.py all/findings/small.toml");
    assert_eq!(desk.read("all/findings/small.py"), "# findings/small.py of two\n");
    assert_eq!(desk.read("all/findings/small.earlier/000.toml"), "earlier");
}

#[test]
fn a_finding_that_needs_more_is_counted_with_one_from_an_earlier_case() {
    for (found_after, expected) in [(9, json!([["wide", 4]])), (1, json!([["wide", 2], ["narrow", 2]]))] {
        let (desk, mut one, mut two) = (Desk::new(), report(1, 2), report(2, 2));
        add_finding(&mut one, "wide", "same-output.values", false)["found_after_cases"] = 5.into();
        let narrow = add_finding(&mut two, "narrow", "same-output.values", false);
        (narrow["needs"], narrow["found_after_cases"]) = (json!(["tie", "buffer"]), found_after.into());
        desk.store("one", &one);
        desk.store("two", &two);
        desk.offcheck("merge one two --out all", 1);
        let all = desk.json("all/report.json");
        let causes: Value =
            all["findings"].as_array().unwrap().iter().map(|f| json!([f["cause"], f["count"]])).collect();
        assert_eq!(causes, expected);
    }
}

#[test]
fn a_missing_or_incomplete_shard_gives_no_verdict() {
    let (desk, mut cut_short) = (Desk::new(), report(2, 2));
    cut_short["complete"] = false.into();
    desk.store("one", &report(1, 2));
    desk.store("two", &cut_short);
    for (shards, problem) in [("one", "shard 2/2 is missing"), ("one two", "shard 2/2 is incomplete")] {
        assert_has(&desk.offcheck(&format!("merge {shards} --out all"), 3), &[problem]);
        assert_eq!(desk.json("all/report.json")["complete"], false);
    }
}

#[test]
fn a_good_shard_does_not_make_up_for_one_that_did_not_do_its_share() {
    let idle: Change = |report| {
        let clauses = report["clauses"].as_object_mut().unwrap();
        clauses.values_mut().for_each(|tally| *tally = json!({ "status": "not-exercised", "exercised": 0 }));
    };
    let failed_fast: Change = |report| {
        report["cases"] = 3.into();
        add_finding(report, "new", "same-state.names", false);
    };
    let changes: [(Change, i32, &str); 6] = [
        (|_| {}, 0, "PASSED"),
        (|report| report["cases"] = 9.into(), 3, "shard 2/2 is incomplete: it ran 9 of its 10 cases"),
        (
            |report| report["declined_cases"] = 10.into(),
            3,
            "shard 2/2 has no verdict, as the adapter declined",
        ),
        (idle, 3, "shard 2/2 has no verdict, as nothing was exercised"),
        (|report| report["errors"] = json!(["it broke"]), 3, "shard 2/2: it broke"),
        (failed_fast, 1, "1 new finding, incomplete"),
    ];
    let (desk, mut one, mut two) = (Desk::new(), report(1, 2), report(2, 2));
    (one["cases_asked"], one["cases"], two["cases_asked"]) = (21.into(), 11.into(), 21.into());
    desk.store("one", &one);
    for (change, status, problem) in changes {
        let mut two = two.clone();
        change(&mut two);
        desk.store("two", &two);
        assert_has(&desk.offcheck("merge one two --out all", status), &[problem]);
        assert_eq!(desk.json("all/report.json")["complete"], status == 0, "{problem}");
    }
}

#[test]
fn deep_shards_of_real_runs_merge_only_if_they_claim_the_same_and_ran_to_their_end() {
    let desk = Desk::new();
    let shard = |variables: &str, index: u8, more: &str| {
        let options = format!("--devices cpu --jobs 1 --seed 1 --cases 61 --shard {index}/2 {more}");
        desk.offcheck(&format!("{variables} run toy.py {options} --out s{index}"), 0);
    };
    shard("", 1, "");
    shard("", 2, "");
    desk.offcheck("merge s1 s2 --out all", 0);
    shard("TOY_CLAIMS=map-valid.covers", 2, "");
    assert_has(&desk.offcheck("merge s1 s2 --out all", 2), &["only its backend claims map-valid.covers"]);
    let slow = "import time\n\n\nclass Toy(Adapter):\n    def reset(self):\n        time.sleep(0.3)\n";
    desk.write("toy.py", &desk.read("toy.py").replace("class Toy(Adapter):", slow));
    shard("", 2, "--time 2");
    assert_has(&desk.offcheck("merge s1 s2 --out all", 3), &["of its 30 cases", "incomplete"]);
}

#[test]
fn reports_that_are_not_of_one_run_are_refused_and_only_that_is_written() {
    let changes: [(Change, &str); 19] = [
        (|report| report["settings"] = json!({ "known failures": "none" }), "known failures none, not own 1"),
        (|report| set_status(report, "map-valid.covers", "not-claimed"), "there claims map-valid.covers"),
        (
            |report| report["library"]["advisories"] = json!(["map-valid.ties"]),
            "its backend has the advisory",
        ),
        (|report| report["library"]["operations"] = json!(["dispatch"]), "there offers rollback"),
        (|report| report["library"]["added_by_adapter"] = json!([]), "adapter add rollback"),
        (|report| report["library"]["self_observed"] = false.into(), "its own observations"),
        (|report| report["features"]["disk"] = 0.into(), "its backend accepts disk"),
        (|report| report["findings"][0]["needs"] = json!(["buffer"]), "other known failures"),
        (|report| report["cases_asked"] = 100.into(), "--cases 100, not none"),
        (|report| report["from_digest"] = "ab".into(), "--from ab, not none"),
        (|report| report["seed"] = 8.into(), "seed 8, not 7"),
        (|report| report["library"]["name"] = "other".into(), "backend other"),
        (|report| report["library"]["version"] = "2.0".into(), "version 2.0"),
        (|report| report["devices"] = "cuda".into(), "real CUDA"),
        (|report| report["shard"]["count"] = 3.into(), "number of shards"),
        (|report| report["shard"]["index"] = 1.into(), "the same shard"),
        (|report| report["shard"] = Value::Null, "--shard"),
        (|report| _ = add_finding(report, "older", "same-state.names", true), "other known failures"),
        (
            |report| add_finding(report, "x", "same-state.names", false)["case"] = "../x.toml".into(),
            "outside",
        ),
    ];
    let desk = Desk::new();
    let report = |index, count| {
        let mut report = report(index, count);
        report["library"]["advisories"] = json!([]);
        report["settings"] = json!({ "known failures": "own 1" });
        add_finding(&mut report, "old", "same-state.values", true);
        report
    };
    desk.store("one", &report(1, 2));
    for (change, problem) in changes {
        let mut two = report(2, 2);
        change(&mut two);
        desk.store("two", &two);
        assert_has(&desk.offcheck("merge one two --out all", 2), &[problem]);
        assert_has(&desk.read("all/summary.md"), &[problem]);
        assert!(desk.json("all/report.json")["started"] == false && !desk.path("all/findings").exists());
    }
    for shards in ["one", "missing one/report.json"] {
        assert_has(&desk.offcheck(&format!("merge {shards} --out one/."), 2), &["overwrite"]);
    }
    assert_eq!(desk.json("one/report.json"), report(1, 2));
}

#[test]
fn shards_merge_only_if_their_options_would_give_one_verdict() {
    let desk = Desk::new();
    // A known failure of real models that neither shard meets leaves no other trace in their reports.
    let real =
        "layout = { way = 'auto', budgets = { cpu = 1 } }\nsteps = []\nmodel = { source = 'type:gpt2' }";
    desk.write("witness.toml", &format!("format = 1\n[real]\n{real}"));
    let known = |site: &str| {
        let entry = "id = 'a'\nversions = '>=1'\nreason = 'old'\nclauses = ['same-state.values']";
        format!("format = 1\n[[known]]\n{entry}\nsite = '{site}'\nwitness = 'witness.toml'")
    };
    [("a.toml", "here"), ("copy.toml", "here"), ("b.toml", "there")]
        .iter()
        .for_each(|(file, site)| desk.write(file, &known(site)));
    desk.offcheck(&format!("run {QUICK} --shard 1/2 --known a.toml --out one"), 0);
    for (options, status, said) in [
        ("--known copy.toml --start-timeout 200 --no-scripts", 0, "no new findings"),
        ("--no-known", 2, "it has known failures none, not own"),
        ("--known b.toml", 2, "it has known failures own"),
        ("--known a.toml --step-timeout 60", 2, "it has --step-timeout 60, not 30"),
        ("--known a.toml --memory-limit 4096", 2, "it has --memory-limit 4096, not 8192"),
    ] {
        desk.offcheck(&format!("run {QUICK} --shard 2/2 {options} --out two"), 0);
        assert_has(&desk.offcheck("merge one two --out all", status), &[said]);
    }
}

#[test]
fn a_shard_that_did_not_start_gives_no_verdict_and_its_error_is_told() {
    let desk = Desk::new();
    desk.write("worker.py", "exit('out of luck')");
    desk.offcheck(&format!("run {QUICK} --shard 1/2 --out one"), 3);
    desk.write("worker.py", WORKER);
    desk.offcheck(&format!("run {QUICK} --shard 2/2 --out two"), 0);
    for (shards, cases) in [("one two", 10), ("one", 0)] {
        desk.offcheck(&format!("merge {shards} --out all"), 3);
        assert_has(&desk.read("all/summary.md"), &["shard 1/2 did not start", "out of luck"]);
        assert_eq!(desk.json("all/report.json")["cases"], cases);
    }
}
