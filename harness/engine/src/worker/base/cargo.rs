//! A Rust test program, built from a baseline's source.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use super::git::Commit;
use crate::support::{
    assets,
    error::{Error, Result},
    program,
};

/// Builds the test of this name in the baseline of the crate at `manifest_folder`, and returns its program.
/// `base` is `git:REF`, or a folder that holds the crate.
pub fn build_test(base: &str, manifest_folder: &Path, test: &str) -> Result<PathBuf> {
    let real = |folder: &Path| {
        folder
            .canonicalize()
            .map_err(|_| Error::Usage(format!("the baseline {} is no folder", folder.display())))
    };
    let (folder, key) = match base.strip_prefix("git:") {
        Some(reference) => {
            let ours = real(manifest_folder)?;
            let commit = Commit::copy(&ours, reference)?;
            (commit.place_of(&ours).unwrap_or_default(), commit.key)
        }
        None => real(Path::new(base))
            .map(|folder| (folder.clone(), folder.to_string_lossy().replace('/', "-")))?,
    };
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["test", "--no-run", "--message-format=json-render-diagnostics"]);
    // A program's name has `_` where the test's may have `-`.
    cargo.arg("--test").arg(test.replace('_', "?"));
    cargo.arg("--manifest-path").arg(folder.join("Cargo.toml"));
    cargo.arg("--target-dir").arg(assets::cached(&format!("target-{key}"), |_| Ok(()))?);
    let output = program::run(&mut cargo)?;
    let program = |message: Value| {
        let is_test = message["target"]["kind"][0] == "test";
        message["executable"].as_str().filter(|_| is_test).map(PathBuf::from)
    };
    let mut messages = serde_json::Deserializer::from_str(&output.stdout).into_iter().flatten();
    messages.find_map(program).ok_or_else(|| {
        let said = &output.stderr;
        Error::Usage(format!("cannot build the test `{test}` of the baseline {base}. cargo said:\n{said}"))
    })
}
