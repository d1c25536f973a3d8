//! Starting Python so that it can import our package.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::{
    assets,
    error::{Error, Result},
};

pub const VARIABLES: [&str; 2] = ["PYTHONPATH", "PYTHONHASHSEED"];

/// Puts our package on Python's path, and then the folders of a `release`.
/// A fixed hash seed makes the order of sets repeat.
pub fn environment(release: &[PathBuf]) -> Result<Vec<(&'static str, OsString)>> {
    let inherited = env::var_os("PYTHONPATH").unwrap_or_default();
    let inherited = env::split_paths(&inherited).filter(|path| path != Path::new(""));
    let folders = [assets::path("harness/python")?].into_iter().chain(release.to_vec()).chain(inherited);
    let search_path = env::join_paths(folders)
        .map_err(|error| Error::Usage(format!("cannot build PYTHONPATH: {error}")))?;
    Ok(VARIABLES.into_iter().zip([search_path, "0".into()]).collect())
}

/// Python in that environment, with no arguments yet.
pub fn command(python: &Path, release: &[PathBuf]) -> Result<Command> {
    let mut command = Command::new(python);
    command.envs(environment(release)?);
    Ok(command)
}
