//! Every tree in `corpora/` passes on the reference, and puts the clause of its bug to the test.

mod support;

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use offcheck::{
    Case,
    protocol::{Devices, Invariant},
};

fn cases_below(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let expand = |path: PathBuf| match path.extension() {
        _ if path.is_dir() => cases_below(&path),
        Some(extension) if extension == "toml" => vec![path],
        _ => Vec::new(),
    };
    entries.flat_map(|entry| expand(entry.unwrap().path())).collect()
}

fn passes(file: PathBuf) {
    let about = Case::read(&file).unwrap_or_else(|error| panic!("{error}")).about;
    let devices = if about.devices == Some(Devices::Cpu) { Devices::Cpu } else { Devices::Sim };
    // Options are one library's, and do not change what a step means.
    let mut case: toml::Table = fs::read_to_string(&file).unwrap().parse().unwrap();
    for step in case.get_mut("steps").and_then(toml::Value::as_array_mut).into_iter().flatten() {
        step.as_table_mut().unwrap().remove("options");
    }
    let plain = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
    fs::write(&plain, case.to_string()).unwrap();
    // The reference uses no streams.
    let clause = about.clause.filter(|clause| clause.invariant() != Invariant::NoRace);
    support::assert_passes(devices, plain.path().to_owned(), clause.as_slice());
}

fn main() -> ExitCode {
    let corpora = support::relocated("CARGO_MANIFEST_DIR", env!("CARGO_MANIFEST_DIR")).join("../corpora");
    let mut files = cases_below(&corpora);
    // The reference has no Python, which a real model needs, and no `set-calls`. `deep_corpora` proves those cases.
    let is_beyond = |line: &str| line == "[real]" || line.contains(r#"op = "set-calls""#);
    files.retain(|file| !fs::read_to_string(file).unwrap().lines().any(is_beyond));
    files.sort();
    support::main(files.into_iter().map(|file| {
        let name = file.strip_prefix(&corpora).unwrap().with_extension("").display().to_string();
        support::trial(name, || passes(file))
    }))
}
