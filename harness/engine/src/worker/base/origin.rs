//! Where the code under test comes from, as `offcheck/worker/origin.py` finds it.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use offcheck_protocol::Devices;
use serde::Deserialize;

use crate::{
    support::{
        error::{Error, Result},
        interrupt,
        version::rank,
    },
    worker::Launch,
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
        python.args(["-P", "-m", "offcheck.worker.origin", name, &devices.to_string()]).stdin(Stdio::null());
        let output = python.output().map_err(Error::io("run", Path::new(python.get_program())))?;
        interrupt::check()?;
        let answer = output.stdout.trim_ascii_end().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
        serde_json::from_slice(answer).map_err(|_| {
            let said = String::from_utf8_lossy(&output.stderr);
            Error::Backend(format!("cannot tell where {name} comes from:\n{}", said.trim()))
        })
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
