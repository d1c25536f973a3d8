//! A user of the release at commit ace8bcd, who tests a model of their own and generated ones. That
//! release wrote all that is in `stored`, with `--seed 15`, and none of it is ever edited.

use std::{fs, path::PathBuf, process::Command};

use offcheck::{Case, Report};
use serde_json::{Value, json};

use super::{OFFCHECK, assert_kept, json};

const SEARCH: &str = "run adapter.py --devices cpu --seed 15 --jobs 1 --no-scripts";
const NAMED: &str = "--model models.py:mixer --cases 2";

fn here() -> PathBuf {
    super::here().with_file_name("release_ace8bcd")
}

/// Runs a command line, with or without the planted bugs.
#[track_caller]
fn report(line: &str, bug: bool, status: i32) -> Value {
    let (out, mut command) = (tempfile::tempdir().unwrap(), Command::new(OFFCHECK));
    command.args(line.split(' ')).arg("--out").arg(out.path()).current_dir(here());
    command.env("FROZEN_BUG", if bug { "1" } else { "" }).env("PYTHONDONTWRITEBYTECODE", "1");
    let output = command.output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{line}\n{said}");
    json(&out.path().join("report.json"))
}

/// The finding of a stored shard, and the path of its case.
fn finding(shard: &str) -> (Value, String) {
    let finding = json(&here().join(format!("stored/{shard}/report.json")))["findings"][0].take();
    let case = format!("stored/{shard}/{}", finding["case"].as_str().unwrap());
    (finding, case)
}

#[test]
fn the_cases_of_a_named_and_a_generated_model_open_whole() {
    for (shard, key) in [("named-1", "recipe"), ("generated-1", "block")] {
        let file = here().join(finding(shard).1);
        let as_json = |text: String| toml::from_str::<Value>(&text).unwrap();
        let old = as_json(fs::read_to_string(&file).unwrap());
        assert!(old["real"]["model"].get(key).is_some());
        assert_kept(&old, &as_json(Case::read(&file).unwrap().to_string()), Value::eq, "");
    }
}

#[test]
fn stored_findings_replay_with_the_values_that_they_had() {
    let [named, generated] = ["named-1", "generated-1"].map(finding);
    let line = format!("replay adapter.py {} {} --devices cpu --no-scripts", named.1, generated.1);
    let replayed = report(&line, true, 1);
    let evidence = |it: &Value| ["clause", "subject", "expected", "observed"].map(|field| it[field].clone());
    let found = Vec::from_iter(replayed["findings"].as_array().unwrap().iter().map(evidence));
    assert_eq!(found.len(), 2);
    assert!([named, generated].iter().all(|(old, _)| found.contains(&evidence(old))), "{found:?}");
}

#[test]
fn the_site_of_a_named_model_still_excuses_its_bug_and_goes_stale_without_it() {
    let line = format!("{SEARCH} {NAMED} --known stored/known.toml");
    assert_eq!(report(&line, true, 0)["findings"][0]["known"], true);
    assert_eq!(report(&line, false, 1)["stale"].as_array().unwrap().len(), 1);
}

#[test]
fn the_site_of_a_generated_model_still_excuses_its_bug() {
    // Enough for each kind of layer to have its turn.
    let excused = report(&format!("{SEARCH} --cases 1300 --known stored/known.toml"), true, 0);
    let [found] = &excused["findings"].as_array().unwrap()[..] else { panic!("{}", excused["findings"]) };
    assert_eq!((&found["known"], &found["observed"]), (&json!(true), &finding("generated-1").0["observed"]));
}

#[test]
fn stored_shards_with_models_open_whole_and_merge() {
    let named = json!({"models.py:mixer": {"status": "violated"}, "models.py:plain": {"status": "held"}});
    let generated = json!({"generated": {"generated": {"models": 4}}});
    for (kind, cases, models) in [("named", 4, named), ("generated", 200, generated)] {
        let folder = here().join(format!("stored/{kind}-1"));
        let opened = serde_json::to_value(Report::read(&folder).unwrap()).unwrap();
        let close = |old: &Value, new: &Value| old == new || (old.is_f64() && new.is_f64());
        assert_kept(&json(&folder.join("report.json")), &opened, close, "");

        let merged = report(&format!("merge stored/{kind}-1 stored/{kind}-2"), false, 1);
        assert_eq!((&merged["cases"], &merged["complete"]), (&cases.into(), &true.into()));
        assert_eq!(merged["findings"][0]["site"], opened["findings"][0]["site"]);
        assert_kept(&models, &merged["models"], Value::eq, "models");
    }
}
