//! Every tree in `corpora/` passes on the reference, and puts the clause of its bug to the test.

use std::{
    fs,
    path::{Path, PathBuf},
};

use libtest_mimic::Trial;
use offcheck::{
    Case,
    protocol::{Devices, Invariant},
};

use crate::{support, trial};

fn cases_below(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let expand = |path: PathBuf| match path.extension() {
        _ if path.is_dir() => cases_below(&path),
        Some(extension) if extension == "toml" => vec![path],
        _ => Vec::new(),
    };
    entries.flat_map(|entry| expand(entry.unwrap().path())).collect()
}

/// Options are one library's, and neither they nor further processes change what a step means.
fn without_options(file: &Path) -> String {
    let mut case: toml::Table = fs::read_to_string(file).unwrap().parse().unwrap();
    for step in case.get_mut("steps").and_then(toml::Value::as_array_mut).into_iter().flatten() {
        step.as_table_mut().unwrap().retain(|key, _| !["options", "late"].contains(&key));
    }
    case.retain(|key, _| !["ranks", "placeholders", "sliced"].contains(&key));
    case.to_string()
}

/// In one replay, since starting the reference takes far longer than a case.
fn pass(files: &[PathBuf], devices: Devices) {
    let (folder, mut plain, mut clauses) = (tempfile::tempdir().unwrap(), Vec::new(), Vec::new());
    for file in files {
        let about = Case::read(file).unwrap_or_else(|error| panic!("{error}")).about;
        if (about.devices == Some(Devices::Cpu)) == (devices == Devices::Cpu) {
            plain.push(folder.path().join(file.file_name().unwrap()));
            fs::write(&plain[plain.len() - 1], without_options(file)).unwrap();
            // The reference uses no streams.
            clauses.push(about.clause.filter(|clause| clause.invariant() != Invariant::NoRace));
        }
    }
    assert!(!plain.is_empty());
    for (replayed, clause) in support::replay_all(&support::reference(), devices, plain).iter().zip(clauses) {
        support::assert_passed(replayed, clause.as_slice());
    }
}

fn trees() -> Vec<PathBuf> {
    let corpora = support::relocated("CARGO_MANIFEST_DIR", env!("CARGO_MANIFEST_DIR")).join("../corpora");
    let mut files = cases_below(&corpora);
    // The reference has no Python, which a real model needs, and lacks these steps. `deep_corpora` proves those cases.
    let lacked = [r#"op = "set-calls""#, r#"op = "bind-view""#];
    let is_beyond = |line: &str| line == "[real]" || lacked.iter().any(|step| line.contains(step));
    files.retain(|file| !fs::read_to_string(file).unwrap().lines().any(is_beyond));
    files.sort();
    files
}

pub fn trials() -> Vec<Trial> {
    [Devices::Cpu, Devices::Sim]
        .map(|devices| trial(format!("corpora::{devices}"), move || pass(&trees(), devices)))
        .into()
}
