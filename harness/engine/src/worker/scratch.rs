//! Folders for a run's own files, which leave nothing behind.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::support::error::{Error, Result};

pub struct Scratch {
    folder: TempDir,
    /// The folder's path, taken as relative to the user's folder, and the part of that which was there before.
    /// A library that a user's function calls runs there, and may drop the first slash of a path.
    echo: Option<(PathBuf, PathBuf)>,
}

impl Scratch {
    /// In memory where there is room, which saves about a third of a case's time, unless `TMPDIR` is set.
    pub fn small() -> Result<Self> {
        let in_memory = env::var_os("TMPDIR").is_none().then(|| Self::below(Path::new("/dev/shm")).ok());
        in_memory.flatten().map_or_else(Self::large, Ok)
    }

    /// With room for real weights.
    pub fn large() -> Result<Self> {
        Self::below(&env::temp_dir())
    }

    pub fn below(parent: &Path) -> Result<Self> {
        let make = || tempfile::Builder::new().prefix("offcheck-").tempdir_in(parent.canonicalize()?);
        let folder = make().map_err(Error::io("create a folder in", parent))?;
        let echo = || {
            let echo = env::current_dir().ok()?.join(folder.path().strip_prefix("/").ok()?);
            let before = echo.ancestors().find(|above| above.exists())?.to_owned();
            (echo != before).then_some((echo, before))
        };
        Ok(Self { echo: echo(), folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some((echo, before)) = &self.echo {
            let _ = fs::remove_dir_all(echo);
            // Only empty folders go.
            echo.ancestors().take_while(|above| above != before).for_each(|it| drop(fs::remove_dir(it)));
        }
    }
}
