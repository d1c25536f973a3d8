//! Neither a baseline nor the known failures let a planted regression pass, and what an adapter runs of its
//! library is also judged.

mod plants;

use std::{fs, path::Path, process::Command};

use offcheck::Report;
use rstest::rstest;

/// A fault in a function that only the adapter's options reach, and a case that shows it.
#[derive(serde::Deserialize)]
struct Reached {
    function: String,
    file: String,
    old: String,
    new: String,
    case: String,
}

/// How many findings and advisories these cases give, with the library imported from `site` if it is there.
fn breaches(library: &str, cases: &[&Reached], site: &Path) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let mut replay = Command::new(env!("CARGO_BIN_EXE_offcheck"));
    replay
        .current_dir(&folder)
        .args(["replay", library, "--no-scripts", "--out=out"])
        .env("PYTHONPATH", site);
    for (index, plant) in cases.iter().enumerate() {
        fs::write(folder.path().join(format!("{index}.toml")), &plant.case).unwrap();
        replay.arg(format!("{index}.toml"));
    }
    let output = replay.output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    let report = Report::read(&folder.path().join("out")).unwrap();
    let advised = report.advisories.iter().filter(|advisory| !advisory.clause.is_opt_in());
    report.findings.len() + advised.count()
}

#[rstest]
fn a_fault_is_caught_in_each_function_that_options_reach(
    #[values("accelerate", "compressed-tensors", "diffusers", "cache-dit")] library: &str,
) {
    let file = format!("{}/tests/plants/reach-{library}.json", env!("CARGO_MANIFEST_DIR"));
    let plants: Vec<Reached> = serde_json::from_str(&fs::read_to_string(file).unwrap()).unwrap();
    assert_eq!(breaches(library, &Vec::from_iter(&plants), tempfile::tempdir().unwrap().path()), 0);
    let is_missed = |plant: &&Reached| {
        breaches(library, &[plant], plants::planted(library, &plant.file, &plant.old, &plant.new).path()) == 0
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
