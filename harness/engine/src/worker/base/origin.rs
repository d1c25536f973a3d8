//! Where the code under test comes from, as `offcheck/worker/origin.py` finds it.

use std::path::{Path, PathBuf};

use offcheck_protocol::Devices;
use serde::Deserialize;

use crate::{
    support::{
        error::{Error, Result},
        program,
        version::rank,
    },
    worker::{Launch, release::apart},
};

#[derive(Debug, Deserialize)]
pub struct Origin {
    /// Folders of packages, and files of modules.
    pub code: Vec<PathBuf>,
    /// If not, the library is the adapter's own file, with the user's modules that it imports.
    pub is_package: bool,
    /// The project that pip built the installed package from.
    pub built_from: Option<PathBuf>,
    /// The releases that are installed and unedited, whether or not Python would import them.
    #[serde(default)]
    releases: Vec<Installed>,
}

#[derive(Debug, Deserialize)]
struct Installed {
    version: String,
    folder: PathBuf,
}

impl Origin {
    /// `name` is a library, or an adapter's file.
    pub fn of(launch: &Launch, name: &str, devices: Devices) -> Result<Self> {
        let mut python = launch.bare_command();
        let output = program::run(python.args([
            "-P",
            "-m",
            "offcheck.worker.origin",
            apart::project(name),
            &devices.to_string(),
        ]))?;
        let lost = |_| Error::Backend(format!("cannot tell where {name} comes from:\n{}", output.stderr));
        output.answer().map_err(lost)
    }

    /// The folder that has this release, if it is at hand.
    pub fn installed(&self, version: &str) -> Option<&Path> {
        let found = self.releases.iter().find(|release| rank(&release.version) == rank(version));
        found.map(|release| release.folder.as_path())
    }

    /// Whether the code under test is exactly this release.
    pub fn is_release(&self, version: &str) -> bool {
        self.installed(version)
            .is_some_and(|folder| self.code.iter().any(|code| code.parent() == Some(folder)))
    }
}
