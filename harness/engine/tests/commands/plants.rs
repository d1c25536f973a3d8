//! One-line regressions in copies of the installed libraries, each put beside a known failure.

use std::{env, fs, process::Command};

use offcheck::Report;
use serde::Deserialize;
use tempfile::TempDir;

const COPY: &str = "
import importlib.util, shutil, sys
shutil.copytree(importlib.util.find_spec(sys.argv[1]).submodule_search_locations[0], sys.argv[2])
";

#[derive(Deserialize)]
pub struct Plant {
    id: String,
    library: String,
    file: String,
    function: String,
    old: String,
    new: String,
}

fn package(library: &str) -> String {
    library.replace('-', "_")
}

fn python(code_and_arguments: &[&str]) -> String {
    let mut python = Command::new(env::var_os("OFFCHECK_PYTHON").expect("cargo's configuration sets it"));
    let output = python.arg("-c").args(code_and_arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A folder that holds a copy of the library, in which the one place that has `old` has `new`.
pub fn planted(library: &str, file: &str, old: &str, new: &str) -> TempDir {
    let (folder, package) = (tempfile::tempdir().unwrap(), package(library));
    python(&[COPY, &package, folder.path().join(&package).to_str().unwrap()]);
    let file = folder.path().join(file);
    let text = fs::read_to_string(&file).unwrap();
    assert_eq!(text.matches(old).count(), 1, "{old}");
    fs::write(&file, text.replace(old, new)).unwrap();
    folder
}

pub fn all() -> Vec<Plant> {
    serde_json::from_str(include_str!("../plants/plants.json")).unwrap()
}

impl Plant {
    /// Requires that a search fails and names the planted function: against the installed release as its
    /// baseline, or else with the known failures that come with offcheck.
    pub fn assert_caught(&self, baseline: bool, options: &[&str]) {
        let folder = planted(
            &self.library,
            &format!("{}/{}", package(&self.library), self.file),
            &self.old,
            &self.new,
        );
        let release = python(&[
            "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))",
            &self.library,
        ]);
        let (out, mut run) = (folder.path().join("out"), Command::new(env!("CARGO_BIN_EXE_offcheck")));
        run.args(["run", &self.library, "--fail-fast", "--no-scripts"]).args(options).arg("--out").arg(&out);
        run.args(baseline.then(|| format!("--baseline={}", release.trim()))).env("PYTHONPATH", folder.path());
        let output = run.output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        let report = Report::read(&out).unwrap();
        let mut changed = report.new_findings().flat_map(|finding| &finding.changed);
        assert!(changed.any(|changed| changed.line.function == self.function), "{}: {report}", self.id);
    }
}
