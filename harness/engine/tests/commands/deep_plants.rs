//! Neither a baseline nor the known failures let a planted regression pass, and what an adapter runs of its
//! library is also judged.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    path::Path,
    process::Command,
};

use offcheck::{Report, protocol::Clause};
use rstest::rstest;

use crate::plants;

/// A fault in a function that only the adapter's options reach, and a case that shows it.
#[derive(serde::Deserialize)]
struct Reached {
    function: String,
    file: String,
    old: String,
    new: String,
    case: String,
}

/// The clauses that a case breaks, with the library imported from `site` if it is there.
fn breaches(library: &str, case: &str, site: &Path) -> BTreeSet<Clause> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("case.toml"), case).unwrap();
    let mut replay = Command::new(env!("CARGO_BIN_EXE_offcheck"));
    replay
        .current_dir(&folder)
        .args(["replay", library, "case.toml", "--no-scripts", "--out=out"])
        .env("PYTHONPATH", site);
    let output = replay.output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    let report = Report::read(&folder.path().join("out")).unwrap();
    report.findings.iter().chain(&report.advisories).map(|finding| finding.clause).collect()
}

#[rstest]
fn a_fault_is_caught_in_each_function_that_options_reach(
    #[values("accelerate", "compressed-tensors", "diffusers", "cache-dit")] library: &str,
) {
    let file = format!("{}/tests/plants/reach-{library}.json", env!("CARGO_MANIFEST_DIR"));
    let plants: Vec<Reached> = serde_json::from_str(&fs::read_to_string(file).unwrap()).unwrap();
    let (nowhere, mut sound) = (tempfile::tempdir().unwrap(), HashMap::new());
    let is_missed = |plant: &&Reached| {
        let site = plants::planted(library, &plant.file, &plant.old, &plant.new);
        let anyway =
            sound.entry(plant.case.clone()).or_insert_with(|| breaches(library, &plant.case, nowhere.path()));
        breaches(library, &plant.case, site.path()).is_subset(anyway)
    };
    assert_eq!(Vec::from_iter(plants.iter().filter(is_missed).map(|plant| &plant.function)), [""; 0]);
}

#[test]
fn every_plant_is_caught_against_a_baseline() {
    plants::all().iter().for_each(|plant| plant.assert_caught(true, &["--seed=1", "--cases=6000"]));
}

#[test]
fn every_plant_is_caught_beside_the_known_failures() {
    plants::all().iter().for_each(|plant| plant.assert_caught(false, &["--seed=1", "--cases=6000"]));
}
