//! Running the development environment's Python.

use std::{env, path::Path, process::Command};

/// Runs a script of `tests/python` on a folder, and returns what it printed.
pub fn run(script: &str, folder: &Path) -> String {
    let python = env::var_os("OFFCHECK_PYTHON").expect("OFFCHECK_PYTHON is set by .cargo/config.toml");
    let script = Path::new("tests/python").join(script);
    let output = Command::new(python).arg(script).arg(folder).output().expect("Python starts: run ci/setup");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
